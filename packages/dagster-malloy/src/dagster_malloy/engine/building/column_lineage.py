"""Follows a model's columns and rows through the stored models beneath it, to the raw columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from dagster_malloy.engine.column_uses import Reference, reference, through, uses_of
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.lineage import Table
from dagster_malloy.engine.models import Key, Model, ModelGraph, key_text
from dagster_malloy.engine.results import ModelResult
from malloy_core.compile.types import Field, Origin
from malloy_core.compile.uses import How, Use, Uses
from malloy_core.project.graph import in_order
from malloy_core.redaction import redact

RawColumn = tuple[How, str, str]
"""How a column is used, the key of its asset, and its name."""
ColumnRef = tuple[Key, str]
"""A column of an asset."""
ColumnSources = Mapping[str, Sequence[ColumnRef]]
_Direct = dict[str, list[Reference]]


def with_lineage(context: Context, result: ModelResult) -> ModelResult:
    """Add to a result where its columns come from."""
    model, fields = result.model, result.fields
    direct = _direct(context, model, fields)
    result = replace(result, direct_columns=_direct_sources(context, model, fields, direct))
    if model.role == "source":
        return result
    return replace(result, raw_columns=_raw_sources(context, model, fields, direct))


def _direct_sources(
    context: Context, model: Model, fields: Sequence[Field], direct: _Direct
) -> ColumnSources:
    """Return the columns of tables and stored queries that each field is computed from."""

    def columns(name: str) -> Iterator[ColumnRef]:
        for _, owner, column in direct.get(name, ()):
            if not column:
                continue
            if isinstance(owner, Table):
                yield context.graph.table_key(_redacted(context.graph, owner)), column
            elif _stored(context, owner) and owner != model.key:
                yield owner, column

    return {f.name: found for f in fields if (found := list(dict.fromkeys(columns(f.name))))}


def _raw_sources(
    context: Context, model: Model, fields: Sequence[Field], own: _Direct
) -> Mapping[str, Sequence[RawColumn]]:
    """Return the columns, of seeds and of tables that no model builds, behind each of a model's.

    Under the empty name are those that decide its rows.
    """
    graph = context.graph
    known = context.findings.once(_raw_sources, dict[Key, dict[str, set[RawColumn]]])
    direct, stored = {model.key: own}, partial(_stored, context)

    def unknown_inputs(key: Key) -> list[Key]:
        if key not in direct:
            direct[key] = _direct(context, graph.models[key])
        owners = {each.owner for each in chain(*direct[key].values())}
        inputs = filter(None, map(stored, owners))
        return [each.key for each in inputs if not (each.key in known or each.tags.into)]

    def raw(reader: Model, how: How, owner: Key | Table, column: str) -> Iterable[RawColumn]:
        if isinstance(owner, Table):
            table = _redacted(graph, owner)
            file = reader.tags.into and table.name.file
            return [(how, file or key_text(graph.table_key(table)), column)]
        if not (upstream := stored(owner)) or upstream.key == reader.key:
            return ()
        if upstream.tags.into or how == "count":
            return [(how, upstream.label, column)]
        below = known.get(owner, {}).get(column.casefold(), ())
        return [(h if h == "count" else through(how, h), asset, name) for h, asset, name in below]

    for key in in_order([model.key], unknown_inputs):
        found = {
            name.casefold(): {x for each in used for x in raw(graph.models[key], *each)}
            for name, used in direct[key].items()
        }
        if stored(key):
            known[key] = found
    names = (*(field.name for field in fields), "")
    return {name: sorted(found.get(name.casefold(), ())) for name in names}


def _stored(context: Context, owner: Key | Table) -> Model | None:
    found = None if isinstance(owner, Table) else context.graph.models.get(owner)
    return found if found and context.resolver.is_stored(found) else None


def _redacted(graph: ModelGraph, table: Table) -> Table:
    return graph.lineage.table(table.connection, redact(table.path))


def _direct(context: Context, model: Model, fields: Sequence[Field] | None = None) -> _Direct:
    def as_use(origin: Origin) -> Use:
        return Use("value", origin.table, origin.connection, origin.definition, origin.column)

    # The database must be left for malloy-cli to open, and a source need not be compiled twice.
    if context.runner.uses_cli(model.node) or (model.role == "source" and fields):
        fields = context.any_partition(model).fields if fields is None else fields
        uses = Uses({field.name: tuple(map(as_use, field.origins)) for field in fields})
    else:
        uses = uses_of(context, model.node)
    return {
        uses.columns.get(name, name): [reference(context, use) for use in used]
        for name, used in (*uses.fields.items(), ("", uses.rows))
    }
