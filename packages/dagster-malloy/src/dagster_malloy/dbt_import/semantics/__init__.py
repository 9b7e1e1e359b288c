"""dbt's keys, relationships, semantic models and metrics, as Malloy sources."""
