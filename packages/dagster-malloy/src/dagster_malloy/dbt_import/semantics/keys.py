"""What dbt's tests and constraints assert of a table: its keys, and the rows that it refers to."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from dagster_malloy.dbt_import.checks.files import fails_for_any_row, only_warns
from dagster_malloy.dbt_import.manifest import Node
from dagster_malloy.dbt_import.project import DbtProject, Note, Topic

_KEY_TESTS = {("dbt", "unique"), ("dbt_utils", "unique_combination_of_columns")}
_REFERENCE_TESTS = {("dbt", "relationships"), ("dbt_utils", "relationships_where")}


@dataclass(frozen=True)
class Reference:
    columns: tuple[str, ...]
    parent: str
    """Its `unique_id`."""
    parent_columns: tuple[str, ...]


@dataclass
class Asserted:
    """The facts about one table. Columns are spelt as in dbt's YAML."""

    keys: list[tuple[str, ...]] = field(default_factory=list)
    """A declared primary key comes first."""
    not_null: set[str] = field(default_factory=set)
    references: list[Reference] = field(default_factory=list)


def _is_strict(test: Node) -> bool:
    """Tell whether a test fails for any one row of the table that breaks it."""
    is_partial = test.config.where or test.arguments.get("from_condition", "1=1") != "1=1"
    return fails_for_any_row(test) and not (is_partial or only_warns(test))


def asserted_by(project: DbtProject) -> tuple[dict[str, Asserted], list[Note]]:
    """Return the facts by table, and the tests that are too weak to give a key or a join."""
    facts: dict[str, Asserted] = defaultdict(Asserted)
    relations = {_relation(t.node.relation_name): id for id, t in project.tables.items() if t.path}
    for id, table in project.tables.items():
        # Without a contract, dbt does nothing with a constraint.
        if table.node.config.contract and table.node.config.contract.enforced:
            _read_constraints(table.node, facts[id], relations)
    weak = []
    for test in project.manifest.of_type("test"):
        if tested := project.tested_by(test):
            subject = tested.node.unique_id
            if _is_strict(test):
                _read_test(test, subject, facts[subject])
            elif test.attached_node:
                _read_test(test, subject, missed := Asserted())
                weak.append((test.name, facts[subject], missed))
    why = (
        "The test lets some rows through, by its `where`, severity or threshold, so Malloy is "
        "told of no key or join."
    )
    notes = [
        Note(Topic.METRICS, name, why)
        for name, known, missed in weak
        if {*missed.keys, *missed.references} - {*known.keys, *known.references}
    ]
    return facts, notes


def _read_test(test: Node, subject: str, facts: Asserted) -> None:
    namespace = test.test_metadata and test.test_metadata.namespace
    kind = (namespace or "dbt", test.generic)
    column = str(test.arguments.get("column_name") or test.column_name or "")
    if kind in _KEY_TESTS:
        columns = test.arguments.get("combination_of_columns")
        facts.keys.append(tuple(map(str, columns)) if isinstance(columns, list) else (column,))
    elif kind in _REFERENCE_TESTS:
        parent = next((id for id in test.depends_on.nodes if id != subject), subject)
        facts.references.append(Reference((column,), parent, (str(test.arguments.get("field")),)))
    elif kind == ("dbt", "not_null"):
        facts.not_null.add(column)


def _read_constraints(node: Node, facts: Asserted, relations: dict[str, str]) -> None:
    declared = [(tuple(each.columns or ()), each) for each in node.constraints]
    declared += [((c.in_sql,), each) for c in node.columns.values() for each in c.constraints]
    for columns, constraint in declared:
        if constraint.type in ("primary_key", "not_null"):
            facts.not_null.update(columns)
        if constraint.type in ("primary_key", "unique") and columns:
            facts.keys.insert(0 if constraint.type == "primary_key" else len(facts.keys), columns)
        if constraint.type == "foreign_key":
            # Compiling turns a `ref` in `to` into a table. dbt 1.8 has only `TABLE (COLUMNS)`.
            table, _, listed = (constraint.expression or "").partition("(")
            parent = relations.get(_relation(constraint.to or table), "")
            theirs = constraint.to_columns or listed.partition(")")[0].split(",")
            facts.references.append(Reference(columns, parent, tuple(theirs)))


def _relation(name: str | None) -> str:
    """Return a table's schema and name, however they are quoted."""
    return ".".join(re.sub(r'["`\s]', "", name or "").casefold().split(".")[-2:])
