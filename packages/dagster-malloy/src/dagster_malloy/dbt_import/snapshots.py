"""A dbt snapshot as one of ours, with dbt's columns, so that its table is adopted as it is."""

from dagster_malloy.dbt_import.columns import key_columns, one_or_several
from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.manifest import listed
from dagster_malloy.dbt_import.names import spelled
from dagster_malloy.dbt_import.project import Table, Topic
from dagster_malloy.dbt_import.sql_text import as_subquery

_OWN = ("dbt_scd_id", "dbt_updated_at", "dbt_valid_from", "dbt_valid_to", "dbt_is_deleted")
_HASHES = {"bigquery": "to_hex(md5({}))", "trino": "lower(to_hex(md5(to_utf8({}))))"}
_NOW = {
    "bigquery": "current_timestamp()",
    "snowflake": "sysdate()",
    "trino": "current_timestamp(6)",
}


def add_snapshot(context: Context, table: Table, draft: Draft) -> None:
    """Add the tags of a snapshot, and put dbt's own columns after those of its query."""
    adapter, config = context.adapter, table.node.config
    given = {name: (config.snapshot_meta_column_names or {}).get(name) or name for name in _OWN}
    own = [table.column_named(n) or adapter.stored_name(n) for n in given.values()]
    row_id, changed_at, valid_from, valid_to, is_deleted = own
    key = key_columns(context, table)
    now = _NOW.get(adapter.kind, "cast(current_timestamp as timestamp)")
    time = config.updated_at or now
    # An expression has no column of its own, but for the one that dbt adds.
    updated_at = config.updated_at and (table.column_named(time) or changed_at)

    draft.tags |= {"merge_key": one_or_several(key)}
    draft.tags |= {"updated_at": updated_at} if updated_at else {}
    draft.tags |= {"valid_from": valid_from, "valid_to": valid_to}
    if config.strategy == "timestamp":
        tracked = [updated_at] if updated_at else []
    elif isinstance(config.check_cols, list):
        tracked = table.columns_named(config.check_cols)
    else:
        tracked = [c.name for c in table.columns or () if c.name not in (*own, *key)]
        if tracked:
            draft.note(Topic.FIXED, "`track` lists the columns that the snapshot has today.")
    if config.strategy not in ("timestamp", "check"):
        draft.reviews.append("has a custom snapshot strategy, and now compares all its columns")
    elif not tracked and config.check_cols != "all":
        draft.reviews.append("has `check_cols` that are not its columns, and now compares them all")

    if tracked or config.updated_at:
        draft.tags |= {"track": tracked} if tracked else {}
        text = "string" if adapter.kind == "bigquery" else "varchar"
        values = (f"coalesce(cast({v} as {text}), '')" for v in [*listed(config.unique_key), time])
        hashed = _HASHES.get(adapter.kind, "md5({})").format(" || '|' || ".join(values))
        added = {row_id: hashed, changed_at: time}
        added |= {is_deleted: "'False'"} if config.hard_deletes == "new_record" else {}
        columns = ",\n    ".join(f"{v} as {spelled(adapter, name)}" for name, v in added.items())
        rows = as_subquery(draft.sql, context.dialect)
        draft.sql = f"select\n    *,\n    {columns}\nfrom {rows} as snapshot_rows"
    else:  # They change in every run, and with no `track` each change would make a version.
        draft.note(Topic.DIFFERENT, f"It lacks the columns `{row_id}` and `{changed_at}`.")
    _add_differences(context, table, draft, valid_from, valid_to)


def _add_differences(
    context: Context, table: Table, draft: Draft, valid_from: str, valid_to: str
) -> None:
    config = table.node.config
    if config.hard_deletes == "new_record":
        draft.reviews.append(
            "has `hard_deletes: new_record`. Here a deleted row's version is closed, and none "
            "is added"
        )
    elif config.hard_deletes != "invalidate" and not config.invalidate_hard_deletes:
        draft.note(
            Topic.DIFFERENT,
            "A row that leaves the source now has its version closed, as with "
            "`hard_deletes: invalidate`. The first build closes those that dbt left open.",
        )
    if config.dbt_valid_to_current:
        draft.reviews.append(
            f"has `dbt_valid_to_current`. Here a current version's `{valid_to}` is null, so set "
            "it to null in the table, and correct what reads it"
        )
    start = context.adapter.column_in(table.columns or (), valid_from)
    if start and context.adapter.family(start) not in ("timestamp", "timestamptz"):
        draft.reviews.append(
            f"has a `{valid_from}` of the type {start.type}. Alter that column and `{valid_to}` "
            "to timestamps before you adopt the table"
        )
