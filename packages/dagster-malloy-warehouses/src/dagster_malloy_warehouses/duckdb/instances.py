"""Opens a file that this process may have open already. DuckDB then demands the same config."""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import duckdb

_READ_ONLY = {"access_mode": "READ_ONLY"}
_lock = threading.Lock()
_readers: Counter[str | None] = Counter()


@contextmanager
def opened(
    database: str, config: Mapping[str, Any], file: str | None
) -> Iterator[duckdb.DuckDBPyConnection]:
    """Yield a connection. A reader joins a build's, or the user's own plain `duckdb.connect`."""
    reads = _READ_ONLY.items() <= config.items()
    writable = {name: value for name, value in config.items() if name not in _READ_ONLY}
    with _lock:
        configs = [config, writable, {}, _READ_ONLY] if reads else [config]
        connection = _connect(database, configs, is_read=not reads and _readers[file] > 0)
        _readers[file] += reads
    try:
        yield connection
    finally:
        try:
            connection.close()
        finally:
            with _lock:
                _readers[file] -= reads


def _connect(
    database: str, configs: list[Mapping[str, Any]], is_read: bool
) -> duckdb.DuckDBPyConnection:
    try:
        return duckdb.connect(database, config=dict(configs[0]))
    except duckdb.ConnectionException as error:
        if "different configuration" not in str(error) or not (is_read or configs[1:]):
            raise
    if is_read:
        # The caller waits, as it does for another process.
        raise duckdb.IOException(f'The file "{database}" is already open in another thread.')
    return _connect(database, configs[1:], is_read)
