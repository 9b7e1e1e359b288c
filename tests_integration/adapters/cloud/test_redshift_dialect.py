"""Each way in which Redshift differs from Postgres gives the right value, or a refusal by name.

The stand-in would accept Postgres's SQL too, so the tests also look at the SQL itself.
"""

import re
from datetime import date, datetime
from decimal import Decimal

import pytest

from malloy_core.compile.catalog import Catalog
from malloy_core.compile.compiler import Compiler
from malloy_core.compile.files.data_files import DataFiles
from malloy_core.config import load_config
from malloy_core.errors import ModelError
from malloy_core.project.files import Scope
from malloy_core.project.loader import load_project

pytestmark = pytest.mark.databases("redshift")

NOT_ON_REDSHIFT = re.compile(
    r"ARRAY|JSON|GENERATE_SERIES|STRING_AGG|DECIMAL\(65|MAKE_INTERVAL|NUM_NULLS|::NUMERIC|::bit"
    r"|\b(AGE|SUBSTR|CONCAT|DIV|LOG|STARTS_WITH|GEN_RANDOM_UUID)\(|LOCALTIMESTAMP|EPOCH|\bE'"
    r"|FILTER \(|VARCHAR(?!\()|\*1\.0/|'g'\)",
    re.IGNORECASE,
)
MODEL = """
source: users is warehouse.table('{schema}.users')
source: orders is warehouse.table('{schema}.orders') extend {{
  join_one: users on user_id = users.id
}}
query: q is orders -> {{ {body} }}
"""


class AdapterCatalog(Catalog):
    def __init__(self, adapter):
        self.adapter = adapter

    def dialect(self, connection):
        return self.adapter.dialect

    def describe_table(self, connection, path):
        return self.adapter.describe_table(path)

    def describe_query(self, connection, sql):
        return self.adapter.describe_query(sql)

    def fetch_anew(self, connection, sql):
        return self.adapter.execute(sql)[0]


@pytest.fixture
def compiled(database, tmp_path):
    """Return a function from a query's body to its SQL and its rows."""
    users, orders = database.table("users"), database.table("orders")
    database.sql(f"CREATE TABLE {users} (id INT, credit DECIMAL(9, 2))")
    database.sql(f"INSERT INTO {users} VALUES (1, 0.25), (2, 0.25), (3, 100)")
    database.sql(
        f"CREATE TABLE {orders} (n INT, user_id INT, note VARCHAR(9), d DATE, t TIMESTAMP);"
        f"INSERT INTO {orders} VALUES (1, 1, 'banana', '2024-01-31', '2024-01-31 03:00:00.75'),"
        " (2, 1, NULL, NULL, NULL), (5, 2, NULL, NULL, NULL), (6, 9, NULL, NULL, NULL)"
    )
    adapter = database.adapter()

    def compiled(body):
        (tmp_path / "m.malloy").write_text(MODEL.format(schema=database.schema, body=body))
        project = load_project(Scope.of(tmp_path))
        compiler = Compiler(
            project, AdapterCatalog(adapter), DataFiles(tmp_path, load_config(tmp_path))
        )
        sql = compiler.compile(project.modules["m.malloy"].names["q"]).sql
        assert not NOT_ON_REDSHIFT.search(sql), sql
        return sql, adapter.execute(sql)

    return compiled


@pytest.mark.parametrize(
    ("expression", "value", "spelling"),
    [
        ("n / 3", 1 / 3, "AS DOUBLE PRECISION)/3"),
        ("round(n / 3, 2)", Decimal("0.33"), "DECIMAL(38,15)), 2)"),
        ("round(n * 2.5)", 3, "DECIMAL(38,15)"),
        ("trunc(n * 2 / 3, 2)", Decimal("0.66"), "DECIMAL(38,15)), 2)"),
        ("div(n - 8, 2)", -3, "MOD("),
        ("log(n * 4, 2)", 2, "LN("),
        ("is_nan(n)", False, "'NaN'"),
        ("greatest(n, 3, 2)", 3, "GREATEST("),
        ("least(n, nullif(n, 1))", None, "IS NULL"),
        ("concat(note, n, nullif(note, 'banana'), '!')", "banana1!", "||"),
        ("n::string", "1", "VARCHAR(65535)"),
        ("(n = 1)::string", "true", "WHEN FALSE THEN 'false'"),
        ("concat(n = 2, '!', n)", "false!1", "WHEN FALSE THEN 'false'"),
        ("'north'", "north", "CAST('north' AS VARCHAR(256))"),
        ("note ~ 'ba%'", True, "LIKE 'ba%'"),
        ("substr(note, -3, 2)", "an", "SUBSTRING("),
        ("starts_with(note, 'ban')", True, "STRPOS("),
        ("trim(note, 'ab')", "nan", "BTRIM("),
        ("regexp_extract(note, r'n.')", "na", "REGEXP_SUBSTR("),
        ("regexp_extract(note, r'\\d')", None, r"'\\d'"),
        ("replace(note, r'^b', 'B')", "Banana", "'^b', CAST('B' AS VARCHAR(256)))"),
        ("replace(note, '.', 'x')", "banana", "REPLACE("),
        (r"'it\'s \\ a\nb'", "it's \\ a\nb", r"'it''s \\ a\nb'"),
        ("d + 1 month", date(2024, 2, 29), "DATEADD('month'"),
        ("d - 1 quarter", date(2023, 10, 31), "DATEADD('month', -3"),
        ("t - n hours", datetime(2024, 1, 31, 2, 0, 0, 750000), "DATEADD('hour'"),
        ("d.week", date(2024, 1, 28), "INTERVAL '1 day'"),
        ("seconds(t to @2024-01-31 03:00:02)", 1, "DATEDIFF('microsecond'"),
        ("weeks(d to @2024-01-18)", -1, "DATEDIFF("),
        ("months(d to @2024-03-30)", 1, "EXTRACT(MONTH"),
        ("years(d to @2022-01-31)", -2, "EXTRACT(YEAR"),
        ("t < now", True, "GETDATE()"),
    ],
    ids=lambda part: re.sub(r"\W+", "_", str(part)),
)
def test_an_expression_has_its_value_in_sql_that_redshift_takes(
    compiled, expression, value, spelling
):
    sql, rows = compiled(f"where: n = 1; select: x is {expression}")
    assert rows == [(value,)]
    assert spelling in sql


def test_an_average_of_integers_keeps_its_fraction(compiled):
    sql, rows = compiled("aggregate: mean is n.avg(), small is avg(n) { where: n < 3 }")
    assert rows == [(3.5, 1.5)]
    assert sql.count("AVG(") == sql.count("AS DOUBLE PRECISION)") == 2


def test_windows_have_frames_and_average_in_floats(compiled):
    sql, rows = compiled(
        "group_by: n; order_by: n; calculate: mean is avg_moving(n, 1), top is first_value(n)"
    )
    assert rows == [(1, 1, 1), (2, 1.5, 1), (5, 3.5, 1), (6, 5.5, 1)]
    assert "AVG(CAST(" in sql
    assert sql.count("ROWS BETWEEN") == 2


def test_sums_across_a_fan_out_count_each_row_once(compiled):
    sql, rows = compiled(
        "aggregate: a is users.credit.sum(), b is users.credit.avg(), c is n.sum()"
    )
    assert rows == [(0.5, 0.25, 14)]
    assert "STRTOL(" in sql


def test_all_gives_the_total_beside_each_group(compiled):
    _, rows = compiled("group_by: user_id; aggregate: a is n.sum(), b is all(n.sum()); order_by: 1")
    assert rows == [(1, 3, 14), (2, 5, 14), (9, 6, 14)]


def test_a_time_zone_moves_the_day(compiled):
    _, rows = compiled("timezone: 'America/New_York'; where: n = 1; select: x is t.day + 1 day")
    assert rows == [(datetime(2024, 1, 31, 5),)]


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("group_by: n; nest: by_user is { group_by: user_id }", "nest:"),
        ("group_by: n; nest: totals is { aggregate: c is count() }", "nest:"),
        ("aggregate: x is string_agg(note)", "string_agg()"),
        ("aggregate: x is users.credit.stddev()", "this aggregate function across a join"),
        ("group_by: n; calculate: x is sum_cumulative(n)", "sum_cumulative()"),
        ("group_by: n; calculate: x is lag(n, 1, 0)", "lag() with a default"),
        ("select: x is note:::number", "a safe cast"),
        ("select: x is [1, 2]", "an array"),
        ("select: x is { a is 1 }", "a record"),
        ("index: note; sample: 10", "sample:"),
    ],
    ids=range(10),
)
def test_what_has_no_equivalent_is_refused_by_name(compiled, body, name):
    with pytest.raises(ModelError, match=rf"m\.malloy:\d+.* cannot compute {re.escape(name)}"):
        compiled(body)
