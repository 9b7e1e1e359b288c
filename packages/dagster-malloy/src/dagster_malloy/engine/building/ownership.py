"""Refuses builds that would replace, or build a second time, a table of their own project."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path, PurePosixPath

from msgspec import structs

from dagster_malloy.engine.building.strategies.choice import strategy_of
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Key, Model, ModelGraph, definition_name
from dagster_malloy_warehouses.build.mark import Owner, is_foreign, parse_mark
from dagster_malloy_warehouses.relations import Target
from malloy_core.errors import ConfigError, DatabaseError, Remedy
from malloy_core.project.files import Scope
from malloy_core.project.loader import load_project
from malloy_core.project.sql_headers import is_sql, is_tagged


def require_abandoned(context: Context, model: Model, builder: Owner) -> None:
    """Refuse a table whose last builder is still in the project, and still names that table.

    A definition that was moved or renamed, or that has another table now, is no obstacle.
    """
    if builder.is_same_definition(ours := context.resolver.owner(model)):
        return
    root = context.graph.project.scope.root.resolve()
    folder = Path(os.path.normpath(root / os.path.relpath(builder.folder, ours.folder)))
    folder = root if builder.place == ours.place else folder
    file, target = builder.definition.partition(":")[0], model.target
    if not (target and (folder / file).is_file()) or (
        is_sql(file) and not is_tagged(folder / file)
    ):
        return
    key = context.resolver.adapter_of(model).table_key
    for node in load_project(Scope(folder, only=file)).modules[file].nodes:
        item, tags = node.definition, node.definition.options
        is_stored = item.persist if item.kind == "source" else tags.materialize != "none"
        if definition_name(node) != builder.definition or not is_stored or tags.check:
            continue
        theirs = Target(tags.table or node.name, tags.schema or builder.target_schema)
        is_itself = (folder / file).resolve() == (root / model.node.file).resolve()
        if key(theirs) == key(target) and not (is_itself and node.title == model.node.title):
            raise DatabaseError(
                f'The table "{target}" belongs to "{node.title}" '
                f"({PurePosixPath(builder.folder, node.place)}), which builds it too, so it is "
                "left alone. Rename one of the two, or give it a table= or schema= tag.",
                remedy=Remedy.ADOPT,
            )


def require_target_schema(
    context: Context, selected: Collection[Key], others: Sequence[ModelGraph]
) -> None:
    """Refuse to start with no target schema what this project has built with one.

    That is a load's first build, or the first of a table that keeps rows. The whole run is refused,
    since any table that it built would pass for an earlier build. `selected` leaves out the tables
    that the run adopts.
    """
    graph, resolver = context.graph, context.resolver
    is_reachable = context.runner.connections.is_reachable
    models = [m for m in graph.own.values() if m.target and is_reachable(m.node.connection or "")]
    chosen = [model for model in models if model.key in selected]
    if graph.options.target_schema or not chosen:
        return

    def is_new(model: Model) -> bool:
        mark = resolver.mark_at(model, model.target)
        return is_foreign(mark, structs.replace(resolver.owner(model), environment=""))

    # Listing a whole database can be slow, so look in the load's own schemas first.
    own = _own_tables(context, models, everywhere=False)
    if not is_new(chosen[0]) or any(not owner.target_schema for _, owner in own):
        keeping = (m for m in chosen if m.is_partitioned or strategy_of(m).keeps_rows)
        if not (models := list(filter(is_new, keeping))):
            return
    known = {(load.options.target_schema or "").lower() for load in others} | {""}
    try:
        elsewhere = list(_own_tables(context, models, everywhere=True))
    except DatabaseError as error:
        raise DatabaseError(
            "A first build with no target schema looks for the project's tables in the other "
            f"schemas, and they could not be listed. Name the target schema. {error}"
        ) from error
    for target, owner in elsewhere:
        if (owner.target_schema or "").lower() not in known:
            raise ConfigError(
                f'This project has built {owner.definition} as "{target}", with the target schema '
                f'"{owner.target_schema}". This build has none, so it would start a second copy of '
                "the table. Nothing was built. If you want that copy, drop the other, or adopt "
                "the table in this run.",
                remedy=Remedy.SAME_SCHEMA,
            )


def _own_tables(
    context: Context, models: Sequence[Model], *, everywhere: bool
) -> Iterator[tuple[Target, Owner]]:
    """Yield the tables that these models have built, in production or in the run's environment."""
    owners = {model.node.title: context.resolver.owner(model) for model in models}
    for (connection, database), targets in context.resolver.by_database(models).items():
        adapter = context.runner.connections.adapter(connection)
        names = None if everywhere else set(map(adapter.schema_of, targets))
        for target, existing in adapter.relations(database, names):
            owner = mark.owner if (mark := parse_mark(existing.comment)) else None
            # Its file may have been renamed, or built as part of the folder above.
            ours = owner and owners.get(owner.definition.partition(":")[2])
            if owner and ours and owner.environment in ("", ours.environment):
                one, other = sorted(PurePosixPath(each.folder) for each in (owner, ours))
                is_within = other.is_relative_to(one) and owner.is_same_project(ours)
                if is_within or owner.is_same_folder(ours):
                    yield target, owner
