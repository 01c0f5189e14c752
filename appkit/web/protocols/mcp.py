"""MCP over HTTP, with no sessions. Each agent is a tool, and each call a turn that stores nothing.

It speaks the versions that open with `initialize`, and the one of 2026, in which each request
stands alone. The `mcp` package's server is not used: it needs ASGI, and is slow to import.
"""

import base64
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import msgspec
from aiohttp import web
from msgspec import UNSET, Struct, UnsetType, field

from appkit.concurrency.blocking import in_thread
from appkit.core.events import Event, ToolCalled
from appkit.core.files import IMAGES
from appkit.core.messages import Disposition, FileRef
from appkit.core.text import shorten
from appkit.errors import AppKitError, available
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.answer import Answer, tool_problems
from appkit.runtime.runs import RunReader
from appkit.web.bodies import check_text, decode_body, read_body, with_exact_inputs
from appkit.web.context import agents_of
from appkit.web.files import attachment, url_of
from appkit.web.identity import get_caller
from appkit.web.protocols.client_messages import ClientMessage
from appkit.web.protocols.large_bodies import Spool
from appkit.web.protocols.submission import Submission, submit
from appkit.web.replies import Problem, json_reply
from appkit.web.sse import CUT_OFF, Payload, data_frames, send

routes = web.RouteTableDef()

WITH_HANDSHAKE = "2025-03-26", "2025-06-18", "2025-11-25"
STATELESS = "2026-07-28"
MAX_INLINE_BYTES = 600 << 10  # of the images in a result. Clients take events of up to 1 MiB
MAX_ERROR_CHARS = 1000  # of each failed call, for the same reason
TRIMMED = "Parts of the agent's earlier steps were left out, to fit its model's window."

_INVALID_REQUEST, _NO_METHOD, _INVALID_PARAMS, _INTERNAL = -32600, -32601, -32602, -32603
_HEADER_MISMATCH, _UNKNOWN_VERSION = -32020, -32022
_CAPABILITIES: Payload = {"tools": {}}
_UNCACHED: Payload = {"cacheScope": "private", "ttlMs": 0}  # agents differ by user and by reload
# A calling model knows no dispositions, so it is told in words.
_FATES: dict[Disposition, str] = {"ok": "ran", "unknown": "may or may not have taken effect"}
_ARGUMENTS = {
    "type": "object",
    "properties": {
        "input": {"type": "string", "description": "The whole task. The agent knows nothing else."},
        "inputs": {"type": "object", "description": "Named values, if the agent asks for any."},
    },
    "required": ["input"],
}


class _Meta(Struct):
    progress_token: str | int | None = field(default=None, name="progressToken")
    version: str | None = field(default=None, name="io.modelcontextprotocol/protocolVersion")


class _Params(Struct):
    name: str = ""
    arguments: msgspec.Raw = msgspec.Raw(b"{}")  # as they were written, for `with_exact_inputs`
    version: str = field(default="", name="protocolVersion")
    meta: _Meta = field(default_factory=_Meta, name="_meta")


class _Arguments(Struct):
    input: str
    inputs: dict[str, Any] | None = None


class Rpc(Struct):
    jsonrpc: Literal["2.0"]
    method: str
    id: str | int | UnsetType = UNSET
    params: _Params = field(default_factory=_Params)

    def result(self, result: Payload) -> Payload:
        kind = {"resultType": "complete"} if self.params.meta.version else {}
        return {"jsonrpc": "2.0", "id": self.id, "result": result | kind}

    def error(self, code: int, text: str, status: int = 200, **more: object) -> web.Response:
        error = {"code": code, "message": text, **more}
        return json_reply({"jsonrpc": "2.0", "id": self.id, "error": error}, status)


@routes.post("/mcp")
@routes.post("/api/agents/mcp")
async def serve(request: web.Request) -> web.StreamResponse:
    rpc = await read_body(request, Rpc)
    if rpc.id is UNSET:  # a notification. A call is cancelled by closing its connection
        return web.Response(status=202)
    if refusal := _check_version(request, rpc):
        return refusal
    is_stateless = rpc.params.meta.version is not None
    match rpc.method:
        case "initialize" if not is_stateless:
            wanted = rpc.params.version
            agreed = wanted if wanted in WITH_HANDSHAKE else WITH_HANDSHAKE[-1]
            about = {"capabilities": _CAPABILITIES, "serverInfo": await in_thread(_server_info)}
            return json_reply(rpc.result({"protocolVersion": agreed, **about}))
        case "server/discover" if is_stateless:
            meta = {"io.modelcontextprotocol/serverInfo": await in_thread(_server_info)}
            about = {"capabilities": _CAPABILITIES, "_meta": meta, **_UNCACHED}
            return json_reply(rpc.result({"supportedVersions": [STATELESS], **about}))
        case "ping":
            return json_reply(rpc.result({}))
        case "tools/list":
            tools = [*map(_tool, (await agents_of(request, get_caller(request))).values())]
            return json_reply(rpc.result({"tools": tools, **(_UNCACHED if is_stateless else {})}))
        case "tools/call":
            return await _call(request, rpc)
    text = f"The method '{rpc.method}' is not supported. This server has only tools."
    return rpc.error(_NO_METHOD, text, 404 if is_stateless else 200)


@routes.get("/mcp")
@routes.get("/api/agents/mcp")
async def listen(request: web.Request) -> web.Response:
    """Refuse to open a stream. Without this route, the app's own web client would answer."""
    raise web.HTTPMethodNotAllowed(request.method, ["POST"])


def error_reply(request: web.Request, problem: Problem) -> web.Response:
    error = {"code": _INVALID_REQUEST if problem.status < 500 else _INTERNAL}
    return problem.reply(
        {"jsonrpc": "2.0", "id": None, "error": error | {"message": problem.message}}
    )


def _check_version(request: web.Request, rpc: Rpc) -> web.Response | None:
    headers, version = request.headers, rpc.params.meta.version
    named = headers.get("MCP-Protocol-Version")
    if version is None and (named in (None, *WITH_HANDSHAKE) or rpc.method == "initialize"):
        return None
    # A gateway may have let the request through because of these headers.
    expected = {"MCP-Protocol-Version": version or named, "Mcp-Method": rpc.method}
    if rpc.method == "tools/call":
        expected["Mcp-Name"] = rpc.params.name
    if (version or named) != STATELESS:
        data = {"supported": [STATELESS, *WITH_HANDSHAKE], "requested": version or named}
        return rpc.error(_UNKNOWN_VERSION, "Unsupported protocol version", 400, data=data)
    if version is None:
        return rpc.error(_INVALID_PARAMS, "params._meta must name the protocol's version", 400)
    for header, value in expected.items():
        encoded = f"=?base64?{base64.b64encode(str(value).encode()).decode()}?="
        if headers.getall(header, []) not in ([value], [encoded]):
            return rpc.error(_HEADER_MISMATCH, f"{header} does not match the body", 400)
    return None


@cache
def _server_info() -> Payload:
    from importlib.metadata import distributions  # slow to import

    installed = (found.version for found in distributions(name="appkit-agents"))
    return {"name": "appkit", "version": next(installed, "unknown")}


def _tool(agent: RegisteredAgent) -> Payload:
    about = agent.definition.description or f"Give a task to the agent '{agent.id}'."
    typed = {"outputSchema": agent.output.arguments.schema} if agent.output else {}
    return {"name": agent.id, "description": about, "inputSchema": _ARGUMENTS, **typed}


async def _call(request: web.Request, rpc: Rpc) -> web.StreamResponse:
    agents = await agents_of(request, get_caller(request))
    if (agent := agents.get(rpc.params.name)) is None:
        return rpc.error(_INVALID_PARAMS, f"Unknown tool: {rpc.params.name}. {available(agents)}")
    try:
        written = bytes(rpc.params.arguments)
        task = await with_exact_inputs(request, decode_body(written, _Arguments), written)
        check_text("input", task.input)
        sent, inputs = [ClientMessage("user", task.input)], task.inputs or {}
        submission = Submission(messages=sent, agent=agent.id, store=False, inputs=inputs)
        submitted = await submit(request, rpc, Spool(request), submission)
    except AppKitError as error:  # as a result, so that a model sees it
        return json_reply(rpc.result({"content": [_text(str(error))], "isError": True}))
    with submitted:
        call = _Call(request, rpc, agent, submitted.run)
        accepted = request.headers.get("Accept", "*/*")
        if "text/event-stream" in accepted or "*/*" in accepted:  # heartbeats stop proxy timeouts
            return await send(request, submitted.run, call.relay)
        return json_reply(await call.finish(None))


class _Call:
    def __init__(
        self, request: web.Request, rpc: Rpc, agent: RegisteredAgent, run: RunReader
    ) -> None:
        self._request, self._rpc, self._agent, self._run = request, rpc, agent, run
        self._answer, self._steps, self._is_answering = Answer(), 0, False

    async def relay(self, response: web.StreamResponse) -> None:
        await response.write_eof(data_frames([await self.finish(response)]))

    async def finish(self, response: web.StreamResponse | None) -> Payload:
        while batch := await self._run.read():
            steps = [step for event in batch for step in self._take(event)]
            if response is not None:
                await response.write(data_frames(steps))
        return self._rpc.result(await self._result())

    def _take(self, event: Event) -> Iterator[Payload]:
        """Gives progress: each call, and the start of each reply."""
        has_text, token = self._answer.add(event), self._rpc.params.meta.progress_token
        if isinstance(event, ToolCalled):
            doing, self._is_answering = f"Calling {event.call.name}", False
        elif has_text and not self._is_answering:
            doing, self._is_answering = "Answering", True
        else:
            return
        if token is not None:
            self._steps += 1
            params = {"progressToken": token, "progress": self._steps, "message": doing}
            yield {"jsonrpc": "2.0", "method": "notifications/progress", "params": params}

    async def _result(self) -> Payload:
        answer, output = self._answer, self._agent.output
        if not hasattr(answer, "outcome"):
            return {"content": [_text(CUT_OFF)], "isError": True}
        outcome = answer.outcome
        problem = f"It stopped short ({outcome.reason})." if outcome.reason else outcome.error
        sources = "\n".join(f"[{s.number}] {s.title} {s.url}".strip() for s in outcome.sources)
        texts = filter(None, (problem, answer.text, sources, *_caveats(answer)))
        facts = {"model": outcome.model, "usage": outcome.usage, "mlflowTraceId": outcome.trace_id}
        result = {
            "content": [*map(_text, texts), *await self._files(answer.files)],
            "isError": bool(problem),
            "_meta": {f"appkit/{name}": fact for name, fact in facts.items() if fact},
        }
        if output and not problem:  # in the form of `outputSchema`, which must be an object
            is_object = output.arguments.schema is output.schema
            result["structuredContent"] = outcome.output if is_object else {"value": outcome.output}
        return result

    async def _files(self, files: list[FileRef]) -> list[Payload]:
        content, room = list[Payload](), MAX_INLINE_BYTES
        for file in files:
            link = {"uri": url_of(self._request, file), "name": file.name}
            content.append({"type": "resource_link", **link, "mimeType": file.media_type})
            if file.media_type in IMAGES and file.size and file.size <= room:
                with suppress(AppKitError):  # then the client gets the link
                    data = await (await attachment(self._request, file.id)).read()
                    content[-1] = {"type": "image", "data": data, "mimeType": file.media_type}
                    room -= file.size
        return content


def _caveats(answer: Answer) -> Iterator[str]:
    """What the answer may not say. It goes in the content, because a model does not see `_meta`."""
    yield from answer.outcome.notices
    for problem in tool_problems(answer.outcome, answer.calls.values()):
        fate, error = _FATES.get(problem.disposition, "failed"), problem.error
        yield f"The agent's tool {problem.tool} {fate}: {shorten(error, MAX_ERROR_CHARS)}"
    if answer.outcome.trimmed:
        yield TRIMMED


def _text(text: str) -> Payload:
    return {"type": "text", "text": text}
