from datetime import timedelta

import pytest

from malloy_core.errors import ModelError
from malloy_core.project.manifest import Freshness, Options, read_manifest, write_manifest

BASE = "source: a is duckdb.table('a')\n"
QUERY = "query: q is a -> { select: * }"
SOURCE = "source: q is a -> { select: * }"
INCREMENTAL = "refresh=incremental watermark=at"
SNAPSHOT = "materialize=snapshot merge_key=id"


@pytest.fixture
def q(load):
    return lambda text: load(BASE + text).modules["m.malloy"].names["q"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f'#(dagster) {INCREMENTAL} merge_key=[a, b] lookback="3 days" on_change=keep\n'
            f"#(dagster) full_refresh=false\n{QUERY}",
            Options(
                refresh="incremental",
                watermark="at",
                merge_key=("a", "b"),
                lookback=timedelta(days=3),
                on_change="keep",
                full_refresh=False,
            ),
        ),
        (
            f"#(dagster) {INCREMENTAL} lookback=100\n{QUERY}",
            Options(refresh="incremental", watermark="at", lookback=100),
        ),
        (
            f"#(dagster) {SNAPSHOT} ignore=[seen] valid_from=since updated_at=at\n{QUERY}",
            Options(
                "snapshot", merge_key=("id",), ignore=("seen",), valid_from="since", updated_at="at"
            ),
        ),
        (
            "#(dagster) into=pg database=d cluster_by=a indexes=[id, [a, b]] transient "
            f"grants {{ SELECT=[bi] insert=[] }}\n{QUERY}",
            Options(
                into="pg",
                database="d",
                cluster_by=("a",),
                indexes=(("id",), ("a", "b")),
                transient=True,
                grants={"select": ("bi",), "insert": ()},
            ),
        ),
        (
            '#@ persist name="analytics.totals" refresh="incremental" watermark="d" merge_key="a, b"\n'
            '#@ storage=lake freshness.window="24h" freshness.fallback="live"\n'
            f"{SOURCE}",
            Options(
                table="totals",
                schema="analytics",
                refresh="incremental",
                watermark="d",
                merge_key=("a", "b"),
                freshness_window=timedelta(days=1),
                unused=("storage", "freshness.fallback"),
            ),
        ),
        (
            f'#@ persist name="d.s.t" refresh="full"\n{SOURCE}',
            Options(table="t", schema="s", database="d"),
        ),
        (
            "#(dagster) unique=[id, [a, b]] not_null=id blocking=false severity=warn\n"
            '#(dagster) accepted_values { s=[placed, "in transit", 1, true] } between { n=[-1, null] }\n'
            '#(dagster) references { c="customers.id" } loaded_at=at freshness { warn="12 hours" }\n'
            "source: q is a",
            Options(
                unique=(("id",), ("a", "b")),
                not_null=("id",),
                blocking=False,
                severity="warn",
                accepted_values={"s": ("placed", "in transit", "1", "true")},
                between={"n": ("-1", None)},
                references={"c": ("customers", "id")},
                loaded_at="at",
                freshness=Freshness(warn=timedelta(hours=12)),
            ),
        ),
        (
            f'#(dagster) columns {{ id=number n="decimal(16,2)" }}\n{QUERY}',
            Options(columns={"id": "number", "n": "decimal(16,2)"}),
        ),
        (f"#(dagster) check scope=table\n{QUERY}", Options(check=True, scope="table")),
        (f"#(dagster)\u00a0group=g\n{QUERY}", Options(group="g")),
    ],
)
def test_tags_become_typed_options_that_the_manifest_keeps(load, tmp_path, text, expected):
    project = load(BASE + text)
    assert project.modules["m.malloy"].names["q"].definition.options == expected
    write_manifest(tmp_path / "manifest.json", project.manifest)
    assert read_manifest(tmp_path / "manifest.json") == project.manifest


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ("watermark=at", "Add refresh=incremental"),
        ("refresh=incremental", "Add watermark=COLUMN, merge_key"),
        (f"{INCREMENTAL} materialize=view", "needs a table"),
        (f"{INCREMENTAL} partition_by=at", "either incremental or partitioned"),
        (f"{INCREMENTAL} {SNAPSHOT}", "does not go with materialize=snapshot"),
        (f'{INCREMENTAL} lookback="1 month"', "hours, days or weeks"),
        (f"{INCREMENTAL} lookback=-1", 'value of "lookback"'),
        ("refresh=incremental merge_key=id lookback=1", "Add watermark"),
        ("merge_key=id", "needs refresh=incremental or materialize=snapshot"),
        ("materialize=snapshot", "Add merge_key"),
        (f"{SNAPSHOT} ignore=[ID]", "named by two of"),
        (f"{SNAPSHOT} partition_by=at", "does not go with"),
        ("ignore=[a]", "belongs to a snapshot"),
        ("full_refresh=false", "every run rebuilds"),
        ("local_time", "Add partition_by"),
        ("materialize=view indexes=[id]", "needs a table"),
        ("materialize=view into=pg", "needs a table"),
        ("materialize=none unique=[id]", "makes no asset"),
        ("grants { `select; drop`=[bi] }", 'value of "grants"'),
        ("unique=[a_b, [a, b]]", 'would be named "unique_a_b"'),
        ("between { n=[10, 9] }", "lower bound first"),
        ("between { n=[1] }", 'value of "between"'),
        ("references { c=customers }", "customers.id"),
        ('freshness { warn="1 day" }', "Add loaded_at"),
        ('loaded_at=at freshness { wrn="1 day" }', 'value of "freshness"'),
        ("loaded_at=at", "Add freshness"),
        ("scope=table", "no meaning on a query that is not a check"),
        ("check unique=[id]", "no meaning on a check"),
    ],
)
def test_tags_that_cannot_work_are_refused_with_the_remedy(q, tags, message):
    with pytest.raises(ModelError, match=rf"m\.malloy:2: .*{message}"):
        q(f"#(dagster) {tags}\n{QUERY}")


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("group=g", {"refresh": "incremental", "full_refresh": False, "blocking": None}),
        ("materialize=view", {"refresh": None, "watermark": None, "indexes": ()}),
        ("partition_by=at", {"refresh": None, "watermark": None, "full_refresh": False}),
        ("refresh=full", {"refresh": None, "watermark": None, "full_refresh": True}),
        ("-full_refresh unique=id", {"full_refresh": True, "blocking": True}),
        ("grants { insert=[etl] }", {"grants": {"select": ("bi",), "insert": ("etl",)}}),
        ("-grants", {"grants": {}}),
    ],
)
def test_a_files_defaults_apply_only_where_they_can_work(q, tags, expected):
    defaults = f"{INCREMENTAL} full_refresh=false indexes=[id] blocking grants {{ select=[bi] }}"
    options = q(f"##(dagster) {defaults}\n#(dagster) {tags}\n{QUERY}").definition.options
    assert {name: getattr(options, name) for name in expected} == expected


@pytest.mark.parametrize(
    "tag", ["#(dagstr)", "##(dagter)", "#(dgaster)", "# (dagstr)", "#dagster", "#[Dagstar]"]
)
def test_a_misspelt_dagster_tag_is_refused(q, tag):
    with pytest.raises(ModelError, match=r"m\.malloy:2:1: .*Write #\(dagster\)"):
        q(f"{tag} blocking\n{QUERY}")


def test_other_tools_tags_are_left_alone_and_a_pasted_doc_is_read(q):
    node = q(f'#(master) x\n#(doc) One.\n#"\u00a0Two.\n{QUERY}')
    assert node.definition.doc == "One.\nTwo."


def test_persist_without_its_space_is_refused(q):
    with pytest.raises(ModelError, match='"#@ persist"'):
        q(f"#@persist\n{SOURCE}")


def test_a_code_version_changes_only_with_what_can_change_rows(q):
    plain = q(QUERY).version
    labels = 'owners=["team:a"] group=g tags { a=b } deps=["x"] unique=id indexes=[id] table=t'
    assert q(f'##(dagster) group=h\n#" Doc.\n#(dagster) {labels}\n{QUERY}').version == plain
    assert q(QUERY.replace("select", '\n#" Doc.\nselect')).version == plain
    assert q(f"#(dagster) {INCREMENTAL}\n{QUERY}").version != plain


def test_a_sources_own_primary_key_and_joins_are_in_the_manifest(q):
    item = q("""
        source: b is a extend { primary_key: other; join_one: inherited is a on true }
        source: q is b extend { primary_key: id; join_one: a with x, c is b on true }
          extend { join_many: m is a on true; private join_one: `d e` is a on true }
    """).definition
    assert (item.primary_key, [join.name for join in item.joins_one]) == ("id", ["a", "c", "d e"])


def test_a_reference_finds_its_target_in_any_file(load):
    project = load({"m.malloy": BASE + QUERY, "n.malloy": 'import "m.malloy"\nquery: users is q'})
    node = project.modules["m.malloy"].names["q"]
    assert project.find_referenced(node, "users").file == "n.malloy"
    with pytest.raises(ModelError, match='Did you mean "users"'):
        project.find_referenced(node, "user")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "query: q is a -> {\n  group_by: x\n  agregate: n is count()\n}",
            '4:3: "agregate:" .*"aggregate:"',
        ),
        ("query: q is a -> { groupby: x }", '2:20: "groupby:" .*"group_by:"'),
        ("sorce: q is a extend { measure: n is count() }", '2:1: "sorce:" .*"source:"'),
        ("query: q is a -> { where: x = ; select: a, b }", "2:31: "),
    ],
)
def test_one_typo_is_one_error_and_a_misspelt_keyword_is_named(q, text, message):
    with pytest.raises(ModelError, match=message) as caught:
        q(f"{text}\nquery: r is a -> {{ select: * }}")
    assert len(caught.value.problems) == 1
