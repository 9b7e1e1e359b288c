// To apply `limit:` to nests side by side, Malloy sorts all the groups once for each nest. One sort
// by the columns of them all gives the same numbers, since a nest's columns are null in the others.
import { expressionIsAnalytic } from "@malloydata/malloy";
import type { QueryQuery } from "../internals.ts";
import { expressionTypeOf, type Level, levelsIn } from "../levels/measures.ts";
import { editingStages } from "../patches.ts";

/** A `having:` lengthens the partition, and so its nest keeps a sort of its own. */
const WINDOW =
  /(ROW_NUMBER\(\) OVER \(PARTITION BY .*group_set) ORDER BY (.*)(?=\) END {2}as __row_n)/g;

function withOneSort(sql: string): string {
  const windows = [...sql.matchAll(WINDOW)];
  return sql.replace(WINDOW, (_, start) => {
    const orders = windows.filter((each) => each[1] === start).map((each) => each[2]);
    return `${start} ORDER BY ${orders.join(",")}`;
  });
}

export function shareSorts(stage: QueryQuery) {
  // A total or a calculation may have a value in the rows of another nest.
  const hasWindows = (level: Level) =>
    level.resultUsesUngrouped ||
    level.fieldNames(({ f }) => expressionIsAnalytic(expressionTypeOf(f))).length > 0;
  if (levelsIn(stage.rootResult).some(hasWindows)) return;
  const dropGroups = stage.generateSQLHavingLimit.bind(stage);
  stage.generateSQLHavingLimit = (stages, first) =>
    editingStages(stages, withOneSort, () => dropGroups(stages, first));
}
