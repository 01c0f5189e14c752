"""Heavy work takes turns, and leaves the event loop and the database to light work in between."""

import asyncio
import sqlite3
import threading

from msgspec.structs import replace

from appkit import Message, SqliteThreadStore, Thread
from appkit.concurrency import pacing
from appkit.concurrency.pacing import Lane, give_way, off_loop
from appkit.concurrency.shares import working_for
from appkit.core import history
from appkit.core.messages import ToolCall, now
from appkit.stores import sqlite


async def test_each_round_of_the_loop_has_one_piece_of_heavy_work_at_most():
    order = []

    async def heavy(name):
        for _ in range(3):
            await give_way()
            order.append(name)

    work = asyncio.gather(*map(heavy, "abc"))
    while not work.done():
        order.append(" ")
        await asyncio.sleep(0)

    assert "".join(order).split() == [*"abc"] * 3


async def test_a_user_with_much_heavy_work_has_one_place_in_the_line():
    order = []

    async def heavy(user):
        working_for.set(user)
        await give_way()
        order.append(user)

    await asyncio.gather(*map(heavy, "aaaaaab"))

    assert "".join(order) == "aabaaaa"


async def test_work_that_is_cancelled_or_fails_passes_its_turn_on():
    async def heavy():
        await give_way()
        waiting.cancel()
        raise ValueError

    failing, waiting = asyncio.create_task(heavy()), asyncio.create_task(heavy())

    await asyncio.wait_for(give_way(), 5)
    await asyncio.wait_for(give_way(), 5)

    assert isinstance(failing.exception(), ValueError) and waiting.cancelled()


async def test_a_users_thread_keeps_its_turn_when_its_caller_is_cancelled():
    started, may_end, order = threading.Event(), threading.Event(), []

    def slow():
        started.set()
        may_end.wait()
        order.append("abandoned")

    working_for.set("ann")
    abandoned = asyncio.create_task(off_loop(slow))
    await asyncio.to_thread(started.wait)
    abandoned.cancel()
    following = asyncio.create_task(off_loop(order.append, "ann"))
    working_for.set("bob")
    for _ in range(3):
        await off_loop(order.append, "bob")
    may_end.set()
    await following

    assert order == ["bob", "bob", "bob", "abandoned", "ann"]


async def test_a_stuck_thread_does_not_lock_its_user_out(monkeypatch):
    monkeypatch.setattr(pacing, "STUCK_SECONDS", 0)
    started, may_end = threading.Event(), threading.Event()
    stuck = asyncio.create_task(off_loop(lambda: (started.set(), may_end.wait())))
    await asyncio.to_thread(started.wait)

    stuck.cancel()

    assert await asyncio.wait_for(off_loop(len, "abc"), 30) == 3
    may_end.set()


async def test_a_lane_is_free_at_once_after_lone_work_and_rests_in_a_crowd():
    lane, order = Lane(), []

    async def work(name):
        async with lane.turn():
            await asyncio.sleep(0.01)
        order.append(name)

    async def enter():
        async with lane.turn():
            order.append("entered")

    async def rounds():
        for _ in range(3):
            await asyncio.sleep(0)
        order.append("three rounds")

    await work("alone")
    await asyncio.gather(enter(), rounds())
    first, second = asyncio.create_task(work("first")), asyncio.create_task(enter())
    await first
    await asyncio.gather(second, rounds())

    assert order == ["alone", "entered", "three rounds", "first", "three rounds", "entered"]


async def test_a_crowded_lane_backs_off_after_two_slow_pieces_in_a_row(monkeypatch):
    lane, clock, rests, loop = Lane(), [0], [], asyncio.get_running_loop()

    def at_once(seconds, release):
        rests.append(round(seconds * 1000))
        loop.call_soon(release)

    async def work(ms):
        async with lane.turn():
            await asyncio.sleep(0)
            clock[0] += ms / 1000

    with monkeypatch.context() as patch:
        patch.setattr(pacing, "perf_counter", lambda: clock[0])
        patch.setattr(loop, "call_later", at_once)
        await asyncio.gather(*map(work, [*[4] * 20, 30, 4, 15, 15, 4, 4]))

    assert rests == [*[4] * 20, 30, 4, 15, 250, 4]


def test_a_call_is_measured_again_once_its_arguments_are_replaced():
    call = ToolCall("1", "count", {"text": "x" * 100_000})
    assert history.chars([Message("assistant", "", tool_calls=(call,))]) > len(call.args_start)

    edited = replace(call, args={"text": "x"})

    assert (edited.chars, edited.args_start) == (call.chars - 99_999, '{"text":"x"}')


async def test_a_large_commit_leaves_the_copying_of_sqlites_log_to_another_thread(
    tmp_path, monkeypatch
):
    path, commit, copied = tmp_path / "threads.db", sqlite._commit, []

    def watched(connection: sqlite3.Connection, jobs):
        before, results = path.stat().st_size, commit(connection, jobs)
        copied.append(path.stat().st_size - before)
        return results

    monkeypatch.setattr(sqlite, "_commit", watched)
    async with SqliteThreadStore(path) as store:
        await store.create(Thread("t", "ann", "", now(), now(), [Message("user", "x" * 5_000_000)]))
        assert (copied, path.stat().st_size > 5_000_000) == ([0], True)

        for _ in range(50):  # small commits still keep the log short themselves
            await store.add_messages("t", "ann", [Message("user", "x" * 100_000)])
        assert any(copied)
