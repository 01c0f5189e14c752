"""Assembles a chat-completions stream, in any of the shapes that providers give it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec
from msgspec import Struct

from appkit.core.events import Text, Thinking
from appkit.core.messages import Reasoning, Usage
from appkit.core.model import Finish, FinishReason, RequestedCall
from appkit.core.text import to_json
from appkit.errors import ModelError
from appkit.models.decoding import (
    MAX_CALLS,
    Broken,
    BufferLimits,
    ChunkDecoder,
    InlineThoughts,
    Piece,
    token_count,
)
from appkit.models.dialect import WireNames
from appkit.models.families import Quirks, finish_reason
from appkit.net.http import Refusal
from appkit.net.sse import Frame

AT_GOOGLE = "/extra_content"  # after the model's name in an `issuer`, if the signature came there
AS_DETAILS = "/reasoning_details"  # after the model's name in an `issuer`
_DETAIL_IDENTITY = ("type", "index", "data")


class _Summary(Struct):
    text: str | None = None
    signature: str | None = None
    data: str | None = None


class _Block(Struct):
    type: str = "text"
    text: str | None = None
    summary: list[_Summary] | None = None
    thinking: list[_Summary] | str | None = None


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Google(Struct):
    thought_signature: str | None = None


class _Extra(Struct):
    google: _Google | None = None


class _CallDelta(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    signature: str | None = msgspec.field(default=None, name="thoughtSignature")
    extra_content: _Extra | None = None


class _Delta(Struct, gc=False):
    content: str | list[_Block] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_details: list[dict[str, Any]] | None = None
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
    object: Any = None  # "error" on vLLM and Mistral


# Nearly every chunk of an answer has some text and nothing else. These types refuse any other, so
# the decoder does in C what `ChatReply._take` would have to check field by field.


class _OnlyText(Struct, gc=False):
    content: str
    reasoning_content: None = None
    reasoning: None = None
    reasoning_details: None = None
    tool_calls: None = None
    refusal: None = None


class _Unfinished(Struct, gc=False):
    delta: _OnlyText
    finish_reason: None = None


class _Token(Struct, gc=False):
    choices: tuple[_Unfinished]
    usage: dict[str, Any] | None = None
    error: None = None
    error_code: None = None
    object: Literal["chat.completion.chunk", None] = None


_decoder, _decode_token = msgspec.json.Decoder(_Chunk), msgspec.json.Decoder(_Token).decode


@dataclass(eq=False)
class _Call:
    id: str | None
    name: str = ""
    signature: str = ""
    issuer: str = ""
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
    def __init__(self, model: str, names: WireNames, quirks: Quirks = frozenset()) -> None:
        self.over = False
        self._model = model
        self._names = names
        self._chunks = ChunkDecoder(_decoder)
        self._inline = InlineThoughts(starts_in_thought="starts_in_thought" in quirks)
        self._spoke = False
        self._events: list[Piece] = []
        self._text: list[str] = []  # not yet an event
        self._thinking: list[str] = []  # not yet an event
        self._unsigned: list[str] = []  # thinking that waits for its signature
        self._reasoning: list[Reasoning] = []
        self._calls: list[_Call] = []
        self._by_index: dict[int, _Call] = {}
        self._limits = BufferLimits()
        self._details: _Details | None = None  # few services send any
        self._usage: dict[str, Any] = {}
        self._reason: FinishReason | None = None
        self._failure: Exception | None = None

    def feed(self, frames: list[Frame]) -> list[Piece]:
        """Take in some frames, and return their events. Adjacent text is joined into one event."""
        try:
            for name, data in self._other_than_tokens(frames):
                if data[:6] == b"[DONE]":
                    self._done()
                    break
                if name == b"error":
                    raise Broken(Refusal.parse(200, data))
                if data:
                    self._take(data)
        except Broken as broken:  # the text before it still counts
            self._failure, self.over = broken, True
        except ModelError as error:
            self._failure, self.over = ModelError(f"Model '{self._model}' failed: {error}"), True
        self._flush()
        events, self._events = self._events, []
        return events

    def feed_whole(self, body: bytes) -> list[Piece]:
        return self.feed([(b"", body), (b"", b"[DONE]")])

    def finish(self) -> Finish:
        if self._failure or not self._reason:
            raise self._failure or Broken("its stream ended before its answer did")
        reasoning = self._reasoning + (self._details.whole() if self._details else [])
        if self._unsigned:
            reasoning.append(Reasoning("".join(self._unsigned)))
        calls = tuple(map(self._requested, self._calls))
        return Finish(self._reason, calls, tuple(reasoning), _usage(self._usage))

    def _other_than_tokens(self, frames: list[Frame]) -> Iterator[Frame]:
        """Take in each frame that only adds to the answer's text, and yield the others."""
        inline, text, thinking = self._inline, self._text, self._thinking
        for name, data in frames:
            if inline.state == "answering" and not (name or thinking or self._reason):
                try:
                    token = _decode_token(data)
                except (ValueError, RecursionError):
                    pass
                else:
                    text.append(token.choices[0].delta.content)
                    self._usage = token.usage or self._usage
                    continue
            yield name, data

    def _requested(self, call: _Call) -> RequestedCall:
        name = self._names.ours(call.name)
        return RequestedCall(name, "".join(call.fragments), call.signature, call.issuer)

    def _done(self) -> None:
        """Handle `[DONE]`. Without a finish reason, an answer counts as whole if it looks whole."""
        self.over = True
        if not self._reason:
            self._add(self._inline.close(whole=False))
            if (self._spoke or self._calls) and all(call.is_complete() for call in self._calls):
                self._reason = "stop"

    def _end(self, given: str) -> None:
        self._reason = finish_reason(given)
        if self._reason is None:
            raise Broken(f"it ended its answer with the reason '{given[:100]}'")
        if self._inline.state != "answering":  # or else it holds nothing back
            self._add(self._inline.close(whole=self._reason == "stop" and not self._calls))
        if given == "tool_calls" and not (self._calls or self._spoke):
            raise Broken("it announced a tool call and sent none")

    def _take(self, data: bytes) -> None:
        chunk = self._chunks.decode(data)
        if chunk.error or chunk.error_code or chunk.object == "error":
            raise Broken(Refusal.parse(200, data))
        if chunk.usage:  # running totals, never increments
            self._usage = chunk.usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if delta := choice.delta or choice.message:
            if thought := delta.reasoning_content or delta.reasoning:
                # The server has separated thinking from text.
                self._inline.starts_in_thought = False
                self._think(thought if isinstance(thought, str) else "")
            for detail in delta.reasoning_details or ():
                self._details = self._details or _Details(self._model, self._limits)
                self._details.add(detail)
            if content := delta.content or delta.refusal:
                if isinstance(content, str):
                    self._say(content)
                else:
                    self._take_blocks(content)
            for call in delta.tool_calls or ():
                self._take_call(call, whole=delta is choice.message)
        if choice.finish_reason and choice.finish_reason != "null":
            self._end(choice.finish_reason)

    def _say(self, text: str) -> None:
        self._add(self._inline.feed(text))

    def _add(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if isinstance(piece, Thinking):
                self._think(piece.text)
                continue
            if self._thinking:
                self._flush()
            self._text.append(piece.text)
            self._spoke = True

    def _think(self, text: str) -> None:
        if self._text:
            self._flush()
        if text:
            self._thinking.append(text)
            self._unsigned.append(text)

    def _flush(self) -> None:
        if self._thinking:
            self._events.append(Thinking("".join(self._thinking)))
            self._thinking.clear()
        if text := "".join(self._text):
            self._events.append(Text(text))
        self._text.clear()

    def _take_blocks(self, blocks: list[_Block]) -> None:
        for block in blocks:
            if block.type != "reasoning" and block.text:
                self._say(block.text)
            thinking = block.thinking  # Mistral's name for it
            parts = [_Summary(thinking)] if isinstance(thinking, str) else thinking
            for part in block.summary or parts or ():
                self._think(part.text or "")
                if part.signature:
                    text, self._unsigned = "".join(self._unsigned), []
                    self._keep(Reasoning(text, part.signature, issuer=self._model))
                if part.data:
                    self._keep(Reasoning(encrypted=part.data, issuer=self._model))

    def _keep(self, block: Reasoning) -> None:
        self._reasoning.append(self._limits.reasoning(block))

    def _take_call(self, delta: _CallDelta, whole: bool) -> None:
        function = delta.function or _Function()
        call = None if whole else self._continued(delta, function.name)
        if call is None:
            call = _Call(delta.id)
            self._calls.append(call)
        if delta.index is not None:
            self._by_index[delta.index] = call
        new_name = "" if call.name else function.name or ""
        call.name = call.name or new_name
        google = delta.extra_content.google if delta.extra_content else None
        if signature := delta.signature or (google and google.thought_signature):
            self._limits.reasoning(Reasoning(signature=signature))
            call.signature = signature
            call.issuer = self._model if delta.signature else self._model + AT_GOOGLE
        arguments = "" if function.arguments is None else function.arguments
        fragment = arguments if isinstance(arguments, str) else to_json(arguments)
        call.add(fragment)
        self._limits.arguments(fragment, len(self._calls), new_name)

    def _continued(self, delta: _CallDelta, name: str | None) -> _Call | None:
        """Find the call that `delta` adds to. Indexes and ids may be missing, or repeated."""
        if delta.index is not None:
            call = self._by_index.get(delta.index)
        else:
            same_id = (c for c in reversed(self._calls) if delta.id and c.id == delta.id)
            call = next(same_id, self._calls[-1] if self._calls else None)
        if call is None or not (name and call.name):
            return call
        another = name != call.name or (delta.id and call.id and delta.id != call.id)
        return None if another or call.is_complete() else call


class _Details:
    """`reasoning_details`, in which OpenRouter passes on the signatures of the models behind it.

    A detail's text comes in fragments, and must go back whole. The rest of it is opaque.
    """

    def __init__(self, model: str, limits: BufferLimits) -> None:
        self._issuer = model + AS_DETAILS
        self._limits = limits
        self._details: list[tuple[dict[str, Any], dict[str, list[str]]]] = []  # fields and texts

    def add(self, fragment: dict[str, Any]) -> None:
        last = self._details[-1][0] if self._details else None
        if last is None or any(last.get(key) != fragment.get(key) for key in _DETAIL_IDENTITY):
            if len(self._details) >= MAX_CALLS:
                raise ModelError(f"its reasoning has over {MAX_CALLS} parts")
            self._details.append(({}, {}))
        fields, texts = self._details[-1]
        for key, value in fragment.items():
            if key in ("text", "summary") and isinstance(value, str):
                texts.setdefault(key, []).append(self._limits.reasoning(Reasoning(value)).text)
            elif value not in (None, "", fields.get(key)):
                self._limits.reasoning(Reasoning(encrypted=to_json({key: value})))
                fields[key] = value

    def whole(self) -> list[Reasoning]:
        details = (f | {key: "".join(texts[key]) for key in texts} for f, texts in self._details)
        return [Reasoning(encrypted=to_json(detail), issuer=self._issuer) for detail in details]


def _usage(raw: dict[str, Any]) -> Usage:
    return Usage(
        token_count(raw.get("prompt_tokens")),
        token_count(raw.get("completion_tokens")),
        _part(raw, "cache_read_input_tokens", "prompt_tokens_details", "cached_tokens"),
        _part(raw, "reasoning_tokens", "completion_tokens_details", "reasoning_tokens"),
    )


def _part(raw: dict[str, Any], name: str, group: str, name_in_group: str) -> int:
    """Read a count that some services give at the top, and others in a group of details."""
    if name in raw and (count := token_count(raw[name])):
        return count
    details = raw.get(group)
    return token_count(details.get(name_in_group)) if isinstance(details, dict) else 0
