"""When a rollup may be read, and what must never read one."""

from datetime import timedelta

import pytest

from dagster_malloy_warehouses.build.mark import read_mark
from malloy_core.compile.compiler import Compiler
from tests_integration.rollups.conftest import BY_REGION, ROLLUP, SOURCES

READ = f"read m/{ROLLUP}"
OLD, NEW = [("n", 30), ("s", 6)], [("n", 30), ("s", 7)]
CHANGE = "UPDATE SCHEMA.sales SET amount = 7 WHERE id = 3"
ON_RAW = SOURCES.replace("is clean", "is db.table('SCHEMA.sales')")
A_DAY = timedelta(days=1)
on_duckdb = pytest.mark.databases("duckdb")


def passed_over(rows, reason):
    return rows, f"none was read: m/{ROLLUP} {reason}"


@on_duckdb
@pytest.mark.parametrize("skips", [False, True])
def test_a_rollup_holds_until_the_table_beneath_its_view_is_built_again(shop, skips):
    view = "#(dagster) materialize=view\nquery: v is clean -> { select: * }\nsource: orders is v"
    shop.write(sources=SOURCES.replace("source: orders is clean", view))
    shop.build(only="clean v", skip_unchanged=skips)
    assert shop.ask() == passed_over(OLD, "has not been built")
    shop.build(skip_unchanged=skips)
    shop.build(only="v", skip_unchanged=skips)
    assert shop.ask() == (OLD, READ)
    shop.sql(CHANGE)
    shop.build(only="clean", skip_unchanged=skips)
    assert shop.ask() == passed_over(NEW, "was built before its inputs last changed")
    assert shop.ask(max_age=A_DAY) == (OLD, READ)
    shop.build(skip_unchanged=skips)
    shop.build(skip_unchanged=skips)
    assert shop.ask() == (NEW, READ)
    shop.edit("{ select: * }\nsource", "{ select: *; where: rand() < 2 }\nsource")
    shop.build()
    assert "the clock" in shop.ask(max_age=A_DAY)[1]


@on_duckdb
def test_on_a_raw_table_it_holds_for_its_own_run_or_for_an_age(shop):
    given = "given: LEAST :: number is 0\nsource: orders is db.table('SCHEMA.sales') extend {"
    sources = SOURCES.replace("source: orders is clean extend {", f"{given} where: id > $LEAST")
    shop.write(f"query: q is {BY_REGION}", sources=sources)
    assert READ in shop.build().log
    shop.sql(CHANGE)
    assert "was built by another run" in shop.build(only="q").log
    assert shop.rows("q") == NEW
    assert shop.ask(max_age=A_DAY) == (OLD, READ)
    assert shop.ask(max_age=timedelta(0))[0] == NEW
    other = passed_over([("n", 20), ("s", 7)], "was built from other code, givens or tables")
    assert shop.ask(max_age=A_DAY, givens={"LEAST": 1}) == other


@on_duckdb
def test_no_age_accepts_other_code_or_givens_upstream(shop):
    clean = "given: LEAST :: number is 0\nquery: clean"
    view = "#(dagster) materialize=view\nquery: v is clean -> { select: *; where: id < 9 }"
    sources = SOURCES.replace("query: clean", clean).replace("* }", "*; where: id > $LEAST }")
    shop.write(sources=sources.replace("source: orders is clean", f"{view}\nsource: orders is v"))
    reason = "was built from other code, givens or tables"
    shop.build(run={"givens": {"LEAST": 1}})
    shop.build(only="clean")
    assert shop.ask(max_age=A_DAY) == passed_over(OLD, reason)
    shop.build()
    shop.edit("id < 9", "id < 3")
    shop.build(only="v")
    assert shop.ask(max_age=A_DAY) == passed_over(OLD[:1], reason)


@on_duckdb
def test_a_reader_of_a_stale_rollup_is_not_skipped_once_that_is_built_again(shop):
    shop.write(f"query: q is {BY_REGION}")
    shop.build(skip_unchanged=True)
    shop.sql(CHANGE.replace("sales", "clean"))
    shop.build(only="q", skip_unchanged=True)
    shop.build(only=f"q {ROLLUP}", skip_unchanged=True)
    assert shop.rows("q") == NEW
    assert "Skipped m/q" in shop.build(only=f"q {ROLLUP}", skip_unchanged=True).log


@on_duckdb
def test_a_raw_view_that_reads_the_clock_is_never_rolled_up(shop):
    shop.sql("CREATE VIEW SCHEMA.so_far AS SELECT * FROM SCHEMA.sales WHERE placed < now()")
    shop.write(sources=SOURCES.replace("is clean", "is db.table('SCHEMA.so_far')"))
    assert "may depend on the clock" in shop.build().log


@on_duckdb
def test_a_raw_view_is_not_trusted_across_a_table_that_only_the_reader_waits_for(shop):
    shop.sql("CREATE VIEW SCHEMA.lately AS SELECT * FROM SCHEMA.sales WHERE id > 0")
    queries = f'query: q is {BY_REGION}\n#(dagster) deps=["m/clean"]\nquery: after is {BY_REGION}'
    shop.write(queries, sources=SOURCES.replace("is clean", "is db.table('SCHEMA.lately')"))
    log = shop.build().log
    assert f"m/q: Rollup: {READ}" in log
    assert f"m/after: Rollup: none was read: m/{ROLLUP} does not wait for m/clean" in log


@on_duckdb
def test_on_a_file_it_holds_while_the_contents_do(shop):
    copy = f"COPY SCHEMA.sales TO '{shop.models / 'sales.parquet'}'"
    shop.sql(copy)
    shop.write(sources=SOURCES.replace("is clean", "is db.table('sales.parquet')"))
    shop.build()
    shop.sql(copy)
    assert shop.ask() == (OLD, READ)
    shop.sql(f"{CHANGE}; {copy}")
    assert shop.ask() == passed_over(NEW, "was built before its inputs last changed")


@on_duckdb
def test_a_rollup_is_no_part_of_its_readers_code(shop):
    def code():
        adapter = shop.database.adapter()
        mark = read_mark(adapter, shop.database.target("q"))
        adapter.close()
        return mark.fingerprint, mark.revision, mark.recipe, shop.graph().own["m", "q"].node.version

    dashboard = "source: s is orders extend {\n# dashboard\nview: d is { aggregate: n } }"
    shop.write(f"query: q is {BY_REGION}\n{dashboard}", sources=SOURCES.replace("#@", "//"))
    shop.build()
    before = code()
    shop.edit("// preaggregate", "#@ preaggregate")
    assert shop.build(changed=True).tables == [ROLLUP]
    assert shop.build(only="q d").log.count(READ) == 2
    assert code() == before
    shop.edit("order_day, region", "region")
    assert shop.build(changed=True).tables == ["orders__rollup__region"]
    assert shop.prune() == {ROLLUP: ""}


@on_duckdb
def test_views_and_checks_on_staged_rows_read_no_rollup(shop):
    shop.write(f"""
        #(dagster) materialize=view
        query: v is {BY_REGION}
        #(dagster) blocking
        query: check_small is orders -> {{ aggregate: revenue; having: revenue > 36 }}
        query: check_later is orders -> {{ aggregate: n; having: n > 3 }}
    """)
    shop.build()
    shop.sql(CHANGE)
    assert shop.attempt().checks == {"check_small": False}
    shop.edit("> 36", "> 99")
    shop.build(only="clean")
    assert shop.rows("v") == NEW


@on_duckdb
def test_an_environment_reads_the_rollup_of_the_tables_that_it_reads(shop):
    shop.write()
    shop.build()
    assert shop.ask(env="alice") == (OLD, READ)
    shop.sql(CHANGE)
    shop.build("alice", only="clean")
    assert shop.ask(env="alice", max_age=A_DAY)[0] == NEW
    shop.build("alice")
    assert (shop.ask(env="alice"), shop.ask()) == ((NEW, READ), (OLD, READ))


@pytest.mark.databases("postgres")
def test_no_rollup_is_read_past_a_policy_or_a_view_that_knows_its_reader(shop):
    shop.write(sources=ON_RAW)
    shop.build()
    assert shop.ask(max_age=A_DAY) == (OLD, READ)
    shop.sql("ALTER TABLE SCHEMA.sales RENAME TO every_sale")
    shop.sql("CREATE VIEW SCHEMA.sales AS SELECT * FROM SCHEMA.every_sale WHERE current_user > ''")
    assert "may depend on the clock, chance or the user" in shop.ask(max_age=A_DAY)[1]
    shop.sql("CREATE POLICY everyone ON SCHEMA.every_sale USING (true)")
    shop.sql("ALTER TABLE SCHEMA.every_sale ENABLE ROW LEVEL SECURITY")
    assert "has a row or masking policy" in shop.ask(max_age=A_DAY)[1]


@on_duckdb
def test_a_false_join_is_refused_though_a_rollup_would_cover_the_query(shop):
    shop.create("users", "id tier", "1, 'a'", "1, 'b'")
    join = "order_day is u.tier\njoin_one: u is db.table('SCHEMA.users') on u.id = user_id"
    query = "query: q is orders -> { group_by: order_day; aggregate: n }"
    shop.write(query, sources=SOURCES.replace("order_day is placed.day", join))
    built = shop.attempt()
    assert (built.tables, built.error.count("matches several rows")) == (["clean"], 2)


@on_duckdb
def test_a_join_is_verified_for_the_rollup_and_not_again_for_its_readers(shop, monkeypatch):
    verified, claims = [], Compiler.claims

    def noting(self, node, *arguments):
        verified.append(node.name)
        return claims(self, node, *arguments)

    monkeypatch.setattr(Compiler, "claims", noting)
    join = "order_day is u.region\njoin_one: u is clean on u.id = user_id"
    queries = """
        query: covered is orders -> { aggregate: n; nest: v is { group_by: order_day } }
        query: other is orders -> { group_by: order_day, id }
    """
    shop.write(queries, sources=SOURCES.replace("order_day is placed.day", join))
    shop.build()
    assert verified == [ROLLUP, "other"]
