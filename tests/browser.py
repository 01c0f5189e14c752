"""Chromium, and a network that a test can cut."""

import asyncio
from contextlib import asynccontextmanager, suppress

from playwright.async_api import async_playwright, expect

from tests.support import need

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
]

expect.set_options(timeout=20_000)


@asynccontextmanager
async def chromium_page(**options):
    """Fails the test if a script throws, or if the page breaks its own security policy."""
    program, faults = need("chromium"), []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=OFFLINE)
        page = await browser.new_page(**options)
        page.faults = faults
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda entry: "Policy" in entry.text and faults.append(entry.text))
        yield page
        await browser.close()
    assert not faults


class Relay:
    """Passes connections on to a loopback port, except between `cut()` and `mend()`."""

    def __init__(self, port):
        self.port = port
        self._broken = False
        self._writers = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connect, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()

    def cut(self):
        self._broken = True
        while self._writers:
            self._writers.pop().transport.abort()

    def mend(self):
        self._broken = False

    async def _connect(self, reader, writer):
        if self._broken:
            return writer.transport.abort()
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self.port)
        self._writers += [writer, far_writer]
        await asyncio.gather(_copy(reader, far_writer), _copy(far_reader, writer))
        return None


async def _copy(reader, writer):
    with suppress(ConnectionError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()
