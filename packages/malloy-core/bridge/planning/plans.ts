// Makes a stage read the rows that the planner has prepared. Malloy writes the rest of its SQL.
import type { ir, QueryQuery, QueryStruct, StageWriter } from "../internals.ts";
import { edited, havingsOf, measureOf } from "../levels/measures.ts";
import { shareSorts } from "./numbering.ts";
import { visitRowValues } from "./row-values.ts";

/** `malloy_core.planner.stages.Plan`. */
export interface Plan {
  steps: string[];
  rows: string;
  condition: string;
  dimensions: (string | null)[];
  aggregates: { columns: [ir.AggregateFunctionType, string][]; around: string[]; window: string }[];
  computes_totals: boolean;
  keys: string;
  rereads: number[];
  has_whole_groups: boolean;
  spare_keys: string[];
  materializes_rows: boolean;
}

/** What the plans of one query need besides its SQL. */
export class Needs {
  /** These three are as in `malloy_core.planner.premises.Planned`. */
  readonly keys = new Set<string>();
  readonly rereads = new Set<string>();
  readonly spareKeys = new Set<string>();
  /** For Postgres, by stage. It computes one that is not materialized anew for each reader. */
  readonly hints = new Map<string, "MATERIALIZED" | "NOT MATERIALIZED">();
}

/** See `malloy_core.planner.stages.relation`. */
const RELATION = /\0(\d+)\0/g;

export const written = (src: string[], args: ir.Expr[] = []): ir.Expr => (
  { node: "genericSQLExpr", src, kids: { args } }
);

function merged({ columns, around, window }: Plan["aggregates"][number]): ir.Expr {
  const args = columns.map(([name, column]) => {
    const e: ir.Expr = { node: "aggregate", function: name, e: written([column]) };
    return window ? edited(e, (sql) => `${name.toUpperCase()}(${sql}) ${window}`) : e;
  });
  // `levels/empty-totals.ts` must still see that a total is one sum, which is 0 over no rows.
  if (args.length > 1) return written(around, args);
  const [[name, column]] = columns;
  const ofOneRow = around.join(name === "sum" ? `COALESCE(${column}, 0)` : column);
  return Object.assign(edited(args[0], (sql) => around.join(sql)), { ofOneRow });
}

/** SQL for a `having:` in a group of one row, if it only compares aggregates and whole numbers. */
function forOneRow(e: ir.Expr, source: QueryStruct): string | undefined {
  if ("ofOneRow" in e) return e.ofOneRow as string;
  if (e.node === "numberLiteral") return /^\d+$/.test(e.literal) ? e.literal : undefined;
  if (e.node === "()") return "edit" in e ? undefined : forOneRow(e.e, source);
  if (e.node === "field") {
    const field = source.getFieldByName(e.path, e.at), measure = measureOf(field);
    return measure && forOneRow(measure, field.parent);
  }
  if (!/^([<>]=?|=|and|or)$/.test(e.node)) return;
  const { left, right } = (e as ir.BinaryExpr).kids;
  const sides = [left, right].map((each) => forOneRow(each, source));
  return sides.every(Boolean) ? `(${sides.join(` ${e.node} `)})` : undefined;
}

/** A SELECT on a stage's sources as a statement of its own, with the stages that it may read. */
function standalone(stage: QueryQuery, writer: StageWriter, select: string): string {
  const joins = [...stage.rootResult.joins.values()];
  const copy: StageWriter = Object.create(writer, {
    withs: { value: [...writer.withs] },
    stageNames: { value: [...writer.stageNames] },
  });
  const source = (_: string, at: string) => stage.getStructSourceSQL(joins[+at].queryStruct, copy);
  copy.addStage(select.replace(RELATION, source));
  return copy.generateSQLStages();
}

export function follow(stage: QueryQuery, plan: Plan, needs: Needs) {
  const root = stage.rootResult, joins = [...root.joins.values()];
  const [dimensions, aggregates] = [plan.dimensions.values(), plan.aggregates.values()];
  shareSorts(stage);
  visitRowValues(stage, {
    dimension() {
      const sql = dimensions.next().value;
      return sql ? written([sql]) : undefined;
    },
    aggregate: () => merged(aggregates.next().value!),
    computesTotals: plan.computes_totals,
  })();
  if (plan.computes_totals) {
    root.isComplexQuery = root.resultUsesUngrouped = false;
    root.ungroupedSets.clear();
  }
  // A group that `having:` will drop need not be formed.
  const havings = plan.has_whole_groups ? havingsOf(root) : [];
  for (const sql of [plan.condition, ...havings.map(({ e }) => forOneRow(e, stage.parent))]) {
    if (!sql) continue;
    const e = written([sql]);
    const condition = { node: "filterCondition", code: "", e, expressionType: "scalar" } as const;
    root.firstSegment.filterList!.push(condition);
  }
  // No row is repeated any more, so Malloy writes a plain SUM for each source.
  for (const join of joins) join.leafiest = true;

  stage.generateSQLJoins = (writer) => {
    const dialect = stage.parent.dialect.name;
    if (plan.keys) needs.keys.add(standalone(stage, writer, plan.keys));
    for (const select of plan.spare_keys) needs.spareKeys.add(standalone(stage, writer, select));
    for (const at of plan.rereads) {
      needs.rereads.add(standalone(stage, writer, `SELECT * FROM \0${at}\0 AS base`));
    }
    const names = new Map<number, string>();
    const relation = (at: number) =>
      at < joins.length
        ? stage.getStructSourceSQL(joins[at].queryStruct, writer)
        : writer.addStage(resolved(plan.steps[at - joins.length]));
    const resolved = (sql: string): string =>
      sql.replace(RELATION, (_, at) => {
        if (!names.has(+at)) names.set(+at, relation(+at));
        return names.get(+at)!;
      });
    const rows = resolved(plan.rows);
    for (const at of dialect === "postgres" ? plan.rereads : []) {
      const name = names.get(at)!; // Each reader's filters must reach it.
      if (writer.stageNames.includes(name)) needs.hints.set(name, "NOT MATERIALIZED");
    }
    if (plan.materializes_rows) needs.hints.set(rows, "MATERIALIZED");
    return `FROM ${rows} as base\n`;
  };
}
