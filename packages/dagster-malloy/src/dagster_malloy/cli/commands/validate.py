"""Compile everything against the live schemas, and build nothing.

No table of ours has to exist: a query is checked against what the current code would build. So are
the columns that tags name.

examples:
  dagster-malloy validate
  dagster-malloy validate --assets revenue
  dagster-malloy validate models --database postgresql://localhost/shop
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from functools import partial

from dagster_malloy.cli import flags
from dagster_malloy.cli.output import terminal
from dagster_malloy.cli.output.report import conclude, follow, follow_tasks, listed, status
from dagster_malloy.cli.projects.opening import open_project
from dagster_malloy.engine.asset_graph import AssetGraph, downstream
from dagster_malloy.engine.building.dry_run import DryRun
from dagster_malloy.engine.models import Key, ModelGraph
from dagster_malloy.engine.plan import Selection
from dagster_malloy.engine.progress import Event, Finished, counted
from dagster_malloy.engine.results import Failure
from dagster_malloy.engine.steps import Steps
from dagster_malloy.engine.targets import Foreseen
from malloy_core.errors import MalloyError, ModelError, Wording, with_remedy
from malloy_core.project.graph import Node, in_order


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_project(parser, "--assets")


def run(arguments: argparse.Namespace) -> int:
    began = time.monotonic()
    faults: list[str] = []
    unadopted: list[str] = []
    unknown: list[str] = []
    foreseen: dict[Key, Foreseen] = {}

    def record(wording: Wording, event: Event) -> None:
        if isinstance(event, Finished):
            faults.extend(_messages(event.outcome.failures, wording))

    with open_project(arguments) as project:
        assets, steps = project.assets, Steps(project.assets)
        chosen = assets.select(arguments.assets)
        checks = [check for check in assets.checks if check.key in chosen]
        # The columns of what is upstream come from its code, so that is validated too.
        needed = [*chosen, *(key for check in checks for key in check.needs)]
        models = assets.models.keys() & in_order(needed, assets.parents)
        for graph, step in steps.of(Selection(models, checks)):
            with project.run(load := project.load_of(graph)) as engine:
                tasks = follow(engine.plan(step))
                dry_run = DryRun(engine.context, step.checks, foreseen)
                events = engine.scheduler.schedule(tasks, dry_run.work)
                follow_tasks(tasks, events, steps.note, partial(record, load.options.wording))
            unadopted += (model.label for model in dry_run.unadopted)
            unknown += dry_run.unknown
        for load in project.loads if arguments.assets is None else ():
            if nodes := list(_other_definitions(load.graph, assets, steps)):
                with project.run(load) as engine:
                    follow(engine.plan(Selection.everything(load.graph)))
                    dry_run = DryRun(engine.context, (), foreseen)
                    for failures in follow(engine.scheduler.each(dry_run.definition, nodes)):
                        faults += _messages(failures, load.options.wording)
                unknown += dry_run.unknown
    if unadopted:
        terminal.say(
            ("Note: ", "bold yellow"),
            f"{counted(len(unadopted), 'table')} that dagster-malloy did not create would be "
            f"replaced, by {listed(sorted(unadopted))}. `build` leaves them alone until you pass "
            "it --adopt, with their names or a glob such as '*'.",
        )
    for note in unknown:
        terminal.say(("Note: ", "bold yellow"), note)
    # A fault in what several definitions share is met by each, and has one place.
    for fault in dict.fromkeys(faults):
        terminal.error(fault)
    if steps.not_run:
        causes = {"a fault upstream comes first": faults, "something upstream is unknown": unknown}
        why = ", or ".join(cause for cause, found in causes.items() if found)
        status("Skipped", listed(steps.not_run), why)
    valid = f"{counted(len(models), 'asset')} and {counted(len(checks), 'check')} are valid."
    if unknown:
        valid = f"Found no fault, but only a build can judge {counted(len(unknown), 'definition')}."
    found = f"Found {counted(len(set(faults)), 'fault')}."
    return conclude(began, found if faults else valid, failed=bool(faults))


def _other_definitions(graph: ModelGraph, assets: AssetGraph, steps: Steps) -> Iterator[Node]:
    """Yield those that are no assets, such as `run:` statements, unless they read a broken one."""
    checks = {check.node for check in graph.checks}
    broken = downstream(steps.stopped, graph.models, assets.parents)
    for node in graph.project.nodes():
        if (
            graph.project.scope.selects(node.file)
            and node.definition.kind in ("source", "query", "view", "run")
            and not (node.id in graph.by_node or node in checks or node.definition.options.check)
            and broken.isdisjoint(_assets_beneath(graph, node))
        ):
            yield node


def _assets_beneath(graph: ModelGraph, node: Node) -> Iterator[Key]:
    for each in node.closure():
        if model := graph.by_node.get(each.id):
            yield model.key
        for read in each.definition.tables:
            yield graph.table_key(graph.lineage.table(read.connection, read.path))


def _messages(failures: Sequence[Failure], wording: Wording) -> Iterator[str]:
    for failure in failures:
        node, error = failure.node, failure.error
        assert isinstance(error, MalloyError)
        if isinstance(error, ModelError):
            yield from (ModelError([problem]).explain(wording) for problem in error.problems)
        else:
            message = with_remedy(error.args[0], error.remedy, wording, error.assets)
            yield str(ModelError([node.problem(f'"{node.title}": {message}')]))
