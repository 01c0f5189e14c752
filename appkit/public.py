"""The public names, which users import from `appkit`."""

from appkit import agents, supervisor_tools
from appkit.app import App, create_app
from appkit.core import events
from appkit.core.caller import Caller
from appkit.core.definition import AgentDefinition, PromptContext, create_agent
from appkit.core.files import File
from appkit.core.hooks import Hooks
from appkit.core.hosted import mcp_server
from appkit.core.messages import FileRef, Message, Source, Thread, ThreadSummary, Usage
from appkit.core.model import Adapter, Finish, ModelRequest, RequestedCall
from appkit.core.plugin import Plugin
from appkit.core.policy import ApprovalPolicy, Limits, McpPolicy
from appkit.core.results.sources import Documents
from appkit.core.store import ThreadStore
from appkit.core.tools import Approval, RunContext, Tool, ToolContext, tool
from appkit.errors import (
    AppKitError,
    ConfigError,
    ContextTooLong,
    ModelError,
    Refused,
    ToolError,
    WorkspaceError,
)
from appkit.models.adapters import DatabricksAdapter, OpenAIAdapter
from appkit.plugins.agents import Agents
from appkit.plugins.analytics import Analytics
from appkit.plugins.charts import Charts
from appkit.plugins.files import Files
from appkit.plugins.genie import Genie
from appkit.plugins.lakebase import Lakebase
from appkit.plugins.memory import Memory
from appkit.plugins.server import Server
from appkit.registry.folder import load_agent
from appkit.standalone.batch import run_batch, run_batch_sync, stream_batch, stream_batch_sync
from appkit.standalone.run import (
    RunFailed,
    run_agent,
    run_agent_sync,
    stream_agent,
)
from appkit.standalone.runner import RunResult
from appkit.stores.in_memory import MemoryThreadStore
from appkit.stores.postgres import PostgresThreadStore
from appkit.stores.sqlite import SqliteThreadStore
from appkit.web.identity import get_caller

__all__ = [
    "Adapter",
    "AgentDefinition",
    "Agents",
    "Analytics",
    "App",
    "AppKitError",
    "Approval",
    "ApprovalPolicy",
    "Caller",
    "Charts",
    "ConfigError",
    "ContextTooLong",
    "DatabricksAdapter",
    "Documents",
    "File",
    "FileRef",
    "Files",
    "Finish",
    "Genie",
    "Hooks",
    "Lakebase",
    "Limits",
    "McpPolicy",
    "Memory",
    "MemoryThreadStore",
    "Message",
    "ModelError",
    "ModelRequest",
    "OpenAIAdapter",
    "Plugin",
    "PostgresThreadStore",
    "PromptContext",
    "Refused",
    "RequestedCall",
    "RunContext",
    "RunFailed",
    "RunResult",
    "Server",
    "Source",
    "SqliteThreadStore",
    "Thread",
    "ThreadStore",
    "ThreadSummary",
    "Tool",
    "ToolContext",
    "ToolError",
    "Usage",
    "WorkspaceError",
    "agents",
    "create_agent",
    "create_app",
    "events",
    "get_caller",
    "load_agent",
    "mcp_server",
    "run_agent",
    "run_agent_sync",
    "run_batch",
    "run_batch_sync",
    "stream_agent",
    "stream_batch",
    "stream_batch_sync",
    "supervisor_tools",
    "tool",
]
