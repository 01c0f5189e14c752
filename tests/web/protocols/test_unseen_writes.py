"""Whatever a client does after a turn that wrote and gave no answer, the model sees the write.

Each seed is one client's conversation. SEEDS=200 runs more of them.
"""

import asyncio
import os
import random
from itertools import count

import pytest

from appkit import Hooks, ModelError, create_agent, tool
from appkit.testing import call
from tests.support.protocols import frames, heard, pick

DOWN = ModelError("Overloaded.")
SHOW = {"name": "show", "parameters": {"type": "object"}}
NAMED = "ai-sdk", "ag-ui", "responses", "completions"  # these name a conversation
UNNAMED = "previous", "responses by calls", "completions by calls"


@tool
async def mail(n: int) -> str:
    return f"Sent {n}"


@tool(effect="read")
async def look() -> str:
    return "Rain"


class Tokens(Hooks):
    async def on_message(self, ctx, text):
        return text.replace("Ann", os.urandom(4).hex())


class Client:
    """Its history has a dict for each message, with `role` and `text`, and `id` or `call`."""

    def __init__(self, http, url, style, keeps_ids=True):
        self.http, self.url, self.style, self.keeps_ids = http, url, style, keeps_ids
        self.history, self._ids = [], count()

    def add(self, role, text, **more):
        self.history.append({"role": role, "text": text, "id": f"m{next(self._ids)}", **more})

    async def send(self):
        """Returns whether an answer came. One that is not whole stays out of the history."""
        path, body = self._request()
        async with self.http.post(self.url / "api/agents" / path, json=body) as response:
            assert response.status in (200, 500), await response.text()
            if response.content_type == "application/json":
                answer = response.ok and self._whole(await response.json())
            else:
                answer = self._streamed([event async for event in frames(response)])
        if answer:
            self.history.append({"role": "assistant", **answer})
        return bool(answer)

    def _whole(self, reply):
        if "choices" in reply:
            message = reply["choices"][0]["message"]
            made = next((each["id"] for each in message.get("tool_calls") or ()), None)
            return {"text": message["content"] or "", "id": "", "call": made}
        [item] = reply["output"]
        text = item["content"][0]["text"] if "content" in item else ""
        return {"text": text, "id": item["id"], "call": item.get("call_id"), "of": reply["id"]}

    def _streamed(self, events):
        if any(event["type"] in ("error", "RUN_ERROR") for event in events):
            return None
        deltas = pick(events, "text-delta", "delta") + pick(events, "TEXT_MESSAGE_CONTENT", "delta")
        shown = [e for e in events if "show" in (e.get("toolName"), e.get("toolCallName"))]
        named = [*pick(events, "TEXT_MESSAGE_START", "messageId")]
        named += [event["parentMessageId"] for event in shown if "parentMessageId" in event]
        id = named[-1] if named else events[0]["messageMetadata"]["responseId"]
        return {"text": "".join(deltas), "id": id, "call": shown and shown[0]["toolCallId"]}

    def _request(self):
        sent, style = self.history, self.style
        if style == "ai-sdk":
            messages = [self._for_ai_sdk(m) for m in sent if m["role"] != "tool"]
            return style, {"id": "c", "messages": messages, "tools": {"show": {}}}
        if style == "ag-ui":
            messages = [self._plain(m, "toolCalls", "toolCallId") | self._id(m) for m in sent]
            return style, {"threadId": "c", "runId": "r", "messages": messages, "tools": [SHOW]}
        body = {"tools": [SHOW]} | ({"context": {"conversation_id": "c"}} if style in NAMED else {})
        if style.startswith("completions"):
            messages = [self._plain(m, "tool_calls", "tool_call_id") for m in sent]
            return "chat/completions", body | {"messages": messages}
        if style == "previous" and (answers := [at for at, m in enumerate(sent) if "of" in m]):
            body["previous_response_id"], sent = sent[answers[-1]]["of"], sent[answers[-1] + 1 :]
        return "responses", body | {"input": [*map(self._item, sent)]}

    def _id(self, message):
        return {"id": message["id"]} if self.keeps_ids else {}

    def _plain(self, message, calls, call_id):
        plain, made = {"role": message["role"], "content": message["text"]}, message.get("call")
        if message["role"] == "tool":
            return plain | {call_id: made}
        function = {"name": "show", "arguments": "{}"}
        return plain | ({calls: [{"id": made, "function": function}]} if made else {})

    def _item(self, message):
        if message["role"] == "tool":
            return {"type": "function_call_output", "call_id": message["call"], "output": "Shown"}
        if made := message.get("call"):
            return {"type": "function_call", "call_id": made, "name": "show", "arguments": "{}"}
        return {"role": message["role"], "content": message["text"], **self._id(message)}

    def _for_ai_sdk(self, message):
        part = {"type": "text", "text": message["text"]}
        if made := message.get("call"):
            part = {"type": "tool-show", "toolCallId": made, "state": "output-available"}
            part["output"] = "Shown"
        return {"role": message["role"], "parts": [part], **self._id(message)}


def results(model, request=-1):
    return [text for text in heard(model, request) if text.startswith("Sent")]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 8))))
@pytest.mark.parametrize("style", [*NAMED, *UNNAMED])
async def test_the_model_sees_each_write_once(serve, http, model, style, seed):
    rng = random.Random(f"{style} {seed}")
    agent = create_agent(instructions="", model=model, tools=[mail], hooks=[Tokens()] * (seed % 2))
    client = Client(http, (await serve(agent)).url, style, keeps_ids=seed % 4 < 2)
    history, unseen, done = client.history, [], []

    def ask(n):
        client.add("user", rng.choice([f"Mail Ann {n}", f"Question {n}", "Go on"]))

    def last(role):
        return max(at for at, message in enumerate(history) if message["role"] == role)

    async def turn(*replies):
        first = len(model.requests)
        model.replies += replies
        is_answered = await client.send()
        seen = results(model, first)
        assert {*unseen} <= {*seen} and len(seen) == len({*seen}), (done, heard(model, first))
        assert [m for m in model.requests[first].messages if m.content][-1].role != "assistant"
        if is_answered and history[-1]["call"]:
            client.add("tool", "Shown", call=history[-1]["call"])
        return is_answered

    ask(0)
    is_answered = style in UNNAMED and await turn(call("show"))  # its id is the only link
    for n in range(1, 12):
        if rng.random() < 0.5:
            is_answered = await turn(call("mail", n=n), rng.choice([DOWN, ["Hal", DOWN]]))
            unseen.append(f"Sent {n}")
        else:
            is_answered = await turn(rng.choice([f"Answer {n}", "OK", call("show"), DOWN]))
        ends_with_question = history[-1]["role"] == "user"
        options = ["goes on"] if is_answered else ["goes on", "repeats", "own answer"]
        options += ["goes on", "drops it", "edits it"] * ends_with_question
        if is_answered and not history[-1]["call"]:
            # These two would cut the only link of a client that names no conversation.
            options += ["regenerates"] + ["goes back", "edits an earlier one"] * (style in NAMED)
        elif is_answered:
            options = ["repeats"]
        done.append(then := rng.choice(options))
        match then:
            case "own answer":
                client.add("assistant", "Something went wrong.")
            case "drops it" | "regenerates":
                history.pop()
            case "edits it":
                history[-1]["text"] += " please"
            case "goes back":
                del history[rng.choice([n for n, m in enumerate(history) if m["role"] == "user"]) :]
                if not history:  # a first message with no id cannot be taken back
                    client.add("assistant", "Welcome")
            case "edits an earlier one":
                history[last("user")]["text"] += " today"
        if then not in ("repeats", "regenerates", "edits it"):
            ask(n)
    await turn("Bye")


@pytest.fixture
async def client(serve, http, model):
    url = (await serve(create_agent(instructions="", model=model, tools=[mail, look]))).url
    return lambda style, **options: Client(http, url, style, **options)


@pytest.mark.parametrize("style", [*NAMED, *UNNAMED])
@pytest.mark.parametrize("then", ["repeats the result", "answers by itself"])
async def test_after_a_result_of_the_clients_own_tool(client, model, style, then):
    model.replies += call("show"), call("mail", n=1), DOWN, "Done"
    (ann := client(style)).add("user", "Go")
    await ann.send()
    ann.add("tool", "Shown", call=ann.history[-1]["call"])
    await ann.send()

    added = ["Error", "Well?"] if then == "answers by itself" else []
    for role, text in zip(["assistant", "user"], added, strict=False):
        ann.add(role, text)
    await ann.send()

    assert [text for text in heard(model) if text] == ["Go", "Shown", "Sent 1", *added]


@pytest.mark.parametrize("style", NAMED)
@pytest.mark.parametrize("keeps_ids", [False, True])
async def test_an_errors_text_comes_after_the_write(client, model, style, keeps_ids):
    model.replies += call("mail", n=1), DOWN, "Done"
    (ann := client(style, keeps_ids=keeps_ids)).add("user", "Go")
    await ann.send()

    ann.add("assistant", "Error")
    ann.add("user", "Well?")
    await ann.send()

    assert [text for text in heard(model) if text] == ["Go", "Sent 1", "Error", "Well?"]


@pytest.mark.parametrize("style", ["ai-sdk", "ag-ui"])
async def test_going_back_to_an_answer_whose_regeneration_wrote(client, model, style):
    model.replies += "a", call("mail", n=1), DOWN, "b"
    (ann := client(style)).add("user", "1")
    await ann.send()
    old = ann.history.pop()
    await ann.send()

    ann.history.append(old)
    ann.add("user", "2")
    await ann.send()

    assert [text for text in heard(model) if text] == ["1", "a", "1", "Sent 1", "2"]


async def test_a_turn_that_only_read_is_left_behind_even_as_a_copy(client, model):
    model.replies += "a", call("look"), DOWN, "c", "d", "e"
    ann = client("ai-sdk")
    for text in "123":
        ann.add("user", text)
        await ann.send()
    ann.history.pop()
    await ann.send()

    del ann.history[2:]
    ann.add("user", "4")
    await ann.send()

    assert heard(model) == ["1", "a", "4"]


async def test_a_branch_ends_a_run_and_takes_its_write(client, model):
    reached = asyncio.Event()
    model.replies += "a", "b", call("mail", n=1), lambda _: reached.set() or asyncio.Event(), "c"
    ann = client("ag-ui")
    for text in "12":
        ann.add("user", text)
        await ann.send()
    (tab := client("ag-ui")).history = [*ann.history, {"role": "user", "text": "3", "id": "x"}]
    leaving = asyncio.create_task(tab.send())
    await reached.wait()
    leaving.cancel()

    ann.history.pop()
    await ann.send()

    assert [text for text in heard(model) if text] == ["1", "a", "3", "Sent 1", "2"]


async def test_many_branches_from_one_response_at_once(client, model, http):
    model.replies += ["OK"] * 6
    url = client("previous").url / "responses"

    async def ask(**body):
        return await (await http.post(url, json={"input": "Go", **body})).json()

    first = (await ask())["id"]
    await ask(previous_response_id=first)
    replies = await asyncio.gather(*(ask(previous_response_id=first) for _ in range(4)))

    assert len({reply["thread_id"] for reply in replies}) == 4
