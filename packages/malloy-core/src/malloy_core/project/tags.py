"""Which `#(dagster)` properties a definition may have, and which go together."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from malloy_core.project.manifest import Kind, Options
from malloy_core.project.tag_values import TagError

CHECK_PREFIXES = ("check_", "test_", "assert_")

_NO_TAGS = Options()
_OF_ASSETS = {"group", "owners", "tags", "deps"}
_OF_ROWS = {
    *("materialize", "partition_by", "local_time", "refresh", "watermark", "merge_key"),
    *("lookback", "on_change", "ignore", "valid_from", "valid_to", "updated_at", "into"),
    *("track", "column_types"),
}
_OF_BUILDS = _OF_ROWS | {
    *("table", "schema", "database", "full_refresh", "cluster_by", "indexes", "grants"),
    *("transient", "columns", "freshness_window", "optimize", "review", "zone_check"),
}
_DECLARED = (
    *("unique", "not_null", "accepted_values", "between", "references", "freshness"),
    *("assert_", "assert_empty"),
)
_OF_DATA = {*_DECLARED, "loaded_at", "blocking", "severity", "model_checks"}
ADDED_TO_DEFAULTS = ("tags", "grants", "assert_", "assert_empty")
"""Each entry of these replaces only the default of its own name."""
_OF_CHECKS = {"check", "check_on", "blocking", "severity", "scope", "review"}
_OF_SQL = {
    "connection": "In Malloy, name the connection in the code, as in warehouse.table('orders').",
    "descriptions": 'In Malloy, write #" TEXT above the field.',
}
_ALLOWED = {
    "a check": _OF_CHECKS | {"materialize", "optimize"},
    "a query that is not a check": _OF_ASSETS | _OF_BUILDS | _OF_DATA | {"check"},
    "a persisted source": _OF_ASSETS | _OF_BUILDS | _OF_DATA,
    "a source without #@ persist": _OF_ASSETS | _OF_DATA | {"materialize"},
    "a view without materialize=": _OF_ASSETS | {"materialize", "check", "optimize"},
    "a notebook": _OF_ASSETS,
}

_CONDITIONS: list[tuple[tuple[str, ...], Callable[[Options], object], str]] = [
    (
        ("refresh", "into", "cluster_by", "indexes", "transient"),
        lambda o: o.materialize not in ("view", "none"),
        "needs a table. Remove it, or write materialize=table",
    ),
    (
        ("database", "grants", "columns", "loaded_at", *_DECLARED),
        lambda o: o.materialize != "none",
        "has no meaning with materialize=none, which makes no asset. Remove one of the two",
    ),
    (
        ("refresh", "partition_by"),
        lambda o: o.materialize != "snapshot",
        "does not go with materialize=snapshot, which compares all rows in each run. Remove it",
    ),
    (
        ("refresh", "partition_by"),
        lambda o: not (o.partition_by and o.refresh == "incremental"),
        "cannot be used here: a table is either incremental or partitioned. Remove "
        "refresh=incremental or partition_by",
    ),
    (
        ("local_time",),
        lambda o: o.partition_by,
        "describes a partition column. Add partition_by=COLUMN",
    ),
    (
        ("watermark", "lookback", "on_change"),
        lambda o: o.refresh == "incremental",
        "belongs to an incremental table. Add refresh=incremental, or remove it",
    ),
    (("lookback",), lambda o: o.watermark, "counts back from a watermark. Add watermark=COLUMN"),
    (
        ("merge_key",),
        lambda o: o.refresh == "incremental" or o.materialize == "snapshot",
        "needs refresh=incremental or materialize=snapshot. Add one, or remove it",
    ),
    (
        ("ignore", "track", "valid_from", "valid_to", "updated_at"),
        lambda o: o.materialize == "snapshot",
        "belongs to a snapshot. Add materialize=snapshot, or remove it",
    ),
    (("track",), lambda o: not o.ignore, "already leaves out all other columns. Remove ignore"),
    (("column_types",), lambda o: o.into, "belongs to a seed. Add into=CONNECTION, or cast"),
    (
        ("full_refresh",),
        lambda o: o.refresh == "incremental" or o.partition_by or o.materialize == "snapshot",
        "cannot be false for a table that every run rebuilds. Add refresh=incremental or "
        "partition_by=COLUMN, or remove it",
    ),
    (("freshness",), lambda o: o.loaded_at, "needs a column of times. Add loaded_at=COLUMN"),
    (("loaded_at",), lambda o: o.freshness, 'needs a limit. Add freshness { error="1 day" }'),
    (
        ("blocking", "severity"),
        lambda o: o.check or any(getattr(o, name) for name in _DECLARED),
        "has no meaning on {role}, unless it declares checks such as unique=[id]. Remove it, or "
        "move it",
    ),
]
"""What must hold for some properties to be set, and what to say if it does not."""


def row_options(options: Options) -> dict[str, object]:
    """Return the options that are set, and that can change which rows a table holds."""
    return {name: getattr(options, name) for name in sorted(_OF_ROWS) if _is_set(options, name)}


def options_of(
    kind: Kind,
    own: dict[str, Any],
    defaults: dict[str, Any],
    *,
    check: bool,
    persist: bool,
    keyed: bool = False,
    in_sql: bool = False,
) -> Options:
    """Combine a definition's tags with those of its file's defaults that apply to it.

    A `keyed` source has a `primary_key:` or a `join_one:`, and so may have model checks.
    """
    check = own.get("check", check or (kind == "query" and defaults.get("check", False)))
    stores = own.get("materialize") in ("table", "view", "snapshot")
    if kind == "notebook":
        role = "a notebook"
    elif kind == "source":
        role = "a persisted source" if persist else "a source without #@ persist"
    elif check:
        role = "a check"
    elif kind == "view" and not stores:
        role = "a view without materialize="
    else:
        role = "a query that is not a check"
    allowed = _ALLOWED[role] | _OF_SQL.keys() if in_sql else _ALLOWED[role]
    for name in own.keys() - {"unused"}:
        if name in _OF_SQL and not in_sql:
            raise TagError(f'"{name}" is for SQL models. {_OF_SQL[name]}')
        if name not in allowed or (name == "materialize" and stores and "table" not in allowed):
            raise TagError(f'"{name.rstrip("_")}" has no meaning on {role}. Remove it, or move it.')
    if role != "a check" and own.get("blocking") and own.get("severity") == "warn":
        raise TagError(
            "severity=warn applies to every check that is declared here, so none would block. "
            "Remove one of the two tags, or declare the warnings on a source that extends this."
        )
    inherited = {name: value for name, value in defaults.items() if name in allowed}
    # A default that builds nothing must not turn off the checks too.
    hides = inherited.get("materialize") == "none" and role != "a check"
    if (role != "a query that is not a check" and not hides) or own.get("refresh"):
        inherited.pop("materialize", None)
    values = {**inherited, **own, "check": role == "a check"}
    for name in ADDED_TO_DEFAULTS:
        if own.get(name) or name == "tags":
            values[name] = {**inherited.get(name, {}), **own.get(name, {})}
    kept = {name: values.pop(name) for name in ("blocking", "severity") if keyed and name in values}
    options = replace(_without_unsuitable_defaults(values, own, role), **kept)
    _require_complete(options)
    return options


def _is_set(options: Options, name: str) -> bool:
    return bool(getattr(options, name) != getattr(_NO_TAGS, name))


def _without_unsuitable_defaults(values: dict[str, Any], own: dict[str, Any], role: str) -> Options:
    """Drop each default whose condition fails. For the definition's own tags that is an error."""
    if values.get("refresh") == "full":
        del values["refresh"]
    options = Options(**values)
    for names, holds, advice in _CONDITIONS:
        for name in sorted(names, key=own.__contains__):
            if name in values and _is_set(options, name) and not holds(options):
                if name in own:
                    raise TagError(f'"{name.rstrip("_")}" {advice.replace("{role}", role)}.')
                del values[name]
                options = Options(**values)
    return options


def _require_complete(options: Options) -> None:
    if options.refresh and not (options.watermark or options.merge_key):
        raise TagError(
            "An incremental table must know which rows to replace. Add watermark=COLUMN, "
            "merge_key=COLUMN or both."
        )
    names = ["_".join(columns) for columns in options.unique]
    if clash := next((name for name in names if names.count(name) > 1), None):
        raise TagError(f'Two checks would be named "unique_{clash}". Reorder the columns of one.')
    if clash := next((name for name in options.assert_ if name in options.assert_empty), None):
        raise TagError(f'Two checks would be named "{clash}". Rename one.')
    if options.materialize != "snapshot":
        return
    if not options.merge_key:
        raise TagError("A snapshot must know which rows are the same. Add merge_key=COLUMN.")
    columns = [*options.merge_key, *options.ignore, options.valid_from, options.valid_to]
    folded = [column.casefold() for column in columns]
    if twice := next((each for each in columns if folded.count(each.casefold()) > 1), None):
        raise TagError(
            f'"{twice}" is named by two of merge_key, ignore, valid_from and valid_to. Give each '
            "its own columns."
        )
