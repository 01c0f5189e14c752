"""Turns each of the ways in which an agent can ask for tools into a dict of tools by name."""

from collections.abc import Iterable, Mapping
from typing import Any

from appkit.core.arguments.signature import receiver_of
from appkit.core.definition import AnyTool
from appkit.core.hosted import HostedTool, McpServer
from appkit.core.plugin import Plugin, phase_of
from appkit.core.tools import Tool
from appkit.errors import ConfigError, available
from appkit.logs import log
from appkit.mcp.managed import server_for_record

_OR_BY_DEFAULT = "Add it to plugins=[...] or, in a project with no server/server.py, "
_HOW_TO_ADD = {
    "analytics": f"{_OR_BY_DEFAULT}set DATABRICKS_WAREHOUSE_ID.",
    "charts": f"{_OR_BY_DEFAULT}install the extra [charts].",
    "files": f"{_OR_BY_DEFAULT}set DATABRICKS_VOLUME_<KEY>.",
    "genie": f"{_OR_BY_DEFAULT}set DATABRICKS_GENIE_SPACE_ID.",
    "lakebase": "Add Lakebase(expose_as_agent_tool=...) to plugins=[...] in server/server.py.",
}


class Plugins:
    """The argument of `tools=lambda plugins:`. A plugin is an attribute of it, or an item."""

    def __init__(self, plugins: Iterable[Any]) -> None:
        self._plugins = {p.name: p for p in plugins if not phase_of(p)}

    def __getitem__(self, name: str) -> Any:
        if name not in self._plugins:
            advice = _HOW_TO_ADD.get(name, "Add it to plugins=[...].")
            raise ConfigError(f"no plugin '{name}'. {advice} {available(self._plugins)}")
        plugin = self._plugins[name]
        return plugin if hasattr(plugin, "toolkit") else _WithToolkit(plugin)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


class _WithToolkit(Plugin):
    """Stands in for a third party's plugin that only lists its tools."""

    def __init__(self, plugin: Any) -> None:
        self.name = plugin.name
        self._plugin = plugin

    def get_agent_tools(self) -> Iterable[Tool]:
        return getattr(self._plugin, "get_agent_tools", tuple)()


def plugin_names(plugins: Plugins) -> list[str]:
    return list(plugins._plugins)


def inherited(agent: str, plugins: Plugins) -> dict[str, AnyTool]:
    """Return the tools that their authors marked as safe to hand to any agent."""
    taken: dict[str, AnyTool] = {}
    skipped = []
    for plugin in map(plugins.__getitem__, plugin_names(plugins)):
        for name, tool in plugin.toolkit().items():
            if tool.auto_inheritable and not tool.gated and not isinstance(plugin, _WithToolkit):
                taken[name] = tool
            else:
                skipped.append(name)
    log.info("auto-inherited tools", agent=agent, tools=list(taken))
    if skipped:
        log.info("not auto-inherited; name them in tools to use them", agent=agent, tools=skipped)
    return taken


def by_name(tools: object) -> dict[str, AnyTool]:
    """Index tools from a list, or from a dict whose keys rename them."""
    if isinstance(tools, Mapping):
        checked = {str(key): _checked(tool) for key, tool in tools.items()}
        return {k: t.named(k) if isinstance(t, Tool) else t for k, t in checked.items()}
    if not isinstance(tools, list | tuple):
        raise ConfigError(f"tools must be a dict or a list, not {type(tools).__name__}")
    named: dict[str, AnyTool] = {}
    for tool in map(_checked, tools):
        name = tool.id if isinstance(tool, HostedTool) else tool.name
        if named.setdefault(name, tool) != tool:
            raise ConfigError(f"two tools are named '{name}'. Pass a dict to rename one.")
    return named


def _checked(tool: object) -> AnyTool:
    if isinstance(tool, Tool) and receiver_of(tool.function):
        raise ConfigError(f"the tool '{tool.name}' is a method. Take it from an instance.")
    if isinstance(tool, Tool | McpServer | HostedTool):
        return tool
    if isinstance(tool, Mapping) and "type" in tool:
        return server_for_record(tool)
    if isinstance(tool, Mapping):
        raise ConfigError("a toolkit is a dict of tools. Spread it: tools={**toolkit, ...}.")
    what = getattr(tool, "__name__", tool if isinstance(tool, str) else type(tool).__name__)
    raise ConfigError(f"'{what}' is not a tool. Put @tool on a function, and pass that function.")
