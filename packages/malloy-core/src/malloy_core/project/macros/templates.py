"""A macro's body, with the places where arguments go and the names that could capture them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Literal

from msgspec import Struct
from sqlglot import Dialect, exp

from malloy_core.project.macros.definitions import Macro
from malloy_core.project.macros.scopes import only_name, tables_around
from malloy_core.project.macros.words import Sql, Word, is_enclosed, one_line, start_of
from malloy_core.project.sql_blocks import cte_named, cte_of, each_once, meant, qualifiers

MAX_EXPANSION = 100_000
"""Characters, for one call. Macros that call each other can double in size at every step."""
Role = Literal["expression", "table", "column"]
STAND_IN = re.compile(r"_parameter_(\d+)_")
"""What a body calls its parameters, so that they are told from the names in the macros it calls."""
_UNITS = {unit.lower() for unit in Dialect.VALID_INTERVAL_UNITS} | {
    *(
        "date",
        "time",
        "datetime",
        "timezone",
        "era",
        "julian",
        "isodow",
        "isoweek",
        "isoyear",
        "yearweek",
    )
}
"""What EXTRACT takes. Any other parameter in that place stands for the unit."""


class Slot(Struct, frozen=True):
    """One use of a parameter."""

    parameter: int
    role: Role
    depth: int = 0
    """How many of the body's own queries have columns that a name could mean here."""
    table: str = ""
    """What qualifies the columns of the nearest, if it reads one table."""
    aliases: frozenset[str] = frozenset()
    """The names that it gives to other values."""
    computed: frozenset[str] = frozenset()
    """Those that the CTEs and subqueries in its FROM give, which no qualifier gets past."""


class Template(Struct, frozen=True):
    macro: Macro
    words: tuple[Word, ...]
    slots: Mapping[int, Slot]
    """By their start."""
    bound: Mapping[int, str]
    """By their start, the words that are its own aliases, CTEs and lambda parameters, each with
    what to write before a new name."""
    tables: frozenset[str]
    """The unqualified tables that it reads."""

    def new_names(self, taken: set[str]) -> dict[str, str]:
        """Return another name for each of its own that an argument uses."""
        used = taken | {word.name for word in self.words}
        names = {}
        for name in sorted(taken & {w.name for w in self.words if w.start in self.bound}):
            stem = name if name.isascii() and name.isidentifier() else "inner"
            names[name] = next(new for n in count(1) if (new := f"{stem}_macro_{n}") not in used)
            used.add(names[name])
        return names

    def filled(self, values: Mapping[Slot, str], names: Mapping[str, str]) -> str:
        """Return the body, in parentheses unless it is already a single term."""

        def replaced(word: Word) -> Word:
            if word.start in self.slots:
                return word._replace(text=values[self.slots[word.start]])
            if word.start in self.bound and word.name in names:
                return word._replace(text=self.bound[word.start] + names[word.name])
            return word

        text = one_line(map(replaced, self.words))
        return text if not self.macro.is_table and is_enclosed(self.words) else f"({text})"


def with_stand_ins(macro: Macro, body: Sql) -> str:
    """Return the body with `STAND_IN` for each use of a parameter."""
    assert body.tree is not None
    names, words = _names_in(body.tree), list(body.words)
    numbers = {name.casefold(): number for number, name in enumerate(macro.parameters)}
    own = {each.name.casefold() for each in body.tree.find_all(exp.TableAlias)}
    tables = {each.name.casefold() for each in body.tree.find_all(exp.Table) if not each.alias}
    bare = (each for each in body.tree.find_all(exp.Table) if not (each.alias or each.db))
    given = {each.name.casefold() for each in bare if not cte_of(each)}
    lambdas = _lambda_words(body)
    # A table may be given an alias, and `raw.users.id` would then mean the caller's table.
    schemas = [span for table in body.tree.find_all(exp.Table) for span in qualifiers(table)]
    for at, word in enumerate(body.words):
        if any(start <= word.start < end for start, end in schemas):
            words[at] = word._replace(text="")
            continue
        if (number := numbers.get(word.text.casefold())) is None or word.start in lambdas:
            continue
        node, text = names.get(word.start), f"_parameter_{number}_"
        if node is None:
            is_use = _is_value(body.words, at)
        elif isinstance(table := node.parent, exp.Table):
            is_use = not (table.db or cte_named(node.name, table))
            text += "" if table.alias else f" AS {word.text}"
        elif _is_qualifier(node):
            is_use = word.name not in own | tables
        elif _is_whole_name(node):  # Such as the row in `to_json(model) FROM model`.
            is_use = word.name not in given
        else:
            is_label = (
                isinstance(node.parent, exp.PropertyEQ | exp.Kwarg) and node.arg_key == "this"
            )
            is_new = node.arg_key == "alias" or isinstance(node.parent, exp.TableAlias)
            is_use = _takes_only_a_name(node) or not (is_label or is_new)
        if is_use:
            words[at] = word._replace(text=text)
    return one_line(words)


def template_of(macro: Macro, body: Sql) -> Template:
    """Make the template of a body that has stand-ins, and calls no macro any more."""
    assert body.tree is not None
    names, slots = _names_in(body.tree), {}
    for at, word in enumerate(body.words):
        if found := STAND_IN.fullmatch(word.text):
            after_dot = body.words[at - 1].text == "."
            slots[word.start] = _slot(int(found[1]), names.get(word.start), after_dot, body)
    tables = [each for each in body.tree.find_all(exp.Table) if each.name and not each.db]
    read = (each.name.casefold() for each in tables if not cte_of(each))
    return Template(
        macro,
        tuple(body.words[not macro.is_table :]),
        slots,
        dict(_bound(body, names)),
        frozenset(name for name in read if not STAND_IN.fullmatch(name)),
    )


def _slot(parameter: int, node: exp.Identifier | None, after_dot: bool, body: Sql) -> Slot:
    if after_dot or (node and _takes_only_a_name(node)):
        return Slot(parameter, "column")
    if node and isinstance(node.parent, exp.Table):
        return Slot(parameter, "table")
    around = list(tables_around(node)) if node else []
    select = node.parent_select if node else None
    table = only_name(around[0]) if around else None
    aliases = frozenset(_aliases(select, parameter))
    inner = around[0] if around else ()
    computed = frozenset(name for each in inner for name in _computed(each, parameter))
    qualifier = table.sql(body.dialect) if table else ""
    return Slot(parameter, "expression", len(around), qualifier, aliases, computed)


def _aliases(query: exp.Expr | None, parameter: int) -> Iterator[str]:
    """Yield the names that a query gives to values other than a parameter."""
    for each in query.selects if isinstance(query, exp.Query) else ():
        if isinstance(each, exp.Alias) and each.this.name != f"_parameter_{parameter}_":
            yield each.alias.casefold()


def _computed(source: exp.Expr, parameter: int) -> Iterator[str]:
    """Yield the `_aliases` of a source in FROM, and of all that it reads."""
    for query in each_once(source, lambda each: each.find_all(exp.Table)):
        for select in query.find_all(exp.Select):
            yield from _aliases(select, parameter)


def _bound(body: Sql, names: Mapping[int, exp.Identifier]) -> Iterator[tuple[int, str]]:
    assert body.tree is not None
    tables = [each for each in body.tree.find_all(exp.Table) if not each.alias]
    own = {each.name.casefold() for each in (*body.tree.find_all(exp.TableAlias), *tables)}
    # In `count(u) FROM users AS u`, the alias is a value too.
    rows = {each.name.casefold() for each in body.tree.find_all(exp.TableAlias) if _is_row(each)}
    yield from ((start, "") for start in _lambda_words(body) if start is not None)
    for word in body.words:
        if (node := names.get(word.start)) is None or node.name.casefold() not in own:
            continue
        if isinstance(table := node.parent, exp.Table) and node.arg_key == "this":
            if cte_of(table):
                yield word.start, ""
            elif not table.alias:
                yield word.start, f"{word.text} AS "
        elif (
            _is_qualifier(node)
            or (isinstance(table, exp.TableAlias) and node.arg_key == "this")
            or (_is_whole_name(node) and word.name in rows)
        ):
            yield word.start, ""


def _names_in(tree: exp.Query) -> dict[int, exp.Identifier]:
    found = ((start_of(each), each) for each in tree.find_all(exp.Identifier))
    return {start: each for start, each in found if start is not None}


def _lambda_words(body: Sql) -> set[int | None]:
    """Return the start of each variable of a lambda or list comprehension, and of its uses."""
    assert body.tree is not None
    found = set()
    for function in body.tree.find_all(exp.Lambda, exp.Comprehension):
        variables = function.expressions or [function.expression, function.args.get("position")]
        own = {each.name.casefold() for each in variables if each}
        found |= {
            start_of(name)
            for part in function.iter_expressions()
            if part.arg_key != "iterator"
            for name in part.find_all(exp.Identifier)
            if name.name.casefold() in own
            and not (isinstance(name.parent, exp.Column) and name.parent.parts[0] is not name)
        }
    return found


def _is_whole_name(name: exp.Identifier) -> bool:
    return isinstance(name.parent, exp.Column) and not name.parent.table


def _is_row(alias: exp.TableAlias) -> bool:
    """Whether its bare name is taken for it, rather than for a column of the same name."""
    given = {each.name.casefold() for each in alias.columns}
    given.update(_aliases(alias.parent and meant(alias.parent), -1))
    return not isinstance(alias.parent, exp.CTE) and alias.name.casefold() not in given


def _takes_only_a_name(name: exp.Identifier) -> bool:
    """Whether it is in USING (…), names a window, or is the column of `* REPLACE (… AS name)`."""
    above = name.parent
    is_window = isinstance(above, exp.Window) and (
        name.arg_key == "alias" or above.arg_key == "windows"
    )
    return (
        name.arg_key == "using" or is_window or (above is not None and above.arg_key == "replace")
    )


def _is_qualifier(name: exp.Identifier) -> bool:
    column = name.parent
    return isinstance(column, exp.Column) and name.arg_key != "this" and column.parts[0] is name


def _is_value(words: Sequence[Word], at: int) -> bool:
    """Tell a parameter named `day` from the type, function or unit, where sqlglot keeps no name."""
    before, after = words[at - 1].text, "".join(word.text for word in words[at + 1 : at + 2])
    is_type = before.casefold() in ("as", "::") or after.startswith("'")
    is_unit = before[0] in ")'0123456789" or words[at - 2].name == "interval"
    is_unit |= (words[at - 2].name, before) == ("extract", "(") and words[at].name in _UNITS
    return not (is_type or is_unit or after in ("(", ":"))
