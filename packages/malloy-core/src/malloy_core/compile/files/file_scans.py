"""The SQL with which DuckDB reads a data file, in place of defaults that can misread it.

By default DuckDB guesses types from a file's first rows, may take rows for titles or comments,
takes a glob's columns from its first file, and makes a column of every `name=value` folder.
"""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from msgspec import Struct

from malloy_core import cache
from malloy_core.compile.catalog import Catalog
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError
from malloy_core.project.table_names import quote, quote_file

if TYPE_CHECKING:  # A scan that is cached needs neither.
    from malloy_core.compile.files.csv_layout import CsvLayout
    from malloy_core.compile.files.file_values import Findings

_FORMAT = re.compile(r"\.(csv|tsv|json|jsonl|ndjson|parquet)(\.gz|\.zst)?(\?|$)", re.IGNORECASE)
_WHOLE_FILE = {
    "csv": "sample_size=-1, files_to_sniff=-1",
    "json": "sample_size=-1, maximum_sample_files=-1",
}
_OWN_SAMPLING = "sample_size|files_to_sniff|maximum_sample_files|columns|auto_detect|all_varchar"
_OWN_TYPES = "d?types|column_types"
_OWN_TYPE_LIST = re.compile(rf",\s*({_OWN_TYPES})\s*:?=\s*{{", re.IGNORECASE)
_OWN_COLUMNS = "union_by_name|schema|columns|names|column_names|auto_detect"
_HIVE_OPTION = re.compile(r",\s*hive_partitioning\s*:?=\s*(true|1)\b", re.IGNORECASE)

Columns = tuple[Column, ...]


class Scan(Struct, frozen=True):
    """SQL fit for a FROM clause."""

    sql: str
    before: str | None = None
    """If they differ, a read of the columns that the fingerprints in marks of format 2 are taken
    with. It is only described, so that a better reading is not taken for an edit of the model."""


class FileScan(Struct, frozen=True):
    """One read of a data file, glob or URL."""

    path: str
    """As the model names it."""
    location: str | None
    """The absolute path, as a glob. None for a URL."""
    databases: Catalog
    connection: str
    listed: bool = False
    """The call has more files than this one."""

    def scan(self, written: str) -> Scan:
        """Return what to read in place of `written`: a quoted path, or a call of `read_csv(…)`."""
        is_call, named = written.endswith(")"), _FORMAT.search(self.path)
        kind = written.partition("(")[0] if is_call else named[1] if named else ""
        kind = kind.lower().replace("tsv", "csv")
        if not (kind := next((name for name in ("csv", "json", "parquet") if name in kind), "")):
            return Scan(written)
        if kind == "parquet" and not (is_call or re.search(r"[*?[=]", self.location or "*")):
            return Scan(written)  # One file, which states its own types.
        # It is worked out once for each version of the files, where that is known.
        files = [] if self.listed else self._files()
        versions = [(file, (s := Path(file).stat()).st_size, s.st_ctime_ns) for file in files]
        key = cache.digest("scan", written, self.path, versions)
        if files and (known := cache.recall(key, Scan)):
            return known
        from malloy_core.compile.files.csv_layout import UnclearFile, layouts_of

        # Python cannot read zstd.
        is_open = files and kind == "csv" and not (is_call or self.path.lower().endswith(".zst"))
        call = written if is_call else f"read_{kind}({written})"
        try:
            scan = self._read(call, kind, layouts_of(files) if is_open else [])
        except UnclearFile as fault:
            where = f"in {Path(fault.file).name}, " if fault.file and files[1:] else ""
            example = "delim=',', skip=1, header=true" if kind == "csv" else "columns={…}"
            raise DatabaseError(
                f'The data file "{self.path}" cannot be read as a table: {where}{fault}. Correct '
                f"the file, or read it in a SQL block, as in read_{kind}({quote_file(self.path)}, "
                f"{example})."
            ) from None
        scan = Scan(written) if scan == Scan(call) else scan
        if files:
            cache.remember(key, scan)
        return scan

    def _files(self) -> list[str]:
        pattern = self.location or ""
        return sorted(filter(os.path.isfile, glob.iglob(pattern, recursive=True)))  # noqa: PTH207

    def _columns(self, scan: str) -> Columns:
        return self.databases.describe_query(self.connection, f"SELECT * FROM {scan}")

    def _read(self, call: str, kind: str, layouts: list["CsvLayout"]) -> Scan:
        from malloy_core.compile.files.file_values import Findings
        from malloy_core.compile.files.parquet_types import require_exact

        hive = _HIVE_OPTION.sub("", call)
        hides = "=" in "".join(self._untyped_folders()) and not _has_option(
            hive, "hive_partitioning"
        )
        earlier = call = _with(hive, "hive_partitioning=false") if hides else call
        is_glob = re.search(r"[*?[]" if self.location else r"\*", self.path)
        if (self.listed or is_glob) and kind != "json" and not _has_option(call, _OWN_COLUMNS):
            call = _with(call, "union_by_name=true")
        is_plain = not _has_option(call, "schema|encryption_config")
        if (self.listed or is_glob) and kind == "parquet" and is_plain:
            require_exact(partial(self.databases.fetch_row, self.connection), self._columns, call)
        if kind == "parquet" or _has_option(call, _OWN_SAMPLING):
            is_same = call == earlier or self._described(earlier) in ((), self._columns(call))
            before, found = None if is_same else earlier, Findings()
        else:
            call, before, found = self._typed(call, earlier, kind, layouts)
        if hides:
            call = self._with_typed_folders(call, hive)
            before = before and self._with_typed_folders(before, hive)
        return Scan(found.applied_to(call), before)

    def _typed(
        self, call: str, earlier: str, kind: str, layouts: list["CsvLayout"]
    ) -> tuple[str, str | None, "Findings"]:
        """Return the call with types that fit every value, and its `Scan.before`."""
        from malloy_core.compile.files.csv_layout import lenient_options

        bare = call
        if layouts:
            call = _with(call, layouts[0].options())
            earlier = _with(earlier, layouts[0].earlier_options())
        # The types are written into the call, unless it is not known when the files change.
        whole, has_types = _WHOLE_FILE[kind], _has_option(call, _OWN_TYPES)
        can_pin = bool(self.location) and not (self.listed or has_types)
        try:
            columns = self._columns(_with(call, whole))
        except DatabaseError:
            if not layouts:
                raise
            call, can_pin = _with(bare, lenient_options(layouts)), False
            columns = self._columns(_with(call, whole))
        # After a byte order mark, DuckDB takes an array of rows for one value.
        if kind == "json" and [column.name for column in columns] == ["json"]:
            array = _with(call, "format='array'")
            if not _has_option(call, "format") and (items := self._described(_with(array, whole))):
                call, columns = array, items
        old = columns if call == earlier else self._described(earlier)
        if not can_pin:
            call, earlier = _with(call, whole), _with(earlier, whole)
        call, found = self._examined(call, kind, columns, layouts)

        # `old` comes from a sample, so it takes the types that only the whole file shows.
        sampled = self._columns(call) if can_pin else ()
        was = {c.name: c.type for c in columns if c not in sampled} | (
            found.first if layouts else {}
        )
        old = tuple(Column(c.name, was.get(c.name, c.type)) for c in old)
        better = found.first | found.later
        new = tuple(Column(c.name, better.get(c.name, c.type)) for c in columns)
        if has_types:
            call = _OWN_TYPE_LIST.sub(
                lambda own: own[0] + _entries(better) + "," * bool(better), call
            )
        else:
            earlier = _pinned(earlier, kind, old)
            call = _pinned(call, kind, new) if better or (can_pin and sampled != new) else call
        if found.star != "*":
            new = self._columns(found.applied_to(call))
        return call, None if old in ((), new) else earlier, found

    def _described(self, scan: str) -> Columns:
        """Return no columns for a read that fails, since no table can have been built with it."""
        try:
            return self._columns(scan)
        except DatabaseError:
            return ()

    def _examined(
        self, call: str, kind: str, columns: Columns, layouts: list["CsvLayout"]
    ) -> tuple[str, "Findings"]:
        """Read the values as text. Return the call too, whose header must not follow its types."""
        from malloy_core.compile.files.file_values import Findings, examine_csv, examine_json

        fetch = partial(self.databases.fetch_row, self.connection)
        if kind == "json":
            text = _pinned(call, kind, [Column(column.name, "JSON") for column in columns])
            guesses = not _has_option(call, "(date|timestamp)_?format")
            return call, examine_json(fetch, text, columns, dates=guesses)
        if _has_option(call, "header"):
            calls = [call]
        elif not _has_option(call, "names|column_names"):
            calls = [_with(call, "header=true"), _with(call, "header=false")]
        else:
            calls = []
        for each in calls:
            texts = self._columns(text := _with(each, "all_varchar=true"))
            if [column.name for column in texts] == [column.name for column in columns]:
                guessed = [column for column in columns if column not in texts]
                path = "".join(layout.file for layout in layouts[:1] if "hive_part" not in call)
                own = [column.name for column in columns if f"/{column.name}=" not in path]
                return each, examine_csv(fetch, text, own or [texts[0].name], guessed, layouts)
        return call, Findings()

    def _untyped_folders(self) -> tuple[str, ...]:
        """The start of the absolute path, which says where the project is."""
        parts = PurePosixPath(os.path.normpath(self.path).replace(os.sep, "/")).parts
        typed = [part for part in parts if part not in ("..", "~")]
        return PurePosixPath(self.location or "").parts[: -len(typed)]

    def _with_typed_folders(self, scan: str, hive_scan: str) -> str:
        """Add a column for each `name=value` folder within the path as typed."""
        first = next(iter(self._files()), "")
        folders = Path(first).parts[len(self._untyped_folders()) : -1]
        names = {folder.partition("=")[0] for folder in folders if "=" in folder}
        if not names:
            return scan
        own = {column.name for column in self._columns(scan)}
        added: list[str] = []
        replaced: list[str] = []
        for column in self._columns(hive_scan):
            if column.name in names:
                pattern = quote_file(rf".*[/\\]{re.escape(column.name)}=([^/\\]*)[/\\]")
                text = f"url_decode(regexp_extract(filename, {pattern}, 1))"
                text = f"nullif(nullif({text}, 'NULL'), '__HIVE_DEFAULT_PARTITION__')"
                value = f"CAST({text} AS {column.type}) AS {quote(column.name)}"
                (replaced if column.name in own else added).append(value)
        star = f"* REPLACE ({', '.join(replaced)})" if replaced else "*"
        return f"(SELECT {', '.join([star, *added])} FROM {scan})"


def _with(call: str, options: str) -> str:
    return f"{call[:-1]}, {options})"


def _entries(types: Mapping[str, str]) -> str:
    return ", ".join(f"{quote_file(name)}: {quote_file(type_)}" for name, type_ in types.items())


def _pinned(call: str, kind: str, columns: Sequence[Column]) -> str:
    entries = _entries({column.name: column.type for column in columns})
    return _with(call, f"{'types' if kind == 'csv' else 'columns'}={{{entries}}}")


def _has_option(call: str, names: str) -> bool:
    return bool(re.search(rf",\s*({names})\s*:?=", call, re.IGNORECASE))
