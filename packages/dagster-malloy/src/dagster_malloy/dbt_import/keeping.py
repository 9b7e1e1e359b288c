"""Decides which models stay in dbt, and refuses a manifest that the others cannot be made from."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from dagster_malloy.dbt_import import incremental
from dagster_malloy.dbt_import.columns import key_columns
from dagster_malloy.dbt_import.context import Context
from dagster_malloy.dbt_import.manifest import COMPILE, Node
from dagster_malloy.dbt_import.project import Table
from dagster_malloy.dbt_import.seeds import seed_file
from dagster_malloy.dbt_import.sql_text import dotted_names, text_of, tokens_of
from dagster_malloy.engine.progress import counted
from malloy_core.errors import ConfigError, suggestion


def reasons_to_keep(
    context: Context, asked: set[str], merges: Mapping[str, incremental.Merge]
) -> dict[str, str]:
    """Return why each table that stays in dbt does, by `unique_id`. `asked` is from `--keep`."""
    kept = dict.fromkeys(asked, "It matches `--keep`.")
    # An ephemeral model has no table to read, so it goes wherever one of its readers does.
    for table in sorted(built_by_dbt(context), key=lambda table: table.is_ephemeral):
        if (id := table.node.unique_id) in kept:
            continue
        if reason := next(_faults(context, table, merges.get(id)), None):
            kept[id] = reason
            continue
        for cte in table.node.extra_ctes:
            kept.pop(cte.id, None)
    return kept


def built_by_dbt(context: Context) -> list[Table]:
    return [t for t in context.tables.values() if t.node.resource_type != "source"]


def matching(context: Context, globs: Sequence[str]) -> set[str]:
    """Return the ids of what the globs of `--keep` match: by name, by folder or by file."""
    tables, found = built_by_dbt(context), set[str]()
    for glob in globs:
        plain = posixpath.normpath(glob.replace("\\", "/")).casefold()
        matched = {
            table.node.unique_id
            for table in tables
            for name in _names(table)
            if fnmatchcase(name, plain) or fnmatchcase(name, f"{plain}/*")
        }
        if tables and not matched:
            hint = suggestion(glob, [table.name for table in tables])
            raise ConfigError(
                f'--keep "{glob}" matches no model, seed or snapshot. Give a glob on their names, '
                f'such as "stg_*", or on their paths, such as "staging/*".{hint}'
            )
        found |= matched
    return found


def _names(table: Table) -> Iterator[str]:
    node = table.node
    names = table.name, node.name, f"{node.package_name}.{node.name}"
    for name in (*names, table.file, node.path, node.original_file_path):
        yield name.replace("\\", "/").casefold()


def _faults(context: Context, table: Table, merge: incremental.Merge | None) -> Iterator[str]:
    node, sql = table.node, table.node.compiled_code or ""
    if node.language not in ("sql", None):
        yield "It is a Python model."
    if cause := context.tainted.get(node.unique_id):
        yield f"It {cause}."
    for inner in (context.tables.get(cte.id) for cte in node.extra_ctes):
        if inner and (cause := context.tainted.get(inner.node.unique_id)):
            yield f"It holds the ephemeral model `{inner.name}`, which {cause}."
    if node.resource_type == "seed":
        if not seed_file(context, node).is_file():
            yield "Its file is missing. Run `dbt deps`, and import again."
        return
    if node.config.full_refresh is False and _is_later_run(context, table):
        yield (
            "With `full_refresh: false`, dbt compiles only the SQL of a later run. To move it, "
            "remove that setting, compile, import again, and tag it `full_refresh=false`."
        )
    if _reads_itself(context, node):
        yield "Its compiled SQL reads its own table."
    if not tokens_of(sql, context.dialect):
        yield "Its compiled SQL is empty, or has a text or comment that is not closed."
    if merge and not (merge.key or merge.watermark):
        yield f"It is incremental, {merge.doubt}, and it has no key to merge by."
    if table.is_snapshot and not key_columns(context, table):
        yield "It is a snapshot whose `unique_key` is not made of its columns."


def _reads_itself(context: Context, node: Node) -> bool:
    sql, own = node.compiled_code or "", context.relation_key(node.relation_name or "")
    if not own or own[-1] not in sql.casefold():
        return False
    names = (text_of(sql, parts[0], parts[-1]) for parts in dotted_names(sql, context.dialect))
    return any(context.relation_key(name) in (own, own[-2:]) for name in names)


def _is_later_run(context: Context, table: Table) -> bool:
    """Tell whether `is_incremental()` was true, if dbt was not told to refresh the model."""
    node = table.node
    asks = node.config.materialized == "incremental" and context.reaches[node.unique_id]
    return bool(asks and asks.is_incremental and table.columns is not None)


def require_compiled(context: Context, asked: set[str]) -> None:
    """Refuse a manifest that lacks the SQL of a whole build for something that is to move."""
    file = context.folder.manifest_file
    moving = [table for table in built_by_dbt(context) if table.node.unique_id not in asked]
    nodes = [t.node for t in moving if t.node.resource_type != "seed" and t.node.language == "sql"]
    nodes += context.manifest.of_type("test") if moving else []
    if missing := [node.name for node in nodes if node.compiled_code is None]:
        raise ConfigError(
            f"{file} has no compiled SQL for {counted(len(missing), 'node')}, such as "
            f'"{missing[0]}". Run `{COMPILE}` in the dbt project, with no selection.'
        )
    was_whole = context.folder.was_full_refresh()
    for table in () if was_whole else moving:
        is_open = table.node.config.full_refresh is None and _is_later_run(context, table)
        if is_open and (was_whole is False or _has_later_sql(context, table.node)):
            raise ConfigError(
                f'{file} was compiled for an incremental run, so the SQL of "{table.name}" gives '
                f"only its latest rows. Run `{COMPILE}` in the dbt project."
            )


def _has_later_sql(context: Context, node: Node) -> bool:
    """Tell whether compiled SQL has what its template writes only under `is_incremental()`."""
    blocks, around = incremental.split(node.raw_code or "")
    if _reads_itself(context, node):
        return "this" not in context.templates.of_value("".join(around)).words or not blocks
    return incremental.has_later_text(node, node.compiled_code or "")
