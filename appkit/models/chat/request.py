"""Encodes a chat-completions request. Providers refuse unknown fields, so it sends few."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from appkit.core.files import PDF, Attachment
from appkit.core.messages import Message, Reasoning, ToolCall
from appkit.core.model import ModelRequest
from appkit.core.text import to_json
from appkit.models.chat.reply import AS_DETAILS, AT_GOOGLE, ChatReply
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

LOST_SIGNATURE = "skip_thought_signature_validator"


class ChatDialect:
    runs_tools = False

    def __init__(self, model: str, *, fields: Json) -> None:
        """`fields` are sent with every request."""
        self._model = model
        self._fields = fields

    def reply(self, request: ModelRequest, quirks: Quirks) -> ChatReply:
        return ChatReply(self._model, functions_of(request.tools, quirks).names, quirks)

    def encode(self, request: ModelRequest, quirks: Quirks) -> bytes:
        names, specs = functions_of(request.tools, quirks)
        limit = "max_completion_tokens" if "max_completion_tokens" in quirks else "max_tokens"
        body = {
            **self._fields,
            "messages": self._messages(request, names, quirks),
            limit: request.max_tokens,
            **request.params,
        }
        if "no_streaming" not in quirks:
            body["stream"] = True
            if "no_stream_options" not in quirks:
                body["stream_options"] = {"include_usage": True}
        if specs:
            body["tools"] = [{"type": "function", "function": spec} for spec in specs]
            if "reasoning_off" in quirks:
                body["reasoning_effort"] = "none"
        return msgspec.json.encode(body)

    def _messages(self, request: ModelRequest, names: WireNames, quirks: Quirks) -> list[Any]:
        cached = "cache_marks" in quirks and "no_cache_marks" not in quirks

        def encode(messages: Sequence[Message]) -> Iterator[Json]:
            for message in messages:
                if message.role == "user":
                    yield {"role": "user", "content": _said(message, request, quirks)}
                elif message.role == "tool":
                    yield _result(message)
                elif message.tool_calls or message.content.strip():
                    yield self._assistant(message, names, quirks)

        wire = encoded_messages(request, (self, names, quirks), encode)
        if cached:  # the next request repeats all up to the user's newest message
            for newest in (m for m in reversed(wire) if type(m) is dict and m["role"] == "user"):
                newest["content"] = _cached(newest["content"])
                break
        return [_system(request.system, cached), *wire] if request.system else wire

    def _assistant(self, message: Message, names: WireNames, quirks: Quirks) -> Json:
        wire: Json = {"role": "assistant"}
        text = message.content if message.content.strip() else ""
        signed = [_block(r) for r in message.reasoning if r.issuer == self._model]
        if signed:
            wire["content"] = signed + ([{"type": "text", "text": text}] if text else [])
        elif text or "blank_content" in quirks:
            wire["content"] = text or " "
        if "reasoning_content" in quirks and "no_reasoning_content" not in quirks:
            thought = "".join(r.text for r in message.reasoning if not r.issuer)
            wire["reasoning_content"] = thought or " "  # a step by another model has none
        if details := [r for r in message.reasoning if r.issuer == self._model + AS_DETAILS]:
            wire["reasoning_details"] = [msgspec.Raw(detail.encrypted) for detail in details]
        if message.tool_calls:
            wire["tool_calls"] = [
                _call(call, names) | self._signature(call, quirks, needed=i == 0)
                for i, call in enumerate(message.tool_calls)
            ]
        return wire

    def _signature(self, call: ToolCall, quirks: Quirks, needed: bool) -> Json:
        """Return a signature in the field that it came in. Gemini signs only the first call."""
        if call.signature and call.issuer in (self._model, self._model + AT_GOOGLE):
            signature, at_google = call.signature, call.issuer != self._model
        elif needed and quirks & {"signed_calls", "signed_calls_at_google"}:
            signature, at_google = LOST_SIGNATURE, "signed_calls_at_google" in quirks
        else:
            return {}
        if at_google:
            return {"extra_content": {"google": {"thought_signature": signature}}}
        return {"thoughtSignature": signature}


def _said(message: Message, request: ModelRequest, quirks: Quirks) -> str | list[Json]:
    """Encode a user's message. Files go before the text, as the providers advise."""
    if not (files := files_of(message, request)):
        return user_content(message)
    return [
        *(_part(file, quirks) for file in files),
        {"type": "text", "text": user_content(message)},
    ]


def _part(file: Attachment, quirks: Quirks) -> Json:
    if file.media_type != PDF:
        return {"type": "image_url", "image_url": {"url": in_base64(file)}}
    if "pdf_documents" in quirks:
        source = {"type": "base64", "media_type": PDF, "data": in_base64(file, as_url=False)}
        return {"type": "document", "source": source}
    return {"type": "file", "file": {"filename": PDF_NAME, "file_data": in_base64(file)}}


def _call(call: ToolCall, names: WireNames) -> Json:
    function = {"name": names.wire(call.name), "arguments": to_json(call.args)}
    return {"id": call.id, "type": "function", "function": function}


def _result(message: Message) -> Json:
    content = result_content(message)
    return {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}


def _block(reasoning: Reasoning) -> Json:
    part = {"type": "summary_text", "text": reasoning.text, "signature": reasoning.signature}
    if reasoning.encrypted:
        part = {"type": "summary_encrypted_text", "data": reasoning.encrypted}
    return {"type": "reasoning", "summary": [part]}


def _cached(content: str | list[Json]) -> list[Json]:
    *earlier, last = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*earlier, {**last, "cache_control": {"type": "ephemeral"}}]


@lru_cache(maxsize=256)
def _system(text: str, cached: bool) -> msgspec.Raw:
    """Encode the system prompt. Claude's cache mark on it also covers the tools before it."""
    return msgspec.Raw(to_json({"role": "system", "content": _cached(text) if cached else text}))
