"""The plugin that listens for HTTP."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from yarl import URL

from appkit.app import App
from appkit.core.plugin import SERVING, Plugin
from appkit.core.settings import Settings, env
from appkit.errors import ConfigError
from appkit.web import connections, cors
from appkit.web.application import web_application
from appkit.web.identity import ApiKey, choose_identity
from appkit.web.pages import client_routes

BACKLOG = 4096
FLUSH_SECONDS = 0.25  # by then every run has ended, and only its last bytes are on their way


@dataclass(kw_only=True, eq=False)
class Server(Plugin):
    """`--host` and `--port` beat the options here, and those beat the environment."""

    host: str | None = None
    port: int | None = None
    static_path: str | Path | None = None  # a client of your own, in place of the chat page
    routes: Iterable[web.AbstractRouteDef] = ()
    allowed_origins: Iterable[str] = ()  # of front ends that are served from elsewhere

    name = "server"
    phase = SERVING

    def __post_init__(self) -> None:
        self.allowed_origins = cors.checked_origins(self.allowed_origins)

    async def setup(self, app: App) -> None:
        settings = app.settings
        host = settings.host or self.host or ("0.0.0.0" if settings.app_name else "127.0.0.1")
        port = self._port(settings)
        self.identity = choose_identity(settings, host)
        self._runs = app.agents_api.runs if app.agents_api else None
        agents = self._runs.supervisor.registry.agents.values() if self._runs else ()
        if isinstance(self.identity, ApiKey) and (
            asking := [a.id for a in agents if a.asks_others]
        ):
            raise ConfigError(
                f"The agent '{asking[0]}' has Approval(by=...), but under an API key all callers "
                "are one user, so nobody else could decide. Run behind a proxy that names users."
            )
        routes = [*self.routes, *await client_routes(settings.root, self.static_path)]
        application = web_application(settings, self.identity, self._runs, routes)
        cors.allow(application, frozenset(self.allowed_origins))
        self._runner = web.AppRunner(
            application,
            access_log=None,
            handler_cancellation=True,  # so that a handler learns at once that its client has left
            keepalive_timeout=connections.IDLE_SECONDS,
            shutdown_timeout=FLUSH_SECONDS,
        )
        await self._runner.setup()
        assert self._runner.server
        door, loop = connections.Door(self._runner.server), asyncio.get_running_loop()
        try:
            self._listener = await loop.create_server(door, host, port, backlog=BACKLOG)
        except (OSError, OverflowError) as error:
            await self._runner.cleanup()
            problem = f"Cannot listen on {host}:{port} ({error})."
            raise ConfigError(f"{problem} Choose another with --host or --port.") from None
        self._watchdog = asyncio.create_task(door.drop_stalled())
        reachable = "127.0.0.1" if host in ("0.0.0.0", "::") else host
        port = self._listener.sockets[0].getsockname()[1]
        app.url = str(URL.build(scheme="http", host=reachable, port=port))

    async def shutdown(self) -> None:
        if self._runs:  # while the port is open, so that approvals and resumes get through
            await self._runs.supervisor.drain()
        self._watchdog.cancel()
        self._listener.close()
        await self._runner.cleanup()

    def _port(self, settings: Settings) -> int:
        given = next((port for port in (settings.port, self.port) if port is not None), None)
        port = str(given) if given is not None else env("DATABRICKS_APP_PORT") or "8000"
        if not port.isdecimal() or int(port) > 65535:
            raise ConfigError(f"The port is '{port}'. It must be a number up to 65535.")
        return int(port)
