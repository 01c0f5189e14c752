"""Request bodies that hold a whole conversation, with files inside them as base64.

Decoding such a body in one piece would take hundreds of megabytes and hold the event loop. So as it
arrives, the middle of each long stretch of base64 goes to a temporary file, the spool, and a mark
takes its place in the JSON. A file's data is put together again as it is read. Any other text that
has a mark in it is refused.
"""

import asyncio
import binascii
import re
import string
import tempfile
import zlib
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import IO, TypeVar

from aiohttp import web

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.concurrency.shares import Shares
from appkit.core.text import to_json
from appkit.errors import InvalidField, RequestError, TooLarge
from appkit.web.bodies import (
    BODY_SECONDS,
    MAX_BODY_BYTES,
    decode_body,
    in_thread_if_large,
    is_compressed,
    media_type,
    read_body,
    with_exact_inputs,
)
from appkit.web.identity import get_caller

T = TypeVar("T")

MAX_BYTES = 400 << 20  # ten files of 25 MiB, as base64, and the rest
MAX_JSON_BYTES = 16 << 20  # without the files
MAX_VALUES = 300_000  # in the JSON. The time and memory that decoding takes grow with them
MAX_SECONDS = 600
MAX_AT_ONCE = 2  # of one user
BLOCK_BYTES = 64 << 10
PIECE_BYTES = 512 << 10

READING = web.AppKey("large_bodies", Shares)
# Requests use their spools one piece at a time, so that many together cannot hold the event loop.
SPOOLING = web.AppKey("spooling", asyncio.Lock)

_ALPHABET = f"{string.ascii_letters}{string.digits}+/=".encode()
# PHP escapes the slash, .NET the plus and Gson the equals sign. MIME's base64 has line breaks.
_ESCAPES = {rb"\/": b"/", rb"\n": b"", rb"\r": b""} | {
    f"\\u{ord(sign):04{case}}".encode(): sign.encode() for sign in "+=" for case in "xX"
}
_MARK = re.compile(r"\[base64 (\d{1,6})-\w{8} left out\]")


class Pausing:
    """For the structs of which a body may have very many."""

    __slots__ = ()

    def __post_init__(self) -> None:
        """msgspec holds the GIL while it decodes. Python code lets the event loop have a turn."""


class Spool:
    """The stretches of base64 that were taken out of one body."""

    def __init__(self, request: web.Request) -> None:
        self._turns = request.app[SPOOLING]
        self._file: IO[bytes] | None = None
        self._unwritten = bytearray()
        self._stretches: list[range] = []
        self._start = self._end = self._checksum = 0

    @property
    def is_used(self) -> bool:
        return bool(self._stretches)

    def require_whole(self, field: str, *values: object) -> None:
        """Refuse values that are not files, if a stretch was taken out of one."""
        if self.is_used and _MARK.search(to_json(values)):
            raise InvalidField(field, "so much base64 can be sent only as a file")

    async def add(self, base64: bytes) -> None:
        self._unwritten += base64
        self._end += len(base64)
        self._checksum = zlib.crc32(base64, self._checksum)
        if len(self._unwritten) >= PIECE_BYTES:
            await self.flush()

    def mark(self) -> bytes:
        """Ends the stretch, if one is open. The checksum tells bodies apart for Idempotency-Key."""
        if self._start == self._end:
            return b""
        self._stretches.append(range(self._start, self._end))
        self._start = self._end
        return b"[base64 %d-%08x left out]" % (len(self._stretches) - 1, self._checksum)

    async def flush(self) -> None:
        if self._unwritten:
            async with self._turns:
                await in_thread(self._write, self._unwritten)
            self._unwritten = bytearray()

    async def close(self) -> None:
        if self._file:
            await in_thread(self._file.close)

    async def decoded(self, text: str, name: str) -> AsyncIterator[bytes]:
        """The bytes of a base64 string of the body, a piece at a time."""
        rest = b""
        try:
            async for piece in self._pieces(text):
                piece = rest + piece
                whole = len(piece) - len(piece) % 4
                yield binascii.a2b_base64(piece[:whole], strict_mode=True)
                rest = piece[whole:]
            yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
        except (binascii.Error, IndexError):
            raise RequestError(f"The data of the file '{name}' is not base64.") from None

    async def _pieces(self, text: str) -> AsyncIterator[bytes]:
        for position, part in enumerate(_MARK.split(text)):
            if position % 2 == 0:
                yield part.encode().translate(None, string.whitespace.encode())
                continue
            stretch = self._stretches[int(part)]
            for start in stretch[::PIECE_BYTES]:
                size = min(PIECE_BYTES, stretch.stop - start)
                async with self._turns:
                    piece = await in_thread(self._read, start, size)
                yield piece

    def _write(self, data: bytearray) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        self._file.write(data)

    def _read(self, start: int, size: int) -> bytes:
        assert self._file
        self._file.seek(start)
        return self._file.read(size)


@asynccontextmanager
async def large_body(request: web.Request, shape: type[T]) -> AsyncIterator[tuple[T, Spool]]:
    size, spool = request.content_length, Spool(request)
    is_plain = media_type(request) == "application/json" and not is_compressed(request)
    may_be_large = size is None or size > MAX_BODY_BYTES
    if not (may_be_large and is_plain):
        yield await read_body(request, shape), spool
        return
    if (size or 0) > MAX_BYTES:
        raise _too_large(MAX_BYTES)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(spool.close)
        text = await _without_files(_blocks(request, stack), spool)
        body = await in_thread_if_large(request, decode_body, text, shape)
        await with_exact_inputs(request, body, text)
        del text
        yield body, spool


async def _without_files(blocks: AsyncIterator[bytes], spool: Spool) -> bytearray:
    kept, values, in_stretch, in_string = bytearray(), 0, False, False
    async for block in blocks:
        base64 = _as_base64(block) if in_string else None
        if base64 is not None and in_stretch:
            await spool.add(base64)
            continue
        if len(kept) > LARGE_BYTES:
            await give_way()
        kept += spool.mark() + block
        in_stretch = base64 is not None
        pieces = block.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')
        outside_strings = b"".join(pieces[in_string::2])
        in_string ^= len(pieces) % 2 == 0
        values += sum(map(outside_strings.count, b",[{"))
        if len(kept) > MAX_JSON_BYTES:
            raise _too_large(MAX_JSON_BYTES, " for what is not a file")
        if values > MAX_VALUES:
            raise TooLarge(f"The request body has over {MAX_VALUES} JSON values")
    await spool.flush()
    return kept


async def _blocks(request: web.Request, stack: AsyncExitStack) -> AsyncIterator[bytes]:
    """The body, in blocks that end inside no escape. The same body always gives the same blocks."""
    loop, carried = asyncio.get_running_loop(), b""
    deadline = loop.time() + MAX_SECONDS
    for count in range(MAX_BYTES // BLOCK_BYTES):
        # Only a body that proves large waits its turn, since a proxy may hide a small one's length.
        if count == MAX_BODY_BYTES // BLOCK_BYTES:
            await stack.enter_async_context(request.app[READING].turn(get_caller(request).user_id))
        try:
            async with asyncio.timeout_at(min(deadline, loop.time() + BODY_SECONDS)):
                block = carried + await request.content.readexactly(BLOCK_BYTES)
        except asyncio.IncompleteReadError as end:
            yield carried + end.partial
            return
        except TimeoutError:
            raise web.HTTPRequestTimeout(text="The request body did not arrive in time") from None
        except web.RequestPayloadError as error:
            raise RequestError(f"The request body is broken: {error}") from None
        cut = escape if (escape := block.rfind(b"\\", -5)) > 0 else len(block)
        cut -= (cut - len(block[:cut].rstrip(b"\\"))) % 2  # nor between the two of an escaped `\`
        yield block[:cut]
        carried = block[cut:]
    raise _too_large(MAX_BYTES)


def _as_base64(block: bytes) -> bytes | None:
    if b'"' in block:
        return None
    if b"\\" in block:
        for escape, meaning in _ESCAPES.items():
            block = block.replace(escape, meaning)
    return None if block.translate(None, _ALPHABET) else block


def _too_large(limit: int, of: str = "") -> TooLarge:
    return TooLarge(f"The request body exceeds the {limit >> 20} MiB limit{of}")
