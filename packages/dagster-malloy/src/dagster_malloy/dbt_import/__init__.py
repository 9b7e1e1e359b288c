"""Turns a compiled dbt project into one of ours. The engine knows nothing of it."""
