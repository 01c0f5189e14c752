"""Assembles a chat-completions stream, in any of the shapes that providers give it."""

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from appkit.core.errors import ModelError
from appkit.core.events import Text, Thinking
from appkit.core.messages import Reasoning, Usage
from appkit.core.model import Finish, FinishReason, ModelEvent, RequestedCall
from appkit.core.sse import Frame
from appkit.core.text import to_json
from appkit.models.decoding import ChunkDecoder, Kept, token_count
from appkit.models.names import WireNames
from appkit.workspace.http import Refusal


class _Summary(Struct):
    text: str | None = None
    signature: str | None = None
    data: str | None = None


class _Block(Struct):
    type: str = "text"
    text: str | None = None
    summary: list[_Summary] | None = None


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    signature: str | None = msgspec.field(default=None, name="thoughtSignature")


class _Delta(Struct, gc=False):
    content: str | list[_Block] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None  # when not streamed
    finish_reason: str | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    error_code: Any = None


_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "max_tokens": "length",
    "model_length": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "content_filter",
}
_decoder = msgspec.json.Decoder(_Chunk)


@dataclass(eq=False)
class _Call:
    id: str | None
    name: str = ""
    signature: str = ""
    fragments: list[str] = field(default_factory=list)

    def add(self, fragment: str) -> None:
        if self.fragments == ["{}"] and fragment.strip():  # a placeholder for the real ones
            self.fragments.clear()
        if fragment:
            self.fragments.append(fragment)

    def is_complete(self) -> bool:
        if not (self.fragments and self.fragments[-1].rstrip().endswith("}")):
            return False
        try:
            msgspec.json.decode("".join(self.fragments))
        except (msgspec.DecodeError, RecursionError):
            return False
        return True


class ChatReply:
    def __init__(self, model: str, names: WireNames) -> None:
        self.over = False
        self._model = model
        self._names = names
        self._chunks = ChunkDecoder(_decoder)
        self._events: list[ModelEvent] = []
        self._text: list[str] = []  # not yet an event
        self._thinking: list[str] = []  # not yet an event
        self._unsigned: list[str] = []  # thinking that waits for its signature
        self._reasoning: list[Reasoning] = []
        self._calls: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._kept = Kept()
        self._usage: dict[str, Any] = {}
        self._reason = ""
        self._failure = ""

    def feed(self, frames: list[Frame]) -> list[ModelEvent]:
        """The text of all the frames comes as one event."""
        try:
            for _, data in frames:
                if data[:6] == b"[DONE]":
                    self.over = True
                    break
                if data:
                    self._take(data)
        except ModelError as error:  # the text before it still counts
            self._failure, self.over = str(error), True
        self._flush()
        events, self._events = self._events, []
        return events

    def feed_whole(self, body: bytes) -> list[ModelEvent]:
        return self.feed([(b"", body)])

    def finish(self) -> Finish:
        if self._failure or not self._reason:
            why = self._failure or "its stream ended before its answer did"
            raise ModelError(f"Model '{self._model}' failed: {why}")
        if self._unsigned:
            self._reasoning.append(Reasoning("".join(self._unsigned)))
        calls = tuple(
            RequestedCall(
                self._names.ours(call.name),
                "".join(call.fragments),
                call.signature,
                issuer=call.signature and self._model,
            )
            for call in self._calls
        )
        reason = _REASONS.get(self._reason, "stop")
        return Finish(reason, calls, tuple(self._reasoning), _usage(self._usage))

    def _take(self, data: bytes) -> None:
        chunk = self._chunks.decode(data)
        if chunk.error or chunk.error_code:
            raise ModelError(Refusal.parse(200, data).message)
        if chunk.usage:  # running totals, never increments
            self._usage = chunk.usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            if thought := delta.reasoning_content or delta.reasoning:
                self._think(thought if isinstance(thought, str) else "")
            if content := delta.content or delta.refusal:
                if isinstance(content, str):
                    self._say(content)
                else:
                    self._take_blocks(content)
            for call in delta.tool_calls or ():
                self._take_call(call, whole=delta is choice.message)
        if choice.finish_reason:
            self._reason = choice.finish_reason
            if self._reason == "error":
                raise ModelError("it ended its answer with an error")

    def _say(self, text: str) -> None:
        if self._thinking:
            self._flush()
        self._text.append(text)

    def _think(self, text: str) -> None:
        if self._text:
            self._flush()
        if text:
            self._thinking.append(text)
            self._unsigned.append(text)

    def _flush(self) -> None:
        for kind, parts in ((Thinking, self._thinking), (Text, self._text)):
            if parts:
                self._events.append(kind("".join(parts)))
                parts.clear()

    def _take_blocks(self, blocks: list[_Block]) -> None:
        for block in blocks:
            if block.type != "reasoning" and block.text:
                self._say(block.text)
            for part in block.summary or ():
                self._think(part.text or "")
                if part.signature:
                    text, self._unsigned = "".join(self._unsigned), []
                    self._keep(Reasoning(text, part.signature, issuer=self._model))
                if part.data:
                    self._keep(Reasoning(encrypted=part.data, issuer=self._model))

    def _keep(self, block: Reasoning) -> None:
        self._reasoning.append(self._kept.reasoning(block))

    def _take_call(self, delta: _CallDelta, whole: bool) -> None:
        function = delta.function or _Function()
        call = None if whole else self._continued(delta, function.name)
        if call is None:
            call = _Call(delta.id)
            self._calls.append(call)
        if delta.index is not None:
            self._by_index[delta.index] = call
        call.name = function.name or call.name
        call.signature = delta.signature or call.signature
        arguments = function.arguments or ""
        fragment = arguments if isinstance(arguments, str) else to_json(arguments)
        call.add(fragment)
        self._kept.arguments(fragment, len(self._calls))

    def _continued(self, delta: _CallDelta, name: str | None) -> _Call | None:
        """The call that `delta` adds to. Indexes and ids may each be missing, or repeated."""
        if delta.index is not None:
            call = self._by_index.get(delta.index)
        else:
            same_id = (c for c in reversed(self._calls) if delta.id and c.id == delta.id)
            call = next(same_id, self._calls[-1] if self._calls else None)
        if call is None or not (name and call.name):
            return call
        another = name != call.name or (delta.id and call.id and delta.id != call.id)
        return None if another or call.is_complete() else call


def _usage(raw: dict[str, Any]) -> Usage:
    def count(*path: str) -> int:
        value: Any = raw
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return token_count(value)

    return Usage(
        count("prompt_tokens"),
        count("completion_tokens"),
        count("cache_read_input_tokens") or count("prompt_tokens_details", "cached_tokens"),
        count("reasoning_tokens") or count("completion_tokens_details", "reasoning_tokens"),
    )
