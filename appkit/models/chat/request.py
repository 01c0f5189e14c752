"""Encodes a chat-completions request. Providers refuse unknown fields, so it sends few."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from appkit.core.messages import Message, Reasoning, ToolCall
from appkit.core.model import ModelRequest
from appkit.core.text import to_json
from appkit.core.tools import Toolset
from appkit.models.chat.reply import ChatReply
from appkit.models.names import WireNames
from appkit.models.schema import simplify
from appkit.workspace.http import Refusal

Json = dict[str, Any]

EMPTY_RESULT = "(no output)"
LOST_SIGNATURE = "skip_thought_signature_validator"

# What a model may want done differently, and the words of the 400 by which it says so.
QUIRKS = {
    "no_stream_options": r"stream_options",
    "no_cache_marks": r"cache_control",
    "max_completion_tokens": r"max_completion_tokens",
    "no_reasoning_effort": r"reasoning_effort.*(none|/responses)",
    "no_streaming": r"stream(ing)?\b.*\b(not|un) ?supported|not support.*\bstream",
    "signed_calls": r"thought.?signature",
    "blank_content": r"content.*(non-empty|not be empty|is required|field required)",
    "one_call_a_message": r"(multiple|parallel|consecutive|single) .*tool|role 'tool' must",
}


class ChatDialect:
    def __init__(self, model: str, *, fields: Json, quirks: Sequence[str] = ()) -> None:
        """`fields` are sent with every request."""
        self._model = model
        self._fields = fields
        self._quirks = set(quirks) if "claude" in model.lower() else {*quirks, "no_cache_marks"}
        self._tools: WeakKeyDictionary[Toolset, tuple[WireNames, msgspec.Raw]] = WeakKeyDictionary()

    def reply(self, request: ModelRequest) -> ChatReply:
        return ChatReply(self._model, self._encoded(request.tools)[0])

    def adapt(self, refusal: Refusal) -> None:
        self._quirks |= {
            q for q, words in QUIRKS.items() if re.search(words, refusal.message, re.I)
        }

    def encode(self, request: ModelRequest) -> bytes:
        quirks = self._quirks
        names, tools = self._encoded(request.tools)
        limit = "max_completion_tokens" if "max_completion_tokens" in quirks else "max_tokens"
        body = {
            **self._fields,
            "messages": self._messages(request, names),
            limit: request.max_tokens,
            **request.params,
        }
        if "no_streaming" not in quirks:
            body["stream"] = True
            if "no_stream_options" not in quirks:
                body["stream_options"] = {"include_usage": True}
        if request.tools:
            body["tools"] = tools
            if "no_reasoning_effort" in quirks:
                body["reasoning_effort"] = "none"
        return msgspec.json.encode(body)

    def _encoded(self, tools: Toolset) -> tuple[WireNames, msgspec.Raw]:
        if tools not in self._tools:
            names = WireNames(tools.names)
            functions = [
                {
                    "name": names.wire(tool.name),
                    "description": tool.description or tool.name,
                    "parameters": simplify(tool.arguments.schema),
                }
                for tool in tools
            ]
            encoded = to_json([{"type": "function", "function": f} for f in functions])
            self._tools[tools] = names, msgspec.Raw(encoded)
        return self._tools[tools]

    def _messages(self, request: ModelRequest, names: WireNames) -> list[Any]:
        cached = "no_cache_marks" not in self._quirks
        wire: list[Any] = []
        for message in request.messages:
            if message.role == "user":
                wire.append({"role": "user", "content": message.content})
            elif message.role == "tool":
                wire.append(_result(message))
            elif message.tool_calls or message.content.strip():
                wire.append(self._assistant(message, names))
        if "one_call_a_message" in self._quirks:
            wire = _one_call_a_message(wire)
        if cached:  # the next request repeats all up to the user's newest message
            for newest in (m for m in reversed(wire) if m["role"] == "user"):
                newest["content"] = _cached(newest["content"])
                break
        return [_system(request.system, cached), *wire] if request.system else wire

    def _assistant(self, message: Message, names: WireNames) -> Json:
        wire: Json = {"role": "assistant"}
        text = message.content if message.content.strip() else ""
        signed = [_block(r) for r in message.reasoning if r.issuer == self._model]
        if signed:
            wire["content"] = signed + ([{"type": "text", "text": text}] if text else [])
        elif text or "blank_content" in self._quirks:
            wire["content"] = text or " "
        if message.tool_calls:
            calls = wire["tool_calls"] = [self._call(call, names) for call in message.tool_calls]
            if "signed_calls" in self._quirks:  # for calls that another model made
                calls[0].setdefault("thoughtSignature", LOST_SIGNATURE)
        return wire

    def _call(self, call: ToolCall, names: WireNames) -> Json:
        function = {"name": names.wire(call.name), "arguments": to_json(call.args)}
        wire = {"id": call.id, "type": "function", "function": function}
        if call.signature and call.issuer == self._model:
            wire["thoughtSignature"] = call.signature
        return wire


def result_content(message: Message) -> str:
    if message.is_error:
        return to_json({"error": message.content})
    return message.content if message.content.strip() else EMPTY_RESULT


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
