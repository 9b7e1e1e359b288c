"""Builds on Snowflake."""

import dataclasses
from collections.abc import Sequence

from dagster_malloy_warehouses.adapter.writer import require_nothing_lost
from dagster_malloy_warehouses.build.mark import MarkConflict
from dagster_malloy_warehouses.relations import Existing, TableSpec, Target
from dagster_malloy_warehouses.snowflake.catalog import ROW_POLICY, SnowflakeCatalog, is_on
from dagster_malloy_warehouses.snowflake.syntax import size
from dagster_malloy_warehouses.syntax import RESULT, select_from
from malloy_core.compile.types import Column, CompiledQuery
from malloy_core.errors import DatabaseError

_HIDDEN_ROWS = "This role cannot see all the rows"
_REMARKED = "Another run has changed the mark"
_THEN = "\n->> "
"""Chains statements into one, which the server carries through and a failure ends."""


class SnowflakeAdapter(SnowflakeCatalog):
    """Stages rows in a temporary table, and copies them into the target with INSERT OVERWRITE.

    CREATE OR REPLACE would keep a table's grants, and drop its policies, tags, streams and history.
    """

    transient_tables = True

    def view_hazards(self, query: CompiledQuery) -> list[str]:
        from dagster_malloy_warehouses.snowflake.views import hazards

        return list(query.zoned) or hazards(self, query.sql)

    def stage_name(self, target: Target) -> str:
        self.ensure_schema(target)  # A temporary table needs a schema, and we may have no default.
        return f"{self._schema_path(target)}.{super().stage_name(target)}"

    def create_statement(
        self, spec: TableSpec, verb: str = "CREATE OR REPLACE {}", options: str = ""
    ) -> str:
        # On a first build COPY GRANTS would keep the schema's future grants from applying.
        grants = " COPY GRANTS" if "REPLACE" in verb else ""
        kind = spec.kind.upper()
        if spec.kind == "table":  # CLUSTER BY would need column definitions, so it is set later.
            kind = "TRANSIENT " * (spec.layout.transient is not False) + kind
        return (
            f"{verb.format(kind)} {self.relation(spec.target)}{options}{grants}"
            f" COMMENT = {self.literal(spec.comment)} AS\n{self._body(spec)}"
        )

    def clone_statement(self, spec: TableSpec, source: Target) -> str:
        # The clone of a transient table must be transient too.
        transient = self._stored_layout(source)[0]
        relation = self.relation(spec.target)
        return (
            f"CREATE {'TRANSIENT ' * transient}TABLE {relation} CLONE {self.relation(source)}"
            f"{_THEN}{self._comment_statement(spec.target, 'table', spec.comment)}"
        )

    def replace(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        lower = [column.name for column in spec.columns if column.name != column.name.upper()]
        if lower and self._others_ignore_case and not existing:
            raise DatabaseError(
                f'Other sessions could not name the column "{lower[0]}" of "{spec.target}", since '
                "QUOTED_IDENTIFIERS_IGNORE_CASE is on. Give the query's columns names in upper "
                "case, or set that parameter to FALSE for this user and for those who read it."
            )
        return super().replace(spec, existing)

    def _body(self, spec: TableSpec) -> str:
        select, schema, database = spec.select, self.session_schema, self.session_database
        if spec.kind == "table":
            # Unsorted rows would be written again by automatic clustering, which costs credits.
            order = ", ".join(f"{RESULT}.{self.quote(name)}" for name in spec.layout.cluster_by)
            return f"{select_from(select)}\nORDER BY {order}" if order else select
        moved = spec.target.database and database
        if not (moved or schema not in (None, self.schema_of(spec.target))):
            return select
        from dagster_malloy_warehouses.views import qualified

        # A view looks for a short name where the view is, not where we compiled it.
        if schema:
            select = qualified(select, "snowflake", self.quote(schema), parts=1)
        if moved:
            select = qualified(select, "snowflake", self.quote(moved), parts=2)
        return select

    def overwrite(self, spec: TableSpec, existing: Existing) -> list[str]:
        if spec.kind == "view":
            return self._overwrite_view(spec, existing)
        if faults := self.column_faults(spec, existing):
            self.require_unprotected(spec.target, existing, " and ".join(faults))
            return self._replace_table(spec)
        wanted = spec.layout.transient
        changes_kind = wanted is not None and wanted != self._stored_layout(spec.target)[0]
        if changes_kind and not self.protections(spec.target, "table"):
            return self._replace_table(spec)
        relation, stored = self.relation(spec.target), {c.name for c in existing.columns}
        names = self.listed(spec.columns)
        statements = [
            self._comment_statement(spec.target, "table", spec.pending_comment),
            *(self.add_column(relation, c) for c in spec.columns if c.name not in stored),
            *self._widening(spec, existing.columns),
            f"INSERT OVERWRITE INTO {relation} ({names})\n{self._body(spec)}",
        ]
        self.execute_together(statements)
        return statements

    def _stored_layout(self, target: Target) -> tuple[bool, str]:
        """Return whether a table is transient, and its clustering key in parentheses."""
        entry = self.entry(target)
        return entry["kind"] == "TRANSIENT", (entry["cluster_by"] or "").removeprefix("LINEAR")

    def _cluster(self, target: Target, key: str) -> list[str]:
        return self.execute_all([f"ALTER TABLE {self.relation(target)} CLUSTER BY {key}"])

    def _replace_table(self, spec: TableSpec) -> list[str]:
        transient, key = self._stored_layout(spec.target)
        layout = spec.layout
        if layout.transient is None:
            layout = dataclasses.replace(layout, transient=transient)
        ran = self.execute_all([self.create_statement(dataclasses.replace(spec, layout=layout))])
        if key and {*_columns_in(key)} <= {column.name for column in spec.columns}:
            with self.finishing("keep the clustering key"):
                ran += self._cluster(spec.target, key)
        return ran

    def apply_layout(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        # Without the tags nothing changes: we cannot tell a key of ours from the user's.
        wanted = spec.layout.transient if existing else None
        if wanted is None and not spec.layout.cluster_by:
            return []
        transient, key = self._stored_layout(spec.target)
        if wanted not in (None, transient):
            stays, other = ("permanent", "transient") if wanted else ("transient", "permanent")
            self.notes.append(
                f'"{spec.target}" stays {stays}. Only a whole rebuild of a table with no '
                f"policies or tags can make it {other}."
            )
        if not spec.layout.cluster_by or (key and _columns_in(key) == [*spec.layout.cluster_by]):
            return []
        return self._cluster(spec.target, f"({', '.join(map(self.quote, spec.layout.cluster_by))})")

    def _overwrite_view(self, spec: TableSpec, existing: Existing) -> list[str]:
        view, lost = self.entry(spec.target, "view"), self.protections(spec.target, "view")
        tracked = is_on(view["change_tracking"])
        # Snowflake does not promise that CREATE OR ALTER changes a definition. But only it keeps
        # policies, tags and streams. Like CREATE OR REPLACE, it unsets a property that is left out.
        in_place = bool(lost or tracked) and self._keeps_columns(spec)
        if not in_place:
            cause = "it loses a column or changes their order"
            require_nothing_lost(spec.target, lost, cause)
        secure = "SECURE " * is_on(view["is_secure"])
        verb = f"CREATE OR {'ALTER' if in_place else 'REPLACE'} {secure}{{}}"
        options = " CHANGE_TRACKING = TRUE" * tracked
        return self.execute_all([self.create_statement(spec, verb, options)])

    def _keeps_columns(self, view: TableSpec) -> bool:
        # Not `existing.columns`: a view that can no longer be read has none.
        columns = f"{self.quote(self._catalog_of(view.target))}.information_schema.columns"
        where = self._is_target(view.target, "table_schema", "table_name")
        old = self.execute(
            f"SELECT column_name FROM {columns} WHERE {where} ORDER BY ordinal_position"
        )
        return old == [(column.name,) for column in view.columns[: len(old)]]

    def comment_statements(self, spec: TableSpec) -> list[str]:
        what = f"{spec.kind.upper()} {self.relation(spec.target)}"
        changes = [
            f"COLUMN {self.quote(column.name)} "
            + (f"COMMENT {self.literal(doc)}" if doc else "UNSET COMMENT")
            for column in spec.columns
            # A table's columns outlive a rebuild, so a doc that the model has lost would too.
            if (doc := spec.docs.get(column.name)) or spec.kind == "table"
        ]
        columns = [f"ALTER {what} ALTER {', '.join(changes)}"] if changes else []
        return [self._comment_statement(spec.target, spec.kind, spec.comment), *columns]

    def annotate(self, spec: TableSpec) -> list[str]:
        statements = self.comment_statements(spec)
        self._unless_remarked(
            spec.target, spec.kind, statements, spec.pending_comment, spec.comment
        )
        return statements

    def set_comment(self, target: Target, kind: str, comment: str) -> None:
        self._unless_remarked(
            target, kind, [self._comment_statement(target, kind, comment)], comment
        )

    def _unless_remarked(self, target: Target, kind: str, statements: list[str], *own: str) -> None:
        """Set the last of our `own` comments, if the stored one is as we saw it, or among them.

        The server looks and then writes within one request, so that our process cannot stall
        between the two.
        """
        known = filter(None, (self._comments.get(self.relation(target)), *own))
        name = self.name_of(target)
        check = (
            f"{self.assertion('COUNT(*) = 0', _REMARKED)} FROM $1"
            f""" WHERE "name" = {self.literal(name)} AND "comment" <> ''"""
            f""" AND "comment" NOT IN ({", ".join(map(self.literal, known))})"""
        )
        show = self.show_statement(f"{kind.upper()}S", target, name)
        assert show is not None  # Or the target could not exist.
        try:
            self.execute(_THEN.join([show, check, *statements]))
        except DatabaseError as error:
            if f"'{_REMARKED}'" not in str(error):
                raise
            raise MarkConflict from None
        self._comments[self.relation(target)] = own[-1]

    def _widening(self, spec: TableSpec, stored: tuple[Column, ...]) -> list[str]:
        # A constant, such as a partition's key, gets a type just large enough for itself.
        sizes = {column.name: size(column) for column in stored}
        return [
            f"ALTER TABLE {self.relation(spec.target)} ALTER COLUMN {self.quote(new.name)}"
            f" SET DATA TYPE {new.type}"
            for new in spec.columns
            if new.name in sizes and size(new) > sizes[new.name]
        ]

    def replace_rows(self, spec: TableSpec, rows: str, inside: str) -> list[str]:
        stored = self.stored_columns(self.relation(spec.target))
        widened = self.execute_all(self._widening(spec, stored))
        return widened + super().replace_rows(spec, rows, inside)

    def assert_replaced(self, target: Target, rows: str, inside: str) -> list[str]:
        stored = f"(SELECT COUNT(*) FROM {self.rows_where(target, inside)})"
        staged = f"(SELECT COUNT(*) FROM {rows} WHERE {inside})"
        return [self.assertion(f"{stored} = {staged}", _HIDDEN_ROWS)]

    def change_rows(self, target: Target, statements: Sequence[str]) -> None:
        # Under a row access policy, DELETE and UPDATE reach only the rows that the role can see,
        # even if it owns the table. Another run may write between two counts, so count again.
        hidden = ROW_POLICY in self.protections(target, "table") and all(
            self.count(self.relation(target)) != self.count_table(target) for _ in range(3)
        )
        try:
            if not hidden:
                return super().change_rows(target, statements)
        except DatabaseError as error:
            if f"'{_HIDDEN_ROWS}'" not in str(error):
                raise
        raise DatabaseError(
            f'This role cannot see all the rows of "{target}", so it would keep old rows beside '
            "the new ones. Nothing was changed. Exempt the role in the table's row access and "
            "masking policies."
        )


def _columns_in(clustering_key: str) -> list[str]:
    from sqlglot import exp, parse_one

    names = (column.this for column in parse_one(clustering_key, "snowflake").find_all(exp.Column))
    return [name.name if name.quoted else name.name.upper() for name in names]
