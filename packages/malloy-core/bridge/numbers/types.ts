// The database's type of a number. Malloy knows only integers and floats, and takes a decimal for
// a float, so we carry this beside Malloy's own type.
import type { ir } from "../internals.ts";

export interface NumberType {
  /** From narrow to wide. An `integer` has at most 32 bits, as has a `real`. */
  kind: "integer" | "bigint" | "decimal" | "real" | "double";
  /** The digits after the point, unless the value is a float or has no fixed scale. */
  scale?: number;
}

export const INTEGER: NumberType = { kind: "integer", scale: 0 };
export const BIGINT: NumberType = { kind: "bigint", scale: 0 };
export const DOUBLE: NumberType = { kind: "double" };
export const decimal = (scale?: number): NumberType => ({ kind: "decimal", scale });

export const isFloat = (type?: NumberType) => type?.kind === "real" || type?.kind === "double";
export const isWhole = (type?: NumberType) => type?.kind === "integer" || type?.kind === "bigint";

/** The scale of a decimal that states none, where it is fixed. */
const DEFAULT_SCALES: Record<string, number> = { snowflake: 0, trino: 0, standardsql: 9 };

/** Reads a type's name. `full` may state the digits that `name` leaves out. */
export function parseNumberType(dialect: string, name: string, full = name) {
  const word = name.toLowerCase().replace(/\s*\(.*/s, "");
  if (/^(numeric|decimal|number)$/.test(word)) {
    const digits = full.match(/\(\s*\d+\s*(?:,\s*(-?\d+)\s*)?\)/);
    const scale = digits ? Math.max(Number(digits[1] ?? 0), 0) : DEFAULT_SCALES[dialect];
    return scale === 0 && dialect === "snowflake" ? BIGINT : decimal(scale); // Its only integer.
  }
  if (/^big(numeric|decimal)$/.test(word)) return decimal(38);
  if (/^(u?hugeint|ubigint)$/.test(word)) return decimal(0);
  if (/^(bigint|int8|int64|uinteger)$/.test(word)) return BIGINT;
  if (/^(u?tinyint|u?smallint|integer|int[24]?)$/.test(word)) return INTEGER;
  if (/^(real|float4)$/.test(word)) return { kind: "real" } as NumberType;
  if (/^(double( precision)?|float(8|64)?)$/.test(word)) return DOUBLE;
}

/** The type of a field, of a list's elements, or of an `operandOf`. */
export function numberTypeOf(holder: object | undefined): NumberType | undefined {
  const { databaseNumber } = (elementOf(holder) ?? {}) as { databaseNumber?: NumberType };
  return databaseNumber;
}

/** Malloy carries the extra property along, through `extend`, `rename:` and its copies. */
export function setNumberType<T extends object>(holder: T, type: NumberType | undefined): T {
  Object.assign(elementOf(holder)!, { databaseNumber: type });
  return holder;
}

/** Stands for the values that an aggregate or a window's sum takes. Malloy freezes the node itself. */
export const operandOf = (node: ir.Expr) => (node as { operand?: object }).operand;

export function addOperand(node: ir.Expr, type?: NumberType) {
  Object.assign(node, { operand: setNumberType({}, type) });
}

function elementOf(holder: object | undefined): object | undefined {
  const list = holder as ir.ArrayDef | undefined;
  const isPlainList = list?.type === "array" && list.elementTypeDef.type !== "record_element";
  return isPlainList && list.fields ? elementOf(list.fields[0]) : holder;
}
