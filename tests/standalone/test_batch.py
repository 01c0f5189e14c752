"""One agent on many rows."""

import asyncio
import gc
import itertools
import os
import pickle
import pty
import re
import signal
import socket
import sqlite3
import sys
import termios
import time
from contextlib import aclosing, closing
from dataclasses import dataclass
from decimal import Decimal

import pandas as pd
import pydantic
import pytest
from aiohttp import web

from appkit import (
    ConfigError,
    Finish,
    Hooks,
    ModelError,
    OpenAIAdapter,
    Refused,
    RunResult,
    ToolContext,
    create_agent,
    events,
    mcp_server,
    run_batch,
    run_batch_sync,
    stream_batch,
    stream_batch_sync,
    tool,
)
from appkit.standalone import batch, throttling
from appkit.testing import ScriptedModel, call
from tests.standin.mcp import READ_ONLY, Mcp
from tests.standin.models import CLAUDE, calls, says, text_of
from tests.standin.workspace import refuse
from tests.support.agents import Watched
from tests.support.machine import REPOSITORY
from tests.support.mcp_agents import agent_of
from tests.support.projects import write


class Shout:
    """Answers each row in capitals, after its gate if it has one."""

    def __init__(self, **gates):
        self.gates, self.at_once, self.most_at_once, self.answered = gates, 0, 0, []

    async def run(self, request):
        row = request.messages[-1].content
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        await (self.gates[row].wait() if row in self.gates else asyncio.sleep(0))
        self.at_once -= 1
        if row == "down":
            raise ModelError("Overloaded.")
        yield events.Text(row.upper())
        yield Finish()
        self.answered.append(row)


def agent(model=None, **options):
    return create_agent(instructions="Hi.", model=model or Shout(), **options)


def texts(results):
    return [result.text for result in results]


def rate_limited(seconds=0):
    body = {"error_code": "REQUEST_LIMIT_EXCEEDED", "message": "Too many requests."}
    return web.json_response(body, status=429, headers={"Retry-After": str(seconds)})


@pytest.fixture
def brisk(monkeypatch):
    monkeypatch.setattr(throttling, "FIRST_WAIT_SECONDS", 0.001)


async def test_results_keep_their_order_and_a_slow_row_holds_up_no_others():
    model = Shout(a=(gate := asyncio.Event()))

    def rows():
        yield "a"
        yield from "b" * 50
        gate.set()

    results = await run_batch(agent(model), rows(), concurrency=4)

    assert "".join(texts(results)) == "A" + "B" * 50
    assert model.most_at_once == 4 and model.answered.index("a") > 40


async def test_the_agent_and_its_plugins_are_prepared_once():
    steps = []

    definition = agent(tools=lambda plugins: steps.append("tools") or [])

    await run_batch(definition, ["a"] * 5, concurrency=1, plugins=[Watched(steps)])

    assert steps == ["setup", "tools", "shutdown"]


async def test_a_pickled_agents_rows_share_one_session_of_an_mcp_server():
    async with Mcp(legacy=True).running() as server:
        remote = mcp_server("s", server.offer("t", annotations=READ_ONLY).url)
        copy = pickle.loads(pickle.dumps(agent_of(remote)))

        results = await run_batch(copy, ["mcp.s.t"] * 40)

    assert texts(results) == ["t ran"] * 40
    assert server.count("initialize") <= 2  # one more, to list its tools


async def test_a_bad_row_fails_alone_and_says_why(logs):
    class Strict(Hooks):
        async def on_message(self, ctx, text):
            if text == "rude":
                raise Refused("Be polite.")
            return text

    bad = {
        "Overloaded.": "down",
        "Be polite.": "rude",
        "got `int`": 5,
        "The row is empty.": " ",
        "something that the user said": [],
        "no key 'text'": {"text": "a"},
        "Cannot read the file": {"messages": "a", "files": ["no-such.pdf"]},
    }

    first, *failed, last = await run_batch(agent(hooks=[Strict()]), ["a", *bad.values(), "z"])

    assert (first.text, first.error, last.text, last.status) == ("A", None, "Z", "completed")
    for reason, result in zip(bad, failed, strict=True):
        assert result.status == "failed" and reason in result.error
    assert logs[-1]["event"].startswith("7 of 9 rows failed")


@pytest.mark.parametrize("cell", [None, float("nan"), pd.NA, pd.NaT, ""], ids=repr)
async def test_a_missing_cell_fails_its_row_in_plain_words(cell):
    results = await run_batch(agent(), [cell, {"messages": cell}, "a"])

    assert [result.error for result in results] == ["The row is empty."] * 2 + [None]


async def test_the_closing_warning_quotes_the_commonest_error(logs):
    await run_batch(agent(), [None, "a", "down", "down"])

    assert logs[-1]["event"] == "3 of 4 rows failed, 2 of them with: Overloaded."


async def test_the_closing_warning_leaves_out_what_a_service_quotes(workspace, models, logs):
    models.otherwise = lambda body: refuse(400, "NO", "Bad text: my secret")

    [result] = await run_batch(agent(CLAUDE), ["my secret"])

    assert "my secret" in result.error and "my secret" not in str(logs)
    assert "1 of them with: Model" in logs[-1]["event"]


@pytest.mark.parametrize("status", [400, 401, 403, 404])
async def test_a_model_that_answers_nothing_stops_the_batch(workspace, models, status):
    models.otherwise = lambda body: refuse(status, "NO", "Not with this key.")
    rows = iter(["a"] * 500)

    with pytest.raises(ModelError, match=r"The batch stopped.*Not with this key") as stopped:
        await run_batch(agent(CLAUDE), rows, concurrency=4)

    assert len(stopped.value.results) == 500 - len([*rows]) <= 10
    assert all("Not with this key" in result.error for result in stopped.value.results)


def test_a_model_that_cannot_be_reached_stops_a_stream_too(monkeypatch):
    monkeypatch.setattr("appkit.net.http.MAX_ATTEMPTS", 1)
    with socket.socket() as closed, pytest.raises(ModelError, match="could not be reached"):
        closed.bind(("127.0.0.1", 0))
        model = OpenAIAdapter("m", base_url=f"http://127.0.0.1:{closed.getsockname()[1]}/v1")
        list(stream_batch_sync(agent(model), itertools.repeat("a")))


@pytest.mark.parametrize("status", [400, 403])
async def test_rows_that_are_refused_for_their_content_stop_nothing(workspace, models, status):
    def moderated(body):
        is_rude = text_of(body["messages"][-1]) == "rude"
        return refuse(status, "FLAGGED", "Not this one.") if is_rude else says("Hi")

    models.otherwise = moderated

    results = await run_batch(agent(CLAUDE), [None] * 20 + ["rude"] * 20 + ["a"], concurrency=2)

    assert [result.status for result in results] == ["failed"] * 40 + ["completed"]


async def test_a_batch_goes_on_if_a_slow_row_is_answered_after_all():
    checked = asyncio.Event()

    class Picky(Shout):
        async def run(self, request):
            if (row := request.messages[-1].content) != "slow":
                if row != "down":
                    checked.set()
                raise ModelError("Not this one.")
            async for event in super().run(request):
                yield event

    results = await run_batch(agent(Picky(slow=checked)), ["slow", *["down"] * 50])

    assert texts(results) == ["SLOW", *[""] * 50]


async def test_a_row_may_have_its_own_conversation_inputs_and_files():
    @dataclass
    class Count:
        letters: int

    @tool
    async def count(ctx: ToolContext) -> int:
        return len(await ctx.files[0].read()) * ctx.inputs["times"]

    def reply(request):
        last = request.messages[-1]
        return (
            call("final_answer", letters=int(last.content))
            if last.role == "tool"
            else call("count")
        )

    counter = agent(ScriptedModel(*[reply] * 4), tools=[count], output=Count)
    asked = [{"role": "user", "content": "Count"}]
    rows = [
        {"messages": asked, "inputs": {"times": n}, "files": [("a.txt", b"abc")]} for n in (1, 2)
    ]

    assert [result.output for result in await run_batch(counter, rows)] == [Count(3), Count(6)]


def test_rows_come_from_a_series_an_array_or_a_cursor_of_the_callers_thread():
    series = pd.Series(["a", None, "b"], index=[7, 3, 5])
    with closing(sqlite3.connect(":memory:")) as database:
        cursor = (text for [text] in database.execute("VALUES ('a'), (NULL), ('b')"))
        for rows in series, series.fillna("").to_numpy(dtype=str), cursor:
            assert texts(run_batch_sync(agent(), rows)) == ["A", "", "B"]
    assert run_batch_sync(agent(), []) == []


@pytest.mark.parametrize("rows", ["text", {"a": "b"}, pd.DataFrame({"text": ["a"]})], ids=type)
def test_what_only_looks_like_rows_is_refused(rows):
    with pytest.raises(ConfigError, match=f"one column, not a {type(rows).__name__}"):
        run_batch_sync(agent(), rows)


def test_a_fault_of_the_agent_or_of_an_option_stops_the_batch_before_any_row():
    rows = iter("ab")
    with pytest.raises(ConfigError, match="no plugin 'crm'"):
        run_batch_sync(agent(tools=lambda plugins: plugins.crm.toolkit()), rows)
    with pytest.raises(ConfigError, match="concurrency: Expected `int` >= 1"):
        run_batch_sync(agent(), rows, concurrency=0)
    with pytest.raises(TypeError, match="'limit'"):
        run_batch_sync(agent(), rows, limit=3)
    assert [*rows] == ["a", "b"]


def test_an_endless_source_is_read_lazily_and_no_result_is_kept():
    numbers = itertools.count()

    with closing(stream_batch_sync(agent(), map(str, numbers), concurrency=4)) as results:
        for expected in range(1000):
            assert next(results).text == str(expected)
        gc.collect()  # what earlier tests left
        kept = sum(isinstance(thing, RunResult) for thing in gc.get_objects())

    assert next(numbers) < 1030 and kept < 50


async def test_results_wait_for_a_slow_row_only_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(batch, "MAX_UNDELIVERED", 20)
    numbers, gate = itertools.count(), asyncio.Event()

    class Last(Hooks):
        async def on_end(self, ctx, outcome):
            if len(model.answered) == 19:
                gate.set()

    model = Shout(**{"0": gate})
    async with aclosing(stream_batch(agent(model, hooks=[Last()]), map(str, numbers))) as results:
        assert (await anext(results)).text == "0"

    assert next(numbers) == 20


def test_a_source_that_breaks_loses_none_of_its_earlier_rows():
    def rows():
        yield from "abc"
        raise OSError("The disk is gone.")

    with pytest.raises(OSError, match="disk is gone") as broke:
        run_batch_sync(agent(), rows())

    assert texts(broke.value.results) == ["A", "B", "C"]


@dataclass
class Bill:
    total: Decimal


class BillModel(pydantic.BaseModel):
    total: Decimal


@pytest.mark.parametrize("output", [Bill, BillModel])
def test_the_manuals_job_goes_on_with_the_rows_that_have_no_answer(tmp_path, output):
    manual, names = (REPOSITORY / "docs/batch.md").read_text(), {}
    exec(re.search(r"(?s)```python\n(import sqlite3.*?)```", manual)[1], names)

    def job(rows, *replies):
        model = ScriptedModel(*replies)
        names["answer_all"](agent(model, output=output), rows, tmp_path / "answers.db")
        with closing(sqlite3.connect(tmp_path / "answers.db")) as database:
            return database.execute("SELECT * FROM answers ORDER BY id").fetchall()

    def bill(request):
        return call("final_answer", total=request.messages[-1].content)

    first, second = (1, '{"total":"1.10"}', None), (2, '{"total":"2.20"}', None)
    assert job({1: "1.10"}, bill) == [first]
    assert job({1: "1.10", 2: "2.20"}, ModelError("Down.")) == [first, (2, "null", "Down.")]
    assert job({1: "1.10", 2: "2.20"}, bill) == [first, second]


async def test_a_cancelled_batch_tells_what_each_row_had_done():
    paid, stuck, kept = [], asyncio.Event(), []

    @tool(effect="write")
    async def pay() -> None:
        paid.append(True)

    def hang(request):
        stuck.set()
        return asyncio.Event()

    async def work():
        try:
            await run_batch(agent(model, tools=[pay]), ["a", "b", "c"], concurrency=1)
        except asyncio.CancelledError as cancelled:
            kept.extend(cancelled.results)
            raise

    model = ScriptedModel("Done.", call("pay"), hang)
    task = asyncio.create_task(work())
    await stuck.wait()
    task.cancel()
    await asyncio.wait([task])

    assert [(r.status, r.reason, len(r.tool_calls)) for r in kept] == [
        ("completed", None, 0),
        ("incomplete", "cancelled", 1),
        ("incomplete", "cancelled", 0),
    ]
    assert task.cancelled() and paid == [True]


SCRIPT = """
    import asyncio, sys
    from appkit import Finish, create_agent, events, run_batch, run_batch_sync, stream_batch_sync

    class Model:
        async def run(self, request):
            if (row := request.messages[-1].content) == "stuck":
                print("stuck", flush=True)
                await asyncio.Event().wait()
            yield events.Text(row)
            yield Finish()

    agent = create_agent(instructions="", model=Model())
    left_open = stream_batch_sync(agent, ["a"] * 100, progress=False)
    next(left_open)
    try:
        run_batch_sync(agent, sys.argv[1:], concurrency=2)
    except KeyboardInterrupt as stopped:
        print([result.text or result.reason for result in stopped.results])
    """


ASYNC_SCRIPT = SCRIPT.replace(
    "run_batch_sync(agent, sys.argv[1:], concurrency=2)",
    "asyncio.run(run_batch(agent, sys.argv[1:], concurrency=2))",
).replace("stopped.results", "stopped.__context__.results")


async def script(folder, *rows, source=SCRIPT, stderr=asyncio.subprocess.PIPE):
    path = write(folder, {"job.py": source}) / "job.py"
    return await asyncio.create_subprocess_exec(
        sys.executable, path, *rows, stdout=asyncio.subprocess.PIPE, stderr=stderr
    )


@pytest.mark.parametrize("source", [SCRIPT, ASYNC_SCRIPT], ids=["sync", "asyncio.run"])
async def test_ctrl_c_keeps_every_finished_row_and_a_pipe_gets_no_bar(tmp_path, source):
    process = await script(tmp_path, "a", "stuck", "b", "c", "stuck", source=source)
    await process.stdout.readexactly(len("stuck\n") * 2)

    process.send_signal(signal.SIGINT)

    assert await process.communicate() == (b"['a', 'cancelled', 'b', 'c', 'cancelled']\n", b"")


async def test_a_terminal_gets_a_progress_bar(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    await (await script(tmp_path, "a", " ", "b", stderr=terminal)).communicate()
    shown = os.read(screen, 65536).decode()
    os.close(screen), os.close(terminal)

    assert "3/3" in shown and "1 failed" in shown


async def test_a_rate_limit_slows_the_batch_down_and_fails_no_row(workspace, models, brisk):
    capacity, at_once, refused, play = 3, 0, 0, models.play
    models.otherwise = lambda body: says(text_of(body["messages"][-1]))

    async def limited(request, body):
        nonlocal at_once, refused
        if at_once >= capacity:
            refused += 1
            return rate_limited()
        at_once += 1
        await asyncio.sleep(0.01)  # the model's work
        at_once -= 1
        return await play(request, body)

    models.play = limited
    rows = [*map(str, range(150))]

    results = await run_batch(agent(CLAUDE), rows, concurrency=32)

    assert texts(results) == rows
    assert 0 < refused < len(rows)


async def test_only_the_refused_call_is_repeated_however_often(workspace, models, brisk):
    paid = []

    @tool(effect="write")
    async def pay() -> None:
        paid.append(True)

    models.will(calls(("pay", {})), *(rate_limited() for _ in range(7)), says("Paid."))

    [result] = await run_batch(agent(CLAUDE, tools=[pay]), ["Pay"])

    assert (result.text, paid) == ("Paid.", [True])


async def test_retry_after_holds_back_the_other_rows_too(workspace, models, brisk):
    times = []
    models.will(says("Warm."), lambda body: times.append(time.monotonic()) or rate_limited(0.2))
    models.otherwise = lambda body: times.append(time.monotonic()) or says("Hi")
    second = asyncio.Event()

    class Staggered(Hooks):
        async def around_model(self, ctx, request, call):
            if request.messages[0].content == "late":
                await second.wait()
            else:
                asyncio.get_running_loop().call_later(0.1, second.set)
            async for event in call(request):
                yield event

    await run_batch(agent(CLAUDE), ["Warm up"])
    await run_batch(agent(CLAUDE, hooks=[Staggered()]), ["early", "late"])

    assert len(times) == 3 and times[1] - times[0] >= 0.2


async def test_a_quota_that_has_run_out_fails_rows_in_the_end(
    workspace, models, monkeypatch, brisk
):
    monkeypatch.setattr(throttling, "PATIENCE_SECONDS", 0.1)
    models.will(says("The last answer."))
    models.otherwise = lambda body: rate_limited()

    results = await run_batch(agent(CLAUDE), ["a"] * 40, concurrency=4)

    assert sum("answered 429" in r.error and "quota" in r.error for r in results if r.error) == 39


async def test_a_spent_quota_is_not_waited_for(workspace, models, logs):
    models.otherwise = lambda body: refuse(429, "insufficient_quota", "Check your plan.")

    with pytest.raises(ModelError, match=r"The batch stopped.*Check your plan"):
        await run_batch(agent(CLAUDE), ["a"] * 50, concurrency=4)

    assert "rate limit" not in str(logs) and "Check your plan" not in str(logs)


async def test_a_spent_quota_moves_on_to_a_fallback(workspace, models):
    models.will(refuse(429, "insufficient_quota", "Check your plan."), says("Hi"))

    [result] = await run_batch(agent(["databricks-spent", "databricks-spare"]), ["a"])

    assert (result.text, result.model) == ("Hi", "databricks-spare")


@pytest.mark.parametrize(("code", "why"), [("TOO_FAST", " (TOO_FAST)"), ("my secret", "")])
async def test_a_rate_limit_is_logged_by_its_code_alone(workspace, models, logs, brisk, code, why):
    models.will(refuse(429, code, "Not now: my secret", {"Retry-After": "0"}), says("Hi"))

    await run_batch(agent(CLAUDE), ["my secret"])

    assert f"has met a rate limit{why}, and" in str(logs) and "my secret" not in str(logs)


async def test_a_list_of_models_that_are_all_rate_limited_is_waited_for(workspace, models, brisk):
    models.will(*(rate_limited() for _ in range(10)), says("Hi"))

    [result] = await run_batch(agent(["databricks-busy-1", "databricks-busy-2"]), ["a"])

    assert result.text == "Hi" and result.model.startswith("databricks-busy")


async def test_each_row_is_a_trace_or_a_child_of_the_callers_span(experiment, tmp_path):
    job = """
        import mlflow
        from appkit import create_agent, run_batch_sync
        from appkit.testing import ScriptedModel

        agent = create_agent(instructions="", model=ScriptedModel(*"ABCDE"))
        with mlflow.start_span("nightly"):
            inside = run_batch_sync(agent, ["a", "b", "c"])
        print(*(result.trace_id for result in inside + run_batch_sync(agent, ["d", "e"])))
        """
    path = write(tmp_path, {"job.py": job}) / "job.py"
    process = await asyncio.create_subprocess_exec(
        sys.executable, path, stdout=asyncio.subprocess.PIPE
    )
    ids = (await process.communicate())[0].decode().split()

    nightly, *own = [(await experiment.trace(i)).data.spans for i in dict.fromkeys(ids)]

    [root] = [span for span in nightly if span.name == "nightly"]
    assert [span.span_type for span in nightly if span.parent_id == root.span_id] == ["AGENT"] * 3
    assert [sorted(span.span_type for span in spans) for spans in own] == [
        ["AGENT", "CHAT_MODEL"]
    ] * 2
