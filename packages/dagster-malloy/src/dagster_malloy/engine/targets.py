"""The one place that decides where a model is stored, and which table a reader gets."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from msgspec import Struct, structs

from dagster_malloy.engine.inputs import InputFinder, ModelRead
from dagster_malloy.engine.models import (
    Key,
    Model,
    ModelGraph,
    definition_identity,
    definition_name,
    environment_schema,
)
from dagster_malloy.engine.querying.connections import Connections
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.mark import (
    Mark,
    Owner,
    as_recorded,
    locate_project,
    parse_mark,
    place_of,
    read_mark,
)
from dagster_malloy_warehouses.build.strategies.snapshot import current_rows, period_of
from dagster_malloy_warehouses.relations import Target
from dagster_malloy_warehouses.syntax import RESULT
from malloy_core.compile.types import Column
from malloy_core.errors import MissingTableError, Remedy
from malloy_core.project.graph import Node, in_order
from malloy_core.project.manifest import TableRead


class Choice(Struct, frozen=True):
    """The table that the readers of a stored model get."""

    target: Target
    in_environment: bool = False
    build_first: tuple[str, ...] = ()
    """If no table was built from the current code, the assets to build, upstream first."""
    fault: str = ""
    """Why it must not be read, if `build_first` is not empty."""


class Foreseen(Struct, frozen=True):
    """A table as a run would leave it, for `plan` and `validate`, which write nothing."""

    rows: str
    """SQL for a table with its columns."""
    mark: Mark | None = None
    has_its_rows: bool = False
    """The run would leave the stored rows as they are, and `rows` has them."""
    columns: tuple[Column, ...] = ()
    """Those of its query's result, unless the table is known to keep the columns that it has."""


class Resolver:
    """Answers, for one run in production, which table each model is written to and read from."""

    environment = ""

    def __init__(
        self,
        graph: ModelGraph,
        loads: Sequence[ModelGraph],
        connections: Connections,
        foreseen: Mapping[Key, Foreseen],
    ) -> None:
        """`loads` are all those of the code location. Readers get `foreseen` tables, if any."""
        self.graph, self.loads, self.connections = graph, loads, connections
        self.inputs, self.foreseen = InputFinder(graph, loads, connections), foreseen
        self._marks: dict[tuple[str, Target], Mark | None] = {}
        self._published: set[tuple[str, Target]] = set()
        self._builders: dict[tuple[Path, str], list[tuple[ModelGraph, Model]]] = {}
        for other in loads if len(graph.own) < len(graph.models) else ():
            for model in other.own.values() if other is not graph else ():
                identity = definition_identity(other, model.node)
                self._builders.setdefault(identity, []).append((other, model))

    def adapter_of(self, model: Model) -> Adapter:
        """Return this thread's adapter for the database that stores a model."""
        return self.connections.adapter(model.node.connection or "")

    def built_elsewhere(self, model: Model) -> tuple[ModelGraph, Model] | None:
        """Return the load that builds an imported model, and the model as that load has it."""
        if model.key in self.graph.own or not self._builders:
            return None
        builders = self._builders.get(definition_identity(self.graph, model.node), [])
        builders = [each for each in builders if each[1].key == model.key] or builders
        return builders[0] if len(builders) == 1 else None

    def production(self, model: Model) -> Target | None:
        """Return a model's table or view in production, whichever load builds it."""
        elsewhere = self.built_elsewhere(model)
        return (elsewhere[1] if elsewhere else model).target

    def is_stored(self, model: Model) -> bool:
        """Tell whether readers of a model get a table or view, rather than compute its rows."""
        return self.production(model) is not None

    def stored_inputs(self, model: Model) -> list[Model]:
        """Return the stored models that a model's text reads, directly or through sources."""
        found = filter(None, map(self.graph.models.get, self.read_through(model)))
        return list(filter(self.is_stored, found))

    def read_through(self, model: Model) -> Iterator[Key]:
        """Yield what a model's text reads, down to the stored models and the external tables."""

        def below(key: Key) -> Sequence[Key]:
            each = self.graph.models.get(key)
            return each.reads if each and not self.is_stored(each) else ()

        return in_order(model.reads, below)

    def written_to(self, model: Model) -> Target:
        """Return the table or view that a build of the model publishes."""
        target = self.production(model)
        assert target is not None
        if not self.environment:
            return target
        schema = target.schema or self.adapter_of(model).schema_of(target)
        return replace(target, schema=environment_schema(schema, self.environment))

    def owner(self, model: Model) -> Owner:
        """Return who builds the model, as its table's mark records it."""
        owner = structs.replace(self.load_owner, definition=definition_name(model.node))
        if not (model.target and model.target.database):
            return owner
        return as_recorded(self.adapter_of(model), model.target, owner)

    @cached_property
    def load_owner(self) -> Owner:
        """What the marks of all this load's tables share."""
        root, schema = self.graph.project.scope.root, self.graph.options.target_schema
        project, folder, packaged = locate_project(root)
        return Owner(
            project,
            folder,
            "",
            schema,
            packaged,
            environment=self.environment,
            place=place_of(root),
        )

    def choice(self, model: Model) -> Choice:
        """Return the table that readers of a stored model get, and where it is."""
        return Choice(self.written_to(model))

    def choice_of(self, read: ModelRead) -> Choice:
        """Return the table that a read gets, whichever load builds it."""
        target = self.production(read.builder) or read.builder.target
        assert target is not None
        return Choice(target)

    def read_from(self, model: Model) -> Target | None:
        """Return the table that readers of a model get, or None if they compute its rows."""
        return self.choice(model).target if self.is_stored(model) else None

    def relation(self, model: Model) -> str:
        """Return, as SQL, the table that readers of a stored model get. It must exist."""
        if foreseen := self._foreseen(model):
            return foreseen.rows
        choice, node = self.choice(model), model.node
        if choice.fault:
            raise MissingTableError(choice.fault)
        relation = self.adapter_of(model).relation(choice.target)
        if (node.connection or "", choice.target) in self._published:
            return relation
        try:
            self.connections.describe_table(node.connection or "", relation)
        except MissingTableError:
            elsewhere = "" if model.target else ", and give this load the database that has it"
            raise MissingTableError(
                f'The table "{choice.target}", where "{node.title}" ({node.place}) is stored, does '
                f'not exist. Materialize "{model.label}" first{elsewhere}.',
                remedy=Remedy.SAME_SCHEMA if model.target and not model.target.schema else None,
            ) from None
        return relation

    def _foreseen(self, model: Model) -> Foreseen | None:
        elsewhere = self.foreseen and self.built_elsewhere(model)
        return self.foreseen.get((elsewhere[1] if elsewhere else model).key)

    def current_rows(self, model: Model, staged: str | None = None) -> str:
        """Return, as SQL, what a query on a stored model sees: of a snapshot, the current rows."""
        relation, tags = staged or self.relation(model), model.tags
        period: tuple[str, ...] = (
            (tags.valid_from, tags.valid_to) if tags.materialize == "snapshot" else ()
        )
        # Until its next build, a table is what its mark says, whatever the tags have become.
        if not staged and (mark := self.mark(model)):
            period = period_of(mark)
        if not period:
            return relation
        connections, connection = self.connections, model.node.connection or ""
        columns = connections.describe_query(connection, f"SELECT * FROM {relation} AS {RESULT}")
        return current_rows(connections.adapter(connection), relation, columns, *period)

    def mark(self, model: Model) -> Mark | None:
        """Return the mark of the table that readers of a model get."""
        if foreseen := self._foreseen(model):
            return foreseen.mark
        return self.mark_at(model, self.read_from(model))

    def mark_of(self, read: ModelRead) -> Mark | None:
        """Return the mark of the table that a read gets, whichever load builds it."""
        builder = read.builder
        if builder.key in self.graph.models:
            return self.mark(self.graph.models[builder.key])
        if foreseen := self.foreseen.get(builder.key):
            return foreseen.mark
        return self.mark_in(read.connection, builder.target) if builder.target else None

    def mark_at(self, model: Model, target: Target | None) -> Mark | None:
        """Return the mark of a model's table in the environment or in production."""
        return self.mark_in(model.node.connection or "", target) if target else None

    def mark_in(self, connection: str, target: Target) -> Mark | None:
        """Return the mark of any table."""
        if (connection, target) not in self._marks:
            adapter = self.connections.adapter(connection)
            self._marks[connection, target] = read_mark(adapter, target)
        return self._marks[connection, target]

    def by_database(self, models: Iterable[Model]) -> dict[tuple[str, str | None], set[Target]]:
        """Return the models' tables, in production and here, by connection and database."""
        found: dict[tuple[str, str | None], set[Target]] = {}
        for model in models:
            connection, target = model.node.connection or "", self.production(model)
            if target and self.connections.is_reachable(connection):
                targets = found.setdefault((connection, target.database), set())
                targets |= {target, self.written_to(model)}
        return found

    def read_marks(self, models: Iterable[Model]) -> None:
        """Read the marks of these models' tables, with one listing for each database."""
        for (connection, database), targets in self.by_database(models).items():
            adapter = self.connections.adapter(connection)
            listed = adapter.relations(database, set(map(adapter.schema_of, targets)))
            comments = {adapter.table_key(target): found.comment for target, found in listed}
            for target in targets:
                comment = comments.get(adapter.table_key(target), "")
                self._marks[connection, target] = parse_mark(comment)

    def published(self, model: Model, mark: Mark | None) -> None:
        """Note that this run has just built a model."""
        table = model.node.connection or "", self.written_to(model)
        self._marks[table] = mark
        self._published.add(table)

    def redirect(self, read: TableRead) -> str | None:
        """Return the table, as SQL, to read in place of one that a model's text names."""
        table = self.graph.lineage.table(read.connection, read.path)
        found = self.inputs.behind(table) if self.foreseen else ()
        foreseen = (self.foreseen.get(each.builder.key) for each in found if each.is_direct)
        return next((each.rows for each in foreseen if each), None)

    def choices(self, reads: Iterable[ModelRead]) -> dict[str, Choice]:
        """Return the tables that an environment chose for these reads, by their assets' labels."""
        return {}

    def require_redirected(self, reads: Iterable[ModelRead]) -> None:
        """Refuse the reads that would give production's rows in place of an environment's."""

    def builder(self, connection: str, path: str) -> Model | None:
        """Return the model that builds a table which a model's text names, if one does."""
        key = self.graph.table_key(self.graph.lineage.table(connection, path))
        model = self.graph.models.get(self.inputs.aliases.get(key, key))
        return model if model and model.target else None


@dataclass(frozen=True)
class StoredTables:
    """Tells the compiler which definitions to read from a table, rather than compute again."""

    resolver: Resolver
    instead: Mapping[Key, str] = field(default_factory=dict)
    """Rows to read in place of a whole published table: staged ones, or one partition."""
    computed: Collection[str] = ()
    """The ids of stored definitions that are to be computed all the same."""

    def __contains__(self, node: Node) -> bool:
        model = None if node.id in self.computed else self.resolver.graph.by_node.get(node.id)
        return bool(model and (model.key in self.instead or self.resolver.is_stored(model)))

    def __getitem__(self, node: Node) -> str:
        model = self.resolver.graph.by_node[node.id]
        if not self.resolver.is_stored(model):
            return self.instead[model.key]
        return self.resolver.current_rows(model, self.instead.get(model.key))

    def get(self, read: TableRead) -> str | None:
        resolver = self.resolver
        builder = self.instead and resolver.builder(read.connection, read.path)
        if builder and builder.key in self.instead:
            return self.instead[builder.key]
        return resolver.redirect(read)
