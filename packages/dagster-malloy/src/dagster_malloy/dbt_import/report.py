"""IMPORT.md: what needs a look, what was not carried over, and what to run next."""

import json
import os
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from dagster_malloy.dbt_import.asset_keys import dbt_key, shares_graph
from dagster_malloy.dbt_import.checks.interleaving import Interleaving
from dagster_malloy.dbt_import.context import Context
from dagster_malloy.dbt_import.project import DbtProject, Note, Topic
from dagster_malloy.engine.progress import counted

REPORT = "IMPORT.md"
_INTRODUCTIONS = {
    Topic.KEPT: "The new project reads their tables. Their tests stay in dbt too.",
    Topic.UNBUILT: "Their columns are unknown, so the names in their tags could not be confirmed.",
    Topic.FIXED: "Jinja computed these when dbt compiled. To change one, edit the SQL.",
}
_BESIDE_DBT = """\
To run both in Dagster as one graph, install `dagster-dbt` and dbt's adapter, and replace the last
line of `definitions.py`. The asset keys there are those of dagster-dbt's default translator.

```python
from dagster_dbt import {imports}DbtCliResource, dbt_assets

DBT_PROJECT = Path(__file__).parent / {project}
DBT_MANIFEST = Path(__file__).parent / {manifest}
{moved}
{translator}
@dbt_assets(manifest=DBT_MANIFEST{options})
def dbt_models(context: dg.AssetExecutionContext, dbt: DbtCliResource):
    yield from dbt.cli({command}, context=context).stream()


defs = dg.Definitions(
    assets=[assets, dbt_models],
    resources={{"malloy": MalloyResource(), "dbt": DbtCliResource(DBT_PROJECT)}},{executor}
)
```
"""
_ONE_STEP_AT_A_TIME = """
    executor=dg.in_process_executor,  # dbt fails if another step has the DuckDB file open."""
_IN_STEPS = '''
class InSteps(DagsterDbtTranslator):
    """dbt reads models that have moved, so Dagster runs it in several steps. A test of two tables
    may be in a later step than its model, and so cannot hold that back."""

    def get_asset_check_spec(self, asset_spec, manifest, unique_id, project):
        spec = super().get_asset_check_spec(asset_spec, manifest, unique_id, project)
        return spec._replace(blocking=False) if spec and spec.additional_deps else spec
{undeclared}
'''
_UNDECLARED = """
    def get_asset_spec(self, manifest, unique_id, project):
        # The moved tables that a model reads with no `ref`.
        reads = {{
{reads}        }}
        spec = super().get_asset_spec(manifest, unique_id, project)
        return spec.merge_attributes(deps=[dg.AssetKey(key) for key in reads.get(unique_id, [])])
"""


def left_behind(project: DbtProject) -> Iterator[Note]:
    """Yield a note for each table that stays in dbt, and for what is neither a table nor a test."""
    manifest, tables = project.manifest, project.tables.values()
    yield from (Note(Topic.KEPT, table.name, table.kept) for table in tables if table.kept)
    if not any(table.is_ours for table in tables):
        return
    for node in manifest.of_type("operation"):
        yield Note(Topic.LEFT_OUT, node.name, "This hook of the whole run is not run.")
    for node in manifest.of_type("analysis"):
        yield Note(Topic.LEFT_OUT, node.name, "An analysis builds nothing.")
    for node in manifest.functions.values():
        yield Note(Topic.LEFT_OUT, node.name, "Only dbt creates this function. SQL still calls it.")
    for exposure in manifest.exposures.values():
        text = "An exposure. Declare it in Dagster, as an `AssetSpec` with `deps`."
        yield Note(Topic.LEFT_OUT, exposure.name, text)
    for id in manifest.disabled or ():
        kind, _, name = id.split(".", 2)
        if kind != "test" and id not in project.tables:
            yield Note(Topic.LEFT_OUT, name, "It is disabled.")
    for macro in manifest.macros.values():
        if macro.package_name == manifest.metadata.project_name:
            yield Note(Topic.LEFT_OUT, macro.name, "A Jinja macro. What it wrote is in the SQL.")


def fixed_names(context: Context) -> Iterator[Note]:
    """Yield a note for each table whose name came from `env_var`. A model cannot read one."""
    for table in (table for table in context.tables.values() if table.path):
        reach = context.templates.of_name(table.node, context.folder.declarations(table.node))
        if "env_var" in reach.words:
            calls = " and ".join(_code(f"env_var('{name}')") for name in sorted(reach.environment))
            text = (
                f"Its database, schema or name came from {calls or '`env_var`'}, and no longer "
                "follows the environment. For another value, compile with it and import again."
            )
            yield Note(Topic.FIXED, table.name, text)


def moved(project: DbtProject) -> str:
    """Count what the new project builds, as in "3 models and 1 seed"."""
    kinds = Counter(table.node.resource_type for table in project.tables.values() if table.is_ours)
    *first, last = [counted(count, kind) for kind, count in sorted(kinds.items())] or ["no model"]
    return " and ".join(filter(None, (", ".join(first), last)))


def report(context: Context, notes: Sequence[Note], login: str) -> str:
    name = _code(context.manifest.metadata.project_name or context.folder.root.name)
    parts = [
        f"# Imported from dbt\n\nFrom the dbt project {name}, this one builds {moved(context)}.\n"
    ]
    parts += ["## Next steps\n", *_next_steps(context, notes, login)]
    for topic in Topic:
        subjects: dict[str, set[str]] = defaultdict(set)
        for note in (note for note in notes if note.topic is topic):
            subjects[note.text].add(note.subject)
        if subjects:
            parts += [f"## {topic.value}\n", *_introduction(context, topic)]
            parts.append(
                "".join(_item(text, sorted(own)) for text, own in sorted(subjects.items()))
            )
    return "\n".join(parts)


def _introduction(context: Context, topic: Topic) -> list[str]:
    if topic is not Topic.REVIEW:
        return [f"{text}\n" for text in filter(None, [_INTRODUCTIONS.get(topic)])]
    if context.writes_reviews:
        return ["A build refuses each of these until you remove its `review` tag.\n"]
    return ["These are built as they are, since `--no-review` left out their `review` tags.\n"]


def _item(text: str, subjects: list[str]) -> str:
    lines = _wrapped(text, "- "), _wrapped(", ".join(map(_code, subjects)), "  - ")
    return "\n".join(lines) + "\n"


def _wrapped(text: str, bullet: str) -> str:
    indent = " " * len(bullet)
    return textwrap.fill(
        text,
        100,
        initial_indent=bullet,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _code(name: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", name)), default=0) + 1)
    return f"{fence}{name}{fence}" if fence == "`" else f"{fence} {name} {fence}"


_MEASURES = """\
A model with a key or metrics has a Malloy source in `models/semantic`. To add a measure, write a
line there such as `measure: revenue is amount.sum() { where: amount > 0 }`. It needs no build. Ask
for it with `dagster-malloy show --query "SOURCE -> { aggregate: revenue }"`.
"""


def _next_steps(context: Context, notes: Sequence[Note], login: str) -> Iterator[str]:
    if login:
        yield f"`pyproject.toml` has the database without its credentials. First {login}.\n"
    if not any(table.is_ours for table in context.tables.values()):
        yield "```sh\ndagster-malloy validate   # Compile the Malloy sources.\n```\n"
    else:
        is_held = context.writes_reviews and any(note.topic is Topic.REVIEW for note in notes)
        steps = {
            "dagster-malloy validate": "Compile everything, and write nothing.",
            "dagster-malloy test": "Run the unit tests." * bool(context.manifest.unit_tests),
            "dagster-malloy diff": "Compare each query's result with dbt's table.",
            "dagster-malloy build --adopt '*'": "Take over dbt's tables, once.",
            "uv run dagster dev": "Open the assets in Dagster.",
        }
        commands = "".join(f"{command:<35}# {why}\n" for command, why in steps.items() if why)
        first = "Review the models that are listed below. Then run" if is_held else "Run"
        yield f"{first} these in this folder:\n\n```sh\n{commands}```\n"
        yield (
            "Stop dbt from building a table before you adopt it. Incremental tables and snapshots "
            "keep their\nrows. The schemas are those of the target that dbt compiled for.\n"
        )
    yield _MEASURES
    if shares_graph(context):
        yield _beside_dbt(context)


def _beside_dbt(context: Context) -> str:
    def path(to: Path) -> str:
        return json.dumps(Path(os.path.relpath(to, context.output)).as_posix(), ensure_ascii=False)

    tables = context.tables.values()
    stored = [t for t in tables if not (t.is_ephemeral or t.node.source_name)]
    # A name selects whatever has it: a model, a package or a top folder.
    uses = Counter(part for t in stored for part in (t.node.name, *t.node.fqn[:-1][:2]))
    moved = [t.node for t in stored if t.is_ours]
    selectors = " ".join(sorted(n.name if uses[n.name] == 1 else ".".join(n.fqn) for n in moved))
    lines = textwrap.wrap(selectors, 90, break_long_words=False, break_on_hyphens=False)
    listed = "".join(f"    {json.dumps(f'{line} ', ensure_ascii=False)}\n" for line in lines)
    interleaving = Interleaving(context)
    in_steps = interleaving.dbt_reads_ours
    reads = "".join(
        f"            {json.dumps(id)}: {json.dumps([dbt_key(table.node) for table in read])},\n"
        for id, read in interleaving.undeclared.items()
    )
    undeclared = _UNDECLARED.format(reads=reads) if reads else ""
    # Excluding a model excludes the tests that read it, which have moved with it.
    return _BESIDE_DBT.format(
        project=path(context.folder.root),
        manifest=path(context.folder.manifest_file),
        moved=f"MOVED = (\n{listed}).strip()\n" if moved else "",
        imports="DagsterDbtTranslator, " * in_steps,
        translator=_IN_STEPS.format(undeclared=undeclared) * in_steps,
        options=", exclude=MOVED" * bool(moved) + ", dagster_dbt_translator=InSteps()" * in_steps,
        executor=_ONE_STEP_AT_A_TIME if context.connection == "duckdb" else "",
        # By default, dbt runs a test as soon as it has built any of its tables.
        command=json.dumps(["build", *["--indirect-selection", "buildable"] * in_steps]),
    )
