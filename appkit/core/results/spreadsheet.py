"""Rows as CSV that a spreadsheet opens correctly, and in which no cell can act as a formula."""

import codecs
import csv
import io
import re
from collections.abc import AsyncGenerator, Iterable, Sequence
from datetime import date
from decimal import Decimal
from math import isfinite

from appkit.core.text import plain, to_json, well_formed
from appkit.errors import TooLarge

CSV = "text/csv"
MAX_ROWS = 5_000_000  # of a download
MAX_BYTES = 2 << 30
MAX_FORMULA_CHARS = 8192

Row = Sequence[str | None]
# A table as it is fetched, a few rows at a time. The first batch has only the columns' names.
Batches = AsyncGenerator[Sequence[Row], None]

_NUMBER = r"[-+](?:[0-9]++\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?"
# A formula starts a cell. Excel also takes one after blanks, or with a full-width sign.
_is_formula = re.compile(
    rf"(?!{_NUMBER}\Z)(?:[\t\r]|[\s\0\ufeff]*+[=+\-@\uff1d\uff0b\uff0d\uff20])"
).match
# Where lists are written with semicolons, Excel splits a line there and ignores its quotes. A dash
# that leads to no function and no program is left alone, since lists in text have them. A formula
# has at most 8,192 characters.
_BREAK_BEFORE_FORMULA = re.compile(r"[;\t\r\n](?=[ \"]*+(?:=|[-+@][^;\t\r\n]{0,8192}?(?:\w\(|\|)))")
_OPEN_END = re.compile(r"[;\t\r\n](?=[ \"]*+[-+@][^;\t\r\n]*+\Z)")
_CALL = re.compile(r"\w\(|\|")
# No other thread runs during a search, so a long cell is searched in pieces that end at breaks.
_PIECE = re.compile(r".{1,32768}[^;\t\r\n]*+", re.DOTALL)
_is_ordinary = re.compile(r"\w[^;\t\r\n]*+").fullmatch


class TooManyRows(TooLarge):
    def __init__(self) -> None:
        super().__init__(
            f"The result is over the limit of {MAX_ROWS:,} rows or {MAX_BYTES >> 30} GiB for a "
            "download. Ask for a part of it."
        )


def heading(names: Row) -> bytes:
    """The first line. Without a byte order mark, Excel does not read the file as UTF-8."""
    return codecs.BOM_UTF8 + lines([names])


def lines(rows: Iterable[Row]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(_without_formulas, rows))
    return well_formed(text.getvalue()).encode()


def _without_formulas(row: Row) -> Row:
    if not (odd := [at for at, cell in enumerate(row) if cell and not _is_ordinary(cell)]):
        return row
    cells = [*row]
    for at in reversed(odd):
        cells[at] = cell = _as_text(cells[at] or "")
        # Split at semicolons, `-1` and the next cell `5+F(x)` are the one cell `-1,5+F(x)`.
        tail = cell[-MAX_FORMULA_CHARS:] if at else f";{cell}"[-MAX_FORMULA_CHARS:]
        if (sign := _OPEN_END.search(tail)) and any(
            _CALL.search(later, 0, MAX_FORMULA_CHARS) for later in cells[at + 1 :] if later
        ):
            place = len(cell) - len(tail) + sign.end()
            cells[at] = f"{cell[:place]}'{cell[place:]}"
    return cells


def _as_text(cell: str) -> str:
    """Insert a `'` wherever a spreadsheet could take what follows for a formula."""
    pieces = [_BREAK_BEFORE_FORMULA.sub(_marked, piece) for piece in _PIECE.findall(cell)]
    return "".join(["'", *pieces] if _is_formula(cell) else pieces)


def _marked(found: re.Match[str]) -> str:
    return f"{found[0]}'"


def cell_text(value: object) -> str | None:
    """Turn any value into a cell's text. The commonest types are tested first, for speed."""
    if value is None or type(value) is str:
        return value
    if type(value) is int or (type(value) is float and isfinite(value)):
        return repr(value)
    if type(value) is bool:
        return "true" if value else "false"
    if isinstance(value, date | Decimal) and value == value:  # pandas' NaT equals nothing
        return str(value)
    simple = plain(value)
    return simple if simple is None or type(simple) is str else to_json(simple)
