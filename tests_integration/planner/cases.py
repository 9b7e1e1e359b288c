"""Random tables, models and queries. An expression is Malloy's text beside a Python function."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from decimal import Decimal

COLUMNS = {
    "id": "INTEGER",
    "a": "INTEGER",
    "b": "BIGINT",
    "tag": "VARCHAR(8)",
    "n": "INTEGER",
    "d": "DECIMAL(10,2)",
    "f": "DOUBLE PRECISION",
}


@dataclass
class Table:
    name: str
    rows: list[dict]
    has_unique_ids: bool


@dataclass
class Expression:
    """`of` is given a joined row: the row of each source by its name, or None."""

    text: str
    of: Callable
    reads: set


@dataclass(eq=False)
class Source:
    name: str
    table: Table
    parent: "Source | None" = None
    is_many: bool = False
    is_inner: bool = False
    has_key: bool = False
    on: list = field(default_factory=list)
    """Pairs of its own column and one of `via`."""
    via: "Source | None" = None
    """The source that its `on` reads: its parent, or a `join_one` of its parent."""
    exceeds: str | None = None
    """A column that must also be greater than the same column of `via`."""
    where: tuple | None = None
    """A column, and the value that it must exceed."""

    @property
    def path(self):
        return f"{self.parent.path}{self.name}." if self.parent else ""

    @property
    def line(self):
        """The sources from the query's own down to this one, with those that their joins read."""
        return [*self.via.line, self] if self.parent else [self]


@dataclass
class Measure:
    function: str
    source: Source
    value: Expression | None
    where: Expression | None
    total_by: list | None = None
    """It is inside `all()`, which keeps these of its level's dimensions."""


@dataclass
class Level:
    dimensions: dict
    measures: dict
    filters: list
    nests: dict
    limit: int | None = None
    least: tuple | None = None
    """For `having:`, a count's name and its least value."""

    @property
    def levels(self):
        return [self, *(level for nest in self.nests.values() for level in nest.levels)]


def tables(random, prefix):
    def maybe(*values):
        return None if random.random() < 0.15 else random.choice(values)

    def table(name, has_unique_ids, size):
        ids = random.sample(range(1, 8), size)
        rows = [
            {
                "id": each if has_unique_ids else maybe(1, 2, 3, 4),
                "a": maybe(1, 2, 3, 4, 9),
                "b": maybe(1, 2, 3),
                "tag": maybe("x", "y", "z"),
                "n": maybe(0, 1, 2, 5, -3),
                "d": maybe(Decimal("0.10"), Decimal("19.99"), Decimal("-3.07")),
                "f": maybe(0.25, 1.5, -8.0),
            }
            for each in ids
        ]
        return Table(name, rows, has_unique_ids)

    sizes = [7, 6, random.choice([0, 1, 5]), 7, random.choice([0, 4, 7])]
    return [table(f"{prefix}{at}", at < 3, size) for at, size in enumerate(sizes)]


def _column(source, name):
    def of(row):
        return row[source.name] and row[source.name][name]

    return Expression(source.path + name, of, {source})


def _made(text, function, *parts, strict=True):
    def of(row):
        values = [part.of(row) for part in parts]
        return None if strict and None in values else function(*values)

    reads = set().union(*(part.reads for part in parts))
    return Expression(text.format(*(part.text for part in parts)), of, reads)


def _or_else(column, text, value):
    return _made(f"({{}} ?? {text})", lambda x: value if x is None else x, column, strict=False)


class Case:
    """A tree of joins, and a query on it."""

    def __init__(self, random, tables):
        self.random, self._names = random, iter(range(1000))
        self.sources = [Source("s0", random.choice(tables[:2] * 2 + tables))]
        for at in range(1, random.choice([1, 2, 3, 3, 3, 4, 4, 5])):
            self.sources.append(self._joined(f"s{at}", tables))
        self.query = self._level(0)
        measures = [each for level in self.query.levels for each in level.measures.values()]
        for source in self.sources:
            # A key may be false where Malloy's SQL does not rely on it, since nothing verifies it.
            may_claim = source.table.has_unique_ids or all(m.source != source for m in measures)
            source.has_key = may_claim and random.random() < 0.75
            if source.parent and random.random() < 0.15:
                source.where = random.choice([("n", 0), ("b", 1)])

    def declare_at_random(self, tables):
        """Give some sources another table, in which their key or `join_one` may be false."""
        for source in self.sources:
            source.has_key = self._chance(0.9)
            source.table = self.random.choice(tables) if self._chance(0.4) else source.table

    def _chance(self, probability):
        return self.random.random() < probability

    def _joined(self, name, tables):
        random = self.random
        parent = random.choice([self.sources[0], *self.sources])
        is_many = self._chance(0.7)
        source = Source(name, random.choice(tables if is_many else tables[:3]), parent, is_many)
        many = [[("a", "id")]] * 5 + [[("b", "b")], [("a", "id"), ("tag", "tag")]]
        source.on = random.choice(many if is_many else [[("id", "a")], [("id", "b")]])
        ones = [each for each in self.sources if each.parent is parent and not each.is_many]
        source.via = ones[0] if ones and self._chance(0.4) else parent
        source.exceeds = "n" if self._chance(0.08) else None
        source.is_inner = not parent.parent and self._chance(0.1)
        return source

    def _any(self, name):
        return _column(self.random.choice([self.sources[0], *self.sources]), name)

    def _dimension(self):
        tag, n = self._any("tag"), self._any("n")
        size = "pick 'big' when {} > 1 else 'small'"
        return self.random.choice(
            [
                *(tag, tag, tag, self._any("id"), self._any("a"), self._any("b")),
                _made("upper({})", str.upper, tag),
                _or_else(tag, "'x'", "x"),
                _made(size, lambda x: "big" if (x or 0) > 1 else "small", n, strict=False),
                _made("{} + {}", lambda x, y: x + y, n, self._any("b")),
                _made("1", lambda: 1),
                _made("{}::string", str, n),
            ]
        )

    def _condition(self, source=None):
        tag, n, id_ = (_column(source, c) if source else self._any(c) for c in ("tag", "n", "id"))
        return self.random.choice(
            [
                _made("{} > 0", lambda x: x > 0, n),
                _made("{} = 'x'", lambda x: x == "x", tag),
                _made("{} = 2", lambda x: x == 2, id_),
                _made("{} ? 'x' | 'y'", lambda x: x in "xy", tag),
                _made("{} != 'x'", lambda x: x != "x", tag, strict=False),
                _made("{} is null", lambda x: x is None, n, strict=False),
                _made("{} is not null", lambda x: x is not None, n, strict=False),
                _made(
                    "({} = 'y' or {} = 5)", lambda x, y: x == "y" or y == 5, tag, n, strict=False
                ),
            ]
        )

    def _measure(self):
        random = self.random
        source = random.choice(self.sources)
        function = random.choice(["sum"] * 4 + ["count"] * 3 + ["avg", "min", "max", "distinct"])
        if function == "count" and any(each.via is not each.parent for each in source.line):
            function = "sum"  # For a count alone, Malloy leaves out the join that an `on` reads.
        value = _column(source, random.choice(["n", "b", "d", "f"]))
        ones = [each for each in self.sources if each.parent is source and not each.is_many]
        if self._chance(0.15):
            value = _or_else(value, "7", 7)
        elif self._chance(0.1):
            value = _made("round({}, 2)", lambda x: x, _column(source, "d"))
        elif ones and self._chance(0.3):
            value = _made("{} * {}", lambda x, y: x * y, value, _column(ones[0], "n"))
        where = self._condition(random.choice([source, None])) if self._chance(0.2) else None
        return Measure(function, source, None if function == "count" else value, where)

    def _level(self, depth):
        random, names = self.random, self._names
        count = random.choice([0, 1, 1, 1, 2, 2])
        dimensions = {f"g{next(names)}": self._dimension() for _ in range(count)}
        measures = {f"m{next(names)}": self._measure() for _ in range(random.randint(1, 4 - depth))}
        for measure in measures.values():
            if self._chance(0.08):
                measure.total_by = list(dimensions)[: 0 if depth else random.randint(0, 1)]
        filters = [self._condition() for _ in range(random.choice([0, 0, 0, 0, 1, 1, 2]))]
        nests = random.choice([0] * 6 + [1, 1, 2]) if depth < 2 else 0
        level = Level(dimensions, measures, filters, {})
        level.nests = {f"n{next(names)}": self._level(depth + 1) for _ in range(nests)}
        counts = [n for n, m in measures.items() if m.function == "count" and m.total_by is None]
        if dimensions and counts and self._chance(0.15):
            level.least = counts[0], 2
        if dimensions and self._chance(0.6 if depth else 0.15):
            level.limit = 2
        return level

    def malloy(self, schema):
        return f"{self._source(self.sources[0], schema)} -> {_view(self.query)}"

    def with_rollup(self, schema, name):
        """Return a source with a rollup that has all or most of what the query needs, and more."""
        levels = self.query.levels
        grain = [each for level in levels for each in (*level.dimensions.values(), *level.filters)]
        measures = [each for level in levels for each in level.measures.values()]
        measures += [self._measure() for _ in range(self.random.choice([0, 0, 1]))]
        for at, each in enumerate(measures):
            moves = each.where and self._chance(0.5)  # The rollup can apply that filter later.
            grain += [each.where] if moves else []
            measures[at] = replace(each, total_by=None, where=None if moves else each.where)
        grain = [each for each in grain if self._chance(0.95)]
        grain += [self._dimension() for _ in range(self.random.choice([0, 1, 1, 2]) or not grain)]
        return (
            f"source: {name} is {self._source(self.sources[0], schema)} extend {{\n"
            + "".join(f"dimension: by{at} is {each.text}\n" for at, each in enumerate(grain))
            + f'#@ preaggregate grain="{", ".join(f"by{at}" for at in range(len(grain)))}"\n'
            + f"measure: {', '.join(f'of{at} is {_call(m)}' for at, m in enumerate(measures))}\n}}\n"
            + f"#(dagster) materialize=none\nquery: on_{name} is {name} -> {_view(self.query)}\n"
        )

    def _source(self, source, schema):
        lines = ["primary_key: id"] * source.has_key
        lines += ["where: {} > {}".format(*source.where)] if source.where else []
        for each in (each for each in self.sources if each.parent is source):
            via = "" if each.via is source else f"{each.via.name}."
            on = " and ".join(f"{each.name}.{own} = {via}{other}" for own, other in each.on)
            on += f" and {each.name}.{each.exceeds} > {via}{each.exceeds}" if each.exceeds else ""
            lines.append(
                f"join_{'many' if each.is_many else 'one'}: {each.name} is "
                f"{self._source(each, schema)} {'inner ' * each.is_inner}on {on}"
            )
        return f"db.table('{schema}.{source.table.name}') extend {{ {'; '.join(lines)} }}"


def _call(measure):
    function, value = measure.function, measure.value.text if measure.value else ""
    if function in ("sum", "avg", "count"):
        text = f"{measure.source.path or 'source.'}{function}({value})"
    else:
        text = f"{function.replace('distinct', 'count')}({value})"
    text += f" {{ where: {measure.where.text} }}" if measure.where else ""
    return text if measure.total_by is None else f"all({', '.join([text, *measure.total_by])})"


def _view(level):
    lines = [
        *(f"where: {each.text}" for each in level.filters),
        *(f"group_by: {name} is {each.text}" for name, each in level.dimensions.items()),
        *(f"aggregate: {name} is {_call(each)}" for name, each in level.measures.items()),
        *(f"nest: {name} is {_view(each)}" for name, each in level.nests.items()),
    ]
    lines += ["having: {} >= {}".format(*level.least)] if level.least else []
    lines += [f"order_by: {', '.join(level.dimensions)}"] if level.dimensions else []
    lines += [f"limit: {level.limit}"] if level.limit else []
    return "{\n  " + "\n  ".join(lines) + "\n}"
