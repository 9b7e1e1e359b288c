"""Finds all that uses a column, for `dagster-malloy impact`."""
