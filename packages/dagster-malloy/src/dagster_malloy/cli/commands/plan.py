"""Say what `build` would do to each table and why, and write nothing.

It takes the flags of `build`. The exit code is 1 if a build would be refused. No check is run.

examples:
  dagster-malloy plan --changed --env alice
  dagster-malloy plan --full-refresh --assets orders
  dagster-malloy plan models --database shop.duckdb --format json
"""

import argparse
import json
from collections import Counter
from collections.abc import Sequence

from dagster_malloy.cli import flags
from dagster_malloy.cli.building import ProjectBuild
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.output.report import follow_tasks
from dagster_malloy.cli.projects.loads import OpenProject
from dagster_malloy.cli.projects.opening import open_project
from dagster_malloy.engine.asset_graph import downstream
from dagster_malloy.engine.models import key_text
from dagster_malloy.engine.plan import Task
from dagster_malloy.engine.progress import Event, Finished
from dagster_malloy.engine.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_project(parser, *flags.FOR_BUILDS)
    parser.add_argument("--format", choices=["text", "json"], default="text", help="default: text")
    parser.set_defaults(watch=False)


def run(arguments: argparse.Namespace) -> int:
    with open_project(arguments, creates=True) as project:
        return _Plan(project, arguments).run()


class _Plan(ProjectBuild):
    """A build that decides on each table, and then goes no further."""

    def __init__(self, project: OpenProject, flags: argparse.Namespace) -> None:
        super().__init__(project, flags)
        self._decided: dict[str, tuple[str, str]] = {}
        """The action and the reason, by asset."""
        self._rollups: dict[str, str] = {}

    def _skip(self, names: Sequence[str], reason: str) -> None:
        self._decided |= dict.fromkeys(names, ("skip", f"skip: {reason}"))

    def _carry_out(self, run: Run, tasks: Sequence[Task]) -> None:
        def record(event: Event) -> None:
            if isinstance(event, Finished) and (decision := event.outcome.decision):
                error, wording = decision.error, run.context.options.wording
                reason = f"refuse: {error.explain(wording)}" if error else decision.reason
                self._decided[event.task.label] = decision.action, reason
                self._rollups[event.task.label] = decision.rollup

        follow_tasks(tasks, run.forecast(tasks), self._steps.note, record)

    def _explain_not_run(self) -> None:
        models, names = self._assets.models, self._steps.not_run
        actions = {key: self._decided.get(model.label, ("",))[0] for key, model in models.items()}
        if "unknown" in actions.values():
            unknown = "unknown", "unknown: it depends on something upstream that is unknown"
            tables = {model.label for model in models.values() if model.target}
            self._decided |= dict.fromkeys(tables.intersection(names), unknown)
            refused = [key for key, action in actions.items() if action == "refuse"]
            held = {key_text(key) for key in downstream(refused, models, self._assets.parents)}
            names = [name for name in names if name in held]
        self._skip(names, "something upstream is refused")

    def _finish(self) -> int:
        self._explain_not_run()
        rows = []
        for key, model in self._assets.models.items():
            action, reason = self._decided.get(model.label, ("skip", "skip: it has not changed"))
            if action in ("refuse", "unknown") or (model.target and key in self._selected):
                rows.append({"asset": model.label, "action": action, "reason": reason})
                if rollup := self._rollups.get(model.label):
                    rows[-1]["rollup"] = rollup
        counts = Counter(row["action"] for row in rows)
        if self._flags.format == "json":
            print(json.dumps(rows, indent=2, ensure_ascii=False))
        else:
            for row in rows:
                print(f"{row['asset']}: {row['reason']}".replace("\n", "\n  "))
                if "rollup" in row:
                    print(f"  Rollup: {row['rollup']}.")
            totals = ", ".join(f"{action} {count:,}" for action, count in counts.items())
            terminal.result(("Plan: ", "bold"), f"{totals or 'there is no table to build'}.")
        return int("refuse" in counts)
