"""The engine's events as Dagster's, and as lines of the run's log."""

import os
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from dagster import (
    AssetCheckEvaluation,
    AssetCheckResult,
    AssetExecutionContext,
    AssetKey,
    DataVersion,
    Failure,
    MaterializeResult,
)

from dagster_malloy.dagster_internals import is_direct_call, look_up_together
from dagster_malloy.definitions import metadata
from dagster_malloy.definitions.load import Load
from dagster_malloy.engine import progress, results
from dagster_malloy.engine.models import Key
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.plan import Selection, Task
from malloy_core.errors import MalloyError

DagsterEvent = MaterializeResult[Any] | AssetCheckResult | AssetCheckEvaluation

_BATCH_SECONDS = 1.0
"""How long a line of the log, or a check that passed, may wait for others."""


class Reporter:
    """Turns the engine's events into Dagster's, and into lines of the log."""

    def __init__(
        self, context: AssetExecutionContext, load: Load, selection: Selection, options: RunOptions
    ) -> None:
        self._context, self._load, self._options = context, load, options
        self._selected_checks, self._pending = set(selection.checks), set(selection.models)
        self._held: dict[Key, list[results.CheckResult]] = {}
        self._passed: list[results.CheckResult] = []
        self._passed_since = 0.0
        self._failures: list[results.Failure] = []
        self._skipped: list[Task] = []
        self._lines: list[str] = []
        self._flushed = time.monotonic()

    def report(self, event: progress.Event) -> Iterator[DagsterEvent]:
        self.log(event)
        if isinstance(event, progress.Skipped):
            self._skipped.append(event.task)
        if isinstance(event, progress.Finished):
            yield from self._finished(event)
        is_idle = isinstance(event, progress.Idle | progress.Waiting)
        if is_idle or time.monotonic() - self._passed_since > _BATCH_SECONDS:
            yield from self._passed_checks()

    def _finished(self, event: progress.Finished) -> Iterator[DagsterEvent]:
        outcome = event.outcome
        self._failures += outcome.failures
        for failure in outcome.failures:
            self.flush()
            self._context.log.error(progress.describe_failure(failure, self._options.wording))
        if outcome.result:
            yield self._materialization(outcome.result)
        self._pending.discard(event.task.key)
        # Dagster ties a check's result to the latest materialization of its asset. A source's check
        # may run early, to audit the table beneath, so its result waits for that materialization.
        for result in (*self._held.pop(event.task.key, ()), *outcome.checks):
            if result.check.key in self._pending:
                self._held.setdefault(result.check.key, []).append(result)
            elif result.passed and not result.check.blocks:
                self._passed_since = self._passed_since if self._passed else time.monotonic()
                self._passed.append(result)
            else:
                yield self._check_event(result)

    def _passed_checks(self) -> Iterator[DagsterEvent]:
        """Yield the checks that passed and that nothing waits for, with one lookup for them all."""
        passed, self._passed = self._passed, []
        if passed:
            look_up_together(self._context, (AssetKey(each.check.key) for each in passed))
        return map(self._check_event, passed)

    def finish(self) -> Iterator[DagsterEvent]:
        """Yield what was held, and raise the step's failures."""
        yield from self._passed_checks()
        yield from (self._check_event(result) for held in self._held.values() for result in held)
        if not self._failures:
            return
        errors = {failure.label: failure.error for failure in self._failures}
        statements = {
            f"failed_sql/{label}": metadata.sql_block(error.sql)
            for label, error in errors.items()
            if isinstance(error, MalloyError) and error.sql
        }
        # A user's mistake is fully told by its message. Anything else needs its traceback.
        cause = next((e for e in errors.values() if not isinstance(e, MalloyError)), None)
        summary = progress.failure_summary(self._failures, self._skipped, self._options.wording)
        raise Failure(summary, statements) from cause

    def flush(self) -> None:
        if self._lines:
            self._context.log.info("\n".join(self._lines))
        self._lines, self._flushed = [], time.monotonic()

    def log(self, event: progress.Event) -> None:
        # Each message is a write to Dagster's event log, so lines that come quickly share one.
        self._lines += progress.log_lines(event)
        if isinstance(event, progress.Idle) or time.monotonic() - self._flushed > _BATCH_SECONDS:
            self.flush()

    def _materialization(self, result: results.ModelResult) -> MaterializeResult[Any]:
        key = AssetKey(result.model.key)
        described = metadata.describe(result, self._options.preview_rows)
        self._lines += [f"{result.model.label}: {note}" for note in described.notes]
        for partition, values in {} if is_direct_call(self._context) else described.each.items():
            self._context.add_asset_metadata(values, key, partition)
        # A source has no rows of its own, so Dagster derives its version from its code and inputs.
        text = result.data_version or os.urandom(8).hex()
        is_derived = result.model.role == "source" and self._unversioned.isdisjoint(
            result.model.deps
        )
        version = None if is_derived else DataVersion(text)
        if result.model.role == "dataframe":
            return MaterializeResult(
                key, described.shared, data_version=version, value=result.frame
            )
        return MaterializeResult(key, described.shared, data_version=version)

    @cached_property
    def _unversioned(self) -> set[Key]:
        """The sources' upstream assets whose last materialization had no data version."""
        graph = self._load.graph
        sources = {key for key, model in graph.models.items() if model.role == "source"}
        inputs = {dep for key in sources & graph.own.keys() for dep in graph.own[key].deps}
        keys = set(map(AssetKey, inputs - sources - graph.own.keys()))
        if not keys or is_direct_call(self._context):
            return set()
        events = self._context.instance.get_latest_materialization_events(keys)
        return {
            tuple(key.path)
            for key, event in events.items()
            if event
            and (reported := event.asset_materialization)
            and not _gives_version(reported.tags or {})
        }

    def _check_event(self, result: results.CheckResult) -> AssetCheckResult | AssetCheckEvaluation:
        fields = metadata.describe_check(result, self._options)
        # A blocking check may run without being selected, and then has no output in this step.
        if result.check in self._selected_checks:
            return AssetCheckResult(**fields)
        return AssetCheckEvaluation(**fields, blocking=True)


def _gives_version(tags: Mapping[str, str]) -> bool:
    """A version that Dagster derives from a `code_version` stays the same when the data changes."""
    if "dagster/code_version" in tags:
        return "dagster/data_version_is_user_provided" in tags
    return "dagster/data_version" in tags
