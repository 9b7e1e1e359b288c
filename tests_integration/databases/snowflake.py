"""Snowflake through its real connector: fakesnow, or the account in MALLOY_TEST_SNOWFLAKE.

fakesnow ignores session settings and the case of names, and runs one writer at a time, so for those
the tests check the SQL that is sent. The variable holds the resource's arguments as JSON, with a
`warehouse`, a `database` and a `schema`.
"""

import json
import os
import sys
import warnings
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from malloy_core.errors import DatabaseError
from tests_integration.databases.backend import Database, Gap
from tests_integration.databases.stand_in import listening

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Using extra keyword arguments on `Field`")
    from dagster_snowflake import SnowflakeResource

ACCOUNT = os.environ.get("MALLOY_TEST_SNOWFLAKE")
"""The arguments of a `SnowflakeResource` as JSON, with a database, a schema and a warehouse."""
FAKESNOW_GAPS = {
    "test_a_plan_runs_on_every_database[functions]": Gap(
        "A count is a NUMBER(18,0) on Snowflake, and fakesnow gives it 38 digits",
        AssertionError,
        "cannot be confirmed: It gives",
    ),
    "test_a_nest_keeps_its_decimals_*[long]": Gap(
        "fakesnow reads the numbers in JSON as floats", AssertionError, r"12345678901234568\.00"
    ),
    "test_a_string_function_*[no_match]": Gap(
        "fakesnow's REGEXP_SUBSTR needs a group with the flag e", DatabaseError, "has 0 groups"
    ),
    "test_a_query_gives_*[weeks_from_sunday]": Gap(
        "fakesnow ignores WEEK_START", AssertionError, r"\(2024, 1, 1\),\) != "
    ),
    "test_a_query_gives_*[time_zones]": Gap(
        "fakesnow takes a converted timestamp apart in UTC", AssertionError, r"\(1\.0,\) != \(5,\)"
    ),
    "test_odd_names_build_and_rebuild[it's]": Gap(
        "fakesnow does not escape the name in its reply", DatabaseError, "'Table it's successfully"
    ),
}


class Snowflake(Database):
    name = "snowflake"
    gaps = {} if ACCOUNT else FAKESNOW_GAPS

    def __init__(self, server, folder):
        super().__init__(server, folder)
        self.resource = SnowflakeResource(**server)
        self._stack = ExitStack()

    @classmethod
    @contextmanager
    def serve(cls):
        if ACCOUNT:
            yield json.loads(ACCOUNT)
            return
        if sys.version_info < (3, 11) and not find_spec("fakesnow"):
            pytest.skip("fakesnow needs Python 3.11")
        with listening(sys.executable, Path(__file__).with_name("snowflake_server.py")) as port:
            yield {
                "account": "fakesnow",
                "user": "tester",
                "password": "a-password-to-keep",
                "database": "shop",
                "schema": "public",
                "additional_snowflake_connection_args": {
                    "host": "127.0.0.1",
                    "port": port,
                    "protocol": "http",
                    "session_parameters": {"CLIENT_OUT_OF_BAND_TELEMETRY_ENABLED": False},
                },
            }

    def set_up(self):
        self._connection = self._stack.enter_context(self.resource.get_connection())
        self.sql("ALTER SESSION SET TIMEZONE = 'UTC'")
        super().set_up()
        self.sql(f"USE SCHEMA {self.server['schema']}")  # Creating one has made it the default.

    def sql(self, statement):
        with self._connection.cursor() as cursor:
            return cursor.execute(statement).fetchall()

    def comments(self, name):
        place = f"table_schema = '{self.schema.upper()}' AND table_name = '{name.upper()}'"
        [(comment,)] = self.sql(f"SELECT comment FROM information_schema.tables WHERE {place}")
        docs = self.sql(
            f"SELECT column_name, comment FROM information_schema.columns WHERE {place}"
        )
        return comment, {column: doc for column, doc in docs if doc}

    def tear_down(self):
        super().tear_down()
        with self._stack:
            self.sql(f"DROP SCHEMA IF EXISTS {self.schema} CASCADE")


BACKEND = Snowflake
