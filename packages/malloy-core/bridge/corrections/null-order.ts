// Malloy sorts a query's nulls last, whichever way it sorts. It leaves their place to the database
// where a `limit:` picks the groups of a query with nests, and in a function's `order_by:`; on
// BigQuery also in a nest and for `calculate:`. So a "top 3" could be three nulls.
import { Dialect } from "@malloydata/malloy";
import { type ir, QueryQuery } from "../internals.ts";
import { columnName, type Level, levelsIn, measureOf } from "../levels/measures.ts";
import { correction, editingStages } from "../patches.ts";

const { amends, patch } = correction("null-order");

/** The direction in which a database has its nulls first. */
const NULLS_FIRST: Record<string, string | undefined> = {
  postgres: "desc",
  redshift: "desc",
  snowflake: "desc",
  standardsql: "asc",
};

const needsKey = (dialect: Dialect, direction = "asc") =>
  NULLS_FIRST[dialect.name] === direction.toLowerCase() && amends();

/** BigQuery refuses NULLS LAST in an aggregate and in many windows, so a key of its own says it. */
const keyFor = (value: string) => `CASE WHEN (${value}) IS NULL THEN 1 ELSE 0 END`;

/** Takes and returns the terms of an ORDER BY, each of which ends in its direction. */
export const withNullsLast = (dialect: Dialect, terms: string[]) =>
  terms.flatMap((term) => {
    const [, value, direction] = term.match(/^([^]*) (asc|desc)$/i)!;
    if (!needsKey(dialect, direction)) return [term];
    return dialect.name === "standardsql" ? [keyFor(value.trim()), term] : [`${term} NULLS LAST`];
  });

const number = (literal: string) => ({ node: "numberLiteral", literal });

patch(Dialect, "exprToSQL", function (exprToSQL, info, expr) {
  // DISTINCT allows no order but by its own values, of which `string_agg` drops the nulls.
  if (expr.node === "function_call" && expr.kids.orderBy && !/_distinct$/i.test(expr.name)) {
    expr.kids.orderBy = expr.kids.orderBy.flatMap((term) => {
      if (term.node !== "functionOrderBy" || !needsKey(this, term.dir)) return [term];
      const caseWhen = [{ node: "is-null", e: { node: "()", e: term.e } }];
      const e = {
        node: "case",
        kids: { caseWhen, caseThen: [number("1")], caseElse: number("0") },
      };
      return [{ node: "functionOrderBy", e, dir: undefined } as ir.FunctionOrderBy, term];
    });
  }
  return exprToSQL(info, expr);
});

/** The usual order is by a count or a sum, which is never null. */
const nullable = (level: Level) =>
  level.fieldNames(({ f }) => {
    const e = measureOf(f);
    return !(e?.node === "aggregate" && /count|distinct|sum/.test(e.function));
  });

/** The order of the window by which Malloy numbers a level's groups. */
const NUMBERING = /(?<= ORDER BY ) .*(?=\) END {2}as __row_number__)/g;

patch(QueryQuery, "generateSQLHavingLimit", function (dropGroups, stages, first) {
  const { dialect } = this.parent;
  const terms = levelsIn(this.rootResult)
    .flatMap((level) => nullable(level).map((name) => columnName(dialect, level, name)))
    .flatMap((column) =>
      ["asc", "ASC", "desc", "DESC"].map((direction) => ` ${column} ${direction}`)
    );
  const keyed = (order: string) =>
    terms.reduce(
      (sql, term) => sql.replace(term, () => withNullsLast(dialect, [term]).join(",")),
      order,
    );
  const edit = (sql: string) => sql.replace(NUMBERING, keyed);
  return editingStages(stages, edit, () => dropGroups(stages, first));
});
