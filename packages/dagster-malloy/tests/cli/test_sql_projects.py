"""The commands, on projects of SQL models."""

import json

import dagster as dg
import pytest

from dagster_malloy import MalloyResource

TAG = "-- #(dagster)"
TYPES = """
    SELECT 1.50::DECIMAL(9, 2) AS "Unit Price", '{"a": 1}'::JSON AS "select", uuid() IS NULL AS "all",
      '00000000-0000-0000-0000-000000000001'::UUID AS source, [1, 2]::INT[2] AS pair, MAP {'a': 1} AS m,
      [{'a b': 1, 'c': [DATE '2024-01-01']}] AS nest, INTERVAL 3 DAY AS gap, 'x'::ENUM('x', 'y') AS e,
      TIME '10:00' AS t, 1::UHUGEINT AS big, 'a'::BLOB AS b, NULL::TIMESTAMP_NS AS ns, '101'::BIT AS bits,
      '%{ \"\"\" $WATERMARK' AS "é`"
"""
SHAPES = {
    "types": TYPES,
    "ordered": "FROM main.orders SELECT id, amount ORDER BY amount DESC LIMIT 2",
    "recursive": "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 3) FROM n",
    "pivoted": "PIVOT orders ON user_id USING sum(amount) GROUP BY placed ORDER BY placed",
    "enclosed": "(WITH a AS (TABLE users) SELECT column_name FROM (SUMMARIZE a))",
    "listed": "VALUES (1, 'a'), (2, 'b')",
    "01 united": "(SELECT id FROM users) UNION ALL BY NAME (SELECT 3 AS id, 'c' AS name)",
}


def test_sql_gives_the_columns_and_rows_that_the_database_would(shop, on_shop, command):
    shop.write({f"{name}.sql": f"{TAG}\n{sql}; -- The end." for name, sql in SHAPES.items()})
    inlined = {f"inner_{name}.sql": f"{TAG} materialize=none\n{s}" for name, s in SHAPES.items()}
    shop.write(inlined | {f"via_{name}.sql": f'{TAG}\nFROM "inner_{name}"' for name in SHAPES})
    shop.write(
        {"checked.sql": f'{TAG} not_null=["Unit Price", "select"] unique=[source]\nFROM types'}
    )
    assert on_shop("build")[0] == 0
    for name, sql in SHAPES.items():
        for table in name, f"via_{name}":
            assert shop.sql(f'DESCRIBE "{table}"') == shop.sql(f"DESCRIBE FROM ({sql})")
            assert shop.sql(f'FROM "{table}"') == shop.sql(sql)
    assert on_shop("show", "--query", "ordered", "--format", "csv")[1] == "id,amount\n2,20\n1,10\n"
    described = command("describe", shop.models, "types", "--database", shop.duckdb.database)[1]
    asked = on_shop("show", "--query", "ordered -> { aggregate: n is count() }", "--format", "csv")
    assert (asked[1], "Unit Price" in described) == ("n\n2\n", True)
    assert on_shop("show", "--query", "types")[0] == on_shop("validate")[0] == 0


@pytest.mark.parametrize("keyword", ["WITH", "with /* all */ recursive"])
def test_an_inlined_model_and_a_cte_never_capture_each_other(shop, on_shop, keyword):
    shop.write(
        {
            "inner.sql": f"{TAG} materialize=none\nWITH mine AS (FROM orders) SELECT id FROM mine",
            "m.malloy": "#(dagster) materialize=none\n"
            "query: people is duckdb.table('users') -> { select: id, d is @2024-01-31::date.month }",
            "q.sql": f"""{TAG}
                {keyword} orders AS (SELECT 0 AS id), users AS (SELECT 0), mine AS (SELECT 9 AS id)
                SELECT (SELECT sum(id) FROM "inner"), (SELECT count(*) FROM people), id FROM mine""",
            "s.sql": f'{TAG}\n(WITH a AS (TABLE "inner") SELECT count(*) FROM (SUMMARIZE people), a)',
            "r.sql": f'{TAG}\nWITH mine AS (FROM people) SELECT typeof(max(d)) FROM mine, "inner"',
        }
    )
    assert on_shop("build")[0] == 0
    assert (shop.sql("FROM q"), shop.sql("FROM r")) == ([(6, 2, 9)], [("DATE",)])
    assert shop.sql("FROM s") == [(6,)]


@pytest.mark.parametrize(
    "odd",
    [
        "SELECT count(*) AS n, max(amount) ! AS big FROM small",
        "SELECT count(*) AS n, factorial(max(amount)) AS big FROM query('FROM small')",
    ],
)
def test_sql_that_cannot_be_parsed_reads_the_models_that_it_states(shop, on_shop, odd):
    shop.write(
        {"small.sql": f"{TAG} table=t\nFROM orders WHERE amount < 6", "q.sql": f"{TAG}\n{odd}"}
    )
    assert "deps" in on_shop("build")[2]
    shop.write({"q.sql": f"{TAG} deps=[small]\n{odd}"})
    assert on_shop("build", "--assets", "+q")[0] == 0
    shop.write({"small.sql": f"{TAG}\nFROM orders WHERE amount < 11"})
    assert on_shop("build", "--env", "dev")[0] == 0
    assert shop.sql("FROM q UNION ALL FROM main__dev.q") == [(1, 120), (2, 3628800)]


def test_a_databases_error_has_the_line_of_the_file_that_is_at_fault(shop, on_shop):
    inner = f"{TAG} materialize=none\n-- amout\nSELECT id,\n  amout\nFROM orders"
    shop.write({"inner.sql": inner, "q.sql": f'{TAG}\nFROM "inner"'})
    shop.write({"r.sql": f"{TAG}\nSELECT 1\nFROM orders\nJOIN raw.gone ON true"})
    shop.write({"s.sql": f"{TAG} descriptions {{ idd=x }}\nSELECT id FROM users"})
    code, _, errors = on_shop("validate")
    assert code == 1
    for expected in "inner.sql:4: Binder Error", "r.sql:4: ", 's.sql:2: "descriptions"':
        assert expected in errors
    assert "LINE" not in errors


@pytest.mark.parametrize(
    ("sql", "refusal"),
    [
        ("SELECT placed, id FROM base WHERE id > 0 AND (placed >= $WATERMARK)", ""),
        ("SELECT * FROM (FROM base b WHERE b.placed >= $WATERMARK) JOIN users USING (id)", ""),
        (
            "SELECT date_trunc('month', placed) AS placed, sum(amount) FROM base"
            " WHERE base.placed >= $WATERMARK GROUP BY 1",
            "",
        ),
        ("SELECT placed, sum(amount) OVER (ORDER BY placed) FROM base", ""),
        ("SELECT placed + 9 AS placed FROM base WHERE placed >= $WATERMARK", "something other"),
        (
            "FROM (SELECT placed + 9, placed FROM base WHERE placed >= $WATERMARK) t(placed, x)",
            "something other",
        ),
        (
            "WITH RECURSIVE r AS (SELECT placed, 0 AS n FROM base WHERE placed >= $WATERMARK"
            " UNION ALL SELECT placed + 9, 1 FROM r WHERE n < 1) FROM r",
            "something other",
        ),
        ("SELECT b.placed FROM base b, base c WHERE c.placed >= $WATERMARK", "$WATERMARK"),
        ("SELECT placed FROM base WHERE NOT placed >= $WATERMARK", "something other"),
        (
            "SELECT placed, sum(amount) OVER (ORDER BY placed) FROM base WHERE placed >= $WATERMARK",
            "totals over the latest",
        ),
        ("SELECT placed, rank() OVER (ORDER BY amount) FROM base", "cannot be incremental"),
        ("SELECT placed, share FROM shares", "with the stored queries that it reads"),
    ],
)
def test_an_incremental_model_equals_a_whole_build_or_is_refused(shop, on_shop, sql, refusal):
    shop.write(
        {
            "base.sql": f"{TAG} materialize=view\nFROM orders",
            "shares.sql": f"{TAG}\nSELECT placed, amount / sum(amount) OVER () AS share FROM base",
            "q.sql": f"{TAG} refresh=incremental watermark=placed\n{sql}",
        }
    )
    code, _, errors = on_shop("build")
    assert (code, refusal in errors) == (int(bool(refusal)), True)
    if not refusal:
        shop.sql("INSERT INTO orders VALUES (1, 1, 7, '2024-02-07'), (2, 1, 3, '2024-03-02')")
        assert "merge from 2024-02-0" in on_shop("build")[2]
        whole = sql.replace("$WATERMARK", "DATE '1900-01-01'")
        assert sorted(shop.sql("FROM q")) == sorted(shop.sql(whole))


def test_a_chain_of_both_languages_carries_late_and_filtered_rows(shop, on_shop):
    tags = "refresh=incremental watermark=placed merge_key=id"
    shop.write(
        {
            "first.sql": f'{TAG} {tags} lookback="30 days"\nFROM orders',
            "m.malloy": "query: big is duckdb.table('first') -> { where: amount > 7; select: * }",
            "named.sql": f"{TAG} materialize=view\nSELECT b.*, name FROM big b JOIN users u"
            " ON u.id = b.user_id WHERE amount < 99",
            "last.sql": f"{TAG} {tags}\nSELECT id, placed, amount, name FROM named",
            "archive.sql": f"{TAG} refresh=incremental merge_key=id\nSELECT id FROM orders",
        }
    )
    assert on_shop("build")[0] == 0
    shop.sql("INSERT INTO orders VALUES (4, 2, 8, '2024-01-20'); DELETE FROM orders WHERE id = 3")
    shop.sql("UPDATE orders SET amount = 100, placed = '2024-02-08' WHERE id = 2")
    assert on_shop("build")[0] == 0
    assert shop.sql("SELECT id FROM last ORDER BY id") == [(1,), (4,)]
    assert shop.sql("SELECT count(*) FROM archive") == [(4,)]


def test_months_are_not_built_from_daily_partitions(shop):
    sql = "SELECT date_trunc('month', placed) AS m, count(*) AS n FROM orders GROUP BY 1"
    days = dg.DailyPartitionsDefinition("2024-01-01")
    assets = shop.load({"q.sql": f"{TAG} partition_by=m\n{sql}"}, partitions_def=days)
    assert "holds whole months" in shop.run(assets, partition_key="2024-01-05").error


def test_an_edit_that_would_lose_stored_rows_is_refused(shop, on_shop):
    model = f"{TAG} refresh=incremental watermark=placed merge_key=id\nSELECT id, placed"
    shop.write({"q.sql": f"{model} FROM orders"})
    on_shop("build")
    shop.sql("DELETE FROM orders WHERE id = 1")
    shop.write({"q.sql": f"{model} -- A comment.\nFROM orders"})
    assert "merge from" in on_shop("plan")[1]
    shop.write({"q.sql": f"{model}, amount FROM orders"})
    assert (on_shop("build")[0], shop.sql("SELECT count(*) FROM q")) == (1, [(3,)])


def test_a_model_is_not_built_until_it_has_been_reviewed(shop, on_shop):
    files = {
        "inner.sql": f'{TAG} materialize=none review="It read the clock"\nSELECT 1 AS n',
        "q.sql": f'{TAG}\nFROM "inner"',
        "m.malloy": '#(dagster) review="A hook"\nquery: m is duckdb.table("users") -> { select: * }',
    }
    shop.write(files)
    code, printed, _ = on_shop("plan", "--format", "json")
    assert (code, [each["action"] for each in json.loads(printed)]) == (1, ["refuse"] * 2)
    code, _, errors = on_shop("build")
    assert (code, "It read the clock" in errors, "A hook" in errors) == (1, True, True)
    assert not {"q", "m"} & set(shop.tables())
    assert on_shop("show", "--query", "q")[0] == on_shop("validate")[0] == 0


def test_a_check_is_on_what_its_tag_names(shop, on_shop):
    shop.write(
        {
            "paid.sql": f"{TAG}\nFROM orders",
            "a/counted.sql": f"{TAG} check=paid\nSELECT count(*) invalid_count FROM users, paid",
            "a/of_table.sql": f'{TAG} check="main.users"\nFROM paid, main.users WHERE false',
            "m.malloy": "#(dagster) check=paid\n"
            "query: in_malloy is duckdb.table('users') -> { where: id < 0; select: id }",
        }
    )
    errors = on_shop("build")[2]
    for expected in "counted on paid", "6 bad rows", "in_malloy on paid", "of_table on main/users":
        assert expected in errors
    shop.write({"a/counted.sql": f"{TAG} check=payed\nSELECT 1"})
    assert 'Did you mean "paid"?' in on_shop("build")[2]


def test_changes_are_built_compared_exported_and_pruned(shop, on_shop, command):
    paid = f'{TAG} unique=[id] descriptions {{ amount="Paid." }}\nSELECT id, amount FROM orders'
    total = "query: total is duckdb.table('paid') -> { aggregate: n is amount.sum() }"
    shop.write({"paid.sql": paid, "paid.malloy": total, "other.sql": f"{TAG}\nFROM users"})
    on_shop("build")
    shop.write({"paid.sql": f"{paid} WHERE id < 3"})
    assert "Built 2 tables" in on_shop("build", "--changed", "--env", "dev")[1]
    [*diffs] = json.loads(on_shop("diff", "--env", "dev", "--format", "json")[1])
    assert len(diffs) == 2

    assert on_shop("export", "--output", out := shop.folder / "out")[0] == 0
    assert sorted(each.name for each in out.glob("*.*l*y")) == [
        "other.malloy",
        "paid.malloy",
        "paid.sql.malloy",
    ]
    assert '#" Paid.' in (out / "paid.sql.malloy").read_text()
    assert MalloyResource().execute_query(out / "paid.sql.malloy", "paid").height == 3
    database = "--database", shop.duckdb.database
    assert "WHERE id < 3" in command("compile", shop.models / "paid.sql", "paid", *database)[1]

    (shop.models / "other.sql").unlink()
    assert on_shop("prune", "--assets", "other", "--yes")[0] == 0
    assert "other" not in shop.tables()


def test_without_a_warehouse_sql_models_are_dataframes_and_malloy_cli_is_refused(shop):
    files = {
        "rates.csv": "id,rate\n1,2\n",
        "rates.sql": f"{TAG} not_null=[rate]\nFROM 'rates.csv'",
        "q.sql": f"{TAG}\nSELECT rate * 3 AS n FROM rates",
    }
    assets = shop.load(files, db_resource_key=None)
    run = shop.run(assets)
    assert (run.built, run.metadata("q")["metric/n"]) == (["rates_model", "q"], 6)
    [spec] = (each for each in assets.specs if each.key.path == ["q"])
    [place] = spec.metadata["dagster/code_references"].code_references
    assert (place.file_path[-5:], place.line_number) == ("q.sql", 2)
    run = shop.run(shop.load({}, db_resource_key=None, execution_mode="cli"))
    assert "malloy-cli cannot run a SQL model" in run.error
