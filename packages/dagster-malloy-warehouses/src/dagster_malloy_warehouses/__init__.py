"""Database adapters for dagster-malloy: schemas, atomic builds and Arrow."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dagster_malloy_warehouses.adapter import Adapter as Adapter
    from dagster_malloy_warehouses.cloud.settings import BigQuerySettings as BigQuerySettings
    from dagster_malloy_warehouses.cloud.settings import RedshiftSettings as RedshiftSettings
    from dagster_malloy_warehouses.cloud.settings import SnowflakeSettings as SnowflakeSettings
    from dagster_malloy_warehouses.duckdb.resource import DuckDBAttachment as DuckDBAttachment
    from dagster_malloy_warehouses.duckdb.resource import DuckDBResource as DuckDBResource
    from dagster_malloy_warehouses.registry import adapter_for as adapter_for
    from dagster_malloy_warehouses.registry import adapter_type as adapter_type
    from dagster_malloy_warehouses.registry import register_adapter as register_adapter
    from dagster_malloy_warehouses.resource import PostgresResource as PostgresResource
    from dagster_malloy_warehouses.settings import DuckDBSettings as DuckDBSettings
    from dagster_malloy_warehouses.settings import PostgresSettings as PostgresSettings
    from dagster_malloy_warehouses.trino.resource import TrinoResource as TrinoResource
    from dagster_malloy_warehouses.trino.settings import TrinoSettings as TrinoSettings

_MODULES = {
    "Adapter": "adapter",
    "BigQuerySettings": "cloud.settings",
    "DuckDBAttachment": "duckdb.resource",
    "DuckDBResource": "duckdb.resource",
    "DuckDBSettings": "settings",
    "PostgresResource": "resource",
    "PostgresSettings": "settings",
    "RedshiftSettings": "cloud.settings",
    "SnowflakeSettings": "cloud.settings",
    "TrinoResource": "trino.resource",
    "TrinoSettings": "trino.settings",
    "adapter_for": "registry",
    "adapter_type": "registry",
    "register_adapter": "registry",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    # Definitions load in every step's process, and most never need these.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
