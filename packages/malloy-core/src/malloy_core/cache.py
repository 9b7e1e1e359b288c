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
MAX_AD_HOC = 4096
"""There is no end to the queries that callers may write, so only the latest entries are kept."""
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


def _entry(key: str, ad_hoc: bool = False) -> Path:
    folder = _folder(os.environ.get("MALLOY_CACHE_DIR"))
    return (folder / "ad-hoc" if ad_hoc else folder) / digest(compiler_stamp(), key)


def _seal(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def recall(key: str, kind: type[T], *, ad_hoc: bool = False) -> T | None:
    """Return what was remembered under `key`. An unreadable or damaged entry is a miss."""
    path = _entry(key, ad_hoc)
    try:
        sealed = path.read_bytes()
        if sealed[:32] == _seal(path, sealed[32:]):
            return msgspec.json.decode(sealed[32:], type=kind)
    except (OSError, msgspec.DecodeError) as error:
        _log.debug("No cache entry: %s", error)
    return recall(key, kind) if ad_hoc else None


def remember(key: str, value: object, *, ad_hoc: bool = False) -> None:
    """Store a value, if the disk allows it."""
    path, data = _entry(key, ad_hoc), msgspec.json.encode(value)
    try:
        # Compiled SQL may hold what a model holds, so others may not read it.
        for folder in reversed(path.parents[: 1 + ad_hoc]):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, _seal(path, data) + data)
        # One write in 4,096 sweeps, or one in 256, which spreads the cost thinly.
        if path.name.startswith("00" if ad_hoc else "000"):
            _sweep(path.parent, MAX_AD_HOC if ad_hoc else None)
    except OSError as error:
        _log.debug("Cannot write to the cache: %s", error)


def _sweep(folder: Path, most: int | None = None) -> None:
    """Remove the old entries, and all but the `most` latest."""
    ages = {path: time.time() - path.stat().st_mtime for path in folder.glob("[0-9a-f]" * 32)}
    kept = set(sorted(ages, key=ages.__getitem__)[:most])
    for path in (path for path, age in ages.items() if age > _KEEP_SECONDS or path not in kept):
        sealed = path.read_bytes()
        # The seal shows that the file is ours, whatever else shares the folder.
        if sealed[:32] == _seal(path, sealed[32:]):
            path.unlink()
