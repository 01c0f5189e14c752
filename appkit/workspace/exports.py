"""All the rows of a warehouse's statement, a few at a time.

The workspace sends up to 25 MiB itself. A longer result comes from cloud storage, through signed
links, which an app's network rules may block. So links are used only where they must be.
"""

import csv
import io
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import msgspec
from yarl import URL

from appkit.core.results.spreadsheet import MAX_BYTES, MAX_ROWS, Batches, Row, TooManyRows
from appkit.core.results.tables import distinct
from appkit.errors import WorkspaceError
from appkit.net import http
from appkit.workspace import statements
from appkit.workspace.client import Workspace
from appkit.workspace.statements import SCOPE, STATEMENTS, RawRowsReply, Statement

INLINE_BYTES = 16 << 20  # as the warehouse counts, which is less than their JSON takes
BATCH_BYTES = 64 << 10  # which take a few milliseconds to turn into CSV
MAX_ROW_BYTES = 8 << 20

Blocks = AsyncGenerator[bytes, None]

# As many whole rows as there are at the start of some bytes.
_JSON_ROWS = re.compile(rb"(?:[\s,\[]*%b)*+" % statements.ROW.pattern, re.DOTALL)
_CSV_ROWS = re.compile(rb'(?:(?:[^"\n]++|"[^"]*+")*+\n)*+')
_rows = msgspec.json.Decoder(list[list[str | None]])


async def query(workspace: Workspace, warehouse_id: str, sql: str) -> Batches:
    options = {"warehouse_id": warehouse_id, "statement": sql, "row_limit": MAX_ROWS}
    statement = await statements.run(workspace, options | {"byte_limit": INLINE_BYTES})
    if statement.get("manifest", {}).get("truncated"):
        del statement  # its rows need not stay in memory meanwhile
        linked = {"disposition": "EXTERNAL_LINKS", "format": "JSON_ARRAY", "byte_limit": MAX_BYTES}
        statement = await statements.run(workspace, options | linked)
    async with aclosing(batches_of(workspace, statement)) as batches:
        async for batch in batches:
            yield batch


async def batches_of(workspace: Workspace, statement: Statement) -> Batches:
    """Yield the rows of a statement that has ended. It raises rather than leave any out."""
    statements.check(statement)
    manifest = statement["manifest"]
    if manifest.get("truncated") or manifest.get("total_row_count", 0) > MAX_ROWS:
        raise TooManyRows
    names = [distinct([column["name"] for column in manifest["schema"].get("columns", ())])]
    count = 0
    async with aclosing(_chunks(workspace, statement)) as batches:
        async for batch in batches:
            if not count:  # only now, so that most errors come before the first byte
                yield names
            count += len(batch)
            yield batch
    if count != manifest.get("total_row_count", count):
        raise WorkspaceError(f"Databricks sent {count} of {manifest['total_row_count']} rows.")
    if not count:
        yield names


async def _chunks(workspace: Workspace, statement: Statement) -> Batches:
    chunk, is_csv = statement.pop("result", {}), statement["manifest"].get("format") == "CSV"
    whole_rows, read = (_CSV_ROWS, _from_csv) if is_csv else (_JSON_ROWS, _from_json)
    headings = int(is_csv)  # only the first chunk has one
    while True:
        # Only the first link is used, as others might expire while a slow download waits.
        chunk = next(iter(chunk.get("external_links", ())), chunk)
        async with aclosing(_bytes_of(chunk)) as blocks:
            async for part in _parts(blocks, whole_rows):
                if rows := read(part)[headings:]:
                    yield rows
                headings = 0
        if "next_chunk_index" not in chunk:
            return
        path = f"{STATEMENTS}/{statement['statement_id']}/result/chunks/{chunk['next_chunk_index']}"
        chunk = await workspace.request("GET", path, kind=RawRowsReply, scope=SCOPE)


async def _bytes_of(chunk: dict[str, Any]) -> Blocks:
    """Yield a chunk's bytes. A link is a credential: it gets no token, and no error quotes it."""
    if "external_link" not in chunk:
        inline = memoryview(chunk.pop("data_array", b""))
        for start in range(0, len(inline), BATCH_BYTES):
            yield bytes(inline[start : start + BATCH_BYTES])
        return
    url = URL(chunk["external_link"], encoded=True)
    try:
        async with await http.send("GET", url, headers=chunk.get("http_headers")) as response:
            if response.status != 200:
                raise WorkspaceError(f"The storage at {url.host} answered {response.status}.")
            async for block in response.content.iter_chunked(BATCH_BYTES):
                yield block
    except http.NETWORK_ERRORS as error:
        raise WorkspaceError(
            f"A result of this size comes from {url.host}, which the app's network rules must "
            f"allow. Fetching it failed ({type(error).__name__})."
        ) from None


async def _parts(blocks: Blocks, whole_rows: re.Pattern[bytes]) -> Blocks:
    """The same bytes, in parts that end where a row does."""
    pending, enough = bytearray(), 0
    async for block in blocks:
        pending += block
        if len(pending) < enough:  # or a long row would be searched again for each block
            continue
        if end := whole_rows.match(pending).end():  # type: ignore[union-attr]
            yield bytes(pending[:end])
            del pending[:end]
        if len(pending) > MAX_ROW_BYTES:
            raise WorkspaceError(f"A row is over the limit of {MAX_ROW_BYTES >> 20} MiB.")
        enough = 2 * len(pending)
    if pending:
        yield bytes(pending)


def _from_json(part: bytes) -> Sequence[Row]:
    """Decode whole rows. The part may include a bracket of the array that holds them."""
    rows = part.lstrip(b"[, \n").rstrip(b"] \n")
    try:
        return _rows.decode(b"[[%b]]" % rows) if rows else []
    except ValueError:
        raise WorkspaceError("Databricks sent rows that cannot be read.") from None


def _from_csv(part: bytes) -> Sequence[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))  # it is 128 KiB by default
    try:
        rows = csv.reader(io.StringIO(part.decode(), newline=""), strict=True)
        return [[None if cell == "null" else cell for cell in row or [""]] for row in rows]
    except (ValueError, csv.Error) as error:
        raise WorkspaceError(f"Databricks sent rows that cannot be read ({error}).") from None
