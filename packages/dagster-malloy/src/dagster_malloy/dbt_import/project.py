"""What each part of an import is given, and what it hands back."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from dagster_malloy.dbt_import.manifest import Manifest, Node
from malloy_core.compile.types import Column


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


@dataclass(frozen=True)
class DbtProject:
    """A compiled dbt project, and its tables."""

    manifest: Manifest
    connection: str
    """The connection's name in Malloy. It is the kind of database, such as `duckdb`."""
    tables: Mapping[str, Table]
    """By dbt's `unique_id`."""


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
