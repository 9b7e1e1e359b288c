"""Turns the engine's models and checks into Dagster's specs, through the user's translator."""

from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

from dagster import (
    AssetCheckSpec,
    AssetKey,
    AssetSpec,
    AutomationCondition,
    CodeReferencesMetadataValue,
    DagsterInvalidDefinitionError,
    FreshnessPolicy,
    LocalFileCodeReference,
    MetadataValue,
)

from dagster_malloy.engine.graph.builder import Naming
from dagster_malloy.engine.lineage import Table
from dagster_malloy.engine.models import Check, Key, Model, ModelGraph, environment_schema
from dagster_malloy.options import LoadOptions
from dagster_malloy.rendering.markdown import code_block
from dagster_malloy.translator import (
    MalloyQueryInfo,
    MalloyTableData,
    MalloyTranslator,
    MalloyTranslatorData,
)
from malloy_core.errors import ModelError
from malloy_core.project.graph import Node
from malloy_core.project.table_names import parse_table_name

_SHORTEST_FRESHNESS_WINDOW = timedelta(minutes=1)


class TranslatedNaming(Naming):
    """Names a project as its translator says, and keeps the spec that it made of each model."""

    options: LoadOptions

    def __init__(self, options: LoadOptions) -> None:
        super().__init__(options)
        self._translator = options.translator or MalloyTranslator()
        self._specs: dict[Node, AssetSpec] = {}
        # A project has many definitions, and few files and connections.
        self._location = cache(self.config.location)
        self._path = cache(self.project.scope.root.joinpath)

    def table_name(self, model: Model) -> str:
        if self.options.translator is None:
            return super().table_name(model)
        return self._translator.get_table_name(self._data(model))

    def table_key(self, table: Table) -> Key:
        name, kind = table.name, self.database(table.connection).kind
        data = MalloyTableData(name.file or table.path, name.parts, table.connection, kind)
        return tuple(AssetKey.from_coercible(self._translator.get_upstream_asset_key(data)).path)

    def translate(self, model: Model) -> Model:
        node = model.node
        try:
            spec = self._specs[node] = self._spec(model)
        except DagsterInvalidDefinitionError as error:
            raise ModelError([node.problem(f'Dagster refuses "{node.title}": {error}')]) from error
        deps = tuple(tuple(dep.asset_key.path) for dep in spec.deps)
        key, description = tuple(spec.key.path), spec.description or ""
        return replace(model, key=key, deps=deps, description=description)

    def asset_specs(self, graph: ModelGraph) -> dict[Key, AssetSpec]:
        """Return the specs of the graph's own models."""
        specs = {}
        for key, model in graph.own.items():
            spec = self._specs[model.node]
            added = model.deps[len(list(spec.deps)) :]  # For its blocking checks.
            specs[key] = spec.merge_attributes(deps=map(AssetKey, added)) if added else spec
        # Sources and rollups upstream of automated assets must be eager, or those wait for ever.
        for key, model in reversed(list(graph.own.items())):
            for dep in model.deps if specs[key].automation_condition else ():
                other = graph.own.get(dep)
                is_implied = other and (other.role == "source" or other.is_rollup)
                if is_implied and not specs[dep].automation_condition:
                    eager = AutomationCondition.eager()
                    specs[dep] = specs[dep].replace_attributes(automation_condition=eager)
        return specs

    def check_spec(self, check: Check) -> AssetCheckSpec:
        return AssetCheckSpec(
            check.name,
            asset=AssetKey(check.key),
            description=check.description or None,
            additional_deps=list(map(AssetKey, check.needs)),
            blocking=check.blocks,
            metadata={"malloy_source_code": _code(check.node)},
            partitions_def=self._specs[check.model.node].partitions_def if check.model else None,
        )

    def _data(self, model: Model, *, linked: bool = False) -> MalloyTranslatorData:
        node, tags = model.node, model.tags
        item, start = node.definition, node.start.name if node.start else None
        connection = self._connection(node)
        dialect = self.database(connection).kind if connection else None
        kinds = ("malloy", model.role, dialect, "dashboard" if item.dashboard else None)
        return MalloyTranslatorData(
            query_info=MalloyQueryInfo(item.name, item.doc or None, start, item.line),
            file_path=self._path(node.file),
            connection_name=connection,
            dialect=dialect,
            key=AssetKey(model.key),
            group_name=tags.group or "malloy",
            tags=tags.tags,
            owners=tags.owners,
            kinds=frozenset(filter(None, kinds)),
            metadata=self._metadata(model, dialect) if linked else None,
            deps=list(map(AssetKey, model.deps)),
            code_version=node.version,
            partitions_def=self.options.partitions_def if model.is_partitioned else None,
        )

    def _connection(self, node: Node) -> str | None:
        return node.connection if self.options.builds_tables else node.origin

    def _spec(self, model: Model) -> AssetSpec:
        data = self._data(model, linked=True)
        if model.node.definition.kind == "source":
            spec = self._translator.get_source_asset_spec(data)
        elif model.role == "notebook":
            spec = self._translator.get_notebook_asset_spec(data)
        else:
            spec = self._translator.get_asset_spec(data)
        if (window := model.tags.freshness_window) and not spec.freshness_policy:
            if window < _SHORTEST_FRESHNESS_WINDOW:
                message = "Dagster needs a freshness.window of at least a minute. Lengthen it."
                raise ModelError([model.node.problem(message)])
            spec = spec.replace_attributes(freshness_policy=FreshnessPolicy.time_window(window))
        # For a table, an IO manager stores nothing, but lets downstream assets load it.
        default = "io_manager" if model.role == "dataframe" else None
        manager = self.options.io_manager_key or default
        has_rows = model.role in ("table", "view", "dataframe")
        if manager and has_rows and "dagster/io_manager_key" not in spec.metadata:
            spec = spec.with_io_manager_key(manager)
        return spec

    def _metadata(self, model: Model, dialect: str | None) -> dict[str, Any]:
        node, target, item = model.node, model.target, model.node.definition
        connection = self._connection(node)
        location = self._location(connection) if connection else {}
        default = location.get("schema") or ("main" if dialect == "duckdb" else "public")
        environment = self.options.environment
        if target and environment:
            schema = environment_schema(target.schema or default, environment)
            target = replace(target, schema=schema)
        place = LocalFileCodeReference(file_path=str(self._path(node.file)), line_number=item.line)
        table = _table_beneath(node) if model.role == "source" else target and str(target)
        metadata: dict[str, Any] = {
            "malloy/connection": connection,
            "malloy/dialect": dialect,
            "dagster/storage_kind": dialect,
            "dagster/table_name": table,
            "dagster/code_references": CodeReferencesMetadataValue(code_references=[place]),
            "malloy_source_code": item.code and _code(node),
            "malloy/environment": environment,
            **location,
        }
        if target and self.options.io_manager_key:
            # Where Dagster's database IO managers are to load it from.
            metadata |= {"schema": default, "table": target.name}
        if target and target.schema and "schema" in metadata:
            metadata["schema"] = target.schema
        if target and target.database and "database" in metadata:
            metadata["database"] = target.database
        if model.role == "dataframe" and "schema" in metadata:
            # Dagster's database IO managers write there.
            metadata["schema"] = environment_schema(metadata["schema"], environment)
        if model.role == "dataframe" and (columns := model.tags.partition_by):
            # Dagster's database IO managers replace a partition by this.
            metadata["partition_expr"] = columns.get("", columns)
        if item.unread_sql and not (item.sql and item.sql.unparsed is not None):
            metadata["malloy/lineage_warning"] = (
                f"The tables read by the SQL at line {', '.join(map(str, item.unread_sql))} could "
                'not be found out. Name them with #(dagster) deps=["…"].'
            )
        return {name: value for name, value in metadata.items() if value}


def _code(node: Node) -> MetadataValue[Any]:
    item = node.definition
    return MetadataValue.md(code_block(item.written or item.code, "sql" if item.sql else "malloy"))


def _table_beneath(node: Node) -> str | None:
    while node.start and node.definition.kind == "source":
        node = node.start
    item = node.definition
    if item.kind != "source" or not item.tables or item.tables[0].in_sql:
        return None
    return parse_table_name(item.tables[0].path).file or item.tables[0].path
