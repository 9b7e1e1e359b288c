"""Finds the tables that no asset builds any more, and drops them."""

import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from msgspec import Struct
from msgspec.structs import replace

from dagster_malloy.engine.context import Context
from dagster_malloy.engine.inputs import is_named_in
from dagster_malloy.engine.model_files import ModelFiles
from dagster_malloy.engine.models import ModelGraph, definition_name
from dagster_malloy_warehouses import Adapter
from dagster_malloy_warehouses.build.mark import Mark, Owner, parse_mark
from dagster_malloy_warehouses.build.strategies.snapshot import period_of
from dagster_malloy_warehouses.relations import Target
from malloy_core.errors import DatabaseError
from malloy_core.project.graph import Node


class Orphan(Struct, frozen=True):
    """A table or view of this load's that no asset builds, or any of them in an environment."""

    connection: str
    target: Target
    kind: str
    mark: Mark
    definition: str
    """The file and name of what built it."""
    kept: str = ""
    """Why it is not to be dropped, if it is not."""

    @property
    def title(self) -> str:
        return re.sub(r"(?i)^.*?\.(malloy(nb)?|sql):", "", self.definition)

    def matches(self, pattern: str) -> bool:
        """Tell whether a name or glob means its table or its definition."""
        names = self.target.name, str(self.target), self.title
        return any(fnmatchcase(name.casefold(), pattern.casefold()) for name in names)


def find_orphans(
    context: Context,
    loads: Sequence[ModelGraph],
    connections: Collection[str],
    patterns: Sequence[str] | None = None,
    *,
    knows_assets: bool,
) -> list[Orphan]:
    """Return what `prune` lists for one load.

    Args:
        context: That of the load.
        loads: All the loads, this one included.
        connections: The names of the databases to look in.
        patterns: Names or globs. They narrow the list, and let a table that keeps rows be dropped.
        knows_assets: False for a bare folder, where Python may give the tables other names.
    """
    marked = list(_marked_tables(context, loads, connections))
    judge = _Judge(context, loads, marked, knows_assets)
    found = [each for each in marked if patterns is None or any(map(each.matches, patterns))]
    if not context.resolver.environment:
        found = [
            replace(each, kept=judge.why_kept(each, is_named=patterns is not None))
            for each in found
            if judge.is_unused(each)
        ]
    found = [replace(each, kept=each.kept or _doubt(each, patterns or ())) for each in found]
    return sorted(_kept_for_views(context, found), key=lambda each: str(each.target))


def _doubt(orphan: Orphan, patterns: Sequence[str]) -> str:
    """Keep what another project may have built, whose path ends in the same two folders."""
    owner, names = orphan.mark.owner, (p for p in patterns if set(p).isdisjoint("*?["))
    if not owner or owner.packaged or owner.place or any(map(orphan.matches, names)):
        return ""
    return f'its mark fits any folder that ends in "{owner.project}", so --assets must name it'


def _kept_for_views(context: Context, found: Sequence[Orphan]) -> Iterator[Orphan]:
    """Keep what a remaining view reads, where the database would drop it and break the view."""
    going = {(each.connection, each.target) for each in found if not each.kept}
    reads: dict[str, list[tuple[Target, str]]] = {}
    for connection, database in {(name, target.database) for name, target in going}:
        adapter = context.runner.connections.adapter(connection)
        for view, existing in () if adapter.binds_views else adapter.relations(database, None):
            mark = parse_mark(existing.comment)
            # An environment's view never stands in production's way.
            environment = mark.owner.environment if mark and mark.owner else ""
            stays = existing.kind == "view" and (connection, view) not in going
            if stays and environment in ("", context.resolver.environment):
                paths = adapter.view_reads(adapter.relation(view))
                reads.setdefault(connection, []).extend((view, path) for path in paths)
    for each in found:
        adapter = context.runner.connections.adapter(each.connection)
        reasons = (
            f"the view {view} reads it"
            for view, path in reads.get(each.connection, ())
            if each.target.name.casefold() in path.casefold()
            and adapter.names_target(path, each.target)
        )
        yield replace(each, kept=each.kept or next(reasons, ""))


def _marked_tables(
    context: Context, loads: Sequence[ModelGraph], connections: Collection[str]
) -> Iterator[Orphan]:
    def is_ours(owner: Owner) -> bool:
        one, other = (((o.target_schema or "").lower(), o.environment) for o in (owner, ours))
        return one == other and owner.is_same_folder(ours)

    ours, seen = context.resolver.load_owner, set()
    targets = (model.target for load in loads for model in load.models.values())
    databases = dict.fromkeys([None, *(target.database for target in targets if target)])
    for connection in connections:
        adapter = context.runner.connections.adapter(connection)
        for database in databases:
            catalog = adapter, _catalog(adapter, database)
            listed = () if catalog in seen else adapter.relations(database, None)
            seen.add(catalog)
            for target, existing in listed:
                mark = parse_mark(existing.comment)
                if mark and (owner := mark.owner) and is_ours(owner):
                    yield Orphan(connection, target, existing.kind, mark, owner.definition)


def _catalog(adapter: Adapter, database: str | None) -> str:
    name = adapter.database_of(Target("", None, database)) or adapter.default_database() or ""
    return adapter.column_key(name)


class _Judge:
    """Decides on production's tables."""

    def __init__(
        self,
        context: Context,
        loads: Sequence[ModelGraph],
        marked: Sequence[Orphan],
        knows_assets: bool,
    ) -> None:
        self._context, self._loads, self._knows_assets = context, loads, knows_assets
        self._with_table = {each.definition for each in marked}
        self._built: dict[str, list[Target]] = {}
        for model in (model for load in loads for model in load.models.values()):
            if model.target:
                self._built.setdefault(model.target.name.casefold(), []).append(model.target)

    def is_unused(self, orphan: Orphan) -> bool:
        adapter = self._context.runner.connections.adapter(orphan.connection)

        def place(target: Target) -> tuple[str, ...]:
            return _catalog(adapter, target.database), *adapter.table_key(target)

        if place(orphan.target) in map(place, self._built.get(orphan.target.name.casefold(), ())):
            return False
        return not any(self._may_build(node, orphan) for node in self._titles.get(orphan.title, ()))

    def _may_build(self, node: Node, orphan: Orphan) -> bool:
        """Tell whether a load that we cannot see may build the table from this definition."""
        root = self._context.graph.project.scope.root
        scopes = (load.project.scope for load in self._loads if load.project.scope.root == root)
        if self._knows_assets and any(scope.selects(node.file) for scope in scopes):
            return False
        # With no table under its present name, it may have moved from the file in the mark.
        name = definition_name(node)
        return name == orphan.definition or name not in self._with_table

    @cached_property
    def _titles(self) -> dict[str, list[Node]]:
        """The definitions of the whole folder, whatever this load selects."""
        project = self._context.graph.project
        if project.scope.only or project.scope.select or project.scope.exclude:
            project = ModelFiles(project.scope.root).load()
        titles: dict[str, list[Node]] = {}
        for node in project.nodes():
            titles.setdefault(node.title, []).append(node)
        return titles

    def why_kept(self, orphan: Orphan, *, is_named: bool) -> str:
        if period_of(orphan.mark):
            return "a snapshot's history is never dropped"
        if reader := self._reader(orphan):
            return f"{reader.title} ({reader.place}) reads it"
        if orphan.mark.keeps_rows and not is_named:
            return "its rows may not be computable again, so --assets must name it"
        return ""

    def _reader(self, orphan: Orphan) -> Node | None:
        adapter = self._context.runner.connections.adapter(orphan.connection)
        for node in (node for load in self._loads for node in load.project.nodes()):
            if is_named_in(node.definition.code, orphan.target):
                return node
            for read in node.definition.tables:
                mentions = orphan.target.name.casefold() in read.path.casefold()
                if mentions and adapter.names_target(read.path, orphan.target):
                    return node
        return None


def drop_orphans(context: Context, orphans: Sequence[Orphan]) -> dict[Target, DatabaseError]:
    """Drop those that are not kept, and nothing that depends on them. Returns the failures."""
    pending = sorted((each for each in orphans if not each.kept), key=lambda o: o.kind != "view")
    while True:
        # A view that another of them reads can be dropped only after that one.
        failures = [(each, error) for each in pending if (error := _drop(context, each))]
        if len(failures) in (0, len(pending)):
            return {each.target: error for each, error in failures}
        pending = [each for each, _ in failures]


def _drop(context: Context, orphan: Orphan) -> DatabaseError | None:
    adapter = context.runner.connections.adapter(orphan.connection)

    def drop() -> None:
        if existing := adapter.inspect(orphan.target):
            if parse_mark(existing.comment) != orphan.mark:
                raise DatabaseError("Another run has built it since it was listed.")
            adapter.drop(orphan.target, existing.kind)

    try:
        adapter.run_exclusively(orphan.target, drop)
    except DatabaseError as error:
        return error
    return None
