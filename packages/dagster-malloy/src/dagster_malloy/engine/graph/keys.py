"""Asset keys, from Malloy's names and from paths, in the characters that Dagster allows."""

import keyword
import posixpath
import re
from collections.abc import Container, Iterable

from dagster_malloy.engine.models import Key

_FORBIDDEN = re.compile(r"[^A-Za-z0-9_]")
_RESERVED = {
    *keyword.kwlist,
    *("context", "conf", "config", "meta", "arg_dict", "input_arg_dict", "output_arg_dict"),
    *("dict", "int", "str", "float", "bool", "input", "output", "type"),
}


def plain_name(name: str) -> str:
    """Transliterate a name, and turn all but letters, digits and `_` into `_`."""
    if not name.isascii():
        from anyascii import anyascii

        name = anyascii(name)
    return _FORBIDDEN.sub("_", name) or "_"


def asset_key(parts: Iterable[str]) -> Key:
    """Return the key with these parts. A lone part that Dagster reserves gets a `_`."""
    path = [plain_name(part) for part in parts]
    return (f"{path[0]}_",) if len(path) == 1 and path[0] in _RESERVED else tuple(path)


def source_key(key: Key, upstream: Container[Key]) -> Key:
    """Return a source's key, with a suffix if the table that it reads has the same key."""
    return (*key[:-1], f"{key[-1]}_source") if key in upstream else key


def file_prefix(file: str) -> list[str]:
    """Return `DIR/STEM` for a model file."""
    return posixpath.splitext(file)[0].split("/")
