"""Writes `#(dagster)` tags and descriptions, for SQL files and for Malloy."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from dagster_malloy.dbt_import.project import PLAIN
from malloy_core.compile.linker import quote_name

Tags = dict[str, Any]
"""A value is a text, a flag, a list or a mapping."""

_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})")
_WIDTH = 100 - len("-- #(dagster) ")
_GROUPS = [
    names.split()
    for names in (
        "review",
        "defaults check connection into materialize database schema table group owners tags grants "
        "transient cluster_by indexes zone_check deps",
        "refresh watermark merge_key lookback on_change full_refresh updated_at track valid_from "
        "valid_to",
        "column_types",
        "unique not_null accepted_values between references loaded_at freshness blocking severity",
        "assert assert_empty",
        "columns",
        "descriptions",
    )
]
"""The tags in the order in which they are written. Each group starts a line."""
_ONE_A_LINE = {"descriptions", "assert", "assert_empty"}


def header(description: str | None, tags: Tags, prefix: str = "-- ") -> str:
    """Return the lines above a definition. In a SQL file, at least one has `#(dagster)`."""
    lines: list[str] = []
    for group in _GROUPS:
        first = len(lines)
        for name in (name for name in group if name in tags):
            for text in _written(name, tags[name]):
                if lines[first:] and name not in _ONE_A_LINE and len(lines[-1] + text) < _WIDTH:
                    lines[-1] += f" {text}"
                else:
                    lines.append(text)
    assert tags.keys() <= {name for group in _GROUPS for name in group}, tags
    described = [f'#" {line}' for line in (description or "").strip().splitlines()]
    tagged = [f"#(dagster) {line}" for line in lines or [""] * bool(prefix)]
    return "".join(f"{prefix}{line.rstrip()}\n" for line in described + tagged)


def _written(name: str, value: Any) -> Iterator[str]:
    if not isinstance(value, Mapping):
        yield _property(name, value)
        return
    line = ""
    for entry in (_property(key, each) for key, each in value.items()):
        if line and (name in _ONE_A_LINE or len(f"{name} {{ {line} {entry} }}") > _WIDTH):
            yield f"{name} {{ {line} }}"
            line = ""
        line = f"{line} {entry}".lstrip()
    if line:
        yield f"{name} {{ {line} }}"


def _property(name: str, value: Any) -> str:
    key = name if PLAIN.fullmatch(name) else quote_name(name)
    return key if value is True else f"{key}={_value(value)}"


def _value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    text = str(value)
    if _NUMBER.fullmatch(text) or (PLAIN.fullmatch(text) and text not in ("true", "false", "null")):
        return text
    # These end a line for some readers, though JSON lets them stand.
    quoted = json.dumps(text, ensure_ascii=False)
    return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", quoted)
