"""The plugin that hosts agents."""

from contextlib import AsyncExitStack
from functools import partial

from appkit.app import App
from appkit.concurrency.chores import Chore
from appkit.core.plugin import HOSTING, Plugin
from appkit.mcp.pool import McpPool
from appkit.plugins.lakebase import Lakebase
from appkit.plugins.watcher import reloading
from appkit.registry.loader import Loader, Resolver
from appkit.registry.options import AgentOptions
from appkit.runtime.api import AgentsApi
from appkit.runtime.housekeeping import delete_idle_threads
from appkit.runtime.runs import Runs
from appkit.runtime.scheduler import Scheduler
from appkit.runtime.supervisor import Supervisor
from appkit.runtime.turn import Services
from appkit.stores.choose import default_store, keep_private, open_ledger
from appkit.tracing.tracer import open_tracer
from appkit.workspace.people import People


class Agents(AgentOptions, Plugin):
    """Finds the agents in `server/agents/`, and runs them."""

    name = "agents"
    phase = HOSTING

    def loader(self, app: App) -> Loader:
        mcp = McpPool(self.mcp, app.settings.production)
        return Loader(Resolver(self, app.settings, app.plugins, mcp))

    async def setup(self, app: App) -> None:
        settings = app.settings
        store = default_store(settings) if self.thread_store is None else self.thread_store
        async with AsyncExitStack() as stack:
            ledger = await stack.enter_async_context(open_ledger(store, settings))
            services = Services(
                tracer=await stack.enter_async_context(open_tracer()),
                limits=self.limits,
                approval=self.approval,
                production=settings.production,
                hooks=self.hooks,
                admins=self.admins,
                people=People(self.groups, trusts_email=bool(settings.app_name)),
                books=ledger.books,
                files=ledger.files,
            )
            for plugin in app.plugins:
                if isinstance(plugin, Lakebase) and plugin.exposed:
                    await keep_private(ledger, plugin.address)
            supervisor = Supervisor(services, ledger, self.loader(app), settings.recovers)
            await stack.enter_async_context(supervisor)
            scheduler = await stack.enter_async_context(Scheduler(supervisor))
            app.agents_api = agents = AgentsApi(runs := Runs(supervisor, scheduler))
            if self.retention_days and settings.recovers:
                retention = Chore(partial(delete_idle_threads, runs, self.retention_days))
                (await stack.enter_async_context(retention)).within(0)
            if settings.recovers:  # for the uploads that earlier processes left
                ledger.files.sweeping.within(0)
            stack.callback(setattr, app, "agents_api", None)
            await agents.reload()
            if settings.reload:
                await stack.enter_async_context(reloading(agents, settings.root))
            self._running = stack.pop_all()

    async def shutdown(self) -> None:
        await self._running.aclose()
