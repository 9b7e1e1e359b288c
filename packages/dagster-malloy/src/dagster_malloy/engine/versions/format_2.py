"""The hashes that a mark of format 2 would have for today's code. These formulas must not change.

They show whether the model of such a table was edited since it was built. The inputs may have marks
of format 3 by now, which keep the same `old_code` for as long as their own models are unedited.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from dagster_malloy.engine.inputs import ModelRead
from dagster_malloy.engine.models import Key, Model
from dagster_malloy.engine.targets import Resolver
from dagster_malloy_warehouses.build.mark import Mark
from dagster_malloy_warehouses.build.migrations import Format2Code, as_hashed
from malloy_core.cache import digest
from malloy_core.compile.types import CompiledQuery, StoredInput, TableInput


def code_of(
    resolver: Resolver,
    query: CompiledQuery,
    tags: str,
    seeds: Sequence[str],
    reads: Mapping[ModelRead, Mark],
    unselected: Sequence[Mark],
) -> Format2Code:
    """Return the hashes, given those of the tags and seed files, and the inputs' marks."""
    graph = resolver.graph
    models = [graph.by_node[r.definition] for r in query.reads if isinstance(r, StoredInput)]
    named = (
        resolver.builder(r.connection, r.path) for r in query.reads if isinstance(r, TableInput)
    )
    direct = {model.key for model in (*models, *named) if model}
    by_key = {read.builder.key: mark for read, mark in reads.items()}
    marks = [*(by_key.get(key, Mark()) for key in direct), *unselected]
    indirect = (
        f"{digest(read.builder.target.name)[:6]}:{digest(mark.old_code)[:6]}"
        for read, mark in reads.items()
        if read.table and read.builder.target and read.builder.key not in direct
    )
    return Format2Code(
        query.unamended or query.fingerprint,
        tuple(mark.old_code for mark in marks),
        digest(tags, seeds, sorted(mark.revision for mark in marks), [])[:12],
        tuple(indirect),
        amended=bool(query.unamended),
    )


def view_as_read(resolver: Resolver, view: Model, mark: Mark, beneath: Mapping[Key, Mark]) -> Mark:
    """Return a view's mark, with another fingerprint if a table beneath it has other code now."""
    codes = sorted(beneath.get(m.key, Mark()).old_code for m in resolver.stored_inputs(view))
    now, then = digest(codes)[:12], mark.format_2 and mark.format_2.upstream
    possible = (digest(each)[:12] for each in as_hashed(codes))
    # In an environment, no outdated view is read.
    if resolver.environment or not (codes and then) or then in possible:
        return mark
    return replace(mark, fingerprint=digest(mark.fingerprint, now)[:16])
