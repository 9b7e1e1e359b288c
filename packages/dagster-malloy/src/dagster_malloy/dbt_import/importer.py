"""The steps of an import, in order. They read dbt's folder and its database, and write neither."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from dagster_malloy.dbt_import import incremental, keeping, models, scaffold
from dagster_malloy.dbt_import.checks.suite import Suite
from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.destination import Destination
from dagster_malloy.dbt_import.folder import DbtFolder
from dagster_malloy.dbt_import.jinja import Templates
from dagster_malloy.dbt_import.placement import Defaults, placement
from dagster_malloy.dbt_import.project import DbtProject, Note, Output
from dagster_malloy.dbt_import.report import REPORT, fixed_names, left_behind, report
from dagster_malloy.dbt_import.secrets import without_secrets
from dagster_malloy.dbt_import.seeds import add_seed
from dagster_malloy.dbt_import.semantics.translation import malloy_sources
from dagster_malloy.dbt_import.sources import moving_sources, translate_sources
from dagster_malloy.dbt_import.tables import BUILT, find_tables, own_database
from dagster_malloy.dbt_import.tags import header
from dagster_malloy.dbt_import.unit_tests import translate_unit_tests
from dagster_malloy.engine.querying.connections import Connections
from malloy_core.project.graph import in_order

_OUT_OF_REACH = "a new row could change rows that are older than its watermark"


@dataclass(frozen=True)
class Imported:
    project: DbtProject
    files: dict[str, str | bytes]
    """By path from the new project's folder."""
    notes: list[Note]


@dataclass(frozen=True)
class _Models:
    """The models that move, before their tests are added."""

    context: Context
    drafts: dict[str, Draft]
    seed_files: dict[str, bytes]
    defaults: Defaults
    schema: str | None

    def inputs(self, id: str) -> list[str]:
        read = self.context.tables[id].node.depends_on.nodes
        return [each for each in read if each in self.drafts]

    def files(self, ids: Iterable[str]) -> dict[str, str | bytes]:
        files: dict[str, str | bytes] = {}
        for id in ids:
            table, draft = self.context.tables[id], self.drafts[id]
            files[table.file] = f"{header(table.node.description, draft.tags)}{draft.sql}\n"
            if id in self.seed_files:
                files[table.file.removesuffix(".sql") + ".csv"] = self.seed_files[id]
        for file, tags in self.defaults.files_for(list(files)).items():
            files[file] = header(None, {"defaults": True, **tags})
        return files


def import_project(
    folder: DbtFolder, destination: Destination, output: Path, keep: Sequence[str], review: bool
) -> Imported:
    """Return the files of the new project."""
    databases = {destination.connection: destination.settings}
    given = {} if destination.config.path else databases
    with closing(Connections(given, destination.config)) as connections:
        context, notes = _context(folder, connections, destination.connection, output, review)
        keeping.require_compiled(context, asked := keeping.matching(context, keep))
        moving = _settled_models(context, asked, databases)
        context, drafts = moving.context, moving.drafts
        sources = {t.node.unique_id: Draft(t.name) for t in moving_sources(context, notes)}
        checks = Suite(context, drafts | sources, moving.defaults).translate()
        unit_tests = translate_unit_tests(context, drafts)
    for id, draft in drafts.items():
        models.add_descriptions(context.tables[id], draft)
        draft.finish(context)
        notes += draft.notes
    notes += [*left_behind(context), *fixed_names(context)]
    files: dict[str, str | bytes] = {}
    parts = [Output(moving.files(drafts)), checks, translate_sources(context, sources)]
    for part in *parts, unit_tests, malloy_sources(context):
        files |= {f"models/{name}": data for name, data in part.files.items()}
        notes += part.notes
    files |= scaffold.packaging(context, destination, moving.schema)
    files["definitions.py"] = scaffold.definitions(context)
    files[REPORT] = report(context, notes, destination.login)
    return Imported(context, files, notes)


def _context(
    folder: DbtFolder, connections: Connections, connection: str, output: Path, review: bool
) -> tuple[Context, list[Note]]:
    adapter = connections.adapter(connection)
    templates = Templates(folder.manifest, folder.variables())
    nodes = folder.manifest.of_type(*BUILT, "test")
    reaches = {node.unique_id: templates.of_node(node, folder.declarations(node)) for node in nodes}
    manifest, tainted, notes = without_secrets(folder, templates, reaches)
    database = own_database(manifest, adapter)
    tables, unbuilt = find_tables(manifest, connections, connection, database, bool(tainted))
    context = Context(
        manifest,
        connection,
        tables,
        folder,
        adapter,
        output,
        database,
        templates,
        reaches,
        tainted,
        review,
    )
    return context, notes + unbuilt


def _settled_models(context: Context, asked: set[str], databases: Mapping[str, object]) -> _Models:
    """Draft the models, and again without each watermark that the engine would refuse."""
    tables = context.tables
    merges = {
        table.node.unique_id: incremental.merge_of(context, table)
        for table in keeping.built_by_dbt(context)
        if table.node.unique_id not in asked and incremental.keeps_rows(context, table)
    }
    while True:
        kept = keeping.reasons_to_keep(context, asked, merges)
        decided = {id: replace(table, kept=kept.get(id, "")) for id, table in tables.items()}
        moving = _drafted(replace(context, tables=decided), merges)
        names = {draft.name: id for id, draft in moving.drafts.items() if "watermark" in draft.tags}
        if not names:
            return moving
        from dagster_malloy.dbt_import.watermarks import refused_watermarks

        files = moving.files(in_order(names.values(), moving.inputs))
        if not (refused := refused_watermarks(files, names, moving.schema, databases)):
            return moving
        for id in map(names.__getitem__, refused):
            merges[id] = incremental.Merge(merges[id].key, doubt=_OUT_OF_REACH)


def _drafted(context: Context, merges: Mapping[str, incremental.Merge]) -> _Models:
    built = keeping.built_by_dbt(context)
    schemas = Counter(table.node.schema for table in built if not table.is_ephemeral)
    schema = next((name for name, _ in schemas.most_common()), None)
    places = {
        table.file: placement(context, table)
        for table in built
        if table.node.unique_id not in context.tainted
    }
    everywhere = {"connection": "duckdb", "materialize": "table", "schema": schema}
    defaults = Defaults({file: tags for file, (tags, _) in places.items()}, everywhere)
    drafts, seed_files = {}, {}
    for table in (table for table in built if table.is_ours):
        id, (tags, notes) = table.node.unique_id, places[table.file]
        draft = drafts[id] = Draft(
            table.name, tags=defaults.differing(table.file, tags), notes=notes
        )
        models.add_settings(context, table, draft)
        if table.node.resource_type == "seed":
            seed_files[id] = add_seed(context, table, draft)
        else:
            models.add_query(context, table, draft, merges.get(id))
    return _Models(context, drafts, seed_files, defaults, schema)
