"""Refuses a repair that would recompute old rows from a source which has since dropped them."""

from dagster_malloy_warehouses.build.strategies.window import Window
from dagster_malloy_warehouses.syntax import RESULT, select_from
from malloy_core.errors import DatabaseError

_REMEDY = "or restore the source. If the rows should go, delete them first."


def require_sources(window: Window, settled: str, has_key: bool) -> None:
    """`settled` holds for the stored rows that only the repair touches. A key keeps lost rows."""
    replaced = f"{window.latest_stored} AND {settled}"
    if not has_key:
        _require_rows(window, replaced)
    _require_first_period(window, replaced, has_key)


def _require_rows(window: Window, replaced: str) -> None:
    """Each watermark must have as many rows as before, in the result or in the unfiltered input.

    One row is enough where groups may have merged, or other code may have repeated the rows.
    """
    adapter, at = window.adapter, window.at
    stored = adapter.rows_where(window.target, replaced)
    parts = [
        f"SELECT {at} AS _at, 1 AS _old, 0 AS _new, 0 AS _input FROM {stored}",
        f"SELECT {at}, 0, 1, 0 FROM {window.new.relation} AS {RESULT}",
    ]
    with window.changes() as changes:
        if changes:
            parts.append(f"{select_from(changes, f'{at}, 0, 0, 1')}\nWHERE {window.latest}")
        rows, least = "\nUNION ALL ".join(parts), "1" if window.groups or window.mends else "_had"
        [(count, last)] = adapter.execute(
            "SELECT SUM(_had - _has), MAX(_at) FROM (SELECT _at, SUM(_old) AS _had,"
            f" GREATEST(SUM(_new), SUM(_input)) AS _has FROM ({rows}) AS _rows GROUP BY _at"
            f") AS _counts WHERE _has < {least}"
        )
    if count:
        raise DatabaseError(
            f'The repair would lose {int(count):,} of the rows of "{window.target}", which its '
            f"source no longer has, so it was left alone. Give a `since` after {last}, {_REMEDY}"
        )


def _require_first_period(window: Window, replaced: str, has_key: bool) -> None:
    """A source that drops old rows may begin in the middle of a day or a month."""
    adapter, at, new = window.adapter, window.at, window.new.relation
    fields = window.inputs.whole.fields if window.inputs else ()
    field = window.watermark and adapter.column_in(fields, window.watermark.name)
    is_total = bool(field and field.grain and window.groups)
    if has_key and not is_total:
        return
    first = f"(SELECT MIN(_new.{at}) FROM {new} AS _new)"
    edge = adapter.rows_where(window.target, f"{replaced} AND {at} = {first}")
    [(count, period)] = adapter.execute(f"SELECT COUNT(*), MAX({at}) FROM {edge}")
    if not count or not (
        is_total or count > adapter.count(f"{new} AS {RESULT} WHERE {at} = {first}")
    ):
        return
    older = f"{at} < {first}"
    if not adapter.execute(f"SELECT 1 FROM {adapter.rows_where(window.target, older)} LIMIT 1"):
        return
    with window.whole() as whole:
        if window.has(whole, older):
            return
    raise DatabaseError(
        f'The source of "{window.target}" has dropped its rows before {period}, and may have lost '
        f"a part of that period too, so the table was left alone. Give a `since` in a later "
        f"period, {_REMEDY}"
    )
