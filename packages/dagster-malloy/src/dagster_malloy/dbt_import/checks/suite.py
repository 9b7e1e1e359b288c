"""Gives each of dbt's tests its form: a tag, a call of a macro, a contract or a file."""

import posixpath
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from dagster_malloy.dbt_import.asset_keys import dbt_key
from dagster_malloy.dbt_import.checks import structure
from dagster_malloy.dbt_import.checks.files import fails_for_any_row, only_warns, with_thresholds
from dagster_malloy.dbt_import.checks.interleaving import Interleaving
from dagster_malloy.dbt_import.checks.macros import Use, shared_macros, use_of
from dagster_malloy.dbt_import.checks.rules import Rule, check_name, rule_of
from dagster_malloy.dbt_import.context import Context, Draft
from dagster_malloy.dbt_import.manifest import Node, listed
from dagster_malloy.dbt_import.models import add_frozen
from dagster_malloy.dbt_import.names import Names, folder_of
from dagster_malloy.dbt_import.placement import Defaults
from dagster_malloy.dbt_import.project import Note, Output, Table, Topic
from dagster_malloy.dbt_import.references import translated
from dagster_malloy.dbt_import.tags import header
from dagster_malloy.engine.graph.keys import plain_name
from malloy_core.project.sql_blocks import tables_in

_MACROS = "tests/generic"
_MAX_NAME = 80


class Suite:
    """Adds tags to the drafts of models and sources, by `unique_id`, and writes other checks."""

    def __init__(self, context: Context, drafts: Mapping[str, Draft], defaults: Defaults) -> None:
        self._context, self._drafts, self._defaults = context, drafts, defaults
        self._output, self._file_names = Output(), Names()
        self._check_names: dict[str, Names] = defaultdict(Names)
        self._interleaving = Interleaving(context)
        self._held_back: dict[str, Table] = {}
        """By test, the model that it must be a check on, where the engine could not tell."""

    def translate(self) -> Output:
        context, tests = self._context, list(self._moving())
        structural = [test for test in tests if structure.reads_no_table(context, test)]
        rest = [test for test in tests if not structure.reads_no_table(context, test)]
        rules = self._rules([test for test in rest if self._can_be_a_tag(test)])
        # `severity` applies to all the tags of a model, so beside others a warning needs a file.
        failing = (test for test in rest if test.unique_id in rules and not only_warns(test))
        strict = {table.node.unique_id for table in map(self._subject, failing) if table}
        strict |= {id for id, draft in self._drafts.items() if draft.tags.keys() & _DECLARED}
        # A tag such as `unique` names its own checks, so those come first.
        for test in sorted(rest, key=lambda test: _is_assertion(rules.get(test.unique_id))):
            rule, subject = rules.get(test.unique_id), self._subject(test)
            fits = subject and not (only_warns(test) and subject.node.unique_id in strict)
            if not (rule and subject and fits and self._declare(subject, rule)):
                self._write(test)
            elif only_warns(test):
                self._drafts[subject.node.unique_id].tags["severity"] = "warn"
        self._as_contracts(structural)
        for id, table in self._interleaving.waits():
            self._drafts[id].add("deps", "/".join(dbt_key(table.node)))
        return self._output

    def _moving(self) -> Iterator[Node]:
        """Yield the tests of what has moved. dbt goes on running the others."""
        context = self._context
        for test in context.manifest.of_type("test"):
            inputs = [table.node.unique_id for table in context.inputs_of(test)]
            if not (self._drafts.keys() & inputs or (self._drafts and not inputs)):
                continue
            causes = map(context.tainted.get, [test.unique_id, *(c.id for c in test.extra_ctes)])
            if cause := next(filter(None, causes), None):
                self._note(Topic.LEFT_OUT, _safe_name(test), f"This test {cause}.")
            elif not (inputs or tables_in(test.compiled_code or "", context.connection)[0]):
                self._note(Topic.LEFT_OUT, test.name, "This test reads no table.")
            elif self._is_left_to_dbt(test):
                self._note(
                    Topic.DIFFERENT, _name(test), "It stays in dbt, which builds its last table."
                )
            else:
                if test.config.store_failures:
                    self._note(Topic.DIFFERENT, _name(test), "Its failing rows are not stored.")
                yield test

    def _is_left_to_dbt(self, test: Node) -> bool:
        makes_wait = len(self._context.inputs_of(test)) > 1 and not only_warns(test)
        if not (makes_wait and self._interleaving.dbt_reads_ours):
            return False
        if table := self._interleaving.place(test):
            self._held_back[test.unique_id] = table
        return table is None

    def _subject(self, test: Node) -> Table | None:
        """Return the table whose YAML file declares a generic test, if it has moved."""
        table = self._context.tested_by(test)
        return table if table and table.node.unique_id in self._drafts else None

    def _can_be_a_tag(self, test: Node) -> bool:
        """A snapshot's tags see only its current rows."""
        table, is_frozen = self._subject(test), self._context.reaches[test.unique_id].frozen_values
        is_plain = table and not (table.is_ephemeral or table.is_snapshot or is_frozen)
        is_plain = is_plain and table and (table.is_ours or table.columns is not None)
        is_on_subject = self._held_back.get(test.unique_id, table) is table
        return bool(is_plain and is_on_subject and fails_for_any_row(test))

    def _rules(self, tests: list[Node]) -> dict[str, Rule]:
        context, rules = self._context, dict[str, Rule]()
        never_null: dict[str, set[str]] = defaultdict(set)
        uses: dict[str, list[Use]] = defaultdict(list)
        for test in sorted(tests, key=lambda test: test.generic != "not_null"):
            table = self._subject(test)
            assert table is not None
            proved = never_null[table.node.unique_id]
            if rule := rule_of(context, test, table, proved):
                rules[test.unique_id] = rule
                proved |= {rule.value} if rule.tag == "not_null" and not only_warns(test) else set()
            elif table.is_ours and not context.reaches[test.unique_id].lists_columns:
                sql, _ = translated(context, test, test.compiled_code or "", parses=False)
                uses[test.generic].append(use_of(context, test, table, sql))
        names = Names()
        for generic, own in uses.items():
            for name, text, calls in shared_macros(context, generic, own, names):
                self._output.files[f"{_MACROS}/{name}.sql"] = f"-- #(dagster) macros\n{text}"
                for test in (use.test for use in own if use.test.unique_id in calls):
                    call = calls[test.unique_id]
                    rules[test.unique_id] = Rule("assert_empty", check_name(test), call)
        return rules

    def _declare(self, table: Table, rule: Rule) -> bool:
        """Add a rule to a model's tags, unless they have another for its column."""
        draft = self._drafts[table.node.unique_id]
        if not _is_assertion(rule):
            columns = rule.key or "_".join(listed(rule.value))
            self._check_names[table.name].take(f"{rule.tag}_{plain_name(columns)}")
        if rule.key is None:
            draft.add(rule.tag, rule.value)
            return True
        entries, key = draft.tags.setdefault(rule.tag, {}), rule.key
        if _is_assertion(rule):
            key = self._check_names[table.name].take(key)
        return bool(entries.setdefault(key, rule.value) == rule.value)

    def _write(self, test: Node) -> None:
        context, subject = self._context, self._subject(test)
        sql, reads = translated(context, test, test.compiled_code or "")
        draft = Draft(self._file_names.take(_name(test)), sql, {"check": True, **reads})
        # A check that reads several tables blocks the last of them, whichever it names.
        reads_one = len(test.depends_on.nodes) == 1
        if reads_one and subject and subject.is_ours and not subject.is_ephemeral:
            draft.tags["check"] = subject.name
        if held := self._held_back.get(test.unique_id):
            draft.tags["check"] = held.name
        add_frozen(context, test, draft)
        folder = folder_of(context.manifest, test)
        owner = subject or context.tables.get(test.attached_node or "")
        folder = posixpath.join(folder, owner.name) if owner else folder
        for each in with_thresholds(context, test, draft):
            each.finish(context)
            file = posixpath.join(folder, f"{each.name}.sql")
            connection = {"connection": context.connection}
            tags = each.tags | self._defaults.differing(file, connection)
            self._output.files[file] = f"{header(test.description, tags)}{each.sql}\n"
            self._output.notes.extend(each.notes)

    def _as_contracts(self, tests: list[Node]) -> None:
        failing = structure.failing(self._context, tests)
        for test in tests:
            table = self._subject(test)
            if test.unique_id in failing:
                text = "This test of a table's columns fails in dbt. It fails until you remove it."
                self._note(Topic.DIFFERENT, _name(test), text)
                self._write_failure(test)
            elif table and table.is_read_by_name and table.columns and not only_warns(test):
                contract = {column.name: column.type for column in table.columns}
                self._drafts[table.node.unique_id].tags.setdefault("columns", contract)
                self._note(Topic.DIFFERENT, table.name, _CONTRACT.format(test.generic))
            else:
                self._note(Topic.LEFT_OUT, _name(test), "This test is of a table's columns.")

    def _write_failure(self, test: Node) -> None:
        """A check belongs to a table that it reads, so this one counts the rows of its own."""
        table = self._subject(test) or self._context.inputs_of(test)[0]
        counted = f"(select count(*) as tested_rows from {table.node.relation_name}) as tested"
        sql = (
            f"select failures.*\nfrom {counted}\ncross join (\n{test.compiled_code}\n) as failures"
        )
        self._write(replace(test, compiled_code=sql))

    def _note(self, topic: Topic, subject: str, text: str) -> None:
        self._output.notes.append(Note(topic, subject, text))


_DECLARED = {"unique", "not_null", "assert", "references"}
_CONTRACT = "The tag `columns`, a contract on all its columns, replaces its `{}` tests."


def _is_assertion(rule: Rule | None) -> bool:
    return bool(rule and rule.tag.startswith("assert"))


def _name(test: Node) -> str:
    """dbt names a generic test after all its arguments."""
    name = plain_name(test.name)
    return name if len(name) <= _MAX_NAME else _safe_name(test)[:_MAX_NAME]


def _safe_name(test: Node) -> str:
    """Return a name with no argument in it."""
    owner = (test.attached_node or "").rpartition(".")[2]
    parts = (test.generic, owner, test.column_name) if test.test_metadata else (test.name,)
    return plain_name("_".join(filter(None, parts)))
