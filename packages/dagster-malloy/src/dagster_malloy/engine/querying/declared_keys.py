"""Finds out whether a `join_one` or `primary_key` holds, reading as few rows as it can."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.syntax import RESULT, select_from, subquery
from malloy_core.compile.claims import Claim

_SMALL = 10_000
"""The most rows of a table that cost less to scan than to join to the rows of a run."""
_MAY_KEEP_FEW = re.compile(r"(?<!filter \()\b(where|qualify|limit)\b(?! group_set)", re.IGNORECASE)


class Proof(NamedTuple):
    """What is known of a claim's keys."""

    unique: bool = False
    not_null: bool = False


@dataclass(frozen=True)
class Evidence:
    """What a run knows of keys. By default, it is nothing but what the database says now."""

    proofs: Callable[[Claim], Iterable[Proof]] = lambda claim: ()
    """What follows from how the run's tables were built and checked."""
    once: Callable[[Hashable, Callable[[], Any]], Any] = lambda question, find: find()
    """Answers a question, or gives the answer that the run already has."""

    def holds_everywhere(self, adapter: Adapter, claim: Claim, *, only_small: bool) -> bool:
        """Tell whether a claim holds for all the rows of its source, by a proof or by a scan."""
        if claim.key and not claim.key_count:  # It is computed from a join.
            return False
        scans = self._scans(adapter, claim)
        if scans and only_small:
            scans.insert(0, _may_be_large)
        keys = re.sub(rf"\b{claim.alias}\b", "base", claim.keys)
        return not any(
            self.once((scan, claim.connection, keys), partial(scan, adapter, claim))
            for scan in scans
        )

    def confirms(self, adapter: Adapter, claims: Sequence[Claim], sql: str) -> bool:
        """Tell whether all the claims of some SQL hold. If it is hard to tell, the answer is no.

        SQL with a filter may read few rows. So it costs no scan, but one statement on those rows.
        """
        if not all(claim.key_count for claim in claims):
            return False
        if not _MAY_KEEP_FEW.search(sql):
            return all(self.holds_everywhere(adapter, each, only_small=False) for each in claims)
        doubted = [_kept_repeats(adapter, each) for each in claims if self._scans(adapter, each)]
        faults = "\nUNION ALL\n".join(dict.fromkeys(doubted))
        return not doubted or self.once(
            (claims[0].connection, faults), lambda: not adapter.execute(f"{faults}\nLIMIT 1")
        )

    def _scans(self, adapter: Adapter, claim: Claim) -> list[Callable[[Adapter, Claim], bool]]:
        """Return a search for each kind of fault that no proof rules out."""
        unique, not_null = False, not claim.nullable
        for proof in self._proofs(adapter, claim):
            unique, not_null = unique or proof.unique, not_null or proof.not_null
            if unique and not_null:
                break
        proved = {_has_repeated_keys: unique, _has_null_key: not_null}
        return [scan for scan, is_proved in proved.items() if not is_proved]

    def _proofs(self, adapter: Adapter, claim: Claim) -> Iterator[Proof]:
        """Yield the proofs that cost least first."""
        yield Proof(claim.grouped)
        yield from self.proofs(claim)
        if claim.table and claim.columns:
            asked = "indexes", claim.connection, claim.table
            indexes = self.once(asked, lambda: adapter.unique_indexes(claim.table))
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


def _has_repeated_keys(adapter: Adapter, claim: Claim) -> bool:
    """Scan the keys of the whole source for one that two rows have."""
    repeats = adapter.repeats(subquery(claim.keys), adapter.result_columns(claim.keys))
    return bool(adapter.execute(f"{repeats}\nLIMIT 1"))


def _has_null_key(adapter: Adapter, claim: Claim) -> bool:
    """Scan the primary key of the whole source for a null."""
    null = f"{RESULT}.{adapter.quote('_own0')} IS NULL"
    return bool(adapter.execute(f"{select_from(claim.keys, '1')}\nWHERE {null} LIMIT 1"))


def _kept_repeats(adapter: Adapter, claim: Claim) -> str:
    """Return a SELECT with a row for each repeated or null key that the query keeps."""
    keys = [adapter.quote(f"_own{index}") for index in range(claim.key_count)]
    rows, grouped = f"{subquery(claim.own.sql)} AS _all", "_all"
    if claim.join or " JOIN " in claim.kept.sql:  # Other sources have a say in what is kept.
        kept = subquery(select_from(claim.kept.sql, f"DISTINCT {', '.join(keys)}"))
        on = " AND ".join(f"_kept.{key} = _all.{key}" for key in keys)
        rows, grouped = f"{kept} AS _kept\n{'LEFT ' * claim.nullable}JOIN {rows} ON {on}", "_kept"
    return (
        f"SELECT COUNT(*) AS row_count FROM {rows}\n"
        f"GROUP BY {', '.join(f'{grouped}.{key}' for key in keys)} "
        f"HAVING COUNT(_all.{keys[0]}) <> 1"
    )
