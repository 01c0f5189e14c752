"""Which store an app uses."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from appkit.core.errors import ConfigError, Unavailable
from appkit.core.settings import Settings
from appkit.core.store import RunLedger, ThreadStore
from appkit.stores.guarded import guarded
from appkit.stores.postgres.database import describe
from appkit.stores.postgres.ledger import PostgresLedger
from appkit.stores.postgres.store import PostgresThreadStore
from appkit.stores.sqlite import SqliteThreadStore
from appkit.workspace.postgres import PostgresAddress


def default_store(settings: Settings) -> ThreadStore:
    url = settings.database_url
    if url and url.startswith("sqlite:///"):
        return SqliteThreadStore(settings.root / url.removeprefix("sqlite:///"))
    if url and url.startswith(("postgresql://", "postgres://")):
        return PostgresThreadStore(url)
    if url:
        raise ConfigError("APPKIT_DATABASE_URL must start with sqlite:/// or postgresql://.")
    if PostgresAddress.lakebase():
        return PostgresThreadStore()
    if settings.app_name:
        raise ConfigError(
            "Databricks Apps wipes its disk on each deploy, and threads would go with it. Attach "
            "a Lakebase database to the app, or accept the loss with "
            "APPKIT_DATABASE_URL=sqlite:///.appkit/threads.db."
        )
    return SqliteThreadStore(settings.root / ".appkit" / "threads.db")


@asynccontextmanager
async def open_ledger(store: ThreadStore) -> AsyncIterator[RunLedger]:
    async with AsyncExitStack() as stack:
        if isinstance(store, AbstractAsyncContextManager):
            await stack.enter_async_context(store)
        if isinstance(store, PostgresThreadStore):
            yield await stack.enter_async_context(PostgresLedger(store))
        else:
            yield RunLedger(guarded(store))


async def keep_private(store: ThreadStore, exposed: PostgresAddress) -> None:
    """Refuse to let `lakebase.query`, which runs as the app, reach everyone's threads."""
    try:
        reachable = isinstance(store, PostgresThreadStore) and await store.is_at(exposed)
    except Unavailable as error:
        raise ConfigError(
            "Cannot check that Lakebase(expose_as_agent_tool=...) is kept apart from the thread "
            f"store: {describe(error)}."
        ) from None
    if reachable:
        raise ConfigError(
            "Lakebase(expose_as_agent_tool=...) would let any user read everyone's threads, which "
            "are in the same database. Point APPKIT_DATABASE_URL (or Agents(thread_store=...)) at "
            "another database, or drop expose_as_agent_tool."
        )
