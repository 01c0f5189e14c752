"""A huge input is read in a child process, which gives what this process would have."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import msgspec
import pytest

from appkit.concurrency import children
from appkit.concurrency.children import in_child
from appkit.concurrency.pacing import HUGE_BYTES
from appkit.concurrency.shares import working_for
from appkit.core.text import from_json
from appkit.core.values import TooDeep

HUGE = b" " * (HUGE_BYTES + 1)


def pid(data):
    return os.getpid()


def die(data):
    os.kill(os.getpid(), signal.SIGKILL)


def block(data, fifo):
    """Tell the test that it has started, and wait for the test's word."""
    fifo.write_text(str(os.getpid()))
    return fifo.read_text()


async def test_a_child_is_used_again():
    assert await in_child(pid, HUGE) == await in_child(pid, HUGE) != os.getpid()


async def test_values_and_errors_come_back_as_they_were():
    fields = await in_child(from_json, b'{"n": 1.10}' + HUGE, dict[str, msgspec.Raw])
    assert bytes(fields["n"]) == b"1.10"

    with pytest.raises(msgspec.ValidationError, match="Expected `int`, got `str`"):
        await in_child(from_json, b'"one"' + HUGE, int)
    with pytest.raises(TooDeep, match="nested too deep"):
        await in_child(from_json, b"[" * len(HUGE))


async def test_a_child_that_dies_fails_its_own_call_alone():
    with pytest.raises(ChildProcessError, match="has crashed"):
        await in_child(die, HUGE)

    assert await in_child(len, HUGE) == len(HUGE)


async def test_a_users_calls_leave_a_child_to_others_and_a_cancelled_one_is_not_heard(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    working_for.set("ann")
    stuck = [asyncio.create_task(in_child(block, HUGE, fifo)) for _ in range(3)]
    busy = int(await asyncio.to_thread(fifo.read_text))

    working_for.set("bob")
    assert await asyncio.wait_for(in_child(pid, HUGE), 30) != busy

    for task in stuck:
        task.cancel()
    await asyncio.wait(stuck)
    working_for.set("ann")
    assert await asyncio.wait_for(in_child(pid, HUGE), 30) != busy


async def test_a_child_starts_though_the_search_path_has_an_entry_that_is_no_text(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, Path("ignored")])
    monkeypatch.setattr(children, "_callers", children.Children(children.__file__))

    assert await in_child(len, HUGE) == len(HUGE)


async def test_a_child_that_cannot_start_fails_like_one_that_died(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    monkeypatch.setattr(children, "_callers", children.Children(children.__file__))

    with pytest.raises(ChildProcessError, match="could not start"):
        await in_child(len, HUGE)
