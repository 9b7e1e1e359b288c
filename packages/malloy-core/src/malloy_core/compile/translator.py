"""Has Malloy's compiler translate units, and answers its requests for schemas."""

import itertools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from malloy_core.cache import digest
from malloy_core.compile.linker import Program, Unit
from malloy_core.compile.placeholders import Placeholder, tokens_in
from malloy_core.compile.types import Column
from malloy_core.errors import MAX_PROBLEMS, DatabaseError, ModelError, Problem, Remedy
from malloy_core.planner.queries import Planning, planned_sql
from malloy_core.planner.rollups.aggregation import as_rollup
from malloy_core.planner.stages import UnplannableError
from malloy_core.v8 import Isolate

NO_SCHEMA = ("failed-to-fetch-table-schema", "invalid-table-path", "invalid-sql-source")
_SPARE_QUERIES = 32
_ids = itertools.count(1)


class Need(Struct, frozen=True):
    """A table or SQL block whose schema Malloy asks for. `text` has placeholders."""

    kind: Literal["table", "sql"]
    connection: str
    text: str


Schemas = dict[Need, str]
"""A hash of each schema that something was compiled against."""
Fault = dict[str, Any]
"""A problem as the bridge reports it."""
Describe = Callable[[Need], tuple[Column, ...]]


class Translated(NamedTuple):
    """A translated unit in V8. It never changes, so threads may share it."""

    id: int
    schemas: Schemas
    amendments: set[str]
    """Those that changed it, or a unit that it imports. See `bridge/patches.ts`."""


def schemas_hold(schemas: Schemas, describe: Describe) -> bool:
    try:
        return all(digest(describe(need)) == was for need, was in schemas.items())
    except DatabaseError:
        # Compiling meets the same error, and can say which line is behind it.
        return False


class Translator:
    """The units that one isolate has translated for one compiler."""

    def __init__(self, isolate: Isolate, amending: bool) -> None:
        self.isolate, self._amending, self._id = isolate, amending, next(_ids)
        self._models: dict[str, Translated] = {}
        self._placeholders: dict[str, Placeholder] = {}
        """Those in the schemas' texts, for a program that does not link what is translated."""
        self._spare: dict[str, Translated] = {}
        """The latest queries, whose claims are often asked for next. Whoever uses one takes it."""

    def close(self) -> None:
        self.isolate.call("close", self._id)

    def translate(
        self,
        method: str,
        program: Program,
        link: Callable[[], Unit],
        describe: Describe,
        planning: Planning | None,
    ) -> tuple[dict[str, Any], Schemas]:
        """Link a program, and return the bridge's `query` or `source` and the schemas behind it.

        Further lines of `method` are arguments. With `planning`, the reply has `plans` too.
        """
        method, *arguments = method.split("\n")
        models: dict[str, Translated] = {}

        def is_compiled(url: str) -> bool:
            known = self._models.get(url)
            for need in known.schemas if known else ():
                tokens = tokens_in(need.text, self._placeholders)
                program.placeholders.update({token: self._placeholders[token] for token in tokens})
            if known and schemas_hold(known.schemas, describe):
                models[url] = known
            return url in models

        program.is_compiled = is_compiled
        last, disposable = link(), False
        for unit in program.units.values():
            if unit.url not in models and not is_compiled(unit.url):
                model = self._spare.pop(unit.url, None)
                if model and not schemas_hold(model.schemas, describe):
                    self._call(program, unit, "forget", model.id)
                    model = None
                model = models[unit.url] = model or self._define(program, unit, models, describe)
                # Few queries are built upon, and thousands would fill V8's heap.
                disposable = unit is last and method != "source"
                if not disposable:
                    self._models[unit.url] = model
        model = models[last.url]
        reply = self._call(program, last, method, model.id, last.name, *arguments)

        def bridge(method: str, *arguments: object) -> dict[str, Any]:
            return self._call(program, last, method, model.id, last.name, *arguments)

        if last.is_rollup and method == "query":
            try:
                reply["query"] = as_rollup(reply["query"], bridge)
            except UnplannableError as reason:
                raise unusable_rollup(program, last, str(reason)) from None
        elif planning:
            reply["plans"], routing = planned_sql(reply["query"]["sql"], bridge, planning)
            reply["query"]["routing"] = msgspec.to_builtins(routing)
        if disposable and self._spare.setdefault(last.url, model) is not model:
            self._call(program, last, "forget", model.id)
        for url in list(self._spare)[:-_SPARE_QUERIES]:
            if oldest := self._spare.pop(url, None):
                self._call(program, last, "forget", oldest.id)
        reply["amendments"] += model.amendments
        return reply, model.schemas

    def _define(
        self, program: Program, unit: Unit, models: dict[str, Translated], describe: Describe
    ) -> Translated:
        model = Translated(next(_ids), {}, set())
        for url in unit.imports:
            model.schemas.update(models[url].schemas)
            model.amendments.update(models[url].amendments)
        imports = {url: models[url].id for url in unit.imports}
        reply = self._call(program, unit, "define", model.id, unit, imports)
        remedy = None
        while needs := msgspec.convert(reply.get("needs", ()), tuple[Need, ...]):
            model.amendments.update(reply["amendments"])
            answers = []
            for need in needs:
                answer = msgspec.structs.asdict(need)
                for token in tokens_in(need.text, program.placeholders):
                    self._placeholders[token] = program.placeholders[token]
                try:
                    answer["columns"] = describe(need)
                    model.schemas[need] = digest(answer["columns"])
                except DatabaseError as error:
                    answer["error"], remedy = error.args[0], remedy or error.remedy
                answers.append(answer)
            reply = self._call(program, unit, "answer", model.id, answers, remedy=remedy)
        model.amendments.update(reply["amendments"])
        return model

    def _call(
        self,
        program: Program,
        unit: Unit,
        method: str,
        *arguments: object,
        remedy: Remedy | None = None,
    ) -> dict[str, Any]:
        reply = self.isolate.call(method, self._id, self._amending, *arguments)
        if "problems" in reply:
            raise self._failure(program, unit, method, reply["problems"], remedy)
        return reply

    def _failure(
        self, program: Program, unit: Unit, method: str, faults: list[Fault], remedy: Remedy | None
    ) -> Exception:
        """Return the error for the problems that the bridge found in a unit."""
        # Without its schema, every field of a table is unknown too, which tells nothing more.
        causes = [fault for fault in faults if fault.get("code") in NO_SCHEMA]
        shown = (causes or faults)[:MAX_PROBLEMS]
        return ModelError(problem_of(program, unit, fault, remedy) for fault in shown)


def unusable_rollup(program: Program, unit: Unit, reason: str) -> ModelError:
    """Return the refusal of a declaration, at its line."""
    message = f"No query could ever read this rollup: {reason}. Or remove this #@ preaggregate."
    return ModelError([program.locate(unit.url, message)])


def problem_of(program: Program, unit: Unit, found: Fault, remedy: Remedy | None) -> Problem:
    # The database says what is wrong, which may be the connection and not the SQL.
    message = found["message"].removeprefix("Invalid SQL, ")
    if found.get("code") == "compiler-given-no-value":
        message, remedy = message.partition(" To fix:")[0], Remedy.GIVENS
    if "Filter expression parse error" in message:
        filters = [n.name for n, _ in program.units if n.definition.given_type.startswith("filter")]
        message = f"A filter does not parse. Check the givens {filters}." if filters else message
    if found.get("unit") not in {each.url for each in program.units.values()}:
        return replace(program.locate(unit.url, message), remedy=remedy)
    place = found["line"], found["column"]
    return replace(program.locate(found["unit"], message, *place), remedy=remedy)
