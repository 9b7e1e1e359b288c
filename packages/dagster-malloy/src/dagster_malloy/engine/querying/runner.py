"""Compiles any definition, whether its connection has an adapter or goes through malloy-cli."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from dagster_malloy.engine.models import Model
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.querying.connections import Connections
from dagster_malloy.engine.querying.declared_keys import Evidence
from dagster_malloy.engine.querying.malloy_cli import CliRunner
from malloy_core.compile.bindings import Stored
from malloy_core.compile.claims import Claim
from malloy_core.compile.compiler import NOTHING_STORED, Compiler
from malloy_core.compile.files.data_files import DataFiles
from malloy_core.compile.givens import ANY_PARTITION, Givens
from malloy_core.compile.types import CompiledQuery, Field
from malloy_core.compile.warm import WarmCompiler
from malloy_core.planner.queries import Policy, planning_of
from malloy_core.planner.rollups.stored import Rollup
from malloy_core.project.graph import Node
from malloy_core.project.loader import Project


class QueryRunner:
    """The compiler of one project, for one run or call. Threads may share it."""

    def __init__(
        self,
        project: Project,
        connections: Connections,
        options: RunOptions,
        planning: Policy = planning_of,
    ) -> None:
        folder = Path(options.project_dir).expanduser().absolute() if options.project_dir else None
        data_files = DataFiles(project.scope.root, connections.config, folder)
        self.connections = connections
        self.compiler = (WarmCompiler if options.asks else Compiler)(
            project,
            connections,
            data_files,
            # Other models get their column lineage from `Compiler.uses`.
            lambda node: (
                options.traces_columns and (node.definition.kind == "source" or self.uses_cli(node))
            ),
            # malloy-cli writes its own SQL.
            lambda node, linked: None if self.uses_cli(node) else planning(node, linked),
        )
        self.givens = Givens(options.givens)
        self._options = options
        self._cli = CliRunner(options.cli_path, self.compiler, connections)

    def close(self) -> None:
        self.compiler.close()
        self._cli.close()

    def cancel(self) -> None:
        """Stop malloy-cli, if it is running."""
        self._cli.cancel()

    def uses_cli(self, node: Node) -> bool:
        mode = self._options.execution_mode
        reachable = self.connections.is_reachable(node.origin or "")
        return mode == "cli" or (mode == "auto" and not reachable)

    def any_partition(self, model: Model) -> Givens:
        """Return the givens to compile a model with, where its partition makes no difference."""
        return (
            replace(self.givens, partition=ANY_PARTITION) if model.is_partitioned else self.givens
        )

    def cli_sql(self, node: Node) -> str:
        """Return malloy-cli's SQL for a definition, with every query beneath it written out."""
        return self._cli.sql(node, NOTHING_STORED, self.givens)

    def query(
        self,
        node: Node,
        stored: Stored = NOTHING_STORED,
        givens: Givens | None = None,
        *,
        ad_hoc: bool = False,
        evidence: Evidence | None = None,
        rollups: tuple[Rollup, ...] = (),
    ) -> BoundQuery:
        """Compile a definition, with the run's givens unless others are passed.

        `ad_hoc` says that it is about to run outside a table's build. The keys that its plan relies
        on are then confirmed here, which may read rows.
        """
        if self.uses_cli(node):
            return self._cli.query(node, stored, givens or self.givens)

        evidence = evidence or Evidence()

        def confirm(claims: Sequence[Claim], own: CompiledQuery) -> bool:
            adapter = self.connections.adapter(own.connection)
            return evidence.confirms(adapter, claims, own.sql)

        givens = givens or self.givens
        query = self.compiler.compile(
            node, stored, givens, confirm=confirm if ad_hoc else None, rollups=rollups
        )
        if types := node.definition.options.column_types:
            query = structs.replace(query, column_types=types)
        adapter = self.connections.adapter(query.connection)
        query = evidence.fastest(adapter, query) if ad_hoc else query
        return BoundQuery(adapter, query, query.sql)

    def fields(
        self, source: Node, stored: Stored, givens: Givens | None = None
    ) -> tuple[Field, ...]:
        """Compile a source against the live tables, and return its fields if we can see them."""
        if self.uses_cli(source):
            return self._cli.fields(source, givens or self.givens)
        return self.compiler.describe(source, stored, givens or self.givens).fields
