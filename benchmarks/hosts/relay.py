"""The floor for aiohttp, msgspec and uvloop: a tool loop with no threads, limits or replay."""

import os
from collections.abc import AsyncIterator
from typing import Any

import aiohttp
import msgspec
import uvloop
from aiohttp import web
from weather import INSTRUCTIONS, MODEL, get_weather

URL = f"{os.environ['DATABRICKS_HOST']}/serving-endpoints/{MODEL}/invocations"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": get_weather.__doc__, "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SESSION = web.AppKey("session", aiohttp.ClientSession)

Json = dict[str, Any]


class Delta(msgspec.Struct, gc=False):
    content: str = ""
    tool_calls: tuple[Json, ...] = ()


class Choice(msgspec.Struct, gc=False):
    delta: Delta


class Chunk(msgspec.Struct, gc=False):
    choices: tuple[Choice, ...]


decode, encode = msgspec.json.Decoder(Chunk).decode, msgspec.json.encode


def event(kind: str, **fields: str) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields}))


async def step(
    session: aiohttp.ClientSession, history: list[Json], out: web.StreamResponse
) -> list[Json]:
    """Relay one model call, a network read at a time, and return its tool calls."""
    calls: dict[int, Json] = {}
    rest, body = b"", encode({"messages": history, "tools": TOOLS, "stream": True})
    async with session.post(URL, data=body, raise_for_status=True) as reply:
        async for data in reply.content.iter_any():
            *frames, rest = (rest + data).split(b"\n\n")
            deltas = [
                c.delta for f in frames if f != b"data: [DONE]" for c in decode(f[6:]).choices
            ]
            for piece in (piece for delta in deltas for piece in delta.tool_calls):
                if (call := calls.setdefault(piece["index"], piece)) is not piece:
                    call["function"]["arguments"] += piece["function"]["arguments"]
            if text := "".join(delta.content for delta in deltas):
                await out.write(event("response.output_text.delta", delta=text))
    return list(calls.values())


async def chat(request: web.Request) -> web.StreamResponse:
    message = msgspec.json.decode(await request.read())["message"]
    history = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": message}]
    out = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await out.prepare(request)
    while calls := await step(request.app[SESSION], history, out):
        history.append({"role": "assistant", "tool_calls": calls})
        for call in calls:
            result = await get_weather(**msgspec.json.decode(call["function"]["arguments"]))
            history.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            await out.write(event("function_call_output", output=result))
    await out.write_eof(event("response.completed"))
    return out


async def model_session(app: web.Application) -> AsyncIterator[None]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as app[SESSION]:
        yield


app = web.Application()
app.cleanup_ctx.append(model_session)
app.router.add_post("/api/agents/chat", chat)
port = int(os.environ["DATABRICKS_APP_PORT"])
web.run_app(app, host="127.0.0.1", port=port, access_log=None, loop=uvloop.new_event_loop())
