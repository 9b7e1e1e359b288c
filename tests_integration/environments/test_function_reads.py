"""Tables of ours that a query reads through a macro or function."""

import pytest

from malloy_core.errors import ModelError

BLOCK = 'db.sql("SELECT * FROM {}") -> {{ select: n }}'
SCALAR = "orders -> { group_by: n is peek!number() + 1 }"
VIEW = "db.table('SCHEMA.mine') -> { select: n }"
SQL = "CREATE FUNCTION SCHEMA.peek() RETURNS bigint "
WAYS = {
    "duckdb": [
        ("", BLOCK.format("query_table(['SCHEMA.made'])")),
        ("", BLOCK.format("query('FROM SCHEMA.made')")),
        ("CREATE MACRO m(t) AS TABLE FROM query_table(t)", BLOCK.format("m('SCHEMA.made')")),
        ("CREATE MACRO peek() AS (SELECT count(*) FROM SCHEMA.made)", SCALAR),
        ("CREATE MACRO m() AS TABLE FROM SCHEMA.made; CREATE VIEW SCHEMA.mine AS FROM m()", VIEW),
    ],
    "postgres": [
        (
            SQL + "LANGUAGE sql AS 'SELECT max(n) FROM SCHEMA.made'",
            BLOCK.format("SCHEMA.peek() AS n"),
        ),
        (
            SQL + "RETURN (SELECT max(n) FROM SCHEMA.made)",
            BLOCK.format("(SELECT SCHEMA.peek() AS n) AS t"),
        ),
        (
            "CREATE VIEW SCHEMA.v AS SELECT * FROM SCHEMA.made;"
            "CREATE FUNCTION SCHEMA.deep() RETURNS bigint LANGUAGE plpgsql AS"
            " $$ DECLARE x bigint; BEGIN SELECT max(n) INTO x FROM SCHEMA.v; RETURN x; END $$;"
            + SQL
            + "LANGUAGE plpgsql AS $$ BEGIN RETURN SCHEMA.deep() + 1; END $$",
            "orders -> { group_by: n is sql_number('SCHEMA.peek()') }",
        ),
        (
            SQL + "LANGUAGE sql AS 'SELECT max(n) FROM SCHEMA.made';"
            "CREATE VIEW SCHEMA.mine AS SELECT SCHEMA.peek() AS n",
            VIEW,
        ),
        (
            SQL + "LANGUAGE plpgsql AS"
            " $$ DECLARE x bigint := (SELECT max(n) FROM SCHEMA.made); BEGIN RETURN x; END $$",
            BLOCK.format("SCHEMA.peek() AS n"),
        ),
    ],
}
FLAG = "##! experimental.sql_functions\n"
MADE = "query: made is orders -> { aggregate: n }\n"
local = pytest.mark.databases("duckdb", "postgres")


@local
def test_a_query_that_reads_its_own_table_is_refused(project):
    for setup, query in WAYS[project.database.name]:
        project.write(MADE)
        project.build()
        if setup:
            setup = setup.replace("CREATE ", "CREATE OR REPLACE ")
            project.database.sql(setup.replace("SCHEMA", project.schema))
        project.write(f"{FLAG}query: made is {query}")
        try:
            error = project.attempt().error
        except ModelError as refusal:  # A view is followed as the run is planned.
            error = str(refusal)
        assert "which it reads" in error, query


@local
def test_a_reader_needs_a_dependency_on_the_table(project):
    setup, query = WAYS[project.database.name][0]
    project.write(MADE)
    project.build()
    if setup:
        project.database.sql(setup.replace("SCHEMA", project.schema))
    project.write(f"{MADE}query: reader is {query}")
    assert 'deps=["m/made"]' in project.attempt().error
    project.edit("query: reader", '#(dagster) deps=["m/made"]\nquery: reader')
    project.edit("aggregate: n }", "aggregate: m is n + 1 } -> { select: n is m }")
    project.build()
    assert project.rows("reader") == [(4,)]


PEEK = BLOCK.format("SCHEMA.peek() AS n")
COMPUTED = "EXECUTE format('SELECT max(n) FROM %I.%I', 'SCHEMA', 'ma' || 'de') INTO x"
BODIES = {
    "perform": "PERFORM 1 FROM SCHEMA.made WHERE n > 3; x := 3 + FOUND::int",
    "table": "x := (SELECT max(n) FROM (TABLE SCHEMA.made) AS t)",
    "table alone": "x := (TABLE SCHEMA.made)",
    "no select": "x := max(n) FROM SCHEMA.made",
    "execute": "EXECUTE 'SELECT max(n) FROM SCHEMA.made' INTO x",
    "computed name": COMPUTED,
    "xml": "x := (xpath('//n/text()', table_to_xml('SCHEMA.made', true, false, '')))[1]::text",
}


def create_peek(project, body):
    sql = f"{SQL} LANGUAGE plpgsql AS $$ DECLARE x bigint; BEGIN {body}; RETURN x; END $$;"
    sql += "CREATE VIEW SCHEMA.mine AS SELECT SCHEMA.peek() AS n"
    project.database.sql(sql.replace("SCHEMA", project.schema))


@pytest.mark.databases("postgres")
@pytest.mark.parametrize(
    ("body", "tag", "query"),
    [
        *(pytest.param(body, "", PEEK, id=name) for name, body in BODIES.items()),
        pytest.param(COMPUTED, "materialize=view", PEEK, id="our view"),
        pytest.param(COMPUTED, "refresh=incremental watermark=n", PEEK, id="incremental"),
        pytest.param(COMPUTED, "", VIEW, id="a user's view"),
    ],
)
def test_a_reader_never_gets_the_rows_of_the_last_run(project, body, tag, query):
    project.write(MADE)
    project.build()
    create_peek(project, body)
    project.write(f"{MADE}#(dagster) group=g {tag}\nquery: a is {query}")
    assert 'deps=["m/made"]' in project.attempt().error
    project.edit("group=g", 'deps=["m/made"]')
    project.edit("aggregate: n }", "aggregate: m is n + 1 } -> { select: n is m }")
    project.build()
    assert project.rows("a") == [(4,)]


@pytest.mark.databases("postgres")
@pytest.mark.parametrize("name", ["perform", "table", "table alone", "execute"])
def test_a_read_that_the_text_shows_is_found_without_running_it(project, name):
    create_peek(project, f"IF FALSE THEN {BODIES[name]}; END IF")
    project.write(f"{MADE}query: a is {PEEK}")
    assert 'deps=["m/made"]' in project.attempt().error


@pytest.mark.databases("postgres")
@pytest.mark.parametrize(
    ("body", "runs"),
    [
        ("x := EXTRACT(day FROM now()::timestamp with time zone); PERFORM 1", 1),
        ("EXECUTE 'SELECT $1' INTO x USING 1", 1),
        ("EXECUTE 'SELECT ' || 1 INTO x", 2),
    ],
)
def test_only_a_function_that_hides_its_reads_is_tried_first(project, body, runs):
    project.database.sql(f"CREATE SEQUENCE {project.schema}.calls")
    project.database.sql(f"CREATE TABLE {project.schema}.log (n int)")
    project.database.hand_over("calls", "log")
    create_peek(project, f"{body}; INSERT INTO SCHEMA.log VALUES (1); x := nextval('SCHEMA.calls')")
    project.write(f"{MADE}query: a is {PEEK}")
    project.build()
    assert (project.rows("a"), project.rows("log")) == ([(runs,)], [(1,)])


@local
def test_a_function_never_gives_an_environment_productions_rows(project):
    project.write(MADE)
    project.build()
    create = {
        "duckdb": "MACRO SCHEMA.peek() AS",
        "postgres": "FUNCTION SCHEMA.peek() RETURNS bigint RETURN",
    }
    sql = f"CREATE {create[project.database.name]} (SELECT max(n) FROM SCHEMA.made)"
    project.database.sql(sql.replace("SCHEMA", project.schema))
    reader = "orders -> { group_by: n is sql_number('SCHEMA.peek()') }"
    project.write(f'{FLAG}{MADE}#(dagster) deps=["m/made"]\nquery: reader is {reader}')
    project.build("alice", only="reader")
    assert "cannot be redirected" in project.attempt("alice").error


@pytest.mark.databases("postgres")
def test_other_uses_of_the_tables_name_are_no_reads(project):
    body = f"""DECLARE made date := '2024-01-01'; BEGIN -- FROM {project.schema}.made
        RETURN (WITH made AS (SELECT 1) SELECT count(*) FROM made) + EXTRACT(day FROM made); END"""
    project.database.sql(SQL.replace("SCHEMA", project.schema) + f"LANGUAGE plpgsql AS $${body}$$")
    project.write(f"query: made is {BLOCK.format('SCHEMA.peek() AS n')}")
    project.build()
    assert project.rows("made") == [(2,)]


@pytest.mark.databases("postgres")
def test_names_in_a_function_follow_its_own_search_path(project):
    create = SQL.replace("CREATE", "CREATE OR REPLACE") + "LANGUAGE sql SET search_path = {} AS"
    create += " 'SELECT count(*) FROM {}'"
    project.write(f"query: raw_orders is {BLOCK.format('SCHEMA.peek() AS n')}")
    project.database.sql(create.format("SCHEMA", "raw_orders").replace("SCHEMA", project.schema))
    project.build(target_schema=None)
    assert project.database.sql("SELECT n FROM public.raw_orders") == [(3,)]
    project.database.sql("DROP TABLE public.raw_orders")

    project.write(f"query: made is {BLOCK.format('SCHEMA.peek() AS n')}")
    project.build()
    project.database.sql(create.format("public, SCHEMA", "made").replace("SCHEMA", project.schema))
    assert "which it reads" in project.attempt().error


@local
@pytest.mark.parametrize(
    "query",
    [
        "base -> { select: n is safe_divide!number(id, 1) }",
        BLOCK.format("(SELECT safe_divide(id, 1) AS n FROM SCHEMA.base) AS t"),
    ],
    ids=["call", "block"],
)
def test_a_function_named_like_one_of_another_database_is_never_skipped(project, query):
    create = {
        "duckdb": "MACRO safe_divide(a, b) AS",
        "postgres": "FUNCTION safe_divide(a int, b int) RETURNS int RETURN",
    }[project.database.name]
    project.write(f"""
        query: base is orders -> {{ where: id = 1; select: id }}
        query: built_in is base -> {{ select: n is abs!number(id) }}
        query: q is {query}
    """)
    for extra in (0, 100):
        project.database.sql(f"CREATE OR REPLACE {create} a / b + {extra}")
        log = project.build(skip_unchanged=True).log
        assert project.rows("q") == [(1 + extra,)]
    project.database.sql("DROP FUNCTION safe_divide")
    assert "Skipped m/built_in" in log


@pytest.mark.databases("duckdb", "postgres")
def test_plan_refuses_a_new_column_only_where_a_users_view_cannot_gain_it(project):
    project.write("query: made is orders -> { select: id }")
    project.build()
    schema = project.schema
    project.database.sql(f"CREATE VIEW {schema}.mine AS SELECT * FROM {schema}.made")
    project.write("""
        query: made is orders -> { select: id, amount }
        query: reader is db.table('SCHEMA.mine') -> { select: amount }
    """)
    reason = project.plan()["reader"]
    assert reason.startswith("refuse" if project.attempt().error else "unknown")


@pytest.mark.databases("duckdb")
def test_plan_does_not_know_the_new_columns_of_a_function(project):
    project.write("query: made is orders -> { select: id }")
    project.build()
    project.database.sql(f"CREATE MACRO m() AS TABLE FROM {project.schema}.made")
    project.write("""
        query: made is orders -> { select: id, amount }
        #(dagster) deps=["m/made"]
        query: reader is db.sql("SELECT * FROM m()") -> { select: amount }
    """)
    assert project.plan()["reader"].startswith("unknown")
    project.build()
    assert project.rows("reader") == [(5,), (10,), (20,)]
