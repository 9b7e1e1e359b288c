"""Keeps a column in an argument from being taken for a column of a table in the macro's body.

No schema is known, so the column is qualified if that can be done, and is otherwise refused.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sqlglot import exp

from malloy_core.project.macros.scopes import only_name, tables_around
from malloy_core.project.macros.templates import STAND_IN, Slot, Template
from malloy_core.project.macros.words import start_of

Prefixes = Mapping[int | None, str]
"""By their start, what is written before the caller's columns."""


class RefusedError(Exception):
    """The end of a sentence that starts with the macro."""


class Owner(NamedTuple):
    """The table that the unqualified columns of an argument belong to."""

    columns: tuple[int | None, ...] = ()
    """Their starts."""
    table: str = ""
    """The caller's table. Empty for the table that the macro is given."""


def owner_of(
    call: exp.Anonymous, slot: Slot, templates: Mapping[str, Template], done: Prefixes, dialect: str
) -> Owner:
    """Return how to qualify the argument for a slot, where the body could capture it."""
    if slot.role != "expression" or not (slot.depth or slot.aliases):
        return Owner()
    template = templates[call.name.casefold()]
    macro, terms = template.macro, list(_terms(call.expressions[slot.parameter], templates))
    uses = f'uses "{macro.parameters[slot.parameter]}" in a query of its own'
    own = [each for each in terms if each.parent_select is call.parent_select]
    if not macro.is_table and any(map(_counts_rows, own)):
        raise RefusedError(f"{uses}, which has other rows to count. Compute the argument in a CTE.")
    bare = [each.this for each in terms if _is_bare(each) and start_of(each.this) not in done]
    around, advice = next(tables_around(call), []), ""
    # A column in the argument's own subquery may be the caller's too.
    nested = [each for each in bare if each.parent_select is not call.parent_select]
    bare = [each for each in bare if each.parent_select is call.parent_select]
    if nested and around:
        bare = nested
    elif macro.is_table and any(each.role == "table" for each in template.slots.values()):
        hidden = [each for each in bare if each.name.casefold() in slot.aliases]
        if taken := next((each for each in bare if each.name.casefold() in slot.computed), None):
            raise RefusedError(f'has a column "{taken.name}" of its own. Rename that in the macro.')
        if not (bare and (around or slot.depth > 1 or (hidden and not slot.table))):
            return Owner(tuple(map(start_of, hidden)))
        advice = " If that table is the macro's, write the parameter after a dot in the macro."
    elif not bare or (macro.is_table and not around):
        return Owner()
    elif name := only_name(around):
        return Owner(tuple(map(start_of, bare)), name.sql(dialect))
    elif len(around) == 1 and _template_of(around[0].this, templates):
        return Owner(tuple(map(start_of, bare)), around[0].this.name)
    raise RefusedError(
        f'{uses}, where "{bare[0].name}" could be a column of several tables. Write it '
        f"with its table, as in t.{bare[0].name}.{advice}"
    )


def _template_of(node: exp.Expr | None, templates: Mapping[str, Template]) -> Template | None:
    return templates.get(node.name.casefold()) if isinstance(node, exp.Anonymous) else None


def _terms(argument: exp.Expr, templates: Mapping[str, Template]) -> Iterator[exp.Expr]:
    """Yield the parts of an argument that are computed from the caller's rows."""
    waiting = [argument]
    while waiting:
        yield (node := waiting.pop())
        if inner := _template_of(node, templates):
            used = {slot.parameter for slot in inner.slots.values() if slot.role == "expression"}
            waiting += (each for at, each in enumerate(node.expressions) if at in used)
        else:
            waiting += node.iter_expressions()


def _is_bare(node: exp.Expr) -> bool:
    is_column = isinstance(node, exp.Column) and not node.table and not node.is_star
    return is_column and not STAND_IN.fullmatch(node.name)


def _counts_rows(node: exp.Expr) -> bool:
    """An aggregate of a column belongs to the query of that column, wherever it is written."""
    is_total = isinstance(node, exp.AggFunc) and not node.find(exp.Column)
    return is_total or isinstance(node, exp.Window)
