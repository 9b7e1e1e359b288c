// A parameter has the type of its argument. Types are noted on a source's expressions, and each use
// of the source may pass other arguments, so each use gets its own copy of them.
import { isSourceDef } from "@malloydata/malloy";
import { type ir, NamedSource } from "../internals.ts";
import { correction } from "../patches.ts";
import { noteViews } from "./stages.ts";

const { amends, patch } = correction("number-types");

type Values = Map<string, ir.Expr | null>;

/** A copy in which each parameter is `bound` to its value. What was shared within it still is. */
function bind<T>(value: T, values: Values, copies = new Map<unknown, unknown>()): T {
  if (typeof value !== "object" || !value) return value;
  if (!copies.has(value)) copies.set(value, copyOf(value));
  return copies.get(value) as T;

  function copyOf(part: object) {
    if (Array.isArray(part)) return part.map((each) => bind(each, values, copies));
    const [node, join] = [part as ir.Expr, part as ir.SourceDef];
    if (node.node === "parameter") return { ...node, bound: values.get(node.path[0]) };
    if ("join" in join && isSourceDef(join)) return withArguments(join, values);
    const entries = Object.entries(part).map(([key, each]) => [key, bind(each, values, copies)]);
    return Object.setPrototypeOf(Object.fromEntries(entries), Object.getPrototypeOf(part));
  }
}

/** The arguments of a joined source may name the parameters of the `outer` one. */
function withArguments(source: ir.SourceDef, outer: Values): ir.SourceDef {
  const numbers = Object.values(source.arguments ?? {}).filter(({ type }) => type === "number");
  if (numbers.length === 0 || !amends()) return source;
  const values = new Map(numbers.map(({ name, value }) => [name, bind(value, outer)]));
  const { fields, filterList, sources } = source as ir.CompositeSourceDef;
  const copy = { ...source, ...bind({ fields, filterList, ...sources && { sources } }, values) };
  noteViews(copy.fields, copy);
  return copy;
}

patch(NamedSource, "withParameters", function (withParameters, ...all) {
  return withArguments(withParameters(...all), new Map());
});
