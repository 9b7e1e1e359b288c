"""A small project that every release can build, through its documented interface alone.

To record the tables of a new mark format, run this file with the release that writes it:

    python tests_integration/upgrades/shop.py 3 > tests_integration/upgrades/format_3.sql

Never record a format again. The recordings stand for what users have stored.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import dagster as dg
from dagster_duckdb import DuckDBResource

from dagster_malloy import MalloyResource, load_malloy_assets

RAW = """
    CREATE TABLE customers AS FROM (VALUES (1, 'Ann'), (2, 'Bob')) AS t(id, name);
    CREATE TABLE orders AS FROM (VALUES
      (1, 1, 10, DATE '2024-03-15', 'north'),
      (2, 2, 20, DATE '2024-04-15', 'south'),
      (3, 1, 30, DATE '2024-05-15', 'south')
    ) AS t(id, customer_id, amount, placed, region);
"""


class Shop:
    def __init__(self, folder, mark_format):
        self.models = folder / "models"
        shutil.copytree(Path(__file__).with_name("models"), self.models)
        (folder / "pyproject.toml").write_text('[project]\nname = "shop"\n')
        if mark_format == 1:  # It had no table that keeps rows, apart from partitions.
            (self.models / "kept.malloy").unlink()
        offline = {"autoinstall_known_extensions": False}
        self.file = folder / "shop.duckdb"
        self.duckdb = DuckDBResource(database=str(self.file), connection_config=offline)

    def sql(self, statement):
        with self.duckdb.get_connection() as connection:
            return connection.execute(statement).fetchall()

    def edit(self, file, old, new):
        text = (self.models / file).read_text()
        assert old in text
        (self.models / file).write_text(text.replace(old, new))

    def build(self, region="south", only=None):
        """Return each table's metadata."""
        regions = dg.StaticPartitionsDefinition(["north", "south"])
        assets = load_malloy_assets(self.models, db_resource_key="duckdb", partitions_def=regions)
        result = dg.materialize(
            [assets],
            resources={"malloy": MalloyResource(), "duckdb": self.duckdb},
            partition_key=region,
            selection=only and [key for key in assets.keys if key.path[-1] in only],
        )
        return {
            event.asset_key.path[-1]: {
                k: v.value for k, v in event.materialization.metadata.items()
            }
            for event in result.get_asset_materialization_events()
        }


def record(shop, mark_format):
    """Build the tables, and yield the statements that would create them again."""
    shop.sql(RAW)
    shop.build("north", only=["clean", "by_region"])
    shop.sql("CREATE VIEW their_view AS SELECT * FROM clean")
    if mark_format > 1:
        shop.edit("kept.malloy", "amount * 2", "amount * 3")
        shop.build(only=["doubled", "by_region"])
        shop.edit("kept.malloy", "is amount * 3", "is amount * 2")
    shop.build()
    yield from statements_of(shop)


def statements_of(shop):
    def literal(value):
        return "NULL" if value is None else "'" + str(value).replace("'", "''") + "'"

    for kind in ("table", "view"):
        listed = f"SELECT {kind}_name, sql, comment FROM duckdb_{kind}s() WHERE NOT internal"
        for name, create, comment in shop.sql(f"{listed} ORDER BY 1"):
            yield " ".join(create.split())
            if kind == "table":
                rows = shop.sql(f"SELECT * FROM {name} ORDER BY ALL")
                values = ", ".join(f"({', '.join(map(literal, row))})" for row in rows)
                yield f"INSERT INTO {name} VALUES {values};"
            if comment:
                yield f"COMMENT ON {kind.upper()} {name} IS {literal(comment)};"


if __name__ == "__main__":
    number = int(sys.argv[1])
    with tempfile.TemporaryDirectory() as temporary:
        statements = list(record(Shop(Path(temporary), number), number))
    print(*statements, sep="\n", flush=True)
