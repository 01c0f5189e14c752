"""Opens files in child processes, which can be killed, and caches their replies.

A thread would not do: it shares the GIL and the memory of the server, and cannot be stopped.
"""

import asyncio
from collections import OrderedDict
from functools import lru_cache

import msgspec

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.children import Child, Children
from appkit.concurrency.shares import Shares
from appkit.core.files import File
from appkit.readers import readers
from appkit.readers.readers import Reply, Task, Unreadable

TASK_SECONDS = 30.0
MAX_REMEMBERED_BYTES = 32 << 20

_children = Children(readers.__file__)
_reply = msgspec.msgpack.Decoder(Reply)


async def opened(user_id: str, file: File, task: Task) -> Reply:
    """Have a child perform `task`. Replies are cached, as each model call asks for them again."""
    queue, key = _queue_of(asyncio.get_running_loop()), (user_id, file.id, task)
    if (data := queue.recall(key)) is None:
        try:
            async with queue.users.turn(user_id):
                data = await _perform(file, task)
        except TimeoutError:
            return readers.BOMB
        except BrokenPipeError:
            return Unreadable("cannot be opened: the process that reads it has crashed")
        queue.remember(key, data)
    result: Reply = _reply.decode(data)
    return result


class _Queue:
    """An event loop's turns at the child processes, and their recent replies."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.users = Shares(1, "files")  # so no user has all the children
        self._results: OrderedDict[object, bytes] = OrderedDict()
        self._bytes = 0

    def recall(self, key: object) -> bytes | None:
        if key in self._results:
            self._results.move_to_end(key)
        return self._results.get(key)

    def remember(self, key: object, data: bytes) -> None:
        if key not in self._results:
            self._results[key] = data
            self._bytes += len(data) + 1000
        while self._bytes > MAX_REMEMBERED_BYTES:
            self._bytes -= len(self._results.popitem(last=False)[1]) + 1000


_queue_of = lru_cache(maxsize=4)(_Queue)


async def _perform(file: File, task: Task) -> bytes:
    async with _children.one() as child:
        await in_thread(readers.send, child.stdin, msgspec.msgpack.encode(task))
        async for chunk in file.chunks():
            if chunk:
                await in_thread(readers.send, child.stdin, chunk)
        return await asyncio.wait_for(in_thread(_finish, child), TASK_SECONDS)


def _finish(child: Child) -> bytes:
    readers.send(child.stdin, b"")
    if not (reply := readers.receive(child.stdout)):
        raise BrokenPipeError
    return reply
