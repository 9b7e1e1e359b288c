// Describes a stage that aggregates, in the shapes of `malloy_core.planner.stages`.
import { expressionIsAnalytic, isSourceDef } from "@malloydata/malloy";
import { keyUsed } from "../claims/claims.ts";
import { Term } from "../claims/terms.ts";
import { addsRows, statedKey } from "../corrections/row-keys.ts";
import { Absence } from "../corrections/unmatched-rows.ts";
import { childrenOf } from "../expressions.ts";
import { type ir, type JoinInstance, type QueryQuery, text } from "../internals.ts";
import {
  expressionTypeOf,
  hasWhere,
  havingsOf,
  isHaving,
  type Level,
  referenceTo,
} from "../levels/measures.ts";
import { numberTypeOf, operandOf } from "../numbers/types.ts";
import { isVolatile } from "../tracing/volatility.ts";
import type { Place } from "./queries.ts";
import { type FoundAggregate, Indescribable, visitRowValues } from "./row-values.ts";

/** These raise no error for any value. Arithmetic is not among them, since it can overflow. */
const SAFE = new RegExp(
  "^(field|given|parameter|\\w+Literal|true|false|null|now|[<>=]|[<>!]=|\\(\\)|and|or|" +
    "not|in|is-null|is-not-null|case|coalesce|trunc|extract|filterMatch)$",
);

const SAFE_CALLS =
  /^(upper|lower|concat|length|[lr]?trim|floor|ceil|coalesce|ifnull|nullif|greatest|least)$/i;
const isSafe = ({ e }: Term) =>
  e.node === "function_call" ? SAFE_CALLS.test(e.name) : SAFE.test(e.node);

/** A term, and all those that it is computed from. */
const within = (term: Term): Term[] => [term, ...term.parts.flatMap(within)];
const isRowKey = ({ field }: Term) => field?.fieldDef.name === "__distinct_key";

/** Raw SQL may read any column, and chance gives another value when it is computed earlier. */
const isOpaque = (term: Term) =>
  /^(genericSQLExpr|source-reference|outputField|compositeField)$/.test(term.e.node) ||
  (term.e.node === "function_call" && isVolatile(term.e)) || isRowKey(term);

/** Whether a condition is false or null where a source has no row. */
function fails(condition: Term, absence: Absence): boolean {
  const { e, source, parts, conjuncts } = condition;
  if (conjuncts[0] !== condition) return conjuncts.some((each) => fails(each, absence));
  if (e.node === "or") return parts.every((each) => fails(each, absence));
  if (e.node === "in") return absence.isNull(e.kids.e, source);
  return absence.isNull(e.node === "is-not-null" ? e.e : e, source);
}

/** The constant that `pick … else` or `??` gives where a source has no row, if that is plain. */
function otherwise(term: Term, absence: Absence): Term | undefined {
  const { e, level, source, parts, reads } = term;
  const of = (each: ir.Expr) => new Term(level, source, each);
  if (reads.length === 0) return term;
  if (e.node === "()" || e.node === "field") return parts[0] && otherwise(parts[0], absence);
  if (e.node === "coalesce" && absence.isNull(e.kids.left, source)) {
    return otherwise(of(e.kids.right), absence);
  }
  if (e.node !== "case" || e.kids.caseValue || !e.kids.caseElse) return;
  const picksNone = e.kids.caseWhen.every((each) => fails(of(each), absence));
  return picksNone ? otherwise(of(e.kids.caseElse), absence) : undefined;
}

class Description {
  readonly joins: JoinInstance[];

  constructor(private readonly stage: QueryQuery) {
    this.joins = [...stage.rootResult.joins.values()];
  }

  private indexOf(struct: Term["source"]) {
    const at = this.joins.findIndex((join) => join.alias === struct.getIdentifier());
    if (at < 0) throw new Indescribable();
    return at;
  }

  private conjuncts(source: Term["source"], conditions: (ir.Expr | undefined)[]) {
    const { rootResult } = this.stage;
    return conditions.flatMap((e) => e ? new Term(rootResult, source, e).conjuncts : []);
  }

  term(term: Term, isCondition = false) {
    const all = within(term), { reads } = term;
    if (all.some(isOpaque)) throw new Indescribable();
    const isVoid = (absence: Absence) =>
      isCondition ? fails(term, absence) : absence.isNull(term.e, term.source);
    return {
      sql: term.sql,
      reads: reads.map((each) => this.indexOf(each)),
      null_without: reads.filter((each) => isVoid(new Absence(each))).map((each) =>
        this.indexOf(each)
      ),
      can_fail: !all.every(isSafe),
    };
  }

  filters() {
    const { parent, rootResult: { firstSegment } } = this.stage;
    const conditions = (firstSegment.filterList ?? []).filter((each) => !isHaving(each));
    return this.conjuncts(parent, conditions).map((each) => this.term(each, true));
  }

  /** `isToldApart` says that an aggregate takes each of its rows once. */
  source(join: JoinInstance, isToldApart: boolean) {
    const struct = join.queryStruct, def = struct.structDef;
    const { onExpression, matrixOperation, join: kind } = def as ir.JoinFieldDef;
    const conditions = !struct.parent ? [] : [
      ...this.conjuncts(struct.parent, [onExpression]),
      ...this.conjuncts(struct, (def as ir.SourceDef).filterList ?? []),
    ];
    const key = isToldApart && struct.primaryKey() ? keyUsed(join, this) : undefined;
    const spare = isToldApart ? undefined : struct.primaryKey();
    const termOf = (field: typeof key) =>
      field && this.term(new Term(this.stage.rootResult, struct, referenceTo(field)));
    return {
      alias: join.alias,
      table: def.type === "table" ? def.tablePath : undefined,
      declared_in: join.parent && this.indexOf(join.parent.queryStruct),
      is_many: Boolean(join.parent) && kind !== "one",
      is_inner: Boolean(join.parent) && matrixOperation === "inner",
      key: termOf(key),
      spare_key: spare && !("e" in spare.fieldDef && spare.fieldDef.e) ? termOf(spare) : undefined,
      conditions: conditions.map((each) => ({
        term: this.term(each, true),
        sides: each.e.node === "=" ? each.parts.map((side) => this.term(side)) : [],
      })),
    };
  }

  aggregate({ node, level, source, filters }: FoundAggregate) {
    const at = this.indexOf(source.getStructByName(node.structPath ?? []).getJoinableParent());
    const { leafiest, makeUniqueKey } = this.joins[at];
    // `corrections/unmatched-rows.ts` adds this filter, which asks for a row of the source.
    const isPresence = ({ e, parts }: Term) => e.node === "is-not-null" && isRowKey(parts[0]);
    const [isCount, adds] = [node.function === "count", /sum|avg|count/.test(node.function)];
    return {
      function: node.function,
      value: isCount ? undefined : this.term(new Term(level, source, node.e)),
      filters: filters.filter((each) => !isPresence(each)).map((each) => this.term(each, true)),
      source: adds || filters.some(isPresence) ? at : undefined,
      once: adds && (!leafiest || (isCount && makeUniqueKey)),
      number: numberTypeOf(operandOf(node)),
    };
  }
}

/** Whether a term is a column that a `join_one` of its source reads. Many rows share its value. */
function isForeignKey({ e, field, parts }: Term): boolean {
  if (parts.length) return /^(field|\(\))$/.test(e.node) && isForeignKey(parts[0]);
  if (!field || statedKey(field.parent) === field) return false;
  const names = (each: ir.Expr): boolean =>
    each.node === "field"
      ? each.path.join(".") === field.getIdentifier()
      : childrenOf(each).some(names);
  const joins = field.parent.structDef.fields as ir.JoinFieldDef[];
  return joins.some(({ join, onExpression: on }) => join === "one" && on && names(on));
}

/** A guess at how many values a dimension has. A nest's filter has no name. */
function valuesOf(term: Term, name: string | undefined) {
  if (name === undefined) return "few";
  const { f } = term.level.getField(name);
  const { type, timeframe } = f.fieldDef as ir.TimestampFieldDef;
  const isKey = !f.parent.parent && statedKey(f.parent)?.getIdentifier() === name;
  if (isKey || (/timestamp/.test(type) && !timeframe)) return "unique";
  if (/string|boolean/.test(type) || /week|month|quarter|year/.test(timeframe ?? "")) return "few";
  return isForeignKey(term) ? "repeated" : "many";
}

const isFilteredNest = (level: Level): boolean =>
  level.parent !== undefined && (hasWhere(level) || isFilteredNest(level.parent));

/** Whether a window in the stage's one SELECT would see all its groups, and no other window. */
const allowsWindows = (root: Level) =>
  root.structs().length === 0 && havingsOf(root).length === 0 &&
  !root.fields().some(({ f }) => expressionIsAnalytic(expressionTypeOf(f)));

/** The `group_set`s in which Malloy groups by a dimension, or applies a nest's filter. */
function groupSetsOf(level: Level, name: string | undefined, count: number) {
  if (name === undefined) return level.childGroups;
  if (level.groupSet === 0) return [...Array(count).keys()];
  return [...level.childGroups, ...level.getField(name).additionalGroupSets];
}

function groupSetOf({ level, total }: FoundAggregate) {
  if (!total) return level.groupSet;
  if (!total.fields?.length) return level.parentGroupSet();
  return level.ungroupedSets.get(text.groupingKey(total.node, total.fields))!.groupSet;
}

/**
 * Returns a function that gives the description, once Malloy has written the stage and so has
 * numbered its group sets. Returns nothing for a stage that cannot be described.
 */
export function describe(stage: QueryQuery, place: Place) {
  if (stage.firstSegment.type !== "reduce") return;
  const described = new Description(stage);
  const dimensions: (() => object)[] = [], aggregates: (() => object)[] = [];
  const told = new Set<number | undefined>();
  try {
    const defs = described.joins.map((join) => join.queryStruct.structDef);
    if (defs.some((def) => !isSourceDef(def) || addsRows(def))) return;
    const filters = described.filters(), allows_windows = allowsWindows(stage.rootResult);
    visitRowValues(stage, {
      dimension(term, name) {
        const [first, ...others] = term.reads;
        const value = {
          ...described.term(term, name === undefined),
          otherwise: first && !others.length ? otherwise(term, new Absence(first))?.sql : undefined,
        };
        // Malloy computes a nest's dimension only for the rows that pass the nest's `where:`.
        if (value.can_fail && name !== undefined && isFilteredNest(term.level)) {
          throw new Indescribable();
        }
        const sets = () => groupSetsOf(term.level, name, stage.maxGroupSet + 1);
        const values = valuesOf(term, name);
        dimensions.push(() => ({ value, values, group_sets: sets() }));
      },
      aggregate(found) {
        const aggregate = described.aggregate(found);
        if (aggregate.once) told.add(aggregate.source);
        aggregates.push(() => ({ ...aggregate, group_set: groupSetOf(found) }));
        return found.node;
      },
    });
    const sources = described.joins.map((join, at) => described.source(join, told.has(at)));
    return () => ({
      dialect: stage.parent.dialect.name,
      sources: sources.map((source, at) => (
        { ...source, text: place.textOf(described.joins[at].queryStruct.structDef) }
      )),
      filters,
      dimensions: dimensions.map((each) => each()),
      aggregates: aggregates.map((each) => each()),
      group_sets: stage.maxGroupSet + 1,
      allows_windows,
      is_narrowed: place.isNarrowed,
    });
  } catch (error) {
    if (!(error instanceof Indescribable)) throw error;
  }
}
