"""Asks the database whether a plan's premises hold. If one does not, the plan is not sent."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from malloy_core.compile.bindings import Bindings
from malloy_core.compile.catalog import Catalog
from malloy_core.compile.placeholders import Placeholder, substitute
from malloy_core.compile.types import Column, CompiledQuery, Shortcut
from malloy_core.errors import DatabaseError
from malloy_core.planner import premises
from malloy_core.planner.premises import Planned
from malloy_core.planner.stages import UnplannableError

_log = logging.getLogger(__name__)


@contextmanager
def _or_malloys_sql() -> Iterator[None]:
    """Leave the block if a plan is refused, or if the database does not confirm it."""
    try:
        yield
    except UnplannableError as reason:
        _log.debug("A query keeps Malloy's SQL: %s.", reason)
    except DatabaseError as error:
        # If the fault is not the plan's, running Malloy's SQL reports it.
        _log.info("A query keeps Malloy's SQL, since its plan cannot be confirmed: %s", error)


class Confirmer(Struct, frozen=True):
    """The questions that plans have for the databases."""

    catalog: Catalog

    def with_same_types(
        self, bindings: Bindings, query: CompiledQuery, plans: Sequence[Planned]
    ) -> tuple[Planned, ...]:
        """Return the plans that keep the types, which only the database knows exactly."""

        def describe(sql: str) -> tuple[Column, ...]:
            return self.catalog.describe_query(query.connection, bindings.bind(sql))

        found = []
        for plan in plans:
            with _or_malloys_sql():
                own, planned = describe(query.sql), describe(plan.sql)
                if own != planned:
                    raise DatabaseError(f"It gives {planned} and not {own}.")
                keys = premises.text_keys(plan, lambda sql: [each.type for each in describe(sql)])
                found.append(replace(plan, text_keys=keys))
        return tuple(found)

    def sql_to_send(
        self,
        bindings: Bindings,
        query: CompiledQuery,
        plans: Sequence[Planned],
        keys_hold: Callable[[], bool],
    ) -> tuple[str, Shortcut | None]:
        """Return the SQL of the first plan whose premises hold, or else Malloy's.

        A plan that needs spare keys is only returned beside it. A collation, a view or the rows can
        change while the columns stay, so no cache answers this.
        """
        bind, fetch_row = bindings.bind, partial(self.catalog.fetch_anew, query.connection)
        keyed: Planned | None = None
        for at, plan in enumerate(plans):
            with _or_malloys_sql():
                if plan.is_broad:
                    other = plans[at + 1].sql if plans[at + 1 :] else query.sql
                    premises.require_cheaper(bind(plan.sql), bind(other), fetch_row)
                for select in map(bind, plan.text_keys):
                    premises.require_same_collation(select, fetch_row)
                self._require_steady(bindings, query, plan.rereads)
                if plan.relies_on_keys and not keys_hold():
                    raise UnplannableError("a primary_key or a join_one may be false")
                if plan.spare_keys:
                    keyed = plan
                elif keyed:
                    keys = tuple(map(bind, keyed.spare_keys))
                    return plan.sql, Shortcut(bind(plan.sql), bind(keyed.sql), keys)
                else:
                    return plan.sql, None
        return query.sql, None

    def _require_steady(
        self, bindings: Bindings, query: CompiledQuery, rereads: Sequence[str]
    ) -> None:
        """Require that each source gives the same rows when it is read again."""
        connection, tables = query.connection, dict[str, None]()
        if self.catalog.dialect(connection) == "duckdb":
            fetch_row = partial(self.catalog.fetch_anew, connection)
            rereads = [
                s for s in rereads if premises.require_plain_scan(bindings.bind(s), fetch_row)
            ]

        def note(placeholder: Placeholder, enclosed: str) -> None:
            if placeholder.kind in ("stored", "read"):
                tables[bindings.value_of(placeholder, enclosed) or bindings.bind(enclosed)] = None

        substitute("\n".join(rereads), bindings.placeholders, note)
        if rereads and self.catalog.may_vary(connection, tables, query.functions):
            raise UnplannableError("a view or function could give other rows when it is read again")
