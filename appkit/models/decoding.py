"""What every wire protocol needs to assemble a model's reply from its stream. It does no I/O.

An assembler decodes each JSON chunk, limits what it keeps of them, and tells thinking from text.
"""

import re
from typing import Generic, Literal, Protocol, TypeVar

import msgspec

from appkit.core.events import Text, Thinking
from appkit.core.messages import Reasoning
from appkit.core.model import Finish
from appkit.core.text import from_model_json
from appkit.errors import ModelError
from appkit.net.http import Refusal
from appkit.net.sse import Frame

T = TypeVar("T")

Piece = Text | Thinking

MAX_ARGUMENT_CHARS = 2 << 20  # for all the calls of one reply
MAX_CALLS = 1000
MAX_REASONING_CHARS = 8 << 20

# A server that counts in UTF-16 can end one chunk's text in the middle of an emoji.
_FIRST_HALF = re.compile(rb'\\u[dD][89abAB][0-9a-fA-F]{2}(?=")')
_SECOND_HALF = re.compile(rb'(?<=")(?=\\u[dD][c-fC-F][0-9a-fA-F]{2})')

_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_TAG = re.compile("|".join(map(re.escape, _TAGS)))
_TAG_STARTS = {tag[:n] for tag in _TAGS for n in range(len(tag))}
MAX_LEADING_CHARS = 64  # white space and a tag


class ReplyAssembler(Protocol):
    """Assembles one reply, without I/O."""

    over: bool  # the stream has ended, in success or failure

    def feed(self, frames: list[Frame]) -> list[Piece]: ...

    def feed_whole(self, body: bytes) -> list[Piece]:
        """Take in a reply that was not streamed."""

    def finish(self) -> Finish:
        """End the reply. Raises `Broken` if the service failed, or `ModelError` if it is bad."""


class Broken(Exception):
    """The service failed after it had answered 200. `kind` is the Supervisor adapter's code."""

    def __init__(self, refusal: Refusal | str, kind: str = "transport") -> None:
        self.refusal = (
            Refusal(200, refusal, "broken_stream") if isinstance(refusal, str) else refusal
        )
        self.kind = kind


class ChunkDecoder(Generic[T]):
    def __init__(self, decoder: msgspec.json.Decoder[T]) -> None:
        self._decoder = decoder
        self._previous_half = b""

    def decode(self, data: bytes) -> T:
        try:
            return self._decoder.decode(data)
        except (ValueError, RecursionError):
            pass
        try:
            return msgspec.convert(from_model_json(self._rejoined(data)), self._decoder.type)  # type: ignore[no-any-return]
        except (ValueError, RecursionError) as error:
            raise ModelError(f"it sent a chunk that cannot be read ({error})") from None

    def _rejoined(self, data: bytes) -> bytes:
        """Move half a character from the end of one chunk's text to the start of the next's."""
        half, self._previous_half = self._previous_half, b""
        data = _SECOND_HALF.sub(lambda _: half, data, count=1)
        if found := _FIRST_HALF.search(data):
            self._previous_half = found[0]
            return data[: found.start()] + data[found.end() :]
        return data


def token_count(reported: object) -> int:
    """Read a token count. A bad one counts as 0, so that it does not fail a good answer."""
    return reported if type(reported) is int and 0 <= reported < 2**31 else 0


class BufferLimits:
    """Limits the arguments and reasoning that a reply buffers. `ModelCall` limits its text."""

    _argument_chars = _reasoning_chars = 0

    def arguments(self, text: str, calls: int, name: str = "") -> None:
        self._argument_chars += len(text) + len(name)
        if self._argument_chars > MAX_ARGUMENT_CHARS or calls > MAX_CALLS:
            limits = f"{MAX_CALLS} calls or {MAX_ARGUMENT_CHARS} characters"
            raise ModelError(f"its tool calls are over the limit of {limits}")

    def reasoning(self, block: Reasoning) -> Reasoning:
        self._reasoning_chars += len(block.text) + len(block.signature) + len(block.encrypted)
        if self._reasoning_chars > MAX_REASONING_CHARS:
            raise ModelError(f"its reasoning is over {MAX_REASONING_CHARS} characters")
        return block


class InlineThoughts:
    """Separates the answer from the thinking that some models write before it, in tags.

    Only a tag that opens the reply counts. One that comes later is text, as in an answer about
    tags.
    """

    def __init__(self, *, starts_in_thought: bool) -> None:
        """With `starts_in_thought` the opening tag may be missing, so text is held back."""
        self.starts_in_thought = starts_in_thought
        self.state: Literal["opening", "thinking", "closed", "answering"] = "opening"
        self._tag = ""
        self._pending = ""  # what may be the start of a tag
        self._thought: list[str] = []
        self._limits = BufferLimits()

    def feed(self, text: str) -> list[Piece]:
        text, self._pending = self._pending + text, ""
        if self.state == "opening":
            return self._opening(text)
        if self.state == "thinking":
            return self._thinking(text)
        if self.state == "closed" and not (text := text.lstrip()):
            return []
        self.state = "answering"
        return [Text(text)]

    def close(self, whole: bool) -> list[Piece]:
        """Return what is still pending. If a `whole` reply never closed its tag, that is text."""
        pending, thought, self._pending, self._thought = self._pending, self._thought, "", []
        if self._tag and not whole:
            return [Thinking(pending)] if pending else []
        tag, self._tag = self._tag, ""
        return [Text(text)] if (text := "".join([tag, *thought, pending])) else []

    def _opening(self, text: str) -> list[Piece]:
        start = text.lstrip()
        if tag := _TAG.match(start):
            self._tag, self.state = tag[0], "thinking"
            return self._thinking(start[tag.end() :])
        if len(text) < MAX_LEADING_CHARS and start in _TAG_STARTS:
            self._pending = text
            return []
        self.state = "thinking" if self.starts_in_thought else "answering"
        return self.feed(text)

    def _thinking(self, text: str) -> list[Piece]:
        closing = _TAGS[self._tag or "<think>"]
        thought, closed, answer = text.partition(closing)
        if not closed:
            starts = (closing[:n] for n in range(1, len(closing)))
            self._pending = next(filter(text.endswith, starts), "")
            thought = text.removesuffix(self._pending)
        self._thought.append(thought)
        if self._tag:
            shown = thought
        else:  # only the closing tag can show that this was thinking
            self._limits.reasoning(Reasoning(thought))
            shown = "".join(self._thought) if closed else ""
        pieces: list[Piece] = [Thinking(shown)] if shown else []
        if closed:
            self._tag, self._thought, self.state = "", [], "closed"
            pieces += self.feed(answer)
        return pieces
