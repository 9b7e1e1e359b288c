"""Questions that are in no file, asked of a large project by a process that has asked before."""

import os
import time
from itertools import count
from unittest.mock import patch

import duckdb

from dagster_malloy import MalloyProject
from tests_integration.benchmarks.projects import OFFLINE, Project, queries, require
from tests_integration.benchmarks.timing import compare, in_process, row, scaled

_QUESTIONS = {
    "a source": (
        "sales -> {{ where: id > {0}; group_by: k is people.region ?? 7; aggregate: n }}",
        "SELECT coalesce(region, 7) AS k, count(*) AS n FROM {orders} o "
        "LEFT JOIN {users} u ON u.id = user_id WHERE o.id > {0} GROUP BY 1",
    ),
    "a stored table": (
        "q7 -> {{ select: k, more is n + {0} }}",
        "SELECT k, n + {0} AS more FROM q7",
    ),
}


def _question(project, name, malloy, sql):
    models, file = MalloyProject(project.folder / "models"), project.folder / "warehouse.duckdb"
    numbers = count()

    def ask(number):
        return models.query(malloy.format(number), database=file)

    def by_hand():
        with duckdb.connect(file, read_only=True, config=OFFLINE) as db:
            return db.sql(sql.format(0, **project.places)).pl()

    require(sorted(ask(next(numbers)).rows()), sorted(by_hand().rows()))
    new, repeated, floor = compare(
        20 * project.bench.repeats,
        new=in_process(lambda: ask(next(numbers))),
        repeated=in_process(lambda: ask(0)),
        by_hand=in_process(by_hand),
    )
    against, added = f"opening the file and the SQL by hand {floor}", new.seconds - floor.seconds
    work = f"A new question on {name}, {len(project.tables):,} models"
    yield row(work, new, against, f"adds {added * 1e3:.0f} ms", "under 100 ms", added < 0.1)
    yield row("The same question again", repeated)


def questions(bench):
    project = Project(bench, queries(scaled(1000)), per_file=1)
    project.command("build", *project.place)
    time.sleep(2)  # Until then, files are so new that each question compares their contents.
    with patch.dict(os.environ, project.environment):
        for name, texts in _QUESTIONS.items():
            yield from _question(project, name, *texts)
