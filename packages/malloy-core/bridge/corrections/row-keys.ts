// Where a join or a nest repeats rows, Malloy tells them apart by a key, which must be unique, and
// must be null exactly where a join has no match.
import { nameOf } from "../expressions.ts";
import { type ir, PrimaryKey, QueryStruct, RefinedSource } from "../internals.ts";
import { correction } from "../patches.ts";

const { patch } = correction("row-keys");

patch(RefinedSource, "withParameters", function (extend, ...all) {
  const source = extend(...all);
  const statesKey = this.refinement.list.some((each) => each instanceof PrimaryKey);
  return statesKey ? { ...source, statesKey } : source;
});

/** Whether this is a right or full join. */
export const addsRows = (field: ir.FieldDef | ir.StructDef) =>
  "matrixOperation" in field && /right|full/.test(field.matrixOperation ?? "");

/** Whether a condition holds only where the field at this path is equal to something. */
export function equates(e: ir.Expr | undefined, path: string[]): boolean {
  if (e?.node === "()") return equates(e.e, path);
  if (e?.node !== "and" && e?.node !== "=") return false;
  const isField = (side: ir.Expr) => side.node === "field" && `${side.path}` === `${path}`;
  return Object.values(e.kids).some(e.node === "=" ? isField : (side) => equates(side, path));
}

function isSafe(source: ir.StructDef, key: ir.FieldDef) {
  const join = "join" in source ? source.join : undefined;
  // A computed key, such as `concat(a, '-', b)`, may have a value even where a join has no match.
  if ("e" in key && key.e && (join || source.fields.some(addsRows))) return false;
  // Malloy takes a query's only dimension for its primary key. But a group may be null, and
  // `select:` may repeat a value. Neither matters in a `join_one` on that dimension.
  if ("statesKey" in source) return true;
  const { onExpression } = source as ir.JoinFieldDef;
  return join === "one" && !addsRows(source) &&
    equates(onExpression, [nameOf(source as ir.JoinFieldDef), nameOf(key)]);
}

/** The sources that one stage treats as if they stated no primary key. */
export const unkeyed = new WeakSet<QueryStruct>();

// Given no primary key, Malloy makes up a key for each row.
const primaryKey = patch(QueryStruct, "primaryKey", function (keyOf) {
  const key = unkeyed.has(this) ? undefined : keyOf();
  return key && !isSafe(this.structDef, key.fieldDef) ? undefined : key;
});

/** The `primary_key:` that the model states, even if it is not safe to use. */
export const statedKey = (struct: QueryStruct) =>
  "statesKey" in struct.structDef && !unkeyed.has(struct) ? primaryKey.call(struct) : undefined;

// For a list within a record, Malloy looks for the parent's key among the record's members.
patch(QueryStruct, "getChildByName", function (childNamed, name) {
  const holder = name === "__distinct_key" ? this.getJoinableParent() : this;
  return holder === this ? childNamed(name) : holder.getChildByName(name);
});
