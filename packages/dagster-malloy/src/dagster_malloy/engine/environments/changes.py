"""Finds what `build --changed` has to build and check."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec import Struct

from dagster_malloy.engine.checks.hashes import check_hash
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.environments.passed_checks import FAILED, tables_by_asset
from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.models import Check, Key, Model
from dagster_malloy.engine.plan import Selection
from dagster_malloy.engine.versions.recipes import current_code
from dagster_malloy_warehouses.build.mark import VERSION, is_foreign
from malloy_core.errors import MalloyError
from malloy_core.project.graph import in_order


class Changes(Struct, frozen=True):
    """The part of a selection that differs from what is stored."""

    selection: Selection
    unaffected: Collection[Check] = ()
    """In an environment, the checks to run that are production's own and read only its tables."""


def find_changes(context: Context, selection: Selection, hidden: Sequence[ModelRead]) -> Changes:
    """Return the outdated tables of a selection, what is downstream, and the checks to run."""
    graph = context.graph
    context.resolver.read_marks(graph.models.values())
    finder = _Finder(context, hidden)
    chosen = set(selection.models)
    for key in in_order((key for key in graph.own if key in chosen), finder.needs):
        finder.visit(key, is_chosen=key in chosen)
    tables = tables_by_asset(context)
    checks = [check for check in selection.checks if finder.must_run(check, tables.get(check.key))]
    unaffected = {check for check in checks if finder.is_unaffected(check, tables.get(check.key))}
    reasons = finder.reasons
    return Changes(
        replace(selection, models=[*reasons], checks=checks, reasons=reasons), unaffected
    )


class _Finder:
    def __init__(self, context: Context, hidden: Sequence[ModelRead]) -> None:
        self._context, self._graph, self._resolver = context, context.graph, context.resolver
        self._hidden: dict[Key, list[ModelRead]] = {}
        for read in hidden:
            assert read.table is not None
            self._hidden.setdefault(self._graph.table_key(read.table), []).append(read)
        self.reasons: dict[Key, str] = {}
        self._beneath: dict[Key, str] = {}
        """For each key, the name of a changed table that its rows come from, if there is one."""

    def needs(self, key: Key) -> list[Key]:
        model = self._graph.models.get(key)
        hidden = (read.builder.key for read in self._hidden.get(key, ()))
        # A rollup changes no result, so nothing has to follow a change to it.
        needs = (each for each in model.needs if each not in model.rollups) if model else ()
        return [*needs, *hidden]

    def visit(self, key: Key, *, is_chosen: bool) -> None:
        """Decide on a key, after all that it needs."""
        model = self._graph.models.get(key)
        if model and self._resolver.is_stored(model):
            if is_chosen and (reason := self._reason(model)):
                self.reasons[key] = reason
                self._beneath[key] = f"it reads `{model.node.title}`, which is built again"
        elif reason := self._changed_among(self.needs(key)):
            self._beneath[key] = reason
            if is_chosen:
                self.reasons[key] = reason

    def _changed_among(self, keys: Sequence[Key]) -> str | None:
        return next((self._beneath[key] for key in keys if key in self._beneath), None)

    def _reason(self, model: Model) -> str | None:
        """Return why a table is outdated. In an environment, production's may stand in for it."""
        resolver, runner = self._resolver, self._context.runner
        targets = dict.fromkeys((resolver.written_to(model), model.target))
        marks = [mark for target in targets if (mark := resolver.mark_at(model, target))]
        if not marks:
            return "its table is missing"
        if not resolver.environment and is_foreign(marks[0], resolver.owner(model)):
            return "its table has another owner"
        try:
            query, code = current_code(resolver, runner, model)
        except MalloyError:  # Its build reports the fault, unless a changed input was the cause.
            return (
                self._changed_among(self.needs(model.key))
                or "it does not compile on the stored tables"
            )
        # Not all that its text names: a join that it does not use is no input.
        inputs = [read.builder.key for read in resolver.inputs.of(model.node, query)]
        differences = [each.reason for each in map(code.difference, marks) if each]
        own = differences[0] if len(differences) == len(marks) else None
        if not own and model.role == "view" and resolver.choice(model).fault:
            own = "it reads a table that has other code by now"
        return self._changed_among([*inputs, *self._tagged_deps(model)]) or own

    def _tagged_deps(self, model: Model) -> list[Key]:
        read = filter(None, map(self._graph.models.get, self._resolver.read_through(model)))
        models = [model, *(each for each in read if not self._resolver.is_stored(each))]
        return [tuple(dep.split("/")) for each in models for dep in each.tags.deps]

    def must_run(self, check: Check, table: Model | None) -> bool:
        """Tell whether a check is new, edited or failing, or reads a table that will change."""
        if table is None or table.key in self.reasons:
            return True
        if self.reasons.keys() & in_order([check.key, *check.needs], self._passes_through):
            return True
        mark = self._resolver.mark(table)
        return mark is None or check_hash(self._context, check) not in mark.checks

    def is_unaffected(self, check: Check, table: Model | None) -> bool:
        """Tell whether a check would have the same result without the environment's edits."""
        resolver = self._resolver
        keys = set(in_order([check.key, *check.needs], self._passes_through))
        if not resolver.environment or keys & self.reasons.keys():
            return False
        # Earlier formats do not record failures, so they cannot show a check to be new.
        mark = resolver.mark_at(table, table.target) if table else None
        code = check_hash(self._context, check)
        if mark and mark.version == VERSION and {code, FAILED + code}.isdisjoint(mark.checks):
            return False
        models = filter(resolver.is_stored, filter(None, map(self._graph.models.get, keys)))
        named = resolver.choices(read for key in keys for read in self._hidden.get(key, ()))
        choices = [*map(resolver.choice, models), *named.values()]
        return not any(each.in_environment or each.fault for each in choices)

    def _passes_through(self, key: Key) -> Sequence[Key]:
        model = self._graph.models.get(key)
        return () if model and self._resolver.is_stored(model) else self.needs(key)
