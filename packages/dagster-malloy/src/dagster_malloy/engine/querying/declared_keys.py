"""Finds out whether a `join_one` or `primary_key` holds, reading as few rows as it can."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from dagster_malloy.engine.querying.memo import Memo
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.syntax import RESULT, select_from, subquery
from malloy_core.compile.claims import Claim
from malloy_core.compile.types import CompiledQuery

_SMALL = 10_000
"""The most rows of a table that cost less to scan than to join to the rows of a run."""
_SMALL_FOR_BITMAPS = 250_000
"""The same, if its key has one of `Adapter.bitmap_types`."""
_FILTERED_FOR_BITMAPS = 2_000_000
"""The same, if the query also has a filter on that table, and so tests its rows anyway."""
_MAY_KEEP_FEW = re.compile(r"(?<!filter \()\b(where|qualify|limit)\b(?! group_set)", re.IGNORECASE)

Scan = Callable[[Adapter, str], bool]
"""Tells whether a SELECT of keys has some fault."""


class Proof(NamedTuple):
    """What is known of a claim's keys."""

    unique: bool = False
    not_null: bool = False


class Evidence(Struct, frozen=True):
    """What a run knows of keys. By default, it is nothing but what the database says now."""

    proofs: Callable[[Claim], Iterable[Proof]] = lambda claim: ()
    """What follows from how the run's tables were built and checked."""
    memo: Memo = field(default_factory=Memo)

    def holds_everywhere(self, adapter: Adapter, claim: Claim, *, only_small: bool) -> bool:
        """Tell whether a claim holds for all the rows of its source, by a proof or by a scan."""
        if claim.key and not claim.key_count:  # It is computed from a join.
            return False
        scans = self._scans(adapter, claim)
        asked = _may_be_large, claim.connection, claim.table
        if scans and only_small and self.memo.once(asked, partial(_may_be_large, adapter, claim)):
            return False
        return not self._finds(adapter, claim.connection, claim.keys, scans, claim.alias)

    def confirms(self, adapter: Adapter, claims: Sequence[Claim], sql: str) -> bool:
        """Tell whether all the claims of some SQL hold. If it is hard to tell, the answer is no.

        SQL with a filter may read few rows. So it costs one statement on those rows, and no scan
        but one that is cheaper than their joins.
        """
        if not all(claim.key_count for claim in claims):
            return False
        if not _MAY_KEEP_FEW.search(sql):
            return all(self.holds_everywhere(adapter, each, only_small=False) for each in claims)
        doubted = [_kept_repeats(adapter, c) for c in claims if self._is_doubted(adapter, c)]
        faults = "\nUNION ALL\n".join(dict.fromkeys(doubted))
        return not doubted or self.memo.once(
            (claims[0].connection, faults), lambda: not adapter.execute(f"{faults}\nLIMIT 1")
        )

    def fastest(self, adapter: Adapter, query: CompiledQuery) -> CompiledQuery:
        """Return a query with the SQL of its shortcut, if a scan shows that those keys hold."""
        if not (shortcut := query.shortcut) or shortcut.instead_of != query.sql:
            return query
        scans = _repeats, _has_null
        is_false = any(self._finds(adapter, query.connection, k, scans) for k in shortcut.keys)
        return replace(query, sql=query.sql if is_false else shortcut.sql, shortcut=None)

    def _is_doubted(self, adapter: Adapter, claim: Claim) -> bool:
        """Tell whether neither a proof nor a fast scan settles a claim."""
        if not (scans := self._scans(adapter, claim)):
            return False
        asked = _fast_scan, claim.connection, claim.own.sql
        keys = _needs_joins(claim) and self.memo.once(asked, partial(_fast_scan, adapter, claim))
        return not keys or self._finds(adapter, claim.connection, keys, scans, claim.alias)

    def _finds(
        self,
        adapter: Adapter,
        connection: str,
        keys: str,
        scans: Iterable[Scan],
        alias: str = "base",
    ) -> bool:
        """Tell whether a scan finds a fault. A source is scanned once, under whatever alias."""
        asked = connection, re.sub(rf"\b{alias}\b", "base", keys)
        return any(self.memo.once((scan, *asked), partial(scan, adapter, keys)) for scan in scans)

    def _scans(self, adapter: Adapter, claim: Claim) -> list[Scan]:
        """Return a search for each kind of fault that no proof rules out."""
        unique, not_null = False, not claim.nullable
        for proof in self._proofs(adapter, claim):
            unique, not_null = unique or proof.unique, not_null or proof.not_null
            if unique and not_null:
                break
        proved = {_repeats: unique, _has_null: not_null}
        return [scan for scan, is_proved in proved.items() if not is_proved]

    def _proofs(self, adapter: Adapter, claim: Claim) -> Iterator[Proof]:
        """Yield the proofs that cost least first."""
        yield Proof(claim.grouped)
        yield from self.proofs(claim)
        if claim.table and claim.columns:
            asked = "indexes", claim.connection, claim.table
            indexes = self.memo.once(asked, lambda: adapter.unique_indexes(claim.table))
            columns = {*map(adapter.column_key, claim.columns)}
            for names, not_null in indexes.items():
                if {*map(adapter.column_key, names)} <= columns:
                    yield Proof(True, not_null)


def _may_be_large(adapter: Adapter, claim: Claim) -> bool:
    """Tell whether a claim's table has many rows, without reading them."""
    if not claim.table:
        return True
    few = f"SELECT 1 AS one FROM {claim.table} AS {RESULT} LIMIT {_SMALL + 1}"
    [(count,)] = adapter.execute(select_from(few, "COUNT(*)"))
    return bool(count > _SMALL)


def _needs_joins(claim: Claim) -> bool:
    """Tell whether other sources have a say in which of its rows are kept."""
    return bool(claim.join) or " JOIN " in claim.kept.sql


def _fast_scan(adapter: Adapter, claim: Claim) -> str:
    """Return a SELECT of at least the keys that are kept, if it costs less than their joins."""
    if not (adapter.bitmap_types and claim.table and len(claim.columns) == claim.key_count == 1):
        return ""
    is_filtered = "\nWHERE " in claim.own.sql
    most = _FILTERED_FOR_BITMAPS if is_filtered else _SMALL_FOR_BITMAPS
    if adapter.execute(f"SELECT 1 FROM {claim.table} LIMIT 1 OFFSET {most}"):
        return ""
    keys = select_from(claim.own.sql, adapter.quote("_own0")) if is_filtered else claim.keys
    return keys if adapter.result_columns(keys)[0].type in adapter.bitmap_types else ""


def _repeats(adapter: Adapter, keys: str) -> bool:
    """Scan a SELECT of keys for one that two rows have."""
    repeats = adapter.repeats(subquery(keys), adapter.result_columns(keys))
    return bool(adapter.execute(f"{repeats}\nLIMIT 1"))


def _has_null(adapter: Adapter, keys: str) -> bool:
    """Scan a SELECT of a primary key for a null."""
    null = f"{RESULT}.{adapter.quote('_own0')} IS NULL"
    return bool(adapter.execute(f"{select_from(keys, '1')}\nWHERE {null} LIMIT 1"))


def _kept_repeats(adapter: Adapter, claim: Claim) -> str:
    """Return a SELECT with a row for each repeated or null key that the query keeps."""
    keys = [adapter.quote(f"_own{index}") for index in range(claim.key_count)]
    rows, grouped = f"{subquery(claim.own.sql)} AS _all", "_all"
    if _needs_joins(claim):
        kept = subquery(select_from(claim.kept.sql, f"DISTINCT {', '.join(keys)}"))
        on = " AND ".join(f"_kept.{key} = _all.{key}" for key in keys)
        rows, grouped = f"{kept} AS _kept\n{'LEFT ' * claim.nullable}JOIN {rows} ON {on}", "_kept"
    return (
        f"SELECT COUNT(*) AS row_count FROM {rows}\n"
        f"GROUP BY {', '.join(f'{grouped}.{key}' for key in keys)} "
        f"HAVING COUNT(_all.{keys[0]}) <> 1"
    )
