"""What `build --changed` builds and checks."""

import pytest

local = pytest.mark.databases("duckdb", "postgres")
duckdb = pytest.mark.databases("duckdb")

MARTS = """
    #" Money by region.
    query: money is orders -> { group_by: region; aggregate: revenue }
    query: counts is orders -> { group_by: region; aggregate: n }
    query: top_ is money -> { where: revenue > 10; select: * }
    query: check_money is money -> { where: revenue < 0; select: * }
    query: check_counts is counts -> { where: n < 0; select: * }
"""


@pytest.fixture
def changed(project):
    def changed(env="", **options):
        built = project.build(env, changed=True, **options)
        return built.tables, built.checks

    return changed


@pytest.mark.parametrize("env", ["", "alice"], ids=["production", "environment"])
def test_an_edited_field_rebuilds_only_the_queries_that_use_it(project, changed, env):
    project.write(MARTS)
    assert changed()[0] == ["counts", "money", "top_"]
    assert changed(env) == ([], {})
    project.edit("amount.sum()", "amount.sum() * 3")
    assert changed(env) == (["money", "top_"], {"check_money": True})
    assert project.rows("top_", env) == [("n", 90), ("s", 15)]
    assert changed(env) == ([], {})
    assert project.database.comments("money")[0].startswith("Money by region.\n\n{")


@duckdb
def test_comments_owners_and_unused_joins_change_nothing(project, changed):
    joined = "query: j is orders extend { join_one: money on region = money.region } -> "
    project.write(MARTS + joined + "{ aggregate: n }")
    changed()
    project.edit("query: counts", '// A note\n#(dagster) owners=["team:a"]\nquery: counts')
    assert changed() == ([], {})
    project.edit("aggregate: revenue }", "aggregate: revenue, n }")
    assert changed()[0] == ["money", "top_"]


@local
def test_a_missing_table_a_format_1_mark_and_a_tag_are_changes(project, changed):
    project.write(MARTS)
    changed()
    project.database.sql(f"DROP TABLE {project.database.table('money')}")
    assert changed()[0] == ["money", "top_"]
    project.comment("counts", "[dagster-malloy:1]")
    assert changed("alice")[0] == changed()[0] == ["counts"]
    for tag in ("cluster_by=[region]", "indexes=[region]"):
        project.edit("query: money", f"#(dagster) {tag}\nquery: money")
        assert changed()[0] == ["money", "top_"]
    project.edit("query: top_", "#(dagster) materialize=view\nquery: top_")
    assert changed()[0] == ["top_"]
    assert changed() == ([], {})


@duckdb
def test_what_an_interrupted_build_left_is_built_next_time(project, changed):
    project.write(MARTS)
    changed()
    project.edit("amount.sum()", "amount.sum() * 3")
    project.build(only="money")
    assert changed() == (["top_"], {})


@local
@pytest.mark.parametrize("env", ["", "alice"], ids=["production", "environment"])
def test_an_edited_seed_file_rebuilds_its_readers(project, changed, env):
    seed = project.models / "rates.csv"
    seed.write_text("region,rate\nn,2\n")
    project.write("""
        #(dagster) into=db
        query: rates is duckdb.table('rates.csv') -> { select: * }
        query: rate is rates -> { select: rate }
        query: other is orders -> { aggregate: n }
    """)
    changed()
    seed.touch()
    assert changed(env)[0] == []
    seed.write_text("region,rate\nn,3\n")
    assert project.diff()["rates"].comparison.added == 1
    project.build(env, only="rates")
    assert changed(env)[0] == ["rate"]
    assert project.rows("rate", env) == [(3,)]


@local
def test_new_edited_and_failing_checks_run_with_nothing_rebuilt(project, changed):
    project.write(MARTS)
    changed()
    project.edit("n < 0", "n < 2")
    assert changed() == changed() == ([], {"check_counts": False})
    project.edit("n < 2", "n < 1")
    project.edit(
        "query: top_", "#(dagster) unique=[region] between { revenue=[0, 99] }\nquery: top_"
    )
    passed = dict.fromkeys(["check_counts", "unique_region", "between_revenue"], True)
    assert changed("alice") == changed() == ([], passed)
    project.edit("99", "98")
    assert changed() == ([], {"between_revenue": True})
    assert changed() == ([], {})


@local
def test_a_check_that_begins_to_fail_in_a_plain_build_runs_again(project, changed):
    project.write(MARTS)
    project.build()
    project.build()
    assert changed() == ([], {})
    project.database.sql(f"UPDATE {project.database.table('raw_orders')} SET amount = -1")
    project.build()
    assert changed() == ([], {"check_money": False})


@duckdb
@pytest.mark.parametrize("sources", [True, False])
def test_a_check_on_a_source_is_remembered_by_a_table_built_from_it(project, changed, sources):
    project.write(MARTS + "query: check_raw is orders -> { where: amount < 0; select: id }")
    changed(include_sources=sources)
    assert changed(include_sources=sources) == ([], {})
    project.edit("amount < 0", "amount < 1")
    assert changed(include_sources=sources) == ([], {"check_raw": True})


@duckdb
def test_a_table_that_a_check_held_back_is_still_changed(project, changed):
    project.write(MARTS)
    changed(blocking_checks=True)
    project.edit("amount.sum()", "0 - amount.sum()")
    for _ in range(2):
        built = project.attempt(changed=True, blocking_checks=True)
        assert (built.tables, built.checks) == ([], {"check_money": False})


@local
def test_a_new_table_is_published_with_the_checks_that_it_passed(project, changed, monkeypatch):
    project.write(MARTS)
    monkeypatch.setattr("dagster_malloy.engine.environments.passed_checks.change_mark", None)
    assert changed(blocking_checks=True)[1] == {"check_counts": True, "check_money": True}
    assert changed(blocking_checks=True) == ([], {})


@local
def test_marks_are_read_together(project, changed, monkeypatch):
    project.write(MARTS)
    changed()
    monkeypatch.setattr(type(project.database.adapter()), "inspect", None)
    assert changed() == changed("alice") == ([], {})


@duckdb
def test_another_checkout_with_other_line_ends_has_no_changes(project, changed, tmp_path):
    project.write(MARTS + 'query: q is db.sql("""\nSELECT 1\nAS a""") -> { select: a }')
    changed()
    text, clone = (project.models / "m.malloy").read_text(), tmp_path / "a clöne"
    project.models = clone / "models"
    project.models.mkdir(parents=True)
    (clone / "pyproject.toml").write_text('[project]\nname = "shop"\n')
    (project.models / "m.malloy").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert changed() == changed("alice") == ([], {})


@duckdb
def test_a_skipped_table_is_no_longer_changed(project, changed):
    project.write(MARTS)
    changed(skip_unchanged=True)
    project.edit("amount.sum()", "amount.sum() + 0")
    assert changed(skip_unchanged=True)[0] == ["money", "top_"]
    assert changed(skip_unchanged=True) == ([], {})


@duckdb
def test_two_inputs_that_swap_their_code_outdate_their_reader(project, changed):
    model = """
        query: income is orders -> {{ where: region = '{}'; aggregate: revenue }}
        query: costs is orders -> {{ where: region = '{}'; aggregate: revenue }}
        query: profit is income extend {{ join_cross: costs }} -> {{ select: p is revenue - costs.revenue }}
    """
    project.write(model.format("n", "s"))
    changed()
    project.write(model.format("s", "n"))
    project.build(only="income costs")
    assert (changed()[0], project.rows("profit")) == (["profit"], [(-25,)])


@local
def test_a_view_follows_its_input_back_to_an_earlier_table(project, changed):
    model = """
        query: a is orders -> { select: id }
        #(dagster) materialize=view
        query: v is a -> { select: id }
    """
    project.write(model)
    changed()
    project.edit("query: a", "#(dagster) table=a2\nquery: a")
    changed()
    project.write(model)
    assert changed()[0] == ["v"]
    project.database.sql(f"DROP TABLE {project.database.table('a2')}")
    assert project.rows("v") == [(1,), (2,), (3,)]


VIEWED = """
    query: a is orders -> { select: id, amount; where: amount > 0 }
    #(dagster) materialize=view
    query: v is a -> { select: * }
    TAG
    query: t is v -> { select: * }
"""


@duckdb
@pytest.mark.parametrize("tag", ["", "#(dagster) refresh=incremental watermark=id"])
def test_a_reader_of_a_view_on_a_moved_table_is_rebuilt_once_the_view_is(project, changed, tag):
    project.write(VIEWED.replace("TAG", tag))
    project.build()
    project.edit("query: a is", "#(dagster) table=a2\nquery: a is")
    project.edit("id, amount;", "id, amount is amount + 1;")
    project.build(only="a t")
    project.build(only="v")
    assert changed()[0] == ["t"]
    assert project.rows("t") == [(6, 3), (11, 1), (21, 2)]


@duckdb
@pytest.mark.parametrize("where", ["", "alice"], ids=["production", "environment"])
def test_a_view_is_outdated_if_the_table_that_it_names_has_other_code(project, changed, where):
    project.write(VIEWED.replace("TAG", ""))
    project.build()
    project.build(where, only="v")
    project.edit("amount > 0", "amount > 15")
    project.build(only="a")  # A colleague deploys.
    project.edit("amount > 15", "amount > 0")
    project.build("alice", only="a")
    assert 'Build "m/v" in the environment first' in project.attempt("alice", only="t").error
    assert changed("alice")[0] == ["t", "v"]
    assert len(project.rows("t", "alice")) == 3
    assert changed("alice")[0] == []


@duckdb
def test_an_edit_beneath_a_view_of_many_tables_reaches_its_reader(project, changed):
    names = [f"i{n:02}" for n in range(18)]
    parts = (
        f"query: {name} is orders -> {{ select: id, x is amount + 1{name[1:]} }}" for name in names
    )
    joins = "; ".join(f"join_one: {name} on {name}.id = id" for name in names)
    total = " + ".join(f"{name}.x" for name in names)
    view = f"query: v is orders extend {{ {joins} }} -> {{ select: s is {total} }}"
    reader = "query: t is v -> { select: s }"
    project.write("\n".join([*parts, "#(dagster) materialize=view", view, reader]))
    project.build()
    assert changed()[0] == []
    project.edit("+ 117", "+ 1117")
    project.build(only="i17")
    assert project.build(only="t", changed=True).tables == ["t"]
