"""Production is written only on purpose, and a command says where it writes."""

import sys

import pytest

from dagster_malloy import MalloyError

NAMES = "query: names is users -> { select: name }"
DEFINITIONS = """
import dagster as dg
from dagster_duckdb import DuckDBResource
from dagster_malloy import MalloyResource, load_malloy_assets

assets = load_malloy_assets("models", db_resource_key="db")
resources = {"malloy": MalloyResource(), "db": DuckDBResource(database="shop.duckdb")}
defs = dg.Definitions([assets], resources=resources)
"""
PLACES = {"DIR": ["models", "--database", "shop.duckdb"], "-f": ["-f", "destination_defs.py"]}


@pytest.fixture(autouse=True)
def folder(shop, monkeypatch):
    shop.write(NAMES)
    (shop.folder / "destination_defs.py").write_text(DEFINITIONS)
    monkeypatch.chdir(shop.folder)
    yield
    sys.modules.pop("destination_defs", None)


def schemas(shop):
    return [name for (name,) in shop.sql("SELECT schema_name FROM duckdb_tables() WHERE table_name = 'names'")]  # fmt: skip


def test_an_empty_env_is_refused(shop, on_shop):
    code, _, error = on_shop("build", "--env", "")
    assert (code, "--env production" in error, schemas(shop)) == (2, True, [])


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("shell", "file", "schema"),
    [
        ("ann", "MALLOY_ENV=", "main__ann"),
        ("ann", "MALLOY_ENV=production", "main__ann"),
        (None, "\ufeffMALLOY_ENV=bo\r\n", "main__bo"),
        ("", "MALLOY_ENV=bo", "main__bo"),
        ("production", "MALLOY_ENV=bo", "main"),
    ],
)
def test_the_shells_environment_wins_over_the_env_files(
    shop, command, monkeypatch, place, shell, file, schema
):
    if shell is not None:
        monkeypatch.setenv("MALLOY_ENV", shell)
    (shop.folder / ".env").write_text(file, encoding="utf-8")
    assert (command("build", *PLACES[place])[0], schemas(shop)) == (0, [schema])


def test_an_empty_target_schema_is_refused(shop, on_shop):
    code, _, error = on_shop("build", "--target-schema", "")
    assert (code, "the name is empty" in error, schemas(shop)) == (2, True, [])


@pytest.mark.parametrize("other_file", ["pyproject.toml", "README"])
def test_the_projects_env_file_is_read_from_a_subfolder(shop, on_shop, monkeypatch, other_file):
    (shop.folder / other_file).touch()
    (shop.folder / ".env").write_text("MALLOY_ENV=bo")
    monkeypatch.chdir(shop.models)
    assert (on_shop("build")[0], schemas(shop)) == (0, ["main__bo"])


def test_no_env_file_is_read_if_python_dotenv_is_disabled(shop, on_shop, monkeypatch):
    (shop.folder / ".env").write_text("MALLOY_ENV=bo")
    monkeypatch.setenv("PYTHON_DOTENV_DISABLED", "True")
    assert (on_shop("build")[0], schemas(shop)) == (0, ["main"])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_an_env_file_that_cannot_be_read_stops_the_build(shop, on_shop, encoding):
    (shop.folder / ".env").write_text("MALLOY_ENV=bo", encoding=encoding)
    code, _, error = on_shop("build")
    assert (code, "not UTF-8" in error, schemas(shop)) == (1, True, [])


@pytest.mark.parametrize("place", PLACES)
def test_watch_needs_a_named_environment(shop, command, monkeypatch, place):
    def build_once(_root, load, build):
        build(load())
        raise KeyboardInterrupt

    monkeypatch.setattr("dagster_malloy.cli.watching.watch_project", build_once)
    code, _, error = command("build", *PLACES[place], "--watch")
    assert (code, "--env production" in error, schemas(shop)) == (2, True, [])
    sys.modules.pop("destination_defs", None)
    monkeypatch.setenv("MALLOY_ENV", "production")
    assert (command("build", *PLACES[place], "--watch")[0], schemas(shop)) == (130, ["main"])


def test_production_has_a_name_everywhere(shop, on_shop, monkeypatch):
    monkeypatch.setenv("MALLOY_ENV", "ann")
    assert on_shop("build", "--env", "production")[0] == 0
    for name in "Production", "":
        assert shop.run(shop.load(NAMES, environment=name)).error == ""
    assert schemas(shop) == ["main"]
    with pytest.raises(MalloyError, match='write "production"'):
        shop.load(NAMES, environment="prod")


def test_a_command_that_writes_first_says_where(shop, on_shop):
    database = f"in DuckDB {shop.duckdb.database}\n"
    assert on_shop("build")[2].startswith(f"Writing to production, {database}")
    dropping = on_shop("prune", "--env", "ann", "--yes")[2]
    assert dropping.startswith(f"Writing to the environment ann, {database}")
    assert "Writing" not in on_shop("prune")[2] + on_shop("validate")[2]


def test_a_servers_address_is_shown_without_its_password(shop, command):
    shop.write({"m.malloy": "query: q is db.table('t') -> { select: * }"})
    url = f"postgresql://ann:hunter2@/shop?host={shop.folder}&port=5"
    _, _, progress = command("build", "models", "--database", url)
    assert progress.startswith(f"Writing to production, in Postgres {shop.folder}:5/shop\n")
    assert "hunter2" not in progress
