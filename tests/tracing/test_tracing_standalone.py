"""Traces of scripts, each run as a process of its own, since how it ends is what matters."""

import asyncio
import socket
import sys
import textwrap

import pytest

from appkit import run_agent, tool
from appkit.testing import call
from tests.standin.mlflow import IN_CATALOG, Mlflow
from tests.support.agents import agent
from tests.support.traces import tree

HEAD = """
import asyncio
from appkit import *

class Echo:
    name = "echo"

    async def run(self, request):
        yield events.Text(request.messages[-1].content)
        yield Finish()

agent = create_agent(instructions="Repeat.", model=Echo())
"""
ONE_RUN = ("AGENT", "agent", "OK", ("CHAT_MODEL", "echo", "OK"))


@pytest.fixture
def services():
    return [Mlflow()]


async def script(body):
    """What it prints, and what it logs."""
    program = HEAD + textwrap.dedent(body)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, stdout=-1, stderr=-1
    )
    printed, logged = await process.communicate()
    assert process.returncode == 0, logged
    return printed.decode().split(), logged.decode()


async def test_a_script_does_not_end_before_its_traces_are_sent(experiment, monkeypatch):
    # A name has to be looked up, for which Python's own threads are gone by then.
    url = experiment.environment["MLFLOW_TRACKING_URI"].replace("127.0.0.1", "localhost")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url)

    ids, _ = await script("""
        print(run_agent_sync(agent, "One").trace_id)
        print(asyncio.run(run_agent(agent, "Two")).trace_id)
    """)

    stored = {trace.info.trace_id: trace.info.response_preview for trace in experiment.traces()}
    assert [stored[each] for each in ids] == ["One", "Two"]
    assert tree(await experiment.trace(ids[1])) == [ONE_RUN]


async def test_runs_are_part_of_the_callers_span_up_to_a_limit(experiment):
    [outer, *ids], logged = await script("""
        import mlflow
        from appkit.tracing import standalone

        standalone.MAX_RUNS_IN_A_SPAN = 3
        with mlflow.start_span("job") as job:
            results = [run_agent_sync(agent, "One"), asyncio.run(run_agent(agent, "Two"))]
            results += run_batch_sync(agent, ["Three", "Four"], concurrency=1)
        print(job.trace_id, *(result.trace_id for result in results))
    """)

    trace = await experiment.trace(outer)
    assert tree(trace) == [("UNKNOWN", "job", "OK", *[ONE_RUN] * 3)]
    answers = {span.outputs["content"] for span in trace.search_spans(span_type="AGENT")}
    assert answers == {"One", "Two", "Three"}
    assert ids[:3] == [outer] * 3
    assert (await experiment.trace(ids[3])).info.response_preview == "Four"
    assert "later runs are not part of the active MLflow span" in logged


async def test_a_batch_waits_for_room_and_loses_no_trace(workspace, services, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", IN_CATALOG)

    ids, _ = await script("""
        from appkit.tracing import tracer

        tracer.MAX_QUEUED_TURNS, tracer.GATHER_SECONDS = 5, 0.02
        print(*(result.trace_id for result in run_batch_sync(agent, map(str, range(60)))))
    """)

    assert [services[0].infos[each].response_preview for each in ids] == [*map(str, range(60))]


async def test_a_server_that_is_down_stops_no_batch_and_keeps_no_script_alive(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "1")

        texts, logged = await script("""
            from appkit.tracing import tracer

            tracer.MAX_QUEUED_TURNS = 5
            print(*(result.text for result in run_batch_sync(agent, ["Hi"] * 30)))
        """)

    assert texts == ["Hi"] * 30
    assert "cannot trace yet" in logged and "dropped a trace" in logged


async def test_a_run_inside_a_tool_is_part_of_the_turns_trace(experiment, serve):
    @tool
    async def ask() -> str:
        """Asks another agent."""
        return (await run_agent(agent("Inner."), "Hi")).text

    client = await serve(agent(call("ask"), "Done.", tools=[ask]))

    trace = await experiment.trace((await client.ask("Go")).trace_id)

    model = ("CHAT_MODEL", "scripted", "OK")
    inner = ("TOOL", "ask", "OK", ("AGENT", "agent", "OK", model))
    assert tree(trace) == [("AGENT", "agent", "OK", model, inner, model)]
