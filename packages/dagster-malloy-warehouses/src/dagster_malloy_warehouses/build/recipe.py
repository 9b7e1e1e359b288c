"""What a table is built from, and the one comparison of that with what it was built from before."""

from collections.abc import Iterable

from msgspec import Struct

from malloy_core.cache import digest

MAX_INPUTS = 16
"""A recipe names this many, since people read comments and databases limit their size."""
NEW_RELEASE = "this release of dagster-malloy writes other SQL for it"


class InputVersion(Struct, frozen=True, array_like=True):
    """A table or view of ours that a query reads. All but `name` are short hashes."""

    name: str
    place: str
    """Its schema and table in production."""
    fingerprint: str
    revision: str
    """See `Mark.fingerprint` and `Mark.revision`."""
    malloy: str = ""
    """See `Recipe.all_malloy`. It shows that an input is unedited even if its fingerprint was
    worked out anew, as when its table was dropped after an upgrade."""

    def is_edit_of(self, then: "InputVersion") -> bool:
        is_same_malloy = self.malloy and self.malloy == then.malloy
        return self.fingerprint != then.fingerprint and not is_same_malloy


class Recipe(Struct, frozen=True, omit_defaults=True):
    """A table's own code, its settings and its inputs, as hashes."""

    sql: str = ""
    """The compiled SQL, which stays the same when an unused field or a comment is edited."""
    unamended: str = ""
    """The SQL without the corrections made since mark format 2, if that differs."""
    malloy: str = ""
    """The definitions and givens that the SQL was compiled from, and the result's column names."""
    compiler: str = ""
    settings: str = ""
    """The tags that shape the table, and the contents of a seed's files."""
    inputs: tuple[InputVersion, ...] = ()
    from_environment: tuple[str, ...] = ()
    """For a view in an environment, the places of the inputs that it reads there."""

    @property
    def all_malloy(self) -> str:
        """A hash of the Malloy behind its rows, here and upstream, that no release changes."""
        return digest(self.malloy, [each.malloy or each.fingerprint for each in self.inputs])

    def is_upgrade_of(self, then: "Recipe") -> bool:
        """Tell whether other SQL comes of a new release. Any one sign could come of an edit too."""
        is_same_sql = (self.unamended or self.sql) == (then.unamended or then.sql)
        return (self.compiler != then.compiler) + (self.malloy == then.malloy) + is_same_sql >= 2

    def version_of(self, other: InputVersion) -> InputVersion | None:
        """Return this recipe's version of an input, which may have been moved or renamed."""
        in_place = (each for each in self.inputs if each.place == other.place)
        named = (each for each in self.inputs if each.name == other.name)
        return next(in_place, None) or next(named, None)


class Difference(Struct, frozen=True):
    """Why a table is outdated."""

    reason: str
    is_edit: bool = False
    """The query's logic has changed, so new rows must not be mixed with the stored ones."""


def compare(stored: Recipe, wanted: Recipe) -> Difference | None:
    """Return the gravest difference, or None if the table was built from the wanted recipe.

    An input that only `stored` has is no difference: a run may not know all the loads.
    """
    if stored.sql != wanted.sql and not wanted.is_upgrade_of(stored):
        return Difference("its SQL changed", is_edit=True)
    pairs = [(stored.version_of(now), now) for now in wanted.inputs]
    for then, now in pairs:
        if then and now.is_edit_of(then):
            return Difference(f"the query `{now.name}` changed", is_edit=True)
    if stored.settings != wanted.settings:
        return Difference("its tags or seed file changed")
    for then, now in pairs:
        if not then:
            return Difference(f"its last build did not read our table of `{now.name}`")
        if then.place != now.place:
            return Difference(f"`{now.name}` has moved to another table")
        if (then.fingerprint, then.revision) != (now.fingerprint, now.revision):
            return Difference(f"`{now.name}` was outdated, and has been built since")
    return Difference(NEW_RELEASE) if stored.sql != wanted.sql else None


def bounded(inputs: Iterable[InputVersion]) -> tuple[InputVersion, ...]:
    """Return the inputs, with one entry for all those past `MAX_INPUTS`."""
    inputs = tuple(inputs)
    if len(inputs) <= MAX_INPUTS:
        return inputs
    rest = inputs[MAX_INPUTS - 1 :]
    names, *hashes = (
        digest([getattr(each, member) or each.fingerprint for each in rest])[:6]
        for member in InputVersion.__struct_fields__
    )
    # The name tells the sets apart, so that one more input does not pass for an edit.
    return (*inputs[: MAX_INPUTS - 1], InputVersion(f"{len(rest)} others ({names})", *hashes))
