"""Finds skills, on the disk and in a Unity Catalog volume, and reads their files.

Each is parsed again only when its `SKILL.md` has changed.
"""

import asyncio
import os
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from appkit.concurrency.blocking import in_thread
from appkit.core.caller import Caller
from appkit.core.text import well_formed
from appkit.errors import DefinitionError, Fault, ToolError, WorkspaceError
from appkit.logs import log
from appkit.registry import frontmatter
from appkit.registry.skills import ENTRY, Folder, Skill, SkillScope
from appkit.workspace import volumes
from appkit.workspace.client import Workspace

MAX_FILES = 2000
MAX_VOLUME_SKILLS = 10_000
PARALLEL_FETCHES = 16
VOLUME_SECONDS = 60
MAX_LOCAL_BYTES = 1_000_000
MAX_VOLUME_BYTES = 10 << 20

_NAME = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9_.-]*")
_KEYS = {"name", "description", "license", "metadata", "compatibility", "allowed-tools"}


class SkillLibrary:
    def __init__(self, root: Path, volume: str | None, per_user: bool) -> None:
        self.in_volume: list[Skill] = []
        self._root = root
        self._volume = volume and volumes.volume_path(volume)
        self._per_user = per_user
        self._parsed: dict[PurePath, tuple[int, Skill]] = {}  # with the hash of its file

    def scan(self, folder: Path, scope: SkillScope, faults: list[Fault]) -> list[Skill]:
        """The skills in `folder`'s subfolders. It blocks."""
        skills, seen = [], set()
        for path in sorted(folder.glob("[!.]*/[Ss][Kk][Ii][Ll][Ll].[Mm][Dd]"), key=_links_last):
            source = path.relative_to(self._root) if path.is_relative_to(self._root) else path
            if path.name != ENTRY:
                log.warning(f"{source} is not loaded. Name it {ENTRY}.")
            elif (file := os.path.realpath(path)) not in seen:  # a link to a skill is that skill
                seen.add(file)
                try:
                    data = frontmatter.read(path, source)
                    files = _LocalFolder(path.parent.resolve())
                    skills.append(self._parse(data, source, scope, files))
                except DefinitionError as error:
                    faults += error.faults
        _warn_of_ignored_keys(skills)
        return _distinct(skills, faults)

    async def fetch_volume(self) -> None:
        """Read the volume's skills. On any trouble, warn and keep the earlier ones."""
        if not self._volume:
            return
        workspace = Workspace()
        turns = asyncio.Semaphore(PARALLEL_FETCHES)
        try:
            async with asyncio.timeout(VOLUME_SECONDS):
                entries = await volumes.list_all(workspace, self._volume, MAX_VOLUME_SKILLS)
                folders = [f"{self._volume}/{e['name']}" for e in entries if e.get("is_directory")]
                files = await asyncio.gather(*(_fetch(workspace, f, turns) for f in folders))
        except (WorkspaceError, TimeoutError) as error:
            log.warning(f"cannot read the skills in {self._volume}: {str(error) or 'timed out'}")
            return
        if len(entries) == MAX_VOLUME_SKILLS:
            log.warning(f"only the first {MAX_VOLUME_SKILLS} entries of {self._volume} are read")
        fetched = {
            folder: data for folder, data in zip(folders, files, strict=True) if data is not None
        }
        self.in_volume = await in_thread(self._parse_volume, workspace, fetched)

    def _parse_volume(self, workspace: Workspace, fetched: dict[str, bytes]) -> list[Skill]:
        skills: list[Skill] = []
        faults: list[Fault] = []
        for path, data in sorted(fetched.items()):
            folder = _VolumeFolder(workspace, path, self._per_user)
            try:
                skills.append(self._parse(data, PurePosixPath(path, ENTRY), "volume", folder))
            except DefinitionError as error:
                faults += error.faults
        _warn_of_ignored_keys(skills)
        skills = _distinct(skills, faults)
        for fault in faults:
            log.warning(f"skipping {fault}")
        return skills

    def _parse(self, data: bytes, source: PurePath, scope: SkillScope, folder: Folder) -> Skill:
        if source not in self._parsed or self._parsed[source][0] != hash(data):
            self._parsed[source] = hash(data), _parse_skill(data, source, scope, folder)
        return replace(self._parsed[source][1], folder=folder)


def _parse_skill(data: bytes, source: PurePath, scope: SkillScope, folder: Folder) -> Skill:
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


async def _fetch(workspace: Workspace, folder: str, turns: asyncio.Semaphore) -> bytes | None:
    try:
        async with turns:
            return await volumes.read(
                workspace, f"{folder}/{ENTRY}", frontmatter.MAX_FILE_BYTES + 1
            )
    except WorkspaceError as error:
        if error.status != 404:  # a folder with no SKILL.md is not a skill
            log.warning(f"skipping {folder}: {error}")
        return None


def _links_last(path: Path) -> tuple[bool, Path]:
    return path.is_symlink() or path.parent.is_symlink(), path


def _warn_of_ignored_keys(skills: list[Skill]) -> None:
    """Warn once for all files, since a collection for another tool has them in each."""
    if sources := [skill.source for skill in skills if skill.ignored_keys]:
        keys = frontmatter.a_few(key for skill in skills for key in skill.ignored_keys)
        others = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
        log.warning(f"{sources[0]}{others}: ignoring {keys}")


def _distinct(skills: Iterable[Skill], faults: list[Fault]) -> list[Skill]:
    by_name: dict[str, Skill] = {}
    for skill in skills:
        if (first := by_name.setdefault(skill.name, skill)) is not skill:
            faults.append(
                Fault(f"the name '{skill.name}' is taken by {first.source}", skill.source)
            )
    return list(by_name.values())


class _LocalFolder(Struct, frozen=True):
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


class _VolumeFolder:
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
