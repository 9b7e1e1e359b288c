import { type Dialect, StandardSQLDialect } from "@malloydata/malloy";
import { withExactSums } from "../corrections/exact-sums.ts";
import { withNullsLast } from "../corrections/null-order.ts";
import type { Members } from "../levels/empty-totals.ts";
import { addOperand, DOUBLE, isWhole, type NumberType } from "../numbers/types.ts";

export class BigQuery extends withExactSums(StandardSQLDialect) {
  override exprToSQL(...[info, expr]: Parameters<Dialect["exprToSQL"]>) {
    // Across a fan-out, an average stays a float. A NUMERIC would keep only nine of its places.
    if (expr.node === "aggregate" && expr.function === "avg") addOperand(expr, DOUBLE);
    return super.exprToSQL(info, expr);
  }

  override sqlOrderBy(...[terms, place]: Parameters<Dialect["sqlOrderBy"]>) {
    return super.sqlOrderBy(place === "query" ? terms : withNullsLast(this, terms), place);
  }

  emptyList = "[]";

  sqlRecord(members: Members) {
    const named = members.map((each) => `${each.sqlExpression} as ${each.sqlOutputName}`);
    return `STRUCT(${named.join(", ")})`;
  }

  /** A BIGNUMERIC has 38 digits on each side of the point. */
  override sumOncePerKey(key: string, value: string, type?: NumberType) {
    const hash = this.sqlSumDistinctHashedKey(key);
    const marked = `CAST(COALESCE(${value}, 0) AS BIGNUMERIC) + ${hash}`;
    const sum = `(SUM(DISTINCT ${marked}) - SUM(DISTINCT ${hash}))`;
    if (type?.scale === undefined) return `CAST(${sum} AS FLOAT64)`;
    return type.scale > 9 ? sum : `CAST(${sum} AS ${isWhole(type) ? "INT64" : "NUMERIC"})`;
  }
}
