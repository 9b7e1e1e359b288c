"""Which queries a rollup covers."""

from datetime import datetime

import pytest

from tests_integration.rollups.conftest import BY_REGION, ROLLUP, SOURCES

READ = f"read m/{ROLLUP}"


def test_marts_read_the_rollup_on_every_database(shop):
    shop.write("""
        query: monthly is orders -> {
          group_by: m is month(placed)
          aggregate: revenue, basket, north is revenue { where: region = 'n' }
        }
        query: nobody is orders -> { where: region = 'w'; aggregate: n, revenue, basket }
    """)
    assert f"m/monthly: Rollup: {READ}." in shop.build().log
    assert shop.rows("monthly") == [(1, 10, 10, 10), (2, 26, 13, 20)]
    assert shop.rows("nobody") == [(0, 0, None)]
    # Only the marks say whether our own tables have changed, so this shows what is read.
    shop.sql("DELETE FROM SCHEMA.clean WHERE TRUE")
    assert shop.ask() == ([("n", 30), ("s", 6)], READ)


@pytest.mark.databases("duckdb")
def test_a_query_is_matched_by_what_it_computes(shop):
    shop.write("""
        source: north is orders extend { where: region = 'n' }
        source: large is orders extend { where: amount > 6 }
        source: doubled is orders extend { rename: old is revenue; measure: revenue is 2 * old }
        source: other is orders extend { rename: old is revenue; measure: revenue is id.sum() }
        source: western is orders extend { timezone: 'America/New_York' }
        source: one(r::string) is orders extend { where: region = r; view: v is { aggregate: n } }
    """)
    shop.build()
    days = "group_by: order_day, region; aggregate: buyers; order_by: 1, 2"
    january, february = datetime(2024, 1, 31), datetime(2024, 2, 1)
    months = "group_by: m is month(placed); aggregate: n; order_by: m"
    for text, (rows, reason) in {
        "north -> { aggregate: revenue }": ([(30,)], READ),
        "doubled -> { aggregate: revenue, s is sum(amount) }": ([(72, 36)], READ),
        "one(r is 's') -> v": ([(1,)], READ),
        "one(r is 'x') -> v + { aggregate: revenue, basket }": ([(0, 0, None)], READ),
        "orders -> { where: placed ? @2024-02; aggregate: n }": ([(2,)], READ),
        "orders -> { group_by: region; aggregate: s is n / all(n); limit: 1 }": (
            [("n", 2 / 3)],
            READ,
        ),
        "orders -> { nest: v is { aggregate: n } } -> { select: v.n }": ([(3,)], READ),
        f"orders -> {{ {days} }}": (
            [(january, "n", 1), (february, "n", 1), (february, "s", 1)],
            READ,
        ),
        "orders -> { aggregate: buyers }": ([(2,)], "only for exactly its own grain"),
        "large -> { aggregate: revenue }": ([(30,)], "does not have `amount` in its grain"),
        "other -> { aggregate: revenue }": ([(6,)], "does not store `sum(id)`"),
        f"western -> {{ {months} }}": ([(1, 2), (2, 1)], "does not have `placed`"),
        "orders -> { where: placed >= @2024-02-01 06:00; aggregate: n }": ([(1,)], "`placed`"),
        "orders -> { select: id; order_by: id; limit: 1 }": ([(1,)], "covers no stage"),
    }.items():
        found, said = shop.ask(text)
        found = [
            tuple(x.replace(tzinfo=None) if isinstance(x, datetime) else x for x in r)
            for r in found
        ]
        assert (found, reason in said) == (rows, True), (text, said)


@pytest.mark.databases("duckdb")
def test_the_smallest_rollup_is_read_and_weeks_cover_no_months(shop):
    tags = '#@ preaggregate grain="order_week"\n#@ preaggregate grain="order_week, id"'
    sources = SOURCES.replace("order_day is placed.day", "order_week is placed.week")
    shop.write(sources=sources.replace('#@ preaggregate grain="order_day, region"', tags))
    shop.build()
    assert shop.ask("orders -> { aggregate: n }") == ([(3,)], "read m/orders__rollup__order_week")
    rows, said = shop.ask("orders -> { group_by: m is month(placed); aggregate: n; order_by: m }")
    assert (rows, said.startswith("none was read")) == ([(1, 1), (2, 2)], True)


@pytest.mark.databases("duckdb")
@pytest.mark.parametrize(
    ("join", "checks", "reason"),
    [
        ("join_one: u is T on u.id = user_id", None, "read m/"),
        ("join_one: u is T on u.id >= user_id", None, "read m/"),
        ("join_one: u is T inner on u.id = user_id", None, "an inner join"),
        ("join_one: u is T on u.id = user_id", False, "was not verified"),
        ("join_many: u is T on u.id = user_id", None, "only for exactly its own grain"),
    ],
)
def test_a_join_that_only_the_rollup_makes_must_not_change_the_rows(shop, join, checks, reason):
    is_unique = join.startswith("join_one") and checks is None
    shop.create("users", "id tier", "1, 'a'", *["1, 'b'"] * (not is_unique))
    join = join.replace("T", "db.table('SCHEMA.users')")
    sources = SOURCES.replace("order_day is placed.day", f"order_day is u.tier\n{join}")
    shop.write(f"query: q is {BY_REGION}", sources=sources.split("basket is")[0] + "}\n")
    log = shop.build(model_checks=checks).log
    assert shop.rows("q") == [("n", 30), ("s", 6)]
    assert reason in log


@pytest.mark.databases("duckdb")
def test_texts_that_a_collation_takes_for_equal_are_not_rolled_up(shop):
    shop.sql("ALTER TABLE SCHEMA.sales ALTER region TYPE VARCHAR COLLATE NOCASE")
    shop.sql("UPDATE SCHEMA.sales SET region = 'N' WHERE id = 3")
    query = "query: q is orders -> { group_by: c is ascii(region); aggregate: n }"
    shop.write(query, sources=SOURCES.replace("is clean", "is db.table('SCHEMA.sales')"))
    assert "in which different texts are equal" in shop.build().log
    assert shop.rows("q") == [(78, 1), (110, 2)]


@pytest.mark.databases("duckdb")
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("amount.avg()", "amount.stddev()", "`basket` uses stddev()"),
        ("placed.day", "days(placed to now)", "the clock"),
        ("placed.day", "rand()", "rand()"),
        ("order_day, region", "regoin", "regoin"),
    ],
)
def test_a_rollup_that_cannot_be_used_fails_and_its_readers_are_built(shop, old, new, reason):
    shop.write(f"query: q is {BY_REGION}", sources=SOURCES.replace(old, new))
    built = shop.attempt()
    assert ("m.malloy:7" in built.error, reason in built.error) == (True, True), built.error
    assert built.tables == ["clean", "q"]
    assert shop.rows("q") == [("n", 30), ("s", 6)]


@pytest.mark.databases("duckdb")
def test_a_failed_rollup_stops_only_what_names_its_table(shop):
    table = f"db.table('SCHEMA.{ROLLUP}')"
    shop.write(f"""
        query: q is {BY_REGION}
        query: named is {table} -> {{ select: region }}
        query: joined is orders extend {{ join_many: r is {table} on r.region = region }} -> {{
          aggregate: revenue
        }}
    """)
    shop.build()
    assert len(shop.ask(f"m/{ROLLUP}")[0]) == 3
    shop.edit("amount.avg()", "amount.stddev()")
    assert shop.attempt().tables == ["clean", "q"]


@pytest.mark.databases("postgres")
def test_values_that_group_together_may_still_be_told_apart(shop):
    shop.sql("UPDATE SCHEMA.sales SET placed = TIMESTAMP '2024-01-01 00:00:00.6'")
    shop.sql("ALTER TABLE SCHEMA.sales ALTER region TYPE numeric USING round(1, user_id)")
    sources = SOURCES.replace("placed.day", "placed.second, y is year(placed)")
    shop.write(sources=sources.replace("day, region", "day, region, y"))
    shop.build()
    assert shop.ask("orders -> { group_by: s is second(placed) }")[0] == [(1,)]
    for text in "region::string", "concat(region, '')":
        assert len(shop.ask(f"orders -> {{ group_by: s is {text} }}")[0]) == 2
    assert shop.ask("orders -> { group_by: s is y::string, region }")[1].startswith("read")
