"""Loads a project into registries, and keeps what one load need not repeat for the next."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from pathlib import Path

from appkit.concurrency.blocking import in_thread
from appkit.core.definition import AgentDefinition
from appkit.errors import ConfigError, DefinitionError, available
from appkit.logs import log
from appkit.registry.discovery import AGENTS, Project, discover
from appkit.registry.linker import Linker, Resolver
from appkit.registry.options import skills_volume
from appkit.registry.registry import Registry
from appkit.registry.skills.library import SkillLibrary
from appkit.registry.toolkits import by_name


class Loader:
    def __init__(self, resolver: Resolver) -> None:
        self.options = options = resolver.options
        self.root: Path = resolver.settings.root
        self.skills = SkillLibrary(
            self.root,
            skills_volume(options),
            per_user=options.skill_credential_mode == "obo",
        )
        self._resolver = resolver

    async def scan(self) -> Project:
        ambient = by_name(self.options.tools)
        return await in_thread(lambda: self.with_skills(discover(self.root, ambient)))

    def with_skills(self, project: Project) -> Project:
        """Add the shared skills, and those in the agents' folders, to a project. It blocks."""
        scan, faults = self.skills.scan, project.faults
        project.skills = (
            scan(self.root / AGENTS / "skills", "bundle", faults) + self.skills.in_volume
        )
        for found in project.agents.values():
            found.skills = scan(found.folder / "skills", "agent", faults)
        return project

    async def build(self, project: Project, registered: Mapping[str, AgentDefinition]) -> Registry:
        """Build a registry, or raise one `DefinitionError` with all that is wrong."""
        definitions = self._definitions(project) | dict(registered)
        async with AsyncExitStack() as resources:
            linker = Linker(self._resolver, project, definitions, resources)
            agents = await linker.link_all()
            if faults := project.faults + linker.faults:
                raise DefinitionError(*faults)
            return Registry(agents, self._default(definitions, project), resources.pop_all())

    def _definitions(self, project: Project) -> dict[str, AgentDefinition]:
        definitions = {name: found.definition for name, found in project.agents.items()}
        for name, definition in self.options.agents.items():
            found = project.agents.get(name)
            if found is None or found.document:
                definitions[name] = definition
            if found:
                winner = "Agents(agents=...)" if found.document else "its agent.py"
                log.warning(f"agent '{name}' is defined twice; {winner} wins")
        return definitions

    def _default(self, definitions: Mapping[str, AgentDefinition], project: Project) -> str | None:
        if named := self.options.default_agent:
            if named not in definitions:
                raise ConfigError(f"default_agent '{named}' is no agent. {available(definitions)}")
            return named
        in_markdown = {f.definition for f in project.agents.values() if f.document}
        marked = sorted((d in in_markdown, name) for name, d in definitions.items() if d.default)
        return marked[0][1] if marked else next(iter(definitions), None)
