"""The tags that models tend to share, and the files of defaults that state them once a folder."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from dagster_malloy.dbt_import.asset_keys import dagster_meta
from dagster_malloy.dbt_import.context import Context
from dagster_malloy.dbt_import.manifest import Node, listed
from dagster_malloy.dbt_import.project import Note, Table, Topic
from dagster_malloy.dbt_import.tags import Tags
from dagster_malloy.engine.graph.keys import plain_name

DEFAULTS_FILE = "_defaults.sql"
_ADD_UP = ("tags", "grants")
"""A model's own are added to the defaults, so a default must hold for all."""
_OWNER = re.compile(r"team:\w+|[^@\s]+@[^@\s]+\.[^@\s]+")
_NOT_IN_A_TAG = re.compile(r"[^A-Za-z0-9_.-]")
_BIGQUERY_READER = "roles/bigquery.dataViewer"


def placement(context: Context, table: Table) -> tuple[Tags, list[Note]]:
    """Return where and how a model is stored and shown, and what of that cannot be said."""
    node, connection, lost = table.node, context.connection, list[str]()
    is_seed = node.resource_type == "seed" and context.adapter.kind != "duckdb"
    tags: Tags = (
        {"connection": "duckdb", "into": connection} if is_seed else {"connection": connection}
    )
    kind = node.config.materialized or "view"
    kinds = {"view": "view", "ephemeral": "none", "snapshot": "snapshot"}
    tags["materialize"] = kinds.get(kind, "table")
    if table.is_ephemeral:
        return tags, []
    is_own = (node.database or context.database).casefold() == context.database.casefold()
    tags |= {"database": None if is_own else node.database, "schema": node.schema}
    group = dagster_meta(node).get("group") or node.group
    tags["group"] = group and plain_name(str(group))
    owners = _owners(context, node)
    tags["owners"] = [owner for owner in owners if _OWNER.fullmatch(owner)]
    lost += (f"owner `{owner}`" for owner in owners if owner not in tags["owners"])
    names = {tag: _NOT_IN_A_TAG.sub("_", tag)[:63] for tag in sorted(filter(None, node.tags))}
    tags["tags"] = dict.fromkeys(names.values(), True)
    changed = (f"Its tag `{tag}` is now `{name}`." for tag, name in names.items() if tag != name)
    notes = [Note(Topic.DIFFERENT, table.name, text) for text in changed]
    tags["grants"] = {}
    for written, roles in (node.config.grants or {}).items():
        privilege = written.lstrip("+").replace(_BIGQUERY_READER, "select").lower()
        if privilege in context.adapter.privileges or privilege == "select":
            tags["grants"][privilege] = listed(roles)
        else:
            lost.append(f"grant of `{written}`")
    tags = {name: value for name, value in tags.items() if value}
    if context.adapter.kind == "snowflake" and isinstance(node.config.transient, bool):
        tags |= {"transient": node.config.transient} if tags["materialize"] != "view" else {}
    notes += (Note(Topic.LEFT_OUT, table.name, f"Its {what} has no form here.") for what in lost)
    return tags, notes


def _owners(context: Context, node: Node) -> list[str]:
    """Dagster takes an email address, or `team:NAME`."""
    given = dagster_meta(node).get("owners") or (node.config.meta or node.meta).get("owner")
    if isinstance(given, str | list):
        names = [str(name) for name in listed(given)]
    else:
        groups = context.manifest.groups.values()
        owners = [group.owner for group in groups if group.name == node.group]
        names = [name for owner in owners for name in listed(owner.email or owner.name)]
    return [n if "@" in n[1:] or ":" in n else f"team:{plain_name(n.lstrip('@'))}" for n in names]


class Defaults:
    """Finds what most models of each folder have in common.

    It counts the models that stay in dbt too, so that a file means the same after a later import.
    """

    def __init__(self, models: Mapping[str, Tags], everywhere: Tags) -> None:
        """`models` has the tags by file. `everywhere` holds with no file of defaults."""
        beneath: dict[str, list[Tags]] = {"": []}
        for file, tags in models.items():
            for folder in _folders_above(file):
                beneath.setdefault(folder, []).append(tags)
        self.stated: dict[str, Tags] = {}
        """The tags for each folder's file of defaults."""
        self._inherited: dict[str, Tags] = {}
        for folder in sorted(beneath):
            above = self._inherited[posixpath.dirname(folder)] if folder else everywhere
            self.stated[folder] = _shared(beneath[folder], above)
            if not folder and any(tags["materialize"] == "view" for tags in models.values()):
                self.stated[folder]["zone_check"] = (
                    False  # dbt's views follow their readers' zones.
                )
            self._inherited[folder] = above | self.stated[folder]

    def differing(self, file: str, tags: Tags) -> Tags:
        """Return those of some tags that a file does not inherit."""
        return {name: value for name, value in tags.items() if self._of(file).get(name) != value}

    def _of(self, file: str) -> Tags:
        return next(self._inherited[f] for f in _folders_above(file) if f in self._inherited)

    def files_for(self, files: list[str]) -> dict[str, Tags]:
        """Return the files of defaults that some models need."""
        folders = sorted({folder for file in files for folder in _folders_above(file)})
        stated = (folder for folder in folders if self.stated.get(folder))
        return {posixpath.join(folder, DEFAULTS_FILE): self.stated[folder] for folder in stated}


def _folders_above(file: str) -> Iterator[str]:
    while file:
        yield (file := posixpath.dirname(file))


def _shared(models: list[Tags], inherited: Tags) -> Tags:
    """Return the commonest value of each tag that all the models have, so that none removes it."""
    stored, found = [tags for tags in models if tags["materialize"] != "none"], {}
    for name in stored[0] if len(stored) > 1 else ():
        values = [tags.get(name) for tags in stored]
        [(commonest, count)] = Counter(map(repr, values)).most_common(1)
        value = next(each for each in values if repr(each) == commonest)
        is_common = count == len(stored) if name in _ADD_UP else 2 * count > len(stored)
        is_new = value != inherited.get(name) and (name, value) != ("materialize", "snapshot")
        if is_common and is_new and None not in values:
            found[name] = value
    return found
