import json
import subprocess
import sys

import pytest

from dagster_malloy import MalloyError, MalloyProject, load_malloy_assets
from dagster_malloy.cli.wording import WORDING
from malloy_core.errors import Remedy

MODEL = """
    query: total is orders -> { aggregate: revenue }
    #(dagster) blocking
    query: check_total is total -> { where: revenue < 0; select: * }
"""


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_building_a_manifest_imports_no_dagster_and_loading_it_no_engine(shop, monkeypatch):
    folder = shop.write(MODEL + '    source: s is duckdb.sql("SELECT * FROM users")')
    built = modules_after(
        f"from dagster_malloy.cli.main import main\nmain(['build-manifest', {str(folder)!r}])"
    )
    assert {"dagster", "py_mini_racer"} & built == {"py_mini_racer"}
    monkeypatch.setenv("MALLOY_CACHE_DIR", str(shop.folder / "empty"))
    loaded = modules_after(
        f"from dagster_malloy import load_malloy_assets\nload_malloy_assets({str(folder)!r})"
    )
    assert {"dagster", "py_mini_racer", "polars", "duckdb", "sqlglot", "pyarrow"} & loaded == {
        "dagster"
    }
    assert not {"malloy_core.compile.compiler", "dagster_malloy.engine.context"} & loaded


def test_check_tells_whether_the_manifest_is_fresh(shop, command):
    folder = shop.write(MODEL)
    assert "missing" in command("build-manifest", folder, "--check")[2]
    assert command("build-manifest", folder)[0] == 0
    assert command("build-manifest", folder, "--check")[0] == 0
    before = (folder / "malloy_manifest.json").read_bytes()
    shop.write({"new.malloy": "source: s is duckdb.table('t')"})
    code, _, error = command("build-manifest", folder, "--check")
    assert (code, "stale, for new.malloy" in error) == (1, True)
    assert (folder / "malloy_manifest.json").read_bytes() == before


def test_a_mistake_is_shown_at_its_place_with_no_traceback(shop, command):
    code, _, error = command("ls", shop.write("query: q is ordrs -> { select: * }"))
    assert code == 1
    assert error == (
        'm.malloy:7:13: "ordrs" is not defined. Did you mean "orders"?\n'
        "  | query: q is ordrs -> { select: * }\n"
        "  |             ^\n"
    )


def test_ls_says_how_to_list_the_tables_that_build_makes(shop, command):
    folder = shop.write(MODEL)
    assert "--execution-mode warehouse" in command("ls", folder)[2]
    assert "warehouse" not in command("ls", folder, "--execution-mode", "dataframe")[2]


def test_ls_lists_assets_edges_and_checks(shop, command):
    folder = shop.write(MODEL)
    assert (
        "m/total  (dataframe, m.malloy:7)\n  <- m/orders\n  check check_total  (blocking"
        in command("ls", folder)[1]
    )
    listing = json.loads(command("ls", folder, "--json", "--execution-mode", "warehouse")[1])
    assert listing["assets"][1] == {
        "key": "m/total",
        "kind": "table",
        "file": "m.malloy",
        "line": 7,
        "table": "total",
        "deps": ["m/orders"],
    }
    assert [check["asset"] for check in listing["checks"]] == ["m/total"]


def test_compile_prints_sql_that_runs(shop, command):
    file = shop.write(MODEL) / "m.malloy"
    code, sql, _ = command("compile", file, "total", "--database", shop.duckdb.database)
    assert (code, shop.sql(sql)) == (0, [(35,)])
    assert command("compile", file, "total", "--database", shop.folder / "typo.duckdb")[0] == 1
    assert not (shop.folder / "typo.duckdb").exists()


@pytest.mark.parametrize("content", ["", '{"version": 1, "models": {}}', "\xff"])
def test_a_bad_manifest_is_rewritten_only_where_a_path_was_given(shop, content):
    default = shop.write(MODEL) / "malloy_manifest.json"
    default.write_text(content, encoding="latin-1")
    keys = load_malloy_assets(shop.models).keys
    assert default.read_text(encoding="latin-1") == content
    with pytest.raises(MalloyError, match="build-manifest"):
        load_malloy_assets(project=MalloyProject(shop.models, auto_recompile_if_stale=False))
    load_malloy_assets(shop.models, manifest_path=default)
    assert (
        load_malloy_assets(project=MalloyProject(shop.models, auto_recompile_if_stale=False)).keys
        == keys
    )


def test_a_trusted_manifest_loads_but_a_run_on_changed_files_fails(shop, command):
    command("build-manifest", shop.write(MODEL))
    shop.write("query: other is users -> { select: * }")
    project = MalloyProject(shop.models, auto_recompile_if_stale=False)
    run = shop.run(load_malloy_assets(project=project, db_resource_key="duckdb"))
    assert (run.built, "m.malloy: This file has changed" in run.error) == ([], True)


def test_loads_with_different_selections_share_one_manifest(shop):
    source, path = "source: s is duckdb.table('t')", shop.folder / "manifest.json"
    for name in "ab":
        shop.load(
            {"a.malloy": source, "b.malloy": source}, select=f"{name}.malloy", manifest_path=path
        )
    assert len(load_malloy_assets(project=MalloyProject(shop.models, path, False)).keys) == 2


def test_building_part_of_a_folder_keeps_the_rest_of_its_manifest(shop, command):
    source = "source: s is duckdb.table('t')"
    command("build-manifest", shop.write({"a.malloy": source, "b.malloy": source}))
    command("build-manifest", shop.write({"a.malloy": source + "\n"}) / "a.malloy")
    assert command("build-manifest", shop.models, "--check")[0] == 0


def test_a_folder_is_built_without_dagster_or_rich(shop):
    arguments = ["build", str(shop.write(MODEL)), "--database", shop.duckdb.database]
    loaded = modules_after(f"from dagster_malloy.cli.main import main\nmain({arguments})")
    assert {"dagster", "rich", "polars", "pyarrow", "duckdb"} & loaded == {"duckdb"}
    assert shop.sql("FROM total") == [(35,)]


def test_every_remedy_is_worded_for_the_terminal():
    assert set(WORDING) == set(Remedy)


@pytest.mark.parametrize("name", ["build", "show", "validate", "export", "ls", "compile"])
def test_help_has_examples(command, name):
    code, text, _ = command(name, "--help")
    assert (code, f"examples:\n  dagster-malloy {name}" in text) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build"], "This is not a dg project"),
        (["build", "-f", "defs.py", "--target-schema", "x"], "--target-schema goes with DIR"),
        (["build", ".", "-m", "defs"], "only one of DIR, -f and -m"),
        (["build", ".", "--partition", "a"], "partitions of a Dagster project"),
        (["build", ".", "--watch", "--full-refresh"], "does not go with --watch"),
        (["build", ".", "--threads", "0"], "at least 1"),
        (["show", ".", "--query", "q", "--output", "q.xlsx"], "must end in .parquet"),
    ],
)
def test_flags_that_do_not_fit_are_bad_usage(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    code, _, error = command(*arguments)
    assert (code, message in error) == (2, True)


def test_a_mistyped_url_is_not_repeated(shop, command):
    code, _, error = command("validate", shop.models, "--database", "postgresql:/u:hunter2@h/x")
    assert (code, "hunter2" in error) == (1, False)


def test_a_diff_that_finds_no_tables_suggests_the_target_schema(shop, on_shop):
    shop.write(MODEL)
    schema, hint = ("--target-schema", "marts"), "the same --target-schema"
    assert on_shop("build", "--env", "alice", *schema)[0] == 0
    assert hint in on_shop("diff", "--env", "alice")[2]
    assert hint not in on_shop("diff", "--env", "alice", *schema)[2]


def test_a_project_with_settings_is_built_without_dagster(shop, monkeypatch):
    shop.write(MODEL)
    settings = '[tool.dagster-malloy]\nmodels = "models"\ndatabase = "shop.duckdb"'
    (shop.folder / "pyproject.toml").write_text(settings)
    monkeypatch.chdir(shop.folder)
    loaded = modules_after("from dagster_malloy.cli.main import main\nmain(['build'])")
    assert ({"dagster", "dotenv"} & loaded, shop.sql("FROM total")) == (set(), [(35,)])
    assert "dagster_malloy.rendering" not in loaded
