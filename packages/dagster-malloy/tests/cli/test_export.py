import json

import pytest

from dagster_malloy import MalloyResource
from dagster_malloy.engine.options import RunOptions
from dagster_malloy.engine.questions.files import open_query

FILES = {
    "marts/sales.malloy": """
        ##! experimental.persistence
        source: orders is duckdb.table('orders') extend {
          #" Money taken.
          # currency label="It's \\"net\\""
          measure: revenue is amount.sum()
          # bar_chart { x=user_id }
          view: per_user is {
            group_by: user_id
            aggregate: revenue
            nest: dates is { group_by: placed; order_by: placed }
          }
        }
        // Stays as it was written.
        #(dagster) schema=marts
        query: by_user is orders -> per_user
        #(dagster) materialize=snapshot merge_key=id
        query: history is duckdb.table('users') -> { select: *; order_by: id }
        #@ persist
        source: totals is orders -> { group_by: user_id; aggregate: revenue } extend {
          join_one: by_user with user_id
          measure: doubled is sum(revenue + by_user.revenue)
        }
    """,
    "reports.malloy": """
        ##(dagster) materialize=none
        import "marts/sales.malloy"
        source: people is history extend {
          join_one: totals with id
          join_one: mine is by_user with id
          join_one: notes is duckdb.table('../notes.csv') on id = notes.id
        }
        query: report is people -> {
          group_by: name, notes.note, mine.revenue
          aggregate: totals.doubled
          order_by: name
        }
        query: dates is by_user -> { group_by: dates.placed }
        query: refined is by_user + { where: amount > 9 }
    """,
}


@pytest.fixture
def package(shop, on_shop):
    shop.write(FILES)
    (shop.folder / "notes.csv").write_text("id,note\n1,base\n")
    assert on_shop("build")[0] == 0
    shop.sql("UPDATE users SET name = 'Bob' WHERE id = 2")
    assert on_shop("build")[0] == 0
    return shop.folder / "package"


def test_the_package_gives_the_same_rows_from_the_stored_tables_alone(shop, on_shop, package):
    queries = [("marts/sales.malloy", name) for name in ("by_user", "history")]
    queries += [("reports.malloy", name) for name in ("report", "dates", "refined")]
    run = MalloyResource().execute_query
    expected = [run(shop.models / f, name, database=shop.duckdb).rows() for f, name in queries]
    assert on_shop("export", "--output", package)[1].endswith("reading 3 stored tables.\n")
    # A refinement changes the query's own stages, so it needs the raw rows.
    assert run(package / "reports.malloy", "refined").rows() == expected[-1]
    shop.sql("DELETE FROM orders; DELETE FROM users")
    (shop.folder / "notes.csv").unlink()
    assert [run(package / f, name).rows() for f, name in queries[:-1]] == expected[:-1]
    assert expected[2] == [("Ann", "base", 30, 60), ("Bob", None, 5, 10)]


def test_docs_tags_and_comments_are_kept_and_our_tags_are_not(shop, on_shop, package):
    on_shop("export", "--output", package)
    with open_query(package / "marts/sales.malloy", "by_user", RunOptions(), None, {}) as (run, q):
        query = run.query(q).query
    assert query.tags == {"bar_chart": {"x": "user_id"}}
    revenue = query.fields[1]
    assert (revenue.doc, revenue.tags) == (
        "Money taken.",
        {"currency": True, "label": 'It\'s "net"'},
    )
    text = (package / "marts/sales.malloy").read_text()
    assert ("// Stays as" in text, "#(dagster)" in text, "#@ persist" in text) == (
        True,
        False,
        False,
    )


def test_what_is_not_built_stays_computed_and_is_named(shop, on_shop):
    shop.write("query: total is orders -> { aggregate: revenue }")
    _, _, notes = on_shop("export", "--output", shop.folder / "package")
    assert notes == "Computed m/total: it has not been built\n"
    assert MalloyResource().execute_query(shop.folder / "package/m.malloy", "total").item() == 35


def test_an_environments_package_reads_its_tables_under_every_name(shop, on_shop):
    model = """
        query: total is orders -> { aggregate: revenue }
        #(dagster) materialize=none
        query: named is duckdb.table('total') -> { select: * }
        #(dagster) materialize=none
        query: in_sql is duckdb.sql("SELECT total.revenue FROM total") -> { select: * }
    """
    shop.write(model)
    on_shop("build")
    shop.write(model.replace("{ aggregate", "{ where: id = 1; aggregate"))
    on_shop("build", "--env", "ann")
    on_shop("export", "--env", "ann", "--output", shop.folder / "package")
    for name in ("total", "named", "in_sql"):
        assert MalloyResource().execute_query(shop.folder / "package/m.malloy", name).item() == 10


def test_a_second_export_replaces_only_its_own_files(shop, on_shop, package):
    on_shop("export", "--output", package)
    (package / "mine.malloy").write_text("// mine")
    (shop.models / "reports.malloy").unlink()
    assert on_shop("export", "--output", package)[0] == 0
    assert {path.name for path in package.iterdir()} == {
        *("marts", "mine.malloy", "publisher.json", "malloy-config.json")
    }
    shop.write({"mine.malloy": "source: s is duckdb.table('users')"})
    assert "is not from an export" in on_shop("export", "--output", package)[2]
    assert (package / "mine.malloy").read_text() == "// mine"


@pytest.mark.parametrize("output", ["models", "models/out", "."])
def test_it_never_writes_over_the_models(shop, on_shop, output):
    before = (shop.write("query: q is users -> { select: * }") / "m.malloy").read_text()
    assert on_shop("export", "--output", shop.folder / output)[0] == 1
    assert [path.read_text() for path in shop.models.iterdir()] == [before]


def test_no_secret_reaches_the_package(shop, on_shop):
    shop.write({"m.malloy": "source: s is crm.table('t')"})
    crm = {"is": "mysql", "host": "crm", "password": "hunter2", "user": {"env": "CRM_USER"}}
    (shop.folder / "malloy-config.json").write_text(json.dumps({"connections": {"crm": crm}}))
    shop.write({"n.malloy": "source: u is duckdb.table('users')"})
    assert "without password" in on_shop("export", "--output", shop.folder / "package")[2]
    written = json.loads((shop.folder / "package/malloy-config.json").read_text())
    assert written["connections"]["crm"] == {
        "is": "mysql",
        "host": "crm",
        "user": {"env": "CRM_USER"},
    }


def test_a_table_from_older_code_is_named(shop, on_shop):
    shop.write("query: total is orders -> { aggregate: revenue }")
    on_shop("build")
    assert on_shop("export", "--output", shop.folder / "package")[2] == ""
    shop.write("query: total is orders -> { aggregate: revenue; where: amount > 5 }")
    notes = on_shop("export", "--output", shop.folder / "package")[2]
    assert "m/total was built from other code" in notes
