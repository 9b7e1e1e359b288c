"""A project's macros, each with the calls in its own body expanded."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter

from malloy_core.project.graph import edited
from malloy_core.project.macros.calls import TOO_LARGE, CallError, Calls, call_starts
from malloy_core.project.macros.definitions import Macro, read_macros
from malloy_core.project.macros.templates import (
    MAX_EXPANSION,
    STAND_IN,
    Template,
    template_of,
    with_stand_ins,
)
from malloy_core.project.macros.words import Sql, read_sql
from malloy_core.project.sql_blocks import dialects_for
from malloy_core.project.sql_headers import macro_names


def templates_in(files: Mapping[str, str]) -> dict[str, Template]:
    """Return the macros in some files' texts, by name in lower case, or raise their first fault."""
    macros: dict[str, Macro] = {}
    names = macro_names(files)
    for macro in (each for file in sorted(files) for each in read_macros(file, files[file], names)):
        if (first := macros.setdefault(macro.name.casefold(), macro)) is not macro:
            raise macro.error(f"is also defined at {first.place}. Rename one.")
    bodies = {name: _body(macro, macro.query, macros) for name, macro in macros.items()}
    called = {name: call_starts(body.words, macros).values() for name, body in bodies.items()}
    try:
        order = list(TopologicalSorter(called).static_order())
    except CycleError as error:
        cycle = [macros[name] for name in reversed(error.args[1])]
        path = " -> ".join(each.name for each in cycle)
        raise cycle[0].error(f"calls itself: {path}. Remove one of these calls.") from None
    templates: dict[str, Template] = {}
    for name in order:
        templates[name] = _template(macros[name], bodies[name], templates)
    return templates


def _template(macro: Macro, written: Sql, others: Mapping[str, Template]) -> Template:
    body = _body(macro, with_stand_ins(macro, written), others)
    try:
        return template_of(macro, _body(macro, edited(body.text, Calls(body, others).edits())))
    except CallError as error:
        said = STAND_IN.sub(lambda found: macro.parameters[int(found[1])], str(error))
        raise macro.error(f"cannot be expanded. {said}") from None


def _body(macro: Macro, query: str, macros: Collection[str] = ()) -> Sql:
    if len(query) > MAX_EXPANSION:
        raise macro.error(TOO_LARGE)
    body = read_sql(query, [macro.dialect, *dialects_for("")], macros)
    if body is None or body.tree is None:
        raise macro.error(
            "uses a parameter where none can stand. A parameter stands for an expression, a table, "
            "or a column after a dot."
        )
    return body
