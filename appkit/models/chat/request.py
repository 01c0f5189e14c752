"""Encodes a chat-completions request. Providers refuse unknown fields, so it sends few."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar

import msgspec

from appkit.core.messages import Message, Reasoning, ToolCall
from appkit.core.model import ModelRequest
from appkit.core.text import to_json
from appkit.models.chat.reply import ChatReply
from appkit.models.dialect import NO_STREAMING, Json, Quirks, functions_of, result_content
from appkit.models.names import WireNames

LOST_SIGNATURE = "skip_thought_signature_validator"


class ChatDialect:
    QUIRKS: ClassVar[Mapping[str, str]] = {
        "no_stream_options": r"stream_options",
        "no_cache_marks": r"cache_control",
        "max_completion_tokens": r"max_completion_tokens",
        "no_reasoning_effort": r"reasoning_effort.*(none|/responses)",
        "no_streaming": NO_STREAMING,
        "signed_calls": r"thought.?signature",
        "blank_content": r"content.*(non-empty|not be empty|is required|field required)",
        "one_call_a_message": r"(multiple|parallel|consecutive|single) .*tool|role 'tool' must",
    }

    def __init__(self, model: str, *, fields: Json) -> None:
        """`fields` are sent with every request."""
        self._model = model
        self._fields = fields
        self._caches = "claude" in model.lower()

    def reply(self, request: ModelRequest) -> ChatReply:
        return ChatReply(self._model, functions_of(request.tools).names)

    def encode(self, request: ModelRequest, quirks: Quirks) -> bytes:
        names, specs = functions_of(request.tools)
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
            if "no_reasoning_effort" in quirks:
                body["reasoning_effort"] = "none"
        return msgspec.json.encode(body)

    def _messages(self, request: ModelRequest, names: WireNames, quirks: Quirks) -> list[Any]:
        cached = self._caches and "no_cache_marks" not in quirks
        wire: list[Any] = []
        for message in request.messages:
            if message.role == "user":
                wire.append({"role": "user", "content": message.content})
            elif message.role == "tool":
                wire.append(_result(message))
            elif message.tool_calls or message.content.strip():
                wire.append(self._assistant(message, names, quirks))
        if "one_call_a_message" in quirks:
            wire = _one_call_a_message(wire)
        if cached:  # the next request repeats all up to the user's newest message
            for newest in (m for m in reversed(wire) if m["role"] == "user"):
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
        if message.tool_calls:
            calls = wire["tool_calls"] = [self._call(call, names) for call in message.tool_calls]
            if "signed_calls" in quirks:  # for calls that another model made
                calls[0].setdefault("thoughtSignature", LOST_SIGNATURE)
        return wire

    def _call(self, call: ToolCall, names: WireNames) -> Json:
        function = {"name": names.wire(call.name), "arguments": to_json(call.args)}
        wire = {"id": call.id, "type": "function", "function": function}
        if call.signature and call.issuer == self._model:
            wire["thoughtSignature"] = call.signature
        return wire


def _result(message: Message) -> Json:
    content = result_content(message)
    return {"role": "tool", "tool_call_id": message.tool_call_id, "content": content}


def _block(reasoning: Reasoning) -> Json:
    part = {"type": "summary_text", "text": reasoning.text, "signature": reasoning.signature}
    if reasoning.encrypted:
        part = {"type": "summary_encrypted_text", "data": reasoning.encrypted}
    return {"type": "reasoning", "summary": [part]}


def _cached(text: str) -> list[Json]:
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}]


@lru_cache(maxsize=256)
def _system(text: str, cached: bool) -> msgspec.Raw:
    """Tools come before the system prompt in Claude's prefix, so its mark covers them too."""
    return msgspec.Raw(to_json({"role": "system", "content": _cached(text) if cached else text}))


def _one_call_a_message(wire: list[Json]) -> list[Json]:
    results = {m["tool_call_id"]: m for m in wire if m["role"] == "tool"}
    paired = []
    for message in wire:
        for i, call in enumerate(message.get("tool_calls", ())):
            first = message if i == 0 else {"role": "assistant"}
            paired += [{**first, "tool_calls": [call]}, results[call["id"]]]
        if message["role"] != "tool" and "tool_calls" not in message:
            paired.append(message)
    return paired
