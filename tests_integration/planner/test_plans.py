"""Which queries are planned, and that their rows, order and types stay those of Malloy's SQL."""

import pytest

from dagster_malloy_warehouses.duckdb.adapter import DuckDBAdapter
from tests_integration.contract.conftest import Warehouse

SHOP = """
    source: visits is db.table('SCHEMA.visits')
    source: people is db.table('SCHEMA.users') extend { primary_key: id }
    source: orders is db.table('SCHEMA.orders') extend {
      primary_key: id
      join_one: people with user_id
      measure: revenue is amount.sum()
    }
    source: users is people extend {
      join_many: orders on orders.user_id = id
      join_many: visits on visits.user_id = id
      measure: revenue is orders.revenue, paid is visits.price.sum()
    }
"""
BY_NAME = "{ group_by: name; aggregate: revenue, paid }"
STAGED_ORDERS = "join_many: o is (orders -> { select: * }) on o.user_id = id"
TWO_PASSES = (
    "{ group_by: name; aggregate: c is credit.sum(), r is o.amount.sum(), k is count(o.amount) }"
)
local = pytest.mark.databases("duckdb", "postgres")


@pytest.fixture
def warehouse(database, tmp_path):
    """Ann has two orders and two visits, Bo one of each, and Cy none. One visit has no user."""
    warehouse = Warehouse(database, tmp_path)
    price = "NUMERIC" if database.name == "bigquery" else "DECIMAL(10,2)"
    visits = [(1, "a", "1", 1.25), (1, "b", "2", 2), (2, "a", "4", 0.5), (9, "b", "x", 8)]
    rows = [f"{u}, '{page}', '{code}', CAST({p} AS {price})" for u, page, code, p in visits]
    warehouse.create("visits", "user_id page code price", rows)
    return warehouse


@pytest.fixture
def pair(warehouse, pairs):
    return lambda query, sources="", **how: pairs(SHOP + sources, query, **how)[0].compile()


def values(pair):
    return [tuple(row.values()) for row in pair.rows()]


@pytest.mark.parametrize(
    ("query", "rows"),
    [
        (f"users -> {BY_NAME}", [("Ann", 30, 3.25), ("Bo", 5, 0.5), ("Cy", 0, 0)]),
        (
            "users -> { aggregate: n is count(), m is orders.count(), a is credit.avg() * 3, "
            "b is visits.price.avg(), top is orders.amount.max(), pages is count(visits.page) }",
            [(3, 3, pytest.approx(157), 1.25, 20, 2)],
        ),
        (
            "users -> { where: visits.page = 'a'; aggregate: funds is credit.sum(), revenue, paid }",
            [(150, 35, 1.75)],
        ),
        (
            "users -> { where: visits.page = 'a', orders.amount > 6; aggregate: funds is credit.sum(), revenue, paid }",
            [(100, 30, 1.25)],
        ),
        (
            "orders -> { group_by: people.name; aggregate: revenue, funds is people.credit.sum() }",
            [("Ann", 30, 100), ("Bo", 5, 50)],
        ),
        (
            "orders -> { group_by: user_id; aggregate: revenue, whole is all(revenue) }",
            [(1, 30, 35), (2, 5, 35)],
        ),
        (
            "users -> { where: id < 3; group_by: visits.page; aggregate: revenue, whole is all(revenue) }",
            [("a", 35, 35), ("b", 30, 35)],
        ),
        (
            "visits -> { extend: { join_many: alike is visits on alike.page = page }; aggregate: theirs is alike.price.sum(), paid is price.sum() }",
            [(23.5, 11.75)],
        ),
    ],
    ids=[
        "branches",
        "functions",
        "filter",
        "filters",
        "one_side",
        "total",
        "total_of_repeats",
        "text_key",
    ],
)
def test_a_plan_runs_on_every_database(pair, query, rows):
    found = pair(query)
    assert found.is_planned
    assert values(found) == rows


@pytest.mark.databases("duckdb", "postgres", "trino", "bigquery")
def test_nests_are_planned(pair):
    nest = (
        "nest: pages is { where: visits.page is not null; group_by: visits.page; aggregate: paid }"
    )
    found = pair(f"users -> {{ where: id = 1; group_by: name; aggregate: revenue; {nest} }}")
    assert found.is_planned
    assert values(found) == [("Ann", 30, [{"page": "b", "paid": 2}, {"page": "a", "paid": 1.25}])]


@local
def test_the_rest_of_the_language_works_on_a_plan(warehouse, pairs):
    sources = f"""
        given: LEAST :: number is 6
        source: rich(least_credit::number is 0) is users extend {{ where: credit > least_credit }}
        source: either is compose(people, users)
        source: mart is users -> {BY_NAME}
        source: block is db.sql("SELECT * FROM SCHEMA.users WHERE id < 3") extend {{
          join_many: orders on orders.user_id = id
          join_many: visits on visits.user_id = id
        }}
    """
    both = "aggregate: orders.revenue, paid is visits.price.sum()"
    queries = [
        f"users -> {BY_NAME} -> {{ aggregate: most is revenue.max() }}",
        "users -> { group_by: name; aggregate: revenue, funds is credit.sum() } -> { where: name = 'Ann'; select: * }",
        "people extend { join_one: mart on mart.name = name } -> { select: id, mart.paid; order_by: id }",
        f"orders -> {{ group_by: id is user_id }} -> {{ extend: {{ join_many: orders on orders.user_id = id; join_many: visits on visits.user_id = id }}; {both} }}",
        f"rich(least_credit is 60) -> {BY_NAME}",
        f"either -> {BY_NAME}",
        f"block -> {{ group_by: name; {both} }}",
        f"users -> {BY_NAME} + {{ where: orders.amount > $LEAST }}",
        f"users -> {BY_NAME} + {{ calculate: place is rank(), before is lag(paid) }}",
        f"users -> {BY_NAME} + {{ having: visits.count() > 0, revenue < all(revenue) }}",
        f"users -> {BY_NAME} + {{ order_by: paid; limit: 2 }}",
        "users -> { timezone: 'America/New_York'; group_by: on_day is orders.placed_at.day; aggregate: paid }",
        "users -> { aggregate: paid, revenue, latest is max(orders.placed).month }",
        "users -> { where: id = 0; aggregate: paid, whole is all(revenue), mean is credit.avg() }",
        "users -> { where: id = 0; group_by: one is 1; aggregate: paid, kinds is count(orders.amount) }",
        "users -> { group_by: name; nest: n is { group_by: visits.page; aggregate: paid, rest is exclude(revenue, name); order_by: page; limit: 1 } }",
        "orders -> { aggregate: revenue; nest: a is { group_by: user_id; aggregate: revenue }, b is { group_by: placed.month; aggregate: revenue } }",
        "users -> { group_by: name; aggregate: revenue; nest: n is { group_by: visits.page; aggregate: paid } -> { group_by: paid } }",
        "users -> { group_by: name; nest: a is { group_by: visits.page; aggregate: paid; limit: 1 }, b is { group_by: orders.amount; order_by: amount desc; limit: 1 } }",
    ]
    for query, found in zip(queries, pairs(SHOP + sources, *queries), strict=True):
        found.compile().rows()
        assert found.is_planned, query


@pytest.mark.databases("duckdb")
def test_what_cannot_be_proved_equal_keeps_malloys_sql(warehouse, pairs):
    queries = [
        "orders -> { group_by: people.name; aggregate: revenue }",
        f"users -> {BY_NAME} + {{ where: rand() < 2 }}",
        f"""users -> {BY_NAME} + {{ group_by: raw is sql_number("${{TABLE}}.credit") }}""",
        f"users -> {BY_NAME} + {{ aggregate: spread is orders.amount.stddev() }}",
        f"users -> {BY_NAME} + {{ nest: each_order is {{ select: orders.id }} }}",
        "people extend { join_many: orders on orders.user_id >= id } -> { aggregate: x is credit.sum(), orders.revenue }",
        "people extend { join_many: orders full on orders.user_id = id } -> { aggregate: x is credit.sum(), orders.revenue }",
        f"users -> {BY_NAME} + {{ nest: n is {{ where: visits.code != 'x'; group_by: c is visits.code::number }} }}",
        # The distinct count needs a second pass, in which the limit could keep other rows.
        "users -> { select: id; limit: 2 } -> { extend: { join_many: orders on orders.user_id = id; join_many: visits on visits.user_id = id }; "
        "aggregate: orders.revenue, pages is count(visits.page) }",
    ]
    for query, found in zip(queries, pairs(SHOP, *queries), strict=True):
        assert not found.compile().is_planned, query


@local
def test_duckdb_is_not_given_one_join_twice(database, pair):
    """Its optimizer could mix up the columns. Here each of two passes needs the users' visits."""
    found = pair(
        "users -> { where: visits.page != 'b'; group_by: name; aggregate: revenue, kinds is count(orders.amount) }"
    )
    assert found.is_planned == (database.name != "duckdb")
    assert values(found) == [("Ann", 30, 2), ("Bo", 5, 1), ("Cy", 0, 0)]


@local
def test_a_row_that_the_query_leaves_out_raises_no_error(pair):
    found = pair("users -> { aggregate: revenue, codes is visits.sum(visits.code::number) }")
    assert found.is_planned
    assert values(found) == [(35, 7)]


@local
def test_a_row_that_the_query_leaves_out_does_not_overflow(warehouse, pair):
    table = warehouse.database.table("visits")
    warehouse.database.sql(f"INSERT INTO {table} VALUES (2000000000, 'a', '1', 1)")
    found = pair("users -> { aggregate: revenue, n is visits.sum(visits.user_id * 100) }")
    assert found.is_planned
    assert values(found) == [(35, 400)]


@local
def test_a_join_is_planned_only_if_its_sides_compare_as_they_group(database, pairs):
    blind, other = "TEXT COLLATE NOCASE", "INTEGER"
    if database.name == "postgres":
        blind, other = f"TEXT COLLATE {database.table('blind')}", "CHAR(4)"
        database.sql(f"""CREATE COLLATION {database.table("blind")}
            (provider = icu, locale = 'und-u-ks-level2', deterministic = false)""")
    columns = f"plain VARCHAR(9), long TEXT, blind {blind}, code VARCHAR(4), other {other}, n INT"
    database.sql(f"""
        CREATE TABLE {database.table("a")} ({columns}); CREATE TABLE {database.table("b")} ({columns});
        INSERT INTO {database.table("a")} VALUES ('x', 'x', 'x', '1', '1', 1), ('X', 'X', 'y', '2', '2', 2);
        INSERT INTO {database.table("b")} VALUES ('x', 'x', 'x', '1', '1', 10), ('X', 'X', 'X', '1 ', '1', 20)
    """)
    planned = {
        "b.plain = long": True,
        "b.blind = blind": True,
        "b.plain = blind": False,
        "b.blind = plain": False,
        "b.code = other": False,
    }
    cases = [(on, stage) for on in planned for stage in ("", "-> { select: * }")]
    queries = [
        f"db.table('SCHEMA.a') {stage} -> {{ extend: {{ join_many: b is db.table('SCHEMA.b') on {on} }}; "
        "where: n > 0; aggregate: own is n.sum(), joined is b.n.sum() }"
        for on, stage in cases
    ]
    for (on, _), found in zip(cases, pairs("", *queries), strict=True):
        found.compile().rows()
        assert found.is_planned == planned[on], on


@pytest.mark.databases("duckdb")
def test_duckdb_reads_a_source_twice_only_if_that_is_a_plain_scan(warehouse, pairs):
    database, table = warehouse.database, warehouse.database.table
    orders = f"FROM {table('orders')} AS o"
    joined = f"SELECT o.user_id, u.credit AS amount {orders} LEFT JOIN {table('users')} AS u ON u.id = o.id"
    selects = {
        f"SELECT user_id, amount + 1 AS amount {orders} WHERE id > 1": True,
        joined: False,
        f"SELECT user_id, amount {orders} WHERE random() < 2": False,
        f"SELECT user_id, amount + FLOOR(random()) AS amount {orders}": False,
        f"SELECT user_id, amount {orders} USING SAMPLE 100 PERCENT": False,
    }
    query = f"people extend {{ join_many: o is %s on o.user_id = id }} -> {TWO_PASSES}"
    # The name stays, so a plan from the cache must be confirmed again.
    for select, is_planned in selects.items():
        database.sql(f"CREATE OR REPLACE VIEW {table('seen')} AS {select}")
        for found in pairs(
            SHOP, query % "db.table('SCHEMA.seen')", query % f'db.sql("""{select}""")'
        ):
            found.compile().rows()
            assert found.is_planned == is_planned, select


@pytest.mark.databases("duckdb")
def test_sql_that_is_kept_as_a_view_relies_on_no_key(warehouse):
    query = "users extend { join_many: o is orders on o.user_id = id } -> { group_by: name; aggregate: c is credit.sum(), o.revenue }"
    events = warehouse.build(f"""
        query: stored is {query}
        #(dagster) materialize=view
        query: seen is {query}
        #(dagster) materialize=none optimize=false
        query: inlined is {query}
        query: reader is inlined -> {{ select: * }}
        #(dagster) optimize=false
        query: unplanned is {query}
        query: later is unplanned -> {{ group_by: name; aggregate: whole is all(c.sum()) }}
    """).get_asset_materialization_events()
    planned = {e.asset_key.path[-1] for e in events if "_part0" in str(e.materialization.metadata)}
    assert planned == {"stored", "later"}
    warehouse.database.sql(
        f"INSERT INTO {warehouse.database.table('users')} VALUES (1, 'Ann', 100)"
    )
    assert ("Ann", 100) in warehouse.rows("seen", "name c")
    assert list(warehouse.fetch(f"query: q is {query}")["c"]) == [100, 50, 7]


def test_outside_a_build_a_plan_is_sent_only_while_its_keys_hold(warehouse, pairs):
    funds = "aggregate: funds is credit.sum(), revenue"
    queries = [
        f"users -> {{ {funds} }}",
        f"users -> {{ where: orders.amount > 6; {funds} }}",
        "orders -> { where: id < 3; aggregate: revenue, funds is people.credit.sum() }",
        f"users -> {{ where: name = 'Bo'; {funds} }}",
    ]
    found = pairs(SHOP, *queries, role="")
    assert [each.compile().is_planned for each in found] == [True] * 4
    assert values(found[0]) == [(157, 35)]
    table = warehouse.database.table("users")
    warehouse.database.sql(f"INSERT INTO {table} SELECT * FROM {table} WHERE id = 1")
    # The last query keeps no row of the repeated key.
    assert [each.compile().is_planned for each in found] == [False, False, False, True]


@pytest.mark.databases("duckdb")
def test_checks_and_dataframes_are_planned(warehouse, monkeypatch):
    sent = []

    def spy(send):
        return lambda adapter, sql, *more: sent.append(str(sql)) or send(adapter, sql, *more)

    for name in ("execute", "fetch"):
        monkeypatch.setattr(DuckDBAdapter, name, spy(getattr(DuckDBAdapter, name)))
    query = "users extend { join_many: o is orders on o.user_id = id } -> { aggregate: c is credit.sum(), o.revenue }"
    assert warehouse.fetch(f"query: q is {query}").rows() == [(157, 35)]
    assert "_part0" in sent[-1]
    sent.clear()
    [check] = warehouse.build(f"""
        query: names is users -> {{ select: name }}
        #(dagster) check=names
        query: is_funded is {query} -> {{ where: c != 157; select: * }}
    """).get_asset_check_evaluations()
    assert check.passed
    assert any("_part0" in sql and "DESCRIBE" not in sql for sql in sent)


@pytest.mark.databases("duckdb")
def test_a_source_that_must_be_read_once_gets_a_plan_that_does_so(warehouse, pair):
    table = warehouse.database.table
    joined = f"SELECT DISTINCT u.id FROM {table('users')} AS u JOIN {table('orders')} AS o ON o.user_id = u.id"
    warehouse.database.sql(f"CREATE VIEW {table('buyers')} AS {joined}")
    joins = "join_many: orders on orders.user_id = id; join_many: visits on visits.user_id = id"
    found = pair(
        f"db.table('SCHEMA.buyers') extend {{ {joins} }} -> {{ aggregate: orders.revenue, p is visits.price.sum() }}"
    )
    assert found.is_planned
    assert values(found) == [(35, 3.75)]


@pytest.mark.databases("duckdb", "postgres", "trino", "redshift")
def test_a_view_that_holds_chance_is_read_once(warehouse, pairs):
    database, table = warehouse.database, warehouse.database.table
    conditions = {"id > 0": True, "random() < 2": False}
    if database.name == "postgres":
        body = "LANGUAGE plpgsql AS 'BEGIN RETURN TRUE; END'"
        database.sql(f"CREATE FUNCTION {table('coin')}() RETURNS boolean {body}")
        conditions[f"{table('coin')}()"] = False
    for at, condition in enumerate(conditions):
        inner, outer = table(f"inner{at}"), table(f"outer{at}")
        database.sql(f"CREATE VIEW {inner} AS SELECT * FROM {table('orders')} WHERE {condition}")
        database.sql(f"CREATE VIEW {outer} AS SELECT * FROM {inner}")
    query = f"people extend {{ join_many: o is db.table('SCHEMA.outer%d') on o.user_id = id }} -> {TWO_PASSES}"
    found = pairs(SHOP, *(query % at for at in range(len(conditions))))
    assert [each.compile().is_planned for each in found] == list(conditions.values())


@local
def test_a_key_that_nothing_verifies_may_be_false(warehouse, pair):
    warehouse.database.sql(f"INSERT INTO {warehouse.database.table('users')} VALUES (1, 'Ann', 1)")
    found = pair(f"users -> {BY_NAME}")
    assert found.is_planned
    assert values(found)[0] == ("Ann", 30, 3.25)


@local
def test_with_model_checks_off_no_declared_key_is_relied_on(warehouse, pair):
    warehouse.database.sql(f"INSERT INTO {warehouse.database.table('users')} VALUES (1, 'Ann', 1)")
    found = pair("users -> { aggregate: n is count(), revenue, paid }", tag="model_checks=false")
    assert values(found) == [(3, 35, 3.75)]
    query = "orders -> { extend: { join_many: visits on visits.user_id = user_id }; group_by: people.name; aggregate: revenue, n is visits.count() }"
    assert values(pair(query, tag="model_checks=false")) == [("Ann", 30, 2), ("Bo", 5, 1)]


@pytest.mark.databases("postgres")
@pytest.mark.parametrize(
    ("query", "outside"),
    [
        (f"users -> {BY_NAME} + {{ where: name = 'Ann' }}", "TRUE"),
        (f"users -> {BY_NAME} + {{ where: orders.id = 1 }}", "TRUE"),
        (
            "users -> { group_by: name; aggregate: revenue, n is credit.sum() } -> { where: name = 'Ann'; select: * }",
            "TRUE",
        ),
        (f"users -> {BY_NAME} + {{ where: orders.id = 1, visits.page = 'a' }}", "TRUE"),
        (f"users -> {BY_NAME}", "name = 'Ann'"),
        (f"staged -> {TWO_PASSES} + {{ where: id = 1 }}", "TRUE"),
        (f"staged -> {TWO_PASSES}", "name = 'Ann'"),
        (
            f"people -> {{ select: * }} -> {{ extend: {{ {STAGED_ORDERS} }}; where: id = 1; {TWO_PASSES[1:]}",
            "TRUE",
        ),
    ],
    ids=[
        "own",
        "branch",
        "branches",
        "later_stage",
        "reader",
        "query_source",
        "its_reader",
        "earlier_stage",
    ],
)
def test_a_selective_query_reads_few_rows(warehouse, pair, query, outside):
    database, many = warehouse.database, "FROM generate_series(10, 5000) AS i"
    database.sql(f"""
        SET search_path = {database.schema};
        INSERT INTO users SELECT i, 'user ' || i, 1 {many};
        INSERT INTO orders SELECT i, i, 1 {many};
        INSERT INTO visits SELECT i, 'a', '1', 1 {many};
        CREATE INDEX ON users (id); CREATE INDEX ON users (name); CREATE INDEX ON orders (id);
        CREATE INDEX ON orders (user_id); CREATE INDEX ON visits (user_id);
        ANALYZE users, orders, visits
    """)
    staged = f"source: staged is people -> {{ select: * }} extend {{ {STAGED_ORDERS} }}"
    found = pair(query, staged, is_narrowed=outside != "TRUE")
    assert found.is_planned
    explain = f"EXPLAIN (ANALYZE, FORMAT JSON) SELECT * FROM ({found.sql}) AS q WHERE {outside}"
    [([explained],)] = database.sql(explain)

    def most_rows(node):
        own = (node["Actual Rows"] + node.get("Rows Removed by Filter", 0)) * node["Actual Loops"]
        return max([own, *map(most_rows, node.get("Plans", []))])

    assert most_rows(explained["Plan"]) < 20


@local
def test_planning_does_not_rebuild_an_incremental_table(warehouse):
    model = """
        #(dagster) refresh=incremental watermark=placed merge_key=placed full_refresh=false %s
        query: q is orders -> { group_by: placed; aggregate: revenue, funds is users.credit.sum() }
    """
    warehouse.build(model % "optimize=false")
    table = warehouse.database.table
    warehouse.database.sql(f"DELETE FROM {table('orders')} WHERE id = 1")
    warehouse.database.sql(f"UPDATE {table('orders')} SET amount = 6 WHERE id = 3")
    [event] = warehouse.build(model % "").get_asset_materialization_events()
    assert "_part0" in str(event.materialization.metadata)
    assert warehouse.rows("q", "revenue funds") == [(6, 50), (10, 100), (20, 100)]
