from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from malloy_core.compile.linker import Program
from malloy_core.errors import ModelError


def origins(query):
    return {f.name: {(o.table, o.column) for o in f.origins} for f in query.fields}


def test_a_query_gives_sql_order_docs_and_tags(compile_q, db):
    query = compile_q("query: q is orders -> { group_by: users.name; aggregate: revenue }")
    assert db.execute(query.sql).fetchall() == [("Ann", 30), ("Bo", 5)]
    assert query.order_by == (("revenue", "desc"),)
    revenue = query.fields[1]
    assert (revenue.doc, revenue.tags, revenue.measure) == (
        "Money taken.",
        {"currency": True},
        True,
    )


def test_columns_are_traced_through_joins_stages_renames_and_sql(compile_q):
    query = compile_q("""
        source: doubled is duckdb.sql("SELECT id, amount * 2 AS twice FROM orders") extend {
          rename: key is id
          join_one: orders on key = orders.id
        }
        query: q is doubled -> { group_by: who is upper(orders.users.name); aggregate: t is twice.sum() }
          -> { select: who, more is t + 1, one is 1 }
    """)
    assert origins(query) == {
        "who": {("users", "name")},
        "more": {("orders", "amount")},
        "one": set(),
    }


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            "WITH o AS (FROM orders) SELECT o.*, u.name FROM o JOIN users u ON u.id = user_id",
            {"id": {("orders", "id")}, "name": {("users", "name")}},
        ),
        (
            "SELECT name, id FROM users UNION ALL SELECT * FROM swapped",
            {n: {("users", n), ("swapped", n)} for n in ("id", "name")},
        ),
        (
            "SELECT * FROM swapped UNION ALL SELECT name, id FROM users",
            {n: {("users", n), ("swapped", n)} for n in ("id", "name")},
        ),
        (
            "WITH u AS (SELECT max(id), 1 AS one FROM users UNION SELECT 1, id FROM orders) FROM u",
            {"max(id)": set(), "one": {("orders", "id")}},
        ),
        (
            "SELECT name, amount FROM orders JOIN users ON users.id = user_id",
            {"name": {("users", "name")}, "amount": {("orders", "amount")}},
        ),
        (
            "WITH o AS (FROM orders) SELECT placed AS d, COLUMNS('amount') FROM o",
            {"d": {("orders", "placed")}},
        ),
        (
            "SELECT placed, n FROM orders UNPIVOT (n FOR what IN (id, amount))",
            {"placed": {("orders", "placed")}, "n": {("orders", "id"), ("orders", "amount")}},
        ),
        ("SELECT * FROM orders, range(2)", {"placed": {("orders", "placed")}}),
        ("SELECT o.*, r.* FROM orders o, range(2) r", {"placed": {("orders", "placed")}}),
        (
            "SELECT placed, COLUMNS('amount') FROM orders JOIN users ON users.id = user_id",
            {"placed": {("orders", "placed")}},
        ),
        (
            "SELECT id, COLUMNS('name') FROM users UNION BY NAME FROM swapped",
            {"id": {("users", "id"), ("swapped", "id")}},
        ),
    ],
    ids=[
        *("star_and_join", "union_of_star", "star_of_union", "unnamed", "bare", "columns", "pivot"),
        *("function", "two_stars", "columns_and_join", "by_name"),
    ],
)
def test_each_column_of_a_sql_block_is_traced(compile_q, db, sql, expected):
    db.execute("CREATE TABLE swapped AS SELECT name, id FROM users")
    found = origins(compile_q(f'query: q is duckdb.sql("{sql}") -> {{ select: * }}'))
    assert {name: found[name] for name in expected} == expected


def test_sql_blocks_are_traced_only_on_request_or_for_a_watermark(load, compiler_for):
    project = load("""
        source: block is duckdb.sql("SELECT placed AS d FROM orders")
        query: plain is block -> { select: d }
        #(dagster) refresh=incremental watermark=d
        query: incremental is block -> { select: d }
    """)
    names, traced = project.modules["m.malloy"].names, {"d": {("orders", "placed")}}
    quick = compiler_for(project, traces_sql=lambda node: False)
    assert origins(quick.compile(names["plain"])) == {"d": set()}
    assert origins(quick.compile(names["incremental"])) == traced
    # The SQL is in the cache by now, without its lineage.
    assert origins(compiler_for(project).compile(names["plain"])) == traced


def test_a_fault_elsewhere_in_the_file_does_not_fail_a_query(rows):
    assert rows("""
        source: gone is duckdb.table('no_such_table')
        query: bad is orders -> { group_by: nope }, q is orders -> { aggregate: revenue }
    """) == [(35,)]


def test_an_unknown_field_is_reported_where_the_user_wrote_it(compile_q):
    with pytest.raises(ModelError) as caught:
        compile_q("query: q is orders -> {\n  group_by: nope\n}")
    assert str(caught.value).startswith(
        "m.malloy:10:13: 'nope' is not defined\n  |   group_by: nope"
    )


def test_a_missing_table_is_reported_at_its_line(compile_q):
    with pytest.raises(ModelError, match=r"m\.malloy:9:\d+: .*no_such_table"):
        compile_q("source: s is duckdb.table('no_such_table')\nquery: q is s -> { select: * }")


def test_truncated_and_shifted_dates_stay_dates(rows):
    assert rows("""query: q is orders -> {
        where: id = 2
        group_by: m is placed.month
        nest: n is { group_by: next is placed + 1 day, g is greatest(1, id) }
    }""") == [(date(2024, 2, 1), [{"next": date(2024, 2, 7), "g": 2}])]


BY_USER = "query: by_user is orders -> { group_by: user_id; aggregate: revenue }\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("by_user -> { select: revenue }", [(99,)]),
        ("by_user", [(1, 99)]),
        (
            "users extend { join_one: by_user with id } -> { aggregate: by_user.revenue.sum() }",
            [(99,)],
        ),
        ('duckdb.sql("""SELECT revenue FROM %{ by_user }""") -> { select: * }', [(99,)]),
        ("by_user + { where: user_id = 2 }", [(2, 5)]),
        (
            "by_user extend { join_one: b is (by_user + { limit: 5 }) with user_id }"
            " -> { select: revenue, was is b.revenue }",
            [(99, 30)],
        ),
    ],
)
def test_a_stored_query_is_read_unless_it_is_refined(rows, db, text, expected):
    db.execute("CREATE TABLE kept AS SELECT 1 AS user_id, 99 AS revenue")
    assert rows(f"{BY_USER}query: q is {text}", {"by_user": "kept"}) == expected


def test_a_stored_query_is_read_even_when_its_own_inputs_are_gone(rows, db):
    db.execute("CREATE TABLE kept AS SELECT 1 AS user_id, 99 AS revenue; DROP TABLE orders")
    assert rows(f"{BY_USER}query: q is by_user -> {{ select: revenue }}", {"by_user": "kept"}) == [
        (99,)
    ]


def test_a_persisted_source_keeps_its_extensions(rows, db):
    db.execute("CREATE TABLE kept AS SELECT 7 AS amount")
    text = """
        #@ persist
        source: p is orders -> { select: amount } extend { dimension: twice is amount * 2 }
        query: q is p -> { select: twice }
    """
    assert rows(text, {"p": "kept"}) == [(14,)]


def test_source_parameters_work_as_written(rows):
    assert rows("""
        source: over(floor::number is 0) is orders extend { where: amount > floor }
        query: q is over(floor is 5) -> { aggregate: revenue }
    """) == [(30,)]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("string", "it's \\ '; --"),
        ("number", 2**60 + 1),
        ("number", Decimal("1.25")),
        ("date", date(2024, 2, 29)),
        ("boolean", False),
    ],
)
def test_a_given_arrives_as_its_value(rows, kind, value):
    text = f"given: G :: {kind}\nquery: q is users -> {{ group_by: g is $G }}"
    assert rows(text, values={"G": value}) == [(value,)]


def test_givens_reach_sql_blocks_and_inline_givens(rows):
    text = '''
        given: LEAST :: number is 0
        given: inline STRICT :: boolean is $LEAST > 5
        query: q is duckdb.sql("""FROM %{ orders -> { where: amount >= $LEAST; select: id, s is $STRICT } }""")
          -> { select: * }
    '''
    assert rows(text, values={"LEAST": 20}) == [(2, True)]


@pytest.mark.parametrize(
    ("values", "message"), [({}, "'G' has no value.*run config"), ({"G": "x"}, r"G: number")]
)
def test_a_missing_or_mistyped_given_is_named(compile_q, values, message):
    with pytest.raises(ModelError, match=message):
        compile_q(
            "given: G :: number\nquery: q is orders -> { where: id = $G; select: id }",
            values=values,
        )


def test_only_givens_that_filter_are_reported(compile_q):
    query = compile_q("""
        given: A :: number is 1, B :: number is 2, C :: number is $A
        query: q is orders extend { dimension: cut is $C } -> { where: id > cut; select: b is $B }
    """)
    assert set(query.givens) == {"A", "C"}


@pytest.mark.parametrize("kind", ["timestamp", "timestamptz"])
def test_each_further_partition_is_served_without_v8(rows, forbid_v8, kind):
    text = f"""
        given: PARTITION_START :: {kind}, PARTITION_END :: date, PARTITION_KEY :: string
        query: q is orders -> {{
          timezone: 'Asia/Tokyo'
          where: placed_at >= $PARTITION_START
          aggregate: n is count()
          group_by: e is $PARTITION_END, k is $PARTITION_KEY
        }}
    """

    def partition(*start):
        moment = datetime(*start, tzinfo=ZoneInfo("America/New_York"))
        return {
            "PARTITION_START": moment,
            "PARTITION_END": moment + timedelta(days=1),
            "PARTITION_KEY": str(start[2]),
        }

    assert rows(text, partition=partition(2024, 1, 4, 22)) == [(3, date(2024, 1, 5), "4")]
    forbid_v8()
    assert rows(text, partition=partition(2024, 1, 5, 0)) == [(2, date(2024, 1, 6), "5")]


def test_a_repeat_needs_no_v8_until_a_schema_changes(rows, db, forbid_v8):
    text = "query: q is users -> { where: id = 1; select: * }"
    assert rows(text) == [(1, "Ann")]
    db.execute("ALTER TABLE users ADD COLUMN age INT DEFAULT 4")
    assert rows(text) == [(4, 1, "Ann")]
    forbid_v8()
    assert rows(text) == [(4, 1, "Ann")]


def test_a_damaged_cache_entry_is_a_miss(rows, cache_dir):
    text = "query: q is orders -> { where: amount > 5; aggregate: revenue }"
    assert rows(text) == [(30,)]
    for entry in cache_dir.iterdir():
        entry.write_bytes(entry.read_bytes().replace(b">5", b">1"))
    assert rows(text) == [(30,)]


@pytest.mark.parametrize(
    "source",
    [
        "duckdb.table('data/é x.csv')",
        "duckdb.table('data/*.csv')",
        """duckdb.sql("SELECT * FROM read_csv('data/é x.csv')")""",
        """duckdb.sql(\"""SELECT n FROM 'data/é x.csv'\""")""",
    ],
)
def test_a_data_file_is_found_above_the_models(compile_q, db, tmp_path, source):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "é x.csv").write_text("n\n4\n")
    query = compile_q(f"query: q is {source} -> {{ select: n }}")
    assert db.execute(query.sql).fetchall() == [(4,)]
    [(table, column)] = origins(query)["n"]
    assert ("data/" in table, column) == (True, "n")


def test_a_missing_data_file_says_where_it_was_looked_for(compile_q, tmp_path):
    with pytest.raises(ModelError, match=r'"x\.csv" does not exist\. Looked in .*models'):
        compile_q("query: q is duckdb.table('x.csv') -> { select: * }")


@pytest.mark.parametrize(
    ("body", "zoned"),
    [
        ("select: t", ()),
        ("aggregate: latest is max(t)", ()),
        ("group_by: d is t.day", ("the timestamptz t",)),
        ("where: t > @2024; select: t", ("the timestamptz t",)),
        ("select: n is now", ("now",)),
    ],
)
def test_what_a_time_zone_could_affect_is_reported(compile_q, body, zoned):
    text = f"""query: q is duckdb.sql("SELECT TIMESTAMPTZ '2024-01-01' AS t") -> {{ {body} }}"""
    assert compile_q(text).zoned == zoned


@pytest.mark.parametrize(
    "block",
    [
        '''"""SELECT '🙂' AS e, 'a.csv' AS name FROM %{ users -> { select: id; limit: 1 } }, 'a.csv'"""''',
        r"""'SELECT \'a.csv\' AS name FROM read_csv([\'a.csv\'])'""",
        '''"""SELECT 'a.csv' AS name FROM "a.csv" t"""''',
        '''"SELECT 'a.csv' AS name FROM a.csv"''',
    ],
)
def test_a_files_name_is_replaced_only_where_it_is_read(rows, tmp_path, block):
    (tmp_path / "a.csv").write_text("n\n4\n")
    assert rows(f"query: q is duckdb.sql({block}) -> {{ select: name, also is 'a.csv' }}") == [
        ("a.csv", "a.csv")
    ]


def test_a_timestamp_given_with_an_offset_is_that_instant(rows):
    text = "given: G :: timestamp\nquery: q is users -> { group_by: g is $G }"
    assert rows(text, values={"G": "2024-01-01T03:00:00+01:00"}) == [(datetime(2024, 1, 1, 2),)]


@pytest.mark.parametrize(("tag", "expected"), [("", [(7,)]), ("#@ -persist", [(5,)])])
def test_a_source_that_opts_out_of_persistence_is_computed_afresh(rows, db, tag, expected):
    db.execute("CREATE TABLE kept AS SELECT 7 AS amount")
    text = f"""
        #@ persist
        source: p is orders -> {{ where: id = 3; select: amount }}
        source: between is p extend {{ dimension: same is amount }}
        {tag}
        source: s is between extend {{ join_one: p on true }}
        query: q is s -> {{ where: p.amount = 7; select: same }}
    """
    assert rows(text, {"p": "kept"}) == expected


def test_a_repeat_run_links_each_query_of_a_chain_once(load, compiler_for, forbid_v8, monkeypatch):
    links = "".join(f"query: q{n + 1} is q{n} -> {{ select: * }}\n" for n in range(30))
    project = load("query: q0 is duckdb.table('users') -> { select: id }\n" + links)
    stored = {node: node.name for node in project.nodes()}
    linked, add = [], Program._add
    monkeypatch.setattr(Program, "_add", lambda *args: linked.append(args) or add(*args))

    def run():
        compiler = compiler_for(project)
        return [compiler.compile(node, stored).sql for node in stored]

    first = run()
    assert len(linked) < 5 * len(stored)
    linked.clear()
    forbid_v8()
    assert run() == first
    assert len(linked) == len(stored)


def test_a_query_on_a_stored_one_follows_a_schema_change_beneath(compile_q, db):
    text = "query: up is users -> { select: * }\nquery: q is up -> { select: * }"
    assert len(compile_q(text, {"up": "kept"}).fields) == 2
    db.execute("ALTER TABLE users ADD COLUMN age INT")
    assert len(compile_q(text, {"up": "kept"}).fields) == 3


def test_another_thread_compiles_while_a_database_is_asked_for_a_schema(load, compiler_for, db):
    project = load("""
        query: slow is duckdb.table('orders') -> { aggregate: n is count() }
        query: q is duckdb.table('users') -> { aggregate: n is count() }
    """)
    compiler, names = compiler_for(project), project.modules["m.malloy"].names
    describe, compiled = compiler._catalog.describe_table, []

    def describe_slowly(connection, path):
        if path == "orders":
            compiled.append(pool.submit(compiler.compile, names["q"]).result(timeout=20))
        return describe(connection, path)

    compiler._catalog.describe_table = describe_slowly
    with ThreadPoolExecutor(1) as pool:
        compiled.append(compiler.compile(names["slow"]))
    assert [db.execute(query.sql).fetchone() for query in compiled] == [(2,), (3,)]
