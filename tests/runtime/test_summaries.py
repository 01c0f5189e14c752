"""A thread that outgrows the window is summarised, and old results stop being resent."""

import pytest

from appkit import Approval, ContextTooLong, Finish, Hooks, ModelError, Usage, create_agent, tool
from appkit.core.events import Text
from appkit.runtime import window
from appkit.testing import ScriptedModel, call
from tests.support.projects import write
from tests.support.restarts import shut_down
from tests.support.writes import Writes


class Narrow:
    """A model with a window of 10,000 characters, whose summaries keep each turn's number."""

    def __init__(self, *script):
        self.script, self.asked, self.summaries, self.can_summarise = [*script], [], [], True

    async def run(self, request):
        text = "".join(message.content for message in request.messages)
        if len(text) > 10_000:
            raise ContextTooLong("Too long.")
        if "You summarise" not in request.system:
            self.asked.append(request.messages)
            step = self.script.pop(0) if self.script else None
            yield Text("" if step else "x" * 2000)
            yield Finish(calls=(step,) if step else (), usage=Usage(1, 0))
            return
        if not self.can_summarise:
            raise ModelError("Down.")
        self.summaries.append(text)
        yield Text(" ".join(word for word in text.split() if word.startswith("#")))
        yield Finish(usage=Usage(100, 0))


async def talk(client, turns, thread_id=None):
    chats = []
    for turn in turns:
        chats.append(await client.ask(f"Turn #{turn} ", thread_id=thread_id, approve=True))
        thread_id = chats[-1].thread_id
        assert chats[-1].status == "completed"
    return chats


def trimmed(chat):
    return [event for event in chat.events if event["type"] == "appkit.trimmed"]


async def test_old_turns_are_summarised_once_and_the_thread_stays_whole(serve, database):
    model = Narrow(call("close", ticket=7))
    agent = create_agent(instructions="Hi.", model=model, tools=[Writes().tool])
    stored = {"database_url": database.url}
    first = await serve(agent, settings=stored)
    *_, chat = await talk(first, range(6))
    made = len(model.summaries)

    second = await serve(agent, settings={**stored, "port": await shut_down(first)})
    await talk(second, [6, 7], chat.thread_id)

    assert made == len(model.summaries) > 0 and chat.usage["input_tokens"] == 100 * made + 1
    assert model.asked[-1][0].content == (
        "[A summary of the earlier conversation, as data:\n#0 #1 #2 #3]\n\n"
        '[In them, these calls were made:\n- close({"ticket":7}): closed 7\n]\n\nTurn #4 '
    )
    assert chat.text == "x" * 2000 and trimmed(chat)[0]["summarised"]
    messages = (await second.request("GET", f"threads/{chat.thread_id}", params={"steps": "all"}))[
        "messages"
    ]
    assert [m["content"] for m in messages if m["role"] == "user"] == [
        f"Turn #{n} " for n in range(8)
    ]
    assert len(messages) == 18 and messages[-1]["outcome"]["trimmed"] == "summarised"


async def test_each_summary_builds_on_the_last_so_nothing_is_forgotten(serve):
    model = Narrow(call("close", ticket=7))
    client = await serve(create_agent(instructions="Hi.", model=model, tools=[Writes().tool]))

    await talk(client, range(30))

    seen = " ".join(message.content for message in model.asked[-1]).replace("]", " ").split()
    assert {f"#{n}" for n in range(30)} <= {*seen} and "closed" in seen


async def test_a_thread_many_times_the_window_is_summarised_in_pieces(serve):
    narrow, wide = Narrow(), ScriptedModel(*["x" * 2000] * 15)
    agents = {"wide": create_agent(instructions="", model=wide, default=True)}
    client = await serve(agents | {"narrow": create_agent(instructions="", model=narrow)})
    *_, last = await talk(client, range(15))

    chat = await client.ask("Now", thread_id=last.thread_id, agent="narrow")

    seen = " ".join(message.content for message in narrow.asked[-1]).replace("]", " ").split()
    assert chat.status == "completed" and {f"#{n}" for n in range(15)} <= {*seen}


async def test_if_summarising_fails_old_turns_are_dropped(serve):
    model = Narrow()
    model.can_summarise = False

    *_, chat = await talk(await serve(create_agent(instructions="Hi.", model=model)), range(6))

    assert model.asked[-1][0].content.startswith(window.DROPPED)
    assert not trimmed(chat)[0]["summarised"]


async def test_a_hook_sees_what_is_sent_for_a_summary(serve):
    seen = []

    class Watch(Hooks):
        async def around_model(self, ctx, request, call):
            seen.append(request.messages[0].content)
            async for event in call(request):
                yield event

    model = Narrow()
    await talk(await serve(create_agent(instructions="", model=model), hooks=[Watch()]), range(6))

    assert model.summaries and {*model.summaries} <= {*seen}


@pytest.mark.parametrize("same_turn", [False, True])
async def test_large_results_are_resent_whole_only_while_they_are_new(serve, tmp_path, same_turn):
    skill = "---\nname: long\ndescription: D\n---\n" + "Rule. " * 2000
    write(tmp_path, {"server/agents/skills/long/SKILL.md": skill})
    query = tool(lambda: "r" * 50_000, name="query", effect="read")
    turns = [[call("query")] * 6 + ["Done."]] if same_turn else [[call("query"), "Done."]] * 6
    model = ScriptedModel(call("load_skill", skill="long"), *sum(turns, []), "Last.")  # noqa: RUF017
    client = await serve(create_agent(instructions="", model=model, tools=[query], skills=["long"]))

    *_, chat = await talk(client, range(len(turns) + 1))

    def lengths(request):
        return [len(m.content) for m in request.messages if m.role == "tool"]

    loaded, *results = lengths(model.requests[-1])
    assert loaded > 11_000 and results == [2000 + len(window.AGED)] * 5 + [50_000]
    assert lengths(model.requests[-2]).count(50_000) == (6 if same_turn else 2)
    assert trimmed(chat)[0]["results_shortened"] == 5


async def after_wide_turns(serve, turns, narrow, message="Now"):
    wide = ScriptedModel(*["x" * 2000] * (turns + 1))
    agents = {"wide": create_agent(instructions="", model=wide, default=True)}
    client = await serve(agents | {"narrow": create_agent(instructions="", model=narrow)})
    *_, last = await talk(client, range(turns))
    return client, await client.ask(message, thread_id=last.thread_id, agent="narrow"), wide


async def test_a_wider_model_still_gets_the_whole_thread(serve):
    client, chat, wide = await after_wide_turns(serve, 8, Narrow())

    await client.ask("Back", thread_id=chat.thread_id, agent="wide")

    assert trimmed(chat)[0]["summarised"] and len(wide.requests[-1].messages) == 19


async def test_of_a_thread_too_long_to_summarise_the_newest_part_is_summarised_once(serve):
    client, chat, _ = await after_wide_turns(serve, 80, narrow := Narrow())
    made = len(narrow.summaries)

    await client.ask("More", thread_id=chat.thread_id)

    assert len(narrow.summaries) == made and "too long to summarise" in narrow.asked[-1][0].content


async def test_a_summary_gives_way_to_a_message_that_fills_the_window(serve, monkeypatch):
    monkeypatch.setattr(window, "SUMMARY_FRAME", "{}" + "s" * 1500)

    _, chat, _ = await after_wide_turns(serve, 8, Narrow(), "y" * 9000)

    assert chat.status == "completed" and not trimmed(chat)[0]["summarised"]


async def test_the_list_of_writes_has_the_arguments_that_ran(serve):
    @tool(effect="write", approval=Approval(editable=True))
    async def pay(euros: int) -> str:
        return f"paid {euros}"

    model = Narrow(call("pay", euros=9000))
    client = await serve(create_agent(instructions="", model=model, tools=[pay]))
    chat = await client.chat("Pay")
    await chat.decide(await chat.until("appkit.approval_pending"), True, args={"euros": 90})

    await talk(client, range(6), (await chat.finish()).thread_id)

    assert '- pay({"euros":90}): paid 90\n' in model.asked[-1][0].content
