"""A store of derived values in the user's cache folder. Losing any of it costs only time."""

import hashlib
import logging
import os
import time
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T")

BUNDLE = Path(__file__).parent / "bundle"
_KEEP_SECONDS = 30 * 24 * 3600
_log = logging.getLogger(__name__)


@cache
def compiler_stamp() -> str:
    """Identify this build of the compiler."""
    return (BUNDLE / "stamp").read_text()


def digest(*values: object) -> str:
    """Hash plain values and structs."""
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:32]


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file, so that a reader sees all of the old bytes or all of the new."""
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@cache
def _folder(chosen: str | None) -> Path:
    # Slow to import, and a load from a fresh manifest never comes here.
    from platformdirs import user_cache_path

    return Path(chosen or user_cache_path("dagster-malloy"))


def _entry(key: str) -> Path:
    return _folder(os.environ.get("MALLOY_CACHE_DIR")) / digest(compiler_stamp(), key)


def _seal(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def recall(key: str, kind: type[T]) -> T | None:
    """Return what was remembered under `key`. An unreadable or damaged entry is a miss."""
    path = _entry(key)
    try:
        sealed = path.read_bytes()
        if sealed[:32] == _seal(path, sealed[32:]):
            return msgspec.json.decode(sealed[32:], type=kind)
    except (OSError, msgspec.DecodeError) as error:
        _log.debug("No cache entry: %s", error)
    return None


def remember(key: str, value: object) -> None:
    """Store a value, if the disk allows it."""
    path, data = _entry(key), msgspec.json.encode(value)
    try:
        # Compiled SQL may hold what a model holds, so others may not read it.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, _seal(path, data) + data)
        # One write in 4,096 sweeps, which spreads the cost thinly.
        if path.name.startswith("000"):
            _sweep(path.parent)
    except OSError as error:
        _log.debug("Cannot write to the cache: %s", error)


def _sweep(folder: Path) -> None:
    for path in folder.glob("[0-9a-f]" * 32):
        sealed = path.read_bytes() if path.stat().st_mtime < time.time() - _KEEP_SECONDS else b""
        # The seal shows that the file is ours, whatever else shares the folder.
        if sealed[:32] == _seal(path, sealed[32:]):
            path.unlink()
