"""Refuses Parquet files whose common type, as DuckDB chooses it, would change a value."""

import glob
import re
from collections.abc import Callable, Sequence

from malloy_core.compile.files.file_values import Fetch
from malloy_core.compile.types import Column
from malloy_core.errors import DatabaseError
from malloy_core.project.table_names import quote, quote_file

_FILES = re.compile(r"\(\s*('(?:[^']|'')*'|\[(?:'[^']*'|[^]'])*\])")
_SCHEMAS = """SELECT list(files ORDER BY files) FROM (
  SELECT list(file_name ORDER BY file_name) AS files FROM (
    SELECT file_name, list((name, type, converted_type, scale, precision, logical_type)) AS types
    FROM parquet_schema({}) GROUP BY file_name
  ) GROUP BY types)"""


def require_exact(fetch: Fetch, describe: Callable[[str], Sequence[Column]], call: str) -> None:
    """Read the files' footers, and the values of each column that gets another type."""
    paths = _FILES.search(call)
    groups = fetch(_SCHEMAS.format(paths[1]))[0] if paths else []
    if not groups[1:]:
        return
    common = {column.name.lower(): column.type for column in describe(call)}
    for files in groups:
        listed = (quote_file(file if "://" in file else glob.escape(file)) for file in files)
        scan = f"read_parquet([{', '.join(listed)}], hive_partitioning=false)"
        for column in describe(scan):
            type_ = common.get(column.name.lower(), column.type)
            if type_ != column.type and (value := fetch(_changed(scan, column, type_))[0]):
                raise DatabaseError(
                    f'The column "{column.name}" is {column.type} in {files[0]}, and has another '
                    f"type in other files. Their common type, {type_}, would change the value "
                    f"{value[:80]}. Write the files with one type, or read each kind in a SQL "
                    "block, cast the column, and combine them with UNION ALL BY NAME."
                )


def _changed(scan: str, column: Column, type_: str) -> str:
    """Return a SELECT of a value that cannot be got back from another type, or of null."""
    name = quote(column.name)
    read = f"TRY_CAST({name} AS {type_})"
    # As text, a double has the few digits of the decimal that it was made from.
    back = (f"TRY_CAST({each} AS {column.type})" for each in (read, f"{read}::VARCHAR"))
    changes = " AND ".join(f"{each} IS DISTINCT FROM {name}" for each in back)
    return f"SELECT min({name}::VARCHAR) FROM {scan} WHERE {changes}"
