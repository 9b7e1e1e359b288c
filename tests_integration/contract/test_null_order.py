"""Nulls come last in every order, so a limit or a window picks the same rows on each database."""

import pytest

pytestmark = pytest.mark.databases("duckdb", "postgres", "trino", "snowflake", "bigquery")
# Ann, Bo and Cy have 100, 50 and null.
PEOPLE = """
    ##! experimental.aggregate_order_by
    source: people is users extend { dimension: known is nullif(credit, 7) }
"""


def test_a_limit_keeps_values_before_nulls(warehouse):
    frame = warehouse.fetch(f"""{PEOPLE} query: q is people -> {{
      nest: most is {{ group_by: name; aggregate: top is known.max(); limit: 1 }}
      nest: least is {{ group_by: name, known; order_by: known asc; limit: 2 }}
      nest: listed is {{ select: name, known; order_by: known }}
    }}""")
    names = [[row["name"] for row in nest] for nest in frame.row(0)]
    assert names == [["Ann"], ["Bo", "Ann"], ["Bo", "Ann", "Cy"]]


def test_a_calculation_sees_nulls_last(warehouse):
    frame = warehouse.fetch(f"""{PEOPLE} query: q is people -> {{
      group_by: name, known
      calculate: before is lag(name)
      calculate: up is row_number() {{ order_by: known }}, down is rank() {{ order_by: known desc }}
      order_by: known
    }}""")
    assert frame.drop("known").rows() == [
        ("Bo", None, 1, 2),
        ("Ann", "Bo", 2, 1),
        ("Cy", "Ann", 3, 3),
    ]


def test_an_aggregate_sees_nulls_last(warehouse):
    frame = warehouse.fetch(f"""{PEOPLE} query: q is people -> {{
      aggregate: up is string_agg(name, ' ') {{ order_by: known }}
      aggregate: down is string_agg(name, ' ') {{ order_by: known desc }}
    }}""")
    assert frame.rows() == [("Bo Ann Cy", "Ann Bo Cy")]


@pytest.mark.databases("duckdb", "postgres")
def test_so_it_does_across_a_fan_out(warehouse):
    source = "people extend { join_many: o is orders on o.user_id = id }"
    frame = warehouse.fetch(f"""{PEOPLE} query: q is {source} -> {{
      aggregate: n is o.count(), down is string_agg(name, ' ') {{ order_by: known + 100 desc }}
    }}""")
    assert frame.rows() == [(3, "Ann Bo Cy")]
