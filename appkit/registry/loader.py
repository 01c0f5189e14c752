"""Loads a project into a registry of agents that are ready to run.

It joins each definition to its model, tools, skills and sub-agents, and collects every fault.
"""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from inspect import isawaitable
from pathlib import Path, PurePath
from typing import Any
from weakref import WeakKeyDictionary

from appkit.concurrency.blocking import in_thread
from appkit.core.definition import (
    AgentDefinition,
    AnyTool,
    Model,
    OneModel,
    PromptContext,
    models_in,
)
from appkit.core.hosted import HostedTool, McpServer
from appkit.core.model import Adapter
from appkit.core.output import FINAL_ANSWER, Output, output_of
from appkit.core.settings import Settings, env
from appkit.core.tools import Tool, Toolset, tool
from appkit.errors import ConfigError, DefinitionError, Fault, available, did_you_mean
from appkit.logs import log
from appkit.mcp.managed import server_for_tool
from appkit.mcp.pool import McpPool
from appkit.models.adapters import adapter_for
from appkit.models.fallbacks import Fallbacks
from appkit.registry import toolkits
from appkit.registry.discovery import AGENTS, Project, discover
from appkit.registry.freshness import stamps_of_agents
from appkit.registry.importer import fault_of
from appkit.registry.options import AgentKind, AgentOptions, applies, skills_volume
from appkit.registry.prompt import system_prompt
from appkit.registry.registry import RegisteredAgent, Registry
from appkit.registry.skill_library import SkillLibrary
from appkit.registry.skills import Catalog
from appkit.registry.toolkits import Plugins, by_name

_Lineage = tuple[tuple[str, AgentDefinition], ...]


class Loader:
    """Scans the project, and builds a registry from it. It keeps what a reload need not repeat."""

    def __init__(self, resolver: "Resolver") -> None:
        self.options = options = resolver.options
        self.root: Path = resolver.settings.root
        self.skills = SkillLibrary(
            self.root,
            skills_volume(options),
            per_user=options.skill_credential_mode == "obo",
        )
        self._resolver = resolver

    async def scan(self) -> Project:
        return await in_thread(self._scan, by_name(self.options.tools))

    def _scan(self, ambient: Mapping[str, AnyTool]) -> Project:
        stamps = stamps_of_agents(self.root) if self._resolver.settings.project else {}
        project = self.with_skills(discover(self.root, ambient))
        project.stamps = stamps  # taken first, so that an edit during the scan shows as one
        return project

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
            linker = _Linker(self._resolver, project, definitions, resources)
            agents = await linker.link_all()
            if faults := project.faults + linker.faults:
                raise DefinitionError(*faults)
            default = self._default(definitions, project)
            return Registry(agents, default, project.stamps, resources.pop_all())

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


class Resolver:
    """Turns what a definition names, its model and its tools, into the things themselves."""

    def __init__(
        self, options: AgentOptions, settings: Settings, plugins: Iterable[Any], mcp: McpPool
    ) -> None:
        self.options = options
        self.settings = settings
        self.plugins = Plugins(plugins)
        self.mcp = mcp
        self._tools: WeakKeyDictionary[AgentDefinition, dict[str, AnyTool]] = WeakKeyDictionary()

    def tools_of(self, definition: AgentDefinition) -> dict[str, AnyTool]:
        """Return an agent's tools. A `tools` function is called once, even across reloads."""
        if definition not in self._tools:
            tools = definition.tools or ()
            self._tools[definition] = by_name(tools(self.plugins) if callable(tools) else tools)
        return self._tools[definition]

    async def adapter_of(self, name: str, definition: AgentDefinition) -> Adapter:
        if self.settings.stand_in_model:
            return self.settings.stand_in_model(name)
        models = models_in(definition.model or self._default_model())
        adapters = [await self._adapter(model) for model in models]
        return Fallbacks(adapters) if len(adapters) > 1 else adapters[0]

    async def _adapter(self, model: OneModel) -> Adapter:
        if isinstance(model, str):
            return adapter_for(model, self.settings.root)
        if not isawaitable(model):
            return model
        adapter = await _awaited(model)
        if not isinstance(adapter, Adapter):
            raise ConfigError(f"model gave {type(adapter).__name__}, not an adapter")
        return adapter

    def _default_model(self) -> Model:
        settings = self.settings
        model = settings.model or self.options.default_model
        model = model or env("DATABRICKS_SERVING_ENDPOINT_NAME")
        if not model and settings.production:
            raise ConfigError(
                "no model. Set `model` in the agent, or APPKIT_MODEL, Agents(default_model=...) "
                "or DATABRICKS_SERVING_ENDPOINT_NAME."
            )
        return model or "local"


_awaiting: WeakKeyDictionary[Any, asyncio.Future[Any]] = WeakKeyDictionary()


async def _awaited(model: Any) -> object:
    """Await a model and cache it. Several agents may share a coroutine, which runs only once."""
    if model not in _awaiting:
        _awaiting[model] = asyncio.ensure_future(model)
    result = _awaiting[model]
    return result.result() if result.done() else await asyncio.shield(result)


class _Linker:
    """Builds the agents of one registry. They may be used only if `faults` stays empty."""

    def __init__(
        self,
        resolver: Resolver,
        project: Project,
        definitions: Mapping[str, AgentDefinition],
        resources: AsyncExitStack,
    ) -> None:
        self.faults: list[Fault] = []
        self._resolver = resolver
        self._options = resolver.options
        self._project = project
        self._definitions = definitions
        self._resources = resources
        self._found = {found.definition: found for found in project.agents.values()}
        self._ids = {definition: name for name, definition in definitions.items()}
        self._linked: dict[tuple[str, AgentDefinition], RegisteredAgent | None] = {}
        self._wanted: list[tuple[RegisteredAgent, McpServer]] = []

    async def link_all(self) -> dict[str, RegisteredAgent]:
        agents = {name: await self._link(name, d, ()) for name, d in self._definitions.items()}
        await asyncio.gather(*(self._connect(*wanted) for wanted in self._wanted))
        for agent in filter(None, self._linked.values()):
            with self._blame(agent.definition, "baseSystemPrompt"):
                agent.prompt_and_tools()
        for agent in filter(None, agents.values()):
            with self._blame(agent.definition, "ephemeral"):
                if agent.definition.ephemeral and agent.asks_others:
                    raise ConfigError(
                        "an ephemeral agent stores nothing, so nobody else could be shown its "
                        "calls. Drop `ephemeral`, or the `by` of its tools' approval."
                    )
        return {name: agent for name, agent in agents.items() if agent}

    async def _link(
        self, name: str, definition: AgentDefinition, lineage: _Lineage
    ) -> RegisteredAgent | None:
        if (name, definition) not in self._linked:
            children = await self._children(definition, (*lineage, (name, definition)))
            tools: dict[str, AnyTool] = {}
            with self._blame(definition, "tools"):
                tools = self._tools(name, definition)
            agent = None
            with self._blame(definition, "model", "endpoint"):
                agent = await self._agent(name, definition, children)
            if agent:
                with self._blame(definition, "tools"):
                    self._give_tools(agent, tools)
                with self._blame(definition, "output"):
                    agent.output = _output(definition, tools)
            self._linked[name, definition] = agent
        return self._linked[name, definition]

    async def _children(
        self, parent: AgentDefinition, lineage: _Lineage
    ) -> dict[str, RegisteredAgent]:
        children = {}
        for key, child in parent.sub_agents.items():
            if isinstance(child, str) and child in self._project.broken:  # already a fault
                continue
            with self._blame(parent, "agents", value=key):
                definition = self._definitions.get(child) if isinstance(child, str) else child
                if not isinstance(definition, AgentDefinition):
                    raise ConfigError(f"no agent '{key}'. {available(self._definitions)}")
                name = child if isinstance(child, str) else self._ids.get(definition, key)
                if any(definition is ancestor for _, ancestor in lineage):
                    cycle = " -> ".join([*(n for n, _ in lineage), name])
                    raise ConfigError(f"an agent cannot delegate to itself: {cycle}")
                if linked := await self._link(name, definition, lineage):
                    children[key] = linked
        return children

    def _tools(self, name: str, definition: AgentDefinition) -> dict[str, AnyTool]:
        asks_for_none = definition.tools is None and not definition.agents
        if asks_for_none and applies(self._options.auto_inherit_tools, self._kind(definition)):
            return toolkits.inherited(name, self._resolver.plugins)
        return self._resolver.tools_of(definition)

    async def _agent(
        self, name: str, definition: AgentDefinition, children: dict[str, RegisteredAgent]
    ) -> RegisteredAgent:
        catalog = self._catalog(definition)
        base = definition.base_system_prompt
        base = self._options.base_system_prompt if base is None else base
        plugins = toolkits.plugin_names(self._resolver.plugins)

        def write_prompt(tools: Toolset) -> str:
            context = PromptContext(name, plugins, tools.names)
            skills = catalog.prompt if tools else ""
            return system_prompt(base, context, _fixed_instructions(definition), skills)

        adapter = await self._resolver.adapter_of(name, definition)
        parts = name, definition, adapter, children, catalog, write_prompt
        return RegisteredAgent(*parts, tells_date=base is None)

    def _give_tools(self, agent: RegisteredAgent, tools: dict[str, AnyTool]) -> None:
        delegates = [_delegate(key, child.definition) for key, child in agent.children.items()]
        if clash := next((t.name for t in delegates if t.name in tools), None):
            raise ConfigError(f"'{clash}' names both a tool and a sub-agent")
        as_user = self._options.skill_credential_mode == "obo" or None
        readers = [replace(t, requires_user_context=as_user) for t in agent.catalog.tools]
        tools = tools | {t.name: t for t in (*delegates, *readers)}
        if getattr(agent.adapter, "hosts_tools", False):
            agent.hosted_tools = [t for t in tools.values() if isinstance(t, HostedTool)]
            if hidden := [key for key, t in tools.items() if not isinstance(t, HostedTool)]:
                log.warning("this model takes hosted tools only", agent=agent.id, ignored=hidden)
            return
        agent.own_tools = [t for t in tools.values() if isinstance(t, Tool)]
        servers: dict[str, McpServer] = {}
        for key, remote in tools.items():
            server = server_for_tool(key, remote) if isinstance(remote, HostedTool) else remote
            if isinstance(server, McpServer) and servers.setdefault(server.name, server) != server:
                raise ConfigError(f"two MCP servers are named '{server.name}'")
        agent.rules = {name: server.approval for name, server in servers.items()}
        # Agents with different rules for one server still share its connection.
        self._wanted += [(agent, replace(server, approval=None)) for server in servers.values()]

    async def _connect(self, agent: RegisteredAgent, server: McpServer) -> None:
        with self._blame(agent.definition, "tools"):
            source = self._resolver.mcp.use(server)
            agent.sources[server.name] = await self._resources.enter_async_context(source)

    def _catalog(self, definition: AgentDefinition) -> Catalog:
        found, shared = self._found.get(definition), self._project.skills
        own = found.skills if found else ()
        known = {s.name for s in (*own, *shared)} if definition.skills else set()
        for name in definition.skills:
            if name not in known:
                problem = ConfigError(f"no skill '{name}'. {did_you_mean(name, known)}")
                log.warning(str(self._fault(definition, problem, ("skills",), name)))
        if not applies(self._options.auto_inherit_skills, self._kind(definition)):
            wanted = set(definition.skills)
            shared = [skill for skill in shared if skill.name in wanted] if wanted else ()
        return Catalog([*own, *shared])

    def _kind(self, definition: AgentDefinition) -> AgentKind:
        found = self._found.get(definition)
        return "file" if found and found.document else "code"

    @contextmanager
    def _blame(self, definition: AgentDefinition, *keys: str, value: str = "") -> Iterator[None]:
        """Record a failure as a fault of `definition`, at the first of `keys` that it has."""
        try:
            yield
        except DefinitionError as error:
            self.faults += error.faults
        except Exception as error:  # the user's own functions run in here
            self.faults.append(self._fault(definition, error, keys, value))

    def _fault(
        self, definition: AgentDefinition, error: Exception, keys: tuple[str, ...], value: str
    ) -> Fault:
        file, line = definition.written_at
        fault = fault_of(error, self._resolver.settings.root, PurePath(file), line)
        found = self._found.get(definition)
        if not (found and found.document):
            return fault
        key = next((key for key in keys if key in found.document.fields), "")
        return found.document.fault(fault.message, key, value)


def _fixed_instructions(definition: AgentDefinition) -> str:
    return "" if callable(definition.instructions) else definition.instructions


_outputs: WeakKeyDictionary[AgentDefinition, Output] = WeakKeyDictionary()


def _output(definition: AgentDefinition, tools: Mapping[str, AnyTool]) -> Output | None:
    """Compile an agent's output type, once, however often `run_agent` links the agent."""
    if definition.output is None:
        return None
    if FINAL_ANSWER in tools:
        raise ConfigError(f"an agent with `output` cannot have a tool named '{FINAL_ANSWER}'")
    try:
        return _outputs.get(definition) or _outputs.setdefault(
            definition, output_of(definition.output)
        )
    except ConfigError as error:
        raise ConfigError(f"output: {error}") from None


def _delegate(key: str, child: AgentDefinition) -> Tool:
    about = child.description or _fixed_instructions(child)[:120]
    return replace(_hand_over, name=f"agent-{key}", description=about, sub_agent=key)


@tool(effect="read")
def _hand_over(input: str) -> None:
    """Lends its arguments to every sub-agent's tool. The run never calls it.

    Args:
        input: The task, with all that the agent needs to know. It sees nothing else.
    """
