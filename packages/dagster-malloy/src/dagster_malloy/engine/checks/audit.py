"""Runs the checks of one task, and says what a failing one held back."""

from collections.abc import Callable, Sequence

from dagster_malloy.engine.checks.evaluation import evaluate
from dagster_malloy.engine.checks.hashes import check_hash
from dagster_malloy.engine.checks.scope import Scope
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Check, Model, key_text
from dagster_malloy.engine.progress import failing_lines, found_by
from dagster_malloy.engine.results import CheckResult, Failure
from dagster_malloy.engine.rules import JoinOne
from dagster_malloy_warehouses.build.pipeline import Staged
from malloy_core.errors import MalloyError


class Audit:
    """The checks of one task, each with the context of its own load, and their results so far."""

    def __init__(self, model: Model | None, checks: Sequence[tuple[Check, Context]]) -> None:
        self._model, self._checks = model, checks
        self.results: list[CheckResult] = []
        self.failures: list[Failure] = []

    @property
    def has_checks(self) -> bool:
        return bool(self._checks)

    def checks_join(self, definition: str, join: str) -> bool:
        """Tell whether one of the checks is on this `join_one` of the definition with this id."""
        return any((c.node.id, c.rule) == (definition, JoinOne(join)) for c, _ in self._checks)

    @property
    def reads_other_partitions(self) -> bool:
        """Whether a run of another partition can change what a check finds."""
        is_partitioned = bool(self._model and self._model.is_partitioned)
        return is_partitioned and any(check.covers_table for check, _ in self._checks)

    def run(self, staged: Staged | None = None, held_back: Callable[[], str] | None = None) -> bool:
        """Run the checks, on the model's staged rows if given. Tell whether the task may go on.

        `held_back` returns the end of the sentence "… found 5 bad rows, so".
        """
        key = self._model and self._model.key
        rows, table = ({key: staged.rows}, {key: staged.table}) if key and staged else ({}, {})
        self.results = evaluate([Scope(ctx, check, rows, table) for check, ctx in self._checks])
        self.failures = [
            Failure(each.check.node, each.check.name, each.error or _blocked(each, held_back))
            for each in self.results
            if each.error or each.blocked
        ]
        return not any(result.blocked for result in self.results)

    def passed(self) -> tuple[str, ...]:
        """Return the hashes of the checks that have passed and belong in the model's own mark."""
        passed, model = {each.check for each in self.results if each.passed}, self._model
        own = (
            check_hash(context, check)
            for check, context in self._checks
            if check in passed and model and context.graph.own.get(check.key) is model
        )
        return tuple(sorted(set(own)))

    def confirm(self, effect: str) -> bool:
        """Run the checks that cover the whole table again, on the published one."""
        again = Audit(self._model, [each for each in self._checks if each[0].covers_table])
        if not (passed := again.run(held_back=lambda: effect)):
            newer = {result.check: result for result in again.results}
            self.results = [newer.get(result.check, result) for result in self.results]
            self.failures += again.failures
        return passed


def _blocked(result: CheckResult, held_back: Callable[[], str] | None) -> MalloyError:
    check = result.check
    effect = held_back() if held_back else f"nothing was built from {key_text(check.key)}"
    headline = f"{check.name} found {found_by(result)}, so {effect}."
    return MalloyError("\n  ".join([headline, *failing_lines(result)]))
