"""The plugin that lets agents work with Unity Catalog volumes, as the user."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta

from appkit.concurrency.blocking import in_thread
from appkit.core.files import MAX_FILE_BYTES, signed_type
from appkit.core.plugin import Plugin
from appkit.core.results.conversion import Result, for_model
from appkit.core.text import file_text
from appkit.core.tools import Tool, ToolContext, tool
from appkit.errors import ConfigError, ToolError, WorkspaceError
from appkit.plugins.aliases import AliasedResource, check_aliases, tools_of
from appkit.registry.options import SKILLS_VARIABLE
from appkit.workspace import volumes
from appkit.workspace.client import Workspace

VOLUME_PREFIX = "DATABRICKS_VOLUME_"
PAGE_ENTRIES = 100
PART_BYTES = 48_000  # with its notice, under the limit on a tool's result
MAX_READ_BYTES = 10 << 20
MAX_PATH_CHARS = 4096


def volumes_in_environment() -> dict[str, str]:
    return {
        name.removeprefix(VOLUME_PREFIX).lower(): path
        for name, path in sorted(os.environ.items())
        if name.startswith(VOLUME_PREFIX) and name != SKILLS_VARIABLE and path.strip()
    }


@dataclass(kw_only=True, eq=False)
class Files(Plugin):
    """`volumes` maps a key to a volume's path, beside each `DATABRICKS_VOLUME_<KEY>`."""

    volumes: Mapping[str, str] = field(default_factory=dict)

    name = "files"

    def __post_init__(self) -> None:
        check_aliases("Files(volumes=...)", self.volumes)

    def get_agent_tools(self) -> list[Tool]:
        paths = {**volumes_in_environment(), **self.volumes}
        return tools_of(_Volume(key, path) for key, path in paths.items())

    async def setup(self, app: Any) -> None:
        if not self.get_agent_tools():
            raise ConfigError(f"Files() has no volume. Set {VOLUME_PREFIX}<KEY>, or pass volumes.")


class _Volume(AliasedResource):
    def __init__(self, key: str, path: str) -> None:
        self.name = key
        try:
            self._root = volumes.volume_path(path)
        except ConfigError as error:
            raise ConfigError(f"files volume '{key}': {error}") from None
        self.about = f"Paths are relative to the volume '{key}' ({self._root})."

    @tool(name="list", effect="read", requires_user_context=True, auto_inheritable=True)
    async def entries(self, ctx: ToolContext, path: str = "", pageToken: str = "") -> object:
        """List the files and folders in a folder.

        Args:
            path: The folder. Leave it out for the top of the volume.
            pageToken: The nextPageToken of the page before.
        """
        folder = self._inside(path)
        found, token = await volumes.list_folder(_api(ctx), folder, PAGE_ENTRIES, pageToken)
        return {"data": [*map(_entry, found)], **({"nextPageToken": token} if token else {})}

    @tool(effect="read", requires_user_context=True, auto_inheritable=True)
    async def read(
        self,
        path: str,
        ctx: ToolContext,
        offset: Annotated[int, Meta(ge=0)] = 0,
        encoding: str = "utf-8",
    ) -> str | Result:
        """Read a text file, an image or a PDF. A long text comes in parts.

        Args:
            path: The file.
            offset: Where to go on from, as the part before says.
            encoding: For a file that is not UTF-8, such as windows-1252 or utf-16.
        """
        if offset >= MAX_READ_BYTES:
            raise ToolError(f"Only a file's first {MAX_READ_BYTES >> 20} MiB can be read.")
        end = offset + PART_BYTES
        start = await volumes.read(_api(ctx), self._file(path), end + 1)
        if signed_type(start):
            return await self._shown(ctx, path, start)
        if offset > len(start):
            raise ToolError(f"offset must be between 0 and {len(start)}.")
        last = len(start) <= end
        # Both are decoded from the top, since a part may begin in the middle of a character.
        before = await in_thread(lambda: file_text(path, start[:offset], encoding, whole=False))
        so_far = await in_thread(lambda: file_text(path, start[:end], encoding, whole=last))
        text = so_far[len(before) :]
        return text if last else f"{text}\n\n[There is more. Go on with offset={end}.]"

    @tool(effect="read", requires_user_context=True, auto_inheritable=True)
    async def exists(self, path: str, ctx: ToolContext) -> bool:
        """Tell whether a file or a folder exists."""
        return await volumes.metadata(_api(ctx), self._inside(path)) is not None

    @tool(effect="read", requires_user_context=True, auto_inheritable=True)
    async def metadata(self, path: str, ctx: ToolContext) -> object:
        """Give a file's size, content type and time of last change."""
        found = await volumes.metadata(_api(ctx), self._inside(path))
        if found is None:
            raise ToolError(f"There is no '{path}' in the volume '{self.name}'.")
        return found

    @tool(effect="destructive", requires_user_context=True)
    async def upload(
        self, path: str, contents: str, ctx: ToolContext, overwrite: bool = False
    ) -> str:
        """Write a text file, and any folders above it.

        Args:
            path: The file.
            contents: Its whole text.
            overwrite: Whether to replace a file that is already there.
        """
        file, data = self._file(path), contents.encode()
        try:
            await volumes.write(_api(ctx), file, data, overwrite)
        except WorkspaceError as error:
            if not overwrite and (error.status == 409 or error.code.endswith("ALREADY_EXISTS")):
                raise ToolError(
                    f"'{path}' already exists. Choose another path, or set overwrite to replace it."
                ) from None
            raise
        return f"Wrote {len(data)} bytes to {file}."

    @tool(effect="destructive", requires_user_context=True)
    async def delete(self, path: str, ctx: ToolContext) -> str:
        """Delete a file."""
        file = self._file(path)
        await volumes.delete(_api(ctx), file)
        return f"Deleted {file}."

    async def _shown(self, ctx: ToolContext, path: str, data: bytes) -> Result:
        if len(data) > PART_BYTES:
            data = await volumes.read(_api(ctx), self._file(path), MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ToolError(f"'{path}' is over {MAX_FILE_BYTES >> 20} MiB, and cannot be shown.")
        file = for_model(path, data)
        return Result(f"[The file {file.name}]", [file])

    def _inside(self, path: str) -> str:
        """The full path of `path`, which is relative to the volume or starts with its root."""
        if len(path) > MAX_PATH_CHARS or re.search(r"[\x00-\x1f]", path):
            raise ToolError(f"A path has up to {MAX_PATH_CHARS} characters, and no control codes.")
        relative = f"{path.removeprefix('dbfs:')}/"
        if relative.startswith(f"{self._root}/"):
            relative = relative.removeprefix(f"{self._root}/")
        if relative.startswith("/Volumes/") or ".." in re.split(r"[/\\]", relative):
            raise ToolError(f"'{path}' is not a path inside {self._root}. Write it without '..'.")
        return "/".join([self._root, *(p for p in relative.split("/") if p not in ("", "."))])

    def _file(self, path: str) -> str:
        if (file := self._inside(path)) == self._root:
            raise ToolError("The path must name a file in the volume.")
        return file


def _api(ctx: ToolContext) -> Workspace:
    """Make a client that can also send and read bytes. `ctx.workspace` only speaks JSON."""
    return Workspace(caller=ctx.caller)


def _entry(entry: dict[str, Any]) -> dict[str, Any]:
    changed = entry.get("last_modified")
    return {
        "name": entry["name"],
        "isDirectory": entry.get("is_directory", False),
        "size": entry.get("file_size"),
        "lastModified": changed and datetime.fromtimestamp(changed // 1000, UTC),
    }
