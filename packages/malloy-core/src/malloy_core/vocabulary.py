"""What code that writes Malloy asks the compiler: which names are free, and columns' types."""

from functools import lru_cache

import msgspec
from msgspec import Struct

from malloy_core.compile.linker import quote_name
from malloy_core.compile.types import Column
from malloy_core.v8 import call_once


class ColumnType(Struct, frozen=True):
    type: str
    """As in `Field.type`, or `array`."""
    number: str = ""
    """For a number, `integer`, `bigint`, `decimal`, `real` or `double`, if that is known."""


@lru_cache(maxsize=4096)
def _word(name: str) -> dict[str, bool]:
    return call_once("wordOf", name)


def identifier(name: str) -> str:
    """Return a name as Malloy source, in backticks only if it needs them."""
    is_plain = name.isascii() and name.isidentifier() and _word(name)["plain"]
    return name if is_plain else quote_name(name)


def is_built_in(name: str) -> bool:
    """Tell whether Malloy has a function of this name, so that no source can have it."""
    return _word(name)["builtIn"]


@lru_cache(maxsize=1024)
def _type(column: Column, dialect: str) -> ColumnType:
    return msgspec.convert(call_once("typeOf", dialect, column), ColumnType)


def type_of(column: Column, dialect: str) -> ColumnType:
    """Return the type that Malloy gives a column."""
    return _type(msgspec.structs.replace(column, name="column"), dialect)
