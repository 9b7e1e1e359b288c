import subprocess
import sys

import pytest

from malloy_core.errors import ModelError
from malloy_core.project.files import Scope
from malloy_core.project.loader import trust_project
from malloy_core.project.manifest import write_manifest

MACROS = """-- #(dagster) macros
CREATE MACRO doubled(x) AS x * 2;
CREATE MACRO quadrupled(x) AS doubled(doubled(x));
CREATE MACRO named(who) AS (SELECT 'é "' || u.name FROM users AS u WHERE u.id = who);
CREATE MACRO address() AS 'Street\n\nTown';
CREATE MACRO large(model, low) AS TABLE SELECT * FROM model AS m WHERE m.amount > low;
"""
FILES = {
    "lib/macros.sql": MACROS,
    "a.sql": "-- #(dagster)\nSELECT quadrupled(amount) AS a FROM orders",
    "b.sql": "-- #(dagster) assert_empty { none='large(doubled(1))' }\nSELECT 1 AS amount",
    "m.malloy": '''
        source: orders is duckdb.table('orders')
        query: block is duckdb.sql("""SELECT doubled(
          amount) AS d FROM (%{ orders -> { select: amount is doubled!number(amount) } })""")
          -> { select: d }
        query: short is duckdb.sql("SELECT named(id) AS n FROM orders") -> { select: n }
        query: called is orders -> { select: n is concat(named!string(user_id), '😀'), d is doubled!(id) }
        query: plain is orders -> { select: id }
    ''',
}


def versions(project):
    return {node.name: node.version for node in project.nodes()}


def test_malloy_calls_macros_in_blocks_and_directly(load, compiler_for, db):
    project = load(FILES, select="m.malloy")
    compiler = compiler_for(project)
    queries = {
        n: compiler.compile(project.find_query("m.malloy", n)) for n in ("block", "short", "called")
    }
    assert {
        name: db.execute(f"FROM ({q.sql}) ORDER BY ALL").fetchall() for name, q in queries.items()
    } == {
        "block": [(20,), (40,), (80,)],
        "short": [('é "Ann',), ('é "Bo',), (None,)],
        "called": [('é "Ann😀', 2), ('é "Ann😀', 4), ('é "Bo😀', 6)],
    }
    for query in queries["short"], queries["called"]:
        assert {read.path for read in query.reads} == {"orders", "users"}
        assert not query.unknown_reads


def test_an_edit_changes_exactly_what_calls_the_macro(load):
    before = versions(load(FILES))
    laid_out = MACROS.replace("x * 2", "x*2 -- Twice.\n").replace("m.amount > low", "m.amount>low")
    assert versions(load({"lib/macros.sql": laid_out})) == before
    after = versions(load({"lib/macros.sql": MACROS.replace("x * 2", "x + x")}))
    assert {name for name in before if after[name] != before[name]} == {
        "a",
        "block",
        "called",
        "none of b",
    }


def test_a_manifest_needs_no_parser_and_notices_an_edited_macro(load, tmp_path):
    root, path = tmp_path / "models", tmp_path / "manifest.json"
    write_manifest(path, load(FILES).manifest)
    script = f"""
import sys
from pathlib import Path
from malloy_core.project.files import Scope
from malloy_core.project.loader import load_project, read_manifest
project = load_project(Scope.of({str(root)!r}), read_manifest(Path({str(path)!r})))
assert "(amount * 2)" in project.read("a.sql")
assert not {{"sqlglot", "py_mini_racer"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    (root / "lib/macros.sql").write_text(MACROS.replace("2", "3"))
    project = trust_project(Scope.of(root, select="m.malloy"), path)
    with pytest.raises(ModelError, match=r"lib/macros\.sql: This file has changed"):
        project.read("m.malloy")


def test_a_line_after_a_call_keeps_its_number(load, compiler_for):
    text = FILES["m.malloy"].replace("select: d }", "select: nothing }")
    project = load(FILES | {"m.malloy": text})
    with pytest.raises(ModelError, match=r"m\.malloy:4:.*nothing"):
        compiler_for(project).compile(project.find_query("m.malloy", "block"))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("x.sql", "-- #(dagster)\nSELECT 1,\n  doubled()", r"x.sql:3:3: doubled\(x\), at lib/macros.sql:2, takes 1"),
        ("x.malloy", 'run: duckdb.sql("""\nSELECT\n doubled()""")', r"x.malloy:3:2: doubled"),
        ("x.malloy", "run: duckdb.table('t') -> {\nselect: a is large!(b, c) }", "x.malloy:2:14: .* SQL block"),
        ("x.sql", "-- #(dagster) macros\n\nCREATE MACRO doubled() AS 1", "x.sql:3: .* also defined"),
        ("x.sql", "-- #(dagster)\n-- #(dagster) assert { a='1) OR (2' }\nSELECT 1", 'x.sql:2: In assert "a": .* one SQL condition'),
        ("x.sql", "-- #(dagster) assert { a='COLUMNS(*) > 1' }\nSELECT 1", "Name each column"),
        ("x.sql", "-- #(dagster)\nSELECT address()\nFROM x", "x.sql:.* reads itself"),
        ("x.sql", "-- #(dagster) assert { a='sum(b) > 1' }\nSELECT 1", "Use assert_empty"),
        ("x.sql", "-- #(dagster) assert_empty { a='larg(1)' }\nSELECT 1", 'Did you mean "large"'),
        ("x.sql", "-- #(dagster) assert_empty { a='large(x, 1)' }\nSELECT 1", "2 more, and takes 1"),
        ("x.sql", "-- #(dagster) assert_empty { a='doubled()' }\nSELECT 1", "must be AS TABLE"),
        ("x.sql", "-- #(dagster) assert_empty { a='SELECT 1' }\nSELECT 1", "not one call"),
        ("x.sql", "-- #(dagster) assert { a='b' a='c' }\nSELECT 1", "given twice"),
        ("x.sql", "-- #(dagster) assert { a='b' } assert_empty { a='large(1)' }\nSELECT 1", "Two checks"),
        ("x.sql", "-- #(dagster) check assert { a='b' }\nSELECT 1", '"assert" has no meaning'),
    ],
)  # fmt: skip
def test_a_fault_is_refused_at_its_line(load, file, text, message):
    with pytest.raises(ModelError, match=message):
        load({"lib/macros.sql": MACROS, file: text})
