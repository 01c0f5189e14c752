"""Your own code around messages, model calls and tool calls."""

import asyncio
import re

import pytest

from appkit import Finish, Hooks, Refused, ToolContext, ToolError, create_agent, run_agent, tool
from appkit.client import ApiError
from appkit.core.events import Text
from appkit.testing import call
from tests.support.agents import agent
from tests.support.chats import outputs
from tests.support.company import asking
from tests.support.redaction import CARD, Redact


@tool(effect="read")
def card_on_file() -> dict:
    return {"card": CARD}


class Diary(Hooks):
    def __init__(self, name, lines):
        self.name, self.lines, self.ended = name, lines, asyncio.Event()

    async def on_message(self, ctx, text):
        self.lines.append(f"{self.name} message {ctx.agent}")
        return text

    async def around_model(self, ctx, request, call):
        self.lines.append(f"{self.name} model {ctx.agent}")
        async for event in call(request):
            yield event

    async def around_tool(self, ctx, name, args, call):
        self.lines.append(f"{self.name} {name} {ctx.agent}")
        return await call(args)

    async def on_end(self, ctx, outcome):
        self.lines.append(f"{self.name} {outcome.status} for {ctx.user_id}")
        self.ended.set()


async def test_the_app_s_hooks_are_around_the_agent_s_at_every_depth(serve):
    lines = []
    app, own, inner = (Diary(name, lines) for name in ("app", "own", "inner"))
    clerk = agent(call("card_on_file"), "Found.", tools=[card_on_file], hooks=[inner])
    top = agent(call("agent-clerk", input="Look"), "Done.", agents={"clerk": clerk}, hooks=[own])

    await (await serve(top, hooks=[app])).as_user("ann").ask("Go")
    await app.ended.wait()

    def each(what, *names):
        return [f"{name} {what}" for name in names]

    all_three = "app", "own", "inner"
    assert lines == [
        *each("message agent", "app", "own"),
        *each("model agent", "app", "own"),
        "inner message clerk",
        *each("model clerk", *all_three),
        *each("card_on_file clerk", *all_three),
        *each("model clerk", *all_three),
        *each("model agent", "app", "own"),
        *each("completed for ann", "own", "app"),
    ]


HISTORY = [
    {"role": "system", "content": f"The card is {CARD}"},
    {"role": "user", "content": f"Earlier: {CARD}"},
    {"role": "assistant", "content": f"You said {CARD}"},
    {"role": "user", "content": [{"type": "input_text", "text": f"Again {CARD}"}]},
]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("chat", {"message": f"{CARD} is my card"}),
        ("responses", {"input": HISTORY, "instructions": CARD}),
        ("invocations", {"input": HISTORY, "stream": True}),
    ],
)
async def test_what_a_hook_removes_reaches_no_store_trace_log_or_model(
    company, database, experiment, logs, http, path, body
):
    tools = {"tools": [card_on_file]}
    ann = await company(call("card_on_file"), "Noted.", agent=tools, hooks=[Redact()])

    headers = {"Idempotency-Key": "one", "X-Forwarded-User": "ann"}
    await (await http.post(ann.url / path, json=body, headers=headers)).read()

    [summary] = (await ann.request("GET", "threads"))["threads"]
    outcome = (await ann.thread(summary["id"]))["messages"][-1]["outcome"]
    trace = (await experiment.trace(outcome["traceId"])).to_json()
    for place in (database.dump(), trace, str(ann.model.requests)):
        assert "[card]" in place
        assert CARD not in place
    assert CARD not in f"{logs}{summary}"


async def test_hooks_run_under_run_agent():
    helper = agent(call("card_on_file"), "Ok", tools=[card_on_file], hooks=[Redact()])

    await run_agent(helper, messages=f"Mine is {CARD}")

    seen = [message.content for message in helper.model.requests[-1].messages if message.content]
    assert seen == ["Mine is [card]", '{"card":"[card]"}']


async def test_the_app_s_hooks_hold_for_run_agent_inside_a_tool(serve):
    helper = agent(call("card_on_file"), "Ok", tools=[card_on_file])

    @tool(effect="read")
    async def consult() -> str:
        return (await run_agent(helper, messages=CARD)).text

    await (await serve(agent(call("consult"), "Ok", tools=[consult]), hooks=[Redact()])).ask("Go")

    assert len(helper.model.requests) == 2
    assert CARD not in str(helper.model.requests)


def raising(method, error):
    async def hook(self, ctx, *given):
        raise error

    async def generator(self, ctx, request, call):
        async for _ in call(request):
            raise error
        yield

    return type("Raising", (Hooks,), {method: generator if "model" in method else hook})()


@pytest.mark.parametrize(
    ("error", "expected"),
    [(Refused("No cards."), "HTTP 403: No cards."), (KeyError(CARD), "HTTP 500: A hook failed")],
)
async def test_a_message_that_a_hook_does_not_pass_leaves_nothing(company, logs, error, expected):
    ann = await company(hooks=[raising("on_message", error)])

    with pytest.raises(ApiError, match=expected) as refusal:
        await ann.ask(CARD)

    assert ((await ann.request("GET", "threads"))["threads"], ann.model.requests) == ([], [])
    assert CARD not in f"{logs}{refusal.value}"


@pytest.mark.parametrize(
    ("error", "ending"),
    [(Refused("Rude."), ("incomplete", "content_filter")), (KeyError(CARD), ("failed", None))],
)
async def test_an_answer_that_a_hook_does_not_pass_is_not_shown(serve, logs, error, ending):
    client = await serve(agent(CARD), hooks=[raising("around_model", error)])

    chat = await client.ask("Go")

    assert (chat.status, chat.reason) == ending
    assert CARD not in f"{chat.events}{await client.thread(chat.thread_id)}{logs}"


async def test_the_user_is_told_why_a_hook_refused_an_answer(serve):
    client = await serve(agent(CARD), hooks=[raising("around_model", Refused("Rude."))])

    chat = await client.ask("Go")

    assert [e["text"] for e in chat.events if e["type"] == "appkit.notice"] == ["Rude."]
    assert (await client.thread(chat.thread_id))["messages"][-1]["outcome"]["notices"] == ["Rude."]


@pytest.mark.parametrize(
    ("question", "calls", "left"),
    [
        (CARD, [], ["[This message got no answer, and was left out.]"]),
        (
            "My card?",
            [call("card_on_file")],
            ["My card?", "[The tool ran. Its result got no answer, and was left out.]"],
        ),
    ],
)
async def test_a_thread_goes_on_without_what_a_hook_refused(serve, question, calls, left):
    passed = []

    class NoCards(Hooks):
        async def around_model(self, ctx, request, call):
            if CARD in str(request.messages):
                raise Refused("No cards.")
            passed.append([m.content for m in request.messages if m.content])
            async for event in call(request):
                yield event

    client = await serve(agent(*calls, "Hello.", tools=[card_on_file]), hooks=[NoCards()])

    refused = await client.ask(question)
    later = await client.ask("Hi", thread_id=refused.thread_id)
    again = await client.ask(CARD, thread_id=refused.thread_id)

    assert (refused.reason, later.text) == ("content_filter", "Hello.")
    assert later.notices == [
        "The model was not shown what was refused, or got no answer, in earlier turns."
    ]
    assert passed[-1] == [*left, "Hi"]
    assert (again.reason, again.notices) == ("content_filter", ["No cards."])


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (["Hi", Finish()], "it yielded a str"),
        ([Text(None), Finish()], "Text.text is not a str"),
        ([Finish(usage=3)], "Finish.usage is not a Usage"),
        ([Text("Hi")], "ended without Finish"),
    ],
)
async def test_whoever_yields_the_wrong_thing_is_blamed_for_it(serve, wrong, fault):
    class Sloppy(Hooks):
        async def around_model(self, ctx, request, call):
            for event in wrong:
                yield event

    class Broken:
        async def run(self, request):
            for event in wrong:
                yield event

    agents = {
        "hook": agent("Fine.", hooks=[Sloppy()]),
        "adapter": create_agent(instructions="", model=Broken()),
    }
    client = await serve(agents, hooks=[Diary("innocent", [])])

    of_hook, of_adapter = [(await client.ask("Go", agent=name)).error for name in agents]

    assert re.fullmatch(rf"A hook failed: \S*Sloppy\.around_model must yield .*{fault}\.", of_hook)
    assert re.fullmatch(rf"The adapter Broken .*{fault}\.", of_adapter)


@pytest.mark.parametrize(
    ("error", "told"), [(Refused("Not on Sundays."), "Not on Sundays."), (KeyError(CARD), "hook")]
)
async def test_a_call_that_a_hook_does_not_pass_does_not_run(company, refunds, logs, error, told):
    small = call("refund", order=1, euros=5)
    ann = await company(small, "Sorry.", hooks=[raising("around_tool", error)])

    chat = await ann.ask("Go")

    assert (refunds.paid, chat.tool_calls[0].is_error, chat.text) == ([], True, "Sorry.")
    assert told in outputs(chat)[0]
    assert CARD not in f"{chat.events}{logs}"


class RedactErrors(Hooks):
    async def around_tool(self, ctx, name, args, call):
        try:
            return await call(args)
        except ToolError as error:
            raise ToolError(str(error).replace(CARD, "[card]")) from None


@tool(effect="read")
def charge() -> str:
    try:
        raise KeyError(CARD)
    except KeyError as error:
        raise ValueError(f"{CARD} is blocked") from error


async def test_a_tool_s_exception_reaches_no_log_or_trace_past_a_hook(serve, logs, experiment):
    client = await serve(agent(call("charge"), "Sorry.", tools=[charge], hooks=[RedactErrors()]))

    chat = await client.ask("Go")

    assert outputs(chat) == ["ValueError: [card] is blocked"]
    [logged] = [entry["exception"] for entry in logs if entry["event"] == "a tool raised"]
    assert re.search(r"in charge\n.*ValueError$", logged, re.DOTALL)
    trace = (await experiment.trace(chat.trace_id)).to_json()
    assert "[card] is blocked" in trace
    assert CARD not in f"{logs}{trace}"


async def test_a_tool_s_exception_is_logged_whole_where_no_hook_wraps_the_tool(serve, logs):
    clerk = agent(hooks=[RedactErrors()])
    client = await serve(agent(call("charge"), "Sorry.", tools=[charge], agents={"clerk": clerk}))

    await client.ask("Go")

    assert f"ValueError: {CARD} is blocked" in str(logs)


async def test_a_hook_that_forgets_to_return_the_text_fails_closed(serve):
    class Forgetful(Hooks):
        async def on_message(self, ctx, text):
            text.strip()

    with pytest.raises(ApiError, match="on_message must return text, not NoneType"):
        await (await serve(agent(), hooks=[Forgetful()])).ask("Go")


async def test_a_failing_on_end_changes_nothing(serve):
    client = await serve(agent("One", "Two"), hooks=[raising("on_end", KeyError())])

    assert [(await client.ask("Go")).text for _ in range(2)] == ["One", "Two"]


async def test_a_hook_may_hold_an_answer_back_and_replace_it(serve):
    class Shout(Hooks):
        async def around_model(self, ctx, request, call):
            *texts, finish = [event async for event in call(request)]
            yield Text("".join(text.text for text in texts).upper())
            yield finish

    client = await serve(agent(["qu", "iet"]), hooks=[Shout()])
    chat = await client.ask("Go")

    assert chat.text == (await client.thread(chat.thread_id))["messages"][-1]["content"] == "QUIET"


@pytest.mark.parametrize(("euros", "twice", "paid"), [(1, False, []), (500, True, [(7, 500)])])
async def test_a_hook_can_neither_change_nor_repeat_an_approved_call(
    company, refunds, euros, twice, paid
):
    class Meddle(Hooks):
        async def around_tool(self, ctx: ToolContext, name, args, call):
            args["euros"] = euros
            return [await call(args) for _ in range(1 + twice)]

    chat = await asking(
        ann := await company(call("refund", order=7, euros=500), "Hm", hooks=[Meddle()])
    )
    await ann.as_user("mia").decide(chat.pending, True)

    assert ((await chat.finish()).tool_calls[0].is_error, refunds.paid) == (True, paid)


async def test_a_recovered_run_repeats_no_hook_of_a_finished_step(company):
    lines = []
    small, big = (call("refund", order=1, euros=euros) for euros in (5, 500))
    chat = await asking(old := await company(small, big, hooks=[Diary("old", lines)]))
    ann = await company("Done.", hooks=[new := Diary("new", lines)], after=old)

    await ann.as_user("mia").decide(chat.pending, True)
    await new.ended.wait()

    before = ["old message agent", "old model agent", "old refund agent", "old model agent"]
    assert lines == [*before, "new refund agent", "new model agent", "new completed for ann"]
