"""A conversation as one agent sees it, and the part of it that is not yet stored."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from appkit.core import history
from appkit.core.errors import ThreadMoved, ThreadNotFound, TooLarge
from appkit.core.messages import Message, Outcome, Thread, as_title, now
from appkit.core.store import ThreadStore
from appkit.runtime.failures import stored
from appkit.runtime.turn import Turn

MAX_THREAD_CHARS = 10_000_000
MAX_THREAD_MESSAGES = 10_000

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


async def open_transcript(turn: Turn, thread_id: str, store: ThreadStore) -> Transcript:
    """Read the turn's thread, or create it as `thread_id`, and store the new messages in it."""
    user_id = turn.caller.user_id
    write = partial(_append, store, thread_id, user_id) if turn.keep else None
    if turn.thread_id is None:
        _check_size(turn.messages)  # which may be a branch of another thread
        if turn.keep:
            title = as_title(next((m.content for m in turn.messages if m.role == "user"), ""))
            thread = Thread(thread_id, user_id, title, at := now(), at, [*turn.messages])
            await stored(store.create(thread))
        return Transcript(turn.messages, write)

    found = await stored(store.get(turn.thread_id, user_id))
    if found is None:
        raise ThreadNotFound(turn.thread_id)
    earlier = found.messages
    if turn.after and not (earlier[-1].outcome and earlier[-1].outcome.id == turn.after):
        raise ThreadMoved
    _check_size(earlier)
    transcript = Transcript(earlier, write)
    transcript.messages += [*history.missing_results(earlier), *turn.messages]
    await transcript.save()
    return transcript


def _check_size(messages: Sequence[Message]) -> None:
    chars = sum(len(message.content) for message in messages)
    if chars > MAX_THREAD_CHARS or len(messages) > MAX_THREAD_MESSAGES:
        limits = f"{MAX_THREAD_MESSAGES} messages or {MAX_THREAD_CHARS} characters"
        raise TooLarge(f"This thread has reached its limit of {limits}. Start a new one.")


async def _append(
    store: ThreadStore, thread_id: str, user_id: str, messages: Sequence[Message]
) -> None:
    if not await stored(store.add_messages(thread_id, user_id, messages)):
        raise ThreadNotFound(thread_id)


async def _after(earlier: Awaitable[None] | None, write: Writer, batch: Sequence[Message]) -> None:
    if earlier:
        await earlier
    await write(batch)
