import { type Dialect, isBasicArray, TrinoDialect } from "@malloydata/malloy";
import { exactCall } from "../corrections/exact-decimals.ts";
import { nestedType } from "../corrections/exact-nests.ts";
import { scaledSum, withExactSums } from "../corrections/exact-sums.ts";
import type { ir } from "../internals.ts";
import type { Members } from "../levels/empty-totals.ts";
import { isFloat, isWhole, type NumberType } from "../numbers/types.ts";
import { correction, replaceIn } from "../patches.ts";
import { averageAsFloat } from "./casts.ts";

type Arguments<Name extends keyof TrinoDialect> = TrinoDialect[Name] extends
  (...all: infer All) => unknown ? All
  : never;

/** To Trino, a TIMESTAMP has milliseconds, so a cast to it would round 23:59:59.9999 up. */
const keepMicroseconds = (sql: string) =>
  replaceIn(sql, / AS TIMESTAMP(\(6\))?\)$/, " AS TIMESTAMP(6))");

/** Trino writes the float 2.5 as 2.5E0. Malloy cannot tell a float from a decimal, so SQL does. */
function numberAsText(value: string) {
  const text = `CAST(${value} AS VARCHAR)`;
  const digits = "CAST(CAST(_found[1] AS DECIMAL(38,20)) AS VARCHAR)";
  const trimmed = String.raw`REGEXP_REPLACE(${digits}, '(\.\d+?)0*$', '$1')`;
  const plain = String
    .raw`REGEXP_REPLACE(${text}, '^(.*E(?:-[1-4]|\d|1[0-5]))$', _found -> ${trimmed})`;
  return `IF(TYPEOF(${value}) IN ('double', 'real'), ${plain}, ${text})`;
}

/** In a replacement, Malloy's first group is \1. Trino's is $1, so there a plain $ is \$. */
const withTrinoGroups = (replacement: string) =>
  String
    .raw`REGEXP_REPLACE(${replacement}, '\\(\d)|(\\\\?|\$)', _found -> COALESCE('$' || _found[1], '\' || SUBSTR(_found[2], -1)))`;

/** An instant has a zone of its own, which Trino's date functions use and Iceberg does not store. */
function useUtc(expr: Arguments<"exprToSQL">[1]) {
  if (expr.node === "cast" && expr.srcType?.type === "timestamptz") {
    expr.e.sql = `at_timezone(${expr.e.sql}, 'UTC')`;
  }
  let time;
  if (expr.node === "trunc" || expr.node === "extract") time = expr.e;
  if (expr.node === "delta") time = expr.kids.base;
  if (time?.typeDef?.type === "timestamptz") time.sql = `at_timezone(${time.sql}, 'UTC')`;
}

/** A number's digits, without its sign, point and exponent, or the zeros at either end. */
const digitsOf = (value: string) =>
  String.raw`REGEXP_REPLACE(CAST(${value} AS VARCHAR), '^[-0.]+|[0.]*(E.*)?$|\.')`;

/** The value, unless a float would have other digits. A float holds any 15. */
function withinFloat(name: string, value: string) {
  const [type, digits] = [`TYPEOF(${value})`, digitsOf(value)];
  const changes = `${type} NOT IN ('double', 'real') AND LENGTH(${digits}) > 15 AND ` +
    `${digits} <> ${digitsOf(`CAST(${value} AS DOUBLE)`)}`;
  const fault = `'${name} is ' || CAST(${value} AS VARCHAR) || ', which a nest would round to a ` +
    `float, since Malloy cannot tell its type. Cast it with ::"' || ${type} || '".'`;
  return `IF(${changes}, fail(${fault}), ${value})`;
}

/**
 * A nest casts a number of unknown type to the type that Malloy takes it for, which may round it.
 * That is a float, or for the likes of `pow!(id, -1)` an integer.
 */
function refuseRounding(fields: Arguments<"buildTypeExpression">[0]) {
  return fields.map((field) => {
    const { typeDef, sqlExpression: value } = field;
    if (typeDef.type !== "number" || nestedType(typeDef)) return field;
    const name = field.rawName.replaceAll("'", "''");
    if ((typeDef.numberType ?? "float") === "float") {
      const amends = correction("exact-nests").amends();
      return amends ? { ...field, sqlExpression: withinFloat(name, value) } : field;
    }
    const fault =
      `'Malloy takes ${name} for an integer, and it has a fraction. Multiply it by 1.0.'`;
    return { ...field, sqlExpression: `IF((${value}) % 1 <> 0, fail(${fault}), ${value})` };
  });
}

/** Adds up in the values' own type. It holds a whole group in memory, on one worker. */
function sumOfMap(key: string, value: string, filter: string) {
  const zero = `IF(FALSE, MIN(${value}) * BIGINT '1' * BIGINT '1', 0)`; // Widened, as by SUM.
  const values = `MAP_VALUES(MAP_AGG(${key}, ${value}) FILTER (WHERE ${filter}))`;
  return `REDUCE(${values}, ${zero}, (_sum, _value) -> _sum + _value, _sum -> _sum)`;
}

export class Trino extends withExactSums(TrinoDialect) {
  // Malloy's connector strips a timestamp's precision itself, and maps no `json`, `real` or `char`.
  override sqlTypeToMalloyType(type: string): ReturnType<Dialect["sqlTypeToMalloyType"]> {
    if (type === "json") return { type };
    const known = type.replace(/^real$/, "double").replace(/^char\b/, "varchar");
    return super.sqlTypeToMalloyType(known.replace(/^timestamp\(\d+\)/, "timestamp"));
  }

  // Each value in a nest is cast to this type. A sum of integers does not fit in an INTEGER.
  override malloyTypeToSQLType(...[type]: Arguments<"malloyTypeToSQLType">): string {
    if (isBasicArray(type) && "fields" in type) {
      const [element] = (type as ir.ArrayDef).fields;
      return `ARRAY<${this.malloyTypeToSQLType(element as ir.AtomicFieldDef)}>`;
    }
    const known = type.type === "number" ? nestedType(type) : undefined;
    if (isWhole(known)) return "BIGINT";
    if (known) return known.scale === undefined ? "DOUBLE" : `DECIMAL(38,${known.scale})`;
    return super.malloyTypeToSQLType(type)
      .replace(/^INTEGER$/, "BIGINT")
      .replace(/^TIMESTAMP\b(?!\()/, "TIMESTAMP(6)");
  }

  override sqlAggregateTurtle(...[set, fields, ...rest]: Arguments<"sqlAggregateTurtle">) {
    // Malloy leaves a nest with no rows null.
    return `COALESCE(${super.sqlAggregateTurtle(set, refuseRounding(fields), ...rest)}, ARRAY[])`;
  }

  override sqlAnyValueTurtle(...[set, fields]: Arguments<"sqlAnyValueTurtle">) {
    return super.sqlAnyValueTurtle(set, refuseRounding(fields));
  }

  override sqlCoaleseMeasuresInline(...[set, fields]: Arguments<"sqlCoaleseMeasuresInline">) {
    return super.sqlCoaleseMeasuresInline(set, refuseRounding(fields));
  }

  // Malloy leaves the names of a nest's last stage unquoted.
  override sqlCreateFunctionCombineLastStage(stage: string, members: Members) {
    const quoted = members.map((member) => {
      const name = this.sqlQuoteIdentifier(member.rawName);
      return { ...member, sqlExpression: name, sqlOutputName: name };
    });
    return super.sqlCreateFunctionCombineLastStage(
      stage,
      correction("nest-order").amends() ? quoted : members,
    );
  }

  emptyList = "ARRAY[]";

  sqlRecord(members: Members) {
    const values = refuseRounding(members).map((each) => each.sqlExpression);
    return `CAST(ROW(${values.join(", ")}) AS ROW(${this.buildTypeExpression(members)}))`;
  }

  override exprToSQL(...[info, expr]: Arguments<"exprToSQL">) {
    if (!info.queryTimezone) useUtc(expr);
    averageAsFloat(expr); // Trino rounds an average of decimals to their scale.
    const exact = exactCall(this.name, expr);
    if (exact) return exact;
    if (expr.node === "function_call" && expr.kids.args.length) {
      const values = expr.kids.args.map((value) => value.sql!);
      const name = expr.name.toLowerCase();
      // Malloy means to cast each argument, but its compiler drops the cast.
      if (name === "concat") return `(${values.map(this.castToString).join(" || ")})`;
      // Malloy rounds down, where other databases round towards zero.
      if (name === "div") return `TRUNCATE((${values[0]}) / (${values[1]}))`;
      if (name === "replace") {
        const [text, pattern, replacement] = values;
        return expr.overload.params[1].allowedTypes[0].type === "string"
          // Trino finds an empty pattern between every two characters.
          ? `REPLACE(${text}, ${pattern}, IF(${pattern} = '', SUBSTR(${replacement}, 1, 0), ${replacement}))`
          : `REGEXP_REPLACE(${text}, ${pattern}, ${withTrinoGroups(replacement)})`;
      }
    }
    return super.exprToSQL(info, expr);
  }

  // Malloy shifts by INTERVAL '1' DAY, which is 24 hours even when the clocks change.
  override sqlTruncate(...all: Arguments<"sqlTruncate">) {
    if (all[1] !== "week") return super.sqlTruncate(...all);
    return `DATE_ADD('day', -1, DATE_TRUNC('week', DATE_ADD('day', 1, ${all[0]})))`;
  }

  override sqlConvertFromCivilTime(...all: Arguments<"sqlConvertFromCivilTime">) {
    const sql = super.sqlConvertFromCivilTime(...all);
    return all[2].type === "timestamptz" ? sql : keepMicroseconds(sql);
  }

  override sqlCast(...[info, cast]: Arguments<"sqlCast">) {
    const toText = "dstType" in cast && cast.dstType.type === "string";
    if (toText && cast.srcType?.type === "number") return numberAsText(cast.e.sql!);
    const sql = super.sqlCast(info, cast);
    const toTimestamp = "dstType" in cast && cast.dstType.type === "timestamp" &&
      sql !== cast.e.sql;
    // The model's own SQL may end in such a cast too, as `placed::"TIMESTAMP"` does.
    return toTimestamp || sql.endsWith(" AS TIMESTAMP)") ? keepMicroseconds(sql) : sql;
  }

  // Malloy rounds down, so that 25 hours back would be -2 days, and gives a float.
  override sqlMeasureTimeExpr(...all: Arguments<"sqlMeasureTimeExpr">) {
    const sql = super.sqlMeasureTimeExpr(...all);
    if (sql.startsWith("DATE_DIFF(")) return sql; // Trino has this unit, so nothing is divided.
    return replaceIn(sql, /^FLOOR(\(.*\))$/s, (_, span) => `CAST(TRUNCATE${span} AS BIGINT)`);
  }

  override sqlTimestampLiteral(...all: Arguments<"sqlTimestampLiteral">) {
    const sql = super.sqlTimestampLiteral(...all);
    return sql.startsWith("TIMESTAMP '") ? sql : keepMicroseconds(sql);
  }

  override sumOncePerKey(key: string, value: string, type?: NumberType) {
    const hash = this.sqlSumDistinctHashedKey(key);
    if (type?.scale !== undefined) {
      const sum = scaledSum(hash, value, 38, type.scale);
      return isWhole(type) ? `CAST(${sum} AS BIGINT)` : sum;
    }
    if (!isFloat(type)) return sumOfMap(key, value, `(${value}) IS NOT NULL`);
    // A float of an ordinary size fits a decimal with all its bits. Only the others need the map.
    const float = `CAST(${value} AS DOUBLE)`;
    const fits = `(${float} = 0 OR ABS(${float}) BETWEEN POWER(2, -8) AND POWER(2, 36))`;
    const most = scaledSum(hash, `IF(${fits}, ${float}) * POWER(2, 60)`, 38, 0);
    const rest = sumOfMap(key, float, `NOT ${fits}`);
    return `(CAST(${most} AS DOUBLE) / POWER(2, 60) + COALESCE(${rest}, 0))`;
  }

  // Days run from 1 for Sunday to 7 for Saturday, and Malloy's remainder makes Saturday 0.
  override sqlTimeExtractExpr(...all: Arguments<"sqlTimeExtractExpr">) {
    const sql = super.sqlTimeExtractExpr(...all);
    return all[1].units === "day_of_week" ? `(mod(${sql} + 6, 7) + 1)` : sql;
  }
}
