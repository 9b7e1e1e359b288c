"""Leaves a build its turn at a DuckDB file, which it cannot open while any question has it open.

A question closes the file when it has its rows. But those of several threads may always overlap.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HOLD_SECONDS = 2.0
"""How long questions may keep the file before they must leave a gap."""
GAP_SECONDS = 0.15
"""Enough for a few tries of a build that is waiting."""
_FINISH_SECONDS = 1.0
"""How long new questions wait for the running ones. A slow one must not hold up all the others."""


class _Turns:
    def __init__(self) -> None:
        self._door, self._changed = threading.Lock(), threading.Condition()
        self._holders = 0
        self._since = self._freed = time.monotonic()
        self._free_seconds = 0.0

    def enter(self) -> None:
        with self._door:
            with self._changed:
                if not self._holders:
                    self._free_seconds += time.monotonic() - self._freed
                had_gap = self._free_seconds >= GAP_SECONDS
                is_due = not had_gap and time.monotonic() - self._since > HOLD_SECONDS
                is_free = is_due and self._changed.wait_for(self._is_free, _FINISH_SECONDS)
            if is_free:
                time.sleep(GAP_SECONDS)
            with self._changed:
                if had_gap or is_due:
                    self._since, self._free_seconds = time.monotonic(), 0.0
                self._holders += 1

    def leave(self) -> None:
        with self._changed:
            self._holders, self._freed = self._holders - 1, time.monotonic()
            self._changed.notify()

    def _is_free(self) -> bool:
        return not self._holders


_by_file: dict[Path, _Turns] = {}


@contextmanager
def turn_at(file: Path) -> Iterator[None]:
    """Wrap the time for which a question has a file open."""
    turns = _by_file.setdefault(file, _Turns())
    turns.enter()
    try:
        yield
    finally:
        turns.leave()
