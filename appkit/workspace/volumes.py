"""Reading Unity Catalog volumes through the Files API."""

from typing import Any

from appkit.core.errors import ConfigError, WorkspaceError
from appkit.workspace import http
from appkit.workspace.client import Workspace

DIRECTORIES = "/api/2.0/fs/directories"
FILES = "/api/2.0/fs/files"
SCOPE = "files"


def volume_path(volume: str) -> str:
    """`/Volumes/catalog/schema/volume[/folder]`, from that or from `catalog.schema.volume`."""
    path = volume.strip().removeprefix("dbfs:").rstrip("/")
    if "/" not in path:
        path = "/Volumes/" + path.replace(".", "/")
    parts = path.split("/")[1:]
    if not path.startswith("/Volumes/") or len(parts) < 4 or {"", ".", ".."} & set(parts):
        raise ConfigError(f"'{volume}' is not a volume. Write /Volumes/catalog/schema/volume.")
    return path


async def list_page(
    workspace: Workspace, path: str, token: str | None = None, size: int = 1000
) -> tuple[list[dict[str, Any]], str | None]:
    """Some of a directory's entries, and the token of the next page if there is one."""
    params = {"page_size": size, **({"page_token": token} if token else {})}
    page = await workspace.request("GET", DIRECTORIES + path, params=params, scope=SCOPE)
    return page.get("contents") or [], page.get("next_page_token")


async def list_all(workspace: Workspace, path: str, limit: int) -> list[dict[str, Any]]:
    entries, token = await list_page(workspace, path)
    while token and len(entries) < limit:
        more, token = await list_page(workspace, path, token)
        entries += more
    return entries[:limit]


async def read(workspace: Workspace, path: str, limit: int) -> bytes:
    """A file's first `limit` bytes."""
    try:
        async with await workspace.open("GET", FILES + path, scope=SCOPE) as response:
            return await http.read_up_to(response, limit)
    except http.NETWORK_ERRORS as error:
        raise WorkspaceError(f"The download of {path} broke off ({error}).") from error
