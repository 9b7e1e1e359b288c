"""Builds on the warehouses whose DDL commits by itself, and that have no lock to take.

A rebuild keeps the table or view, with all that protects it. Where it has to be made anew, its
grants carry over, and the build is refused if it has policies.
"""

import dataclasses
import random
import uuid
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, NoReturn

from dagster_malloy_warehouses.adapter import Adapter, WriteConflict
from dagster_malloy_warehouses.adapter.writer import masked_history, require_nothing_lost
from dagster_malloy_warehouses.build.mark import parse_mark
from dagster_malloy_warehouses.build.strategies import OutdatedBuild
from dagster_malloy_warehouses.relations import Existing, TableSpec, Target
from malloy_core.errors import DatabaseError

_TRIES = 30
_MASKED = "The rows read back masked"
_LONGEST_WAIT_SECONDS = 60


class CloudAdapter(Adapter):
    """Publishes with one request, which the warehouse carries through if our process dies."""

    transactional_ddl = False
    catalogs = adds_if_missing = True
    clustering = "declared"
    backslash_escapes = True
    # A statement outlives a killed run, and could publish old rows hours later. Only the short
    # copy from the staged rows ever touches the target.
    always_stages = True
    contention: ClassVar[str]
    """What the error says when a transaction has lost to another on the same table."""

    def __init__(self, resource: Any) -> None:
        super().__init__(resource)
        self._comments: dict[str, str] = {}
        """The comment that each table or view had when we last inspected or set it."""

    @abstractmethod
    def execute_together(self, statements: Sequence[str]) -> None:
        """Run statements in one request. A failure ends it, and rolls back its transaction."""

    @abstractmethod
    def overwrite(self, spec: TableSpec, existing: Existing) -> list[str]:
        """Replace a table with a table, or a view with a view, in one step that keeps grants.

        A table's comment must be the pending one by the time that its rows change.
        """

    @abstractmethod
    def clone_statement(self, spec: TableSpec, source: Target) -> str:
        """Return the statement that creates a table as a clone, with its own comment."""

    @abstractmethod
    def protections(self, target: Target, kind: str) -> list[str]:
        """Name the kinds of policy that the table or view has."""

    @abstractmethod
    def copy_grants(self, source: Target, kind: str, new: TableSpec) -> list[str]:
        """Return the statements that give a new table or view the grants of an old one."""

    @abstractmethod
    def view_definition(self, view: Target) -> str | None:
        """Return the SQL of a view, or None for anything else, or if we may not see it."""

    @contextmanager
    def abandoning(self) -> Iterator[None]:
        """Stop the statement in the warehouse if the wait for it is interrupted."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, Exception | GeneratorExit):
                self.stop(partial(self.interrupt, self.connection))
            raise

    def _view_definitions(self, paths: Collection[str]) -> dict[str, str]:
        views = ((path, self._target_in(path)) for path in paths)
        return {path: sql for path, view in views if view and (sql := self.view_definition(view))}

    def replace(self, spec: TableSpec, existing: Existing | None) -> list[str]:
        if existing is None:
            statements = self._create_first(spec.target, self.create_statement(spec, "CREATE {}"))
        elif existing.kind != spec.kind:
            self.require_unprotected(spec.target, existing, f"it becomes a {spec.kind}")
            statements = self.recreate(spec, existing)
        else:
            statements = self.overwrite(spec, existing)
        lead = None
        with self.finishing("update the comments"):
            if not (lead := existing and self._lead_of_rival(spec, existing)):
                statements += self.annotate(spec)
        if lead:
            self._resolve_overlap(spec, is_later=lead > timedelta())
        return statements

    def copy_table(self, spec: TableSpec, source: Target) -> list[str]:
        # A clone shares the source's storage, and has its policies but not its grants.
        return self._create_first(spec.target, self.clone_statement(spec, source))

    def _lead_of_rival(self, spec: TableSpec, existing: Existing) -> timedelta | None:
        """If another build has marked the target since we did, return how much earlier it began."""
        now = self.inspect(spec.target)
        if now is None or now.comment == existing.comment:
            return None
        ours, theirs = (
            mark and mark.began for mark in map(parse_mark, (spec.comment, now.comment))
        )
        return ours - theirs if ours and theirs else None

    def _resolve_overlap(self, spec: TableSpec, *, is_later: bool) -> NoReturn:
        """Either build's rows may have come last. So write ours again, or compute newer ones."""
        self.on_wait(f'Another run published "{spec.target}" at the same time. Building it again.')
        self.set_pending(spec)
        if is_later:
            raise WriteConflict
        raise OutdatedBuild(
            f'Other runs kept publishing "{spec.target}" at the same time as this one, so it may '
            "not have the newest rows. Pause them, and materialize it again."
        )

    def set_pending(self, spec: TableSpec) -> None:
        """Set the comment that is true of any rows, whoever has set the one that is there."""
        self.execute(self._comment_statement(spec.target, spec.kind, spec.pending_comment))

    def column_faults(self, spec: TableSpec, existing: Existing) -> list[str]:
        """Say which stored columns cannot take the new rows."""
        new = {column.name: column for column in spec.columns}
        return [
            f'"{old.name}" changed from {old.type} to {new[old.name].type}'
            if old.name in new
            else f'"{old.name}" was dropped'
            for old in existing.columns
            if old.name not in new or not self.holds(old, new[old.name])
        ]

    def require_unprotected(self, target: Target, existing: Existing, cause: str) -> None:
        """Refuse to make a table or view anew if its readers would then see more."""
        require_nothing_lost(target, self.protections(target, existing.kind), cause)

    def recreate(self, spec: TableSpec, existing: Existing) -> list[str]:
        """Put a new table or view, with the same grants, where CREATE OR REPLACE cannot."""
        # It is complete before the old one goes, so the name is missing only for a moment.
        name = f"dagster_malloy_new_{uuid.uuid4().hex}"
        new = dataclasses.replace(spec, target=dataclasses.replace(spec.target, name=name))
        what = f"{spec.kind.upper()} {self.relation(new.target)}"
        rename = f"ALTER {what} RENAME TO {self.new_name(spec.target)}"
        statements = [
            self.create_statement(new, "CREATE {}"),
            *self.copy_grants(spec.target, existing.kind, new),
            f"DROP {existing.kind.upper()} {self.relation(spec.target)}",
            rename,
        ]
        try:
            self.execute_together(statements)
        except DatabaseError:
            # If we cannot look, as after a cancel, the new one stays: it may be all that is left.
            if self.inspect(spec.target):
                self.clean_up(f"DROP {spec.kind.upper()} IF EXISTS {self.relation(new.target)}")
                raise
            try:
                self.execute(rename)
            except DatabaseError as error:
                raise DatabaseError(
                    f'The {existing.kind} "{spec.target}" was dropped, and its replacement could '
                    f"not take its name. Run {rename}. The database said: {error}"
                ) from None
        return statements

    def new_name(self, target: Target) -> str:
        """Return the target's name as it follows RENAME TO."""
        return self.relation(target)

    def replace_rows(self, spec: TableSpec, rows: str, inside: str) -> list[str]:
        insert = self._insert_statement(spec, f"{rows} WHERE {inside}")
        statements = [
            # A transaction that deletes nothing keeps no other writer out, so two first runs of
            # one partition could both insert. This row gives the DELETE something to delete.
            f"{insert} LIMIT 1",
            f"DELETE FROM {self.rows_where(spec.target, inside)}",
            insert,
            *self.assert_replaced(spec.target, rows, inside),
        ]
        if spec.rewrites and self.may_be_masked(spec.target):
            masked = f"(SELECT COUNT(*) FROM {self._masked_rows(spec, rows, inside)})"
            statements.append(self.assertion(f"{masked} = 0", _MASKED))
        try:
            self.change_rows(spec.target, statements)
        except DatabaseError as error:
            if _MASKED in str(error).partition("\n")[0]:
                raise masked_history(spec.target) from None
            raise
        return statements

    def has_policy(self, path: str) -> bool:
        existing = (target := self._target_in(path)) and self.inspect(target)
        return bool(target and existing and self.protections(target, existing.kind))

    def may_be_masked(self, target: Target) -> bool:
        """Tell whether a policy could mask a column of the table."""
        return True

    def assertion(self, condition: str, fault: str) -> str:
        """Return a statement that fails, with these words, unless the condition holds."""
        # Neither warehouse promises an ASSERT in a plain transaction, so fail a cast.
        return f"SELECT CAST(CASE WHEN {condition} THEN '0' ELSE '{fault}' END AS INTEGER)"

    def assert_replaced(self, target: Target, rows: str, inside: str) -> list[str]:
        """Return the statements that fail the transaction if its DELETE missed rows."""
        return []

    def change_rows(self, target: Target, statements: Sequence[str]) -> None:
        try:
            self.execute_together(["BEGIN TRANSACTION", *statements, "COMMIT"])
        except DatabaseError as error:
            if self.tries == _TRIES or self.contention not in str(error):
                raise
            seconds = random.uniform(0, min(2**self.tries, _LONGEST_WAIT_SECONDS))
            self._give_way(f'another run to publish "{target}"', seconds)

    def _create_first(self, target: Target, statement: str) -> list[str]:
        try:
            # Not OR REPLACE: somebody else's table may have appeared since we looked.
            return self.execute_all([statement])
        except DatabaseError as error:
            if "already exists" in str(error).lower() and self.inspect(target):
                raise WriteConflict from None
            raise
