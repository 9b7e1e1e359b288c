// `source: large is above(least is 10)` loses its arguments wherever Malloy copies it: when it is
// imported, extended or joined.
import { DefineSource, type ir, NamedSource } from "../internals.ts";
import { correction } from "../patches.ts";

const { patch } = correction("bound-arguments");

patch(NamedSource, "withParameters", function (withParameters, space, parameters) {
  const copy = withParameters(space, parameters);
  const entry = this.modelEntry(this.ref)?.entry;
  if (!entry || !("arguments" in entry)) return copy;
  // The arguments may name the source's own parameters, which the copy does not have.
  if (Object.keys(entry.parameters ?? {}).length > 0) return copy;
  return { ...copy, arguments: { ...entry.arguments, ...copy.arguments } };
});

// Both are kept under one name, so in `twice(n::number) is above(n is n * 2)`, `above` gets `n`.
patch(DefineSource, "validateParameterShadowing", function (validate, ...all) {
  validate(...all);
  const passed = (all[1] as ir.SourceDef).arguments ?? {};
  for (const parameter of this.parameters ?? []) {
    const { name } = parameter;
    const value = Object.hasOwn(passed, name) ? passed[name].value : null;
    if (!value || (value.node === "parameter" && value.path[0] === name)) continue;
    parameter.logError(
      "parameter-name-conflict",
      `The parameter '${name}' would replace the value of '${name}' in the source that this one ` +
        `extends. Pass it on unchanged, as in SOURCE(${name}), or extend a source with no parameters.`,
    );
  }
});
