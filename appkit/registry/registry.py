"""Agents that are ready to run, and the snapshot that holds them."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain

from appkit.core import history
from appkit.core.definition import AgentDefinition
from appkit.core.hosted import HostedTool, Offer, Outage, ToolSource
from appkit.core.messages import Message
from appkit.core.model import Adapter
from appkit.core.output import Output
from appkit.core.tools import Approval, RunContext, Tool, Toolset, with_approval
from appkit.errors import RequestError
from appkit.registry.freshness import Stamps
from appkit.registry.prompt import with_servers
from appkit.registry.skills import Catalog

KEPT_PROMPTS = 16  # more than one only where an MCP server offers users different tools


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
    # Each MCP server's approval rule.
    rules: dict[str, Approval | None] = field(default_factory=dict)
    output: Output | None = field(default=None, repr=False)
    tells_date: bool = False  # as the built-in base prompt does

    def __post_init__(self) -> None:
        self._cached = lru_cache(KEPT_PROMPTS)(self._prompt_and_tools)

    def prompt_and_tools(
        self, user_id: str | None = None, principals: Collection[str] | None = None
    ) -> tuple[str, Toolset]:
        """Return the system prompt and the tools, which are cached until an MCP server changes.

        With `principals`, the sub-agents that allow none of them are left out.
        """
        servers = tuple(
            [(n, s.offer(user_id), not s.outage) for n, s in sorted(self.sources.items())]
        )
        if principals is None or not self.restrictions:
            return self._cached(servers, ())
        closed = (key for key, child in self.children.items() if not child.allows(principals))
        return self._cached(servers, tuple(closed))

    def _prompt_and_tools(
        self, servers: tuple[tuple[str, Offer, bool], ...], closed: tuple[str, ...]
    ) -> tuple[str, Toolset]:
        own = (tool for tool in self.own_tools if tool.sub_agent not in closed)
        remote = (with_approval(offer.tools, self.rules.get(name)) for name, offer, _ in servers)
        tools = Toolset(chain(*remote, own))
        return with_servers(self.write_prompt(tools), servers), tools

    def allows(self, principals: Collection[str]) -> bool:
        allow = self.definition.allow
        return allow is None or any(name in principals for name in allow)

    @cached_property
    def restrictions(self) -> list[Sequence[str]]:
        """The `allow` lists in this agent's family."""
        return [a.definition.allow for a in self.family() if a.definition.allow is not None]

    @property
    def asks_others(self) -> bool:
        """Whether an approval rule in this agent's family names who decides."""
        rules = (
            r for a in self.family() for r in (*a.rules.values(), *(t.approval for t in a.tools))
        )
        return any(rule and rule.by for rule in rules)

    @cached_property
    def briefings(self) -> list[Callable[[RunContext], Awaitable[str]]]:
        return [*dict.fromkeys(tool.briefing for tool in self.own_tools if tool.briefing)]

    @cached_property
    def takes_result_ids(self) -> bool:
        return any(tool.takes_result_ids for a in self.family() for tool in a.own_tools)

    @cached_property
    def has_hooks(self) -> bool:
        return any(agent.definition.hooks for agent in self.family())

    def outages(self) -> list[Outage]:
        """The MCP servers of this agent's family that are unavailable now."""
        return list(dict.fromkeys(s.outage for s in self._family_sources if s.outage))

    def awaits_tools(self) -> bool:
        """Whether an MCP server of this agent's family has never yet listed its tools."""
        return not all(source.has_listed for source in self._family_sources)

    @cached_property
    def _family_sources(self) -> list[ToolSource]:
        return [source for agent in self.family() for source in agent.sources.values()]

    @property
    def tools(self) -> Toolset:
        return self.prompt_and_tools()[1]

    def family(self, principals: Collection[str] | None = None) -> list["RegisteredAgent"]:
        """List this agent and all sub-agents below it.

        With `principals`, only those open to them.
        """
        found = [self]
        for agent in found:
            open_to = (
                c for c in agent.children.values() if principals is None or c.allows(principals)
            )
            found += [child for child in open_to if child not in found]
        return found


class Registry:
    """A set of agents that never changes.

    Its MCP connections close once it has been replaced and its last run has ended.
    """

    def __init__(
        self,
        agents: Mapping[str, RegisteredAgent],
        default: str | None,
        stamps: Stamps,
        resources: AsyncExitStack,
    ) -> None:
        self.agents = agents
        self.default = default
        self.stamps = stamps
        self._resources = resources

    def find(self, agent_id: str | None) -> RegisteredAgent:
        agent = self.agents.get(agent_id or self.default or "")
        if agent is None:
            raise RequestError(
                f'Agent "{agent_id}" not found' if agent_id else "No agent registered"
            )
        return agent

    def of_thread(self, messages: Sequence[Message]) -> RegisteredAgent:
        """The agent for a follow-up that names none: the thread's last, if there is a choice."""
        last = history.last_agent(messages) if len(self.agents) > 1 else None
        if last and last not in self.agents:
            raise RequestError(f'This thread\'s agent, "{last}", is gone. Name another to go on.')
        return self.find(last)

    async def close(self) -> None:
        await self._resources.aclose()
