"""Unity Catalog volumes, through the Files API."""

from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from appkit.errors import ConfigError, WorkspaceError
from appkit.net import http
from appkit.workspace.client import Workspace

DIRECTORIES = "/api/2.0/fs/directories"
FILES = "/api/2.0/fs/files"
SCOPE = "files"
MAX_PAGE_SIZE = 1000


def volume_path(volume: str) -> str:
    """Check a path such as `/Volumes/a/b/c/folder`, or make one from `a.b.c`."""
    path = volume.strip().removeprefix("dbfs:").rstrip("/")
    if "/" not in path:
        path = "/Volumes/" + path.replace(".", "/")
    parts = path.split("/")[1:]
    if not path.startswith("/Volumes/") or len(parts) < 4 or {"", ".", ".."} & set(parts):
        raise ConfigError(f"'{volume}' is not a volume. Write /Volumes/catalog/schema/volume.")
    return path


async def list_folder(
    workspace: Workspace, path: str, page_size: int, token: str | None = None
) -> tuple[list[dict[str, Any]], str | None]:
    """A page of a folder's entries, and the token to go on with if there may be more.

    A token is only good with the `page_size` that it came from.
    """
    while True:
        params = {"page_size": page_size, "page_token": token or None}
        page = await workspace.request("GET", DIRECTORIES + path, params=params, scope=SCOPE)
        entries, token = page.get("contents") or [], page.get("next_page_token")
        if entries or not token:  # an empty page is not the end
            return entries, token


async def list_all(workspace: Workspace, path: str, limit: int) -> list[dict[str, Any]]:
    """A folder's first `limit` entries."""
    entries, token = await list_folder(workspace, path, MAX_PAGE_SIZE)
    while token and len(entries) < limit:
        more, token = await list_folder(workspace, path, MAX_PAGE_SIZE, token)
        entries += more
    return entries[:limit]


async def read(workspace: Workspace, path: str, limit: int) -> bytes:
    """A file's first `limit` bytes."""
    try:
        async with await workspace.open("GET", FILES + path, scope=SCOPE) as response:
            return await http.read_up_to(response, limit)
    except http.NETWORK_ERRORS as error:
        raise WorkspaceError(f"The download of {path} broke off ({error}).") from error


async def metadata(workspace: Workspace, path: str) -> dict[str, Any] | None:
    """What is known of a file or a folder, or None if there is neither."""
    if (headers := await _head(workspace, FILES + path)) is not None:
        size, changed = headers.get("Content-Length"), headers.get("Last-Modified")
        return {
            "isDirectory": False,
            "size": size and int(size),
            "contentType": headers.get("Content-Type"),
            "lastModified": changed and parsedate_to_datetime(changed),
        }
    return None if await _head(workspace, DIRECTORIES + path) is None else {"isDirectory": True}


async def write(workspace: Workspace, path: str, data: bytes, overwrite: bool) -> None:
    params = {"overwrite": overwrite}  # left out, it means true
    await workspace.request("PUT", FILES + path, data=data, params=params, scope=SCOPE)


async def delete(workspace: Workspace, path: str) -> None:
    await workspace.request("DELETE", FILES + path, scope=SCOPE)


async def _head(workspace: Workspace, route: str) -> Mapping[str, str] | None:
    try:
        async with await workspace.open("HEAD", route, scope=SCOPE) as response:
            return response.headers
    except WorkspaceError as error:
        if error.status != 404:
            raise
        return None
