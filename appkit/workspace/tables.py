"""The result of a query, whichever engine ran it, and how a tool shows it to a model.

What the model gets is whole JSON, within the limit on a result, with no digit lost.
"""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec

from appkit.concurrency.pacing import off_loop
from appkit.core.files import Recipe
from appkit.core.results.conversion import Sampled
from appkit.core.results.tables import NOTE_CHARS, ROWS_CUT, VALUES_CUT, distinct, shortened_row
from appkit.core.text import MAX_RESULT_CHARS, fitting, to_json
from appkit.errors import ToolError

MAX_ROWS = 1000  # that a tool fetches to show to the model
MAX_DEPTH = 32  # below which a value is left as JSON text
MAX_EXACT_INTEGER = 2**53 - 1  # in JavaScript


class Column(msgspec.Struct):
    name: str
    type: str


@dataclass
class Table:
    columns: list[Column]
    data: list[dict[str, Any]]  # rows, keyed by column name
    truncated: bool  # whether the query had more rows than these

    @classmethod
    def of(cls, columns: list[Column], rows: list[Any], truncated: bool) -> "Table":
        """Make a table from rows in column order. A second column named `id` becomes `id_2`."""
        names = distinct([column.name for column in columns])
        columns = [Column(name, column.type) for name, column in zip(names, columns, strict=True)]
        data = [{c.name: cell for c, cell in zip(columns, row, strict=True)} for row in rows]
        return cls(columns, data, truncated)


def json_cell(text: str) -> Any:
    """What `text` holds if it is JSON, with no digit or key lost, and else `text` itself."""
    try:
        return _decoder.decode(text)
    except (ValueError, ArithmeticError, RecursionError):
        return text


def string_cell(text: str) -> Any:
    """The JSON object or array in a string, if each of its numbers would be shown as it is written.

    Any other stays text, because `[3.10]` may be a version.
    """
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return _verbatim_decoder.decode(text)
    return text


def _verbatim(text: str) -> int | float:
    number = int(text) if text.lstrip("-").isdigit() else float(text)
    if to_json(_plain(number)) != text:
        raise ValueError("the number would be rewritten")
    return number


def _exact(text: str) -> float | Decimal:
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal(text)


def _with_distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a key repeats")
    return fields


_decoder = json.JSONDecoder(
    parse_float=_exact, parse_constant=str, object_pairs_hook=_with_distinct_keys
)
_verbatim_decoder = json.JSONDecoder(
    parse_int=_verbatim,
    parse_float=_verbatim,
    parse_constant=_verbatim,
    object_pairs_hook=_with_distinct_keys,
)


async def table_result(table: Table, recipe: Recipe, limit: int = MAX_RESULT_CHARS) -> Sampled:
    """Fit a table into `limit` characters of JSON: `columns`, `data` and, if cut, a `note`.

    With `recipe`, the tool's `export` can fetch what was cut.
    """
    # A cell may hold a million nested values.
    return await off_loop(_fit, table, recipe, limit)


def _fit(table: Table, recipe: Recipe, limit: int) -> Sampled:
    room = limit - len(to_json(table.columns)) - NOTE_CHARS
    rows = fitting(map(_plain_row, table.data), room)
    notes = []
    if table.data and not rows:
        rows = shortened_row(_plain_row(table.data[0]), room)
        notes.append(f"{VALUES_CUT} Select fewer columns, or parts of values.")
    if table.truncated or len(rows) < len(table.data):
        notes.append(
            f"{ROWS_CUT.format(len(rows))}, and there are more. "
            "Aggregate, filter or select fewer columns to see the rest."
        )
    if room < 0 or (table.data and not rows):
        raise ToolError("The result has too many columns to show. Select fewer.")
    fields = {
        "columns": table.columns,
        "data": rows,
        **({"note": " ".join(notes)} if notes else {}),
    }
    return Sampled(fields, {("data",): recipe} if notes else {})


def _plain_row(row: dict[str, Any]) -> dict[str, Any]:
    return {name: _plain(cell) for name, cell in row.items()}


def _plain(value: Any, depth: int = 0) -> Any:
    """JSON's own types. A number that a reader of JSON would round becomes text."""
    match value:
        case None | str() | bytes():
            return value
        case int():
            return value if abs(value) <= MAX_EXACT_INTEGER else str(value)
        case float():
            return value if math.isfinite(value) else str(value)
        case Decimal():
            return f"{value:f}" if abs(value.adjusted()) < 100 else str(value)
        case list() | dict() if depth >= MAX_DEPTH:
            return to_json(value)
        case list():
            return [_plain(item, depth + 1) for item in value]
    return {name: _plain(item, depth + 1) for name, item in value.items()}
