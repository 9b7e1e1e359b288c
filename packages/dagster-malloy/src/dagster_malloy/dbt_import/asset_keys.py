"""The asset keys that dagster-dbt gives, which the new project needs while dbt runs beside it."""

from typing import Any

from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.project import DbtProject, Table
from dagster_malloy.engine.graph.keys import asset_key
from malloy_core.project.table_names import parse_table_name


def dagster_meta(node: Node) -> dict[str, Any]:
    """Return what a node's `meta` says to dagster-dbt."""
    found = (node.config.meta or node.meta).get("dagster")
    return found if isinstance(found, dict) else {}


def dbt_key(node: Node) -> list[str]:
    """Return the key of dagster-dbt's default translator."""
    if given := dagster_meta(node).get("asset_key"):
        return [given] if isinstance(given, str) else list(map(str, given))
    if node.source_name:
        return [node.source_name, node.name]
    if node.version:
        return [node.alias or node.name]
    return [node.name] if node.config.schema is None else [node.config.schema, node.name]


def shares_graph(project: DbtProject) -> bool:
    """Tell whether dbt goes on building a table."""
    return any(table.kept and not table.is_ephemeral for table in project.tables.values())


def key_of(project: DbtProject, table: Table) -> list[str]:
    """Return the key under which the new project reads a table that it does not build."""
    if shares_graph(project):
        return dbt_key(table.node)
    return list(asset_key(parse_table_name(table.path).parts))
