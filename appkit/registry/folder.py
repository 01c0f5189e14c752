"""Loads one agent from its folder for use with no app, and pickles it as its source files."""

import ast
import os
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from appkit.core.definition import AgentDefinition, Model, Tools, check_model
from appkit.errors import ConfigError, available
from appkit.registry import importer
from appkit.registry.discovery import AGENTS, OLD_AGENTS, agent_in
from appkit.registry.toolkits import by_name

MAX_PARCEL_BYTES = 64 << 20

_LEFT_OUT = "evals", "__pycache__"  # and whatever is hidden, such as `.env`

_ENTRIES = "agent.md", "agent.py"


class _Parcel(NamedTuple):
    """An agent's files, pickled with it for a process that may not have the project."""

    root: Path
    files: tuple[tuple[str, bytes], ...]  # by their paths under the root

    @classmethod
    def of(cls, root: Path, folders: Iterable[Path]) -> "_Parcel":
        """Pack these folders, and the modules of the package `server` that their code imports."""
        paths = [path for f in sorted(folders) if f.is_relative_to(root) for path in _files_in(f)]
        for path in paths:
            if path.suffix == ".py":
                paths += sorted({*_imported_by(path, root)} - {*paths})
        if sum(path.stat().st_size for path in paths) > MAX_PARCEL_BYTES:
            largest = max(paths, key=lambda path: path.stat().st_size)
            raise ConfigError(
                "An agent's files go into its pickle, and these are over "
                f"{MAX_PARCEL_BYTES >> 20} MiB. Move data such as {largest} to a volume."
            )
        return cls(root, tuple((p.relative_to(root).as_posix(), p.read_bytes()) for p in paths))

    def unpacked(self) -> Path:
        """Return the project's root if it is here and unchanged, or else a temporary copy."""
        try:
            if all((self.root / name).read_bytes() == data for name, data in self.files):
                return self.root
        except OSError:
            pass
        return Path(_copy(self).name)


@cache
def _copy(parcel: _Parcel) -> TemporaryDirectory[str]:
    folder = TemporaryDirectory(prefix="appkit-")
    for name, data in parcel.files:
        path = Path(folder.name, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return folder


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            yield path
        elif path.name not in _LEFT_OUT:
            yield from _files_in(path)


def _imported_by(file: Path, root: Path) -> Iterator[Path]:
    package = file.relative_to(root).parent.parts
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # not a module: perhaps a skill's template
        return
    names = [package]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [tuple(alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = (*start, *(node.module.split(".") if node.module else ()))
            names += [(*module, alias.name) for alias in node.names]
    for parts in (name for name in names if name[:1] == ("server",)):
        for path in (root.joinpath(*parts[:end]) for end in range(1, len(parts) + 1)):
            yield from filter(Path.is_file, (path / "__init__.py", Path(f"{path}.py")))


class _Origin(NamedTuple):
    folder: Path
    written_at: tuple[str, int]
    options: dict[str, Any]  # of `load_agent`
    settings: dict[str, Any]  # those of the agent, as they were loaded


@dataclass(frozen=True, eq=False, kw_only=True)
class LoadedAgent(AgentDefinition[Any]):
    origin: _Origin = field(repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "written_at", self.origin.written_at)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the agent as its source files, since another machine could not import them."""
        folder, _, options, loaded = self.origin
        changes = {k: v for k, v in _settings(self).items() if v is not loaded[k]}
        root, family = root_of(folder), AgentDefinition(**loaded)
        folders = {folder, *folders_of(family).values()}
        if any(agent.skills for agent in family_of(family)):
            folders.add(root / AGENTS / "skills")
        return _load_again, (_Parcel.of(root, folders), folder.relative_to(root), options, changes)


def load_agent(
    folder: str | os.PathLike[str], *, tools: Tools = (), default_model: Model | None = None
) -> AgentDefinition[Any]:
    """Load the agent in a folder, with its skills, and its sub-agents from the folders beside it.

    `server/server.py` is not run, so `tools` and `default_model` stand in for those of `Agents`.
    """
    check_model("default_model", default_model)
    path = Path(os.path.abspath(Path(folder).expanduser()))  # noqa: PTH100
    path = path.parent if path.name in _ENTRIES else path
    options = {"tools": tools, "default_model": default_model}
    # The folder itself may be a link, and then its project is where the link is.
    return _load(path.parent.resolve() / path.name, options, ())


def family_of(agent: AgentDefinition[Any]) -> list[AgentDefinition[Any]]:
    """List an agent and the sub-agents that are defined inside it, at any depth."""
    family = [agent]
    for member in family:
        inline = (c for c in member.sub_agents.values() if isinstance(c, AgentDefinition))
        family += [child for child in inline if child not in family]
    return family


def folders_of(agent: AgentDefinition[Any]) -> dict[AgentDefinition[Any], Path]:
    """Find the folders of an agent's family. A shared folder belongs to the topmost agent."""
    owners: dict[Path, AgentDefinition[Any]] = {}
    for member in family_of(agent):
        if isinstance(member, LoadedAgent):
            owners.setdefault(member.origin.folder, member)
        elif (folder := Path(member.written_at[0]).parent).parent.match(str(AGENTS)):
            owners.setdefault(folder, member)
    return {member: folder for folder, member in owners.items()}


def root_of(folder: Path) -> Path:
    in_project = any(folder.parent.match(str(place)) for place in (AGENTS, OLD_AGENTS))
    return folder.parents[2] if in_project else folder.parent


def _load(folder: Path, options: dict[str, Any], above: tuple[Path, ...]) -> LoadedAgent:
    if folder in above:
        cycle = " -> ".join(path.name for path in (*above, folder))
        raise ConfigError(f"an agent cannot delegate to itself: {cycle}")
    root = root_of(folder)
    importer.forget_edited()
    if not (found := agent_in(root, folder, by_name(options["tools"]))):
        beside = {p.parent.name for name in _ENTRIES for p in folder.parent.glob(f"*/{name}")}
        raise ConfigError(
            f"{folder} has no agent. That takes an agent.md or, under {AGENTS}, an agent.py. "
            + available(beside - {folder.name})
        )

    def completed(agent: AgentDefinition[Any]) -> AgentDefinition[Any]:
        children = {
            key: _load(folder.parent / child, options, (*above, folder))
            if isinstance(child, str)
            else completed(child)
            for key, child in agent.sub_agents.items()
        }
        agent = copy(agent)  # unlike `replace`, this keeps where it was written
        vars(agent).update(agents=children, model=agent.model or options["default_model"])
        return agent

    settings = _settings(completed(found.definition))
    written_at = (str(folder / "agent.md"), 1) if found.document else found.definition.written_at
    return LoadedAgent(**settings, origin=_Origin(folder, written_at, options, settings))


def _settings(agent: AgentDefinition[Any]) -> dict[str, Any]:
    return {f.name: getattr(agent, f.name) for f in fields(AgentDefinition) if f.init}


def _load_again(
    parcel: _Parcel, folder: Path, options: dict[str, Any], changes: dict[str, Any]
) -> AgentDefinition[Any]:
    return replace(load_agent(parcel.unpacked() / folder, **options), **changes)
