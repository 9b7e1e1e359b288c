"""What `#@ preaggregate` declares."""

import pytest

from malloy_core.errors import ModelError
from malloy_core.project.parser import parse_file


def rollups(fields, before=""):
    text = f"{before}\nsource: s is db.table('t') extend {{\n{fields}\n}}"
    return [each for each in parse_file("m.malloy", text).definitions if each.kind == "rollup"]


def test_each_grain_is_one_rollup_however_it_is_spelled():
    found = rollups(
        """
        #@ preaggregate grain="b,a"
        measure:
          #@ preaggregate grain="`long name`" namespace="d.s"
          n is count()
          #@ -preaggregate
          cleared is x.max()
        #@ preaggregate grain=" a , b, a"
        measure: total is x.sum()
        """,
        before="##(dagster) schema=marts group=g materialize=view",
    )
    assert [(r.name, r.grain, r.measures, r.options.schema, r.options.database) for r in found] == [
        ("s__rollup__a__b", ("a", "b"), ("n", "total"), "marts", None),
        ("s__rollup__long name", ("long name",), ("n",), "s", "d"),
    ]
    assert {(each.options.group, each.options.materialize) for each in found} == {("g", None)}


def test_long_grains_get_names_that_fit_and_differ():
    tags = "".join(f'#@ preaggregate grain="{"a" * 60}, {last}"\n' for last in "bc")
    names = {each.name for each in rollups(f"{tags}measure: n is count()")}
    assert list(map(len, names)) == [50, 50]


@pytest.mark.parametrize(
    ("tag", "field", "reason"),
    [
        ('grain="a"', "dimension: d is 1", "directly above a measure"),
        ('grain="a"', "view: v is { aggregate: n is count() }", "directly above a measure"),
        ("", "", "needs the dimensions"),
        ('grain="placed.day"', "", "order_day is placed.day"),
        ('grian="a"', "", 'Did you mean "grain"'),
        ("grain=a b=", "", "does not parse"),
        ('grain="a" namespace="a b"', "", "plain names"),
        ('grain="a" namespace=y', "measure: m is count()", "another namespace"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused_at_its_line(tag, field, reason):
    first = '#@ preaggregate grain="a" namespace=x\nmeasure: k is count()'
    with pytest.raises(ModelError, match=reason) as raised:
        rollups(f"{first}\n#@ preaggregate {tag}\n{field or 'measure: n is count()'}")
    assert raised.value.problems[0].line == 5
