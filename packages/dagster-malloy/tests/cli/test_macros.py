"""What a macro reads and does belongs to each model and check that calls it."""

import json

from dagster_malloy import MalloyResource

MACROS = """
    -- #(dagster) macros
    CREATE MACRO doubled(x) AS x * 2;
    CREATE MACRO name_of(who) AS (SELECT p.name FROM people AS p WHERE p.id = who);
    CREATE MACRO orphans(model, key, parent, parent_key) AS TABLE
      SELECT m.* FROM model AS m
      WHERE NOT EXISTS (SELECT 1 FROM parent AS p WHERE p.parent_key = m.key);
"""
FILES = {
    "macros.sql": MACROS,
    "people.sql": "-- #(dagster)\nSELECT * FROM users",
    "named.sql": "-- #(dagster)\nSELECT id, name_of(user_id) AS name FROM orders",
    "checked.sql": """
        -- #(dagster) blocking assert { small="doubled(amount) < 50" }
        -- #(dagster) assert_empty { known="orphans(user_id, people, id)" }
        SELECT * FROM orders
    """,
    "m.malloy": """
        #(dagster) assert { named="name_of(id) IS NOT NULL" }
        #(dagster) assert_empty { next_is_known="orphans(next_id, people, id)" }
        source: customers is duckdb.table('users') extend { dimension: next_id is 3 - id }
        source: sales is duckdb.table('orders') extend { measure: revenue is amount.sum() }
        query: called is sales -> { select: id, name is name_of!string(user_id) }
        query: twice is sales -> { aggregate: total is doubled!number(revenue) }
    """,
}


def test_tables_in_a_macro_are_dependencies(shop, edges):
    assets = shop.load(FILES)
    assert "people" in edges(assets)["named"] & edges(assets)["m/called"]
    reads = {
        spec.name: [dep.asset_key.path for dep in spec.additional_deps]
        for spec in assets.check_specs
    }
    assert reads == {
        "small": [],
        **{name: [["people"]] for name in ("known", "named", "next_is_known")},
    }


def test_a_query_on_one_file_calls_macros_that_the_file_does_not(shop, command):
    shop.write({"macros.sql": MACROS, "m.malloy": "source: sales is duckdb.table('orders')"})
    asked = "sales -> { aggregate: x is doubled!number(amount.sum()) }"
    more = "--database", shop.duckdb.database, "--query", asked, "--format", "csv"
    assert command("show", shop.models / "m.malloy", *more)[1].split() == ["x", "70"]


def test_an_edit_rebuilds_and_checks_what_calls_the_macro(shop, on_shop):
    shop.write(FILES)
    assert on_shop("build")[0] == 0
    assert shop.sql("FROM twice") == [(70,)]
    asked = "sales -> { where: name_of!string(user_id) = 'Bo'; select: x is doubled!(amount) }"
    assert on_shop("show", "--query", asked, "--format", "csv")[1].split() == ["x", "10"]

    def changed():
        plan = json.loads(on_shop("plan", "--changed", "--format", "json")[1])
        return {each["asset"] for each in plan if each["action"] != "skip"}

    shop.write({"macros.sql": MACROS.replace("x * 2", "x*2 /* Twice. */")})
    assert changed() == set()
    shop.write({"macros.sql": MACROS.replace("x * 2", "x * 3")})
    assert changed() == {"m/twice"}
    code, _, error = on_shop("build", "--changed")
    assert (code, "small found 1 bad row" in error) == (1, True), error
    assert shop.sql("FROM twice") == [(105,)]


def test_a_macro_reads_the_tables_of_an_environment_and_an_assertion_blocks(shop, on_shop):
    shop.write(FILES)
    assert on_shop("build")[0] == 0
    shop.write(
        {"people.sql": "-- #(dagster)\nSELECT id, upper(name) AS name FROM users WHERE id = 1"}
    )
    code, _, error = on_shop("build", "--env", "dev")
    assert (code, "known found 1 bad row" in error) == (1, True), error
    tables = dict(
        shop.sql(
            "SELECT table_name, table_schema FROM information_schema.tables WHERE table_schema <> 'main'"
        )
    )
    assert "checked" not in tables
    for name in "named", "called":
        rows = shop.sql(f"SELECT name FROM {tables[name]}.{name} ORDER BY id")
        assert rows == [("ANN",), ("ANN",), (None,)]


def test_assertions_share_the_scan_of_the_other_column_checks(shop):
    run = shop.run(
        shop.load("""
            #(dagster) not_null=[id] assert { positive="amount > 0" typo="amout > 0" }
            query: a is orders -> { select: * }
            #(dagster) not_null=[amount] assert { is_late="placed > DATE '2020-01-01'" always="1 = 1" }
            query: b is orders -> { select: * }
        """)
    )
    assert {name for name, check in run.checks.items() if not check.passed} == {"typo"}
    assert "amout" in run.error
    shared = ("not_null_amount", "is_late", "always")
    assert len({run.checks[name].metadata["compiled_sql"].value for name in shared}) == 1


def test_a_unit_test_gives_the_rows_that_a_macro_reads(shop, on_shop):
    test = """
        - name: looks up the name
          query: {}
          inputs:
            orders: [{{id: 1, user_id: 7}}]
            people: [{{id: 7, name: Zed}}]
          expect: [{{id: 1, name: Zed}}]
    """
    shop.write(
        FILES | {"named.test.yaml": test.format("named"), "m.test.yaml": test.format("called")}
    )
    code, out, error = on_shop("test")
    assert (code, "2 passed" in out + error) == (0, True), out + error


def test_an_export_needs_no_macros(shop, on_shop):
    unstored = """
        ##(dagster) materialize=none
        query: a is duckdb.table('orders') -> { select: x is doubled!number(amount); order_by: x }
        query: b is duckdb.sql("SELECT doubled(1 + 1) AS x") -> { select: x }
    """
    notebook = f">>>markdown\n# Doubled\n>>>malloy\n{unstored}"
    shop.write({"macros.sql": MACROS, "m.malloy": unstored, "n.malloynb": notebook})
    assert on_shop("export", "--output", shop.folder / "package")[0] == 0
    for file in shop.folder / "package/m.malloy", shop.folder / "package/n.malloynb":
        assert "macro" not in file.read_text()
        rows = [MalloyResource().execute_query(file, q, database=shop.duckdb).rows() for q in "ab"]
        assert rows == [[(10,), (20,), (40,)], [(4,)]]
    shop.write({"m.malloy": unstored.replace("(amount)", "(amount + 1)")})
    code, _, error = on_shop("export", "--output", shop.folder / "other")
    assert (code, "m.malloy:2" in error, "as a dimension" in error) == (1, True, True), error
