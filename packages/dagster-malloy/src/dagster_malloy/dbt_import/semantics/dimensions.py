"""A semantic model's entities and dimensions, as fields of its source."""

from collections.abc import Collection

from dagster_malloy.dbt_import.names import Names
from dagster_malloy.dbt_import.project import Note, Topic
from dagster_malloy.dbt_import.semantics.sources import Source, can_be_key
from dagster_malloy.dbt_import.semantics.specs import Dimension, Entry
from dagster_malloy.dbt_import.semantics.values import (
    TIMES,
    UntranslatableError,
    Value,
    attempt,
    truncated,
)
from malloy_core.vocabulary import type_of

METRIC_TIME = "metric_time"


def computed_dimensions(source: Source) -> list[str]:
    """Return the names of the dimensions that are not simply the column of that name."""
    columns = {column.name.casefold(): column for column in source.table.columns or ()}

    def is_column(dimension: Dimension) -> bool:
        column = columns.get(name := dimension.name.casefold())
        if not column or (dimension.expr or name).strip().strip('"`').casefold() != name:
            return False
        if dimension.type != "time" or dimension.time.validity_params:
            return True
        is_date = type_of(column, source.dialect).type == "date"
        return is_date and dimension.time.time_granularity == "day"

    return [each.name for each in source.model.dimensions if not is_column(each)]


def add_dimensions(source: Source, metrics: Collection[str], notes: list[Note]) -> None:
    """Add the dimensions and entities. `metrics` are names that measures will have."""
    model, computed, measures = source.model, computed_dimensions(source), Names(metrics)
    for dimension in model.dimensions:
        with attempt(notes, subject := f"{model.name}.{dimension.name}"):
            value = _value_of(source, dimension)
            if dimension.name in computed:
                name = dimension.name
                name = source.names.take(f"{name}_dimension") if name in measures else name
                value = source.define(name, value, dimension)
            elif dimension.description and (column := source.table.column_named(dimension.name)):
                source.descriptions[column] = dimension.description
            source.dimension_fields[dimension.name.lower()] = value
            if dimension.type == "time" and not dimension.time.validity_params:
                source.grains[value] = dimension.time.time_granularity
            if value in source.grains and value.type == "timestamptz":
                why = "Its periods start at midnight in UTC, and not in the session's time zone."
                notes.append(Note(Topic.DIFFERENT, subject, why))
    has_one_row = not (model.keeps_versions or any(d.is_partition for d in model.dimensions))
    for entity in model.entities:
        with attempt(notes, f"{model.name}.{entity.name}"):
            value = source.expression(entity.expr or entity.name)
            key = source.as_field(value, f"{entity.name}_key")
            source.entity_fields[entity.name.lower()] = key
            if entity.type in ("primary", "unique") and has_one_row:
                source.keys.append([key])
                if entity.type == "primary" and can_be_key(key):
                    source.primary_key = key


def _value_of(source: Source, dimension: Dimension) -> Value:
    sql = dimension.expr or dimension.name
    if dimension.type != "time":
        return source.expression(sql)
    value = source.expression(sql, "timestamp")
    if dimension.time.validity_params:
        return value
    if value.type in ("string", "sql native"):
        value = Value(f"{value.operand()}::timestamp", "timestamp", nullable=value.nullable)
    if value.type not in TIMES:
        raise UntranslatableError(f"It is a time dimension, but its type is {value.type}.")
    grain = dimension.time.time_granularity
    return value if value.text.endswith(f".{grain}") else truncated(value, grain)


def add_metric_time(source: Source, times: Collection[str | None]) -> None:
    """Define `metric_time`, if it is the same dimension for all the source's measures."""
    names = {(time or "").lower() for time in times}
    value = source.dimension_fields.get(names.pop()) if len(names) == 1 else None
    if value and METRIC_TIME not in source.names:
        entry = Entry(name=METRIC_TIME, description="The time by which the metrics are counted.")
        field = source.define(source.names.take(METRIC_TIME), value, entry)
        source.dimension_fields[METRIC_TIME] = field
        source.grains[field] = source.grains.get(value, "")
