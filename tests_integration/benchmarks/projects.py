"""Generated projects: each query in Malloy and in SQL by hand, and the runs on them."""

import json
import os
import resource
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import duckdb
import psycopg

from tests_integration.benchmarks.timing import Timing
from tests_integration.databases.postgres import local_server

STEPS = Path(__file__).with_name("steps.py")
OFFLINE = {"autoinstall_known_extensions": False}
DATA = {
    "orders": "SELECT i AS id, i % 100003 * 7919 % 100003 AS user_id, i * 31 % 997 AS amount,"
    " DATE '2024-01-01' + CAST(i % 100 AS INT) AS placed FROM generate_series(1, {}) AS t(i)",
    "users": "SELECT i AS id, i % 7 AS region FROM generate_series(0, 100002, 101) AS t(i)",
}
SHOP = """
source: people is {users} extend {{ primary_key: id }}
source: sales is {orders} extend {{
  join_one: people with user_id
  measure: n is count(), total is amount.sum()
}}
"""


@dataclass(frozen=True)
class Query:
    """Its result has the columns k, n and total. In `sql`, `{orders}` stands for that table."""

    name: str
    malloy: str
    sql: str
    tag: str = ""

    def __str__(self):
        return f"{self.tag}\nquery: {self.name} is {self.malloy}\n"


EVERY = Query(
    "every",
    "sales -> { select: k is user_id, n is id, total is amount, placed }",
    "SELECT user_id AS k, id AS n, amount AS total, placed FROM {orders}",
)


def queries(count):
    return [
        Query(
            f"q{i}",
            f"sales -> {{ where: id > {i % 900}; group_by: k is people.region ?? 7; "
            "aggregate: n, total }",
            "SELECT coalesce(region, 7) AS k, count(*) AS n, sum(amount) AS total FROM {orders} o "
            f"LEFT JOIN {{users}} u ON u.id = user_id WHERE o.id > {i % 900} "
            "GROUP BY 1 ORDER BY 2 DESC",
        )
        for i in range(count)
    ]


def require(found, expected):
    if found != expected:
        raise AssertionError(f"Expected {expected}, and found {found}.")


@dataclass
class Bench:
    """The command's options, and what the projects of one case share."""

    stack: ExitStack
    data: Path
    repeats: int
    ours: Path
    dbt: Path | None
    sqlmesh: Path | None
    samples: Path | None
    dbt_project: list[Path] | None

    @cached_property
    def folder(self):
        return Path(self.stack.enter_context(tempfile.TemporaryDirectory(prefix="benchmark-")))

    @cached_property
    def postgres(self):
        return self.stack.enter_context(local_server())

    def generated(self, name, *statements):
        """Return a file of data, which the statements write to `{file}` unless it is there."""
        file, unfinished = self.data / name, self.data / f"unfinished_{name}"
        if not file.exists():
            unfinished.unlink(missing_ok=True)
            with duckdb.connect(config=OFFLINE) as db:
                db.execute(";".join(statements).format(file=unfinished))
            unfinished.rename(file)
        return file


@dataclass
class Project:
    """A folder with models, data, a database and a cache of its own, for one side."""

    bench: Bench
    queries: list[Query]
    rows: int = 1000
    per_file: int = 10
    imports: str = "shop.malloy"
    postgres: bool = False
    checked: bool = False
    """Each table has a check."""
    whole: bool = False
    """A step's clock covers its whole process, as a command's does."""

    def __post_init__(self):
        self.folder = Path(tempfile.mkdtemp(dir=self.bench.folder))
        self.schema, self.url, self._expected = "main", None, {}
        if self.postgres:
            self.schema = self.folder.name
            self.url = f"{self.bench.postgres}?options=-csearch_path%3D{self.schema}"
            self.sql(f"CREATE SCHEMA {self.schema}")
        self.places, reads = {}, {}
        for table, select in DATA.items():
            select = select.format(self.rows)
            if self.postgres:
                self.sql(f"CREATE TABLE {table} AS {select}", f"VACUUM ANALYZE {table}")
                self.places[table], reads[table] = table, f"postgres.table('{table}')"
            else:
                file, copy = self.folder / f"{table}.parquet", f"COPY ({select}) TO '{{file}}'"
                file.symlink_to(self.bench.generated(f"{table}_{self.rows}.parquet", copy))
                self.places[table], reads[table] = f"'{file}'", f"duckdb.table('{file}')"
        self.tables = {query.name: query.sql.format(**self.places) for query in self.queries}
        self.checks = [
            (f"check_{name}", name, f"SELECT * FROM {name} WHERE n < 0")
            for name in self.tables
            if self.checked
        ]
        self.write("by_hand.json", json.dumps([self.tables, self.checks]))
        self.write("models/shop.malloy", SHOP.format(**reads))
        check = "query: check_{0} is {0} -> {{ where: n < 0; select: * }}\n" * self.checked
        for start in range(0, len(self.queries), self.per_file):
            part = self.queries[start : start + self.per_file]
            text = "".join(f"{query}{check.format(query.name)}" for query in part)
            self.write(f"models/m{start}.malloy", f'import "{self.imports}"\n{text}')

    @property
    def place(self):
        """The arguments that tell a command where the models and the database are."""
        return "models", "--database", self.url or "warehouse.duckdb"

    @property
    def environment(self):
        return os.environ | {
            "MALLOY_CACHE_DIR": str(self.folder / "cache"),
            "DAGSTER_DISABLE_TELEMETRY": "1",
            "DO_NOT_TRACK": "1",
            "SQLMESH__DISABLE_ANONYMIZED_ANALYTICS": "true",
            "PYTHONDONTWRITEBYTECODE": "",  # Or every import would be timed with its compilation.
        }

    def program(self, name):
        return self.bench.ours / "bin" / name

    def write_component(self, **attributes):
        """Make the folder a `dg` project, with a component for the models and one for the database."""
        settings = 'directory_type = "project"\nproject.root_module = "shop"'
        self.write("pyproject.toml", f'[project]\nname = "shop"\n[tool.dg]\n{settings}\n')
        self.write("shop/__init__.py", "")
        self.write("shop/defs/__init__.py", "")
        file = {"database": str(self.folder / "warehouse.duckdb"), "connection_config": OFFLINE}
        kind, database = ("Postgres", {"url": self.url}) if self.url else ("DuckDB", file)
        attributes |= {
            "path": "../../../models",
            "connection": "{{ context.load_component('db') }}",
        }
        for name, type_, values in (
            ("db", f"{kind}Connection", database),
            ("marts", "MalloyProject", attributes),
        ):
            component = {"type": f"dagster_malloy.{type_}Component", "attributes": values}
            self.write(f"shop/defs/{name}/defs.yaml", json.dumps(component))

    def write(self, name, text, mode="w"):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(text)

    def sql(self, *statements):
        """Return the first row of each statement that has one."""
        with (
            psycopg.connect(self.url, autocommit=True)
            if self.url
            else duckdb.connect(self.folder / "warehouse.duckdb", config=OFFLINE)
        ) as db:
            return [each.fetchone() for each in map(db.execute, statements) if each.description]

    def forget(self, manifest=False):
        shutil.rmtree(self.folder / "cache", ignore_errors=True)
        if manifest:
            (self.folder / "models/malloy_manifest.json").unlink(missing_ok=True)

    def run(self, program, *arguments):
        """Return the timing of a whole process, and its output."""
        command = [self.program(program), *arguments]
        cpu, started = _children_cpu(), time.perf_counter()
        done = subprocess.run(
            command, cwd=self.folder, env=self.environment, capture_output=True, text=True
        )
        timing = Timing(time.perf_counter() - started, _children_cpu() - cpu)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
        return timing, done.stdout

    def command(self, *arguments, prints="", program="dagster-malloy"):
        timing, output = self.run(program, *arguments)
        assert prints in output, f"Expected {prints!r} in:\n{output[-2000:]}"
        return timing

    def manifest(self, cold=False):
        if cold:
            self.forget(manifest=True)
        timing = self.command("build-manifest", "models")
        words = set((self.folder / "models/malloy_manifest.json").read_text().split('"'))
        require(self.tables.keys() - words, set())
        return timing

    def step(self, name, **arguments):
        """Return the timing of one of `steps.py`, and what it made."""
        arguments |= {"url": self.url} if self.url else {}
        process, output = self.run("python", STEPS, name, json.dumps(arguments))
        made = json.loads(output.splitlines()[-1])
        timing = Timing(*map(made.pop, ("seconds", "cpu", "megabytes", "v8")), made.pop("step", 0))
        if self.whole:
            timing = replace(timing, seconds=process.seconds, cpu=process.cpu)
        return timing, made

    def do_nothing(self, assets=1):
        return self.step("do_nothing", assets=assets)[0]

    def load(self, step="load", cold=False):
        if cold:
            self.forget(manifest=True)
        timing, made = self.step(step)
        require(self.tables.keys() - made["names"], set())
        return timing

    def build(self, step="build", first=False, **arguments):
        """Time a build, with the tables dropped if it is a `first`, and otherwise emptied."""
        names = [arguments["only"]] if "only" in arguments else list(self.tables)
        where = f"WHERE placed = '{arguments['day']}'" if "day" in arguments else ""
        if first:
            self.forget()
        self.clear(names, where, drop=first)
        timing, made = self.step(step, **arguments)
        self.require_rows(names, where)
        require(made.get("passed", 0), len(self.checks))
        return timing

    def repeat(self, step="build", **arguments):
        """Build once, off the record, and return the side that builds again."""
        if step == "build":
            self.manifest()
        self.build(step, first=True, **arguments)
        return partial(self.build, step, **arguments)

    def clear(self, names, where="", drop=False):
        statement = "DROP TABLE IF EXISTS {}" if drop else f"DELETE FROM {{}} {where}"
        self.sql(f"BEGIN; {';'.join(map(statement.format, names))}; COMMIT")

    def require_rows(self, names, where=""):
        """Compare these tables with the SQL by hand."""
        summary = (
            "SELECT count(*), sum(n), sum(total), sum(k % 97 * n), sum(k * total) FROM {} t {}"
        )
        unknown = [name for name in names if (name, where) not in self._expected]
        by_hand = self.sql(*(summary.format(f"({self.tables[name]})", where) for name in unknown))
        self._expected |= {(name, where): row for name, row in zip(unknown, by_hand, strict=True)}
        stored = self.sql(*(summary.format(name, where) for name in names))
        require(stored, [self._expected[name, where] for name in names])

    def inputs_changed(self, names):
        for name in names:
            del self._expected[name, ""]

    def fetch(self, step):
        timing, made = self.step(step)
        summary = f"SELECT count(*), sum(n), sum(total) FROM ({self.tables['every']})"
        require([tuple(made["totals"])], self.sql(summary))
        return timing


def _children_cpu():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
