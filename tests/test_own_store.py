"""A store of the user's that misbehaves costs one run, and never a slot or a thread."""

import asyncio

import pytest

from appkit import Limits, MemoryThreadStore, PostgresThreadStore, create_agent
from appkit.client import ApiError
from appkit.stores import guarded
from appkit.testing import ScriptedModel

FAILED = "Thread operation failed"


async def hang():
    await asyncio.Event().wait()


async def hang_on_when_cancelled():
    try:
        await hang()
    finally:
        await hang()


async def be_cancelled():
    raise asyncio.CancelledError


async def be_refused():
    raise ConnectionRefusedError("secret")


def faulty(store, method, fault):
    """A subclass of `store` whose `method` goes wrong the first time."""
    faults = [fault]

    async def once(self, *arguments):
        return await (faults.pop()() if faults else getattr(store, method)(self, *arguments))

    return type("Faulty", (store,), {method: once})


@pytest.fixture
def start(serve, monkeypatch):
    monkeypatch.setattr(guarded, "CALL_SECONDS", 0.5)
    agent = create_agent(instructions="", model=ScriptedModel(*["Hi"] * 3))
    limits = Limits(max_concurrent_streams_per_user=1)
    return lambda store: serve(agent, thread_store=store, limits=limits)


@pytest.mark.parametrize("fault", [hang, be_cancelled, be_refused])
async def test_a_message_that_cannot_be_stored_is_refused(start, fault):
    client = await start(faulty(MemoryThreadStore, "create", fault)())

    with pytest.raises(ApiError, match=f"HTTP 500: {FAILED}"):
        await client.ask("Go")

    assert (await client.ask("Go")).status == "completed"


@pytest.mark.parametrize("fault", [hang_on_when_cancelled, be_cancelled, be_refused])
async def test_an_answer_that_cannot_be_stored_fails(start, fault):
    client = await start(faulty(MemoryThreadStore, "add_messages", fault)())

    chat = await client.ask("Go")

    assert (chat.status, chat.error) == ("failed", FAILED)
    assert (await client.ask("Go", thread_id=chat.thread_id)).status == "completed"


async def test_a_route_answers_when_the_store_is_cancelled(start):
    client = await start(faulty(MemoryThreadStore, "delete", be_cancelled)())

    with pytest.raises(ApiError, match=f"HTTP 500: {FAILED}"):
        await client.request("DELETE", "threads/1")


async def test_a_write_that_forgets_to_say_true_is_named_in_the_log(start, logs):
    client = await start(faulty(MemoryThreadStore, "add_messages", lambda: asyncio.sleep(0))())

    assert (await client.ask("Go")).error == FAILED

    [error] = [entry["exc_info"] for entry in logs if "exc_info" in entry]
    assert str(error) == "Faulty.add_messages must return True or False, not None"


async def test_a_subclass_of_the_postgres_store_gives_its_lease_back(start, database_url):
    client = await start(faulty(PostgresThreadStore, "add_messages", be_cancelled)(database_url))

    assert (await client.ask("Go")).error == FAILED
    assert (await client.ask("Go")).status == "completed"
