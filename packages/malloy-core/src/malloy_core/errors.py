"""The exceptions that every package of the project raises."""

import json
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum

from msgspec import Struct

from malloy_core.redaction import redact, scrub

MAX_PROBLEMS = 10
"""How many faults of one file or definition are shown. Later ones mostly follow from the first."""


class Remedy(Enum):
    """A setting that resolves an error, and that each interface spells in its own way.

    The value is the sentence for a Dagster run. Other interfaces pass theirs to `explain`.
    In each, `ASSET_LIST` stands for the error's assets in YAML, and `ASSET_NAMES` in a shell.
    """

    ADOPT = "Or take it over, with `adopt: ASSET_LIST` in the run config."
    BLOCKING_CHECKS = "To have the other checks block, load with blocking_checks=True."
    BUILD_FIRST = "Materialize ASSET_LIST first, or select them in the same run."
    CLI_PATH = "If it is not on PATH, set MalloyResource(cli_path=…)."
    DATABASE = (
        "Give it a database resource with db_resource_key, say in malloy-config.json that it is "
        'DuckDB, or use execution_mode="cli".'
    )
    DATABASE_FOR_EACH = 'Give each connection its resource, with db_resource_key={"NAME": "KEY"}.'
    DISCARD_ROWS = (
        "If the rows should go, run those partitions with `full_refresh: true` and "
        "`discard_history: ASSET_LIST` in the run config."
    )
    FULL_REFRESH = (
        "To rebuild it whole, materialize it alone, with `full_refresh: true` and "
        "`discard_history: ASSET_LIST` in the run config."
    )
    GIVENS = "Set it under `givens` in the run config or on MalloyResource, or declare a default."
    PROJECT_DIR = (
        "Create it, or set MalloyResource(project_dir=…) to the folder that its path starts from."
    )
    SAME_SCHEMA = "If it was built with a target_schema, pass the same here."
    SINCE = (
        "To repair it, first materialize what is upstream from the right code. Then materialize it "
        "with `since: TIME` and `discard_history: ASSET_LIST` in the run config."
    )
    TARGET_SCHEMA = "Pass target_schema, or tag the query #(dagster) schema=NAME."


Wording = Mapping[Remedy, str]
"""An interface's own sentences for the remedies that it spells differently."""


def with_remedy(
    message: str, remedy: Remedy | None, wording: Wording, assets: Sequence[str] = ()
) -> str:
    """Return a message and its remedy, for these assets, in an interface's own words."""
    if remedy is None:
        return message
    names = list(assets) or ["NAME"]
    advice = wording.get(remedy, remedy.value)
    advice = advice.replace("ASSET_LIST", json.dumps(names, ensure_ascii=False))
    return f"{message} {advice.replace('ASSET_NAMES', shlex.quote(','.join(names)))}"


class MalloyError(Exception):
    """A fault that the user can mend. The message gives the place, the cause and the remedy.

    Args:
        message: What is wrong, and where. Credentials in it are starred out.
        remedy: The setting that resolves it, if its name depends on the interface.
        sql: The statement that failed, if one did.

    Example:
        try:
            MalloyResource().execute_query("models/sales.malloy", "by_region")
        except MalloyError as error:
            print(error)
    """

    def __init__(self, message: str, *, remedy: Remedy | None = None, sql: str = "") -> None:
        super().__init__(scrub(message, sql) if sql else redact(message))
        self.remedy, self.sql = remedy, redact(sql)
        self.hints: tuple[str, ...] = ()
        """Further lines, from callers that know more of the cause."""
        self.assets: Sequence[str] = ()
        """The keys of the assets that the remedy is for."""
        self.wording: Wording = {}

    def explain(self, wording: Wording) -> str:
        """Return the message, with its remedy in an interface's own words."""
        return "\n".join([self._message(wording), *self.hints])

    def _message(self, wording: Wording) -> str:
        return with_remedy(self.args[0], self.remedy, wording, self.assets)

    def __str__(self) -> str:
        return self.explain(self.wording)


@contextmanager
def worded(wording: Wording) -> Iterator[None]:
    """Give the errors that leave the block their remedies in an interface's own words."""
    try:
        yield
    except MalloyError as error:
        error.wording = wording
        raise


class ConfigError(MalloyError):
    """An option, a resource or `malloy-config.json` is wrong."""


class Problem(Struct, frozen=True):
    """One fault in a model. Lines and columns count from 1; 0 stands for unknown."""

    message: str
    file: str = ""
    line: int = 0
    column: int = 0
    excerpt: str = ""
    remedy: Remedy | None = None

    def __str__(self) -> str:
        return self.explain({})

    def explain(self, wording: Wording) -> str:
        """Return the place, the message and the line, with the remedy in an interface's words."""
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part)
        message = with_remedy(self.message, self.remedy, wording)
        text = f"{place}: {message}" if place else message
        if self.excerpt:
            # Keep the end of a long line from pushing the caret off the screen.
            start = max(0, self.column - 100)
            text += f"\n  | {self.excerpt[start : start + 160].expandtabs(1)}"
            if self.column:
                text += f"\n  | {'^':>{self.column - start}}"
        return text


class ModelError(MalloyError):
    """The models cannot be loaded or compiled. `problems` lists each fault."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))

    def _message(self, wording: Wording) -> str:
        return redact("\n".join(problem.explain(wording) for problem in self.problems))

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.problems,)


def line_at(text: str, offset: int) -> int:
    return text.count("\n", 0, offset) + 1


def error_on_line(file: str, text: str, line: int, message: str, column: int = 0) -> ModelError:
    """Return the error for a fault on one line of a file, which it quotes."""
    lines = text.split("\n")
    line = min(line, len(lines))
    return ModelError([Problem(message, file, line, column, lines[line - 1])])


def error_at(file: str, text: str, offset: int, message: str) -> ModelError:
    """Return the error for a fault at one character of a file."""
    column = offset - text.rfind("\n", 0, offset)
    return error_on_line(file, text, line_at(text, offset), message, column)


class DatabaseError(MalloyError):
    """The database refused a statement, or we refused to send it one."""


class MissingTableError(DatabaseError):
    """A table or data file does not exist."""


class AccessDeniedError(DatabaseError):
    """The user may not do this."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Return ' Did you mean "…"?' if a known name is close, else nothing."""
    from difflib import get_close_matches

    by_case = {each.casefold(): each for each in known}
    close = get_close_matches(name.casefold(), by_case, n=1)
    return f' Did you mean "{by_case[close[0]]}"?' if close else ""
