"""The app under evaluation: finding it, or starting it."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp

import aiohttp
from yarl import URL

from appkit.client import ApiError, Client, parse_url
from appkit.client.access import PROBE_SECONDS, headers_for, reach
from appkit.concurrency.blocking import in_thread
from appkit.core.settings import env
from appkit.errors import ConfigError
from appkit.evals.definition import EvalConfig, WebServer
from appkit.net import http
from appkit.testing import serving
from appkit.tracing.logs import configure_logs
from appkit.web.identity import is_loopback
from appkit.web.status import mark_of

POLL_SECONDS = 0.2
STOP_SECONDS = 15


@asynccontextmanager
async def connect(
    root: Path,
    url: str | None,
    config: EvalConfig,
    headers: Mapping[str, str],
    say: Callable[[str], None],
) -> AsyncIterator[Client]:
    """Yield a client of an app that answers. An app that is started here is stopped at the end."""
    server = config.web_server
    default = f"http://localhost:{env('DATABRICKS_APP_PORT') or 8000}"
    named = url or config.base_url or (server and server.url)
    address = parse_url(named or default)
    running: AbstractAsyncContextManager[URL | None] = nullcontext()
    if doubt := await _doubt_about(address, bool(named), headers, root):
        problem, advice = doubt
        if server or named:
            raise ConfigError(f"{problem} {advice}")
        say(f"{problem} {advice} Starting the project's app.")
        running = _project_app(root)
    elif server:
        running = _command(server, parse_url(server.url) if server.url else address, root, say)
    elif not url and is_loopback(address.host or "") and not await _listening(address):
        say(f"Nothing listens at {address}. Starting the project's app.")
        running = _project_app(root)
    async with running as started:
        yield await reach(started or address, headers)


async def _doubt_about(
    url: URL, is_named: bool, headers: Mapping[str, str], root: Path
) -> tuple[str, str] | None:
    """Why what listens there must not be evaluated, and how to change that."""
    if not is_loopback(url.host or ""):
        return None
    with suppress(ApiError, TimeoutError):
        async with asyncio.timeout(PROBE_SECONDS):
            said = await Client(str(url), await headers_for(url, headers)).request("GET", "project")
        if said == {"folder": mark_of(root), "stale": False}:
            return None
        if said == {"folder": mark_of(root), "stale": True}:
            return f"The app at {url} has not loaded the project's latest edits.", "Restart it."
    # Every project has the same default port, and many have the same agents' ids.
    if is_named or not await _listening(url):
        return None
    advice = "To evaluate it, name its address with --url or in the config."
    return f"What listens at {url} is not known to be this project's app.", advice


async def _listening(url: URL) -> bool:
    """Whether anything answers there, in whatever way."""
    try:
        async with asyncio.timeout(PROBE_SECONDS), await http.send("GET", url):
            return True
    except http.NETWORK_ERRORS as error:
        return not isinstance(error, aiohttp.ClientConnectorError)


@asynccontextmanager
async def _project_app(root: Path) -> AsyncIterator[URL]:
    """Serve the project in this process, with a scratch store, so that nothing outlives it."""
    configure_logs(production=False, level="warning")
    async with serving(root) as client:
        yield client.url


@asynccontextmanager
async def _command(
    server: WebServer, url: URL, root: Path, say: Callable[[str], None]
) -> AsyncIterator[None]:
    if await _listening(url):
        if not server.reuse_existing:
            raise ConfigError(f"Something already listens at {url}, and reuse_existing is False.")
        yield
        return
    say(f"Starting: {server.command}")
    scratch = await in_thread(mkdtemp)
    process = await asyncio.create_subprocess_shell(
        server.command,
        cwd=root,
        env={**os.environ, "APPKIT_DATABASE_URL": f"sqlite:///{scratch}/threads.db"},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
    )
    try:
        await _await_ready(process, url, server.timeout_ms)
        yield
    finally:
        await _stop(process)
        await in_thread(rmtree, scratch, True)


async def _await_ready(process: asyncio.subprocess.Process, url: URL, timeout_ms: int) -> None:
    try:
        async with asyncio.timeout(timeout_ms / 1000):
            while not await _listening(url):
                if process.returncode is not None:
                    raise ConfigError(f"web_server's command exited with {process.returncode}.")
                await asyncio.sleep(POLL_SECONDS)
    except TimeoutError:
        raise ConfigError(f"web_server did not answer at {url} in {timeout_ms}ms.") from None


async def _stop(process: asyncio.subprocess.Process) -> None:
    """Stop the shell's whole process group, since the shell may exit before its children."""
    if sys.platform == "win32":
        ending = await asyncio.create_subprocess_shell(f"taskkill /T /F /PID {process.pid}")
        await ending.wait()
        return
    with suppress(ProcessLookupError, PermissionError):  # macOS, for a group of zombies
        os.killpg(process.pid, signal.SIGTERM)
        for _ in range(int(STOP_SECONDS / POLL_SECONDS)):
            await asyncio.sleep(POLL_SECONDS)
            os.killpg(process.pid, 0)
        os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
