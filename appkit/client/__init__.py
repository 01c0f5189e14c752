"""Our one client for an app's HTTP API. The terminal chat, evals and tests all use it."""

from appkit.client.chat import Chat, ToolUse
from appkit.client.client import Client
from appkit.client.connection import ApiError

__all__ = ["ApiError", "Chat", "Client", "ToolUse"]
