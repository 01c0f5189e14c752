"""When a model's tokens are passed on, and when a wait for them is given up."""

import asyncio
import json
import ssl
from contextlib import aclosing, asynccontextmanager

import pytest
import trustme
import uvloop
from aiohttp import web

from appkit import Finish, ModelError, ModelRequest, OpenAIAdapter
from appkit.core.events import Text, Thinking
from appkit.core.messages import Message
from appkit.core.tools import Toolset
from appkit.models import intake
from appkit.models.intake import EAGER_READS, Deadline
from tests.standin.models import DONE, delta

REQUEST = ModelRequest("", [Message("user", "Go")], Toolset(), 100)
END = object()


class Puppet:
    """A model that sends each chunk when the test says so."""

    def __init__(self):
        self.chunks = asyncio.Queue()
        self.ports = []  # of its clients
        self.hangs_up = False

    def send(self, *chunks):
        for chunk in chunks:
            self.chunks.put_nowait(chunk)

    async def answer(self, request):
        self.ports.append(request.transport.get_extra_info("peername")[1])
        await request.read()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        if self.hangs_up:
            response.force_close()
        await response.prepare(request)
        while (chunk := await self.chunks.get()) is not END:
            is_raw = isinstance(chunk, bytes)
            await response.write(chunk if is_raw else f"data: {json.dumps(chunk)}\n\n".encode())
        return response

    @asynccontextmanager
    async def adapter(self, tls=None):
        app = web.Application()
        app.router.add_post("/chat/completions", self.answer)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield OpenAIAdapter("puppet", base_url=url)
        finally:
            await runner.cleanup()

    @asynccontextmanager
    async def past_the_eager_reads(self, adapter, field="content"):
        async with aclosing(adapter.run(REQUEST)) as events:
            for _ in range(EAGER_READS):
                self.send(delta(**{field: "."}))
                assert (await anext(events)).text == "."
            yield events


@pytest.fixture
def model():
    return Puppet()


@pytest.fixture
def no_beat(monkeypatch):
    """Whatever waits for the beat hangs."""
    monkeypatch.setattr(intake, "BEAT_SECONDS", 3600)


async def settle():
    """Let the event loop read all that the kernel offers it."""
    for _ in range(20):
        await asyncio.sleep(0)


async def test_the_first_text_after_thinking_does_not_wait(model, no_beat):
    async with (
        model.adapter() as adapter,
        model.past_the_eager_reads(adapter, "reasoning_content") as events,
    ):
        thinking = asyncio.ensure_future(anext(events))
        for chunk in (*(delta(reasoning_content=c) for c in "Hm"), delta(content="Yes")):
            model.send(chunk)
            await settle()

        assert [await thinking, await anext(events)] == [Thinking("Hm"), Text("Yes")]


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
@pytest.mark.parametrize("in_kernel", [False, intake.KERNEL_GATHERS])
async def test_the_beat_brings_what_has_gathered(model, monkeypatch, field, in_kernel):
    monkeypatch.setattr(intake, "KERNEL_GATHERS", in_kernel)
    async with model.adapter() as adapter, model.past_the_eager_reads(adapter, field) as events:
        for word in ("One", "Two"):
            model.send(*(delta(**{field: letter}) for letter in word))

            assert (await anext(events)).text == word


@pytest.mark.skipif(not intake.KERNEL_GATHERS, reason="needs Linux")
async def test_gathered_tokens_stay_in_the_kernel(model, no_beat, monkeypatch):
    bodies, gather = [], intake._BodyReader.gather
    monkeypatch.setattr(
        intake._BodyReader, "gather", lambda self: (bodies.append(self._body), gather(self))
    )
    async with model.adapter() as adapter, model.past_the_eager_reads(adapter) as events:
        waiting = asyncio.ensure_future(anext(events))
        await settle()
        read_before = bodies[0].total_bytes

        model.send(delta(content="Held"))
        await settle()

        assert model.chunks.empty() and bodies[0].total_bytes == read_before
        waiting.cancel()
        await asyncio.wait([waiting])


async def test_a_connection_that_held_tokens_serves_the_next_call(model, no_beat):
    async with model.adapter() as adapter:
        for _ in range(2):
            async with model.past_the_eager_reads(adapter) as events:
                model.send(delta(content="x" * intake.KERNEL_BYTES), delta("stop"), DONE, END)
                await anext(events)
                assert isinstance(await anext(events), Finish)

    assert model.ports[0] == model.ports[1]


def test_held_tokens_survive_a_hang_up_over_tls(model, monkeypatch):
    authority, serving = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(serving)
    trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)
    model.hangs_up = True

    async def the_rest():
        async with model.adapter(serving) as adapter, model.past_the_eager_reads(adapter) as events:
            model.send(delta(content="Bye"), delta("stop"), DONE, END)
            return [event async for event in events]

    assert uvloop.run(the_rest()) == [Text("Bye"), Finish()]


async def wait_within(deadline):
    with deadline:
        await asyncio.Event().wait()


async def test_each_wait_ends_at_its_own_deadline():
    long, *short = (
        asyncio.create_task(wait_within(Deadline(ms, "{} ms"))) for ms in (3_600_000, 20, 1)
    )

    errors = await asyncio.gather(*short, return_exceptions=True)

    assert [(type(e), str(e)) for e in errors] == [(ModelError, "20 ms"), (ModelError, "1 ms")]
    assert [task.cancelling() for task in short] == [0, 0]
    assert long.cancel()
    with pytest.raises(asyncio.CancelledError):
        await long


async def test_a_deadline_does_not_reach_outside_its_block():
    with Deadline(1, "first"):
        pass

    with pytest.raises(ModelError, match="second"):
        await wait_within(Deadline(10, "second"))


async def test_a_cancel_that_comes_with_the_deadline_is_still_a_cancel():
    async def cancelled_again():
        with Deadline(1, "late"):
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                asyncio.current_task().cancel()
                raise

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(cancelled_again())
