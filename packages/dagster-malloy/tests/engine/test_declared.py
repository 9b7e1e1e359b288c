"""Checks that a tag or the model declares. `contract/test_declared_checks.py` has their SQL."""

from datetime import timedelta

import dagster as dg
import pytest

from dagster_malloy import MalloyError
from dagster_malloy.engine import rules
from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.options import GraphOptions
from dagster_malloy_warehouses.duckdb.adapter import DuckDBAdapter

EACH = "query: each is orders -> { select: * }\n"
TOTALS = "query: totals is each -> { group_by: user_id }\n"
MONTHS = dg.MonthlyPartitionsDefinition("2024-01-01", end_date="2024-04-01")


def failed(run):
    assert run.checks, run.error
    return {
        name: check.metadata.get("invalid_count", check.metadata.get("error")).value
        for name, check in run.checks.items()
        if not check.passed
    }


@pytest.mark.parametrize("blocking", [False, True])
def test_passing_column_checks_share_one_statement(shop, monkeypatch, blocking):
    text = """
        #(dagster) unique=[id, [user_id, placed]] not_null=[id, amount] between { amount=[0, 99] }
        #(dagster) accepted_values { user_id=[1, 2] } references { user_id="users.id" }
        #(dagster) loaded_at=placed freshness { error="9000 weeks" }
        query: each is orders -> { select: * }
    """
    statements, run = [], DuckDBAdapter.run
    monkeypatch.setattr(DuckDBAdapter, "run", lambda a, sql: statements.append(sql) or run(a, sql))
    result = shop.run(shop.load(text, blocking_checks=blocking))
    assert (len(result.checks), failed(result)) == (8, {})
    assert len([sql for sql in statements if "AS kept" in sql and "DESCRIBE" not in sql]) == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"include_sources": False},
        {"execution_mode": "dataframe"},
        {"materialization_mode": "view"},
    ],
)
def test_a_source_is_checked_with_its_filter_and_dimensions(shop, options):
    text = """
        #(dagster) unique=[user_id, id] between { doubled=[0, 30] amount=[10, 20] } blocking
        #(dagster) not_null=sibling
        source: large is orders extend {
          where: amount > 5
          join_many: others is orders on user_id = others.user_id
          dimension: doubled is amount * 2, sibling is others.id
        }
        query: q is large -> { select: id }
    """
    run = shop.run(shop.load(text, **options))
    assert failed(run) == {"unique_user_id": 1, "between_doubled": 1}
    assert "2024-02-06" in run.checks["between_doubled"].metadata["failing_rows"].value
    assert (len(run.checks), "m/q" in run.built) == (5, False)


@pytest.mark.parametrize(
    "definition",
    [
        "source: s is orders extend {{\n{}\nview: q is {{ select: user_id }} }}",
        "#@ persist\n{}\nsource: q is orders -> {{ select: user_id }}",
    ],
)
def test_a_stored_view_or_source_is_audited_before_it_is_published(shop, definition):
    assets = shop.load(definition.format("#(dagster) materialize=table unique=user_id blocking"))
    assert (failed(shop.run(assets)), "q" in shop.tables()) == ({"unique_user_id": 1}, False)
    shop.sql("DELETE FROM orders WHERE id = 1")
    assert (failed(shop.run(assets)), "q" in shop.tables()) == ({}, True)


@pytest.mark.parametrize(
    "tags",
    ["materialize=snapshot merge_key=id", "refresh=incremental merge_key=id watermark=placed"],
)
def test_a_table_that_keeps_rows_is_checked_as_readers_would_see_it(shop, tags):
    assets = shop.load(f"#(dagster) {tags} unique=[id, amount] blocking\n{EACH}")
    shop.run(assets)
    shop.sql("UPDATE orders SET amount = 6 WHERE id = 3")
    assert failed(shop.run(assets)) == {}
    assert failed(shop.run(assets, selection=dg.AssetSelection.all_asset_checks())) == {}
    shop.sql("UPDATE orders SET amount = 10 WHERE id = 3")
    assert failed(shop.run(assets)) == {"unique_amount": 1}


@pytest.mark.parametrize("mode", ["warehouse", "dataframe"])
def test_only_unique_looks_beyond_the_partitions_of_the_run(shop, mode):
    text = "#(dagster) partition_by=placed unique=user_id between { amount=[0, 15] }\n" + EACH
    assets = shop.load(text, partitions_def=MONTHS, execution_mode=mode)
    assert failed(shop.run(assets, partition_key="2024-02-01"))["between_amount"] == 1
    assert failed(shop.run(assets, partition_key="2024-01-01")) == {"unique_user_id": 1}


def test_a_declared_check_can_be_selected_alone(shop):
    assets = shop.load("#(dagster) unique=[id, user_id]\n" + EACH)
    shop.run(assets)
    key = dg.AssetCheckKey(dg.AssetKey(["m", "each"]), "unique_user_id")
    run = shop.run(assets, selection=dg.AssetSelection.checks(key))
    assert (run.built, list(run.checks), failed(run)) == ([], [key.name], {key.name: 1})


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("not_null=amont", 'not_null_amont needs the column "amont", which "each" lacks. Did you mean "amount"'),
        ("columns { id=number user_id=number amont=number }", '"amont" is missing. Did you mean "amount"'),
        ("columns { id=number user_id=number amount=number }", '"placed" is not in the contract'),
    ],
)  # fmt: skip
@pytest.mark.parametrize("mode", ["warehouse", "dataframe"])
def test_a_wrong_column_fails_the_build_before_it_writes(shop, tag, message, mode):
    run = shop.run(shop.load(f"#(dagster) {tag}\n{EACH}", execution_mode=mode))
    assert message in run.error
    assert ("m/each" in run.built, "each" in shop.tables()) == (False, False)


def test_a_check_that_cannot_run_says_why_and_spares_the_others(shop):
    text = """
        #(dagster) unique=id accepted_values { id=["1) OR (true"] } between { placed=[soon, null] }
        #(dagster) references { user_id="users.ids" } loaded_at=amount freshness { warn="1 day" }
    """
    found = failed(shop.run(shop.load(text + EACH)))
    assert "Write a number" in found.pop("accepted_values_id")
    assert "Write a date" in found.pop("between_placed")
    assert 'Did you mean "id"' in found.pop("references_user_id")
    assert "needs a date or a timestamp" in found.pop("freshness")
    assert found == {}


def test_a_reference_to_a_failed_table_skips_only_that_check(shop):
    text = 'query: broken is users -> { select: nothing }\n#(dagster) unique=id references { id="broken.id" }\n'
    run = shop.run(shop.load(text + EACH))
    assert (list(run.checks), "Checks not run: references_id" in run.error) == (["unique_id"], True)


def test_a_reference_to_a_later_table_runs_after_both_unless_it_is_tagged_blocking(shop):
    text = '#(dagster) unique=id references {{ user_id="totals.user_id" }} {}\n'
    assets = shop.load(text.format("") + EACH + TOTALS, blocking_checks=True)
    specs = {spec.name: spec for spec in assets.check_specs}
    assert (specs["unique_id"].blocking, specs["references_user_id"].blocking) == (True, False)
    assert "needs m/totals, which is built from m/each" in specs["references_user_id"].description
    run = shop.run(assets)
    assert (len(run.checks), failed(run)) == (2, {})
    with pytest.raises(MalloyError, match=r"m\.malloy:8: .*reads m/totals.*Remove `blocking`"):
        shop.load(text.format("blocking") + EACH + TOTALS)


def referencing_each_other(first, second):
    return {
        "a.malloy": f'#(dagster) references {{ id="b.user_id" }} {first}\n'
        "query: a is duckdb.table('users') -> { select: id }",
        "b.malloy": f'#(dagster) references {{ user_id="a.id" }} {second}\n'
        "query: b is duckdb.table('orders') -> { select: user_id }",
    }


@pytest.mark.parametrize("tag", ["", "blocking"])
def test_two_tables_may_reference_each_other(shop, tag):
    shop.sql("INSERT INTO orders (id, user_id) VALUES (4, 9)")
    run = shop.run(shop.load(referencing_each_other("", tag), blocking_checks=True))
    assert (failed(run), "b" in shop.tables()) == ({"references_user_id": 1}, not tag)


def test_two_tables_that_reference_each_other_cannot_both_be_tagged_blocking(shop):
    with pytest.raises(MalloyError, match=r"b\.malloy:2: .*reads a/a, .*Remove `blocking`"):
        shop.load(referencing_each_other("blocking", "blocking"))


def test_a_dimension_from_an_inner_join_hides_no_row_from_the_other_checks(shop):
    shop.sql("INSERT INTO orders (id, user_id) VALUES (3, 9)")
    text = """
        ##! experimental.join_types
        #(dagster) unique=id not_null=[amount, buyer]
        source: s is duckdb.table('orders') extend {
          join_one: users inner on user_id = users.id
          dimension: buyer is users.name
        }
    """
    assert failed(shop.run(shop.load(text))) == {"unique_id": 1, "not_null_amount": 1}


@pytest.mark.parametrize(
    ("contract", "kept"),
    [("key=varchar n=smallint", True), ("key=string n=number", True), ("key=uuid n=number", False)],
)
def test_a_seeds_contract_is_of_the_table_that_stores_it(shop, contract, kept):
    text = f"""
        #(dagster) into=db columns {{ {contract} }}
        query: seed is duckdb.sql("SELECT uuid() AS key, 1::TINYINT AS n") -> {{ select: * }}
    """
    run = shop.run(shop.load({"m.malloy": text}, db_resource_key={"db": "duckdb"}))
    assert ("seed" in shop.tables(), '"key" is VARCHAR' in run.error) == (kept, not kept)


@pytest.mark.parametrize("selection", [None, "m/each"])
def test_a_sources_declared_check_guards_the_partitions_of_another_load(shop, selection):
    files = {
        "s.malloy": "#(dagster) unique=user_id blocking\nsource: orders is duckdb.table('orders')",
        "m.malloy": f'import "s.malloy"\n#(dagster) partition_by=placed\n{EACH}',
    }
    loads = shop.load(files, select="m*", partitions_def=MONTHS), shop.load(files, select="s*")
    run = shop.run(*loads, selection=selection, partition_key="2024-01-01")
    assert (failed(run), "each" in shop.tables()) == ({"unique_user_id": 1}, False)


def test_a_table_may_reference_its_own_new_rows(shop):
    assets = shop.load('#(dagster) references { user_id="each.id" } blocking\n' + EACH)
    assert failed(shop.run(assets)) == {}
    shop.sql("DELETE FROM orders WHERE id = 2")
    assert failed(shop.run(assets)) == {"references_user_id": 1}


@pytest.mark.parametrize(
    ("hours", "passed", "severity", "built"),
    [(1, True, "ERROR", True), (13, False, "WARN", True), (25, False, "ERROR", False), ("NULL", False, "ERROR", False)],
)  # fmt: skip
def test_freshness_warns_and_then_blocks(shop, hours, passed, severity, built):
    shop.sql(f"CREATE TABLE events AS SELECT now() - to_hours({hours}) AS seen")
    text = """
        #(dagster) loaded_at=seen freshness { warn="12 hours" error="1 day" } blocking
        source: events is duckdb.table('events')
        query: q is events -> { aggregate: n is count() }
    """
    run = shop.run(shop.load(text))
    check = run.checks["freshness"]
    assert (check.passed, check.severity.value, "m/q" in run.built) == (passed, severity, built)
    assert run.result.success == built
    if hours != "NULL":
        assert round(check.metadata["age_seconds"].value / 3600) == hours


def test_publishers_freshness_window_is_a_freshness_policy(shop):
    text = '#@ persist freshness.window="{}"\nsource: s is orders -> {{ select: id }}'
    spec = shop.load(text.format("24h")).get_asset_spec(dg.AssetKey(["m", "s"]))
    assert spec.freshness_policy == dg.FreshnessPolicy.time_window(timedelta(days=1))
    with pytest.raises(MalloyError, match="at least a minute"):
        shop.load(text.format("5s"))


def test_join_checks_take_any_condition_and_can_block(shop):
    text = """
        ##! experimental { givens join_types }
        given: LEAST :: number is 0
        #(dagster) blocking
        source: s is orders extend {
          join_one: sum_ is orders -> { aggregate: revenue }
          join_one: anyone is users
          join_one: `right one` is users right on user_id + 1 = `right one`.id // A comment.
          join_one: later is duckdb.sql("FROM orders") on
            later.placed.month > placed.month and later.amount > $LEAST
        }
        query: q is s -> { select: id }
    """
    run = shop.run(shop.load(text, model_checks=True))
    assert failed(run) == {"join_one_anyone": 1, "join_one_later": 1}
    assert "m/q" not in run.built


@pytest.mark.parametrize("mode", ["warehouse", "dataframe"])
def test_a_join_written_in_a_query_is_checked(shop, mode):
    text = """
        query: before is duckdb.table('users') extend {
          dimension: key is id
          join_one: a is orders on key = a.user_id
        } -> { aggregate: n is id.sum(), m is a.count() }
        query: inside is users -> {
          extend: { join_one: b is orders on id = b.user_id, sound is orders on id = sound.id }
          group_by: id, b.amount
        } -> { extend: { join_one: later is before on id < later.n }; select: id, later.m }
        source: summary is before -> { extend: { join_one: c is orders on n > c.id }; select: c.id }
        query: local is users -> {
          extend: { dimension: key is id; join_one: d is orders on key = d.id }
          select: d.amount
        }
        query: check_it is users extend { join_one: e is orders on id = e.user_id }
          -> { where: e.amount < 0; select: id }
    """
    assets = shop.load(text, model_checks=True, execution_mode=mode)
    shop.sql("UPDATE orders SET user_id = 3 WHERE id = 2")
    assert not shop.run(assets).error
    shop.sql("UPDATE orders SET user_id = 1 WHERE id = 2")
    run = shop.run(assets, selection=dg.AssetSelection.all_asset_checks())
    assert failed(run) == {"join_one_a": 1, "join_one_b": 1, "join_one_c": 1}
    assert {"join_one_sound", "join_one_later"} < set(run.checks)


def test_a_querys_join_can_hold_back_its_table(shop):
    text = """
        #(dagster) blocking
        query: q is users extend { join_one: orders on id = orders.user_id }
          -> { aggregate: n is id.sum(), orders.revenue }
    """
    run = shop.run(shop.load(text, model_checks=True))
    assert (failed(run), "q" in shop.tables()) == ({"join_one_orders": 1}, False)


def test_two_sources_on_one_table_get_checks_of_their_own_names(shop):
    text = "source: people is duckdb.table('users') extend { primary_key: name }\n" + EACH
    assets = shop.load(text, model_checks=True, include_sources=False)
    assert {spec.key.to_user_string() for spec in assets.check_specs} == {
        "users:users_primary_key",
        "users:people_primary_key",
        "orders:join_one_users",
    }


def test_a_source_with_parameters_has_no_model_checks(shop):
    text = """
        ##! experimental.parameters
        source: above(least::number) is orders extend { primary_key: id; where: amount > least }
    """
    checked = {spec.asset_key.path[-1] for spec in shop.load(text, model_checks=True).check_specs}
    assert checked == {"users", "orders"}


@pytest.mark.parametrize("blocking", [False, True])
def test_a_seed_is_checked_in_the_database_that_stores_it(shop, blocking):
    text = """
        source: users is db.table('users')
        #(dagster) into=db unique=id references { id="users.id" } columns { id=number }
        query: seed is duckdb.table('seed.csv') -> { select: * }
    """
    files = {"m.malloy": text, "seed.csv": "id\n1\n1\n9\n"}
    assets = shop.load(files, db_resource_key={"db": "duckdb"}, blocking_checks=blocking)
    assert failed(shop.run(assets)) == {"unique_id": 1, "references_id": 1}


def test_a_fingerprint_changes_only_with_its_check(shop):
    def fingerprints(tags):
        graph = build_graph(Naming(GraphOptions(shop.write(f"#(dagster) {tags}\n{EACH}"))))
        return {check.name: check.fingerprint for check in graph.checks}

    before = fingerprints("unique=id between { amount=[0, 9] }")
    after = fingerprints("between { amount=[0, 10] } unique=id not_null=id group=sales")
    assert [name for name in before if before[name] == after[name]] == ["unique_id"]


def test_a_name_that_an_import_brought_shows_the_selective_import(shop):
    check = "query: check_it is orders -> { where: amount < 0; select: id }\n"
    files = {"a.malloy": shop.SOURCES + check, "b.malloy": f'import "a.malloy"\n{EACH}{check}'}
    with pytest.raises(MalloyError, match=r'uses: import \{ orders \} from "a\.malloy"'):
        shop.load(files)


def test_a_warning_cannot_cancel_blocking_on_another_line(shop):
    tags = "#(dagster) not_null=[id] blocking\n#(dagster) unique=[id] severity=warn\n"
    with pytest.raises(MalloyError, match="none would block"):
        shop.load(tags + "query: q is orders -> { select: id }")


def test_rules_are_hashed_as_in_the_marks_of_earlier_releases():
    hashed = {
        rules.Unique(("a", "b")): "Unique(columns=('a', 'b'))",
        rules.PrimaryKey("a"): "PrimaryKey(column='a')",
        rules.NotNull("a"): "NotNull(column='a')",
        rules.AcceptedValues("a", ("x",)): "AcceptedValues(column='a', values=('x',))",
        rules.Between("a", "1", None): "Between(column='a', low='1', high=None)",
        rules.References("a", "o", "b"): "References(column='a', owner='o', owner_column='b')",
        rules.Freshness("a", None, None): "Freshness(column='a', warn=None, error=None)",
        rules.JoinOne("j"): "JoinOne(join='j')",
        rules.Condition("n", "A", "a", ()): "Condition(name='n', sql='a', spans=(), columns=())",
        rules.NoRows("n", "None."): "NoRows(name='n')",
    }
    assert list(map(repr, hashed)) == list(hashed.values())
