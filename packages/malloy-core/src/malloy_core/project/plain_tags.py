"""Reads the plainest tags as Malloy would, which saves a project of SQL models starting V8.

It judges nothing: whatever is not plain, or is given twice, is left to Malloy's own parser.
"""

import json
import re
from collections.abc import Iterable
from typing import Any

_TOKEN = re.compile(
    r"""[ \t]*(?: ([A-Za-z_]\w*|0|-?[1-9]\d{0,14})(?![^ \t=,\]{}])
      | ("(?:[^"\\\x00-\x1f]|\\["\\n])*")(?![^ \t,\]}]) | ([=,\[\]{}]) )""",
    re.VERBOSE | re.ASCII,
)
_PREFIX = "#(dagster) "
_MAX_DEPTH = 3


def plain_tags(notes: Iterable[str]) -> dict[str, Any] | None:
    """Return the properties of some `#(dagster)` lines as the bridge does, or None."""
    tags: dict[str, Any] = {}
    try:
        for note in notes:
            if _properties(tokens := _tokens(note), tags, 0) or tokens:
                return None
    except (ValueError, IndexError):
        return None
    return tags


def _tokens(note: str) -> list[str]:
    """Return a line's tokens, from the last to the first."""
    tokens, place, note = [], len(_PREFIX), note.rstrip(" ")
    while note.startswith(_PREFIX) and (token := _TOKEN.match(note, place)):
        tokens.append(token[token.lastindex or 0])
        place = token.end()
    _require(tokens and place == len(note))
    return tokens[::-1]


def _properties(tokens: list[str], into: dict[str, Any], depth: int) -> bool:
    """Take properties up to the end or a closing brace, and tell whether it was a brace."""
    while tokens:
        if (name := tokens.pop()) == "}":
            return True
        _require(name.isidentifier() and not name.startswith("__") and depth < _MAX_DEPTH)
        sign = tokens.pop() if tokens[-1:] in (["="], ["{"]) else ""
        if sign == "{":
            inner = into.setdefault(name, {})
            _require(isinstance(inner, dict) and _properties(tokens, inner, depth + 1) and inner)
        else:
            _require(name.lower() not in map(str.lower, into))
            into[name] = _value(tokens, depth) if sign else True
    return False


def _value(tokens: list[str], depth: int) -> Any:
    token = tokens.pop()
    if token != "[":
        _require(token not in "=,]{}")
        return json.loads(token) if token.startswith('"') else token
    _require(depth < _MAX_DEPTH)
    items: list[Any] = []
    while tokens[-1] != "]":
        _require(not items or tokens.pop() == ",")
        items.append(_value(tokens, depth + 1))
    tokens.pop()
    return items


def _require(condition: object) -> None:
    if not condition:
        raise ValueError
