"""The SQL that Malloy has words of its own for, with the same results, nulls included."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from dagster_malloy.dbt_import.semantics.values import (
    SCALARS,
    Binding,
    UntranslatableError,
    Value,
    string,
    truncated,
)
from malloy_core.compile.types import Column
from malloy_core.dialects import sqlglot_dialect
from malloy_core.vocabulary import type_of

TRUNCATING = ("postgres", "redshift", "trino")
"""Where a quotient of integers is an integer."""
_COMPARISONS = {"eq": "=", "neq": "!=", "gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*"}
_OPERANDS = ("this", "expression", "expressions", "low", "high")
_WIDTHS = ("integer", "bigint", "", "decimal", "real", "double")
_MOMENT = re.compile(r"(\d{4}-\d\d-\d\d)( \d\d:\d\d:\d\d)?")


class UnmatchedError(Exception):
    """Malloy has nothing that is sure to give the same as this piece of SQL."""

    def __init__(self, node: exp.Expr) -> None:
        self.node = node


def _widest(values: Sequence[Value]) -> str:
    return max((v.number for v in values if v.type == "number"), key=_WIDTHS.index, default="")


def _condition(text: str, *operands: Value, binding: Binding = Binding.COMPARISON) -> Value:
    return Value(text, "boolean", nullable=any(v.nullable for v in operands), binding=binding)


def _negated(value: Value) -> Value:
    """Malloy's `not` makes true of null, and a comparison with false does not."""
    return _condition(f"{value.operand()} = false", value)


def quotient(top: Value, bottom: Value, dialect: str) -> Value:
    """Return a quotient that is not rounded."""
    # Trino gives a quotient only as many places as its operands have.
    left = f"{top.operand()}::number" if dialect == "trino" else top.operand(Binding.PRODUCT)
    return Value(f"{left} / {bottom.operand()}", "number", "double", binding=Binding.PRODUCT)


def unless_zero(value: Value) -> Value:
    return Value(f"nullif({value.text}, 0)", "number", value.number)


@dataclass(frozen=True)
class Operators:
    """Translates an expression, or raises `UnmatchedError`."""

    dialect: str
    resolve: Callable[[exp.Column], Value]
    of_rows: bool
    """The expression is of one row and not of metrics, so it can be left in SQL if in doubt."""

    def value(self, node: exp.Expr, *, tested: bool = False) -> Value:
        """`tested` says that the value decides something, so that null is as good as false."""
        match node:
            case exp.Paren():
                return self.value(node.this, tested=tested)
            case exp.Column():
                return self.resolve(node)
            case exp.Null():
                return Value("null", "null")
            case exp.Boolean():
                return Value(str(node.this).lower(), "boolean", nullable=False)
            case exp.Literal():
                return self._literal(node)
            case exp.And() | exp.Or():
                binding = Binding.AND if isinstance(node, exp.And) else Binding.OR
                parts = [self._of("boolean", part, tested) for part in (node.left, node.right)]
                text = f" {node.key} ".join(part.operand(binding) for part in parts)
                return _condition(text, *parts, binding=binding)
            case exp.Not() if isinstance(node.this, exp.Is):
                return self._is(node.this, negated=True)
            case exp.Not():
                return _negated(self._of("boolean", node.this))
            case exp.Predicate():
                return self._predicate(node, tested)
            case exp.Case() | exp.If():
                return self._choice(node)
            case exp.Coalesce():
                parts = [self.value(part) for part in (node.this, *node.expressions)]
                text = " ?? ".join(part.operand() for part in parts)
                return self._either(node, text, parts, all(part.nullable for part in parts))
            case exp.Cast() if not isinstance(node, exp.TryCast):
                return self._cast(node)
            case exp.Lower() | exp.Upper():
                inner = self._of("string", node.this)
                return Value(f"{node.key}({inner.text})", "string", nullable=inner.nullable)
            case exp.TimestampTrunc() | exp.DateTrunc():
                return self._truncation(node)
            case _:
                return self._number(node)

    def _of(self, type: str, node: exp.Expr, tested: bool = False) -> Value:
        value = self.value(node, tested=tested)
        if value.type != type:
            raise UnmatchedError(node)
        return value

    def _literal(self, node: exp.Literal) -> Value:
        if node.is_string:
            return Value(string(node.name), "string", nullable=False)
        if re.fullmatch(r"\d{1,15}", node.name):
            return Value(node.name, "number", "integer", nullable=False)
        # Malloy makes a float of it on DuckDB, and so of the decimal that it is combined with.
        is_exact = not self.of_rows or isinstance(node.parent, exp.Predicate | exp.Div)
        if not (is_exact and re.fullmatch(r"\d{1,8}\.\d{1,7}", node.name)):
            raise UnmatchedError(node)
        return Value(node.name, "number", "decimal", nullable=False)

    def _is(self, node: exp.Is, *, negated: bool) -> Value:
        value, negated = self.value(node.this), negated != bool(node.args.get("negate"))
        if isinstance(node.expression, exp.Null):
            return _condition(f"{value.operand()} is {'not ' * negated}null")
        if value.type != "boolean" or not isinstance(node.expression, exp.Boolean):
            raise UnmatchedError(node)
        value = value if node.expression.this else _negated(value)
        known = _condition(f"{value.operand()} ?? false", binding=Binding.LOOSE)
        return _negated(known) if negated else known

    def _compared(self, left: Value, node: exp.Expr) -> Value:
        """Return what a value is compared with."""
        if left.type in ("date", "timestamp"):
            # Malloy takes a truncated time for a span, so only a literal is sure to be a moment.
            moment = node.is_string and _MOMENT.fullmatch(node.name)
            if not moment or (moment[2] and left.type == "date"):
                raise UnmatchedError(node)
            clock = moment[2] or ("" if left.type == "date" else " 00:00:00")
            return Value(f"@{moment[1]}{clock}", left.type, nullable=False)
        if left.type not in ("string", "number", "boolean"):
            raise UnmatchedError(node)
        return self._of(left.type, node)

    def _predicate(self, node: exp.Expr, tested: bool) -> Value:
        if isinstance(node, exp.Is):
            return self._is(node, negated=False)
        if any(value for name, value in node.args.items() if name not in _OPERANDS):
            raise UnmatchedError(node)
        match node:
            case exp.Between():
                low = exp.GTE(this=node.this.copy(), expression=node.args["low"].copy())
                high = exp.LTE(this=node.this.copy(), expression=node.args["high"].copy())
                return self.value(exp.And(this=low, expression=high))
            case exp.In() if node.expressions:
                left = self.value(node.this)
                options = [self._compared(left, option) for option in node.expressions]
                text = f"{left.operand()} = {' | '.join(option.operand() for option in options)}"
                return _condition(text, left, *options, binding=Binding.LOOSE)
            case exp.Like() if node.expression.is_string and "\\" not in node.expression.name:
                left = self._of("string", node.this)
                return _condition(f"{left.operand()} ~ {string(node.expression.name)}", left)
        if not (operator := _COMPARISONS.get(node.key)):
            raise UnmatchedError(node)
        left = self.value(node.this)
        right = self._compared(left, node.expression)
        a, b = left.operand(Binding.SUM), right.operand(Binding.SUM)
        if operator != "!=" or not (left.nullable or right.nullable):
            return _condition(f"{a} {operator} {b}", left, right)
        if tested and not right.nullable:  # In Malloy, null differs from everything.
            return _condition(f"{a} != {b} and {left.operand()} is not null", binding=Binding.AND)
        return _negated(_condition(f"{a} = {b}", left, right))

    def _either(self, node: exp.Expr, text: str, options: list[Value], nullable: bool) -> Value:
        types = {option.type for option in options} - {"null"}
        if len(types) != 1 or not types <= set(SCALARS):
            raise UnmatchedError(node)
        return Value(text, types.pop(), _widest(options), nullable, Binding.LOOSE)

    def _choice(self, node: exp.Case | exp.If) -> Value:
        is_case = isinstance(node, exp.Case)
        options, picks = [], []
        for branch in node.args["ifs"] if is_case else [node]:
            test = branch.this
            if is_case and node.this:
                test = exp.EQ(this=node.this.copy(), expression=test.copy())
            options.append(self.value(branch.args["true"]))
            when = self._of("boolean", test, tested=True)
            picks.append(f"pick {options[-1].operand(Binding.SUM)} when {when.operand(Binding.OR)}")
        options.append(self.value(node.args.get("default" if is_case else "false") or exp.Null()))
        text = f"{' '.join(picks)} else {options[-1].operand(Binding.SUM)}"
        return self._either(node, text, options, any(option.nullable for option in options))

    def _cast(self, node: exp.Cast) -> Value:
        value = self.value(node.this)
        if node.to.is_type("date") and value.type in ("date", "timestamp"):
            as_date = Value(f"{value.operand()}::date", "date", nullable=value.nullable)
            return value if value.type == "date" else as_date
        if self.of_rows or value.type != "number":
            raise UnmatchedError(node)
        if node.to.is_type("float", "double"):
            return Value(f"{value.operand()}::number", "number", "double", value.nullable)
        name = node.to.sql(sqlglot_dialect(self.dialect)).lower().replace(" ", "")
        for spelling in (name, name.replace("decimal", "numeric"), name.replace("int", "integer")):
            if (to := type_of(Column("", spelling), self.dialect)).type == "number":
                return Value(f'{value.operand()}::"{spelling}"', to.type, to.number, value.nullable)
        raise UnmatchedError(node)

    def _truncation(self, node: exp.Expr) -> Value:
        unit = node.text("unit").lower()
        if unit not in ("hour", "day", "month", "quarter", "year") or node.args.get("zone"):
            raise UnmatchedError(node)
        return truncated(self._of("timestamp", node.this), unit)

    def _number(self, node: exp.Expr) -> Value:
        known = exp.Neg | exp.Nullif | exp.Abs | exp.Div | exp.Add | exp.Sub | exp.Mul
        of_metrics = exp.Round | exp.Floor | exp.Ceil | exp.Sqrt | exp.Ln | exp.Exp | exp.Pow
        extremes = exp.Greatest | exp.Least
        if not isinstance(
            node, known if self.of_rows else known | of_metrics | extremes | exp.SafeDivide
        ):
            raise UnmatchedError(node)
        parts = [self._of("number", part) for part in node.iter_expressions()]
        first, last = parts[0], parts[-1]
        result = Value("", "number", _widest(parts), any(part.nullable for part in parts))
        arguments = ", ".join(part.text for part in parts)
        if isinstance(node, exp.SafeDivide):
            return quotient(first, unless_zero(last), self.dialect)
        if isinstance(node, exp.Div):
            return self._division(node, first, last)
        if isinstance(node, exp.Neg):
            return replace(result, text=f"-{first.operand()}", binding=Binding.PRODUCT)
        if operator := _ARITHMETIC.get(node.key):
            binding = Binding.PRODUCT if operator == "*" else Binding.SUM
            text = f"{first.operand(binding)} {operator} {last.operand(Binding(binding + 1))}"
            return replace(result, text=text, binding=binding)
        if isinstance(node, extremes):  # Databases differ on whether these skip a null.
            return replace(result, text=f"{node.key}!number({arguments})")
        if len(parts) > (2 if isinstance(node, exp.Nullif | exp.Round | exp.Pow) else 1):
            raise UnmatchedError(node)
        number = (
            first.number if isinstance(node, exp.Nullif | exp.Abs) or not first.is_whole else ""
        )
        return Value(f"{node.key}({arguments})", "number", number)

    def _division(self, node: exp.Div, top: Value, bottom: Value) -> Value:
        if self.dialect in TRUNCATING:
            if self.of_rows:
                raise UnmatchedError(node)
            if top.is_whole and bottom.is_whole:
                return Value(f"div({top.text}, {bottom.text})", "number", "bigint")
            if not _widest([top, bottom]):
                raise UntranslatableError(
                    "It divides numbers that may be integers, whose quotient the database rounds."
                )
        return quotient(top, bottom, self.dialect)
