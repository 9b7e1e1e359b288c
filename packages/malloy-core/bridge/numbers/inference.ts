// Works out the database's type of an expression. In doubt, there is none.
import { childrenOf, nameOf } from "../expressions.ts";
import type { ir } from "../internals.ts";
import { correction } from "../patches.ts";
import {
  BIGINT,
  decimal,
  DOUBLE,
  INTEGER,
  isFloat,
  isWhole,
  type NumberType,
  numberTypeOf,
  operandOf,
  parseNumberType,
  setNumberType,
} from "./types.ts";

const { amends } = correction("number-types");

type Found = NumberType | undefined;
/** The fields that an expression can name. A composite source has them in its `sources`. */
type Fields = { fields: ir.FieldDef[]; sources?: ir.SourceDef[] };

const KINDS = ["integer", "bigint", "decimal", "real", "double"] as const;
const MAX_SCALE = 37;
/** The functions whose result is one of their arguments, and those that keep their first's type. */
const CHOOSERS = /^(coalesce|ifnull|nvl|greatest|least)$/;
const KEEPERS = /^(abs|nullif(zero)?|zeroifnull|(first|last)_value|m(in|ax)_(cumulative|window))$/;
const COUNTERS = /^(length|byte_length|strpos|rank|dense_rank|row_number)$/;
/** These give a float, except that Postgres has them for decimals too. */
const APPROXIMATE =
  /^(a?(sin|cos|tan)h?|atan2|exp|ln|log\d*|pow(er)?|(sq|cb)rt|degrees|radians|pi|rand|stddev|avg_moving)$/;
const ROUNDERS = /^(round|trunc(ate)?)$/;
const WHOLE = /^(floor|ceil(ing)?|sign)$/;
export const WINDOW_SUMS = /^sum_(cumulative|moving|window)$/;

/** The type that holds all of these. Beside a float, even an unknown type makes a float. */
function widest(types: Found[], scaleOf = Math.max): Found {
  const kind = KINDS.findLast((each) => types.some((type) => type?.kind === each));
  if (kind === "real" || kind === "double") return { kind };
  if (!kind || types.includes(undefined)) return undefined;
  const scale = scaleOf(...types.map((type) => type!.scale ?? NaN));
  return { kind, scale: Number.isNaN(scale) ? undefined : scale };
}

/** The name of the function, if the node is a call. That of `name!(…)` is only in its SQL. */
function calledIn(node: ir.Expr) {
  if (node.node === "function_call") return node.name.toLowerCase();
  if (node.node !== "genericSQLExpr") return "";
  return node.src.join("").match(/^(\w+)\(,*\)$/)?.[1].toLowerCase() ?? "";
}

/** It also notes the type of what each aggregate takes, and of each record's members. */
export class Inference {
  private readonly known = new Map<ir.FieldDef, Found>();

  constructor(private readonly dialect: string, private readonly result: Fields) {}

  path([name, ...rest]: string[], scope: Fields): Found {
    const field = scope.fields.find((each) => nameOf(each) === name);
    if (!field) return undefined;
    if ("e" in field && field.e?.node === "compositeField") {
      const parts = scope.sources?.filter((part) => part.fields.some((f) => nameOf(f) === name));
      return widest(parts?.map((part) => this.path([name, ...rest], part)) ?? []);
    }
    const own = this.field(field, scope);
    return rest.length === 0 ? own : "fields" in field ? this.path(rest, field) : undefined;
  }

  field(field: ir.FieldDef, scope: Fields): Found {
    const noted = numberTypeOf(field);
    if (noted || !("e" in field && field.e)) return noted;
    if (!this.known.has(field)) {
      this.known.set(field, undefined);
      this.known.set(field, this.expression(field.e, scope));
      if (field.type === "array") setNumberType(field, this.known.get(field)); // For `.each`.
    }
    return this.known.get(field);
  }

  expression(node: ir.Expr, scope: Fields): Found {
    const children = childrenOf(node);
    const types = new Map(children.map((each) => [each, this.expression(each, scope)]));
    const typesOf = (nodes: ir.Expr[]) =>
      nodes.filter((each) => each.node !== "null").map((each) => types.get(each));
    const all = typesOf(children);
    switch (node.node) {
      case "field":
        return this.path(node.path, scope);
      case "outputField":
        return this.path([node.name], this.result);
      case "numberLiteral":
        return this.literal(node.literal);
      case "given":
        return "bound" in node ? this.expression(node.bound as ir.Expr, scope) : undefined;
      case "parameter":
        return numberTypeOf(node);
      case "cast":
        if ("dstSQLType" in node) return parseNumberType(this.dialect, node.dstSQLType);
        if (node.dstType.type !== "number") return undefined;
        // Malloy writes no cast for a value that is a number already.
        return node.srcType?.type === "number" ? all[0] : DOUBLE;
      case "()":
      case "unary-":
      case "all":
      case "exclude":
      case "arrayLiteral":
      case "coalesce":
      case "+":
      case "-":
        return widest(all);
      case "%":
        setNumberType(operandOf(node) ?? {}, widest(all));
        return widest(all);
      case "*":
        return this.product(all);
      case "/":
        return this.quotient(all);
      case "filteredExpr":
        return types.get(node.kids.e);
      case "case":
        return widest(typesOf([...node.kids.caseThen, node.kids.caseElse ?? []].flat()));
      case "recordLiteral":
        for (const member of node.typeDef.fields) {
          setNumberType(member, types.get(node.kids[nameOf(member)]));
        }
        return undefined;
      case "aggregate":
        if (node.function === "count" || node.function === "distinct") return BIGINT;
        setNumberType(operandOf(node) ?? {}, all[0]);
        if (node.function === "avg") return this.quotient(all);
        return node.function === "sum" ? this.sum(all[0]) : all[0];
      case "function_call":
        return this.call(node, types.get(node.kids.args[0]), typesOf);
      case "genericSQLExpr": {
        if (isFloat(all[0])) return all[0]; // Malloy too gives `name!(x)` the type of `x`.
        const isKnown = [CHOOSERS, KEEPERS, ROUNDERS, WHOLE].some((f) => f.test(calledIn(node)));
        const type = isKnown ? this.call(node, types.get(children[0]), typesOf) : undefined;
        return type && amends() ? type : undefined;
      }
    }
  }

  private call(
    node: ir.FunctionCallNode | ir.GenericSQLExpr,
    first: Found,
    typesOf: (all: ir.Expr[]) => Found[],
  ) {
    const [name, { args }] = [calledIn(node), node.kids];
    if (CHOOSERS.test(name)) return widest(typesOf(args));
    if (KEEPERS.test(name)) return first;
    if (COUNTERS.test(name)) return BIGINT;
    if (name === "lag" || name === "lead") return widest(typesOf(args.toSpliced(1, 1)));
    if (WINDOW_SUMS.test(name)) {
      setNumberType(operandOf(node) ?? {}, first);
      return this.sum(first);
    }
    if (name === "div") {
      const type = widest(typesOf(args));
      setNumberType(operandOf(node) ?? {}, type);
      if (!type || isFloat(type)) return type;
      if (this.dialect === "duckdb") return DOUBLE;
      return isWhole(type) && this.dialect !== "postgres" ? BIGINT : decimal(0);
    }
    if (name === "trunc") setNumberType(operandOf(node) ?? {}, first);
    if (APPROXIMATE.test(name) && this.dialect !== "postgres") return DOUBLE;
    if (!first || isFloat(first)) return first;
    if (ROUNDERS.test(name)) {
      const places = args[1]?.node === "numberLiteral" ? Number(args[1].literal) : undefined;
      if (isWhole(first) || (args[1] && places === undefined)) return first;
      return decimal(Math.max(Math.min(places ?? 0, first.scale ?? MAX_SCALE), 0));
    }
    if (WHOLE.test(name)) return isWhole(first) ? first : decimal(0);
  }

  private literal(text: string): Found {
    const [, whole, fraction] = text.match(/^-?(\d*)(?:\.(\d*))?$/) ?? [];
    // It has an exponent, or is the placeholder for a value that varies between runs.
    if (whole === undefined) return Number.isNaN(Number(text)) ? undefined : this.quotient([]);
    if (fraction === undefined) {
      return Number(whole) < 2 ** 31 ? INTEGER : Number(whole) < 2 ** 63 ? BIGINT : decimal(0);
    }
    return /duckdb|standardsql/.test(this.dialect) ? DOUBLE : decimal(fraction.length);
  }

  private product(factors: Found[]): Found {
    if (this.dialect === "standardsql") return widest(factors); // Its scales are fixed.
    const type = widest(factors, (left, right = 0) => {
      const most = this.dialect === "snowflake" ? Math.max(left, right, 12) : Infinity;
      return Math.min(left + right, most);
    });
    return (type?.scale ?? 0) > MAX_SCALE ? undefined : type;
  }

  /** Postgres divides exact numbers to a scale of its own choosing. Others round more, or use floats. */
  private quotient(operands: Found[]): Found {
    if (this.dialect !== "postgres" || operands.some(isFloat)) return DOUBLE;
    return widest(operands)?.kind === "decimal" ? decimal() : undefined;
  }

  private sum(type: Found): Found {
    if (isFloat(type)) return DOUBLE;
    const widens = type?.kind === "bigint" && /duckdb|postgres/.test(this.dialect);
    return widens ? decimal(0) : isWhole(type) ? BIGINT : type;
  }
}
