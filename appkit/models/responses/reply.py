"""Assembles a Responses stream. Its text may come as deltas, as whole items or only at the end."""

from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from appkit.core.events import Text, Thinking
from appkit.core.history import STEP_BREAK
from appkit.core.messages import Reasoning, Usage
from appkit.core.model import Finish, FinishReason, RequestedCall
from appkit.core.text import to_json
from appkit.errors import ModelError
from appkit.models.decoding import MAX_CALLS, Broken, BufferLimits, ChunkDecoder, Piece, token_count
from appkit.models.dialect import WireNames
from appkit.net.http import Refusal
from appkit.net.sse import Frame

MAX_ITEMS = 4 * MAX_CALLS


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None


class Item(Struct):
    type: str = ""
    id: str | None = None
    content: list[_Part] | str | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    error: Any = None


class _Details(Struct):
    cached_tokens: Any = None
    reasoning_tokens: Any = None
    reason: str | None = None


class _Usage(Struct):
    input_tokens: Any = None
    output_tokens: Any = None
    input_tokens_details: _Details | None = None
    output_tokens_details: _Details | None = None


class _Response(Struct):
    status: str | None = None
    output: list[Item] | None = None
    usage: _Usage | None = None
    incomplete_details: _Details | None = None
    error: Any = None
    error_code: Any = None


class Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    item_id: str | None = None
    item: Item | None = None
    response: _Response | None = None
    error: Any = None
    error_code: Any = None


_decoder = msgspec.json.Decoder(Event)


class ResponsesReply:
    def __init__(self, model: str, names: WireNames) -> None:
        self.over = False
        self._model = model
        self._names = names
        self._chunks = ChunkDecoder(_decoder)
        self._pieces: list[tuple[type[Text] | type[Thinking], str]] = []  # not yet events
        self._streamed: set[str | None] = set()  # the ids of items that came as deltas
        self._spoke = self._text_came_last = False
        self._break = ""  # what separates the next text from the message before it
        self._calls: list[tuple[str | None, RequestedCall]] = []  # with the ids that they came with
        self._answered: set[str | None] = set()  # calls that the service has run itself
        self._reasoning: list[Reasoning] = []
        self._limits = BufferLimits()
        self._outcome: Finish | Exception = Broken("its stream ended before its answer")

    def feed(self, frames: list[Frame]) -> list[Piece]:
        """Take in some frames, and return their events. Adjacent text is joined into one event."""
        try:
            for name, data in frames:
                if data and not self.over:
                    self._take(name.decode(errors="replace"), data)
        except Broken as broken:  # the text before it still counts
            self._outcome, self.over = broken, True
        except ModelError as error:
            self._outcome, self.over = ModelError(f"Model '{self._model}' failed: {error}"), True
        pieces, self._pieces = self._pieces, []
        runs = groupby(pieces, lambda piece: piece[0])
        return [kind("".join(text for _, text in run)) for kind, run in runs]

    def feed_whole(self, body: bytes) -> list[Piece]:
        return self.feed([(b"response.completed", b'{"response":%b}' % body)])

    def finish(self) -> Finish:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def _decode(self, data: bytes) -> Event | None:
        return self._chunks.decode(data)

    def _take(self, name: str, data: bytes) -> None:
        if data.startswith(b"[DONE]"):  # agents built on MLflow send no other ending
            if self._text_came_last:
                self._calls.clear()  # the agent went on after them, so it has run them
                self._end(_Response())
            return
        if (event := self._decode(data)) is None:
            return
        match name or event.type:
            case "response.output_text.delta" | "response.refusal.delta":
                self._take_delta(Text, event)
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._take_delta(Thinking, event)
            case "response.output_item.done" if event.item:
                self._take_item(event.item)
            case "response.completed":
                self._end(event.response or _Response())
            case "response.incomplete":
                self._end(replace(event.response or _Response(), status="incomplete"))
            case "response.failed":
                raise Broken(reason_in(event.response and event.response.error), "upstream_failed")
            case kind if kind == "error" or event.error or event.error_code:
                raise Broken(Refusal.parse(200, data), "upstream_unknown")
        if len(self._streamed) + len(self._reasoning) + len(self._answered) > MAX_ITEMS:
            raise ModelError(f"its reply has over {MAX_ITEMS} items")

    def _take_delta(self, kind: type[Text] | type[Thinking], event: Event) -> None:
        if event.delta and isinstance(event.delta, str):
            self._streamed.add(event.item_id)
            self._add(kind, event.delta)

    def _add(self, kind: type[Text] | type[Thinking], text: str) -> None:
        if text and kind is Text:
            text, self._break, self._spoke = self._break + text, "", True
            self._text_came_last = True
        if text:
            self._pieces.append((kind, text))

    def _take_item(self, item: Item) -> None:
        streamed = item.id in self._streamed or None in self._streamed
        self._streamed.discard(None)  # deltas that name no item belong to the next that ends
        if item.type == "message":
            self._add(Text, "" if streamed else _text(item.content, ""))
            self._break = STEP_BREAK if self._spoke else ""
        elif item.type == "reasoning":
            text = _text(item.summary or item.content, STEP_BREAK)
            self._add(Thinking, "" if streamed else text)
            self._keep_reasoning(text, item.encrypted_content or "")
        elif item.type == "function_call":
            self._keep_call(item)
        elif item.type == "function_call_output":
            self._answered.add(item.call_id)

    def _keep_reasoning(self, text: str, encrypted: str) -> None:
        if text or encrypted:
            signer = encrypted and issuer(self._model)
            block = Reasoning(text, encrypted=encrypted, issuer=signer)
            self._reasoning.append(self._limits.reasoning(block))

    def _keep_call(self, item: Item) -> None:
        written = item.arguments or ""
        arguments = written if isinstance(written, str) else to_json(written)
        name, self._text_came_last = item.name or "", False
        self._calls.append((item.call_id, RequestedCall(self._names.ours(name), arguments)))
        self._limits.arguments(arguments, len(self._calls), name)

    def _end(self, response: _Response) -> None:
        if response.error or response.error_code or response.status in ("failed", "cancelled"):
            raise Broken(reason_in(response.error or response.error_code), "upstream_failed")
        # The last event repeats every item, and is read for the kinds that have not come before.
        came = {"message": self._spoke, "reasoning": bool(self._reasoning)}
        came["function_call"] = came["function_call_output"] = bool(self._calls)
        for item in [item for item in response.output or () if not came.get(item.type, True)]:
            self._take_item(item)
        reason: FinishReason = "stop"
        if response.status == "incomplete":
            filtered = (response.incomplete_details or _Details()).reason == "content_filter"
            reason = "content_filter" if filtered else "length"
        usage = _usage(response.usage or _Usage())
        calls = tuple(call for call_id, call in self._calls if call_id not in self._answered)
        self._outcome = Finish(reason, calls, tuple(self._reasoning), usage)
        self.over = True


def issuer(model: str) -> str:
    """Name the model with its protocol, as it would refuse these items in a chat request."""
    return f"{model}/responses"


def reason_in(error: object) -> Refusal:
    return Refusal.parse(200, to_json({"error": error or "it gave no reason"}).encode())


def _text(parts: list[_Part] | str | None, between: str) -> str:
    if isinstance(parts, str):
        return parts
    return between.join(part.text or part.refusal or "" for part in parts or ())


def _usage(usage: _Usage) -> Usage:
    return Usage(
        token_count(usage.input_tokens),
        token_count(usage.output_tokens),
        token_count((usage.input_tokens_details or _Details()).cached_tokens),
        token_count((usage.output_tokens_details or _Details()).reasoning_tokens),
    )
