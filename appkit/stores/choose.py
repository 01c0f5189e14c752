"""Which store an app uses."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

from appkit.core.errors import ConfigError
from appkit.core.settings import Settings
from appkit.core.store import RunLedger, ThreadStore
from appkit.stores.sqlite import SqliteThreadStore


def default_store(settings: Settings) -> ThreadStore:
    url = settings.database_url
    if url and url.startswith("sqlite:///"):
        return SqliteThreadStore(settings.root / url.removeprefix("sqlite:///"))
    if url:
        raise ConfigError("APPKIT_DATABASE_URL must start with sqlite:/// or postgresql://.")
    if settings.app_name:
        raise ConfigError(
            "Databricks Apps wipes its disk on each deploy, and threads would go with it. Attach "
            "a Lakebase database to the app, or accept the loss with "
            "APPKIT_DATABASE_URL=sqlite:///.appkit/threads.db."
        )
    return SqliteThreadStore(settings.root / ".appkit" / "threads.db")


@asynccontextmanager
async def open_ledger(store: ThreadStore) -> AsyncIterator[RunLedger]:
    lifetime: AbstractAsyncContextManager[Any]
    lifetime = store if isinstance(store, AbstractAsyncContextManager) else nullcontext()
    async with lifetime:
        yield RunLedger(store)
