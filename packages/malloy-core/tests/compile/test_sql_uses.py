import pytest

from malloy_core.compile.sql_uses import sql_uses
from malloy_core.compile.uses import Use

TABLES = {"a": ["id", "X", "tags"], "b": ["id", "y"]}


def lookup(name):
    return Use("rows", name.lower()), TABLES[name.lower()]


def words(uses):
    return " ".join(sorted(f"{u.how}:{u.table}.{u.column}" for u in uses if u.how != "rows"))


@pytest.mark.parametrize(
    ("sql", "first", "rows"),
    [
        ("SELECT x FROM A NATURAL JOIN b", "value:a.X", "join:a.id join:b.id"),
        ("SELECT count(*) FROM b GROUP BY y HAVING max(id) > 1", "count:b.", "filter:b.id grouping:b.y"),
        ("SELECT x AS z FROM a WHERE z > 1 ORDER BY id LIMIT 1", "value:a.X", "filter:a.X filter:a.id"),
        ("SELECT y FROM b ORDER BY id", "value:b.y", ""),
        ("SELECT * FROM b UNION ALL SELECT x, id FROM a", "value:a.X value:b.id", ""),
        ("SELECT y FROM b EXCEPT SELECT x FROM a", "value:b.y", "filter:a.X filter:b.y"),
        ("SELECT y FROM b ORDER BY id OFFSET 1", "value:b.y", "filter:b.id"),
        ("SELECT (b.y + 1).round(id).abs() FROM b WHERE y.abs() > 1", "value:b.id value:b.y", "filter:b.y"),
        ("SELECT util.f(y) FROM b", "value:b.y", ""),
        ("SELECT DISTINCT y FROM b", "value:b.y", "grouping:b.y"),
        ("SELECT y FROM b WHERE EXISTS (SELECT * FROM a WHERE x = y)", "value:b.y", "filter:a.X filter:b.y"),
        ("SELECT y FROM b WHERE id IN (SELECT x FROM a)", "value:b.y", "filter:a.X filter:b.id"),
        ("SELECT tag FROM a, UNNEST(tags) AS t(tag)", "value:a.tags", "join:a.tags"),
        ("SELECT to_json(b) FROM b", "value:b.id value:b.y", ""),
        ("SELECT rank() OVER w FROM b WINDOW w AS (ORDER BY y)", "value:b.y", ""),
        ("WITH b(n) AS (SELECT y FROM b) SELECT n FROM b", "value:b.y", ""),
        (
            "WITH RECURSIVE r AS (SELECT id FROM a UNION ALL SELECT y FROM r JOIN b USING (id)) FROM r",
            "value:a.id value:b.y",
            "join:a.id join:b.id",
        ),
    ],
)  # fmt: skip
def test_each_use_of_a_column_is_found(sql, first, rows):
    result, _ = sql_uses(sql, "duckdb", lookup)
    assert (words(result.columns[0][1]), words(result.rows)) == (first, rows)


def test_a_column_is_named_by_the_text_and_not_by_a_star():
    sql = "WITH t AS (SELECT * EXCLUDE (tags), x AS unused FROM a) SELECT 1 FROM t"
    assert words(sql_uses(sql, "duckdb", lookup)[1]) == "value:a.X value:a.tags"
