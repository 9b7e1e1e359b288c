import pytest

from malloy_core.errors import ModelError
from malloy_core.project.macros.calls import CallError, expand
from malloy_core.project.macros.library import templates_in

MACROS = """
CREATE MACRO doubled(x) AS x * 2;
CREATE MACRO less(a, b) AS a - b;
CREATE MACRO quadrupled(x) AS doubled(doubled(x));
CREATE MACRO total(x) AS SUM(x);
CREATE MACRO later(date, day) AS CAST(date + INTERVAL (day) day AS date);
CREATE MACRO start_of(part, d) AS date_trunc(part, d);
CREATE MACRO shifted(list, n) AS list_transform(list, lambda id: id + n);
CREATE MACRO name_of(who) AS (SELECT o.name FROM users AS o WHERE o.id = who);
CREATE MACRO plain_name_of(who) AS (SELECT users.name FROM users WHERE users.id = who);
CREATE MACRO greeting(who) AS 'Hi ' || name_of(who);
CREATE MACRO orders_of(who) AS TABLE SELECT * FROM orders WHERE orders.user_id = who;
CREATE MACRO above(model, value, low) AS TABLE SELECT model.* FROM model WHERE value > low;
CREATE MACRO counted(model, value) AS TABLE
  SELECT count(*) AS user_id FROM model AS m GROUP BY value ORDER BY value DESC;
CREATE MACRO sized(model) AS TABLE WITH users AS (SELECT 1) SELECT count(*) FROM model, users;
create or replace macro Orphans(model, key, parent, parent_key) as table
  SELECT m.* FROM model AS m  -- Nulls are left to not_null.
  WHERE m.key IS NOT NULL AND NOT EXISTS (SELECT 1 FROM parent AS p WHERE p.parent_key = m.key);
CREATE MACRO strangers(rows_, who) AS TABLE SELECT id FROM orphans(rows_, who, users, id);
CREATE MACRO repeated(model, value) AS TABLE
  WITH c AS (SELECT *, count(*) OVER (PARTITION BY id) AS n FROM model) FROM c WHERE n > value;
CREATE MACRO missing(model, value) AS TABLE
  SELECT * FROM model WHERE NOT EXISTS (SELECT 1 FROM users WHERE users.id = value)
"""


@pytest.fixture(scope="module")
def macros():
    return templates_in({"macros.sql": MACROS})


@pytest.mark.parametrize(
    ("sql", "rows"),
    [
        ("SELECT doubled(1 + 2), 12 / doubled(3), less(1, -1), -less(1, 2)", [(6, 2, 2, 1)]),
        ("SELECT QUADRUPLED(doubled(less(3, 2))), 'doubled(1)' -- doubled()", [(8, "doubled(1)")]),
        ("SELECT total(amount) OVER () FROM orders LIMIT 1", [(35,)]),
        ("SELECT later(start_of('month', DATE '2024-01-05'), 1 + 1)::text", [("2024-01-03",)]),
        ("SELECT shifted([10], id) FROM users ORDER BY id", [([11],), ([12],)]),
        ("SELECT name_of(o.user_id) FROM orders AS o ORDER BY id", [("Ann",), ("Ann",), ("Bo",)]),
        ("SELECT name_of(id) FROM orders AS o ORDER BY id", [("Ann",), ("Bo",), (None,)]),
        ("SELECT plain_name_of(3 - id) FROM users ORDER BY id", [("Bo",), ("Ann",)]),
        ("SELECT greeting(doubled(id)) FROM orders ORDER BY id LIMIT 1", [("Hi Bo",)]),
        ("SELECT name_of((SELECT max(id) FROM users))", [("Bo",)]),
        ("SELECT name_of(id) FROM orders_of(2)", [(None,)]),
        ("SELECT sum(amount) FROM users, LATERAL orders_of(id) WHERE name = 'Ann'", [(30,)]),
        ("SELECT above.id FROM above(orders, doubled(amount), 20)", [(2,)]),
        ("SELECT * FROM counted(orders, user_id)", [(1,), (2,)]),
        ("SELECT * FROM sized(users)", [(2,)]),
        ("SELECT id FROM orphans(main.orders, id, users, id) AS m", [(3,)]),
        ("WITH p AS (FROM orders) SELECT id FROM orphans(p, id, (SELECT 1 AS m), m)", [(2,), (3,)]),
        ("SELECT * FROM strangers(above(orders, amount, 0), id)", [(3,)]),
        ("WITH a AS (SELECT 1), doubled(n) AS (SELECT 4) SELECT n FROM doubled", [(4,)]),
    ],
)
def test_a_call_means_what_its_arguments_mean_to_the_caller(db, macros, sql, rows):
    assert db.execute(expand(sql, macros)).fetchall() == rows


@pytest.mark.parametrize(
    ("macro", "sql", "value"),
    [
        ("m(j) AS coalesce(j -> 'a', '0')", "m(k)", "2"),
        ("m(j) AS json_group_object('x', j -> 'a')", "m(k)", '{"x":2}'),
        ("m(x) AS (SELECT x FROM (SELECT '{}'::JSON AS j))", "m(j -> 'a')", "1"),
        ("m(x) AS [id + x FOR id IN [10]]", "m(id)", [12]),
        ("m(year) AS extract(year FROM DATE '2024-03-01') - year", "m(id)", 2022),
        ("m(part) AS extract(part FROM DATE '2024-03-01')", "m(month)", 3),
        ("m(isodow) AS extract(isodow FROM DATE '2024-03-01') - isodow", "m(id)", 3),
        ("m(w) AS sum(id) OVER w", "m(none)", None),
        ("m(x) AS (SELECT count(*) FROM main.users WHERE main.users.id = x)", "m(id)", 1),
        ("m(users) AS (SELECT name FROM main.users WHERE id = users)", "m(id)", "Bo"),
        ("m(x) AS (SELECT users FROM (SELECT x AS n) AS users)", "m(users.id)", {"n": 2}),
        ("m(t) AS TABLE SELECT t FROM t", "(FROM m((SELECT 1 AS a)))", {"a": 1}),
        ("safe_divide(a, b) AS a / nullif(b, 0)", "safe_divide(id + 2, safe_divide(4, id))", 2),
        ("datediff(x) AS (SELECT x FROM (SELECT 7 AS id))", "datediff(id)", 2),
    ],
)  # fmt: skip
def test_no_name_in_a_body_is_mistaken_for_the_callers(db, macro, sql, value):
    rows = """(SELECT 2 AS id, '{"a":1}'::JSON AS j, '{"a":2}'::JSON AS k) AS users"""
    windows = "w AS (), none AS (ROWS BETWEEN 2 PRECEDING AND 1 PRECEDING)"
    macros = templates_in({"m.sql": f"#(dagster) macros\nCREATE MACRO {macro}"})
    sql = expand(f"SELECT {sql} FROM {rows} WINDOW {windows}", macros)
    assert db.execute(sql).fetchall() == [(value,)]


def test_other_text_and_line_numbers_stay(macros):
    sql = "select  x.doubled(1), /* é */ doubled(\n a -- first\n+b) as\tc\nfrom t"
    assert expand(sql, macros) == "select  x.doubled(1), /* é */ ((a + b) * 2)\n\n as\tc\nfrom t"


def test_comments_and_layout_of_a_body_make_no_difference():
    bodies = [
        "CAST(x/100.0+-1 AS DECIMAL(16,2))",
        "CAST ( x / 100.0 + - 1 -- a;\n AS DECIMAL (16, 2) )",
    ]
    found = {
        expand("SELECT m(a)", templates_in({"m.sql": f"CREATE MACRO m(x) AS {body}"}))
        for body in bodies
    }
    assert len(found) == 1


@pytest.mark.parametrize(
    ("macro", "sql", "expected"),
    [
        (
            "m(t, c) AS TABLE SELECT x.c FROM t AS x, `a-b.c.d` WHERE x.s = 'it\\'s' # why\n LIMIT 1",
            "SELECT * FROM m(my-project.raw.t, `a b`)",
            "SELECT * FROM (SELECT x.`a b` FROM my-project.raw.t AS x, `a-b.c.d` WHERE x.s = 'it\\'s' LIMIT 1) AS m",
        ),
        ("m(x) AS transform(a, i -> x)", "SELECT m(i)", "SELECT transform(a, i_macro_1 -> i)"),
        ("m(x) AS a.list_apply(i -> x)", "SELECT m(i)", "SELECT (a.list_apply(i_macro_1 -> i))"),
        (
            "m(t, c) AS TABLE SELECT * REPLACE (-c AS c) FROM t",
            "FROM m(u, a)",
            "FROM (SELECT * REPLACE(- a AS a) FROM u AS t) AS m",
        ),
        ("m(v) AS v:a.b::string", "SELECT m(t.j) FROM t", "SELECT (t.j:a.b::string) FROM t"),
        ("m(a) AS a >> 1 <= 2e-1", "SELECT m(b) FROM ??? t", "SELECT (b >> 1 <= 2e-1) FROM ??? t"),
    ],
)
def test_a_body_keeps_its_own_dialect(macro, sql, expected):
    assert expand(sql, templates_in({"m.sql": f"CREATE MACRO {macro}"})) == expected


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (
            "SELECT doubled(1, 2)",
            r"doubled\(x\), at macros.sql:2, takes 1 argument, and is given 2",
        ),
        ("SELECT less(1, )", "takes 2 arguments, and is given 1"),
        ("SELECT doubled(x := 1)", "in order"),
        ("SELECT doubled(1", "no closing bracket"),
        ("SELECT * FROM doubled(1)", "cannot stand in FROM"),
        ("SELECT orders_of(1)", "returns rows"),
        ("SELECT * FROM sized(1 + 2)", "as a table"),
        ("SELECT * FROM orphans(orders, 'id', users, id)", "must be the name of a column"),
        ("SELECT name_of(id) FROM orders, items", r"as in t\.id"),
        ("SELECT * FROM missing(orders, id)", "after a dot in the macro"),
        ("SELECT name_of((SELECT id FROM items)) FROM orders", r"as in t\.id"),
        ("SELECT * FROM repeated(orders, n)", 'has a column "n" of its own'),
        ("SELECT name_of(count(*)) FROM orders", "other rows to count"),
        ("WITH users AS (SELECT 1) SELECT greeting(1)", "which a CTE hides"),
        ("SELECT name_of(id) FROM ??? orders", "can parse"),
        (f"SELECT {'doubled(' * 41}1{')' * 41}", "nest over 40"),
    ],
)
def test_a_wrong_call_is_refused(macros, sql, message):
    with pytest.raises(CallError, match=message):
        expand(sql, macros)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("CREATE MACRO a(x) AS a(x)", r'b.sql:2: The macro "a" calls itself: a -> a'),
        (
            "CREATE MACRO a() AS b();\nCREATE MACRO b() AS a()",
            r"calls itself: (a -> b -> a|b -> a -> b)",
        ),
        ("CREATE MACRO ONE() AS 2", 'b.sql:2: The macro "ONE" is also defined at a.sql:1'),
        ("CREATE MACRO a(x) AS one(x)", r"b.sql:2: .* takes 0 arguments, and is given 1"),
        ("CREATE MACRO Coalesce(x) AS x", "b.sql:2: .* built-in function"),
        ("CREATE MACRO a(x, X) AS x", "two parameters of one name"),
        ("CREATE MACRO a(x := 1) AS x", "no quotes, type or default"),
        ("CREATE MACRO a() AS 1\nCREATE MACRO b() AS 2", "b.sql:3: End the macro above"),
        ("CREATE MACRO a() AS SELECT 1", "AS TABLE"),
        ("CREATE MACRO a() AS 1 FROM t", "one expression"),
        ("CREATE MACRO a() AS", "one expression"),
        ("CREATE MACRO a() AS TABLE SELECT (", "parsed as a query"),
        ("CREATE MACRO a() AS 'x", "not closed"),
        ("SELECT 1", "b.sql:2: This file is tagged macros, and this is not one"),
    ],
)
def test_a_wrong_macro_is_refused_with_its_line(text, message):
    with pytest.raises(ModelError, match=message):
        templates_in({"a.sql": "CREATE MACRO one() AS 1;", "b.sql": f"-- A comment.\n{text}"})


def test_an_expansion_that_doubles_at_every_step_is_refused():
    macros = templates_in({"m.sql": "CREATE MACRO m(x) AS x || x"})
    with pytest.raises(CallError, match="over 100,000 characters"):
        expand(f"SELECT {'m(' * 35}1{')' * 35}", macros)
    text = "".join(f"CREATE MACRO m{n + 1}() AS m{n}() || m{n}();" for n in range(60))
    with pytest.raises(ModelError, match="over 100,000 characters"):
        templates_in({"m.sql": f"CREATE MACRO m0() AS '{'x' * 1000}'; {text}"})
