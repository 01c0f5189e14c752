"""An unedited history stays in one thread, even if it has no ids or lacks its start."""

import pytest

from appkit import create_agent
from appkit.testing import call
from tests.support.chats import threads
from tests.support.protocols import heard
from tests.web.protocols.test_unseen_writes import DOWN, Client, look


@pytest.fixture(params=["completions", "responses"])
async def talk(request, serve, http, model):
    """Takes pairs of a question and the model's last reply, and checks what the model has read."""
    served = await serve(create_agent(instructions="", model=model, tools=[look]))
    client, expected = Client(http, served.url, request.param, keeps_ids=False), []

    async def talk(*turns, window=100, shows=False, says=""):
        for question, reply in turns:
            client.add("user", question)
            del client.history[:-window]
            model.replies += [says, call("look")], *[call("show")] * shows, reply
            expected.extend(filter(None, [question, says, "Rain", "Shown" * shows]))
            if await client.send() and shows:
                client.add("tool", "Shown", call=client.history[-1]["call"])
                await client.send()
            assert [text for text in heard(model) if text] == expected
            expected.extend([reply] if isinstance(reply, str) else [])
            client.history[-1]["text"] = client.history[-1]["text"].replace("*", "")
        assert len(await threads(served)) == 1

    return talk


async def test_an_equal_answer_that_follows_the_clients_own_tool(talk):
    await talk(("yes", "OK"))
    await talk(("yes", "OK"), shows=True)
    await talk(("3", "c"))


async def test_a_window_that_ends_like_an_earlier_part(talk):
    await talk(("1", "a"), ("yes", "OK"), ("3", "c"), ("yes", "OK"), ("5", "e"), window=5)


@pytest.mark.parametrize("window", [3, 4, 5])
async def test_a_window_of_reformatted_answers(talk, window):
    await talk(*[(str(n), f"It is **{n}**.") for n in range(5)], window=window)


@pytest.mark.parametrize("window", [2, 3])
async def test_a_window_of_turns_that_failed(talk, window):
    await talk(("1", "a"), ("2", DOWN), ("3", DOWN), ("4", DOWN), ("5", "e"), window=window)


@pytest.mark.parametrize("reply", [DOWN, "It is **so**."], ids=["failed", "reformatted"])
async def test_a_result_of_the_clients_own_tool_that_got_no_answer_we_know(talk, reply):
    await talk(("1", reply), shows=True)
    await talk(("2", "b"))


async def test_a_window_that_starts_with_an_answer(talk):
    await talk(("yes", "OK"), ("2", "b"), ("yes", "OK"), ("4", "d"), window=4)


async def test_a_failed_question_does_not_replace_an_older_one(talk):
    await talk(("1", DOWN), ("2", "b"))
    await talk(("3", DOWN), says="Looking.")
    await talk(("4", "d"), ("5", "e"), window=4)
