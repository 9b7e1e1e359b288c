"""A folder of models, to load and to query."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from dagster_malloy.engine.model_files import ModelFiles
from malloy_core.errors import ConfigError, Remedy, worded

if TYPE_CHECKING:
    import polars as pl

    from dagster_malloy.engine.context import Context
    from dagster_malloy.engine.models import ModelGraph
    from dagster_malloy.engine.options import RunOptions
    from dagster_malloy.engine.questions.descriptions import Description
    from malloy_core.project.graph import Node

T = TypeVar("T")

_SETTINGS = "under [tool.dagster-malloy] in pyproject.toml"
_WORDING = {
    Remedy.DATABASE: f"Pass database=, set `database` {_SETTINGS}, or describe the connection in "
    "malloy-config.json.",
    Remedy.DATABASE_FOR_EACH: 'Give each connection its database, with database={"NAME": …}.',
    Remedy.GIVENS: "Pass it in givens=, or declare a default.",
    Remedy.PROJECT_DIR: "Create it, or correct its path.",
    Remedy.SAME_SCHEMA: f"If it was built with a target_schema, set the same {_SETTINGS}.",
    Remedy.TARGET_SCHEMA: f"Set `target_schema` {_SETTINGS}.",
}


@dataclass(frozen=True)
class MalloyProject(ModelFiles):
    """Malloy models on disk. It holds no connection, and threads may share it.

    Args:
        path: A folder, searched recursively, or one file.
        manifest_path: The manifest to read, and to rewrite when the models change. Without it,
            `malloy_manifest.json` in the folder is read if it is there, and is never written.
        auto_recompile_if_stale: If False, the manifest is trusted and no model is read at load.
            A run on files that have changed then fails, naming them.

    Example:
        MalloyProject("models").query("orders -> { group_by: status; aggregate: revenue }")
    """

    def query(
        self,
        text: str,
        *,
        givens: Mapping[str, Any] | None = None,
        database: object | None = None,
        environment: str | None = None,
        max_age: timedelta | None = None,
    ) -> pl.DataFrame:
        """Run a query on the models as they are now, reading the tables that builds have stored.

        Malloy can hold SQL, so never pass text from someone who may not run SQL.

        Args:
            text: Any Malloy query, or a query's name or asset key.
            givens: The value of each `$NAME`. One that nothing declares takes its value's type.
            database: A DuckDB file, a URL, a database's settings or its Dagster resource; or a
                dict of those by connection name. By default the project's settings say which, or
                else `malloy-config.json` does.
            environment: The environment to read, or "production". By default `MALLOY_ENV`, from
                the process or from `.env`.
            max_age: Read a rollup of up to this age, though its inputs may have changed.

        Example:
            project.query("orders -> by_month + { where: status = $S }", givens={"S": "paid"})
        """
        from dagster_malloy.engine.questions.answers import answer

        def fetch(node: Node, context: Context) -> pl.DataFrame:
            return answer(node, context).fetch()

        return self._ask(text, fetch, database, environment, _options(givens, max_age))

    def sql(
        self,
        text: str,
        *,
        givens: Mapping[str, Any] | None = None,
        database: object | None = None,
        environment: str | None = None,
        max_age: timedelta | None = None,
    ) -> str:
        """Return the SQL that `query` would send.

        Args:
            text, givens, database, environment, max_age: As for `query`.

        Example:
            print(project.sql("orders -> { aggregate: revenue }"))
        """
        from dagster_malloy.engine.questions.answers import sql_of

        return self._ask(text, sql_of, database, environment, _options(givens, max_age))

    def describe(
        self,
        name: str | None = None,
        *,
        givens: Mapping[str, Any] | None = None,
        database: object | None = None,
        environment: str | None = None,
    ) -> list[Description]:
        """List a source's dimensions, measures, joins and views; or with no name, the sources.

        Each has a `name`, `kind`, `type` and `description`.

        Args:
            name: A source, a query or an asset key. `orders.users` is the join `users` of `orders`.
            givens, database, environment: As for `query`.

        Example:
            measures = [each.name for each in project.describe("orders") if each.kind == "measure"]
        """
        from dagster_malloy.engine.questions.descriptions import describe_source, list_sources
        from dagster_malloy.engine.questions.folders import call_on
        from dagster_malloy.engine.questions.lookup import find_described

        with self._opened(database, environment) as graph:
            if name is None:
                return list_sources([graph])
            _, node, joins = find_described([graph], name)
            return call_on(graph, node, _options(givens), lambda c: describe_source(c, node, joins))

    def _ask(
        self,
        text: str,
        work: Callable[[Node, Context], T],
        database: object,
        environment: str | None,
        options: RunOptions,
    ) -> T:
        from dagster_malloy.engine.questions.folders import call_on
        from dagster_malloy.engine.questions.lookup import find_question, require_known_givens

        with self._opened(database, environment) as graph:
            _, node = find_question([graph], text, options.givens)
            require_known_givens(options.givens, [graph.project], node, "The call")
            return call_on(graph, node, options, lambda context: work(node, context))

    @contextmanager
    def _opened(self, database: object, environment: str | None) -> Iterator[ModelGraph]:
        from dagster_malloy.engine.questions.folders import open_folder

        with worded(_WORDING), ExitStack() as stack:
            # Only a caller that has imported Dagster can have one of its resources.
            if "dagster" in sys.modules:
                from dagster_malloy.resource import with_variables_read

                database = with_variables_read(database, stack)
            yield open_folder(self, database, environment)


def _options(givens: Mapping[str, Any] | None, max_age: timedelta | None = None) -> RunOptions:
    from dagster_malloy.engine.options import RunOptions

    if not (max_age is None or (isinstance(max_age, timedelta) and max_age >= timedelta(0))):
        raise ConfigError(f"max_age must be an age, such as timedelta(days=1), not {max_age!r}.")
    return RunOptions(givens=dict(givens or {}), max_age=max_age, wording=_WORDING)
