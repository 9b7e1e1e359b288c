"""Compiles definitions to SQL against live schemas, starting V8 only for what is not cached."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache as memoize
from functools import partial
from types import MappingProxyType
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from malloy_core import cache
from malloy_core.compile.analysis import analyze, reads_of, unfiltered_sql
from malloy_core.compile.bindings import Stored
from malloy_core.compile.catalog import Catalog
from malloy_core.compile.claims import Claim
from malloy_core.compile.confirmation import Confirmer
from malloy_core.compile.files.data_files import DataFiles
from malloy_core.compile.givens import Givens
from malloy_core.compile.linker import Program, computed_in
from malloy_core.compile.placeholders import Placeholder, tokens_in
from malloy_core.compile.sql_models import compile_sql, described
from malloy_core.compile.sql_statements import SqlProgram
from malloy_core.compile.translator import (
    Describe,
    Need,
    Schemas,
    Translator,
    schemas_hold,
    unusable_rollup,
)
from malloy_core.compile.types import Column, CompiledQuery, Field
from malloy_core.compile.use_tracing import malloy_uses, statement_uses
from malloy_core.compile.uses import Uses
from malloy_core.errors import DatabaseError, ModelError
from malloy_core.planner.premises import Planned
from malloy_core.planner.queries import Planning, Policy, planning_of
from malloy_core.planner.rollups.stored import Rollup
from malloy_core.project.graph import Node
from malloy_core.project.loader import Project
from malloy_core.v8 import Isolate, IsolateStoppedError, current_isolate

NOTHING_STORED: Mapping[Any, str] = MappingProxyType({})
NO_GIVENS = Givens()

Confirm = Callable[[Sequence[Claim], CompiledQuery], bool]
"""Tells whether claims hold, given the query that makes them, in Malloy's own SQL."""


class _Entry(Struct, frozen=True):
    """What one of the bridge's methods gave, as it is cached."""

    query: CompiledQuery
    schemas: list[tuple[Need, str]] = []
    placeholders: dict[str, Placeholder] = {}
    untraced: bool = False
    """It has SQL blocks, and its fields lack the origins behind them."""
    plans: tuple[Planned, ...] = ()
    """One is sent in place of the query's SQL. All else, the fingerprint too, is from Malloy's."""
    uses: Uses = Uses()


class Compiler:
    """Compiles one project for as long as its files stay the same. Threads may share it."""

    program_type = Program
    translator_type = Translator
    ad_hoc = False
    """Whether what it compiles goes to the part of the cache that keeps only the latest."""

    def __init__(
        self,
        project: Project,
        catalog: Catalog,
        data_files: DataFiles,
        traces_sql: Callable[[Node], bool] = lambda node: True,
        planning: Policy = planning_of,
    ) -> None:
        """`traces_sql` says whose columns to follow through SQL blocks, which is slow, and
        `planning` which queries the planner may rewrite."""
        self._project, self._catalog, self._confirmer = project, catalog, Confirmer(catalog)
        self._traces_sql, self._planning = traces_sql, planning
        self.dialect = catalog.dialect
        self.find_file: Callable[[str, str, str], str] = memoize(data_files.find)
        self._texts: dict[str, str] = {}
        self._nodes = {node.id: node for node in project.nodes()}
        self._placeholders: dict[str, Placeholder] = {}
        self._translators: dict[bool, Translator] = {}
        """With the bridge's amendments, and without."""

    def node(self, node_id: str) -> Node:
        return self._nodes[node_id]

    def text(self, file: str) -> str:
        if file not in self._texts:
            self._texts[file] = self._project.read(file)
        return self._texts[file]

    def flags(self, file: str) -> tuple[str, ...]:
        return self._project.manifest.files[file].flags

    def close(self) -> None:
        """Free what V8 holds for this compiler."""
        translators, self._translators = self._translators, {}
        for translator in translators.values():
            with suppress(IsolateStoppedError):
                translator.close()

    def compile(
        self,
        node: Node,
        stored: Stored = NOTHING_STORED,
        givens: Givens = NO_GIVENS,
        *,
        ad_hoc: bool = False,
        confirm: Confirm | None = None,
        rollups: tuple[Rollup, ...] = (),
    ) -> CompiledQuery:
        """Return the SQL of a query, a view, a `run:`, or the table of a persisted source.

        `ad_hoc` says that it runs outside its build, so that nothing has verified its keys.
        Outside a table's build, a plan relies on keys only if `confirm` says that they hold.
        A stage reads the first of `rollups` that covers it.
        """
        return self._compile("query", node, stored, givens, ad_hoc, confirm, rollups).query

    def changes(
        self, node: Node, stored: Stored, givens: Givens, watermark: str, key: Sequence[str]
    ) -> CompiledQuery:
        """Return a query without the filters that a row could leave it by. The SQL is empty if it
        has none. That SQL has a row for each key of the input, with the key's latest watermark."""
        return self._compile("\n".join(["query", watermark, *key]), node, stored, givens).query

    def describe(
        self, source: Node, stored: Stored = NOTHING_STORED, givens: Givens = NO_GIVENS
    ) -> CompiledQuery:
        """Return a source's fields, as a query with no SQL."""
        return self._compile("source", source, stored, givens).query

    def members(
        self, source: Node, joins: Sequence[str], stored: Stored, givens: Givens
    ) -> tuple[Field, ...]:
        """Return the public fields, joins and views of a source, or of the last of its `joins`.

        The type of a view is `view`, and that of a join `join_one`, `join_many` or `join_cross`.
        """
        return self._compile("\n".join(["members", *joins]), source, stored, givens).query.fields

    def uses(self, node: Node, stored: Stored, givens: Givens) -> Uses:
        """Return every column that a source or query uses, and how."""
        return self._compile("uses", node, stored, givens).uses

    def claims(self, node: Node, stored: Stored, givens: Givens) -> tuple[Claim, ...]:
        """Return each `join_one` and `primary_key` that the SQL of `compile` relies on."""
        tags = node.definition.options
        columns = filter(None, (tags.watermark, *tags.partition_by.values()))
        return self._compile("\n".join(("claims", *columns)), node, stored, givens).query.claims

    def _compile(
        self,
        method: str,
        node: Node,
        stored: Stored,
        givens: Givens,
        ad_hoc: bool = False,
        confirm: Confirm | None = None,
        rollups: tuple[Rollup, ...] = (),
    ) -> _Entry:
        """Return what a method gives, with the run's values in place of the placeholders."""
        shared: dict[str, Any] = {"placeholders": self._placeholders, "nodes": self._nodes}
        arguments = self, stored, givens, self._catalog
        if node.definition.sql:
            in_malloy = partial(self.compile, stored=stored, givens=givens, ad_hoc=True)
            return self._compile_sql(
                method, node, SqlProgram(*arguments, **shared, compile_malloy=in_malloy)
            )
        program = partial(self.program_type, *arguments, **shared)
        try:
            return self._run(method, node, program, ad_hoc, confirm, rollups)
        except ModelError as error:
            # What a stored query was computed from may be gone or broken. Its table is not.
            opaque = partial(program, opaque=True)
            if opaque().link(node).url == program().link(node).url:
                raise
            try:
                return self._run(method, node, opaque, ad_hoc, confirm, rollups)
            except ModelError as second:
                said = {problem.message for problem in error.problems}
                more = (problem for problem in second.problems if problem.message not in said)
                raise ModelError([*error.problems, *more]) from None

    def _run(
        self,
        method: str,
        node: Node,
        new_program: "partial[Program]",
        ad_hoc: bool,
        confirm: Confirm | None,
        rollups: tuple[Rollup, ...],
    ) -> _Entry:
        program = new_program(is_compiled=lambda url: True)
        unit = program.link(node)
        planning = self._planning_of(node, program) if method == "query" else None
        if planning and (ad_hoc or confirm):
            planning = replace(planning, trusts_keys=planning.may_verify and bool(confirm))
        planning = planning and replace(planning, rollups=rollups)
        key, text = f"{method} {planning} {unit.url}", memoize(partial(self._text, program))
        describe = self._describer(text)
        entry = cache.recall(key, _Entry, ad_hoc=self.ad_hoc)
        if entry and entry.untraced and self._traces(node):
            entry = None
        if entry is None or not self._still_holds(entry, text, describe):
            entry = self._translate(method, node, new_program, describe, planning)
            plans = self._confirmer.with_same_types(program, entry.query, entry.plans)
            entry = replace(entry, plans=plans)
            cache.remember(key, entry, ad_hoc=self.ad_hoc)
        try:
            query = self._to_send(node, program, entry, confirm)
        except DatabaseError as error:
            problem = program.locate(unit.url, error.args[0])
            raise ModelError([replace(problem, remedy=error.remedy)]) from None
        if program.amended_files and query.sql and not node.written:
            key = cache.digest(key, query.fingerprint, sorted(program.amended_files))
            if not (before := cache.recall(key, str, ad_hoc=self.ad_hoc)):
                before = (
                    self._before_file_amendments(method, node, new_program) or query.fingerprint
                )
                cache.remember(key, before, ad_hoc=self.ad_hoc)
            query = replace(query, unamended=before)
        return replace(entry, query=query)

    def _to_send(
        self, node: Node, program: Program, entry: _Entry, confirm: Confirm | None
    ) -> CompiledQuery:
        """Return an entry's query, bound, and with the first plan that the database confirms."""
        own, sql = entry.query, entry.query.sql
        if not sql:
            return replace(own, claims=tuple(each.bound(program.bind) for each in own.claims))
        used = (self._placeholders[token] for token in tokens_in(sql, self._placeholders))
        program.givens.require(self._nodes[p.definition] for p in used if p.kind == "value")

        @memoize
        def keys_hold() -> bool:
            claims = partial(self.claims, node, program.stored, program.givens)
            return not confirm or confirm(claims(), replace(own, sql=program.bind(sql)))

        sent, shortcut = self._confirmer.sql_to_send(program, own, entry.plans, keys_hold)
        query = replace(
            own, sql=program.bind(sent), reads=reads_of(program, sql), shortcut=shortcut
        )
        if own.routing.read and sent == sql:
            return replace(query, routing=own.routing.refused())
        if own.routing.read and reads_of(program, sent):  # It may read a view with joins.
            return replace(query, routing=replace(own.routing, is_verified=False))
        return query

    def _compile_sql(self, method: str, node: Node, program: SqlProgram) -> _Entry:
        (method, *tagged), empty = method.split("\n"), CompiledQuery("", node.runs_on or "", ())
        if method == "claims":  # Only the Malloy that it computes can rely on a key.
            below = (each for each in program.computed(node) if not each.definition.sql)
            claims = (c for n in below for c in self.claims(n, program.stored, program.givens))
            return _Entry(replace(empty, claims=tuple(claims)))
        if method == "uses":
            return _Entry(empty, uses=statement_uses(program, described(program, node)))
        is_model = node.definition.kind == "query" and not node.definition.options.check
        return _Entry(
            compile_sql(program, node, is_model and self._traces_sql(node), tagged or None)
        )

    def _traces(self, node: Node) -> bool:
        """An incremental table must know which columns its watermark comes from."""
        return self._traces_sql(node) or bool(node.definition.options.watermark)

    def _planning_of(self, node: Node, program: Program) -> Planning | None:
        """`optimize=false` holds wherever the query that has it is computed."""
        computed = computed_in(node, program.stored)
        if not all(each.definition.options.optimize for each in computed):
            return None
        return self._planning(node, (each for each, _ in program.units))

    def _before_file_amendments(
        self, method: str, node: Node, new_program: "partial[Program]"
    ) -> str | None:
        """Return the fingerprint with the columns of `Scan.before`, if the query compiles so."""
        describe = self._describer(partial(self._text, new_program(amends_files=False)))
        with suppress(ModelError):
            query = self._translate(method, node, new_program, describe).query
            return query.unamended or query.fingerprint
        return None

    def _still_holds(self, entry: _Entry, text: Callable[[Need], str], describe: Describe) -> bool:
        self._placeholders.update(entry.placeholders)
        tables: dict[str, list[str]] = {}
        # After a failure each table is described alone, which tells the one that is at fault.
        with suppress(DatabaseError):
            for need, _ in entry.schemas:
                if need.kind == "table" and not (path := text(need)).endswith(")"):
                    tables.setdefault(need.connection, []).append(path)
            for connection, paths in tables.items():
                self._catalog.describe_ahead(connection, paths)
        return schemas_hold(dict(entry.schemas), describe)

    def _text(self, program: Program, need: Need) -> str:
        for token in tokens_in(need.text, self._placeholders):
            placeholder = self._placeholders[token]
            node = self._nodes[placeholder.definition]
            if placeholder.kind == "stored" and node not in program.stored:
                raise DatabaseError(f'"{node.title}" was compiled as stored, and no longer is.')
        return program.bind(need.text)

    def _describer(self, text_of: Callable[[Need], str]) -> Describe:
        @memoize
        def describe(need: Need) -> tuple[Column, ...]:
            text = text_of(need)
            if need.kind == "sql":
                return self._catalog.describe_query(need.connection, text)
            if text.endswith(")"):
                return self._catalog.describe_query(
                    need.connection, f"SELECT * FROM {text} AS kept"
                )
            return self._catalog.describe_table(need.connection, text)

        return describe

    def _translate(
        self,
        method: str,
        node: Node,
        new_program: "partial[Program]",
        describe: Describe,
        planning: Planning | None = None,
    ) -> _Entry:
        translate = partial(self._call_bridge, method, node, new_program, describe)
        program, reply, schemas = translate(amending=True, planning=planning)
        query = analyze(program, reply, traced := self._traces(node))
        if query.aggregation and query.volatile:
            reason = (
                "its rows may depend on the clock, on chance or on an unknown function. Compute "
                "those in a query, and declare the rollup on its table"
            )
            raise unusable_rollup(program, program.link(node), reason)
        if query.claims:
            ids = {unit.url: step[0].id for step, unit in program.units.items()}
            claims = (claim.placed(ids, self._placeholders) for claim in query.claims)
            query = replace(query, claims=tuple(claims))
        if method.startswith("query\n"):
            query = replace(query, sql=unfiltered_sql(program, reply))
        elif reply["amendments"] and query.sql and not node.written:
            # If the query does not compile without them, no table has an older fingerprint.
            with suppress(ModelError):
                before = analyze(*translate(amending=False)[:2]).fingerprint
                if before != query.fingerprint:
                    query = replace(query, unamended=before)
        text = " ".join(
            [query.sql, *(each.text for each in query.claims), *(need.text for need in schemas)]
        )
        used = {token: self._placeholders[token] for token in tokens_in(text, self._placeholders)}
        untraced = method != "uses" and not traced and "sql" in {need.kind for need in schemas}
        uses = malloy_uses(program, node, reply["uses"]) if method == "uses" else Uses()
        return _Entry(query, list(schemas.items()), used, untraced, reply.get("plans", ()), uses)

    def _call_bridge(
        self,
        method: str,
        node: Node,
        new_program: "partial[Program]",
        describe: Describe,
        amending: bool,
        planning: Planning | None = None,
    ) -> tuple[Program, dict[str, Any], Schemas]:
        while True:
            isolate, program = current_isolate(), new_program()
            link = partial(program.link, node)
            # If another thread's model passes a limit and stops the isolate, start over.
            with suppress(IsolateStoppedError), self._translator(isolate, amending) as translator:
                return program, *translator.translate(method, program, link, describe, planning)

    def _translator(self, isolate: Isolate, amending: bool) -> AbstractContextManager[Translator]:
        translator = self._translators.get(amending)
        if translator is None or translator.isolate is not isolate:
            translator = self._translators[amending] = self.translator_type(isolate, amending)
        return nullcontext(translator)
