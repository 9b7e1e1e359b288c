"""The functions that turn Malloy files into Dagster definitions."""

import gc
import glob
import inspect
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from dagster import AssetChecksDefinition, AssetExecutionContext, AssetKey, AssetsDefinition

from dagster_malloy.definitions.load import load_project
from dagster_malloy.definitions.op import Body, OpFunction, assets_definition, default_name
from dagster_malloy.engine.options import ExecutionMode
from dagster_malloy.options import LoadOptions, with_settings
from dagster_malloy.resource import MalloyResource
from malloy_core.errors import ConfigError, worded
from malloy_core.project.files import Scope

P = ParamSpec("P")
R = TypeVar("R")


def _takes(options: Callable[P, LoadOptions]) -> Callable[[Callable[..., R]], Callable[P, R]]:
    """Give a function the parameters of the options' class, for editors and type checkers."""

    def decorate(function: Callable[..., R]) -> Callable[P, R]:
        returns = inspect.signature(function).return_annotation
        vars(function)["__signature__"] = inspect.signature(options).replace(
            return_annotation=returns
        )
        return function

    return decorate


@_takes(LoadOptions)
def load_malloy_assets(path: str | Path | None = None, **options: Any) -> AssetsDefinition:
    """Load Malloy models as one subsettable set of assets and checks.

    The defaults come from `[tool.dagster-malloy]` in the nearest pyproject.toml above the models.
    Its `database` is used if there is no `db_resource_key`.

    Args:
        path: A folder, searched recursively for `.malloy`, `.malloynb` and tagged `.sql` files,
            or one file.
            By default the project's `models`.
        project: A `MalloyProject`, in place of `path`.
        manifest_path: A manifest to read, and to rewrite when the models change.
        use_manifest_if_exists: If False, any manifest is ignored.
        config_path: `malloy-config.json`. By default the nearest at or above the models.
        execution_mode: "warehouse" builds tables; "dataframe" and "cli" hand Polars DataFrames to
            the IO manager. By default "warehouse" if there is a database.
        materialization_mode: "table" (the default) or "view", for queries with no tag of their own.
        db_resource_key: The key of the database resource, or a key for each connection name.
        target_schema: Where tables are built, created if missing. By default the connection's.
        environment: A name such as "alice", which turns each target schema `S` into `S__alice`.
            By default the variable `MALLOY_ENV`, and without it "production".
        skip_unchanged: Leave a table as it is if its SQL and inputs are proved unchanged.
        target_database: The catalog, project or attached database in which tables are built.
        grants: The roles that have each privilege on every table, as in {"select": ["bi"]}.
        resource_key: The key of the `MalloyResource`. By default "malloy".
        translator: A `MalloyTranslator`, to change keys, groups and the rest.
        include_checks: Whether checks, declared and written, are loaded. By default True.
        include_sources: Whether sources become assets. By default True.
        blocking_checks: Whether checks block unless their tags say otherwise. By default False.
        model_checks: By default a build verifies each `primary_key:` and `join_one:` that its
            table relies on. True also adds an asset check for each one, and False turns both off.
        partitions_def: The partitions of the queries tagged `partition_by`.
        select: Globs on paths from the folder, such as "marts/*": the files to load.
        exclude: Globs for the files to leave out.
        name: The op's name, under which its run config goes. By default made from the folder's.
        io_manager_key: The IO manager of the DataFrames.
        backfill_policy: How a backfill is divided into runs.
        retry_policy: How a failed step is tried again.
        op_tags: The op's tags.
        pool: The op's concurrency pool.

    Example:
        marts = load_malloy_assets("models", db_resource_key="duckdb", target_schema="marts")
    """
    return load_assets(LoadOptions(**with_settings(path, options)))


@_takes(LoadOptions)
def malloy_assets(
    path: str | Path | None = None, **options: Any
) -> Callable[[Callable[..., Any]], AssetsDefinition]:
    """Like `load_malloy_assets`, but the decorated function is the op's body.

    It takes the context first, then any resources, and optionally a `config` that is a
    `MalloyRunConfig` or a subclass of it.

    Args:
        path, **options: As for `load_malloy_assets`.

    Example:
        @malloy_assets(path="models", db_resource_key="duckdb")
        def models(context, malloy: MalloyResource):
            yield from malloy.materialize(context)
    """
    return lambda body: load_assets(
        LoadOptions(**with_settings(path, options)), body, body.__name__, by_position=False
    )


def build_malloy_asset_checks(
    file_path: str | Path,
    target_asset_key: AssetKey | str | Sequence[str],
    *,
    execution_mode: ExecutionMode | None = None,
    db_resource_key: str | dict[str, str] | None = None,
    blocking: bool | None = None,
    **options: Any,
) -> Sequence[AssetChecksDefinition]:
    """Attach every check query of one file to an asset, which need not be Malloy's.

    Args:
        file_path: The file that holds the checks.
        target_asset_key: The asset. The checks run after it.
        execution_mode, db_resource_key: As for `load_malloy_assets`.
        blocking: Whether a failure stops what is downstream of the asset. By default the
            project's `blocking_checks`, or False.
        **options: Others of `load_malloy_assets`, such as `target_schema` and `resource_key`.

    Example:
        checks = build_malloy_asset_checks("checks/orders.malloy", "orders", db_resource_key="db")
    """
    scope = Scope.of(file_path)
    if not scope.only:
        raise ConfigError(f"{file_path} is a folder. Give the file that holds the checks.")
    key = (
        AssetKey.from_user_string(target_asset_key)
        if isinstance(target_asset_key, str)
        else AssetKey.from_coercible(target_asset_key)
    )
    # The folder is the project, so that the stored queries of the files beside it are read.
    given = {"select": glob.escape(scope.only), "exclude": (), "name": "", "include_checks": True}
    given |= {"execution_mode": execution_mode, "db_resource_key": db_resource_key, **options}
    if blocking is not None:
        given["blocking_checks"] = blocking
    settings = LoadOptions(**with_settings(scope.root, given))
    load = load_project(settings, checks_on=tuple(key.path))
    if not load.check_specs:
        raise ConfigError(
            f"{file_path} has no check. Name a query check_…, or tag it #(dagster) check."
        )
    name = settings.name or default_name(load)
    checks = assets_definition(OpFunction(load, name, _materialize, by_position=True))
    return [cast(AssetChecksDefinition, checks)]


def _materialize(context: AssetExecutionContext, malloy: object) -> Iterator[Any]:
    if not isinstance(malloy, MalloyResource):
        raise ConfigError(
            f"`resource_key` must name a MalloyResource, not a {type(malloy).__name__}."
        )
    return malloy.materialize(context)


def load_assets(
    options: LoadOptions, body: Body = _materialize, name: str = "", *, by_position: bool = True
) -> AssetsDefinition:
    """Return the assets and checks that the options describe, as one op. See `OpFunction`."""
    # A load makes many objects and keeps them all, so collecting meanwhile would be wasted.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with worded(options.wording):
            load = load_project(options)
        name = options.name or name or default_name(load)
        return assets_definition(OpFunction(load, name, body, by_position=by_position))
    finally:
        if was_collecting:
            gc.enable()
