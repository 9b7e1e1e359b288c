"""Where the table is in a CSV file. DuckDB would guess, and drop the lines that do not fit."""

import csv
import gzip
import re
from collections import deque
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property
from itertools import islice, pairwise, tee
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from malloy_core.errors import DatabaseError
from malloy_core.project.table_names import quote_file

_DELIMITERS = ",;\t|"
TOTAL = r"(?i)\s*(grand )?totals?:?\s*"
_KINDS = {
    "number": re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"),
    "time": re.compile(r"\d+[-/.:]\d[-+/.:\dTZ ]*"),
    **{words: re.compile(words, re.IGNORECASE) for words in ("true|false", "yes|no", "t|f")},
    "text": re.compile(r"(?s).+"),
}
_YEAR = re.compile(r"(19|20)\d\d")
_YEAR_LAST = re.compile(r"\s*(\d\d?)([-/. ])(\d\d?)\2(\d{4}|\d\d?)(?!\d)")


class UnclearFile(DatabaseError):
    """Says what keeps a file from being read in just one way."""

    def __init__(self, fault: str, file: str = "") -> None:
        super().__init__(fault)
        self.file = file


class Row(Struct, frozen=True):
    line: int
    number: int
    """How many rows are above it."""
    cells: list[str]
    text: str

    @property
    def bare(self) -> str:
        """Its text, with one quote in place of each quoted value."""
        return re.sub(r'("[^"]*")+', '"', self.text.strip("\r\n"))


class CsvLayout(Struct, frozen=True, dict=True):
    """A CSV file, as its first rows show it."""

    file: str
    delimiter: str
    """Empty for one column."""
    skip: int = 0
    is_spaced: bool = False
    """A space follows each delimiter of the header and some below, as when a person types."""

    @classmethod
    def of(cls, file: str) -> "CsvLayout | None":
        """Return the layout that fits best, or None if the file is empty. Raises `UnclearFile`."""
        if not (column := cls(file, "")).head:
            return None
        first = column.head[0]
        if told := re.fullmatch(r"sep=(.)[\r\n]+", first.text):  # Excel's hint.
            return cls(file, told[1], first.number + 1) if column.head[1:] else None
        tables = [table for each in _DELIMITERS if (table := cls(file, each)._table())]
        if not tables:
            return replace(column, skip=first.number)
        best, *others = sorted(tables, key=cls._rank, reverse=True)
        if others and others[0]._rank() == best._rank():
            raise best._unclear(f'it splits at "{best.delimiter}" and at "{others[0].delimiter}"')
        above = [row for row in cls(file, best.delimiter).head if row.number < best.skip]
        is_set_off = above and (above[-1].number + 1 < best.skip or _labels(best.head))
        if above and not (is_set_off and all(len(row.cells) == 1 for row in above)):
            raise best._unclear(f"the lines above line {best.head[0].line} may be a title, or rows")
        header, *rows = (row.bare for row in best.head)
        spaced = f"{best.delimiter} "
        is_spaced = best.delimiter not in header.replace(spaced, "") and spaced in "".join(rows)
        return replace(best, is_spaced=is_spaced)

    def _unclear(self, fault: str) -> UnclearFile:
        return UnclearFile(fault, self.file)

    def _table(self) -> "CsvLayout | None":
        """Start at the first row if it has several cells, or else at the first two that do."""
        wide = (a for a, b in pairwise(self.head[:1] + self.head) if a.cells[1:] and b.cells[1:])
        return next((replace(self, skip=row.number) for row in wide), None)

    def _rank(self) -> tuple[int, bool, bool, int, int]:
        header, fits = self.head[0].cells, self.misfit(self.head) is None
        return -self.skip, fits, self.delimiter == "\t", -"".join(header).count('"'), len(header)

    @cached_property
    def head(self) -> list[Row]:
        return list(islice((row for row in self.rows() if _is_filled(row)), 20))

    def rows(self, *, strict: bool = False) -> Iterator[Row]:
        """Yield the rows from the header on. Unless `strict`, one that cannot be read ends them."""
        lines, copies = tee(_lines(self.file))
        reader = csv.reader(
            (line.replace("\0", "?") for line in lines),  # Python 3.10 refuses a NUL.
            delimiter=self.delimiter or "\x1f",
            skipinitialspace=self.is_spaced,
            strict=strict,
        )
        line = 1
        try:
            for number, cells in enumerate(reader):
                text = "".join(islice(copies, reader.line_num + 1 - line))
                if number >= self.skip:
                    yield Row(line, number, cells, text)
                line = reader.line_num + 1
        except csv.Error:
            if strict:
                raise self._unclear(f"a quote on line {line} is not closed with its cell") from None

    def misfit(self, rows: Iterable[Row]) -> str | None:
        """Describe the first of these rows that does not fit the header."""
        header, *first = (row.cells for row in self.head[:2])
        named = max(at + 1 for at, cell in enumerate(header) if cell)
        # The header or the rows may end in empty cells that the others lack.
        width = min(max(len(first[0]), named), len(header) + 1) if first else len(header)
        for row in rows:
            if row.number <= self.head[0].number or not _is_filled(row):
                continue
            if (count := len(row.cells)) != width or any(row.cells[len(header) :]):
                cells = f"{count} cell{'s' * (count > 1)}"
                return f"line {row.line} has {cells}, and the header has {len(header)}"
        return None

    @cached_property
    def has_header(self) -> bool:
        """Whether the first row is names, and not values like those below it."""
        first, columns = self.head[0].cells, _columns(self.head)
        values = [column for column in columns if _kind(column[0]) not in ("", "text")]
        is_text = all({*map(_kind, below)} & {"text"} or {*below} == {""} for _, *below in values)
        if is_text or _labels(self.head):
            return True
        years = [[bool(_YEAR.fullmatch(cell)) for cell in column if cell] for column in values]
        names_years = all(column[0] for column in years)
        if names_years and len(values) > 1 and not all(map(all, years)):
            return True
        steps = [int(cell) for cell in first[1:] if cell.strip().isdecimal()]
        rise = 1 < len(steps) == len(first) - 1 and all(a < b for a, b in pairwise(steps))
        if names_years or (rise and _kind(first[0]) in ("", "text")):
            raise self._unclear(f"line {self.head[0].line} may be a header, or a row")
        return False

    def options(self, nulls: Collection[str] = ()) -> str:
        """Return the options of `read_csv` for this layout."""
        listed = ", ".join(map(quote_file, sorted({"", " " * self.is_spaced, *nulls})))
        return (
            f"delim={quote_file(self.delimiter)}, skip={self.skip}, header={self.has_header}, "
            f"""nullstr=[{listed}], comment='', quote='"'"""
        )

    def earlier_options(self) -> str:
        """Return those with which the fingerprints in marks of format 2 are taken."""
        spaced = f", delim={quote_file(self.delimiter + ' ')}" * self.is_spaced
        return f"""skip={self.skip}, comment='', quote='"'{spaced}"""

    def quoting(self, names: Sequence[str]) -> tuple[set[str], bool]:
        """Return the columns whose values are all quoted, and whether others hold bare values."""
        rows = [row.bare.split(self.delimiter or "\n") for row in self.head[self.has_header :]]
        columns = [set(map(str.strip, cells)) - {""} for cells in zip(*rows, strict=False)]
        quoted = {name for name, cells in zip(self._named(names), columns) if cells == {'"'}}  # noqa: B905
        return quoted, any(_kind(cell) != "text" for cells in columns for cell in cells)

    def _named(self, names: Sequence[str]) -> list[str]:
        """Return this file's columns, given those of all the files that are read with it."""
        header = [cell.strip() for cell in self.head[0].cells]
        return [cell if cell in names else name for cell, name in zip(header, names, strict=False)]

    def refuse_stray_row(self) -> None:
        """Refuse a row of units, or a number that DuckDB would take for another."""
        head = self.head
        if len(head) > 4 and not any(re.match(r"\s*[-+.]?\d", cell) for cell in head[1].cells):
            units = _labels(head[1:], {"number"})
            if len(units) >= (2 if head[1].cells[0].strip() else 1):
                raise self._in_cell(head[1], units[0], " above numbers, as a row of units does")
        cells = [(row, cell) for row in head for cell in row.cells]
        if self.delimiter != "," and any(re.fullmatch(r"-?[\d.]+,\d\d?", c) for _, c in cells):
            for row, cell in cells:
                if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cell):
                    options = "the options decimal_separator=',' and thousands='.'"
                    raise self._in_cell(row, cell, f" among decimal commas, which needs {options}")

    def refuse_totals(self) -> None:
        """Refuse the last row, if it has the only "Total" in the first column."""
        [last] = deque(filter(_is_filled, self.rows()), 1)
        if re.fullmatch(TOTAL, label := last.cells[0]):
            fault = f'line {last.line} is a row of totals ("{label}"), which sums would count again'
            raise self._unclear(fault)

    def refuse_unclear_date(self, names: Sequence[str], dates: Container[str], option: str) -> None:
        """Refuse a date whose parts DuckDB would guess, as in `01/02/2024` or `13/04/24`.

        One day past the 12th settles the order for the file, and with dots the day is first.
        """
        fault = f", and nothing shows which part is the day, which needs an option such as {option}"
        places, doubtful = {at for at, name in enumerate(self._named(names)) if name in dates}, None
        for row in islice(self.rows(), self.has_header, None):
            for at in [at for at in places if "".join(row.cells[at : at + 1]).strip()]:
                if not (parts := _YEAR_LAST.match(row.cells[at])):
                    places.remove(at)
                elif len(parts[4]) < 4:
                    raise self._in_cell(row, row.cells[at], fault)
                elif parts[2] == "." or max(int(parts[1]), int(parts[3])) > 12:
                    return
                elif int(parts[1]) != int(parts[3]):
                    doubtful = doubtful or self._in_cell(row, row.cells[at], fault)
            if not places:
                break
        if doubtful:
            raise doubtful

    def _in_cell(self, row: Row, cell: str, fault: str) -> UnclearFile:
        return self._unclear(f'line {row.line} has "{cell}"{fault}')


def layouts_of(files: Sequence[str]) -> list[CsvLayout]:
    """Return the layouts of files that are read together. Raises `UnclearFile`."""
    layouts = list(filter(None, map(CsvLayout.of, files)))
    if not layouts:
        raise UnclearFile("it is empty, and has no header")
    lead = max(layouts, key=lambda layout: (bool(layout.delimiter), layout.is_spaced))
    for index, layout in enumerate(layouts):
        if layout.skip == lead.skip and layout.delimiter in ("", lead.delimiter):
            layouts[index] = replace(lead, file=layout.file)
        if layouts[index].options() != lead.options():
            other = f"the title, header or delimiter is not as in {Path(lead.file).name}"
            raise UnclearFile(other, layout.file)
    return layouts


def lenient_options(layouts: Sequence[CsvLayout]) -> str:
    """Return options for mixed line ends and lines of spaces, once every row is seen to fit."""
    for layout in layouts:
        if fault := layout.misfit(layout.rows(strict=True)):
            raise UnclearFile(fault, layout.file)
    blank = {row.text.strip("\r\n") for it in layouts for row in it.rows() if row.text.isspace()}
    return f"{layouts[0].options(blank)}, strict_mode=false, null_padding=true, parallel=false"


def _is_filled(row: Row) -> bool:
    return bool(row.text.strip(f'{_DELIMITERS} \r\n"'))


def _kind(cell: str) -> str:
    return next((kind for kind, form in _KINDS.items() if form.fullmatch(cell.strip())), "")


def _columns(rows: Sequence[Row]) -> list[tuple[str, ...]]:
    return list(zip(*(map(str.strip, row.cells) for row in rows), strict=False))


def _labels(rows: Sequence[Row], above: AbstractSet[str] = _KINDS.keys() - {"text"}) -> list[str]:
    """Return the first row's cells that stand above values of another kind."""
    columns = ((cell, {*map(_kind, below)} - {""}) for cell, *below in _columns(rows))
    return [cell for cell, kinds in columns if cell and kinds and kinds <= above - {_kind(cell)}]


def _lines(file: str) -> Iterator[str]:
    opener = gzip.open if file.lower().endswith(".gz") else open
    try:
        with opener(file, "rt", encoding="utf-8-sig", errors="surrogateescape", newline="") as text:
            for number, line in enumerate(text, 1):
                is_wide = number == 1 and "\0" in line
                if is_wide or re.search("[\udc80-\udcff]", line):
                    option = f"an option such as encoding='{'utf-16' if is_wide else 'latin-1'}'"
                    raise UnclearFile(f"line {number} is not UTF-8, which needs {option}", file)
                yield line
    except (OSError, EOFError) as error:
        raise DatabaseError(f"Cannot read the data file {file}: {error}.") from None
