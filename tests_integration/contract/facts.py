"""A table of numbers that a float cannot hold, and a source on it."""

from decimal import Decimal
from functools import cached_property

import pytest

COLUMNS = "id small big price fine tiny huge mixed single"
ROWS = [
    "1, 2000000000, 9007199254740993, 12345678901234567.89, 0.000000000000000001, 1e-12, 1e30, 0.1, 16777216",
    "2, 2000000000, 9007199254740993, 0.01, 0.000000000000000002, 2.5e-12, 3e30, -7e11, 1",
    "3, -1, 1, -5.55, 1.123456789012345678, 2.5e-12, -1e29, 1e-5, 0.5",
    "4, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL",
]
TYPES = ["INTEGER", "INTEGER", "BIGINT", "DECIMAL(20,2)", "DECIMAL(20,18)"]
TYPES += [*["DOUBLE PRECISION"] * 3, "REAL"]
BIGQUERY_TYPES = [*["INT64"] * 3, "NUMERIC", "BIGNUMERIC", *["FLOAT64"] * 4]
SOURCES = """
    ##! experimental { parameters sql_functions }
    source: facts is db.table('SCHEMA.facts') extend {
      primary_key: id
      join_many: orders on orders.user_id = id
      dimension: taxed is price * small
      measure: total is price.sum(), sold is orders.count()
      view: totals is { aggregate: total, sold }
    }
"""
PRICE = Decimal("12345678901234567.89")
REAL_SERVERS = pytest.mark.databases("duckdb", "postgres", "trino")
NESTS = pytest.mark.databases("duckdb", "postgres", "trino", "snowflake", "bigquery")


class Facts:
    def __init__(self, warehouse):
        self.warehouse, self.database = warehouse, warehouse.database

    @cached_property
    def table(self):
        """Created within the test, so that a stand-in's refusal is an expected failure."""
        types = BIGQUERY_TYPES if self.database.name == "bigquery" else TYPES
        selects = (
            ", ".join(
                f"CAST({value if value == 'NULL' else repr(value)} AS {type_}) AS {name}"
                for value, type_, name in zip(row.split(", "), types, self.names, strict=True)
            )
            for row in ROWS
        )
        union = " UNION ALL SELECT ".join(selects)
        self.database.sql(f"CREATE TABLE {self.database.table('facts')} AS SELECT {union}")
        return self.database.table("facts")

    @property
    def names(self):
        return map(self.database.quote, COLUMNS.split())

    def model(self, query):
        return f"{SOURCES}\nquery: q is {query}".replace("SCHEMA.facts", self.table)

    def fetch(self, query):
        return self.warehouse.fetch(self.model(query))

    def sql(self, listed):
        """Return the row of a select list, in which `{name}` is a column."""
        listed = listed.format(**dict(zip(COLUMNS.split(), self.names, strict=True)))
        return tuple(self.database.sql(f"SELECT {listed} FROM {self.table}")[0])
