"""The rows that an eval runs over: from a Unity Catalog table, or a file of JSON or CSV."""

import ast
import asyncio
import csv
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from difflib import get_close_matches
from io import StringIO
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from appkit.concurrency.blocking import in_thread
from appkit.core.definition import Positive
from appkit.core.settings import env
from appkit.core.values import TooDeep, check_nesting
from appkit.errors import ConfigError, DefinitionError, Fault, available
from appkit.workspace.client import Workspace
from appkit.workspace.statements import execute

QUERY_SECONDS = 600  # a stopped warehouse takes minutes to start
MAX_FILE_BYTES = 256 << 20

_TABLE = re.compile(r"[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)
_FIELDS = ("inputs", "expectations")
_ROW = '{"inputs": {...}, "expectations": {...}}'
_USER_ROLES = ("user", "human")
_OTHER_ROLES = ("assistant", "ai", "model", "system", "developer", "tool", "function")
_RESPONSES_ITEMS = ("function_call", "function_call_output", "reasoning")  # which have no role

_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_INPUTS_COLUMN = re.compile(r"\s*inputs\s*(\.|$)", re.IGNORECASE)

Records = Iterator[tuple[int, Any]]


class Dataset(msgspec.Struct, forbid_unknown_fields=True):
    table: str | None = None
    file: str | None = None  # relative to the eval's file
    limit: Positive | None = None

    def __post_init__(self) -> None:
        if bool(self.table) == bool(self.file):
            raise ValueError("a dataset needs either `table` or `file`")
        if self.table and not _TABLE.fullmatch(self.table):
            raise ValueError(f"{self.table!r} is not a table. Write catalog.schema.table")


class Row(NamedTuple):
    inputs: dict[str, Any]
    expectations: dict[str, Any] | None


def is_blank(value: object) -> bool:
    """Whether a value stands for a missing one. Pandas makes NaN of those."""
    return value is None or str(value).strip() in ("", "[]", "{}", "nan")


def user_turns(inputs: Mapping[str, Any]) -> list[str]:
    """What the user says in a row's `{"messages": [...]}`, in order. It is never empty."""
    messages = inputs.get("messages") or inputs.get("input")
    turns = [
        _text(message.get("content"))
        for message in (messages if isinstance(messages, list) else ())
        if _is_users(message)
    ]
    if not turns:
        raise ConfigError(
            'The row has no user turn, as in {"messages": [{"role": "user", "content": "Hi"}]}. '
            f"Its inputs have: {', '.join(inputs) or 'nothing'}."
        )
    return turns


def _is_users(message: object) -> bool:
    """Whether a message is the user's. An unknown role raises, as it may be a misspelling."""
    fields = message if isinstance(message, dict) else {}
    role = str(fields.get("role") or fields.get("type")).strip().lower()
    if role not in _USER_ROLES + _OTHER_ROLES + _RESPONSES_ITEMS:
        raise ConfigError(
            f"A message of the row has the role '{role}'. {available(_USER_ROLES + _OTHER_ROLES)}"
        )
    return role in _USER_ROLES


def _text(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    text = content.get("text") if isinstance(content, dict) else content
    if not isinstance(text, str | int | float):
        raise ConfigError("A user turn of the row has content that is not text.")
    return str(text)


async def read_dataset(dataset: Dataset, folder: Path) -> list[Row]:
    if dataset.table:
        rows = await _read_table(dataset.table, dataset.limit)
    else:
        path = folder / str(dataset.file)
        rows = await in_thread(lambda: _rows(path.name, islice(_records(path), dataset.limit)))
    if not rows:
        raise ConfigError(f"The dataset {dataset.table or dataset.file} has no rows.")
    return rows


async def _read_table(table: str, limit: int | None) -> list[Row]:
    if not (warehouse_id := env("DATABRICKS_WAREHOUSE_ID")):
        raise ConfigError(f"Reading {table} needs --warehouse-id or DATABRICKS_WAREHOUSE_ID.")
    quoted = ".".join(f"`{part}`" for part in table.split("."))
    sql = f"SELECT inputs, expectations FROM {quoted}" + (f" LIMIT {limit}" if limit else "")
    try:
        async with asyncio.timeout(QUERY_SECONDS):
            found = await execute(Workspace(), warehouse_id, sql)
    except TimeoutError:
        raise ConfigError(f"Reading {table} took over {QUERY_SECONDS} s.") from None
    if found.truncated:
        raise ConfigError(f"The warehouse gave only part of {table}. Give the dataset a limit.")
    return _rows(table, enumerate(found.data, 1))


def _rows(source: str, numbered: Iterable[tuple[int, object]]) -> list[Row]:
    rows = []
    for number, record in numbered:
        try:
            rows.append(_row(record))
        except ValueError as error:
            raise ConfigError(f"{source}:{number}: {error}. Each row is one {_ROW}.") from None
    return rows


def _row(record: object) -> Row:
    fields = {k.strip().lower(): v for k, v in record.items()} if isinstance(record, dict) else {}
    inputs, expectations = _unpacked(fields.get("inputs")), _unpacked(fields.get("expectations"))
    if isinstance(inputs, str):
        raise ValueError(f'"inputs" is text that is not JSON: {inputs[:40]!r}')
    if not isinstance(inputs, dict):
        raise ValueError('there is no "inputs" object')
    if not isinstance(expectations, dict | None):
        raise ValueError('"expectations" is not an object')
    # MLflow exports other keys too. But a misspelling of this one would leave the row unchecked.
    if "expectations" not in fields and (near := get_close_matches("expectations", fields, 1)):
        raise ValueError(f'"{near[0]}" is not read; name it "expectations"')
    check_nesting(row := Row(inputs, expectations))
    return row


def _records(path: Path) -> Records:
    """Read a file's records, each with its line number. It blocks."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path.name} is over {MAX_FILE_BYTES >> 20} MiB. Split it.")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read the dataset {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise _fault("this is not UTF-8. Save it as UTF-8.", path, line) from None
    return (_from_csv if path.suffix.lower() in (".csv", ".tsv") else _from_json)(text, path)


def _unpacked(value: object) -> object:
    """Parse an object that was saved as text: JSON from Spark, or a `repr` from pandas."""
    if not isinstance(value, str):
        return value
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return read(value)
    return value.strip() or None


def _from_json(text: str, path: Path) -> Records:
    decoder = json.JSONDecoder()  # which, unlike msgspec, takes the NaN that Python writes
    if array := re.match(r"\s*\[", text):  # read record by record, to know the line of each
        if not text.rstrip().endswith("]"):
            raise _fault("the array is not closed with ].", path, text.count("\n") + 1)
        text = array[0].replace("[", " ") + text[array.end() :].rstrip()[:-1]
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise _fault(f"{TooDeep()}.", path, line) from None
        except ValueError as error:
            raise _fault(f"the row that starts here is not JSON ({error}).", path, line) from None
        yield line, record


def _from_csv(text: str, path: Path) -> Records:
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = StringIO(text)
    above, delimiter, header = _header(lines, path)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error("it has more cells than the header")
            if any(cell.strip() for cell in cells):
                yield line, _record(header, cells)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise _fault(f'{error}. Quote a cell as "...", and a " in it as "".', path, line) from None


def _header(lines: StringIO, path: Path) -> tuple[int, str, list[str]]:
    """The first line with an `inputs` column: its number, its delimiter and its names."""
    for number, line in enumerate(lines, 1):
        delimiter = max(",;\t|", key=line.count)
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        if any(map(_INPUTS_COLUMN.match, names)):
            names = [_column(name, path, number) for name in names]
            if any(name and names.count(name) > 1 for name in names):
                raise _fault("two columns have the same name.", path, number)
            for field in _FIELDS:
                if field in names and any(name.startswith(f"{field}.") for name in names):
                    raise _fault(f"the columns give {field} both whole and in parts.", path, number)
            return number, delimiter, names
    raise _fault(
        "no column is named inputs. Name the columns inputs and expectations, each holding JSON, "
        "or one for each value, such as inputs.question and expectations.answer.",
        path,
    )


def _column(name: str, path: Path, line: int) -> str:
    """Return a column's name as it is read. A near miss raises, as its values would be lost."""
    group, dot, key = name.strip().partition(".")
    group = group.strip().lower()
    # MLflow exports `outputs` too, which is no misspelling of `inputs`.
    if key and group not in (*_FIELDS, "outputs") and (near := get_close_matches(group, _FIELDS)):
        raise _fault(f"the column {name} is not read. Name it {near[0]}.{key}.", path, line)
    return group + dot + key


def _record(header: list[str], cells: list[str]) -> dict[str, Any]:
    """Nest a row's cells, so that the column `inputs.question` is a key of `inputs`."""
    whole, parts = {}, defaultdict[str, dict[str, object]](dict)
    for name, cell in zip_longest(header, cells[: len(header)], fillvalue=""):
        group, _, key = name.partition(".")
        if not key:
            whole[name] = cell
        elif cell.strip():
            parts[group][key] = _unpacked(cell) if cell.startswith(("[", "{")) else cell
    return {**whole, **parts}


def _fault(problem: str, path: Path, line: int | None = None) -> DefinitionError:
    return DefinitionError(Fault(problem, path.name, line))
