"""What to write in Malloy, where a syntax error comes of writing SQL."""

import re

_HABITS = {
    r"\bcount\s*\(\s*\*": "Write count() to count rows.",
    r"\bcount\s*\(\s*distinct\b\s*\S": "Write count(x), which counts distinct values.",
    r"<>": "Write != for SQL's <>.",
    r"\bfilter\s*\(\s*where\b": "Filter an aggregate like this: sum(x) { where: x > 0 }.",
    r"^\s*(run:\s*)?(select\s+[^\s:]\S*|with\s+\w+\s+as\b)": (
        "This takes Malloy, not SQL. Write a query like this: orders -> { select: * }."
    ),
}


def sql_advice(line: str, column: int) -> str:
    """Return the advice for the SQL at which the parser stopped, if we know it."""
    for pattern, advice in _HABITS.items():
        if any(m.start() < column <= m.end() for m in re.finditer(pattern, line, re.IGNORECASE)):
            return advice
    return ""
