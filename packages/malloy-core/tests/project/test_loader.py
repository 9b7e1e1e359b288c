import json
import shutil
from pathlib import Path

import pytest

from malloy_core.errors import ConfigError, ModelError
from malloy_core.project import parser
from malloy_core.project.files import Scope
from malloy_core.project.loader import load_project, trust_project
from malloy_core.project.manifest import encode_manifest, read_manifest, write_manifest

BASE = "source: a is duckdb.table('a')\nsource: b is duckdb.table('b')\nquery: qa is a -> { select: * }\n"


def node(project, name, file="m.malloy"):
    return project.modules[file].names[name]


@pytest.fixture
def parsed(monkeypatch):
    files, parse = [], parser.parse_file
    monkeypatch.setattr(
        parser, "parse_file", lambda file, text: files.append(file) or parse(file, text)
    )
    return files


@pytest.mark.parametrize(
    ("expression", "links", "tables"),
    [
        ("a(x is 1)", {"a"}, []),
        ("((a))", {"a"}, []),
        ("compose(a, b, duckdb.table('c'))", {"a", "b"}, ["c"]),
        ("qa + { limit: 1 }", {"qa"}, []),
        (
            "a include { * } extend { join_many: b on true, c is (qa -> { select: * }) on true }",
            {"a", "b", "qa"},
            [],
        ),
        (
            "a extend { view: v is { nest: n is { extend: { join_cross: b }; select: * } } }",
            {"a", "b"},
            [],
        ),
        (
            'duckdb.sql("""FROM %{ qa } JOIN raw."T x" USING (id) WHERE id IN (FROM %{ b -> v })""")',
            {"qa", "b"},
            ['raw."T x"'],
        ),
        ('duckdb.sql("WITH t AS (FROM t), u AS (FROM t) FROM u")', set(), ["t"]),
        (
            """duckdb.sql("FROM read_parquet(['x.parquet', 'y.parquet']), 'z.csv'")""",
            set(),
            ["'x.parquet'", "'y.parquet'", "'z.csv'"],
        ),
        ('bq.sql("SELECT * FROM `my-project.data.t`")', set(), ['"my-project"."data"."t"']),
        ("a extend { /* join_one: b */ dimension: s is \"duckdb.table('x')\" } -- b", {"a"}, []),
    ],
)
def test_what_an_expression_refers_to(load, expression, links, tables):
    found = node(load(f"{BASE}source: s is {expression}"), "s")
    assert (set(found.links), [read.path for read in found.definition.tables]) == (links, tables)


def test_names_resolve_through_renames_and_exports(load):
    project = load(
        {
            "lib/base é.malloy": BASE,
            "lib/all.malloy": 'import { x is a } from "base%20é.malloy"\nexport { x }',
            "m.malloy": 'import "lib/all.malloy"\nsource: s is x',
        }
    )
    assert node(project, "s").start.id == "lib/base é.malloy#source:a"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("query: q is a -> {\n  select * }", r"m\.malloy:5:\d+: "),
        ("query: q is c -> v\nsource: c is a", r'm\.malloy:4:13: "c" is not defined'),
        ("source: a is b", r'"a" is defined twice, at m\.malloy:1 and m\.malloy:4'),
        ('import "M.malloy"', r'm\.malloy:4: Cannot import .*Did you mean "m\.malloy"'),
        ('import "https://models.test/x.malloy"', "Only files"),
        ('import "m.malloy"', "cycle"),
        (
            "#(dagster) blocking schema=my.schema\nquery: check_q is qa",
            r"m\.malloy:4:1: This tag does not parse",
        ),
        (
            "#(dagster) materialise=view\nquery: q is qa",
            r'm\.malloy:4: .*Did you mean "materialize"',
        ),
        ("##(dagster) grop=x", r'm\.malloy:4: .*Did you mean "group"'),
        (
            "#(dagster) materialize=incremental\nquery: q is qa",
            "An incremental table is refresh=incremental",
        ),
        ("#(dagster) blocking\nquery: q is qa", "no meaning on a query that is not a check"),
        (
            "#(dagster) materialize=table\nsource: s is qa",
            "no meaning on a source without #@ persist",
        ),
        ("#(dagster)group=x\nquery: q is qa", "followed by a space"),
        ("# (Dagster) group=x\nquery: q is qa", "in lower case"),
        (
            "query: q is a -> {\n#(dagster) group=x\nselect: * }",
            r"m\.malloy:5:1: This tag would have no effect",
        ),
        ("#(dagster) group=x\nrun: qa", "no effect"),
        ("source: s is a extend {\n#(dagster) group=x\nview: v is { select: * } }", "no asset"),
        ("#(dagster) table=007\nquery: q is qa", "007 would not be read as it is written"),
        ("#(dagster) tags { a=1 v=1.10 }\nquery: q is qa", "1.10 would not be read"),
        ("#(dagster) unique=a unique=b\nquery: q is qa", '"unique" is given twice'),
        ("#(dagster) not_null=a\n#(dagster) not_null=[b]\nquery: q is qa", '"not_null" is given'),
        (
            '#(dagster) references { a="x.id" }\n#(dagster) references.a="y.id"\nquery: q is qa',
            '"references.a" is given twice',
        ),
        ("#(dagster) grants { select=[] SELECT=[bi] }\nquery: q is qa", '"grants.select" is given'),
        ("#(dagster) table=$x\nquery: q is qa", "Quote a value"),
        ("#@ persist\nquery: q is qa", "belongs on a source"),
    ],
)
def test_a_fault_is_refused_with_its_place(load, text, message):
    with pytest.raises(ModelError, match=message):
        load({"good.malloy": BASE, "m.malloy": BASE + text})


def test_faults_of_several_files_are_reported_together(load):
    with pytest.raises(ModelError) as caught:
        load({"a.malloy": "source: is", "b.malloy": "query: is"})
    assert {problem.file for problem in caught.value.problems} == {"a.malloy", "b.malloy"}


def test_tags_take_their_files_defaults_and_are_not_inherited(load):
    project = load(f"""{BASE}
##(dagster) materialize=view group=g blocking
#(dagster) table=t -group
query: q is qa
query: r is q + {{ limit: 1 }}, check_c is q
""")
    q, r, c, a = (node(project, name).definition.options for name in ("q", "r", "check_c", "a"))
    assert (q.table, q.group, q.materialize, q.blocking) == ("t", None, "view", None)
    assert (r.table, r.group) == (None, "g")
    assert (c.check, c.blocking, c.materialize) == (True, True, None)
    assert (a.group, a.materialize) == ("g", None)


def test_a_code_version_follows_what_the_definition_is_compiled_from(load):
    def version(base):
        return node(
            load({"base.malloy": base, "m.malloy": 'import "base.malloy"\nquery: q is a -> v'}), "q"
        ).version

    assert version(BASE) == version(
        "// Note\n\n" + BASE.replace("'b'", "'other'").replace(" is ", "  is ")
    )
    assert version(BASE) != version(BASE.replace("'a'", "'other'"))


@pytest.mark.parametrize("name", ["m.malloy", "m.malloynb"])
def test_a_bom_and_crlf_give_the_same_manifest_in_any_folder(tmp_path, name):
    text = (">>>malloy\n" if name.endswith("nb") else "") + '#" Größe 🙂\n' + BASE
    manifests = set()
    for folder, data in {
        "a": text.encode(),
        "b c": b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    }.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / name).write_bytes(data)
        project = load_project(Scope.of(tmp_path / folder))
        manifests.add(encode_manifest(project.manifest))
        assert node(project, "b", name).definition.code == "source: b is duckdb.table('b')"
    [manifest] = manifests
    assert str(tmp_path).encode() not in manifest


def test_a_file_that_is_not_utf8_is_named(tmp_path):
    (tmp_path / "m.malloy").write_bytes("\n// größe".encode("cp1252"))
    with pytest.raises(ModelError, match=r"m\.malloy:2: This is not UTF-8"):
        load_project(Scope.of(tmp_path))


def test_the_search_skips_what_is_not_the_users_and_follows_links(load, tmp_path):
    broken = dict.fromkeys(
        [".git/x.malloy", "node_modules/x.malloy", "env/x.malloy", "old/x.malloy"], "!"
    )
    (tmp_path / "models").mkdir()
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "l.malloy").write_text(BASE)
    (tmp_path / "models" / "link").symlink_to(tmp_path / "linked")
    (tmp_path / "linked" / "loop").symlink_to(tmp_path / "models")
    project = load({**broken, "env/pyvenv.cfg": "", "M.MALLOY": BASE}, exclude="old/*")
    assert set(project.modules) == {"M.MALLOY", "link/l.malloy"}


def test_only_changed_files_are_parsed_again_even_outside_the_folder(load, tmp_path, parsed):
    (tmp_path / "shared.malloy").write_text(BASE)
    files = {"m.malloy": 'import "../shared.malloy"', "n.malloy": BASE}
    load(files)
    parsed.clear()
    load(files)
    (tmp_path / "shared.malloy").write_text(BASE + "\n")
    load(files)
    assert parsed == ["../shared.malloy"]
    assert sorted(path.name for path in (tmp_path / "models").iterdir()) == ["m.malloy", "n.malloy"]


def test_a_cache_that_cannot_be_written_is_fine(load, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MALLOY_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert node(load(BASE), "qa").start.name == "a"


def test_an_edited_manifest_is_not_believed_and_a_newer_one_asks_for_an_upgrade(load, tmp_path):
    path, manifest = tmp_path / "manifest.json", load(BASE).manifest
    write_manifest(path, manifest)
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document, indent=2))
    assert read_manifest(path) == manifest
    path.write_text(json.dumps(document).replace('"path": "a"', '"path": "c"'))
    assert read_manifest(path) is None
    path.write_text(json.dumps({**document, "format_version": 4}))
    with pytest.raises(ConfigError, match="Upgrade"):
        read_manifest(path)


def test_a_manifest_of_format_1_opens_whole(tmp_path):
    """The files in `format_1` are a stored format. Never regenerate them."""
    folder = shutil.copytree(Path(__file__).parents[1] / "format_1", tmp_path / "models")
    trusted = trust_project(Scope.of(folder), folder / "malloy_manifest.json")
    stored = json.loads((folder / "malloy_manifest.json").read_text())
    assert json.loads(encode_manifest(trusted.manifest)) == {**stored, "format_version": 3}
    assert trusted.read("shop.malloy")
    assert node(trusted, "monthly", "shop.malloy").definition.options.partition_by == {"": "placed"}


@pytest.mark.parametrize(
    "sql",
    ["FROM query_table(['t'])", "FROM read_json()", "FROM read_csv('a' || '.csv')", "FROM ))"],
)
def test_sql_whose_tables_cannot_be_told_is_marked(load, sql):
    assert node(load(f'source: s is duckdb.sql("{sql}")'), "s").definition.unread_sql == (1,)


@pytest.mark.parametrize(
    ("sql", "paths"),
    [
        ("FROM query_table('raw.order')", ['"raw"."order"']),
        ("WITH t AS (FROM u) FROM query_table('t')", ["u"]),
    ],
)
def test_a_literal_name_in_query_table_is_a_read(load, sql, paths):
    found = node(load(f'source: s is duckdb.sql("{sql}")'), "s").definition
    assert ([read.path for read in found.tables], found.unread_sql) == (paths, ())


def test_a_manifest_is_never_written_over_a_model(load, tmp_path):
    manifest = load(BASE).manifest
    with pytest.raises(ConfigError, match="is a folder or a model"):
        write_manifest(tmp_path / "models" / "m.malloy", manifest)
