"""The statement of a SQL model: its own text, with placeholders, after the models that it inlines.

An inlined model becomes a CTE with a name that no user writes, before the reader's own CTEs. So
each is written once however often it is read, and no name of one model means anything in another.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, timezone

from malloy_core.cache import digest
from malloy_core.compile.givens import ANY_PARTITION, WATERMARK
from malloy_core.compile.linker import Program, Use
from malloy_core.compile.types import CompiledQuery, StoredInput
from malloy_core.errors import ModelError
from malloy_core.project.graph import Edit, Node, edited, in_order
from malloy_core.project.manifest import TableRead
from malloy_core.project.table_names import parse_table_name, quote

GIVEN = re.compile(r"(>= )?malloy_now_(WATERMARK|PARTITION_\w+)\(\)", re.IGNORECASE)
"""How a given stands in a statement. To `sql_filters` it is a clock, so a condition on it stays."""
_WITH = re.compile(r"with\b(?:(?:\s+|--.*|/\*[\s\S]*?\*/)+recursive\b)?", re.IGNORECASE)


@dataclass(kw_only=True)
class SqlProgram(Program):
    """The placeholders of a SQL model's statement."""

    compile_malloy: Callable[[Node], CompiledQuery]
    inlined: dict[Node, CompiledQuery | None] = field(default_factory=dict)
    """What the statement computes, in dependency order, each Malloy model with its query."""

    def computed(self, node: Node) -> Iterator[Node]:
        """Yield the models that a statement computes, each after those that it reads."""
        return in_order([node], self._computed_below)

    def statement(self, node: Node) -> str:
        """Return a model's SELECT. `inlined` then has all that it computes, with itself last."""
        self.inlined = {
            each: None if each.definition.sql else self.compile_malloy(each)
            for each in self.computed(node)
        }
        *others, _ = self.inlined
        sql = self._own(node)
        if not others:
            return sql
        ctes = ", ".join(f"{_cte_name(each)} AS (\n{self._own(each)}\n)" for each in others)
        opening = _WITH.match(sql)
        if not opening:
            # Parentheses may hold a WITH of their own.
            return _beneath(ctes, sql) if sql.startswith("(") else f"WITH {ctes}\n{sql}"
        # In some databases, and in all under RECURSIVE, a CTE sees those that follow it.
        names = {parse_table_name(r.path).parts[0] for r in self._reads_beneath(others)}
        if any(re.search(rf"\b{re.escape(name)}\b(?![\"`]?\.)", sql, re.I) for name in names):
            return _beneath(ctes, sql)
        return f"{opening[0]} {ctes},{sql[opening.end() :]}"

    def connection_of(self, node: Node) -> str:
        """Return where the statement runs. Unless it is stored, a seed is where it is computed."""
        found = {query.connection for query in self.inlined.values() if query}
        for each in (each for each, query in self.inlined.items() if not query):
            stored = (link for link in each.links.values() if link in self.stored)
            found.update(link.connection or "" for link in stored)
            found.update(read.connection for read in each.definition.tables)
        if len(found) > 1 and any(each.definition.options.into for each in [*self.inlined][:-1]):
            message = "It reads a seed beside rows of the seed's destination. Build the seed first."
            raise ModelError([node.problem(message)])
        return found.pop() if len(found) == 1 else node.runs_on or ""

    def with_givens(self, sql: str, dialect: str, *, of_any_run: bool = False) -> str:
        """Put in the run's givens, or values that give the same columns in every run."""

        def value(use: re.Match[str]) -> str:
            name, givens = use[2].upper(), self.givens
            if name == WATERMARK:
                start = None if of_any_run else givens.watermark
                typed = dialect != "standardsql"  # There a DATETIME and a TIMESTAMP do not compare.
                return "IS NOT NULL" if start is None else f">= {_literal(start, dialect, typed)}"
            found = (ANY_PARTITION if of_any_run else {**givens.values, **givens.partition}).get(
                name
            )
            if found is None:
                used = (given for each in self.inlined for given in each.given_nodes)
                givens.require(given for given in used if given.name == name)
            if isinstance(found, str) and name != "PARTITION_KEY":
                found = datetime.fromisoformat(found.replace("Z", "+00:00"))
            return f"{use[1] or ''}{_literal(found, dialect)}"

        return GIVEN.sub(value, sql) if "malloy_now_" in sql.lower() else sql

    def _computed_below(self, node: Node) -> Iterator[Node]:
        for each in node.links.values() if node.definition.sql else ():
            if each.definition.kind != "given" and each not in self.stored:
                yield each

    def _reads_beneath(self, nodes: list[Node]) -> Iterator[TableRead]:
        for node in nodes:
            for each in [node] if node.definition.sql else node.closure():
                yield from each.definition.tables

    def _relation(self, model: Node) -> str:
        return self._token("stored", model) if model in self.stored else _cte_name(model)

    def _own(self, node: Node) -> str:
        item = node.definition
        if query := self.inlined[node]:
            sql = _with_dates(query, self.workspace.dialect(query.connection))
            # So that the analysis can tell which models its columns come from.
            for model in (
                self.nodes[r.definition] for r in query.reads if isinstance(r, StoredInput)
            ):
                sql = sql.replace(self.stored[model], self._token("stored", model))
            return sql
        assert item.sql is not None
        text = node.edits[0][2] if node.edits else self.workspace.text(node.file)
        edits: list[Edit] = []
        self._mark_reads((node, Use.COMPUTED), text, edits)
        for name, read in item.sql.models:
            alias = f" AS {read.alias}" if read.alias else ""
            begin, end = read.whole or read.span
            space = " " * (text[begin - 1] not in " \n")
            edits.append((begin, end, space + self._relation(node.links[name]) + alias))
        stated = {}
        for each in item.references:
            if (other := node.links[each.name]).definition.kind == "given":
                edits.append(
                    (*each.span, f"{'>= ' * (each.name == WATERMARK)}malloy_now_{each.name}()")
                )
            elif item.sql.unparsed is not None:
                # Only the database can tell where the name means a table, so a CTE gives it that.
                dialect = self.workspace.dialect(node.runs_on or "")
                name = _as_written(other.name, text[item.body[0] :], dialect)
                stated[other] = f"{name} AS (SELECT * FROM {self._relation(other)} AS kept)"
        sql = edited(text, edits, item.body)
        return _beneath(", ".join(stated.values()), sql) if stated else sql


def _as_written(name: str, sql: str, dialect: str) -> str:
    """Spell a model's name as some SQL does. It may be a keyword, and quotes keep its case."""
    quoted = quote(name, dialect)
    if quoted in sql:
        return quoted
    bare = rf"(?<![\w\"`]){re.escape(name)}\b"
    if name.isascii() and name.isidentifier() and re.search(bare, sql, re.IGNORECASE):
        return name
    in_other_case = re.search(re.escape(quoted), sql, re.IGNORECASE)
    return in_other_case[0] if in_other_case else quoted


def _beneath(ctes: str, sql: str) -> str:
    return f"WITH {ctes}\nSELECT * FROM (\n{sql}\n) AS _model"


def _cte_name(node: Node) -> str:
    return f"_{re.sub('[^a-z0-9]+', '_', node.name.lower())[:40]}_{digest(node.name)[:6]}"


def _with_dates(query: CompiledQuery, dialect: str) -> str:
    """Malloy's SQL gives some dates as timestamps, and its table would have dates."""
    dates = [each for each in query.fields if each.type == "date" and not each.dimensions]
    if not dates:
        return query.sql.strip()
    names = ((quote(each.name, dialect), each in dates) for each in query.fields)
    listed = ", ".join(f"CAST({name} AS DATE) AS {name}" if cast else name for name, cast in names)
    return f"SELECT {listed} FROM (\n{query.sql.strip()}\n) AS _model"


def _literal(value: object, dialect: str, typed: bool = True) -> str:
    if isinstance(value, datetime):
        instant = value.astimezone(timezone.utc).replace(tzinfo=None) if value.tzinfo else value
        return f"{'TIMESTAMP ' * typed}'{instant.isoformat(' ')}'"
    if isinstance(value, date):
        return f"{'DATE ' * typed}'{value}'"
    if isinstance(value, str):
        escapes = dialect in ("standardsql", "snowflake", "redshift")
        text = value.replace("\\", "\\\\").replace("\n", "\\n") if escapes else value
        return "'" + text.replace("'", "\\'" if escapes else "''") + "'"
    # DuckDB would read a decimal, and convert it to a neighbouring float.
    return f"{value}e0" if isinstance(value, float) and "e" not in str(value) else str(value)
