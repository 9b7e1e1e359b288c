"""What planning costs the compiler, and what it leaves as it was."""

import pytest
from msgspec.structs import replace

from malloy_core import v8
from malloy_core.errors import DatabaseError

FAN_OUT = "query: q is orders -> { group_by: placed; aggregate: revenue, ids is users.id.sum() }"


def test_only_the_sql_differs_from_malloys(compile_q):
    planned, own = compile_q(FAN_OUT), compile_q(f"#(dagster) optimize=false\n{FAN_OUT}")
    assert "distinct" in own.sql.lower()
    assert "distinct" not in planned.sql.lower()
    assert replace(planned, sql=own.sql) == own


def test_outside_its_build_a_query_relies_only_on_confirmed_keys(compiler_for, load):
    project = load("""
        query: q is duckdb.table('users') extend {
          primary_key: id
          join_many: orders is duckdb.table('orders') on orders.user_id = id
        } -> { aggregate: ids is id.sum(), revenue is orders.amount.sum() }
    """)
    [node] = (each for each in project.nodes() if each.name == "q")
    compiler = compiler_for(project)
    assert "_part0" in compiler.compile(node).sql
    assert "_part0" in compiler.compile(node, confirm=lambda claims, own: bool(claims)).sql
    assert "_part0" not in compiler.compile(node, confirm=lambda claims, own: not claims).sql


def test_a_cached_plan_starts_no_v8(compile_q, forbid_v8):
    planned = compile_q(FAN_OUT)
    forbid_v8()
    assert compile_q(FAN_OUT) == planned


def test_a_plan_reads_the_table_that_it_is_given(rows, db):
    db.execute("CREATE TABLE other AS SELECT * FROM orders WHERE id = 3")
    assert len(rows(FAN_OUT)) == 3
    assert [row[1:] for row in rows(FAN_OUT, redirect={"orders": "other"})] == [(5, 2)]


def test_a_query_with_nothing_to_gain_is_not_described(compile_q, monkeypatch):
    call, methods = v8.Isolate.call, []
    monkeypatch.setattr(v8.Isolate, "call", lambda *all: methods.append(all[1]) or call(*all))
    compile_q("query: q is orders -> { group_by: users.name; aggregate: revenue }")
    assert "query" in methods
    assert "stages" not in methods


@pytest.mark.parametrize("fails", [False, True], ids=["other_types", "error"])
def test_a_plan_that_the_database_does_not_confirm_is_dropped(
    compile_q, compiler_for, load, monkeypatch, fails
):
    catalog = type(compiler_for(load(""))._catalog)
    describe = catalog.describe_query

    def describe_query(self, connection, sql):
        columns = describe(self, connection, sql)
        if "_part0" in sql and fails:
            raise DatabaseError("Not here.")
        return tuple(replace(c, type="DOUBLE") for c in columns) if "_part0" in sql else columns

    monkeypatch.setattr(catalog, "describe_query", describe_query)
    assert compile_q(FAN_OUT).sql == compile_q(f"#(dagster) optimize=false\n{FAN_OUT}").sql
