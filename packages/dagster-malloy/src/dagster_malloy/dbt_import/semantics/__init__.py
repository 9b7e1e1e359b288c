"""dbt's keys, relationships, semantic models and metrics, as Malloy sources."""

from dagster_malloy.dbt_import.semantics.translation import malloy_sources

__all__ = ["malloy_sources"]
