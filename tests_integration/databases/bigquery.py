"""BigQuery through its real client: bqemulator, or the project in MALLOY_TEST_BIGQUERY.

The emulator bills nothing, prunes no partitions and runs one job at a time, so for those the tests
check the jobs that are sent. ZetaSQL does not know BigQuery's own rules: `BQ.ABORT_SESSION`, the names
of options and roles, what a table can be partitioned or clustered by, what a `CLONE` can copy, and
which subqueries BigQuery can plan. A real project refuses the made-up names in the tests of grants
and policy tags.
"""

import json
import os
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pytest
from dagster_gcp import BigQueryResource
from google.auth.credentials import AnonymousCredentials
from google.cloud.bigquery import DEFAULT_RETRY

from malloy_core.errors import DatabaseError
from tests_integration.databases.backend import Database, Gap
from tests_integration.databases.stand_in import listening

ACCOUNT = os.environ.get("MALLOY_TEST_BIGQUERY")
"""The arguments of a `BigQueryResource` as JSON, with a project and a location."""
BAD_NAME = Gap("BigQuery allows no such table name", DatabaseError, "(?i)Invalid table id|no dot")
GAPS = {
    **{f"test_odd_names_*[{name}]": BAD_NAME for name in ("cube:", 'a"b', "a.b", "it's")},
    "test_a_nest_keeps_its_decimals_in_a_dataframe": Gap(
        "A DataFrame holds nine places of a BIGNUMERIC", DatabaseError, "would cause data loss"
    ),
    "test_the_start_is_the_highest_*[decimal]": Gap(
        "The test's 2.5 is a FLOAT64 on BigQuery", AssertionError, r"2\.4 == Decimal"
    ),
}
PLAIN_NAMES = Gap("bqemulator takes only plain table names", DatabaseError, "Invalid table id")
EMULATOR_GAPS = {
    "test_odd_names_build_and_rebuild[my query]": PLAIN_NAMES,
    "test_odd_names_build_and_rebuild[gr*e]": PLAIN_NAMES,
}


class BigQuery(Database):
    name = "bigquery"
    gaps = GAPS if ACCOUNT else GAPS | EMULATOR_GAPS

    def __init__(self, server, folder):
        super().__init__(server, folder)
        self.resource = BigQueryResource(**server)

    @classmethod
    @contextmanager
    def serve(cls):
        if ACCOUNT:
            yield json.loads(ACCOUNT)
            return
        script = Path(__file__).with_name("bigquery_server.py")
        with (
            listening(os.environ.get("UV", "uv"), "run", "--quiet", "--script", script) as port,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setenv("BIGQUERY_EMULATOR_HOST", f"http://127.0.0.1:{port}")
            patch.setattr("google.auth.default", lambda **_: (AnonymousCredentials(), None))
            yield {"project": "shop", "location": "US"}

    @cached_property
    def client(self):
        with self.resource.get_client() as client:
            return client

    def sql(self, statement):
        return [row.values() for row in self.client.query(statement).result()]

    def relations(self):
        tables = self.client.list_tables(self.schema)
        return {table.table_id.lower(): table.table_type.lower() for table in tables}

    def comments(self, name):
        table = self.client.get_table(self.table(name))
        return table.description, {f.name: f.description for f in table.schema if f.description}

    def quote(self, name):
        return f"`{name}`"

    def refusals(self):
        """Return, once, what ZetaSQL said of each statement that only the emulator accepted."""
        if ACCOUNT:
            return []
        return self.client._call_api(DEFAULT_RETRY, method="POST", path="/refusals")

    def tear_down(self):
        super().tear_down()
        refusals = self.refusals()
        self.client.delete_dataset(self.schema, delete_contents=True, not_found_ok=True)
        self.client.close()
        assert not refusals, "\n\n".join(["BigQuery would refuse these statements.", *refusals])


BACKEND = BigQuery
