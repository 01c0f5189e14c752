"""A scripted model server: `python -m benchmarks.model PORT`.

The user's message is the script, so one server plays every load and keeps no state. It refuses
a request that lacks the prompt, the tool or a tool's result: no host can win by skipping work.
"""

import asyncio
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import cycle, islice
from typing import Any

import msgspec
import uvloop
from aiohttp import web

INSTRUCTIONS = "You report the weather. Look it up with your tool, then answer briefly."
TOOL = "get_weather"
PIECE_CHARS = 50_000
WORDS = (" The", " morning", " stays", " dry", ",", " with", " light", " wind", " and", " sun", ".")


class Script(msgspec.Struct, frozen=True, omit_defaults=True):
    """One turn: a step of `calls` tool calls, if any, then `tokens` tokens `gap_ms` apart."""

    tokens: int
    gap_ms: int = 0
    calls: int = 0
    turn: int = 0
    tool: str = TOOL
    arguments: str = ""  # for a tool other than TOOL, whose result only has to be no error
    may_fail: bool = False  # and not even that
    filler: str = ""  # `…` in `arguments` stands for `fillers` of it, with each `#` counting up
    fillers: int = 0
    ending: str = ""  # the answer goes on with `endings` of it
    endings: int = 0
    refuses: str = ""  # a request whose messages have this text is invalid

    @property
    def whole_arguments(self) -> str:
        filling = (self.filler.replace("#", str(number)) for number in range(self.fillers))
        return self.arguments.replace("…", "".join(filling))

    @property
    def message(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def opening(self) -> str:
        """The first token names its turn, so an answer sent to the wrong client is caught."""
        return f"#{self.turn}"

    @property
    def answer(self) -> str:
        return self.opening + "".join(words(self.tokens - 1)) + self.ending * self.endings


class Message(msgspec.Struct):
    role: str
    content: Any = None


class Completion(msgspec.Struct):
    messages: list[Message]
    tools: msgspec.Raw = msgspec.Raw()


def words(count: int) -> Iterator[str]:
    return islice(cycle(WORDS), count)


def chunk(choices: list[dict[str, Any]], **extra: Any) -> bytes:
    payload = {
        "id": "chatcmpl-5f0c1d9e-7b3a-4c62-9e84-2a6d0b17c3f5",
        "object": "chat.completion.chunk",
        "created": 1767225600,
        "model": "databricks-scripted",
        "choices": choices,
        **extra,
    }
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def delta(finish_reason: str | None = None, **fields: Any) -> bytes:
    return chunk([{"index": 0, "delta": fields, "finish_reason": finish_reason}])


@cache
def word_chunk(word: str) -> bytes:
    return delta(content=word)


def call_chunks(script: Script) -> Iterator[bytes]:
    text = script.whole_arguments
    given = [text[start : start + PIECE_CHARS] for start in range(0, len(text), PIECE_CHARS)]
    for index in range(script.calls):
        call = {"index": index, "id": f"call_{script.turn}_{index}", "type": "function"}
        function = {"name": script.tool, "arguments": ""}
        yield delta(role="assistant", tool_calls=[{**call, "function": function}])
        for piece in given or ['{"city":', f' "City {index}"', "}"]:
            yield delta(tool_calls=[{"index": index, "function": {"arguments": piece}}])


def text_chunks(script: Script) -> Iterator[bytes]:
    yield delta(role="assistant", content=script.opening)
    yield from map(word_chunk, words(script.tokens - 1))
    for start in range(0, script.endings, 100):
        yield word_chunk(script.ending * min(100, script.endings - start))


def read_turn(body: Completion) -> tuple[Script, bool]:
    """The newest user message's script, and whether its tool calls are still to be made."""
    if INSTRUCTIONS not in str(body.messages[0].content) or TOOL.encode() not in bytes(body.tools):
        raise web.HTTPBadRequest(text=f"Send the benchmark's instructions and the tool {TOOL}.")
    asked = max(index for index, message in enumerate(body.messages) if message.role == "user")
    said = body.messages[asked].content  # after a notice, if the host has left earlier turns out
    script = msgspec.json.decode(said.rpartition("\n")[2], type=Script)
    if script.refuses and any(script.refuses in str(m.content) for m in body.messages[:asked]):
        raise web.HTTPBadRequest(text="Bad history.")
    results = [message.content for message in body.messages[asked:] if message.role == "tool"]
    expected = [f"Sunny in City {index}" for index in range(script.calls)]
    if script.arguments:
        expected = [r for r in results if script.may_fail or not r.startswith('{"error"')]
    if results and sorted(results) != sorted(expected):
        raise web.HTTPBadRequest(text=f"Expected the tool results {expected}, got {results}.")
    return script, len(results) < script.calls


async def complete(request: web.Request) -> web.StreamResponse:
    script, calling = read_turn(msgspec.json.decode(await request.read(), type=Completion))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    # Unpaced tokens leave together, each still its own HTTP chunk. If they dribbled out, a host's
    # cost would depend on how its reads happened to race this process's writes.
    connection = request.get_extra_info("socket")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, not script.gap_ms)
    await response.prepare(request)
    started = time.monotonic()
    for sent, piece in enumerate(call_chunks(script) if calling else text_chunks(script)):
        if script.gap_ms and sent:
            await asyncio.sleep(started + sent * script.gap_ms / 1000 - time.monotonic())
        await response.write(piece)
    usage = {"prompt_tokens": 90, "completion_tokens": sent + 1, "total_tokens": sent + 91}
    await response.write(delta("tool_calls" if calling else "stop"))
    await response.write(chunk([], usage=usage))
    await response.write_eof(b"data: [DONE]\n\n")
    with suppress(OSError):  # The host may have hung up.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, False)
    return response


async def workspace_config(request: web.Request) -> web.Response:
    return web.json_response({"oidc_endpoint": f"{request.url.origin()}/oidc", "workspace_id": "1"})


async def current_user(request: web.Request) -> web.Response:
    return web.json_response({"id": "1", "userName": "app"}, headers={"X-Databricks-Org-Id": "1"})


async def genie_poll(request: web.Request) -> web.Response:
    rows = request.match_info["rows"]
    attachments = [{"attachment_id": rows, "query": {"query": "select 1"}}]
    return web.json_response(
        {"message_id": rows, "status": "COMPLETED", "attachments": attachments}
    )


@cache
def statement(rows: int, columns: int) -> bytes:
    schema = {"columns": [{"name": f"c{n}", "type_name": "DOUBLE"} for n in range(columns)]}
    result = {"data_array": [["12.5"] * columns] * rows}
    ended = {"statement_id": "s", "status": {"state": "SUCCEEDED"}}
    return msgspec.json.encode(ended | {"manifest": {"schema": schema}, "result": result})


async def genie_result(request: web.Request) -> web.Response:
    rows = statement(int(request.match_info["rows"]), 10)
    return web.Response(body=b'{"statement_response": %b}' % rows)


async def genie_start(request: web.Request) -> web.Response:
    """The question is a number of rows, which then serves as each id."""
    rows = (await request.json())["content"]
    return web.json_response({"conversation_id": rows, "message_id": rows})


async def warehouse_result(request: web.Request) -> web.Response:
    """`select 20` gives 1,000 rows of 20 columns."""
    return web.Response(body=statement(1000, int((await request.json())["statement"].split()[1])))


async def mlflow(request: web.Request) -> web.Response:
    await request.read()
    tags = {"mlflow.trace.spansLocation": "TRACKING_STORE"}
    return web.json_response({"experiment": {}, "trace": {"trace_info": {"tags": tags}}})


def main(port: int) -> None:
    app = web.Application(client_max_size=64 * 2**20)
    app.router.add_post("/serving-endpoints/{name}/invocations", complete)
    app.router.add_post("/v1/chat/completions", complete)
    app.router.add_get("/.well-known/databricks-config", workspace_config)
    app.router.add_get("/api/2.0/preview/scim/v2/Me", current_user)
    space = "/api/2.0/genie/spaces/sales"
    message = space + "/conversations/{rows}/messages/{message}"
    app.router.add_post(f"{space}/start-conversation", genie_start)
    app.router.add_get(message, genie_poll)
    app.router.add_get(message + "/attachments/{attachment}/query-result", genie_result)
    app.router.add_post("/api/2.0/sql/statements", warehouse_result)
    app.router.add_route("*", "/mlflow/{path:.*}", mlflow)
    loop = uvloop.new_event_loop()
    web.run_app(app, host="127.0.0.1", port=port, backlog=4096, access_log=None, loop=loop)


if __name__ == "__main__":
    main(int(sys.argv[1]))
