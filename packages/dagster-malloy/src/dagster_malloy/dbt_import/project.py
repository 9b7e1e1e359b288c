"""What each part of an import is given, and what it hands back."""

import posixpath
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from dagster_malloy.dbt_import.manifest import Manifest, Node
from malloy_core.compile.types import Column

PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_QUOTED = re.compile(r'"((?:[^"]|"")+)"|`([^`]+)`')


@dataclass(frozen=True)
class Table:
    """A model, seed, snapshot or source of dbt's, as the new project knows it."""

    node: Node
    name: str
    """Unique in the project, whatever the case. It is the name of our model, if there is one."""
    path: str
    """The table's name in SQL, as for Malloy's `table('…')`. Empty for an ephemeral model."""
    folder: str
    """Where its file goes, from the models' folder. It may be empty."""
    columns: tuple[Column, ...] | None
    """As the database has them. None if dbt has not built the table."""
    kept: str = ""
    """Why dbt goes on building it. Empty for a source, and for what the new project builds."""
    stored_name: Callable[[str], str] = str
    """Gives a name without quotes the case that it has in the database."""

    @property
    def file(self) -> str:
        return posixpath.join(self.folder, f"{self.name}.sql")

    @property
    def is_ephemeral(self) -> bool:
        return self.node.config.materialized == "ephemeral"

    @property
    def is_snapshot(self) -> bool:
        return self.node.resource_type == "snapshot"

    @property
    def is_ours(self) -> bool:
        """Whether the new project builds it."""
        return not self.kept and self.node.resource_type != "source"

    @property
    def is_read_by_name(self) -> bool:
        """Whether its name means what `ref` does. A snapshot's name means only its current rows."""
        return self.is_ours and not self.is_snapshot

    def column_named(self, written: object) -> str | None:
        """Return the database's name for a column that dbt names, in quotes or not."""
        name = str(written).strip()
        if quoted := _QUOTED.fullmatch(name):
            name = quoted[2] or quoted[1].replace('""', '"')
        exact = name if quoted else self.stored_name(name)
        if self.columns is None:
            return exact if quoted or PLAIN.fullmatch(name) else None
        alike = [each.name for each in self.columns if each.name.casefold() == name.casefold()]
        return next((each for each in (exact, name, *alike) if each in alike), None)

    def columns_named(self, names: object) -> list[str]:
        """Return the columns in a setting of one name or several, or none if any is no column."""
        given = names if isinstance(names, list | tuple) else str(names or "").split(",")
        found = list(filter(None, map(self.column_named, given)))
        return found if len(found) == len(given) else []


@dataclass(frozen=True)
class DbtProject:
    """A compiled dbt project, and its tables."""

    manifest: Manifest
    connection: str
    """The connection's name in Malloy. It is the kind of database, such as `duckdb`."""
    tables: Mapping[str, Table]
    """By dbt's `unique_id`."""

    def inputs_of(self, node: Node) -> list[Table]:
        """Return the models, seeds, snapshots and sources that a node depends on."""
        return [table for id in node.depends_on.nodes if (table := self.tables.get(id))]

    def input_named(self, node: Node, call: str) -> Table | None:
        """Return the input of a node that a call of `ref` or `source` means."""
        arguments = re.sub(r"\b(v|version)\s*=.*", "", call)
        names = re.findall(r"""['"]([^'"]+)['"]""", arguments)
        version = re.search(r"""\b(?:v|version)\s*=\s*['"]?([\w.]+)""", call)
        for table in self.inputs_of(node):
            other = table.node
            own = [other.source_name or other.package_name, other.name]
            is_kind = bool(other.source_name) == ("source(" in arguments)
            is_version = str(other.version) == str(version[1] if version else other.latest_version)
            if names == own[-len(names) :] and is_kind and is_version:
                return table
        return None

    def tested_by(self, test: Node) -> Table | None:
        """Return the table whose YAML file declares a generic test."""
        # A source's test is attached to no node, but its argument `model` names the source.
        model = str(test.arguments.get("model"))
        return self.tables.get(test.attached_node or "") or self.input_named(test, model)


class Topic(Enum):
    """The sections of IMPORT.md, in order, by their headings."""

    REVIEW = "To review"
    KEPT = "Still built by dbt"
    UNBUILT = "Not built by dbt yet"
    DIFFERENT = "Carried over with a difference"
    FIXED = "Values that are now fixed"
    METRICS = "Metrics and semantic models that were not translated"
    LEFT_OUT = "Not carried over"


@dataclass(frozen=True)
class Note:
    """A line of IMPORT.md. Notes with the same topic and text are shown together."""

    topic: Topic
    subject: str
    """A name, which is shown as code."""
    text: str
    """Sentences in Markdown."""


@dataclass(frozen=True)
class Output:
    """What one part of an import has to write and to say."""

    files: dict[str, str | bytes] = field(default_factory=dict)
    """By path from the models' folder."""
    notes: list[Note] = field(default_factory=list)
