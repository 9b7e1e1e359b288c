// Malloy cuts the value of a timestamp given to milliseconds, so `placed = $T` misses its row.
import type { ir } from "../internals.ts";
import { correction } from "../patches.ts";

const { amends } = correction("given-microseconds");

/** Put the digits of a supplied value back into the literal that Malloy has made of it. */
export function restoreMicroseconds(e: ir.Expr, value: unknown) {
  if (e.node === "arrayLiteral" && Array.isArray(value)) {
    e.kids.values.forEach((each, at) => restoreMicroseconds(each, value[at]));
  } else if (e.node === "timestampLiteral" || e.node === "timestamptzLiteral") {
    const digits = /:\d\d\.\d{3}(\d{1,3})/.exec(String(value))?.[1];
    if (Number(digits) && amends()) e.literal += digits;
  }
}
