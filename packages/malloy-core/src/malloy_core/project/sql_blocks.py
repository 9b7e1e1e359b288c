"""What sqlglot can tell of a user's SQL: its tree, its tables and its functions.

sqlglot is slow to load, so import this module inside the functions that need it.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import accumulate, pairwise

from sqlglot import Dialect, Token, TokenType, exp
from sqlglot.errors import SqlglotError

from malloy_core.dialects import sqlglot_dialect
from malloy_core.project.manifest import Span, TableRead
from malloy_core.project.table_names import parse_table_name, quote, quote_file

_DIALECTS = ("duckdb", "postgres", "snowflake", "bigquery", "redshift", "mysql", "trino")
_VOLATILE_NAME = re.compile(
    r"current|localtime|utc|sysdate|systimestamp|getdate|today|now$|rand(om|n|str)?$|uuid|"
    r"nextval|seq\d|normal$|uniform$|zipf$|(array)?shuffle$|tablesample$"
)
"""Matches the start of the names of sqlglot's nodes that depend on the clock or on chance."""
_PIVOT_ORDER = re.compile(
    r"(\b(?:un)?pivot\b.*?)(\b(?:order\s+by|limit)\b(?:(?!\b(?:from|select)\b)[\w\s,.\"])*)(?=[);]|--|\Z)",
    re.IGNORECASE | re.DOTALL,
)
"""sqlglot cannot parse an ORDER BY or a LIMIT after DuckDB's PIVOT. A plain one reads no table."""
_CLOCK_WORDS = ("now", "today", "tomorrow", "yesterday", "sysdate", "systimestamp")
_FILE_SCANS = ("parquet_scan", "delta_scan", "iceberg_scan")
_NAMES = (TokenType.VAR, TokenType.IDENTIFIER)
_BEFORE_A_QUERY = ("", "(", ")", "union", "except", "intersect", "all", "distinct")
_TAKE_NO_ALIAS = ("table", "summarize", "describe", "model")
_PLAIN_CALLS = ("cast", "try_cast", "extract", "query_table")
"""Calls that sqlglot parses apart from its functions, or whose reads `tables_in` judges."""
_SCANS_WITH_TIMES = ("read_text", "read_blob")
"""These also return when each file was last modified."""
_read = partial(TableRead, connection="", line=0, in_sql=True)
"""The caller knows the block's connection and line. Spans count from the start of the SQL."""


def dialects_for(connection: str) -> list[str]:
    """Return sqlglot's dialects, first any that the connection is named for."""
    return sorted(_DIALECTS, key=lambda name: name not in connection.lower())


def tables_in(sql: str, connection: str) -> tuple[list[TableRead], bool]:
    """Return the tables and files that are read, and whether that is known to be all of them.

    The manifest does not know a connection's dialect, so the first that accepts the SQL serves.
    """
    for dialect in dialects_for(connection):
        if tree := parse(sql, dialect):
            found = tree.find_all(exp.Table, bfs=False)
            tables = (table for table in found if not cte_of(table))
            reads = [read for table in tables for read in reads_in(table, sql, dialect)]
            return sorted(filter(None, reads), key=lambda read: read.span), None not in reads
    return [], False


def is_query(sql: str, dialect: str) -> bool:
    """Whether SQL can be parsed as a query."""
    return parse(sql, dialect) is not None


def is_volatile(sql: str, dialect: str) -> bool:
    """Whether SQL may depend on the clock or on chance, as it may with any unknown function."""
    tree = parse(sql, dialect)

    def may_vary(node: exp.Expr) -> bool:
        if isinstance(node, exp.Literal | exp.Column):
            name = node.name.strip().lower()
            return name in _CLOCK_WORDS or name.startswith(("current_", "localtime"))
        if isinstance(node, exp.Anonymous):
            return not _is_file_scan(node.name) or node.name.lower() in _SCANS_WITH_TIMES
        return isinstance(node, exp.Parameter) or bool(_VOLATILE_NAME.match(node.key))

    return tree is None or any(map(may_vary, tree.walk()))


def unknown_functions(sql: str, dialect: str) -> set[str]:
    """Return the functions that may be a user's, as `name` or `schema.name` in lower case."""
    known, tokens = _dialect(dialect).parser_class.FUNCTIONS, tokens_of(sql, dialect) or []
    found = set()
    for index, (name, after) in enumerate(pairwise(tokens)):
        if after.token_type is TokenType.L_PAREN and name.token_type in _NAMES:
            before = tokens[index - 1].token_type if index else None
            if before is TokenType.DOT:
                found.add(f"{tokens[index - 2].text}.{name.text}".lower())
            elif not (name.text.upper() in known or before is TokenType.ALIAS):
                found.add(name.text.lower())
    return {name for name in found if name not in _PLAIN_CALLS and not _is_file_scan(name)}


def called_names(sql: str, dialect: str) -> set[str]:
    """Return, in lower case, every name that may be a function's."""
    pairs = pairwise(without_comments(sql, dialect))
    names = (name for name, after in pairs if after == "(" and re.search(r"\w", name))
    return {name.strip('"').lower() for name in names}


def _truncates(value: exp.Expression) -> bool:
    """Whether it keeps or cuts its operand. A cast to a number, or to a precision, may round."""
    if isinstance(value, exp.Cast):
        return value.to.is_type(*exp.DataType.TEMPORAL_TYPES) and not value.to.expressions
    return isinstance(value, exp.DateTrunc | exp.TimestampTrunc | exp.Paren)


def computed_columns(sql: str, dialect: str) -> set[str]:
    """Return, in lower case, the names that SQL gives to anything but the column of that name."""
    tree = parse(sql, dialect)
    names = set()
    for alias in tree.find_all(exp.Alias) if tree else ():
        value = alias.this
        while _truncates(value):
            value = value.this
        if not (isinstance(value, exp.Column) and value.name.lower() == alias.alias.lower()):
            names.add(alias.alias.lower())
    return names


def selected_names(sql: str) -> list[str]:
    """Return a SELECT's column names, unless one has none or may stand for several."""
    query = parse(sql, "duckdb")
    if not isinstance(query, exp.Select) or query.is_star:
        return []
    named = all(isinstance(each, exp.Alias | exp.Column) for each in query.selects)
    return query.named_selects if named and not query.find(exp.Columns, exp.Explode) else []


def without_comments(sql: str, dialect: str) -> list[str]:
    """Return the words of SQL as they are written, leaving out comments and layout."""
    if (tokens := tokens_of(sql, dialect)) is None:
        return [sql]
    return [sql[token.start : token.end + 1] for token in tokens]


@lru_cache(16)  # Each thread works on a few texts at a time.
def tokens_of(sql: str, dialect: str) -> list[Token] | None:
    """Return the tokens, which callers share, or None if a quote or a comment is not closed."""
    try:
        return _dialect(dialect).tokenize(sql)
    except SqlglotError:
        return None


@lru_cache
def _dialect(name: str) -> Dialect:
    return Dialect.get_or_raise(sqlglot_dialect(name))


def parse(sql: str, dialect: str) -> exp.Query | None:
    """Return the tree of a query, which callers share. The dialect is Malloy's or sqlglot's."""
    # The manifest's copy of a block ends in a space.
    return _parse(sql.rstrip(), sqlglot_dialect(dialect))


@lru_cache(256)
def _parse(sql: str, dialect: str) -> exp.Query | None:
    try:
        tree, *rest = _dialect(dialect).parser().parse(_as_from(sql, dialect), sql)
    except (SqlglotError, RecursionError):
        plain = (
            _PIVOT_ORDER.sub(lambda m: m[1] + " " * len(m[2]), sql) if dialect == "duckdb" else sql
        )
        return _parse(plain, dialect) if plain != sql else None
    if any(each and not isinstance(each, exp.Semicolon) for each in rest):
        return None
    if isinstance(tree, exp.Pivot | exp.Values):
        return exp.select("*").from_(exp.Subquery(this=tree))
    return tree if isinstance(tree, exp.Query) else None


def _as_from(sql: str, dialect: str) -> list[Token]:
    """Read the query `TABLE orders` as `FROM orders`. To sqlglot it is a name and its alias."""
    tokens, names = [*(tokens_of(sql, dialect) or ())], _dialect(dialect).parser_class.ID_VAR_TOKENS
    for at, (word, after) in enumerate(pairwise(tokens)):
        if word.token_type is TokenType.TABLE and after.token_type in names:
            before = tokens[at - 1].text.lower() if at else ""
            is_argument = before == "(" and at > 1 and tokens[at - 2].token_type in _NAMES
            if before in _BEFORE_A_QUERY and not is_argument:
                tokens[at] = Token(
                    TokenType.FROM, "FROM", word.line, word.col, word.start, word.end
                )
    return tokens


def cte_of(node: exp.Expr, *, recursive: bool = True) -> exp.CTE | None:
    """Return the CTE that a node reads, if the node is a table with a CTE's name."""
    is_bare = isinstance(node, exp.Table) and not node.db
    return cte_named(node.name, node, recursive=recursive) if is_bare else None


def cte_named(name: str, table: exp.Expr, *, recursive: bool = True) -> exp.CTE | None:
    """Return the CTE that a name means where this table stands. `recursive` heeds RECURSIVE."""
    below, is_later_side = table, False
    while (node := below.parent) is not None:
        visible: list[exp.CTE]
        if not isinstance(node, exp.With):
            clause = node.args.get("with_")
            visible = clause.expressions if clause and clause is not below else []
        elif recursive and node.recursive:  # A CTE sees itself only after its UNION.
            visible = [cte for cte in node.expressions if is_later_side or cte is not below]
        else:
            visible = node.expressions[: below.index]
        for cte in visible:
            if cte.alias.casefold() == name.casefold():
                return cte
        is_later_side |= isinstance(node, exp.Union) and below is node.right
        below = node
    return None


def meant(node: exp.Expr) -> exp.Expr:
    """Return the query that parentheses or the name of a CTE stand for."""
    if isinstance(node, exp.Subquery | exp.Lateral):
        return meant(node.this)
    cte = cte_of(node, recursive=False)
    return meant(cte.this) if cte else node


def each_once(
    root: exp.Expr, below: Callable[[exp.Expr], Iterable[exp.Expr]]
) -> Iterator[exp.Expr]:
    """Walk down from a query. Many paths may lead to one CTE, and equal nodes are not the same."""
    pending, seen = [root], set[int]()
    while pending:
        if id(query := meant(pending.pop())) not in seen:
            seen.add(id(query))
            yield query
            pending += reversed([*below(query)])


def _is_file_scan(function: str) -> bool:
    return function.lower().startswith("read_") or function.lower() in _FILE_SCANS


def reads_in(table: exp.Table, sql: str, dialect: str) -> Iterator[TableRead | None]:
    """Yield what a table in a FROM clause reads, or None for what cannot be told."""
    source = table.this
    if isinstance(source, exp.Func):
        function = (source.name if isinstance(source, exp.Anonymous) else source.sql_name()).lower()
        if _is_file_scan(function):
            first = next(source.iter_expressions(), source)
            items = first.expressions if isinstance(first, exp.Array) else [first]
            file = partial(_read, alias="" if table.alias else function, listed=len(items) > 1)
            for item in items:
                if item.is_string:
                    whole = _call_around(_span(item), sql, dialect) if item is items[0] else None
                    yield file(path=quote_file(item.name), span=_span(item), whole=whole)
                else:
                    yield None
        elif function == "query_table":
            yield from _named_by_text(table, sql, dialect)
        elif isinstance(source, exp.Anonymous) and function not in ("range", "json_each"):
            yield None
    elif table.name:
        span, name = _span(*table.parts), table.parts[-1]
        path, alias = ".".join(map(_written, table.parts)), sql[slice(*_span(name))]
        # sqlglot takes DuckDB's FROM 'file.csv' for a quoted name.
        if not table.db and parse_table_name(table.name).file and f"`{table.name}`" not in sql:
            stem = re.split(r"[/\\]", table.name)[-1].partition(".")[0]
            path, alias = quote_file(table.name), quote(stem)
        elif dialect == "bigquery":
            alias = f"`{table.name}`"
        alias = (
            "" if table.alias or _word_before(span[0], sql, dialect) in _TAKE_NO_ALIAS else alias
        )
        yield _read(path=path, span=span, whole=span, alias=alias, qualifiers=qualifiers(table))


def _word_before(offset: int, sql: str, dialect: str) -> str:
    tokens = tokens_of(sql.rstrip(), dialect) or []
    return tokens[bisect_left(tokens, offset, key=lambda token: token.start) - 1].text.lower()


def _named_by_text(table: exp.Table, sql: str, dialect: str) -> Iterator[TableRead | None]:
    """Yield what DuckDB's `query_table` reads, which is known if it is given one literal name."""
    match table.this.expressions:
        case [text] if text.is_string and not (name := parse_table_name(text.name)).file:
            if len(name.parts) > 1 or not cte_named(name.parts[0], table):
                # The text needs no quotes around a keyword, and SQL does.
                path = ".".join(map(quote, name.parts))
                span = _span(text)
                yield _read(path=path, span=span, whole=_call_around(span, sql, dialect))
        case _:
            yield None


def _written(part: exp.Expr) -> str:
    is_plain = isinstance(part, exp.Identifier) and part.name.isidentifier() and not part.comments
    return (f'"{part.name}"' if part.args.get("quoted") else part.name) if is_plain else part.sql()


def _span(*written: exp.Expr) -> Span:
    return written[0].meta.get("start", 0), written[-1].meta.get("end", -1) + 1


def qualifiers(table: exp.Table) -> tuple[Span, ...]:
    """Find each `raw.` in the columns that are written as `raw.orders.id`."""
    if table.alias or not table.db or table.parent_select is None:
        return ()
    return tuple(
        (_span(column.parts[0])[0], _span(column.args["table"])[0])
        for column in table.parent_select.find_all(exp.Column)
        if (column.db.lower(), column.table.lower()) == (table.db.lower(), table.name.lower())
    )


def _call_around(argument: Span, sql: str, dialect: str) -> Span:
    """Find the function call whose first argument this is."""
    tokens = tokens_of(sql, dialect) or []
    opening = max(
        index
        for index, token in enumerate(tokens)
        if token.token_type is TokenType.L_PAREN and token.start < argument[0]
    )
    steps = {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}
    depths = accumulate(steps.get(token.token_type, 0) for token in tokens[opening:])
    closing = opening + list(depths).index(0)
    return tokens[opening - 1].start, tokens[closing].end + 1
