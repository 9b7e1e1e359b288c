"""What Postgres knows of a table: what is attached to it, who may use it, and what it reads."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dagster_malloy_warehouses.libpq.catalog import KINDS, Grant
from dagster_malloy_warehouses.postgres.connection import PostgresConnection
from dagster_malloy_warehouses.relations import Existing, Target
from malloy_core.compile.types import CompiledQuery
from malloy_core.planner.hazards import MAY_VARY


@dataclass(frozen=True)
class Entry(Existing):
    """A row of pg_class. Its flags spare most builds any further look at the catalog."""

    oid: int = 0
    is_partitioned: bool = False
    has_children: bool = False
    has_triggers: bool = False
    has_row_security: bool = False
    has_column_comments: bool = False
    may_be_published: bool = False
    has_indexes: bool = False


class PostgresCatalog(PostgresConnection):
    """Reads the parts of pg_catalog that Redshift lacks."""

    def __init__(self, resource: Any) -> None:
        super().__init__(resource)
        self._entries: dict[str, Entry | None] = {}
        self._is_locked = False

    def inspect(self, target: Target) -> Entry | None:
        entry = None
        for kind, comment, *flags in self.execute(
            "SELECT c.relkind, (SELECT description FROM pg_catalog.pg_description"
            " WHERE objoid = c.oid AND classoid = c.tableoid AND objsubid = 0),"
            " c.oid, c.relkind = 'p', c.relhassubclass, c.relhastriggers, c.relrowsecurity,"
            " EXISTS (SELECT FROM pg_catalog.pg_description WHERE objoid = c.oid AND objsubid > 0),"
            f" EXISTS (SELECT FROM pg_catalog.pg_publication), c.relhasindex"
            f" {self.catalog_entry(target)}"
        ):
            entry = Entry(KINDS.get(kind, "relation"), comment or "", (), *flags)
        self._entries[self.relation(target)] = entry
        return entry

    def _entry(self, target: Target) -> Entry | None:
        """Return what `inspect` found while we held the target's lock, or look now."""
        known = self._is_locked and self.relation(target) in self._entries
        return self._entries[self.relation(target)] if known else self.inspect(target)

    def _own_rows(self, target: Target) -> str:
        # ONLY spares the tables that inherit from ours. Native partitions are its own rows.
        entry = self._entry(target)
        return "ONLY " * (not (entry and entry.is_partitioned)) + self.relation(target)

    def column_comments(self, target: Target) -> dict[str, str]:
        entry = self._entry(target)
        return super().column_comments(target) if entry and entry.has_column_comments else {}

    def view_options(self, target: Target) -> str:
        [(options,)] = self.execute(
            f"SELECT CASE c.relkind WHEN 'v' THEN c.reloptions END {self.catalog_entry(target)}"
        )
        return f" WITH ({', '.join(options)})" if options else ""

    def index_names(self, target: Target) -> list[str]:
        entry = self._entry(target)
        if not (entry and entry.has_indexes):
            return []
        rows = self.execute(
            "SELECT relname FROM pg_catalog.pg_index JOIN pg_catalog.pg_class i"
            f" ON i.oid = indexrelid WHERE indrelid = {entry.oid}"
        )
        return [name for (name,) in rows]

    def unique_indexes(self, path: str) -> dict[tuple[str, ...], bool]:
        if not self.name_parts(path):
            return {}
        rows = self.execute(
            "SELECT array_agg(a.attname::text), bool_and(a.attnotnull) FROM pg_catalog.pg_index i"
            " JOIN pg_catalog.pg_class c ON c.oid = i.indrelid"
            " CROSS JOIN unnest(i.indkey) WITH ORDINALITY AS k (n, place)"
            " JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.n"
            f" WHERE c.oid = to_regclass({self.literal(path)}) AND place <= i.indnkeyatts"
            " AND i.indisunique AND i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL"
            # An index does not cover the tables that inherit from its own.
            " AND (c.relkind = 'p' OR NOT c.relhassubclass) GROUP BY i.indexrelid"
        )
        return {tuple(names): not_null for names, not_null in rows}

    def grantee(self, role: str) -> str | None:
        """Return a role as SQL: the one with exactly this name, or else that name in lower case."""
        if role.lower() == "public":
            return "PUBLIC"
        self.check_name(role)
        exact, folded = self.literal(role), self.literal(self.stored_name(role))
        found = self.execute(
            "SELECT oid::regrole::text FROM pg_catalog.pg_roles"
            f" WHERE rolname IN ({exact}, {folded}) ORDER BY rolname = {exact} DESC"
        )
        return str(found[0][0]) if found else None

    def grants(self, target: Target) -> set[Grant]:
        rows = self.execute(
            f"WITH t AS (SELECT c.oid, c.relowner, c.relacl {self.catalog_entry(target)})"
            " SELECT privilege_type, CASE grantee WHEN 0 THEN 'PUBLIC'"
            " ELSE grantee::regrole::text END, is_grantable, name"
            " FROM t, LATERAL (SELECT '' AS name, t.relacl AS acl UNION ALL"
            " SELECT attname, attacl FROM pg_catalog.pg_attribute WHERE attrelid = t.oid) AS acls,"
            " aclexplode(acl) WHERE grantee <> t.relowner"
        )
        return {Grant(*row) for row in rows}

    def view_reads(self, path: str) -> list[str]:
        return self._tables_beneath([path], ())[1:]

    def function_reads(self, query: CompiledQuery) -> list[str]:
        return self._tables_beneath((), query.functions)

    def may_vary(self, paths: Collection[str], functions: Collection[str]) -> bool:
        beneath = [each for path in paths for each in self._of_view(path)]
        called = [*functions, *(name for name, is_function in beneath if is_function)]
        names = ", ".join(self.literal(name.rpartition(".")[2].lower()) for name in called)
        volatile = f"provolatile = 'v' AND lower(proname) IN ({names})"
        if called and self.execute(f"SELECT 1 FROM pg_catalog.pg_proc WHERE {volatile}"):
            return True
        views = [*paths, *(name for name, is_function in beneath if not is_function)]
        return any(map(MAY_VARY.search, self._view_definitions(views).values()))

    def has_policy(self, path: str) -> bool:
        secured = f"oid = to_regclass({self.literal(path)}) AND relrowsecurity"
        select = f"SELECT 1 FROM pg_catalog.pg_class WHERE {secured}"
        return self._is_local(path) and bool(self.execute(select))

    def _view_definitions(self, paths: Collection[str]) -> dict[str, str]:
        named = ", ".join(f"({self.literal(path)})" for path in paths if self._is_local(path))
        select = (
            f"SELECT path, pg_get_viewdef(c.oid) FROM (VALUES {named}) AS named (path)"
            " JOIN pg_catalog.pg_class c ON c.oid = to_regclass(path) AND c.relkind = 'v'"
        )
        return dict(self.execute(select)) if named else {}

    def _tables_meant(self, path: str, name: str) -> list[str]:
        # pg_get_viewdef spells each name for the session's search path. A role may read a view
        # and not use a schema beneath it, for which `to_regclass` fails.
        among = self._among("nspname", self.name_parts(name)[-2:-1])
        closed = f"{among} AND NOT has_schema_privilege(oid, 'USAGE')"
        return (
            [] if self.execute(f"SELECT 1 FROM pg_catalog.pg_namespace WHERE {closed}") else [name]
        )

    def _is_local(self, path: str) -> bool:
        """Tell whether SQL is a name in this database. `to_regclass` fails for anything else."""
        parts = self.name_parts(path)
        return bool(parts) and parts[:-2] in ([], [self.default_database()])

    def _tables_beneath(self, paths: Collection[str], functions: Collection[str]) -> list[str]:
        """Return these tables and views, then all that they and these functions read."""
        found, called, waiting = dict.fromkeys(paths), set[str](), set(functions)
        while paths or waiting:
            for path in paths:
                for name, is_function in self._of_view(path):
                    if is_function:
                        waiting.add(name)
                    else:
                        found[name] = None
            paths, waiting = [], waiting - called
            if waiting:
                from dagster_malloy_warehouses.postgres.functions import tables_read

                paths = [path for path in tables_read(self, waiting) if path not in found]
                found |= dict.fromkeys(paths)
                called, waiting = called | waiting, set()
        return list(found)

    def _of_view(self, path: str) -> list[tuple[str, bool]]:
        """Return what is anywhere beneath a view: each name, and whether it is a function's."""
        if not self._is_local(path):
            return []
        return self.execute(
            f"WITH RECURSIVE reads (oid) AS (SELECT to_regclass({self.literal(path)})::oid"
            " UNION SELECT d.refobjid FROM reads JOIN pg_catalog.pg_class v USING (oid)"
            " JOIN pg_catalog.pg_rewrite r ON r.ev_class = v.oid AND v.relkind = 'v'"
            " JOIN pg_catalog.pg_depend d ON d.objid = r.oid AND d.classid = r.tableoid"
            " AND d.refclassid = v.tableoid)"
            " SELECT format('%s.%I', relnamespace::regnamespace, relname), FALSE"
            " FROM reads JOIN pg_catalog.pg_class USING (oid)"
            f" WHERE oid <> to_regclass({self.literal(path)})"
            " UNION SELECT lower(nspname || '.' || proname), TRUE FROM reads"
            " JOIN pg_catalog.pg_class v USING (oid)"
            " JOIN pg_catalog.pg_rewrite r ON r.ev_class = v.oid AND v.relkind = 'v'"
            " JOIN pg_catalog.pg_depend d ON d.objid = r.oid AND d.classid = r.tableoid"
            " JOIN pg_catalog.pg_proc p ON p.oid = d.refobjid AND p.tableoid = d.refclassid"
            " JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace ORDER BY 1"
        )

    def trial_reads(self, select: str) -> list[str]:
        # Until the rollback, the transaction holds a lock on each table that it read.
        try:
            # A parallel worker's locks end with the worker.
            self.execute("BEGIN; SET LOCAL max_parallel_workers_per_gather TO 0")
            self.execute(f"EXPLAIN (ANALYZE, TIMING OFF)\n{select}")
            rows = self.execute(
                "SELECT DISTINCT format('%s.%I', relnamespace::regnamespace, relname)"
                " FROM pg_catalog.pg_locks JOIN pg_catalog.pg_class c ON c.oid = relation"
                " WHERE pid = pg_backend_pid() AND relkind IN ('r', 'p', 'v')"
                " AND relnamespace <> 'pg_catalog'::regnamespace ORDER BY 1"
            )
        finally:
            self.clean_up("ROLLBACK")
        return [name for (name,) in rows]

    def user_functions(self) -> Collection[str]:
        # Extensions such as citext add to `max` and `replace`, and what they add does not change.
        names = (
            "SELECT lower(proname) FROM pg_catalog.pg_proc p WHERE pronamespace NOT IN"
            " ('pg_catalog'::regnamespace, 'information_schema'::regnamespace) AND NOT EXISTS"
            " (SELECT FROM pg_catalog.pg_depend"
            " WHERE classid = p.tableoid AND objid = p.oid AND deptype = 'e')"
        )
        return {name for (name,) in self.execute(names)}
