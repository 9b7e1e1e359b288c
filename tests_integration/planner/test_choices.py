"""Which of a query's plans is sent, where that depends on the rows."""

import pytest

from tests_integration.contract.conftest import Warehouse

pytestmark = pytest.mark.databases("duckdb", "postgres")

SHOP = """
    source: lines is db.table('SCHEMA.lines')
    source: carts is db.table('SCHEMA.carts') extend {
      primary_key: id
      join_many: lines on lines.cart_id = id
    }
    source: buyers is db.table('SCHEMA.buyers') extend {
      primary_key: id
      join_many: carts on carts.buyer_id = id
      join_many: calls is db.table('SCHEMA.calls') on calls.buyer_id = id
    }
"""
CHAIN = "buyers -> { group_by: land; aggregate: u is carts.lines.n.sum(), t is calls.n.sum() }"
BOTH = "aggregate: c is carts.n.sum(), t is calls.n.sum()"


@pytest.fixture(autouse=True)
def tables(database):
    rows = {
        "buyers (id INT, land TEXT)": "(1, 'a'), (2, 'a'), (3, 'b')",
        "carts (id INT, buyer_id INT, n INT)": "(1, 1, 1), (2, 1, 2), (3, 2, 4)",
        "lines (cart_id INT, n INT)": "(1, 1), (1, 2), (3, 4), (9, 8)",
        "calls (buyer_id INT, n INT)": "(1, 10), (1, 20), (3, 40)",
    }
    for table, values in rows.items():
        name = database.table(table.split()[0])
        database.sql(f"CREATE TABLE {name} {table.partition(' ')[2]}")
        database.sql(f"INSERT INTO {name} VALUES {values}")


def values(pair):
    return [tuple(row.values()) for row in pair.compile().rows()]


@pytest.mark.parametrize("role", ["table", ""])
def test_a_key_that_only_a_plan_needs_is_scanned_first(database, pairs, role):
    [found] = pairs(SHOP, CHAIN, role=role)
    assert values(found) == [("a", 7, 30), ("b", 0, 40)]
    assert "UNION" not in found.sql
    database.sql(f"INSERT INTO {database.table('carts')} VALUES (1, 2, 0)")
    assert values(found) == [("a", 7, 30), ("b", 0, 40)]
    assert "UNION" in found.sql


def test_a_build_scans_such_a_key_and_is_not_refused_for_it(database, tmp_path):
    warehouse = Warehouse(database, tmp_path)
    model = f"{SHOP}\n    query: q is {CHAIN}".replace("SCHEMA.", f"{database.schema}.")
    for is_repeated in (False, True):
        [event] = warehouse.build(model).get_asset_materialization_events()
        assert ("UNION" in str(event.materialization.metadata)) == is_repeated
        assert warehouse.rows("q", "land u t") == [("a", 7, 30), ("b", 0, 40)]
        database.sql(f"INSERT INTO {database.table('carts')} VALUES (1, 2, 0)")


@pytest.mark.parametrize("row", ["1, 1, 1", "NULL, 1, 1"])
def test_a_false_key_is_found_among_the_rows_that_a_branchs_filter_keeps(database, pairs, row):
    query = f"buyers -> {{ where: carts.n %s; {BOTH} }}"
    kept, left_out = pairs(SHOP, query % "= 1", query % "> 1", role="")
    assert kept.compile().is_planned
    database.sql(f"INSERT INTO {database.table('carts')} VALUES ({row})")
    assert (kept.compile().is_planned, left_out.compile().is_planned) == (False, True)


def test_having_drops_whole_groups_before_they_are_formed(pairs):
    early, late = pairs(
        SHOP,
        f"buyers -> {{ group_by: id; {BOTH}; having: calls.count() < 2, carts.n.max() > 1 }}",
        f"buyers -> {{ group_by: land; {BOTH}; having: carts.count() > 2 }}",
    )
    assert (values(early), values(late)) == ([(2, 4, 0)], [("a", 7, 30)])
    assert ("WHERE" in early.sql, "WHERE" in late.sql) == (True, False)


@pytest.mark.databases("postgres")
def test_postgres_looks_for_the_rows_that_pass_only_if_they_are_few(database, pairs):
    many = "FROM generate_series(10, 5000) AS i"
    database.sql(f"""
        SET search_path = {database.schema};
        INSERT INTO buyers SELECT i, 'c' FROM generate_series(10, 509) AS i;
        INSERT INTO carts SELECT i, 10 + i % 500, 1 {many};
        INSERT INTO calls SELECT 10 + i % 500, 1 {many};
        CREATE INDEX ON buyers (id); CREATE INDEX ON carts (id);
        CREATE INDEX ON carts (buyer_id); CREATE INDEX ON calls (buyer_id);
        ANALYZE buyers, carts, calls
    """)
    query = f"buyers -> {{ where: carts.id %s, calls.n > 0; {BOTH}, b is count() }}"
    most, few = pairs(SHOP, query % "> 0", query % "= 1")
    assert (values(most), values(few)) == ([(4994, 5021, 501)], [(1, 30, 1)])
    assert ("EXISTS" in most.sql, "EXISTS" in few.sql) == (False, True)
