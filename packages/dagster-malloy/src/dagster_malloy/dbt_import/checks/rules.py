"""The generic tests that one of our tags checks in the same way."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from sqlglot import exp

from dagster_malloy.dbt_import.columns import one_or_several
from dagster_malloy.dbt_import.context import Context
from dagster_malloy.dbt_import.jinja import texts_in
from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.project import Table
from dagster_malloy.engine.graph.keys import plain_name
from malloy_core.project.sql_blocks import parse

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_DBT_UTILS = ("expression_is_true", "accepted_range", "not_accepted_values", "not_empty_string")
_PACKAGES = {
    **dict.fromkeys(("unique", "not_null", "accepted_values", "relationships"), "dbt"),
    **dict.fromkeys(("unique_combination_of_columns", *_DBT_UTILS), "dbt_utils"),
}


class Rule(NamedTuple):
    """An entry of a tag. In a list such as `not_null`, it has no key."""

    tag: str
    key: str | None
    value: Any


def rule_of(context: Context, test: Node, table: Table, never_null: set[str]) -> Rule | None:
    """Return the tag that fails for the same data as a test, if there is one."""
    if not (generic := test.test_metadata) or not (package := _PACKAGES.get(generic.name)):
        return None
    owners = context.manifest.metadata.project_name, test.package_name
    names = f"test_{generic.name}", f"default__test_{generic.name}"
    own = {f"macro.{owner}.{name}" for owner in owners for name in names}
    if generic.namespace not in (None, package) or own & context.manifest.macros.keys():
        return None  # The project has a test of its own under that name.
    given = {name: value for name, value in generic.kwargs.items() if name != "model"}
    if any("{" in text or re.match(r"\s*var\(", text) for text in texts_in(given)):
        return None  # Only the compiled SQL has the value.
    column = table.column_named(given.get("column_name") or "")
    if not test.config.where:
        if generic.name == "unique_combination_of_columns":
            # It takes two nulls for a duplicate, and `unique` does not.
            columns = table.columns_named(given.get("combination_of_columns"))
            is_same = columns and never_null.issuperset(columns)
            return Rule("unique", None, one_or_several(columns)) if columns and is_same else None
        if column and (rule := _column_rule(context, test, table, column, given)):
            return rule
    write = _CONDITIONS.get(generic.name)
    if not (condition := write and write(given.get("column_name") or "", given)):
        return None
    if test.config.where:
        condition = f"not ({test.config.where}) or ({condition})"
    if not _is_of_one_row(context, condition):
        return None
    return Rule("assert", check_name(test), condition.strip())


def check_name(test: Node) -> str:
    """Return the name that a generic test was given, or else a shorter one than dbt makes up."""
    generic, column = test.generic, (test.column_name or "").strip('"`')
    if f"{generic}_" not in test.name:
        return plain_name(test.name)
    return plain_name("_".join(filter(None, (generic, column, test.config.where and "where"))))


def _column_rule(
    context: Context, test: Node, table: Table, column: str, given: dict[str, Any]
) -> Rule | None:
    name, family = test.generic, _family(context, table, column)
    if name in ("unique", "not_null"):
        return Rule(name, None, column)
    if name == "accepted_values" and isinstance(values := given.get("values"), list) and values:
        texts = list(map(str, values))
        fits = {
            "text": given.get("quote", True) and not re.search(r"['\\]", "".join(texts)),
            "number": all(map(_NUMBER.fullmatch, texts)),
            "boolean": {text.lower() for text in texts} <= {"true", "false"},
        }
        texts = [text.lower() for text in texts] if family == "boolean" else texts
        return Rule(name, column, texts) if fits.get(family or "") else None
    if name == "accepted_range" and family == "number" and given.get("inclusive", True):
        ends = [given.get("min_value"), given.get("max_value")]
        texts = [str(end) for end in ends if end is not None]
        if texts and all(map(_NUMBER.fullmatch, texts)) and texts == sorted(texts, key=float):
            return Rule("between", column, ends)
    if name == "relationships":
        others = [each for each in context.inputs_of(test) if each is not table] or [table]
        other, field = others[0], others[0].column_named(given.get("field"))
        if field and other.is_read_by_name and not other.is_ephemeral:
            return Rule("references", column, f"{other.name}.{field}") if table.is_ours else None
    return None


def _family(context: Context, table: Table, name: str) -> str | None:
    if table.columns is None:
        return "text"  # A value is read as its column's type, whatever that turns out to be.
    column = context.adapter.column_in(table.columns, name)
    return context.adapter.family(column) if column else None


def _is_of_one_row(context: Context, condition: str) -> bool:
    query = parse(f"SELECT {condition}", context.dialect)
    terms = query.selects if query and "--" not in condition else []
    return len(terms) == 1 and not terms[0].find(exp.AggFunc, exp.Window, exp.Query)


def _listed(given: dict[str, Any]) -> str:
    quote = "'" if given.get("quote", True) else ""
    return ", ".join(f"{quote}{value}{quote}" for value in given.get("values") or ())


def _range(column: str, given: dict[str, Any]) -> str:
    equal = "=" if given.get("inclusive", True) else ""
    ends = {">": given.get("min_value"), "<": given.get("max_value")}
    return " and ".join(f"{column} {s}{equal} {end}" for s, end in ends.items() if end is not None)


_CONDITIONS: dict[str, Callable[[str, dict[str, Any]], str]] = {
    "not_null": lambda column, _: f"{column} is not null",
    "accepted_values": lambda column, given: f"{column} in ({_listed(given)})",
    "not_accepted_values": lambda column, given: f"{column} not in ({_listed(given)})",
    "accepted_range": _range,
    "expression_is_true": lambda column, given: f"{column} {given.get('expression')}",
    "not_empty_string": lambda column, given: (
        f"trim({column}) <> ''" if given.get("trim_whitespace", True) else f"{column} <> ''"
    ),
}
"""What must hold for each row. As in dbt, a row passes where that is null."""
