"""Givens, parameters and SQL functions keep each digit in sums and nests."""

from decimal import Decimal

import dagster as dg
import pytest

from dagster_malloy import MalloyError, MalloyResource
from tests_integration.contract.facts import PRICE, REAL_SERVERS, Facts


@pytest.fixture
def facts(warehouse):
    return Facts(warehouse)


def fetch_with(facts, query, **givens):
    declared = "".join(f"given: {name} :: number\n" for name in givens)
    path = facts.warehouse.write(facts.model(f"{query}\n").replace("query:", f"{declared}query:"))
    path.write_text(f"##! experimental.givens\n{path.read_text()}")
    resource = MalloyResource()
    return resource.execute_query(path, "q", givens=givens, database=facts.database.resource)


KEPT = {"given": "price * $N", "trunc": "trunc(price, 1)", "div": "div(big, 1) + small"}


@pytest.mark.databases("postgres", "trino")
@pytest.mark.parametrize("number", KEPT.values(), ids=KEPT)
def test_a_given_div_and_trunc_keep_their_digits_in_a_nest(facts, number):
    nested = f"{{ where: id = 1; nest: n is {{ group_by: v is {number} }} }} -> {{ select: n.v }}"
    for value in 3, Decimal("1.005"):
        plain = fetch_with(facts, f"facts -> {{ where: id = 1; select: v is {number} }}", N=value)
        assert not plain["v"].dtype.is_float()
        assert fetch_with(facts, f"facts -> {nested}", N=value).item() == plain.item()


@pytest.mark.databases("postgres", "trino", "snowflake", "redshift")
def test_a_given_keeps_its_digits_in_a_sum_across_a_fan_out(facts):
    query = "facts -> { aggregate: a is sum(price * $N), sold }"
    total = fetch_with(facts, query, N=Decimal("1.005")).item(0, 0)
    assert (total,) == facts.sql("SUM({price} * 1.005)")


RATED = """
    source: rated(rate::number is 2) is facts extend {
      dimension: cost is price * rate
      measure: costs is cost.sum()
      view: sums is { aggregate: v is costs, sold }
      view: nested is { nest: n is { group_by: cost } } -> { aggregate: v is n.cost.max() }
    }
    source: fixed is rated(rate is 1.005)
    source: passed(share::number) is facts extend { join_one: r is rated(rate is share) on r.id = id }
"""


def with_parameters(facts, query, tags=""):
    return facts.model(query).replace("query:", f"{RATED}{tags}\nquery:")


@pytest.mark.databases("postgres", "trino")
@pytest.mark.parametrize(
    ("query", "rate"),
    [
        ("rated -> nested", 2),
        ("rated(rate is 1.005) -> nested", 1.005),
        ("fixed extend { where: id = 1 } -> nested", 1.005),
        ("fixed -> { nest: n is sums } -> { select: n.v }", None),
        (
            "passed(share is 0.5 + 1) -> { where: id = 1; nest: n is { group_by: r.cost } }"
            " -> { select: n.cost }",
            1.5,
        ),
    ],
    ids=["default", "argument", "bound", "sum", "joined"],
)
def test_a_parameter_keeps_its_digits_in_a_nest(facts, query, rate):
    plain = facts.sql(f"MAX({{price}} * {rate})" if rate else "SUM({price} * 1.005)")
    assert facts.warehouse.fetch(with_parameters(facts, query)).rows() == [plain]


@pytest.mark.databases("postgres", "trino", "snowflake", "redshift", "bigquery")
@pytest.mark.parametrize("tags", ["", "#(dagster) optimize=false"], ids=["planned", "unplanned"])
def test_each_use_of_a_parameter_has_its_own_type_in_a_sum_across_a_fan_out(facts, tags):
    rate = 3 if facts.database.name == "bigquery" else 1.005  # There, that would be a float.
    joins = f"join_one: a is rated on a.id = id, b is rated(rate is {rate}) on b.id = id"
    query = f"facts extend {{ {joins} }} -> {{ aggregate: x is a.costs, y is b.costs, sold }}"
    row = facts.warehouse.fetch(with_parameters(facts, query, tags)).row(0)
    assert row[:2] == facts.sql(f"SUM({{price}} * 2), SUM({{price}} * {rate})")


@pytest.mark.databases("postgres", "trino", "snowflake", "redshift", "bigquery")
def test_a_well_known_sql_function_keeps_its_digits_in_a_sum_across_a_fan_out(facts):
    sums = "a is sum(coalesce!(price, 0)), b is sum(round!(price, 1))"
    row = facts.fetch(f"facts -> {{ aggregate: {sums}, sold }}").row(0)
    assert row[:2] == facts.sql("SUM({price}), SUM(ROUND({price}, 1))")


@pytest.mark.databases("postgres")
def test_a_parameter_keeps_its_digits_through_a_long_chain_of_joins(facts):
    """Each argument names the parameter twice, which must not double the work at each level."""
    chain = "".join(
        f"source: s{n}(rate::number is 1) is facts extend {{ join_one: j is"
        f" {f's{n - 1}' if n else 'rated'}(rate is rate + rate) on j.id = id; dimension: c is price * rate }}\n"
        for n in range(30)
    )
    query = "s29(rate is 1.5) -> { where: id = 1; nest: n is { group_by: j.c } } -> { select: n.c }"
    assert facts.warehouse.fetch(with_parameters(facts, query, chain)).item() == PRICE * 3


def nested_and_read(facts, number, key=1):
    """Return a number from a nest in a DataFrame, and from a stage that reads the nest."""
    nested = f"facts -> {{ where: id = {key}; nest: n is {{ group_by: v is {number} }} }}"
    whole, read = facts.fetch(nested), facts.fetch(f"{nested} -> {{ select: n.v }}")
    return [whole.row(0)[0][0]["v"], read.item()]


@pytest.mark.databases("postgres", "trino")
@pytest.mark.parametrize(
    "number",
    [
        "cbrt!(price)",
        "sql_number('${tiny} / 3')",
        "sql_number('${TABLE}.tiny * 1e-40')",
        "sql_number('${TABLE}.huge * 1e40')",
        """sql_number("${price} * CAST('Infinity' AS DOUBLE PRECISION)")""",
    ],
    ids=["call", "quotient", "tiny", "huge", "infinite"],
)
def test_a_float_from_sql_stays_a_float_in_a_nest(facts, number):
    plain = float(facts.fetch(f"facts -> {{ where: id = 1; select: v is {number} }}").item())
    assert [(type(v), v) for v in nested_and_read(facts, number)] == [(float, plain)] * 2


@pytest.mark.databases("trino")
def test_a_nest_refuses_a_number_of_unknown_type_that_a_float_would_change(facts):
    number = "sql_number('${price} + 0')"
    with pytest.raises(MalloyError, match=r"v is 12345678901234567.89.*decimal\(21,2\)"):
        nested_and_read(facts, number)
    assert nested_and_read(facts, f'{number}::"decimal(21,2)"') == [PRICE, PRICE]
    assert nested_and_read(facts, number, key=3) == [-5.55, -5.55]
    assert nested_and_read(facts, "sql_number('${big} - 1')") == [2**53, 2**53]


@pytest.mark.databases("postgres", "trino")
def test_a_partitions_given_keeps_its_digits_in_a_nest(facts):
    nested = "where: id = $PARTITION_KEY; group_by: id; nest: n is { group_by: v is price + $PARTITION_KEY }"
    declared = "given: PARTITION_KEY :: number\n#(dagster) partition_by=id\nquery:"
    model = facts.model(f"facts -> {{ {nested} }} -> {{ select: id, n.v }}").replace(
        "query:", declared
    )
    keys = dg.StaticPartitionsDefinition(["1"])
    assets = facts.warehouse.load(f"##! experimental.givens\n{model}", partitions_def=keys)
    assert facts.warehouse.run(assets, partition_key="1").success
    assert facts.warehouse.rows("q") == [(1, PRICE + 1)]


@pytest.mark.databases("postgres", "trino")
def test_stored_floats_take_the_exact_numbers_that_they_keep(facts):
    """An earlier release stored floats where it did not know a number's type."""
    is_trino = facts.database.name == "trino"
    number = "price * 1.5" if is_trino else "price + 0.7071067811865476 * (id - 1)"
    stage = "group_by: id; nest: n is { group_by: v is %s }" if is_trino else "select: id, v is %s"
    keys = dg.StaticPartitionsDefinition(["1", "2", "3"])

    def run(key, value):
        model = facts.model(f"facts -> {{ {stage % value} }}")
        model = model.replace("query:", "#(dagster) partition_by=id\nquery:")
        return facts.warehouse.run(
            facts.warehouse.load(model, partitions_def=keys), partition_key=key
        )

    assert run("3", f"({number})::string::number").success
    assert run("2", number).success
    assert "no longer fits" in run("1", number).error
    [(_, kept), _] = facts.warehouse.rows("q")
    assert kept == ([(0.015,)] if is_trino else 0.7171067811865476)


@REAL_SERVERS
def test_a_decimal_is_compared_with_every_digit_of_a_literal_or_given(facts):
    near = PRICE + Decimal("0.01")
    tests = f"a is price = {PRICE}, b is price = {near}, c is price < $N, d is price in ({near}, 0)"
    frame = fetch_with(facts, f"facts -> {{ where: id = 1; select: {tests} }}", N=near)
    assert frame.rows() == [(True, False, True, False)]
