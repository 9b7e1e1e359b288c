import pytest

from dagster_malloy_warehouses import PostgresSettings, adapter_for
from malloy_core.errors import DatabaseError


@pytest.mark.parametrize(
    ("sql", "is_sent"),
    [
        ("SELECT 1; DROP TABLE t", False),
        ("SELECT 1) AS a; DROP TABLE t; SELECT * FROM (SELECT 1", False),
        (r"SELECT 'a\') AS a; DROP TABLE t; SELECT * FROM (SELECT 1 --'", False),
        ("SELECT ';', $$;$$, E'\\';', \";\" /* ; /* ; */ ; */ -- ;\nFROM t", True),
    ],
)
def test_postgres_is_sent_no_second_statement(tmp_path, sql, is_sent):
    adapter = adapter_for(PostgresSettings(host=str(tmp_path), user="u", database="d"))
    with pytest.raises(DatabaseError) as raised:
        adapter.describe_query(sql)
    # No server is there, so what is sent fails too.
    assert ("several statements" in str(raised.value)) != is_sent
