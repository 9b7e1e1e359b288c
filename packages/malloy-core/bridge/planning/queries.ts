// Writes a query's SQL as Malloy does, and lets the planner see or change each stage first.
import { startOf } from "../claims/groups.ts";
import { type ir, makeQueryModel, QueryQuery, QueryStruct, StageWriter } from "../internals.ts";
import type { Model } from "../claims/stage.ts";
import { isHaving } from "../levels/measures.ts";
import { describe } from "./description.ts";
import { follow, Needs, type Plan } from "./plans.ts";

export interface Place {
  /** It is the same each time that the query is written. */
  id: string;
  /** Whether a later stage, or a query that reads this one, may keep only some of its rows. */
  isNarrowed: boolean;
  /** The SQL behind a source, once the stage has been written. */
  textOf(source: ir.StructDef): string;
}

/** Is given a stage before its SQL is written. What it returns is called afterwards. */
type Visit = (stage: QueryQuery, place: Place) => (() => void) | void;

const hasFilter = (holder: { filterList?: ir.FilterCondition[] }) =>
  holder.filterList?.some((each) => !isHaving(each)) ?? false;

export function write(top: ir.Query, def: ir.ModelDef, visit: Visit): string {
  const model = makeQueryModel(def) as unknown as Model;
  const writer = new StageWriter(true, undefined);
  const texts = new Map<ir.Query, string>();

  function writeQuery(query: ir.Query, id: string, isJoined: boolean, isNarrowed: boolean) {
    const { pipeline, filterList, sourceArguments } = query, first = writer.withs.length;
    let struct = new QueryStruct(startOf(query, def), sourceArguments, { model }, {});
    let name = "";
    for (const [index, segment] of pipeline.entries()) {
      const view = index === 0 ? { pipeline, filterList } : { pipeline: [segment] };
      const stage = QueryQuery.makeQuery(
        { type: "turtle", name: "stage", ...view },
        struct,
        writer,
        isJoined,
        (each) => model.structs.get(each),
      );
      stage.prepare(writer);
      const earlier = writer.withs.slice(first).join("\n");
      const place: Place = {
        id: `${id}${index}`,
        isNarrowed: isNarrowed || pipeline.slice(index + 1).some(hasFilter),
        textOf: (source) => {
          if (source.type === "query_source") return texts.get(source.query)!;
          if (source.type === "sql_select") return source.selectStr;
          return source.type === "finalize" ? earlier : "";
        },
      };
      writeSourcesOf(stage, place);
      const finish = visit(stage, place);
      name = stage.generateSQL(writer);
      finish?.();
      const result = { ...stage.getResultStructDef(), name, type: "finalize" as const };
      struct = new QueryStruct(result, undefined, { model }, {});
    }
    texts.set(query, writer.withs.slice(first).join("\n"));
    return name;
  }

  /** The queries that a stage starts from or joins are written here too. */
  function writeSourcesOf(stage: QueryQuery, { id, isNarrowed }: Place) {
    const sources = [...stage.rootResult.joins.values()].map((join) => join.queryStruct.structDef);
    const narrows = isNarrowed || hasFilter(stage.firstSegment) ||
      sources.some((each) => hasFilter(each as ir.SourceDef));
    const compile = stage["compileQueryToStages"].bind(stage);
    stage["compileQueryToStages"] = (query, options, stages, isJoined) => {
      // A query in a SQL block has a WITH of its own.
      if (stages !== writer) return compile(query, options, stages, isJoined);
      const at = sources.findIndex((each) => each.type === "query_source" && each.query === query);
      const lastStageName = writeQuery(query, `${id}/${at}/`, isJoined, narrows);
      return { lastStageName, stageWriter: writer };
    };
  }

  writeQuery(top, "", false, false);
  return writer.generateSQLStages();
}

/** The stages that can be described, by id, and the SQL that the query has with no plan. */
export function stagesOf(query: ir.Query, def: ir.ModelDef) {
  const stages: Record<string, object> = {};
  const sql = write(query, def, (stage, place) => {
    const finish = describe(stage, place);
    return finish && (() => stages[place.id] = finish());
  });
  return { stages, sql };
}

/** Returns a `malloy_core.planner.premises.Planned`. */
export function planned(query: ir.Query, def: ir.ModelDef, plans: Record<string, Plan>) {
  const needs = new Needs(), { keys, rereads, spareKeys, hints } = needs;
  let sql = write(query, def, (stage, { id }) => plans[id] && follow(stage, plans[id], needs));
  for (const [name, hint] of hints) {
    // Malloy indents whatever is inside a stage, so only the stage's own heading matches.
    sql = sql.replace(new RegExp(`^(WITH|,) ${name} AS `, "m"), `$&${hint} `);
  }
  return { sql, keys: [...keys], rereads: [...rereads], spare_keys: [...spareKeys] };
}
