"""Threads that last as long as the process."""

from collections import defaultdict
from collections.abc import Sequence
from heapq import nlargest

from msgspec.structs import astuple, replace

from appkit.core.messages import Message, Thread, ThreadSummary, now
from appkit.core.store import Position


class MemoryThreadStore:
    """For tests, and the shortest example of a `ThreadStore`."""

    def __init__(self) -> None:
        self._threads: defaultdict[str, dict[str, Thread]] = defaultdict(dict)

    async def create(self, thread: Thread) -> None:
        self._threads[thread.user_id][thread.id] = thread

    async def get(self, thread_id: str, user_id: str) -> Thread | None:
        return self._threads[user_id].get(thread_id)

    async def add_messages(self, thread_id: str, user_id: str, messages: Sequence[Message]) -> bool:
        if thread := await self.get(thread_id, user_id):
            longer = [*thread.messages, *messages]
            await self.create(replace(thread, messages=longer, updated_at=now()))
        return thread is not None

    async def list(
        self, user_id: str, limit: int, before: Position | None = None
    ) -> Sequence[ThreadSummary]:
        threads = {(t.updated_at, t.id): t for t in self._threads[user_id].values()}
        page = nlargest(limit, (at for at in threads if before is None or at < before))
        return [ThreadSummary(*astuple(threads[at])[:-1]) for at in page]

    async def rename(self, thread_id: str, user_id: str, title: str) -> bool:
        if thread := await self.get(thread_id, user_id):
            await self.create(replace(thread, title=title))
        return thread is not None

    async def delete(self, thread_id: str, user_id: str) -> bool:
        return self._threads[user_id].pop(thread_id, None) is not None
