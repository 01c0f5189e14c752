"""Tries the workspace, the thread store and the other services, with calls that only read."""

import os
import sqlite3
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from appkit.app import App
from appkit.cli.doctor.checks import Check, Verdict
from appkit.concurrency.blocking import in_thread
from appkit.core.settings import Settings, env
from appkit.errors import ConfigError
from appkit.plugins.analytics import WAREHOUSE_VARIABLE, Analytics
from appkit.plugins.files import Files, volumes_in_environment
from appkit.plugins.genie import SPACE_VARIABLE, Genie
from appkit.plugins.lakebase import LAKEBASE_VARIABLES, Lakebase
from appkit.registry.options import AgentOptions, skills_volume
from appkit.registry.registry import RegisteredAgent
from appkit.stores.choose import default_store
from appkit.stores.postgres import check_suits_threads, schema_for
from appkit.stores.schema import check_version
from appkit.stores.sqlite import SqliteThreadStore
from appkit.tracing.tracking import TrackingServer
from appkit.workspace import statements, volumes
from appkit.workspace.client import Workspace
from appkit.workspace.postgres import PostgresAddress, load_driver

if TYPE_CHECKING:
    import asyncpg

    from appkit.mcp.connection import McpConnection

STORE_FIX = "Check APPKIT_DATABASE_URL or, for Lakebase, the PG* variables and LAKEBASE_ENDPOINT."
HAS_RIGHTS = """SELECT COALESCE(
    (SELECT has_schema_privilege(oid, 'USAGE') AND has_schema_privilege(oid, 'CREATE')
        FROM pg_namespace WHERE nspname = $1),
    has_database_privilege(current_database(), 'CREATE'))"""


async def _login() -> Verdict:
    workspace = Workspace()
    me = await workspace.request("GET", "/api/2.0/preview/scim/v2/Me")
    return Verdict("ok", f"{me['userName']} at {(await workspace.login()).host}")


LOGIN = Check(
    "login",
    "",
    _login,
    "Run `databricks auth login --host URL`, and set DATABRICKS_CONFIG_PROFILE in .env.",
)


def toolkit_checks(app: App, options: AgentOptions) -> Iterator[Check]:
    for plugin in app.plugins:
        if isinstance(plugin, Analytics):
            if warehouse := plugin.warehouse_id or env(WAREHOUSE_VARIABLE):
                fix = f"Check {WAREHOUSE_VARIABLE}, and that you have CAN USE on the warehouse."
                yield Check("warehouse", warehouse, partial(_warehouse, warehouse), fix, True)
        elif isinstance(plugin, Files):
            yield from map(_volume_check, {**volumes_in_environment(), **plugin.volumes}.values())
        elif isinstance(plugin, Genie):
            for space in filter(None, plugin.spaces.values() or [env(SPACE_VARIABLE)]):
                fix = "Check the space's id, and that you have CAN RUN on it."
                yield Check("genie", space, partial(_genie, space), fix, True)
        elif isinstance(plugin, Lakebase) and plugin.exposed:
            fix = f"Check {', '.join(LAKEBASE_VARIABLES)} or PGPASSWORD, and your role there."
            yield Check("lakebase", "", _lakebase, fix, bool(env("LAKEBASE_ENDPOINT")))
    if volume := skills_volume(options):
        yield _volume_check(volume)


async def _warehouse(warehouse: str) -> Verdict:
    await statements.execute(Workspace(), warehouse, "SELECT 1")
    return Verdict("ok", "it ran SELECT 1")


def _volume_check(volume: str) -> Check:
    async def probe() -> Verdict:
        await volumes.list_folder(Workspace(), volumes.volume_path(volume), 1)
        return Verdict("ok", "it can be listed")

    fix = "Check the path, and that you have READ VOLUME, USE SCHEMA and USE CATALOG."
    return Check("volume", volume, probe, fix, needs_login=True)


async def _genie(space: str) -> Verdict:
    """Only read the space's title, because a question would leave a conversation behind."""
    found = await Workspace().request("GET", f"/api/2.0/genie/spaces/{space}")
    return Verdict("ok", f"its title is '{found['title']}'")


async def _lakebase() -> Verdict:
    if (address := PostgresAddress.lakebase()) is None:
        return Verdict("skipped", "no database is attached")
    async with _connected(address) as pool:
        return Verdict("ok", f"connected as {await pool.fetchval('SELECT current_user')}")


def mcp_connections(agents: Sequence[RegisteredAgent]) -> "list[McpConnection]":
    sources = dict.fromkeys(source for agent in agents for source in agent.sources.values())
    return cast("list[McpConnection]", list(sources))


def mcp_checks(agents: Sequence[RegisteredAgent]) -> Iterator[Check]:
    for connection in mcp_connections(agents):
        name, on_workspace = connection.server.name, connection.server.url.startswith("/")
        fix = "Check the server's address and your access to it, and that it is running."
        yield Check("mcp", name, partial(_mcp, connection, fix), fix, on_workspace)


async def _mcp(connection: "McpConnection", fix: str) -> Verdict:
    """Report on a connection that loading the agents has already tried."""
    if connection.trouble is not None:
        return Verdict("failed", connection.trouble, fix)
    if not (tools := connection.offer().tools):
        return Verdict("warning", "it lists no tools", "Check that you have access to any.")
    return Verdict("ok", f"it lists {len(tools)} tool(s)")


def mlflow_checks() -> Iterator[Check]:
    if experiment := env("MLFLOW_EXPERIMENT_ID"):
        fix = "Check MLFLOW_EXPERIMENT_ID and MLFLOW_TRACKING_URI, and your access there."
        on_workspace = env("MLFLOW_TRACKING_URI") in (None, "databricks")
        yield Check("mlflow", experiment, partial(_mlflow, experiment), fix, on_workspace)


async def _mlflow(experiment: str) -> Verdict:
    if not find_spec("mlflow"):
        return Verdict("failed", "its client is missing", "Install appkit with the extra [mlflow].")
    server = TrackingServer(Workspace())
    if not server.uri.startswith("databricks"):
        return Verdict("ok", f"traces go to '{(await server.experiment(experiment))['name']}'")
    if tables := (await server.destination(experiment)).table_prefix:
        return Verdict("ok", f"traces go to {tables} in Unity Catalog")
    detail = "spans go to cloud storage, which an app's network policy may block"
    return Verdict("warning", detail, "Use an experiment that keeps traces in Unity Catalog.")


def store_check(options: AgentOptions, settings: Settings) -> Check:
    """Look at the store from outside, because opening it would create or migrate its tables."""
    by_default = options.thread_store is None and not settings.database_url
    on_lakebase = by_default and bool(env("LAKEBASE_ENDPOINT"))
    return Check("store", "", partial(_store, options, settings), STORE_FIX, on_lakebase)


async def _store(options: AgentOptions, settings: Settings) -> Verdict:
    store = default_store(settings) if options.thread_store is None else options.thread_store
    if isinstance(store, SqliteThreadStore):
        place, version = f"SQLite at {store.path}", await in_thread(_sqlite_version, store.path)
    elif options.thread_store is None:
        url = settings.database_url
        schema = schema_for(url)
        address = PostgresAddress(url) if url else PostgresAddress.lakebase()
        assert address  # or the store would be SQLite
        place, version = f"PostgreSQL, schema {schema}", await _postgres_version(address, schema)
    else:
        return Verdict("skipped", f"opening your {type(store).__name__} could change it")
    check_version(version or 0)
    state = f"at version {version}" if version else "to be set up at the first start"
    return Verdict("ok", f"{place}, {state}")


def _sqlite_version(path: Path) -> int | None:
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
        raise ConfigError(f"{path} cannot be written.")
    if nearest != path:
        return None
    # Even a reader makes a log file beside the database, unless it is told that nobody writes.
    mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?{mode}", uri=True)) as database:
        if not database.execute("PRAGMA table_info(schema_version)").fetchall():
            return None
        [version] = database.execute("SELECT max(version) FROM schema_version").fetchone()
    return int(version or 0)


async def _postgres_version(address: PostgresAddress, schema: str) -> int | None:
    async with _connected(address) as pool:
        await check_suits_threads(pool)
        if not await pool.fetchval(HAS_RIGHTS, schema):
            raise ConfigError(f"The role must own the schema {schema}, or be allowed to create it.")
        table = f"{schema}.schema_version"
        if not await pool.fetchval("SELECT to_regclass($1)", table):
            return None
        return int(await pool.fetchval(f"SELECT max(version) FROM {table}") or 0)


@asynccontextmanager
async def _connected(address: PostgresAddress) -> AsyncIterator["asyncpg.Pool[Any]"]:
    await load_driver()
    try:
        async with await address.open_pool(1) as pool:
            yield pool
    except ValueError:  # the driver quotes what it cannot read, which may be the password
        raise ConfigError("The address is not like postgresql://USER@HOST:PORT/NAME.") from None
