"""One `build` of a project: what to leave out, and a run of the engine for each step."""

import argparse
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from dagster_malloy.cli.flags import UsageError
from dagster_malloy.cli.output.report import BuildReport, follow, follow_tasks, listed, status
from dagster_malloy.cli.projects.loads import OpenLoad, OpenProject
from dagster_malloy.engine.asset_graph import AssetGraph, downstream
from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.models import Key, Model, key_text
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.plan import Selection, Task
from dagster_malloy.engine.run import Run
from dagster_malloy.engine.steps import Steps
from malloy_core.errors import ConfigError, Remedy
from malloy_core.project.graph import in_order


class ProjectBuild:
    """Builds the selected assets of every load, and reports on it. It takes `flags.FOR_BUILDS`."""

    def __init__(self, project: OpenProject, flags: argparse.Namespace) -> None:
        self._project, self._assets, self._flags = project, project.assets, flags
        self._steps = Steps(project.assets)
        self._report = BuildReport(self._steps)
        self._selected = project.assets.select(flags.assets)
        self._adopted = set(_adopted(project.assets, flags.adopt or ()))
        if flags.since and (flags.changed or flags.full_refresh):
            other = "--changed" if flags.changed else "--full-refresh"
            raise UsageError(f"--since recomputes a part of each table, so leave out {other}.")
        exact = filter(_is_exact, flags.assets or () if flags.full_refresh or flags.since else ())
        tables = (_tables(project.assets, name, "--assets") for name in exact)
        self._named = {keys[0] for keys in tables if len(keys) == 1}
        """The tables that `--assets` names one by one, which may lose their history."""
        self._absent: set[Key] = set()
        """The tables that this build leaves out, and that no earlier build has made."""

    def run(self) -> int:
        """Return the exit code."""
        left_out = self._leave_out()
        models = (self._selected & self._assets.models.keys()) - left_out
        checks = [
            check
            for check in self._assets.checks
            if check.key in self._selected
            and (self._flags.partition or not (check.model and check.model.is_partitioned))
        ]
        self._name_other_assets(models)
        for load in self._project.loads:
            _require_lasting_databases(load, models)
        try:
            for graph, step in self._steps.of(Selection(models, checks)):
                load = self._project.load_of(graph)
                with self._project.run(load, self._options(load, step)) as run:
                    self._run_step(run, self._with_inputs(run, step, left_out))
        finally:
            self._report.show_faults()  # After Ctrl-C too.
        return self._finish()

    def _finish(self) -> int:
        self._skip(self._steps.not_run, "something upstream failed")
        unchanged = "Nothing has changed." if self._flags.changed else "There was nothing to build."
        return self._report.finish(unchanged)

    def _leave_out(self) -> set[Key]:
        """Name the selected models that this command cannot build, and return them."""
        models = [model for key, model in self._assets.models.items() if key in self._selected]
        if self._flags.partition and not any(model.is_partitioned for model in models):
            raise ConfigError("--partition is given, but no selected asset is partitioned.")
        left_out: set[Key] = set()
        names: dict[str, list[str]] = {}
        for load in self._project.loads:
            own = (model for key, model in load.graph.own.items() if key in self._selected)
            reasons = {model: why for model in own if (why := self._obstacle(load, model))}
            left_out.update(model.key for model in reasons)
            for model in self._due(load, reasons):
                names.setdefault(reasons[model], []).append(model.label)
        for reason, labels in names.items():
            self._skip(labels, reason)
        return left_out

    def _skip(self, names: Sequence[str], reason: str) -> None:
        if names:
            status("Skipped", listed(names), reason)

    def _due(self, load: OpenLoad, models: Collection[Model]) -> Collection[Model]:
        """Return those of the models that the command would build, if it could."""
        if not self._flags.changed:
            return models
        if not (stored := [model for model in models if model.target]):
            return ()
        selection = Selection(self._selected & load.graph.own.keys(), ())
        with self._project.run(load) as run:
            changed = follow(run.changes(selection)).selection.reasons
        return [model for model in stored if model.key in changed]

    def _obstacle(self, load: OpenLoad, model: Model) -> str | None:
        if model.role == "dataframe":
            return "a DataFrame goes to an IO manager, which only a Dagster run has"
        if model.is_partitioned and not self._flags.partition:
            where = "" if load.for_partitions else " in the Dagster project"
            return f"partitioned, so it needs --partition{where}"
        watches_production = self._flags.watch and not load.graph.options.environment
        if watches_production and strategy_of(model).keeps_history:
            return "--watch builds no snapshot in production, since its history is kept for good"
        return None

    def _name_other_assets(self, models: Collection[Key]) -> None:
        """Name the assets that are not Malloy's and were asked for, or lie between models."""
        others, parents = self._assets.others, self._assets.parents
        upstream = [key for key in in_order(models, parents) if key in others]
        between = downstream(models, upstream, parents)
        asked = self._selected if self._flags.assets else ()
        if names := [key_text(key) for key in others if key in between or key in asked]:
            status("Skipped", listed(names), "not Malloy, so only a Dagster run builds it")

    def _run_step(self, run: Run, step: Selection) -> None:
        if self._flags.changed:
            changes = follow(run.changes(step))
            same = (
                self._assets.models[k] for k in step.models if k not in changes.selection.reasons
            )
            why = "--changed goes by the table, so leave it out to build more partitions"
            self._skip([model.label for model in same if model.is_partitioned], why)
            self._steps.unaffected.update(changes.unaffected)
            step = changes.selection
        tasks = follow(run.plan(step))
        self._steps.require_order(run.hidden_reads)
        self._carry_out(run, tasks)

    def _carry_out(self, run: Run, tasks: Sequence[Task]) -> None:
        record = partial(self._report.record, run.context.options.wording)
        follow_tasks(tasks, run.carry_out(tasks), self._steps.note, record)

    def _options(self, load: OpenLoad, step: Selection) -> RunOptions:
        options = replace(
            load.options,
            full_refresh=self._flags.full_refresh,
            since=self._flags.since,
            discard_history=[key_text(key) for key in step.models if key in self._named],
            adopt=[key_text(key) for key in step.models if key in self._adopted],
            previews=False,
        )
        if load.for_partitions and self._flags.partition:
            return load.for_partitions(options, step, self._flags.partition)
        return options

    def _with_inputs(self, run: Run, step: Selection, left_out: Collection[Key]) -> Selection:
        """Leave out, too, what reads a table that is left out and has never been built."""
        models, mark = run.context.graph.models, run.context.resolver.mark
        if skipped := [models[key] for key in left_out if key in models and models[key].target]:
            self._absent |= follow(run.call(lambda: {m.key for m in skipped if not mark(m)}))
        step, names = self._steps.without(step, self._absent)
        self._skip(names, "it needs a skipped table that does not exist yet")
        return step


def _is_exact(pattern: str) -> bool:
    return set(pattern).isdisjoint("*?[+")


def _tables(assets: AssetGraph, pattern: str, flag: str) -> list[Key]:
    named = assets.select([pattern], flag)
    return [key for key, model in assets.models.items() if key in named and model.target]


def _adopted(assets: AssetGraph, patterns: Sequence[str]) -> Iterator[Key]:
    for pattern in patterns:
        keys, start = _tables(assets, pattern, "--adopt"), f'--adopt names "{pattern}", which'
        if not keys:
            raise ConfigError(f"{start} is no table that an asset builds.")
        if len(keys) > 1 and _is_exact(pattern):
            raise ConfigError(f"{start} several assets build. Give the key.")
        yield from keys


def _require_lasting_databases(load: OpenLoad, selected: Collection[Key]) -> None:
    config = load.graph.config
    for key, model in load.graph.own.items():
        connection = model.node.connection or ""
        if not (model.target and key in selected) or connection in load.databases:
            continue
        if config.database(connection) != "duckdb":
            continue
        # Its `setupSQL` may attach a database, and make that the default.
        place = config.setting(connection, "databasePath") or ":memory:"
        if str(place).startswith(":memory:") and not config.setting(connection, "setupSQL"):
            raise ConfigError(
                f'The connection "{connection}" is a DuckDB in memory, so its tables would be '
                "gone when this command ends.",
                remedy=Remedy.DATABASE,
            )
