"""Makes a large message cheap to parse, before the `mcp` package sees it.

`mcp` builds every value of a message on the event loop. For 8 MiB of small objects that takes
over a gigabyte, though the model is shown only their start. So what nobody reads is cut. Texts,
files and tools' schemas are needed whole. They are set aside, and put back once `mcp` is done.
"""

import secrets
from base64 import b64decode
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import httpx2
import msgspec
from msgspec import Raw

from appkit.concurrency.children import in_child
from appkit.core.text import MAX_RESULT_CHARS, from_json, to_json

MAX_REPLY_BYTES = 8 << 20
TOO_LARGE = f"its reply is over {MAX_REPLY_BYTES >> 20} MiB"
BULKY_BYTES = 5 * MAX_RESULT_CHARS  # more than is ever shown, even in four-byte characters
MAX_BLOCKS = 2000
LEFT_OUT = "[The rest of this result was left out.]"

Aside = dict[str, Any]  # what was taken out of replies, by the key that took its place

_SCHEMA_KEY = "appkit/aside"
_NULL = Raw(b"null")
_PAYLOADS = ("text", "data", "blob")  # of a block or a resource. All but the first are base64
_UNUSED_OF_A_TOOL = ("outputSchema", "icons", "_meta")

_list = msgspec.json.Decoder(list[Raw])
_object = msgspec.json.Decoder(dict[str, Raw])
_keeping_digits = msgspec.json.Decoder(float_hook=Raw)


async def lightened(message: bytes | bytearray, aside: Aside) -> bytes:
    """Shrink a large message, and add to `aside` what must be put back."""
    if len(message) <= BULKY_BYTES:
        return bytes(message)
    try:
        lighter, taken = await in_child(_lighter, message)
    except ChildProcessError as error:
        raise httpx2.ReadError(str(error)) from None
    aside |= taken
    return lighter


def restored(schema: Any, aside: Aside) -> Any:
    """Put back a tool's schema. It blocks.

    A schema that is far too large stays text, and its tool is later left out for its size.
    """
    if not (aside and isinstance(schema, dict) and _SCHEMA_KEY in schema):
        return schema
    if len(text := aside[schema[_SCHEMA_KEY]]) > 2 * BULKY_BYTES:
        return {"type": "object", "description": bytes(text).decode()}
    return from_json(text)


def put_back(parts: Iterable[object], aside: Aside) -> None:
    """Give a result's blocks or resources their payloads. Base64 comes back decoded, as bytes."""
    for part in parts if aside else ():
        holder = getattr(part, "resource", part)
        for name in _PAYLOADS:
            if isinstance(key := getattr(holder, name, None), str) and key in aside:
                setattr(holder, name, aside[key])


def _lighter(message: bytes | bytearray) -> tuple[bytes, Aside]:
    aside: Aside = {}
    parts = ("result", partial(_result, aside=aside)), ("error", _error), ("params", _small)
    try:
        fields = _object.decode(message)
        reply = _small(fields)
        for part, lighten in parts:
            if _has(fields, part):
                reply[part] = lighten(_object.decode(fields[part]))
    except (ValueError, RecursionError):
        # `mcp` reads more than we do, such as NaN. So it gets the whole message, unless that has
        # more values than a small one could. Then its start is enough for `mcp` to refuse it.
        is_cheap = message.count(b",") <= BULKY_BYTES // 2
        return bytes(message if is_cheap else message[:BULKY_BYTES]), {}
    return msgspec.json.encode(reply), aside


def _has(fields: dict[str, Raw], name: str) -> bool:
    return fields.get(name, _NULL) != _NULL


def _set_aside(value: object, aside: Aside) -> str:
    aside[key := secrets.token_hex(16)] = value
    return key


def _result(fields: dict[str, Raw], aside: Aside) -> dict[str, Any]:
    """Cut a result down to its first blocks, and the start of its data as text."""
    result = _small(fields)
    if _has(fields, "tools"):
        result["tools"] = [_tool(t, aside) for t in _list.decode(fields["tools"])[:MAX_BLOCKS]]
    for name, kind in ("contents", {"uri": "about:blank"}), ("content", {"type": "text"}):
        if _has(fields, name):
            parts = _list.decode(fields[name])
            result[name] = [_part(part, aside) for part in parts[:MAX_BLOCKS]]
            result[name] += [kind | {"text": LEFT_OUT}] if len(parts) > MAX_BLOCKS else []
    blocks = result["content"] if _has(fields, "content") else []
    texts = [aside.get(key, "") for block in blocks if isinstance(key := block.get("text"), str)]
    size = len(fields.get("structuredContent", b""))
    # Text that fills the result is often the same data, and may be read as JSON by itself.
    if size > BULKY_BYTES and sum(map(len, texts)) <= MAX_RESULT_CHARS:
        # It is written anew, because the server's escapes would hide a secret from masking.
        start = to_json(_keeping_digits.decode(fields["structuredContent"]))[:BULKY_BYTES]
        block = {"type": "text", "text": f"[The start of {size} bytes of JSON:]\n{start}"}
        result["content"] = [*blocks, block]
    return result


def _part(part: Raw, aside: Aside) -> dict[str, Any]:
    """Lighten a block of a result, or a resource."""
    fields = _object.decode(part)
    lighter = _small(fields)
    if _has(fields, "resource"):
        lighter["resource"] = _part(fields["resource"], aside)
    for name in fields.keys() & _PAYLOADS:
        with suppress(ValueError):  # then it is no string, or it stays text for being no base64
            text = msgspec.json.decode(fields[name], type=str)
            lighter[name] = key = _set_aside(text, aside)
            if name != "text":
                aside[key] = b64decode(text)
    return lighter


def _tool(tool: Raw, aside: Aside) -> object:
    try:
        fields: dict[str, Any] = _object.decode(tool)
    except ValueError:
        return None  # which is reported as malformed
    schema = fields.get("inputSchema")
    if schema and b'"x-mcp-header"' not in bytes(schema):  # `mcp` reads that
        fields["inputSchema"] = {"type": "object", _SCHEMA_KEY: _set_aside(schema, aside)}
    return {name: value for name, value in fields.items() if name not in _UNUSED_OF_A_TOOL}


def _error(fields: dict[str, Raw]) -> dict[str, Any]:
    if len(fields.get("message", b"")) <= BULKY_BYTES:
        return _small(fields)
    return _small(fields) | {
        "message": msgspec.json.decode(fields["message"], type=str)[:BULKY_BYTES]
    }


def _small(fields: dict[str, Raw]) -> dict[str, Any]:
    """Drop large fields that nothing reads, such as an error's data or a line of a log."""
    return {name: value if len(value) <= BULKY_BYTES else None for name, value in fields.items()}


class EventLines:
    """Applies `lightened` to each `data:` line of a stream of events."""

    def __init__(self) -> None:
        self.partial = bytearray()  # the line that is still arriving

    async def feed(self, chunk: bytes, aside: Aside) -> bytes:
        """The lines that `chunk` completes."""
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if not end:
            self.partial += chunk
            if len(self.partial) > MAX_REPLY_BYTES:
                raise httpx2.SSEError(TOO_LARGE)
            return b""
        rest_of_first, *others = chunk[:end].splitlines(keepends=True)
        first, self.partial = self.partial, bytearray(chunk[end:])
        first += rest_of_first  # in place, since copying a large line would stall the loop
        lines: list[bytes | bytearray] = [first, *others]
        return b"".join([await _lightened_line(line, aside) for line in lines])


async def _lightened_line(line: bytes | bytearray, aside: Aside) -> bytes | bytearray:
    if len(line) <= BULKY_BYTES or not line.startswith(b"data:"):
        return line
    end = -2 if line.endswith(b"\r\n") else -1
    return b"".join([b"data:", await lightened(line[len(b"data:") : end], aside), line[end:]])
