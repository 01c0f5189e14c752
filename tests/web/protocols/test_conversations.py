"""Conversations whose ids clients choose: Databricks' contract, AG-UI and the AI SDK."""

import asyncio
import json

import pytest

from appkit import (
    Approval,
    ApprovalPolicy,
    Limits,
    MemoryThreadStore,
    ModelError,
    create_agent,
    tool,
)
from appkit.core.events import Thinking
from appkit.testing import ScriptedModel, call
from tests.standin.mlflow import CLASSIC, Mlflow
from tests.support.chats import threads
from tests.support.protocols import AgUi, AiSdk, frames, heard, pick, search
from tests.support.writes import Writes


@tool(effect="read")
async def look() -> str:
    return "Rain"


class Talk:
    """A client that keeps its history, in the least form that its protocol allows."""

    def __init__(self, http, url, style, user="ann"):
        self.http, self.url, self.style, self.user = http, url, style, user
        self.history, self.count = [], 0

    def message(self, role, text, id):
        if self.style == "ai-sdk":
            return {"role": role, "id": id, "parts": [{"type": "text", "text": text}]}
        return {"role": role, "content": text, **({"id": id} if self.style == "ag-ui" else {})}

    async def say(self, text=None, only_new=False):
        if text:
            self.count += 1
            self.history.append(self.message("user", text, f"m{self.count}"))
        sent = self.history[-1:] if only_new else self.history
        path, body = {
            "ai-sdk": ("ai-sdk", {"id": "chat/1", "messages": sent}),
            "ag-ui": ("ag-ui", {"threadId": "chat/1", "runId": "r", "messages": sent}),
            "context": ("responses", {"input": sent, "context": {"conversation_id": "chat/1"}}),
            "openai": ("responses", {"input": sent, "conversation": {"id": "chat/1"}}),
            "session": ("responses", {"input": sent, "custom_inputs": {"session_id": "chat/1"}}),
            "completions": (
                "chat/completions",
                {"messages": sent, "context": {"conversation_id": "chat/1"}},
            ),
        }[self.style]
        url, headers = self.url / "api/agents" / path, {"X-Forwarded-User": self.user}
        async with self.http.post(url, json=body | {"stream": True}, headers=headers) as response:
            assert response.status == 200, await response.text()
            events = [event async for event in frames(response)]
        deltas = [e["choices"][0]["delta"].get("content", "") for e in events if "choices" in e]
        for kind in "text-delta", "TEXT_MESSAGE_CONTENT", "response.output_text.delta":
            deltas += pick(events, kind, "delta")
        if answer := "".join(deltas):
            id = next((e["messageId"] for e in reversed(events) if "messageId" in e), None)
            self.history.append(self.message("assistant", answer, id))


@pytest.fixture
async def ann(serve, model):
    return (await serve(create_agent(instructions="", model=model, tools=[look]))).as_user("ann")


@pytest.fixture(params=["ai-sdk", "ag-ui", "context", "session", "openai", "completions"])
def talk(request, http, ann):
    return Talk(http, ann.url, request.param)


@pytest.mark.parametrize("only_new", [False, True])
async def test_it_is_one_thread_that_keeps_the_agents_steps(talk, ann, model, only_new):
    model.replies += call("look"), "OK", "OK", "OK"

    for text in "1", "2", "3":
        await talk.say(text, only_new)

    assert heard(model) == ["1", "", "Rain", "OK", "2", "OK", "3"]
    assert [thread["title"] for thread in await threads(ann)] == ["1"]


async def test_another_user_has_another_conversation_under_the_same_id(talk, ann, model, http):
    model.replies += call("look"), "a", "b", "c"
    await talk.say("Secret")
    eve = Talk(http, ann.url, talk.style, "eve")

    await eve.say("Mine")
    assert heard(model) == ["Mine"]
    eve.history = [talk.history[-1]]  # with the id of ann's response
    await eve.say("And?")

    assert heard(model) == ["a", "And?"]
    assert [len(thread["messages"]) for thread in await threads(ann)] == [4]


async def test_the_model_never_sees_what_was_edited_away(talk, ann, model):
    model.replies += call("look"), *["OK"] * 5  # so the text of an answer tells no branches apart
    await talk.say("1")
    await talk.say("2")

    del talk.history[2:]
    for text in "Two", "3", "4":
        await talk.say(text)

    assert heard(model) == ["1", "", "Rain", "OK", "Two", "OK", "3", "OK", "4"]
    assert len(await threads(ann)) == 2


@pytest.mark.parametrize("wrapped", [False, True], ids=["our store", "the user's store"])
async def test_the_newest_branch_is_found_in_any_store(serve, http, model, database, wrapped):
    class Theirs(MemoryThreadStore): ...

    model.replies += ["OK"] * 19
    agent = create_agent(instructions="", model=model)
    client = await serve(agent, thread_store=Theirs() if wrapped else database.store())
    talk = Talk(http, client.url, "completions")
    await talk.say("1")

    for edit in range(17):  # which passes both 9 and f
        del talk.history[2:]
        await talk.say(f"2.{edit}")
    await talk.say("3")

    assert heard(model) == ["1", "OK", "2.16", "OK", "3"]
    assert len(await threads(client.as_user("ann"))) == 17


async def test_a_users_store_is_not_asked_for_the_branches_before_a_historys_own(
    serve, http, model
):
    asked = set()

    class Theirs(MemoryThreadStore):
        async def get(self, thread_id, user_id):
            asked.add(int(thread_id[-6:], 16))
            return await super().get(thread_id, user_id)

    model.replies += ["OK"] * 7
    client = await serve(create_agent(instructions="", model=model), thread_store=Theirs())
    talk = Talk(http, client.url, "ai-sdk")
    await talk.say("1")
    for edit in range(5):
        del talk.history[2:]
        await talk.say(f"2.{edit}")
    asked.clear()

    await talk.say("3")

    assert (asked, heard(model)) == ({4, 5}, ["1", "OK", "2.4", "OK", "3"])


@pytest.mark.parametrize("talk", ["ai-sdk", "ag-ui"], indirect=True)
class TestRegenerating:
    async def test_with_only_the_last_message(self, talk, model):
        model.replies += "a", "b", "c", "d"
        await talk.say("1", only_new=True)
        await talk.say("2", only_new=True)

        talk.history.pop()
        await talk.say(only_new=True)
        await talk.say("3", only_new=True)

        assert heard(model) == ["1", "a", "2", "c", "3"]

    async def test_a_failure_does_not_bring_the_old_answer_back(self, talk, model):
        model.replies += "a", "b", ModelError("Overloaded."), "d"
        await talk.say("1")
        await talk.say("2")

        talk.history.pop()
        await talk.say()
        await talk.say("3")

        assert [text for text in heard(model) if text] == ["1", "a", "2", "3"]

    async def test_a_user_can_go_back_to_the_old_answer(self, talk, ann, model):
        model.replies += "a", call("look"), "b", "c", "d", "e"
        await talk.say("1")
        await talk.say("2")
        old = talk.history.pop()
        await talk.say()

        talk.history[-1] = old
        await talk.say("3")

        assert heard(model) == ["1", "a", "2", "", "Rain", "b", "3"]
        await talk.say("4")
        assert (heard(model)[-3:], len(await threads(ann))) == (["3", "d", "4"], 3)


@pytest.mark.parametrize("talk", ["ai-sdk", "ag-ui"], indirect=True)
async def test_regenerating_the_first_answer_and_going_on(talk, ann, model):
    model.replies += "a", call("look"), "b", "c"
    await talk.say("1")

    talk.history.pop()
    await talk.say()
    await talk.say("2")

    assert heard(model) == ["1", "", "Rain", "b", "2"]
    assert len(await threads(ann)) == 2


@pytest.mark.parametrize("talk", ["ai-sdk", "ag-ui"], indirect=True)
async def test_a_turn_that_failed_starts_no_branch(talk, ann, model):
    model.replies += "a", ModelError("Overloaded."), "c"

    for text in "1", "2", "3":
        await talk.say(text)

    assert [text for text in heard(model) if text] == ["1", "a", "2", "3"]
    assert len(await threads(ann)) == 1


async def test_a_deleted_thread_starts_again_from_the_clients_history(talk, ann, model):
    model.replies += "a", "b", "c"
    await talk.say("1")
    await ann.request("DELETE", f"threads/{(await threads(ann))[0]['id']}")

    await talk.say("2")
    await talk.say("3")

    assert (heard(model), len(await threads(ann))) == (["1", "a", "2", "b", "3"], 1)


async def test_an_ephemeral_agent_has_the_clients_history_alone(serve, http, model):
    model.replies += "a", "b"
    client = await serve(create_agent(instructions="", model=model, ephemeral=True))
    talk = Talk(http, client.url, "ai-sdk")

    await talk.say("1")
    await talk.say("2")

    assert (heard(model), await threads(client.as_user("ann"))) == (["1", "a", "2"], [])


async def test_a_repeat_with_its_key_joins_the_run_and_stops_nothing(ann, http, model):
    free = asyncio.Event()
    model.replies.append(["One ", free, "two"])
    options = {"chat": "c", "headers": {"Idempotency-Key": "k"}}
    ui = AiSdk(http, ann.url)
    options["messages"] = [{"id": "m", "role": "user", "parts": [{"type": "text", "text": "Go"}]}]

    both = [await ui.open(**options), await ui.open(**options)]
    free.set()

    for response in both:
        assert ui.read([event async for event in frames(response)])[0] == "One two"


async def test_a_result_that_is_repeated_with_its_key_gets_the_same_answer(ann, http, model):
    model.replies += call("show"), "Shown."
    url, body = ann.url / "responses", {"conversation": "c", "tools": [{"name": "show"}]}
    [handed] = (await (await http.post(url, json=body | {"input": "Go"})).json())["output"]
    body["input"] = [{"type": "function_call_output", "call_id": handed["call_id"], "output": "1"}]

    first, again = [
        await (await http.post(url, json=body, headers={"Idempotency-Key": "k"})).json()
        for _ in range(2)
    ]

    assert (first["status"], again) == ("completed", first)


async def test_a_made_up_id_of_an_answer_names_no_thread(ann, http, model):
    model.replies += "a", call("show")
    url, body = ann.url / "responses", {"conversation": "c", "tools": [{"name": "show"}]}
    thread_id = (await (await http.post(url, json=body | {"input": "1"})).json())["thread_id"]
    answer = {"role": "assistant", "content": "b", "id": f"msg_{thread_id[:-3]}---_{'0' * 12}"}

    response = await http.post(url, json=body | {"input": [answer, {"content": "2"}]})

    assert (await response.json())["thread_id"] == f"{thread_id[:-1]}1"


def decision(protocol, approval_id, approved=True):
    """With no history, which the conversation's id must then make up for."""
    if isinstance(protocol, AgUi):
        entry = {"interruptId": approval_id, "status": "resolved"}
        return {"resume": [entry | {"payload": {"approved": approved}}]}
    part = {"type": "tool-close", "state": "approval-responded"}
    part["approval"] = {"id": approval_id, "approved": approved}
    return {"messages": [{"role": "assistant", "parts": [part]}]}


@pytest.mark.parametrize("kind", [AgUi, AiSdk])
class TestApprovals:
    async def test_only_a_stored_one_of_the_users_counts(self, kind, company, refunds, http):
        ann = await company(call("refund", order=1, euros=5), rule=None)
        await kind(http, ann.url).ask("Refund it", chat="c")
        ann = await company("Paid.", rule=None, after=ann)
        ui, [pending] = kind(http, ann.url), await ann.approvals()
        real = decision(ui, pending["approval_id"])

        made_up = await ui.ask(chat="c", **decision(ui, "made-up"))
        elsewhere, eves = await ui.ask(chat="d", **real), await ui.ask(chat="c", user="eve", **real)
        assert ([r.status for r in (made_up, elsewhere, eves)], refunds.paid) == ([404] * 3, [])

        assert ((await ui.ask(chat="c", **real)).text, refunds.paid) == ("Paid.", [(1, 5)])

    async def test_a_stream_stays_open_for_a_manager(self, kind, company, refunds, http):
        ann = await company(call("refund", order=1, euros=500), "Paid.")
        ui = kind(http, ann.url)
        events = frames(await ui.open("Refund it", chat="c"))
        async for event in events:
            if "approval_pending" in event.get("name", event["type"]):
                pending = event.get("value") or event["data"]
                break

        own = await ui.ask(chat="c", **decision(ui, pending["approval_id"]))
        assert (own.status, refunds.paid) == (403, [])
        body = {"streamId": pending["stream_id"], "approvalId": pending["approval_id"]}
        await ann.as_user("mia").request("POST", "approve", json=body | {"decision": "approve"})

        rest = [event async for event in events]
        assert "paid 500" in str(rest) and "Paid." in str(rest)

    @pytest.mark.parametrize("ephemeral", [False, True])
    async def test_a_decision_that_is_sent_twice_runs_the_tool_once(
        self, kind, serve, http, ephemeral
    ):
        writes, model = Writes(), ScriptedModel(call("close", ticket=1), "Closed.")
        writes.hold()
        agent = create_agent(instructions="", model=model, tools=[writes.tool], ephemeral=ephemeral)
        ui = kind(http, (await serve(agent)).url)
        body = answering(ui, (await ui.ask("Close it", chat="c")).events)

        both = [await ui.open(chat="c", **body), await ui.open(chat="c", **body)]
        writes.release()

        for response in both:
            assert ui.read([event async for event in frames(response)])[0] == "Closed."
        assert writes.started == [1]

    async def test_a_repeat_with_its_key_is_not_asked_again(self, kind, serve, http):
        writes, model = Writes(), ScriptedModel(call("close", ticket=1), "Closed.")
        agent = create_agent(instructions="", model=model, tools=[writes.tool])
        ui = kind(http, (await serve(agent)).url)
        keyed = {"chat": "c", "headers": {"Idempotency-Key": "k"}}
        await ui.ask(chat="c", **answering(ui, (await ui.ask("Close it", **keyed)).events))

        assert ((await ui.ask("Close it", **keyed)).text, writes.started) == ("Closed.", [1])

    @pytest.mark.parametrize("ephemeral", [False, True])
    async def test_a_new_message_withdraws_it(self, kind, serve, http, ephemeral):
        writes, model = Writes(), ScriptedModel(call("close", ticket=1), "Fine.")
        agent = create_agent(instructions="", model=model, tools=[writes.tool], ephemeral=ephemeral)
        ui = kind(http, (await serve(agent)).url)
        body = answering(ui, (await ui.ask("Close it", chat="c")).events)

        moved_on = await ui.ask(chat="c", messages=[*body["messages"], *question("Never mind")])
        await ui.ask(chat="c", **body)

        assert (moved_on.text, writes.started) == ("Fine.", [])

    async def test_regenerating_withdraws_it_each_time(self, kind, serve, http):
        writes, model = Writes(), ScriptedModel(*[call("close", ticket=n) for n in (1, 2, 3)], "OK")
        agent = create_agent(instructions="", model=model, tools=[writes.tool])
        ui = kind(http, (await serve(agent)).url)
        tries = [await ui.ask(chat="c", messages=question("Close it")) for _ in range(3)]

        for reply in tries:
            await ui.ask(chat="c", **answering(ui, reply.events))

        assert writes.started == [3]

    async def test_regenerating_asks_no_manager_twice(self, kind, company, http):
        ann = await company(*[call("refund", order=1, euros=500)] * 2)
        ui = kind(http, ann.url)
        async for event in frames(await ui.open(chat="c", messages=question("Refund it"))):
            if "approval_pending" in event.get("name", event["type"]):
                break

        again = await ui.ask(chat="c", messages=question("Refund it"))

        assert (again.status, len(await ann.as_user("mia").approvals())) == (409, 1)
        assert "Cancel it first" in again.error

    async def test_one_that_comes_too_late_is_told_what_happened(self, kind, serve, http):
        writes, over = Writes(), asyncio.Event()
        model = ScriptedModel(call("close", ticket=1), lambda request: over.set() or "Too late.")
        agent = create_agent(instructions="", model=model, tools=[writes.tool])
        ui = kind(http, (await serve(agent, approval=ApprovalPolicy(timeout_ms=1000))).url)
        body = answering(ui, (await ui.ask("Close it", chat="c")).events)
        await over.wait()

        late = await ui.ask(chat="c", **body)

        assert (late.text, writes.started) == ("Too late.", [])
        assert "denied" in str(late.events)


def question(text):
    """A history of one message, which both AG-UI and the AI SDK can read."""
    return [
        {"id": text, "role": "user", "content": text, "parts": [{"type": "text", "text": text}]}
    ]


def answering(protocol, events):
    """The approval of the call that these events end with, and the least of their history."""
    if isinstance(protocol, AiSdk):
        body = decision(protocol, *pick(events, "tool-approval-request", "approvalId"))
        body["messages"][0]["id"] = events[0]["messageId"]
        return body
    [interrupt] = events[-1]["outcome"]["interrupts"]
    [message_id] = pick(events, "TOOL_CALL_START", "parentMessageId")
    messages = [{"id": message_id, "role": "assistant"}]
    return {**decision(protocol, interrupt["id"]), "messages": messages}


async def test_arguments_are_edited_only_where_the_rule_allows(company, refunds, http):
    for rule, status in (Approval(), 400), (Approval(editable=True), 200):
        ann = await company(call("refund", order=1, euros=500), "Paid.", rule=rule)
        ui = AgUi(http, ann.url)
        body = answering(ui, (await ui.ask("Refund it", chat=f"c{status}")).events)
        body["resume"][0]["payload"]["editedArgs"] = {"order": 1, "euros": 50}

        assert (await ui.ask(chat=f"c{status}", **body)).status == status

    assert refunds.paid == [(1, 50)]


async def test_edited_arguments_are_never_cut(company, refunds, http):
    ann = await company(call("refund", order=1, euros=500), rule=Approval(editable=True))
    ui = AgUi(http, ann.url)
    body = answering(ui, (await ui.ask("Refund it", chat="c")).events)
    body["resume"][0]["payload"]["editedArgs"] = {"order": 1, "euros": 5, "scan": "QUJD" * 100_000}
    body = json.dumps({"threadId": "c", "runId": "r", **body}).encode()

    async def of_unknown_length():
        yield body

    headers = {"X-Forwarded-User": "ann", "Content-Type": "application/json"}
    reply = await http.post(ann.url / "api/agents/ag-ui", data=of_unknown_length(), headers=headers)

    assert (reply.status, refunds.paid) == (400, []) and "only as a file" in await reply.text()


async def test_regenerating_needs_no_second_slot(serve, http):
    model = ScriptedModel(["Hal", asyncio.Event()], "Whole.")
    limits = Limits(max_concurrent_streams_per_user=1)
    ui = AiSdk(http, (await serve(create_agent(instructions="", model=model), limits=limits)).url)
    async for event in frames(await ui.open(chat="c", messages=question("Go"))):
        if event["type"] == "text-delta":
            break

    assert (await ui.ask(chat="c", messages=question("Go"))).text == "Whole."


@pytest.mark.parametrize(("sent", "last"), [("Never mind", "user"), ("Close it", "tool")])
async def test_ag_ui_cancels_an_interrupt_with_one_message_for_a_history(serve, http, sent, last):
    model = ScriptedModel(call("close", ticket=1), "Fine.")
    agent = create_agent(instructions="", model=model, tools=[Writes().tool])
    ui = AgUi(http, (await serve(agent)).url)
    [entry] = answering(ui, (await ui.ask(chat="c", messages=question("Close it"))).events)[
        "resume"
    ]

    await ui.ask(chat="c", messages=question(sent), resume=[entry | {"status": "cancelled"}])

    assert model.requests[-1].messages[-1].role == last


async def test_ag_ui_gets_new_message_ids_even_once_the_events_have_expired(
    company, database, http
):
    thoughts = Thinking("Hm"), "Well.", Thinking("So"), "Paying."  # the thread keeps one text
    ann = await company([*thoughts, call("refund", order=1, euros=5)], "Paid.", rule=None)
    ui = AgUi(http, ann.url)
    before = (await ui.ask("Refund it", chat="c")).events
    await ui.ask(chat="c", **answering(ui, before))
    database.sql("DELETE FROM journal")

    after = await ui.ask(chat="c", **answering(ui, before))

    had = {event.get("messageId") or event.get("parentMessageId") for event in before}
    [new] = pick(after.events, "TEXT_MESSAGE_START", "messageId")
    assert after.text == "Paid." and new not in had


class TestDatabricksContract:
    @pytest.fixture
    def services(self):
        return [Mlflow()]

    async def test_agent_info(self, serve, http):
        client = await serve(create_agent(instructions="", model=ScriptedModel()))

        info = await (await http.get(client.url / "agent/info")).json()

        assert info.keys() == {"name", "use_case", "mlflow_version", "agent_api"}
        assert (info["use_case"], info["agent_api"]) == ("agent", "responses")

    @pytest.mark.filterwarnings("ignore:.*Any type hint is inferred")  # as MLflow is imported
    async def test_replies_fit_mlflows_schemas_and_give_the_trace_id(
        self, workspace, serve, http, model, logs, monkeypatch
    ):
        from mlflow.types import responses as schemas

        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", CLASSIC)
        model.replies += [call("search"), ["See [1] and [2].", call("show")]] * 2
        client = await serve(create_agent(instructions="", model=model, tools=[search]))
        while not any(entry["event"] == "tracing to MLflow" for entry in logs):
            await asyncio.sleep(0.01)
        made = {"type": "function_call", "id": "1", "call_id": "c", "name": "x", "arguments": "{}"}
        result = {"type": "function_call_output", "call_id": "c", "output": "7"}
        body = schemas.ResponsesAgentRequest(
            input=[{"role": "user", "content": "Go"}, made, result],
            tools=[{"type": "function", "name": "show", "parameters": {}}],
            context={"user_id": "anyone"},
        ).model_dump()
        url, headers = client.url / "invocations", {"x-mlflow-return-trace-id": "true"}

        whole = await (await http.post(url, json=body, headers=headers)).json()
        response = await http.post(url, json=body | {"stream": True}, headers=headers)
        *events, frame = [event async for event in frames(response)]

        output = schemas.ResponsesAgentResponse(**whole).output
        assert [item.type for item in output] == ["message", "function_call"]
        assert whole["metadata"] == {"trace_id": whole["mlflow_trace_id"]}
        kinds = [schemas.ResponsesAgentStreamEvent(**event).type for event in events]
        assert kinds.count("response.output_text.annotation.added") == 3
        assert frame == {"trace_id": events[-1]["response"]["mlflow_trace_id"]}


async def test_ag_ui_rejoins_a_run_by_its_key_and_is_told_of_text_that_a_restart_cut(company, http):
    asked = {"chat": "c", "headers": {"Idempotency-Key": "k"}}
    ann = await company(["Hal", asyncio.Event()])
    async with await AgUi(http, ann.url).open("Go", **asked) as response:
        async for cut in frames(response):
            if cut["type"] == "TEXT_MESSAGE_CONTENT":
                break

    ann = await company("Whole.", after=ann)
    events = (await AgUi(http, ann.url).ask("Go", **asked)).events

    [resumed] = [event["value"] for event in events if event.get("name") == "appkit.resumed"]
    assert resumed == {"discardedMessageIds": [cut["messageId"]]}
    assert pick(events, "TEXT_MESSAGE_CONTENT", "delta") == ["Hal", "Whole."]
    assert len({*pick(events, "TEXT_MESSAGE_END", "messageId")}) == 2


@pytest.mark.parametrize(
    "result", [{"rows": [[1, "a\nb"]]}, "[1] is no JSON", "{}\n{}", '{"__proto__": 1}']
)
async def test_the_ai_sdk_gets_a_result_as_the_tool_gave_it(serve, http, result):
    give = tool(lambda: result, name="give", effect="read")
    agent = create_agent(instructions="", model=ScriptedModel(call("give"), "OK"), tools=[give])

    reply = await AiSdk(http, (await serve(agent)).url).ask("Go")

    assert pick(reply.events, "tool-output-available", "output") == [result]
