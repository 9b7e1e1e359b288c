"""A project of SQL models, against the same in Malloy and in dbt. Every cache starts empty."""

import shutil
from functools import partial

from tests_integration.benchmarks.peers import Dbt
from tests_integration.benchmarks.projects import Project, queries
from tests_integration.benchmarks.timing import compare, faster, scaled, within


class SqlProject(Project):
    """Each query and each check is a .sql file."""

    def __post_init__(self):
        super().__post_init__()
        shutil.rmtree(self.folder / "models")
        for name, sql in self.tables.items():
            self.write(f"models/{name}.sql", f"-- #(dagster) materialize=table\n{sql}")
        for name, table, sql in self.checks:
            self.write(f"models/{name}.sql", f"-- #(dagster) check={table}\n{sql}")


def first_build(project):
    project.forget()
    project.clear(project.tables, drop=True)
    timing = project.command("build", *project.place, prints=f"Built {len(project.tables):,} ")
    project.require_rows(project.tables)
    return timing


def sql_models(bench):
    size = scaled(1000)
    sql, malloy = (kind(bench, queries(size)) for kind in (SqlProject, Project))
    for work, side in (
        (f"Parse {size:,} SQL models", lambda project: partial(project.manifest, cold=True)),
        ("Parse and build them", lambda project: partial(first_build, project)),
        ("The same in Dagster", lambda project: partial(project.build, first=True)),
    ):
        for project in (sql, malloy):
            project.forget(manifest=True)
        ours, other = compare(bench.repeats, sql=side(sql), malloy=side(malloy))
        yield within(work, ours, "Malloy queries", other, 1)

    size, shape = scaled(100), {"rows": 25_000, "checked": True}
    project = SqlProject(bench, queries(size), **shape)
    dbt = bench.dbt and Dbt(bench, project.queries, **shape)
    ours, other = compare(bench.repeats, sql=partial(first_build, project), dbt=dbt and dbt.rebuild)
    yield faster(f"Parse and build {size} SQL models and {size} checks", ours, "dbt", other, 3)
