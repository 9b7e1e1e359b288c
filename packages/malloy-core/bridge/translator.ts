// Compiles units: one definition each, importing the units of what it refers to.
import { isAtomic, MalloyTranslator, Model, sqlKey } from "@malloydata/malloy";
import { noteUnit } from "./claims/definitions.ts";
import { groupsOfQuery, startOf } from "./claims/groups.ts";
import { claimsOf } from "./claims/queries.ts";
import { type Column, fieldOf } from "./columns.ts";
import { restoreMicroseconds } from "./corrections/given-microseconds.ts";
import { enclosed } from "./corrections/parentheses.ts";
import { nameOf, statedOrder, unmarked } from "./expressions.ts";
import { evaluateInlineGivens, getDialect, type ir, resolveSuppliedGivens } from "./internals.ts";
import { tagsOf } from "./notes.ts";
import type { Plan } from "./planning/plans.ts";
import { planned, stagesOf } from "./planning/queries.ts";
import { type Offer, onGrains, rollupMembers, rollupSQL } from "./planning/rollups.ts";
import { problemOf, Refusal, withJoinedField } from "./problems.ts";
import { membersOf } from "./questions.ts";
import { describeFields, notesOf, orderOf } from "./results.ts";
import { edited, editsOf, followWatermark } from "./tracing/changes.ts";
import { drives } from "./tracing/groupings.ts";
import { Tracer } from "./tracing/tracer.ts";
import type { Block, Scope } from "./tracing/traces.ts";
import { usesOf } from "./tracing/uses.ts";

/** `malloy_core.compile.linker.Unit`. */
interface Unit {
  url: string;
  name: string;
  text: string;
  dialects: Record<string, string>;
  tables: [connection: string, path: string, marker: string][];
  given: { value: ir.GivenValue; utc: boolean; fallback: boolean; token: string | null } | null;
  given_marker: string | null;
  relation: string | null;
  moved: [connection: string, dialect: string] | null;
  piped: boolean;
  start: [url: string, how: "continues" | "repeats"] | null;
}

/** A unit that is being translated. */
interface Job {
  unit: Unit;
  translator: MalloyTranslator;
  imports: Map<string, Translated>;
  blocks: Map<string, Block>;
}

interface Translated {
  unit: Unit;
  def: ir.ModelDef;
  blocks: Map<string, Block>;
  /** How many stages its query has, and how many of them belong to a query that it continues. */
  stages: number;
  inherited: number;
}

interface Need {
  kind: "table" | "sql";
  connection: string;
  text: string;
}

type Answer = Need & { columns?: Column[]; error?: string };

function persistable(source: ir.NamedModelObject) {
  if (source.type === "query_source" || source.type === "sql_select") return source;
  throw new Refusal(
    "Only a source made from a query or a SQL block can be persisted. Remove #@ persist, or " +
      "start the source from `… -> { select: * }`.",
  );
}

/** A named query, that of a persisted source, or else the unit's `run:`. A SQL block has none. */
function queryOf(def: ir.ModelDef, name: string) {
  const named = (name ? def.contents[name] : def.queryList[0]) as ir.Query | ir.SourceDef;
  if ("pipeline" in named) return named;
  return named.type === "query_source" ? named.query : undefined;
}

/** The time zone that a query passes on to the stages that follow it. */
function zoneOf(source: ir.SourceDef): string | undefined {
  if (source.type !== "query_source") return undefined;
  const { pipeline, structRef } = source.query;
  const stated = pipeline.findLast((stage) => "queryTimezone" in stage && stage.queryTimezone);
  return (stated as ir.QuerySegment)?.queryTimezone ?? (structRef as ir.SourceDef).queryTimezone;
}

/** `malloy_core.compile.translator.Translator`. Python gives each translation an id. */
export class Translator {
  private readonly jobs = new Map<number, Job>();
  private readonly models = new Map<number, Translated>();

  /** Start on a unit. The reply is as for `answer`. */
  define(id: number, unit: Unit, ids: Record<string, number>) {
    const imports = new Map(
      Object.entries(ids).map(([url, each]) => [url, this.models.get(each)!]),
    );
    const translator = new MalloyTranslator(unit.url, unit.url, {
      urls: { [unit.url]: unit.text },
      connectionDialects: unit.dialects,
      translations: Object.fromEntries(
        [...imports].map((
          [url, { def }],
        ) => [url, unit.given_marker === null ? def : withoutMarkers(def)]),
      ),
    });
    const blocks = new Map([...imports.values()].flatMap((model) => [...model.blocks]));
    this.jobs.set(id, { unit, translator, imports, blocks });
    return this.answer(id, []);
  }

  /** Go on with these schemas. The reply has more needs, or problems, or neither when done. */
  answer(id: number, answers: Answer[]) {
    const job = this.jobs.get(id)!;
    this.jobs.delete(id);
    for (const answer of answers) supply(job, answer);
    const reply = job.translator.translate();
    if (!reply.final) {
      const needs = Object.values(reply.tables ?? {}).map(({ connectionName, tablePath }): Need => (
        { kind: "table", connection: connectionName, text: marked(job, connectionName, tablePath) }
      ));
      const block = reply.compileSQL;
      if (block) needs.push({ kind: "sql", connection: block.connection, text: block.selectStr });
      if (needs.length === 0) throw new Error(`Unexpected request: ${JSON.stringify(reply)}`);
      this.jobs.set(id, job);
      return { needs };
    }
    if (!reply.modelDef) {
      const imported = [...job.imports.values()].map(({ def, unit }) => def.contents[unit.name]);
      const errors = reply.problems!.filter((each) => each.severity === "error");
      return { problems: errors.map((each) => withJoinedField(problemOf(each), imported)) };
    }
    // The tree of imports doubles with each diamond, and nothing here reads it.
    const def = { ...reply.modelDef, dependencies: {}, references: [], modelAnnotations: {} };
    const { name, start } = job.unit;
    const named = name ? def.contents[name] : def.queryList[0];
    const before = start && job.imports.get(start[0]);
    const inherited = (start?.[1] === "continues" ? before?.stages : before?.inherited) ?? 0;
    const stages = "pipeline" in named ? named.pipeline.length : 0;
    const model = { unit: job.unit, def, blocks: job.blocks, stages, inherited };
    bindGiven(job, def);
    readFromRelation(job, model);
    noteUnit(def, name, job.unit.url);
    this.models.set(id, model);
    return {};
  }

  forget(id: number) {
    this.models.delete(id);
    return {};
  }

  /**
   * The SQL of a named query, of a persisted source, or else of the unit's `run:`.
   * Given a watermark and a key, the reply may have `unfiltered`: the SQL of `Compiler.changes`.
   */
  query(id: number, name: string, ...tagged: string[]) {
    const { def, blocks, inherited } = this.models.get(id)!;
    const tracer = new Tracer(def, blocks);
    const named = name ? def.contents[name] : def.queryList[0];
    const source = named.type && named.type !== "query" ? persistable(named as ir.SourceDef) : null;
    if (source?.type === "sql_select") {
      const { selectStr: sql, connection } = source;
      const { fields } = blocks.get(sql)!;
      return { ...replyOf(tracer, tracer.columns(source), fields, { sql, connection }), tagged };
    }
    const query = source ? source.query : named as ir.Query;
    const compile = () =>
      new Model({ ...def, queryList: [query] }, [], []).getPreparedQueryByIndex(0)
        .getPreparedResult()._rawQuery;
    const compiled = compile();
    const result = compiled.structs.at(-1)!;
    const scope = tracer.query(query, inherited);
    const watermark = tagged[0] ? followWatermark(tracer, scope, tagged[0]) : undefined;
    const reply = replyOf(tracer, scope, result.fields, {
      watermark: watermark?.origin,
      sql: compiled.sql,
      connection: compiled.connectionName,
      order_by: orderOf(query, result),
      ordered_by: statedOrder(query.pipeline),
      tags: tagsOf(notesOf(query.annotations), "").tags,
      timezone: compiled.queryTimezone,
      grouped_by: groupsOfQuery(query, def),
    });
    const edits = tagged.length ? editsOf(tracer, scope, tagged, watermark?.leading ?? []) : [];
    return { ...reply, tagged, unfiltered: edits.length ? edited(edits, compile).sql : undefined };
  }

  /** The stages of `query` that the planner can read. */
  stages(id: number, name: string) {
    const { def } = this.models.get(id)!, query = queryOf(def, name);
    return query ? stagesOf(query, def) : { stages: {} };
  }

  /** The SQL of `query`, with a plan for some of its `stages`. */
  planned(id: number, name: string, plans: Record<string, Plan>) {
    const { def } = this.models.get(id)!;
    return planned(queryOf(def, name)!, def, plans);
  }

  /** The grain and the measures of a rollup's query. */
  rollupMembers(id: number, name: string) {
    const { def } = this.models.get(id)!;
    return rollupMembers(queryOf(def, name)!, def);
  }

  /** The SQL that stores a rollup, from a plan for its query. */
  rollupSQL(id: number, name: string, plan: Plan, columns: string[][]) {
    const { def } = this.models.get(id)!;
    return rollupSQL(queryOf(def, name)!, def, plan, columns);
  }

  /** Some `stages`, in terms of the grains of the rollups that each is offered. */
  onGrains(id: number, name: string, offers: Record<string, Offer[]>) {
    const { def } = this.models.get(id)!;
    return onGrains(queryOf(def, name)!, def, offers);
  }

  /** The keys and joins that `query` relies on, as a query with no SQL. */
  claims(id: number, name: string, ...columns: string[]) {
    const { def, blocks } = this.models.get(id)!;
    const named = (name ? def.contents[name] : def.queryList[0]) as ir.Query | ir.SourceDef;
    const claims = claimsOf(named, def, columns).map((claim) => (
      { ...claim, table: claim.table ?? blocks.get(claim.select ?? "")?.stored?.relation }
    ));
    const { connection } = "pipeline" in named ? startOf(named, def) : named;
    return { query: { sql: "", connection, fields: [], claims } };
  }

  /** The columns that a source or query uses, beside a query with no SQL. */
  uses(id: number, name: string) {
    const { unit, def, blocks } = this.models.get(id)!;
    const named = (name ? def.contents[name] : def.queryList[0]) as ir.Query | ir.SourceDef;
    const { connection } = "pipeline" in named ? startOf(named, def) : named;
    return { query: { sql: "", connection, fields: [] }, uses: usesOf(named, def, blocks, unit) };
  }

  /** A source's fields, as a query with no SQL. */
  source(id: number, name: string) {
    const { def, blocks } = this.models.get(id)!;
    const source = def.contents[name] as ir.SourceDef;
    const fields = describeFields(source.fields, new Tracer(def, blocks).source(source));
    const keys = source.primaryKey ? [source.primaryKey] : [];
    return { query: { sql: "", connection: source.connection, fields, keys } };
  }

  /** What a query on a source, or on one of its joins, can name. It is a query with no SQL. */
  members(id: number, name: string, ...path: string[]) {
    const source = this.models.get(id)!.def.contents[name] as ir.SourceDef;
    return { query: { sql: "", connection: source.connection, fields: membersOf(source, path) } };
  }
}

function replyOf(tracer: Tracer, scope: Scope, columns: ir.FieldDef[], query: object) {
  const fields = describeFields(columns, scope); // This traces what is only named so far.
  const { zoned, filterGivens, volatile, calculates, blocks, fragments, groupings, bounds } =
    tracer.findings;
  const names = columns.map(nameOf);
  return {
    query: {
      ...query,
      fields,
      keys: scope.keys,
      zoned: [...zoned],
      givens: [...filterGivens],
      exclusive_givens: tracer.exclusiveGivens(),
      groupings: [
        ...groupings.describe(scope, names),
        ...bounds.describe(names.map((name) => [name, scope(name)?.value])),
      ],
      totals: names.filter((name) => scope(name)?.totalled),
      volatile,
      calculates,
    },
    blocks: blocks.map(([sql, block, givens]) => [sql, givens, drives(block, scope)]),
    fragments: [...fragments],
  };
}

/** A table's path, as Malloy writes it in SQL, between the markers of its placeholder. */
function marked({ unit }: Job, connection: string, path: string): string {
  const dialect = getDialect(unit.dialects[connection]);
  const [, , marker] = unit.tables.find(([name, typed]) => {
    const checked = dialect.sqlValidateTableName(typed);
    return name === connection && checked.ok && checked.canonical === path;
  })!;
  return marker + path + marker;
}

function supply({ unit, translator, blocks }: Job, answer: Answer) {
  const { kind, connection, text, columns, error } = answer;
  const edge = kind === "table" ? unit.tables[0][2].length : 0;
  const path = text.slice(edge, text.length - edge);
  const key = kind === "table" ? `${connection}:${path}` : sqlKey(connection, text);
  const zone = kind === "table" ? "tables" : "compileSQL";
  if (!columns) return translator.update({ errors: { [zone]: { [key]: error } } });
  const dialect = unit.dialects[connection];
  const fields = columns.map((column) => fieldOf(column, getDialect(dialect)));
  const shape = kind === "table"
    ? { type: "table", name: path, tablePath: text }
    : { type: "sql_select", name: key, selectStr: text };
  if (kind === "sql") blocks.set(text, { fields });
  translator.update({ [zone]: { [key]: { ...shape, connection, dialect, fields } } });
}

/** Malloy evaluates an inline given from other givens, and would refuse their markers. */
function withoutMarkers(def: ir.ModelDef): ir.ModelDef {
  const givens = Object.entries(def.givens ?? {}).map(([id, each]) => [
    id,
    { ...each, default: each.default && unmarked(each.default) },
  ]);
  return { ...def, givens: Object.fromEntries(givens) };
}

/**
 * A given's value becomes its default. That reaches SQL blocks and persisted sources too, where
 * Malloy ignores the values supplied to a query.
 */
function bindGiven({ unit, imports }: Job, def: ir.ModelDef) {
  const { name, given_marker: marker } = unit;
  const entry = def.contents[name];
  if (entry?.type !== "given") return;
  const declared = def.givens![entry.id];
  const given = unit.given?.fallback && declared.default ? null : unit.given;
  const supplied = resolveSuppliedGivens(given ? { [name]: given.value } : {}, def);
  supplied.forEach((each) => restoreMicroseconds(each, given?.value));
  const value = evaluateInlineGivens(supplied, def).get(entry.id) ??
    declared.default;
  for (const imported of imports.values()) Object.assign(def.givens!, imported.def.givens);
  if (!value) return;
  // Without a zone, a query's `timezone:` would move the instant.
  if (given?.utc && value.node === "timestampLiteral") value.timezone = "UTC";
  if (given?.token) Object.assign(value, { literal: given.token });
  const written = marker
    ? {
      node: "genericSQLExpr",
      src: [marker, marker],
      kids: { args: [enclosed(value)] },
      unmarked: value,
    }
    : enclosed(value);
  const givenUsage = given ? [] : declared.givenUsage;
  def.givens![entry.id] = {
    ...declared,
    default: written as ir.ConstantExpr,
    givenUsage,
    inline: false,
  };
}

/**
 * Make the unit's source read stored rows in place of computing them. It keeps what Malloy knows
 * and a table's schema would not tell: the primary key, the nests' types, docs and extensions.
 */
function readFromRelation({ unit, imports }: Job, { def, blocks }: Translated) {
  const { name, relation, moved, piped } = unit;
  if (relation === null) return;
  const source = persistable(def.contents[name]);
  const tracer = new Tracer(def, blocks);
  const [fields, scope] = source.type === "sql_select"
    ? [blocks.get(source.selectStr)!.fields, tracer.columns(source)]
    : [
      source.query.pipeline.at(-1)!.outputStruct.fields,
      tracer.query(source.query, [...imports.values()][0].inherited),
    ];
  const columns = new Map(
    fields.map(nameOf).map((column) => {
      const { grain, computed, divided } = scope(column) ?? {};
      return [column, { grain, computed, divided }];
    }),
  );
  const selectStr = `SELECT * FROM ${relation} AS kept`;
  // A source with no joins or views needs no other block, and a long chain would copy them all.
  if (source.fields.every(isAtomic)) blocks.clear();
  blocks.set(selectStr, { fields, stored: { relation, keys: scope.keys, columns } });
  const stored = {
    type: "sql_select",
    selectStr,
    query: undefined,
    selectSegments: undefined,
    queryTimezone: piped ? zoneOf(source) : source.queryTimezone,
    ...(moved && { connection: moved[0], dialect: moved[1] }),
  };
  def.contents[name] = { ...source, ...stored } as ir.SQLSourceDef;
}
