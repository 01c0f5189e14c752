"""Makes a large message cheap to parse, before the `mcp` package sees it.

`mcp` builds every value of a message on the event loop. For 8 MiB of small objects that takes
over a gigabyte, though the model is shown only their start. The schemas of a large listing are
needed whole, so they are set aside, and a thread puts them back.
"""

from functools import partial
from typing import Any

import httpx2
import msgspec
from msgspec import Raw

from appkit.core.text import MAX_RESULT_CHARS, from_json

MAX_REPLY_BYTES = 8 << 20
TOO_LARGE = f"its reply is over {MAX_REPLY_BYTES >> 20} MiB"
BULKY_BYTES = 5 * MAX_RESULT_CHARS  # more than is ever shown, even in four-byte characters
MAX_BLOCKS = 2000
LEFT_OUT = "[The rest of this result was left out.]"

_SCHEMA_INDEX = "appkit/aside"
_UNUSED_OF_A_TOOL = ("outputSchema", "icons", "_meta")

_reply = msgspec.json.Decoder(dict[str, dict[str, Raw] | str | int | None])
_list = msgspec.json.Decoder(list[Raw])
_object = msgspec.json.Decoder(dict[str, Raw])


def lightened(message: bytes | memoryview, schemas: list[Raw]) -> bytes:
    """Shrink a large message. Tools' schemas are moved to `schemas`, and the rest is cut."""
    if len(message) <= BULKY_BYTES:
        return bytes(message)
    try:
        reply: dict[str, Any] = _reply.decode(message)
        parts = ("result", partial(_result, schemas=schemas)), ("error", _error), ("params", _small)
        changes = {
            part: lighter
            for part, lighten in parts
            if isinstance(fields := reply.get(part), dict)
            and (lighter := lighten(fields)) != fields
        }
    except (ValueError, RecursionError):  # `mcp` says what is wrong with it
        return bytes(message)
    return msgspec.json.encode(reply | changes) if changes else bytes(message)


def restored(schema: Any, schemas: list[Raw]) -> Any:
    """Put back a tool's schema that `lightened` took out. It blocks.

    A schema that is far too large stays text, and its tool is later left out for its size.
    """
    if not (schemas and isinstance(schema, dict) and _SCHEMA_INDEX in schema):
        return schema
    if len(text := schemas[schema[_SCHEMA_INDEX]]) > 2 * BULKY_BYTES:
        return {"type": "object", "description": bytes(text).decode()}
    return from_json(text)


def _result(fields: dict[str, Raw], schemas: list[Raw]) -> dict[str, Any]:
    """Cut a result down to its first blocks, and the start of its data as text."""
    result: dict[str, Any] = dict(fields)
    if len(fields.get("_meta", b"")) > BULKY_BYTES:
        del result["_meta"]
    if "tools" in fields:
        result["tools"] = [_tool(t, schemas) for t in _list.decode(fields["tools"])[:MAX_BLOCKS]]
    if len(parts := _list.decode(fields.get("contents", b"[]"))) > MAX_BLOCKS:
        result["contents"] = [*parts[:MAX_BLOCKS], {"uri": "about:blank", "text": LEFT_OUT}]
    blocks = _list.decode(fields.get("content", b"[]"))
    if len(blocks) > MAX_BLOCKS:
        result["content"] = blocks = [*blocks[:MAX_BLOCKS], _block(LEFT_OUT)]
    if (size := len(fields.get("structuredContent", b""))) > BULKY_BYTES:
        start = str(memoryview(result.pop("structuredContent"))[:BULKY_BYTES], errors="ignore")
        result["content"] = [*blocks, _block(f"[The start of {size} bytes of JSON:]\n{start}")]
    return result


def _tool(tool: Raw, schemas: list[Raw]) -> object:
    try:
        fields: dict[str, Any] = _object.decode(tool)
    except ValueError:
        return None  # which is reported as malformed
    schema = fields.get("inputSchema")
    if schema and b'"x-mcp-header"' not in bytes(schema):  # `mcp` reads that
        fields["inputSchema"] = {"type": "object", _SCHEMA_INDEX: len(schemas)}
        schemas.append(schema)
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

    def feed(self, chunk: bytes, schemas: list[Raw]) -> bytes:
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
        return b"".join(_lightened_line(line, schemas) for line in lines)


def _lightened_line(line: bytes | bytearray, schemas: list[Raw]) -> bytes | bytearray:
    if len(line) <= BULKY_BYTES or not line.startswith(b"data:"):
        return line
    end = -2 if line.endswith(b"\r\n") else -1
    return b"data:" + lightened(memoryview(line)[len(b"data:") : end], schemas) + line[end:]


def _block(text: str) -> Raw:
    return Raw(msgspec.json.encode({"type": "text", "text": text}))
