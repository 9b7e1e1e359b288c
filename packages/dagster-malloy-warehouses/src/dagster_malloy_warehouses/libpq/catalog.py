"""What pg_catalog says on Postgres and on Redshift."""

import re
from abc import abstractmethod
from collections.abc import Collection

from msgspec import Struct

from dagster_malloy_warehouses.adapter.catalog import Listing
from dagster_malloy_warehouses.libpq.connection import LibpqConnection
from dagster_malloy_warehouses.relations import Existing, TableSpec, Target
from dagster_malloy_warehouses.syntax import quoted

KINDS = {
    "r": "table",
    "p": "table",
    "v": "view",
    "m": "materialized view",
    "f": "foreign table",
    "S": "sequence",
    "i": "index",
    "c": "type",
}


class Grant(Struct, frozen=True, order=True):
    """One privilege on a table or view, or on one of its columns."""

    privilege: str
    grantee: str
    """As SQL."""
    grantable: bool
    column: str = ""

    def statement(self, relation: str) -> str:
        """Return the statement that makes this grant."""
        column = f" ({quoted(self.column)})" if self.column else ""
        option = " WITH GRANT OPTION" if self.grantable else ""
        return f"GRANT {self.privilege}{column} ON {relation} TO {self.grantee}{option}"


class LibpqCatalog(LibpqConnection):
    """Looks up tables, comments and grants."""

    no_schema = "No schema on the search_path exists."

    @abstractmethod
    def grants(self, target: Target) -> set[Grant]:
        """Return the privileges that others than its owner have on a table or view."""

    def grantees(self, spec: TableSpec, privilege: str) -> set[str]:
        wanted = spec.grants.get(privilege, ())
        return {
            grant.grantee
            for grant in self.grants(spec.target)
            # One that has only some columns still has to be granted the table.
            if grant.privilege == privilege.upper()
            and not (grant.column and grant.grantee in wanted)
        }

    def search_path(self) -> list[str]:
        # Not current_schemas(), which leaves out a schema that a build has yet to create.
        [(setting, user)] = self.execute("SELECT current_setting('search_path'), current_user")
        return self.schemas_in(setting, user)

    def schemas_in(self, setting: str, user: str) -> list[str]:
        """Return the schemas that a value of `search_path` lists for a user."""
        entries = re.findall(r'(?:"[^"]*"|[^,"])+', setting)
        names = [name for entry in entries for name in self.name_parts(entry)]
        return [user if name == "$user" else name for name in names]

    def catalog_entry(self, target: Target) -> str:
        """Return the FROM and WHERE clauses that find the target in pg_class, as `c`."""
        return (
            "FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace"
            f" WHERE {self._is_target(target, 'n.nspname', 'c.relname')}"
        )

    def _has_schema(self, target: Target) -> bool:
        name = self.literal(self.schema_of(target))
        return bool(self.execute(f"SELECT 1 FROM pg_catalog.pg_namespace WHERE nspname = {name}"))

    def inspect(self, target: Target) -> Existing | None:
        found = self.execute(
            f"SELECT c.relkind, obj_description(c.oid, 'pg_class') {self.catalog_entry(target)}"
        )
        return Existing(KINDS.get(found[0][0], "relation"), found[0][1] or "") if found else None

    def relations(self, database: str | None, schemas: Collection[str] | None) -> Listing:
        rows = self.execute(
            "SELECT n.nspname, c.relname, c.relkind, d.description FROM pg_catalog.pg_class c"
            " JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace"
            " LEFT JOIN pg_catalog.pg_description d ON d.objoid = c.oid AND d.objsubid = 0"
            " AND d.classoid = CAST('pg_catalog.pg_class' AS regclass)"
            f" WHERE c.relkind IN ('r', 'p', 'v') AND {self._among('n.nspname', schemas)}"
        )
        return [
            (Target(name, schema, database, from_catalog=True), Existing(KINDS[kind], text or ""))
            for schema, name, kind, text in rows
        ]

    def column_comments(self, target: Target) -> dict[str, str]:
        """Return the comment of each column that has one."""
        return dict(
            self.execute(
                "SELECT a.attname, d.description FROM pg_catalog.pg_attribute a"
                " JOIN pg_catalog.pg_description d"
                " ON d.objoid = a.attrelid AND d.objsubid = a.attnum"
                f" WHERE a.attrelid = (SELECT c.oid {self.catalog_entry(target)})"
            )
        )
