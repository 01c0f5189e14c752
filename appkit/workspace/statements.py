"""Queries on a SQL warehouse, through the Statement Execution API.

A statement runs on when nobody polls it. So however the wait for one ends early, the warehouse is
told to cancel it, even if its id has yet to arrive.
"""

import asyncio
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypedDict

import msgspec

from appkit.concurrency.pacing import off_loop
from appkit.core.caller import WorkspaceApi
from appkit.core.text import MAX_RESULT_CHARS, from_json
from appkit.errors import WorkspaceError
from appkit.workspace.tables import Column, Table, json_cell, string_cell

STATEMENTS = "/api/2.0/sql/statements"
SCOPE = "sql"
FIRST_WAIT = "5s"  # the shortest but for none: until it is over, there is no id to cancel with
CANCEL_SECONDS = 0.5  # after which the cancel goes on without its caller
LATE_CANCEL_SECONDS = 6  # for the first wait to end, and a cancel to follow it
UNFINISHED = ("PENDING", "RUNNING")
SAMPLE_BYTES = 5 * MAX_RESULT_CHARS  # more than a result shows, even in four-byte characters
ROW = re.compile(rb'\[(?:[^"\[\]]++|"(?:[^"\\]++|\\.)*+")*+\]', re.DOTALL)  # of a `data_array`

Statement = dict[str, Any]


class RawRowsReply(TypedDict, total=False):
    """What we read of a statement, of a chunk, or of Genie's reply that has a statement.

    The rows stay JSON, because decoding 25 MiB at once would stall the event loop.
    """

    statement_response: "RawRowsReply | None"
    statement_id: Any
    status: Any
    manifest: Any
    result: "RawRowsReply"
    data_array: msgspec.Raw
    external_links: Any
    next_chunk_index: Any


_cancelling: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


async def execute(
    workspace: WorkspaceApi,
    warehouse_id: str,
    sql: str,
    *,
    parameters: Mapping[str, str] | None = None,
    row_limit: int | None = None,
    byte_limit: int | None = None,
) -> Table:
    """The result of a statement that only reads, and so may be sent twice.

    `parameters` fill `:name` markers. With no limit every row comes, or the statement fails at
    the service's 25 MiB. There is no timeout: put `asyncio.timeout` around the call.
    """
    options = {
        "warehouse_id": warehouse_id,
        "statement": sql,
        "parameters": parameters and [{"name": n, "value": v} for n, v in parameters.items()],
        "row_limit": row_limit,
        "byte_limit": byte_limit,
    }
    return await result_of(workspace, await run(workspace, options), row_limit)


async def run(workspace: WorkspaceApi, options: Mapping[str, object]) -> Statement:
    """Submit a statement, and wait for it to end."""
    body = {name: value for name, value in options.items() if value} | {"wait_timeout": FIRST_WAIT}
    submitted = asyncio.create_task(
        workspace.request(
            "POST", STATEMENTS, json=body, kind=RawRowsReply, scope=SCOPE, repeatable=True
        )
    )
    try:
        return await _finished(workspace, await asyncio.shield(submitted))
    except (asyncio.CancelledError, WorkspaceError):
        cancel = asyncio.create_task(_cancel(workspace, submitted))
        _cancelling.add(cancel)
        cancel.add_done_callback(_cancelling.discard)
        await asyncio.wait([cancel], timeout=CANCEL_SECONDS)
        raise


async def result_of(workspace: WorkspaceApi, statement: Statement, row_limit: int | None) -> Table:
    """The rows of a statement that has ended, from as many chunks as it takes.

    With `row_limit` they are a sample for a model, which also ends after `SAMPLE_BYTES`.
    """
    check(statement)
    manifest, chunk = statement.get("manifest", {}), statement.get("result", {})
    rows: list[bytes] = []
    while (fits := _add_rows(rows, chunk, row_limit)) and "next_chunk_index" in chunk:
        if len(rows) == row_limit:
            break
        path = f"{STATEMENTS}/{statement['statement_id']}/result/chunks/{chunk['next_chunk_index']}"
        chunk = await workspace.request("GET", path, kind=RawRowsReply, scope=SCOPE)
    truncated = manifest.get("truncated") or "next_chunk_index" in chunk or not fits
    columns = manifest.get("schema", {}).get("columns", [])
    return await off_loop(_typed, columns, rows, truncated)


def _add_rows(rows: list[bytes], chunk: dict[str, Any], row_limit: int | None) -> bool:
    """Add the JSON of a chunk's rows, until there are enough. Returns whether all were added."""
    size = sum(map(len, rows))
    for row in ROW.finditer(memoryview(chunk.get("data_array", b"")), 1):
        if row_limit is not None and (len(rows) == row_limit or size > SAMPLE_BYTES):
            return False
        rows.append(row[0])
        size += len(rows[-1])
    return True


async def finish_cancels() -> None:
    """Before the process ends, or a statement whose id has yet to arrive would run on."""
    if ours := [task for task in _cancelling if task.get_loop() is asyncio.get_running_loop()]:
        await asyncio.wait(ours, timeout=LATE_CANCEL_SECONDS)


def pauses(first: float) -> Iterator[float]:
    """Seconds to wait between polls."""
    while True:
        yield first
        first = min(first * 1.5, 5)


async def _finished(workspace: WorkspaceApi, statement: Statement) -> Statement:
    path, waits = f"{STATEMENTS}/{statement['statement_id']}", pauses(0.1)
    while statement["status"]["state"] in UNFINISHED:
        await asyncio.sleep(next(waits))
        statement = await workspace.request("GET", path, kind=RawRowsReply, scope=SCOPE)
    return statement


async def _cancel(workspace: WorkspaceApi, submitted: asyncio.Task[Statement]) -> None:
    with suppress(WorkspaceError):  # it never started, or the warehouse is out of reach
        statement = await submitted
        if statement["status"]["state"] in UNFINISHED:
            path = f"{STATEMENTS}/{statement['statement_id']}/cancel"
            await workspace.request("POST", path, repeatable=True)


def check(statement: Statement) -> None:
    if (status := statement["status"])["state"] != "SUCCEEDED":
        error = status.get("error", {})
        reason = error.get("message") or f"the warehouse reports it as {status['state']}."
        raise WorkspaceError(f"The query failed: {reason}", 200, error.get("error_code", ""))


def _typed(schema: list[dict[str, Any]], rows: list[bytes], truncated: bool) -> Table:
    columns = [Column(c["name"], c.get("type_text") or c.get("type_name", "")) for c in schema]
    readers = [_READERS.get(column.get("type_name", "STRING"), str) for column in schema]
    typed = [
        [None if cell is None else read(cell) for read, cell in zip(readers, row, strict=True)]
        for row in map(from_json, rows)
    ]
    return Table.of(columns, typed, truncated)


_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("BYTE", "SHORT", "INT", "LONG"), int),
    **dict.fromkeys(("FLOAT", "DOUBLE"), float),
    **dict.fromkeys(("ARRAY", "MAP", "STRUCT", "VARIANT"), json_cell),
    "DECIMAL": Decimal,
    "BOOLEAN": lambda text: text == "true",
    "STRING": string_cell,
}
