"""The partitions of a run, as conditions on a result and as values for givens."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, time, timezone
from zoneinfo import ZoneInfo

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Model
from dagster_malloy.engine.options import RunPartition, TimeWindow
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy_warehouses.build.partition_filter import (
    Keys,
    Partition,
    PartitionFilter,
    Window,
)
from dagster_malloy_warehouses.build.strategies.watermark import period_start
from malloy_core.compile.givens import Givens
from malloy_core.compile.types import Field
from malloy_core.errors import MalloyError

Partitions = Mapping[str, Partition]
"""The conditions that select each partition's rows, by its key."""

_TIME_GIVENS = frozenset({"PARTITION_START", "PARTITION_END"})


def partitions_of(model: Model | None, partitions: Sequence[RunPartition]) -> Partitions:
    """Return the conditions on a model's own columns. A model with no `partition_by` has none."""
    if not (model and model.is_partitioned):
        return {}
    columns, local = model.tags.partition_by, model.tags.local_time
    return {
        partition.key: tuple(
            Window(columns[name], *value, local=local)
            if isinstance(value, TimeWindow)
            else Keys(columns[name], (value,))
            for name, value in partition.dimensions.items()
        )
        for partition in partitions
    }


def partition_givens(givens: Givens, partitions: Partitions) -> Givens:
    """Return the givens with those of some partitions, which share their time window."""
    key, partition = next(iter(partitions.items()))
    values: dict[str, datetime | str] = {"PARTITION_KEY": str(key)} if len(partitions) == 1 else {}
    if window := _window(partition):
        ends = (e.replace(tzinfo=None) if window.local else e for e in (window.start, window.end))
        values |= zip(("PARTITION_START", "PARTITION_END"), ends, strict=True)
    return replace(givens, partition=values)


def sharing_givens(model: Model, partitions: Partitions) -> list[Partitions]:
    """Group the partitions that give the same values to the givens which a model uses."""
    used = model.node.givens()
    groups: dict[object, dict[str, Partition]] = {}
    for key, partition in partitions.items():
        window = _window(partition) if used & _TIME_GIVENS else None
        # By the instant: within one zone, Python takes a repeated hour for the same one.
        shared = key if "PARTITION_KEY" in used else window and window.start.timestamp()
        groups.setdefault(shared, {})[key] = partition
    return list(groups.values())


def partition_query(
    context: Context, model: Model, partitions: Partitions
) -> tuple[BoundQuery, PartitionFilter | None]:
    """Return a model's query for some partitions, and the filter that is still to be applied.

    A range must equal its partitions run one by one. With the givens of the whole range it would
    not, for a daily top ten or a snapshot, so each partition is computed with its own.
    """
    if not partitions:
        return context.query(model.node, ad_hoc=not model.target), None
    groups = sharing_givens(model, partitions)
    compiled = [
        context.query(model.node, givens=partition_givens(context.runner.givens, group))
        for group in groups
    ]
    for window in filter(None, map(_window, partitions.values())):
        _require_grain_fits(compiled[0], window)

    whole = PartitionFilter(tuple(partitions.values()))
    if len(groups) == 1:
        return _strict_if_filtered(compiled[0], whole)
    # The givens may belong to a stored query beneath, and so not reach this SQL.
    if len({query.query.sql for query in compiled}) == 1:
        return compiled[0], whole
    parts = (
        _strict_if_filtered(query, PartitionFilter(tuple(group.values())))
        for query, group in zip(compiled, groups, strict=True)
    )
    return BoundQuery.union([query.typed(own) for query, own in parts]), whole


def _strict_if_filtered(
    query: BoundQuery, wanted: PartitionFilter
) -> tuple[BoundQuery, PartitionFilter]:
    """A filter on the givens can produce partial aggregates, so no row may lie outside them."""
    partition, filters = wanted.partitions[0], set(query.query.givens)
    window = _window(partition) if filters & _TIME_GIVENS else None
    if "PARTITION_KEY" in filters or (window and len(partition) == 1):
        return query, replace(wanted, strict=True)
    if window:
        # The givens say nothing of the other dimension.
        return query.typed(PartitionFilter(((window,),), strict=True)), wanted
    return query, wanted


def _window(partition: Partition) -> Window | None:
    return next((part for part in partition if isinstance(part, Window)), None)


def _require_grain_fits(query: BoundQuery, window: Window) -> None:
    """Refuse a column of days or months that reach past the window.

    The partition's run would count such a day before it has ended, and no later run would mend it.
    """
    field = query.adapter.column_in(query.query.fields, window.column)
    if not (field and field.grain):
        return
    unit, zone = field.grain.unit, field.grain.zone
    ends = [_as_compared(end, field, window) for end in (window.start, window.end)]
    local = [end.astimezone(ZoneInfo(zone)) for end in ends] if zone else []
    if any(period_start(unit, end) != end for end in ends):
        fault, remedy = (
            f"whole {unit}s",
            f"Use partitions of whole {unit}s, or partition by a column of a finer grain.",
        )
    elif any(period_start(unit, end) != end for end in local):
        fault, remedy = (
            f"{unit}s in {zone}",
            "Remove `timezone:` or the tag local_time."
            if window.local
            else f"Add `timezone: '{window.start.tzinfo}'` to the query. Or, if its timestamps "
            "are stored in local time, tag it #(dagster) local_time.",
        )
    else:
        return
    raise MalloyError(
        f'The partition column "{field.name}" holds {fault}, which lie partly outside the '
        f"partition from {window.start} to {window.end}, so its rows would be incomplete. {remedy}"
    )


def _as_compared(end: datetime, field: Field, window: Window) -> datetime:
    """Return the instant that an end of the window stands for, when compared with the column."""
    if field.type == "date":
        end = datetime.combine(end.date(), time(), end.tzinfo)
    return end.replace(tzinfo=timezone.utc) if window.local else end
