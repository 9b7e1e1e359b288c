// `orders.avg(orders.amount ?? 0)` is an average over orders. But an outer join leaves a row of nulls
// for a user who has none, and Malloy takes that for an order wherever the expression has a value.
import { childrenOf, nameOf } from "../expressions.ts";
import { FieldInstanceResultRoot, type ir, type QueryStruct } from "../internals.ts";
import { type Change, isAggregate, levelsIn, rewriteLevel } from "../levels/measures.ts";
import { correction } from "../patches.ts";
import { addsRows, equates, unkeyed } from "./row-keys.ts";

const { patch, amends } = correction("unmatched-rows");

/** Operators that are null if any operand is null. */
const STRICT =
  /^([-+*/%<>=]|[<>]=|\(\)|unary-|cast|trunc|extract|delta|timeDiff|like|regexpMatch)$/;
/** Functions that are null if their first argument is null. */
const STRICT_CALLS =
  /^(abs|round|floor|ceil|trunc|div|sqrt|ln|log|exp|pow|nullif|length|lower|upper|substr|trim)$/;

const isWithin = (inner: QueryStruct | undefined, outer: QueryStruct): boolean =>
  inner !== undefined && (inner === outer || isWithin(inner.parent, outer));

/** Proves that an expression is null, or a condition fails, where a source has no row. */
export class Absence {
  constructor(private readonly missing: QueryStruct) {}

  /** With `orZero`, 0 will do too, as it adds nothing to a sum. */
  isNull(e: ir.Expr, source: QueryStruct, orZero = false): boolean {
    const adds = (each: ir.Expr) => !this.isNull(each, source, orZero);
    switch (e.node) {
      case "null":
        return true;
      case "numberLiteral":
        return orZero && Number(e.literal) === 0;
      case "()":
        return !adds(e.e);
      case "field": {
        const { fieldDef, parent } = source.getFieldByName(e.path, e.at);
        if ("e" in fieldDef && fieldDef.e) return this.isNull(fieldDef.e, parent, orZero);
        // The first source's joins do have rows where a right join has no match for it.
        const isComputed = "e" in parent.structDef && parent.structDef.e;
        return !isComputed &&
          (this.missing.parent ? isWithin(parent, this.missing) : parent === this.missing);
      }
      case "coalesce":
        return !childrenOf(e).some(adds);
      case "case": {
        const { caseWhen, caseThen, caseElse } = e.kids;
        const possible = caseThen.filter((_, at) => !this.fails(caseWhen[at], source));
        return ![...possible, caseElse ?? []].flat().some(adds);
      }
      case "function_call":
        if (/^(coalesce|ifnull)$/i.test(e.name)) return !e.kids.args.some(adds);
        return STRICT_CALLS.test(e.name.toLowerCase()) && this.isNull(e.kids.args[0], source);
      default:
        return STRICT.test(e.node) && childrenOf(e).some((each) => this.isNull(each, source));
    }
  }

  private fails(e: ir.Expr, source: QueryStruct): boolean {
    if (e.node === "is-not-null") return this.isNull(e.e, source);
    if (e.node !== "and" && e.node !== "()") return this.isNull(e, source);
    return childrenOf(e).some((each) => this.fails(each, source));
  }
}

/** A column that a source is joined on, which is never null in a match. Its key, if that is one. */
function joinColumnOf(joined: QueryStruct): ir.FieldDef | undefined {
  const def = joined.structDef as ir.JoinFieldDef;
  return [joined.primaryKey()!.fieldDef, ...def.fields].find((field) =>
    !("e" in field && field.e) && equates(def.onExpression, [nameOf(def), nameOf(field)])
  );
}

/**
 * The condition that the source at this path has a match, or nothing if it always has one.
 * Call this before Malloy decides which sources need a key.
 */
export function presenceOf(root: FieldInstanceResultRoot, source: QueryStruct, path: string[]) {
  const joined = source.getStructByName(path).getJoinableParent();
  const isOuter = (each?: QueryStruct): boolean =>
    each?.parent !== undefined &&
    (Reflect.get(each.structDef, "matrixOperation") !== "inner" ||
      isOuter(each.parent.getJoinableParent()));
  const hasRightJoin = [...root.joins.values()].some((join) =>
    addsRows(join.queryStruct.structDef)
  );
  if (!root.joins.has(joined.getIdentifier()) || !(hasRightJoin || isOuter(joined))) return;
  // No aggregate may need the primary key, and then nothing verifies that it has no nulls.
  const key = joined.primaryKey()?.fieldDef;
  const column = key && !hasRightJoin ? joinColumnOf(joined) : undefined;
  let name = "__distinct_key";
  if (key && column !== key && amends()) {
    if (column && source.getStructByName(path) === joined) name = nameOf(column);
    else unkeyed.add(joined);
  }
  if (!joined.primaryKey()) root.addStructToJoin(joined, { isCount: true });
  return { node: "is-not-null", e: { node: "field", path: [...path, name] } } as ir.Expr;
}

/** Whether an expression names a field of a join, itself or through a dimension. */
function readsJoin(e: ir.Expr, source: QueryStruct): boolean {
  if (e.node !== "field") return childrenOf(e).some((each) => readsJoin(each, source));
  const { fieldDef, parent } = source.getFieldByName(e.path, e.at);
  if (parent.getJoinableParent().parent) return true;
  return "e" in fieldDef && fieldDef.e !== undefined && readsJoin(fieldDef.e, parent);
}

/** Whether repeated rows make no difference. Malloy gives such an aggregate no source's path. */
const isSymmetric = (e: ir.AggregateExpr | ir.FunctionCallNode) =>
  e.node === "aggregate" ? /min|max|distinct/.test(e.function) : e.overload.isSymmetric;

const leaveOutUnmatched = (root: FieldInstanceResultRoot): Change => (e, source) => {
  if (!isAggregate(e)) return undefined;
  if (e.node === "aggregate" && e.function === "count") return e; // It counts keys.
  const path = e.structPath ?? [];
  // `max(orders.amount)` is over all orders, with those that a right join found no user for.
  if (!source.parent && path.length === 0 && isSymmetric(e) && readsJoin(e, source)) return e;
  const absence = new Absence(source.getStructByName(path).getJoinableParent());
  const addsNothing = e.node === "aggregate"
    ? absence.isNull(e.e, source, e.function === "sum")
    : absence.isNull(e.kids.args[0], source);
  const present = !addsNothing && presenceOf(root, source, path);
  if (!present) return e;
  const filterList = [{ node: "filterCondition", code: "", e: present, expressionType: "scalar" }];
  return { node: "filteredExpr", kids: { e, filterList } } as ir.Expr;
};

patch(FieldInstanceResultRoot, "calculateSymmetricAggregates", function (chooseKeys) {
  if (this.joins.size > 1) {
    for (const level of levelsIn(this)) rewriteLevel(level, leaveOutUnmatched(this));
  }
  chooseKeys();
});
