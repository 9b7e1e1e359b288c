"""dbt's measures, as Malloy's aggregates.

A sum or count of nothing is 0 in Malloy. In MetricFlow it is null, and so is a metric that is
derived from it. So wherever a group can have nothing to add up, the aggregate says so.
"""

from collections.abc import Sequence
from dataclasses import replace

from dagster_malloy.dbt_import.semantics.operators import unless_zero
from dagster_malloy.dbt_import.semantics.sources import Source
from dagster_malloy.dbt_import.semantics.specs import Measure
from dagster_malloy.dbt_import.semantics.values import (
    SCALARS,
    Binding,
    UntranslatableError,
    Value,
)

_OPERAND_TYPES = {
    "sum": "number",
    "average": "number",
    "sum_boolean": "boolean",
    "min": "",
    "max": "",
    "count": "string",
    "count_distinct": "string",
}
_ROWS = Value("count()", "number", "bigint", nullable=False)


def _where(value: Value, conditions: Sequence[str]) -> Value:
    if not conditions:
        return value
    return replace(
        value, text=f"{value.operand()} {{ where: {', '.join(conditions)} }}", binding=Binding.ATOM
    )


def _if_any(value: Value, rows: Value) -> Value:
    text = f"pick {value.text} when {rows.text} > 0 else null"
    return replace(value, text=text, nullable=True, binding=Binding.LOOSE)


def aggregate(
    source: Source, measure: Measure, conditions: Sequence[str], fill: int | None
) -> Value:
    """Return a measure over the rows that meet some conditions, with `fill` in place of null."""
    if measure.agg not in _OPERAND_TYPES:
        raise UntranslatableError(f"Malloy has no aggregate for a {measure.agg}.")
    if measure.non_additive_dimension:
        raise UntranslatableError(
            "It has a non-additive dimension, so which rows count depends on the query's grouping."
        )
    value, present = _aggregate(source, measure)
    if value.nullable or fill == 0 or not (conditions or present != _ROWS):
        value = _where(value, conditions)
    elif value == present:
        value = unless_zero(_where(value, conditions))
    else:
        value = _where(_if_any(value, present), conditions)
    if fill is None or not value.nullable:
        return value
    if value.type != "number":
        raise UntranslatableError("It fills nulls with a number, and is not a number.")
    return replace(
        value, text=f"{value.operand()} ?? {fill}", nullable=False, binding=Binding.LOOSE
    )


def _aggregate(source: Source, measure: Measure) -> tuple[Value, Value]:
    """Return Malloy's aggregate, and the count of the rows without which dbt's is null."""
    kind, sql = measure.agg, str(measure.name if measure.expr is None else measure.expr).strip()
    if (kind, sql) in (("sum", "1"), ("count", "1"), ("count", "*")):
        return _ROWS, _ROWS
    operand = source.expression(sql, _OPERAND_TYPES[kind])
    if kind == "sum_boolean":
        return _where(_ROWS, [operand.text]), _ROWS
    field = source.as_field(operand, f"{measure.name}_value")
    known = _where(_ROWS, [f"{field.text} is not null"] if field.nullable else [])
    match kind:
        case "count":
            return known, _ROWS
        case "count_distinct" if field.type in (*SCALARS, "sql native"):
            cast = "::string" if field.type == "sql native" else ""
            return replace(_ROWS, text=f"count({field.text}{cast})"), _ROWS
        case "sum":
            widened = "decimal" if source.dialect == "postgres" else "bigint"
            number = {"integer": "bigint", "bigint": widened}.get(field.number, field.number)
            return Value(f"{field.text}.sum()", "number", number, nullable=False), known
        case "average":
            if source.dialect == "redshift" and (field.is_whole or not field.number):
                raise UntranslatableError("Redshift rounds an average of integers, unlike Malloy.")
            return Value(f"{field.text}.avg()", "number", "double"), known
        case "min" | "max" if field.type in SCALARS and field.type != "boolean":
            return Value(f"{kind}({field.text})", field.type, field.number), known
    raise UntranslatableError(
        f"Malloy has no `{kind}` of the type {field.database_type or field.type}."
    )
