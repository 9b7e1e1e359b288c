// A level with no `group_by:` has one row, even over no rows, where a count is 0. But a stage with
// nests or totals is grouped by `group_set`, so that level has no group, and each measure is null.
import { type Dialect, expressionIsAggregate } from "@malloydata/malloy";
import { childrenOf } from "../expressions.ts";
import { type ir, type QueryField, QueryQuery } from "../internals.ts";
import { correction } from "../patches.ts";
import {
  type Change,
  type Column,
  columnName,
  edited,
  expressionTypeOf,
  hasWhere,
  havingsOf,
  isAggregate,
  isTotal,
  type Level,
  levelsIn,
  measureOf,
  overriding,
  Parts,
  rewrite,
  rewriteField,
  sqlOf,
} from "./measures.ts";

const { patch } = correction("empty-totals");

export type Members = ReturnType<QueryQuery["buildDialectFieldList"]>;
type NestWriter = Dialect & { emptyList: string; sqlRecord(members: Members): string };

/** The level, and those around it that have no `group_by:` either, from the inside out. */
const totalsAround = (level?: Level): Level[] =>
  level?.firstSegment.type === "reduce" && level.getRepeatedResultType() !== "nested"
    ? [level, ...totalsAround(level.parent)]
    : [];

const canBeDropped = (level: Level) => totalsAround(level).some((each) => havingsOf(each).length);
const canBeEmpty = (level: Level) =>
  totalsAround(level).some((each) => !each.parent || hasWhere(each));

/** The aggregate, if a measure is just one aggregate with or without filters. */
export function onlyAggregate(
  e: ir.Expr | undefined,
  source: QueryField["parent"],
): ir.Expr | undefined {
  if (!e || isAggregate(e)) return e;
  if (e.node === "()") return onlyAggregate(e.e, source);
  if (e.node === "filteredExpr") return onlyAggregate(e.kids.e, source);
  if (e.node !== "field") return undefined;
  const field = source.getFieldByName(e.path);
  return onlyAggregate(measureOf(field), field.parent);
}

const startsAtZero = (e: ir.Expr) =>
  e.node === "aggregate"
    ? /sum|count|distinct/.test(e.function)
    : e.node === "function_call" && e.name.toLowerCase() === "count_approx";

/** The conditions that the first and second operand must meet, or the database raises an error. */
function domainOf(e: ir.Expr): (string | undefined)[] {
  const name = e.node === "function_call" ? e.name.toLowerCase() : e.node;
  if (/^([/%]|div)$/.test(name)) return [undefined, "<> 0"];
  if (name === "ln" || name === "log") return ["> 0", "> 0"];
  if (name === "sqrt") return [">= 0"];
  if (name !== "pow") return [];
  const exponent = childrenOf(e)[1];
  return exponent.node === "numberLiteral" && /^\d+$/.test(exponent.literal) ? [] : ["> 0"];
}

const hasRow = (level: Level) => `COUNT(CASE WHEN group_set=${level.groupSet} THEN 1 END) > 0`;

/** Whether totals are nested two deep in the query's own. Those need a row to be computed in. */
const needsRow = (root: Level) =>
  found.has(root) &&
  levelsIn(root).some((each) => each.depth === 2 && totalsAround(each).length === 3);
/** The `group_set` of that row, which is added if the query has no others. */
const ADDED = -1;

/** An inner nest's value, with an empty list in place of null. */
const orEmpty = (dialect: Dialect, nest: Level, value: string) =>
  nest.getRepeatedResultType() === "nested" && nest.turtleDef.pipeline.length === 1
    ? `COALESCE(${value}, ${(dialect as NestWriter).emptyList})`
    : value;

/** A column's value in the nearest level around this one that has a row. */
function outerValue(dialect: Dialect, level: Level, column: string, also: number[] = []) {
  const sets = totalsAround(level).flatMap(({ parent }) => parent?.groupSet ?? []);
  const values = [...sets, ...also].map((set) => dialect.sqlAnyValue(set, column));
  if (values.length === 0) return dialect.sqlAnyValue(level.groupSet, column);
  return values.length === 1 ? values[0] : `COALESCE(${values.join(", ")})`;
}

/** The SQL for a level's measures, in the SELECT that gathers its row. */
class Totals {
  readonly values = new Map<string, string>();
  /** The SQL that reads each of the parts, by its column. */
  readonly reads = new Map<string, string>();
  readonly parts: Parts;

  /** `columns` are those of the first SELECT. */
  constructor(
    private readonly dialect: Dialect,
    private readonly level: Level,
    readonly columns: Column[],
  ) {
    this.parts = new Parts("part", level);
    for (const name of level.fieldNames(({ f }) => expressionIsAggregate(expressionTypeOf(f)))) {
      const { f } = level.getField(name);
      const value = dialect.sqlAnyValue(level.groupSet, columnName(dialect, level, name));
      const only = onlyAggregate(measureOf(f), f.parent);
      if (!only) {
        const empty = sqlOf(level, f.parent, measureOf(rewriteField(f, this.overNoRows))!);
        this.values.set(name, `CASE WHEN ${hasRow(level)} THEN ${value} ELSE ${empty} END`);
      } else if (startsAtZero(only)) {
        this.values.set(name, `COALESCE(${value}, 0)`);
      }
    }
  }

  /** Each aggregate is read from a column of its own, which gives even a null the right type. */
  private readonly overNoRows: Change = (e, source) => {
    const domain = domainOf(e);
    if (domain.length > 0) {
      // A ratio of two counts stays null, and does not fail the query.
      const operands = childrenOf(e).map((each, at) => {
        const operand = rewrite(each, source, this.overNoRows);
        const checked = (sql: string) => `CASE WHEN (${sql}) ${domain[at]} THEN ${sql} END`;
        return domain[at] ? edited(operand, checked) : operand;
      });
      const [left, right] = operands;
      const kids = e.node === "function_call" ? { args: operands } : { left, right };
      return { ...e, kids } as ir.Expr;
    }
    if (!isAggregate(e) && !isTotal(e)) return undefined;
    const only = isTotal(e) ? onlyAggregate(e.e, source) : e;
    return this.parts.add(e, (name) => {
      // A total is over other rows, and is in each row of its window.
      const value = isTotal(e)
        ? outerValue(this.dialect, this.level, name)
        : this.dialect.sqlAnyValue(this.level.groupSet, name);
      this.reads.set(name, value);
      return only && startsAtZero(only) ? `COALESCE(${value}, 0)` : `(${value})`;
    });
  };
}

const found = new WeakMap<Level, Totals>();

patch(QueryQuery, "generateStage0Fields", function (writeFields, level, output, stages) {
  writeFields(level, output, stages);
  if (!canBeEmpty(level) || canBeDropped(level)) return;
  const totals = new Totals(this.parent.dialect, level, output.columns);
  found.set(level, totals);
  output.columns.push(...totals.parts.columns);
});

patch(QueryQuery, "generateSQLStage0", function (writeFirst, stages) {
  const first = writeFirst(stages);
  if (!needsRow(this.rootResult)) return first;
  const [, ...names] = found.get(this.rootResult)!.columns.map(({ name }) => name);
  return stages.addStage(
    `SELECT COALESCE(group_set, ${ADDED}) as group_set, ${names.join(", ")}\n` +
      `FROM (SELECT 1 as __one) as __one LEFT JOIN ${first} ON TRUE\n`,
  );
});

// Each depth of nests has a SELECT, which passes on only the columns that Malloy knows of.
patch(QueryQuery, "generateDepthNFields", function (passOn, depth, level, output, stages) {
  passOn(depth, level, output, stages);
  for (const [name, value] of found.get(level)?.reads ?? []) {
    output.columns.push({ sql: `${value} as ${name}`, name, isDimension: false });
  }
});

patch(QueryQuery, "generateTurtleSQL", function (writeNest, level, ...rest) {
  const write = () => writeNest(level, ...rest);
  const [dialect, totals] = [this.parent.dialect as NestWriter, found.get(level)];
  // Where `having:` drops the row, the other databases give a record of nulls.
  const givesNull = dialect.name === "postgres" && canBeDropped(level);
  if (!totals && !givesNull) return write();
  const valueOf = ({ rawName: name, sqlExpression: column }: Members[number]) => {
    const own = dialect.sqlAnyValue(level.groupSet, column);
    if (!totals || level.hasField(name)) return totals?.values.get(name) ?? own;
    // In the row of a level further out, an inner nest has been computed over no rows.
    const outer = outerValue(dialect, level, column, needsRow(level.root()) ? [ADDED] : []);
    const empty = orEmpty(dialect, level.allFields.get(name) as Level, outer);
    return `CASE WHEN ${hasRow(level)} THEN ${own} ELSE ${empty} END`;
  };
  const sqlCoaleseMeasuresInline = (_set: number, members: Members) =>
    dialect.sqlRecord(members.map((each) => ({ ...each, sqlExpression: valueOf(each) })));
  return overriding(this, { sqlCoaleseMeasuresInline }, write);
});

patch(QueryQuery, "genereateSQLCombineTurtles", function (writeLast, stages, previous) {
  const [root, { dialect }] = [this.rootResult, this.parent];
  if (canBeDropped(root)) {
    // With no GROUP BY, this SELECT would give a row of nulls for the row that was dropped. Malloy
    // ends it with this condition, as its WHERE.
    const { eliminateComputeGroupsSQL: withoutTotals } = root;
    root.eliminateComputeGroupsSQL = () =>
      `${withoutTotals.call(root) || "1=1"}\nHAVING ${hasRow(root)}`;
  }
  const [totals, values] = [found.get(root), new Map<string, string>()];
  for (const [name, field] of totals ? root.allFields : []) {
    const own = dialect.sqlAnyValue(root.groupSet, columnName(dialect, root, name));
    const selects = field.type === "query" && (field as Level).firstSegment.type === "project";
    const value = selects ? orEmpty(dialect, field as Level, own) : totals!.values.get(name);
    if (value) values.set(dialect.sqlQuoteIdentifier(name), value);
  }
  const sqlAnyValueLastTurtle = (column: string, set: number, name: string) =>
    values.has(name)
      ? `${values.get(name)} as ${name}`
      : dialect.sqlAnyValueLastTurtle(column, set, name);
  return overriding(this, { sqlAnyValueLastTurtle }, () => writeLast(stages, previous));
});
