"""The statements that change a database, as most databases spell them."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import ClassVar, Literal, NoReturn, TypeVar

from dagster_malloy_warehouses.adapter.catalog import Catalog
from dagster_malloy_warehouses.relations import Existing, TableSpec, Target
from dagster_malloy_warehouses.syntax import MergeKey
from malloy_core.cache import digest
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError

STAGE_PREFIX = "dagster_malloy_stage_"
INDEX_PREFIX = "dagster_malloy_index_"
"""Tells the indexes that a tag asked for from those of the user."""
_T = TypeVar("_T")


class WriteConflict(Exception):
    """Another writer changed the target meanwhile, so the build publishes again."""


class Writer(Catalog):
    """The part of an adapter that changes tables. Methods return the statements they ran."""

    temporary_tables: ClassVar[bool] = True
    """Whether a table can end with its session. If not, rows are staged in the target's schema."""
    transactions: ClassVar[bool] = True
    """Whether several statements can commit together. If not, the database needs MERGE."""
    transactional_ddl: ClassVar[bool] = True
    """Whether DDL can be rolled back. If not, `create_statement` should carry the comment, so
    that a killed run leaves no table of ours without its mark."""
    always_stages: ClassVar[bool] = False
    """Whether `replace` needs a table's rows staged even when nothing audits them."""
    binds_views: ClassVar[bool] = False
    """Whether a view keeps the columns of the tables that it reads from being changed."""
    indexes: ClassVar[bool] = False
    clustering: ClassVar[Literal["sorted", "declared"] | None] = None
    """How `cluster_by` is met: by writing the rows in that order, or by a property of the table,
    which `create_statement` and `apply_layout` take from `spec.layout`."""
    transient_tables: ClassVar[bool] = False
    privileges: ClassVar[tuple[str, ...]] = ()
    """The privileges that a table can have, in lower case. With none, grants are skipped."""
    revokes_cascade: ClassVar[bool] = False
    """Whether REVOKE needs CASCADE, to reach those to whom a role has passed a privilege on."""
    counts_changes: ClassVar[bool] = False
    """Whether `change_rows` sets `changed_rows`, and can be called twice in one transaction."""
    counts_cheaply: ClassVar[bool] = False
    """Whether COUNT(*) of a whole table reads next to nothing, as in a columnar store."""
    changed_rows = 0
    """How many rows the last statement changed."""
    _rows_written: int | None = None
    """How many rows `replace` gave the table, if the database reported that."""
    tries = 1
    """Which try of `run_exclusively` this is, counting those that ended in `_give_way`."""

    def ensure_schema(self, target: Target) -> None:
        """Create the target's schema if it is missing, though another run may be doing the same."""
        # Even with IF NOT EXISTS it takes the right to create a schema, and can fail in a race.
        path = self._schema_path(target)
        if path not in self.known_schemas and not self._has_schema(target):
            try:
                self._create_schema(target)
            except DatabaseError:
                if not self._has_schema(target):
                    raise
        self.known_schemas.add(path)

    def _create_schema(self, target: Target) -> None:
        """Create the target's schema, unless it exists."""
        self.execute(f"CREATE SCHEMA IF NOT EXISTS {self._schema_path(target)}")

    def execute_all(self, statements: Iterable[str]) -> list[str]:
        """Run the statements in order."""
        ran = list(statements)
        for statement in ran:
            self.execute(statement)
        return ran

    @contextmanager
    def finishing(self, task: str) -> Iterator[None]:
        """Wrap a step that follows the rows. If those are committed, its failure is only noted."""
        try:
            yield
        except DatabaseError as error:
            if self.transactional_ddl:
                raise
            cause = str(error).partition("\n")[0]
            self.notes.append(f"The rows were published, but we could not {task}: {cause}")

    def needs_staging(self, spec: TableSpec) -> bool:
        """Tell whether to stage the rows of a whole build that nothing audits."""
        return self.always_stages

    def stage_name(self, target: Target) -> str:
        """Return a new name for staged rows, as SQL."""
        name = f"{STAGE_PREFIX}{uuid.uuid4().hex}"
        if self.temporary_tables:
            return name
        self.ensure_schema(target)
        return self.relation(replace(target, name=name))

    def stage_statement(self, stage: str, select: str) -> str:
        """Return the statement that stages rows. A temporary table dies with a killed run."""
        return f"CREATE {'TEMPORARY ' * self.temporary_tables}TABLE {stage} AS\n{select}"

    @contextmanager
    def staged(self, target: Target, select: str) -> Iterator[str]:
        """Hold a query's rows for the block, outside any transaction, and yield their name."""
        stage = self.stage_name(target)
        try:
            self.execute(self.stage_statement(stage, select))
            yield stage
        finally:
            self.clean_up(f"DROP TABLE IF EXISTS {stage}")

    def exclusively(self, target: Target) -> AbstractContextManager[None]:
        """Wrap the publishing of a target: keep other writers out, and commit all of it or none."""
        return self.transaction() if self.transactional_ddl else nullcontext()

    def run_exclusively(self, target: Target, write: Callable[[], _T]) -> _T:
        """Call `write` within `exclusively`, and again after each `WriteConflict`."""
        self.tries = 1
        while True:
            with suppress(WriteConflict), self.exclusively(target):
                return write()

    def _give_way(self, waiting_for: str, seconds: float) -> NoReturn:
        """Pause for another writer, and then have `run_exclusively` look at the table again."""
        if self.tries == 1:
            self.on_wait(f"Waiting for {waiting_for}.")
        self.pause(seconds)
        self.tries += 1
        raise WriteConflict from None

    def create_statement(self, spec: TableSpec, verb: str = "CREATE OR REPLACE {}") -> str:
        """Return the statement that creates a table or view. `{}` becomes TABLE or VIEW."""
        head = verb.format(spec.kind.upper())
        return f"{head} {self.relation(spec.target)} AS\n{spec.select}"

    def replace(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        """Publish a whole table or a view, with its comments, in place of what is there."""
        # Not OR REPLACE at first: somebody else's table may have appeared since we looked.
        statements = [
            self.create_statement(spec, "CREATE OR REPLACE {}" if existing else "CREATE {}")
        ]
        if existing and existing.kind != spec.kind:
            statements.insert(0, f"DROP {existing.kind.upper()} {self.relation(spec.target)}")
        self._create_rows(statements)
        return statements + self.annotate(spec)

    def _create_rows(self, statements: Sequence[str]) -> None:
        """Run the statements of `replace`, of which the last creates the table or view."""
        self.execute_all(statements)

    def copy_table(self, spec: TableSpec, source: Target) -> list[str]:
        """Create the spec's table with the rows of another, which `spec.select` reads."""
        return self.replace(spec, None)

    def drop(self, target: Target, kind: str) -> None:
        """Drop a `table` or `view`, and nothing that depends on it."""
        self.execute(f"DROP {kind.upper()} {self.relation(target)}")

    def count_table(self, target: Target) -> int:
        """Return how many rows the target has, just after `replace`."""
        known = self.known_row_count(target) if self._rows_written is None else self._rows_written
        return self.count(self._own_rows(target)) if known is None else known

    def cheap_row_count(self, target: Target) -> int | None:
        """Return how many rows the target has, unless that would cost more as the table grows."""
        return self.count(self._own_rows(target)) if self.counts_cheaply else None

    def annotate(self, spec: TableSpec) -> list[str]:
        """Set the comments of a table or view that exists."""
        return self.execute_all(self.comment_statements(spec))

    def comment_statements(self, spec: TableSpec) -> list[str]:
        """Return the statements that set the comments."""
        relation = self.relation(spec.target)
        return [self._comment_statement(spec.target, spec.kind, spec.comment)] + [
            f"COMMENT ON COLUMN {relation}.{self.quote(name)} IS {self.literal(doc)}"
            for name, doc in spec.docs.items()
        ]

    def _comment_statement(self, target: Target, kind: str, comment: str) -> str:
        """Return the statement that sets the comment of a `table` or `view`."""
        return f"COMMENT ON {kind.upper()} {self.relation(target)} IS {self.literal(comment)}"

    def set_comment(self, target: Target, kind: str, comment: str) -> None:
        """Change the comment of a `table` or `view`, and leave those of its columns."""
        self.execute(self._comment_statement(target, kind, comment))

    def widen(self, target: Target, existing: Existing, columns: Sequence[Column]) -> list[str]:
        """Give some columns of a table these types, within `exclusively`."""
        alter = f"ALTER TABLE {self.relation(target)} ALTER COLUMN"
        return self.execute_all(
            f"{alter} {self.quote(column.name)} SET DATA TYPE {column.type}" for column in columns
        )

    def _refill(self, target: Target, existing: Existing, columns: Sequence[Column]) -> list[str]:
        """Do as `widen`, by replacing the table with its own rows. Only safe under a lock."""
        wider = {self.column_key(column.name): column for column in columns}
        after, values = [], []
        for old in existing.columns:
            name, new = self.quote(old.name), wider.get(self.column_key(old.name))
            after.append(Column(old.name, new.type) if new else old)
            values.append(f"{self.as_wider(name, old, new)} AS {name}" if new else name)
        rows = self.stage_name(target)
        select = f"SELECT {', '.join(values)} FROM {self.rows_where(target, 'TRUE')}"
        spec = TableSpec(
            target, "table", f"SELECT * FROM {rows}", tuple(after), existing.comment, {}
        )
        ran = self.execute_all([self.stage_statement(rows, select)]) + self.replace(spec, existing)
        self.analyze(self.relation(target))
        return ran + self.execute_all([f"DROP TABLE {rows}"])

    def analyze(self, relation: str) -> None:
        """Gather the statistics that a join with a new table needs, where nothing else does."""

    def _insert_statement(self, spec: TableSpec, rows: str) -> str:
        """Return the statement that adds rows to the target. `rows` follows a SELECT's FROM."""
        names = self.listed(spec.columns)
        return f"INSERT INTO {self.relation(spec.target)} ({names})\nSELECT {names} FROM {rows}"

    def replace_rows(self, spec: TableSpec, rows: str, inside: str) -> list[str]:
        """Replace the target's rows for which `inside` holds with those of the relation `rows`."""
        if not self.transactions:
            return self.execute_all([self._merge_statement(spec, rows, inside)])
        statements = [
            f"DELETE FROM {self.rows_where(spec.target, inside)}",
            self._insert_statement(spec, f"{rows} WHERE {inside}"),
        ]
        self.change_rows(spec.target, statements)
        return statements

    def change_rows(self, target: Target, statements: Sequence[str]) -> None:
        """Run DML on the target as one transaction, within `exclusively`."""
        with nullcontext() if self.transactional_ddl else self.transaction():
            self.execute_all(statements)

    def _merge_statement(self, spec: TableSpec, rows: str, inside: str) -> str:
        names = self.listed(spec.columns)
        # The new rows match nothing and are inserted. One extra row matches all the old ones.
        new = [f"_new_{index}" for index in range(len(spec.columns))]
        return (
            f"MERGE INTO {self.relation(spec.target)} USING (\n"
            f"SELECT TRUE, {names} FROM {rows} WHERE {inside}\n"
            f"UNION ALL SELECT FALSE{', NULL' * len(new)}\n"
            f") AS _source (_is_new, {', '.join(new)}) ON NOT _is_new AND {inside}\n"
            "WHEN MATCHED THEN DELETE\n"
            f"WHEN NOT MATCHED AND _is_new THEN INSERT ({names}) VALUES ({', '.join(new)})"
        )

    def merge_rows(self, spec: TableSpec, rows: str, key: MergeKey, gone: str = "") -> list[str]:
        """Store the rows of the relation `rows`, in place of those that have the same key.

        The relation `gone` has other keys, whose stored rows are removed.
        """
        if not self.transactions:
            return self.execute_all([self.merge_statement(spec, rows, key, gone)])
        if self.counts_changes and not gone:  # The same rows, with fewer lookups.
            return self.merge_and_count(spec, rows, key)[0]
        return self.replace_rows(spec, rows, self.has_key_in(key, self.keys_of(key, rows, gone)))

    def merge_and_count(self, spec: TableSpec, rows: str, key: MergeKey) -> tuple[list[str], int]:
        """Do as `merge_rows` does, and also return how many stored rows were replaced."""
        candidates = self.may_be_stored(spec.target, rows, key)
        replaced = self.rows_where(spec.target, self.has_key_in(key, candidates))
        if not self.counts_changes:
            removed = self.count(replaced)
            return self.merge_rows(spec, rows, key), removed
        delete, insert = f"DELETE FROM {replaced}", self._insert_statement(spec, rows)
        self.change_rows(spec.target, [delete])
        removed = self.changed_rows
        self.change_rows(spec.target, [insert])
        return [delete, insert], removed

    def merge_statement(self, spec: TableSpec, rows: str, key: MergeKey, gone: str = "") -> str:
        """Return the one statement that does what `merge_rows` says."""
        names = [self.quote(column.name) for column in spec.columns]
        kept = {self.column_key(column.name) for column in spec.columns}
        stored = self.stored_columns(self.relation(spec.target))
        updates = [f"{name} = _new.{name}" for name in names] + [
            f"{self.quote(c.name)} = NULL" for c in stored if self.column_key(c.name) not in kept
        ]
        old, new = (
            [f"{side}.{self.quote(column.name)}" for column in key.columns]
            for side in ("_old", "_new")
        )
        delete = is_new = ""
        if gone:
            keys = {column.name for column in key.columns}
            values = (self.quote(c.name) if c.name in keys else "NULL" for c in spec.columns)
            rows = (
                f"(SELECT FALSE AS _is_gone, {', '.join(names)} FROM {rows}"
                f" UNION ALL SELECT TRUE, {', '.join(values)} FROM {gone} AS _gone)"
            )
            delete, is_new = "WHEN MATCHED AND _is_gone THEN DELETE\n", " AND NOT _is_gone"
        return (
            f"MERGE INTO {self.relation(spec.target)} AS _old USING {rows} AS _new"
            f" ON {self.same_key(key, old, new)}\n"
            f"{delete}WHEN MATCHED THEN UPDATE SET {', '.join(updates)}\n"
            f"WHEN NOT MATCHED{is_new} THEN INSERT ({', '.join(names)})"
            f" VALUES ({', '.join(f'_new.{name}' for name in names)})"
        )

    def may_be_stored(self, target: Target, rows: str, key: MergeKey) -> str:
        """Return the relation `rows`, less any whose keys the target plainly lacks."""
        return rows

    def _masked_rows(self, spec: TableSpec, rows: str, inside: str) -> str:
        """Return the rows of `rows`, just stored, that read back otherwise, as a relation.

        If a policy masks what we read, a snapshot would close its versions with masked values.
        """
        values = ", ".join(
            f"{self.comparable(column, self.quote(column.name))} AS _value_{index}"
            for index, column in enumerate(spec.columns)
        )
        stored = f"SELECT {values} FROM {self.rows_where(spec.target, inside)}"
        return f"(SELECT {values} FROM {rows}\n{self.except_distinct} {stored}) AS _masked"

    def index(self, target: Target, lookups: Sequence[Sequence[str]]) -> list[str]:
        """Make sure that rows are found by each list of columns without reading all the others."""
        return []

    def can_index(self, target: Target) -> bool:
        """Tell whether the target can have indexes. If so, `index_names` must list them."""
        return self.indexes

    def apply_layout(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        """Make a table that was just written match `spec.layout`, even an empty one.

        It runs within `exclusively`, for every strategy. `existing` is what was there before.
        """
        target = spec.target
        if not self.can_index(target):
            return []
        wanted = {f"{INDEX_PREFIX}{digest(names)[:12]}": names for names in spec.layout.indexes}
        statements = []
        for name in self.index_names(target) if existing else ():
            if name.startswith(INDEX_PREFIX) and not wanted.pop(name.rpartition("_")[0], None):
                statements.append(f"DROP INDEX {self.relation(replace(target, name=name))}")
        # A table that was renamed keeps its indexes, and their names stay taken.
        created = [
            f"CREATE INDEX {self.quote(f'{name}_{uuid.uuid4().hex[:8]}')}"
            f" ON {self.relation(target)} ({', '.join(map(self.quote, names))})"
            for name, names in wanted.items()
        ]
        # Dropping keeps readers out, so it comes last.
        return self.execute_all(created + statements)

    def _privilege_on(self, spec: TableSpec, privilege: str) -> str:
        """Return a privilege on the target, as it follows GRANT or REVOKE."""
        return f"{privilege.upper()} ON {self.relation(spec.target)}"

    def grant_statement(self, spec: TableSpec, privilege: str, grantee: str) -> str:
        """Return the statement that grants a privilege."""
        return f"GRANT {self._privilege_on(spec, privilege)} TO {grantee}"

    def revoke_statement(self, spec: TableSpec, privilege: str, grantee: str) -> str:
        """Return the statement that revokes a privilege."""
        cascade = " CASCADE" * self.revokes_cascade
        return f"REVOKE {self._privilege_on(spec, privilege)} FROM {grantee}{cascade}"


def require_nothing_lost(target: Target, lost: Sequence[str], cause: str) -> None:
    """Refuse to make a table, view or column anew, if `lost` names any policy that it has."""
    if lost:
        raise DatabaseError(
            f'Since {cause}, "{target}" would lose its {" and ".join(lost)}. Nothing was changed. '
            "Make that change yourself; or drop it, build it, and protect it again."
        )


def masked_history(target: Target) -> DatabaseError:
    """Return the error for a snapshot that has `_masked_rows`."""
    return DatabaseError(
        f'A policy masks columns of "{target}" from this connection, so the build would store '
        "masked values in place of its history. No row was changed. Exempt the connection's user "
        "or role in the policy."
    )
