"""Databases that version 0.1 has written, and a process of that version that is still running."""

import asyncio
import io
import os
import subprocess
import tarfile
from itertools import count

import pytest

from appkit.client import ApiError
from appkit.core.history import OUTCOME_UNKNOWN
from appkit.runtime.steps import NOT_RUN
from tests.support.chats import DELTA, PENDING, kinds, lines, outputs, resumed
from tests.support.machine import REPOSITORY, need
from tests.support.projects import write

FORMAT_1 = "1429069"

SERVER = """
    import asyncio, sys

    from appkit import Agents, Server, create_agent, create_app, tool
    from appkit.testing import ScriptedModel, call

    timing = sys.modules.get("appkit.stores.timing") or sys.modules["appkit.stores.postgres.timing"]
    timing.TICK_SECONDS, timing.BEAT_SECONDS, timing.LEASE_SECONDS = 0.02, 0.2, 2

    @tool(effect="write")
    async def pay(hang: bool = False) -> str:
        print("paying", file=sys.stderr, flush=True)
        await asyncio.sleep(1000 if hang else 0)
        return "Paid"

    @tool
    async def act(hang: bool = False) -> str:
        await asyncio.sleep(1000 if hang else 0)
        return "Acted"

    def reply(request):
        said = request.messages[-1].content
        return {
            "talk": ["Half", asyncio.Event()],
            "pay": call("pay"),
            "pay slowly": call("pay", hang=True),
            "delegate": call("agent-child", input="pay"),
            "act twice": [call("act"), call("act", hang=True)],
            "fill": "x" * 3_400_000,
            "recall": "|".join(message.content for message in request.messages[-20:]),
        }.get(said.splitlines()[-1], "Re: " + said)

    model = ScriptedModel(*[reply] * 100_000)
    child = create_agent(instructions="", model=model, tools=[pay])
    agent = create_agent(instructions="", model=model, tools=[pay, act], agents={"child": child})
    app = create_app([Server(), Agents(agents={"agent": agent})])
"""


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    command = [need("git"), "-C", REPOSITORY, "archive", FORMAT_1, "appkit"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this clone lacks {FORMAT_1}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture
def start(spawn_server, tmp_path):
    write(tmp_path, {"server/server.py": SERVER})
    return spawn_server


async def test_what_it_stored_opens_whole_and_can_be_continued(start, database, released):
    old = await start(database.url, **released)
    paid = await old.client.ask("pay", approve=True)
    await old.client.ask("\0 é 😀", thread_id=paid.thread_id)
    full = await old.client.ask("fill")
    for _ in range(2):
        await old.client.ask("fill", thread_id=full.thread_id)
    before = [await old.client.thread(chat.thread_id) for chat in (paid, full)]
    crashed = await old.client.chat("pay slowly")
    await crashed.decide(await crashed.until(PENDING), True)
    await old.logged("paying", times=2)
    await old.kill()
    assert database.sql("SELECT max(version) FROM schema_version") == "1"

    client = (new := await start(database.url)).client

    for thread in before:
        assert await client.thread(thread["id"]) == thread | {"state": "idle", "agent": "agent"}
    recalled = await client.ask("recall", thread_id=paid.thread_id)
    assert recalled.text == "pay||Paid|Re: Paid|\0 é 😀|Re: \0 é 😀|recall"
    with pytest.raises(ApiError, match="HTTP 413: This thread has reached its limit"):
        await client.ask("More", thread_id=full.thread_id)
    assert await client.request("DELETE", f"threads/{full.thread_id}") == {"deleted": True}
    await client.ask("Well?", thread_id=crashed.thread_id)
    assert await lines(client, crashed.thread_id) == [
        *(
            "user: pay slowly",
            "assistant: ",
            f"tool: {OUTCOME_UNKNOWN}",
            "assistant:  (interrupted)",
        ),
        *("user: Well?", "assistant: Re: Well? (completed)"),
    ]
    assert "paying" not in new.log


async def test_it_works_through_the_migration_and_sees_no_notes(start, database, released):
    old = await start(database.url, **released)
    migrated = asyncio.Event()

    async def converse(client):
        thread_id = None
        for n in count():
            last, chat = migrated.is_set(), await client.ask(str(n), thread_id=thread_id)
            assert (chat.status, chat.text) == ("completed", f"Re: {n}")
            thread_id = chat.thread_id
            if last:
                return

    async with asyncio.TaskGroup() as load:
        for user in "abcd":
            load.create_task(converse(old.client.as_user(user)))
        new = await start(database.url)
        migrated.set()

    chat = await new.client.ask("delegate", approve=True)
    said = "delegate||Re: Paid|Re: Re: Paid|recall"
    assert (await old.client.ask("recall", thread_id=chat.thread_id)).text == said
    assert (
        await new.client.ask("recall", thread_id=chat.thread_id)
    ).text == f"{said}|{said}|recall"
    assert await lines(old.client, chat.thread_id) == await lines(new.client, chat.thread_id)
    assert await old.client.request("DELETE", f"threads/{chat.thread_id}") == {"deleted": True}
    assert database.sql("SELECT count(*) FROM asides") == "0"


async def test_a_waiting_run_whose_thread_it_has_used_ends(start, database, released):
    old = await start(database.url, **released)
    new = await start(database.url)
    chat = await new.client.chat("pay")
    pending = await chat.until(PENDING)

    await old.client.ask("Never mind", thread_id=chat.thread_id)

    assert not await chat.decide(pending, True)
    assert (await chat.finish()).reason == "interrupted" and "paying" not in new.log
    assert await lines(new.client, chat.thread_id) == [
        *("user: pay", "assistant: ", f"tool: {outputs(chat)[0]}"),
        *("user: Never mind", "assistant: Re: Never mind (completed)", "assistant:  (interrupted)"),
    ]


async def test_on_postgresql_each_version_reaches_the_others_runs(start, database_url, released):
    old = await start(database_url, **released)
    new = await start(database_url)
    for holder, other in (old, new), (new, old):
        talking = await holder.client.chat("talk")
        await talking.until(DELTA)
        elsewhere = await resumed(other.client, talking.stream_id)

        await other.client.ask("Stop", thread_id=talking.thread_id)

        assert [(await chat.finish()).reason for chat in (talking, elsewhere)] == [
            "interrupted"
        ] * 2
        assert await lines(other.client, talking.thread_id) == [
            *("user: talk", "assistant: Half (interrupted)"),
            *("user: Stop", "assistant: Re: Stop (completed)"),
        ]
    paying = await old.client.chat("pay")
    await paying.until(PENDING)
    elsewhere = await resumed(new.client, paying.stream_id)
    assert (await elsewhere.finish(approve=True)).text == "Re: Paid"


async def test_on_postgresql_its_dead_run_gets_an_ending_and_keeps_its_text(
    start, database_url, released
):
    old = await start(database_url, **released)
    new = await start(database_url)
    await (chat := await old.client.chat("talk")).until(DELTA)
    await (await resumed(new.client, chat.stream_id)).until(DELTA)

    await old.kill()

    await new.logged("run ended")
    assert await lines(new.client, chat.thread_id) == [
        "user: talk",
        "assistant: Half (interrupted)",
    ]


@pytest.mark.parametrize(
    ("message", "results"),
    [
        ("act twice", ["Acted", OUTCOME_UNKNOWN]),
        ("pay", [NOT_RUN]),
        ("delegate", [OUTCOME_UNKNOWN, NOT_RUN]),
    ],
)
async def test_on_postgresql_its_dead_runs_calls_are_closed_and_on_record(
    start, database_url, released, message, results
):
    old = await start(database_url, **released)
    new = await start(database_url)
    await anext(chat := await old.client.chat(message))
    chat = await resumed(new.client, chat.stream_id)
    while PENDING not in kinds(chat) and "Acted" not in outputs(chat):
        await anext(chat)

    await old.kill()

    assert outputs(await chat.finish()) == results
    assert kinds(chat).count(PENDING) == kinds(chat).count("appkit.approval_resolved")
    stored = [line for line in await lines(new.client, chat.thread_id) if line.startswith("tool")]
    assert stored == [f"tool: {use.output}" for use in chat.tool_calls if not use.agent]
