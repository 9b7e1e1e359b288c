"""What a run has asked its databases, so that it asks each question once."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Memo:
    """Threads may share it. One that asks what another is finding out waits for that answer."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}

    def once(self, question: Hashable, find: Callable[[], T]) -> T:
        with self._locks.setdefault(question, threading.Lock()):
            if question not in self.known:
                self.known[question] = find()
            return cast("T", self.known[question])
