"""An MCP server with one tool: `python -m weather_mcp PORT`."""

import sys

from mcp.server import MCPServer

server = MCPServer("weather", log_level="WARNING")


@server.tool()
async def forecast(city: str) -> str:
    return f"Sunny in {city}"


server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
