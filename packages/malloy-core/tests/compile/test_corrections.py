"""Each correction gives the right rows, and is still needed by the Malloy that we bundle."""

from datetime import date, datetime
from decimal import Decimal

import duckdb
import pytest

from malloy_core import v8
from malloy_core.errors import ModelError

CHATS = """
    source: chat is duckdb.sql("SELECT 1 AS id, 1 AS user_id") extend {
      %s
      join_one: users with user_id
      measure: n is count()
    }
    query: q is users extend { join_many: chat on chat.user_id = id }
      -> { group_by: id; aggregate: chat.n, m is chat.count() { where: id > 0 }; order_by: id }
"""
CHAIN = """
    source: c is duckdb.sql("SELECT 1 AS id, [7, 8] AS list")
    source: b is users extend { join_one: c on c.id = id }
    source: a is orders extend { join_one: b on b.id = user_id; %s }
    source: root is orders extend { join_one: a on %s }
    query: q is root -> { group_by: id; %s; order_by: id }
"""
DECIMALS = 'duckdb.sql("SELECT 0.29 AS a, 0.1 AS b, 12345678901234567.89 AS c")'
MOMENT = datetime(2024, 1, 1, 1, 2, 3, 456789)
VALUES = {"N": -2, "T": MOMENT, "TS": [MOMENT]}
CASES = {
    "joined-count": [(CHATS % "primary_key: id", [(1, 1, 1), (2, 0, 0)])],
    "nested-joins": [
        (
            CHAIN % ("where: amount < 20", "a.id = id", "group_by: v is a.b.c.id"),
            [(1, 1), (2, None), (3, None)],
        ),
        (
            CHAIN % ("where: b.c.id = 1", "a.id = id", "aggregate: n is a.b.c.list.count()"),
            [(1, 2), (2, 2), (3, 0)],
        ),
        (
            CHAIN % ("", "a.b.name = 'Bo' and a.id = id", "group_by: a.amount"),
            [(1, None), (2, None), (3, 5)],
        ),
    ],
    "bound-arguments": [
        (
            f"source: above(least::number{default}) is orders extend {{ where: amount > least }}\n"
            f"source: large is above(least is 10)\nquery: q is {query}",
            [(2,)],
        )
        for default, query in [
            ("", "large -> { select: id }"),
            (" is 0", "large extend { dimension: n is id } -> { select: n }"),
            (
                "",
                "users extend { join_one: large on large.user_id = id }"
                " -> { where: id = 1; select: large.id }",
            ),
        ]
    ],
    "join-types": [
        (
            f"query: q is users extend {{ join_one: o is orders {kind} on o.id = id + 2 }}"
            " -> { select: user is id, sold is o.id; order_by: sold, user }",
            expected,
        )
        for kind, expected in [
            ("inner", [(1, 3)]),
            ("right", [(None, 1), (None, 2), (1, 3)]),
            ("full", [(None, 1), (None, 2), (1, 3), (2, None)]),
        ]
    ],
    "refined-order": [
        (
            "query: lowest is orders -> { group_by: user_id; aggregate: revenue; order_by: revenue }\n"
            "query: q is lowest + { limit: 1 }",
            [(2, 5)],
        ),
        (
            "source: s is orders extend { view: last is { select: id; order_by: id desc } }\n"
            "query: q is s -> last + { limit: 1 }",
            [(3,)],
        ),
    ],
    "negative-numbers": [
        ("given: N :: number\nquery: q is users -> { group_by: n is 1 - $N }", [(3,)]),
        ("query: q is users -> { where: id = 1; select: n is 5 - -id, m is - -3 }", [(6, 3)]),
    ],
    "multiline-text": [
        (
            'query: q is duckdb.sql("""select \'a\nb\' as s""") -> { select: s } -> { select: s }',
            [("a\nb",)],
        ),
    ],
    "sql-block-endings": [
        (f"query: q is duckdb.sql({block}) -> {{ select: * }}", [(value,)])
        for block, value in [
            ('"select 1 as id -- note"', 1),
            ('"select 1 as id;"', 1),
            ('"""select \'a; -- b\' as id ; -- it\'s done;\n/* so */ ;\n"""', "a; -- b"),
            ('"""select max(id) from %{ users -> { select: id } } -- note"""', 2),
            ('"select max(id) from users; -- note"', 2),
        ]
    ],
    "joined-wildcard": [
        ("query: q is orders -> { where: id = 3; select: users.* }", [(2, "Bo")]),
        (
            "source: loud is users extend { except: name; dimension: twice is id * 2 }\n"
            "source: a is orders extend { join_one: loud with user_id }\n"
            "query: q is users extend { join_many: a on a.user_id = id }"
            " -> { where: id = 2; select: a.loud.* }",
            [(2, 4)],
        ),
    ],
    "parentheses": [
        ("query: q is users -> { where: id = 1; select: n is div(id * 8 + 4, 4) }", [(3,)]),
        ("given: G :: number is 1 + 2\nquery: q is users -> { group_by: n is $G * 3 }", [(9,)]),
        (
            "source: s(k::number is 1 + 2) is users extend { dimension: n is k * 3, m is div(k, 3) }\n"
            "query: q is s(k is 7 - 1) -> { group_by: n, m }",
            [(18, 2)],
        ),
        *(
            (
                f"query: q is users extend {{ join_many: o is orders extend {{ {where} }} on {on} }}"
                " -> { aggregate: n is o.count() }",
                [(1,)],
            )
            for where, on in [
                ("where: id = 1", "o.user_id = id or o.user_id = 9"),
                ("where: id = 1 or id = 2, id > 1", "o.user_id = id"),
            ]
        ),
    ],
    "group-sets": [
        (
            "query: q is orders -> { group_by: user_id; aggregate: n is all(-count() ?? 0); order_by: 1 }",
            [(1, -3), (2, -3)],
        ),
    ],
    "having": [
        ("query: q is orders -> { group_by: user_id; having: revenue > all(revenue) / 2 }", [(1,)]),
        (
            "query: q is orders -> { group_by: id; calculate: n is row_number(); having: max(id) > 2"
            " nest: a is { group_by: user_id } } -> { select: n }",
            [(1,)],
        ),
    ],
    "result-fields": [
        (
            "query: q is orders -> { group_by: id; aggregate: revenue"
            " having: revenue { where: id = 3 } > 0 }",
            [(3, 5)],
        ),
    ],
    "exact-decimals": [
        (f"query: q is {DECIMALS} -> {{ select: n is {value} }}", [(right,)])
        for value, right in [
            ("trunc(a, 2)", Decimal("0.29")),
            ("div(b * 3, b)", 3),
            ("c = 12345678901234567.88", False),
        ]
    ],
    "empty-totals": [
        (
            "query: q is orders -> { where: false; aggregate: n is count(); nest: a is { group_by: id } }",
            [(0, [])],
        ),
    ],
    "unmatched-rows": [
        (
            "query: q is users extend { join_many: o is orders on o.id = id + 2 }"
            " -> { aggregate: n is o.avg(o.amount ?? 0) }",
            [(5,)],
        ),
        (
            "query: q is users extend { join_many: o is orders -> { select: id, amount, k is nullif(id, id) }"
            " extend { primary_key: k } on o.id = id + 2 } -> { aggregate: n is o.avg(o.amount ?? 0) }",
            [(5,)],
        ),
        (
            "query: q is users extend { join_many: o is orders -> { select: id, amount, k is nullif(id, id) }"
            " extend { primary_key: k } on o.id - 2 = id } -> { aggregate: n is o.avg(o.amount ?? 0) }",
            [(5,)],
        ),
    ],
    "index-weights": [
        (
            "query: q is orders -> { index: amount } -> { select: fieldValue, weight }",
            [("5 to 20", 3)],
        ),
    ],
    "row-keys": [
        (
            "query: q is orders -> { select: user_id } extend { join_many: users on true }"
            " -> { aggregate: n is count(), m is users.count() }",
            [(3, 2)],
        ),
        (
            "query: q is users -> { nest: a is { aggregate: n is count(); nest: b is { group_by: id } } }"
            " -> { aggregate: n is a.b.count() }",
            [(2,)],
        ),
    ],
    "window-defaults": [
        (
            "query: q is users -> { where: id = 1; select: id; calculate: n is lag(id, 1, 0.5) }",
            [(1, 0.5)],
        ),
    ],
    "string-functions": [
        (f"query: q is users -> {{ where: id = 1; select: s is {call} }}", [(value,)])
        for call, value in [("substr('abc', 0, 2)", "ab"), ("regexp_extract('a', r'b')", None)]
    ],
    "time-filters": [
        (f"query: q is orders -> {{ {zone} where: placed ~ f`{text}`; select: id }}", expected)
        for zone, text, expected in [
            ("timezone: 'Europe/Berlin'", "2024-02-06", [(2,)]),
            ("", "2023-Q4 for 4 months", [(1,)]),
            ("", "not 2024-02-06 and after 2024-01", [(3,)]),
        ]
    ],
    "negated-filters": [
        (f"query: q is orders -> {{ where: {test}; select: id; order_by: id }}", expected)
        for test, expected in [
            ("placed !~ f`2024-01`", [(2,), (3,)]),
            ("nullif(id, 3) !~ f`1 or > 5`", [(2,), (3,)]),
            ("id::string ? !~ (f`2`)", [(1,), (3,)]),
            ("(id = 1) !~ f`false`", [(1,)]),
            ("id ~ f`not [2 to 2] and > 1`", [(3,)]),
        ]
    ],
    "nest-rows": [
        (
            "query: q is users extend { join_many: o is orders on o.user_id = id }"
            " -> { aggregate: c is o.count(); nest: x is { select: id } }",
            [(3, [{"id": 1}, {"id": 2}])],
        ),
        (
            "query: q is users -> { nest: y is { group_by: x is [id] } } -> { aggregate: n is y.count() }",
            [(2,)],
        ),
    ],
    "given-microseconds": [
        (
            "##! experimental.givens\ngiven: T :: timestamp\nquery: q is users -> { group_by: t is $T }",
            [(MOMENT,)],
        ),
        (
            "##! experimental.givens\ngiven: TS :: timestamp[]\n"
            "query: q is users -> { group_by: t is $TS }",
            [([MOMENT],)],
        ),
    ],
    "nest-order": [
        (
            "query: q is users -> { nest: x is { group_by: id } -> { select: id, w is -id; order_by: 1 desc } }",
            [([{"id": 2, "w": -2}, {"id": 1, "w": -1}],)],
        ),
    ],
    "date-arithmetic": [
        (
            "query: q is orders -> { where: id = 2; select: m is placed.month, n is placed + 1 day }",
            [(date(2024, 2, 1), date(2024, 2, 7))],
        )
    ],
}
EACH = [pytest.param(name, *case, id=name) for name, cases in CASES.items() for case in cases]
UNPLANNED = "##(dagster) optimize=false\n"


@pytest.mark.parametrize("tag", ["", UNPLANNED], ids=["planned", "unplanned"])
@pytest.mark.parametrize(("name", "text", "expected"), EACH)
def test_a_corrected_query_gives_the_right_rows(rows, name, text, expected, tag):
    assert rows(tag + text, values=VALUES) == expected


@pytest.mark.parametrize(("name", "text", "expected"), EACH)
def test_a_correction_is_still_needed(rows, name, text, expected):
    """When this fails after an upgrade of Malloy, delete the correction and its row in the docs."""
    v8.call_once("suspend", name)
    try:
        found = rows(UNPLANNED + text, values=VALUES)
    except (ModelError, duckdb.Error) as error:
        found = error
    finally:
        v8.call_once("suspend", None)
    assert found != expected


def test_a_joined_count_without_a_primary_key_is_right_too(rows):
    assert rows(CHATS % "") == [(1, 1, 1), (2, 0, 0)]


@pytest.mark.parametrize(
    "measure",
    [
        "o.amount.avg()",
        "o.sum(o.amount ?? 0)",
        "o.sum(pick 1 when o.amount > 5 and o.id is not null else 0)",
        "o.avg(round(o.amount * o.users.id))",
    ],
)
def test_no_key_is_made_up_where_a_row_with_no_match_adds_nothing(compile_q, measure):
    source = "users extend { join_many: o is orders on o.user_id = id }"
    query = compile_q(f"query: q is {source} -> {{ aggregate: n is {measure} }}")
    assert "__distinct_key" not in query.sql


def test_a_block_that_ends_in_a_semicolon_still_has_its_reads(compile_q):
    query = compile_q('query: q is duckdb.sql("from users; -- note") -> { select: id }')
    assert ([read.path for read in query.reads], query.unknown_reads) == (["users"], False)


@pytest.mark.parametrize(
    "query",
    [
        "keyed extend { join_many: orders on orders.user_id = user_id }"
        " -> { aggregate: a is n.sum(), b is orders.id.max() }",
        "orders extend { join_one: counts with user_id } -> { aggregate: a is counts.n.sum() }",
    ],
    ids=["stated", "join_one"],
)
def test_no_key_is_made_up_for_a_query_whose_key_is_safe(compile_q, query):
    sources = """
        source: counts is orders -> { group_by: user_id; aggregate: n is count() }
        source: keyed is counts extend { primary_key: user_id }
    """
    assert "__distinct_key" not in compile_q(f"{sources} query: q is {query}").sql


@pytest.mark.parametrize("nest", ["words", "words is { index: id } -> { select: weight }"])
def test_a_nest_that_is_an_index_is_refused_by_name_where_it_is_used(rows, nest):
    source = f"""source: s is users extend {{
        view: words is {{ index: name }}
        view: nested is {{ group_by: id; nest: outside is {{ group_by: name; nest: {nest} }} }}
    }}"""
    assert len(rows(f"{source} query: q is s -> words")) == 2
    with pytest.raises(ModelError, match='The nest "words" starts with `index:`'):
        rows(f"{source} query: q is s -> nested")


@pytest.mark.parametrize("extension", ["", "extend { dimension: n is id }"])
def test_a_parameter_that_would_replace_an_argument_is_refused(rows, extension):
    text = f"""##! experimental.parameters
        source: above(least::number is 0) is orders extend {{ where: amount > least }}
        source: large(least::number) is above(%s) {extension}
        query: q is large(least is 10) -> {{ select: id }}
    """
    assert rows(text % "least") == [(2,)]
    for argument in ("least is least * 9", "least is 1"):
        with pytest.raises(ModelError, match="'least' would replace the value"):
            rows(text % argument)
