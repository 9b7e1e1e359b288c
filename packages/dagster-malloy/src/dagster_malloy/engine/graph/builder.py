"""Decides which definitions are assets, and links them into a graph."""

from collections.abc import Callable, Container, Iterable
from dataclasses import replace
from functools import cache, cached_property
from pathlib import PurePath

from dagster_malloy.engine.graph.checks import attach_checks, with_check_deps
from dagster_malloy.engine.graph.keys import asset_key, file_prefix, source_key
from dagster_malloy.engine.graph.seeds import crossed_reads, embedded_connections
from dagster_malloy.engine.graph.validation import refuse_cycles
from dagster_malloy.engine.lineage import Dep, Lineage, Place, Table, Upstream
from dagster_malloy.engine.models import Key, Model, ModelGraph, Role, key_text
from dagster_malloy.engine.options import Database, GraphOptions
from dagster_malloy.engine.rollup_edges import RollupEdges
from dagster_malloy.engine.rules import declared_rules
from dagster_malloy_warehouses.relations import Target
from malloy_core.config import Config, load_config
from malloy_core.errors import ModelError, Problem
from malloy_core.project.graph import Node
from malloy_core.project.loader import Project


class Naming:
    """Names the tables and assets of a project. A front end overrides it to rename them."""

    def __init__(self, options: GraphOptions) -> None:
        self.options = options
        self.project: Project = options.load_project()
        self.config: Config = load_config(
            self.project.scope.root, options.config_path, options.dotenv
        )
        self.project = self.project.served_by(options.offered(self.config))
        self.embedded = embedded_connections(
            self.project, options, self.config, lambda n: role_of(n, options) in ("table", "view")
        )
        self.database = cache(self._database)

    def _database(self, connection: str) -> Database:
        if connection in self.embedded:
            return Database(f"embedded {connection}", "duckdb")
        return self.options.database(connection, self.config)

    def table_name(self, model: Model) -> str:
        """Return the table of a query with no `table=` tag. The model has no edges yet."""
        return model.node.name

    def table_key(self, table: Table) -> Key:
        """Return the key of the asset that loads a table or file which no model builds."""
        return asset_key(table.name.parts)

    def translate(self, model: Model) -> Model:
        """Return the model with its final key, deps and description."""
        return model


def build_graph(naming: Naming, checks_on: Key | None = None) -> ModelGraph:
    """Return a project's graph, or refuse what could not run.

    With `checks_on`, the graph has no models of its own, and all its checks are on that asset.
    """
    project, options = naming.project, naming.options
    builder = _Builder(naming)
    problems = builder.link()
    models = {model.key: model for model in builder.by_node.values()}
    own = [] if checks_on else [k for k, m in models.items() if m.node.file in builder.selected]
    graph = ModelGraph(
        project,
        options,
        naming.config,
        builder.lineage,
        models,
        builder.by_node,
        {key: models[key] for key in own},
        (),
        builder.key_of,
        naming.embedded,
        builder.rollup_edges,
    )
    if options.builds_tables and any(node.definition.options.into for node in project.nodes()):
        selected = (node for node in project.nodes() if node.file in builder.selected)
        problems += crossed_reads(selected, graph.database_of)
    if options.include_checks:
        checks, faults = attach_checks(graph, checks_on)
        graph, problems = with_check_deps(graph, checks), problems + faults
    if problems:
        raise ModelError(problems)
    refuse_cycles(graph)
    return graph


def role_of(node: Node, options: GraphOptions) -> Role | None:
    """Return what materializing a definition makes, or None if it is not an asset."""
    item, tags = node.definition, node.definition.options
    if item.kind in ("run", "given", "type") or tags.check or tags.materialize == "none":
        return None
    if item.kind == "rollup":
        return "table" if options.builds_tables else None
    if item.kind == "notebook":
        return "notebook"
    if item.kind == "source" and not (item.persist and options.builds_tables):
        return "source" if options.include_sources else None
    if item.kind == "view" and not tags.materialize:
        return "dashboard"
    if not options.builds_tables:
        return "dataframe"
    holds_rows = item.persist or tags.partition_by or tags.refresh or tags.into
    has_layout = tags.cluster_by or tags.indexes or tags.transient
    default = "table" if holds_rows or has_layout else options.materialization_mode
    return "view" if (tags.materialize or default) == "view" else "table"


class _Builder:
    def __init__(self, naming: Naming) -> None:
        self._naming, project, options = naming, naming.project, naming.options
        self._prefix, self._table_key = cache(file_prefix), cache(naming.table_key)
        self.selected = set(filter(project.scope.selects, project.modules))
        self.by_node: dict[str, Model] = {}
        self._drafts = {
            node: self._draft(node, role)
            for file in filter(project.scope.contains, project.modules)
            for node in project.modules[file].nodes
            if (role := role_of(node, options))
        }
        self._targets = {
            node: _target(draft, options, naming.table_name)
            for node, draft in self._drafts.items()
            if draft.role in ("table", "view")
        }
        self.lineage = Lineage(project.nodes(), self._drafts, self._targets, cache(self._place))
        self.rollup_edges = RollupEdges(project.nodes(), self._targets)
        self._guarded_elsewhere = {
            source
            for node in project.nodes()
            if node.file not in self.selected
            and options.blocks(node.definition.options)
            and (
                node.definition.options.check
                or any(declared_rules(node.definition, options.model_checks))
            )
            for source in ([node] if node in self._drafts else self.lineage.upstream(node)[:1])
            if isinstance(source, Node) and self._drafts[source].role == "source"
        }
        """The sources that have a blocking check in another load."""

    def link(self) -> list[Problem]:
        """Give each model its edges and its final key. Returns the keys that two models claim."""
        problems = []
        owners: dict[Key, Node] = {}
        for node in self.lineage.in_order(self._rollups):
            model = self.by_node[node.id] = self._naming.translate(self._linked(node))
            if (first := owners.setdefault(model.key, node)) is not node:
                problems.append(
                    Problem(
                        f"{first.place} and {node.place} both have the asset key "
                        f'"{key_text(model.key)}". Rename one of them, or its file.'
                    )
                )
        return problems

    def key_of(self, upstream: Upstream) -> Key:
        if isinstance(upstream, Dep):
            return tuple(upstream.key.split("/"))
        if isinstance(upstream, Node):
            return self.by_node[upstream.id].key
        builder = self.lineage.builder(upstream)
        return self.key_of(builder) if builder else self._table_key(upstream)

    def _keys(self, upstream: Iterable[Upstream]) -> tuple[Key, ...]:
        return tuple(dict.fromkeys(map(self.key_of, upstream)))

    def _draft(self, node: Node, role: Role) -> Model:
        owner = [node.start.name] if node.start and node.definition.kind == "view" else []
        names = [] if node.definition.sql else [*owner, node.name]  # Its file has its name.
        key = asset_key([*self._prefix(node.file), *names])
        return Model(node, role, key, node.definition.doc)

    def _rollups(self, node: Node) -> list[Node]:
        """A source runs no query, and a stored view reads no rollup."""
        return [] if self._drafts[node].role in ("source", "view") else self.rollup_edges.of(node)

    def _linked(self, node: Node) -> Model:
        draft = self._drafts[node]
        key = draft.key
        direct = deps = self.lineage.upstream(node)
        if node.definition.sql and key in self._table_keys(node):
            key = (*key[:-1], f"{key[-1]}_model")
        if draft.is_partitioned or node.definition.kind == "source":
            beneath = self.lineage.upstream(node, past_sources=True)
            if draft.is_partitioned:
                # Dagster's backfills and automation stop at an unpartitioned asset. But only an
                # edge makes it wait for a source's blocking check in another load.
                deps = [*beneath, *(n for n in node.closure() if n in self._guarded_elsewhere)]
            if node.definition.kind == "source":
                key = source_key(key, self._keys(t for t in beneath if isinstance(t, Table)))
        needed = self._keys(direct)
        rollups = [each for each in self._rollups(node) if self.key_of(each) not in needed]
        return replace(
            draft,
            key=key,
            target=self._targets.get(node),
            reads=self._keys(item for item in direct if not isinstance(item, Dep)),
            tables=tuple(item for item in direct if isinstance(item, Table)),
            # A partition's run must not wait for a table that is always built whole.
            deps=self._keys(deps if draft.is_partitioned else [*deps, *rollups]),
            rollups=self._keys(rollups),
        )

    def _table_keys(self, node: Node) -> Container[Key]:
        """Return the keys that a SQL model must leave to tables, as `rates.sql` to `rates.csv`."""
        if self._naming.options.builds_tables:
            return self._external_keys
        # Any other table may be the model's own, which another load builds.
        return self._keys(each for each in self.lineage.upstream(node) if isinstance(each, Table))

    @cached_property
    def _external_keys(self) -> set[Key]:
        reads = (read for node in self._naming.project.nodes() for read in node.definition.tables)
        tables = {self.lineage.table(read.connection, read.path) for read in reads}
        return {self._table_key(table) for table in tables if not self.lineage.builder(table)}

    def _place(self, connection: str) -> Place:
        database = self._naming.database(connection)
        location = self._naming.config.location(connection)
        catalog = location.get("database")
        if catalog and database.kind == "duckdb":
            catalog = PurePath(catalog.removeprefix("md:")).stem
        return Place(database.identity, database.kind, catalog, location.get("schema"))


def _target(model: Model, options: GraphOptions, table_name: Callable[[Model], str]) -> Target:
    """Return the table or view of a model. A tag wins over the loader's options."""
    tags, is_source = model.tags, model.node.definition.kind == "source"
    name = tags.table or (model.node.name if is_source else table_name(model))
    schema, database = (
        tags.schema or options.target_schema,
        tags.database or options.target_database,
    )
    return Target(name, schema or None, database or None)
