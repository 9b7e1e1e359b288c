"""What a build is asked to store, and what it decides to do. Nothing here asks a database."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from datetime import datetime, timezone

from msgspec.structs import replace

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build import repairs
from dagster_malloy_warehouses.build.code import Code
from dagster_malloy_warehouses.build.lags import Lags
from dagster_malloy_warehouses.build.mark import Mark, Owner, claim
from dagster_malloy_warehouses.build.strategies import Strategy, Table
from dagster_malloy_warehouses.build.strategies.base import Basis, Decision
from dagster_malloy_warehouses.build.strategies.snapshot import period_of
from dagster_malloy_warehouses.relations import Grants, TableLayout, Target
from malloy_core.compile.types import CompiledQuery
from malloy_core.errors import DatabaseError

UNCHANGED = Decision("skip", "skip: its SQL and inputs are unchanged")
UNREAD = Basis(Target(""), datetime.min.replace(tzinfo=timezone.utc))


@dataclass(frozen=True)
class Build:
    """What is wanted: a query to store."""

    target: Target
    query: CompiledQuery
    strategy: Strategy = field(default_factory=Table)
    description: str = ""
    owner: Owner | None = None
    code: Code = field(default_factory=Code)
    adopt: bool = False
    """Replace the target even if we did not create it, or another owner did."""
    full_refresh: bool = False
    """Replace the whole table with the new rows, whatever its columns, unless it is a snapshot."""
    start_from: Target | None = None
    """A table to copy first, if the target is missing and the strategy can carry on from it."""
    givens: tuple[str, ...] = ()
    proof: str = ""
    """See `Mark.givens` and `Mark.proof`."""
    checks: tuple[str, ...] = ()
    """The hashes of those that its new rows have passed. They start a new `Mark.checks`."""
    lags: Lags | None = None
    """Those of the tables that it reads."""
    since: repairs.Since | None = None
    """Set for a repair."""
    input_repairs: tuple[repairs.Repair, ...] = ()
    basis: Basis = UNREAD
    """The target as `read` found it."""
    source: Adapter | None = None
    """The database that computes the query, if it is not the one that stores it."""
    layout: TableLayout = field(default_factory=TableLayout)
    grants: Grants = field(default_factory=dict)


def decide(build: Build) -> Decision:
    """Return what a build does, given its basis."""
    basis = build.basis
    try:
        require_claim(build, basis)
    except DatabaseError as error:
        return Decision.refuse(error)
    if basis.existing is None:
        return Decision("create", f"create: {basis.cause}")
    if basis.is_unchanged and may_skip(build, basis):
        return UNCHANGED
    return build.strategy.decide(basis)


def require_claim(build: Build, basis: Basis) -> None:
    """Raise unless the build may write where its target is."""
    if not basis.existing or basis.target != build.target:  # It may start from a copy.
        return
    if period_of(basis.mark) and not build.strategy.keeps_history:
        raise DatabaseError(
            f'The table "{build.target}" is a snapshot, and its history is never dropped. Tag its '
            "query materialize=snapshot again, rename the target with #(dagster) table=NAME, or "
            "drop the table yourself."
        )
    claim(build.target, basis.existing, build.owner, build.adopt)


def may_skip(build: Build, basis: Basis) -> bool:
    """Tell whether the table can be left as it is, provided that nobody has edited its rows."""
    mark, is_forced = basis.mark, build.full_refresh or build.adopt or basis.adopted
    is_forced = is_forced or bool(basis.since or basis.repaired)
    if not (mark and build.proof and mark.proof == build.proof) or is_forced:
        return False
    if not basis.is_table or basis.target != build.target:
        return False
    # Edited code upstream gave the same rows. Older rows that the table keeps may differ.
    return not (build.strategy.keeps_rows and (basis.is_edit or mark.givens != build.givens))


def marks_after(
    build: Build, basis: Basis, data_version: str = "", published: datetime | None = None
) -> tuple[Mark, Mark]:
    """Return the marks of the table if it holds only the new rows, and if stored rows stay."""
    stored, then = basis.mark, dataclasses.replace(basis, began=published or basis.began)
    repaired = build.strategy.repairs(then, build.owner.definition if build.owner else "")
    request = basis.since.request if basis.since and build.strategy.keeps_history else ""
    own = Mark(
        owner=build.owner,
        strategy=build.strategy.name,
        keys=build.strategy.keys,
        began=basis.began,
        checks=stored.checks if stored and not basis.difference else build.checks,
        givens=build.givens,
        proof=build.proof,
        data_version=data_version,
        lags=build.lags,
        repairs=repairs.bounded([*(stored.repairs if stored else ()), *repaired]),
        seen=repairs.seen_by(build.input_repairs, basis.began),
        rolled_back=request or (stored.rolled_back if stored else ""),
    )
    whole = build.code.continuing(stored).stamped(own)
    partial = whole if build.adopt else whole.merged_with(stored)
    return build.strategy.marks(basis, whole, replace(partial, rebuilt=stored and stored.rebuilt))
