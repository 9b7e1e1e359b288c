"""Replaces each call of a macro in SQL with its body, and leaves the other text alone."""

import re
from collections.abc import Container, Iterator, Mapping, Sequence

from sqlglot import exp

from malloy_core.project.graph import Edit, edited
from malloy_core.project.macros.captures import Owner, Prefixes, RefusedError, owner_of
from malloy_core.project.macros.definitions import Macro
from malloy_core.project.macros.templates import MAX_EXPANSION, Slot, Template
from malloy_core.project.macros.words import (
    Sql,
    Word,
    closing,
    is_enclosed,
    is_name,
    one_line,
    read_sql,
    start_of,
)
from malloy_core.project.sql_blocks import cte_named, dialects_for

MAX_NESTING = 40
TOO_LARGE = f"expands to over {MAX_EXPANSION:,} characters. Make a model of a part of it."
_LITERAL = re.compile(r"\d+|'[^']*'")
_QUERY_WORDS = ("select", "with", "from", "values")


class CallError(ValueError):
    """A call is wrong. The caller knows the file."""

    def __init__(self, message: str, offset: int) -> None:
        super().__init__(message)
        self.offset = offset


def expand(sql: str, templates: Mapping[str, Template], connection: str = "") -> str:
    """Return a query with its calls expanded, and with as many lines. Raises `CallError`."""
    folded = sql.casefold()
    is_named = any(name in folded for name in templates)
    read = is_named and read_sql(sql, dialects_for(connection), templates)
    return edited(sql, Calls(read, templates).edits()) if read else sql


def call_starts(words: Sequence[Word], macros: Container[str]) -> dict[int, str]:
    """Return the macro that each call names. `schema.name(…)` is the database's own function."""
    return {
        word.start: word.name
        for before, word, after in zip([None, *words], words, words[1:], strict=False)
        if after.text == "(" and word.text.casefold() in macros
        if not (before and before.text.casefold() in (".", "as", "with", "recursive"))
    }


def require_arguments(macro: Macro, given: int) -> None:
    if given != (wanted := len(macro.parameters)):
        raise RefusedError(f"takes {wanted} argument{'s' * (wanted != 1)}, and is given {given}.")


def refusal(macro: Macro, error: RefusedError, offset: int) -> CallError:
    return CallError(f"{macro.signature}, at {macro.place}, {error}", offset)


class Calls:
    """The calls in one query."""

    def __init__(self, sql: Sql, templates: Mapping[str, Template]) -> None:
        self._sql, self._templates = sql, templates
        found = list(sql.tree.find_all(exp.Anonymous, exp.TableAlias)) if sql.tree else []
        nodes = {start_of(each): each for each in found if isinstance(each, exp.Anonymous)}
        aliases = {start_of(each.this) for each in found if isinstance(each, exp.TableAlias)}
        starts = call_starts(sql.words, templates).keys() - aliases
        self._nodes = {start: nodes.get(start) for start in starts}
        """By its start, each call's node, if sqlglot can parse the query."""

    def edits(self) -> Iterator[Edit]:
        for word in self._expanded(range(len(self._sql.words)), {}, 0):
            if word.start in self._nodes:
                lost = self._sql.text.count("\n", word.start, word.end) - word.text.count("\n")
                yield word.start, word.end, word.text + "\n" * lost

    def _expanded(self, part: range, prefixes: Prefixes, depth: int) -> Iterator[Word]:
        """Yield some of the words, with one for each call."""
        words, at = self._sql.words, part.start
        while at < part.stop:
            word = words[at]
            if word.start in self._nodes:
                if not (found := closing(words, at + 1)):
                    raise CallError(f"This call of {word.text} has no closing bracket.", word.start)
                if depth >= MAX_NESTING:
                    raise CallError(f"Calls of macros nest over {MAX_NESTING} deep.", word.start)
                (at, arguments), template = found, self._templates[word.name]
                try:
                    text = self._call(template, self._nodes[word.start], arguments, prefixes, depth)
                except RefusedError as error:
                    raise refusal(template.macro, error, word.start) from None
                yield word._replace(text=text, end=words[at].end)
            else:
                yield word._replace(text=prefixes.get(word.start, "") + word.text)
            at += 1

    def _call(
        self,
        template: Template,
        node: exp.Anonymous | None,
        arguments: list[range],
        prefixes: Prefixes,
        depth: int,
    ) -> str:
        require_arguments(template.macro, len(arguments))
        require_arguments(template.macro, sum(map(bool, arguments)))
        alias, dialect = self._alias(template, node), self._sql.dialect
        owners = {
            slot: owner_of(node, slot, self._templates, prefixes, dialect) if node else Owner()
            for slot in dict.fromkeys(template.slots.values())
        }
        placed = {slot.parameter for slot in owners if slot.role != "column"}
        taken = {self._sql.words[at].name for each in placed for at in arguments[each]}
        taken.update(*(self._templates[name].tables for name in taken & self._templates.keys()))
        taken.update(map(_folded, (*prefixes.values(), *(each.table for each in owners.values()))))
        names = template.new_names(taken)

        # An argument may hold calls, so each form of it is written only once.
        forms: dict[object, str] = {}
        values: dict[Slot, str] = {}
        for slot, (columns, table) in owners.items():
            table = table or names.get(_folded(slot.table), slot.table)
            if (form := (slot.parameter, slot.role, columns and table)) not in forms:
                more = {**prefixes, **dict.fromkeys(columns, f"{table}.")}
                part = arguments[slot.parameter]
                forms[form] = self._argument(template.macro, slot, part, more, depth + 1)
            values[slot] = forms[form]
        size = sum(len(values[slot]) for slot in template.slots.values())
        if size > MAX_EXPANSION or len(text := template.filled(values, names)) > MAX_EXPANSION:
            raise RefusedError(TOO_LARGE)
        return text + alias

    def _alias(self, template: Template, node: exp.Anonymous | None) -> str:
        """Refuse a call that stands in the wrong place. Return the alias that it lacks, if any."""
        macro = template.macro
        if node is None:
            if macro.is_table or template.bound:
                raise RefusedError("holds a query, so it needs a caller that sqlglot can parse.")
            return ""
        item = node.parent if isinstance(node.parent, exp.Table | exp.Lateral) else None
        if hidden := next(
            (name for name in sorted(template.tables) if cte_named(name, node)), None
        ):
            raise RefusedError(f'reads the table "{hidden}", which a CTE hides. Rename the CTE.')
        if item and not macro.is_table:
            raise RefusedError("is an expression, and cannot stand in FROM. Define it AS TABLE.")
        if macro.is_table and not (item or start_of(node.parent) in self._nodes):
            raise RefusedError(f"returns rows. Write SELECT … FROM {macro.name}(…).")
        return f" AS {macro.name}" if item and not item.alias else ""

    def _argument(
        self, macro: Macro, slot: Slot, part: range, prefixes: Prefixes, depth: int
    ) -> str:
        words, parameter = self._sql.words[part.start : part.stop], macro.parameters[slot.parameter]
        if len(words) > 1 and words[1].text in (":=", "=>"):
            raise RefusedError("takes its arguments in order, and not by name.")
        if slot.role == "column":
            if len(words) > 1 or not words[0].name:
                raise RefusedError(
                    f'uses "{parameter}" where only a name can stand, as after a dot, so its '
                    f"argument must be the name of a column, and not {one_line(words)}."
                )
            return words[0].text
        text = one_line(self._expanded(part, prefixes, depth))
        if words[0].text.casefold() in _QUERY_WORDS and len(words) > 1:
            return f"({text})"
        is_term = is_name(words) or is_enclosed(words) or _LITERAL.fullmatch(text)
        if slot.role == "expression":
            return text if is_term else f"({text})"
        if text.isdigit() or not (is_term or re.fullmatch(r"[\w.-]+", text)):
            raise RefusedError(f'reads "{parameter}" as a table, and {text} is not one.')
        return text


def _folded(qualifier: str) -> str:
    return qualifier.strip('"`.').casefold()
