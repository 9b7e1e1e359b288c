"""Which tables the names at a place in a query can belong to."""

from collections.abc import Iterator

from sqlglot import exp


def tables_around(node: exp.Expr) -> Iterator[list[exp.Expr]]:
    """Yield the FROM items that a node can see, for each query around it, from the nearest."""
    path = [node]
    while (above := path[-1].parent) is not None:
        if isinstance(above, exp.Select) and path[-1].arg_key != "with_":
            clauses = filter(None, [above.args.get("from_"), *(above.args.get("joins") or ())])
            items = [clause.this for clause in clauses]
            # An item sees at most those before it.
            own = (at for at, item in enumerate(items) if any(item is each for each in path))
            if visible := items[: next(own, None)]:
                yield visible
        path.append(above)


def only_name(items: list[exp.Expr]) -> exp.Identifier | None:
    """Return what qualifies the columns of these FROM items, if there is one and it has a name."""
    if len(items) != 1 or items[0].args.get("pivots"):
        return None
    alias = items[0].args.get("alias")
    name = alias.this if alias else items[0].this
    return name if isinstance(name, exp.Identifier) else None
