"""Lists all that uses a column, directly or further down, and how. It needs no built table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from msgspec import Struct

from dagster_malloy.engine.building.dry_run import stand_ins
from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.building.wanted import build_of
from dagster_malloy.engine.column_uses import (
    Reference,
    owner_key,
    reference,
    through,
    uses_of,
)
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.impact.subjects import find_subject, same_table
from dagster_malloy.engine.lineage import Table
from dagster_malloy.engine.models import Check, Key, key_text
from dagster_malloy.engine.rules import Condition, JoinOne, NoRows, PrimaryKey, References, Unique
from dagster_malloy.engine.targets import Foreseen
from malloy_core.compile.uses import How, Use, Uses
from malloy_core.errors import MalloyError
from malloy_core.project.graph import Node, in_order
from malloy_core.project.manifest import Options


class Impact(NamedTuple):
    asset: str
    """An asset's key, or for a check `KEY:NAME`."""
    column: str | None
    """The column, measure, join or view. None if it is the rows as a whole."""
    use: How
    note: str = ""


class _Definition(Struct):
    """A definition, and what of the graph it uses."""

    context: Context
    node: Node
    fields: dict[str, list[Reference]]
    rows: list[Reference]
    named: list[Reference]
    columns: Mapping[str, str]
    fault: str

    @property
    def references(self) -> Iterator[Reference]:
        for references in (*self.fields.values(), self.rows, self.named):
            yield from references


def find_impact(
    contexts: Sequence[Context], foreseen: dict[Key, Foreseen], subject: str
) -> list[Impact]:
    """Return the uses of `TABLE.COLUMN` or `SOURCE.FIELD`, upstream first.

    `contexts` are those of all the loads, and read the tables that this adds to `foreseen`.
    """
    definitions = _compile_all(contexts, foreseen)
    tracer = _Tracer(contexts[0], definitions, find_subject(contexts, subject))

    def read(key: Key) -> Iterator[Key]:
        owners = (each.owner for each in definitions[key].references)
        return (owner for owner in owners if owner in definitions)

    checks = [(context, check) for context in contexts for check in context.graph.checks]
    queries = ((c, check) for c, check in checks if isinstance(check.rule, NoRows | None))
    of_checks = {owner_key(context.graph, check.nodes[-1]) for context, check in queries}
    found = [
        impact
        for key in in_order(definitions, read)
        for impact in tracer.of_definition(key)
        if key not in of_checks
    ]
    found += (impact for context, check in checks for impact in tracer.of_check(context, check))
    return list(dict.fromkeys(found))


def _compile_all(
    contexts: Sequence[Context], foreseen: dict[Key, Foreseen]
) -> dict[Key, _Definition]:
    builders = {key: context for context in contexts for key in context.graph.own}

    def needs(key: Key) -> Iterable[Key]:
        return filter(builders.__contains__, builders[key].resolver.inputs.reads(key))

    for key in in_order(builders, needs):
        context = builders[key]
        model = context.graph.own[key]
        with suppress(MalloyError):  # Compiling it for its uses meets the same fault.
            if model.target:
                query = context.query(model.node, givens=context.runner.any_partition(model))
                build = build_of(context, model, query, strategy_of(model))
                foreseen[key] = Foreseen(stand_ins(context.resolver.adapter_of(model), build).table)
    found = {}
    for context in contexts:
        graph = context.graph
        own = (node for node in graph.project.nodes() if graph.project.scope.selects(node.file))
        for node in (*own, *(each for check in graph.checks for each in check.nodes)):
            is_used = node.definition.kind not in ("given", "type", "notebook")
            if is_used and (key := owner_key(graph, node)) not in found:
                found[key] = _compiled(context, node)
    return found


def _compiled(context: Context, node: Node) -> _Definition:
    def references(uses: Iterable[Use]) -> list[Reference]:
        return [each for use in uses for each in _with_hidden(context, reference(context, use))]

    try:
        uses, fault = uses_of(context, node), ""
    except MalloyError as error:
        below = [each for each in node.closure() if each is not node]
        tables = (read for each in (node, *below) for read in each.definition.tables)
        reads = [Use("unknown", read.path, read.connection) for read in tables]
        reads += (Use("unknown", "", "", each.id) for each in below)
        uses, fault = Uses({"*": tuple(reads)}, tuple(reads)), str(error).partition("\n")[0]
    fields = {name: references(used) for name, used in uses.fields.items()}
    rows, named = references(uses.rows), references(uses.named)
    return _Definition(context, node, fields, rows, named, uses.columns, fault)


def _with_hidden(context: Context, found: Reference) -> Iterator[Reference]:
    """Only the database knows what some names mean, and its views may use any column beneath."""
    table, inputs = found.owner, context.resolver.inputs
    if not isinstance(table, Table) or table.name.file:
        yield found
        return
    reads = inputs.behind(table)
    direct = [found._replace(owner=read.builder.key) for read in reads if read.is_direct]
    yield from direct or [found]
    if not direct and found.how == "rows":
        beneath = (context.graph.lineage.table(table.connection, p) for p in inputs.beneath(table))
        yield from (Reference("unknown", each, "") for each in beneath)
        yield from (Reference("unknown", read.builder.key, "") for read in reads)


class _Tracer:
    """Takes the definitions upstream first, and notes what each stored one passes on."""

    def __init__(
        self,
        context: Context,
        definitions: Mapping[Key, _Definition],
        subject: set[tuple[Key | Table, str]],
    ) -> None:
        self._definitions, self._subject = definitions, subject
        self._affected: dict[Key | Table, dict[str, set[How]]] = {}
        """By column in lower case, how each depends on the subject. The rows are under ""."""
        owners = {each.owner for found in definitions.values() for each in found.references}
        for owner, column in subject:
            tables = (each for each in owners if isinstance(each, Table))
            same = (t for t in tables if isinstance(owner, Table) and same_table(context, t, owner))
            for each in (owner, *same):
                self._affected.setdefault(each, {})[column] = {"value"}

    def of_definition(self, key: Key) -> list[Impact]:
        found = self._definitions[key]
        graph, node = found.context.graph, found.node
        model = graph.by_node.get(node.id)
        last = graph.project.modules[node.file].nodes[-1]
        is_cell = (node.definition.kind, last.definition.kind) == ("run", "notebook")
        shown = graph.by_node.get(last.id) if is_cell else model
        label = shown.label if shown else f"{node.file}:{node.title}"
        rows = self._hows(found.rows)
        fields = {name: self._field(key, name) for name in found.fields}
        if model and model.target:
            passed = self._affected.setdefault(key, {})
            for name, hows in (*fields.items(), ("", rows)):
                if hows:
                    passed.setdefault(found.columns.get(name, name).casefold(), set()).update(hows)
        impacts = self._listed(label, found, fields, rows)
        for tag, how, name in _tagged(node.definition.options):
            for inner in self._field(key, name, itself=True):
                impacts.append(Impact(label, name, through(how, inner), f"the tag {tag}"))
        return impacts

    def of_check(self, context: Context, check: Check) -> list[Impact]:
        label, rule = f"{key_text(check.key)}:{check.name}", check.rule
        node = check.nodes[-1] if isinstance(rule, NoRows) else check.node
        found = self._definitions[key := owner_key(context.graph, node)]
        if rule is None or isinstance(rule, NoRows):
            fields = {name: self._field(key, name) for name in found.fields}
            own = [each for each in found.rows if each.how != "rows"]
            return self._listed(label, found, fields, self._hows(own))
        if isinstance(rule, JoinOne):
            joins = found.fields.get(rule.join) or [e for e in found.rows if e.how == "join"]
            return [Impact(label, rule.join, how) for how in self._hows(joins)]
        how: How = "grouping" if isinstance(rule, Unique | PrimaryKey) else "value"
        names = rule.columns
        if isinstance(rule, Condition):
            how, names = "filter", tuple(rule.names.values())
        columns = [(key, name) for name in names]
        if isinstance(rule, References) and check.referenced:
            how = "join"
            columns.append((owner_key(context.graph, check.referenced), rule.owner_column))
        return [
            Impact(label, name, through(how, inner))
            for owner, name in columns
            for inner in self._field(owner, name, itself=True)
        ]

    def _listed(
        self,
        label: str,
        found: _Definition,
        fields: Mapping[str, Mapping[How, str]],
        rows: Mapping[How, str],
    ) -> list[Impact]:
        if "unknown" in rows:
            rows = {**rows, "unknown": found.fault or rows["unknown"] or "SQL that cannot be read"}
        impacts = [
            Impact(label, name, how, note)
            for name, hows in (*fields.items(), (None, rows))
            for how, note in hows.items()
            if not (name and how == "unknown" and how in rows)
        ]
        named = self._hows(found.named) if not impacts else {}
        return impacts + [Impact(label, None, how, "it only names the column") for how in named]

    def _field(self, key: Key, name: str, itself: bool = False) -> dict[How, str]:
        """With `itself`, the subject counts as a use of the subject."""
        fields, name = self._definitions[key].fields, name.casefold()
        used = chain.from_iterable(fields[own] for own in fields if own.casefold() in (name, "*"))
        hows = self._hows(
            each for each in used if (each.owner, each.column.casefold()) != (key, name)
        )
        if itself and (key, name) in self._subject:
            hows["value"] = ""
        return hows

    def _hows(self, references: Iterable[Reference]) -> dict[How, str]:
        """Return how these depend on the subject, each with the column that it comes through."""
        found: dict[How, str] = {}
        for how, owner, column in references:
            affected, column = self._affected.get(owner, {}), column.casefold()
            if how == "unknown":
                inner: set[How] = {how} if affected or not owner else set()
            elif how == "count":
                inner = set()
            else:
                inner = affected.get(column, set()) | affected.get("*", set())
            note = ""
            if (
                inner
                and owner
                and not (isinstance(owner, Table) or (owner, column) in self._subject)
            ):
                note = f"through {key_text(owner)}.{column}".removesuffix(".")
            for each in sorted(inner):
                if not note or through(how, each) not in found:
                    found[through(how, each)] = note
        return found


def _tagged(tags: Options) -> Iterator[tuple[str, How, str]]:
    """Yield each tag that names a column, other than a check's, with how it uses the column."""
    named: dict[tuple[str, How], Iterable[str | None]] = {
        ("watermark", "filter"): [tags.watermark],
        ("partition_by", "filter"): tags.partition_by.values(),
        ("merge_key", "join"): tags.merge_key,
        ("updated_at", "value"): [tags.updated_at],
        ("track", "value"): tags.track,
        ("ignore", "value"): tags.ignore,
        ("cluster_by", "value"): tags.cluster_by,
        ("indexes", "value"): (name for index in tags.indexes for name in index),
        ("columns", "value"): tags.columns,
        ("column_types", "value"): tags.column_types,
    }
    for (tag, how), names in named.items():
        yield from ((tag, how, name) for name in names if name)
