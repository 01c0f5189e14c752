"""A server's tools as our own."""

from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from mcp import types

from appkit.concurrency.blocking import in_thread
from appkit.core.arguments.parsing import Arguments, from_schema
from appkit.core.hosted import Offer
from appkit.core.results.conversion import Result
from appkit.core.text import to_json
from appkit.core.tools import Effect, Tool, ToolContext
from appkit.errors import ConfigError
from appkit.logs import log
from appkit.mcp.endpoint import Endpoint
from appkit.mcp.masking import mask
from appkit.mcp.results import as_documents
from appkit.mcp.session import MAX_TOOLS, Session
from appkit.workspace.client import Workspace

# Both are sent with every model call.
MAX_DEFINITION_CHARS = 100_000
MAX_INSTRUCTION_CHARS = 10_000

SessionCall = Callable[[Session, Workspace], Awaitable[Result]]
Send = Callable[[SessionCall, Effect | None, ToolContext], Awaitable[Result]]

_READ_RESOURCE = types.Tool(
    name="read_resource",
    description="Read a resource of this server, such as one that a tool's result links to.",
    input_schema={"type": "object", "properties": {"uri": {"type": "string"}}, "required": ["uri"]},
    annotations=types.ToolAnnotations(read_only_hint=True),
)


class ToolMaker:
    """Makes tools. The same definition gives the same `Tool`, whichever session lists it."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._tool = lru_cache(2 * MAX_TOOLS)(self._make)

    def offer(self, session: Session, listed: Sequence[types.Tool]) -> Offer:
        """Turn a listing into an offer. It blocks, because it compiles each new schema."""
        endpoint = session.endpoint
        tools = [self._tool(endpoint, remote.model_dump_json()) for remote in listed]
        if session.has_resources and all(remote.name != _READ_RESOURCE.name for remote in listed):
            tools.append(self._tool(endpoint, _READ_RESOURCE.model_dump_json(), True))
        notes = mask(session.instructions, endpoint.server).strip()
        if len(notes) > MAX_INSTRUCTION_CHARS:
            notes = f"{notes[:MAX_INSTRUCTION_CHARS]}\n[The rest of these notes was left out.]"
        return Offer(tuple(filter(None, tools)), notes)

    def _make(self, endpoint: Endpoint, definition: str, reads: bool = False) -> Tool | None:
        server = endpoint.server
        remote = types.Tool.model_validate_json(definition)
        description = " ".join(filter(None, [server.description, remote.description]))
        if why := _unusable(remote, description):
            log.warning("an MCP tool is left out", server=server.name, tool=remote.name, why=why)
            return None
        checked = _arguments(remote.input_schema)
        effect = server.effect or _effect(remote.annotations, endpoint.kind.unmarked)

        async def call(arguments: dict[str, Any], ctx: ToolContext) -> object:
            async def request(session: Session, user: Workspace) -> Result:
                if reads:
                    return await session.read(arguments["uri"], user)
                return await session.call(remote.name, arguments, user)

            result = await self._send(request, effect, ctx)
            if endpoint.kind.searches and not reads:
                return await in_thread(as_documents, result)
            return result if result.files else result.text

        return Tool(
            f"mcp.{server.name}.{remote.name}",
            mask(description, server),
            # Under one key, because the tool's own arguments may have any name, `ctx` included.
            Arguments(checked.schema, lambda text: {"arguments": checked.parse(text)}),
            call,
            context_parameter="ctx",
            effect=effect,
            idempotent=remote.annotations.idempotent_hint if remote.annotations else None,
            requires_user_context=endpoint.takes_tokens or None,
        )


def _unusable(remote: types.Tool, description: str) -> str | None:
    if remote.execution and remote.execution.task_support == "required":
        return "it can only be called as a task"
    if len(description) + len(to_json(remote.input_schema)) > MAX_DEFINITION_CHARS:
        return f"its definition is over {MAX_DEFINITION_CHARS} characters"
    return None


def _arguments(schema: dict[str, Any]) -> Arguments:
    try:
        return from_schema(schema)
    except ConfigError:  # such as a mix of drafts. The server checks too.
        return Arguments(schema, msgspec.json.decode)


def _effect(marks: types.ToolAnnotations | None, unmarked: Effect | None) -> Effect | None:
    """Read a tool's effect. In MCP, a tool that does not say otherwise is destructive."""
    marks = marks or types.ToolAnnotations()
    if marks.read_only_hint:
        return "read"
    if marks.read_only_hint is None and not marks.destructive_hint and unmarked != "destructive":
        return unmarked
    return "write" if marks.destructive_hint is False else "destructive"
