"""Finds what may hold a secret, and takes it out of the manifest before anything is written.

dbt renders `env_var` into SQL, settings and descriptions alike. Only the names of databases,
schemas and tables are taken for public, since nothing can be read or built without them.
"""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from dagster_malloy.dbt_import.folder import TESTS, DbtFolder
from dagster_malloy.dbt_import.jinja import Reach, Templates
from dagster_malloy.dbt_import.manifest import Config, Declared, Manifest, Node, Owner
from dagster_malloy.dbt_import.project import Note, Topic
from malloy_core.redaction import redact

_PLACES = ("database", "schema", "alias", "identifier", "enabled", "materialized")
_WRITTEN = {*Config.__struct_fields__, "tags", "group"} - {*_PLACES, "sql_header"}
_HIDDEN = re.compile(r"\*\*\*@|=\*\*\*")
_NAMED_SECTIONS = ("semantic_models", "metrics", "saved_queries", "unit_tests")


def without_secrets(
    folder: DbtFolder, templates: Templates, reaches: Mapping[str, Reach]
) -> tuple[Manifest, dict[str, str], list[Note]]:
    """Return the manifest that may be written from, and why each tainted node is tainted."""
    manifest, tainted, notes = folder.manifest, dict[str, str](), []

    nodes = (manifest.nodes | manifest.sources).items()
    in_yaml = {id: templates.of_value(_described(folder, node)).secret for id, node in nodes}
    in_graph = next(filter(None, in_yaml.values()), "")
    in_settings = templates.of_value(_without(folder.settings.get("sources"), _PLACES, 8)).secret
    locations = {
        id: found
        for id, source in manifest.sources.items()
        if _is_location(source) and (found := in_yaml[id] or in_settings)
    }

    def clean(node: Node) -> Node:
        reach, described = reaches.get(node.unique_id, Reach()), in_yaml[node.unique_id]
        read = next(filter(None, map(locations.get, [node.unique_id, *node.depends_on.nodes])), "")
        if found := reach.secret or described or read or (reach.reads_settings and in_graph):
            tainted[node.unique_id] = f"reaches `{found}`, whose value may be a secret"
        elif has_password(f"{node.compiled_code} {node.relation_name}"):
            tainted[node.unique_id] = "holds a password"
        if node.unique_id in tainted and _is_location(node):
            node = replace(node, relation_name=None)
        if not described:
            return node
        columns = {name: replace(each, description="") for name, each in node.columns.items()}
        config = replace(node.config, meta=None)
        return replace(node, description="", columns=columns, meta={}, config=config)

    def is_clean(section: str, entry: Any) -> bool:
        if isinstance(entry, msgspec.Raw):
            entry = msgspec.json.decode(entry, type=Declared)
        written = folder.entries(entry.package_name, entry.original_file_path, section, entry.name)
        if found := templates.of_value(written).secret:
            text = f"It reaches `{found}`, whose value may be a secret."
            notes.append(Note(Topic.LEFT_OUT, entry.name, text))
        return not found

    changes: dict[str, Any] = {
        section: {id: e for id, e in getattr(manifest, section).items() if is_clean(section, e)}
        for section in _NAMED_SECTIONS
    }
    changes["groups"] = {
        id: group if is_clean("groups", group) else replace(group, owner=Owner())
        for id, group in manifest.groups.items()
    }
    for section in ("nodes", "sources"):
        changes[section] = {id: clean(node) for id, node in getattr(manifest, section).items()}
    return replace(manifest, **changes), tainted, notes


def has_password(text: str) -> bool:
    """Tell whether a text has a login in a URL, or a setting such as `password=`."""
    return len(_HIDDEN.findall(redact(text))) > len(_HIDDEN.findall(text))


def _is_location(node: Node) -> bool:
    """A DuckDB source may be a file, a URL or a query, which dbt copies into its readers' SQL."""
    return node.resource_type == "source" and bool(re.search("['(]", node.relation_name or ""))


def _described(folder: DbtFolder, node: Node) -> Any:
    """Return what YAML says of a node, apart from its place and its tests."""
    written = {k: v for k, v in node.unrendered_config.items() if k in _WRITTEN}
    return [written, _without(folder.declarations(node), (*_PLACES, *TESTS), depth=8)]


def _without(value: Any, keys: tuple[str, ...], depth: int) -> Any:
    if depth and isinstance(value, list):
        return [_without(each, keys, depth - 1) for each in value]
    if depth and isinstance(value, dict):
        return {k: _without(v, keys, depth - 1) for k, v in value.items() if k not in keys}
    return value
