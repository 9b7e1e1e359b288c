"""Chooses, in an environment, between its own table and production's for each read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.models import Key, Model, ModelGraph
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.targets import Choice, Foreseen, Resolver
from dagster_malloy.engine.versions.recipes import current_code, rebound_reads
from dagster_malloy_warehouses.build.mark import Mark
from malloy_core.errors import MalloyError
from malloy_core.project.graph import in_order
from malloy_core.project.manifest import TableRead

_UNREDIRECTED = {
    "view": (
        "through the view '{path}'",
        "Read {name} itself, or make that view a query of the project, tagged #(dagster) "
        "materialize=view.",
    ),
    "function": ("through a function", "Read {name} itself."),
    "text": (
        "in SQL whose tables could not be worked out",
        "Write %{{ {name} }} there. Outside a SQL block, join {name}.",
    ),
}
"""For each route that cannot be redirected, how the table is read and what to do about it."""
_OUTDATED = Mark(fingerprint="outdated")
"""For an input that no table has as the current code builds it, so that its readers differ too."""


class EnvironmentResolver(Resolver):
    """Gives readers the environment's table if it is current, or else production's.

    A table is current if a build would find no difference from its mark, given the current tables
    upstream. So an edit outdates production's table and all that was built from it.
    """

    def __init__(
        self,
        graph: ModelGraph,
        loads: Sequence[ModelGraph],
        runner: QueryRunner,
        foreseen: Mapping[Key, Foreseen],
        environment: str,
        of_load: dict[ModelGraph, "EnvironmentResolver"],
    ) -> None:
        """It adds itself to `of_load`, which must hold every load's resolver before its use."""
        super().__init__(graph, loads, runner.connections, foreseen)
        self.environment, self._runner, self._of_load = environment, runner, of_load
        of_load[graph] = self
        self._choices: dict[Key, Choice] = {}

    def published(self, model: Model, mark: Mark | None) -> None:
        super().published(model, mark)
        self._choices[model.key] = self._own(model)

    def choice(self, model: Model) -> Choice:
        if elsewhere := self.built_elsewhere(model):
            return self._of_load[elsewhere[0]].choice(elsewhere[1])
        if model.key in self.foreseen:
            return self._own(model)
        # From the bottom up, or a long chain of tables would overflow the stack.
        for each in in_order([model], self._undecided_upstream):
            if each.key not in self._choices:
                self._choices[each.key] = self._choose(each)
        return self._choices[model.key]

    def choice_of(self, read: ModelRead) -> Choice:
        if read.other_connection:
            return super().choice_of(read)
        return self._of_load[read.load].choice(read.builder)

    def _own(self, model: Model) -> Choice:
        return Choice(self.written_to(model), in_environment=True)

    def _undecided_upstream(self, model: Model) -> Iterator[Model]:
        for each in () if model.key in self._choices else self.stored_inputs(model):
            if not (self.built_elsewhere(each) or each.key in self.foreseen):
                yield each

    def _choose(self, model: Model) -> Choice:
        production = self.production(model)
        assert production is not None
        candidates = self._own(model), Choice(production)
        inputs = map(self.choice, self.stored_inputs(model))
        before = [name for each in inputs for name in each.build_first]
        build_first = (*dict.fromkeys(before), model.label)
        what, names = f'"{model.node.title}" ({model.node.place})', '", "'.join(build_first)
        fault = (
            f'Neither the environment "{self.environment}" nor production has {what} as the '
            f'current code builds it. Build "{names}" in the environment first.'
        )
        for choice in candidates:
            try:
                if self._is_current(model, choice.in_environment):
                    return choice
            except MalloyError as error:
                if not before:
                    fault = f"{what} does not compile, so its table may be outdated: {error}"
        return Choice(production, build_first=build_first, fault=fault)

    def _is_current(self, model: Model, in_environment: bool) -> bool:
        """Tell whether a model's table, in the environment or in production, is current."""
        if elsewhere := self.built_elsewhere(model):
            return self._of_load[elsewhere[0]]._is_current(elsewhere[1], in_environment)
        mark = self.mark_at(model, self.written_to(model) if in_environment else model.target)
        if not mark or mark.version == 1:  # Format 1 says nothing of a table's code.
            return bool(mark)
        query, code = current_code(self, self._runner, model)
        return not code.difference(mark) and all(
            self._of_load[read.load]._is_current(read.builder, is_there)
            for read, is_there in rebound_reads(self, query, mark)
            if read.is_direct
        )

    def mark_of(self, read: ModelRead) -> Mark | None:
        if read.other_connection:
            return super().mark_of(read)
        resolver = self._of_load[read.load]
        return _OUTDATED if resolver.choice(read.builder).fault else resolver.mark(read.builder)

    def redirect(self, read: TableRead) -> str | None:
        table = self.graph.lineage.table(read.connection, read.path)
        for each in self.inputs.behind(table):
            if each.is_direct:
                return self._of_load[each.load].relation(each.builder)
        return None

    def choices(self, reads: Iterable[ModelRead]) -> dict[str, Choice]:
        return {each.builder.label: self.choice_of(each) for each in self._reached(reads)}

    def require_redirected(self, reads: Iterable[ModelRead]) -> None:
        for read in self._reached(reads):
            choice = self.choice_of(read)
            if not read.is_direct and (choice.in_environment or choice.fault):
                words = {"path": read.table and read.table.path, "name": read.builder.node.name}
                how, remedy = (text.format_map(words) for text in _UNREDIRECTED[read.route])
                raise MalloyError(
                    f'The table of "{read.builder.label}" is read {how}, which cannot be '
                    f'redirected to the environment "{self.environment}" and would give the rows '
                    f"of production. {remedy}"
                )

    def _reached(self, reads: Iterable[ModelRead]) -> list[ModelRead]:
        """Leave out what lies beneath a view of production's whose read is redirected."""
        reads = [each for each in reads if not each.other_connection]
        redirected = {each.table for each in reads if each.route == "name"}
        return [each for each in reads if each.is_direct or each.table not in redirected]
