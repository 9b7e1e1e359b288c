"""Puts the files in their folder, and leaves alone each one that somebody has edited."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from malloy_core.errors import ConfigError

RECORD = ".dbt-import.json"
"""It has a hash of each file as an import wrote it."""


class Written(NamedTuple):
    edited: list[str]
    """The files that differ from what this import would write, and were left as they are."""
    outdated: list[str]
    """The edited files that this import would have removed."""


def write_project(folder: Path, files: Mapping[str, str | bytes]) -> Written:
    """Write the files, and remove those of an earlier import that are no longer among them."""
    try:
        return _write(
            folder, {n: d.encode() if isinstance(d, str) else d for n, d in files.items()}
        )
    except OSError as error:
        raise ConfigError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None


def _write(folder: Path, files: dict[str, bytes]) -> Written:
    if outside := next((name for name in files if not _is_inside(name)), None):
        raise ConfigError(f'The manifest has the path "{outside}", which leads out of {folder}.')
    before, wanted = _read_record(folder / RECORD), {n: _hash(data) for n, data in files.items()}
    paths = {name: folder / name for name in (*files, *filter(_is_inside, before))}
    now = {name: _hash(path.read_bytes()) for name, path in paths.items() if path.exists()}
    theirs = [
        name for name, found in now.items() if found not in (before.get(name), wanted.get(name))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    # Removals come first, since a name may differ from a new one only in its case.
    for name in now.keys() - files.keys() - {*theirs}:
        paths[name].unlink()
    for name in files.keys() - {*theirs}:
        if now.get(name) != wanted[name] or not paths[name].exists():
            paths[name].parent.mkdir(parents=True, exist_ok=True)
            paths[name].write_bytes(files[name])
    record = wanted | {name: before[name] for name in theirs if name in before}
    (folder / RECORD).write_text(json.dumps(record, indent=1, sort_keys=True) + "\n", "utf-8")
    return Written([n for n in theirs if n in files], [n for n in theirs if n not in files])


def _is_inside(name: str) -> bool:
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def _hash(data: bytes) -> str:
    """Git may have changed the line ends."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()[:16]


def _read_record(file: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode(file.read_bytes(), type=dict[str, str]) if file.exists() else {}
    except msgspec.DecodeError as error:
        raise ConfigError(
            f"{file} cannot be read: {error}. Restore it, or remove it to have every file that "
            "differs taken for an edited one."
        ) from None
