import textwrap
from functools import partial

import duckdb
import pytest

from malloy_core.compile.catalog import Catalog
from malloy_core.compile.compiler import Compiler
from malloy_core.compile.files.data_files import DataFiles
from malloy_core.compile.types import Column
from malloy_core.config import load_config
from malloy_core.errors import DatabaseError
from malloy_core.planner.queries import planning_of
from malloy_core.project.files import Scope
from malloy_core.project.loader import load_project


class DuckDBCatalog(Catalog):
    def __init__(self, connection):
        self.connection = connection

    def dialect(self, connection):
        return "duckdb"

    def describe_table(self, connection, path):
        return self.describe_query(connection, f"SELECT * FROM {path}")

    def describe_query(self, connection, sql):
        try:
            rows = self.connection.execute(f"DESCRIBE {sql}").fetchall()
        except duckdb.Error as error:
            raise DatabaseError(str(error)) from error
        return tuple(Column(row[0], row[1]) for row in rows)

    def fetch_anew(self, connection, sql):
        return self.connection.execute(sql).fetchone()


@pytest.fixture
def db():
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute("""
            SET TimeZone = 'UTC';
            CREATE TABLE users AS FROM (VALUES (1, 'Ann'), (2, 'Bo')) t(id, name);
            CREATE TABLE orders AS FROM (VALUES
                (1, 1, 10, DATE '2024-01-05', TIMESTAMP '2024-01-05 03:00:00'),
                (2, 1, 20, DATE '2024-02-06', TIMESTAMP '2024-02-06 12:00:00'),
                (3, 2, 5, DATE '2024-02-07', TIMESTAMP '2024-02-07 12:00:00')
            ) t(id, user_id, amount, placed, placed_at);
        """)
        yield connection


@pytest.fixture
def load(tmp_path):
    """Write models, given as one text or by file name, and load them."""

    def load(files, **scope):
        for name, text in ({"m.malloy": files} if isinstance(files, str) else files).items():
            path = tmp_path / "models" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return load_project(Scope.of(tmp_path / "models", **scope))

    return load


@pytest.fixture
def compiler_for(db):
    def compiler_for(project, **options):
        root = project.scope.root
        options.setdefault("planning", partial(planning_of, role="table"))
        return Compiler(
            project, DuckDBCatalog(db.cursor()), DataFiles(root, load_config(root)), **options
        )

    return compiler_for
