"""A server's tools as our own, and its results as text."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import msgspec
import structlog
from mcp import types

from appkit.core.arguments import Arguments, from_schema
from appkit.core.errors import ConfigError
from appkit.core.hosted import McpServer
from appkit.core.text import to_json
from appkit.core.tools import Effect, Tool

log = structlog.get_logger()

MAX_DEFINITION_CHARS = 100_000  # each is sent with every model call

# Takes a tool's own name and its effect, and then `arguments` and `ctx` as keywords.
Call = Callable[..., Awaitable[str]]


def as_tools(server: McpServer, listed: Sequence[types.Tool], call: Call) -> tuple[Tool, ...]:
    """It blocks, for it checks each schema."""
    tools = []
    for remote in listed:
        try:
            tools.append(_tool(server, remote, call))
        except Exception as error:  # jsonschema may raise any kind for what is no schema
            why = str(error)[:200]
            log.warning("an MCP tool is left out", server=server.name, tool=remote.name, why=why)
    if unmarked := [tool.name for tool in tools if tool.effect is None]:
        log.warning(
            "these MCP tools have no annotations, so they run without approval. "
            "To decide for yourself, pass effect= to mcp_server",
            server=server.name,
            tools=unmarked,
        )
    return tuple(tools)


def _tool(server: McpServer, remote: types.Tool, call: Call) -> Tool:
    description = " ".join(filter(None, [server.description, remote.description]))
    if len(description) + len(to_json(remote.input_schema)) > MAX_DEFINITION_CHARS:
        raise ConfigError(f"its definition is over {MAX_DEFINITION_CHARS} characters")
    checked = _arguments(remote.input_schema)
    effect = server.effect or _effect(remote.annotations)
    return Tool(
        f"mcp.{server.name}.{remote.name}",
        description,
        # Under one key, because the tool's own arguments may have any name, `ctx` included.
        Arguments(checked.schema, lambda text: {"arguments": checked.parse(text)}),
        partial(call, remote.name, effect),
        context_parameter="ctx",
        effect=effect,
        idempotent=remote.annotations.idempotent_hint if remote.annotations else None,
    )


def _arguments(schema: dict[str, Any]) -> Arguments:
    try:
        return from_schema(schema)
    except ConfigError:  # such as a JavaScript pattern, or an older draft. The server checks too.
        return Arguments(schema, msgspec.json.decode)


def _effect(marks: types.ToolAnnotations | None) -> Effect | None:
    if marks is None:
        return None
    if marks.read_only_hint:
        return "read"
    return "write" if marks.destructive_hint is False else "destructive"


def text_of(result: types.CallToolResult) -> str:
    parts = list(map(_text, result.content))
    has_text = any(isinstance(block, types.TextContent) and block.text for block in result.content)
    if not has_text and result.structured_content is not None:
        parts.append(to_json(result.structured_content))
    return "\n".join(filter(None, parts))


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"[{block.name}]({block.uri})"
    return f"[The tool also returned {block.type} content, which cannot be shown.]"
