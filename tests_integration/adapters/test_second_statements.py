import pytest

from malloy_core.errors import DatabaseError

pytestmark = pytest.mark.databases("postgres")


@pytest.fixture
def adapter(database):
    adapter = database.adapter()
    yield adapter
    adapter.close()


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1; DROP TABLE {}",
        "SELECT 1) AS a; DROP TABLE {}; SELECT * FROM (SELECT 1",
        r"SELECT 'a\') AS a; DROP TABLE {}; SELECT * FROM (SELECT 1 --'",
        "SELECT 1) AS a; DROP TABLE {}; SELECT * FROM (SELECT E'a'\n'\\''",  # sqlglot fails here.
    ],
)
def test_describing_a_query_runs_no_second_statement(database, adapter, sql):
    table = database.table("t")
    database.sql(f"CREATE TABLE {table} AS SELECT 1 AS n")
    with pytest.raises(DatabaseError):
        adapter.describe_query(sql.format(table))
    assert database.sql(f"SELECT n FROM {table}") == [(1,)]


def test_a_semicolon_in_a_text_or_a_comment_is_no_second_statement(adapter):
    sql = "SELECT ';' AS a, $$;$$ AS b, E'\\';' AS c, NULL::aclitem AS \";\" /* ; /* ; */ */ -- ;"
    assert [column.name for column in adapter.describe_query(sql)] == ["a", "b", "c", ";"]
