"""Plugins: the parts that an app is made of, and the way that agents get shared tools."""

from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

from appkit.core.tools import Approval, Tool, check_approval, with_approval
from appkit.errors import ConfigError, available

HOSTING, SERVING = 1, 2  # the phases of Agents and Server

_BEFORE_SETUP = "_before_setup"  # on a plugin: the earlier values of what its `setup` has set
_ABSENT = object()


class Plugin:
    """Subclass it, set `name`, and mark methods with `@tool`."""

    name: str
    # Plugins start in this order and stop in reverse. Those above 0 only run inside an app.
    phase = 0

    async def setup(self, app: Any) -> None:
        """Open what the plugin needs. `app` is the `App`, or None under `run_agent`."""

    async def shutdown(self) -> None:
        """Close what `setup` opened."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what `setup` set, such as a token, which belongs to this process."""
        state = vars(self) | vars(self).get(_BEFORE_SETUP, {}) | {_BEFORE_SETUP: _ABSENT}
        return {name: value for name, value in state.items() if value is not _ABSENT}

    def get_agent_tools(self) -> Iterable[Tool]:
        """The plugin's tools, under their local names."""
        members = {n: m for cls in reversed(type(self).__mro__) for n, m in vars(cls).items()}
        marked = [n for n, m in members.items() if isinstance(_unwrapped(m), Tool)]
        return [getattr(self, name) for name in marked]

    def toolkit(
        self,
        *,
        only: Sequence[str] | None = None,
        exclude: Sequence[str] = (),
        prefix: str | None = None,
        rename: Mapping[str, str] | None = None,
        approval: Approval | None = None,
    ) -> dict[str, Tool]:
        """Choose some of the plugin's tools, under the names that an agent will know them by.

        `approval` becomes the rule of the tools that need approval or, if none does, of them all.
        """
        check_approval(approval)
        tools = {tool.name: tool for tool in self.get_agent_tools()}
        kept = tools.keys() if only is None else self._matching("only", only, tools)
        kept -= self._matching("except", exclude, tools)
        renamed = {
            local: new
            for old, new in (rename or {}).items()
            for local in self._matching("rename", [old], tools)
        }
        chosen: dict[str, Tool] = {}
        for local in filter(kept.__contains__, tools):
            name = renamed.get(local) or (f"{self.name}." if prefix is None else prefix) + local
            if name in chosen:
                raise ConfigError(f"rename gives two tools of '{self.name}' the name '{name}'")
            chosen[name] = replace(tools[local], name=name, of_plugin=True)
        return {tool.name: tool for tool in with_approval([*chosen.values()], approval)}

    def _matching(self, option: str, names: Sequence[str], tools: Mapping[str, Tool]) -> set[str]:
        """A bare name such as `read` matches `uploads.read` and `reports.read`."""
        matched: set[str] = set()
        for name in [names] if isinstance(names, str) else names:
            found = {name} if name in tools else {t for t in tools if t.endswith(f".{name}")}
            if not found:
                problem = f"plugin '{self.name}' has no tool '{name}' (in {option})"
                raise ConfigError(f"{problem}. {available(tools)}")
            matched |= found
        return matched


def _unwrapped(member: object) -> object:
    return member.__func__ if isinstance(member, classmethod | staticmethod) else member


def phase_of(plugin: object) -> int:
    """Return a plugin's phase, which a third party's plugin may leave out."""
    return getattr(plugin, "phase", Plugin.phase)


@asynccontextmanager
async def running(plugin: Any, app: Any) -> AsyncIterator[None]:
    """Set a plugin up, and shut it down at the end. It needs a name, but neither method."""
    if isinstance(plugin, type):
        raise ConfigError(f"{plugin.__name__} is not a plugin yet. Write {plugin.__name__}().")
    if not isinstance(getattr(plugin, "name", None), str):
        raise ConfigError(f"{plugin!r} is not a plugin. Pass an instance that has a `name`.")
    if hasattr(plugin, "setup"):
        with _noting_changes(plugin):
            await plugin.setup(app)
    try:
        yield
    finally:
        if hasattr(plugin, "shutdown"):
            await plugin.shutdown()


@contextmanager
def _noting_changes(plugin: object) -> Iterator[None]:
    state = vars(plugin) if isinstance(plugin, Plugin) else {}
    before = dict(state)
    try:
        yield
    finally:
        changed = {n: old for n, now in state.items() if (old := before.get(n, _ABSENT)) is not now}
        state[_BEFORE_SETUP] = changed | state.get(_BEFORE_SETUP, {})
