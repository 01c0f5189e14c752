"""Serves the browser's side: the built-in chat page, or the user's own client."""

from pathlib import Path

from aiohttp import web


async def client_routes(root: Path, static_path: str | Path | None) -> list[web.AbstractRouteDef]:
    return []
