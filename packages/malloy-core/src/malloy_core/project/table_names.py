"""The path in `table('…')`: a dotted name, a data file or a URL."""

import re
from functools import lru_cache

from msgspec import Struct

_PART = re.compile(r'"((?:[^"]|"")*)"|`([^`]*)`|([^."`]+)')
_EXTENSION = re.compile(
    r"(\.(parquet|csv|tsv|txt|json|jsonl|ndjson|xlsx|avro|arrow))(\.(gz|zst))?$", re.IGNORECASE
)
_SCHEME = re.compile(r"[A-Za-z][\w+.-]+://")


class TableName(Struct, frozen=True):
    parts: tuple[str, ...]
    """Catalog, schema and name, or a file's folders and stem: what identifies it to a person."""
    file: str | None = None
    """The file or URL, without quotes."""

    @property
    def is_local_file(self) -> bool:
        return self.file is not None and not _SCHEME.match(self.file)


@lru_cache(4096)
def parse_table_name(path: str, dialect: str | None = None) -> TableName:
    """Split a path. Only DuckDB reads files, so elsewhere `raw.json` is a table."""
    if path.startswith("'"):
        return _file(path[1:-1].replace("''", "'"))
    could_be_file = dialect in (None, "duckdb") and not path.endswith(('"', "`"))
    if could_be_file and ("/" in path or "\\" in path or _EXTENSION.search(path)):
        return _file(path)
    parts: list[str] = []
    for quoted, ticked, bare in _PART.findall(path):
        parts += ticked.split(".") if ticked else [quoted.replace('""', '"') or bare.strip()]
    return TableName(tuple(parts) or (path,))


def _file(path: str) -> TableName:
    place = path
    if scheme := _SCHEME.match(path):
        host, _, rest = path[scheme.end() :].partition("?")[0].partition("/")
        place = f"{host.rpartition('@')[2]}/{rest}"
    steps = re.split(r"[/\\]", _EXTENSION.sub("", place))
    stems = [re.sub(r"[_.=-]*([*?]+|\[.*?\])[_.=-]*", "_", step) for step in steps]
    parts = [
        stem if stem == step else stem.strip("_")
        for stem, step in zip(stems, steps, strict=True)
        if step not in (".", "..", "~")
    ]
    return TableName(tuple(filter(None, parts)) or ("files",), path)


def quote(name: str, dialect: str = "duckdb") -> str:
    """Return a column's or table's name as SQL."""
    if dialect == "standardsql":
        return "`" + name.replace("\\", "\\\\").replace("`", "\\`") + "`"
    return '"' + name.replace('"', '""') + '"'


def quote_file(path: str) -> str:
    """Return a file's path as DuckDB's SQL names it."""
    return "'" + path.replace("'", "''") + "'"
