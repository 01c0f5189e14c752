"""A server's results as text and images for a model, and as files for its user."""

from base64 import b64decode
from contextlib import suppress
from typing import Any

import msgspec
from mcp import types

from appkit.core.files import File, signed_type
from appkit.core.results.conversion import Result, for_model, name_by_type
from appkit.core.results.sources import Documents
from appkit.core.text import MAX_RESULT_CHARS, from_json, to_json
from appkit.net.sse import SseParser

Contents = types.TextResourceContents | types.BlobResourceContents


class _Result(msgspec.Struct, rename="camel"):
    structured_content: Any


class _Reply(msgspec.Struct):
    result: _Result


_keeping_digits = msgspec.json.Decoder(_Reply, float_hook=msgspec.Raw)


def result_of_call(result: types.CallToolResult, body: bytes | bytearray) -> Result:
    """Convert a tool's result. `body` is the raw reply, whose numbers are not yet rounded."""
    files: list[File] = []
    parts = [_text(block, files) for block in result.content]
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    data = result.structured_content
    if data is not None and not _repeats(data, texts):
        parts.append(_as_written(bytes(body)) or to_json(data))
    return Result("\n".join(filter(None, parts)), files)


def result_of_read(result: types.ReadResourceResult) -> Result:
    files: list[File] = []
    return Result("\n".join([_text_of_resource(part, files) for part in result.contents]), files)


def as_documents(result: Result) -> Result | Documents:
    """Read a managed search's JSON rows as documents. Any other result stays as it is."""
    rows = _decoded(result.text)
    is_rows = isinstance(rows, list) and all(isinstance(row, dict) for row in rows)
    return Documents(rows) if is_rows and not result.files else result


def _text(block: types.ContentBlock, files: list[File]) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource():
            return _text_of_resource(block.resource, files)
        case types.ResourceLink():
            return ": ".join(filter(None, [f"[{block.name}]({block.uri})", block.description]))
        case types.ImageContent() if name := _keep(block.data, "image", files):
            return f"[The file {name}]"
    return f"[The tool also returned {block.type} content, which cannot be shown.]"


def _text_of_resource(contents: Contents, files: list[File]) -> str:
    if isinstance(contents, types.TextResourceContents):
        return contents.text
    kind = (contents.mime_type or "binary").partition(";")[0]
    if kind.startswith("text/") or kind.endswith(("json", "xml", "yaml")):
        with suppress(ValueError):
            return _binary(contents.blob).decode()
    if name := _keep(contents.blob, "resource", files):
        return f"[{contents.uri} is the file {name}]"
    return f"[{contents.uri} has {kind} content that is not UTF-8 text, and cannot be shown.]"


def _keep(encoded: str, stem: str, files: list[File]) -> str | None:
    """If the bytes are an image or a PDF, add them to `files` and return the file's name."""
    with suppress(ValueError):
        if signed_type(data := _binary(encoded)):
            files.append(for_model(name_by_type(stem, data, len(files)), data))
            return files[-1].name
    return None


def _binary(payload: str | bytes) -> bytes:
    """That of a large reply is decoded already."""
    return payload if isinstance(payload, bytes) else b64decode(payload)


def _repeats(data: object, texts: list[str]) -> bool:
    """Whether structured data only repeats the text, perhaps wrapped in one field."""
    if sum(map(len, texts)) > MAX_RESULT_CHARS:  # whatever came after would be cut off
        return True
    values = list(map(_decoded, texts))
    if data in values:
        return True
    wrapped = [*data.values()] if isinstance(data, dict) and len(data) == 1 else []
    return bool(texts) and any(inner in (*texts, *values, texts, values) for inner in wrapped)


def _decoded(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return text


def _as_written(body: bytes) -> str | None:
    is_json = body.lstrip().startswith(b"{")
    for message in [body] if is_json else [data for _, data in SseParser().feed(body)]:
        with suppress(ValueError):  # a notification, say
            return to_json(_keeping_digits.decode(message).result.structured_content)
    return None
