"""The columns of a table that keeps its rows while its query changes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta

from msgspec import structs

from dagster_malloy_warehouses.adapter import Adapter
from dagster_malloy_warehouses.build.mark import Mark, marked
from dagster_malloy_warehouses.build.strategies.base import Basis, Change, NewRows
from dagster_malloy_warehouses.relations import TableSpec
from dagster_malloy_warehouses.syntax import RESULT, Syntax, subquery
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError, suggestion

Columns = Sequence[Column]


def tagged(syntax: Syntax, columns: Columns, tag: str, name: str) -> Column:
    """Return the result's column that a tag names, or raise."""
    if column := syntax.column_in(columns, name):
        return column
    names = [column.name for column in columns]
    hint = suggestion(name, names) or f" Its columns are: {', '.join(names)}."
    raise DatabaseError(f'The tag {tag} names "{name}", which is not in the result.{hint}')


def missing(syntax: Syntax, wanted: Columns, present: Columns) -> list[Column]:
    """Return the wanted columns that are not present."""
    keys = {syntax.column_key(column.name) for column in present}
    return [column for column in wanted if syntax.column_key(column.name) not in keys]


def widened(adapter: Adapter, stored: Columns, new: Columns, keys: Sequence[str]) -> list[Column]:
    """Return the new columns whose types the stored ones take on."""
    key_names = set(map(adapter.column_key, keys))

    def widens(old: Column, column: Column) -> bool:
        # A key must still match its old values, which a float or a record may not.
        is_exact = not (column.fields or column.dimensions or adapter.is_float(column))
        may_change = is_exact or adapter.column_key(column.name) not in key_names
        return may_change and adapter.can_widen(old, column)

    return [column for old, column in _retyped(adapter, stored, new) if widens(old, column)]


def misfits(adapter: Adapter, stored: Columns, new: Columns, keys: Sequence[str]) -> list[str]:
    """Describe each stored column that could not hold its new type, and cannot be widened."""
    wider = widened(adapter, stored, new, keys)
    return [
        f'"{old.name}" changed from {old.type} to {column.type}'
        for old, column in _retyped(adapter, stored, new)
        if column not in wider
    ]


def _retyped(adapter: Adapter, stored: Columns, new: Columns) -> list[tuple[Column, Column]]:
    by_name = {adapter.column_key(column.name): column for column in new}
    pairs = ((old, by_name.get(adapter.column_key(old.name))) for old in stored)
    return [(old, new) for old, new in pairs if new and not adapter.takes_values(old, new)]


def gained(adapter: Adapter, stored: Columns, new: Columns) -> list[str]:
    """Name the new columns, and the new fields of records, that the stored rows lack."""
    names = [column.name for column in missing(adapter, new, stored)]
    for old, column in _retyped(adapter, stored, new):
        had = set(map(adapter.column_key, adapter.members(old)))
        paths = (path for path in adapter.members(column) if adapter.column_key(path) not in had)
        names += (path.replace("[]", "") for path in paths)
    return names


def after(adapter: Adapter, stored: Columns, new: Columns, keys: Sequence[str]) -> list[Column]:
    """Return a table's columns once it has taken rows with the new ones."""
    wider = widened(adapter, stored, new, keys)
    kept = (adapter.column_in(wider, old.name) or old for old in stored)
    return [*kept, *missing(adapter, new, stored)]


def aligned(syntax: Syntax, wanted: Columns, present: Columns, recast: Columns = ()) -> str:
    """Return a select list of the wanted columns, with a null for each that is not present."""
    absent = missing(syntax, wanted, present)

    def value(column: Column) -> str:
        name = syntax.quote(column.name)
        if column in absent:
            return f"CAST(NULL AS {column.type}) AS {name}"
        return f"CAST({name} AS {column.type}) AS {name}" if column in recast else name

    return ", ".join(map(value, wanted))


def as_changed(adapter: Adapter, wanted: Columns, stored: Columns) -> str:
    """Do as `aligned` for the stored rows, with their values as they will be once widened."""
    by_name = {adapter.column_key(column.name): column for column in stored}

    def value(column: Column) -> str:
        name, old = adapter.quote(column.name), by_name.get(adapter.column_key(column.name))
        if old and old.type != column.type:
            return f"{adapter.as_wider(name, old, column)} AS {name}"
        return aligned(adapter, [column], [old] if old else [])

    return ", ".join(map(value, wanted))


def combined(adapter: Adapter, basis: Basis, new: NewRows, kept: str, taken: str = "TRUE") -> str:
    """Return the stored rows that meet `kept` and the new ones that meet `taken`, as a relation."""
    stored, columns = basis.columns, new.spec.columns
    wanted, old_rows = after(adapter, stored, columns, ()), adapter.rows_where(basis.target, kept)
    return subquery(
        f"SELECT {as_changed(adapter, wanted, stored)} FROM {old_rows}\n"
        f"UNION ALL SELECT {aligned(adapter, wanted, columns)} FROM {new.relation} AS {RESULT}"
        f" WHERE {taken}"
    )


@contextmanager
def changing(adapter: Adapter, change: Change, mark: Mark, ran: list[str]) -> Iterator[TableSpec]:
    """Wrap a change of some rows: add and widen columns before it, and set comments after it."""
    spec, stored = change.spec_with(adapter, mark), change.now.mark
    assert change.existing is not None
    relation = adapter.relation(spec.target)
    if wider := widened(adapter, change.existing.columns, spec.columns, mark.keys):
        ran += adapter.widen(spec.target, change.existing, wider)
    added = missing(adapter, spec.columns, change.existing.columns)
    ran += adapter.execute_all(adapter.add_column(relation, column) for column in added)
    # So that a kill can neither hide the mixing, nor leave history without a mark to protect it.
    is_news = stored is None or stored.strategy != mark.strategy or mark.mixed > stored.mixed
    if is_news and not adapter.transactional_ddl:
        ran += adapter.annotate(replace(spec, comment=spec.pending_comment))
    elif stored and mark.repairs != stored.repairs and not adapter.transactional_ddl:
        # Nor hide a repair from readers. One that runs before the rows arrive will go back twice.
        early = structs.replace(last := mark.repairs[-1], began=last.began - timedelta.resolution)
        warned = structs.replace(stored, repairs=(*mark.repairs[:-1], early))
        comment = marked(change.description, warned, adapter.max_comment_characters)
        ran += adapter.annotate(replace(spec, comment=comment))
    yield spec
    with adapter.finishing("update the comments"):
        ran += adapter.annotate(spec)
