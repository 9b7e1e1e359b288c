"""What Trino's catalogs hold, and which of them can take our tables."""

import logging
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from dagster_malloy_warehouses.adapter.catalog import Listing
from dagster_malloy_warehouses.relations import Existing, Target
from dagster_malloy_warehouses.trino.connection import TrinoConnection
from dagster_malloy_warehouses.trino.definition import LITERAL, parse_table, properties_in
from malloy_core.errors import AccessDeniedError, DatabaseError, MissingTableError

_log = logging.getLogger(__name__)


class TrinoCatalog(TrinoConnection):
    """Looks up names, comments and table properties."""

    catalogs = True
    no_schema = "The Trino connection has no default `schema`."

    def __init__(self, resource: Any) -> None:
        super().__init__(resource)
        self._connectors: dict[str, str] = {}
        self._tables: dict[str, dict[str, str]] = {}

    def search_path(self) -> list[str]:
        return [self.connection.schema] if self.connection.schema else []

    def database_of(self, target: Target) -> str:
        if not (catalog := target.database or self.default_database()):
            raise DatabaseError(
                f'The Trino connection has no catalog to hold "{target}". Set its `catalog`.'
            )
        return self.stored_name(catalog)

    def metadata_table(self, target: Target, name: str) -> str:
        """Return one of an Iceberg table's own tables, such as `snapshots`, as SQL."""
        return f"{self._schema_path(target)}.{self.quote(f'{self.name_of(target)}${name}')}"

    def listing(self, target: Target, table: str, named: bool = True) -> str:
        """Return what follows FROM, to read the target's or its schema's information_schema."""
        name = f" AND table_name = {self.literal(self.name_of(target))}" if named else ""
        return (
            f"{self.quote(self._catalog_of(target))}.information_schema.{table}"
            f" WHERE table_schema = {self.literal(self.schema_of(target))}{name}"
        )

    def names_beside(self, target: Target) -> dict[str, str]:
        """Return the type of each table in the target's schema, as this adapter first found it."""
        if (path := self._schema_path(target)) not in self._tables:
            listing = self.listing(target, "tables", named=False)
            try:
                names = self.execute(f"SELECT table_name, table_type FROM {listing}")
            except MissingTableError:
                self.require_iceberg(target)  # It names the catalogs that there are.
                raise
            self._tables[path] = dict(names)
        return self._tables[path]

    def _has_schema(self, target: Target) -> bool:
        schemas = f"SHOW SCHEMAS FROM {self.quote(self._catalog_of(target))}"
        return bool(self.names_beside(target)) or (self.schema_of(target),) in self.execute(schemas)

    def was_listed(self, target: Target) -> bool:
        """Tell whether a table was there when this adapter first looked at its schema."""
        return self.names_beside(target).get(self.name_of(target)) == "BASE TABLE"

    def inspect(self, target: Target) -> Existing | None:
        # One cheap statement gives all that a rebuild needs, but it fails on anything but a table.
        if self.was_listed(target):
            try:
                if table := parse_table(self.show_create(target)):
                    return table
            except DatabaseError as error:
                _log.debug("Looking for %s in the catalog instead: %s", target, error)
        catalog = self.literal(self._catalog_of(target))
        named = self._is_target(target, "schema_name", "table_name")
        for kind, comment in self.execute(
            "SELECT table_type, (SELECT comment FROM system.metadata.table_comments"
            f" WHERE catalog_name = {catalog} AND {named})"
            f" FROM {self.listing(target, 'tables')}"
        ):
            return _existing(kind, comment)
        return None

    def relations(self, database: str | None, schemas: Collection[str] | None) -> Listing:
        catalog = self._catalog_of(Target("its tables", database=database))
        # Plain conditions on the schema keep Trino from reading every other schema.
        names = ", ".join(self.literal(self.stored_name(name)) for name in schemas or ()) or "NULL"
        among = "<> 'information_schema'" if schemas is None else f"IN ({names})"
        rows = self.execute(
            "SELECT table_schema, t.table_name, table_type, comment"
            f" FROM {self.quote(catalog)}.information_schema.tables AS t LEFT JOIN (SELECT * FROM"
            f" system.metadata.table_comments WHERE catalog_name = {self.literal(catalog)}"
            f" AND schema_name {among}) AS c ON schema_name = table_schema"
            f" AND c.table_name = t.table_name WHERE table_schema {among}"
        )
        return [
            (Target(name, schema, database, from_catalog=True), _existing(kind, comment))
            for schema, name, kind, comment in rows
        ]

    def _view_definitions(self, paths: Collection[str]) -> dict[str, str]:
        # One request for each schema.
        schemas: dict[str, dict[str, Target]] = {}
        for path in paths:
            if view := self._target_in(path):
                schemas.setdefault(self.listing(view, "views", named=False), {})[path] = view
        found: dict[str, str] = {}
        for listing, views in schemas.items():
            names = {path: self.name_of(view) for path, view in views.items()}
            among = f"table_name IN ({', '.join(map(self.literal, names.values()))})"
            try:
                rows = dict(
                    self.execute(f"SELECT table_name, view_definition FROM {listing} AND {among}")
                )
            except (MissingTableError, AccessDeniedError):  # We cannot see into the catalog.
                continue
            found |= {path: rows[name] for path, name in names.items() if name in rows}
        return found

    def possible_views(self, paths: Collection[str]) -> Collection[str]:
        return self._view_definitions(paths).keys()

    def _view_homes(self, path: str) -> list[Target]:
        # A bare name is in the view's schema or the session's. Trino does not say which.
        [view] = super()._view_homes(path)
        return [view, *(replace(view, schema=schema) for schema in self.search_path())]

    def table_version(self, path: str) -> str | None:
        table = self._target_in(path)
        if not table or self._connector_of(self._catalog_of(table)) != "iceberg":
            return None
        try:
            snapshot = self.rows_version(table)
        except (MissingTableError, AccessDeniedError):  # A view, or a table that is only read.
            return None
        if not snapshot:
            return None
        # Dropping a column and adding it again makes no snapshot. Only a plan shows its new id.
        [(plan,)] = self.execute(f"EXPLAIN SELECT * FROM {self.relation(table)}")
        return " ".join([snapshot, *sorted(re.findall(r":= (\d+):", plan))])

    def has_policy(self, path: str) -> bool:
        # Only a plan shows the row filters and masks that apply to this user. A view has its own.
        if self._view_definitions([path]):
            return False
        [(plan,)] = self.execute(f"EXPLAIN SELECT * FROM {path}")
        return bool(re.search(r"(Filter|Project)\w*\[|constraint on|Values\[", plan))

    def rows_version(self, target: Target) -> str:
        rows = self.execute(f"SELECT snapshot_id FROM {self.main_branch(target)}")
        return str(rows[0][0]) if rows else ""

    def main_branch(self, target: Target) -> str:
        """Return, as SQL to follow FROM, the row that has a table's current `snapshot_id`."""
        return f"{self.metadata_table(target, 'refs')} WHERE name = 'main'"

    def _connector_of(self, catalog: str) -> str | None:
        if catalog not in self._connectors:
            listed = "SELECT catalog_name, connector_name FROM system.metadata.catalogs"
            self._connectors = dict(self.execute(listed))
        return self._connectors.get(catalog)

    def require_iceberg(self, target: Target) -> None:
        """Refuse a target in a catalog that cannot replace rows in one commit."""
        catalog = self._catalog_of(target)
        if (connector := self._connector_of(catalog)) != "iceberg":
            fault = "does not exist, or this user cannot see it"
            if connector:
                fault = f"uses the {connector} connector, in which we cannot publish atomically"
            lakes = sorted(name for name, each in self._connectors.items() if each == "iceberg")
            choices = ", ".join(lakes) or "this cluster has none"
            raise DatabaseError(
                f'The catalog "{catalog}" {fault}. Store "{target.name}" in an Iceberg catalog '
                f"({choices}). Models can still read any catalog."
            )

    def table_properties(self, target: Target) -> dict[str, str]:
        """Return what is in a table's WITH clause, with the values as SQL."""
        return properties_in(self.show_create(target))

    def show_create(self, target: Target, kind: str = "table") -> str:
        """Return the statement that would create a table or view again."""
        [(definition,)] = self.execute(f"SHOW CREATE {kind.upper()} {self.relation(target)}")
        return str(definition)

    def runs_as_invoker(self, view: Target) -> bool:
        """Tell whether a view is read with its reader's rights, rather than its owner's."""
        return " SECURITY INVOKER AS\n" in LITERAL.sub("", self.show_create(view, "view"))


def _existing(table_type: str, comment: str | None) -> Existing:
    return Existing(table_type.lower().removeprefix("base "), comment or "")
