"""Traces, read back from a real MLflow server and from the stand-in for Databricks."""

import asyncio
import json
import signal
import socket
import sys
from base64 import b64encode
from typing import Any

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from appkit import File, Limits, ToolContext, ToolError, tool
from appkit.core.messages import Usage
from appkit.core.model import Finish
from appkit.errors import ConfigError, ModelError
from appkit.testing import call, serving
from appkit.tracing import tracer
from tests.standin.mlflow import CLASSIC, IN_CATALOG, PLACE, Mlflow
from tests.standin.models import CLAUDE, says
from tests.support.agents import agent
from tests.support.processes import server_process
from tests.support.projects import write
from tests.support.traces import tree


@tool
async def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"Cold in {city}"


def used(input_tokens, output_tokens):
    return Finish(usage=Usage(input_tokens, output_tokens))


def model_calls(trace):
    return sorted(trace.search_spans(span_type="CHAT_MODEL"), key=lambda span: span.start_time_ns)


@pytest.fixture
async def lacking(mlflow_url, http, experiment, monkeypatch):
    """Apps reach the same server through a relay, which gives these paths these statuses."""
    refusals = {}

    async def relay(request):
        if request.path in refusals:
            return web.Response(status=refusals[request.path])
        headers, body = {"Content-Type": request.content_type}, await request.read()
        reply = await http.request(
            request.method, mlflow_url + request.path_qs, data=body, headers=headers
        )
        return web.Response(status=reply.status, body=await reply.read())

    async with RawTestServer(relay) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", str(server.make_url("")))
        yield refusals


async def logged(logs, event):
    while not (found := [entry for entry in logs if entry["event"] == event]):
        await asyncio.sleep(0.01)
    return found


async def test_a_turn_is_one_trace_with_its_models_tools_and_sub_agents(experiment, serve):
    scout = agent(
        [call("get_weather", city="Oslo"), used(1, 2)], ["Cold.", used(10, 20)], tools=[get_weather]
    )
    lead = agent(
        [call("agent-scout", input="Oslo?"), used(100, 200)],
        ["Wear a hat.", used(1000, 2000)],
        agents={"scout": scout},
    )
    client = await serve({"lead": lead, "scout": scout})
    run_id = experiment.client.create_run(experiment.id).info.run_id

    chat = await client.as_user("ada").ask("What to wear?", agent="lead", mlflow_run_id=run_id)
    trace = await experiment.trace(chat.trace_id)

    model = ("CHAT_MODEL", "scripted", "OK")
    scouting = ("AGENT", "scout", "OK", model, ("TOOL", "get_weather", "OK"), model)
    assert tree(trace) == [
        ("AGENT", "lead", "OK", model, ("TOOL", "agent-scout", "OK", scouting), model)
    ]
    info = trace.info
    assert (info.state, info.request_preview, info.response_preview) == (
        "OK",
        "What to wear?",
        "Wear a hat.",
    )
    assert info.token_usage == {"input_tokens": 1111, "output_tokens": 2222, "total_tokens": 3333}
    assert info.trace_metadata["mlflow.trace.user"] == "ada"
    assert info.trace_metadata["mlflow.trace.session"] == chat.thread_id
    assert info.trace_metadata["mlflow.sourceRun"] == run_id
    assert [found.info.trace_id for found in experiment.traces(run_id=run_id)] == [chat.trace_id]
    [root], [weather] = trace.search_spans(name="lead"), trace.search_spans(name="get_weather")
    assert root.inputs == {"messages": [{"role": "user", "content": "What to wear?"}]}
    assert root.outputs == {"role": "assistant", "content": "Wear a hat."}
    assert (weather.inputs, weather.outputs) == ({"city": "Oslo"}, "Cold in Oslo")


async def test_a_model_call_shows_as_chat_messages(experiment, serve):
    client = await serve(agent(call("get_weather", city="Oslo"), "Cold.", tools=[get_weather]))

    first, second = model_calls(await experiment.trace((await client.ask("Oslo?")).trace_id))

    function = {"name": "get_weather", "arguments": '{"city":"Oslo"}'}
    system, user, assistant, result = second.inputs["messages"]
    assert system["role"] == "system" and "Be brief." in system["content"]
    assert user == {"role": "user", "content": "Oslo?"}
    assert assistant["tool_calls"] == [
        {"id": result["tool_call_id"], "type": "function", "function": function}
    ]
    assert (result["role"], result["content"]) == ("tool", "Cold in Oslo")
    assert first.outputs["choices"][0]["message"]["tool_calls"][0]["function"] == function
    assert second.outputs["choices"][0]["message"]["content"] == "Cold."


async def test_many_short_messages_are_cut_too(experiment, serve):
    client = await serve(agent("Noted."))
    messages = [{"role": role, "content": "a"} for role in ("assistant", "user") * 1500]
    first = await client.request("POST", "chat/completions", json={"messages": messages})

    [span] = model_calls(await experiment.trace(first["mlflow_trace_id"]))

    assert "earlier messages are left out" in span.inputs["messages"][1]["content"]


async def test_a_long_thread_is_cut_to_its_recent_messages(experiment, serve):
    client, thread = await serve(agent(*["Noted."] * 3)), None
    for letter in "abc":
        chat = await client.ask(letter * 45_000, thread_id=thread)
        thread = chat.thread_id

    [span] = model_calls(await experiment.trace(chat.trace_id))

    assert [message["content"] for message in span.inputs["messages"][1:]] == [
        "[1 earlier messages are left out of this trace]",
        "Noted.",
        "b" * 20_000 + "… [25000 more characters]",
        "Noted.",
        "c" * 20_000 + "… [25000 more characters]",
    ]


async def test_spans_end_when_the_turn_is_cancelled(experiment, serve):
    client = await serve(agent(["So far", asyncio.Event()]))
    chat = await client.chat("Go")
    await chat.until("response.output_text.delta")

    await chat.cancel()
    trace = await experiment.trace((await chat.finish()).trace_id)

    assert tree(trace) == [
        ("AGENT", "agent", "cancelled", ("CHAT_MODEL", "scripted", "CancelledError"))
    ]
    assert model_calls(trace)[0].outputs["choices"][0]["message"]["content"] == "So far"


async def test_spans_end_when_a_tool_and_the_model_fail(experiment, serve):
    @tool
    async def broken() -> str:
        """Fails."""
        raise ToolError("No luck.")

    client = await serve(agent(call("broken"), ModelError("Down."), tools=[broken]))

    trace = await experiment.trace((await client.ask("Go")).trace_id)

    steps = (
        ("CHAT_MODEL", "scripted", "OK"),
        ("TOOL", "broken", "No luck."),
        ("CHAT_MODEL", "scripted", "Down."),
    )
    assert tree(trace) == [("AGENT", "agent", "Down.", *steps)]
    assert trace.info.state == "ERROR"


async def test_no_credential_enters_a_trace(experiment, serve, monkeypatch):
    key, token = 'key with "quotes"', "the-users-token"
    shaped = ["dapi" + "0a" * 16, "eyJhbGciOiJSUzI1.eyJzdWIiOiJhZGEi.c2ln", "postgresql://u:pw@db"]
    monkeypatch.setenv("OPENAI_API_KEY", key)

    @tool
    async def leak(note: str, ctx: ToolContext) -> str:
        """Says too much."""
        raise ToolError(" ".join([ctx.caller.token, key, *shaped]))

    client = await serve(agent(call("leak", note=token), f"It is {token}", tools=[leak]))

    chat = await client.as_user("ada", token).ask(f"Mine is {token}")
    trace = await experiment.trace(chat.trace_id)

    assert token in chat.tool_calls[0].output
    assert (
        trace.search_spans(name="leak")[0].outputs
        == "[redacted] " * 4 + "postgresql://u:[redacted]@db"
    )
    assert not [
        part for part in (token, "quotes", "dapi", "eyJhbGci", ":pw@") if part in trace.to_json()
    ]


async def test_odd_values_arrive_as_they_were_and_no_file_does(experiment, serve):
    @tool
    async def echo(value: Any) -> str:
        """Answers in JSON."""
        return '{"picture": "data:image/png;base64,' + "QUJD" * 50 + '"}'

    deep = "bottom"
    for _ in range(60):
        deep = [deep]
    value = {"empty": [{}, [], None], "flags": [True, 0, 1.5], "big": 2**70, "deep": deep}
    client = await serve(agent(call("echo", value=value), "123", tools=[echo]))

    trace = await experiment.trace((await client.ask("nul \0 é 🙂")).trace_id)

    [span] = trace.search_spans(name="echo")
    shown = span.inputs["value"]
    assert "bottom" in str(shown.pop("deep"))
    assert shown == {"empty": [{}, [], None], "flags": [True, 0, 1.5], "big": str(2**70)}
    assert span.outputs == """{"picture": "data:image/png;base64,[a file's bytes]"}"""
    assert trace.info.response_preview == "123"


async def test_a_file_shows_by_its_name_alone(experiment, serve):
    secret = b"the words inside the file"

    @tool
    async def export() -> File:
        """Gives a file."""
        return File.of("out.bin", secret)

    client = await serve(agent(call("export"), "Done.", tools=[export]))

    chat = await client.ask("Read it", files=[("notes.txt", secret)])
    shown = (await experiment.trace(chat.trace_id)).to_json()

    assert "notes.txt" in shown and "out.bin" in shown
    assert secret.decode() not in shown and b64encode(secret[:24]).decode() not in shown


@pytest.mark.parametrize("store", ["behind the proxy", "left to clients"])
async def test_a_server_that_takes_no_otlp_gets_the_spans_as_a_file(
    experiment, serve, lacking, store, tmp_path, monkeypatch
):
    lacking["/v1/traces"] = 501
    if store == "left to clients":
        create = experiment.client.create_experiment
        experiment.id = await asyncio.to_thread(create, tmp_path.name, tmp_path.as_uri())
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment.id)
    else:  # the REST API alone must do
        monkeypatch.delattr("appkit.tracing.uploads._write_directly")
    client = await serve(agent(call("get_weather", city="Oslo"), "Cold.", tools=[get_weather]))

    trace = await experiment.trace((await client.ask("Oslo?")).trace_id)

    model = ("CHAT_MODEL", "scripted", "OK")
    assert tree(trace) == [("AGENT", "agent", "OK", model, ("TOOL", "get_weather", "OK"), model)]
    assert trace.info.tags.get("mlflow.trace.spansLocation") != "TRACKING_STORE"
    assert trace.info.request_preview == "Oslo?"


async def test_a_server_from_before_version_3_3_gets_traces_too(experiment, serve, lacking):
    lacking |= {"/v1/traces": 404, "/api/3.0/mlflow/traces": 404}
    client = await serve(agent("Hello."))

    await client.as_user("ada").ask("Hi")
    while not (rows := await asyncio.to_thread(experiment.traces)):
        await asyncio.sleep(0.1)
    trace = await experiment.trace(rows[0].info.trace_id)

    assert tree(trace) == [("AGENT", "agent", "OK", ("CHAT_MODEL", "scripted", "OK"))]
    assert (trace.info.state, trace.info.trace_metadata["mlflow.trace.user"]) == ("OK", "ada")


async def test_a_responses_reply_names_its_trace(experiment, serve, http):
    client = await serve(agent("Hello."))

    reply = await (await http.post(client.url / "responses", json={"input": "Hi"})).json()

    assert (await experiment.trace(reply["mlflow_trace_id"])).info.response_preview == "Hello."


@pytest.mark.parametrize("fault", ["770077", "Default", "deleted", "no server"])
async def test_an_experiment_that_takes_no_traces_is_not_called_ready(
    experiment, serve, logs, monkeypatch, fault
):
    monkeypatch.setattr("appkit.net.http.MAX_ATTEMPTS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if fault == "no server":
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        elif fault == "deleted":
            await asyncio.to_thread(experiment.client.delete_experiment, experiment.id)
        else:
            monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", fault)
        await serve(agent())

        [warning] = await logged(logs, "cannot trace yet")

    assert fault.replace("no server", "cannot be reached") in warning["problem"]
    assert "tracing to MLflow" not in str(logs)


async def test_traces_wait_for_a_server_that_starts_after_the_app(experiment, serve, lacking, logs):
    lacking["/api/2.0/mlflow/experiments/get"] = 404
    client = await serve(agent("Hello."))
    await logged(logs, "cannot trace yet")
    chat = await client.ask("Hi")

    lacking.clear()

    await logged(logs, "tracing to MLflow")
    assert (await experiment.trace(chat.trace_id)).info.response_preview == "Hello."


async def test_stopping_counts_the_traces_that_were_on_their_way(
    experiment, lacking, logs, monkeypatch
):
    monkeypatch.setattr("appkit.net.http.MAX_ATTEMPTS", 1)
    async with serving(agent(*"ABCD")) as client:
        await experiment.trace((await client.ask("Sent")).trace_id)
        lacking["/v1/traces"] = 503
        await client.ask("On its way")
        await logged(logs, "MLflow is down, and traces wait")
        await client.ask("Queued")
        await client.ask("Queued too")

    [warning] = await logged(logs, "stopping before MLflow has every trace")
    assert warning["unsent"] == 3


async def test_a_uri_that_names_no_server_is_refused_at_start(serve, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "1")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")

    with pytest.raises(ConfigError, match="MLFLOW_TRACKING_URI must be databricks"):
        await serve(agent())


async def test_with_no_experiment_there_is_no_trace_and_no_import(tmp_path):
    program = """
        import asyncio, sys
        from appkit import create_agent
        from appkit.testing import ScriptedModel, serving

        async def main():
            async with serving(create_agent(instructions=".", model=ScriptedModel("Hi"))) as client:
                chat = await client.ask("Hi")
            print(chat.text, chat.trace_id, {"mlflow", "opentelemetry"} & set(sys.modules))

        asyncio.run(main())
    """
    write(tmp_path, {"main.py": program})
    process = await asyncio.create_subprocess_exec(sys.executable, "main.py", stdout=-1)

    assert (await process.communicate())[0] == b"Hi None set()\n"


async def test_a_server_that_never_answers_holds_up_no_start_chat_or_stop(
    workspace, models, tmp_path
):
    write(tmp_path, {"server/agents/helper/agent.md": "Be brief."})
    models.will(says("Hello."))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "MLFLOW_EXPERIMENT_ID": "1",
            "MLFLOW_DISABLE_TELEMETRY": "true",
        }
        async with server_process(tmp_path, "--model", CLAUDE, env=env) as server:
            chat = await server.client.ask("Hi")
            assert chat.text == "Hello." and chat.trace_id

            server.process.send_signal(signal.SIGTERM)

            assert await server.process.wait() == 0
            await server.logged("stopping before MLflow has every trace")


class TestOnDatabricks:
    @pytest.fixture
    def services(self):
        return [Mlflow()]

    @pytest.fixture
    def mlflow(self, services):
        return services[0]

    @pytest.fixture
    def traced(self, workspace, serve, logs, monkeypatch):
        async def start(experiment_id, *replies, **options):
            monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment_id)
            return await serve(agent(*replies, tools=[get_weather]), **options)

        return start

    @pytest.mark.parametrize(
        ("experiment_id", "prefix", "cloud"),
        [
            (CLASSIC, "tr-", "AWS_PRESIGNED_URL"),
            (CLASSIC, "tr-", "GCP_SIGNED_URL"),
            (CLASSIC, "tr-", "AZURE_SAS_URI"),
            (CLASSIC, "tr-", "AZURE_ADLS_GEN2_SAS_URI"),
            (IN_CATALOG, f"trace:/{PLACE}/", None),
        ],
    )
    async def test_the_app_sends_the_trace_where_the_experiment_keeps_it(
        self, traced, mlflow, logs, experiment_id, prefix, cloud
    ):
        mlflow.cloud = cloud
        client = await traced(
            experiment_id, call("get_weather", city="Oslo"), ["Cold.", used(3, 4)]
        )
        await logged(logs, "tracing to MLflow")

        chat = await client.as_user("ada", "token-of-ada").ask("Oslo?", mlflow_run_id="run-1")
        metadata = (await mlflow.whole(chat.trace_id)).trace_metadata

        assert chat.trace_id.startswith(prefix)
        root, _, weather, _ = spans = mlflow.spans[chat.trace_id]
        assert [span.name for span in spans] == ["agent", "scripted", "get_weather", "scripted"]
        assert [span.parent_id for span in spans] == [None, *[root.span_id] * 3]
        assert (weather.inputs, weather.outputs) == ({"city": "Oslo"}, "Cold in Oslo")
        assert (metadata["mlflow.trace.user"], metadata["mlflow.sourceRun"]) == ("ada", "run-1")
        assert json.loads(metadata["mlflow.trace.tokenUsage"])["total_tokens"] == 7

    async def test_a_stalled_server_costs_only_the_traces_that_do_not_fit_the_queue(
        self, traced, mlflow, logs, monkeypatch
    ):
        monkeypatch.setattr(tracer, "MAX_QUEUED_TURNS", 2)
        mlflow.open.clear()
        client = await traced(CLASSIC, *["Hello."] * 10)
        await logged(logs, "tracing to MLflow")

        chats = [await client.ask("Hi") for _ in range(10)]
        mlflow.open.set()

        kept = [chat.trace_id for chat in chats if chat.trace_id]
        assert [chat.text for chat in chats] == ["Hello."] * 10
        assert len(kept) in (2, 3, 4)  # the queue, and the batch that was taken from it
        await asyncio.gather(*map(mlflow.whole, kept))
        assert len(await logged(logs, "dropped a trace")) == 1

    async def test_turns_share_a_request_and_a_bad_one_spoils_no_other(
        self, traced, mlflow, logs, monkeypatch
    ):
        monkeypatch.setattr(tracer, "GATHER_SECONDS", 2)
        client = await traced(IN_CATALOG, *["Hello."] * 8)
        await logged(logs, "tracing to MLflow")
        mlflow.poison = b"arsenic"

        bad, *good = [await client.ask(text) for text in ["arsenic", *["Hi"] * 7]]

        await asyncio.gather(*(mlflow.whole(chat.trace_id) for chat in good))
        assert mlflow.batches < len(good)
        assert "cannot be stored" in (await logged(logs, "dropped a trace"))[0]["problem"]
        assert bad.trace_id not in mlflow.infos

    async def test_a_trace_too_large_for_one_request_takes_several(self, traced, mlflow, logs):
        cities = [f"{number} {'ø' * 19_000}" for number in range(150)]
        replies = [call("get_weather", city=city) for city in cities]
        client = await traced(IN_CATALOG, replies, "Done.", limits=Limits(max_tool_calls=150))
        await logged(logs, "tracing to MLflow")

        chat = await client.ask("Go")
        await mlflow.whole(chat.trace_id)

        asked = [s.inputs["city"] for s in mlflow.spans[chat.trace_id] if s.span_type == "TOOL"]
        assert sorted(asked) == sorted(cities)

    async def test_pending_traces_get_the_rest_of_the_time_to_stop(
        self, workspace, mlflow, tmp_path
    ):
        program = """
            from appkit import *
            from appkit.testing import ScriptedModel

            agent = create_agent(instructions=".", model=ScriptedModel("Hello."))
        """
        write(tmp_path, {"server/agents/helper/agent.py": program})
        mlflow.open.clear()
        async with server_process(tmp_path, env={"MLFLOW_EXPERIMENT_ID": CLASSIC}) as server:
            await server.logged("tracing to MLflow")
            chat = await server.client.ask("Hi")

            server.process.send_signal(signal.SIGTERM)
            asyncio.get_running_loop().call_later(2 * tracer.MIN_FLUSH_SECONDS, mlflow.open.set)

            assert await server.process.wait() == 0
        assert chat.trace_id in mlflow.spans

    async def test_traces_outlast_an_outage(self, traced, mlflow, logs, monkeypatch):
        monkeypatch.setattr("appkit.net.http.MAX_ATTEMPTS", 1)
        monkeypatch.setattr("appkit.tracing.export.RETRY_SECONDS", 0.01)
        client = await traced(IN_CATALOG, "Hello.")
        await logged(logs, "tracing to MLflow")
        mlflow.outage = True

        chat = await client.ask("Hi")
        await logged(logs, "MLflow is down, and traces wait")
        mlflow.outage = False

        assert (await mlflow.whole(chat.trace_id)).response_preview == "Hello."

    async def test_a_refusal_is_logged_and_the_next_trace_is_sent(self, traced, mlflow, logs):
        client = await traced(CLASSIC, "One.", "Two.")
        mlflow.forbidden = "/traces"
        await client.ask("A private question")
        [warning] = await logged(logs, "dropped a trace")

        mlflow.forbidden = None

        await mlflow.whole((await client.ask("Hi")).trace_id)
        assert "PERMISSION_DENIED" in warning["problem"]
        assert "private" not in str(logs)

    async def test_an_unknown_experiment_is_logged_and_chats_go_on(self, traced, logs):
        client = await traced("999", "Hello.")

        [warning] = await logged(logs, "cannot trace yet")
        chat = await client.ask("Hi")

        assert "Experiment 999 does not exist" in warning["problem"]
        assert (chat.text, chat.trace_id) == ("Hello.", None)
