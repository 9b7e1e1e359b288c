"""The SQL and tags of one model, seed or snapshot, but for its tests."""

from collections.abc import Iterator

from dagster_malloy.dbt_import.columns import one_or_several
from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.contracts import add_contract
from dagster_malloy.dbt_import.incremental import MATERIALIZATIONS, Merge, add_merge
from dagster_malloy.dbt_import.jinja import Reach
from dagster_malloy.dbt_import.last_runs import built_with
from dagster_malloy.dbt_import.manifest import Config, Node
from dagster_malloy.dbt_import.project import Note, Table, Topic
from dagster_malloy.dbt_import.references import repeats_a_column, translated
from dagster_malloy.dbt_import.snapshots import add_snapshot
from dagster_malloy.dbt_import.sql_text import as_subquery, ephemeral_names

_HANDLED = {
    *Config.__struct_encode_fields__,
    *("alias", "tags", "group", "target_schema", "target_database", "pre_hook", "post_hook"),
    *("docs", "persist_docs", "quoting", "quote_columns", "on_schema_change", "access", "fast"),
} - {"partition_by"}
"""The settings that are carried over, or that mean nothing here."""


def add_query(context: Context, table: Table, draft: Draft, merge: Merge | None) -> None:
    """Write the query of a model or snapshot, and the tags that say how its rows are kept."""
    node = table.node
    draft.sql, reads = translated(context, node, built_with(context, table, draft))
    draft.tags |= reads
    # DuckDB stores a second `id` as `id_1`, and calls it that in a subquery too.
    names = {column.name.casefold() for column in table.columns or ()}
    if any(f"{name}_1" in names for name in names) and repeats_a_column(context, node):
        draft.sql = f"select *\nfrom {as_subquery(draft.sql, context.dialect)} as model_rows"
    if table.is_snapshot:
        add_snapshot(context, table, draft)
    if merge:
        add_merge(context, table, draft, merge)
    if "deps" in draft.tags:
        draft.note(Topic.DIFFERENT, "Its SQL cannot be parsed, so `deps` lists what it reads.")
    add_contract(context, table, draft)
    add_frozen(context, node, draft)


def add_frozen(context: Context, node: Node, draft: Draft) -> None:
    """Say what Jinja computed on the day that dbt compiled."""
    reach = context.reaches[node.unique_id]
    for name, id in ephemeral_names(node).items():
        reach |= context.reaches.get(id, Reach()) if name in draft.sql else Reach()
    for table in (t for t in context.inputs_of(node) if t.node.resource_type == "source"):
        if context.templates.of_name(
            table.node, context.folder.declarations(table.node)
        ).reads_clock:
            draft.reviews.append(f"reads `{table.path}`, whose name dbt took from the clock")
    if sources := reach.frozen_values:
        draft.reviews.append(
            f"holds values that dbt took from {' and '.join(sources)} as it compiled"
        )
    if reach.lists_columns:
        draft.note(Topic.FIXED, "It lists the columns that its inputs had when dbt compiled it.")
    elif reach.looks_up_tables:
        draft.note(Topic.FIXED, "Its SQL is for the tables that existed when dbt compiled it.")
    text = "The SQL holds the value that this `var` had."
    draft.notes += (Note(Topic.FIXED, name, text) for name in reach.named_variables)


def add_settings(context: Context, table: Table, draft: Draft) -> None:
    """Add the name and layout of a model's table, and say which settings have no counterpart."""
    node, adapter, config = table.node, context.adapter, table.node.config
    if not table.is_ephemeral:
        draft.tags |= {"table": node.alias} if node.alias not in (None, table.name) else {}
        built = adapter.name_parts(node.relation_name or "")[-2:]
        wanted = [adapter.stored_name(name or "") for name in (node.schema, node.alias)]
        if list(map(adapter.column_key, built)) != list(map(adapter.column_key, wanted)):
            draft.reviews.append(
                f"is built as `{'.'.join(wanted)}`, since names here have the database's own case. "
                "Point its other readers there"
            )
    if (kind := config.materialized or "view") not in MATERIALIZATIONS:
        draft.reviews.append(f"has the materialization `{kind}`, and is now a table")
    extras = {
        "pre-hook": config.pre_hook,
        "post-hook": config.post_hook,
        "sql_header": config.sql_header,
    }
    draft.reviews += (f"has a {name}, which is not run" for name, has in extras.items() if has)
    lost = [name for name in node.unrendered_config if name not in _HANDLED]
    if kind not in ("view", "ephemeral"):
        lost += _add_layout(table, draft)
    for name in (name for name in lost if node.unrendered_config.get(name, True)):
        draft.note(Topic.LEFT_OUT, f"Its setting `{name}` has no counterpart.")


def add_descriptions(table: Table, draft: Draft) -> None:
    """Describe the columns that the table has."""
    if table.is_ephemeral:
        return
    added = [draft.tags.get("valid_from"), draft.tags.get("valid_to")]
    for column in table.node.columns.values():
        text, name = (column.description or "").strip(), table.column_named(column.in_sql)
        if text and name and name not in added:
            draft.tags.setdefault("descriptions", {})[name] = text
        elif text and not name:
            subject = f"{table.name}.{column.name}"
            draft.notes.append(Note(Topic.LEFT_OUT, subject, "It is described, but is no column."))


def _add_layout(table: Table, draft: Draft) -> Iterator[str]:
    """Yield the settings that cannot be carried over."""
    config = table.node.config
    for name, given in (("cluster_by", config.cluster_by), ("sort", config.sort)):
        if columns := table.columns_named(given):
            draft.tags["cluster_by"] = columns
        elif given:
            yield name
    for index in config.indexes if isinstance(config.indexes, list) else ():
        settings = index if isinstance(index, dict) else {}
        if columns := table.columns_named(settings.get("columns")):
            draft.add("indexes", one_or_several(columns))
            if settings.get("unique"):
                draft.add("unique", one_or_several(columns))
        if not columns or settings.get("type") not in (None, "btree"):
            yield "indexes"
