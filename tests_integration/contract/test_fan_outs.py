"""Aggregates count each row once, however joins and nests repeat it."""

import dagster as dg
import pytest

from malloy_core import v8

SHOPPERS = "db.table('SCHEMA.users') extend { %s join_many: orders on orders.user_id = id }"


@pytest.mark.parametrize(
    "key", ["primary_key: id", "primary_key: name", ""], ids=["id", "text", "none"]
)
def test_a_filter_may_pass_only_some_repeats_of_a_row(warehouse, key):
    measures = (
        ("total", "credit.sum()"),
        ("mean", "credit.avg()"),
        ("half", "source.sum(credit * 5e-1)"),
        ("unknown", "source.sum(power!(credit, 1))"),
    )
    listed = ", ".join(f"{name} is {e} {{ where: orders.amount < 15 }}" for name, e in measures)
    frame = warehouse.fetch(f"query: q is {SHOPPERS % key} -> {{ aggregate: {listed} }}")
    assert frame.rows() == [(150, 75, 75, 150)]


@pytest.mark.databases("duckdb", "postgres", "trino")
@pytest.mark.parametrize(
    ("nests", "measures", "row"),
    [
        (
            "nest: a is { group_by: amount; nest: b is { group_by: id } }",
            "x is a.amount.sum(), y is a.count(), z is a.b.id.sum()",
            (35, 3, 6),
        ),
        (
            "nest: a is { group_by: amount }, b is { group_by: id }",
            "x is a.amount.sum(), y is b.count(), z is b.id.avg()",
            (35, 3, 2),
        ),
        ("nest: a is { group_by: amount }", "x is a.count()", (3,)),
        (
            "nest: a is { aggregate: revenue; nest: b is { group_by: id }, c is { group_by: amount } }",
            "x is a.revenue.sum(), y is a.b.count(), z is a.c.amount.sum()",
            (35, 3, 35),
        ),
    ],
    ids=["within", "beside", "alone", "in_a_record"],
)
def test_the_rows_of_a_nest_are_summed_and_counted_once(warehouse, nests, measures, row):
    stages = f"{{ group_by: user_id; {nests} }} -> {{ aggregate: {measures} }}"
    assert warehouse.fetch(f"query: q is orders -> {stages}").rows() == [row]


@pytest.mark.parametrize(
    ("first", "row"),
    [("group_by: user_id is nullif(user_id, 2)", (2, 8, 2)), ("select: user_id", (3, 4, 3))],
    ids=["null_group", "repeated_values"],
)
def test_a_querys_only_column_is_not_taken_for_its_key(warehouse, first, row):
    joined = "extend { join_many: others is orders on others.user_id = user_id }"
    counts = "aggregate: n is count(), total is source.sum(user_id ?? 7), pairs is others.count()"
    model = f"query: p is orders -> {{ {first} }}\nquery: q is p {joined} -> {{ {counts} }}"
    assert warehouse.fetch(model).rows() == [row]
    warehouse.build(model)
    assert warehouse.rows("q") == [row]


@pytest.mark.parametrize("join", ["join_many", "join_one"])
def test_a_computed_key_does_not_count_a_row_with_no_match(warehouse, join):
    frame = warehouse.fetch(f"""
        source: keyed is db.table('SCHEMA.orders') extend {{
          dimension: both_ids is concat(user_id::string ?? '', '-', id::string ?? '')
          primary_key: both_ids
        }}
        query: q is users extend {{ {join}: keyed on keyed.id = id + 1 }}
          -> {{ aggregate: n is keyed.count(), total is keyed.amount.sum() }}
    """)
    assert frame.rows() == [(2, 25)]


@pytest.mark.databases("postgres", "redshift")
def test_a_partitioned_table_whose_sums_are_floats_carries_on(warehouse):
    """That is how 0.3.0 stored sums and averages across a fan-out."""
    names = dg.StaticPartitionsDefinition(["Ann", "Bo"])
    measures = {"total": "credit.sum()", "mean": "credit.avg()", "part": "credit.sum() / 3"}
    for name, cast in ("Ann", '::"double precision"'), ("Bo", ""):
        listed = ", ".join(f"{column} is ({e}){cast}" for column, e in measures.items())
        stage = f"group_by: name; aggregate: {listed}, sold is orders.count()"
        model = f"#(dagster) partition_by=name\nquery: q is {SHOPPERS % ''} -> {{ {stage} }}"
        result = warehouse.run(warehouse.load(model, partitions_def=names), partition_key=name)
        assert result.success, result.error
    assert warehouse.rows("q") == [("Ann", 100, 100, 100 / 3, 2), ("Bo", 50, 50, 50 / 3, 1)]


@pytest.mark.databases("duckdb", "postgres", "trino")
def test_a_computed_key_does_not_count_the_rows_that_a_full_join_adds(warehouse):
    frame = warehouse.fetch("""query: q is db.table('SCHEMA.users') extend {
        dimension: label is name ?? ''
        primary_key: label
        join_many: orders full on orders.user_id = id + 1
    } -> { aggregate: n is count(), sold is orders.count() }""")
    assert frame.rows() == [(3, 3)]


@pytest.mark.databases("duckdb", "postgres", "bigquery")
def test_a_later_stage_of_a_nest_counts_each_group_once(warehouse):
    first = "group_by: k is nullif(user_id, 2); aggregate: revenue; nest: m is { group_by: id }"
    second = "group_by: one is 1; aggregate: total is revenue.sum(), sold is m.count()"
    frame = warehouse.fetch(
        f"query: q is orders -> {{ nest: n is {{ {first} }} -> {{ {second} }} }}"
    )
    assert frame.rows() == [([{"one": 1, "total": 35, "sold": 3}],)]


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize(
    "join", ["on (groups.k ?? 2) = id", "full on groups.k = id", "on groups.k = id or id = 2"]
)
def test_a_null_group_counts_in_a_join_one_that_can_give_it(warehouse, join):
    groups = "orders -> { group_by: k is nullif(user_id, 2); aggregate: revenue }"
    frame = warehouse.fetch(f"""
        query: q is users extend {{ join_one: groups is {groups} {join} }}
          -> {{ aggregate: n is groups.count(), total is groups.revenue.sum() }}
    """)
    assert frame.rows() == [(2, 35)]


@pytest.mark.databases("duckdb")
def test_a_filtered_source_in_a_right_join_keeps_the_keys_of_its_joins(warehouse):
    frame = warehouse.fetch("""
        source: keyed is db.table('SCHEMA.users') extend {
          dimension: label is concat(name, '!')
          primary_key: label
        }
        source: large is orders extend { join_one: keyed on keyed.id = user_id; where: amount > 5 }
        query: q is users extend { join_many: large right on large.id = id }
          -> { aggregate: n is large.keyed.count(), total is large.keyed.credit.sum() }
    """)
    assert frame.rows() == [(1, 100)]


PLANS = {
    "nested_loop": "enable_hashjoin=off enable_mergejoin=off enable_material=off",
    "parallel": "parallel_setup_cost=0 parallel_tuple_cost=0 min_parallel_table_scan_size=0",
}


def plan_of(database, settings):
    """Return the steps by which Postgres runs the view `q`. The settings stay."""
    for setting in ["jit=off", *settings.split()]:
        database.sql(f"SET {setting}")
    [([plan],)] = database.sql(f"EXPLAIN (ANALYZE, FORMAT JSON) TABLE {database.table('q')}")

    def steps(step, in_worker):
        yield step | {"in_worker": in_worker}
        for inner in step.get("Plans", []):
            yield from steps(inner, in_worker or "Workers Planned" in step)

    return list(steps(plan["Plan"], False))


@pytest.mark.databases("postgres")
@pytest.mark.parametrize(
    ("plan", "source", "u"),
    [
        ("nested_loop", "sales extend { join_one: u is shoppers on u.id = user_id }", "u."),
        ("parallel", "sales extend { join_one: u is shoppers on u.id = user_id }", "u."),
        ("parallel", "shoppers extend { join_many: s is sales inner on s.user_id = id }", ""),
    ],
    ids=["nested_loop", "parallel", "first_source"],
)
def test_postgres_makes_up_the_key_of_a_row_only_once(warehouse, plan, source, u):
    database = warehouse.database
    database.sql(f"""
        CREATE TABLE {database.table("sales")} AS
        SELECT n % 2 + 1 AS user_id, n % 3 AS shop FROM generate_series(1, 6000) AS n;
        ALTER TABLE {database.table("users")} SET (parallel_workers = 0);
        ANALYZE {database.table("sales")}, {database.table("users")}
    """)
    warehouse.build(f"""
        source: sales is db.table('SCHEMA.sales')
        source: shoppers is db.table('SCHEMA.users')
        #(dagster) materialize=view optimize=false
        query: q is {source} -> {{
          group_by: {"shop" if u else "s.shop"}
          aggregate: n is {u}count(), total is {u}credit.sum()
        }}
    """)
    # One worker may happen to read all the sales, so the result alone would not show the fault.
    [scan] = [s for s in plan_of(database, PLANS[plan]) if s.get("Relation Name") == "users"]
    assert (scan["Actual Loops"], scan["in_worker"]) == (1, False)
    assert warehouse.rows("q", "n total") == [(2, 150)] * 3


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("key", ["id", "k"], ids=["column", "computed"])
def test_postgres_can_look_up_the_rows_of_a_join_that_has_a_primary_key(warehouse, key):
    database = warehouse.database
    database.sql(f"CREATE INDEX ON {database.table('orders')} (user_id)")
    warehouse.build(f"""
        source: sales is db.table('SCHEMA.orders') extend {{
          dimension: k is concat(user_id, '-', id)
          primary_key: {key}
        }}
        #(dagster) materialize=view optimize=false
        query: q is users extend {{ join_many: sales on sales.user_id = id }}
          -> {{ aggregate: n is sales.count() }}
    """)
    plan = plan_of(database, PLANS["nested_loop"] + " enable_seqscan=off")
    assert any("user_id = " in step.get("Index Cond", "") for step in plan)
    assert warehouse.rows("q") == [(3,)]


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("suspended", [None, "steady-keys"], ids=["corrected", "still_needed"])
def test_a_made_up_key_survives_a_lookup_by_two_other_sources(warehouse, request, suspended):
    """Postgres then joins the users to the sales anew for each shop."""
    v8.call_once("suspend", suspended)
    request.addfinalizer(lambda: v8.call_once("suspend", None))
    database = warehouse.database
    shops, sales = database.table("shops"), database.table("sales")
    database.sql(f"""
        CREATE TABLE {shops} AS SELECT id, id % 100 AS a, id % 100 AS b, id % 100 AS c
          FROM generate_series(1, 500) AS id;
        CREATE TABLE {sales} AS SELECT shop, user_id
          FROM generate_series(1, 500) AS shop, generate_series(1, 200) AS user_id;
        CREATE INDEX ON {sales} (shop, user_id);
        ANALYZE {shops}, {sales}, {database.table("users")}
    """)
    frame = warehouse.fetch("""#(dagster) optimize=false
    query: q is db.table('SCHEMA.sales') extend {
        join_one: s is db.table('SCHEMA.shops') on s.id = shop
        join_one: u is db.table('SCHEMA.users') on u.id = user_id
    } -> { where: s.a = 1, s.b = 1, s.c = 1, u.id < 3; aggregate: n is u.count() }""")
    assert (frame.item() == 2) == (suspended is None)


@pytest.mark.databases("postgres")
@pytest.mark.parametrize(
    ("join", "where", "row", "filtered"),
    [
        ("left", "id = 1, a.amount > 0", (1, 1), {"users", "orders"}),
        ("full", "(id ?? 0) != 1", (2, 2), set()),
    ],
    ids=["left", "full"],
)
def test_only_rows_that_pass_the_filters_get_a_made_up_key(warehouse, join, where, row, filtered):
    warehouse.build(f"""
        source: large is db.table('SCHEMA.orders') extend {{ where: amount > 15 }}
        #(dagster) materialize=view optimize=false
        query: q is db.table('SCHEMA.users') extend {{
          join_one: u is users on u.id = id
          join_many: a is large {join} on a.user_id = id
        }} -> {{ where: {where}; aggregate: n is count(), m is a.count(), k is u.count() }}
    """)
    steps = plan_of(warehouse.database, "")
    keyed = [step for step in steps if "CTE" in step.get("Subplan Name", "")]
    assert len(keyed) == 2
    assert {step["Relation Name"] for step in keyed if "Filter" in step} == filtered
    assert warehouse.rows("q", "n m") == [row]


@pytest.mark.databases("postgres")
def test_a_filter_on_a_nest_is_not_moved_to_where_keys_are_made_up(warehouse):
    frame = warehouse.fetch("""query: q is orders -> { group_by: user_id; nest: a is { group_by: id } }
        extend { join_many: users on users.id = user_id }
        -> { where: user_id = a.id; aggregate: n is count(), m is users.count() }
    """)
    assert frame.rows() == [(1, 1)]
