"""Which stored rows an incremental build replaces or removes, besides those of its new keys."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

from msgspec import Struct, structs

from dagster_malloy_warehouses.adapter import Adapter, MergeKey
from dagster_malloy_warehouses.build.strategies.base import NewRows, needs_rebuild
from dagster_malloy_warehouses.build.strategies.inputs import Inputs
from dagster_malloy_warehouses.build.strategies.keys import count_with_key
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.syntax import RESULT, select_from, subquery
from malloy_core.compile.types import Column


class Window(Struct, frozen=True):
    """The rows from a build's start on, as they are stored and as they were computed."""

    adapter: Adapter
    target: Target
    new: NewRows
    inputs: Inputs | None
    watermark: Column | None
    latest: str
    latest_stored: str
    """The conditions that a computed row, and a stored row, is at or after the start."""
    mirrors: bool = False
    """Its inputs drop no old rows, so a stored row that the result lacks is to go."""
    mends: bool = False
    """It is a repair of rows from other code, which may have grouped them otherwise."""

    @property
    def at(self) -> str:
        return self.adapter.quote(self.watermark.name) if self.watermark else ""

    @property
    def groups(self) -> bool:
        """Whether a row of the result may stand for several of the input."""
        steps = self.inputs.changes.groupings if self.inputs else ()
        return any(step.driving and step.kind in ("aggregate", "sql") for step in steps)

    @property
    def _key(self) -> MergeKey:
        return self.new.key or MergeKey(())

    def whole(self) -> AbstractContextManager[str]:
        """Hold a SELECT of the query's whole result."""
        if not self.inputs:
            return nullcontext(self.new.unfiltered)
        return self.inputs.select(self.adapter, self.target, self.inputs.whole)

    def changes(self) -> AbstractContextManager[str]:
        """Hold a SELECT of the input's keys and watermarks. It is empty if the result has all."""
        if not (self.inputs and self.inputs.changes.sql):
            return nullcontext("")
        names = [column.name for column in (*self._key.columns, self.watermark) if column]
        return self.inputs.keys(self.adapter, self.target, names)

    def has(self, select: str, condition: str) -> bool:
        probe = f"{select_from(select, '1')}\nWHERE {condition} LIMIT 1"
        return bool(select and self.adapter.execute(probe))

    @property
    def _before_new_rows(self) -> str:
        """The condition for the stored rows that the run replaces, and that no new row precedes."""
        first = f"SELECT MIN(_new.{self.at}) FROM {self.new.relation} AS _new"
        return self.latest_stored + f" AND {self.at} < ({first})" * bool(self.new.count)

    def input_reaches_back(self, and_goes_on: bool = False) -> bool:
        """Tell whether the input still has a row as old as the stored ones that would go."""
        lost = self.adapter.rows_where(self.target, self._before_new_rows)
        if not self.adapter.count(lost):
            return True
        reaches_back = f"{self.at} <= (SELECT MIN({self.at}) FROM {lost})"
        with ExitStack() as held:
            for rows in (self.whole, self.changes):
                select = held.enter_context(rows())
                goes_on = not and_goes_on or self.new.count or self.has(select, self.latest)
                if goes_on and self.has(select, reaches_back):
                    return True
        return False

    def require_history(self, start: object, may_rebuild: bool) -> None:
        """Without a key, refuse to remove stored rows that the source seems to have dropped."""
        if self.mirrors or self.input_reaches_back(and_goes_on=True):
            return
        count = self.adapter.count(self.adapter.rows_where(self.target, self._before_new_rows))
        tags = "lookback=…" if start is None else "merge_key=COLUMN on_change=keep"
        if self.new.count:
            raise needs_rebuild(
                f"The result begins after {count} of the rows that it would replace in "
                f'"{self.target}", so its source seems to drop old rows. They were kept. To go '
                f"on adding to them, tag the query #(dagster) {tags}. A rebuild would keep only "
                "what the source has now.",
                may_rebuild,
            )
        since = "" if start is None else f" from {start} on"
        raise needs_rebuild(
            f'The result is empty{since}, while "{self.target}" has {count} such rows. They were '
            "kept, since an emptied source would erode the table run by run. Check the source.",
            may_rebuild,
        )

    def missed_keys(self, keeps_old_rows: bool) -> AbstractContextManager[str]:
        """Hold the keys whose input has changed and that have no new row, if any of them matter."""

        def find(inputs: Inputs | None) -> AbstractContextManager[str]:
            return structs.replace(self, inputs=inputs)._missed_keys(keeps_old_rows)

        names = [column.name for column in (*self._key.columns, self.watermark) if column]
        return self.inputs.search(names, find, self.adapter.notes) if self.inputs else find(None)

    @contextmanager
    def _missed_keys(self, keeps_old_rows: bool) -> Iterator[str]:
        adapter, key = self.adapter, self._key
        with ExitStack() as held:
            select = self._stored_keys("TRUE") if self.mirrors else ""
            if self.watermark in key.columns:
                select = select or self._vanished(held, keeps_old_rows)
            elif self.watermark or not keeps_old_rows:
                select = self._touched(held.enter_context(self.changes()), select)
            missed = select and held.enter_context(adapter.staged(self.target, select))
            count, key = count_with_key(adapter, missed, key.columns) if missed else (0, key)
            # Only where rows are combined can a key that is not stored have come to have a row.
            if count and self.inputs and not any(s.driving for s in self.inputs.changes.groupings):
                stored = adapter.rows_where(self.target, adapter.has_key_in(key, missed))
                count = adapter.count(stored)
            yield missed if count else ""

    @property
    def _lacking(self) -> str:
        is_new = self.adapter.has_key_in(self._key, self.new.relation)
        return f"{self.latest_stored} AND NOT {is_new}"

    def _stored_keys(self, condition: str) -> str:
        """Select, among the latest stored keys that have no new row, those with a condition."""
        rows = self.adapter.rows_where(self.target, f"{self._lacking} AND ({condition})")
        return f"SELECT {self.adapter.listed(self._key.columns)} FROM {rows}"

    def _touched(self, changes: str, more: str) -> str:
        """Select the keys of the latest input that have no new row, and those of `more`."""
        if not changes:
            return more
        names = self.adapter.listed(self._key.columns)
        is_new = self.adapter.has_key_in(self._key, self.new.relation)
        keys = f"{select_from(changes, f'DISTINCT {names}')}\nWHERE {self.latest} AND NOT {is_new}"
        return select_from(f"{keys}\nUNION ALL {more}", f"DISTINCT {names}") if more else keys

    def _vanished(self, held: ExitStack, keeps_old_rows: bool) -> str:
        """Where the key holds the watermark, select the latest stored keys that are to go."""
        adapter, at, key = self.adapter, self.at, self._key
        if not (self.inputs and adapter.count(adapter.rows_where(self.target, self._lacking))):
            return ""
        key, causes = MergeKey(key.columns, frozenset(key.columns) - {self.watermark}), []
        if changes := held.enter_context(self.changes()):
            latest = subquery(f"{select_from(changes)}\nWHERE {self.latest}")
            causes.append(adapter.has_key_in(key, latest))
        if self.groups and self.mends and self.watermark:
            causes.append(adapter.has_key_in(MergeKey((self.watermark,)), self.new.relation))
        if self.groups and not keeps_old_rows:
            # A group that its rows have left is gone, unless the source holds only a batch. Such
            # a source lacks groups of the period before the start too.
            whole = subquery(held.enter_context(self.whole()))
            earlier = adapter.rows_where(self.target, f"NOT ({self.latest_stored})")
            before = f"{at} = (SELECT MAX({at}) FROM {earlier})"
            lost = f"{before} AND NOT {adapter.has_key_in(key, whole)}"
            if not adapter.count(adapter.rows_where(self.target, lost)):
                source = subquery(changes) if changes else whole
                causes.append(f"{at} >= (SELECT MIN(_source.{at}) FROM {source} AS _source)")
        return self._stored_keys(" OR ".join(causes)) if causes else ""

    def add_older_rows(self, missed: str) -> bool:
        """Stage the rows of these keys that lie before the start, if there can be any."""
        if self.watermark is None or self.watermark in self._key.columns:
            return False
        adapter, names = self.adapter, self.adapter.listed(self.new.spec.columns)
        wanted = adapter.has_key_in(count_with_key(adapter, missed, self._key.columns)[1], missed)
        with self.whole() as whole:
            rows = f"{select_from(whole, names)}\nWHERE {wanted}"
            adapter.execute(f"INSERT INTO {self.new.relation} ({names})\n{rows}")
        return True

    def removing(self, new: NewRows, missed: str) -> NewRows:
        """Return the new rows, with those of the missed keys that the result has no row for."""
        assert new.key is not None
        is_new = self.adapter.has_key_in(new.key, new.relation)
        nullable = count_with_key(self.adapter, missed, new.key.columns)[1].nullable
        return replace(
            new,
            key=MergeKey(new.key.columns, new.key.nullable | nullable),
            gone=subquery(f"SELECT * FROM {missed} AS {RESULT} WHERE NOT {is_new}"),
        )
