"""Works out what a table would be built from now: its code, its settings and its inputs."""

import glob
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.models import Key, Model
from dagster_malloy.engine.querying.runner import QueryRunner
from dagster_malloy.engine.targets import Resolver, StoredTables
from dagster_malloy.engine.versions import format_2
from dagster_malloy_warehouses.build.code import Code
from dagster_malloy_warehouses.build.mark import Mark
from dagster_malloy_warehouses.build.migrations import Format2Code
from dagster_malloy_warehouses.build.recipe import MAX_INPUTS, InputVersion, Recipe, bounded
from dagster_malloy_warehouses.build.strategies import View
from dagster_malloy_warehouses.relations import Target
from malloy_core.cache import compiler_stamp, digest
from malloy_core.compile.files.file_contents import content_hash
from malloy_core.compile.givens import Givens
from malloy_core.compile.types import CompiledQuery, FileInput, TableInput
from malloy_core.errors import MalloyError

_SHAPING_TAGS = (
    *("partition_by", "local_time", "refresh", "watermark", "merge_key"),
    *("ignore", "valid_from", "valid_to", "updated_at", "track", "column_types"),
    *("into", "cluster_by", "indexes", "grants", "transient", "columns"),
)


class MarkedInput(NamedTuple):
    """A table or view of ours that a query reads."""

    name: str
    place: tuple[str, str]
    mark: Mark
    read: ModelRead | None
    """None if only its mark shows that it is ours, since `select` leaves its file out."""

    @property
    def version(self) -> InputVersion:
        mark = self.mark
        malloy = digest(mark.recipe.all_malloy, mark.mixed)[:8] if mark.recipe else ""
        hashes = digest(mark.code)[:8], digest(mark.revision)[:6], malloy
        return InputVersion(self.name[:40], _short(self.place), *hashes)


def compile_stored(resolver: Resolver, runner: QueryRunner, model: Model) -> CompiledQuery:
    """Compile a model only to compare it with a mark, so that no read has to be redirected."""
    return runner.query(model.node, StoredTables(resolver), runner.any_partition(model)).query


def current_code(
    resolver: Resolver, runner: QueryRunner, model: Model
) -> tuple[CompiledQuery, Code]:
    """Compile a model, and return its query and its code."""
    query = compile_stored(resolver, runner, model)
    return query, code_of(resolver, model, query, runner.givens)


def view_query(
    resolver: Resolver, runner: QueryRunner, view: Model, mark: Mark
) -> CompiledQuery | None:
    """Return the query of one of our views, if that is what the database runs for it."""
    if view.role != "view" or mark.strategy != View.name:
        return None
    query, code = current_code(resolver, runner, view)
    return None if code.difference(mark) or any(rebound_reads(resolver, query, mark)) else query


def rebound_reads(
    resolver: Resolver, query: CompiledQuery, mark: Mark
) -> Iterator[tuple[ModelRead, bool]]:
    """Yield a view's reads that would get another table now, and if it reads the environment's.

    A view goes on reading the tables that it was built on, which may have other code by now.
    """
    places = mark.recipe.from_environment if mark.recipe else ()
    for read in resolver.inputs.named_in(query.reads) if mark.strategy == View.name else ():
        is_there = _short(_place(resolver, read)) in places
        if resolver.choice_of(read).in_environment != is_there:
            yield read, is_there


def code_of(resolver: Resolver, model: Model, query: CompiledQuery, givens: Givens) -> Code:
    """Return the code of a table that is built now, from the tables as they are."""
    node = model.node
    values = {name: givens.values[name] for name in sorted(node.givens() & givens.values.keys())}
    tags, seeds = table_settings(model), _file_hashes(query) if model.tags.into else []
    own = Recipe(
        sql=query.fingerprint,
        unamended=query.unamended,
        malloy=digest(node.version, repr(values), [field.name for field in query.fields])[:12],
        compiler=compiler_stamp()[:6],
        settings=digest(tags, seeds)[:8],
    )
    unselected = list(unselected_inputs(resolver, query))
    inputs = _Inputs(resolver).of(model, resolver.inputs.of(node, query), unselected)
    if model.role == "view":
        there = (
            each for each in inputs if each.read and resolver.choice_of(each.read).in_environment
        )
        own = replace(own, from_environment=tuple(_short(each.place) for each in there))
    reads = {each.read: each.mark for each in inputs if each.read}
    others = [each.mark for each in unselected]
    code = _with_inputs(own, inputs, format_2.code_of(resolver, query, tags, seeds, reads, others))
    # An environment's copy of an unedited table must pass for production's.
    return code.continuing(resolver.mark_at(model, model.target)) if resolver.environment else code


def _place(resolver: Resolver, read: ModelRead) -> tuple[str, str]:
    """Return the schema and name that the table of a read has in production."""
    target = resolver.production(read.builder) or read.builder.target
    assert target is not None
    return resolver.connections.adapter(read.connection).table_key(target)


def _short(place: tuple[str, str]) -> str:
    return digest(place)[:6]


def _with_inputs(own: Recipe, inputs: list[MarkedInput], before: Format2Code) -> Code:
    recipe = replace(own, inputs=bounded(each.version for each in inputs))
    fingerprint = digest(own.sql, [each.mark.code for each in inputs])[:16]
    revision = digest(own.sql, own.settings, [each.mark.revision for each in inputs])[:12]
    old = next(before.fingerprints())
    return Code(recipe, fingerprint, revision, before, None if old == fingerprint else old)


class _Inputs:
    """The versions of the rows that readers get now."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._views: dict[Key, Mark] = {}

    def of(
        self, reader: Model, reads: Iterable[ModelRead], others: Iterable[MarkedInput] = ()
    ) -> list[MarkedInput]:
        """Return the marked tables among some reads, each once and in a fixed order."""
        resolver, found = self._resolver, {each.place: each for each in others}
        for read in reads:
            builder = read.builder
            # Such a reader gets the old rows, and a version of them would change in every run.
            if not read.is_direct and resolver.inputs.waits_for(builder, reader):
                continue
            # A mark with no fingerprint says nothing of the code.
            if (mark := resolver.mark_of(read)) and mark.fingerprint:
                place, mark = _place(resolver, read), self._as_read(builder, mark)
                found[place] = MarkedInput(builder.node.title, place, mark, read)
        return sorted(found.values(), key=lambda each: each[:2])

    def _as_read(self, model: Model, mark: Mark) -> Mark:
        """A view's rows follow the code beneath it, though the view is not built again."""
        resolver = self._resolver
        if model.role != "view" or model.key not in resolver.graph.models:
            return mark
        if model.key not in self._views:
            possible = self.of(model, resolver.inputs.possible(resolver.graph.models[model.key]))
            if mark.recipe:
                # It goes on reading the old table of an input that has moved.
                places = {each.place for each in mark.recipe.inputs}
                inputs = [each for each in possible if _short(each.place) in places]
                inputs = possible if len(places) >= MAX_INPUTS else inputs  # Not all are listed.
                code = _with_inputs(mark.recipe, inputs, Format2Code()).continuing(mark)
                self._views[model.key] = code.stamped(mark)
            else:
                beneath = {each.read.builder.key: each.mark for each in possible if each.read}
                self._views[model.key] = format_2.view_as_read(resolver, model, mark, beneath)
        return self._views[model.key]


def unselected_inputs(resolver: Resolver, query: CompiledQuery) -> Iterator[MarkedInput]:
    """Yield the inputs from this load's folder whose files `select` or `exclude` leaves out."""
    scope, connections = resolver.graph.project.scope, resolver.connections
    for read in query.reads if scope.select or scope.exclude else ():
        if not isinstance(read, TableInput) or resolver.builder(read.connection, read.path):
            continue
        if not connections.is_reachable(read.connection):
            continue
        adapter, ours = connections.adapter(read.connection), resolver.load_owner
        match adapter.name_parts(read.path):
            case [*place, name] if len(place) < 3:
                database, schema = [None, None, *place][-2:]
                target = Target(name, schema, database, from_catalog=True)
                mark = resolver.mark_in(read.connection, target)
                if mark and (owner := mark.owner) and owner.is_same_folder(ours):
                    title = owner.definition.partition(":")[2]
                    yield MarkedInput(title, adapter.table_key(target), mark, None)


def table_settings(model: Model) -> str:
    """Return a hash of what the tags say of a model's table, apart from its place.

    The loader's options are left out, so that every front end agrees on it.
    """
    given = msgspec.to_builtins(model.tags, order="deterministic")  # It omits the defaults.
    tags = {name: given[name] for name in _SHAPING_TAGS if given.get(name, False) is not False}
    return digest(model.role, model.tags.materialize == "snapshot", tags)


def _file_hashes(query: CompiledQuery) -> list[str]:
    patterns = (read.location for read in query.reads if isinstance(read, FileInput))
    found = (glob.glob(each, recursive=True) for each in patterns if each)  # noqa: PTH207
    files = [Path(name) for names in found for name in sorted(names)]
    try:
        return [content_hash(file) for file in files if file.is_file()]
    except OSError as error:
        raise MalloyError(f"Cannot read the seed {error.filename}: {error.strerror}.") from None
