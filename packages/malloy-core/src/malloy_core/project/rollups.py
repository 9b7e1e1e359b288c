"""The rollups that a source's `#@ preaggregate` lines declare: one definition for each grain."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from malloy_core.cache import digest
from malloy_core.errors import suggestion
from malloy_core.project.manifest import Definition, Options, Reference
from malloy_core.project.tag_values import TagError

_KEYS = ("preaggregate", "grain", "namespace")
_NAME = r"\s*(?:`([^`]+)`|(\w+))\s*"
_LONGEST_NAME = 50
"""Postgres allows 63 bytes."""
_SHARED_TAGS = ("group", "owners", "tags", "schema", "database", "grants", "transient")
"""What a rollup takes from its source's tags, and from its file's."""


class DeclarationError(TagError):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


def rollups_of(source: dict[str, Any], defaults: dict[str, Any]) -> Iterator[Definition]:
    """Yield the rollups of a definition in the bridge's outline, which has its `options`."""
    declared: dict[tuple[str, tuple[str, ...]], dict[str, Any]] = {}
    for note in source.get("preaggregates", ()):
        if note["tags"].get("preaggregate") is False:
            declared = {key: each for key, each in declared.items() if key[0] != note["measure"]}
        else:
            declared[note["measure"], _grain_of(note)] = note
    grains: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for (_, grain), note in declared.items():
        grains.setdefault(grain, []).append(note)

    shared = {name: defaults[name] for name in _SHARED_TAGS if name in defaults}
    # A persisted source has the defaults already, unless its own tags have removed them.
    shared = {} if source["persist"] else shared
    shared |= {name: value for name in _SHARED_TAGS if (value := getattr(source["options"], name))}
    for grain, notes in grains.items():
        name, line = _name_of(source["name"], grain), notes[0]["line"]
        measures = tuple(sorted(note["measure"] for note in notes))
        listed = f"group_by: {', '.join(grain)}; aggregate: {', '.join(measures)}"
        yield Definition(
            "rollup",
            name,
            line,
            body=source["body"],
            digest=digest(grain, measures),
            code=f"query: {name} is {source['name']} -> {{ {listed} }}",
            doc=f"A rollup of {source['name']} by {', '.join(grain)}, for {', '.join(measures)}.",
            references=(Reference(source["name"], line, 0, (0, 0), starts=True, piped=True),),
            options=replace(Options(**shared), **_place_of(notes)),
            grain=grain,
            measures=measures,
        )


def _grain_of(note: dict[str, Any]) -> tuple[str, ...]:
    tags, example = note["tags"], 'Write #@ preaggregate grain="order_day, category".'
    if note["errors"]:
        fault = f"This tag does not parse: {note['errors'][0]}. {example}"
    elif unknown := next((key for key in tags if key not in _KEYS), None):
        hint = suggestion(unknown, _KEYS) or " It takes grain= and namespace=."
        fault = f'#@ preaggregate has no key "{unknown}".{hint}'
    elif not (isinstance(grain := tags.get("grain"), str) and grain.strip()):
        fault = f"A rollup needs the dimensions to group by. {example}"
    elif not re.fullmatch(f"{_NAME}(,{_NAME})*", grain):
        fault = (
            f'The grain "{grain}" must list dimensions of this source by name. Declare one for an '
            "expression or a joined field, as in `dimension: order_day is placed.day`."
        )
    else:
        return tuple(sorted({quoted or plain for quoted, plain in re.findall(_NAME, grain)}))
    raise DeclarationError(fault, note["line"])


def _name_of(source: str, grain: tuple[str, ...]) -> str:
    name = "__".join([source, "rollup", *grain])
    if len(name.encode()) <= _LONGEST_NAME:
        return name
    start = name.encode()[: _LONGEST_NAME - 9].decode(errors="ignore")
    return f"{start}_{digest(name)[:8]}"


def _place_of(notes: list[dict[str, Any]]) -> dict[str, str]:
    """Return the schema and database that the lines of one grain name."""
    named = [note for note in notes if "namespace" in note["tags"]]
    for note in named:
        namespace = note["tags"]["namespace"]
        if not (isinstance(namespace, str) and re.fullmatch(r"[\w$-]+(\.[\w$-]+)?", namespace)):
            fault = 'Write namespace="SCHEMA" or namespace="DATABASE.SCHEMA", with plain names.'
            raise DeclarationError(fault, note["line"])
        if namespace != named[0]["tags"]["namespace"]:
            fault = f"A grain is one table, and line {named[0]['line']} gives it another namespace."
            raise DeclarationError(f"{fault} Give both the same.", note["line"])
    parts = named[0]["tags"]["namespace"].split(".") if named else []
    return dict(zip(("schema", "database"), reversed(parts), strict=False))
