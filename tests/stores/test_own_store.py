"""A store of the user's: it keeps working, and if it misbehaves it costs one run at most."""

import asyncio

import pytest
from msgspec.structs import replace

from appkit import Limits, MemoryThreadStore, Message, create_agent
from appkit.client import ApiError
from appkit.stores import guarded
from appkit.testing import ScriptedModel, call
from tests.support.chats import lines
from tests.support.restarts import shut_down
from tests.support.writes import Writes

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
async def test_an_answer_that_cannot_be_stored_fails(start, fault, impatient):
    client = await start(faulty(MemoryThreadStore, "add_messages", fault)())

    chat = await client.ask("Go")

    assert (chat.status, chat.error) == ("failed", FAILED)
    await client.ask("Again", thread_id=chat.thread_id)
    assert await lines(client, chat.thread_id) == [
        *("user: Go", "assistant:  (interrupted)"),
        *("user: Again", "assistant: Hi (completed)"),
    ]


@pytest.mark.parametrize("lands", [False, True])
@pytest.mark.parametrize("ours", [False, True])
async def test_a_write_that_fails_once_is_made_exactly_once(start, database, ours, lands):
    class Flaky(type(database.store()) if ours else MemoryThreadStore):
        failed = False

        async def add_messages(self, *arguments):
            found = (lands or self.failed) and await super().add_messages(*arguments)
            if not self.failed:
                self.failed = True
                raise ConnectionResetError
            return found

    client = await start(store := database.store(Flaky) if ours else Flaky())

    chat = await client.ask("Go")

    assert (chat.status, (await client.thread(chat.thread_id))["state"]) == ("completed", "idle")
    assert [m.content for m in (await store.get(chat.thread_id, "local")).messages] == ["Go", "Hi"]


async def test_a_route_answers_when_the_store_is_cancelled(start):
    client = await start(faulty(MemoryThreadStore, "delete", be_cancelled)())

    with pytest.raises(ApiError, match=f"HTTP 500: {FAILED}"):
        await client.request("DELETE", "threads/1")


async def test_a_write_that_forgets_to_say_true_is_named_in_the_log(start, logs, impatient):
    client = await start(faulty(MemoryThreadStore, "add_messages", lambda: asyncio.sleep(0))())

    assert (await client.ask("Go")).error == FAILED

    [error] = [entry["exc_info"] for entry in logs if "exc_info" in entry]
    assert str(error) == "Faulty.add_messages must return True or False, not None"


async def test_runs_write_through_the_very_object_that_was_passed(start, database):
    class Counting(type(database.store())):
        writes = 0

        async def add_messages(self, *arguments):
            self.writes += 1
            return await super().add_messages(*arguments)

    await (await start(store := database.store(Counting))).ask("Go")

    assert store.writes == 1


class Forgetful(MemoryThreadStore):
    """It keeps only the fields that version 0.1 had."""

    async def create(self, thread):
        fields = "role content id created_at tool_calls tool_call_id is_error reasoning outcome"
        kept = [Message(*(getattr(m, name) for name in fields.split())) for m in thread.messages]
        await super().create(replace(thread, messages=kept))


class Redacting(MemoryThreadStore):
    async def create(self, thread):
        def blanked(message):
            calls = tuple(replace(made, args={"ticket": 0}) for made in message.tool_calls)
            return replace(message, tool_calls=calls)

        await super().create(replace(thread, messages=[*map(blanked, thread.messages)]))


def delegating(writes, *replies):
    child = ScriptedModel(call("close", ticket=1), "Closed.")
    below = {"child": create_agent(instructions="", model=child, tools=[writes.tool])}
    return create_agent(instructions="", model=ScriptedModel(*replies), agents=below)


@pytest.mark.parametrize("kind", [MemoryThreadStore, Forgetful, Redacting])
async def test_approvals_and_sub_agents_work_whatever_the_store_keeps(serve, monkeypatch, kind):
    monkeypatch.setattr("appkit.runtime.waiting.LINGER_SECONDS", 0)
    monkeypatch.setattr("appkit.runtime.waiting.LINGER_WHILE_READ_SECONDS", 0)
    agent = delegating(writes := Writes(), call("agent-child", input="Do it"), "Done.", "Yes.")
    client = await serve(agent, thread_store=kind())

    chat = await client.ask("Go", approve=True)
    await client.ask("Sure?", thread_id=chat.thread_id)

    assert writes.finished == [1]
    sent = [message.content for message in agent.model.requests[-1].messages]
    assert sent == ["Go", "", "Closed.", "Done.", "Sure?"]


@pytest.mark.parametrize(
    ("kind", "reason"), [(MemoryThreadStore, None), (Forgetful, "interrupted")]
)
async def test_a_run_outlives_its_app_if_the_store_keeps_the_notes(serve, database, kind, reason):
    agent = create_agent(instructions="", model=ScriptedModel(["Half", asyncio.Event()], "Whole"))
    options = {"thread_store": kind(), "settings": {"database_url": database.url}}
    old = await serve(agent, **options)
    chat = await old.chat("Go")
    await chat.until("response.output_text.delta")

    options["settings"]["port"] = await shut_down(old)
    await serve(agent, **options)

    assert ((await chat.finish()).reason, chat.text) == (reason, "Half" if reason else "Whole")


async def test_it_needs_no_folder_to_write_in(serve, tmp_path, logs):
    (tmp_path / ".appkit").write_text("A file, in the way of the folder")
    agent = create_agent(instructions="", model=ScriptedModel("Hi"))

    client = await serve(agent, thread_store=MemoryThreadStore(), settings={"database_url": None})

    assert (await client.ask("Go")).text == "Hi"
    assert logs[0]["event"].startswith("runs will not outlive this process")
