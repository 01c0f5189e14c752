"""A model that refuses, stalls, breaks off or runs out of room."""

import asyncio
from itertools import cycle

import pytest
from aiohttp import web
from yarl import URL

from appkit import (
    DatabricksAdapter,
    Message,
    ModelError,
    ModelRequest,
    OpenAIAdapter,
    RunFailed,
    create_agent,
    run_agent,
    tool,
)
from appkit.core.model import for_log
from appkit.core.tools import Toolset
from appkit.models import intake
from appkit.net import http as outbound
from appkit.runtime import window
from tests.standin.models import (
    CLAUDE,
    CUT,
    DONE,
    PAUSE,
    calls,
    delta,
    fragment,
    says,
    text_of,
    usage,
)
from tests.standin.workspace import APP_TOKEN, refuse
from tests.support.chats import kinds


@tool
async def fetch(chars: int) -> str:
    return "x" * chars


@pytest.fixture
async def client(workspace, serve):
    return await serve(create_agent(instructions="Hi.", model=CLAUDE, tools=[fetch]))


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(outbound.random, "uniform", lambda low, high: 0)


def retries(chat):
    return [(e["attempt"], e["wait_ms"]) for e in chat.events if e["type"] == "appkit.retrying"]


async def stored(client, chat):
    return [(m["role"], m["content"]) for m in (await client.thread(chat.thread_id))["messages"]]


async def test_retries_honour_the_servers_hint(client, models):
    in_body = {"error": {"type": "rate_limit_exceeded", "code": 429, "retry_after": 0.05}}
    models.will(
        web.json_response(in_body, status=429),
        refuse(503, "TEMPORARILY_UNAVAILABLE", "Busy", {"Retry-After": "0.1"}),
        says("Hi"),
    )

    chat = await client.ask("Go")

    [(first, short), (second, long)] = retries(chat)
    assert (first, second, chat.text) == (1, 2, "Hi")
    assert 50 <= short <= 60 and 100 <= long <= 120


async def test_a_connection_cut_before_any_output_is_retried(client, models, no_waiting):
    models.will([CUT], [fragment(0, '{"chars"', "fetch", "a"), CUT], says("Hi"))

    chat = await client.ask("Go")

    assert (len(retries(chat)), chat.text, chat.tool_calls) == (2, "Hi", [])


@pytest.mark.parametrize(
    "failure",
    [
        [{"error": {"type": "overloaded_error", "message": "Overloaded"}}],
        [delta(reasoning_content="Hm"), {"error_code": "INTERNAL_ERROR", "message": "Oops"}],
        [delta("MALFORMED_FUNCTION_CALL"), DONE],
        [delta("tool_calls"), DONE],
        [delta(role="assistant"), DONE],
        [],
    ],
)
async def test_a_stream_that_fails_before_any_text_is_retried(client, models, no_waiting, failure):
    models.will(failure, says("Hi"), *[failure] * 4)

    mended, failed = await client.ask("Go"), await client.ask("Go")

    assert (len(retries(mended)), mended.text) == (1, "Hi")
    assert (len(retries(failed)), failed.status) == (3, "failed")


async def test_a_bad_request_is_not_retried_for_coming_in_the_stream(client, models):
    models.will([{"error": {"type": "invalid_request_error", "message": "No."}}])

    chat = await client.ask("Go")

    assert (chat.error, retries(chat)) == (f"Model '{CLAUDE}' failed: No.", [])


async def test_retries_are_bounded(client, models, no_waiting):
    models.otherwise = lambda body: web.Response(status=502, text="<html>Bad gateway</html>")

    chat = await client.ask("Go")

    assert (len(models.bodies), kinds(chat)[-2:]) == (4, ["error", "response.failed"])
    assert "answered 502" in chat.error


@pytest.mark.parametrize(
    "refusal",
    [(400, "BAD_REQUEST", "No."), (429, "REQUEST_LIMIT_EXCEEDED", "No.", {"Retry-After": "3600"})],
)
async def test_what_waiting_cannot_mend_is_not_retried(client, models, refusal):
    models.will(refuse(*refusal))

    chat = await client.ask("Go")

    assert (chat.status, retries(chat)) == ("failed", [])


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ([CUT], "broke off its answer: the connection was cut before the reply was complete."),
        ([], "ended before its answer"),
        ([fragment(0, '{"chars":1', "fetch", "a"), DONE], "ended before its answer"),
        ([delta("abort"), DONE], "with the reason 'abort'"),
        ([delta("never_heard_of"), DONE], "with the reason 'never_heard_of'"),
        ([{"object": "error", "message": "Engine died"}, DONE], "Engine died"),
        ([b"event: error\ndata: Upstream gone\n\n", DONE], "Upstream gone"),
        ([fragment(i, "", "n" * (1 << 20), "a") for i in range(3)], "2097152 characters"),
        ([{"error": {"message": "Overloaded"}}], "Overloaded"),
        ([{"error_code": "INTERNAL_ERROR", "message": "Oops"}, asyncio.Event()], "Oops"),
        ([b"data: {nonsense\n\n"], "cannot be read"),
        ([b"data: " + b"x" * (9 << 20)], "over 8 MiB"),
        ([fragment(0, "x" * (1 << 20), "fetch", "a")] * 3, "2097152 characters"),
    ],
)
async def test_a_broken_stream_fails_the_run_and_keeps_its_text(client, models, ending, cause):
    models.will([*(delta(content=c) for c in "So far so good"), *ending], says("Back."))

    chat = await client.ask("Go")

    assert (chat.status, chat.text) == ("failed", "So far so good")
    assert cause in chat.error
    assert await stored(client, chat) == [("user", "Go"), ("assistant", "So far so good")]
    assert (await client.ask("Again", thread_id=chat.thread_id)).text == "Back."


async def test_an_endless_answer_is_cut(client, models):
    models.will([delta(content="x" * (1 << 20))] * 5)

    assert "over 4194304 characters" in (await client.ask("Go")).error


async def test_a_silent_model_times_out(client, models, monkeypatch):
    go = asyncio.Event()
    models.will([delta(content="Hm"), go, b": still here\n\n", asyncio.Event()])
    chat = await client.chat("Go")
    await chat.until("response.output_text.delta")

    monkeypatch.setattr(intake, "IDLE_SECONDS", 0.3)
    go.set()
    await chat.finish()

    assert (chat.text, chat.error) == ("Hm", "The model sent nothing for 0.3 s.")


async def test_a_model_that_keeps_talking_has_a_deadline(workspace, models):
    models.will(cycle([b": still here\n\n", PAUSE]))
    agent = create_agent(instructions="", model=DatabricksAdapter(CLAUDE, timeout_ms=100))

    with pytest.raises(RunFailed, match=r"no full answer within 100 ms \(timeout_ms\)"):
        await run_agent(agent, "Go")


async def test_the_deadline_covers_the_waits_between_attempts(workspace, models):
    models.will(refuse(429, "REQUEST_LIMIT_EXCEEDED", "Busy", {"Retry-After": "50"}))
    agent = create_agent(instructions="", model=DatabricksAdapter(CLAUDE, timeout_ms=100))

    with pytest.raises(RunFailed, match="no full answer within 100 ms"):
        await run_agent(agent, "Go")


async def test_a_body_that_is_read_whole_has_a_deadline(workspace, models, monkeypatch):
    monkeypatch.setattr(outbound, "MAX_BODY_SECONDS", 0.05)
    models.will([b"{", asyncio.Event()])
    url = URL(workspace.url) / "serving-endpoints/any/invocations"
    body = {"messages": [{"role": "user", "content": "Go"}], "max_tokens": 9}
    login = {"Authorization": f"Bearer {APP_TOKEN}"}

    async with await outbound.send("POST", url, json=body, headers=login) as response:
        with pytest.raises(TimeoutError):
            await outbound.read_up_to(response, 100)


async def test_a_stream_of_padding_is_cut(client, models, monkeypatch):
    monkeypatch.setattr(intake, "MAX_REPLY_BYTES", 1 << 20)
    models.will([b": " + b"x" * (1 << 19) + b"\n\n"] * 3)

    assert (await client.ask("Go")).error == "The model sent over 1 MiB."


async def test_a_finished_answer_does_not_wait_for_its_connection(client, models):
    models.will([*says("Hi"), asyncio.Event()], [*says("Hi"), CUT])

    assert [(await client.ask("Go")).status for _ in range(2)] == ["completed"] * 2


async def test_cancel_closes_the_connection_to_the_model(client, models):
    models.will([delta(content="Once"), asyncio.Event()])
    chat = await client.chat("Go")
    await chat.until("response.output_text.delta")

    await chat.cancel()

    await models.hung_up.wait()
    assert (await chat.finish()).reason == "cancelled"
    assert await stored(client, chat) == [("user", "Go"), ("assistant", "Once")]


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        *((word, "max_output_tokens") for word in ("length", "MAX_TOKENS", "model_length")),
        *((word, "content_filter") for word in ("content_filter", "SAFETY", "refusal")),
        *((word, "content_filter") for word in ("guardrail_intervened", "content_filter: SPII")),
    ],
)
async def test_a_cut_off_answer_is_not_called_complete(client, models, finish, reason):
    models.will(says("Once upon", finish=finish))

    chat = await client.ask("Go")

    assert (chat.status, chat.reason, chat.text) == ("incomplete", reason, "Once upon")


async def test_a_call_that_was_cut_off_is_explained_and_not_run(client, models):
    models.will(calls(("fetch", '{"chars":1'), finish="length"), says("Sorry."))

    chat = await client.ask("Go")

    made, result = models.bodies[1]["messages"][-2:]
    assert made["tool_calls"][0]["function"]["arguments"] == "{}"
    assert "token limit" in result["content"] and chat.status == "completed"


def is_for_summary(body):
    return "You summarise" in text_of(body["messages"][0])


async def test_a_thread_that_outgrows_the_window_keeps_working(client, models):
    def reply(body):
        last = body["messages"][-1]
        if is_for_summary(body) or last["role"] == "tool":
            return says("y" * 600)
        return calls(("fetch", {"chars": 1_000_000 if text_of(last) == "Turn 3" else 900}))

    models.window, models.otherwise = 20_000, reply
    thread_id = None
    for turn in range(50):
        chat = await client.ask(f"Turn {turn}", thread_id=thread_id)
        thread_id = chat.thread_id
        assert chat.status == "completed", chat.error

    assert {r.split(":")[0] for r in models.rejections} == {"prompt is too long"}
    assert len(models.rejections) < 20  # the window is learnt, not found again in each step
    assert 0 < sum(map(is_for_summary, models.bodies)) < 20
    asked = [body for body in models.bodies if not is_for_summary(body)]
    assert text_of(asked[7]["messages"][-1]).endswith(window.CUT)
    sent = [text_of(message) for message in asked[-1]["messages"]]
    assert sent[1].startswith("[A summary") and sent[-3:] == ["Turn 49", "", "x" * 900]
    whole = await stored(client, chat)
    assert len(whole) == 200 and whole[2] == ("tool", "x" * 900)
    assert whole[14][1].endswith("[Result truncated: 1000000 chars exceeds 50000 limit]")


async def test_a_message_that_can_never_fit_fails_and_spoils_nothing(client, models):
    models.window = 20_000
    models.otherwise = says("Fine.")

    chat = await client.ask("x" * 30_000)

    assert "prompt is too long" in chat.error
    assert (await client.ask("Shorter", thread_id=chat.thread_id)).text == "Fine."


@pytest.mark.parametrize(
    "refusal",
    [
        lambda: [{"error": {"message": "Your input exceeds the context window of this model."}}],
        lambda: refuse(400, "", "Input tokens exceed the configured limit of 272000 tokens."),
        lambda: refuse(400, "", "This model's maximum prompt length is 131072."),
        lambda: refuse(400, "", "The prompt is longer than the maximum model length of 8192."),
        lambda: refuse(400, "", "'max_completion_tokens' is too large for the context length."),
        lambda: refuse(422, "", "`inputs` tokens + `max_new_tokens` must be <= 4096."),
        lambda: refuse(500, "", "the request exceeds the available context size"),
    ],
)
async def test_too_long_is_understood_in_each_providers_words(client, models, refusal):
    models.will(says("y" * 20_000), refusal())
    models.otherwise = says("Fine.")
    first = await client.ask("x" * 5000)

    chat = await client.ask("Again", thread_id=first.thread_id)

    assert (chat.text, retries(chat)) == ("Fine.", [])
    assert len(str(models.bodies[-1])) < len(str(models.bodies[1]))


@pytest.mark.parametrize(
    ("wording", "asked"),
    [
        ("The maximum context length is 4096 tokens. However, you requested {total}.", 2048),
        ("`inputs` tokens + `max_new_tokens` must be <= 4096. Given: {total}", 2048),
        ("max_tokens: {limit} > 3000, which is the maximum allowed number of output tokens", 3000),
        ("max_new_tokens {limit} cannot be greater than max_output_tokens 3000.", 3000),
    ],
)
async def test_a_small_model_is_asked_for_a_shorter_reply(client, models, wording, asked):
    def small(body):
        limit = body["max_tokens"]
        refusal = refuse(400, "BAD_REQUEST", wording.format(limit=limit, total=limit + 30))
        return refusal if limit > 3000 else says("Hi")

    models.otherwise = small
    first = await client.ask("One")
    chat = await client.ask("Two", thread_id=first.thread_id)

    assert (chat.text, models.bodies[-1]["max_tokens"]) == ("Hi", asked)
    assert [text_of(m) for m in models.bodies[-1]["messages"][1:]] == ["One", "Hi", "Two"]


@pytest.mark.parametrize(
    ("failure", "logged"),
    [
        (lambda: refuse(400, "BAD_REQUEST", "Bad: my secret"), "answered 400 (BAD_REQUEST)."),
        (lambda: refuse(413, "my secret", "Too long: my secret"), "answered 413."),
        (lambda: [delta(content="Hm"), {"error": {"message": "my secret"}}], "failed."),
    ],
)
async def test_a_refusal_has_a_form_for_logs_that_quotes_nothing(
    workspace, models, failure, logged
):
    models.will(failure())
    request = ModelRequest("", [Message("user", "my secret")], Toolset([]), 100)

    with pytest.raises(ModelError, match="my secret") as failed:
        [event async for event in DatabricksAdapter(CLAUDE).run(request)]

    assert for_log(failed.value) == f"Model '{CLAUDE}' {logged}"


async def test_a_guess_at_a_refusal_is_forgotten_unless_it_helps(client, models):
    models.will(refuse(400, "BAD_REQUEST", "Blocked input: max_completion_tokens"), says("Hi"))

    assert (await client.ask("What is max_completion_tokens?")).status == "failed"
    assert (await client.ask("Go")).text == "Hi"


async def test_endless_signatures_are_cut(client, models):
    block = {"type": "reasoning", "summary": [{"signature": "s" * (3 << 20)}]}
    models.will([delta(content=[block])] * 3)

    assert "its reasoning is over" in (await client.ask("Go")).error


async def test_a_key_in_the_models_url_stays_out_of_the_error(no_waiting):
    async def babble(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"not HTTP\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(babble, "127.0.0.1", 0) as server:
        origin = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        model = OpenAIAdapter("m", base_url=f"{origin}/v1?key=s3cret")
        with pytest.raises(RunFailed, match=origin) as failed:
            await run_agent(create_agent(instructions="", model=model), "Go")

    assert "s3cret" not in str(failed.value)


@pytest.fixture
def through_proxy(monkeypatch, no_waiting):
    """Runs an agent whose model's name is never looked up: the proxy would do that."""

    async def run(proxy):
        for name in ("http_proxy", "no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HTTP_PROXY", proxy)
        model = OpenAIAdapter("m", base_url="http://model.localhost/openai/v1", api_key=APP_TOKEN)
        return await run_agent(create_agent(instructions="", model=model), "Go")

    yield run
    outbound.proxy_for.cache_clear()


async def test_a_proxy_with_no_scheme_is_an_http_proxy(through_proxy, workspace, models):
    models.will(says("Hi"))

    assert (await through_proxy(workspace.url.removeprefix("http://"))).text == "Hi"


@pytest.mark.parametrize("proxy", ["me:s3cret@127.0.0.1:1", "socks5://me:s3cret@127.0.0.1:1", ":x"])
async def test_a_proxy_that_does_not_work_is_named(through_proxy, proxy):
    with pytest.raises(RunFailed, match="HTTP_PROXY") as failed:
        await through_proxy(proxy)

    assert "s3cret" not in str(failed.value)


@pytest.mark.parametrize("reported", [-1, 2**70, True])
async def test_an_impossible_token_count_is_none(workspace, models, reported):
    models.will([delta("stop", content="Hi"), usage(reported, 2), DONE])

    result = await run_agent(create_agent(instructions="", model=CLAUDE), "Go")

    assert (result.text, result.usage.total_tokens) == ("Hi", 2)
