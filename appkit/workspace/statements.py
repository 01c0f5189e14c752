"""Queries on a SQL warehouse, through the Statement Execution API.

A statement runs on when nobody polls it. So however the wait for one ends early, the warehouse is
told to cancel it, even if its id has yet to arrive.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from appkit.concurrency.blocking import in_thread
from appkit.core.caller import WorkspaceApi
from appkit.errors import WorkspaceError
from appkit.workspace.tables import Column, Table, json_cell, string_cell

STATEMENTS = "/api/2.0/sql/statements"
SCOPE = "sql"
FIRST_WAIT = "5s"  # the shortest but for none: until it is over, there is no id to cancel with
CANCEL_SECONDS = 0.5  # after which the cancel goes on without its caller
LATE_CANCEL_SECONDS = 6  # for the first wait to end, and a cancel to follow it
UNFINISHED = ("PENDING", "RUNNING")

Statement = dict[str, Any]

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
        workspace.request("POST", STATEMENTS, json=body, scope=SCOPE, repeatable=True)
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
    """The rows of a statement that has ended, from as many chunks as it takes."""
    check(statement)
    manifest, chunk = statement.get("manifest", {}), statement.get("result", {})
    rows = list(chunk.get("data_array", ()))
    while "next_chunk_index" in chunk and (row_limit is None or len(rows) < row_limit):
        path = f"{STATEMENTS}/{statement['statement_id']}/result/chunks/{chunk['next_chunk_index']}"
        chunk = await workspace.request("GET", path, scope=SCOPE)
        rows += chunk.get("data_array", ())
    kept = rows[:row_limit]
    truncated = manifest.get("truncated") or "next_chunk_index" in chunk or len(kept) < len(rows)
    return await in_thread(_typed, manifest.get("schema", {}).get("columns", []), kept, truncated)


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
        statement = await workspace.request("GET", path, scope=SCOPE)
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


def _typed(schema: list[dict[str, Any]], rows: list[list[str | None]], truncated: bool) -> Table:
    columns = [Column(c["name"], c.get("type_text") or c.get("type_name", "")) for c in schema]
    readers = [_READERS.get(column.get("type_name", "STRING"), str) for column in schema]
    typed = [
        [None if cell is None else read(cell) for read, cell in zip(readers, row, strict=True)]
        for row in rows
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
