"""Planned SQL, Malloy's own SQL and loops in Python give the same rows for random queries."""

import os
from random import Random

import pytest

from tests_integration.planner import cases
from tests_integration.planner.conftest import comparable
from tests_integration.planner.reference import result_of

COUNT = int(os.environ.get("MALLOY_TEST_PLANS", "150"))
QUERIES_PER_SEED = 25


def create(database, table):
    columns = ", ".join(f"{name} {type_}" for name, type_ in cases.COLUMNS.items())
    database.sql(f"CREATE TABLE {database.table(table.name)} ({columns})")
    rows = (
        ", ".join("NULL" if value is None else f"'{value}'" for value in row.values())
        for row in table.rows
    )
    if table.rows:
        database.sql(f"INSERT INTO {database.table(table.name)} VALUES ({'), ('.join(rows)})")


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize("seed", range(-(-COUNT // QUERIES_PER_SEED)))
def test_a_plan_changes_no_result(database, pairs, seed, record_property):
    random = Random(f"{database.name} {seed}")
    tables = cases.tables(random, "t")
    for table in tables:
        create(database, table)
    drawn = [cases.Case(random, tables) for _ in range(QUERIES_PER_SEED)]
    # A partitioned table is planned in another way, since only a part of it may be read.
    is_narrowed = seed % 6 == 5
    # Outside a build, nothing refuses a false key. The rows are then whatever Malloy's SQL gives.
    is_ad_hoc = seed % 6 == 2
    for case in drawn if is_ad_hoc else ():
        case.declare_at_random(tables)
    texts = [case.malloy(database.schema) for case in drawn]
    found = pairs("", *texts, is_narrowed=is_narrowed, role="" if is_ad_hoc else "table")
    for case, text, pair in zip(drawn, texts, found, strict=True):
        print(text)
        pair.compile()
        if not is_ad_hoc:
            assert comparable(pair.rows()) == comparable(result_of(case)), pair.sql
        elif pair.is_planned:
            pair.rows()
    planned = sum(pair.is_planned for pair in found)
    record_property("plans", (planned, len(found)))
    assert planned >= 3 or is_narrowed or is_ad_hoc
