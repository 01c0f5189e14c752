"""A change to an earlier message reaches the model, and a client's own habits are no change."""

import os
import re
import threading

import pytest

from appkit import Hooks, Refused, create_agent, tool
from appkit.testing import call
from appkit.web.protocols import comparing
from tests.support.chats import threads
from tests.support.protocols import AiSdk, data_url, heard, pick
from tests.web.protocols.test_conversations import Talk

NUMBER = re.compile(r"\d{6,}")
ANSWER = "## Plan\n\n1. Pay **100** euros [1] to [Ann](https://example.com).\n2. Do not wait & go."


@tool(effect="read")
async def look() -> str:
    return "Rain"


class Rewrite(Hooks):
    """Puts a token in the place of each long number."""

    def __init__(self, kind="mask"):
        self.kind, self.seen = kind, []

    async def on_message(self, ctx, text):
        self.seen.append(text)
        if "bomb" in text:
            raise Refused("No.")
        if self.kind == "stamp":  # it gives the same twice in a row, but not for long
            return f"[10:{len(self.seen) // 3:02}] {NUMBER.sub('#', text)}"
        tokens = {
            "mask": lambda found: f"#{found[0][-1]}",
            "random": lambda found: os.urandom(4).hex(),
            "by thread": lambda found: f"#{ctx.thread_id[-2:]}",
        }
        return NUMBER.sub(tokens[self.kind], text)


def said(model):
    return [text for text in heard(model) if text]


def change(talk, at, text):
    old = talk.history[at]
    talk.history[at] = talk.message(old["role"], text, old.get("id"))


@pytest.fixture(params=["ai-sdk", "ag-ui", "completions"])
def start(request, serve, http, model):
    async def start(*hooks):
        client = await serve(create_agent(instructions="", model=model, tools=[look], hooks=hooks))
        return Talk(http, client.url, request.param), client.as_user("ann")

    return start


class TestUnderAHook:
    @pytest.mark.parametrize("kind", ["mask", "random", "by thread", "stamp"])
    async def test_only_an_edit_branches_and_it_is_screened(self, start, model, kind):
        talk, ann = await start(Rewrite(kind))
        model.replies += "a", call("look"), *"bcdef"
        for text in "I am 1111111", "Pay 7654321 today", "3":
            await talk.say(text)
        assert len(await threads(ann)) == 1

        change(talk, 2, "Pay 7654321 tomorrow")
        for text in "456":
            await talk.say(text)

        assert said(model)[2].endswith("tomorrow") and said(model)[3:5] == ["Rain", "b"]
        stored = [m["content"] for thread in await threads(ann) for m in thread["messages"]]
        assert not any("7654321" in text or "1111111" in text for text in stored + heard(model))
        assert len(await threads(ann)) == 2

    async def test_an_edit_of_only_the_part_that_it_rewrites(self, start, model):
        talk, _ = await start(Rewrite())
        model.replies += "ab"
        await talk.say("Pay 7654321")

        change(talk, 0, "Pay 7654329")
        await talk.say("2")

        assert said(model) == ["Pay #9", "a", "2"]

    async def test_a_changed_answer_is_screened_too(self, start, model):
        talk, ann = await start(Rewrite())
        model.replies += "abc"
        await talk.say("1")

        change(talk, 1, "It is 7654321")
        await talk.say("2")
        await talk.say("3")

        assert (said(model), len(await threads(ann))) == (["1", "It is #1", "2", "b", "3"], 2)

    async def test_an_edit_can_be_refused(self, start, model):
        talk, ann = await start(Rewrite())
        model.replies += "a"
        await talk.say("1")

        change(talk, 0, "A bomb")
        with pytest.raises(AssertionError, match=r"No\."):
            await talk.say("2")

        assert (len(model.requests), len(await threads(ann))) == (1, 1)

    async def test_it_does_not_get_a_text_with_every_turn(self, start, model):
        talk, _ = await start(hook := Rewrite())
        model.replies += "abcd"

        for text in "I am 1111111", "2", "3", "4":
            await talk.say(text)

        assert hook.seen == ["I am 1111111", "I am 1111111", "2", "3", "4"]


async def test_another_agent_does_not_undo_a_redaction(serve, http, model):
    model.replies += "ab"
    agents = {"strict": [Rewrite()], "agent": []}
    agents = {k: create_agent(instructions="", model=model, hooks=v) for k, v in agents.items()}
    url = (await serve(agents)).url / "responses"
    sent = [{"content": "I am 1111111"}, {"role": "assistant", "content": "a"}, {"content": "2"}]

    await http.post(url, json={"input": sent[:1], "conversation": "c", "model": "strict"})
    await http.post(url, json={"input": sent, "conversation": "c", "model": "agent"})

    assert heard(model) == ["I am #1", "a", "2"]


class TestAnAnswer:
    @pytest.mark.parametrize("at", [1, 3], ids=["earlier", "last"])
    @pytest.mark.parametrize(
        "edit", [("100", "10"), ("not ", ""), ("go.", "go. Or stay."), (ANSWER, "No")]
    )
    async def test_a_change_reaches_the_model_and_the_steps_stay(self, start, model, at, edit):
        talk, ann = await start()
        model.replies += [call("look"), ANSWER] * 2 + ["c", "d"]
        await talk.say("1")
        await talk.say("2")

        change(talk, at, new := ANSWER.replace(*edit))
        await talk.say("3")
        await talk.say("4")

        first, second = (new, ANSWER) if at == 1 else (ANSWER, new)
        assert said(model) == ["1", "Rain", first, "2", "Rain", second, "3", "c", "4"]
        assert len(await threads(ann)) == 2

    @pytest.mark.parametrize(
        ("old", "new"),
        [
            ("Never pay Ann.", "pay Ann."),
            ("不可以删除。", "可以删除。"),
            ("Pay Ann if she asks. Bye.", "Pay Ann. Bye."),
            ("Pay Ann if she asks.", "Pay Ann."),
            ("It is -5.", "It is 5."),
            ("1.5 kg", "5 kg"),
            ("Use x > 5", "Use x < 5"),
            ("Pay $100", "Pay €100"),
            ("Tests: ❌", "Tests: ✅"),
            ("कल", "कुल"),
        ],
    )
    async def test_a_small_change_counts(self, start, model, old, new):
        talk, _ = await start()
        model.replies += old, "b"
        await talk.say("1")

        change(talk, 1, new)
        await talk.say("2")

        assert said(model) == ["1", new, "2"]

    async def test_a_long_one_is_searched_off_the_loop(self, start, model, monkeypatch):
        talk, _ = await start(Rewrite())
        model.replies += "It is so. " * 10_000, "b"
        await talk.say("1")
        plain, used = comparing._sentences, set()
        spy = lambda text: used.add(threading.current_thread()) or plain(text)  # noqa: E731
        monkeypatch.setattr(comparing, "_sentences", spy)

        change(talk, 1, "It is 7654321")
        await talk.say("2")

        assert used and threading.current_thread() not in used

    @pytest.mark.parametrize(
        "kept",
        [
            f"Looking.{ANSWER}",
            " ".join(ANSWER.split()),
            ANSWER[:24],
            "Do not wait & go.",
            "Do not wait…",
            "Plan\n1. Pay 100\neuros to Ann. 2. Do\nnot...",
            "Plan\nPay 100 euros to Ann.\nDo not wait & go.",
            "<h2>Plan</h2>\n<li>Pay <b>100</b> euros to Ann.</li><li>Do not wait &amp; go.</li>",
        ],
    )
    async def test_one_that_is_reformatted_or_cut_is_no_change(self, start, model, kept):
        talk, ann = await start()
        model.replies += ["Looking.", call("look")], ANSWER, "b", "c"
        await talk.say("1")

        change(talk, 1, kept)
        await talk.say("2")
        await talk.say("3")

        assert said(model) == ["1", "Looking.", "Rain", ANSWER, "2", "b", "3"]
        assert len(await threads(ann)) == 1


class TestAHistory:
    @pytest.fixture
    async def talk(self, start, model):
        talk, _ = await start()
        model.replies += "abcde"
        for text in "1234":
            await talk.say(text)
        return talk

    async def test_an_edit_before_a_gap(self, talk, model):
        change(talk, 0, "One")
        del talk.history[2:4]
        await talk.say("5")

        assert said(model) == ["One", *"a2b3c4d5"]

    async def test_a_question_and_its_answer_both_changed(self, talk, model):
        change(talk, 2, "Two")
        change(talk, 3, "Bee")
        await talk.say("5")

        assert said(model) == ["1", "a", "Two", "Bee", *"3c4d5"]

    async def test_an_exchange_that_is_put_in(self, talk, model):
        talk.history[2:2] = talk.message("user", "X", "x"), talk.message("assistant", "Y", "y")
        await talk.say("5")

        assert said(model) == [*"1aXY2b3c4d5"]


async def test_what_has_no_counterpart_gets_a_notice(serve, http, model):
    model.replies += "abcd"
    url = (await serve(create_agent(instructions="", model=model))).url / "responses"
    for text in "123":
        await http.post(url, json={"input": text, "conversation": "c"})
    sent = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate("XY3c4")]

    reply = await (await http.post(url, json={"input": sent, "conversation": "c"})).json()

    assert heard(model) == [*"1a2b3c4"] and "could not be matched" in reply["notices"][0]


class TestAFile:
    @pytest.fixture
    async def send(self, serve, http, model):
        """Sends one more question, with these files in the first. Gives the number of threads."""
        client = await serve(create_agent(instructions="", model=model))
        ui, later = AiSdk(http, client.url), []

        def message(role, text, id):
            return {"role": role, "id": id, "parts": [{"type": "text", "text": text}]}

        async def send(*urls):
            model.replies.append("OK")
            first = message("user", "Read it", "first")
            first["parts"] += [{"type": "file", "url": url, "filename": "a.txt"} for url in urls]
            reply = await ui.ask(chat="c", messages=[first, *later])
            later.append(message("assistant", reply.text, reply.events[0]["messageId"]))
            later.append(message("user", "And?", f"m{len(later)}"))
            send.notices = pick(reply.events, "data-notice", "data")
            return len(await threads(client.as_user("ann")))

        return send

    @pytest.mark.parametrize("size", [1, 300_000], ids=["small", "spooled"])
    async def test_other_bytes_reach_the_model(self, send, model, size):
        old, new = (data_url(text * size, "text/plain") for text in (b"Pay 100 ", b"Pay 900 "))

        assert [await send(url) for url in (old, old, new, new)] == [1, 1, 2, 2]
        assert "Pay 900" in heard(model)[0] and "Pay 100" not in heard(model)[0]

    async def test_one_that_is_added(self, send, model):
        assert [await send(), await send(data_url(b"Pay 900", "text/plain"))] == [1, 2]
        assert "Pay 900" in heard(model)[0]

    @pytest.mark.parametrize("urls", [[], ["https://example.com/a.txt"]])
    async def test_one_that_the_client_no_longer_sends_stays(self, send, model, urls):
        assert [await send(data_url(b"Pay 100", "text/plain")), await send(*urls)] == [1, 1]
        assert "Pay 100" in heard(model)[0]

    async def test_one_that_is_swapped_for_one_that_is_gone(self, send, model):
        await send(data_url(b"Pay 100", "text/plain"))

        assert await send("/api/agents/files/gone") == 2 and "no longer" in send.notices[0]["text"]
        assert await send("/api/agents/files/gone") == 2 and "no longer" in heard(model)[0]


async def test_an_edit_at_the_start_of_a_long_history(start, model):
    talk, ann = await start(Rewrite())
    model.replies += "ab"
    for n in range(4000):
        talk.history.append(talk.message("user", f"Pay 765432{n}", f"q{n}"))
        talk.history.append(talk.message("assistant", "OK", f"a{n}"))
    await talk.say("1")

    change(talk, 0, "Keep 7654321")
    await talk.say("2")

    assert (said(model)[:3], len(said(model))) == (["Keep #1", "OK", "Pay #1"], 8003)
    assert len((await ann.request("GET", "threads"))["threads"]) == 2
