"""Finds what already proves a key unique: how its table was built, or a blocking check."""

from collections.abc import Collection, Iterator
from contextlib import suppress

from dagster_malloy.engine.checks.hashes import check_hash
from dagster_malloy.engine.context import Context
from dagster_malloy.engine.models import Check, Model
from dagster_malloy.engine.querying.declared_keys import Proof
from dagster_malloy.engine.rules import NotNull, PrimaryKey, Unique
from dagster_malloy.engine.versions.recipes import code_of, compile_stored
from malloy_core.compile.claims import Claim
from malloy_core.errors import MalloyError


def proofs_of(context: Context, claim: Claim) -> Iterator[Proof]:
    """Yield what is known without reading a row. The proofs that cost least come first."""
    for check in context.graph.checks:
        if check.node.id in claim.definitions and _has_passed(context, check):
            is_last = check.node.id == claim.definitions[-1]
            yield _checked(check, claim.names if is_last else claim.columns)
    if model := context.graph.by_node.get(claim.stored):
        keys = context.findings.once(("keys", model.key), lambda: _keys_as_built(context, model))
        yield Proof(any({*key} <= {*claim.columns} for key in keys))


def _checked(check: Check, names: Collection[str]) -> Proof:
    rule = check.rule
    if not (isinstance(rule, Unique | PrimaryKey | NotNull) and {*rule.columns} <= {*names}):
        return Proof()
    return Proof(not isinstance(rule, NotNull), not isinstance(rule, Unique))


def _has_passed(context: Context, check: Check) -> bool:
    """Tell whether a blocking check passed in this run, or else as its table was last built."""
    if not check.blocks or check.node.definition.has_parameters:
        return False
    if check in context.findings.passed:
        return True
    if not (check.model and check.model.role == "table") or check.key in context.findings.built:
        return False
    mark = context.resolver.mark(check.model)
    return bool(mark and check_hash(context, check) in mark.checks)


def _keys_as_built(context: Context, model: Model) -> list[tuple[str, ...]]:
    """Return the lists of columns that identify a row of a table, if its current code built it."""
    mark, tags = context.resolver.mark(model), model.tags
    if not mark or mark.mixed:
        return []
    # What the table was computed from may be gone. Its keys are then scanned.
    with suppress(MalloyError):
        query = compile_stored(context.resolver, context.runner, model)
        if not code_of(context.resolver, model, query, context.runner.givens).is_edit_of(mark):
            if tags.merge_key:
                return [tags.merge_key] if {*tags.merge_key} <= {*mark.keys} else []
            if query.grouped_by is not None:
                # Each run of an incremental or partitioned table groups only its own rows.
                return [(*query.grouped_by, *filter(None, mark.keys))]
    return []
