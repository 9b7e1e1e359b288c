"""The steps from a dbt project to its Malloy sources."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dagster_malloy.dbt_import.names import Names
from dagster_malloy.dbt_import.project import DbtProject, Note, Output, Table, Topic
from dagster_malloy.dbt_import.semantics import dimensions, joins, metrics, specs
from dagster_malloy.dbt_import.semantics.files import Files
from dagster_malloy.dbt_import.semantics.keys import Asserted, asserted_by
from dagster_malloy.dbt_import.semantics.metrics import Placed
from dagster_malloy.dbt_import.semantics.sources import Source
from dagster_malloy.dbt_import.semantics.specs import SemanticModel
from dagster_malloy.dbt_import.semantics.views import add_views
from malloy_core.dialects import dialect_of
from malloy_core.vocabulary import is_built_in

_NO_TABLE = "It has no Malloy source, since its model is ephemeral or dbt has not built it."


def malloy_sources(project: DbtProject) -> Output:
    """Return a source for each table that has a key, a relationship or a semantic model, and
    for each model that stays in dbt."""
    manifest = project.manifest
    asserted, notes = asserted_by(project)
    models: dict[str, list[SemanticModel]] = defaultdict(list)
    for model in specs.decoded(manifest.semantic_models, SemanticModel):
        id = next(iter(model.depends_on.nodes), "")
        if id in project.tables and _is_built(project.tables[id]):
            models[id].append(model)
        else:
            notes.append(Note(Topic.METRICS, model.name, _NO_TABLE))
    every_model = [model for each in models.values() for model in each]
    by_model = metrics.place(specs.decoded(manifest.metrics, specs.Metric), every_model, notes)

    names, sources, by_table = Names([project.connection]), [], dict[str, Source]()
    for id in _wanted(project, asserted, models):
        table = project.tables[id]
        if not _is_built(table):
            notes.append(Note(Topic.METRICS, table.name, _NO_TABLE))
            continue
        for own in models.get(id) or [SemanticModel(name="")]:
            name = own.name if len(models[id]) > 1 else table.name
            source = Source(_source_name(name, names), table, dialect_of(project.connection), own)
            _add_fields(source, asserted[id], by_model[own.name], notes)
            sources.append(source)
            by_table.setdefault(id, source)

    joins.join_entities(sources, notes)
    for source in sources:
        references = asserted[source.table.node.unique_id].references
        joins.join_references(source, references, by_table, notes)
    joins.limit_joins(sources)

    homes: dict[str, Source] = {}
    for source in sources:
        placed = by_model[source.model.name]
        metrics.Measures(source, placed).add(notes)
        homes |= {m.metric.name: source for m in placed if m.metric.name in source.measures}
    add_views(specs.decoded(manifest.saved_queries, specs.SavedQuery), homes, notes)
    return Output(Files(sources, project.connection, names).texts(), list(dict.fromkeys(notes)))


def _is_built(table: Table) -> bool:
    return bool(table.path and table.columns)


def _wanted(
    project: DbtProject, asserted: Mapping[str, Asserted], models: Mapping[str, object]
) -> list[str]:
    """Return the tables that get a source. One of dbt's sources does only for a model to join."""
    ours = [id for id, table in project.tables.items() if table.node.resource_type != "source"]
    wanted = {id for id in ours if id in models or asserted[id].keys or asserted[id].references}
    kept = (table for table in project.tables.values() if table.kept and _is_built(table))
    wanted.update(table.node.unique_id for table in kept if table.node.resource_type != "seed")
    for id in list(wanted):
        parents = (reference.parent for reference in asserted[id].references)
        wanted.update(
            parent for parent in parents if parent in project.tables and asserted[parent].keys
        )
    return sorted(wanted)


def _source_name(name: str, names: Names) -> str:
    """It names a file too."""
    name = re.sub(r"\W", "_", name)
    return names.take(*([] if is_built_in(name) else [name]), f"{name}_source")


def _add_fields(
    source: Source, asserted: Asserted, placed: Sequence[Placed], notes: list[Note]
) -> None:
    """dbt's metrics, measures and dimensions keep their names, and columns make way for them."""
    model = source.model
    measures = [each.metric.name for each in placed]
    measures += [measure.name for measure in metrics.spare_measures(model, placed)]
    source.add_columns(asserted, [*measures, *dimensions.computed_dimensions(source)])
    dimensions.add_dimensions(source, measures, notes)
    aggregated = [*model.measures, *(each.measure for each in placed if each.measure)]
    dimensions.add_metric_time(source, [model.time_of(measure) for measure in aggregated])
