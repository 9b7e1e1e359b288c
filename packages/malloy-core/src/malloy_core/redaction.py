"""Hides the credentials that a model can hold, in URLs and connection strings."""

import re
from itertools import groupby

# A password may hold a slash, but digits before one are a port.
_LOGIN = re.compile(r"""(?<=\w)://(?:[^\s/'":]*:(?!\d*/)[^\s'"]*|[^\s/'"]*)@""")
_QUERY = re.compile(r"""(?<=\w)(://[^\s?'"]*)\?[^\s'"]*""")
_VALUE = r"""(?:''[^']*''|\\'[^']*'|"[^"\s]*"|[^\s'"]+)"""
_NAME = r"\b((?:ssl)?password|passwd|pwd|motherduck_token)"
_SETTING = re.compile(rf"(?i){_NAME}=({_VALUE})")
# With spaces it is mostly a comparison in SQL, unless a host or the like stands beside it.
_SPACED_SETTING = re.compile(rf"(?i){_NAME} *= *({_VALUE})")
_CONNECTION_STRING = re.compile(r"(?i)\b(host|hostaddr|port|user|dbname|server) *=")
_CONTEXT, _PIECE = 6, 4


def redact(text: str) -> str:
    """Return `text` with URL credentials, URL queries and `password=` values starred out."""
    if "://" in text:
        text = _QUERY.sub(r"\1?***", _LOGIN.sub("://***@", text))
    if "=" not in text:
        return text
    return _settings(text).sub(r"\1=***", text)


def redact_path(path: str) -> str:
    """Only a URL holds credentials, and a local file must still be found by its name."""
    return redact(path) if "://" in path else path


def scrub(message: str, statement: str) -> str:
    """Return a database's message with no part of the secrets of the statement that it is about.

    A database quotes the statement around a fault, and may cut through `password=` or a URL, which
    `redact` then cannot recognize. So whatever the message shares with a secret is starred out.
    """
    hidden = [False] * len(message)
    for start, end in _secrets(statement):
        # Windows that reach past the secret's ends find even one character of it at a cut. Those
        # within it are shorter, to find a piece that the message quotes on its own.
        edges = [*range(start - _CONTEXT + 1, start + 1), *range(end - _CONTEXT, end)]
        windows = [(max(0, left), left + _CONTEXT) for left in edges]
        windows += [(left, left + _PIECE) for left in range(start, end - _PIECE + 1)]
        for left, right in windows:
            for match in re.finditer(f"(?={re.escape(statement[left:right])})", message, re.I):
                for index in range(max(left, start), min(right, end)):
                    hidden[match.start() + index - left] = True
    runs = groupby(zip(message, hidden, strict=True), key=lambda pair: pair[1])
    return redact("".join("***" if hide else "".join(c for c, _ in run) for hide, run in runs))


def _secrets(text: str) -> list[tuple[int, int]]:
    """Find the spans that `redact` stars out."""
    logins = [(match.start() + 3, match.end() - 1) for match in _LOGIN.finditer(text)]
    queries = [(match.end(1) + 1, match.end()) for match in _QUERY.finditer(text)]
    return logins + queries + [match.span(2) for match in _settings(text).finditer(text)]


def _settings(text: str) -> re.Pattern[str]:
    return _SPACED_SETTING if _CONNECTION_STRING.search(text) else _SETTING
