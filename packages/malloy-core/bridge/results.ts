// Compiled sources and queries, in the shapes of `malloy_core.compile.types`.
import { Annotations, expressionIsCalculation, isAtomic } from "@malloydata/malloy";
import { nameOf } from "./expressions.ts";
import type { ir } from "./internals.ts";
import { docOf, tagsOf } from "./notes.ts";
import { isWhole, type NumberType, numberTypeOf } from "./numbers/types.ts";
import type { Scope } from "./tracing/traces.ts";

export const notesOf = (annotations?: ir.AnnotationsDef) => new Annotations(annotations).texts();

/** Of a nest's members, only the order of their own rows is reported. */
function orderOnly(scope?: Scope): Scope {
  return (name) => {
    const { orderedBy, members } = scope?.(name) ?? {};
    return { origins: new Set(), givens: new Set(), orderedBy, members };
  };
}

/** Malloy takes a decimal for a float, and some integers too. */
function describeNumber({ numberType }: ir.NumberTypeDef, known?: NumberType) {
  const isInteger = numberType === "integer" || numberType === "bigint";
  if (isWhole(known) && !isInteger) return { number_type: "bigint" };
  const isDecimal = known?.kind === "decimal" && !(isInteger && known.scale === 0);
  return isDecimal ? { number_type: "decimal", scale: known.scale } : { number_type: numberType };
}

/** Describe the columns, dimensions and measures among `fields`; not the joins or views. */
export function describeFields(fields: ir.FieldDef[], scope?: Scope): object[] {
  return (fields.filter(isAtomic) as ir.AtomicFieldDef[]).map((field) => {
    let [type, dimensions] = [field as ir.AtomicTypeDef, 0];
    while (type.type === "array") {
      dimensions++;
      if (type.elementTypeDef.type === "record_element") break;
      type = type.elementTypeDef;
    }
    const members = "fields" in type ? type.fields : undefined;
    const notes = notesOf(field.annotations);
    const trace = scope?.(nameOf(field));
    return {
      name: nameOf(field),
      type: members ? "record" : type.type,
      database_type: "databaseType" in field ? field.databaseType : undefined,
      dimensions,
      fields: describeFields(members ?? [], orderOnly(trace?.members)),
      ordered_by: trace?.orderedBy,
      ...type.type === "number" && describeNumber(type, numberTypeOf(field)),
      timeframe: "timeframe" in type ? type.timeframe : undefined,
      measure: field.resultMetadata
        ? field.resultMetadata.fieldKind === "measure"
        : expressionIsCalculation(field.expressionType),
      is_column: !field.e && !field.accessModifier,
      grain: trace?.grain,
      computed: trace?.computed,
      aggregated: trace?.aggregated,
      divided: trace?.divided,
      doc: docOf(notes),
      tags: tagsOf(notes, "").tags,
      origins: [...trace?.origins ?? []].sort().map((origin) => {
        const [kind, connection, text, column] = JSON.parse(origin);
        return { table: text, column, connection, definition: kind === "sql" ? "sql" : "" };
      }),
    };
  });
}

/** The order of a query's last stage, by the names of its columns. */
export function orderOf(query: ir.Query, result: ir.SourceDef): [string, string][] {
  const last = query.pipeline.at(-1);
  const terms = last && "orderBy" in last ? last.orderBy ?? [] : [];
  return terms.map(({ field, dir }) => [
    typeof field === "number" ? nameOf(result.fields[field - 1]) : field,
    dir ?? "asc",
  ]);
}
