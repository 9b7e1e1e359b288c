"""One run of the engine: from a selection to its events."""

from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from dagster_malloy.engine.building.claims.proofs import proofs_of
from dagster_malloy.engine.building.forecast import forecast
from dagster_malloy.engine.building.models import materialize
from dagster_malloy.engine.building.ownership import require_target_schema
from dagster_malloy.engine.building.wanted import Request
from dagster_malloy.engine.checks.audit import Audit
from dagster_malloy.engine.checks.guards import Guards
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.environments.changes import Changes, find_changes
from dagster_malloy.engine.environments.passed_checks import record, results_that_stand, verdicts
from dagster_malloy.engine.environments.reads import EnvironmentResolver
from dagster_malloy.engine.graph.imports import computed_nodes
from dagster_malloy.engine.hidden_edges import external_tables, hidden_edges
from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.models import Check, Key, Model, ModelGraph, key_text
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.plan import Planner, Selection, Task
from dagster_malloy.engine.progress import Event, Finished, Note, Waiting
from dagster_malloy.engine.querying.connections import Connections
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.results import Failure, Outcome
from dagster_malloy.engine.scheduler import Scheduler
from dagster_malloy.engine.targets import Foreseen, Resolver
from dagster_malloy.engine.unsafe_imports import refuse_unsafe_imports
from malloy_core.config import load_config
from malloy_core.errors import ConfigError, MalloyError, ModelError, Problem, suggestion
from malloy_core.planner.queries import Planning, planning_of
from malloy_core.project.graph import Node, closure_of

if TYPE_CHECKING:
    from dagster_malloy.engine.environments.diff import TableDiff

T = TypeVar("T")


class Run:
    """The connections, compiler and threads of one run. Use it in a `with` block.

    Args:
        graph: The models and checks.
        databases: By connection name, a database's settings or its Dagster resource.
        options: The options of the run.
        other_loads: The other graphs of the code location, whose tables and checks it respects.
        foreseen: The tables that earlier runs of `forecast` would have written. It adds its own.

    Example:
        with Run(graph, {"duckdb": DuckDBSettings("shop.duckdb")}, RunOptions()) as run:
            for event in run.execute(Selection.everything(graph)):
                print(*log_lines(event), sep="\\n")
    """

    def __init__(
        self,
        graph: ModelGraph,
        databases: Mapping[str, object],
        options: RunOptions,
        other_loads: Sequence[ModelGraph] = (),
        foreseen: dict[Key, Foreseen] | None = None,
    ) -> None:
        self._foreseen = {} if foreseen is None else foreseen
        self._loads, self._options = [graph, *other_loads], options
        self._graphs = {check: load for load in self._loads for check in load.checks}
        self._adopted = _listed(graph, "adopt", options.adopt, takes_globs=True)
        self._discarded = _listed(graph, "discard_history", options.discard_history)
        # The loader's config, if it was given one, is the one that the graph describes.
        config = graph.config
        if options.config_path and not graph.options.config_path:
            config = load_config(graph.project.scope.root, options.config_path)
        self._environment = graph.options.environment or ""
        # Another load's checks may run here, and in an environment its queries are compiled.
        databases = {**_under_other_names(graph, databases, other_loads), **databases}
        self._stack = ExitStack()
        self._connections = self._stack.enter_context(closing(Connections(databases, config)))
        self._runners: dict[ModelGraph, QueryRunner] = {}
        self._forget_tables()
        threads = options.threads if self._connections.allows_threads() else 1
        self.scheduler = Scheduler(threads, self.cancel)
        self._connections.on_wait = lambda key, why: self.scheduler.report(Waiting(key or "", why))
        self.hidden_reads: Sequence[ModelRead] = ()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        with self._stack:
            self.scheduler.__exit__(kind)

    def cancel(self) -> None:
        """Stop every thread's statement."""
        self._connections.cancel()
        for runner in list(self._runners.values()):
            runner.cancel()

    def execute(self, selection: Selection) -> Generator[Event]:
        """Plan the selection and carry it out."""
        yield from self.carry_out((yield from self.plan(selection)))

    def plan(self, selection: Selection) -> Generator[Event, None, list[Task]]:
        """Return the tasks of a selection. It asks the databases, and so may report a wait."""
        nodes = closure_of(self.context.graph.own[key].node for key in selection.models)
        if unused := sorted({name for node in nodes for name in node.definition.options.unused}):
            yield Note(f"Unused, since only Malloy Publisher acts on them: #@ {', '.join(unused)}.")
        if self._discarded and not (self._options.full_refresh or self._options.since):
            yield Note("discard_history has no effect without full_refresh or since.")
        return (yield from self.scheduler.call(lambda: self._plan(selection)))

    def carry_out(self, tasks: Sequence[Task]) -> Generator[Event]:
        """Run the tasks. A failure skips what depends on it, and the rest goes on."""
        passed: dict[Check, bool] = {}
        for event in self.scheduler.schedule(tasks, self._work):
            if isinstance(event, Finished):
                passed |= results_that_stand(event)
            yield event
        notes = yield from self.scheduler.each(
            partial(record, self.context), verdicts(self.context, passed)
        )
        yield from map(Note, filter(None, notes))

    def forecast(self, tasks: Sequence[Task]) -> Generator[Event]:
        """Decide on each task's table as `carry_out` would, and write nothing. No check runs."""

        def work(task: Task) -> Outcome:
            model, request = task.model, self._request(task)
            decision = forecast(self.context, model, request, self._foreseen) if model else None
            stops = bool(decision and decision.action in ("refuse", "unknown"))
            return Outcome(decision=decision, stops_downstream=stops)

        return self.scheduler.schedule(tasks, work)

    def changes(self, selection: Selection) -> Generator[Event, None, Changes]:
        """Return the part of a selection that differs from what is stored."""

        def find() -> Changes:
            self.resolve_names(selection)
            return find_changes(self.context, selection, self.hidden_reads)

        return self.scheduler.call(find)

    def diff(
        self, keys: Collection[Key], samples: int = 5
    ) -> Generator[Event, None, list["TableDiff"]]:
        """Compare these assets' tables with production's, or in production with their queries."""
        from dagster_malloy.engine.environments.diff import diff_table, models_to_compare

        def find() -> list[Model]:
            self.resolve_names(Selection(self.context.graph.own.keys() & keys, ()))
            return models_to_compare(self.context, keys)

        models = yield from self.scheduler.call(find)
        return (yield from self.scheduler.each(partial(diff_table, self.context, samples), models))

    def call(self, function: Callable[[], T]) -> Generator[Event, None, T]:
        """Run a function that uses the databases, so that it can be cancelled and report waits."""
        return self.scheduler.call(function)

    def _forget_tables(self) -> None:
        """Start with nothing known of the tables, since other runs may have built some."""
        self._contexts: dict[ModelGraph, Context] = {}
        self._in_environment: dict[ModelGraph, EnvironmentResolver] = {}
        self.context = self._context(self._loads[0])
        for load in self._loads if self._environment else ():
            self._context(load)

    def _context(self, graph: ModelGraph) -> Context:
        if not (runner := self._runners.get(graph)):
            planning = partial(_planning, graph)
            runner = QueryRunner(graph.project, self._connections, self._options, planning)
            self._runners[graph] = self._stack.enter_context(closing(runner))
        if graph not in self._contexts:
            loads, foreseen = self._loads, self._foreseen
            if name := self._environment:
                resolver: Resolver = EnvironmentResolver(
                    graph, loads, runner, foreseen, name, self._in_environment
                )
            else:
                resolver = Resolver(graph, loads, self._connections, foreseen)
            self._contexts[graph] = Context(
                graph, self._options, runner, resolver, self._context, proofs_of
            )
        return self._contexts[graph]

    def resolve_names(self, selection: Selection) -> None:
        """Read the selection's files, open its databases, and ask them what its names mean."""
        context, graph = self.context, self.context.graph
        roots = [graph.own[key].node for key in selection.models]
        roots += [node for check in selection.checks for node in check.nodes]
        _require_unchanged(context, [node.file for node in closure_of(roots)])
        if self._options.execution_mode != "cli":
            self._connections.open_in_order({name for root in roots for name in root.connections})
            tables = external_tables(graph, selection.models, selection.checks)
            self.hidden_reads = context.resolver.inputs.behind_all(tables)
        queries = computed_nodes(graph.own[key] for key in sorted(selection.models))
        refuse_unsafe_imports(context, queries, self._loads[1:])

    def _plan(self, selection: Selection) -> list[Task]:
        self._forget_tables()
        context, graph = self.context, self.context.graph
        self.resolve_names(selection)
        require_target_schema(context, set(selection.models) - self._adopted, self._loads[1:])
        edges = hidden_edges(graph, self.hidden_reads)
        guards = Guards(context, self._graphs).of(selection.models)
        tasks = Planner(context.resolver, selection, self._graphs, edges, guards).tasks()
        for load in {self._graphs[check] for task in tasks for check in task.checks}:
            self._context(load)
        return tasks

    def _work(self, task: Task) -> Outcome:
        self._connections.label({"asset": key_text(task.key), "run_id": self._options.run_id})
        audit = Audit(task.model, [(c, self._contexts[self._graphs[c]]) for c in task.checks])
        result, failures = None, []
        try:
            if task.model:
                result = materialize(self.context, task.model, audit, self._request(task))
            else:
                audit.run()
        except Exception as error:  # The front end raises it once the other tasks have ended.
            if isinstance(error, MalloyError):
                error.assets = error.assets or [key_text(task.key)]
            node = task.model.node if task.model else task.checks[0].node
            failures.append(Failure(node, task.label, error))
        self.context.findings.passed.update(each.check for each in audit.results if each.passed)
        stops = bool(failures) or any(each.blocked for each in audit.results)
        return Outcome(result, tuple(audit.results), (*audit.failures, *failures), stops)

    def _request(self, task: Task) -> Request:
        return Request(task.key in self._adopted, task.key in self._discarded, task.reason)


def _under_other_names(
    graph: ModelGraph, databases: Mapping[str, object], loads: Sequence[ModelGraph]
) -> dict[str, object]:
    """Return the run's databases by the names that other loads have for them."""
    ours = {graph.database_of(name): database for name, database in databases.items()}
    return {
        name: ours[load.database_of(name)]
        for load in loads
        for name in {name for node in load.project.nodes() for name in node.connections}
        if load.database_of(name) in ours
    }


def _require_unchanged(context: Context, files: Sequence[str]) -> None:
    """Read every file that the run needs, so that it builds from one state of them."""
    problems: list[Problem] = []
    for file in dict.fromkeys(files):
        try:
            context.runner.compiler.text(file)
        except ModelError as error:
            problems += error.problems
    if problems:
        raise ModelError(problems)


def _listed(
    graph: ModelGraph, option: str, patterns: Sequence[str], takes_globs: bool = False
) -> set[Key]:
    """Return the models whose table, `schema.table` or key is one of these names or globs."""
    known: dict[str, list[Key]] = {}
    for model in graph.own.values() if patterns else ():
        if model.target:
            for name in {model.target.name, str(model.target), model.label}:
                known.setdefault(name, []).append(model.key)
    found: set[Key] = set()
    for pattern in patterns:
        listed = f'{option} lists "{pattern}", which'
        if len(known.get(pattern, ())) > 1:
            raise ConfigError(f"{listed} several assets build. Give the asset key.")
        matches = [name for name in known if takes_globs and fnmatchcase(name, pattern)]
        if not (names := [pattern] if pattern in known else matches):
            hint = suggestion(pattern, known) + " It takes no globs." * (not takes_globs)
            raise ConfigError(f"{listed} no asset builds.{hint}")
        found.update(key for name in names for key in known[name])
    return found


def _planning(graph: ModelGraph, node: Node, linked: Iterable[Node]) -> Planning:
    model = graph.by_node.get(node.id)
    return planning_of(node, linked, model.role if model else "", graph.options.model_checks)
