// What code that writes Malloy must know: which names are free, and the types of columns.
import { type Column, fieldOf } from "./columns.ts";
import { getDialect, namespaces, tokenize } from "./internals.ts";
import { numberTypeOf } from "./numbers/types.ts";

export function wordOf(name: string) {
  // `type` is a name, but a cast of it starts with the keyword `type:`.
  const [first] = tokenize(`${name}::date`);
  return {
    plain: first.text === name && first.type === tokenize("a")[0].type,
    builtIn: new namespaces.GlobalNameSpace().getEntry(name) !== undefined,
  };
}

export function typeOf(dialect: string, column: Column) {
  const field = fieldOf(column, getDialect(dialect));
  return { type: field.type, number: numberTypeOf(field)?.kind ?? "" };
}
