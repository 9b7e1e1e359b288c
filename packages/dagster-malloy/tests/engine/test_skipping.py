"""A run that skips leaves every table as a run without skipping would."""

import os
import random
import shutil
from functools import partial

import pytest

from dagster_malloy.engine.graph.builder import Naming, build_graph
from dagster_malloy.engine.options import GraphOptions, RunOptions, RunPartition
from dagster_malloy.engine.plan import Selection
from dagster_malloy.engine.progress import Finished
from dagster_malloy.engine.run import Run
from dagster_malloy_warehouses import DuckDBSettings, adapter_for

MODEL = """
##! experimental.givens
given: FLOOR :: number is 0
source: sales is duckdb.table('sales/*.csv') extend {{
  join_one: regions is duckdb.table('regions.csv') on regions.id = region
  measure: total is amount.sum() * {factor}
}}
query: by_region is sales -> {{ where: amount > $FLOOR; group_by: regions.name; aggregate: total }}
query: plain is sales -> {{ aggregate: n is count() }}
#(dagster) materialize={kind}
query: large is by_region -> {{ where: total > {cut}; select: name, total }}
query: counted is large -> {{ aggregate: n is count(), most is total.max() }}
query: by_name is duckdb.sql("SELECT max(name) AS last FROM by_region") -> {{ select: last }}
query: outside is duckdb.table('external') -> {{ select: even is x % 2 = 0 }}
query: after_outside is outside -> {{ select: even }}
#(dagster) refresh=incremental merge_key=name on_change=keep
query: merged is by_region -> {{ select: name, total }}
#(dagster) materialize=snapshot merge_key=name
query: history is by_region -> {{ select: name, total }}
#(dagster) partition_by=name
query: parts is by_region -> {{ select: name, total }}
query: of_merged is merged -> {{ aggregate: most is total.max() }}
query: of_history is history -> {{ aggregate: most is total.max() }}
query: of_parts is parts -> {{ aggregate: most is total.max() }}
"""
KEPT = ["merged", "history", "parts"]
TABLES = ["by_region", "plain", "large", "counted", "by_name", "outside", "after_outside", *KEPT]
TABLES += [f"of_{name}" for name in KEPT]


class Project:
    def __init__(self, folder):
        self.folder, self.file = folder, folder / "warehouse.duckdb"
        (folder / "sales").mkdir()
        self.write("sales/a.csv", "region,amount\n1,10\n2,20\n")
        self.write("regions.csv", "id,name\n1,north\n2,south\n")
        self.model(factor=1, kind="table", cut=0)
        self.sql("CREATE TABLE external AS SELECT 1 AS x")

    def write(self, name, text):
        """Keep the size and modification time where it can, as a copying tool may."""
        path = self.folder / name
        before = path.stat() if path.exists() else None
        path.write_text(text)
        if before:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def model(self, **values):
        self.write("m.malloy", MODEL.format(**values))

    def settings(self, file=None):
        return DuckDBSettings(str(file or self.file), {"autoinstall_known_extensions": False})

    def sql(self, statement, file=None):
        adapter = adapter_for(self.settings(file))
        try:
            return adapter.execute(statement)
        finally:
            adapter.close()

    def run(self, skip=True, file=None, givens=None, only=None, stop_after=None):
        """Return the names of the tables that were built, and of those that were skipped."""
        options = GraphOptions(self.folder, execution_mode="warehouse", skip_unchanged=skip)
        graph = build_graph(Naming(options))
        keys = [key for key in graph.own if only is None or key[-1] in only]
        results = []
        givens, north = givens or {}, RunPartition("north", {"": "north"})
        settings = RunOptions(givens=givens, standing_givens=givens, partitions=[north])
        with Run(graph, {"duckdb": self.settings(file)}, settings) as run:
            for event in run.execute(Selection(keys, ())):
                if isinstance(event, Finished):
                    assert not event.outcome.failures
                    results.append(event.outcome.result)
                    if len(results) == stop_after:
                        run.cancel()
                        break
        stored = [result for result in results if result.model.target]
        return [{r.model.key[-1] for r in stored if r.skipped == each} for each in (False, True)]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_only_the_readers_of_a_changed_file_are_built(project):
    project.run()
    assert project.run()[0] == {"outside", "parts"}
    project.write("regions.csv", "id,name\n1,north\n2,sooth\n")
    assert project.run()[1] == {"plain", "after_outside", "of_parts"}
    project.write("sales/b.csv", "region,amount\n1,0\n")
    assert project.run()[0] == {"outside", "plain", "by_region", "parts"}


@pytest.mark.parametrize("value", ["now", "rand()", "uuid!string()"])
def test_sql_that_depends_on_the_clock_or_chance_is_never_skipped(project, value):
    project.write(
        "m.malloy", f"query: q is duckdb.table('regions.csv') -> {{ select: v is {value} }}"
    )
    project.run()
    assert project.run() == [{"q"}, set()]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_after_any_edits_a_run_that_skips_equals_one_that_does_not(project, seed):
    chance, givens, skipped = random.Random(seed), {}, 0
    pick, twin = chance.choice, project.folder / "twin.duckdb"
    edits = [
        lambda: None,
        lambda: project.model(
            factor=pick([1, 2]), kind=pick(["table", "view"]), cut=pick([0, 1, 15])
        ),
        lambda: givens.update(FLOOR=pick([0, 1, 15])),
        lambda: project.write("regions.csv", f"id,name\n1,north\n2,{pick(['south', 'sooth'])}\n"),
        lambda: project.write(
            f"sales/{pick('ab')}.csv", f"region,amount\n1,{pick([10, 30])}\n2,20\n"
        ),
        lambda: (project.folder / "sales/b.csv").unlink(missing_ok=True),
        lambda: project.sql(f"UPDATE external SET x = {pick([1, 2, 3])}"),
        lambda: project.sql(f"UPDATE {pick(['plain', 'counted'])} SET n = n + 1"),
        lambda: project.sql("UPDATE by_region SET total = total + 1"),
        *(partial(project.sql, f"UPDATE {name} SET total = total + 100") for name in KEPT),
        lambda: project.run(skip=False, givens=givens),
        lambda: project.run(givens=givens, stop_after=chance.randint(1, 6)),
    ]
    project.run()
    for _ in range(20):
        for _ in range(pick([1, 1, 2])):
            pick(edits)()
        only = pick([None, None, chance.sample(TABLES, 7)])
        shutil.copy(project.file, twin)
        skipped += len(project.run(givens=givens, only=only)[1])
        project.run(skip=False, file=twin, givens=givens, only=only)
        for table in TABLES:
            columns = "name, total, valid_to IS NULL" if table == "history" else "*"
            query = f"SELECT {columns} FROM {table} ORDER BY ALL"
            assert project.sql(query) == project.sql(query, twin), table
    assert skipped > 10
