"""An app's agents, as its own code sees and changes them."""

import asyncio
import builtins
from collections.abc import Mapping

from appkit.core.definition import AgentDefinition
from appkit.core.errors import ConfigError, available
from appkit.core.messages import Thread, ThreadSummary
from appkit.registry.discovery import Project
from appkit.registry.loader import Loader
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.supervisor import Supervisor


class AgentsApi:
    """Each change builds a whole new registry first, so one that fails changes nothing."""

    def __init__(self, supervisor: Supervisor, loader: Loader) -> None:
        self.supervisor = supervisor
        self._loader = loader
        self._project = Project()
        self._registered: Mapping[str, AgentDefinition] = {}
        self._changing = asyncio.Lock()

    def list(self) -> builtins.list[str]:
        return [*self.supervisor.registry.agents]

    def get(self, name: str) -> RegisteredAgent | None:
        return self.supervisor.registry.agents.get(name)

    def get_default(self) -> str | None:
        return self.supervisor.registry.default

    async def register(self, name: str, definition: AgentDefinition) -> None:
        """Add an agent, or replace the one of that name. It outlasts reloads."""
        if not (name and isinstance(name, str) and isinstance(definition, AgentDefinition)):
            raise ConfigError("register takes a name and the result of create_agent(...)")
        async with self._changing:
            await self._publish(self._project, {**self._registered, name: definition})

    async def unregister(self, name: str) -> None:
        async with self._changing:
            if name not in self._registered:
                raise ConfigError(f"'{name}' was not registered. {available(self._registered)}")
            others = {other: d for other, d in self._registered.items() if other != name}
            await self._publish(self._project, others)

    async def reload(self, *, skills_volume: bool = True) -> None:
        """Read the project's folders again and, unless told not to, the skills volume."""
        async with self._changing:
            if skills_volume:
                await self._loader.skills.fetch_volume()
            await self._publish(await self._loader.scan(), self._registered)

    async def get_threads(self, user_id: str) -> builtins.list[Thread]:
        """All of a user's threads, the newest first."""
        store = self.supervisor.services.ledger.store
        listed: builtins.list[ThreadSummary] = []
        last = None
        while page := await store.list(user_id, 1000, last):
            listed += page
            last = page[-1].updated_at, page[-1].id
        return [thread for summary in listed if (thread := await store.get(summary.id, user_id))]

    async def _publish(self, project: Project, registered: Mapping[str, AgentDefinition]) -> None:
        registry = await self._loader.build(project, registered)
        self._project, self._registered = project, registered
        await self.supervisor.swap(registry)
