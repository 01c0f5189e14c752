import os
import signal
from contextlib import AsyncExitStack

import aiohttp
import pytest
import structlog
from hypothesis import HealthCheck, settings

from appkit import AgentDefinition, Agents, Server, create_app
from appkit.stores import timing
from appkit.testing import ScriptedModel, serving
from appkit.tracing.logs import configure_logs
from tests.standin.models import Models
from tests.standin.responses import Responses
from tests.standin.sql import Warehouse
from tests.standin.workspace import Workspace

pytest_plugins = [
    "tests.support.blocking",
    "tests.support.company",
    "tests.support.databases",
    "tests.support.families",
    "tests.support.mlflow_server",
    "tests.support.postgres",
    "tests.support.processes",
    "tests.support.restarts",
    "tests.support.writes",
]

# A shell's background job ignores SIGINT, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test sees the developer's settings, or can reach their workspace."""
    for name in list(os.environ):
        if name.startswith(("DATABRICKS_", "APPKIT_", "OPENAI_", "MLFLOW_", "PG", "LAKEBASE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("DATABRICKS_HOST", "http://127.0.0.1:1")
    monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "pat")
    monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "no-such-databrickscfg"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def impatient(monkeypatch):
    """A write that fails is given up at once."""
    monkeypatch.setattr(timing, "RETRY_SECONDS", 0)


@pytest.fixture
def logs():
    """The log's entries, as dicts."""
    configure_logs(production=False)  # or capturing would pass for a program's own set-up, for good
    with structlog.testing.capture_logs() as entries:
        yield entries


@pytest.fixture
def model():
    """A model in the test's own process, with no replies yet."""
    return ScriptedModel()


@pytest.fixture
def models():
    """The models that the stand-in workspace serves."""
    return Models()


@pytest.fixture
def responses():
    return Responses()


@pytest.fixture
def warehouse():
    return Warehouse()


@pytest.fixture
def services():
    """Override it in a module, to give the stand-in workspace more than models."""
    return []


@pytest.fixture
async def workspace(models, services, monkeypatch):
    async with Workspace([models, *services]).running() as standin:
        for name, value in standin.environment.items():
            monkeypatch.setenv(name, value)
        yield standin


@pytest.fixture
async def serve(tmp_path):
    """Starts an app in `tmp_path`, and gives its client. The app is at `client.app`."""

    async def start(agents=None, *, plugins=(), server=None, model=None, settings=None, **options):
        agents = {"agent": agents} if isinstance(agents, AgentDefinition) else agents or {}
        all_plugins = [server or Server(), *plugins, Agents(agents=agents, **options)]
        app = create_app(all_plugins, root=tmp_path)
        app.overrides |= settings or {}
        client = await stack.enter_async_context(serving(app, model=model))
        client.app = app
        return client

    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def http():
    """For requests that our own client would never send."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield session
