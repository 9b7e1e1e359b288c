// Where a file may call a SQL macro, and how Malloy writes an expanded `name!type(…)`.
//
// Python expands that call to `malloy_macro!type(…, "SQL")`, where the SQL has a stand-in for each
// argument. Malloy itself can put its expressions only between the brackets of a call.
import {
  ExprFunc,
  getShortString,
  grammar as g,
  idToStr,
  type ir,
  parseTree,
} from "./internals.ts";
import { correction } from "./patches.ts";
import { type Node, rulesIn, spanOf } from "./tree.ts";

const { patch } = correction("macros");
const MACRO = "malloy_macro";
const STAND_IN = /_parameter_(\d+)_/;

/** Each SQL block and each `name!type(…)`, in order. None if the code does not parse. */
export function macroSites(code: string) {
  const { root, errors } = parseTree(code);
  const sites: object[] = [];
  const pending: Node[] = errors.length > 0 ? [] : [root];
  for (let node; (node = pending.pop());) {
    for (const child of rulesIn(node).reverse()) pending.push(child);
    if (node instanceof g.SqlSourceContext) {
      const [short, long] = [node.shortString(), node.sqlString()];
      sites.push({
        span: spanOf(short ?? long!),
        connection: idToStr(node.connectionId().id()),
        sql: short && getShortString(short),
        parts: (long?.sqlInterpolation() ?? []).map((part) => [
          part.OPEN_CODE().symbol.stopIndex - 1,
          part.stop!.stopIndex + 1,
        ]),
      });
    } else if (node instanceof g.ExprFuncContext && node.EXCLAM() && node.id()) {
      const [name, args] = [idToStr(node.id()!), node.argumentList()?.fieldExpr() ?? []];
      sites.push({
        span: spanOf(node),
        name,
        type: node.malloyType()?.text.toLowerCase(),
        sql: name === MACRO ? JSON.parse(args.at(-1)!.text) : undefined,
        parts: args.map(spanOf),
      });
    }
  }
  return { sites };
}

patch(ExprFunc, "getPropsExpression", function (translate, space, ...rest) {
  const translated = translate(space, ...rest);
  const call = translated.value;
  if (!this.isRaw || this.name !== MACRO || call.node !== "genericSQLExpr") return translated;
  const sql = call.kids.args.at(-1);
  if (sql?.node !== "stringLiteral") return translated;
  if (translated.expressionType !== "scalar" && /\(select\b/i.test(sql.literal)) {
    this.logError(
      "invalid-sql-function-argument",
      "A macro with a subquery cannot take an aggregate. Call it in a later stage, after `->`.",
    );
  }
  const parts = sql.literal.split(STAND_IN);
  const args = parts.filter((_, at) => at % 2).map((number): ir.Expr => {
    const e = call.kids.args[Number(number)];
    return e.node === "stringLiteral" ? e : { node: "()", e };
  });
  const src = parts.filter((_, at) => at % 2 === 0);
  return { ...translated, value: { node: "genericSQLExpr" as const, src, kids: { args } } };
});
