// What a caller's own query needs from the compiler, beyond what a file's does.
import { expressionIsCalculation, isAtomic, isJoined } from "@malloydata/malloy";
import { nameOf } from "./expressions.ts";
import { grammar as g, type ir, tokenize } from "./internals.ts";
import { docOf } from "./notes.ts";
import { Refusal } from "./problems.ts";
import { describeFields, notesOf } from "./results.ts";
import { isNote } from "./tree.ts";

const { RUN, QUERY, SOURCE, GIVEN, TYPE, IMPORT, EXPORT, SEMI, EOF } = g.MalloyParser;

/** Where `run:` is missing, if the text starts with an expression and not with a statement. */
export function expressionStart(code: string) {
  const first = tokenize(code)
    .find((token) => token.channel === 0 && token.type !== SEMI && !isNote(token))!;
  const isStatement = [RUN, QUERY, SOURCE, GIVEN, TYPE, IMPORT, EXPORT, EOF].includes(first.type);
  return { start: isStatement ? null : first.startIndex };
}

const isPublic = (field: ir.FieldDef) => !field.accessModifier;
const hasFields = (field: ir.FieldDef) => isJoined(field) && isPublic(field);

/** The public fields, joins and views of a source, or of the join at the end of a path. */
export function membersOf(source: ir.SourceDef, path: string[]): object[] {
  let fields = source.fields;
  for (const name of path) {
    const join = fields.find((field) => hasFields(field) && nameOf(field) === name);
    if (!join) {
      const known = fields.filter(hasFields).map(nameOf).join(", ") || "none";
      throw new Refusal(`There is no join "${name}". The joins are: ${known}.`);
    }
    fields = (join as ir.StructDef).fields;
  }
  return fields.filter(isPublic).map((field) => {
    if (isAtomic(field)) {
      const measure = expressionIsCalculation(field.expressionType);
      return { ...describeFields([field])[0], measure };
    }
    const type = isJoined(field) ? `join_${field.join}` : "view";
    return { name: nameOf(field), type, doc: docOf(notesOf(field.annotations)) };
  });
}
