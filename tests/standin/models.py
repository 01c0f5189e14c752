"""Model serving: checks each request as the named model's provider would, then plays a script."""

import asyncio
import json
import re
from collections import deque

from aiohttp import web

from tests.standin.workspace import refuse

CLAUDE = "databricks-claude-sonnet-4-5"
FIELDS = {
    *("messages", "model", "stream", "max_tokens", "tools", "temperature", "top_p", "stop"),
    *("frequency_penalty", "presence_penalty", "reasoning_effort", "thinking"),
}
MESSAGE_FIELDS = {"role", "content", "tool_calls", "tool_call_id"}
REFUSED_KEYWORDS = {
    *("pattern", "anyOf", "oneOf", "allOf", "prefixItems", "$ref", "$defs", "$schema", "const"),
    "exclusiveMinimum",
}
CUT = object()  # in a script: drop the connection
DONE = b"data: [DONE]\n\n"


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def usage(prompt, completion, **more):
    counts = {"prompt_tokens": prompt, "completion_tokens": completion, **more}
    return {"choices": [], "usage": counts}


def says(*texts, finish="stop"):
    return [*(delta(content=text) for text in texts), delta(finish), usage(10, len(texts)), DONE]


def fragment(index, arguments, name=None, id=None, **more):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}, **more}
    return delta(content=None, tool_calls=[call])


def calls(*wanted, finish="tool_calls"):
    """Each of `wanted` is a wire name and its arguments, as a dict or as raw text."""
    chunks = []
    for i, (name, arguments) in enumerate(wanted):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        chunks += [fragment(i, "", name, f"toolu_{i}"), fragment(i, text)]
    return [*chunks, delta(finish, content=""), usage(10, 5), DONE]


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(b.get("text", "") for b in content)


class Rejected(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Rejected(message)


class Models:
    """A script item is a `web.Response`, a function of the request's body, or a list of chunks.

    A chunk is JSON, raw bytes, an `asyncio.Event` to wait for, or `CUT`.
    """

    def __init__(self):
        self.script = deque()
        self.otherwise = None  # the item for when the script is empty
        self.bodies = []  # of the requests that were accepted
        self.rejections = []
        self.window = None  # in bytes of request
        self.hung_up = asyncio.Event()  # a client has left in mid-stream

    def will(self, *items):
        self.script.extend(items)

    def routes(self):
        return [
            web.post("/serving-endpoints/{model}/invocations", self.invoke),
            web.post("/serving-endpoints/chat/completions", self.invoke),
            web.post("/ai-gateway/mlflow/v1/chat/completions", self.invoke),
        ]

    async def invoke(self, request):
        raw = await request.read()
        body = json.loads(raw.decode(), parse_constant=lambda name: require(False, name))
        model = request.match_info.get("model") or body["model"]
        if "missing" in model:
            return refuse(404, "ENDPOINT_NOT_FOUND", "The given endpoint does not exist.")
        try:
            require(len(raw) <= (self.window or 4 << 20), "prompt is too long: over the maximum")
            check(model, body)
        except Rejected as rejection:
            self.rejections.append(str(rejection))
            return refuse(400, "BAD_REQUEST", json.dumps({"message": str(rejection)}))
        self.bodies.append(body)
        item = self.script.popleft() if self.script else self.otherwise
        item = item(body) if callable(item) else item
        if item is None:
            return refuse(418, "UNSCRIPTED", "The test did not expect this model call.")
        return item if isinstance(item, web.Response) else await self.stream(request, item)

    async def stream(self, request, chunks):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        try:
            for chunk in chunks:
                if chunk is CUT:
                    request.transport.close()
                    break
                if isinstance(chunk, asyncio.Event):
                    await chunk.wait()
                elif isinstance(chunk, bytes):
                    await response.write(chunk)
                else:
                    await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        except asyncio.CancelledError:
            self.hung_up.set()
            raise
        except ConnectionError:
            self.hung_up.set()
        return response


def check(model, body):
    for field in body.keys() - FIELDS - ({"tool_choice"} if "model" in body else set()):
        raise Rejected(f'json: unknown field "{field}"')
    require("max_tokens" in body or "tool_choice" in body, "max_tokens is required")
    require(not ("no-stream" in model and body.get("stream")), "Streaming is not supported.")
    if "tools" in body:
        require(0 < len(body["tools"]) <= 32, "tools must have 1 to 32 items")
        if "gpt-5-6" in model:
            problem = "Function tools need reasoning_effort to be 'none' in chat completions."
            require(body.get("reasoning_effort") == "none", problem)
    for tool in body.get("tools", ()):
        function = tool["function"]
        require(function.keys() == {"name", "description", "parameters"}, "bad function fields")
        check_name(function["name"])
        require(function["parameters"]["type"] == "object", "parameters must be an object")
        check_schema(function["parameters"])
    names = [tool["function"]["name"] for tool in body.get("tools", ())]
    require(len(names) == len(set(names)), "tool names must be unique")
    check_messages(model, body["messages"])


def check_name(name):
    require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), f"invalid tool name {name!r}")


def check_schema(schema):
    require(not schema.keys() & REFUSED_KEYWORDS, f"unsupported JSON schema: {schema}")
    kind = schema.get("type")
    require(not isinstance(kind, list) or (len(kind) == 2 and kind[1] == "null"), "bad type list")
    require(len(schema.get("properties", ())) <= 16, "a schema may have 16 keys")
    for part in [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]:
        check_schema(part)


def check_messages(model, messages):
    require(any(m["role"] == "user" for m in messages), "there is no user message")
    unanswered, seen = [], set()
    for i, message in enumerate(messages):
        role, made = message["role"], message.get("tool_calls", [])
        for field in message.keys() - MESSAGE_FIELDS:
            raise Rejected(f"messages.{i}.{field}: Extra inputs are not permitted")
        require(role != "system" or i == 0, "one system message is allowed, at the start")
        check_content(model, message)
        if role == "tool":
            require(unanswered[:1] == [message["tool_call_id"]], "a tool result without its call")
            unanswered.pop(0)
            continue
        require(not unanswered, "a tool call without its result")
        unanswered = [call["id"] for call in made]
        require(not seen & set(unanswered), "tool call ids must be unique")
        seen |= set(unanswered)
        require(len(made) < 2 or "gpt-oss" not in model, "multiple tool calls are not supported")
        if made and "gemini" in model:
            require("thoughtSignature" in made[0], "Function call is missing a thought_signature.")
        for call in made:
            extra = call.keys() - {"id", "type", "function"}
            require(
                extra <= ({"thoughtSignature"} if "gemini" in model else set()), "unknown field"
            )
            check_name(call["function"]["name"])
            require(isinstance(json.loads(call["function"]["arguments"]), dict), "bad arguments")
    require(not unanswered, "a tool call without its result")


def check_content(model, message):
    content = message.get("content")
    if content is None:
        problem = "messages: text content blocks must be non-empty"
        require(message.get("tool_calls") and "opus" not in model, problem)
    elif isinstance(content, str):
        require(content, "messages: text content blocks must be non-empty")
    else:
        kinds = [block["type"] for block in content]
        require(kinds == sorted(kinds), "reasoning blocks must come first")
        for block in content:
            require("claude" in model or block.keys() == {"type", "text"}, "unsupported block")
            require(block["type"] != "text" or block["text"], "text blocks must be non-empty")
            for part in block.get("summary", ()):
                require(part.get("signature") or part.get("data"), "thinking needs its signature")
