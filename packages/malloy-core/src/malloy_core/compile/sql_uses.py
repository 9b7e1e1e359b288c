"""Which columns a user's SQL uses, and how. sqlglot is slow to load, so import this on demand."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.qualify import qualify
from sqlglot.optimizer.scope import Scope, traverse_scope
from sqlglot.schema import MappingSchema

from malloy_core.compile.uses import How, Use
from malloy_core.dialects import sqlglot_dialect
from malloy_core.project.sql_blocks import cte_of, parse

Lookup = Callable[[str], tuple[Use, Sequence[str]] | None]
"""Given a table's name in the SQL, returns what stands for the table, and its columns."""

_CLAUSES: dict[str, How] = {
    **dict.fromkeys(("where", "having", "qualify", "connect"), "filter"),
    "group": "grouping",
    "distinct": "grouping",
}


@dataclass
class Relation:
    """What the columns and the rows of a query come from."""

    columns: list[tuple[str, set[Use]]] = field(default_factory=list)
    """With their names in lower case."""
    rows: set[Use] = field(default_factory=set)
    counted: set[Use] = field(default_factory=set)

    def values(self, name: str | None = None) -> set[Use]:
        return {use for own, uses in self.columns if name in (own, None) for use in uses}


def sql_uses(sql: str, dialect: str, lookup: Lookup) -> tuple[Relation, set[Use]] | None:
    """Return a query's result, and all the columns that it names. None if they cannot be told."""
    tree = parse(sql, dialect := sqlglot_dialect(dialect))
    if tree is None or tree.find(exp.Pivot, exp.Columns, exp.MatchRecognize):
        return None
    tree, tables = tree.copy(), dict[str, Relation]()
    for table in list(tree.find_all(exp.Table)):
        if table.name and not cte_of(table):
            if not (found := lookup(".".join(part.sql(dialect) for part in table.parts))):
                return None
            tables[label := f"table {len(tables)}"] = _table(*found)
            alias = table.args.get("alias") or exp.TableAlias(this=exp.to_identifier(table.name))
            for part, value in {"db": None, "catalog": None, "alias": alias}.items():
                table.set(part, value)
            table.set("this", exp.to_identifier(label))
    for name in tree.find_all(exp.Identifier):  # So that no dialect's rules of case come in.
        name.set("this", name.name.lower())
        name.set("quoted", True)
    for call in list(tree.find_all(exp.Dot)):  # sqlglot sees no column in `price.round(2)`.
        if isinstance(call.expression, exp.Func):
            _restore_columns(call.this)
    for column in tree.find_all(exp.Column):
        column.meta["written"] = True
    stars = (star.args.get(key) or () for star in tree.find_all(exp.Star) for key in star.arg_types)
    left_out = {n.name for parts in stars for part in parts for n in part.find_all(exp.Identifier)}
    schema = {
        label: {name: "UNKNOWN" for name, _ in table.columns} for label, table in tables.items()
    }
    try:
        tree = qualify(
            tree,
            dialect=dialect,
            schema=MappingSchema(dict(schema), dialect=dialect, normalize=False),
            validate_qualify_columns=False,
            allow_partial_qualification=True,
            quote_identifiers=False,
        )
        tracer = _Tracer(traverse_scope(tree), tables)
        result, named = tracer.relation(tree), tracer.written()
    except (SqlglotError, RecursionError):
        return None
    return result, named.union(*(t.values(name) for t in tables.values() for name in left_out))


def _restore_columns(node: exp.Expr) -> None:
    """Make columns of the bare names in an expression. After a dot, a name is a member's."""
    is_member = isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier)
    if isinstance(node, exp.Identifier):
        node.replace(exp.Column(this=node.copy()))
    elif is_member and isinstance(node.this, exp.Identifier):
        node.replace(exp.Column(this=node.expression.copy(), table=node.this.copy()))
    elif not isinstance(node, exp.Column | exp.Query | exp.DataType):
        for child in [node.this] if is_member else list(node.iter_expressions()):
            _restore_columns(child)


def _table(table: Use, columns: Sequence[str]) -> Relation:
    values = [(name.lower(), {table._replace(how="value", column=name)}) for name in columns]
    return Relation(values, {table._replace(how="rows")}, {table._replace(how="count")})


def _serving(how: How, uses: Iterable[Use]) -> set[Use]:
    return {use.serving(how) for use in uses}


class _Tracer:
    def __init__(self, scopes: Iterable[Scope], tables: dict[str, Relation]) -> None:
        self._scopes, self._tables = {id(each.expression): each for each in scopes}, tables
        self._relations: dict[int, Relation] = {}

    def written(self) -> set[Use]:
        """Return the columns that the text names, as a star does not."""
        return {
            use
            for scope in self._scopes.values()
            for column in scope.find_all(exp.Column)
            if column.meta.get("written")
            for use in self._column(column, scope)
            if use.column
        }

    def relation(self, query: exp.Expr) -> Relation:
        while isinstance(query, exp.Subquery):
            query = query.this
        if id(query) not in self._relations:
            self._relations[id(query)] = Relation()
            if isinstance(query, exp.SetOperation):
                found = self._set_operation(query)
            elif isinstance(query, exp.Select):
                found = self._select(query, self._scopes[id(query)])
            else:
                raise SqlglotError(f"{query.key} is not a query")
            is_cut = query.args.get("limit") or query.args.get("offset")
            if is_cut and (order := query.args.get("order")):
                ranked = self._uses(order, self._scopes[id(query)], found)
                found.rows |= _serving("filter", ranked)
            self._relations[id(query)] = found
        return self._relations[id(query)]

    def _set_operation(self, query: exp.SetOperation) -> Relation:
        left, right = self.relation(query.left), self.relation(query.right)
        found = Relation(left.columns, left.rows | right.rows, left.counted | right.counted)
        if not isinstance(query, exp.Union):
            found.rows |= _serving("filter", left.values() | right.values())
            return found
        if query.args.get("by_name"):
            names = dict.fromkeys(name for name, _ in left.columns + right.columns)
            found.columns = [(name, left.values(name) | right.values(name)) for name in names]
        else:
            pairs = zip(left.columns, right.columns, strict=False)
            found.columns = [(name, own | other) for (name, own), (_, other) in pairs]
        if query.args.get("distinct"):
            found.rows |= _serving("grouping", found.values())
        return found

    def _select(self, select: exp.Select, scope: Scope) -> Relation:
        sources = [self._source(each, scope) for _, each in scope.selected_sources.values()]
        found = Relation([], {use for each in sources for use in each.rows})
        found.counted = sources[0].counted if sources else set()
        for item in select.selects:
            if item.is_star:
                raise SqlglotError("The columns of a star are not known")
            uses = self._uses(item, scope)
            if any(not each.find(exp.Column) for each in item.find_all(exp.Count)):
                uses |= found.counted
            for window in select.args.get("windows") or () if item.find(exp.Window) else ():
                uses |= self._uses(window, scope)
            found.columns.append((item.alias_or_name.lower(), uses))
        for name, how in _CLAUSES.items():
            if clause := select.args.get(name):
                uses = self._uses(clause, scope, found)
                if name == "distinct" and not clause.args.get("on"):
                    uses = found.values()
                elif name == "distinct" and (order := select.args.get("order")):
                    found.rows |= _serving("filter", self._uses(order, scope, found))
                elif clause.args.get("all"):  # GROUP BY ALL
                    pairs = zip(select.selects, found.columns, strict=True)
                    uses = {
                        u for item, (_, own) in pairs if not item.find(exp.AggFunc) for u in own
                    }
                found.rows |= _serving(how, uses)
        for join in scope.find_all(exp.Join):
            for condition in filter(None, map(join.args.get, ("on", "match_condition"))):
                found.rows |= _serving("join", self._uses(condition, scope))
        return found

    def _source(self, source: exp.Expr | Scope, scope: Scope) -> Relation:
        """A function's rows, such as `UNNEST`'s, have one column, `*`, made of its arguments."""
        if isinstance(source, exp.Table) and source.name in self._tables:
            table = self._tables[source.name]
            renamed = zip(source.alias_column_names, table.columns, strict=False)
            columns = [(name, uses) for name, (_, uses) in renamed]
            return Relation(columns + table.columns[len(columns) :], table.rows, table.counted)
        rows = source.expression if isinstance(source, Scope) else source
        inner = rows.this if isinstance(rows, exp.Lateral) else rows
        if isinstance(inner, exp.Query):
            return self.relation(inner)
        if id(rows) not in self._relations:
            self._relations[id(rows)] = Relation()
            uses = self._uses(rows, scope)
            self._relations[id(rows)] = Relation([("*", uses)], _serving("join", uses))
        return self._relations[id(rows)]

    def _uses(self, root: exp.Expr, scope: Scope, result: Relation | None = None) -> set[Use]:
        """Return what an expression uses. In a clause, a bare name may be one of the `result`'s."""
        found: set[Use] = set()
        for node in root.walk(prune=lambda each: isinstance(each, exp.Select | exp.SetOperation)):
            if isinstance(node, exp.Select | exp.SetOperation):
                inner = self.relation(node)
                found |= (
                    inner.rows
                    if isinstance(node.parent, exp.Exists)
                    else inner.rows | inner.values()
                )
            elif isinstance(node, exp.Column) and result and not node.table:
                found |= result.values(node.name) or self._column(node, scope)
            elif isinstance(node, exp.Column | exp.TableColumn):
                found |= self._column(node, scope)
        return found

    def _column(self, column: exp.Column | exp.TableColumn, scope: Scope | None) -> set[Use]:
        """A table's own name, or `table.*` in an expression, stands for all its columns."""
        table, name = column.text("table"), None if column.is_star else column.name
        while scope:
            if (table or name) in scope.sources:
                source = self._source(scope.sources[table or column.name], scope)
                return source.values(name if table else None) | source.values("*")
            if not table:  # It may be a function's, whose columns sqlglot does not know.
                sources = (self._source(each, scope) for _, each in scope.selected_sources.values())
                if found := {use for each in sources for use in each.values("*")}:
                    return found
            scope = scope.parent
        return set()
