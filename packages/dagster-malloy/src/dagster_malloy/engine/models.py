"""A project's assets and checks, as frozen values. Specs and runs are made from them."""

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec import Struct

from dagster_malloy.engine.lineage import Lineage, Table, Upstream
from dagster_malloy.engine.options import GraphOptions, serving
from dagster_malloy.engine.rollup_edges import RollupEdges
from dagster_malloy.engine.rules import Freshness, PrimaryKey, Rule, Unique
from dagster_malloy_warehouses.relations import Target
from malloy_core.cache import digest
from malloy_core.config import Config
from malloy_core.project.graph import Node, in_order
from malloy_core.project.loader import Project
from malloy_core.project.manifest import Options

Key = tuple[str, ...]
"""The parts of an asset key."""
Role = Literal["source", "table", "view", "dataframe", "dashboard", "notebook"]
"""What materializing a model makes. A persisted source makes a table."""


def key_text(key: Key) -> str:
    """Return a key as people write it."""
    return "/".join(key)


@dataclass(frozen=True, eq=False, slots=True)
class Model:
    """A definition that is an asset."""

    node: Node
    role: Role
    key: Key
    description: str = ""
    target: Target | None = None
    """Its table or view in production. A run asks the `Resolver` instead."""
    reads: tuple[Key, ...] = ()
    """The assets and tables that its text reads directly. What it starts from comes first."""
    tables: tuple[Table, ...] = ()
    """The tables among `reads` that no model of the graph is known to build."""
    deps: tuple[Key, ...] = ()
    """Its edges in the asset graph."""
    rollups: tuple[Key, ...] = ()
    """The rollups that it may read in place of a source. It waits for them, and can do without."""

    @property
    def label(self) -> str:
        return key_text(self.key)

    @property
    def tags(self) -> Options:
        return self.node.definition.options

    @property
    def is_rollup(self) -> bool:
        return self.node.definition.kind == "rollup"

    @property
    def is_partitioned(self) -> bool:
        return bool(self.tags.partition_by)

    @property
    def needs(self) -> list[Key]:
        """What a run finishes first. A partitioned asset may depend on its earlier partitions."""
        keys = dict.fromkeys((*self.reads, *self.deps, *self.rollups))
        return [key for key in keys if not (key == self.key and self.is_partitioned)]


class Check(Struct, frozen=True, eq=False):
    """A check, and the asset that it attaches to."""

    node: Node
    """The check query, or the source or query that declares the check."""
    name: str
    key: Key
    """The key of its asset."""
    model: Model | None
    """Its asset, if that is a model of the graph."""
    blocks: bool
    needs: tuple[Key, ...] = ()
    """What it reads besides its asset."""
    tables: tuple[Table, ...] = ()
    """The tables that it reads directly and no model of the graph is known to build."""
    description: str = ""
    rule: Rule | None = None
    """What a declared check asks. None for a check query."""
    referenced: Node | None = None
    """The source or query that a `references` tag names, or the query of an assertion."""
    start: Key | None = None
    """What a check query starts from, if it guards a later asset instead."""

    @property
    def title(self) -> str:
        """What a message calls it."""
        return self.name if self.rule else self.node.title

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The definitions that it is compiled from."""
        return (self.node, self.referenced) if self.referenced else (self.node,)

    @property
    def severity(self) -> Literal["warn", "error"]:
        """The worst that a failure can be."""
        if isinstance(self.rule, Freshness) and not self.rule.error:
            return "warn"
        return self.node.definition.options.severity

    @property
    def covers_table(self) -> bool:
        """Whether it sees all of a partitioned table, and not just the run's partitions."""
        is_tagged = self.node.definition.options.scope == "table"
        return (
            is_tagged or bool(self.start) or isinstance(self.rule, Unique | PrimaryKey | Freshness)
        )

    def partitioned_by(self, graph: "ModelGraph") -> Model | None:
        """Return the model of which it sees only the run's partitions, if that has any."""
        if self.start and self.node.definition.options.scope != "table":
            return graph.models.get(self.start)
        return None if self.covers_table else self.model

    @property
    def fingerprint(self) -> str:
        """Changes when the check is edited, or what it reads. It is the same in every checkout."""
        versions = [node.version for node in self.nodes]
        effect = self.blocks, self.severity, self.covers_table
        return digest(self.name, repr(self.rule), versions, effect)[:16]


@dataclass(frozen=True, eq=False)
class ModelGraph:
    """The models and checks of one load."""

    project: Project
    options: GraphOptions
    config: Config
    lineage: Lineage
    models: Mapping[Key, Model]
    """Upstream first. It includes the models of imported files, which another load builds."""
    by_node: Mapping[str, Model]
    """The same, by the id of their definitions."""
    own: Mapping[Key, Model]
    """The models of the selected files."""
    checks: tuple[Check, ...]
    table_key: Callable[[Upstream], Key]
    """Returns the key of the asset that builds or loads a table, or that of a model or a dep."""
    embedded: frozenset[str]
    """The DuckDB connections that only compute seeds. A run is given no database for them."""
    rollup_edges: RollupEdges

    @property
    def givens(self) -> set[str]:
        """The names of the givens that the models declare."""
        return {node.name for node in self.project.nodes() if node.definition.kind == "given"}

    def beneath_sources(self, key: Key) -> Key:
        """Return the stored model or table that a source starts from. Any other key stays."""
        while (model := self.models.get(key)) and model.role == "source" and model.reads:
            key = model.reads[0]
        return key

    def given_databases(self) -> dict[str, object]:
        """Return by connection name the databases of `--database`, or of the project's settings."""
        given = self.options.given_databases
        used = {name for node in self.project.nodes() for name in node.connections} if given else ()
        found = {name: serving(given, name, self.config) for name in used}
        return {name: each for name, each in found.items() if each and name not in self.embedded}

    def database_of(self, connection: str | None) -> str:
        """Return what is equal for two connections, of any graphs, to one database."""
        return self.lineage.place(connection or "").identity

    def computed_from(self, keys: Iterable[Key]) -> Iterator[Model]:
        """Yield these models, and all beneath them whose rows they compute or get from a view."""

        def below(model: Model) -> Iterator[Model]:
            read = (self.models.get(key) for key in model.reads)
            return (each for each in read if each and each.role != "table")

        return in_order((self.models[key] for key in keys if key in self.models), below)


def definition_name(node: Node) -> str:
    """Return how a mark names a definition."""
    return f"{node.file}:{node.title}"


def definition_identity(graph: ModelGraph, node: Node) -> tuple[Path, str]:
    """Return what is equal for one definition in the graphs of two loads."""
    file = Path(os.path.normpath(graph.project.scope.root / node.file))
    return file, f"{node.definition.kind}:{node.title}"


def rows_identity(graph: ModelGraph, node: Node) -> Hashable:
    """Return what is equal for one definition in two loads, if they use the same database."""
    return graph.database_of(node.connection), definition_identity(graph, node)


def environment_schema(schema: str, environment: str | None) -> str:
    """Return the schema that stands for one of production's in an environment."""
    return f"{schema}__{environment}" if environment else schema
