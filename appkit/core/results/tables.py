"""Tables in tools' results: cutting one by whole rows, and finding it again in a result's text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from appkit.core.results import spreadsheet
from appkit.core.text import MAX_RESULT_CHARS, fitting, shorten, shown_part, to_json
from appkit.core.values import DumpedList, Fields, Frame, Names, simpler

NOTE_CHARS = 300
BLOCK_CELLS = 20_000
MAX_DEPTH = 8  # of a table in a result
SHORT_CHARS = 1000  # a list of up to this many is never cut
MAX_LONG_LISTS = MAX_RESULT_CHARS // SHORT_CHARS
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
    columns: object = None

    @property
    def names(self) -> list[str]:
        return _in_order({name: None for record in self.records for name in record}, self.columns)

    @property
    def rows(self) -> Rows:
        names = self.names
        return Rows(names, ([*map(record.get, names)] for record in self.records))


def rows_of(table: object, columns: object = None) -> Rows | None:
    """Read a data frame, a list of records, or a list of lists with `columns`. It blocks."""
    if frame := Frame.of(table):
        return Rows(distinct(frame.names), frame.rows())
    if not isinstance(table, list | tuple | DumpedList):
        return None
    if names := _names_of_lists(table, columns):
        return Rows(names, table)
    keys: dict[Any, Any] = {}
    for item in table:
        if (record := _record(item)) is None:
            return None
        keys.update(record)
    ordered = _in_order(keys, columns)
    cells = ([*map((_record(item) or {}).get, ordered)] for item in table)
    return Rows(distinct([*map(str, ordered)]), cells)


def distinct(names: Sequence[str]) -> list[str]:
    """Make column names unique: a second `id` becomes `id_2`."""
    return [*map(Names(reserved=set(names)).claim, names)]


class _LongList(NamedTuple):
    """A list or a data frame that may have to be cut."""

    positions: tuple[int, ...]  # among the fields at each level, whose names may change when shown
    length: int
    start: list[Any]  # as much of it as a result could show
    rows: Rows | None  # if it is a table


def cut_tables(value: object, mask: Mask) -> tuple[dict[str, Any], dict[TablePath, Rows]] | None:
    """Cut a result's long lists by whole rows, so that they share the room that the rest leaves.

    Returns the result as it is shown, and all the rows of each table that was cut.
    """
    if (fields := _fields_in(value)) is None:
        if not (rows := rows_of(value)):
            return None
        fields = {"columns": [{"name": name} for name in rows.names], "data": value}
    lists: list[_LongList] = []
    shown = shown_part(_emptied(fields, (), None, lists, mask), mask)
    room = MAX_RESULT_CHARS - len(to_json(shown)) - NOTE_CHARS * len(lists)
    wholes: dict[TablePath, Rows] = {}
    # The shortest go first, so that the others get what those leave of their shares.
    lists.sort(key=lambda each: len(to_json(each.start)))
    for done, (positions, length, start, rows) in enumerate(lists):
        holder, place = _holder(shown, positions)
        kept, notes = _first_rows(start, room // (len(lists) - done))
        if len(kept) < length:
            which = f", in {shorten(place[-1], 40)}" if len(lists) > 1 else ""
            notes.append(f"{ROWS_CUT.format(len(kept))}, of {length}{which}.")
        if notes:
            holder["note"] = " ".join(map(str, filter(None, [holder.get("note"), *notes])))
        if notes and kept and rows:
            wholes[place] = rows
        holder[place[-1]] = kept
        room -= len(to_json(kept))
    return (shown, wholes) if wholes else None


def _emptied(
    value: Any, positions: tuple[int, ...], columns: object, lists: list[_LongList], mask: Mask
) -> object:
    """`value` with its long lists moved to `lists`. It is lazy, so `shown_part` bounds the walk."""
    if isinstance(value, Iterator):
        raise ValueError("an iterator has been read already")
    if len(positions) < MAX_DEPTH and (fields := _fields_in(value)):
        columns = fields.get("columns")
        return Fields(
            (key, item)
            if key in ("columns", "note") and not isinstance(item, Iterator)
            else (key, _emptied(item, (*positions, at), columns, lists, mask))
            for at, (key, item) in enumerate(fields.items())
        )
    if (length := _length(value)) < 1 or len(lists) == MAX_LONG_LISTS:
        return value
    rows, items = rows_of(value, columns), value
    if rows and (frame := Frame.of(value)):
        items = (Fields(zip(rows.names, row, strict=True)) for row in frame.rows())
    first = next(items := iter(items))
    # The first row's cells are converted one by one, so that a long cell cannot crowd out others.
    cells = {mask(str(k)): shown_part(v, mask) for k, v in (_record(first) or {}).items()}
    start = [cells or shown_part(first, mask), *shown_part(items, mask)]
    if len(to_json(start)) <= SHORT_CHARS:
        return value
    lists.append(_LongList(positions, length, start, rows))
    return []


def _fields_in(value: Any) -> Mapping[Any, Any] | None:
    """The fields of something that may hold tables. Several data frames are named by position."""
    if isinstance(value, Mapping):
        return value
    if type(value) in (list, tuple):
        return dict(enumerate(value)) if any(map(is_frame, value[:MAX_LONG_LISTS])) else None
    return None if hasattr(type(value), "iloc") else _record(value)  # a series is a table


def _holder(
    shown: dict[str, Any], positions: Sequence[int]
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The object in which the last of `positions` lies, and the names that lead there."""
    names = [[*shown][positions[0]]]
    for position in positions[1:]:
        shown = shown[names[-1]]
        names.append([*shown][position])
    return shown, tuple(names)


def _first_rows(rows: list[Any], room: int) -> tuple[list[Any], list[str]]:
    """As many rows as fit, or else the first with its values cut and a note that says so."""
    if (kept := fitting(rows, room)) or not isinstance(rows[0], dict):
        return kept, []
    return shortened_row(rows[0], room), [VALUES_CUT]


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


def tables_in(
    value: Any, place: TablePath = (), is_cut: bool = False, columns: object = None
) -> Iterator[ShownTable]:
    """The tables in a result's JSON."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        if "data" not in place and any(map(is_query_result, value)):
            for position, item in enumerate(value):
                yield from tables_in(item, (*place, position))
        else:
            yield ShownTable(place, value, is_cut, columns)
    elif isinstance(value, dict) and len(place) < MAX_DEPTH:
        cut_keys, columns = _cut_keys(value), value.get("columns")
        for key, item in value.items():
            if isinstance(item, list) and (names := _names_of_lists(item, columns)):
                item = [dict(zip(names, row, strict=True)) for row in item]
            if key != "columns":
                yield from tables_in(item, (*place, key), key in cut_keys, columns)


def is_query_result(value: object) -> bool:
    """Whether it has the shape of a query's result."""
    return isinstance(value, dict) and "data" in value and isinstance(value.get("columns"), list)


def is_frame(value: object) -> bool:
    return hasattr(type(value), "columns") and bool(Frame.of(value))


def _cut_keys(fields: dict[str, Any]) -> list[str]:
    """The keys of the lists that the note says were cut. A hook may since have removed rows."""
    note = str(fields.get("note"))
    if counts := re.findall(ROWS_CUT.format("([0-9]+)"), note):
        lists = {k: str(len(v)) for k, v in fields.items() if type(v) is list and k != "columns"}
        keys = [key for key in lists if lists[key] in counts]
        return keys if len(keys) >= len(counts) and VALUES_CUT not in note else [*lists]
    return [*fields] if VALUES_CUT in note else []


def _names_of_lists(rows: Iterable[Any], columns: object) -> list[str]:
    """Return the columns' names if each row is a list that fits them, or else nothing."""
    names = _declared(columns)
    fits = names and all(type(row) in (list, tuple) and len(row) == len(names) for row in rows)
    return distinct(names) if fits else []


def _in_order(keys: Iterable[Any], columns: object) -> list[Any]:
    """Records' keys in the order of `columns`, and then those that it does not name."""
    ranks = {name: rank for rank, name in enumerate(distinct(_declared(columns)))}
    return sorted(keys, key=lambda key: ranks.get(str(key), len(ranks)))


def _declared(columns: object) -> list[str]:
    """The names in `columns`, which is like `["a"]` or `[{"name": "a"}]`."""
    if not isinstance(columns, list):
        return []
    return [str(c.get("name") if isinstance(c, dict) else c) for c in columns]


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
    return len(table) if isinstance(table, list | tuple | DumpedList) or Frame.of(table) else -1
