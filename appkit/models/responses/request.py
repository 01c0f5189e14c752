"""Encodes a Responses request.

Each request carries the whole conversation, and its items carry no ids: Databricks gives out ids
that are longer than it takes back.
"""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial

import msgspec

from appkit.core.files import PDF, Attachment
from appkit.core.messages import Message, Reasoning
from appkit.core.model import ModelRequest
from appkit.core.text import to_json
from appkit.models.dialect import (
    Json,
    WireNames,
    encoded_messages,
    functions_of,
    result_content,
    user_content,
)
from appkit.models.families import Quirks
from appkit.models.media import PDF_NAME, files_of, in_base64
from appkit.models.responses.reply import ResponsesReply, issuer

MAX_ID_CHARS = 64
MIN_OUTPUT_TOKENS = 16  # OpenAI refuses a smaller limit


class ResponsesDialect:
    runs_tools = False

    def __init__(self, model: str) -> None:
        self._model = model

    def reply(self, request: ModelRequest, quirks: Quirks) -> ResponsesReply:
        return ResponsesReply(self._model, functions_of(request.tools, quirks).names)

    def encode(self, request: ModelRequest, quirks: Quirks) -> bytes:
        names, specs = functions_of(request.tools, quirks)
        body = {
            "model": self._model,
            "input": encoded_messages(request, (self, names), partial(self._items, request, names)),
            "max_output_tokens": max(request.max_tokens, MIN_OUTPUT_TOKENS),
            **request.params,
        }
        if effort := body.pop("reasoning_effort", None):
            body["reasoning"] = {"effort": effort}
        if request.system:
            body["instructions"] = request.system
        if specs:  # in strict mode, the default here, a model must fill every optional argument
            lenient = {} if "no_strict" in quirks else {"strict": False}
            body["tools"] = [{"type": "function", **spec, **lenient} for spec in specs]
        if "no_store" not in quirks:
            body["store"] = False
        if "no_include" not in quirks:
            body["include"] = ["reasoning.encrypted_content"]
        if "no_streaming" not in quirks:
            body["stream"] = True
        return msgspec.json.encode(body)

    def _items(
        self, request: ModelRequest, names: WireNames, messages: Sequence[Message]
    ) -> Iterator[Json]:
        ours = issuer(self._model)
        for message in messages:
            if message.role == "user":
                yield {"role": "user", "content": _said(message, request)}
            elif message.role == "tool":
                output, call_id = result_content(message), _short(message.tool_call_id or "")
                yield {"type": "function_call_output", "call_id": call_id, "output": output}
            elif step := list(_step(message, names)):  # reasoning that led to nothing is refused
                yield from (_reasoning(r) for r in message.reasoning if r.issuer == ours)
                yield from step


def _said(message: Message, request: ModelRequest) -> str | list[Json]:
    if not (files := files_of(message, request)):
        return user_content(message)
    return [*map(_part, files), {"type": "input_text", "text": user_content(message)}]


def _part(file: Attachment) -> Json:
    if file.media_type == PDF:
        return {"type": "input_file", "filename": PDF_NAME, "file_data": in_base64(file)}
    return {"type": "input_image", "image_url": in_base64(file)}


def _step(message: Message, names: WireNames) -> Iterator[Json]:
    if message.content.strip():
        yield {"role": "assistant", "content": message.content}
    for call in message.tool_calls:
        yield {
            "type": "function_call",
            "call_id": _short(call.id),
            "name": names.wire(call.name),
            "arguments": to_json(call.args),
        }


def _reasoning(block: Reasoning) -> Json:
    summary = [{"type": "summary_text", "text": block.text}] if block.text else []
    return {"type": "reasoning", "summary": summary, "encrypted_content": block.encrypted}


def _short(call_id: str) -> str:
    """Hash a call id that is too long. Ours fit, but those in a client's history may not."""
    return call_id if len(call_id) <= MAX_ID_CHARS else hashlib.sha256(call_id.encode()).hexdigest()
