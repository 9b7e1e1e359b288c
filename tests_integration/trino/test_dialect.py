"""Where Malloy's own SQL for Trino is wrong. The values were worked out by hand."""

from datetime import date, datetime

import pytest

from dagster_malloy import MalloyError, MalloyResource

pytestmark = pytest.mark.databases("trino")

ROWS = """
    source: rows is db.sql(\"\"\"
      SELECT id, 2000000000 AS big, REAL '-1.5' AS ratio, CHAR 'a' AS letter,
        CAST(id AS decimal(9,0)) AS whole,
        TIMESTAMP '2024-11-02 23:59:59.999900' AS saturday, TIMESTAMP '2024-11-03 12:00:00' AS sunday,
        TIMESTAMP '2024-01-01 00:00:00.000001 UTC' AS instant,
        TIMESTAMP '2024-06-01 01:00:00 Asia/Tokyo' AS tokyo
      FROM UNNEST(ARRAY[1, 2]) AS t (id)
    \"\"\") extend { primary_key: id }
"""
LATE = datetime(2024, 11, 2, 23, 59, 59, 999900)
CASES = {
    "types": (
        "rows -> { group_by: a is ratio * 2, b is upper(letter), c is year(instant) }",
        (-3, "A", 2024),
    ),
    "functions": (
        "rows -> { group_by: a is concat('n', big), b is div(ratio, 1) }",
        ("n2000000000", -1),
    ),
    "averages": (
        "rows -> { aggregate: a is avg(whole), b is avg(id * 0.1) { where: id > 0 } }",
        (1.5, pytest.approx(0.15)),
    ),
    "moving_average": (
        "rows -> { group_by: id; calculate: a is avg_moving(id * 0.1, 1); order_by: id desc }"
        " -> { where: id = 1; select: a }",
        (pytest.approx(0.15),),
    ),
    "numbers_as_text": (
        "rows -> { group_by: a is ratio::string, b is concat(big / 8, ' ', 1 / 400, ' ', '1.5E0'),"
        " c is (0 / big):::string, d is (1 / big)::string, e is concat(1.50, ' ', big) }",
        ("-1.5", "250000000.0 0.0025 1.5E0", "0.0", "5.0E-10", "1.50 2000000000"),
    ),
    "groups_of_a_pattern": (
        r"rows -> { group_by: a is replace('ab', r'(a)(b)', '\\2\\\\1\\1'), b is replace('a', 'a', '\\1') }",
        (r"b\1a", r"\1"),
    ),
    "spans": (
        "rows -> { group_by: a is days(sunday to saturday), b is hours(sunday to saturday),"
        " c is concat(hours(saturday to sunday), 'h') }",
        (0, -12, "12h"),
    ),
    "empty_nests": (
        "rows -> { nest: a is { where: id > 2; group_by: id }"
        " nest: b is { where: id = 1; group_by: id; nest: c is { where: id > 2; group_by: big } } }",
        ([], [{"id": 1, "c": []}]),
    ),
    "instants_with_a_zone": (
        "rows -> { group_by: a is tokyo::date, b is hour(tokyo), c is tokyo.month::timestamp,"
        " d is (tokyo + 1 month)::date, e is (tokyo.day + 1 day)::timestamp }",
        (date(2024, 5, 31), 16, datetime(2024, 5, 1), date(2024, 6, 30), datetime(2024, 6, 1)),
    ),
    "weekdays": (
        "rows -> { group_by: a is day_of_week(saturday), b is day_of_week(sunday) }",
        (7, 1),
    ),
    "zones": (
        "rows -> { timezone: 'America/New_York'; group_by: a is sunday.week, b is saturday + 0 days }",
        (datetime(2024, 11, 3, 4), LATE),
    ),
    "nests": (
        "rows -> { nest: n is { group_by: saturday; aggregate: total is big.sum() } }",
        ([{"saturday": LATE, "total": 4_000_000_000}],),
    ),
    "fan_out": (
        "rows extend { join_many: other is rows on true } -> { aggregate: total is big.sum(), n is other.count() }",
        (4_000_000_000, 2),
    ),
}


@pytest.fixture
def fetch(database, tmp_path):
    def fetch(query):
        (path := tmp_path / "m.malloy").write_text(f"{ROWS}\nquery: q is {query}")
        return MalloyResource().execute_query(path, "q", database=database.resource).rows()

    return fetch


@pytest.mark.parametrize("case", CASES)
def test_a_query_gives_the_right_values(fetch, case):
    query, row = CASES[case]
    assert fetch(query) == [row]


def test_a_nest_never_rounds_what_malloy_takes_for_an_integer(fetch):
    query = "rows -> { nest: n is { where: id = 1; group_by: most is power!(id + 1, -1) %s } }"
    with pytest.raises(MalloyError, match=r"takes most for an integer.*Multiply it by 1.0"):
        fetch(query % "")
    assert fetch(query % "* 1.0") == [([{"most": 0.5}],)]
    for call in "greatest", "greatest!":
        known = query.replace("power!(id + 1, -1)", f"{call}(id, 1.5)")
        assert fetch(known % "") == [([{"most": 1.5}],)]


def test_a_stored_query_keeps_the_case_of_its_names(warehouse):
    warehouse.build("""
        query: q is orders -> { group_by: userId is user_id; nest: byDay is { aggregate: Total is revenue } }
        query: r is q -> { group_by: userId, byDay.Total }
    """)
    assert warehouse.rows("r") == [(1, 30), (2, 5)]
