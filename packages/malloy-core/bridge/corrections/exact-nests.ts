// Malloy takes a decimal for a float. On Trino it casts a decimal to a float as it goes into a nest.
// On Postgres and Snowflake it casts each number that is read from a nest, even a large integer.
import { nameOf } from "../expressions.ts";
import {
  FieldInstanceField,
  type ir,
  QueryQuery,
  type QueryStruct,
  references,
} from "../internals.ts";
import { isFloat, type NumberType, numberTypeOf, setNumberType } from "../numbers/types.ts";
import { correction } from "../patches.ts";

const { isActive, patch } = correction("exact-nests");

/** The database's type for a number in a nest, where it is known. */
export const nestedType = (field?: object) => isActive() ? numberTypeOf(field) : undefined;

/** The types of a stage's result, by name. */
function typesOf(stage: ir.PipeSegment) {
  return new Map(stage.outputStruct.fields.map((field) => [nameOf(field), numberTypeOf(field)]));
}

// As it writes SQL, Malloy describes each result anew, without the types that we noted.
patch(QueryQuery, "getResultStructDef", function (describe, result, isRoot) {
  const described = describe(result, isRoot);
  const types = typesOf((result ?? this.rootResult).firstSegment);
  for (const field of described.fields) {
    if (field.type === "number") setNumberType(field, types.get(field.name));
  }
  return described;
});

patch(QueryQuery, "buildDialectFieldList", function (listMembers, result) {
  const types = typesOf(result.firstSegment);
  return listMembers(result).map((member) =>
    member.typeDef.type === "number"
      ? { ...member, typeDef: setNumberType({ ...member.typeDef }, types.get(member.rawName)) }
      : member
  );
});

interface MemberReader {
  /** Makes Malloy's SQL for a number in a nest, list or record give its exact value. */
  readMember?(sql: string, type: NumberType, isInList: boolean): string;
}

function exactly(sql: string, parent: QueryStruct, field?: ir.FieldDef) {
  const type = field?.type === "number" ? nestedType(field) : undefined;
  const isMember = /^(array|record|nest_source)$/.test(parent.structDef.type);
  if (!type || isFloat(type) || !isMember) return sql;
  const isInList = parent.structDef.type === "array";
  return (parent.dialect as MemberReader).readMember?.(sql, type, isInList) ?? sql;
}

// Malloy calls this for a field that an expression names, and the next for one that is selected.
patch(references, "sqlFullChildReference", function (refer, parent, name, expand) {
  return exactly(refer(parent, name, expand), parent, parent.getChildByName(name)?.fieldDef);
});

patch(FieldInstanceField, "generateExpression", function (select) {
  const [sql, { parent, fieldDef }] = [select(), this.f];
  return "e" in fieldDef && fieldDef.e ? sql : exactly(sql, parent, fieldDef);
});
