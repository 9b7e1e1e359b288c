"""dbt's unit tests, as the `.test.yaml` files beside their models."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import yaml

from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.manifest import Fixture, UnitTest
from dagster_malloy.dbt_import.project import Note, Output, Table, Topic
from dagster_malloy_warehouses.syntax import select_from
from malloy_core.errors import DatabaseError
from malloy_core.project.sql_blocks import tables_in

Rows = list[dict[str, Any]]


class _UnfitError(Exception):
    """Its message says what a unit test does that ours cannot."""


def translate_unit_tests(context: Context, drafts: Mapping[str, Draft]) -> Output:
    """Write the unit tests of the models that have moved."""
    output, cases = Output(), defaultdict(list)
    for _, test in sorted(context.manifest.unit_tests.items()):
        id = next(iter(test.depends_on.nodes), "")
        if id in drafts and test.config.enabled is not False:
            table = context.tables[id]
            try:
                case = _case(context, test, table)
            except _UnfitError as error:
                output.notes.append(Note(Topic.LEFT_OUT, test.name, f"This unit test {error}."))
            else:
                cases[table.file.removesuffix(".sql") + ".test.yaml"].append(case)
    for file, own in cases.items():
        options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 1000}
        texts = (yaml.safe_dump([case], default_flow_style=None, **options) for case in own)
        output.files[file] = "\n".join(texts)
    return output


def _case(context: Context, test: UnitTest, table: Table) -> dict[str, Any]:
    overrides = {
        name: v for each in (test.overrides or {}).values() for name, v in (each or {}).items()
    }
    if overrides.pop("is_incremental", False):
        raise _UnfitError("is of an incremental run")
    if overrides:
        raise _UnfitError("overrides a macro or a variable")
    expected = _rows(context, table, test.expect)
    sql = table.node.compiled_code or ""
    words = set(re.findall(r"\w+", sql.casefold()))
    words |= {name.casefold() for row in expected for name in row}
    inputs = {}
    for fixture in test.given:
        other = context.input_named(table.node, fixture.input)
        if not other or (other.node.relation_name or "") not in sql:
            continue
        rows = _rows(context, other, fixture)
        # In dbt, a column that no row names is null. Here it would not exist.
        named = {name for row in rows for name in row}
        for column in other.columns or () if rows else ():
            if column.name not in named and words >= set(
                re.findall(r"\w+", column.name.casefold())
            ):
                rows[0][column.name] = None
        inputs[other.name if other.is_read_by_name else other.path] = rows
    case = {"name": test.name, "description": (test.description or "").strip(), "query": table.name}
    return {key: v for key, v in case.items() if v} | {"inputs": inputs, "expect": expected}


def _rows(context: Context, table: Table, fixture: Fixture) -> Rows:
    rows = _selected(context, fixture.rows) if isinstance(fixture.rows, str) else fixture.rows or []
    return [{table.column_named(k) or k: v for k, v in row.items()} for row in rows]


def _selected(context: Context, sql: str) -> Rows:
    """Return the rows of a fixture that is written in SQL."""
    if "{" in sql or tables_in(sql, context.connection) != ([], True):
        raise _UnfitError("has rows in SQL that is more than constants")
    select = select_from(sql)
    try:
        names = [column.name for column in context.adapter.describe_query(select)]
        rows = [dict(zip(names, row, strict=True)) for row in context.adapter.execute(select)]
    except DatabaseError:
        raise _UnfitError("has rows in SQL that fails") from None
    plain: Rows = json.loads(json.dumps(rows, default=str))
    return plain
