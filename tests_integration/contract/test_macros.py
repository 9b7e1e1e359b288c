"""Macros and assertions give the same rows on every database."""

from dagster_malloy import load_malloy_assets

MACROS = """
-- #(dagster) macros
CREATE MACRO doubled(x) AS x * 2;
CREATE MACRO name_of(who) AS (SELECT MAX(base.name) FROM SCHEMA.users AS base WHERE base.id = who);
CREATE MACRO orphans(model, key, parent, parent_key) AS TABLE
  SELECT m.* FROM model AS m
  WHERE m.key IS NOT NULL AND NOT EXISTS (SELECT 1 FROM parent AS p WHERE p.parent_key = m.key);
"""


def test_macros_serve_models_blocks_calls_and_assertions(warehouse):
    database = warehouse.database
    id_, user_id, amount, name = map(database.quote, ("id", "user_id", "amount", "name"))
    macros = MACROS.replace("base.name", f"base.{name}").replace("base.id", f"base.{id_}")
    files = {
        "macros.sql": macros,
        "totals.sql": f"""
            -- #(dagster) assert {{ small="doubled(total + 1) < 50" }}
            SELECT {id_}, doubled({amount} + 1) AS {database.quote("total")} FROM SCHEMA.orders""",
    }
    for file, text in files.items():
        (warehouse.folder / file).write_text(text.replace("SCHEMA.", f"{database.schema}."))
    warehouse.write(f'''
        #(dagster) assert {{ plausible="Amount < 20" unknown="NULLIF(amount, amount) = 0" }}
        #(dagster) assert_empty {{ matched='orphans({amount}, totals, {database.quote("total")})' }}
        #(dagster) assert_empty {{ known='orphans({user_id}, users, {id_})' }}
        query: called is orders -> {{
          select: id, user_id, amount, twice is doubled!number(amount - 1)
          select: who is name_of!string(id)
        }}
        query: unsold is db.sql("""
          SELECT * FROM orphans(%{{ users -> {{ select: id }} }}, {id_}, SCHEMA.orders, {user_id})
        """) -> {{ select: id }}
    ''')
    options = {"target_schema": database.schema, "include_sources": False}
    result = warehouse.run(load_malloy_assets(warehouse.folder, db_resource_key="db", **options))
    assert result.success, result.error
    assert warehouse.rows("totals") == [(1, 22), (2, 42), (3, 12)]
    assert warehouse.rows("called", "id twice who") == [(1, 18, "Ann"), (2, 38, "Bo"), (3, 8, "Cy")]
    assert warehouse.rows("unsold") == [(3,)]
    checks = result.get_asset_check_evaluations()
    assert {each.check_name: each.metadata["invalid_count"].value for each in checks} == {
        "small": 1,
        "plausible": 1,
        "unknown": 0,
        "matched": 3,
        "known": 0,
    }
