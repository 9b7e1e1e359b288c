"""The resource that runs Malloy."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dagster import AssetExecutionContext, ConfigurableResource

from dagster_malloy.dagster_internals import initialized
from dagster_malloy.descriptions import described
from dagster_malloy.engine.options import ExecutionMode, RunOptions, require_choice
from dagster_malloy.run_config import as_config, merged
from malloy_core.errors import ConfigError, Remedy

if TYPE_CHECKING:
    import polars as pl

    from dagster_malloy.definitions.reporter import DagsterEvent
    from dagster_malloy.engine.querying.runner import QueryRunner
    from malloy_core.project.graph import Node

_CALL_WORDING = {
    Remedy.GIVENS: "Pass it in givens=, set it on MalloyResource, or declare a default.",
    Remedy.DATABASE: 'Pass its resource as database=, or use execution_mode="cli".',
}


@described
class MalloyResource(ConfigurableResource):  # type: ignore[type-arg]
    """Compiles and runs Malloy, for the assets of `load_malloy_assets` or for your own code.

    Args:
        execution_mode: "auto", "warehouse", "dataframe" or "cli". A mode given to the loader wins.
        cli_path: The command that runs malloy-cli, for the databases that have no adapter.
        config_path: `malloy-config.json`. By default the nearest at or above the models.
        project_dir: The folder that relative data files are found in.
        givens: Values for the models' givens.
        threads: How many builds may run side by side.
        preview_rows: The rows of a preview, and of a check's failing rows; 0 for none.

    Example:
        defs = dg.Definitions(assets=[marts], resources={"malloy": MalloyResource(threads=8)})
    """

    execution_mode: str = "auto"
    cli_path: str | None = None
    config_path: str | None = None
    project_dir: str | None = None
    givens: dict[str, Any] | None = None
    threads: int = 4
    preview_rows: int = 10

    def __init__(self, **settings: Any) -> None:
        # Dagster's config holds text, and takes its values before any validator has run.
        plain = {k: str(v) if isinstance(v, Path) else as_config(v) for k, v in settings.items()}
        super().__init__(**plain)
        # Dagster makes the resource again once its environment variables have their values.
        known = {k: v for k, v in settings.items() if not _has_variables(v)}
        require_choice("execution_mode", known.get("execution_mode", "auto"), ExecutionMode)
        for name, least in (("threads", 1), ("preview_rows", 0)):
            if name in known and getattr(self, name) < least:
                raise ConfigError(f"{name} must be at least {least}, not {known[name]}.")

    def materialize(self, context: AssetExecutionContext) -> Iterator["DagsterEvent"]:
        """Build the selected assets and run the selected checks, in a `@malloy_assets` body.

        Args:
            context: The context that the body was given.

        Example:
            @malloy_assets("models")
            def models(context, malloy: MalloyResource):
                yield from malloy.materialize(context)
        """
        from dagster_malloy.definitions.step import run_step

        return run_step(context, self._options())

    def compile_query(
        self,
        file_path: str | Path,
        query_name: str,
        *,
        givens: Mapping[str, Any] | None = None,
        database: object | None = None,
    ) -> str:
        """Return the SQL of a query, with every query beneath it written out.

        Args:
            file_path: The file, or the folder of models, that defines what the query names.
            query_name: A query's name, or any Malloy query, such as `orders -> by_month`.
            givens: Values for the model's givens. They override the resource's.
            database: A Dagster database resource to read schemas from. Without it, DuckDB
                connections use an embedded DuckDB, and others `malloy-config.json`.

        Example:
            print(MalloyResource().compile_query("models/sales.malloy", "by_region"))
        """
        from dagster_malloy.engine.questions.answers import sql_of

        with self._open(file_path, query_name, givens, database) as (runner, node):
            return sql_of(node, runner)

    def execute_query(
        self,
        file_path: str | Path,
        query_name: str,
        *,
        givens: Mapping[str, Any] | None = None,
        database: object | None = None,
    ) -> "pl.DataFrame":
        """Run a query, and return all its rows.

        Args:
            file_path, query_name, givens, database: As for `compile_query`.

        Example:
            frame = MalloyResource().execute_query("models/sales.malloy", "orders -> by_month")
        """
        from dagster_malloy.engine.questions.answers import answer

        with self._open(file_path, query_name, givens, database) as (runner, node):
            return answer(node, runner).fetch()

    def stream_query(
        self,
        file_path: str | Path,
        query_name: str,
        batch_size: int = 100_000,
        *,
        givens: Mapping[str, Any] | None = None,
        database: object | None = None,
    ) -> Iterator["pl.DataFrame"]:
        """Run a query, and yield its rows in several DataFrames, in bounded memory.

        An empty result is one empty frame. The connection stays open until the last is taken.

        Args:
            file_path, query_name, givens, database: As for `compile_query`.
            batch_size: The most rows that one DataFrame has.

        Example:
            for frame in MalloyResource().stream_query("models/events.malloy", "clicks"):
                print(frame.height)
        """
        from dagster_malloy.engine.questions.answers import answer

        if batch_size < 1:
            raise ConfigError(f"batch_size must be at least 1, not {batch_size}.")
        with self._open(file_path, query_name, givens, database) as (runner, node):
            yield from answer(node, runner).stream(batch_size)

    def _options(self) -> RunOptions:
        settings = {name: getattr(self, name) for name in MalloyResource.model_fields}
        return replace(RunOptions(**settings), givens=self.givens or {})

    @contextmanager
    def _open(
        self, path: str | Path, name: str, givens: Mapping[str, Any] | None, database: object | None
    ) -> Iterator[tuple["QueryRunner", "Node"]]:
        from dagster_malloy.engine.questions.files import open_query

        values = merged(self.givens, givens)
        options = replace(self._options(), givens=values, wording=_CALL_WORDING)
        with ExitStack() as stack:
            database = with_variables_read(database, stack)
            yield stack.enter_context(open_query(path, name, options, database, givens or {}))


def with_variables_read(database: object, stack: ExitStack) -> object:
    """Outside a run, a resource's EnvVars are unread. Dagster takes half a second to read them."""
    if isinstance(database, Mapping):
        return {name: with_variables_read(each, stack) for name, each in database.items()}
    if isinstance(database, ConfigurableResource) and _has_variables(vars(database)):
        return stack.enter_context(initialized(database))
    return database


def _has_variables(setting: object) -> bool:
    """Whether a setting is or holds an `EnvVar`, of text or of a number."""
    if isinstance(setting, Mapping):
        return any(map(_has_variables, setting.values()))
    return hasattr(setting, "env_var_name")
