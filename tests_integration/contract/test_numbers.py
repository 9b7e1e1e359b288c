"""Sums and nests keep each digit, compared with plain SQL on the same database."""

from decimal import Decimal

import dagster as dg
import pyarrow as pa
import pytest

from dagster_malloy import MalloyResource
from malloy_core import v8
from tests_integration.contract.facts import NESTS, PRICE, REAL_SERVERS, Facts


@pytest.fixture
def facts(warehouse):
    return Facts(warehouse)


def test_exact_numbers_have_an_exact_sum_across_a_fan_out(facts):
    sums = "a is small.sum(), b is big.sum(), total, c is fine.sum(), d is taxed.sum()"
    sums += ", e is price.sum() { where: id > 1 }, f is big.sum() { where: id < 0 }"
    plain = "SUM({small}), SUM({big}), SUM({price}), SUM({fine}), SUM({price} * {small})"
    if facts.database.name == "bigquery":  # A DataFrame holds nine places of a BIGNUMERIC.
        facts.warehouse.build(facts.model("facts -> { aggregate: c is fine.sum(), sold }"))
        assert facts.warehouse.rows("q", "c") == [(Decimal("1.123456789012345681"),)]
        sums, plain = sums.replace("fine.sum", "id.sum"), plain.replace("fine", "id")
    frame = facts.fetch(f"facts -> {{ aggregate: {sums}, sold }}").drop("sold")
    assert frame.row(0) == (*facts.sql(plain), Decimal("-5.54"), 0)
    if facts.database.name == "snowflake":  # With fewer, a quotient of sums would lose digits.
        assert [type_.scale for type_ in frame.dtypes] == [6, 6, 6, 18, 6, 6, 6]
        return
    unjoined = facts.fetch(f"facts -> {{ aggregate: {sums} }}")
    # Redshift's sum of bigints is a bigint, and that of its stand-in is not.
    names = ["a", "total", "c", "d"] if facts.database.name == "redshift" else frame.columns
    assert frame[names].schema == unjoined[names].schema


def test_floats_of_any_size_have_their_sum_and_average_across_a_fan_out(facts):
    names = ("tiny", "huge", "mixed")
    pairs = [(function, name) for name in names for function in ("sum", "avg")]
    pairs += [("avg", "small"), ("avg", "big")]
    measures = ", ".join(f"{name}_{function} is {name}.{function}()" for function, name in pairs)
    row = facts.fetch(f"facts -> {{ aggregate: {measures}, sold }}").drop("sold").row(0)
    plain = facts.sql(", ".join(f"{function}({{{name}}})" for function, name in pairs[:6]))
    expected = (*plain, 3999999999 / 3, 18014398509481987 / 3)
    assert tuple(map(float, row)) == pytest.approx(expected, rel=1e-14, abs=0)


def test_a_sum_is_exact_through_views_stages_and_sql_blocks(facts):
    [total] = facts.sql("SUM({price})")
    joined = "extend { join_many: orders on orders.user_id = id }"
    staged = "-> { aggregate: total is cost.sum(), sold is orders.count() }"
    for query in (
        "facts -> totals",
        "facts -> total + sold",
        "facts -> { aggregate: total is sum(price::number), sold }",
        "facts -> { extend: { dimension: cost is price } aggregate: total is cost.sum(), sold }",
        "facts -> totals + { where: id > 0 }",
        f"facts -> {{ group_by: id; aggregate: cost is total }} {joined} {staged}",
        f"facts -> {{ select: id, cost is abs(price) * sign(price) ?? 0 }} {joined} {staged}",
        'db.sql("""SELECT * FROM %{ facts -> totals } AS t""") -> { select: total }',
    ):
        assert facts.fetch(query)["total"].to_list() == [total], query


@REAL_SERVERS
def test_a_sum_of_a_type_that_only_the_database_knows_is_exact(facts):
    sums = "a is source.sum(sql_number('${price}')), b is source.sum(sql_number('${big}'))"
    row = facts.fetch(f"facts -> {{ aggregate: {sums}, sold }}").row(0)
    assert row[:2] == facts.sql("SUM({price}), SUM({big})")


@REAL_SERVERS
def test_a_sum_across_a_fan_out_takes_floats_of_every_size(facts):
    sums = "a is sum(huge * 1e250), b is sum(tiny * 1e-250), c is sum(tiny + 'Infinity'::number)"
    row = facts.fetch(f"facts -> {{ aggregate: {sums}, sold }}").row(0)
    assert row[:3] == pytest.approx((3.9e280, 6e-262, float("inf")), rel=1e-14, abs=0)


@REAL_SERVERS
def test_a_cast_makes_a_float_of_a_sum_across_a_fan_out(facts):
    type_ = "double" if facts.database.name == "trino" else "double precision"
    frame = facts.fetch(f'facts -> {{ where: id = 2; aggregate: a is total::"{type_}", sold }}')
    assert frame.rows() == [(0.01, 1)]


def test_a_sum_of_reals_has_the_digits_of_a_double(facts):
    for more in ("", ", sold"):
        frame = facts.fetch(f"facts -> {{ aggregate: a is single.sum(){more} }}")
        assert frame["a"].to_list() == [16777217.5]
    running = "select: id, single; calculate: a is sum_moving(single, 5); order_by: id"
    assert facts.fetch(f"facts -> {{ {running} }}")["a"][2] == 16777217.5


NEST = """facts -> {
    where: id = %d
    group_by: id
    nest: items is {
      group_by: price, fine, large is big ?? 0, tiny
      nest: sums is { aggregate: total, most is greatest(min(id) - 9, 1.25::"%s") }
    }
}"""
ITEMS = {
    "long": (1, {"price": PRICE, "fine": Decimal("1e-18"), "tiny": 1e-12}),
    "short": (2, {"price": Decimal("0.01"), "fine": Decimal("2e-18"), "tiny": 2.5e-12}),
}


def nest(facts, digits):
    types = {"bigquery": "numeric", "postgres": "numeric(4,2)"}
    return NEST % (ITEMS[digits][0], types.get(facts.database.name, "decimal(4,2)"))


@NESTS
@pytest.mark.parametrize("digits", ITEMS)
def test_a_nest_keeps_its_decimals_in_a_dataframe(facts, digits):
    key, item = ITEMS[digits]
    more = {"large": 2**53 + 1, "sums": {"total": item["price"], "most": Decimal("1.25")}}
    assert facts.fetch(nest(facts, digits)).rows() == [(key, [item | more])]


@NESTS
@pytest.mark.parametrize("digits", ITEMS)
def test_a_nest_keeps_its_decimals_in_a_table_and_for_its_readers(facts, digits):
    query, price = nest(facts, digits), ITEMS[digits][1]["price"]
    read = "-> { group_by: items.price, items.large, items.sums.total, twice is items.price * 2 }"
    facts.warehouse.build(facts.model(f"{query}\nquery: r is q {read}"))
    expected = [(price, 2**53 + 1, price, price * 2)]
    assert facts.warehouse.rows("r") == expected
    assert facts.fetch(f"{query} {read}").rows() == expected


@REAL_SERVERS
def test_lists_and_records_keep_their_decimals(facts):
    rows = f'db.sql("SELECT price, ARRAY[price] AS prices FROM {facts.table} WHERE id = 1")'
    listed = f"{rows} -> {{ select: prices, made is [price], r is {{ price }} }}"
    read = "select: prices.each, other is made.each, r.price"
    assert facts.fetch(f"{listed} -> {{ {read} }}").rows() == [(PRICE, PRICE, PRICE)]
    nested = facts.fetch(f"{listed} -> {{ nest: n is {{ select: id is 1, prices, made, r }} }}")
    item = {"id": 1, "prices": [PRICE], "made": [PRICE], "r": {"price": PRICE}}
    assert nested.rows() == [([item],)]


@REAL_SERVERS
def test_sums_across_a_fan_out_work_in_groups_nests_and_filters_without_a_key(facts):
    frame = facts.fetch("""db.table('SCHEMA.facts') extend { join_many: orders on true } -> {
        group_by: id
        aggregate: whole is all(price.sum()), sold is orders.count()
        aggregate: other is source.sum(sql_number('ABS(${price}) + 0'))
        nest: n is { group_by: fine; aggregate: a is price.sum(), b is tiny.sum(), c is small.avg() }
        having: price.sum() > 0 and price.sum() < 1 or big.sum() = 1
        order_by: id
    }""")
    [whole] = facts.sql("SUM({price})")
    two = {"fine": Decimal("2e-18"), "a": Decimal("0.01"), "b": 2.5e-12, "c": 2e9}
    three = {"fine": Decimal("1.123456789012345678"), "a": Decimal("-5.55"), "b": 2.5e-12, "c": -1}
    assert frame.rows() == [(2, whole, 3, two["a"], [two]), (3, whole, 3, -three["a"], [three])]


@REAL_SERVERS
def test_a_composite_source_has_exact_sums(facts):
    parts = "compose(facts, facts extend { dimension: other is 1 })"
    model = facts.model(
        f"{parts} -> {{ aggregate: total, sold; nest: n is {{ aggregate: total }} }}"
    )
    path = facts.warehouse.write(model)
    path.write_text(f"##! experimental.composite_sources\n{path.read_text()}")
    frame = MalloyResource().execute_query(path, "q", database=facts.database.resource)
    [total] = facts.sql("SUM({price})")
    assert frame.rows() == [(total, 3, {"total": total})]


@pytest.mark.databases("postgres", "trino")
def test_cached_sql_follows_a_column_whose_type_changes(facts):
    table = facts.database.table("costs")
    query = f"db.table('{table}') extend {{ join_many: orders on true }}"
    query += " -> { aggregate: total is cost.sum(), n is orders.count() }"
    for type_, cost in ("INTEGER", 1), ("DECIMAL(9,3)", Decimal("1.125")), ("REAL", 2**-30):
        facts.database.sql(f"DROP TABLE IF EXISTS {table}")
        facts.database.sql(f"CREATE TABLE {table} AS SELECT CAST({cost} AS {type_}) AS cost")
        [(total, _)] = facts.fetch(query).rows()
        assert (total, type(total)) == (cost, type(cost))


@pytest.mark.databases("postgres")
def test_a_nested_numeric_with_no_scale_has_one_type_in_every_batch(facts, monkeypatch):
    monkeypatch.setattr("dagster_malloy_warehouses.adapter.base._FETCH_ROWS", 1)
    rows = f'db.sql("SELECT * FROM (VALUES (1, {PRICE}), (2, 0.125), (3, NULL)) AS t (id, n)")'
    inner = 'nest: `a"b` is { aggregate: total is n.sum() }'
    frame = facts.fetch(f"{rows} -> {{ group_by: id; nest: o is {{ group_by: n; {inner} }} }}")
    assert frame["o"].to_list() == [
        [{"n": n, 'a"b': {"total": n or 0}}] for n in (PRICE, Decimal("0.125"), None)
    ]


@pytest.mark.databases("postgres", "trino")
@pytest.mark.parametrize(
    ("correction", "query", "right"),
    [
        ("exact-sums", "facts -> totals", PRICE - Decimal("5.54")),
        ("exact-sums", "facts -> { aggregate: a is single.sum() }", 16777217.5),
        (
            "exact-nests",
            "facts -> { nest: n is { group_by: price } } -> { aggregate: m is n.price.max() }",
            PRICE,
        ),
    ],
    ids=["fan_out", "real", "nest"],
)
def test_a_correction_is_still_needed(facts, correction, query, right):
    """When this fails after an upgrade of Malloy, delete the correction and its row in the docs."""
    v8.call_once("suspend", correction)
    try:
        unplanned = f"##(dagster) optimize=false\n{facts.model(query)}"
        assert facts.warehouse.fetch(unplanned).item(0, 0) != right
    finally:
        v8.call_once("suspend", None)


def test_a_function_takes_the_whole_of_each_argument(warehouse):
    calls = "a is div(credit + 20, 4), b is div(credit, 2 * 5), c is trunc(credit + 0.75, 1)"
    frame = warehouse.fetch(f"query: q is users -> {{ where: id = 1; select: {calls} }}")
    assert tuple(map(float, frame.row(0))) == (30, 10, 100.7)


@pytest.mark.databases("duckdb", "postgres", "trino", "snowflake", "redshift")
def test_trunc_and_div_of_decimals_are_exact(warehouse):
    calls = {
        'trunc(0.29::"decimal(4,2)", 2)': "0.29",
        'trunc(-1.159::"decimal(4,3)", 2)': "-1.15",
        'trunc(0.995::"decimal(4,3)", 2)': "0.99",
        "trunc(credit + 99, -2)": "100",
        "trunc(credit, 2)": "100",
        'div(0.3::"decimal(2,1)", 0.1::"decimal(2,1)")': "3",
        'div(-5.99::"decimal(3,2)", 3)': "-1",
    }
    listed = ", ".join(f"v{at} is {call}" for at, call in enumerate(calls))
    if warehouse.database.name in ("postgres", "redshift"):
        listed = listed.replace("decimal", "numeric")
    frame = warehouse.fetch(f"query: q is users -> {{ where: id = 1; select: {listed} }}")
    assert frame.row(0) == tuple(map(Decimal, calls.values()))


@REAL_SERVERS
def test_trunc_of_a_float_ignores_the_error_in_its_last_bit(warehouse):
    """As floats, 17.7 / 3 is 5.8999999999999995 and 0.29 * 100 is 28.999999999999996."""
    calls = """a is trunc((credit - 82.3)::"decimal(3,1)" / 3, 2), b is trunc(-29 / credit, 2),
        c is trunc(29 / credit * 100, 0), d is trunc(5.8999999999 * credit / 100, 2)"""
    if warehouse.database.name == "postgres":
        calls = calls.replace("decimal", "numeric")
    frame = warehouse.fetch(f"query: q is users -> {{ where: id = 1; select: {calls} }}")
    assert tuple(map(float, frame.row(0))) == (5.9, -0.29, 29, 5.89)


@pytest.mark.databases("snowflake")
def test_a_product_is_summed_at_the_scale_that_snowflake_gives_it(facts, monkeypatch):
    """Its stand-in adds the two scales up, so this reads the SQL."""
    sent = []
    monkeypatch.setattr(
        "dagster_malloy_warehouses.snowflake.adapter.SnowflakeAdapter.fetch",
        lambda self, query: sent.append(query.sql) or pa.table({"a": [0]}),
    )
    facts.fetch("facts -> { aggregate: a is sum(fine * fine), sold }")
    assert "DECIMAL(38,18)" in sent[0]


@pytest.mark.databases("postgres", "trino")
def test_an_integer_is_read_from_a_nest_however_it_was_written(facts):
    nested = "facts -> { where: id = 1; nest: n is { group_by: rounded is round(id, 1), small } }"
    read = "select: n.rounded, twice is n.small + n.small"
    assert facts.fetch(f"{nested} -> {{ {read} }}").rows() == [(1, 4_000_000_000)]


@pytest.mark.databases("duckdb", "snowflake")
def test_a_partitioned_table_whose_trunc_is_a_float_carries_on(warehouse):
    """That is how 0.3.0 stored it."""
    names = dg.StaticPartitionsDefinition(["Ann", "Bo"])
    for name, cast in ("Ann", '::"double"'), ("Bo", ""):
        stage = f'select: name, part is trunc(credit * 0.0123::"decimal(5,4)", 2){cast}'
        model = f"#(dagster) partition_by=name\nquery: q is users -> {{ {stage} }}"
        result = warehouse.run(warehouse.load(model, partitions_def=names), partition_key=name)
        assert result.success, result.error
    assert warehouse.rows("q") == [("Ann", 1.23), ("Bo", 0.61)]


@pytest.mark.databases("duckdb", "postgres", "redshift")
def test_ln_and_a_remainder_take_any_mix_of_exact_numbers(warehouse):
    row = "CAST(7.5 AS DECIMAL(9,2)), 2, CAST(3 AS SMALLINT), CAST(10000000000 AS BIGINT)"
    warehouse.create("t", "d i s b", [row])
    values = {
        "round(ln(d), 2)": 2.01,
        "d % i": 1.5,
        "d % 2": 1.5,
        "b % d": 2.5,
        "b % s": 1,
        "s % i": 1,
        "div(d, i)": 3,
        "div(b, s)": 3333333333,
    }
    listed = ", ".join(f"n{index} is {value}" for index, value in enumerate(values))
    frame = warehouse.fetch(f"query: q is db.table('SCHEMA.t') -> {{ select: {listed} }}")
    assert list(map(float, frame.row(0))) == list(values.values())


@pytest.mark.databases("duckdb", "redshift")
def test_a_remainder_may_be_of_a_quotient(warehouse):
    stage = "where: id = 3; select: a is (amount / 2) % 2, b is div(-amount / 2, 2)"
    assert warehouse.fetch(f"query: q is orders -> {{ {stage} }}").rows() == [(0.5, -1)]
