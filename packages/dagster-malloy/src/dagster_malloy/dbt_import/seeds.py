"""A dbt seed as a SQL model that reads its file with the types and nulls of dbt's table."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from sqlglot import exp
from sqlglot.errors import SqlglotError

from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.project import Table, Topic
from dagster_malloy_warehouses.syntax import quoted
from malloy_core.compile.types import Column
from malloy_core.errors import ConfigError
from malloy_core.project.table_names import quote_file as literal

_DUCKDB_NULLS = ("null", "NULL", "Null")
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_TYPES = {
    "int32": ("INTEGER", r"[-+]?\d{1,9}"),
    "int64": ("BIGINT", r"[-+]?\d{1,18}"),
    "double": ("DOUBLE", _NUMBER),
    "bool": ("BOOLEAN", "(?i)true|false"),
    "date32[day]": ("DATE", r"\d{4}-\d\d-\d\d"),
    "timestamp[us]": ("TIMESTAMP", r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d(\.\d{1,6})?)?"),
}
"""By Arrow's name, DuckDB's type and the cells that every database reads alike."""
_MAX_CELL = 2**31 - 1


class _Load(NamedTuple):
    """How one column gets from the file into another database."""

    read_as: str
    value: str
    """With `{}` for the column."""
    is_cast: bool
    """Whether the destination has to cast it."""


def seed_file(context: Context, node: Node) -> Path:
    file = context.folder.file(node.package_name, node.original_file_path)
    return (
        Path(node.root_path, node.original_file_path)
        if node.root_path and not file.is_file()
        else file
    )


def add_seed(context: Context, table: Table, draft: Draft) -> bytes:
    """Write the query of a seed, and return its file, which goes beside it."""
    config, is_local = table.node.config, context.adapter.kind == "duckdb"
    data, header, cells, widths = _read(seed_file(context, table.node), config.delimiter or ",")
    found = {cell for column in cells for cell in column if cell.strip().lower() in ("", "null")}
    nulls = sorted({"", *(_duckdb_nulls(context, table, found) if is_local else found)})
    options = [
        literal(f"{table.name}.csv"),
        "header = true",
        f"delim = {literal(config.delimiter or ',')}",
    ]
    options += [f"nullstr = [{', '.join(map(literal, nulls))}]"] * (len(nulls) > 1)
    if not is_local:  # dbt reads the file itself, and guesses nothing about its form.
        options += ["""quote = '"', escape = '"', comment = '', skip = 0"""]
        options += ["null_padding = true, auto_detect = false"] * bool(widths - {0, len(header)})
        if 0 in widths and len(header) > 1:
            draft.note(Topic.DIFFERENT, "A blank line in its file is no longer a row of nulls.")
    declared, values = config.column_types or {}, ["*"]

    columns = table.columns or ()
    if [column.name.casefold() for column in columns] != [name.casefold() for name in header]:
        types = {name: str(declared[name]) for name in header if name in declared}
        draft.tags |= {"column_types": types} if types and not is_local else {}
        options += _types("types", types if is_local else dict.fromkeys(types, "VARCHAR"))
        draft.note(
            Topic.DIFFERENT,
            "dbt has no table with the columns of its file, so DuckDB chooses the types that "
            "`column_types` does not give. Run `dbt seed --full-refresh`, and import again.",
        )
    elif is_local:
        options += _types("columns", {column.name: column.type for column in columns})
    else:
        loads = {
            column: _load(context, column, given - found, name in declared)
            for column, name, given in zip(columns, header, cells, strict=True)
        }
        options += _types("columns", {column.name: load.read_as for column, load in loads.items()})
        if casts := {column.name: column.type for column, load in loads.items() if load.is_cast}:
            draft.tags["column_types"] = casts
        named = ((load.value, quoted(column.name)) for column, load in loads.items())
        changed = [f"{value.format(name)} as {name}" for value, name in named if value != "{}"]
        values += [f"replace ({', '.join(changed)})"] * bool(changed)
    arguments = ",\n    ".join(options)
    draft.sql = f"select {' '.join(values)}\nfrom read_csv(\n    {arguments}\n)"
    return data


def _read(file: Path, delimiter: str) -> tuple[bytes, list[str], list[set[str]], set[int]]:
    """Return a file, its header, the distinct cells of each column, and the rows' lengths."""
    limit = csv.field_size_limit(_MAX_CELL)
    try:
        data = file.read_bytes()
        rows = csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), delimiter=delimiter)
        header = next(rows, [])
        cells: list[set[str]] = [set() for _ in header]
        widths = set()
        for row in rows:
            widths.add(len(row))
            for seen, cell in zip(cells, row, strict=False):
                seen.add(cell)
    except (OSError, UnicodeDecodeError, csv.Error, TypeError) as error:
        raise ConfigError(
            f"Cannot read the seed {file}: {error}. Correct it, or leave it in dbt with --keep."
        ) from None
    finally:
        csv.field_size_limit(limit)
    return data, header, cells, widths


def _duckdb_nulls(context: Context, table: Table, found: set[str]) -> Iterator[str]:
    """dbt-duckdb has DuckDB read the file. Only its later versions take `null` for a null."""
    texts = [quoted(c.name) for c in table.columns or () if context.adapter.family(c) == "text"]
    for cell in found.intersection(_DUCKDB_NULLS):
        stored = f"WHERE {literal(cell)} IN ({', '.join(texts)})"
        if not (texts and context.has_rows(table, stored)):
            yield cell


def _types(option: str, types: dict[str, str]) -> list[str]:
    listed = ",\n".join(f"        {literal(name)}: {literal(to)}" for name, to in types.items())
    return [f"{option} = {{\n{listed}\n    }}"] * bool(types)


def _load(context: Context, column: Column, cells: set[str], is_declared: bool) -> _Load:
    """dbt reads a column itself, unless `column_types` has it. Then the database casts its text."""
    adapter, family = context.adapter, context.adapter.family(column)
    for arrow, (type_, plain) in _TYPES.items():
        is_same = _is_same(context, adapter.load_types.get(arrow, ""), column.type)
        if is_same and _all_match(plain, cells):
            return _Load(type_, "{}", False)
    if is_declared or family in ("text", None):
        return _Load("VARCHAR", "{}", not _is_same(context, adapter.text_type, column.type))
    if family == "number":  # dbt takes `1,200`, `$5` and `5%` for numbers.
        value = "{}" if _all_match(_NUMBER, cells) else "regexp_replace({}, '[^-+.eE0-9]', '', 'g')"
        is_whole = _all_match(r"[^.eE]*", cells) or "int" not in column.type.lower()
        return _Load("VARCHAR", value if is_whole else f"cast({value} as bigint)", True)
    if family in ("timestamp", "timestamptz"):  # A plain TIMESTAMP would ignore an offset.
        has_offset = any(re.search(r":\d\d(\.\d+)? ?[-+]\d\d(:?\d\d)?$", cell) for cell in cells)
        return _Load("TIMESTAMPTZ" if has_offset else "TIMESTAMP", "{}", True)
    return _Load(family.upper(), "{}", True)


def _all_match(pattern: str, cells: Sequence[str] | set[str]) -> bool:
    return all(map(re.compile(pattern).fullmatch, cells))


def _is_same(context: Context, one: str, other: str) -> bool:
    try:
        types = {exp.DataType.build(text, context.dialect).sql() for text in (one, other)}
    except SqlglotError:  # A name that sqlglot does not know has no other spelling.
        return one.lower() == other.lower()
    return len(types) == 1
