"""Has malloy-cli compile and run a definition, for the databases that we have no adapter for.

The rows that it prints are saved to a file and read by an embedded DuckDB, so that DataFrames,
previews, checks and partitions then work as they do on any database.
"""

import json
import mmap
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timezone
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from dagster_malloy.engine.querying.bound_query import BoundQuery
from dagster_malloy.engine.querying.connections import Connections
from dagster_malloy.engine.querying.malloy_cli_process import CliProcess
from dagster_malloy_warehouses import Adapter, DuckDBSettings
from dagster_malloy_warehouses.build.partition_filter import Keys, Partition, Window
from malloy_core.compile.bindings import Stored
from malloy_core.compile.compiler import NOTHING_STORED, Compiler
from malloy_core.compile.givens import Givens
from malloy_core.compile.linker import Program, Use, quote_name
from malloy_core.compile.types import Column, CompiledQuery, Field
from malloy_core.dialects import dialect_of
from malloy_core.errors import DatabaseError, ModelError
from malloy_core.project.expansion import portable
from malloy_core.project.graph import Node

_RESULT_START = re.compile(rb"^\[\]?\r?$", re.MULTILINE)
_PRINTED_TIME = r"^\d{4}-\d\d-\d\dT[\d:.]+Z$"
_MAX_ROW_BYTES = 2**30


class CliRunner:
    """Runs definitions through malloy-cli. Dialects come from the config, not from an adapter."""

    def __init__(self, cli_path: str | None, compiler: Compiler, connections: Connections) -> None:
        self._compiler, self._connections, self._config = compiler, connections, connections.config
        self.text, self.flags, self.find_file = compiler.text, compiler.flags, compiler.find_file
        self._process, self._folders = CliProcess(cli_path), ExitStack()
        self.cancel, self.close = self._process.cancel, self._folders.close
        self._reader = DuckDBSettings(database=":memory:")
        self._one_at_a_time = threading.Lock()

    def dialect(self, connection: str) -> str:
        return dialect_of(self._config.database(connection) or "duckdb")

    def sql(self, node: Node, stored: Stored, givens: Givens) -> str:
        with self._turn(node):
            printed = self._invoke(["compile"], node, stored, givens).read_text(encoding="utf-8")
        sql = printed.rpartition("Compiled SQL:")[2].strip()
        if not sql:
            raise DatabaseError("malloy-cli printed no SQL.")
        return sql

    def fields(self, source: Node, givens: Givens) -> tuple[Field, ...]:
        with self._turn(source) as visible:
            if visible:
                return self._compiler.describe(source, NOTHING_STORED, givens).fields
            self._invoke(["compile"], source, NOTHING_STORED, givens)
            return ()

    def query(self, node: Node, stored: Stored, givens: Givens) -> BoundQuery:
        with self._turn(node) as visible:
            query, columns = None, None
            if visible:
                adapter = self._connections.adapter(node.connection or "")
                query = self._compiler.compile(node, NOTHING_STORED, givens)
                columns = adapter.result_columns(adapter.select(query).sql)
                self._connections.release(node.connection or "")
            printed = self._invoke(["run", "--row-limit", "Infinity"], node, stored, givens)
        _drop_warnings(printed)
        reader = self._connections.adapter_on(self._reader)
        if query and columns:
            select = _read_typed(reader, printed, columns)
            return BoundQuery(reader, msgspec.structs.replace(query, sql=select), query.sql)
        select, names = _read_untyped(reader, printed, node, givens)
        fields = tuple(Field(name, "unknown") for name in names)
        query = CompiledQuery(select, node.connection or "", fields, givens=tuple(node.givens()))
        return BoundQuery(reader, query, self.sql(node, stored, givens))

    @contextmanager
    def _turn(self, node: Node) -> Iterator[bool]:
        """Yield whether we can see the schemas ourselves, as we can DuckDB's.

        One process at a time may open a DuckDB file, so those calls take turns.
        """
        connections, name = self._connections, node.connection or ""
        if node.definition.sql:
            message = f'malloy-cli cannot run a SQL model, and "{node.title}" is one. Give the '
            raise ModelError(
                [node.problem(f'{message}connection "{name}" a database, in another mode.')]
            )
        if not (connections.is_reachable(name) and connections.dialect(name) == "duckdb"):
            yield False
            return
        with self._one_at_a_time:
            try:
                yield True
            finally:
                connections.release(name)

    def _invoke(self, command: list[str], node: Node, stored: Stored, givens: Givens) -> Path:
        """Write the definition's units as files, run a command on them, and return its output."""
        program = Program(self, stored, givens, stand_ins=False)
        last = program.link(node)
        folder = Path(self._folders.enter_context(TemporaryDirectory(prefix="malloy-cli-")))
        _refuse_shifted_givens(program, node)
        values = _write_units(program, folder)
        arguments = ["--config", str(self._config.path)] if self._config.path else []
        arguments += [command[0], str(folder / last.url), *command[1:]]
        if node.definition.kind in ("query", "view"):
            arguments.append(f"--name={last.name}")
        if values:
            # In a file, since others can read a process's arguments.
            (folder / "givens.json").write_text(json.dumps(values), encoding="utf-8")
            arguments += ["--givens", f"@{folder / 'givens.json'}"]
        try:
            self._process.run(arguments, folder / "output")
        except DatabaseError as error:
            raise ModelError([program.locate(last.url, str(error))]) from None
        return folder / "output"


def _write_units(program: Program, folder: Path) -> dict[str, object]:
    """Write each unit as a file. Returns the givens' values, by their names in the last one."""
    names: dict[Node, str] = {}
    for (node, use), unit in program.units.items():
        # What stands for a stored query here is a filter on it; see `malloy_filter`.
        lines = [unit.text + (f"extend {{ where: {unit.relation} }}" if unit.relation else "")]
        # Malloy wants a file to import every given that its queries come to use.
        names = {} if use is not Use.COMPUTED else {link: name for name, link in node.links.items()}
        for given in node.closure():
            if given.definition.kind == "given" and given is not node and given not in names:
                names[given] = f"{given.name}_{len(names)}"
                url = program.units[given, Use.COMPUTED].url
                lines.append(f'import {{ {names[given]} is {given.name} }} from "{url}"')
        text = portable(node.file.removesuffix("nb"), program.bind("\n".join(lines)))
        (folder / unit.url).write_text(text, encoding="utf-8")
    return {names[n]: unit.given.value for (n, _), unit in program.units.items() if unit.given}


def malloy_filter(partition: Partition) -> str:
    """Return, in Malloy, the condition for the rows of a partition."""

    def condition(part: Window | Keys) -> str:
        name = quote_name(part.column)
        if isinstance(part, Keys):
            return f"concat({name}, '') = {json.dumps(part.values[0], ensure_ascii=False)}"
        _require_utc(part.start, part.end)
        start, end = (
            f"@{e.astimezone(timezone.utc):%Y-%m-%d %H:%M:%S}" for e in (part.start, part.end)
        )
        return f"{name}::timestamp >= {start} and {name}::timestamp < {end}"

    return " and ".join(map(condition, partition))


def _require_utc(*moments: datetime) -> None:
    if any(moment.utcoffset() for moment in moments):
        raise DatabaseError(
            "malloy-cli cannot tell us whether a partition column is a date or a timestamp, which "
            "matters outside UTC. Use partitions in UTC, or a database resource."
        )


def _refuse_shifted_givens(program: Program, node: Node) -> None:
    instants = [
        given.name
        for (given, _), unit in program.units.items()
        if unit.given and unit.given.utc and given.definition.given_type == "timestamp"
    ]
    if instants and node.mentions_zone:
        message = (
            f"malloy-cli would read {instants[0]} in the query's timezone, and so move it. "
            "Declare it :: timestamptz."
        )
        raise ModelError([node.problem(message)])


def _drop_warnings(printed: Path) -> None:
    """Blank what malloy-cli printed before the result, leaving a JSON file."""
    with printed.open("r+b") as file:
        if printed.stat().st_size:
            with mmap.mmap(file.fileno(), 0) as data:
                if start := _RESULT_START.search(data):
                    data[: start.start()] = b" " * start.start()
                    return
        said = file.read(2000).decode(errors="replace").strip() or "nothing"
    raise DatabaseError(f"malloy-cli gave no result, not even an empty one. It printed: {said}")


def _read_typed(reader: Adapter, printed: Path, columns: tuple[Column, ...]) -> str:
    types = ", ".join(f"{reader.literal(c.name)}: {reader.literal(c.type)}" for c in columns)
    return (
        f"SELECT * FROM read_json({reader.literal(str(printed))}, format = 'array', "
        f"columns = {{{types}}}, maximum_object_size = {_MAX_ROW_BYTES})"
    )


def _read_untyped(
    reader: Adapter, printed: Path, node: Node, givens: Givens
) -> tuple[str, list[str]]:
    """Keep JSON's own types. DuckDB's reader would guess at dates, and Polars does not."""
    import polars as pl

    frame = pl.read_json(printed, infer_schema_length=None)
    if not frame.width:
        return "SELECT NULL AS nothing WHERE false", []
    if bounds := [value for value in givens.partition.values() if isinstance(value, datetime)]:
        # The column of a time partition is a time by the user's own word.
        _require_utc(*bounds)
        for name in node.definition.options.partition_by.values():
            if (
                frame.schema.get(name) == pl.String
                and frame[name].str.contains(_PRINTED_TIME).all()
            ):
                frame = frame.with_columns(pl.col(name).str.to_datetime("%Y-%m-%dT%H:%M:%S%.3fZ"))
    saved = printed.with_suffix(".parquet")
    frame.write_parquet(saved)
    return f"SELECT * FROM read_parquet({reader.literal(str(saved))})", frame.columns
