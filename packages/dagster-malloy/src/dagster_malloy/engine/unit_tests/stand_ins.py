"""A test's rows, in the place of the tables that its query reads."""

import re
from collections.abc import Iterator, Mapping

from msgspec import Struct

from dagster_malloy.engine.unit_tests.cases import Rows, UnitTest
from dagster_malloy.engine.unit_tests.column_types import column_of
from dagster_malloy.engine.unit_tests.databases import Columns, Databases
from dagster_malloy.engine.unit_tests.documents import Item, nearest
from dagster_malloy.engine.unit_tests.inputs import Input
from dagster_malloy.engine.unit_tests.values import column_named, read_rows
from dagster_malloy_warehouses.inline_rows import InlineRows
from malloy_core.compile.types import Column
from malloy_core.errors import MissingTableError, suggestion
from malloy_core.project.graph import Node
from malloy_core.project.manifest import TableRead

_NAME = re.compile(r"(\w+)|`([^`]+)`")


class StandIn(Struct, frozen=True):
    """One input. It has only the columns that its rows name, so that reading another fails."""

    name: str
    columns: Columns
    live: Columns | None
    """All the columns that the database has, if the types came from there."""
    writer: InlineRows
    relation: str
    """Its name in compiled SQL."""


class StandIns:
    """Tells the compiler what one test supplies. It refuses every other table."""

    def __init__(self, test: UnitTest, databases: Databases) -> None:
        self._finder, self._test = databases.finder, test
        self._readers = {id(r): n for n in test.query.closure() for r in n.definition.tables}
        self.unsupplied: dict[str, Node] = {}
        """The message of each refusal, and the definition that reads the table."""
        inputs = self._finder.inputs_of(test)
        for name, item in test.columns.items():
            if name not in inputs:
                raise item.key_error(f'"{name}" is not among the inputs.{nearest(name, inputs)}')
        self._supplied: dict[Input, StandIn] = {
            meant: self._stand_in(name, meant, databases) for name, meant in inputs.items()
        }

    def __iter__(self) -> Iterator[StandIn]:
        return iter(self._supplied.values())

    def __contains__(self, node: Node) -> bool:
        return node in self._supplied

    def __getitem__(self, node: Node) -> str:
        return self._supplied[node].relation

    def get(self, read: TableRead) -> str:
        reader = self._readers[id(read)]
        if found := self._supplied.get(self._finder.read_by(reader, read)):
            return found.relation
        title = self._finder.table(reader, read).title
        message = f'The query reads "{title}", which the test does not supply.'
        self.unsupplied[message] = reader
        raise MissingTableError(message)

    def _stand_in(self, name: str, meant: Input, databases: Databases) -> StandIn:
        rows, declared = self._test.inputs[name], self._test.columns.get(name)
        types = declared.entries("each column's type, such as {id: number},") if declared else {}
        writer = databases.adapter(meant.connection or "").inline_rows()
        live, owner = databases.live_columns(meant), f'"{name}"'
        known = live or [Column(each, "") for each in dict.fromkeys(databases.stated_names(meant))]
        for column, cell in (*types.items(), *rows.names.items()) if known else ():
            column_named(column, cell, known, owner)
        if live:
            for column, cell in types.items():
                column_of(column, cell, (), writer)
            named = {column_named(*each, live, owner).name for each in rows.names.items()}
            columns = tuple(c for c in live if c.name in named or not rows.rows)
        else:
            columns = self._guessed(rows, types, writer)
        # SQL has no table without columns.
        columns = columns or (Column("no_column", writer.types["integer"]),)
        values = read_rows(rows.rows, columns, writer.syntax, owner)
        return StandIn(name, columns, live, writer, databases.supply(meant, columns, values))

    def _guessed(self, rows: Rows, types: Mapping[str, Item], writer: InlineRows) -> Columns:
        """Return the columns of an input that no database has, spelled as the models have them."""
        code = " ".join(node.definition.code for node in self._test.query.closure())
        words = dict.fromkeys(bare or quoted for bare, quoted in _NAME.findall(code))
        words |= dict.fromkeys(types)
        by_case = {word.casefold(): word for word in reversed(words)}
        cells: dict[str, list[Item]] = {name: [] for name in (() if rows.rows else types)}
        spelled = {n: n if n in words else by_case.get(n.casefold(), n) for n in rows.names}
        cells |= {name: [] for name in spelled.values()}
        records = [row.entries("a row") for row in rows.rows]
        for name, cell in (entry for record in records for entry in record.items()):
            cells[spelled[name]].append(cell)
        # With no table to compare with, a misspelled name would make one more column.
        for name, cell in rows.names.items():
            if spelled[name] not in words and name not in self._test.expect.names:
                beside = {spelled[other] for each in records if name in each for other in each}
                if records and (hint := suggestion(name, (cells.keys() & words) - beside)):
                    raise cell.key_error(f'No model names the column "{name}".{hint}')
        # In one order, so that `SELECT *` of two inputs lines up in a UNION.
        return tuple(
            column_of(each, types.get(each), cells[each], writer) for each in sorted(cells)
        )
