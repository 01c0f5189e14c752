"""A conversation as one agent sees it, and the part of it that is not yet stored."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

from msgspec.structs import replace

from appkit.core.messages import Message, Outcome

Writer = Callable[[Sequence[Message]], Awaitable[None]]


class Transcript:
    def __init__(self, messages: Iterable[Message], write: Writer | None = None) -> None:
        """`messages` are stored already. Without `write`, nothing more will be."""
        self.messages = list(messages)
        self._write = write
        self._saved = len(self.messages)
        self._saving: asyncio.Task[None] | None = None

    def add(self, message: Message) -> None:
        self.messages.append(message)

    async def save(self) -> None:
        """Cancelling the caller never cuts a write short, and none follows one that failed."""
        if self._write and self._saved < len(self.messages):
            unsaved, self._saved = self.messages[self._saved :], len(self.messages)
            self._saving = asyncio.create_task(_after(self._saving, self._write, unsaved))
        if self._saving:
            await asyncio.shield(self._saving)

    async def end(self, outcome: Outcome) -> None:
        """Store the rest, with `outcome` on a last message of the assistant's."""
        last = self.messages[-1]
        if self._saved < len(self.messages) and last.role == "assistant":
            self.messages[-1] = replace(last, outcome=outcome)
        else:
            self.add(Message("assistant", "", outcome=outcome))
        if self._write:
            await _after(self._saving, self._write, self.messages[self._saved :])


async def _after(earlier: Awaitable[None] | None, write: Writer, batch: Sequence[Message]) -> None:
    if earlier:
        await earlier
    await write(batch)
