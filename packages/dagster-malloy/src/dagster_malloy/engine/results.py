"""What a run reports, as plain values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct

from dagster_malloy.engine.models import Check, Key, Model
from dagster_malloy_warehouses.build.strategies.base import Decision
from dagster_malloy_warehouses.build.strategies.watermark import Watermark
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.samples import Sample
from malloy_core.compile.types import Column, Field, Input
from malloy_core.project.graph import Node

if TYPE_CHECKING:
    from dagster_malloy.rendering.reports import NotRun, Prose, Result


@dataclass(frozen=True)
class ModelResult:
    """A model that was materialized. What does not apply to its role is left empty."""

    model: Model
    seconds: float = 0
    sql: str = ""
    """What Malloy compiled."""
    reason: str = ""
    """What was done to its table and why, as `plan` says it."""
    rollup: str = ""
    """Which rollup it read, or why none was. Empty if its sources have none."""
    ddl: str = ""
    reads: tuple[Input, ...] = ()
    environment: str = ""
    target: Target | None = None
    """In an environment, the table or view that was built."""
    read_from: Mapping[str, str] = field(default_factory=dict)
    """In an environment, `production` or its own name, for each stored asset that was read."""
    fields: tuple[Field, ...] = ()
    tags: Mapping[str, Any] = field(default_factory=dict)
    """The query's rendering tags."""
    columns: tuple[Column, ...] = ()
    row_count: int | None = None
    """The rows of the whole table or result, if they are known."""
    start: Watermark | None = None
    """The watermark from which an incremental build recomputed rows."""
    counts: Mapping[str, int] = field(default_factory=dict)
    """How many rows of an incremental table, or versions of a snapshot, were `added` and so on."""
    has_versions: bool = False
    """It is a snapshot."""
    sample: Sample | None = None
    """The first rows of an unpartitioned result."""
    sampled: str = ""
    """Which rows `sample` is taken from, if not from all: "Only the current versions"."""
    partitions: Mapping[str, Sample] = field(default_factory=dict)
    """The first rows of each partition, and its size."""
    frame: object = None
    """The Polars DataFrame."""
    report: Sequence["Prose | Result | NotRun"] = ()
    """The parts of a notebook."""
    data_version: str = ""
    """Equal for two materializations only if their rows are. Empty if nothing is stored."""
    skipped: bool = False
    """Its table was proved to be up to date, and was left as it is."""
    direct_columns: Mapping[str, Sequence[tuple[Key, str]]] = field(default_factory=dict)
    raw_columns: Mapping[str, Sequence[tuple[str, str, str]]] = field(default_factory=dict)
    """These two are what `column_lineage` gives, if the run was asked for it."""
    notes: tuple[str, ...] = ()
    """Lines for the log."""


class CheckResult(Struct, frozen=True):
    """A check that was evaluated, or that could not run."""

    check: Check
    invalid_count: int = 0
    sql: str = ""
    fields: tuple[Field, ...] = ()
    failing_rows: Sample | None = None
    error: Exception | None = None
    """Why it could not run. Such a check never passes."""
    finding: str = ""
    """What it found, if that is not a number of bad rows: "the newest loaded 2 days old"."""
    only_warns: bool = False
    newest: datetime | None = None
    age: timedelta | None = None
    """For `freshness`, the time and age of the newest row."""
    rollup: str = ""
    """As in `ModelResult`."""

    @property
    def severity(self) -> Literal["warn", "error"]:
        if self.error:
            return "error"
        return "warn" if self.only_warns else self.check.severity

    @property
    def passed(self) -> bool:
        return not (self.invalid_count or self.error)

    @property
    def blocked(self) -> bool:
        return self.check.blocks and not (self.passed or self.only_warns)


class Failure(Struct, frozen=True):
    """A model or check that fails the run."""

    node: Node
    label: str
    error: Exception


class Outcome(Struct, frozen=True):
    """All that one task produced."""

    result: ModelResult | None = None
    checks: tuple[CheckResult, ...] = ()
    failures: tuple[Failure, ...] = ()
    stops_downstream: bool = False
    decision: Decision | None = None
    """From `plan`, what a build would do."""
