"""An MCP server whose schemas and replies are costly to its client: `python -m crm_mcp PORT`."""

import os
import sys
from base64 import b64encode
from typing import Annotated

from mcp.server import MCPServer
from mcp.shared.exceptions import MCPError
from mcp.types import BlobResourceContents, CallToolResult, EmbeddedResource, TextContent
from pydantic import Field

server = MCPServer("crm", log_level="WARNING")


@server.tool()
async def find(name: Annotated[str, Field(pattern=r"^([A-Za-z0-9]+\s?)*$")]) -> str:
    return name


@server.tool()
async def count(
    items: Annotated[list[dict], Field(json_schema_extra={"uniqueItems": True})],
) -> int:
    return len(items)


@server.tool()
async def export(rows: int) -> CallToolResult:
    return CallToolResult(content=[], structured_content={"rows": [{"id": 1, "sum": 0.5}] * rows})


@server.tool()
async def dump(chars: int) -> CallToolResult:
    return CallToolResult(content=[TextContent(text='A "quoted" line.\n' * (chars // 20))])


@server.tool()
async def scan(chars: int) -> CallToolResult:
    data = b64encode(b"%PDF-1.7\n" + os.urandom(chars * 3 // 4)).decode()
    page = BlobResourceContents(uri="crm://scan", mime_type="application/pdf", blob=data)
    return CallToolResult(content=[EmbeddedResource(resource=page)])


@server.tool()
async def refuse(rows: int) -> str:
    raise MCPError(-32000, "Bad rows.", [{"id": 1, "sum": 0.5}] * rows)


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
