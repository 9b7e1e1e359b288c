"""The names that dbt's nodes, tables and columns get in the new project."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cache

from sqlglot import Dialect

from dagster_malloy.dbt_import.manifest import Manifest, Node
from dagster_malloy.dbt_import.project import Table
from dagster_malloy.engine.graph.keys import plain_name
from dagster_malloy_warehouses import Adapter
from malloy_core.project.table_names import parse_table_name

_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_QUOTED = re.compile(r'"([^"]+)"|`([^`]+)`')


class Names:
    """Hands out names that differ in more than their case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.casefold() for name in taken}

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._taken

    def take(self, *wishes: str) -> str:
        """Return the first that is free, or else the last with a number."""
        numbered = (f"{wishes[-1]}_{number}" for number in range(2, len(self._taken) + 3))
        for choices in (wishes, numbered):
            if name := next((n for n in choices if n.casefold() not in self._taken), None):
                break
        assert name is not None
        self._taken.add(name.casefold())
        return name


def model_names(manifest: Manifest, nodes: Sequence[Node]) -> dict[str, str]:
    """Name models, seeds, snapshots and sources. Where two clash, the project's own wins."""
    names, found, own = Names(), {}, manifest.metadata.project_name
    for node in sorted(nodes, key=lambda n: (n.resource_type == "source", n.package_name != own)):
        version = "" if node.version is None else f"v{node.version}"
        name = "_".join(filter(None, (node.source_name, node.name, version)))
        name = plain_name(name) if node.source_name else re.sub(r"[^\w -]", "_", name)
        found[node.unique_id] = names.take(name, f"{node.package_name}_{name}")
    return found


def folder_of(manifest: Manifest, node: Node) -> str:
    """Return dbt's folder for a node, under that of its package and of its kind."""
    package = "" if node.package_name == manifest.metadata.project_name else node.package_name
    kind = "" if node.resource_type == "model" else f"{node.resource_type}s"
    is_in_yaml = node.resource_type == "source" or node.test_metadata
    folders = posixpath.dirname(node.path.replace("\\", "/")).split("/") if not is_in_yaml else []
    # A snapshot from a YAML file has that file in its path.
    inner = (each.lstrip(".") for each in folders if not each.endswith((".yml", ".yaml")))
    return "/".join(filter(None, (package, kind, *inner)))


def spelled(adapter: Adapter, name: str) -> str:
    """Return a name as SQL, in quotes only if it needs them. It is given as the catalog has it."""
    is_plain = _PLAIN.fullmatch(name) and name.lower() not in _reserved(adapter.kind)
    if not (is_plain and adapter.stored_name(name) == name):
        return adapter.quote(name)
    return name.lower() if adapter.folds_names else name


def table_path(adapter: Adapter, parts: Sequence[str]) -> str:
    """Return a table's name as SQL."""
    *above, last = (spelled(adapter, part) for part in parts)
    if parse_table_name(".".join([*above, last])).file:  # Such as the table `raw.json`.
        last = adapter.quote(parts[-1])
    return ".".join([*above, last])


def column_named(adapter: Adapter, table: Table, written: object) -> str | None:
    """Return the column that dbt's YAML means, as the database has it, unless it means none."""
    text = str(written).strip()
    quoted = _QUOTED.fullmatch(text)
    name = (quoted[1] or quoted[2]) if quoted else text
    if table.columns is None:
        return name if quoted else adapter.stored_name(name) if _PLAIN.fullmatch(name) else None
    present = [column.name for column in table.columns]
    alike = (each for each in present if each.casefold() == name.casefold())
    return name if name in present else next(alike, None)


@cache
def _reserved(database: str) -> frozenset[str]:
    """Return the words that some database does not take as a bare name."""
    dialects = [Dialect.get_or_raise(name) for name in ("duckdb", "redshift", "bigquery", "trino")]
    words = (word for each in dialects for word in each.generator_class.RESERVED_KEYWORDS)
    others = "account connection database increment issue minus organization qualify regexp rlike"
    more = "row sample schema start trigger view anti asof pivot positional semi summarize unpivot"
    reserved = frozenset(map(str.lower, (*words, *others.split(), *more.split())))
    return reserved if database == "redshift" else reserved - {"raw"}
