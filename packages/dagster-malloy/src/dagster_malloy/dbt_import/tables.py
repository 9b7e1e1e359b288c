"""Finds the table of each of dbt's models, seeds, snapshots and sources."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from dagster_malloy.dbt_import.manifest import Manifest, Node
from dagster_malloy.dbt_import.names import folder_of, model_names, table_path
from dagster_malloy.dbt_import.project import Note, Table, Topic
from dagster_malloy.engine.querying.connections import Connections
from dagster_malloy_warehouses import Adapter
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError, MissingTableError

BUILT = ("model", "seed", "snapshot")
_THREADS = 4
_ATTACHED = (
    "It is in a database that dbt's profile attaches. Attach that in the `setupSQL` of a "
    "`malloy-config.json`, and import again with `--config`."
)


def own_database(manifest: Manifest, adapter: Adapter) -> str:
    """Return the database of dbt's target. The manifest has it only in the nodes that name none."""
    named = Counter(node.database for node in manifest.nodes.values() if not node.config.database)
    return next((name for name, _ in named.most_common() if name), adapter.default_database() or "")


def short_path(adapter: Adapter, parts: list[str], database: str) -> str:
    """Return a table's name as SQL, without the target's own database."""
    is_own = len(parts) == 3 and parts[0].casefold() == database.casefold()
    # DuckDB refuses `shop.orders` if `shop` is both a database and a schema.
    is_ambiguous = (
        is_own and adapter.kind == "duckdb" and parts[1].casefold() == database.casefold()
    )
    return table_path(adapter, parts[is_own and not is_ambiguous :])


def find_tables(
    manifest: Manifest, connections: Connections, connection: str, database: str, has_secrets: bool
) -> tuple[dict[str, Table], list[Note]]:
    """Return the tables by `unique_id`, none of them kept yet, and which of them are missing."""
    adapter = connections.adapter(connection)
    sources = [
        node for _, node in sorted(manifest.sources.items()) if node.config.enabled is not False
    ]
    nodes = manifest.of_type(*BUILT) + sources
    names = model_names(manifest, nodes)
    paths = {node.unique_id: _path(adapter, node, database) for node in nodes}
    # A source of DuckDB's may be a file or a URL, which is not opened here.
    stored = [
        path
        for path in dict.fromkeys(paths.values())
        if path[:1] != "'" and adapter.name_parts(path)
    ]
    columns, faults = _describe(connections, connection, stored, has_secrets)
    tables, notes = {}, []
    for node in nodes:
        name, path = names[node.unique_id], paths[node.unique_id]
        folder, found = folder_of(manifest, node), columns.get(path)
        tables[node.unique_id] = Table(node, name, path, folder, found, "", adapter.stored_name)
        is_attached = adapter.kind == "duckdb" and (node.database or database) != database
        if path in faults and is_attached:
            notes.append(Note(Topic.DIFFERENT, name, _ATTACHED))
        if path in faults and node.resource_type != "source":
            notes.append(Note(Topic.UNBUILT, name, faults[path]))
    return tables, notes


def _path(adapter: Adapter, node: Node, database: str) -> str:
    if node.config.materialized == "ephemeral" or not node.relation_name:
        return ""
    is_file = node.relation_name.startswith("'")
    parts = [] if is_file else adapter.name_parts(node.relation_name)
    return short_path(adapter, parts, database) if parts else node.relation_name


def _describe(
    connections: Connections, connection: str, paths: list[str], has_secrets: bool
) -> tuple[dict[str, tuple[Column, ...]], dict[str, str]]:
    """Return the columns of some tables, and why the others have none."""
    columns, faults = {}, {}

    def describe(path: str) -> None:
        _ = connections.adapter(connection).connection  # A failure to connect is no table's.
        try:
            columns[path] = connections.describe_table(connection, path)
        except MissingTableError:
            faults[path] = "Its table does not exist."
        except DatabaseError as error:
            # The database may quote the SQL of a view, or of one that it reads.
            cause = str(error).partition("\n")[0].replace("`", "'")
            faults[path] = "Its table cannot be read" + ("." if has_secrets else f": `{cause}`")

    is_remote = connections.adapter(connection).kind != "duckdb" and connections.allows_threads()
    with ThreadPoolExecutor(_THREADS) as threads:
        list((threads.map if is_remote else map)(describe, paths))
    return columns, faults
