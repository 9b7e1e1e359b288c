"""The joins between sources, from entities and from `relationships` tests."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from dagster_malloy.dbt_import.project import Note
from dagster_malloy.dbt_import.semantics.keys import Reference
from dagster_malloy.dbt_import.semantics.sources import Join, Source
from dagster_malloy.dbt_import.semantics.values import UntranslatableError, Value, attempt

MAX_SOURCES = 50
"""The most sources that one join brings in. Malloy copies a source for each path to it."""


def _add(source: Source, target: Source, pairs: list[tuple[Value, Value]], name: str) -> Join:
    for ours, theirs in pairs:
        if not ours.equals_type(theirs):
            raise UntranslatableError(
                f"It is not joined to `{target.name}`, since Malloy cannot compare their keys, of "
                f"the types {ours.database_type or ours.type} and "
                f"{theirs.database_type or theirs.type}."
            )
    for join in source.joins:
        if join.target is target and join.pairs == pairs:
            return join
    stem = re.sub(r"(?i)_(id|key|sk|fk|uuid)$", "", name).lower() or target.name
    choices = [stem, target.name] if stem in target.name.lower() else [stem]
    source.joins.append(Join(source.names.take(*choices, f"{stem}_{target.name}"), target, pairs))
    return source.joins[-1]


def join_entities(sources: Sequence[Source], notes: list[Note]) -> None:
    """Join each semantic model to the others in which one of its entities has one row."""
    owners = defaultdict(list)
    for source in sources:
        for entity in source.model.entities:
            if entity.type != "foreign" and entity.name.lower() in source.entity_fields:
                owners[entity.name.lower()].append((source, entity))
    for source in sources:
        for name, key in source.entity_fields.items():
            for target, entity in (owner for owner in owners[name] if owner[0] is not source):
                with attempt(notes, f"{source.model.name}.{name}"):
                    if entity.type == "natural" or target.model.keeps_versions:
                        raise UntranslatableError(
                            f"It is not joined to `{target.name}`, whose rows are each valid for "
                            "a period. Which one matches depends on the query."
                        )
                    pairs = [(key, target.entity_fields[name]), *_partitions(source, target)]
                    _add(source, target, pairs, name).entities.add(name)


def _partitions(source: Source, target: Source) -> list[tuple[Value, Value]]:
    """MetricFlow also joins on the partition dimensions that both sides have."""
    ours, theirs = (
        {d.name.lower() for d in side.model.dimensions if d.is_partition}
        for side in (source, target)
    )
    shared = sorted(ours & theirs)
    if any(name not in side.dimension_fields for name in shared for side in (source, target)):
        raise UntranslatableError(f"It is joined to `{target.name}` on an untranslated dimension.")
    return [(source.dimension_fields[name], target.dimension_fields[name]) for name in shared]


def join_references(
    source: Source,
    references: Iterable[Reference],
    by_table: Mapping[str, Source],
    notes: list[Note],
) -> None:
    """Join a source to the tables that it refers to, where only one row can match."""
    for reference in references:
        with attempt(notes, f"{source.name}.{', '.join(reference.columns)}"):
            if not (target := by_table.get(reference.parent)):
                raise UntranslatableError(
                    "It is not joined, since the table that it refers to has no key that dbt "
                    "asserts, or is not built."
                )
            ours = source.fields_named(reference.columns)
            theirs = target.fields_named(reference.parent_columns)
            if not ours or len(ours) != len(theirs):
                raise UntranslatableError("It is not joined, since a side is not a column.")
            if not any(set(key) <= set(theirs) for key in target.keys):
                raise UntranslatableError(
                    f"It is not joined to `{target.name}`, since nothing asserts that "
                    f"`{', '.join(field.path[0] for field in theirs)}` is unique there."
                )
            name = ours[0].path[0] if len(ours) == 1 else target.name
            _add(source, target, list(zip(ours, theirs, strict=True)), name)


def limit_joins(sources: Sequence[Source]) -> None:
    """Make a join read its target's base, where the whole would make a circle or be too large."""
    sizes: dict[Source, int] = {}
    seen: set[Source] = set()
    stack = list(reversed(sources))
    while stack:
        source = stack[-1]
        if source not in seen:
            seen.add(source)
            stack += [join.target for join in reversed(source.joins) if join.target not in seen]
        elif stack.pop() not in sizes:
            for join in source.joins:
                join.is_whole = sizes.get(join.target, MAX_SOURCES + 1) <= MAX_SOURCES
            sizes[source] = 1 + sum(sizes[j.target] if j.is_whole else 1 for j in source.joins)
