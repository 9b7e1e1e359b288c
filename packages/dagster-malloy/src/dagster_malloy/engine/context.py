"""What the tasks of one run share about one graph."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from dagster_malloy.engine.models import Check, Key, Model, ModelGraph
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.querying.declared_keys import Evidence, Proof
from dagster_malloy.engine.querying.memo import Memo
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.rollups.offers import Offers
from dagster_malloy.engine.targets import Resolver, StoredTables
from malloy_core.compile.claims import Claim
from malloy_core.compile.givens import Givens
from malloy_core.compile.types import CompiledQuery
from malloy_core.errors import MalloyError
from malloy_core.project.graph import Node


class Findings(Memo):
    """What a run has found out."""

    def __init__(self) -> None:
        super().__init__()
        self.built: set[Key] = set()
        """The tables that the run builds."""
        self.passed: set[Check] = set()


@dataclass(frozen=True, eq=False)
class Context:
    graph: ModelGraph
    options: RunOptions
    runner: QueryRunner
    resolver: Resolver
    of_load: Callable[[ModelGraph], "Context"]
    """Gives the run's context for another graph of the code location."""
    proofs: Callable[["Context", Claim], Iterable[Proof]]
    findings: Findings = field(default_factory=Findings)

    @property
    def evidence(self) -> Evidence:
        """What the run knows of the keys of its stored tables."""
        return Evidence(partial(self.proofs, self), self.findings)

    @property
    def offers(self) -> Offers:
        """What the run knows of the rollups."""
        offers = partial(Offers, self.resolver, self.runner, self.options.max_age)
        return self.findings.once((Offers, self.resolver), offers)

    def query(
        self,
        node: Node,
        instead: Mapping[Key, str] | None = None,
        givens: Givens | None = None,
        *,
        ad_hoc: bool = False,
        reads_rollups: bool = True,
    ) -> BoundQuery:
        """Compile a definition to read the stored tables, or these rows in place of some."""
        resolver = self.resolver
        if self.runner.uses_cli(node):
            _refuse_stored_upstream(resolver, node)
        # What is known of a published table says nothing of the rows that stand in for it.
        stored, evidence = StoredTables(resolver, instead or {}), None if instead else self.evidence
        plain = partial(self.runner.query, node, stored, givens, ad_hoc=ad_hoc, evidence=evidence)
        # A view would go on reading a rollup once that is stale, and a rollup has no staged rows.
        is_view = not ad_hoc and (model := self.graph.by_node.get(node.id)) and model.role == "view"
        if reads_rollups and not (instead or is_view) and self.graph.rollup_edges.of(node):
            query = self.offers.routed(node, givens or self.runner.givens, plain)
        else:
            query = plain()
        if resolver.environment:
            resolver.require_redirected(resolver.inputs.of(node, query.query))
        return query

    def any_partition(self, model: Model) -> CompiledQuery:
        """Compile a model for its columns or reads, which no partition changes."""
        givens = self.runner.any_partition(model)
        return self.query(model.node, givens=givens, reads_rollups=False).query


def _refuse_stored_upstream(resolver: Resolver, node: Node) -> None:
    """malloy-cli can be told neither to read a table in place of a query, nor another table."""
    for each in node.closure():
        for read in each.definition.tables if resolver.environment else ():
            for load in resolver.loads:
                if builder := load.lineage.builder(load.lineage.table(read.connection, read.path)):
                    raise MalloyError(
                        f"\"{builder.title}\" builds the table '{read.path}', and malloy-cli "
                        "cannot be redirected to an environment. Give this load that database."
                    )
        model = resolver.graph.by_node.get(each.id)
        if model and (target := resolver.production(model)):
            raise MalloyError(
                f'Another load stores "{each.title}" as "{target}", and malloy-cli would '
                f"compute it again. Read it as table('{target}'), or give this load that "
                "database."
            )
