"""Queries whose rows are easy to miss. Each is refused at first, or follows on-time changes."""

from collections import Counter

import pytest

from tests_integration.environments.conftest import Project

pytestmark = pytest.mark.databases("duckdb", "postgres")

SOURCES = """##! experimental.join_types
source: sales is db.table('SCHEMA.sales') extend { measure: total is amt.sum() }
source: users is db.table('SCHEMA.users')
"""
BY_ID, BY_DAY = "watermark=d merge_key=id", "watermark=d"
SUM = "aggregate: t is amt.sum()"
GONE = "UPDATE SCHEMA.sales SET gone = TRUE, d = 10 WHERE id = 2"
CHANGES = [
    GONE,
    "UPDATE SCHEMA.sales SET amt = 11, d = 11 WHERE id = 1",
    "INSERT INTO SCHEMA.sales VALUES (5, 'note', 5, FALSE, 12, 3, 'x'), (6, 'a', 6, FALSE, 9, 4, '6')",
    "UPDATE SCHEMA.sales SET c = 'note', d = 13 WHERE id = 3",
]


def incremental(name, tags, query):
    return f"#(dagster) refresh=incremental {tags}\nquery: {name} is {query}\n"


def block(sql):
    return f'db.sql("""{sql}""") -> {{ select: * }}'


@pytest.fixture
def project(database, tmp_path):
    project = Project(database, tmp_path)
    rows = [(1, "a", 8, 1), (2, "b", 2, 2), (3, "b", 7, 7), (4, "b", 9, 9)]
    rows = [f"{id_}, '{c}', {id_}0, FALSE, {d}, {placed}, '{id_}'" for id_, c, d, placed in rows]
    project.create("sales", "id c amt gone d placed ref", *rows)
    project.create("users", "c w", "'a', 1", "'b', 2")
    project.sql = lambda sql: database.sql(sql.replace("SCHEMA", project.schema))
    return project


def follow(project, before, cases):
    """After each change, compare each case's table with its SQL, or else with the SQL block's."""
    queries = (
        incremental(name, tags, query if by_hand else block(query))
        for name, (tags, query, *by_hand) in cases.items()
    )
    project.write(before + "".join(queries), sources=SOURCES)
    project.build()
    for change in CHANGES:
        project.sql(change)
        project.build()
        for name, (*_, by_hand) in cases.items():
            # `select: *` orders the columns by name.
            got, wanted = (
                Counter(tuple(sorted(map(str, row))) for row in project.sql(select))
                for select in (f"SELECT * FROM SCHEMA.{name}", by_hand)
            )
            assert got == wanted, f"{name} after {change}"


LATE = f"{BY_ID} lookback=3"
BY_PLACED = "SELECT placed, sum(amt) FROM SCHEMA.sales WHERE NOT gone GROUP BY 1"
DAILY = BY_PLACED.replace("placed", "d")
KEPT = "SELECT id, d FROM SCHEMA.sales WHERE NOT gone"
UP = incremental("up", LATE, "sales -> { where: not gone; select: * }")
PLACED = f"up -> {{ group_by: placed; {SUM} }}"


def test_a_reader_follows_an_incremental_table_by_any_watermark(project):
    alone = incremental("alone", "merge_key=id", "sales -> { where: not gone; select: * }")
    whole = incremental("whole", LATE, "sales -> { select: * }")
    scaled = KEPT.replace(", d", ", d * 1000")
    cases = {
        "other_time": ("watermark=placed", PLACED, BY_PLACED),
        "other_time_keyed": ("watermark=placed merge_key=placed", PLACED, BY_PLACED),
        "of_other_time": ("watermark=placed", "other_time -> { select: * }", BY_PLACED),
        "by_key": ("watermark=id merge_key=id", "up -> { select: id, d }", KEPT),
        "scaled": ("watermark=ms", "up -> { select: id, ms is d * 1000 }", scaled),
        "scaled_in_sql": (BY_DAY, "SELECT id, 1000 * d AS d FROM SCHEMA.up"),
        "unqualified": (
            "watermark=placed",
            "SELECT placed, sum(amt) AS t FROM SCHEMA.whole JOIN SCHEMA.users ON w = 1 GROUP BY 1",
        ),
        "starred": (
            "watermark=id",
            "SELECT s.* FROM (SELECT id, amt FROM SCHEMA.up) s JOIN SCHEMA.users ON w = id % 2",
        ),
        "joined_totals": (
            BY_DAY,
            "users extend { join_many: up inner on c = up.c } -> { group_by: up.d; aggregate: t is up.amt.sum() }",
            DAILY.replace("gone", "gone AND c <> 'note'"),
        ),
        "through_a_table": ("watermark=placed", f"mid -> {{ group_by: placed; {SUM} }}", BY_PLACED),
        "of_key_alone": (BY_DAY, f"alone -> {{ group_by: d; {SUM} }}", DAILY),
        "by_name": (BY_ID, "db.table('SCHEMA.up') -> { select: id, d }", KEPT),
        "joined": (
            BY_ID,
            "users extend { join_many: up inner on c = up.c } -> { select: up.id, up.d }",
            f"{KEPT} AND c <> 'note'",
        ),
    }
    follow(project, f"{UP}{alone}{whole}query: mid is up -> {{ select: * }}\n", cases)


def test_a_row_that_leaves_a_sql_block_is_removed(project):
    sales, users, both = "SCHEMA.sales s", "SCHEMA.users u", "SELECT s.id, s.d FROM"
    blocks = {
        "staging": f"SELECT id, CAST(c AS varchar) AS status, d FROM {sales} WHERE c <> 'note'",
        "clock": f"{KEPT} AND d < extract(year from current_date)",
        "inner_join": f"{both} {sales} INNER JOIN {users} ON u.c = s.c",
        "joined": f"{both} {users} JOIN ({KEPT.replace('id, d', '*')}) s ON u.c = s.c",
        "unqualified": f"SELECT id, d FROM {users} JOIN {sales} USING (c)",
        "comma": f"{both} {sales}, {users} WHERE u.c = s.c AND NOT gone",
        "commas": f"{both} {sales}, {users}, SCHEMA.users v WHERE u.c = s.c AND v.w = u.w",
        "commas_last": f"{both} (SELECT 2 AS w) v, {users}, {sales} WHERE u.c = s.c AND v.w = u.w",
        "product": f"{both} {sales} CROSS JOIN (SELECT 1 AS one) u WHERE NOT gone",
        "difference": f"SELECT id, d FROM {sales} EXCEPT SELECT id, d FROM {sales} WHERE gone",
        "cast_key": f"SELECT s.ref::int AS id, d FROM {sales} WHERE c <> 'note'",
        "embedded": f"{both} (%{{ sales -> {{ select: * }} }}) s JOIN {users} USING (c)",
    }
    cases = {name: (LATE, sql) for name, sql in blocks.items()}
    cases["embedded"] = LATE, block(blocks["embedded"]), blocks["inner_join"]
    follow(project, "", cases)


@pytest.mark.databases("duckdb")
def test_a_row_that_leaves_a_semi_or_anti_join_is_removed(project):
    rows = "SELECT id, d FROM SCHEMA.sales s"
    cases = {
        "semi": (LATE, f"{rows} SEMI JOIN SCHEMA.users u ON u.c = s.c AND w > 0"),
        "anti": (LATE, f"{rows} ANTI JOIN (SELECT 'note' AS c) n USING (c) WHERE NOT gone"),
    }
    follow(project, "", cases)


def test_a_filter_may_be_what_lets_the_key_or_watermark_be_parsed(project, request):
    rows, number = "FROM SCHEMA.sales WHERE c <> 'note' AND NOT gone", "CAST(trim(ref) AS int)"
    joined = f"LEFT JOIN (SELECT w FROM SCHEMA.users) u ON w = {number}"
    safe = f"CASE WHEN ref <> 'x' THEN {number} END"
    cases = {
        "of_key": block(f"SELECT {number} AS id, d {rows}"),
        "of_time": block(f"SELECT id, d + 0 * {number} AS d {rows}"),
        "grouped": block(f"SELECT {number} AS id, max(d) AS d {rows} GROUP BY {number}"),
        "in_malloy": "sales -> { where: c != 'note' and not gone; select: d, "
        "id is sql_number('CAST(${TABLE}.ref AS int)') }",
        "of_join": block(f"SELECT id, d {rows}".replace("WHERE", f"{joined} WHERE")),
        "remedied": block(f"SELECT {safe} AS id, d {rows}"),
    }
    queries = "".join(incremental(name, LATE, query) for name, query in cases.items())
    project.write(queries, sources=SOURCES.replace("join_types", "sql_functions"))
    project.build()
    before = project.sql(f"SELECT id, d {rows} ORDER BY 1")
    for change in CHANGES[:3]:
        project.sql(change)
    built = project.attempt()
    wanted = project.sql(f"SELECT id, d {rows} ORDER BY 1")
    has_try = "duckdb" in request.node.name
    assert built.tables == (sorted(cases) if has_try else ["remedied"])
    assert built.error.count("make that value null") == len(cases) - len(built.tables)
    assert ("of_key: Some input rows" in built.log) == has_try
    assert "remedied: Some input rows" not in built.log
    for name in cases:
        stored = project.sql(f"SELECT id, d FROM SCHEMA.{name} ORDER BY 1")
        assert stored == (wanted if name in built.tables else before), name


def test_a_row_that_leaves_a_join_or_a_guarded_cast_is_removed(project):
    before = """
        query: kept is sales -> { where: not gone; select: * }
        query: totals is sales -> { group_by: c; aggregate: total }
        query: named is users extend { join_one: totals on totals.c = c } -> {
          select: c, w, totals.total
        }
    """
    joined = "users extend {{ join_many: s is {} inner on c = s.c }} -> {{ select: s.id, s.d }}"
    matched = f"{KEPT} AND c <> 'note'"
    cases = {
        "joined": (LATE, joined.format("sales extend { where: not gone }"), matched),
        "embedded": (LATE, block(f"SELECT * FROM (%{{ {joined.format('kept')} }}) r"), matched),
        "joined_table": (LATE, joined.format("kept"), matched),
        "cast_key": (
            LATE,
            "sales -> { where: c != 'note'; select: id is ref::number::\"int\", d }",
            "SELECT id, d FROM SCHEMA.sales WHERE c <> 'note'",
        ),
        "unused_total": (
            LATE,
            "sales extend { join_one: named on named.c = c } -> { select: id, d, named.w }",
            "SELECT id, d, w FROM SCHEMA.sales LEFT JOIN SCHEMA.users USING (c)",
        ),
    }
    follow(project, before, cases)


@pytest.mark.databases("duckdb")
def test_a_total_of_the_same_table_is_refused_however_it_is_joined(project):
    before = """
        query: totals is sales -> { group_by: c; aggregate: total }
        query: shares is sales -> { group_by: d, c; aggregate: total is all(total) }
        query: of_up is up -> { group_by: c; aggregate: total is amt.sum() }
    """
    joined = "{} extend {{ join_one: j is {} on j.c = c }} -> {{ select: id, d, j.total }}".format
    in_sql = "SELECT id, d, t FROM SCHEMA.sales JOIN (SELECT c, sum(amt) t FROM {} GROUP BY 1) j USING (c)"
    total = block("SELECT c, sum(amt) AS total FROM SCHEMA.sales GROUP BY 1")
    queries = [
        joined("sales", "totals"),
        joined("up", "of_up"),
        joined("sales", total),
        "users extend { join_many: j is shares on j.c = c } -> { select: id is j.d, j.d, j.total }",
        block(in_sql.format('SCHEMA."sales" s')),
        block(in_sql.format("SCHEMA.users JOIN SCHEMA.sales USING (c)")),
        block("SELECT * FROM (%{ sales -> { group_by: id; aggregate: d is min(d) } }) s"),
        block("SELECT id, d FROM SCHEMA.sales s, SCHEMA.users u, SCHEMA.users v WHERE u.c = s.c"),
    ]
    tags = [BY_ID, BY_ID, BY_ID, BY_DAY, BY_DAY, BY_DAY, BY_ID, BY_ID]
    names = [f"q{index}" for index in range(len(queries))]
    project.write(UP + before + "".join(map(incremental, names, tags, queries)), sources=SOURCES)
    built = project.attempt()
    assert built.tables == ["of_up", "shares", "totals", "up"]
    assert built.error.count("cannot be incremental") == len(queries)


@pytest.mark.databases("duckdb")
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id, placed AS d, COLUMNS('amt') FROM SCHEMA.up",
        "SELECT * FROM (SELECT id, COLUMNS('placed'), amt FROM SCHEMA.up) AS t(id, d, amt)",
        "SELECT * RENAME (d AS e, placed AS d) FROM (SELECT COLUMNS(*) FROM SCHEMA.up)",
        r"SELECT * EXCLUDE (d, placed), COLUMNS('place(d)') AS '\1' FROM SCHEMA.up",
        "SELECT id, d, COLUMNS('amt') FROM SCHEMA.up AS t(amt, c, e, gone, id, d)",
        "SELECT id, d FROM SCHEMA.up WHERE FALSE UNION SELECT id, COLUMNS('placed') FROM SCHEMA.up",
    ],
    ids=["traced", "by_position", "renamed", "excluded", "table_alias", "union"],
)
def test_a_watermark_that_takes_the_name_of_another_misses_no_row(project, sql):
    project.write(UP + incremental("q", BY_DAY, block(sql)), sources=SOURCES)
    project.write(f"-- #(dagster) refresh=incremental {BY_DAY}\n{sql}", "in_sql.sql", sources="")
    project.build()
    project.sql("INSERT INTO SCHEMA.sales VALUES (5, 'a', 5, FALSE, 12, 1, '5')")
    project.build()
    assert len(project.rows("q")) == len(project.rows("in_sql")) == len(project.rows("up"))


@pytest.mark.databases("duckdb")
def test_a_recomputation_drops_no_row_that_was_purged(project):
    by_name = incremental("by_name", BY_ID, "db.table('SCHEMA.up') -> { select: id, d }")
    project.write(UP + by_name + incremental("q", "watermark=placed", PLACED), sources=SOURCES)
    project.build()
    totals, rows = project.rows("q"), project.rows("by_name")
    project.sql("DELETE FROM SCHEMA.sales WHERE id = 2")
    assert "goes by another watermark" in project.build().log
    assert (project.rows("q"), project.rows("by_name")) == (totals, rows)
    project.build(only="up", run={"full_refresh": True})
    assert 'would lose 1 of its rows, where "placed" is 2' in project.attempt().error
    project.edit("watermark=placed", "watermark=placed lookback=0")
    project.edit(" lookback=3", "")
    project.build()
    assert (project.rows("q"), project.rows("by_name")) == (totals, rows)


def test_a_watermark_is_followed_through_views_that_are_read_by_name(project):
    project.write(UP, sources=SOURCES)
    project.build()
    project.sql("CREATE VIEW SCHEMA.every AS SELECT * FROM SCHEMA.up")
    project.sql("CREATE VIEW SCHEMA.same AS SELECT d, id FROM SCHEMA.every")
    project.sql("CREATE VIEW SCHEMA.renamed AS SELECT placed AS d, id FROM SCHEMA.every")
    views = ("same", "renamed")
    readers = (
        incremental(f"of_{v}", BY_DAY, f"db.table('SCHEMA.{v}') -> {{ select: * }}") for v in views
    )
    project.write(UP + "".join(readers), sources=SOURCES)
    project.build()
    project.sql("INSERT INTO SCHEMA.sales VALUES (5, 'a', 5, FALSE, 12, 1, '5')")
    [recomputed] = (
        each for each in project.build().log.splitlines() if "another watermark" in each
    )
    assert "of_renamed" in recomputed
    assert [project.rows(f"of_{view}") for view in views] == list(map(project.rows, views))


@pytest.mark.databases("duckdb")
def test_a_recomputation_drops_no_row_that_a_filter_on_the_clock_leaves_out(project):
    query = PLACED.replace("{ ", "{ where: amt > year(now) - year(now); ")
    project.write(UP + incremental("q", "watermark=placed", query), sources=SOURCES)
    project.build()
    project.sql("UPDATE SCHEMA.sales SET amt = 0, d = 10 WHERE id = 2")
    assert "give it a lookback" in project.attempt().error
    assert (2, 20) in project.rows("q")


@pytest.mark.parametrize("tags", ["watermark=placed", "watermark=placed merge_key=placed"])
def test_a_summary_keeps_the_rows_that_were_deleted_upstream_by_hand(project, tags):
    project.write(UP + incremental("q", tags, PLACED), sources=SOURCES)
    project.build()
    before = project.rows("q")
    for table in ("sales", "up"):
        project.sql(f"DELETE FROM SCHEMA.{table} WHERE placed = 1")
    error = project.attempt().error
    assert ("lookback" in error, project.rows("q")) == ("merge_key" not in tags, before)
    project.edit(tags, f"{tags} lookback=1")
    project.build()
    assert project.rows("q") == before


def test_a_protected_table_is_not_recomputed_whole(project):
    tags = "watermark=placed full_refresh=false"
    project.write(UP + incremental("q", tags, PLACED), sources=SOURCES)
    project.build()
    assert "Give it a lookback tag" in project.attempt().error
    project.edit(tags, f"{tags} lookback=1")
    assert "merge from" in project.build().log
