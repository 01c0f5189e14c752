"""The result of a query, whichever engine ran it."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec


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
        """From rows in column order. A second column named `id` becomes `id_2`."""
        reserved = {column.name for column in columns}
        distinct: dict[str, Column] = {}
        for column in columns:
            name, number = column.name, 1
            while name in distinct or (number > 1 and name in reserved):
                number += 1
                name = f"{column.name}_{number}"
            distinct[name] = Column(name, column.type)
        data = [dict(zip(distinct, row, strict=True)) for row in rows]
        return cls(list(distinct.values()), data, truncated)


def json_cell(text: str) -> Any:
    """What `text` holds if it is JSON, with no digit lost, and else `text` itself."""
    try:
        return _decoder.decode(text)
    except (ValueError, ArithmeticError, RecursionError):
        return text


def _exact(text: str) -> float | Decimal:
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal(text)


_decoder = msgspec.json.Decoder(float_hook=_exact)
