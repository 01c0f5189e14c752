"""From what a model asks for to the numbers of a chart. What would mislead is refused."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from appkit.core.messages import Message
from appkit.core.results.ids import may_hold_data, result_id_of
from appkit.core.results.tables import ShownTable, json_in, rows_of, tables_in
from appkit.core.text import shorten, to_json
from appkit.errors import ToolError, available

MAX_SERIES = 12
MAX_CATEGORIES = 60
MAX_BARS = 1500
MAX_LISTED = 10  # results, in an error
MAX_MAGNITUDE = 1e100

ChartKind = Literal["bar", "line", "area", "scatter", "histogram"]
Scale = Literal["category", "number", "time"]

_DATE = re.compile(r"[12][0-9]{3}-[0-9]{2}(?P<day>-[0-9]{2}([ T].*)?)?")
_DATE_KEY = re.compile(r"(19|20)[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])?")  # as 202601
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")  # 00123 is a code


class ChartRequest(NamedTuple):
    """What to draw, in the words of `charts.draw`."""

    kind: ChartKind
    x: str
    y: Sequence[str]
    by: str = ""
    stacked: bool = False
    title: str = ""
    x_label: str = ""
    y_label: str = ""

    @property
    def columns(self) -> list[str]:
        return [self.x, *self.y, *filter(None, [self.by])]


class Series(NamedTuple):
    name: str
    x: list[Any]  # as the chart's scale says: texts, floats or times
    y: list[float]  # NaN where there is no value. A histogram has none


class Chart(Struct):
    kind: ChartKind
    scale: Scale
    series: list[Series]  # for bars and areas, all have the same x
    by: str
    stacked: bool
    title: str
    x_label: str
    y_label: str
    notes: list[str]  # on what it leaves out. They go to the model, and into the picture


def chart_of(request: ChartRequest, table: ShownTable) -> Chart:
    """Work out a chart's numbers, or raise a `ToolError` that says what to ask for. It blocks."""
    if (request.kind == "histogram") == bool(request.y):
        raise ToolError("A histogram takes only x. Any other chart needs y as well.")
    if request.by and len(request.y) > 1:
        raise ToolError("With `by`, y must be one column.")
    names = table.names
    if missing := [name for name in request.columns if name not in names]:
        raise ToolError(f"The result has no column '{missing[0]}'. {available(names)}")
    scale, xs = _axis(request, [record.get(request.x) for record in table.records])
    xs, is_in_utc = _without_offsets(xs) if scale == "time" else (xs, False)
    rows = [(x, record) for x, record in zip(xs, table.records, strict=True) if x is not None]
    series = _series(request, rows)
    nulls = sum(math.isnan(value) for each in series for value in each.y)
    if all(math.isnan(value) for each in series for value in each.y or each.x):
        raise ToolError("There is nothing to draw: every value is null.")
    if request.kind not in ("scatter", "histogram"):
        series = _aligned(request, series, scale, [x for x, _ in rows])
    if scale == "category" and len({x for x, _ in rows}) > MAX_CATEGORIES:
        raise ToolError(
            f"'{request.x}' has over {MAX_CATEGORIES} values, which nobody could read. "
            "Query the largest few, or group them."
        )
    if request.kind == "bar" and len(series) * len(series[0].x) > MAX_BARS:
        raise ToolError(f"That would be over {MAX_BARS} bars. Draw a line or an area instead.")
    notes = []
    if table.is_cut:
        notes.append(f"Only the first {len(xs):,} rows of a longer result are shown.")
    if len(rows) < len(xs):
        notes.append(f"Rows with no {_words(request.x)} are left out: {len(xs) - len(rows):,}.")
    if nulls and request.kind != "line":  # in which each is a gap
        notes.append(f"Values that are null are not drawn: {nulls:,}.")
    if is_in_utc:
        notes.append("Times are in UTC.")
    stacked = request.kind == "area" or (request.kind == "bar" and request.stacked)
    return Chart(request.kind, scale, series, request.by, stacked, *_captions(request), notes)


def _captions(request: ChartRequest) -> tuple[str, str, str]:
    """The title and the labels of the axes."""
    x, y = _words(request.x), ", ".join(map(_words, request.y))
    own = f"{y} by {x}" if y else f"distribution of {x}", x, y or "rows"
    title, x, y = (text[:1].upper() + text[1:] for text in own)
    return request.title or title, request.x_label or x, request.y_label or y


def earlier_table(request: ChartRequest, result_id: str, results: Sequence[Message]) -> ShownTable:
    """Find an earlier result's table that has the wanted columns.

    The id of a call to a sub-agent stands for that sub-agent's results.
    """
    named = [r for r in results if result_id.strip() in (result_id_of(r), r.tool_call_id)][-1:]
    inner = [r for r in results if named and r.parent_call_id == named[0].tool_call_id]
    tables = [table for result in (*reversed(inner), *named) for table in _tables(result)]
    if not tables:
        found = (
            f"{result_id_of(r)} ({', '.join(t.names)})" for r in results[::-1] for t in _tables(r)
        )
        listed = "; ".join(shorten(each, 300) for each in islice(found, MAX_LISTED))
        raise ToolError(
            f"There is no result with rows and the id '{shorten(result_id, 100)}'. "
            + (f"These have rows, the newest first: {listed}." if listed else "Run a query first.")
        )
    return max(tables, key=lambda table: len({*request.columns} & {*table.names}))


def own_table(table: object) -> ShownTable:
    """A data frame or a list of records, with the cells that it would have in a result."""
    if (rows := rows_of(table)) is None:
        raise TypeError(f"A chart needs records or a data frame, and not {type(table).__name__}.")
    if not (records := [dict(zip(rows.names, row, strict=True)) for row in rows.cells]):
        raise ToolError("There is nothing to draw: the table has no rows.")
    return ShownTable((), json_in(to_json(records)), is_cut=False)


def _tables(result: Message) -> Iterator[ShownTable]:
    value = json_in(result.content) if may_hold_data(result) else None
    yield from tables_in(value)
    if not (isinstance(value, dict) and value):
        return
    items = [*value.values()]
    if all(isinstance(item, int | float | None) for item in items):  # as a series of pandas is
        yield ShownTable((), [{"key": key, "value": item} for key, item in value.items()], False)
    elif "columns" not in value and all(type(i) is list and len(i) == len(items[0]) for i in items):
        rows = zip(*items, strict=True)
        yield ShownTable((), [dict(zip(value, row, strict=True)) for row in rows], False)


def _axis(request: ChartRequest, cells: list[Any]) -> tuple[Scale, list[Any]]:
    """Each row's place along x, or None if it has none."""
    if request.kind == "histogram":
        numbers = [_value(request.x, cell) for cell in cells]
        return "number", [None if math.isnan(number) else number for number in numbers]
    texts = {str(cell) for cell in cells if cell is not None}
    if request.kind in ("line", "area") and len(texts) > 1 and all(map(_DATE_KEY.fullmatch, texts)):
        # As numbers, the months 202512 and 202601 would be 89 apart.
        cells = [cell and "-".join(re.findall(r"^....|..", str(cell))) for cell in cells]
    readers: dict[Scale, Any] = {"time": _time, "number": _number}
    for scale, read in readers.items():
        places = [read(cell) for cell in cells]
        if places.count(None) == cells.count(None) < len(cells):
            # Bars for a few ids or years stand side by side, however far apart their numbers are.
            if request.kind == "bar" and scale == "number" and len({*places}) <= MAX_CATEGORIES:
                break
            return scale, places
    return "category", [*map(_name, cells)]


def _series(request: ChartRequest, rows: list[tuple[Any, dict[str, Any]]]) -> list[Series]:
    found: dict[str, Series] = {}
    for x, record in rows:
        for column in request.y or [request.x]:
            key = _name(record.get(request.by)) if request.by else column
            series = found.setdefault(key, Series(key if request.by else _words(key), [], []))
            series.x.append(x)
            if request.y:
                series.y.append(_value(column, record.get(column)))
        if len(found) > MAX_SERIES:
            raise ToolError(
                f"A chart can tell {MAX_SERIES} series apart, and this has more. "
                "Query the largest few, or group the others."
            )
    return [*found.values()]


def _aligned(
    request: ChartRequest, series: list[Series], scale: Scale, xs: list[Any]
) -> list[Series]:
    """Give each series one value for each x, in order. Categories keep the order of their rows."""
    order = [*dict.fromkeys(xs)] if scale == "category" else sorted({*xs})
    aligned = []
    for name, x, y in series:
        if len(values := dict(zip(x, y, strict=True))) < len(x):
            raise ToolError(
                f"Several rows have the same '{request.x}'. Aggregate them in a query first, or "
                "name in `by` the column that tells them apart."
            )
        # Lines that are measured at different times have no gap where only another has a point.
        places = [at for at in order if at in values] if request.kind == "line" else order
        aligned.append(Series(name, places, [values.get(at, math.nan) for at in places]))
    return aligned


def _value(column: str, cell: object) -> float:
    if cell is None or cell in ("nan", "NaN"):
        return math.nan
    if (number := _number(cell)) is None:
        raise ToolError(f"'{column}' must hold numbers, and has {shorten(to_json(cell), 80)}.")
    return number


def _number(cell: object) -> float | None:
    """Read a cell as a number. Decimals and very large integers come as text."""
    if type(cell) in (int, float) or (isinstance(cell, str) and _NUMBER.fullmatch(cell)):
        number = float(str(cell))
        return number if abs(number) < MAX_MAGNITUDE else None
    return None


def _time(cell: object) -> datetime | None:
    if isinstance(cell, str) and (date := _DATE.fullmatch(cell)):
        with suppress(ValueError):
            return datetime.fromisoformat(cell if date["day"] else f"{cell}-01")
    return None


def _without_offsets(times: list[Any]) -> tuple[list[Any], bool]:
    """Times as they are written, unless their offsets differ. True if they were moved to UTC.

    Midnights stand for days or months, which stay the same when summer time begins.
    """
    known = [time for time in times if time]
    in_utc = len({t.utcoffset() for t in known}) > 1 and any(t.hour or t.minute for t in known)
    moved = (t.astimezone(UTC) if in_utc and t and t.tzinfo else t for t in times)
    return [time and time.replace(tzinfo=None) for time in moved], in_utc


def _name(cell: object) -> str:
    return cell if isinstance(cell, str) else "(null)" if cell is None else to_json(cell)


def _words(column: str) -> str:
    return column.replace("_", " ").strip()
