"""Trino, from `TrinoSettings` or `TrinoResource`."""

import dataclasses
import random
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import msgspec

from dagster_malloy_warehouses.adapter import MergeKey
from dagster_malloy_warehouses.adapter.writer import STAGE_PREFIX
from dagster_malloy_warehouses.relations import Existing, TableSpec, Target
from dagster_malloy_warehouses.syntax import select_from
from dagster_malloy_warehouses.trino import definition, types
from dagster_malloy_warehouses.trino.catalog import TrinoCatalog
from dagster_malloy_warehouses.trino.staging import drop_abandoned, kept_alive
from dagster_malloy_warehouses.trino.writers import wait_for_writers
from malloy_core.cache import digest
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError

_TOO_MANY_PARTITIONS = "ICEBERG_TOO_MANY_OPEN_PARTITIONS"
_TIMES = ("date", "timestamp", "timestamptz")
TRIES = 30
_LONGEST_WAIT_SECONDS = 30
_OVERTAKEN = "Another run has written the table"
_CONFLICTS = (
    _OVERTAKEN,
    "ICEBERG_COMMIT_ERROR",
    "TRANSACTION_CONFLICT",
    "ALREADY_EXISTS",
    "Found conflicting files",
    "Found new conflicting delete files",
    "Cannot commit",
)


class TrinoAdapter(TrinoCatalog):
    """Publishes a build's rows as one Iceberg commit: CREATE OR REPLACE TABLE, or MERGE."""

    temporary_tables = transactions = transactional_ddl = False
    counts_cheaply = True
    clustering = "declared"

    def __init__(self, resource: Any) -> None:
        super().__init__(resource)
        self._last_stage = ("", "")
        self._columns_written: dict[Target, tuple[Column, ...]] = {}
        """What `replace` converted a target's columns to, or none if only Trino can tell."""

    def view_hazards(self, query: CompiledQuery) -> list[str]:
        from dagster_malloy_warehouses.build.view_safety import zone_hazards
        from dagster_malloy_warehouses.trino.views import TrinoFinder

        return super().view_hazards(query) or zone_hazards(self, query.sql, TrinoFinder)

    def written_columns(self, target: Target, built: tuple[Column, ...]) -> tuple[Column, ...]:
        return self._columns_written.pop(target, built) or self.stored_columns(
            self.relation(target)
        )

    def ensure_schema(self, target: Target) -> None:
        self.require_iceberg(target)
        if self._schema_path(target) not in self.known_schemas:
            super().ensure_schema(target)
            drop_abandoned(self, target)

    def stage_statement(self, stage: str, select: str) -> str:
        if self._last_stage[0] != stage:  # It is asked for again, as metadata.
            self._last_stage = stage, super().stage_statement(stage, self.storable(select))
        return self._last_stage[1]

    @contextmanager
    def staged(self, target: Target, select: str) -> Iterator[str]:
        with super().staged(target, select) as stage, kept_alive(self, stage):
            yield stage

    @contextmanager
    def exclusively(self, target: Target) -> Iterator[None]:
        labels, key = self.labels, digest(self.relation(target))[:16]
        self._columns_written.clear()
        wait_for_writers(self, target, key)
        self.labels = {"writes": key, **labels}
        try:
            yield
        except DatabaseError as error:
            if self.tries == TRIES or not any(sign in str(error) for sign in _CONFLICTS):
                raise
            seconds = random.uniform(0, min(0.1 * 2**self.tries, _LONGEST_WAIT_SECONDS))
            self._give_way(f'another run to publish "{target}"', seconds)
        finally:
            self.labels = labels

    def replace(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        if spec.kind == "view":
            statements = self._replace_view(spec, existing)
        else:
            spec, stored = self._converted(spec)
            statements = self._replace_table(spec, stored, existing)
            is_flat = not any(each.parts for each in stored)
            self._columns_written[spec.target] = tuple(map(types.column, stored)) if is_flat else ()
        if self.was_listed(old := self._set_aside(spec.target)):  # By a run that was then killed.
            with self.finishing(f'drop "{old}"'):
                self.execute(f"DROP TABLE IF EXISTS {self.relation(old)}")
        with self.finishing("set the columns' comments"):
            statements += self._annotate_columns(spec, {})
        return statements

    def _replace_view(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        was_view = existing is not None and existing.kind == "view"
        security = " SECURITY INVOKER" * (was_view and self.runs_as_invoker(spec.target))
        select = spec.select
        if any("unknown" in column.type for column in spec.columns):  # A bare NULL.
            select, self._columns_written[spec.target] = self.storable(select), ()
        create = (
            f"CREATE {'OR REPLACE ' * was_view}VIEW {self.relation(spec.target)}"
            f" COMMENT {self.literal(spec.comment)}{security} AS\n{select}"
        )
        if existing and not was_view:
            return self._swap(spec.target, existing, create)
        return self.execute_all([create])

    def _converted(self, spec: TableSpec) -> tuple[TableSpec, list[types.Type]]:
        """Return the spec with a SELECT that Iceberg can store, and the columns that it gets."""
        columns = self.types_to_store(spec.select, spec.columns)
        if listed := types.select_list(columns, types.for_iceberg):
            spec = dataclasses.replace(spec, select=select_from(spec.select, listed))
        stored = (types.converted("", each, types.for_iceberg)[1] for each in columns)
        return spec, [msgspec.structs.replace(t, label=self.column_key(t.label)) for t in stored]

    def _replace_table(
        self, spec: TableSpec, stored: list[types.Type], existing: Existing | None
    ) -> list[str]:
        # Not OR REPLACE at first: somebody else's table may have appeared since we looked.
        if existing is None:
            return self._create(spec, "CREATE", {})
        properties: dict[str, str] = {}
        if existing.kind == "table":
            new = {(each.label, each.sql) for each in stored}
            old = existing.columns or self.stored_columns(self.relation(spec.target))
            same = {column.name for column in old if (column.name, column.type) in new}
            changed = {*(column.name for column in old), *(each.label for each in stored)} - same
            before = self._properties(spec.target, existing)
            properties = definition.surviving(self, before, same)
            if not self._was_partitioned_by(spec.target, before, changed):
                return self._create(spec, "CREATE OR REPLACE", properties)
            properties.pop("location", None)
        incoming = dataclasses.replace(spec.target, name=f"{STAGE_PREFIX}{uuid.uuid4().hex}")
        with ExitStack() as stack:
            stack.callback(self.clean_up, f"DROP TABLE IF EXISTS {self.relation(incoming)}")
            created = self._create(dataclasses.replace(spec, target=incoming), "CREATE", properties)
            rename = f"ALTER TABLE {self.relation(incoming)} RENAME TO {self.relation(spec.target)}"
            return created + self._swap(spec.target, existing, rename)

    def _properties(self, target: Target, existing: Existing) -> Mapping[str, str]:
        if isinstance(existing, definition.StoredTable):
            return existing.properties
        return self.table_properties(target)

    def _was_partitioned_by(
        self, target: Target, properties: Mapping[str, str], columns: set[str]
    ) -> bool:
        """Iceberg cannot drop a column by which a table was ever partitioned, or reuse its name."""
        if not columns:
            return False
        partitioning = definition.texts_in(properties.get("partitioning", ""))
        if columns.intersection(map(definition.column_of, partitioning)):
            return True
        first = self.stored_columns(self.metadata_table(target, "partitions"))[0]
        names = {part.name for part in first.fields} if first.name == "partition" else set()
        # A partition keeps the name that its column first had, as in `region` or `placed_month`.
        return bool(columns & (names | {name.rpartition("_")[0] for name in names}))

    def _partitionings(self, spec: TableSpec) -> list[str]:
        """Return the values of `partitioning` that suit a table, from the finest to none."""
        by = set(map(self.column_key, spec.partition_columns))
        times = [
            self.quote(self.column_key(column.name))
            for column in spec.columns
            if self.column_key(column.name) in by and self.family(column) in _TIMES
        ]
        grains = [[f"{grain}({name})"] for name in times[:1] for grain in definition.GRAINS]
        return [definition.array(self, items) for items in (*grains, [])]

    def _choices(self, spec: TableSpec, stored: str | None) -> list[str]:
        """Return a table's partitioning and, if it is one of ours, the coarser ones."""
        ours = self._partitionings(spec)
        if stored is None:
            return ours
        plain = [each.replace('"', "") for each in ours]
        found = stored.replace('"', "")
        return ours[plain.index(found) :] if found in plain else [stored]

    def _create(self, spec: TableSpec, verb: str, properties: dict[str, str]) -> list[str]:
        choices = self._choices(spec, properties.get("partitioning"))
        if spec.layout.cluster_by:
            properties = {**properties, "sorted_by": self._sort_order(spec)}
        while True:
            values = {**properties, "partitioning": choices.pop(0)}
            statement = (
                f"{verb} TABLE {self.relation(spec.target)} COMMENT {self.literal(spec.comment)}\n"
                f"WITH ({', '.join(f'{name} = {value}' for name, value in values.items())})"
                f" AS\n{spec.select}"
            )
            try:
                [(self._rows_written,)] = self.execute(statement)
                return [statement]
            except DatabaseError as error:
                if not choices or _TOO_MANY_PARTITIONS not in str(error):
                    raise

    def replace_rows(self, spec: TableSpec, rows: str, inside: str) -> list[str]:
        rows = self._unless_overtaken(spec, rows)
        return self._merge(spec, partial(super().replace_rows, spec, rows, inside))

    def merge_rows(self, spec: TableSpec, rows: str, key: MergeKey, gone: str = "") -> list[str]:
        rows = self._unless_overtaken(spec, rows)
        return self._merge(spec, partial(super().merge_rows, spec, rows, key, gone))

    def _unless_overtaken(self, spec: TableSpec, rows: str) -> str:
        """Return the rows, in SQL that fails if the target has changed since the build's last look.

        Iceberg sees a conflict only with a commit that is made while the statement runs.
        """
        if not spec.rows_version:
            return rows
        names = self.listed(spec.columns)
        overtaken = f"snapshot_id <> {int(spec.rows_version)}"
        failure = f"fail('{_OVERTAKEN}, as the snapshot ' || CAST(snapshot_id AS varchar))"
        # It is every column of a row, so that no filter lets Trino leave it out.
        guard = f"SELECT IF({overtaken}, {failure}) AS _no FROM {self.main_branch(spec.target)}"
        return (
            f"(SELECT {names} FROM {rows} UNION ALL"
            f" SELECT {', '.join(['_no'] * len(spec.columns))} FROM ({guard} AND {overtaken}))"
        )

    def _merge(self, spec: TableSpec, merge: Callable[[], list[str]]) -> list[str]:
        """Run a MERGE. If it writes too many partitions, make them coarser and run it again."""
        statements: list[str] = []
        while True:
            try:
                return statements + merge()
            except DatabaseError as error:
                if _TOO_MANY_PARTITIONS not in str(error):
                    raise
                stored = self.table_properties(spec.target).get("partitioning", "ARRAY[]")
                if not (coarser := self._choices(spec, stored)[1:]):
                    raise
            statements += self._set_property(spec.target, "partitioning", coarser[0])

    def apply_layout(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        if not (existing and spec.layout.cluster_by):
            return []
        stored = definition.texts_in(self.table_properties(spec.target).get("sorted_by", ""))
        if [*map(definition.column_of, stored)] == [*map(self.column_key, spec.layout.cluster_by)]:
            return []
        return self._set_property(spec.target, "sorted_by", self._sort_order(spec))

    def _sort_order(self, spec: TableSpec) -> str:
        return definition.array(self, (self.quote(name.lower()) for name in spec.layout.cluster_by))

    def _set_property(self, target: Target, name: str, value: str) -> list[str]:
        alter = f"ALTER TABLE {self.relation(target)}"
        return self.execute_all([f"{alter} SET PROPERTIES {name} = {value}"])

    def _set_aside(self, target: Target) -> Target:
        name = f"dagster_malloy_old_{digest(self.name_of(target))[:16]}"
        return dataclasses.replace(target, name=name)

    def _swap(self, target: Target, existing: Existing, publish: str) -> list[str]:
        """Put a new table or view in place of one that no single statement can replace."""
        relation, old = self.relation(target), self.relation(self._set_aside(target))
        if existing.kind == "view":
            restore = self.show_create(target, "view")
            remove = f"DROP VIEW {relation}"
        else:
            self.execute(f"DROP TABLE IF EXISTS {old}")
            remove = f"ALTER TABLE {relation} RENAME TO {old}"
            restore = f"ALTER TABLE {old} RENAME TO {relation}"
        try:
            ran = self.execute_all([remove, publish])
        except BaseException:
            # This fails if the new one was published after all. The next build then drops the old.
            self.clean_up(restore)
            self._tables.pop(self._schema_path(target), None)
            raise
        self.clean_up(f"DROP TABLE IF EXISTS {old}")
        return ran

    def annotate(self, spec: TableSpec) -> list[str]:
        ran = self.execute_all(self.comment_statements(spec)[:1])
        if not spec.docs:
            return ran
        # Each comment is a commit, so set only those that differ.
        listed = f"SELECT column_name, comment FROM {self.listing(spec.target, 'columns')}"
        return ran + self._annotate_columns(spec, dict(self.execute(listed)))

    def _annotate_columns(self, spec: TableSpec, stored: dict[str, str]) -> list[str]:
        """Set the columns' comments that are not among the `stored` ones."""
        docs = {n: doc for n, doc in spec.docs.items() if stored.get(self.column_key(n)) != doc}
        return self.execute_all(self.comment_statements(dataclasses.replace(spec, docs=docs))[1:])
