"""Records in the tables' marks which checks have passed, so that `--changed` can run the others.

A mark keeps its list for as long as the table's code stays the same, so a run writes only where a
check is new, edited, or has another result than before. It writes after the check, so a killed run
leaves checks to be run again. A new or edited table is published with those that its rows passed.
"""

from collections.abc import Iterator, Mapping

import msgspec

from dagster_malloy.engine.checks.hashes import check_hash
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Check, Key, Model
from dagster_malloy.engine.progress import Finished
from dagster_malloy_warehouses.build.mark import Mark, change_mark, is_foreign
from malloy_core.errors import DatabaseError

FAILED = "!"
"""What comes before the hash of a check that failed."""


def tables_by_asset(context: Context) -> dict[Key, Model]:
    """Return, for each asset, the table of this load whose mark holds its checks.

    A source has no table. It uses the one that it starts from, or the first that is built from it.
    """
    graph, found = context.graph, {}
    for key, model in graph.own.items():
        if model.target:
            found[key] = model
        elif model.role == "source" and model.reads and model.reads[0] in found:
            found[key] = found[model.reads[0]]
    for model in (each for each in graph.own.values() if each.target):
        for key in context.resolver.read_through(model):
            read = graph.models.get(key)
            if not read or read.role == "source":
                found.setdefault(key, model)
    return found


class Verdicts(msgspec.Struct):
    """What one run found out about the checks of one table, by their hashes."""

    table: Model
    known: set[str] = msgspec.field(default_factory=set)
    passed: set[str] = msgspec.field(default_factory=set)
    failed: set[str] = msgspec.field(default_factory=set)

    def applied(self, mark: Mark) -> Mark:
        """Return the mark with these results. If it changes, removed checks go too."""
        ran = self.passed | self.failed
        checks = {each for each in mark.checks if each.removeprefix(FAILED) not in ran}
        checks |= self.passed | {FAILED + each for each in self.failed}
        if checks == set(mark.checks):
            return mark
        known = (each for each in checks if each.removeprefix(FAILED) in self.known)
        return msgspec.structs.replace(mark, checks=tuple(sorted(known)))


def results_that_stand(event: Finished) -> dict[Check, bool]:
    """Return whether each check passed. To pass on rows that were held back proves nothing."""
    stands = bool(event.outcome.result or not event.task.model)
    return {r.check: r.passed for r in event.outcome.checks if stands or not r.passed}


def verdicts(context: Context, passed: Mapping[Check, bool]) -> Iterator[Verdicts]:
    """Group the results of a run's checks by the table that records them."""
    tables = tables_by_asset(context) if passed else {}
    found: dict[Model, Verdicts] = {}
    for check in context.graph.checks:
        if model := tables.get(check.key):
            each, code = found.setdefault(model, Verdicts(model)), check_hash(context, check)
            each.known.add(code)
            if check in passed:
                (each.passed if passed[check] else each.failed).add(code)
    return (each for each in found.values() if each.passed or each.failed)


def record(context: Context, results: Verdicts) -> str | None:
    """Update a table's mark, if this run may write it. Returns a line for the log if that fails."""
    resolver, model = context.resolver, results.table
    try:
        target, adapter = resolver.written_to(model), resolver.adapter_of(model)
        seen = resolver.mark_at(model, target)
        if not (seen and seen.owner) or is_foreign(seen, resolver.owner(model)):
            return None
        if results.applied(seen) != seen and resolver.read_from(model) == target:
            change_mark(adapter, target, seen, results.applied)
    except DatabaseError as error:
        cause = str(error).partition("\n")[0]
        return f"Could not note the results of the checks in the mark of {model.label}: {cause}"
    return None
