"""The events of a run, and the words that every front end uses for them."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from textwrap import indent
from typing import TypeVar

from msgspec import Struct

from dagster_malloy.engine.models import Check, key_text
from dagster_malloy.engine.plan import Task
from dagster_malloy.engine.results import CheckResult, Failure, ModelResult, Outcome
from dagster_malloy_warehouses.samples import row_line
from malloy_core.errors import MalloyError, Wording
from malloy_core.redaction import redact

T = TypeVar("T")

_ROWS_IN_MESSAGE = 3


class Started(Struct, frozen=True):
    task: Task


class Waiting(Struct, frozen=True):
    """A task, or the run as a whole, waits for a lock or a file."""

    label: str
    reason: str


class Note(Struct, frozen=True):
    """A line for the log, about the run as a whole."""

    text: str


class Idle(Struct, frozen=True):
    """Nothing has happened for a moment, so this is a good time to show what was buffered."""


class Finished(Struct, frozen=True):
    task: Task
    outcome: Outcome
    position: int = 0
    """How many of the run's models have ended, if the task has one."""
    total: int = 0


class Skipped(Struct, frozen=True):
    """A task did not run, because something that it needs failed."""

    task: Task


Event = Started | Waiting | Note | Idle | Finished | Skipped


def drain(events: Generator[Event, None, T], listener: Callable[[Event], None]) -> T:
    """Pass the events of a call to the engine to a listener, and return the call's value."""
    while True:
        try:
            listener(next(events))
        except StopIteration as done:
            value: T = done.value
            return value


def log_lines(event: Event) -> list[str]:
    """Return what the log says of an event. Failures are for `describe_failure`."""
    match event:
        case Started(task) if task.model:
            return [f"Building {task.label}"]
        case Started(task):
            return [f"Running {task.label}"]
        case Waiting(label, reason):
            return [f"{label}: {reason}" if label else reason]
        case Note(text):
            return [text]
        case Finished(_, outcome, position, total):
            lines = [status_line(*check_done(check)) for check in outcome.checks]
            if result := outcome.result:
                verb, done = work_done(result)
                lines += [f"{verb} {result.model.label} ({position} of {total}): {done}"]
                lines += [f"{result.model.label}: {note}" for note in notes_of(result)]
            return lines
    return []


def notes_of(result: ModelResult) -> list[str]:
    """Return the lines for the log that follow a model's own."""
    return [*[f"Rollup: {result.rollup}."] * bool(result.rollup), *result.notes]


def work_done(result: ModelResult) -> tuple[str, str]:
    """Return a verb and its details, such as `Built` and `3 rows in 0.1 s`."""
    if result.skipped:
        return "Skipped", "its SQL and inputs are unchanged"
    why = f" ({result.reason})" if result.reason else ""
    return "Built", f"{_rows(result)}{result.seconds:.1f} s{why}"


def check_done(result: CheckResult) -> tuple[str, str, str]:
    """Return a word, the check and what it found, such as `Failed`, `a on b` and `5 bad rows`."""
    name = _named(result.check)
    if result.passed:
        return "Passed", name, ""
    found = "could not run" if result.error else found_by(result)
    return "Warning" if result.severity == "warn" else "Failed", name, found


def _named(check: Check) -> str:
    return f"{check.name} on {key_text(check.key)}"


def status_line(word: str, subject: str, detail: str) -> str:
    return f"{word} {subject}: {detail}" if detail else f"{word} {subject}"


def failing_lines(result: CheckResult) -> list[str]:
    """Return a line for each of the first few rows that a check found, and one for the rest."""
    rows = result.failing_rows.rows if result.failing_rows else ()
    lines = [row_line(row.items()) for row in rows[:_ROWS_IN_MESSAGE]]
    more = result.failing_rows.total - len(lines) if result.failing_rows and lines else 0
    return lines + [f"and {more:,} more"] * (more > 0)


def counted(count: int, noun: str) -> str:
    """Return, for example, `1 row` or `1,204 rows`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def found_by(result: CheckResult) -> str:
    """Return what a check found, such as `5 bad rows`."""
    return result.finding or counted(result.invalid_count, "bad row")


def describe_error(error: Exception, wording: Wording) -> str:
    """A user's mistake is fully told by its message. Any other error needs its class too."""
    return error.explain(wording) if isinstance(error, MalloyError) else redact(repr(error))


@contextmanager
def optional_detail(what: str, notes: list[str], wording: Wording) -> Iterator[None]:
    """Turn an error in the block into a note. The rows are published, so the build succeeded."""
    try:
        yield
    except Exception as error:
        notes.append(f"It was built, but has no {what}: {describe_error(error, wording)}")


def describe_failure(failure: Failure, wording: Wording) -> str:
    node, message = failure.node, describe_error(failure.error, wording)
    # A fault in a model's text comes with its own place, which is the more exact.
    place = "" if message.startswith(f"{node.file}:") else f"{node.place}: "
    return f'{place}"{node.title}" failed.\n{indent(message, "  ")}'


def failure_summary(failures: Sequence[Failure], skipped: Sequence[Task], wording: Wording) -> str:
    """Return the last words of a run that failed."""
    lines = [describe_failure(failure, wording) for failure in failures]
    if names := [task.label for task in skipped if task.model]:
        lines.append(f"Not built, because they depend on that: {', '.join(names)}.")
    if names := [_named(check) for task in skipped for check in task.checks]:
        lines.append(f"Checks not run: {', '.join(names)}.")
    return "\n".join(lines)


def _rows(result: ModelResult) -> str:
    if result.counts:
        (verb, count), *others = result.counts.items()
        first = f"{counted(count, 'version' if result.has_versions else 'row')} {verb}"
        *parts, last = [first, *(f"{count:,} {verb}" for verb, count in others)]
        since = "" if result.start is None else f" (watermark >= {result.start})"
        return f"{', '.join(parts)} and {last}{since}, in "
    if result.partitions:
        count = sum(sample.total for sample in result.partitions.values())
        return f"{counted(count, 'row')} of {counted(len(result.partitions), 'partition')} in "
    return "" if result.row_count is None else f"{counted(result.row_count, 'row')} in "
