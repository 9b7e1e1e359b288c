"""Finds the stored rows that a build would drop, because the source has lost them."""

from collections.abc import Sequence

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build.strategies.base import Basis, Identity, NewRows, Strategy
from dagster_malloy_warehouses.build.strategies.keys import count_with_key, shown
from dagster_malloy_warehouses.syntax import RESULT, subquery
from malloy_core.compile.types import Column

_Pairs = list[tuple[Column, Column]]
"""Columns as they are stored, and as the new rows have them."""


def require_no_loss(adapter: Adapter, strategy: Strategy, basis: Basis, new: NewRows) -> None:
    """Refuse a rebuild that nobody asked for, if it would lose rows."""
    before, tag = Identity(), ""
    if (stored := basis.mark) and stored.strategy == "incremental":
        before, tag = Identity(stored.keys[1:], stored.keys[:1]), "refresh=incremental"
    elif stored and stored.strategy == "partitions":
        before, tag = Identity(counted=stored.keys), "partition_by"
    where = strategy.settled_rows(adapter, basis, new.spec.columns)
    lost = lost_rows(adapter, basis, new, [before, strategy.identity], where)
    if lost is None and stored and stored.keys:
        lost = "rows that the new ones have no key or watermark in common with"
    if lost:
        raise strategy.loss_error(basis, lost, tag and f"To keep them, restore {tag}.")


def lost_rows(
    adapter: Adapter, basis: Basis, new: NewRows, choices: Sequence[Identity], where: str = "TRUE"
) -> str | None:
    """Say which stored rows the new ones lack, or return None if they cannot be compared.

    The first key that both sides have decides. Without one, the first counted columns do.
    """
    stored = adapter.rows_where(basis.target, where)
    rows = f"{new.relation} AS {RESULT} WHERE {where}"

    def shared(names: Sequence[str]) -> _Pairs:
        pairs = [
            (adapter.column_in(basis.columns, n), adapter.column_in(new.spec.columns, n))
            for n in names
        ]
        found = [(before, after) for before, after in pairs if before and after]
        return found if len(found) == len(pairs) else []

    for choice in choices:
        if pairs := shared(choice.key):
            return _lost_keys(adapter, stored, f"{new.relation} AS {RESULT}", pairs)
    for pairs in filter(None, (shared(choice.counted) for choice in choices)):
        if all(
            (adapter.family(a) == "number") == (adapter.family(b) == "number") for a, b in pairs
        ):
            return _fewer_rows(adapter, stored, rows, pairs)
    return None if adapter.execute(f"SELECT 1 FROM {stored} LIMIT 1") else ""


def _lost_keys(adapter: Adapter, stored: str, rows: str, pairs: _Pairs) -> str:
    columns, values = [], []
    for before, after in pairs:
        name, family = adapter.quote(before.name), adapter.family(before)
        alike = before.type == after.type or (family and family == adapter.family(after))
        columns.append(before if alike else Column(before.name, adapter.text_type))
        values.append(name if alike else f"CAST({name} AS {adapter.text_type}) AS {name}")
    old, new = (subquery(f"SELECT {', '.join(values)} FROM {each}") for each in (stored, rows))
    lost = f"NOT {adapter.has_key_in(count_with_key(adapter, new, columns)[1], new)}"
    count = adapter.count(f"{old} AS {RESULT} WHERE {lost}")
    if not count:
        return ""
    examples = shown(adapter, old, lost, columns).replace("\n  ", "; ").removeprefix("; ")
    return f"{count} of its stored keys ({examples})"


def _fewer_rows(adapter: Adapter, stored: str, rows: str, pairs: _Pairs) -> str:
    """Say where the new rows are fewer than the stored ones with the same values."""
    values = []
    for before, after in pairs:
        name, family = adapter.quote(before.name), adapter.family(before)
        if family in ("date", "timestamp", "timestamptz"):
            values.append(name if before.type == after.type else f"CAST({name} AS DATE)")
        else:  # Every database has a MIN of a text, and not all of a boolean or a UUID.
            values.append(name if family == "number" else f"CAST({name} AS {adapter.text_type})")
    listed = ", ".join(f"{value} AS _at{index}" for index, value in enumerate(values))
    both = f"SELECT {listed}, 1 AS _sign FROM {stored} UNION ALL SELECT {listed}, -1 FROM {rows}"
    groups = ", ".join(f"_at{index}" for index in range(len(values)))
    [(count, first, last)] = adapter.execute(
        "SELECT SUM(_fewer), MIN(_at0), MAX(_at0) FROM (SELECT _at0, SUM(_sign) AS _fewer"
        f" FROM ({both}) AS _both GROUP BY {groups}) AS _counts WHERE _fewer > 0"
    )
    span = first if first == last else f"between {first} and {last}"
    return f'{int(count)} of its rows, where "{pairs[0][1].name}" is {span}' if count else ""
