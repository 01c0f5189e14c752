"""Start a server on one core, watch what it uses, and stop it."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

START_TIMEOUT_S = 120
LOG_TAIL_CHARS = 4000

# Read at import, before the driver pins itself to one of them.
CORES = sorted(os.sched_getaffinity(0))
DRIVER_CORE, HOST_CORE = CORES[0], CORES[-1]


class BenchmarkError(Exception):
    """A figure cannot be trusted, so the run stops."""


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    launched_at: float
    listening_at: float

    def cpu_seconds(self) -> float:
        """User and system time of the whole process tree, finished children included."""
        times = [process.cpu_times() for process in self._tree()]
        return sum(t.user + t.system + t.children_user + t.children_system for t in times)

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._tree())

    def _tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def pin_driver() -> None:
    if DRIVER_CORE == HOST_CORE:
        raise BenchmarkError("Two cores are needed: one for the host, one to drive it.")
    os.sched_setaffinity(0, {DRIVER_CORE})


@contextmanager
def serve(
    command: Sequence[str], *, core: int, cwd: Path, env: Mapping[str, str]
) -> Iterator[Server]:
    """Run `command` until the block ends, entering once its port answers.

    `{port}` and `{scratch}` in the command and `env` become a free port and an empty folder.
    Only PATH is inherited, so no credential, proxy or PYTHONDONTWRITEBYTECODE reaches the server.
    """
    with tempfile.TemporaryDirectory(prefix="appkit-bench-") as scratch:
        port, log = _free_port(), Path(scratch, "server.log")

        def fill(text: str) -> str:
            return text.replace("{port}", str(port)).replace("{scratch}", scratch)

        launched_at = time.perf_counter()
        with log.open("wb") as output:
            child = subprocess.Popen(
                ["taskset", "--cpu-list", str(core), *map(fill, command)],
                cwd=cwd,
                env={"PATH": os.environ["PATH"], "HOME": scratch}
                | {name: fill(value) for name, value in env.items()},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            _wait_for_port(child, port)
            url = f"http://127.0.0.1:{port}"
            yield Server(url, psutil.Process(child.pid), launched_at, time.perf_counter())
        except Exception as error:
            tail = log.read_text(errors="replace")[-LOG_TAIL_CHARS:]
            error.add_note(f"Output of `{' '.join(command)}`:\n{tail or '(none)'}")
            raise
        finally:
            # Its data is scratch, so a graceful stop would only cost time.
            with suppress(psutil.NoSuchProcess):
                for descendant in psutil.Process(child.pid).children(recursive=True):
                    descendant.kill()
            child.kill()
            child.wait()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _wait_for_port(child: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        if child.poll() is not None:
            raise BenchmarkError(f"The server exited with status {child.returncode} at start.")
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.002)
    raise BenchmarkError(f"Port {port} did not answer within {START_TIMEOUT_S} s.")
