"""A CSV file that `into=` stores in the warehouse, and the queries that read it there."""

from functools import partial

import dagster as dg
import pytest
from dagster_duckdb import DuckDBResource

from dagster_malloy import MalloyResource, load_malloy_assets
from dagster_malloy.cli.main import main
from malloy_core.errors import ConfigError, ModelError

SEED = """
#(dagster) into=db {}
query: tiers is duckdb.table('tiers.csv') -> {{ select: * }}
"""
TIERS = "id,tier\n1,gold\n2,silver\n"


@pytest.fixture
def tiers(tmp_path):
    file = tmp_path / "tiers.csv"
    file.write_text(TIERS)
    return file


def test_a_seed_is_read_in_the_warehouse_however_it_is_named(warehouse, tiers):
    readers = """
        query: by_name is tiers -> { where: id = 1; select: tier }
        query: by_alias is tiers
        query: by_table is db.table('SCHEMA.tiers') -> { select: tier }
        query: by_join is orders extend { join_one: t is tiers on t.id = user_id } -> {
          group_by: t.tier; aggregate: revenue
        }
    """
    assets = warehouse.load(SEED.format("") + readers)
    assert assets.required_resource_keys == {"io_manager", "malloy", "db"}
    result = warehouse.run(assets)
    assert result.success, result.error
    assert warehouse.rows("tiers") == warehouse.rows("by_alias") == [(1, "gold"), (2, "silver")]
    assert warehouse.rows("by_name") == [("gold",)]
    assert warehouse.rows("by_table") == [("gold",), ("silver",)]
    assert warehouse.rows("by_join") == [("gold", 30), ("silver", 5)]
    seed = next(key for key in assets.keys if key.path[-1] == "tiers")
    assert all(seed in assets.asset_deps[key] for key in assets.keys - {seed})


@pytest.mark.databases("duckdb", "postgres")
def test_a_persisted_source_keeps_its_key_and_measures_as_a_seed(warehouse, tiers):
    warehouse.build("""
        #@ persist
        #(dagster) into=db
        source: tiers is duckdb.table('tiers.csv') -> { select: * } extend {
          primary_key: id
          measure: kinds is count()
        }
        query: q is orders extend { join_one: tiers with user_id } -> { aggregate: tiers.kinds }
    """)
    assert warehouse.rows("q") == [(2,)]


@pytest.mark.databases("postgres", "trino")
def test_a_seed_takes_the_types_that_its_tag_names_and_no_text_is_cut(warehouse, tiers):
    types = 'id="decimal(9,2)" tier="varchar(6)"'
    assets = warehouse.load(SEED.format(f"column_types {{ {types} }} columns {{ {types} }}"))
    assert warehouse.run(assets).error == ""
    tiers.write_text(TIERS + "3,platinum\n")
    assert '"tier" is too long for varchar(6) in 1 of the rows' in warehouse.run(assets).error
    assert [(str(id), tier) for id, tier in warehouse.rows("tiers")] == [
        ("1.00", "gold"),
        ("2.00", "silver"),
    ]


@pytest.mark.databases("duckdb", "postgres")
def test_a_reader_does_not_need_the_seeds_file(warehouse, tiers):
    assets = warehouse.load(SEED.format("") + "query: q is tiers -> { aggregate: n is count() }")
    seed, reader = sorted(assets.keys, key=lambda key: key.path[-1], reverse=True)
    assert warehouse.run(assets, selection=[seed]).success
    tiers.unlink()
    assert warehouse.run(assets, selection=[reader]).error == ""
    assert warehouse.rows("q") == [(2,)]


def test_a_blocking_check_joins_the_new_rows_in_the_warehouse(warehouse, tiers):
    check = """
        #(dagster) blocking
        query: check_known is tiers extend { join_one: users on users.id = id } -> {
          where: users.id is null; select: id
        }
    """
    warehouse.build(SEED.format("") + check)
    tiers.write_text(f"{TIERS}99,tin\n")
    error = warehouse.run(warehouse.load(SEED.format("") + check)).error
    assert "check_known found 1 bad row" in error
    assert warehouse.rows("tiers") == [(1, "gold"), (2, "silver")]


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize(
    ("tags", "rows"),
    [
        ("refresh=incremental merge_key=id", [(1, "gold"), (2, "tin"), (3, "new")]),
        ("refresh=incremental watermark=id", [(1, "gold"), (2, "tin"), (3, "new")]),
        (
            "materialize=snapshot merge_key=id",
            [(1, "gold"), (2, "silver"), (2, "tin"), (3, "new")],
        ),
    ],
    ids=["merge", "watermark", "snapshot"],
)
def test_a_seed_can_keep_its_rows(warehouse, tiers, tags, rows):
    warehouse.build(SEED.format(tags))
    tiers.write_text("id,tier\n2,tin\n3,new\n")
    warehouse.build(SEED.format(tags))
    assert warehouse.rows("tiers", "id tier") == rows


@pytest.mark.databases("postgres")
@pytest.mark.parametrize(
    "line",
    [b"3,tin,extra", b"3", b'3,"open', b"3,caf\xe9"],
    ids=["long", "short", "quote", "latin"],
)
def test_a_bad_file_names_its_line_and_leaves_the_old_table(warehouse, tiers, line):
    warehouse.build(SEED.format(""))
    tiers.write_bytes(TIERS.encode() + line + b"\n4,lead\n")
    error = warehouse.run(warehouse.load(SEED.format(""))).error
    assert "tiers.csv" in error
    assert "line 4" in error.lower().replace(":", "")
    assert warehouse.rows("tiers") == [(1, "gold"), (2, "silver")]


@pytest.mark.databases("postgres")
def test_tags_and_the_loader_shape_a_seed(warehouse, tiers):
    database = warehouse.database
    a, b = database.role(), database.role()
    model = SEED.format(f"indexes=[tier] grants {{ select=[{a}] }}")
    options = {"grants": {"SELECT": [b], "insert": [b]}, "materialization_mode": "view"}
    warehouse.build(model, **options)
    warehouse.build(model, environment="dev", **options)
    granted = database.sql(
        "SELECT table_schema, privilege_type, grantee FROM information_schema.table_privileges"
        f" WHERE grantee IN ('{a}', '{b}') ORDER BY 2"
    )
    database.sql(f"DROP SCHEMA IF EXISTS {database.schema}__dev CASCADE")
    assert granted == [(database.schema, "INSERT", b), (database.schema, "SELECT", a)]
    indexes = f"SELECT indexdef FROM pg_indexes WHERE schemaname = '{database.schema}'"
    assert [sql.rpartition(" ")[2] for (sql,) in database.sql(indexes)] == ["(tier)"]


def load(folder, text, **options):
    (folder / "m.malloy").write_text(text)
    return load_malloy_assets(folder, **options)


def test_a_join_across_two_databases_is_refused_at_load(tmp_path, tiers):
    text = SEED.format("") + (
        "#(dagster) into=db\nquery: q is duckdb.table('tiers.csv') extend "
        "{ join_one: t is tiers on t.id = id } -> { select: t.tier }"
    )
    with pytest.raises(ModelError, match=r'(?s)m.malloy:5.*"duckdb" and reads "tiers".*into='):
        load(tmp_path, text, db_resource_key="db")


def test_duckdb_needs_a_resource_if_it_is_named_or_stores_a_table(tmp_path, tiers):
    text = SEED.format("")
    named = load(tmp_path, text, db_resource_key={"duckdb": "lake"})
    assert named.required_resource_keys == {"io_manager", "malloy", "lake", "db"}
    text += "query: local is duckdb.table('tiers.csv') -> { select: * }"
    with pytest.raises(ConfigError, match="several connections"):
        load(tmp_path, text, db_resource_key="db")


def test_as_a_dataframe_a_seed_is_its_result(tmp_path, tiers):
    load(tmp_path, SEED.format("") + "query: q is tiers -> { aggregate: n is count() }")
    assert MalloyResource().execute_query(tmp_path / "m.malloy", "q").rows() == [(2,)]


def test_a_table_in_another_database_is_an_edge_only_by_its_full_name(tmp_path):
    text = """
        query: orders is db.table('shop.orders') -> { select: * }
        #(dagster) database=reports
        query: total is db.table('analytics.shop.orders') -> { aggregate: n is count() }
    """
    assets = load(
        tmp_path, text, db_resource_key="db", target_schema="shop", target_database="analytics"
    )
    tables = {spec.metadata["dagster/table_name"]: spec for spec in assets.specs}
    orders, total = tables["analytics.shop.orders"], tables["reports.shop.total"]
    assert [dep.asset_key for dep in total.deps] == [orders.key]


@pytest.mark.parametrize("grants", [{"select": "bi"}, {"select on x": ["bi"]}, ["bi"]])
def test_malformed_grants_are_refused_at_load(tmp_path, grants):
    with pytest.raises(ConfigError, match="a list of roles"):
        load(tmp_path, "", db_resource_key="db", grants=grants)


@pytest.mark.databases("postgres")
def test_a_seed_is_skipped_until_its_file_changes_and_keeps_its_grants(warehouse, tiers):
    database, role = warehouse.database, warehouse.database.role()
    model = (
        SEED.format("database=elsewhere grants { select=[] }")
        + "query: q is tiers -> { select: tier }"
    )

    def skipped():
        events = warehouse.build(model, skip_unchanged=True).get_asset_materialization_events()
        return [
            event.materialization.metadata.get("malloy/skipped") is not None for event in events
        ]

    assert skipped() == [False, False]
    database.sql(f"GRANT SELECT ON {database.table('tiers')} TO {role}")
    assert skipped() == [True, True]
    may_read = f"SELECT has_table_privilege('{role}', '{database.table('tiers')}', 'SELECT')"
    assert database.sql(may_read) == [(False,)]
    tiers.write_text(TIERS.replace("gold", "iron"))
    assert skipped() == [False, False]
    assert warehouse.rows("q") == [("iron",), ("silver",)]


@pytest.mark.databases("postgres")
def test_a_warehouse_query_with_a_nest_is_stored_in_duckdb(warehouse, tmp_path):
    path = warehouse.write("""
        #(dagster) into=duckdb
        query: spent is orders -> { group_by: users.name; nest: dates is { group_by: placed } }
        query: counted is spent -> { aggregate: n is dates.count() }
    """)
    lake = DuckDBResource(database=str(tmp_path / "lake.duckdb"))
    resources = {"malloy": MalloyResource(), "db": warehouse.database.resource, "duckdb": lake}
    dg.materialize([load_malloy_assets(path, execution_mode="warehouse")], resources=resources)
    with lake.get_connection() as connection:
        assert connection.execute("FROM counted").fetchall() == [(3,)]


@pytest.mark.databases("postgres")
def test_a_partitioned_seed_has_declared_checks_in_the_warehouse(warehouse, tiers):
    tags = 'partition_by=tier unique=[id] references { id="users.id" } blocking'
    keys = dg.StaticPartitionsDefinition(["gold", "silver"])
    assets = warehouse.load(SEED.format(tags), partitions_def=keys)
    assert warehouse.run(assets, partition_key="gold").error == ""
    tiers.write_text(TIERS.replace("2,", "99,"))
    assert "references_id found 1" in warehouse.run(assets, partition_key="silver").error
    assert warehouse.rows("tiers") == [(1, "gold")]


@pytest.mark.databases("postgres")
def test_the_command_line_needs_one_database_for_a_seed(warehouse, tiers):
    database = warehouse.database
    reader = "query: q is tiers -> { aggregate: n is count() }"
    warehouse.write(SEED.format("database=elsewhere") + reader)
    options = [
        str(warehouse.folder),
        "--database",
        database.url,
        "--target-schema",
        database.schema,
    ]
    assert main(["validate", *options]) == 0
    assert main(["build", *options]) == 0
    built = database.comments("tiers")
    assert main(["build", "--changed", *options]) == 0
    assert database.comments("tiers") == built
    tiers.write_text(f"{TIERS}3,tin\n")
    assert main(["build", "--changed", *options]) == 0
    assert warehouse.rows("q") == [(3,)]


@pytest.mark.databases("duckdb", "postgres")
@pytest.mark.parametrize(
    "query",
    [
        "tiers -> { group_by: tier }",
        "orders extend { join_one: tiers on tiers.id = user_id } -> { group_by: tiers.tier }",
    ],
    ids=["alone", "joined"],
)
def test_a_dataframe_load_with_the_same_resource_key_reads_a_seeds_table(warehouse, tiers, query):
    folder = warehouse.write(SEED.format("")).parent
    (folder / "frames.malloy").write_text(f'import "m.malloy"\nquery: found is {query}')
    load = partial(load_malloy_assets, folder, db_resource_key="db")
    stored = load(select="m.malloy", target_schema=warehouse.database.schema)
    frames = load(select="frames.malloy", execution_mode="dataframe")
    resources = {"malloy": MalloyResource(), "db": warehouse.database.resource}
    result = dg.materialize([stored, frames], resources=resources)
    assert sorted(result.asset_value(["frames", "found"])["tier"]) == ["gold", "silver"]
