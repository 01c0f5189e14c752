"""Child processes, for work that would hold the GIL for long, or that may have to be killed.

A child is started when it is first needed, and ends after a minute without work. This file is also
the script of the children that `in_child` uses.
"""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import IO, TypeVar, cast

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.shares import UserSemaphores, working_for

T = TypeVar("T")

MAX_CHILDREN = 2  # at work, for each script
IDLE_SECONDS = 60.0
NICENESS = 10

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


class Child:
    """A process, which any event loop may use. Starting it and using its pipes both block."""

    def __init__(self, script: str) -> None:
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        path = [entry for entry in sys.path if isinstance(entry, str)]  # imports skip any other
        try:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**inherited, "PYTHONPATH": os.pathsep.join(path)},
                process_group=0,  # Ctrl-C must not kill it, because runs still finish then
            )
        except OSError as error:  # such as when the system has no memory to spare
            raise ChildProcessError("the process that reads it could not start") from error
        if sys.platform != "win32":  # the server goes first, also while the child starts
            os.setpriority(os.PRIO_PROCESS, process.pid, max(os.nice(0), NICENESS))
        assert process.stdin and process.stdout
        self.stdin: IO[bytes] = process.stdin
        self.stdout: IO[bytes] = process.stdout
        self._parent = os.getpid()
        # The process also ends when this object is dropped, as by a cancelled task, and at exit.
        self.end = weakref.finalize(self, _end, process)

    @property
    def is_usable(self) -> bool:
        """It is not if the system has killed it, or if this process is a fork of its parent."""
        return self._parent == os.getpid() and self._process.poll() is None


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


class Children:
    """The processes that run one script. Callers see to it that no user has them all."""

    def __init__(self, script: str) -> None:
        self._script = script
        self._places = UserSemaphores(MAX_CHILDREN)
        self._idle: dict[threading.Event, Child] = {}  # each event is set when its child is taken

    @asynccontextmanager
    async def one(self) -> AsyncIterator[Child]:
        """Lend a child. If the block raises, the child may be in mid-task, so it is killed."""
        async with self._places.of("everyone"):
            child, seconds = await in_thread(self._take), 0.0
            try:
                yield child
                seconds = IDLE_SECONDS
            finally:
                self._rest(child, seconds)

    def _take(self) -> Child:
        with suppress(KeyError):
            while True:
                taken, child = self._idle.popitem()
                taken.set()
                if child.is_usable:
                    return child
        return Child(self._script)

    def _rest(self, child: Child, seconds: float) -> None:
        """End the child, unless it is taken again within `seconds`."""
        taken = threading.Event()

        def wait() -> None:
            if not taken.wait(seconds) and (self._idle.pop(taken, None) is child or not seconds):
                child.end()

        if seconds:
            self._idle[taken] = child
        threading.Thread(target=wait, daemon=True).start()


_callers, _turns = Children(__file__), UserSemaphores(1)


async def in_child(function: Callable[..., T], *arguments: object) -> T:
    """Call a function that would hold the GIL for long, as a JSON decoder does.

    The function, its arguments and what it returns or raises must all be fit to pickle. Raises
    `ChildProcessError` if the child dies or cannot start.
    """
    async with _turns.of(working_for.get()), _callers.one() as child:
        reply = await in_thread(_call, child, function, arguments)
    if isinstance(reply, Exception):
        raise reply
    return cast(T, reply)


def _call(child: Child, function: Callable[..., object], arguments: tuple[object, ...]) -> object:
    """pickle moves large bytes straight to and from a pipe, and lets go of the GIL meanwhile."""
    try:
        pickle.dump((function, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
        child.stdin.flush()
        return pickle.load(child.stdout)
    except (BrokenPipeError, EOFError, pickle.UnpicklingError):
        raise ChildProcessError("the process that reads it has crashed") from None


def _serve() -> None:
    with suppress(EOFError):  # the parent has gone
        while True:
            sys.stdout.buffer.write(_reply(*pickle.load(sys.stdin.buffer)))
            sys.stdout.buffer.flush()


def _reply(function: Callable[..., object], arguments: tuple[object, ...]) -> bytes:
    try:
        return pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        return pickle.dumps(error)


if __name__ == "__main__":
    _serve()
