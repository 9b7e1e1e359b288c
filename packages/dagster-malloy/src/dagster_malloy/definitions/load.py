"""One load of a project: the engine's graph, with Dagster's specs and resource keys."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from dagster import AssetCheckSpec, AssetSpec, BetaWarning, PartitionsDefinition, PreviewWarning
from msgspec import Struct

from dagster_malloy.definitions.partitions import require_partitions_agree
from dagster_malloy.definitions.specs import TranslatedNaming
from dagster_malloy.engine.graph.builder import build_graph
from dagster_malloy.engine.graph.seeds import stored_into
from dagster_malloy.engine.models import Check, Key, ModelGraph
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.options import LoadOptions
from dagster_malloy.run_config import merged
from malloy_core.errors import ConfigError, ModelError, Problem, Remedy
from malloy_core.project.graph import closure_of

if TYPE_CHECKING:
    from dagster_malloy.engine.plan import Selection


class Load(Struct, frozen=True, eq=False):
    options: LoadOptions
    graph: ModelGraph
    specs: Mapping[Key, AssetSpec]
    check_specs: Mapping[Check, AssetCheckSpec]
    resource_keys: Mapping[str, str]
    """The key of the database resource, by connection name."""
    checks_on: Key | None = None

    def databases(self, resources: Mapping[str, object]) -> dict[str, object]:
        """Return the resource or the settings of each connection, given the resources by key."""
        found = {name: resources[key] for name, key in self.resource_keys.items()}
        return self.graph.given_databases() | found

    def partitions_of(self, selection: "Selection") -> dict[PartitionsDefinition[str], Key]:
        """Return the partitions of these models and checks, each with an asset that has them."""
        found = [(self.specs[key].partitions_def, key) for key in selection.models]
        found += [(self.check_specs[check].partitions_def, check.key) for check in selection.checks]
        return {definition: key for definition, key in found if definition is not None}

    def run_options(self, settings: RunOptions) -> RunOptions:
        """Return a `MalloyResource`'s settings as they apply to this load."""
        return replace(
            settings,
            execution_mode=_mode(self, settings.execution_mode),
            givens=merged(settings.givens),
            standing_givens=merged(settings.givens),
            wording=self.options.wording,
        )


def load_project(options: LoadOptions, checks_on: Key | None = None) -> Load:
    """Return the assets and checks of a load; with `checks_on`, only checks, all on that asset."""
    with warnings.catch_warnings():
        # Code references and partitioned checks are our choice, which the user cannot act on.
        warnings.simplefilter("ignore", BetaWarning)
        warnings.simplefilter("ignore", PreviewWarning)
        naming = TranslatedNaming(options)
        graph = build_graph(naming, checks_on)
        specs = naming.asset_specs(graph)
        check_specs = {check: naming.check_spec(check) for check in graph.checks}
    load = Load(options, graph, specs, check_specs, _resource_keys(options, graph), checks_on)
    if problems := list(_output_clashes(load)):
        raise ModelError(problems)
    require_partitions_agree(options, graph, specs)
    return load


def _mode(load: Load, wanted: str) -> str:
    options = load.options
    if options.execution_mode is None and wanted != "auto":
        if (wanted == "warehouse") == options.builds_tables:
            return wanted
        loaded = "tables" if options.builds_tables else "DataFrames"
        raise ConfigError(
            f'MalloyResource has execution_mode="{wanted}", but these assets were loaded as '
            f'{loaded}. Add execution_mode="{wanted}" to load_malloy_assets, or remove it from '
            "the resource."
        )
    return "warehouse" if options.builds_tables else options.execution_mode or "auto"


def _output_clashes(load: Load) -> Iterator[Problem]:
    """Dagster joins a key's parts with `__` to name its output, so two keys can meet there."""
    own = load.graph.own
    outputs = [(spec.key.to_python_identifier(), own[key].node) for key, spec in load.specs.items()]
    outputs += [(spec.get_python_identifier(), c.node) for c, spec in load.check_specs.items()]
    first = dict(reversed(outputs))
    for name, node in outputs:
        if first[name] is not node:
            yield Problem(
                f'Dagster would call both {first[name].place} and {node.place} "{name}". '
                "Rename one of them."
            )


def _resource_keys(options: LoadOptions, graph: ModelGraph) -> dict[str, str]:
    checked = (node for check in graph.checks for node in check.nodes)
    nodes = closure_of([*(model.node for model in graph.own.values()), *checked])
    places = {
        name: node.place
        for node in nodes
        for name in (*node.definition.connections, stored_into(graph.project, options, node))
        if name and name not in graph.embedded
    }
    if isinstance(options.db_resource_key, str) and len(places) > 1:
        used = ", ".join(f'"{name}" ({place})' for name, place in places.items())
        raise ConfigError(
            f"The models use several connections: {used}.", remedy=Remedy.DATABASE_FOR_EACH
        )
    keys = {name: key for name in places if (key := options.resource_key_for(name))}
    for name, key in keys.items():
        if not key.isidentifier() or key == options.resource_key:
            raise ConfigError(
                f'"{key}" cannot be the key of the database resource for the connection "{name}" '
                f"({places[name]}).",
                remedy=Remedy.DATABASE_FOR_EACH,
            )
    return keys
