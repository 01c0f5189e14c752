"""Finds the agents in a project's folders. It blocks, so it runs in a thread."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path, PurePath
from types import ModuleType

from msgspec import Struct, field

from appkit.core.definition import AgentDefinition, AnyTool
from appkit.errors import DefinitionError, Fault
from appkit.logs import log
from appkit.registry import agent_md, frontmatter, importer
from appkit.registry.frontmatter import MarkdownFile
from appkit.registry.skills import Skill

AGENTS = PurePath("server/agents")
OLD_AGENTS = PurePath("config/agents")

_parse = lru_cache(maxsize=2048)(frontmatter.parse)


class FoundAgent(Struct):
    """An agent that was found in a folder."""

    definition: AgentDefinition
    folder: Path
    document: MarkdownFile | None = None  # for a markdown agent
    skills: Sequence[Skill] = ()
    missing: Sequence[str] = ()  # what it asks for that only Claude Code has


class Project(Struct):
    """What the folders held at one moment."""

    agents: dict[str, FoundAgent] = field(
        default_factory=dict
    )  # markdown ones first, each kind by id
    skills: Sequence[Skill] = ()  # the shared ones
    broken: set[str] = field(default_factory=set)
    faults: list[Fault] = field(default_factory=list)
    stamps: dict[Path, int] = field(default_factory=dict)  # see freshness.py


def discover(root: Path, ambient: Mapping[str, AnyTool]) -> Project:
    project = Project()
    found: dict[str, FoundAgent] = {}
    with importer.afresh(root):
        for name, folder in sorted(_folders(root, project.faults).items()):
            try:
                if agent := agent_in(root, folder, ambient):
                    found[name] = agent
            except DefinitionError as error:
                project.broken.add(name)
                project.faults += error.faults
    project.agents = dict(sorted(found.items(), key=lambda item: item[1].document is None))
    _warn_of_missing(found)
    return project


def _warn_of_missing(agents: Mapping[str, FoundAgent]) -> None:
    if names := [name for name, agent in agents.items() if agent.missing]:
        missing = (thing for name in names for thing in agents[name].missing)
        log.warning(
            f"Only Claude Code has {frontmatter.a_few(missing)}. These agents run without, on the "
            f"default model unless they name another: {frontmatter.a_few(names)}."
        )


def _folders(root: Path, faults: list[Fault]) -> dict[str, Path]:
    folders = {}
    for path in _visible(root / OLD_AGENTS):
        if (path / "agent.md").is_file():
            _warn_once(f"{OLD_AGENTS} is deprecated. Move its folders to {AGENTS}.", root)
            folders[path.name] = path
    for path in _visible(root / AGENTS):
        shown = path.relative_to(root)
        if path.is_file():
            if path.suffix == ".md" and path.stem.upper() not in ("README", "AGENTS", "CLAUDE"):
                advice = f"an agent needs a folder. Move this to {AGENTS / path.stem}/agent.md."
                faults.append(Fault(advice, shown))
            _warn_if_misplaced(path, root, AGENTS / path.stem)
        elif not ((path / "agent.md").is_file() or (path / "agent.py").is_file()):
            for near in path.glob("[Aa][Gg][Ee][Nn][Tt]*.*"):
                log.warning(f"{shown / near.name} is not loaded. Name it agent.md or agent.py.")
            _warn_if_misplaced(path / f"{path.name}.py", root, shown)
        elif path.name == "skills":
            faults.append(Fault("this name is kept for shared skills. Rename the folder.", shown))
        else:
            folders[path.name] = path
    return folders


def _warn_if_misplaced(path: Path, root: Path, folder: PurePath) -> None:
    """Any module may lie here for agents to import, so only one that makes an agent is named."""
    if path.suffix == ".py" and path.is_file() and b"create_agent(" in path.read_bytes():
        shown = path.relative_to(root)
        log.warning(f"{shown} is not served. To serve its agent, move it to {folder}/agent.py.")


def _visible(folder: Path) -> Iterator[Path]:
    return (path for path in sorted(folder.glob("*")) if not path.name.startswith("."))


@cache
def _warn_once(message: str, root: Path) -> None:
    log.warning(message)


def agent_in(root: Path, folder: Path, ambient: Mapping[str, AnyTool]) -> FoundAgent | None:
    shown = folder.relative_to(root)
    definition = None
    if shown.parent == AGENTS and (folder / "agent.py").is_file():
        definition = _exported(importer.import_file(root, folder / "agent.py"), shown / "agent.py")
    if not (folder / "agent.md").is_file():
        return FoundAgent(definition, folder) if definition else None
    if definition:
        raise DefinitionError(Fault("both agent.md and agent.py define it. Keep one.", shown))
    source = shown / "agent.md"
    document = _parse(frontmatter.read(root / source, source), source)
    document, missing = agent_md.from_claude_code(document, ambient)
    return FoundAgent(agent_md.definition_of(document, ambient), folder, document, missing=missing)


def _exported(module: ModuleType, source: PurePath) -> AgentDefinition | None:
    agents = {name: a for name, a in vars(module).items() if isinstance(a, AgentDefinition)}
    children = [child for a in agents.values() for child in a.sub_agents.values()]
    tops = {agent: name for name, agent in agents.items() if agent not in children}
    named = agents.get("agent")
    # The name `agent` wins, unless it was imported from a neighbour to be a sub-agent.
    if named and (named in tops or named.written_at[0] == module.__file__):
        return named
    if len(tops) > 1:
        problem = f"it has several agents ({', '.join(tops.values())}). Name one of them `agent`."
        raise DefinitionError(Fault(problem, source))
    if not tops:
        log.warning(f"{source} is skipped: it has no `agent = create_agent(...)`.")
    return next(iter(tops), None)
