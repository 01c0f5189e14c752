"""Tables in tools' results: cutting one by whole rows, and finding it again in a result's text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from appkit.core.results import spreadsheet
from appkit.core.text import MAX_RESULT_CHARS, fitting, shorten, shown_part, to_json
from appkit.core.values import Fields, Frame, Names, simpler

NOTE_CHARS = 300
BLOCK_CELLS = 20_000
MAX_DEPTH = 3  # of a table in a result, as Genie's under `moreResults`
ROWS_CUT = "The result was cut after {} rows"
VALUES_CUT = "Values that end in … were cut."

Mask = Callable[[str], str]
TablePath = tuple[str | int, ...]  # the keys and positions that lead to a table in a result

_decoder = json.JSONDecoder(parse_constant=lambda _: None)


class Rows(NamedTuple):
    """A table's cells, in the order of `names`. They can be read only once."""

    names: Sequence[str]
    cells: Iterable[Sequence[Any]]

    def csv(self, mask: Mask = str) -> Iterator[bytes]:
        """Yield the table as CSV, in blocks that each take a few milliseconds to make."""
        yield spreadsheet.heading([*map(mask, self.names)])
        rows, step = iter(self.cells), BLOCK_CELLS // max(len(self.names), 1) + 1
        while block := [[*map(spreadsheet.cell_text, row)] for row in islice(rows, step)]:
            yield mask(spreadsheet.lines(block).decode()).encode()


class ShownTable(NamedTuple):
    """A table as a result's text has it."""

    place: TablePath
    records: list[dict[str, Any]]
    is_cut: bool

    @property
    def names(self) -> list[str]:
        return [*{name: None for record in self.records for name in record}]

    @property
    def rows(self) -> Rows:
        names = self.names
        return Rows(names, ([*map(record.get, names)] for record in self.records))


def rows_of(table: object, columns: object = None) -> Rows | None:
    """Read a data frame, a list of records, or a list of lists with `columns`. It blocks."""
    if frame := Frame.of(table):
        return Rows(distinct(frame.names), frame.rows())
    if not isinstance(table, list | tuple):
        return None
    if names := _names_of_lists(table, columns):
        return Rows(names, table)
    keys: dict[Any, Any] = {}
    for item in table:
        if (record := _record(item)) is None:
            return None
        keys.update(record)
    cells = ([*map((_record(item) or {}).get, keys)] for item in table)
    return Rows(distinct([*map(str, keys)]), cells)


def distinct(names: Sequence[str]) -> list[str]:
    """Make column names unique: a second `id` becomes `id_2`."""
    return [*map(Names(reserved=set(names)).claim, names)]


def cut_table(value: object, mask: Mask) -> tuple[dict[str, Any], TablePath, Rows] | None:
    """Cut a table that is too long to show. In a dict, that is the longest list or data frame.

    Returns the result with only its first rows, the path of the table in it, and all the rows.
    """
    fields = dict(value) if isinstance(value, Mapping) else {"columns": None, "data": value}
    key = max(fields, key=lambda key: _length(fields[key]))
    table: Any = fields[key]
    if type(key) is not str or any(isinstance(field, Iterator) for field in fields.values()):
        return None  # an iterator has been read already
    if _length(table) < 1 or not (rows := rows_of(table, fields.get("columns"))):
        return None
    if not isinstance(value, Mapping):
        fields["columns"] = [{"name": name} for name in rows.names]
    shown = shown_part({**fields, key: []}, mask)
    room = MAX_RESULT_CHARS - len(to_json(shown)) - NOTE_CHARS
    if frame := Frame.of(table):
        items: Iterable[object] = (Fields(zip(rows.names, r, strict=True)) for r in frame.rows())
    else:
        items = table
    first = next(items := iter(items))
    # The first row's cells are converted one by one, so that a long cell cannot crowd out others.
    first = {str(k): shown_part(v, mask) for k, v in (_record(first) or {}).items()} or first
    kept, notes = fitting(shown_part(chain([first], items), mask), room), [shown.get("note")]
    if not kept and isinstance(first, dict):
        kept = shortened_row(first, room)
        notes.append(VALUES_CUT)
    if len(kept) < (length := _length(table)):
        notes.append(f"{ROWS_CUT.format(len(kept))}, of {length}.")
    note = " ".join(map(str, filter(None, notes)))
    return ({**shown, key: kept, "note": note}, (key,), rows) if kept else None


def cut_from_text(text: str) -> dict[str, Any] | None:
    """Cut a table by reading its whole records back from `text`.

    This is for records that cannot be read twice, such as a generator's.
    """
    records: list[Any] = []
    position = 0
    with suppress(ValueError):
        while text.startswith(",{" if records else "[{", position):
            record, position = _decoder.raw_decode(text, position + 1)
            records.append(record)
    columns = [{"name": name} for name in ShownTable((), records, True).names]
    kept = fitting(records, MAX_RESULT_CHARS - len(to_json(columns)) - NOTE_CHARS)
    note = f"{ROWS_CUT.format(len(kept))}, and there may be more."
    return {"columns": columns, "data": kept, "note": note} if kept else None


def shortened_row(row: dict[str, Any], room: int) -> list[dict[str, Any]]:
    """The row with its long values cut to fit, or no row if it has too many columns."""
    chars = room
    while (chars := chars * 2 // 3) >= 40:  # so that no number is ever cut
        if kept := fitting([{name: shorten(cell, chars) for name, cell in row.items()}], room):
            return kept
    return []


def json_in(text: str) -> Any:
    """The JSON object or array in a result, or None. A notice may stand before it or after it."""
    if text.startswith("[The "):  # as that of an approver who has changed the arguments
        text = text.partition("\n")[2]
    with suppress(ValueError, RecursionError):
        if start := re.search(r"\[\s*\{|\{", text):
            return _decoder.raw_decode(text, start.start())[0]
    return None


def tables_in(value: Any, place: TablePath = (), is_cut: bool = False) -> Iterator[ShownTable]:
    """The tables in a result's JSON."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        if "data" not in place and any(map(is_query_result, value)):
            for position, item in enumerate(value):
                yield from tables_in(item, (*place, position))
        else:
            yield ShownTable(place, value, is_cut)
    elif isinstance(value, dict) and len(place) < MAX_DEPTH:
        cut_keys = _cut_keys(value)
        for key, item in value.items():
            if isinstance(item, list) and (names := _names_of_lists(item, value.get("columns"))):
                item = [dict(zip(names, row, strict=True)) for row in item]
            if key != "columns":
                yield from tables_in(item, (*place, key), key in cut_keys)


def is_query_result(value: object) -> bool:
    """Whether it has the shape of a query's result."""
    return isinstance(value, dict) and "data" in value and isinstance(value.get("columns"), list)


def _cut_keys(fields: dict[str, Any]) -> list[str]:
    """The keys of the lists that the note says were cut. A hook may since have removed rows."""
    note = str(fields.get("note"))
    if found := re.search(ROWS_CUT.format("([0-9]+)"), note):
        lists = {key: str(len(item)) for key, item in fields.items() if isinstance(item, list)}
        return [key for key in lists if lists[key] == found[1] or key == "data"] or [*lists]
    return [*fields] if VALUES_CUT in note else []


def _names_of_lists(rows: Sequence[Any], columns: object) -> list[str]:
    """Return the columns' names if each row is a list that fits them, or else nothing.

    `columns` is like `["a"]` or `[{"name": "a"}]`.
    """
    if not isinstance(columns, list):
        return []
    if not all(type(row) in (list, tuple) and len(row) == len(columns) for row in rows):
        return []
    return distinct([str(c.get("name") if isinstance(c, dict) else c) for c in columns])


def _record(item: object) -> dict[Any, Any] | None:
    if type(item) is dict:
        return item
    if isinstance(item, str | bytes | int | float | Iterator | None):
        return None
    simple = item if isinstance(item, Fields) else simpler(item)
    if isinstance(simple, Fields):
        names = Names()
        return {names.claim(str(name)): cell for name, cell in simple.pairs}
    return simple if isinstance(simple, dict) else None


def _length(table: Any) -> int:
    return len(table) if isinstance(table, list | tuple) or Frame.of(table) else -1
