"""Behaves as malloy-cli 0.0.56 does on a DuckDB connection, for machines that lack it.

It takes the same arguments, caps rows, prints warnings on standard output, and loses the same
precision. `FAKE_CLI_QUIRK` makes it `old` (no --row-limit) or `silent` (no output).
"""

import argparse
import json
import os
import sys
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import duckdb

from malloy_core.compile.catalog import Catalog
from malloy_core.compile.compiler import Compiler
from malloy_core.compile.files.data_files import DataFiles
from malloy_core.compile.givens import Givens
from malloy_core.compile.types import Column
from malloy_core.config import Config
from malloy_core.errors import DatabaseError, MalloyError
from malloy_core.project.files import Scope
from malloy_core.project.loader import load_project

QUIRK = os.environ.get("FAKE_CLI_QUIRK")
db = duckdb.connect(config={"autoinstall_known_extensions": False})
db.execute("SET TimeZone = 'UTC'")


class DuckDBCatalog(Catalog):
    def dialect(self, connection):
        return "duckdb"

    def describe_table(self, connection, path):
        return self.describe_query(connection, f"FROM {path}")

    def fetch_anew(self, connection, sql):
        return db.execute(sql).fetchone()

    def describe_query(self, connection, sql):
        try:
            return tuple(Column(*row[:2]) for row in db.execute(f"DESCRIBE {sql}").fetchall())
        except duckdb.Error as error:
            raise DatabaseError(str(error)) from error


def printed(value, field):
    if isinstance(value, list):
        return [printed(item, field) for item in value]
    if isinstance(value, dict):
        return {member.name: printed(value[member.name], member) for member in field.fields}
    if isinstance(value, date):
        moment = value if isinstance(value, datetime) else datetime(*value.timetuple()[:3])
        return f"{moment:%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z"
    if value is not None and field.number_type == "bigint":
        return str(value)
    return float(value) if isinstance(value, Decimal) else value


def main():
    parser = argparse.ArgumentParser()
    for name in ("command", "file"):
        parser.add_argument(name)
    for name in ("--config", "--name", "--givens"):
        parser.add_argument(name)
    if QUIRK != "old":
        parser.add_argument("--row-limit", type=float, default=10_000)
    options = parser.parse_args()
    if QUIRK == "silent":
        return

    project = load_project(Scope.of(options.file))
    root, module = project.scope.root, project.modules[Path(options.file).name]
    values = json.loads(Path(options.givens[1:]).read_text()) if options.givens else {}
    givens = Givens({module.names[name].name: value for name, value in values.items()})
    compiler = Compiler(project, DuckDBCatalog(), DataFiles(root, Config()))
    node = module.names[options.name] if options.name else module.nodes[-1]
    if node.definition.kind == "source":
        compiler.describe(node, givens=givens)
        print("Model compiled successfully (no queries to compile).")
        return
    query = compiler.compile(node, givens=givens)
    if options.command == "compile":
        print(f"Compiled SQL:\n{query.sql}\n")
        return
    rows = db.execute(query.sql).fetchall()
    print("\x1b[33mwarn\x1b[39m: a warning about the config [sic]")
    if len(rows) >= options.row_limit:
        rows = rows[: int(options.row_limit)]
        print(f"WARNING: Results truncated to {len(rows)} results.")
    records = [
        {f.name: printed(v, f) for f, v in zip(query.fields, row, strict=True)} for row in rows
    ]
    print(json.dumps(records, indent=2))


if __name__ == "__main__":
    try:
        main()
    except (MalloyError, duckdb.Error) as error:
        sys.exit(f"\x1b[31mError:\x1b[0m {error}")
