"""The rows that an eval runs over: from a Unity Catalog table, or from a JSONL file."""

import asyncio
import json
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from appkit.core.definition import Positive
from appkit.core.errors import ConfigError
from appkit.core.settings import env
from appkit.core.threads import in_thread
from appkit.workspace.client import Workspace
from appkit.workspace.statements import execute

MAX_FILE_BYTES = 256 << 20
QUERY_SECONDS = 600  # a stopped warehouse takes minutes to start

_TABLE = re.compile(r"[\w-]+\.[\w-]+\.[\w-]+", re.ASCII)
_ROW = '{"inputs": {...}, "expectations": {...}}'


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


def user_turns(inputs: Mapping[str, Any]) -> list[str]:
    """What the user says in a row's `{"messages": [...]}`, in order."""
    messages = inputs.get("messages")
    return [
        _text(message.get("content"))
        for message in (messages if isinstance(messages, list) else ())
        if isinstance(message, dict) and message.get("role") == "user"
    ]


def _text(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(p["text"] for p in content if isinstance(p, dict) and "text" in p)
    return "" if content is None else str(content)


async def read_dataset(dataset: Dataset, folder: Path) -> list[Row]:
    if dataset.table:
        rows = await _read_table(dataset.table, dataset.limit)
    else:
        rows = await in_thread(_read_file, folder / str(dataset.file), dataset.limit)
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
    return [Row(_object(r["inputs"]) or {}, _object(r["expectations"])) for r in found.data]


def _object(cell: object) -> dict[str, Any] | None:
    return cell if isinstance(cell, dict) else None


def _read_file(path: Path, limit: int | None) -> list[Row]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path.name} is over {MAX_FILE_BYTES >> 20} MiB. Split it.")
        return list(islice(_rows(path.name, path.read_text("utf-8-sig")), limit))
    except OSError as error:
        raise ConfigError(f"Cannot read the dataset {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path.name}:{line}: this is not UTF-8. Save it as UTF-8.") from None


def _rows(name: str, text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):  # JSON text may hold other line breaks
        try:
            if line.strip():  # json, unlike msgspec, takes the NaN that Python writes
                yield _row(json.loads(line))
        except (ValueError, RecursionError) as error:
            problem = str(error).replace(": line 1 column", " at column")
            raise ConfigError(f"{name}:{number}: {problem}. Each line is one {_ROW}.") from None


def _row(value: object) -> Row:
    if not isinstance(value, dict) or not isinstance(value.get("inputs"), dict):
        raise ValueError('there is no "inputs" object')
    expectations = value.get("expectations")
    if not isinstance(expectations, dict | None):
        raise ValueError('"expectations" is not an object')
    # MLflow exports other keys too. But a misspelling of this one would leave the row unchecked.
    if "expectations" not in value and (near := get_close_matches("expectations", value, 1)):
        raise ValueError(f'"{near[0]}" is not read; name it "expectations"')
    return Row(value["inputs"], expectations)
