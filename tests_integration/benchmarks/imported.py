"""Real dbt projects on DuckDB: `dbt build`, against `build` of what `import-dbt` makes of each."""

import json
import shutil
from functools import partial

from tests_integration.benchmarks.projects import Project, require
from tests_integration.benchmarks.timing import compare, faster, row

DATABASE = "warehouse.duckdb"


class Copy(Project):
    """A copy of a dbt project that has its `profiles.yml` and its built database."""

    def take(self, source):
        shutil.rmtree(self.folder)
        shutil.copytree(source, self.folder)
        return self

    def program(self, name):
        return (self.bench.dbt if name == "dbt" else self.bench.ours) / "bin" / name

    def row_counts(self, nodes):
        return self.sql(*(f"SELECT count(*) FROM {node['relation_name']}" for node in nodes))

    def build(self, *flags, cold=False):
        if cold:
            self.forget()
        return self.command("build", "imported/models", *flags, prints="Built")


def imported(bench):
    for source in bench.dbt_project or ():
        ours, dbt = (Copy(bench, []).take(source) for _ in range(2))
        manifest = json.loads((source / "target/manifest.json").read_text())
        models = [node for node in manifest["nodes"].values() if node["resource_type"] == "model"]
        name = f"{manifest['metadata']['project_name']}, {len(models)} models"
        flags = "--output", "imported", "--database", DATABASE, "--no-review"
        yield row(f"Import {name}", ours.command("import-dbt", ".", *flags))

        ours.build("--adopt", "*")
        by_dbt = partial(dbt.command, "build", program="dbt", prints="ERROR=0")
        dbt.command("parse", program="dbt")
        cold, warm, dbt_cold, dbt_warm = compare(
            bench.repeats,
            always=True,
            cold=partial(ours.build, cold=True),
            warm=ours.build,
            dbt_cold=partial(by_dbt, "--no-partial-parse"),
            dbt_warm=by_dbt,
        )
        stored = [node for node in models if node["relation_name"]]
        require(ours.row_counts(stored), dbt.row_counts(stored))
        yield faster("Build it, with an empty cache", cold, "dbt", dbt_cold, 3)
        yield faster("The same with a warm cache", warm, "dbt", dbt_warm, 3)
