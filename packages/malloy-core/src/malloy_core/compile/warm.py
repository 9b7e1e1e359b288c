"""Keeps what V8 has translated between a process's questions, so a new one translates only itself.

Units are named by their contents, and are reused only while their schemas hold. So one translator
serves every project, database and edit.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec import Struct

from malloy_core.compile.compiler import Compiler
from malloy_core.compile.translator import Translator
from malloy_core.v8 import Isolate, IsolateStoppedError

MAX_USES = 256
"""Each edit and each value of a given leaves units behind, so a translator is then replaced."""


class _Shared(Struct):
    translator: Translator
    uses: int = 0
    users: int = 0


_lock = threading.Lock()
_current: dict[bool, _Shared] = {}
"""With the bridge's amendments, and without."""


class WarmCompiler(Compiler):
    """A compiler for questions, of which one process may be asked any number."""

    ad_hoc = True

    @contextmanager
    def _translator(self, isolate: Isolate, amending: bool) -> Iterator[Translator]:
        with _lock:
            shared = _current.get(amending)
            if not shared or shared.uses == MAX_USES or shared.translator.isolate is not isolate:
                shared = _current[amending] = _Shared(Translator(isolate, amending))
            shared.uses, shared.users = shared.uses + 1, shared.users + 1
        try:
            yield shared.translator
        finally:
            with _lock:
                shared.users -= 1
                is_spent = shared.uses == MAX_USES and not shared.users
            if is_spent:
                with suppress(IsolateStoppedError):
                    shared.translator.close()
