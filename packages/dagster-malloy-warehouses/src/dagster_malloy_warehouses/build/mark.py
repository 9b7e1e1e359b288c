"""The mark: a table's owner and state, kept in the last line of its comment.

Databases hold marks across releases, so this is a stored format. It is `Mark` as JSON, followed by
`[dagster-malloy:3]`. Format 1 is `[dagster-malloy:1]` alone, and `migrations` reads format 2.
"""

import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dagster_malloy_warehouses.adapter import Adapter, WriteConflict
from dagster_malloy_warehouses.build.eras import Eras
from dagster_malloy_warehouses.build.lags import Lags
from dagster_malloy_warehouses.build.migrations import Format2, from_format_2
from dagster_malloy_warehouses.build.recipe import Recipe
from dagster_malloy_warehouses.build.repairs import Repair
from dagster_malloy_warehouses.relations import Existing, Target
from malloy_core.cache import digest
from malloy_core.errors import DatabaseError, Remedy
from malloy_core.project.files import read_toml

VERSION = 3
_ENDING = re.compile(r"\[dagster-malloy:(\d+)\]\Z")


class UnmarkedTable(DatabaseError):
    """The target is a table or view that something else created."""


class MarkConflict(WriteConflict):
    """Another run has marked the target meanwhile. Our rows may have come before its, or after."""


class Owner(Struct, frozen=True, omit_defaults=True):
    """Who builds a table. `locate_project` gives `project`, `folder` and `packaged`."""

    project: str
    folder: str
    definition: str
    """The definition's file and name."""
    target_schema: str | None = None
    packaged: bool = True
    """Whether `project` is the name in a pyproject.toml, rather than the end of a path."""
    skipped_database: str | None = None
    """The `database=` that the build asked for, where the connection has only its own."""
    environment: str = ""
    """Empty in production."""
    place: str = ""
    """From `place_of`. It tells apart the projects that have no name. Older marks lack it."""

    def is_same_project(self, new: "Owner") -> bool:
        """Tell whether a build is by the project of this stored owner. Only named ones move."""
        if self.packaged and new.packaged:
            return self.project == new.project
        if self.place:
            return self.place == new.place
        if new.packaged:  # It may have been given its name since.
            return self.definition == new.definition
        return self.project == new.project

    def is_same_definition(self, other: "Owner") -> bool:
        return (self.folder, self.definition) == (other.folder, other.definition)

    def is_same_folder(self, new: "Owner") -> bool:
        """Tell whether a build is by the same folder of the same project as this stored owner."""
        same = self.folder == new.folder or self.place == new.place
        return same and self.is_same_project(new)


class Write(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A recent build of some partitions. See `recent_writes`."""

    began: datetime
    extents: tuple[str, ...]
    """Empty if they are no longer known."""
    earliest: datetime | None = None
    """If it stands for several builds, when the first began. `began` is then that of the last."""


class RolledUp(Struct, frozen=True, array_like=True):
    """What a rollup was built from. It is recorded once the rows are published."""

    code: str
    inputs: str
    """These two are hashes. The rollup holds the current rows while both stay the same."""
    time: datetime
    rows: int
    is_verified: bool
    """Its build verified the `join_one`s and primary keys that it uses."""


class Mark(Struct, frozen=True, omit_defaults=True):
    """What we know of a table or view of ours. Format 1 has only its `version`."""

    version: int = VERSION
    owner: Owner | None = None
    strategy: str = ""
    keys: tuple[str, ...] = ()
    """The strategy's columns, such as those of the partitions. Only one that keeps rows has any."""
    began: datetime | None = None
    """When its build began: by the server's clock on Postgres, and elsewhere by the run's own."""
    fingerprint: str = ""
    """Changes with each edit to its query, or to one upstream. Empty if the code is not known."""
    revision: str = ""
    """Changes whenever a build finds it outdated: after an edit, but also after a new tag, seed
    file or release, here or upstream."""
    recipe: Recipe | None = None
    mixed: bool = False
    """The table also holds rows that earlier code built. A snapshot is meant to, so it never is."""
    eras: Eras = ()
    """Which code wrote which rows, if there are several. Format 2 did not record that."""
    repairs: tuple[Repair, ...] = ()
    seen: tuple[datetime, ...] = ()
    """Its own latest repairs, and the recent ones of its inputs that it was built from."""
    rolled_back: str = ""
    """The `Since.request` of a snapshot's last repair, which a retry must not do again."""
    checks: tuple[str, ...] = ()
    """Hashes of the checks that have run since the table was last outdated. One that failed when
    it last ran starts with `!`."""
    givens: tuple[str, ...] = ()
    """The givens that were set for one run, and shaped rows that it holds or was built from."""
    proof: str = ""
    """For `skip_unchanged`, a hash of its SQL and of the data that it read."""
    data_version: str = ""
    writes: tuple[Write, ...] = ()
    lags: Lags | None = None
    rebuilt: datetime | None = None
    """When an incremental table last held no more than its query gave."""
    rows: int | None = None
    """How many rows an incremental table's runs have left it, if all of them were counted."""
    rolled_up: RolledUp | None = None
    format_2: Format2 | None = None
    old_fingerprint: str | None = None
    """What a reader's mark of format 2 has for the same code, if that is not `fingerprint`."""

    @property
    def keeps_rows(self) -> bool:
        """Whether the table may hold rows that its source has lost."""
        return bool(self.keys)

    @property
    def code(self) -> str:
        """The fingerprint for its readers, which also changes when a mixed table is refreshed."""
        return self.fingerprint + "+" * self.mixed

    @property
    def old_code(self) -> str:
        """`code`, for the readers whose marks are of format 2."""
        old = self.old_fingerprint
        return self.code if old is None else old + "+" * self.mixed

    def merged_with(self, stored: "Mark | None") -> "Mark":
        """Return the mark of these rows together with some that were stored before."""
        return replace(self, givens=tuple(sorted({*self.givens, *(stored or self).givens})))

    def pending(self) -> "Mark":
        """Return the mark that is true before the new rows are stored as well as after."""
        unknown = replace(self, fingerprint="", recipe=None, format_2=None, rows=None)
        unknown = replace(unknown, rolled_back="", old_fingerprint=None)
        return replace(unknown, proof="", data_version="", writes=(), seen=(), rolled_up=None)


def locate_project(models: Path) -> tuple[str, str, bool]:
    """Return the project's name, the models' folder in it, and whether a pyproject.toml says so."""
    models = models.resolve()
    folder = models.parent if models.is_file() else models
    for root in (folder, *folder.parents):
        if name := _project_name(root / "pyproject.toml"):
            return name, folder.relative_to(root).as_posix(), True
    return "/".join(folder.parts[1:][-2:]), ".", False


def place_of(models: Path) -> str:
    """Return a hash of a folder's path. An installed package has the same wherever Python is."""
    return digest(re.split("/(?:site|dist)-packages/", models.resolve().as_posix())[-1])[:12]


def _project_name(file: Path) -> str:
    settings = read_toml(file)
    project = settings.get("project") or settings.get("tool", {}).get("poetry", {})
    return re.sub(r"[-_.]+", "-", project.get("name", "")).lower()  # As PyPI compares names.


def marked(description: str, mark: Mark, limit: int | None = None) -> str:
    """Return the comment for an object of ours, with the description cut to fit in `limit`."""
    members = msgspec.json.encode(replace(mark, version=VERSION)).decode()
    line = f"{members} [dagster-malloy:{VERSION}]"
    text = description.strip()[: limit and max(0, limit - len(line) - 2)]
    return f"{text}\n\n{line}" if text else line


def parse_mark(comment: str) -> Mark | None:
    """Return the mark that ends a comment, unless there is none or it is damaged."""
    line = comment.rstrip().rpartition("\n")[2]
    ending = _ENDING.search(line)
    if ending is None:
        return None
    version, members = int(ending[1]), line[: ending.start()]
    try:
        if version == 2:
            return msgspec.convert(from_format_2(msgspec.json.decode(members, type=dict)), Mark)
        return msgspec.json.decode(members, type=Mark) if version == VERSION else Mark(version)
    except (msgspec.DecodeError, msgspec.ValidationError):
        return None


def read_mark(adapter: Adapter, target: Target) -> Mark | None:
    """Return the target's mark, or None if the target is missing or not ours."""
    existing = adapter.inspect(target)
    return parse_mark(existing.comment) if existing else None


def change_mark(
    adapter: Adapter, target: Target, seen: Mark, change: Callable[[Mark], Mark]
) -> Mark | None:
    """Rewrite the mark that was `seen`. Returns None if another run has built the table since."""

    def rewrite() -> Mark | None:
        existing = adapter.inspect(target)
        mark = existing and parse_mark(existing.comment)
        if not (existing and mark and mark.began == seen.began):
            return None
        description, mark = existing.comment.rstrip().rpartition("\n")[0], change(mark)
        comment = marked(description, mark, adapter.max_comment_characters)
        adapter.set_comment(target, existing.kind, comment)
        return mark

    return adapter.run_exclusively(target, rewrite)


def as_recorded(adapter: Adapter, target: Target, owner: Owner) -> Owner:
    """Keep apart the builds for two databases that a connection takes for the same."""
    skips = adapter.skips_database(target)
    return replace(owner, skipped_database=target.database) if skips else owner


def is_ours(comment: str) -> bool:
    """Tell whether a comment ends with a mark that this release understands."""
    mark = parse_mark(comment)
    return mark is not None and mark.version <= VERSION


def claim(target: Target, existing: Existing, owner: Owner | None, adopt: bool) -> None:
    """Raise if this owner may not replace what is there."""
    what = f'The {existing.kind} "{target}"'
    rename = "Rename the target with #(dagster) table=NAME"
    if existing.kind not in ("table", "view"):
        raise DatabaseError(
            f"{what} is in the way, and only plain tables and views are replaced. "
            f"{rename}, or drop it."
        )
    if adopt:
        return
    mark, error, advice = parse_mark(existing.comment), DatabaseError, ""
    if mark is None and _ENDING.search(existing.comment.rstrip()):
        fault = "has a comment whose last line, the mark of dagster-malloy, was edited"
    elif mark is None:
        error, fault = UnmarkedTable, "was not created by dagster-malloy"
    elif mark.version > VERSION:
        raise DatabaseError(f"{what} was built by a newer dagster-malloy. Upgrade this one.")
    elif not (fault := _other_owner(mark.owner, owner)):
        return
    elif (
        (old := mark.owner)
        and owner
        and not (old.is_same_project(owner) or (old.packaged and owner.packaged))
    ):
        advice = (
            " Only a project with a name may move. If this one has moved, name the project, with "
            "`name` under [project] in a pyproject.toml above its models, and adopt the table once."
        )
    raise error(
        f"{what} {fault}, so it is left alone.{advice} {rename}, or drop the {existing.kind}.",
        remedy=Remedy.ADOPT,
    )


def is_foreign(mark: Mark | None, owner: Owner | None) -> bool:
    """Tell whether only `adopt` lets this owner build over what has this mark."""
    return mark is None or bool(_other_owner(mark.owner, owner))


def _other_owner(old: Owner | None, new: Owner | None) -> str:
    """Say how the table's owner differs from the build's, if that matters."""
    if old is None:
        return ""
    if new is None:
        return f'belongs to the project "{old.project}"'
    if not old.is_same_project(new):
        if not old.packaged:
            return f'was built by {old.definition} in another folder, which ends in "{old.project}"'
        return f'belongs to {old.definition} of the project "{old.project}", not to "{new.project}"'
    if old.environment != new.environment:
        place = f'the environment "{old.environment}"' if old.environment else "production"
        return f"belongs to {place}"
    if (old.target_schema or "").lower() != (new.target_schema or "").lower():
        was, now = (
            f'the target schema "{name}"' if name else "no target schema"
            for name in (old.target_schema, new.target_schema)
        )
        return f"was built with {was}, and this build has {now}"
    if old.skipped_database != new.skipped_database:
        was, now = (
            f'the database "{name}"' if name else "the connection's database"
            for name in (old.skipped_database, new.skipped_database)
        )
        return f"was built for {was} and this build is for {now}, which are the same here"
    return ""
