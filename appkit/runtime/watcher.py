"""Hot reload: saving a file under the agents' folders loads them again."""

import asyncio
import importlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import structlog

from appkit.core.errors import ConfigError
from appkit.core.threads import in_thread
from appkit.registry.discovery import AGENTS, OLD_AGENTS
from appkit.runtime.api import AgentsApi

log = structlog.get_logger()


@asynccontextmanager
async def reloading(agents: AgentsApi, root: Path) -> AsyncIterator[None]:
    stop = asyncio.Event()
    watcher = asyncio.create_task(_watch(agents, root, stop))
    try:
        yield
    finally:
        stop.set()
        await watcher


async def _watch(agents: AgentsApi, root: Path, stop: asyncio.Event) -> None:
    watchfiles = await in_thread(importlib.import_module, "watchfiles")
    folders = [root / AGENTS, root / OLD_AGENTS]
    # Their parents, so that the first agent of a project is noticed too.
    parents = await in_thread(lambda: [f.parent for f in folders if f.parent.is_dir()])
    not_noise = watchfiles.DefaultFilter()

    def matters(change: object, name: str) -> bool:
        path = Path(name)
        # A tool that writes its data beside its agent must not reload that agent.
        is_source = path.suffix in (".md", ".py", "")
        return is_source and not_noise(change, name) and any(map(path.is_relative_to, folders))

    if not parents:
        return
    changes = watchfiles.awatch(*parents, watch_filter=matters, debounce=300, stop_event=stop)
    async for _ in changes:
        try:
            await agents.reload(skills_volume=False)
            log.info("reloaded", agents=agents.list())
        except ConfigError as error:
            log.error(f"the last good agents go on serving, because:\n{error}")
        except Exception:
            log.exception("the last good agents go on serving")
