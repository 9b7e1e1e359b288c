"""How a BigQuery table is partitioned and clustered, so that a run bills only its own range."""

from __future__ import annotations

from google.cloud.bigquery import Table
from msgspec import Struct

from dagster_malloy_warehouses.bigquery import types as bigquery_types
from dagster_malloy_warehouses.relations import TableSpec
from dagster_malloy_warehouses.syntax import Syntax
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError

_TIMES = ("DATE", "DATETIME", "TIMESTAMP")
_CLUSTERABLE = ("STRING", "INT64", "NUMERIC", "BIGNUMERIC", "BOOL", *_TIMES)
_CLUSTERING_COLUMNS = 4
_GRAINS = ("HOUR", "DAY", "MONTH", "YEAR")
# One job may write 4,000 partitions, and a table may have 10,000.
_MAX_PARTITIONS = 4000


class Partitioning(Struct, frozen=True):
    """Native partitions. They are in UTC, and need not line up with Dagster's."""

    column: Column
    grain: str

    @classmethod
    def of(cls, column: Column, days: int) -> Partitioning:
        """Return the finest partitions that can take rows from so many days."""
        return cls(column, "DAY" if days < _MAX_PARTITIONS else "MONTH")

    def sql(self, syntax: Syntax) -> str:
        """Return the expression that follows PARTITION BY."""
        name = syntax.quote(self.column.name)
        if (self.column.type, self.grain) == ("DATE", "DAY"):
            return name
        return f"{self.column.type}_TRUNC({name}, {self.grain})"

    def is_met_by(self, table: Table) -> bool:
        """Tell whether a table is partitioned by this column, and no more finely."""
        stored = table.time_partitioning
        if not stored or stored.field != self.column.name:
            return False
        return _GRAINS.index(stored.type_) >= _GRAINS.index(self.grain)


def time_column(spec: TableSpec) -> Column | None:
    """Return the first date or time among the columns that select a run's rows."""
    columns = {column.name: column for column in spec.columns if column.type in _TIMES}
    return next((columns[name] for name in spec.partition_columns if name in columns), None)


def loses_partition_column(table: Table, spec: TableSpec) -> bool:
    """Tell whether the column that a table is partitioned by is dropped or retyped."""
    partitioning = table.time_partitioning or table.range_partitioning
    name = partitioning.field if partitioning else None
    return any(
        c.name == name and c not in spec.columns for c in bigquery_types.columns(table.schema)
    )


def clusterable(spec: TableSpec) -> list[str]:
    """Return the columns that the table could be clustered by."""
    return [column.name for column in spec.columns if column.type in _CLUSTERABLE]


def clustering(spec: TableSpec) -> list[str]:
    """Return the tag's columns, or else those that let a partition be replaced cheaply."""
    allowed, tagged = clusterable(spec), list(spec.layout.cluster_by)
    if len(tagged) > _CLUSTERING_COLUMNS or not {*tagged} <= {*allowed}:
        raise DatabaseError(
            f'BigQuery cannot cluster "{spec.target}" by {", ".join(tagged)}. Give cluster_by at '
            f"most {_CLUSTERING_COLUMNS} of: {', '.join(allowed)}."
        )
    if tagged:
        return tagged
    return [name for name in spec.partition_columns if name in allowed][:_CLUSTERING_COLUMNS]
