"""Refuses to run what is tagged `review`, until a person has looked at it."""

from dagster_malloy.engine.targets import Resolver, StoredTables
from malloy_core.compile.linker import computed_in
from malloy_core.errors import ModelError
from malloy_core.project.graph import Node


def require_reviewed(resolver: Resolver, node: Node) -> None:
    """Refuse a definition that has the tag, or that computes one which has."""
    for each in computed_in(node, StoredTables(resolver)):
        if reason := each.definition.options.review:
            message = (
                f'"{each.title}" needs a review: {reason.rstrip(".")}. Once it is right, remove '
                "its tag review."
            )
            raise ModelError([each.problem(message)])
