"""Shows a run's events as they happen, and sums them up."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from textwrap import indent
from typing import TypeVar

from dagster_malloy.cli.output import terminal
from dagster_malloy.engine import progress
from dagster_malloy.engine.plan import Task
from dagster_malloy.engine.progress import Event, counted
from dagster_malloy.engine.results import CheckResult, Failure, ModelResult
from dagster_malloy.engine.steps import Steps
from malloy_core.errors import MalloyError, Wording

T = TypeVar("T")

_STYLES = {
    "Built": "green",
    "Passed": "green",
    "Warning": "yellow",
    "Skipped": "yellow",
    "Waiting": "yellow",
    "Failed": "red",
}
_NAMES_SHOWN = 20


def status(word: str, subject: str, detail: str = "") -> None:
    """Write a line of progress, such as `Built sales/revenue: 3 rows in 0.1 s`."""
    if sys.stderr.isatty():
        heading = f"{word:>9} ", f"bold {_STYLES.get(word, 'cyan')}"
        terminal.say(heading, subject, (f"  {detail}" if detail else "", "dim"))
    else:
        terminal.say(progress.status_line(word, subject, detail))


def listed(names: Sequence[str]) -> str:
    """Return names with commas between, and past a limit the number of the others."""
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


def follow(events: Generator[Event, None, T]) -> T:
    """Show the waits and notes of a call to the engine, and return its value."""
    return progress.drain(events, _announce)


def follow_tasks(
    tasks: Sequence[Task], events: Iterable[Event], *listeners: Callable[[Event], None]
) -> None:
    """Pass a run's events to listeners. A terminal shows the running tasks beneath a bar."""
    running: dict[Task, float] = {}
    done, total = 0, sum(not task.is_empty for task in tasks)

    def view() -> Iterator[terminal.Styled]:
        filled = 30 * done // max(total, 1)
        yield " " * 10 + "━" * filled, "cyan"
        yield "━" * (30 - filled), "bright_black"
        yield f" {done}/{total}"
        # Rich draws on a thread of its own, so take a copy.
        for task, since in running.copy().items():
            seconds = f"  {time.monotonic() - since:.1f} s"
            yield from ((f"\n{'Running':>9} ", "bold cyan"), task.label, (seconds, "dim"))

    with terminal.live(view):
        for event in events:
            if isinstance(event, progress.Started):
                running[event.task] = time.monotonic()
            elif isinstance(event, progress.Finished | progress.Skipped):
                running.pop(event.task, None)
                done += 1
            for listener in (_announce, *listeners):
                listener(event)


def conclude(began: float, summary: str, *, failed: bool) -> int:
    """Write a command's last line, and return its exit code."""
    outcome = ("Failed", "bold red") if failed else ("Done", "bold green")
    terminal.result(outcome, f" in {time.monotonic() - began:.2f} s. ", summary)
    sys.stdout.flush()
    return int(failed)


def _announce(event: Event) -> None:
    if isinstance(event, progress.Waiting | progress.Note):
        _detail(*progress.log_lines(event))


def _detail(*lines: str) -> None:
    for line in lines:
        terminal.say((indent(line, " " * (10 if sys.stderr.isatty() else 2)), "dim"))


class BuildReport:
    """The lines and totals of one `build`."""

    def __init__(self, steps: Steps) -> None:
        self._steps, self._began = steps, time.monotonic()
        self._built: Counter[str] = Counter()
        self._checks: Counter[str] = Counter()
        self._unchanged = 0
        self._faults: list[str] = []
        self._held_up = False

    def record(self, wording: Wording, event: Event) -> None:
        """Show an event."""
        if isinstance(event, progress.Skipped):
            self._held_up |= not event.task.has_only(self._steps.unaffected)
        elif isinstance(event, progress.Started) and not sys.stderr.isatty():
            if event.task.model and event.task.model.role != "source":
                status("Building", event.task.label)
        elif isinstance(event, progress.Finished):
            for check in event.outcome.checks:
                self._check(check)
            if result := event.outcome.result:
                self._model(result)
            elif event.task.model:
                status("Failed", event.task.label)
            faults = [_described(each, wording) for each in event.outcome.failures]
            if event.task.has_only(self._steps.unaffected):
                _detail(*faults)
            else:
                self._faults += faults

    def show_faults(self) -> None:
        for fault in self._faults:
            terminal.say()
            terminal.error(fault)

    def finish(self, nothing: str) -> int:
        """Write the totals, or `nothing` if there was no work. Return the code."""
        failed = bool(self._faults or self._checks["failed"] or self._held_up)
        parts = []
        if self._built or failed:
            built = ", ".join(counted(n, role) for role, n in sorted(self._built.items()))
            parts.append(f"Built {built or 'nothing'}.")
        if self._unchanged:
            parts.append(f"Left {counted(self._unchanged, 'table')} unchanged.")
        if checks := ", ".join(f"{n:,} {word}" for word, n in self._checks.items() if n):
            parts.append(f"Checks: {checks}.")
        return conclude(self._began, " ".join(parts) or nothing, failed=failed)

    def _model(self, result: ModelResult) -> None:
        if result.model.role != "source":
            verb, detail = progress.work_done(result)
            self._built.update([] if result.skipped else [result.model.role])
            self._unchanged += result.skipped
            status(verb, result.model.label, detail)
        _detail(*progress.notes_of(result))

    def _check(self, result: CheckResult) -> None:
        word, name, found = progress.check_done(result)
        if not result.passed and result.check in self._steps.unaffected:
            word = "Warning"
            found += ", in a table of production that your edits do not touch"
        self._checks["warned" if word == "Warning" else word.lower()] += 1
        status(word, name, found)
        # The error of a blocking check has its rows.
        if not (result.passed or result.blocked):
            _detail(*progress.failing_lines(result))


def _described(failure: Failure, wording: Wording) -> str:
    """An error that is not a user's mistake needs its traceback, to be reported."""
    text = progress.describe_failure(failure, wording)
    if isinstance(failure.error, MalloyError):
        return text
    from traceback import format_tb

    return "\n".join([text, "".join(format_tb(failure.error.__traceback__)).rstrip()])
