"""Separates the answer from the thinking that some models write before it, in tags.

Only a tag that opens the reply counts. One that comes later is text, as in an answer about tags.
"""

import re
from typing import Literal

from appkit.core.events import Text, Thinking
from appkit.core.messages import Reasoning
from appkit.models.decoding import BufferLimits

TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_TAG = re.compile("|".join(map(re.escape, TAGS)))
_TAG_STARTS = {tag[:n] for tag in TAGS for n in range(len(tag))}
MAX_LEADING_CHARS = 64  # white space and a tag

Piece = Text | Thinking


class InlineThoughts:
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
        closing = TAGS[self._tag or "<think>"]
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
