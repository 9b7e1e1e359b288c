// A parameter has the type of its argument. Types are noted on a source's expressions, and each use
// of the source may pass other arguments, so each set of their types gets its own copy.
import { isSourceDef } from "@malloydata/malloy";
import { type ir, NamedSource } from "../internals.ts";
import { correction } from "../patches.ts";
import { Inference } from "./inference.ts";
import { noteViews } from "./stages.ts";
import { type NumberType, setNumberType } from "./types.ts";

const { amends, patch } = correction("number-types");

type Types = Record<string, NumberType | undefined>;

/** By the parameters' types. Without these, each level of joins would multiply the copies. */
const copiesByTypes = new Map<string, WeakMap<object, object>>();

/** A copy in which each parameter has its type. What was shared still is. */
function typed<T>(whole: T, types: Types): T {
  const key = JSON.stringify(types);
  const copies = copiesByTypes.get(key) ?? new WeakMap<object, object>();
  copiesByTypes.set(key, copies);
  return shared(whole) as T;

  function shared(value: unknown): unknown {
    if (typeof value !== "object" || !value) return value;
    if (!copies.has(value)) copies.set(value, copyOf(value));
    return copies.get(value);
  }

  function copyOf(part: object): object {
    if (Array.isArray(part)) return part.map(shared);
    const [node, join] = [part as ir.Expr, part as ir.SourceDef];
    if (node.node === "parameter") return setNumberType({ ...node }, types[node.path[0]]);
    if ("join" in join && isSourceDef(join)) return withArguments(join, types);
    const entries = Object.entries(part).map(([key, each]) => [key, shared(each)]);
    return Object.setPrototypeOf(Object.fromEntries(entries), Object.getPrototypeOf(part));
  }
}

/** The arguments of a joined source may name the parameters of the `outer` one. */
function withArguments(source: ir.SourceDef, outer: Types): ir.SourceDef {
  const numbers = Object.values(source.arguments ?? {}).filter(({ type }) => type === "number");
  if (numbers.length === 0 || !amends()) return source;
  const inference = new Inference(source.dialect, source);
  const types = Object.fromEntries(numbers.map(({ name, value }) => {
    return [name, value ? inference.expression(typed(value, outer), source) : undefined];
  }));
  const { fields, filterList, sources } = source as ir.CompositeSourceDef;
  const copy = { ...source, ...typed({ fields, filterList, ...sources && { sources } }, types) };
  noteViews(copy.fields, copy);
  return copy;
}

patch(NamedSource, "withParameters", function (withParameters, ...all) {
  return withArguments(withParameters(...all), {});
});
