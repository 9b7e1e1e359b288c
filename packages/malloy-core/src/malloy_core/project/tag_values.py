"""The name and value of each `#(dagster)` property, read one at a time.

The bridge hands over text, flags, lists and mappings; a number is text. A reader raises
`TypeError` or `ValueError` for a value of the wrong form.
"""

import re
from collections.abc import Callable
from datetime import timedelta
from keyword import iskeyword
from typing import Any, TypeVar

from malloy_core.errors import suggestion
from malloy_core.project.manifest import Freshness, Options
from malloy_core.redaction import redact

T = TypeVar("T")

_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *(s|m|h|d|w|(?:second|minute|hour|day|week)s?)")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_NO_NAMES = ("true", "false", "")
_A_DURATION = "in seconds, minutes, hours, days or weeks"


class TagError(ValueError):
    """A tag is wrong. The caller knows where."""


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _name(value: Any) -> str:
    _require(isinstance(value, str) and value)
    return str(value)


def _list(item: Callable[[Any], T], *, empty: bool = True) -> Callable[[Any], tuple[T, ...]]:
    def read(value: Any) -> tuple[T, ...]:
        _require(empty or value != [])
        return tuple(dict.fromkeys(map(item, value if isinstance(value, list) else [value])))

    return read


def _mapping(item: Callable[[Any], T]) -> Callable[[Any], dict[str, T]]:
    def read(value: Any) -> dict[str, T]:
        _require(isinstance(value, dict) and "=" not in value)
        return {key: item(each) for key, each in value.items()}

    return read


def _choice(*choices: str) -> Callable[[Any], str]:
    return lambda value: choices[choices.index(_name(value).lower())]


def _flag(value: Any) -> bool:
    return value if isinstance(value, bool) else _choice("true", "false")(value) == "true"


def _label(value: Any) -> str:
    return "" if value is True or value == "" else _name(value)


def _text(value: Any) -> str:
    _require(isinstance(value, str | bool))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _description(value: Any) -> str:
    _require(isinstance(value, str))
    return redact(value)


def _partition_columns(value: Any) -> dict[str, str]:
    return _mapping(_name)(value if isinstance(value, dict) else {"": value})


def _duration(value: Any) -> timedelta:
    match = _DURATION.fullmatch(_name(value).strip().lower())
    if match is None:
        raise ValueError
    return timedelta(seconds=float(match[1]) * _SECONDS[match[2][0]])


def _age(value: Any) -> timedelta:
    _require(age := _duration(value))
    return age


def read_age(text: str) -> timedelta:
    """Read an age that a caller gives as a tag would, such as "1 day". Raises `ValueError`."""
    return _duration(text)


def _lookback(value: Any) -> timedelta | int | float:
    if not _NUMBER.fullmatch(_name(value)):
        return _duration(value)
    _require(float(value) >= 0)
    return float(value) if "." in value else int(value)


def _grants(value: Any) -> dict[str, tuple[str, ...]]:
    grants = _mapping(_list(_name))(value)
    # A privilege is a keyword in SQL, and so cannot be quoted.
    _require(all(re.fullmatch("[A-Za-z]+", privilege) for privilege in grants))
    return {privilege.lower(): roles for privilege, roles in grants.items()}


def _type(value: Any) -> str:
    # A type is written into SQL, and cannot be quoted.
    _require(re.fullmatch(r"[A-Za-z][\w. ]*(\([\w, ]+\))?[\w ]*(\[\])*", _name(value)))
    return str(value)


def _bounds(value: Any) -> tuple[str | None, str | None]:
    _require(isinstance(value, list))
    low, high = (None if _name(bound).lower() == "null" else bound for bound in value)
    _require(low or high)
    if low and high and _NUMBER.fullmatch(low) and _NUMBER.fullmatch(high):
        _require(float(low) <= float(high))
    return low, high


def _reference(value: Any) -> tuple[str, str]:
    owner, _, column = _name(value).rpartition(".")
    return _name(owner), _name(column)


def _freshness(value: Any) -> Freshness:
    limits = Freshness(**_mapping(_age)(value))
    _require(limits.warn or limits.error)
    _require(not (limits.warn and limits.error) or limits.warn <= limits.error)
    return limits


_names, _columns = _list(_name), _list(_name, empty=False)
_PROPERTIES: dict[str, tuple[Callable[[Any], object], str]] = {
    "materialize": (
        _choice("table", "view", "snapshot", "none"),
        "materialize=table, view, snapshot or none. An incremental table is refresh=incremental",
    ),
    "table": (_name, "table=NAME"),
    "schema": (_name, "schema=NAME"),
    "database": (_name, "database=NAME"),
    "group": (_name, "group=NAME"),
    "owners": (_names, 'owners=["team:data"]'),
    "tags": (_mapping(_label), "tags { key=value }"),
    "deps": (_names, 'deps=["raw/orders"]'),
    "partition_by": (
        _partition_columns,
        "partition_by=COLUMN or partition_by { DIMENSION=COLUMN }",
    ),
    "local_time": (_flag, "local_time or local_time=false"),
    "refresh": (_choice("full", "incremental"), "refresh=incremental or full"),
    "watermark": (_name, "watermark=COLUMN"),
    "merge_key": (_columns, "merge_key=COLUMN or merge_key=[a, b]"),
    "lookback": (_lookback, f'lookback="3 days", {_A_DURATION}, or a number such as lookback=100'),
    "on_change": (_choice("rebuild", "keep"), "on_change=keep or rebuild"),
    "full_refresh": (_flag, "full_refresh=false"),
    "ignore": (_names, "ignore=[a, b]"),
    "track": (_columns, "track=[a, b]"),
    "valid_from": (_name, "valid_from=NAME"),
    "valid_to": (_name, "valid_to=NAME"),
    "updated_at": (_name, "updated_at=COLUMN"),
    "into": (_name, "into=CONNECTION"),
    "column_types": (_mapping(_type), 'column_types { zip="varchar(5)" }'),
    "cluster_by": (_names, "cluster_by=[a, b]"),
    "indexes": (_list(_columns), "indexes=[id, [a, b]]"),
    "grants": (_grants, "grants { select=[ROLE] }"),
    "transient": (_flag, "transient or transient=false"),
    "connection": (_name, "connection=NAME"),
    "descriptions": (_mapping(_description), 'descriptions { COLUMN="What it holds." }'),
    "review": (_name, 'review="REASON"'),
    "check": (_flag, "check, check=MODEL or check=false"),
    "blocking": (_flag, "blocking or blocking=false"),
    "model_checks": (_flag, "model_checks or model_checks=false"),
    "zone_check": (_flag, "zone_check=false"),
    "optimize": (_flag, "optimize=false"),
    "severity": (_choice("warn", "error"), "severity=warn or error"),
    "scope": (_choice("partition", "table"), "scope=table or partition"),
    "unique": (_list(_columns), "unique=[id, [a, b]]"),
    "not_null": (_names, "not_null=[a, b]"),
    "accepted_values": (
        _mapping(_list(_text, empty=False)),
        'accepted_values { COLUMN=[placed, "in transit"] }',
    ),
    "between": (
        _mapping(_bounds),
        "between { COLUMN=[0, 100] }, with the lower bound first and null for an open end",
    ),
    "references": (_mapping(_reference), 'references { customer_id="customers.id" }'),
    "assert": (_mapping(_name), 'assert { NAME="amount >= 0" }'),
    "assert_empty": (_mapping(_name), 'assert_empty { NAME="MACRO(ARGUMENTS)" }'),
    "columns": (_mapping(_name), 'columns { id=number amount="decimal(16,2)" }'),
    "loaded_at": (_name, "loaded_at=COLUMN"),
    "freshness": (
        _freshness,
        f'freshness {{ warn="12 hours" error="1 day" }}, {_A_DURATION}, with warn the shorter',
    ),
}


def _read(name: str, value: Any, convert: Callable[[Any], T], usage: str) -> T:
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError):
        raise TagError(f'The value of "{name}" is not valid. Write {usage}.') from None


def read_tags(tags: dict[str, Any]) -> dict[str, Any]:
    """Check each property's name and value, and return the values as `Options` takes them."""
    values: dict[str, Any] = {}
    for name, value in tags.items():
        if name not in _PROPERTIES:
            hint = suggestion(name, _PROPERTIES) or f" Known: {', '.join(_PROPERTIES)}."
            raise TagError(f'#(dagster) has no property "{name}".{hint}')
        convert, usage = _PROPERTIES[name]
        field = f"{name}_" if iskeyword(name) else name
        # `-name`, which comes as None, removes the file's default.
        if value is None and name == "blocking":
            values[name] = False
        elif name == "check" and isinstance(value, str) and value.lower() not in _NO_NAMES:
            values |= {"check": True, "check_on": value}
        elif value is None or (value is False and convert is not _flag):
            values[field] = getattr(Options(), field)
        else:
            values[field] = _read(name, value, convert, usage)
    return values


def read_persist(tags: dict[str, Any]) -> dict[str, Any]:
    """Return what the keys of `#@ persist`, in Malloy Publisher's spelling, mean as `Options`."""
    rest = {name: value for name, value in tags.items() if name != "persist"}
    if isinstance(key := rest.get("merge_key"), str):
        rest["merge_key"] = [column.strip() for column in key.split(",")]
    shared = [name for name in ("refresh", "watermark", "merge_key") if name in rest]
    values = read_tags({name: rest.pop(name) for name in shared})
    if "name" in rest:
        values |= _read("name", rest.pop("name"), _target, '#@ persist name="SCHEMA.TABLE"')
    if isinstance(freshness := rest.get("freshness"), dict):
        del rest["freshness"]
        rest |= {f"freshness.{name}": value for name, value in freshness.items()}
    if (name := "freshness.window") in rest:
        values["freshness_window"] = _read(name, rest.pop(name), _age, f'{name}="24h"')
    return {**values, "unused": tuple(rest)}


def _target(name: Any) -> dict[str, str]:
    parts = [_name(part) for part in _name(name).split(".")]
    _require(len(parts) <= 3)
    return dict(zip(("table", "schema", "database"), reversed(parts), strict=False))
