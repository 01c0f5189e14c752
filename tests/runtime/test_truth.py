"""The model and the user are told who answers, what was left out and what became of a write."""

import asyncio
import multiprocessing

import pytest

from appkit import (
    ConfigError,
    ContextTooLong,
    Finish,
    ModelError,
    RunFailed,
    ToolContext,
    Usage,
    mcp_server,
    run_agent,
    run_agent_sync,
    tool,
)
from appkit.client import ApiError
from appkit.core.history import OUTCOME_UNKNOWN
from appkit.core.model import ServiceError
from appkit.runtime import window
from appkit.testing import call
from tests.support.agents import agent
from tests.support.chats import kinds, outputs
from tests.support.writes import DENIED, Writes

# Not the address of the tests' workspace, for which the app would first load the SDK and log in.
CLOSED_PORT = "http://localhost:1/mcp"


def fitting(chars, reply="Fine."):
    """A reply from a model whose window is this small, and which cannot summarise."""

    def answer(request):
        if "You summarise" in request.system:
            return ModelError("No summary.")
        return ContextTooLong("Too long.") if window.size(request.messages) > chars else reply

    return answer


async def test_a_follow_up_goes_to_the_threads_last_agent(serve):
    client = await serve({"main": agent(), "support": agent("One", "Two", "Three")})
    first = await client.ask("Hi", agent="support")

    again = await client.ask("More", thread_id=first.thread_id)
    body = {"input": "More", "previous_response_id": again.events[-1]["response"]["id"]}

    assert (again.text, again.metadata["agent"]) == ("Two", "support")
    assert (await client.request("POST", "responses", json=body))["model"] == "support"


async def test_a_thread_whose_agent_is_gone_says_how_to_go_on(serve):
    client = await serve({"main": agent("Here."), "other": agent()})
    await client.app.agents.register("temp", agent("Hi"))
    thread_id = (await client.ask("Hi", agent="temp")).thread_id
    await client.app.agents.unregister("temp")

    with pytest.raises(ApiError, match=r'HTTP 400: .*"temp", is gone\. Name another'):
        await client.ask("More", thread_id=thread_id)
    assert (await client.ask("More", thread_id=thread_id, agent="main")).text == "Here."


async def test_an_unknown_model_reaches_the_default_only_in_an_app_of_one_agent(serve):
    several, one = await serve({"extract": agent(), "main": agent()}), await serve(agent("Hi"))
    body = {"input": "Go", "model": "extrcat"}

    with pytest.raises(ApiError, match=r"HTTP 404: .*'extrcat'.* Available: extract, main\."):
        await several.request("POST", "responses", json=body)
    assert (await one.request("POST", "responses", json=body))["model"] == "agent"


async def test_a_caller_with_no_identity_gets_401_before_all_else(serve, http):
    client = await serve(agent(tools=[Writes().tool]), settings={"trust_proxy": True})
    public = {"/health", "/ready", "/api/agents/info", "/", "/_page/{path}", "/{unknown}"}
    routes = client.app.plugins[-1]._runner.app.router.routes()

    async def status(route):
        url = f"{client.url}{route.resource.canonical.format(id='1')}?limit=0&agent=nobody"
        options = {"data": "{", "headers": {"Last-Event-ID": "nonsense"}}
        async with http.request(route.method, url, **options) as reply:
            return reply.status

    private = [route for route in routes if route.resource.canonical not in public]
    assert len(private) > 20 and {await status(route) for route in private} == {401}


async def test_what_became_of_a_write_is_never_trimmed_away(serve):
    @tool(effect="write")
    async def pay(euros: int) -> str:
        raise asyncio.CancelledError

    look = tool(lambda: "x" * 5000, name="look", effect="read")
    step = [call("close", ticket=1), call("pay", euros=5), call("look")]
    talker = agent(step, "y" * 3000, *[fitting(1500)] * 9, tools=[Writes().tool, pay, look])
    client = await serve(talker)
    first = await client.ask("Go", approve=lambda pending: pending["tool_name"] == "pay")

    chat = await client.ask("And?", thread_id=first.thread_id)

    [sent] = talker.model.requests[-1].messages
    assert sent.content == (
        f"{window.DROPPED}[In them, these calls were made:\n"
        f'- close({{"ticket":1}}): {DENIED}\n- pay({{"euros":5}}): {OUTCOME_UNKNOWN}\n]\n\nAnd?'
    )
    [trimmed] = [event for event in chat.events if event["type"] == "appkit.trimmed"]
    assert (trimmed["messages_left_out"], trimmed["results_shortened"]) == (6, 0)


async def test_the_window_grows_back_after_one_refusal(serve):
    talker = agent("x" * 1000, ContextTooLong("413"), ModelError("No summary."), "Short", "Whole")
    client = await serve(talker)
    thread_id = (await client.ask("One")).thread_id
    assert "appkit.trimmed" in kinds(await client.ask("Two", thread_id=thread_id))

    chat = await client.ask("Three", thread_id=thread_id)

    assert len(talker.model.requests[-1].messages) == 5 and "appkit.trimmed" not in kinds(chat)


async def test_the_client_is_told_of_a_server_that_is_down(serve):
    down = mcp_server("crm", CLOSED_PORT)
    client = await serve(agent("Sorry.", "Sorry.", tools=[down]))

    told = await (await client.chat("Go")).until("appkit.tools_unavailable")
    response = await client.request("POST", "responses", json={"input": "Go"})

    assert (told["server"], told["reason"]) == ("crm", "it cannot be reached")
    assert [error["tool"] for error in response["tool_errors"]] == ["mcp.crm"]


async def test_a_required_server_that_is_down_refuses_runs_and_fails_ready(serve, http):
    below = {"child": agent(tools=[mcp_server("crm", CLOSED_PORT, required=True)])}
    client = await serve(agent(agents=below))

    with pytest.raises(ApiError, match="HTTP 503: The MCP server 'crm' is required, and it cannot"):
        await client.chat("Go")
    assert (await http.get(f"{client.url}/ready")).status == 503
    assert (await client.request("GET", "threads"))["threads"] == []


async def test_the_log_has_nothing_of_what_a_models_service_wrote(serve, logs):
    refusal = ServiceError("Model 'm' answered 400: bad input 'Secret'", "Model 'm' answered 400.")

    chat = await (await serve(agent(refusal))).ask("Secret")

    assert "Secret" in chat.error and "Secret" not in str(logs)
    assert logs[-1]["error"] == "Model 'm' answered 400."


@pytest.mark.parametrize("is_async", [True, False])
async def test_run_agent_in_a_tool_acts_as_the_user_and_passes_the_gate(serve, is_async):
    @tool
    async def whoami(ctx: ToolContext):
        return [ctx.user_id, ctx.caller.may_act_as_app]

    writes, step = Writes(), [call("whoami"), call("close", ticket=1), Finish(usage=Usage(5, 2))]
    inner = agent(step, "Done.", tools=[whoami, writes.tool])

    async def nested():
        return [made.output for made in (await run_agent(inner, "Go")).tool_calls]

    def nested_sync():
        return [made.output for made in run_agent_sync(inner, "Go").tool_calls]

    outer = agent(
        call("nested"), "Ok.", tools={"nested": tool(nested if is_async else nested_sync)}
    )
    client = (await serve(outer, settings={"trust_proxy": True})).as_user("ada")

    chat = await client.ask("Go")

    assert r"[\"ada\",false]" in outputs(chat)[0] and DENIED in outputs(chat)[0]
    assert "A sub-agent can ask" in outputs(chat)[0]
    assert (writes.started, chat.usage["total_tokens"]) == ([], 7)


async def test_a_results_calls_say_what_became_of_them():
    ping = tool(lambda: "pong", name="ping")
    calls = [call("ping"), call("ping", extra=1), call("pnig")]

    with pytest.raises(RunFailed) as failed:
        await run_agent(agent(calls, ModelError("Down."), tools=[ping]), "Go")

    made = failed.value.result.tool_calls
    assert [(c.output[:12], c.is_error, c.disposition) for c in made] == [
        ("pong", False, "ok"),
        ("Invalid argu", True, "error"),
        ("Unknown tool", True, "error"),
    ]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_run_agent_sync_works_in_a_forked_worker():
    assert run_agent_sync(agent("Parent"), "Go").text == "Parent"
    fork = multiprocessing.get_context("fork")
    answers = fork.Queue()

    child = fork.Process(target=lambda: answers.put(run_agent_sync(agent("Child"), "Go").text))
    child.start()

    assert answers.get() == "Child"
    child.join()


def test_run_agent_sync_that_would_wait_for_itself_raises_at_once():
    @tool
    async def nested():
        with pytest.raises(ConfigError, match="write `await run_agent"):
            run_agent_sync(agent(), "Go")
        return "refused"

    result = run_agent_sync(agent(call("nested"), "Done.", tools=[nested]), "Go")

    assert result.tool_calls[0].output == "refused"
