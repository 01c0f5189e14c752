"""Opens files in child processes, which can be killed, and caches their replies.

A thread would not do: it shares the GIL and the memory of the server, and cannot be stopped.
"""

import asyncio
import os
import subprocess
import sys
import threading
import weakref
from collections import OrderedDict
from contextlib import suppress
from functools import lru_cache

import msgspec

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.shares import Shares
from appkit.core.files import File
from appkit.readers import readers
from appkit.readers.readers import Reply, Task, Unreadable

WORKERS = 2
TASK_SECONDS = 30.0
IDLE_SECONDS = 60.0
MAX_REMEMBERED_BYTES = 32 << 20

# All that a child gets of the environment, which has the app's secrets.
_INHERITED = (
    # For Python to start, and to read paths as its parent does.
    *("PYTHONHOME", "PYTHONPLATLIBDIR", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "HOME"),
    *("PYTHONDONTWRITEBYTECODE", "PYTHONPYCACHEPREFIX", "PYTHONUTF8", "LANG", "LC_ALL", "LC_CTYPE"),
    # For shared libraries to load. Windows needs its root for that, and for random numbers.
    *("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH"),
    *("SYSTEMROOT", "SYSTEMDRIVE", "WINDIR", "CONDA_DLL_SEARCH_MODIFICATION_ENABLE"),
    # For encrypted PDFs.
    *("OPENSSL_CONF", "OPENSSL_MODULES", "CRYPTOGRAPHY_OPENSSL_NO_LEGACY"),
    # For a large file to wait on the disk.
    *("TMPDIR", "TEMP", "TMP"),
)

_reply = msgspec.msgpack.Decoder(Reply)


async def opened(user_id: str, file: File, task: Task) -> Reply:
    """Have a child perform `task`. Replies are cached, as each model call asks for them again."""
    queue, key = _queue_of(asyncio.get_running_loop()), (user_id, file.id, task)
    if (data := queue.recall(key)) is None:
        try:
            async with queue.users.turn(user_id), queue.workers:
                data = await _perform(file, task)
        except TimeoutError:
            return readers.BOMB
        if not data:
            return Unreadable("cannot be opened: the process that reads it has crashed")
        queue.remember(key, data)
    result: Reply = _reply.decode(data)
    return result


class _Queue:
    """An event loop's turns at the child processes, and their recent replies."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.users = Shares(1, "files")  # so no user has all the workers
        self.workers = asyncio.Semaphore(WORKERS)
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
    worker = await in_thread(_Worker.take, msgspec.msgpack.encode(task))
    result = b""
    try:
        with suppress(BrokenPipeError):
            async for chunk in file.chunks():
                if chunk:
                    await in_thread(worker.send, chunk)
            result = await asyncio.wait_for(in_thread(worker.finish), TASK_SECONDS)
    finally:
        worker.rest(IDLE_SECONDS if result else 0)
    return result


class _Worker:
    """A child process, which any event loop may use. Each method blocks, except `rest`."""

    def __init__(self) -> None:
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        self._child = child = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", readers.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**inherited, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C must not kill it, because runs still finish then
        )
        assert child.stdin and child.stdout
        self._in, self._out, self._parent = child.stdin, child.stdout, os.getpid()
        self._wanted = threading.Event()
        # The child also ends when this object is dropped, as by a cancelled task, and at exit.
        self.end = weakref.finalize(self, _end, child)

    @classmethod
    def take(cls, task: bytes) -> "_Worker":
        while worker := _take_idle():
            worker._wanted.set()
            with suppress(BrokenPipeError):  # the system has killed it meanwhile
                worker.send(task)
                return worker
            worker.end()
        (worker := cls()).send(task)
        return worker

    def send(self, data: bytes) -> None:
        readers.send(self._in, data)

    def finish(self) -> bytes:
        self.send(b"")
        return readers.receive(self._out)

    def rest(self, seconds: float) -> None:
        """End, unless it is taken again within `seconds`."""

        def wait(wanted: threading.Event) -> None:
            if not wanted.wait(seconds) and (_idle.pop(wanted, None) is self or not seconds):
                self.end()

        self._wanted = threading.Event()
        if seconds:
            _idle[self._wanted] = self
        threading.Thread(target=wait, args=(self._wanted,), daemon=True).start()


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), child:
        child.kill()


_idle: dict[threading.Event, _Worker] = {}


def _take_idle() -> _Worker | None:
    with suppress(KeyError):
        while (worker := _idle.popitem()[1])._parent != os.getpid():
            pass  # this process is a fork, and that worker is its parent's
        return worker
    return None
