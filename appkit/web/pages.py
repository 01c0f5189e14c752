"""Serves the browser's side: the built-in chat page, or the user's own client."""

import re
from functools import cache
from pathlib import Path, PurePosixPath

from aiohttp import web
from msgspec import Struct

from appkit.concurrency.blocking import in_thread
from appkit.core.text import to_json
from appkit.errors import ConfigError, NotFound
from appkit.runtime.failures import store_call
from appkit.web.context import idempotency_key, supervisor_of
from appkit.web.identity import caller_if_any, get_caller
from appkit.web.markdown import markdown_route
from appkit.web.replies import json_reply
from appkit.web.status import client_config

PAGE = Path(__file__).parent / "page"
BUILT_CLIENT = "client/dist"
INDEX = "index.html"

_FILE_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
_PAGE_HEADERS = _FILE_HEADERS | {
    "Referrer-Policy": "no-referrer",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
}

_CONFIG_SCRIPTS = (
    b'<script id="__appkit__" type="application/json">%b</script><script>window.__appkit__ = '
    b'JSON.parse(document.getElementById("__appkit__").textContent);</script>'
)
_SCRIPT_ESCAPES = {ord(c): f"\\u{ord(c):04x}" for c in "<>&\u2028\u2029"}
# The config goes in ahead of every script, but behind the doctype.
_PREAMBLE = re.compile(rb"(?is)(?:\xef\xbb\xbf|\s|<!--.*?-->|<(?:!doctype|html|head)\b[^>]*>)*")


async def client_routes(root: Path, static_path: str | Path | None) -> list[web.AbstractRouteDef]:
    if folder := await in_thread(_own_client_folder, root, static_path):
        return [web.get("/{path:(?!api(?:/|$)).*}", _OwnClient(folder).serve)]
    files = [web.get("/", _page_file), web.get("/_page/{path:.+}", _page_file)]
    return [*files, web.get("/api/agents/sent", _sent), markdown_route()]


def _own_client_folder(root: Path, static_path: str | Path | None) -> Path | None:
    folder = root / (static_path or BUILT_CLIENT)
    if (folder / INDEX).is_file():
        return folder
    if static_path:
        raise ConfigError(
            f"Server(static_path=...) names {folder}, which has no {INDEX}. "
            "Build your client first, or correct the path."
        )
    return None


async def _page_file(request: web.Request) -> web.StreamResponse:
    file = await in_thread(_find, PAGE, _public(request.match_info.get("path", INDEX)))
    if file is None:
        raise NotFound("Not found")
    preloads = {"Link": await in_thread(_preloads)} if file.name == INDEX else {}
    return web.FileResponse(file, headers=_PAGE_HEADERS | preloads)


async def _sent(request: web.Request) -> web.Response:
    """Whether an Idempotency-Key has started a run. Sending again to find out would start one."""
    user_id, ledger = get_caller(request).user_id, supervisor_of(request).ledger
    key = idempotency_key(request, Struct())
    run = await store_call(ledger.keyed(user_id, key.key_hash)) if key else None
    return json_reply({"arrived": bool(run)})


@cache
def _preloads() -> str:
    """List all the page's modules, or a browser would find them one level of imports at a time."""
    names = (module.relative_to(PAGE).as_posix() for module in sorted(PAGE.rglob("*.js")))
    return ", ".join(f"<_page/{name}>; rel=modulepreload" for name in names)


class _OwnClient:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def serve(self, request: web.Request) -> web.StreamResponse:
        path = _public(request.match_info["path"])
        file = await in_thread(_find, self._folder, path)
        # Any other page is a route of the client's, but a missing script must not get HTML.
        if file is None and (not path.suffix or "text/html" in request.headers.get("Accept", "")):
            file = await in_thread(_find, self._folder, PurePosixPath(INDEX))
        if file is None:
            raise NotFound("Not found")
        if file.suffix != ".html":
            return web.FileResponse(file, headers=_FILE_HEADERS)
        return web.Response(
            body=await _with_config(await in_thread(file.read_bytes), request),
            content_type="text/html",
            charset="utf-8",
            headers=_FILE_HEADERS | {"Cache-Control": "no-store"},  # it depends on the caller
        )


def _public(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    if path.is_absolute() or "\\" in name or any(part.startswith(".") for part in path.parts):
        raise NotFound("Not found")
    return path


def _find(folder: Path, path: PurePosixPath) -> Path | None:
    """The file, or a folder's index, unless a link leads out of `folder` or to a dot file."""
    try:
        wanted = folder / path
        file = (wanted / INDEX if wanted.is_dir() else wanted).resolve()
        _public(file.relative_to(folder.resolve()).as_posix())
        return file if file.is_file() else None
    except (OSError, ValueError, RuntimeError):  # too long, outside, or a loop of links
        return None


async def _with_config(html: bytes, request: web.Request) -> bytes:
    config = to_json(await client_config(request, caller_if_any(request)))
    scripts = _CONFIG_SCRIPTS % config.translate(_SCRIPT_ESCAPES).encode()
    return _PREAMBLE.sub(lambda preamble: preamble[0] + scripts, html, count=1)
