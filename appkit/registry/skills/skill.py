"""One skill: its `SKILL.md`, and its folder on the disk or in a Unity Catalog volume."""

import asyncio
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePath
from typing import Any, Literal, Protocol

from appkit.concurrency.blocking import in_thread
from appkit.core.caller import Caller
from appkit.core.text import well_formed
from appkit.errors import DefinitionError, ToolError, WorkspaceError
from appkit.registry import frontmatter
from appkit.workspace import volumes
from appkit.workspace.client import Workspace

SkillScope = Literal["agent", "bundle", "volume"]

ENTRY = "SKILL.md"
MAX_FILES = 2000
_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]*")
_KEYS = {"name", "description", "license", "metadata", "compatibility", "allowed-tools"}


MAX_LOCAL_BYTES = 1_000_000
MAX_VOLUME_BYTES = 10 << 20


class Folder(Protocol):
    @property
    def per_user(self) -> bool:
        """Whether what it holds depends on who asks."""

    async def admits(self, caller: Caller) -> bool:
        """Whether the caller may read it."""

    async def files(self, caller: Caller) -> list[str]:
        """The bundled files, as sorted relative paths."""

    async def read(self, path: str, caller: Caller) -> bytes: ...


@dataclass(frozen=True, eq=False)
class Skill:
    name: str
    description: str
    body: str
    allowed_tools: list[str]
    scope: SkillScope
    source: PurePath
    folder: Folder
    ignored_keys: list[str]


def parse_skill(data: bytes, source: PurePath, scope: SkillScope, folder: Folder) -> Skill:
    document = frontmatter.parse(data, source)
    fields = document.fields
    for key in ("name", "description"):
        if isinstance(fields.get(key), dict | list | None) or not str(fields[key]).strip():
            problem = f"a skill needs `{key}`, as text, between --- lines at the top"
            raise DefinitionError(document.fault(problem, key))
    # A name such as "PDF Forms" is a title, and could not follow a slash.
    name = next(filter(_NAME.fullmatch, (str(fields["name"]).strip(), source.parent.name)), None)
    if name is None:
        problem = "the name, or else the folder's, may only have letters, digits, _ . and -"
        raise DefinitionError(document.fault(problem, "name"))
    return Skill(
        name,
        well_formed(" ".join(str(fields["description"]).split())),
        "" if folder.per_user else document.body,
        [tool for tool in document.listed("allowed-tools") or () if isinstance(tool, str)],
        scope,
        source,
        folder,
        [key for key in fields if key not in _KEYS],
    )


@dataclass(frozen=True)
class LocalFolder:
    _path: Path  # with links resolved, so that two ways to one folder are equal

    per_user = False

    async def admits(self, caller: Caller) -> bool:
        return True

    async def files(self, caller: Caller) -> list[str]:
        return await in_thread(lambda: sorted(islice(self._walk(), MAX_FILES)))

    async def read(self, path: str, caller: Caller) -> bytes:
        return await in_thread(self._read, path)

    def _walk(self) -> Iterator[str]:
        for parent, folders, names in os.walk(self._path):  # which follows no link
            folders[:] = filter(_is_visible, folders)
            for file in (Path(parent, name) for name in filter(_is_visible, names)):
                if file.is_file() and not file.is_symlink() and file != self._path / ENTRY:
                    yield file.relative_to(self._path).as_posix()

    def _read(self, path: str) -> bytes:
        file = self._path / path
        if file.stat().st_size > MAX_LOCAL_BYTES:
            raise ToolError(f"'{path}' is over the limit of {MAX_LOCAL_BYTES} bytes.")
        return file.read_bytes()


class VolumeFolder:
    def __init__(self, workspace: Workspace, path: str, per_user: bool) -> None:
        self.per_user = per_user
        self._workspace = workspace
        self._path = path

    async def admits(self, caller: Caller) -> bool:
        try:
            await volumes.list_folder(self._as(caller), self._path.rpartition("/")[0], 1)
        except WorkspaceError:
            return False
        return True

    async def files(self, caller: Caller) -> list[str]:
        workspace = self._as(caller)
        found: list[str] = []
        level = [self._path]
        while level and len(found) < MAX_FILES:
            pages = [volumes.list_all(workspace, path, MAX_FILES) for path in level[:MAX_FILES]]
            entries: list[dict[str, Any]] = [e for p in await asyncio.gather(*pages) for e in p]
            entries = [entry for entry in entries if _is_visible(entry["name"])]
            level = [entry["path"] for entry in entries if entry.get("is_directory")]
            found += [entry["path"] for entry in entries if not entry.get("is_directory")]
        paths = (path.removeprefix(f"{self._path}/") for path in found)
        return sorted(path for path in paths if path != ENTRY)[:MAX_FILES]

    async def read(self, path: str, caller: Caller) -> bytes:
        data = await volumes.read(self._as(caller), f"{self._path}/{path}", MAX_VOLUME_BYTES + 1)
        if len(data) > MAX_VOLUME_BYTES:
            raise ToolError(f"'{path}' is over the limit of {MAX_VOLUME_BYTES >> 20} MiB.")
        return data

    def _as(self, caller: Caller) -> Workspace:
        return self._workspace.acting_as(caller) if self.per_user else self._workspace


def _is_visible(name: str) -> bool:
    """Dot files, such as `.env` and `.git`, are never what an author meant to bundle."""
    return not name.startswith(".") and name not in ("__pycache__", "node_modules")
