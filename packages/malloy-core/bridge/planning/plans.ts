// Makes a stage read the rows that the planner has prepared. Malloy writes the rest of its SQL.
import type { ir, QueryQuery, StageWriter } from "../internals.ts";
import { edited } from "../levels/measures.ts";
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
}

/** What the plans of one query need besides its SQL. */
export interface Needs {
  /** These two are as in `malloy_core.planner.premises.Planned`. */
  keys: Set<string>;
  rereads: Set<string>;
  /** The stages that Postgres must compute anew for each reader, so that filters reach them. */
  inlined: Set<string>;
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
  return args.length === 1 ? edited(args[0], (sql) => around.join(sql)) : written(around, args);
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
  if (plan.condition) {
    const e = written([plan.condition]);
    const condition = { node: "filterCondition", code: "", e, expressionType: "scalar" } as const;
    root.firstSegment.filterList!.push(condition);
  }
  // No row is repeated any more, so Malloy writes a plain SUM for each source.
  for (const join of joins) join.leafiest = true;

  stage.generateSQLJoins = (writer) => {
    const dialect = stage.parent.dialect.name;
    if (plan.keys) needs.keys.add(standalone(stage, writer, plan.keys));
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
      if (writer.stageNames.includes(names.get(at)!)) needs.inlined.add(names.get(at)!);
    }
    return `FROM ${rows} as base\n`;
  };
}
