// What `malloy_core.planner.rollups` asks of a rollup's query, and of a query that may read one.
import { Term } from "../claims/terms.ts";
import type { ir, QueryQuery } from "../internals.ts";
import { onlyAggregate } from "../levels/empty-totals.ts";
import { isAggregate, isHaving, measureOf, referenceTo, rewriteField } from "../levels/measures.ts";
import { coreOf, Grain, OffGrain } from "./grains.ts";
import { follow, Needs, type Plan } from "./plans.ts";
import { write } from "./queries.ts";
import { visitRowValues } from "./row-values.ts";

const OWN_STAGE = "0";

/** Each field of a rollup's query, as a `malloy_core.planner.rollups.aggregation._Member`. */
export function rollupMembers(query: ir.Query, def: ir.ModelDef) {
  const members: object[] = [];
  write(query, def, ({ rootResult, parent }, { id }) => {
    for (const name of id === OWN_STAGE ? rootResult.fieldNames(() => true) : []) {
      const { f } = rootResult.getField(name), calls: string[] = [];
      rewriteField(f, (e) => {
        if (isAggregate(e)) calls.push(e.node === "aggregate" ? "" : e.name);
        return isAggregate(e) ? e : undefined;
      });
      const measure = measureOf(f);
      const sql = measure ? "" : coreOf(new Term(rootResult, parent, referenceTo(f))).sql;
      members.push({ name, sql, calls, is_plain: Boolean(onlyAggregate(measure, f.parent)) });
    }
  });
  return { members };
}

/** The SQL that stores the rows of a plan. Each column is a name and its SQL. */
export function rollupSQL(query: ir.Query, def: ir.ModelDef, plan: Plan, columns: string[][]) {
  const sql = write(query, def, (stage, { id }) => {
    if (id !== OWN_STAGE) return;
    const quote = (name: string) => stage.parent.dialect.sqlQuoteIdentifier(name);
    const listed = columns.map(([name, value]) => `  ${value} as ${quote(name)}`).join(",\n");
    follow(stage, plan, new Needs());
    stage.generateSQL = (writer) =>
      writer.addStage(`SELECT\n${listed}\n${stage.generateSQLJoins(writer)}`);
  });
  return { sql };
}

/** A rollup's grain, as `Grain` takes it, and the SQL of the conditions that its rows meet. */
export type Offer = [columns: [string, string][], filters: string[]];

/** A `malloy_core.planner.rollups.matching.OnGrain`. */
function onGrain(stage: QueryQuery, [columns, met]: Offer) {
  const grain = new Grain(new Map(columns)), filters: string[] = [];
  const sql: Record<string, string> = {}, lacks: Record<string, string> = {};
  const note = (term: Term) => {
    try {
      sql[term.sql] = grain.sqlOf(term);
    } catch (error) {
      if (!(error instanceof OffGrain)) throw error;
      lacks[term.sql] = error.message;
    }
  };
  // A dimension of the grain may be several conditions, of which the rollup knows only the whole.
  const noteFilter = (term: Term) => {
    if (term.conjuncts.every((each) => met.includes(each.sql))) return;
    note(term);
    if (term.sql in sql || term.conjuncts[0] === term) filters.push(term.sql);
    else term.parts.forEach(noteFilter);
  };
  const { rootResult, parent } = stage;
  for (const each of rootResult.firstSegment.filterList ?? []) {
    if (!isHaving(each)) noteFilter(new Term(rootResult, parent, each));
  }
  visitRowValues(stage, {
    dimension: note,
    aggregate({ node, level, source, filters }) {
      filters.forEach(note);
      if (/min|max/.test(node.function)) note(new Term(level, source, node.e));
      return node;
    },
  });
  return { sql, lacks, filters };
}

/** Some stages on the grain of each rollup that may cover them, and the stages that have joins. */
export function onGrains(query: ir.Query, def: ir.ModelDef, offers: Record<string, Offer[]>) {
  const stages: Record<string, object[]> = {}, joining: string[] = [];
  write(query, def, (stage, { id }) => {
    if (stage.rootResult.joins.size > 1) joining.push(id);
    if (offers[id]) stages[id] = offers[id].map((each) => onGrain(stage, each));
  });
  return { stages, joining };
}
