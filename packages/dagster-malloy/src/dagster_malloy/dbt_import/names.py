"""The names that dbt's nodes, tables and columns get in the new project."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, count

from sqlglot import Dialect

from dagster_malloy.dbt_import.manifest import Manifest, Node
from dagster_malloy.dbt_import.project import PLAIN
from dagster_malloy.engine.graph.keys import plain_name
from dagster_malloy_warehouses import Adapter
from malloy_core.project.table_names import parse_table_name


class Names:
    """Hands out names that differ in more than their case."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {name.casefold() for name in taken}

    def __contains__(self, name: str) -> bool:
        return name.casefold() in self._taken

    def take(self, *wishes: str) -> str:
        """Return the first that is free, or else the last with a number."""
        numbered = (f"{wishes[-1]}_{number}" for number in count(2))
        name = next(each for each in chain(wishes, numbered) if each not in self)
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
    is_plain = PLAIN.fullmatch(name) and name.lower() not in _reserved(adapter.kind)
    if not (is_plain and adapter.stored_name(name) == name):
        return adapter.quote(name)
    return name.lower() if adapter.folds_names else name


def table_path(adapter: Adapter, parts: Sequence[str]) -> str:
    """Return a table's name as SQL."""
    *above, last = (spelled(adapter, part) for part in parts)
    if parse_table_name(".".join([*above, last])).file:  # Such as the table `raw.json`.
        last = adapter.quote(parts[-1])
    return ".".join([*above, last])


@cache
def _reserved(database: str) -> frozenset[str]:
    """Return the words that some database does not take as a bare name."""
    dialects = [Dialect.get_or_raise(name) for name in ("duckdb", "redshift", "bigquery", "trino")]
    words = (word for each in dialects for word in each.generator_class.RESERVED_KEYWORDS)
    others = "account connection database increment issue minus organization qualify regexp rlike"
    more = "row sample schema start trigger view anti asof pivot positional semi summarize unpivot"
    reserved = frozenset(map(str.lower, (*words, *others.split(), *more.split())))
    return reserved if database == "redshift" else reserved - {"raw"}
