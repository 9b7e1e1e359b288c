"""Chooses how a model is stored, from its tags."""

from dagster_malloy.engine.models import Model
from dagster_malloy_warehouses.build.mark import Mark
from dagster_malloy_warehouses.build.partition_filter import PartitionFilter
from dagster_malloy_warehouses.build.strategies import (
    Incremental,
    Partitions,
    Snapshot,
    Strategy,
    Table,
    View,
)


def strategy_of(
    model: Model, partitions: PartitionFilter | None = None, discards_history: bool = False
) -> Strategy:
    """Return the way to store a model that has a target."""
    tags = model.tags
    if model.role == "view":
        return View(tags.zone_check)
    if tags.materialize == "snapshot":
        period = tags.valid_from, tags.valid_to
        return Snapshot(tags.merge_key, tags.ignore, tags.updated_at, *period, tags.track)
    if tags.refresh:
        keeps = tags.on_change == "keep"
        return Incremental(tags.watermark, tags.merge_key, tags.lookback, keeps, tags.full_refresh)
    return Partitions(partitions, tags.full_refresh, discards_history) if partitions else Table()


def is_archive(model: Model, mark: Mark | None) -> bool:
    """Tell whether a model's tags, or those that built its table, are `merge_key` alone."""
    if model.tags.refresh and not model.tags.watermark:
        return True
    return bool(mark and mark.strategy == Incremental.name and not any(mark.keys[:1]))
