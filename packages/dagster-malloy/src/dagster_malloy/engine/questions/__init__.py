"""Queries that callers ask, by name or as Malloy text, outside any build."""
