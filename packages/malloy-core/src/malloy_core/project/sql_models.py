"""A .sql file's text, turned into its definitions. This imports sqlglot, which is slow."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise, takewhile
from typing import Any

import sqlglot
from msgspec.structs import replace
from sqlglot import Token, TokenType, exp
from sqlglot.errors import ParseError

from malloy_core.cache import digest
from malloy_core.errors import ModelError, error_at, error_on_line, line_at
from malloy_core.project import sql_blocks
from malloy_core.project.manifest import Definition, Options, Reference, Span, SqlFacts
from malloy_core.project.sql_headers import MEANT_FOR_DAGSTER, header_of, model_name
from malloy_core.project.sql_tags import tags_in
from malloy_core.project.tag_values import TagError
from malloy_core.project.tags import options_of, row_options
from malloy_core.redaction import redact, redact_path

_GIVEN = re.compile(r"(?<![\w$])\$(WATERMARK|PARTITION_(?:START|END|KEY))(?![\w$])")
_OPENINGS = ("select", "with", "from", "(", "values", "pivot", "unpivot", "table", "summarize")
_WRITES = exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.Into
_MAY_WRITE = re.compile("update|delete|into|insert|merge", re.IGNORECASE)
_TAKE_NAMES = ("query", "query_table", "histogram", "identifier", "table", "crosstab")
"""Table functions that read a table of this database, given its name or a query as a text."""
_IN_TEXT = re.compile(r'(?:\b(?:from|join)\s+|^(?=\S+$))"?(\w+)(?!\w|"?[.(])')
_NOT_A_QUERY = "This statement is not a query. A model holds one SELECT, and the build stores it."


def parse_sql_file(file: str, text: str, defaults: dict[str, Any]) -> tuple[Definition, ...]:
    """Return the givens that a model uses, and then the model."""
    if (header := header_of(text)) is None:
        message = "This file is no model. Give it the opening comment `-- #(dagster)`."
        raise error_on_line(file, text, 1, message)
    own = tags_in(file, text, header)
    try:
        options = options_of("query", own, defaults, check=False, persist=False, in_sql=True)
    except TagError as error:
        raise error_on_line(file, text, header.tags[0][0], str(error)) from None
    item = sql_definition(file, model_name(file), text, options, header.end, "deps" in own)
    givens = {
        each.name: Definition(
            "given",
            each.name,
            each.line,
            digest=each.name,
            given_type="string" if each.name.endswith("KEY") else "timestamp",
        )
        for each in item.references
    }
    return (*givens.values(), replace(item, doc=redact(header.doc)))


def sql_definition(
    file: str, name: str, text: str, options: Options, start: int = 0, has_deps: bool = False
) -> Definition:
    """Return the definition of the query that begins at `start`. Its spans count in `text`.

    With `has_deps`, the tag `deps` lists what it reads, so it is taken though it cannot be parsed.
    """
    statement = _Statement(file, text, start, options.connection or "")
    sql, dialect, tree = statement.sql, statement.dialect, statement.tree
    if tree is None and not has_deps:
        raise statement.unparsed()
    reads, complete = sql_blocks.tables_in(sql, options.connection or "")
    words = digest([text[token.start : token.end + 1] for token in statement.tokens])
    line = line_at(text, start)
    hidden = (() if complete else statement.in_table_functions()) + statement.perhaps_ctes()
    facts = SqlFacts(
        words,
        volatile=sql_blocks.is_volatile(sql, dialect),
        functions=tuple(sorted(sql_blocks.unknown_functions(sql, dialect))),
        calls=tuple(sorted(sql_blocks.called_names(sql, dialect))),
        aliases=tuple(sorted(statement.aliases())) if options.check else (),
        order_by=tuple(_order(tree)) if tree else (),
        leading=tuple(dict.fromkeys(_leading(tree))) if tree else (),
        unparsed=(hidden or None) if tree else statement.after_from() + hidden,
    )
    return Definition(
        "query",
        name,
        line,
        body=(start, statement.tokens[-1].end + 1),
        digest=digest(words, row_options(options)),
        code=redact(text.strip()),
        references=tuple(statement.givens()),
        tables=tuple(
            replace(read, line=line_at(text, read.span[0]), path=redact_path(read.path))
            for read in reads
        ),
        unread_sql=() if complete else (line,),
        options=options,
        sql=facts,
    )


class _Statement:
    """The one statement of a file. The manifest knows no dialect, so the first that fits serves."""

    def __init__(self, file: str, text: str, start: int, connection: str) -> None:
        self._text, self._refusal = text, partial(error_at, file, text)
        # Every offset stays as it is. To some dialects, `$A … $B` would be a quoted text.
        self.sql = (" " * start + _GIVEN.sub(r"_\1", text[start:])).rstrip()
        dialects = sql_blocks.dialects_for(connection)
        parsed = (each for each in dialects if sql_blocks.parse(self.sql, each))
        lexed = (each for each in dialects if sql_blocks.tokens_of(self.sql, each) is not None)
        self.dialect = next(parsed, None) or next(lexed, dialects[0])
        self.tree = sql_blocks.parse(self.sql, self.dialect)
        if (tokens := sql_blocks.tokens_of(self.sql, self.dialect)) is None:
            raise self._unclosed()
        ends = (n for n, token in enumerate(tokens) if token.token_type is TokenType.SEMICOLON)
        self.tokens = tokens[: next(ends, len(tokens))]
        self._require_one_query(tokens)

    def _unclosed(self) -> ModelError:
        unclosed = re.sub(r"--.*|/\*[\s\S]*?\*/|'[^']*'|\"[^\"]*\"", _blank, self.sql)
        opening = re.search(r"['\"`]|/\*|\$\w*\$|$", unclosed)
        assert opening is not None
        return self._refusal(opening.start(), "A text, name or comment is not closed. Close it.")

    def _require_one_query(self, tokens: list[Token]) -> None:
        rest = (t for t in tokens[len(self.tokens) :] if t.token_type is not TokenType.SEMICOLON)
        if second := next(rest, None):
            message = "This is a second statement. A model holds one query, so give it a file."
            raise self._refusal(second.start, message)
        if not self.tokens:
            message = "This file has tags and no query. Write a SELECT, or remove the file."
            raise self._refusal(len(self._text.rstrip()) - 1, message)
        writes = self.tree and _MAY_WRITE.search(self.sql) and self.tree.find(*_WRITES)
        if writes or self.tokens[0].text.lower() not in _OPENINGS:
            raise self._refusal(self.tokens[0].start, _NOT_A_QUERY + self._templating())
        for tag in MEANT_FOR_DAGSTER.finditer(self.sql):
            opens_comment = self.sql[: tag.start()].rstrip().endswith(("--", "*"))
            if opens_comment and not any(t.start <= tag.start() <= t.end for t in tokens):
                message = "This tag would have no effect here. Put it above the query."
                raise self._refusal(tag.start(), message)

    def unparsed(self) -> ModelError:
        """Return the refusal of SQL whose tables cannot be found out."""
        offset, cause = self.tokens[0].start, ""
        try:
            if isinstance(sqlglot.parse_one(self.sql, dialect=self.dialect), _WRITES):
                return self._refusal(offset, _NOT_A_QUERY)
        except ParseError as error:
            for found in error.errors[:1]:
                place = found["line"], found["col"]
                at = next((t for t in self.tokens if (t.line, t.col) == place), self.tokens[-1])
                offset, cause = at.start, f' at "{at.text}"'
        except RecursionError:
            cause = ", since it nests too deeply"
        return self._refusal(
            offset,
            f"This SQL cannot be parsed{cause}, so its dependencies are unknown."
            f"{self._templating()} If it is right as it is, list all that it reads, models by name "
            'and other assets by key: #(dagster) deps=[orders, "raw/payments"], or deps=[].',
        )

    def _templating(self) -> str:
        has_jinja = re.search(r"\{[{%]", self.sql)
        return " There is no templating: read a model by its bare name." if has_jinja else ""

    def aliases(self) -> set[str]:
        if self.tree:
            return {each.alias.casefold() for each in self.tree.find_all(exp.Alias)}
        return {b.text.casefold() for a, b in pairwise(self.tokens) if a.text.lower() == "as"}

    def after_from(self) -> tuple[str, ...]:
        """Return, in lower case, the bare names that stand where a table would."""
        words = [t.text.casefold() * (t.token_type is not TokenType.STRING) for t in self.tokens]
        triples = list(zip(words, words[1:], [*words[2:], ""], strict=False))
        defined = {b for a, b, c in triples if a in ("with", "recursive", ",") and c == "as"}
        named = (b for a, b, c in triples if a in ("from", "join") and c not in (".", "("))
        return tuple(sorted({*named} - defined - {""}))

    def in_table_functions(self) -> tuple[str, ...]:
        """Return, in lower case, the bare names in calls such as `query('FROM orders')`."""
        words, names = [token.text.casefold() for token in self.tokens], set()
        for at, word in enumerate(words):
            if word in _TAKE_NAMES and words[at + 1 : at + 2] == ["("]:
                for part in takewhile(lambda each: each != ")", islice(words, at + 2, None)):
                    names.update(_IN_TEXT.findall(part))
        ctes = self.tree.find_all(exp.CTE) if self.tree else ()
        return tuple(sorted(names - {cte.alias.casefold() for cte in ctes}))

    def perhaps_ctes(self) -> tuple[str, ...]:
        """Return names such as `orders` after `WITH "Orders"`: a CTE in DuckDB, not in Postgres."""

        def stored(name: exp.Expr) -> str:
            return name.name if name.args.get("quoted") else name.name.lower()

        return tuple(
            table.name.casefold()
            for table in (self.tree.find_all(exp.Table) if self.tree and '"' in self.sql else ())
            if (cte := sql_blocks.cte_of(table))
            if stored(table.this) != stored(cte.args["alias"].this)
        )

    def givens(self) -> Iterator[Reference]:
        """Yield each use of a given. That of `$WATERMARK` spans the `>=` before it too."""
        starts = {token.start: index for index, token in enumerate(self.tokens)}
        for match in _GIVEN.finditer(self._text):
            if (index := starts.get(match.start())) is None:
                continue
            span: Span = match.span()
            if match[1] == "WATERMARK":
                if not self._is_lower_bound(index):
                    raise self._refusal(
                        match.start(),
                        "Write `X >= $WATERMARK`, where X is the watermark's own expression or the "
                        "time that it truncates. To go further back, use the tag lookback.",
                    )
                span = self.tokens[index - 1].start, match.end()
            yield Reference(match[1], line_at(self._text, match.start()), 0, span)

    def _is_lower_bound(self, index: int) -> bool:
        bounds = (each.right for each in self.tree.find_all(exp.GTE)) if self.tree else ()
        starts = {each.this.meta.get("start") for each in bounds if isinstance(each, exp.Column)}
        return self.tokens[index - 1].text == ">=" and self.tokens[index].start in starts


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _leading(query: exp.Expr) -> Iterator[int]:
    """Yield where the tables are that a query's rows come from, rather than being joined to."""
    for each in sql_blocks.each_once(query, _first_sources):
        if isinstance(each, exp.Table):
            yield each.parts[0].meta.get("start", 0) if each.parts else 0


def _first_sources(query: exp.Expr) -> list[exp.Expr]:
    if isinstance(query, exp.SetOperation):
        return [query.left, query.right]
    source = query if isinstance(query, exp.Pivot) else query.args.get("from_")
    return [source.this] if source else []


def _order(query: exp.Query) -> Iterator[tuple[str | int, bool]]:
    """Yield the first terms of the ORDER BY, as far as they are columns of the result."""
    order = query.args.get("order")
    for term in order.expressions if order else ():
        value, descends = term.this, bool(term.args.get("desc"))
        own = [each.output_name for each in query.selects if each.unalias() == value]
        if value.is_int:
            yield int(value.to_py()), descends
        elif isinstance(value, exp.Column) and not value.table:
            yield value.name, descends
        elif own:
            yield own[0], descends
        else:
            return
