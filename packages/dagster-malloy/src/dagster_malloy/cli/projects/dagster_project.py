"""Opens a Dagster project's own loads and resources, without starting a run."""

import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import dagster as dg

from dagster_malloy import dagster_internals
from dagster_malloy.cli.projects.loads import OpenLoad, OpenProject
from dagster_malloy.cli.wording import PER_RUN
from dagster_malloy.definitions.code_location import require_own_tables
from dagster_malloy.definitions.load import Load, load_project
from dagster_malloy.definitions.op import OpFunction
from dagster_malloy.definitions.partitions import partition_keys, with_partitions
from dagster_malloy.engine.models import Key, key_text
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.plan import Selection
from dagster_malloy.resource import MalloyResource
from malloy_core.errors import ConfigError, MalloyError, worded


@contextmanager
def open_dagster_project(
    file: str | None, module: str | None, root: Path | None
) -> Iterator[OpenProject]:
    """Yield the loads of a file or a module. `root` is the folder of its `dg` project, if any."""
    with ExitStack() as stack:
        if root:
            stack.callback(os.chdir, Path.cwd())
            os.chdir(root)
        on_terminate = signal.getsignal(signal.SIGTERM)
        with _explained():
            found: dict[Load, dg.AssetsDefinition] = {}
            others: dict[Key, list[Key]] = {}
            for assets in _assets(file, module):
                if function := OpFunction.of(assets.node_def):
                    found[function.load] = assets
                    continue
                for spec in assets.specs:
                    others[tuple(spec.key.path)] = [tuple(d.asset_key.path) for d in spec.deps]
            if not found:
                raise ConfigError(f"{file or module} loads no Malloy models.")
            loads = [
                _opened(load, stack.enter_context(_resources(load, assets.resource_defs)))
                # Dagster lists them in no fixed order, which would vary the steps.
                for load, assets in sorted(found.items(), key=lambda x: sorted(x[0].graph.own))
            ]
        # Dagster gives SIGTERM the handler of Ctrl-C, which a job in the background ignores.
        if signal.getsignal(signal.SIGTERM) is not on_terminate:
            signal.signal(signal.SIGTERM, on_terminate)
        for load in found:
            require_own_tables(load, [each for each in found if each is not load], load.graph.own)
        yield OpenProject(loads, others)


def _assets(file: str | None, module: str | None) -> list[dg.AssetsDefinition]:
    folder = Path.cwd()
    if file and not Path(file).is_file():
        raise ConfigError(f"The file {file} does not exist.")
    if not file and (folder / "src" / str(module).partition(".")[0]).is_dir():
        folder /= "src"
    return dagster_internals.load_location(str(file or module), str(folder), is_file=bool(file))


@contextmanager
def _explained() -> Iterator[None]:
    """Report our own error, or Dagster's message, without the traceback around it."""
    try:
        yield
    except Exception as error:
        chain: list[BaseException] = [error]
        while cause := chain[-1].__cause__:
            chain.append(cause)
        if ours := next((each for each in chain if isinstance(each, MalloyError)), None):
            raise ConfigError(str(ours)) from error
        if isinstance(chain[-1], dg.DagsterError):
            raise ConfigError("\n".join(map(str, chain))) from error
        raise


@contextmanager
def _resources(load: Load, known: Mapping[str, dg.ResourceDefinition]) -> Iterator[dict[str, Any]]:
    """Start only the load's databases and its `MalloyResource`, whatever else its op takes."""
    malloy = (
        key
        for key, definition in known.items()
        if issubclass(dagster_internals.resource_class(definition), MalloyResource)
    )
    keys = {*load.resource_keys.values(), *malloy} | ({load.options.resource_key} & set(known))
    needed = dagster_internals.with_dependencies(keys, known)
    with dg.build_resources({key: known[key] for key in needed}) as resources:
        started = dagster_internals.resources_by_key(resources)
        yield {key: started[key] for key in keys}


def _opened(load: Load, resources: Mapping[str, Any]) -> OpenLoad:
    candidates = [resources.get(load.options.resource_key), *resources.values(), MalloyResource()]
    malloy = next(each for each in candidates if isinstance(each, MalloyResource))
    wording = {**load.options.wording, **PER_RUN}
    options = replace(load.run_options(malloy._options()), wording=wording)

    def reload() -> OpenLoad:
        with worded(wording):
            return _opened(load_project(load.options, load.checks_on), resources)

    def for_partitions(options: RunOptions, step: Selection, text: str) -> RunOptions:
        if not (found := load.partitions_of(step)):
            return options
        definition, *others = found
        if others:
            names = " and ".join(map(key_text, found.values()))
            raise ConfigError(f"{names} have different partitions. Choose with --assets.")
        # Only dynamic partitions need the instance, which keeps their keys.
        home = os.environ.get("DAGSTER_HOME")
        opened = dg.DagsterInstance.get if home else dg.DagsterInstance.ephemeral
        with _explained(), opened() as instance:
            keys = partition_keys(definition, text, instance)
            return with_partitions(options, definition, keys, instance)

    return OpenLoad(load.graph, load.databases(resources), options, reload, for_partitions)
