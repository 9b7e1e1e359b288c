"""What the steps of an import share, and the model that they fill in."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dagster_malloy.dbt_import.folder import DbtFolder
from dagster_malloy.dbt_import.jinja import Reach, Templates
from dagster_malloy.dbt_import.project import DbtProject, Note, Table, Topic
from dagster_malloy.dbt_import.tags import Tags
from dagster_malloy_warehouses import Adapter
from malloy_core.dialects import sqlglot_dialect


@dataclass(frozen=True)
class Context(DbtProject):
    """The project, with its folder and its database."""

    folder: DbtFolder
    adapter: Adapter
    """It is only asked, and never changes anything."""
    output: Path
    database: str
    """The database of dbt's target, whose name is left out."""
    templates: Templates
    reaches: Mapping[str, Reach]
    """By `unique_id`, for the nodes that have SQL."""
    tainted: Mapping[str, str]
    """By `unique_id`, why a node may not be written, as in "holds a password"."""
    writes_reviews: bool

    @property
    def dialect(self) -> str:
        """sqlglot's name for the database's SQL."""
        return sqlglot_dialect(self.adapter.dialect)

    @cached_property
    def by_relation(self) -> dict[tuple[str, ...], list[Table]]:
        """The nodes on each table. A source may be the table of a seed or model."""
        found: dict[tuple[str, ...], list[Table]] = {}
        for table in self.tables.values():
            if key := self.relation_key(table.node.relation_name or ""):
                found.setdefault(key, []).append(table)
        return found

    @cached_property
    def schemas(self) -> set[tuple[str, ...]]:
        """The database and schema of each of those tables."""
        return {key[:-1] for key in self.by_relation}

    def relation_key(self, name: str) -> tuple[str, ...]:
        """Return what is equal for two spellings of a table's name in SQL."""
        return tuple(part.casefold() for part in self.adapter.name_parts(name))

    def has_rows(self, table: Table, clauses: str) -> bool:
        """Tell whether dbt has built a table, and any of its rows pass some clauses."""
        select = f"SELECT 1 FROM {table.path} {clauses}\nLIMIT 1"
        return table.columns is not None and bool(self.adapter.execute(select))


@dataclass
class Draft:
    """A SQL file, as it is put together."""

    name: str
    sql: str = ""
    tags: Tags = field(default_factory=dict)
    reviews: list[str] = field(default_factory=list)
    """Each is the end of a sentence that starts with "It"."""
    notes: list[Note] = field(default_factory=list)

    def note(self, topic: Topic, text: str) -> None:
        self.notes.append(Note(topic, self.name, text))

    def add(self, tag: str, value: object) -> None:
        """Add to a tag that is a list."""
        if value not in self.tags.setdefault(tag, []):
            self.tags[tag].append(value)

    def finish(self, context: Context) -> None:
        """Turn the reasons for a review into notes, and into the tag that holds back a build."""
        for reason in self.reviews:
            self.note(Topic.REVIEW, f"It {reason}.")
        if self.reviews and context.writes_reviews:
            text = " ".join(f"It {reason}." for reason in self.reviews)
            self.tags["review"] = text.replace("`", "")
