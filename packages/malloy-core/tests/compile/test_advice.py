"""The way round that an error gives is tried as it is written."""

import re

import pytest

from malloy_core.errors import ModelError


@pytest.fixture
def error_of(compile_q):
    def error_of(query):
        with pytest.raises(ModelError) as raised:
            compile_q(f"query: q is {query}")
        return raised.value.problems[0].message

    return error_of


@pytest.mark.parametrize(
    "query",
    [
        "orders -> { aggregate: m is median(amount) }",
        "orders -> { aggregate: m is median!(amount) }",
        "orders -> { aggregate: m is round(amount.median()) }",
        "orders -> { group_by: id; having: median(amount) > 1 }",
        "orders extend { measure: m is median(amount) } -> { aggregate: m }",
    ],
)
def test_an_unknown_aggregate_is_sent_to_a_sql_block(error_of, rows, query):
    advised = error_of(query).partition("such as ")[2]
    assert advised.startswith("CONNECTION.sql(")
    for blank, name in {"CONNECTION": "duckdb", "SOURCE": "orders", "COLUMN": "amount"}.items():
        advised = advised.replace(blank, name)
    assert rows(f"query: q is {advised}") == [(10,)]


def test_an_unknown_window_function_is_sent_to_a_sql_block(error_of):
    message = error_of("orders -> { select: id; calculate: n is ntile(2) }")
    assert "SQL block, such as" in message
    assert "ntile(…) OVER (…)" in message


@pytest.mark.parametrize(
    "stage",
    [
        "group_by: n is cbrt(id * 0 + 8)",
        "aggregate: n is cbrt(count() + 5)",
        "aggregate: n is max(cbrt(id + 5))",
        "aggregate: n is count() { where: cbrt(id) > 1 }",
    ],
)
def test_an_unknown_function_of_one_value_is_called_directly(error_of, rows, stage):
    assert "Use 'cbrt!(...)'" in error_of(f"orders -> {{ {stage} }}")
    assert rows(f"query: q is orders -> {{ {stage.replace('cbrt', 'cbrt!')} }}") == [(2,)]


@pytest.mark.parametrize("text", ["%{", "%{%", '%{"a": 1}%', "%{name}%", '"""', 'a """ b'])
def test_a_text_may_hold_what_starts_or_ends_a_part_of_a_sql_block(error_of, rows, text):
    query = f'''duckdb.sql("""SELECT '{text}' AS t""") -> {{ select: t }}'''
    special, advised = re.search(r"split '(.+?)' into (.+)\.$", error_of(query)).groups()
    split = text.replace(special, advised[1:-1])
    assert rows("query: q is " + query.replace(f"'{text}'", f"'{split}'")) == [(text,)]


def test_a_sql_block_may_end_in_a_quoted_name(error_of, rows):
    query = 'duckdb.sql("""SELECT 1 AS "n"%s""") -> { select: n }'
    assert "put a space" in error_of(query % "")
    assert rows("query: q is " + query % " ") == [(1,)]


@pytest.mark.parametrize(
    "query",
    [
        'duckdb.sql("""SELECT \'a\' FROM %{ orders -> { select id } }""") -> { select: * }',
        'duckdb.sql("""SELECT \'a\' AS a""" -> { select: * }',
        'duckdb.sql("""SELECT 1 AS a -- it\'s\n""") -> { select a }',
    ],
)
def test_other_faults_near_a_sql_block_get_no_such_advice(error_of, query):
    assert "split" not in error_of(query)


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ("aggregate: n is COUNT(*)", "Write count()", "aggregate: n is count()"),
        ("aggregate: n is count(distinct id)", "count(x)", "aggregate: n is count(id)"),
        ("where: id <> 1; select: id", "Write !=", "where: id != 1; select: id"),
        (
            "aggregate: n is sum(id) filter (where id > 0)",
            "sum(x) { where: x > 0 }",
            "aggregate: n is sum(id) { where: id > 0 }",
        ),
        ("group_by: name", 'Did you mean "users.name"?', "group_by: users.name"),
    ],
)
def test_a_habit_from_sql_gets_what_to_write(error_of, rows, wrong, advice, right):
    assert advice in error_of(f"orders -> {{ {wrong} }}")
    assert rows(f"query: q is orders -> {{ {right} }}")
