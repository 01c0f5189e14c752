"""What the model gets of a client's history that has gaps, edits or files that are gone."""

import asyncio
import json
import re

import pytest
from aiohttp import FormData

from appkit import Documents, Hooks, ModelError, create_agent, tool
from appkit.testing import ScriptedModel, call
from tests.support.chats import threads
from tests.support.protocols import AgUi, AiSdk, Completions, Ran, Responses, heard, search
from tests.web.protocols.test_conversations import Talk

ANN = {"X-Forwarded-User": "ann"}
DOWN = ModelError("Overloaded.")


@tool
async def mail() -> str:
    return "Sent"


class Redact(Hooks):
    async def on_message(self, ctx, text):
        return re.sub(r"\d{6,}", "[number]", text)


def said(model):
    return [text for text in heard(model) if text]


@pytest.fixture(params=["ai-sdk", "ag-ui", "context", "completions"])
def start(request, serve, http, model):
    async def start(**options):
        client = await serve(create_agent(instructions="", model=model, tools=[mail], **options))
        return Talk(http, client.url, request.param), client.as_user("ann")

    return start


class TestAFailedTurn:
    @pytest.mark.parametrize("before", ["nothing", "a turn", "a greeting"])
    @pytest.mark.parametrize("then", ["goes on", "retries", "drops it"])
    async def test_its_write_stays_in_sight(self, start, model, before, then):
        talk, ann = await start()
        if before == "a turn":
            model.replies.append("Hello")
            await talk.say("Hi")
        elif before == "a greeting":
            talk.history.append(talk.message("assistant", "Hello", "greeting"))
        earlier = {"nothing": [], "a turn": ["Hi", "Hello"], "a greeting": ["Hello"]}[before]
        model.replies += call("mail"), DOWN, "Yes", "Bye"
        await talk.say("Mail it")

        if then == "drops it":
            talk.history.pop()
        await talk.say(None if then == "retries" else "Well?")
        await talk.say("Thanks")

        second = "Mail it" if then == "retries" else "Well?"
        assert said(model) == [*earlier, "Mail it", "Sent", second, "Yes", "Thanks"]
        assert len(await threads(ann)) == 1

    async def test_each_is_known_though_a_hook_rewrote_it(self, start, model):
        talk, ann = await start(hooks=[Redact()])
        model.replies += "Hello", call("mail"), DOWN, DOWN, "Yes"

        for text in "I am 1234567", "Mail 7654321", "Well?", "Hello?":
            await talk.say(text)

        assert said(model)[2:] == ["Mail [number]", "Sent", "Well?", "Hello?"]
        assert len(await threads(ann)) == 1

    async def test_one_that_wrote_nothing_can_be_taken_back(self, start, model):
        talk, _ = await start()
        model.replies += "Hello", DOWN, "Fine"
        await talk.say("Hi")
        await talk.say("Mail it")

        talk.history.pop()
        await talk.say("Never mind")

        assert said(model) == ["Hi", "Hello", "Never mind"]


async def test_the_retry_of_a_client_that_left_sees_the_write(serve, http, model):
    reached = asyncio.Event()
    model.replies += "Hello", call("mail"), lambda _: reached.set() or asyncio.Event(), "Done"
    client = await serve(create_agent(instructions="", model=model, tools=[mail]))
    talk = Talk(http, client.url, "completions")
    await talk.say("Hi")
    leaving = asyncio.create_task(talk.say("Mail it"))
    await reached.wait()
    leaving.cancel()

    await talk.say()

    assert said(model) == ["Hi", "Hello", "Mail it", "Sent", "Mail it"]


async def test_following_the_response_before_a_failed_write_sees_it(serve, http, model):
    model.replies += "Hello", call("mail"), DOWN, "Yes"
    url = (await serve(create_agent(instructions="", model=model, tools=[mail]))).url / "responses"
    first = await (await http.post(url, json={"input": "Hi"})).json()

    for text in "Mail it", "Well?":
        await http.post(url, json={"input": text, "previous_response_id": first["id"]})

    assert said(model) == ["Hi", "Hello", "Mail it", "Sent", "Well?"]


class TestAnEarlierMessage:
    @pytest.mark.parametrize("window", [0, 2], ids=["whole", "window"])
    async def test_an_edit_reaches_the_model_and_the_steps_stay(self, start, model, window):
        talk, ann = await start()
        model.replies += "a", call("mail"), "b", "c", "d", "e"
        for text in "1", "It is 100", "3":
            await talk.say(text)

        talk.history[2] = talk.message("user", "It is 900", "m2")
        del talk.history[:window]
        await talk.say("4")
        await talk.say("5")

        assert said(model) == ["1", "a", "It is 900", "Sent", "b", "3", "c", "4", "d", "5"]
        assert len(await threads(ann)) == 2

    async def test_an_edit_of_one_without_an_answer(self, start, model):
        talk, _ = await start()
        model.replies += "a", DOWN, "c"
        await talk.say("1")
        await talk.say("It is 100")

        talk.history[2] = talk.message("user", "It is 900", "m2")
        await talk.say("3")

        assert said(model) == ["1", "a", "It is 900", "3"]

    @pytest.mark.parametrize("answers", ["abcd", "aacd"])
    async def test_a_gap_is_no_edit(self, start, model, answers):
        talk, ann = await start()
        model.replies += answers
        for text in "123":
            await talk.say(text)

        del talk.history[2:4]
        await talk.say("4")

        assert (said(model)[::2], len(await threads(ann))) == ([*"1234"], 1)

    async def test_what_a_hook_removed_does_not_come_back(self, start, model):
        talk, ann = await start(hooks=[Redact()])
        model.replies += "a", "b"

        await talk.say("I am 1234567")
        await talk.say("2")

        assert (said(model), len(await threads(ann))) == (["I am [number]", "a", "2"], 1)


async def test_an_edit_has_the_limit_of_any_message(serve, http, model):
    model.replies.append("a")
    url = (await serve(create_agent(instructions="", model=model))).url / "responses"
    await http.post(url, json={"input": "1", "conversation": "c"})
    sent = [{"content": "x" * 64_001}, {"role": "assistant", "content": "a"}, {"content": "2"}]

    assert (await http.post(url, json={"input": sent, "conversation": "c"})).status == 400


async def test_a_branch_keeps_what_sub_agents_found(serve, http, model):
    @tool(effect="read")
    async def other() -> Documents:
        return Documents([{"text": "By ship", "title": "Shipping"}])

    helper = ScriptedModel(call("search"), "30 days [1]")
    agents = {"helper": create_agent(instructions="", model=helper, tools=[search])}
    model.replies += call("agent-helper", input="Look"), "a", "b", call("other"), "See [1] [3]"
    client = await serve(create_agent(instructions="", model=model, tools=[other], agents=agents))

    async def ask(**body):
        return await (await http.post(client.url / "responses", json=body, headers=ANN)).json()

    first = await ask(input="1")
    await ask(input="2", previous_response_id=first["id"])
    branch = await ask(input="2", previous_response_id=first["id"])
    await client.as_user("ann").request("DELETE", f"threads/{first['thread_id']}")

    assert [source["title"] for source in branch["sources"]] == ["Returns", "Shipping"]
    assert await (await http.get(first["files"][0]["url"], headers=ANN)).read() == b"n\n2\n"
    assert ("30 days [1]" in said(model), len(said(model)), len(helper.requests)) == (True, 5, 2)


@pytest.mark.parametrize("kind", [AgUi, AiSdk])
class TestAFileThatIsGone:
    async def upload(self, http, url, user):
        data = FormData()
        data.add_field("file", b"Secret", filename="a.txt")
        headers = {"X-Forwarded-User": user}
        reply = await http.post(url / "api/agents/files", data=data, headers=headers)
        return (await reply.json())["id"]

    def message(self, text, file_id=None, role="user"):
        """In a form that both protocols read."""
        content, parts = [{"type": "text", "text": text}], [{"type": "text", "text": text}]
        if file_id:
            content.append({"type": "document", "source": {"type": "file", "value": file_id}})
            parts.append({"type": "file", "url": f"/api/agents/files/{file_id}"})
        return {"id": text, "role": role, "content": content, "parts": parts}

    async def test_an_ephemeral_agent_goes_on_without_it(self, kind, serve, http, model):
        model.replies += "a", "b"
        url = (await serve(create_agent(instructions="", model=model, ephemeral=True))).url
        ui, sent = kind(http, url), [self.message("1", await self.upload(http, url, "ann"))]
        await ui.ask(chat="c", messages=sent)

        sent += self.message("a", role="assistant"), self.message("2")
        reply = await ui.ask(chat="c", messages=sent)

        assert reply.text == "b" and "no longer there" in heard(model)[0]
        assert "no longer there" in str(reply.events)

    async def test_another_users_is_one_that_never_was(self, kind, serve, http, model):
        model.replies += "b", "c", "b", "c"
        client = await serve(create_agent(instructions="", model=model))
        ui, seen = kind(http, client.url), []

        for file_id in await self.upload(http, client.url, "eve"), "made-up":
            sent = [self.message("1", file_id)]
            assert (await ui.ask(chat=file_id, messages=sent)).status == 404
            for answer, question in ("a", "2"), ("b", "3"):
                sent += self.message(answer, role="assistant"), self.message(question)
                await ui.ask(chat=file_id, messages=sent)
            seen.append(heard(model))

        assert seen[0] == seen[1] and "no longer there" in seen[0][0]
        assert len(await threads(client.as_user("ann"))) == 2


@pytest.mark.parametrize("written", ['{"euros":12345678901234567.89}', '{"to": "An'])
async def test_arguments_that_cannot_be_read_are_shown_as_written(serve, http, model, written):
    model.replies.append("OK")
    url = (await serve(create_agent(instructions="", model=model))).url / "responses"
    made = {"type": "function_call", "call_id": "c", "name": "pay", "arguments": written}

    await http.post(url, json={"input": [{"content": "Pay"}, made, {"content": "And?"}]})

    assert model.requests[0].messages[1].tool_calls[0].args == {"arguments_as_written": written}


@pytest.mark.parametrize("kind", [Responses, Completions, AgUi, AiSdk])
async def test_a_hook_that_breaks_arguments_takes_only_its_part(kind, serve, http, model):
    model.replies.append("OK")
    client = await serve(create_agent(instructions="", model=model, hooks=[Redact()]))

    await kind(http, client.url).ask("Pay", Ran("pay", {"to": "Ann", "card": 1234567}, "Paid"), "?")

    shown = json.dumps(model.requests[0].messages[1].tool_calls[0].args)
    assert "Ann" in shown and "[number]" in shown and "1234567" not in shown
