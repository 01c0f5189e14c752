"""Agents that are ready to run, and the snapshot that holds them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from itertools import chain

from appkit.core.definition import AgentDefinition
from appkit.core.errors import RequestError
from appkit.core.hosted import HostedTool
from appkit.core.model import Adapter
from appkit.core.tools import Tool, Toolset, ToolSource
from appkit.registry.skills.catalog import Catalog


@dataclass(eq=False)
class RegisteredAgent:
    id: str
    definition: AgentDefinition
    adapter: Adapter
    children: Mapping[str, "RegisteredAgent"]
    catalog: Catalog
    write_prompt: Callable[[Toolset], str] = field(repr=False)
    own_tools: Sequence[Tool] = field(default=(), repr=False)
    hosted_tools: Sequence[HostedTool] = ()
    sources: dict[str, ToolSource] = field(default_factory=dict)  # its MCP servers, by name

    def __post_init__(self) -> None:
        self._offered: list[tuple[Tool, ...]] | None = None

    def equipment(self) -> tuple[str, Toolset]:
        """The system prompt and the tools. Both are made again only when a source changes."""
        offered = [self.sources[name].tools for name in sorted(self.sources)]
        if offered != self._offered:
            tools = Toolset(chain(*offered, self.own_tools))
            self._equipment, self._offered = (self.write_prompt(tools), tools), offered
        return self._equipment

    @property
    def tools(self) -> Toolset:
        return self.equipment()[1]

    def family(self) -> list["RegisteredAgent"]:
        """This agent and every one that it can reach."""
        found = [self]
        for agent in found:
            found += [child for child in agent.children.values() if child not in found]
        return found


class Registry:
    """Never changes. Its MCP connections close once it is replaced and its last run has ended."""

    def __init__(
        self, agents: Mapping[str, RegisteredAgent], default: str | None, resources: AsyncExitStack
    ) -> None:
        self.agents = agents
        self.default = default
        self._resources = resources
        self._holders = 1

    def find(self, agent_id: str | None) -> RegisteredAgent:
        agent = self.agents.get(agent_id or self.default or "")
        if agent is None:
            raise RequestError(
                f'Agent "{agent_id}" not found' if agent_id else "No agent registered"
            )
        return agent

    def hold(self) -> None:
        self._holders += 1

    async def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            await self._resources.aclose()
