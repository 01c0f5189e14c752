"""The hosts under test, and how to start each against the scripted model."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.driver import AGENT_OS, CHAT, RESPONSES, VERCEL_AI, Wire
from benchmarks.install import (
    NODE_PROJECT,
    PROGRAMS,
    RIVALS_PYTHON,
    ROOT,
    install_python_rivals,
    install_reference,
)
from benchmarks.process import DRIVER_CORE, HOST_CORE, Server, serve

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DISABLE_APPKIT_INTERNAL_TELEMETRY": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "AGNO_TELEMETRY": "false",
}


@dataclass(frozen=True)
class Host:
    label: str
    command: list[str]
    wire: Wire = CHAT
    cwd: Path = PROGRAMS
    env: Mapping[str, str] = field(default_factory=dict)
    install: Callable[[], None] = lambda: None
    python_rival: bool = False

    def start(self, model: Server) -> AbstractContextManager[Server]:
        env = {
            "DATABRICKS_APP_PORT": "{port}",
            "DATABRICKS_HOST": model.url,
            "DATABRICKS_TOKEN": "unused",
            "DATABRICKS_AUTH_TYPE": "pat",
            "OPENAI_BASE_URL": f"{model.url}/v1",
            "OPENAI_API_KEY": "unused",
            **NO_TELEMETRY,
            **self.env,
        }
        return serve(self.command, core=HOST_CORE, cwd=self.cwd, env=env)


def start_model() -> AbstractContextManager[Server]:
    command = [sys.executable, "-m", "benchmarks.model", "{port}"]
    return serve(command, core=DRIVER_CORE, cwd=ROOT, env={})


def _python_rival(label: str, module: str, wire: Wire) -> Host:
    uvicorn = [str(RIVALS_PYTHON), "-m", "uvicorn", "--port", "{port}", "--no-access-log"]
    command = [*uvicorn, f"{module}:app"]
    return Host(label, command, wire, install=install_python_rivals, python_rival=True)


HOSTS = {
    "ours": Host(
        "appkit",
        [sys.executable, "-m", "appkit", "serve", "--port", "{port}", "--trust-proxy"],
        cwd=PROGRAMS / "ours",
        env={
            "APPKIT_ENV": "production",
            "APPKIT_DATABASE_URL": "sqlite:///{scratch}/threads.db",
            "PYTHONPATH": str(ROOT),
        },
    ),
    "reference": Host(
        "TypeScript AppKit",
        ["node", "server.js"],
        cwd=NODE_PROJECT,
        env={"NODE_ENV": "production"},
        install=install_reference,
    ),
    "mlflow": _python_rival("MLflow AgentServer", "mlflow_host", RESPONSES),
    "pydantic-ai": _python_rival("Pydantic AI", "pydantic_ai_host", VERCEL_AI),
    "agno": _python_rival("Agno", "agno_host", AGENT_OS),
    "relay": Host("Bare relay", [sys.executable, "-m", "relay"]),
}
