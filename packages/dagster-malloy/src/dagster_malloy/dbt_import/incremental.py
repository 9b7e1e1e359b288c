"""Reads what an incremental model does in a later run, and says it in tags."""

import re
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

from jinja2 import StrictUndefined, TemplateError
from jinja2.sandbox import SandboxedEnvironment
from sqlglot import exp

from dagster_malloy.dbt_import.columns import key_columns, one_or_several
from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.later_filters import filters_result
from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.project import Table
from dagster_malloy.dbt_import.sql_text import as_subquery, squeezed, tokens_of
from malloy_core.project.sql_blocks import parse

MATERIALIZATIONS = ("view", "table", "ephemeral", "incremental", "seed", "snapshot")
"""Those that have a counterpart."""

_BLOCK = re.compile(
    r"\{%-?\s*if\s+\(?\s*(?:dbt\.)?is_incremental\(\s*\)\s*\)?\s*-?%\}(.*?)\{%-?\s*endif\s*-?%\}",
    re.DOTALL,
)
_THIS = "_this_"
_STRATEGIES = ("append", "merge", "delete+insert", "insert_overwrite", "microbatch")
_UNSUPPORTED = (
    *("incremental_predicates", "predicates"),
    *("merge_update_columns", "merge_exclude_columns"),
)
_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_UNITS |= {"month": 31 * 86400, "quarter": 92 * 86400, "year": 366 * 86400}
_EARLIER = exp.Sub, exp.DateSub, exp.DatetimeSub, exp.TimestampSub
_LATER = exp.Add, exp.DateAdd, exp.DatetimeAdd, exp.TimestampAdd, exp.TsOrDsAdd
_SAME_TIME = exp.Paren, exp.Subquery, exp.Coalesce, exp.Cast, exp.Date, exp.Timestamp


@dataclass(frozen=True)
class Merge:
    """How a table keeps its rows here. With neither a key nor a watermark, it cannot."""

    key: list[str]
    watermark: str = ""
    lookback: str = ""
    doubt: str = ""
    """What was not understood, as in "its strategy is custom"."""


@dataclass(frozen=True)
class _Start:
    """A later run takes the rows from a column's highest value on, less a time or a number."""

    column: str
    time: timedelta = timedelta()
    number: float = 0
    is_whole_day: bool = False
    """The highest value is cut to its date."""


class _UnclearError(Exception):
    """Its message is a `Merge.doubt`."""


def keeps_rows(context: Context, table: Table) -> bool:
    """Tell whether a model is incremental, under dbt's materialization or one of the project's."""
    node = table.node
    if (kind := node.config.materialized or "view") in MATERIALIZATIONS:
        return kind == "incremental"
    asks = context.reaches[node.unique_id].is_incremental
    return bool(asks or node.config.unique_key or re.search("incremental|insert|append", kind))


def split(template: str) -> tuple[list[str], list[str]]:
    """Return the bodies of the blocks `{% if is_incremental() %}`, and the texts around them."""
    pieces = _BLOCK.split(re.sub(r"\{#.*?#\}", "", template, flags=re.DOTALL))
    return pieces[1::2], pieces[::2]


def has_later_text(node: Node, sql: str) -> bool:
    """Tell whether SQL has the text that a model writes only under `is_incremental()`."""
    blocks, around = split(node.raw_code or "")
    rest = "".join(around)
    starts = (squeezed(block.partition("{")[0]) for block in blocks)
    return any(start in squeezed(sql) and start not in squeezed(rest) for start in starts)


def merge_of(context: Context, table: Table) -> Merge:
    """Return a merge that suits an incremental model, and the rows that dbt has stored."""
    config = table.node.config
    appends = not config.unique_key or context.adapter.kind == "trino"
    strategy = config.incremental_strategy or ("append" if appends else "merge")
    named = [] if strategy in ("append", "insert_overwrite") else key_columns(context, table)
    key = named if named and not _repeats(context, table, named) else []
    try:
        start = _start(context, table, strategy)
        watermark = start and context.adapter.quote(start.column)
        if start and context.has_rows(table, f"WHERE {watermark} IS NULL"):
            raise _UnclearError(f"its watermark `{start.column}` is null in some rows")
        # Such a key only says which periods to replace, as a watermark does.
        by_period = (
            strategy in ("append", "insert_overwrite", "microbatch") or not config.unique_key
        )
        if not (key or (start and (by_period or named == [start.column]))):
            what = "`unique_key` does not identify its rows" if config.unique_key else ""
            raise _UnclearError(f"its {what or 'later runs add rows by no watermark'}")
    except _UnclearError as error:
        return Merge(key, doubt=str(error))
    return Merge(key, start.column, _lookback(context, table, start)) if start else Merge(key)


def add_merge(context: Context, table: Table, draft: Draft, merge: Merge) -> None:
    """Add the tags of an incremental model, and leave out the rows before its first batch."""
    config = table.node.config
    given = {
        "watermark": merge.watermark,
        "merge_key": one_or_several(merge.key),
        "lookback": merge.lookback,
    }
    draft.tags |= {name: value for name, value in given.items() if value}
    # In dbt, an edit to the SQL never rebuilds the table.
    draft.tags |= {"refresh": "incremental", "on_change": "keep"}
    draft.tags |= {"full_refresh": False} if config.full_refresh is False else {}
    if config.incremental_strategy == "microbatch" and config.begin:
        # dbt builds the whole batch that `begin` is in.
        digits = {"year": 4, "month": 7, "hour": 13}.get(config.batch_size, 10)
        start = str(config.begin).replace("T", " ")[:digits]
        start += "0000-01-01 00:00:00"[len(start) : 19 if digits > 10 else 10]
        rows, first = as_subquery(draft.sql, context.dialect), context.adapter.literal(start)
        first = f"timestamp {first}" if context.adapter.kind == "trino" else first
        draft.sql = f"select *\nfrom {rows} as batches\nwhere {config.event_time} >= {first}"
    if merge.doubt:
        draft.reviews.append(
            f"is incremental, and {merge.doubt}, so each run merges all its rows, and overwrites "
            "every column of the stored ones"
        )


def _start(context: Context, table: Table, strategy: str) -> _Start | None:
    """Return where a later run starts, or None if it takes all the rows."""
    node, config = table.node, table.node.config
    if config.materialized != "incremental" or strategy not in _STRATEGIES:
        raise _UnclearError("its materialization or strategy is custom")
    for name in _UNSUPPORTED:
        if getattr(config, name):
            raise _UnclearError(f"it has `{name}`")
    blocks, around = split(node.raw_code or "")
    others = context.templates.of_value("".join(around))
    unclear = _UnclearError("its `is_incremental()` logic is not a filter on a watermark")
    if others.is_incremental or others.asks_for_command or "model.batch" in others.words:
        raise unclear
    if strategy == "microbatch" and not blocks:
        column = table.column_named(config.event_time)
        if not (column and config.batch_size in _UNITS):
            raise _UnclearError("its `event_time` is not one of its columns")
        # dbt goes back to the beginning of a batch.
        batches = int(config.lookback or 0) + 1
        return _Start(column, timedelta(seconds=batches * _UNITS[config.batch_size]))
    filters = [found for block in blocks if (found := _filter(context, table, block))]
    if len(filters) < len(blocks) or len({start for start, _ in filters}) > 1:
        raise unclear
    start, terms = filters[0][0] if filters else None, [term for _, term in filters]
    sql = node.compiled_code or ""
    if start and not filters_result(sql, around, terms, start.column, context.dialect):
        raise _UnclearError(f"its filter on `{start.column}` does not hold for all its rows")
    if strategy == "insert_overwrite" and not (start and start.column == _partition(table)):
        raise _UnclearError("it overwrites partitions that no watermark finds")
    return start


def _partition(table: Table) -> str | None:
    given = table.node.config.partition_by
    name = given.get("field") if isinstance(given, dict) else None
    return table.column_named(name) if name else None


def _filter(context: Context, table: Table, block: str) -> tuple[_Start, tuple[str, str]] | None:
    """Read a block `WHERE x >= (SELECT MAX(x) FROM {{ this }})`. Return `WHERE` and `x` too."""
    sql = _rendered(block)
    if partition := _partition(table):
        sql = sql.replace("_dbt_max_partition", f"(SELECT MAX({partition}) FROM {_THIS})")
    tokens = tokens_of(sql, context.dialect)
    if len(tokens) < 2 or tokens[0].text.lower() not in ("where", "and"):
        return None
    query = parse(f"SELECT {sql[tokens[1].start :]}", context.dialect)
    is_lone = query and len(query.selects) == len(list(query.iter_expressions())) == 1
    condition = query.selects[0].unnest() if query and is_lone else None
    if not isinstance(condition, exp.GT | exp.GTE | exp.LT | exp.LTE):
        return None
    sides = condition.left, condition.right
    value, bound = sides if isinstance(condition, exp.GT | exp.GTE) else sides[::-1]
    start = _highest(bound)
    column = start and table.column_named(start.column)
    if start and column and _feeds(context, table, value, column):
        return replace(start, column=column), (tokens[0].text, value.sql(context.dialect))
    return None


def _rendered(block: str) -> str:
    """Render the little Jinja that such a filter usually has. Return nothing if it has more."""

    def dateadd(datepart: str, interval: int, from_date_or_timestamp: str) -> str:
        return f"({from_date_or_timestamp} + INTERVAL '{interval}' {datepart})"

    names: dict[str, Any] = {"this": _THIS, "dateadd": dateadd, "dbt": {"dateadd": dateadd}}
    try:
        return SandboxedEnvironment(undefined=StrictUndefined).from_string(block).render(names)
    except (TemplateError, TypeError):
        return ""


def _highest(bound: exp.Expr) -> _Start | None:
    if isinstance(bound, _SAME_TIME):
        start = _highest(bound.this)
        is_date = isinstance(bound, exp.Date) or bound.is_type("date")
        return replace(start, is_whole_day=True) if start and is_date else start
    if isinstance(bound, exp.Column) and isinstance(
        bound.find_ancestor(exp.Max, exp.Select), exp.Max
    ):
        return _Start(bound.this.sql())
    if isinstance(bound, exp.Select):
        source = bound.args.get("from_")
        is_plain = len(list(bound.iter_expressions())) == 2 and source and source.name == _THIS
        return _highest(bound.selects[0].unalias()) if is_plain else None
    if isinstance(bound, exp.Max):
        return _highest(bound.this)
    if not isinstance(bound, _EARLIER + _LATER) or not (start := _highest(bound.this)):
        return None
    step = bound.expression
    unit = (step.text("unit") or bound.text("unit")).lower().removesuffix("s")
    written = (step.this if isinstance(step, exp.Interval) else step).sql().strip("'")
    if not re.fullmatch(r"-?\d+(\.\d+)?", written) or (unit and unit not in _UNITS):
        return None
    if (back := float(written) * (1 if isinstance(bound, _EARLIER) else -1)) < 0:
        return None
    if unit:
        return replace(start, time=start.time + timedelta(seconds=back * _UNITS[unit]))
    return replace(start, number=start.number + back)


def _feeds(context: Context, table: Table, value: exp.Expr, watermark: str) -> bool:
    """Tell whether a filtered value is what the watermark column is computed from, row by row."""

    def inputs(expression: exp.Expr) -> set[str]:
        return {column.name.casefold() for column in expression.find_all(exp.Column)}

    query = parse(table.node.compiled_code or "", context.dialect)
    aliases = query.find_all(exp.Alias) if query else ()
    own = [each.this for each in aliases if each.alias.casefold() == watermark.casefold()]
    if not query or value.find(*_EARLIER, *_LATER) or any(e.find(exp.AggFunc) for e in own):
        return False
    return inputs(value) in ({watermark.casefold()}, *map(inputs, own))


def _lookback(context: Context, table: Table, start: _Start) -> str:
    column = context.adapter.column_in(table.columns or (), start.column)
    is_date = column and context.adapter.family(column) == "date"
    days = start.number if is_date else start.number + 1 if start.is_whole_day else 0
    seconds = round((start.time + timedelta(days=days)).total_seconds())
    if not seconds:
        return f"{start.number:g}" if start.number else ""
    unit = next(u for u in ("day", "hour", "minute", "second") if seconds % _UNITS[u] == 0)
    count = seconds // _UNITS[unit]
    return f"{count} {unit}{'s' * (count > 1)}"


def _repeats(context: Context, table: Table, key: list[str]) -> bool:
    listed = ", ".join(map(context.adapter.quote, key))
    return context.has_rows(table, f"GROUP BY {listed} HAVING COUNT(*) > 1")
