"""The `appkit` command, in a process of its own."""

import asyncio
import os
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from appkit.client import Client


async def spawn(*args, cwd, env=None, stdin=asyncio.subprocess.DEVNULL):
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "appkit", *args),
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=stdin,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )


async def cli(*args, cwd, env=None):
    """Run `python -m appkit`; gives the exit code, stdout and stderr."""
    process = await spawn(*args, cwd=cwd, env=env)
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


class ServerProcess:
    """`python -m appkit serve`, for tests of what only a real process shows."""

    def __init__(self, process):
        self.process = process
        self.banner = ""
        self.log = ""
        self._grew = asyncio.Event()

    async def logged(self, text, times=1):
        while self.log.count(text) < times:
            self._grew.clear()
            await self._grew.wait()

    async def read_log(self):
        while chunk := await self.process.stderr.read(65536):
            self.log += chunk.decode(errors="replace")
            self._grew.set()

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()


@asynccontextmanager
async def server_process(root, *args, env=None):
    server = ServerProcess(await spawn("serve", "--port", "0", *args, cwd=root, env=env))
    reader = asyncio.create_task(server.read_log())
    try:
        while "Serving on " not in server.banner:
            line = await server.process.stdout.readline()
            if not line:
                await reader
                pytest.fail(f"the server did not start:\n{server.log}")
            server.banner += line.decode()
        server.url = server.banner.split()[-1]
        server.client = Client(server.url)
        yield server
    finally:
        await server.kill()
        await reader


@pytest.fixture
async def spawn_server(tmp_path):
    """Serves `tmp_path` on a database. With `after`, the new process takes that one's port."""

    async def start(url, after=None, **env):
        port = ("--port", str(after.client.url.port)) if after else ()
        process = server_process(tmp_path, *port, env={"APPKIT_DATABASE_URL": url, **env})
        return await stack.enter_async_context(process)

    async with AsyncExitStack() as stack:
        yield start
