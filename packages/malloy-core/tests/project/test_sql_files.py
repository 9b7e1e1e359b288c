"""How .sql files are found, parsed and linked. No database is needed."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from malloy_core.errors import ModelError
from malloy_core.project.files import Scope
from malloy_core.project.loader import load_project, trust_project
from malloy_core.project.manifest import encode_manifest, write_manifest
from malloy_core.project.plain_tags import plain_tags
from malloy_core.project.sql_links import Offered
from malloy_core.v8 import call_once

TAG = "-- #(dagster)"
ORDERS = f"{TAG}\nSELECT * FROM raw.orders"


def models(project):
    return {node.name: node for node in project.nodes() if node.definition.kind == "query"}


def reads(node):
    return sorted(node.links), [read.path for read in node.definition.tables]


def test_only_tagged_files_are_models_whatever_their_names(load, tmp_path):
    load({"test_1.sql": ORDERS, "b.SQL": '/*\n * #(dagster) group=g\n * #" Doc.\n */ SELECT 1'})
    (tmp_path / "models/dump.sql").write_bytes(b"DROP \xff;\n-- #(dagster)\n" * 400_000)
    found = models(load({}))
    assert {name: node.definition.options.check for name, node in found.items()} == {
        "b": False,
        "test_1": False,
    }
    assert (found["b"].definition.doc, found["b"].definition.options.group) == ("Doc.", "g")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            'FROM ORDERS JOIN "totals" USING (id), raw.orders',
            (["orders", "totals"], ["raw.orders"]),
        ),
        ("WITH orders AS (SELECT 1) FROM orders, people", ([], ["people"])),
        ("WITH orders AS (FROM orders) FROM orders", (["orders"], [])),
        ("WITH RECURSIVE orders AS (SELECT 1 UNION FROM orders) FROM orders", ([], [])),
        ("SELECT 'FROM orders', orders /* FROM orders */ FROM checked", ([], ["checked"])),
        ("WITH RECURSIVE orders AS (FROM orders) FROM orders", (["orders"], [])),
        ("WITH a AS (TABLE orders) FROM a, (TABLE totals) b", (["orders", "totals"], [])),
        ("PIVOT orders ON status", (["orders"], [])),
    ],
)
def test_a_bare_name_reads_the_model_of_that_name_unless_it_is_a_cte(load, sql, expected):
    malloy = "source: people is duckdb.table('p')\nquery: totals is people -> { select: id }"
    files = {"a/orders.sql": ORDERS, "m.malloy": malloy, "checked.sql": f"{TAG} check\nFROM t"}
    assert reads(models(load(files | {"q.sql": f"{TAG}\n{sql}"}))["q"]) == expected


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (f"{TAG}\n-- Nothing yet.\n", "q.sql:2:15: This file has tags and no query"),
        (f"{TAG}\nSELECT ';';\n\nSELECT 2", "q.sql:4:1: This is a second statement"),
        (f"{TAG}\n\nDROP TABLE t", "q.sql:3:1: This statement is not a query"),
        (f"{TAG}\nWITH t AS (SELECT 1) INSERT INTO u FROM t", "q.sql:2:1: .* not a query"),
        (f"{TAG}\nWITH t AS (DELETE FROM u RETURNING *) FROM t", "q.sql:2:1: .* not a query"),
        (f"{TAG}\nSELECT 1,\n 'open", "q.sql:3:2: A text, name or comment is not closed"),
        (f"{TAG}\nSELECT 1\nFROM t WHERE WHERE", r"q.sql:3:.* cannot be parsed.*deps=\["),
        (f"{TAG}\nFROM {{{{ ref('orders') }}}}", "q.sql:2:.* no templating"),
        (f"{TAG} deps=[]\nFROM orders ?? ! 1", 'q.sql:2: .* seems to read the model "orders"'),
        (f"{TAG}\nFROM query('FROM t JOIN Orders')", 'seems to read the model "orders"'),
        (f"{TAG}\nFROM query_table(['t', 'orders'])", 'seems to read the model "orders"'),
        (f'{TAG}\nWITH "Orders" AS (SELECT 1) FROM orders', 'seems to read the model "orders"'),
        ("#standardSQL\n#(dagster) uniqe=[a]\nSELECT 1", 'q.sql:2: .* Did you mean "unique"'),
        (f"{TAG}\nSELECT 1\n{TAG} unique=[a]\nFROM t", "q.sql:3:4: This tag would have no effect"),
        (f"{TAG} group=g\n{TAG} uniqe=[a]\nSELECT 1", 'q.sql:2: .* Did you mean "unique"'),
        (f"{TAG} group=g\n\n{TAG} unique=[a\nSELECT 1", "q.sql:3: This tag does not parse"),
        ("-- #(Dagster)\nSELECT 1", r"q.sql:1: Write this tag as #\(dagster\)"),
        (f"{TAG}\nSELECT 1\nFROM q", 'q.sql:3: The model "q" reads itself'),
        (f"{TAG}\nSELECT 1\nFROM loop", "q.sql:3: .* cycle: (q -> loop -> q|loop -> q -> loop)"),
        (f"{TAG}\nFROM t WHERE d > $WATERMARK", r"q.sql:2:18: Write `X >= \$WATERMARK`"),
        (f"{TAG}\nFROM t WHERE d >= $WATERMARK + 1", r"Write `X >= \$WATERMARK`"),
        (f"{TAG} defaults\nSELECT 1", "q.sql:2: A file of defaults holds only comments"),
        (f"{TAG} connection=other\nFROM orders", "cannot span two databases"),
    ],
)
def test_a_fault_is_reported_at_its_line(load, text, error):
    others = {"orders.sql": f"{TAG} connection=db\nFROM t", "loop.sql": f"{TAG}\nFROM q"}
    with pytest.raises(ModelError, match=error):
        load(others | {"q.sql": text})


@pytest.mark.parametrize(
    "other",
    [{"a/Orders.sql": ORDERS}, {"a.malloy": "query: orders is d.table('t') -> { select: * }"}],
)
def test_two_models_cannot_have_one_name(load, other):
    with pytest.raises(ModelError, match=r'orders.sql:2: a.*:\d has a model named "orders" too'):
        load({"orders.sql": ORDERS} | other)


def test_comments_layout_and_descriptions_are_no_edit(load):
    def version(text):
        return models(load({"q.sql": text}))["q"].version

    plain = version(f"{TAG}\nSELECT a, '-- b' FROM t")
    assert (
        version(f"\ufeff{TAG} descriptions {{ a=A }}\r\nSELECT a,\r\n'-- b' FROM t; -- c") == plain
    )
    assert version(f"{TAG}\nSELECT a, '-- c' FROM t") != plain


def test_the_nearest_defaults_win_and_an_edit_to_them_is_seen(load):
    files = {
        "_defaults.sql": f"{TAG} defaults schema=top group=all tags {{ a=1 }}",
        "a/_defaults.sql": f"{TAG} defaults schema=a\n{TAG} materialize=view tags {{ b=2 }}",
        "a/b/deep.sql": f"{TAG} -group\nSELECT 1",
        "ab/beside.sql": f"{TAG}\nSELECT 1",
    }

    def tags(name, **scope):
        found = models(load(files, **scope))[name].definition.options
        return found.schema, found.group, found.materialize, found.tags

    assert tags("deep", select="a/b") == ("a", None, "view", {"a": "1", "b": "2"})
    assert tags("beside") == ("top", "all", None, {"a": "1"})
    files["_defaults.sql"] = f"{TAG} defaults schema=other"
    assert tags("beside") == ("other", None, None, {})


def test_a_models_assertions_add_to_those_of_its_defaults(load):
    files = {
        "_defaults.sql": f'{TAG} defaults assert {{ top="a" own="b" }}',
        "a/_defaults.sql": f'{TAG} defaults assert {{ near="c" }}',
        "a/q.sql": f'{TAG} assert {{ own="d" }}\nSELECT 1',
        "a/r.sql": f"{TAG} -assert\nSELECT 1",
    }
    found = {name: node.definition.options.assert_ for name, node in models(load(files)).items()}
    assert found == {"q": {"top": "a", "near": "c", "own": "d"}, "r": {}}


def test_a_part_of_a_project_loads_the_models_that_it_names_and_no_others(load, tmp_path):
    files = {
        "staging/orders.sql": ORDERS,
        "staging/m.malloy": "query: totals is duckdb.table('t') -> { select: id }",
        "staging/unread.sql": f"{TAG}\nSELECT 1",
        "marts/q.sql": f"{TAG}\nFROM orders, totals",
    }
    write_manifest(manifest := tmp_path / "manifest.json", load(files).manifest)
    (tmp_path / "pyproject.toml").write_text('[tool.dagster-malloy]\nmodels = "models"')
    for project in (
        load({"staging/unread.sql": f"{TAG}\nbroken"}, select="marts"),
        trust_project(Scope.of(tmp_path / "models", "marts"), manifest),
        load_project(Scope.of(tmp_path / "models/marts")),
        load_project(Scope.of(tmp_path / "models/marts/q.sql")),
    ):
        assert sorted(models(project)) == ["orders", "q", "totals"]
        assert reads(models(project)["q"]) == (["orders", "totals"], [])


def test_a_model_runs_on_the_only_connection_or_on_that_of_what_it_reads(load):
    project = load({"orders.sql": ORDERS})
    assert models(project.served_by(Offered((), ("lake",))))["orders"].connection == "lake"
    seed = {"rates.sql": f"{TAG} into=wh\nFROM 'rates.csv'", "q.sql": f"{TAG}\nFROM rates"}
    found = models(project := load(seed))
    assert [found[name].runs_on for name in ("rates", "q", "orders")] == ["duckdb", "wh", "wh"]
    with pytest.raises(ModelError, match=r"orders.sql:2: .* several connections: lake, wh"):
        project.served_by(Offered(("wh", "lake", "duckdb")))


def test_a_fresh_manifest_loads_without_a_parser(load, tmp_path):
    project = load({"orders.sql": ORDERS, "d.sql": f"{TAG} defaults group=g"})
    write_manifest(tmp_path / "manifest.json", project.manifest)
    script = (
        "import sys, pathlib; from malloy_core.project import files, loader, manifest;"
        "stored = manifest.read_manifest(pathlib.Path('manifest.json'));"
        "[node] = loader.load_project(files.Scope.of('models'), stored).nodes();"
        "print(node.definition.options.group, *{'sqlglot', 'py_mini_racer'} & set(sys.modules))"
    )
    environment = {"MALLOY_CACHE_DIR": str(tmp_path / "empty")}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert printed.split() == [b"g"]


def test_a_manifest_of_format_2_opens_whole(tmp_path):
    """The files in `format_2` are a stored format. Never regenerate them."""
    folder = shutil.copytree(Path(__file__).parents[1] / "format_2", tmp_path / "models")
    trusted = trust_project(Scope.of(folder), folder / "malloy_manifest.json")
    stored = json.loads((folder / "malloy_manifest.json").read_text())
    assert stored["format_version"] == 2
    assert json.loads(encode_manifest(trusted.manifest)) == {**stored, "format_version": 3}
    assert models(trusted)["latest"].definition.options.merge_key == ("id",)


def test_plain_tags_are_read_as_malloy_reads_them():
    chance, read = random.Random(1), 0
    values = ["a", "true", "0", "-12", "007", "1e3", "1a", '""', r'"x \"\\\n é #"', '"$a"', "[]"]
    values += ["[a, [b, 1]]", '["x",b]', "[a b]", "[a,]", "a { b }", "@none", "a.b", '"""']

    def item(depth):
        name = chance.choice(["unique", "not_null", "grants", "a", "B_2", "constructor", "-a", "1"])
        inner = " ".join(item(depth + 1) for _ in range(chance.randrange(3 - depth)))
        forms = [name, f"{name} {{ {inner} }}", f"{name}{{{inner}}}", f"{name} = {{ {inner} }}"]
        return chance.choice([*forms, *(f"{name}={chance.choice(values)}" for _ in range(6))])

    for _ in range(3000):
        notes = [f"#(dagster) {item(0)} {item(0)}" for _ in range(chance.choice([1, 1, 2]))]
        if (plain := plain_tags(notes)) is not None:
            outline = call_once("outline", "\n".join([*notes, "query: q is s"]))
            assert (outline["problems"], outline["definitions"][0]["tags"]) == ([], plain), notes
            read += 1
    assert read > 100
    assert plain_tags(["#(dagster) grants { select=[a] SELECT=[b] }"]) is None
