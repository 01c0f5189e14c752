"""The agents of the running app, from `on_ready`, a tool or a route. `app.agents` is the same."""

import builtins

from appkit.app import current_app
from appkit.core.definition import AgentDefinition
from appkit.core.messages import Thread
from appkit.registry.registry import RegisteredAgent

__all__ = ["get", "get_default", "get_threads", "list", "register", "reload", "unregister"]


def list() -> builtins.list[str]:
    return current_app().agents.list()


def get(name: str) -> RegisteredAgent | None:
    return current_app().agents.get(name)


def get_default() -> str | None:
    return current_app().agents.get_default()


async def register(name: str, definition: AgentDefinition) -> None:
    await current_app().agents.register(name, definition)


async def unregister(name: str) -> None:
    await current_app().agents.unregister(name)


async def reload() -> None:
    await current_app().agents.reload()


async def get_threads(user_id: str) -> builtins.list[Thread]:
    return await current_app().agents.get_threads(user_id)
