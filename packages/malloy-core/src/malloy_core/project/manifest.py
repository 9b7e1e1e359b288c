"""The manifest: what each file defines and refers to. It is made without any database."""

from datetime import timedelta
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from malloy_core.cache import digest, write_atomically
from malloy_core.errors import ConfigError

FORMAT_VERSION = 3
MANIFEST_NAME = "malloy_manifest.json"
CHECKED = "_checked_"
EXPANDED_CALL = "malloy_macro"
"""What a macro is called in Malloy once it is expanded. See `bridge/macros.ts`."""

Span = tuple[int, int]
"""Offsets in characters, into a file's text without its BOM and with plain line ends."""
Kind = Literal["source", "query", "view", "run", "given", "type", "notebook", "rollup"]


class Freshness(Struct, frozen=True, omit_defaults=True):
    """How old the newest row may be. At least one limit is set."""

    warn: timedelta | None = None
    error: timedelta | None = None


class Options(Struct, frozen=True, omit_defaults=True):
    """A definition's `#(dagster)` and `#@ persist` tags, with its file's defaults."""

    materialize: Literal["table", "view", "snapshot", "none"] | None = None
    table: str | None = None
    schema: str | None = None
    group: str | None = None
    owners: tuple[str, ...] = ()
    tags: dict[str, str] = {}
    deps: tuple[str, ...] = ()
    partition_by: dict[str, str] = {}
    """The column of each dimension. A single column stands under the empty name."""
    local_time: bool = False
    """The partition column holds timestamps in the partitions' time zone, and not in UTC."""
    check: bool = False
    check_on: str | None = None
    """The model or table that `check=NAME` names."""
    blocking: bool | None = None
    severity: Literal["warn", "error"] = "error"
    scope: Literal["partition", "table"] = "partition"
    model_checks: bool | None = None
    optimize: bool = True
    zone_check: bool = True
    """Whether a view is refused if a reader's time zone could change its rows."""
    review: str | None = None
    """Why a person must look at it before it may be built."""

    # SQL models
    connection: str | None = None
    descriptions: dict[str, str] = {}

    # Incremental tables and snapshots
    refresh: Literal["incremental"] | None = None
    watermark: str | None = None
    merge_key: tuple[str, ...] = ()
    lookback: timedelta | int | float | None = None
    on_change: Literal["rebuild", "keep"] = "rebuild"
    full_refresh: bool = True
    ignore: tuple[str, ...] = ()
    track: tuple[str, ...] = ()
    valid_from: str = "valid_from"
    valid_to: str = "valid_to"
    updated_at: str | None = None

    # Where and how a table is stored
    into: str | None = None
    column_types: dict[str, str] = {}
    """For a seed, the types that some columns have in its destination, as SQL."""
    database: str | None = None
    cluster_by: tuple[str, ...] = ()
    indexes: tuple[tuple[str, ...], ...] = ()
    grants: dict[str, tuple[str, ...]] = {}
    """The roles that have each privilege. A privilege is one word, in lower case."""
    transient: bool | None = None

    # Declared checks, by column. Values are text, to be read as the column's type.
    unique: tuple[tuple[str, ...], ...] = ()
    not_null: tuple[str, ...] = ()
    accepted_values: dict[str, tuple[str, ...]] = {}
    between: dict[str, tuple[str | None, str | None]] = {}
    """The lowest and highest value. None is an open end."""
    references: dict[str, tuple[str, str]] = {}
    """A name for `Project.find_referenced`, and its column."""
    assert_: dict[str, str] = {}
    assert_empty: dict[str, str] = {}
    """By the check's name, as they are written. `Definition.assertions` has their SQL."""
    columns: dict[str, str] = {}
    """The contract: each column's type, as written."""
    loaded_at: str | None = None
    freshness: Freshness | None = None

    freshness_window: timedelta | None = None
    """From `#@ persist freshness.window`."""
    unused: tuple[str, ...] = ()
    """The `#@` keys that only Malloy Publisher acts on, such as `storage`."""


class Reference(Struct, frozen=True, omit_defaults=True):
    """A use of a source, query, given or type."""

    name: str
    line: int
    column: int
    span: Span
    starts: bool = False
    """The definition starts from this, rather than joining or embedding it."""
    refined: bool = False
    """It is the query in `query + { … }`."""
    piped: bool = False
    """It is what stands before an arrow."""


class TableRead(Struct, frozen=True, omit_defaults=True):
    """A table or data file that a definition reads. A URL has lost its credentials."""

    connection: str
    path: str
    line: int
    span: Span
    """Of the path as it is written, with its quotes."""
    in_sql: bool = False
    whole: Span | None = None
    """In a SQL block, the name or function call to replace if the read is redirected."""
    listed: bool = False
    """It is one of several files in a call. Only the first of them has `whole`."""
    alias: str = ""
    """The alias to write after that replacement, if the block gives none."""
    qualifiers: tuple[Span, ...] = ()
    """Where the block writes the table's schema before a column, as in `raw.orders.id`."""


class SqlFacts(Struct, frozen=True, omit_defaults=True):
    """What the text of a SQL model tells, kept so that a build need not parse it again.

    `volatile`, `functions` and `calls` are as in `CompiledQuery`.
    """

    fingerprint: str
    """A hash of its words, without comments and layout."""
    volatile: bool = False
    functions: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    """For a check, the names that it gives to values, in lower case."""
    order_by: tuple[tuple[str | int, bool], ...] = ()
    """The name or position of each column that orders its result, and whether it descends."""
    leading: tuple[int, ...] = ()
    """The offsets of the tables that its rows come from, rather than being joined to."""
    unparsed: tuple[str, ...] | None = None
    """Set if parsing cannot find its tables: the bare names that seem to be, in lower case."""
    models: tuple[tuple[str, TableRead], ...] = ()
    """Once it is linked, each read of a model, with that model's name in `Node.links`."""
    columns: tuple[str, ...] = ()
    """For a query that we derive, the only columns that are wanted."""


class JoinKey(Struct, frozen=True):
    """A field that a join's condition reads from the joining source."""

    path: tuple[str, ...]
    span: Span


class Join(Struct, frozen=True, omit_defaults=True):
    """One item of a `join_one:`."""

    name: str
    span: Span
    keys: tuple[JoinKey, ...] = ()
    direction: Span | None = None
    """Where it says `left`, `right`, `full` or `inner`."""
    source: Span | None = None
    """For a join in a query, the expression before the arrow, whose rows it is joined to."""


class Assertion(Struct, frozen=True, omit_defaults=True):
    """One item of `assert` or `assert_empty`, with its macros expanded."""

    name: str
    sql: str
    """A condition on one row, or else the query for the failing rows."""
    columns: tuple[Span, ...] = ()
    """Where the condition names a column."""
    query: "Definition | None" = None
    """Set for a query. Its spans count in `sql`, which calls the checked table `CHECKED`."""


class Definition(Struct, frozen=True, omit_defaults=True):
    """One item of a statement, a tagged view, a rollup, or a notebook as a whole."""

    kind: Kind
    name: str
    line: int
    column: int = 0
    head: Span = (0, 0)
    """The statement's notes and keyword, which several items may share."""
    body: Span = (0, 0)
    digest: str = ""
    """Changes with what can change the definition's rows: not comments, docs or owners."""
    code: str = ""
    doc: str = ""
    references: tuple[Reference, ...] = ()
    tables: tuple[TableRead, ...] = ()
    connections: tuple[str, ...] = ()
    unread_sql: tuple[int, ...] = ()
    """The lines of SQL blocks whose tables could not be found out."""
    options: Options = Options()
    dashboard: bool = False
    persist: bool = False
    unpersist: bool = False
    """It is tagged `#@ -persist`."""
    extends: bool = False
    """It is a source that has the rows of what it starts from, with no query between."""
    primary_key: str = ""
    """The `primary_key:` that a source itself declares."""
    joins_one: tuple[Join, ...] = ()
    """Each `join_one:` that a source or query itself declares."""
    has_parameters: bool = False
    bare: bool = False
    """Its whole expression is one name."""
    given_type: str = ""
    inline: bool = False
    sql: SqlFacts | None = None
    """Set if it is written in SQL, and so is compiled without Malloy."""
    assertions: tuple[Assertion, ...] = ()
    written: str = ""
    """Its code as the file has it, if `code` has macros expanded."""
    grain: tuple[str, ...] = ()
    measures: tuple[str, ...] = ()
    """For a rollup, the dimensions and measures of the source that it starts from."""


class Import(Struct, frozen=True, omit_defaults=True):
    url: str
    line: int
    offset: int
    names: tuple[tuple[str, str], ...] | None = None
    """Each name here and its name there; None for all that the file exports."""


class ModelFile(Struct, frozen=True, omit_defaults=True):
    digest: str
    definitions: tuple[Definition, ...] = ()
    imports: tuple[Import, ...] = ()
    exports: tuple[str, ...] | None = None
    flags: tuple[str, ...] = ()
    """Its `##!` lines."""
    context: str = ""
    """A hash of the files of defaults and macros that it was parsed with."""
    macros: tuple[str, ...] = ()
    """The files of macros, if it may call one. Its spans count in the expanded text."""


class Manifest(Struct, frozen=True):
    compiler: str
    files: dict[str, ModelFile]
    """By path from the project's folder, with forward slashes."""


class _Header(Struct):
    format_version: int
    generator: Literal["malloy-core"]


class _Document(_Header):
    checksum: str
    compiler: str
    files: dict[str, ModelFile]


def encode_manifest(manifest: Manifest) -> bytes:
    files = dict(sorted(manifest.files.items()))
    document = _Document(FORMAT_VERSION, "malloy-core", digest(files), manifest.compiler, files)
    return msgspec.json.encode(document) + b"\n"


def write_manifest(path: Path, manifest: Manifest) -> None:
    if path.is_dir() or path.suffix.lower().startswith(".malloy"):
        raise ConfigError(f"{path} is a folder or a model. Name a file such as {MANIFEST_NAME}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, encode_manifest(manifest))
    except OSError as error:
        raise ConfigError(
            f"Cannot write the manifest {path}: {error.strerror}. Choose a path that is writable."
        ) from error


def read_manifest(path: Path) -> Manifest | None:
    """Return the manifest, or None if the file is unreadable, damaged or another tool's."""
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_Header).format_version) > FORMAT_VERSION:
            raise ConfigError(
                f"{path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade dagster-malloy."
            )
        document = msgspec.json.decode(data, type=_Document)
    except (OSError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    is_intact = document.checksum == digest(document.files)
    return Manifest(document.compiler, document.files) if is_intact else None
