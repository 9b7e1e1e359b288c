"""What a command works on: each load's graph, databases and options."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from msgspec import Struct

from dagster_malloy.cli.output.report import follow
from dagster_malloy.engine.asset_graph import AssetGraph
from dagster_malloy.engine.models import Key, ModelGraph
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.plan import Selection
from dagster_malloy.engine.run import Run
from dagster_malloy.engine.targets import Foreseen
from malloy_core.errors import worded

T = TypeVar("T")


class OpenLoad(Struct, frozen=True, eq=False):
    """One load, ready to run. No connection is open until a `Run` needs it."""

    graph: ModelGraph
    databases: Mapping[str, object]
    """By connection name, a database's settings or its Dagster resource."""
    options: RunOptions
    reload: Callable[[], "OpenLoad"]
    """Reads the models again."""
    for_partitions: Callable[[RunOptions, Selection, str], RunOptions] | None = None
    """Adds a step's partitions `KEY` or `A...B` to options. Only Dagster has partitions."""


class OpenProject:
    """The one load of a folder, or all the loads of a Dagster project.

    `other_assets` has the Dagster project's assets that are not Malloy's, each with its parents.
    """

    def __init__(self, loads: Sequence[OpenLoad], other_assets: Mapping[Key, Sequence[Key]]):
        self.loads = loads
        self.assets = AssetGraph([load.graph for load in loads], other_assets)
        self.foreseen: dict[Key, Foreseen] = {}
        """The tables that `plan` has supposed to be built so far."""

    def load_of(self, graph: ModelGraph) -> OpenLoad:
        return next(load for load in self.loads if load.graph is graph)

    @contextmanager
    def run(self, load: OpenLoad, options: RunOptions | None = None) -> Iterator[Run]:
        """Yield a run of one load that respects the others."""
        others = [each.graph for each in self.loads if each is not load]
        options = options or load.options
        with (
            worded(options.wording),
            Run(load.graph, load.databases, options, others, self.foreseen) as run,
        ):
            yield run

    def call(self, load: OpenLoad, function: Callable[..., T], *arguments: object) -> T:
        """Call a function of the engine with the `Context` of a load, and return its value."""
        with self.run(load) as run:
            return follow(run.call(lambda: function(run.context, *arguments)))

    def reloaded(self) -> "OpenProject":
        """Return the project with its models as they are on disk now."""
        return OpenProject([load.reload() for load in self.loads], self.assets.others)
