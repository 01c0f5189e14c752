"""The plugin that lets agents query the app's Lakebase database, as the app."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from typing import Any, NotRequired, TypedDict

from appkit.concurrency.resources import Shared
from appkit.concurrency.shares import UserSemaphores
from appkit.core.caller import Caller
from appkit.core.files import Recipe
from appkit.core.plugin import Plugin
from appkit.core.results.spreadsheet import Batches
from appkit.core.text import MAX_RESULT_CHARS
from appkit.core.tools import Tool, ToolContext, tool
from appkit.errors import ConfigError, available
from appkit.logs import log
from appkit.plugins.sql import require_read_only
from appkit.workspace.postgres import PostgresAddress, load_driver
from appkit.workspace.tables import MAX_ROWS, table_result

LAKEBASE_VARIABLES = ("PGHOST", "PGDATABASE", "LAKEBASE_ENDPOINT")
ACKNOWLEDGEMENT = "i_understand_runs_as_service_principal"
LINGER_SECONDS = 30  # for which one `run_agent` leaves its pool to the next
CONNECTIONS = 10
CONNECTIONS_PER_USER = 2
SECOND_CONNECTIONS = 2  # for all users together, so that a few of them cannot fill the pool
MAX_FETCHED_CHARS = 2 * MAX_RESULT_CHARS  # as JSON, a value may be shorter than it arrived


class Exposure(TypedDict):
    i_understand_runs_as_service_principal: bool
    read_only: NotRequired[bool]


@dataclass(kw_only=True, eq=False)
class Lakebase(Plugin):
    """It has no tool without `expose_as_agent_tool`, since every user would act as the app."""

    expose_as_agent_tool: Exposure | None = None

    name = "lakebase"

    def __post_init__(self) -> None:
        self.exposed = self.expose_as_agent_tool is not None
        self._read_only = not self.exposed or _is_read_only(self.expose_as_agent_tool)
        self._pools: Shared[None, Any] = Shared(self._open_pool, LINGER_SECONDS)
        self._held = AsyncExitStack()
        self._shares = UserSemaphores(CONNECTIONS_PER_USER)
        self._firsts, self._seconds = UserSemaphores(1), UserSemaphores(SECOND_CONNECTIONS)

    def __getstate__(self) -> dict[str, Any]:
        """Its pools and its address belong to this process."""
        return {"expose_as_agent_tool": self.expose_as_agent_tool}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    async def setup(self, app: Any) -> None:
        if (address := PostgresAddress.lakebase()) is None:
            raise ConfigError(f"Lakebase() has no database. Set {', '.join(LAKEBASE_VARIABLES)}.")
        self.address = address
        if not self.exposed:
            log.info("lakebase.query is off; Lakebase(expose_as_agent_tool=...) turns it on")
            return
        await load_driver()
        await require_read_only("SELECT 1", "postgres", "")  # the first check compiles its patterns
        if app:  # whose pool lasts exactly as long as it does
            self._pools = Shared(self._open_pool)
            await self._held.enter_async_context(self._pools.use(None))

    async def shutdown(self) -> None:
        await self._held.aclose()

    def get_agent_tools(self) -> list[Tool]:
        if not self.exposed:
            return []
        if self._read_only:
            return [replace(self.query, export=self._export)]
        about = "Run any SQL, writes included, on the app's PostgreSQL database."
        return [replace(self.query, description=about, effect="destructive")]

    @tool(effect="read", idempotent=False)
    async def query(
        self, text: str, ctx: ToolContext, values: Sequence[Any] = ()
    ) -> dict[str, Any]:
        """Run one read-only statement on the app's PostgreSQL database. Long results are cut.

        Args:
            text: The SQL, with $1, $2 and so on in place of values.
            values: The value of each placeholder, in order.
        """
        from appkit.workspace.postgres_query import Query

        if self._read_only:
            await require_read_only(text, "postgres", ctx.user_id)
        query = Query(text, values, MAX_ROWS, MAX_FETCHED_CHARS)
        async with (
            self._shares.of(ctx.user_id),
            self._place_for(ctx.user_id),
            self._pools.use(None) as pool,
        ):
            outcome = await query.run(pool, ctx.user_id, self._read_only)
        if isinstance(outcome, str):
            return {"columns": [], "data": [], "status": outcome}
        recipe = {"text": text, "values": list(values)}
        return await table_result(outcome, recipe)

    async def _export(self, recipe: Recipe, caller: Caller) -> Batches:
        """On a connection of its own, so that a slow download holds up no query."""
        from appkit.workspace.postgres_query import Query, open_pool

        query = Query(recipe["text"], recipe["values"], MAX_ROWS, MAX_FETCHED_CHARS)
        async with (
            open_pool(self.address, 1) as pool,
            aclosing(query.export(pool, caller.user_id)) as batches,
        ):
            async for batch in batches:
                yield batch

    def _place_for(self, user_id: str) -> asyncio.Semaphore:
        """The user's own place or, if that is taken, a spare one if there is any."""
        own, spare = self._firsts.of(user_id), self._seconds.of("everyone")
        return spare if own.locked() and not spare.locked() else own

    def _open_pool(self, key: None) -> AbstractAsyncContextManager[Any]:
        from appkit.workspace.postgres_query import open_pool

        return open_pool(self.address, CONNECTIONS)


def _is_read_only(exposure: object) -> bool:
    if not isinstance(exposure, dict) or exposure.get(ACKNOWLEDGEMENT) is not True:
        raise ConfigError(
            "lakebase.query runs every user's SQL as the app's service principal. To accept that, "
            f'write Lakebase(expose_as_agent_tool={{"{ACKNOWLEDGEMENT}": True}}).'
        )
    if unknown := exposure.keys() - Exposure.__annotations__:
        choices = available(Exposure.__annotations__)
        raise ConfigError(f"expose_as_agent_tool has no key '{unknown.pop()}'. {choices}")
    if not isinstance(read_only := exposure.get("read_only", True), bool):
        raise ConfigError(f"read_only must be True or False, not {read_only!r}.")
    return read_only
