"""The one suite that every thread store passes."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from appkit import (
    ConfigError,
    MemoryThreadStore,
    Message,
    SqliteThreadStore,
    Thread,
    ThreadStore,
    ThreadSummary,
    Usage,
    create_agent,
    tool,
)
from appkit.core.messages import Outcome, Reasoning, ToolCall, as_title, aside_id, new_id
from appkit.core.notes import Began, Delegated
from appkit.errors import Unavailable
from appkit.stores import schema
from appkit.stores.sql import database_of
from appkit.testing import ScriptedModel, call
from tests.support.databases import Postgres, Sqlite

LONG_AGO = "2020-01-01T00:00:00.000Z"


@pytest.fixture(params=[MemoryThreadStore, Sqlite, Postgres])
async def store(request):
    if request.param is MemoryThreadStore:
        yield MemoryThreadStore()
    else:
        async with request.param(request).store() as opened:
            yield opened


async def created(store, *messages, user="ann", title="Title", at=LONG_AGO):
    thread = Thread(new_id(), user, title, LONG_AGO, at, [*messages])
    await store.create(thread)
    return thread


async def test_a_thread_comes_back_with_every_field(store):
    call = ToolCall("call_1", "find", {"n": 2**70, "deep": [{"x": None}, 0.1]}, "sig", "gemini")
    outcome = Outcome("resp_1", "agent", "incomplete", Usage(1, 2, 3, 4), "cancelled")
    thread = await created(
        store,
        Message("user", "Find it"),
        Message("assistant", "", tool_calls=(call,), reasoning=(Reasoning("Hm", "s", "e", "m"),)),
        Message("user", "Look", aside_id(), parent_call_id="call_1", note=Delegated("call_1", "a")),
        Message("system", "", aside_id(), note=Began(("call_2",))),
        Message("tool", "No", tool_call_id="call_1", is_error=True, disposition="error"),
        Message("assistant", "Sorry", outcome=outcome),
    )

    assert isinstance(store, ThreadStore)
    assert await store.get(thread.id, "ann") == thread


async def test_messages_are_appended_in_order_and_touch_the_thread(store):
    thread = await created(store)
    messages = [Message("user", str(n)) for n in range(24)]

    for start in range(0, 24, 2):
        assert await store.add_messages(thread.id, "ann", messages[start : start + 2])

    found = await store.get(thread.id, "ann")
    assert found.messages == messages
    assert found.created_at == LONG_AGO < found.updated_at


async def test_appends_that_race_are_all_kept_and_never_interleaved(store):
    thread = await created(store)
    pairs = [[Message("user", str(n)), Message("assistant", str(n))] for n in range(40)]

    await asyncio.gather(*(store.add_messages(thread.id, "ann", pair) for pair in pairs))

    found = (await store.get(thread.id, "ann")).messages
    assert sorted((found[n : n + 2] for n in range(0, 80, 2)), key=str) == sorted(pairs, key=str)


@settings(max_examples=25)
@given(text=st.text())
@example(text="\0 \\u0000 '; DROP TABLE threads; -- $1 ?1 \u2028 \uffff 😀 ],[")
async def test_any_text_is_kept_exactly(store, text):
    first = Message("assistant", text, tool_calls=(ToolCall("c", text, {text: text}),))
    user = "ann " + "".join(filter(str.isprintable, text))
    thread = await created(store, first, user=user, title=as_title(text))
    await store.add_messages(thread.id, user, [second := Message("tool", text)])

    found = await store.get(thread.id, user)

    assert (found.title, found.messages) == (thread.title, [first, second])


@pytest.mark.parametrize("user", ["bob", "ANN", "ann ", "%", ""])
async def test_another_users_thread_does_not_exist(store, user):
    thread = await created(store, Message("user", "Secret"))

    assert await store.get(thread.id, user) is None
    assert await store.list(user, 10) == []
    assert not await store.add_messages(thread.id, user, [Message("user", "Mine")])
    assert not await store.rename(thread.id, user, "Mine")
    assert not await store.delete(thread.id, user)
    assert await store.get(thread.id, "ann") == thread


async def test_renaming_changes_only_the_title(store):
    thread = await created(store, Message("user", "Hi"))

    assert await store.rename(thread.id, "ann", "New")

    assert await store.get(thread.id, "ann") == replace(thread, title="New")


async def test_a_deleted_thread_stays_deleted(store):
    thread, other = await created(store, Message("user", "Hi")), await created(store)

    assert await store.delete(thread.id, "ann")

    assert not await store.delete(thread.id, "ann")
    assert not await store.add_messages(thread.id, "ann", [Message("assistant", "Late")])
    assert await store.get(thread.id, "ann") is None
    assert await store.list("ann", 10) == [ThreadSummary(other.id, "ann", "Title", *[LONG_AGO] * 2)]


@pytest.mark.parametrize("size", [1, 4, 100])
async def test_pages_neither_skip_nor_repeat_threads_with_equal_times(store, size):
    threads = [await created(store, at=f"202{n % 3}{LONG_AGO[4:]}") for n in range(13)]

    seen = []
    while page := await store.list("ann", size, seen[-1] if seen else None):
        assert len(page) == min(size, 13 - len(seen))
        seen += [(summary.updated_at, summary.id) for summary in page]

    assert seen == sorted(((thread.updated_at, thread.id) for thread in threads), reverse=True)


async def test_a_long_thread_that_was_read_before_is_never_stale(database):
    async with database.store() as ours, database.store() as theirs:
        thread, said = await created(ours), []
        for size in [1] * 40 + [600_000] * 3 + [1] * 40:  # so that some pages are empty
            said += [Message("user", "x" * size), Message("system", "", aside_id())]
            await theirs.add_messages(thread.id, "ann", said[-2:])
            if len(said) % 28 == 0:
                (await ours.get(thread.id, "ann")).messages.clear()
        for store in ours, theirs:
            assert (await store.get(thread.id, "ann")).messages == said
        assert await ours.get(thread.id, "bob") is None

        await theirs.delete(thread.id, "ann")
        assert await ours.get(thread.id, "ann") is None
        again = replace(thread, created_at="2021-01-01T00:00:00.000Z", messages=said[:1])
        await theirs.create(again)
        assert await ours.get(thread.id, "ann") == again


async def test_a_long_branch_is_stored_whole_and_counted_once(database, serve):
    agent = create_agent(instructions="", model=ScriptedModel(*"ABC"))
    client = await serve(agent, settings={"database_url": database.url})
    long = [{"role": "user", "content": str(n) * 60_000} for n in range(10)]
    first = await client.request("POST", "responses", json={"input": long})
    follow_up = {"input": "More", "previous_response_id": first["id"]}
    await client.request("POST", "responses", json=follow_up)

    branch = await client.request("POST", "responses", json=follow_up)

    messages = (await client.request("GET", f"threads/{branch['thread_id']}"))["messages"]
    assert [m["content"] for m in messages] == [*(m["content"] for m in long), "A", "More", "C"]
    await client.app.agents.supervisor.ledger.quota.write()
    assert 1_200_000 < int(database.sql("SELECT bytes FROM stored_bytes")) < 1_210_000


async def test_huge_arguments_are_stored_once_and_their_events_in_another_commit(
    database, serve, monkeypatch
):
    @tool
    async def count(text: str) -> int:
        return len(text)

    model = ScriptedModel(call("count", text=(text := "x" * 1_100_000)), "Done")
    agent = create_agent(instructions="", model=model, tools=[count])
    client = await serve(agent, settings={"database_url": database.url})
    ours, sizes = client.app.agents.supervisor.ledger.database, []

    def watched(size, *statements, write=ours.write_large):
        sizes.append(len(repr(statements)))
        return write(size, *statements)

    monkeypatch.setattr(ours, "write_large", watched)
    chat = await client.ask("Hi")

    assert [size // len(text) for size in sizes] == [1, 1]
    _, called, result, _ = (await client.thread(chat.thread_id))["messages"]
    assert (called["toolCalls"][0]["args"], result["content"]) == ({"text": text}, str(len(text)))
    assert sum(text in events for [events] in await ours.read("SELECT events FROM journal")) == 1


async def test_threads_outlive_the_process(database):
    async with database.store() as store:
        thread = await created(store, Message("user", "Hi"))
    with pytest.raises(Unavailable):
        await store.get(thread.id, "ann")

    async with database.store() as store:
        assert await store.get(thread.id, "ann") == thread


async def test_a_new_sqlite_file_that_another_process_is_setting_up_is_waited_for(tmp_path):
    with closing(sqlite3.connect(tmp_path / "threads.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        asyncio.get_running_loop().call_later(0.2, other.rollback)

        async with SqliteThreadStore(tmp_path / "threads.db") as store:
            assert await store.list("ann", 1) == []


async def test_notes_and_fields_of_a_later_version_are_passed_over(database):
    async with database.store() as store:
        thread = await created(store, Message("user", "Hi"))
        later = '"shine":1,"note":{"type":"Polished"},"role"'
        database.sql(f"""UPDATE steps SET messages = replace(messages, '"role"', '{later}')""")

        assert await store.get(thread.id, "ann") == thread


def long_messages(count):
    return [Message("user", "x" * 200_000, (new_id, aside_id)[n % 2]()) for n in range(count)]


def rows_left(database):
    tables = (f"SELECT 1 FROM {table}" for table in ("threads", "steps", "asides"))
    return len(database.sql(" UNION ALL ".join(tables)).split())


@pytest.mark.parametrize("count", [2, 12])
async def test_deleting_leaves_no_message_behind(database, count):
    async with database.store() as store:
        thread = await created(store, *long_messages(count))
        await store.delete(thread.id, "ann")

    assert rows_left(database) == 0


async def test_a_long_thread_is_read_and_deleted_in_small_pieces(database, monkeypatch):
    async with database.store() as store:
        thread, ours = await created(store, *long_messages(12)), database_of(store)
        read, write_large, sizes, left = ours.read, ours.write_large, [], []

        async def watched_read(*arguments):
            sizes.append(len(repr([tuple(row) for row in await read(*arguments)])))
            return await read(*arguments)

        async def watched_write(*arguments):
            left.append(await asyncio.to_thread(rows_left, database))
            await write_large(*arguments)

        monkeypatch.setattr(ours, "read", watched_read)
        monkeypatch.setattr(ours, "write_large", watched_write)
        assert await store.get(thread.id, "ann") == thread
        await store.delete(thread.id, "ann")

    assert max(sizes) < 700_000
    assert left == [13, 11, 8, 6, 3]


async def test_a_deletion_that_is_cut_short_hides_the_thread_and_ends_at_the_next_start(
    database, monkeypatch
):
    async def out_of_order(*arguments):
        raise Unavailable("The disk is gone.")

    async with database.store() as store:
        thread = await created(store, *long_messages(12))
        monkeypatch.setattr(database_of(store), "write_large", out_of_order)

        assert await store.delete(thread.id, "ann")
        assert (await store.get(thread.id, "ann"), await store.list("ann", 9)) == (None, [])

    assert rows_left(database) == 13
    async with database.store():
        assert rows_left(database) == 0


def on_both(*statements):
    return {"sqlite": statements, "postgres": statements}


async def test_an_older_schema_is_upgraded_and_a_newer_one_refused(database):
    async with database.store() as store:
        thread = await created(store, Message("user", "Hi"))
    known = len(schema.MIGRATIONS)

    schema.MIGRATIONS.append(on_both("CREATE TABLE pins (thread_id TEXT)"))
    try:
        async with database.store() as store:
            assert await store.get(thread.id, "ann") == thread
    finally:
        schema.MIGRATIONS.pop()

    assert database.sql("SELECT count(*) FROM pins") == "0"
    with pytest.raises(ConfigError, match=f"version {known + 1}, .* up to {known}. Upgrade appkit"):
        await database.store().__aenter__()


async def test_a_migration_that_fails_changes_nothing(database):
    async with database.store():
        pass

    schema.MIGRATIONS.append(on_both("DROP TABLE steps", "NOT SQL"))
    try:
        with pytest.raises(ConfigError, match="syntax error"):
            await database.store().__aenter__()
    finally:
        schema.MIGRATIONS.pop()

    async with database.store() as store:
        assert await store.get((await created(store)).id, "ann")
