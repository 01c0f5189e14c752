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

FOLDERS = AGENTS, OLD_AGENTS


@asynccontextmanager
async def reloading(agents: AgentsApi, root: Path) -> AsyncIterator[None]:
    stop = asyncio.Event()
    watchfiles = await in_thread(importlib.import_module, "watchfiles")
    # The parents, so that a project's first agent is noticed too.
    parents = await in_thread(
        lambda: [root / f.parent for f in FOLDERS if (root / f.parent).is_dir()]
    )
    not_noise = watchfiles.DefaultFilter()

    def matters(change: object, name: str) -> bool:
        path = Path(name)
        # A tool that writes its data beside its agent must not reload that agent.
        is_source = path.suffix in (".md", ".py", "") and not_noise(change, name)
        return is_source and any(path.is_relative_to(root / folder) for folder in FOLDERS)

    async def watch() -> None:
        if parents:
            options = {"watch_filter": matters, "debounce": 300, "stop_event": stop}
            async for _ in watchfiles.awatch(*parents, **options):
                await _reload(agents)

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        stop.set()
        await watcher


async def _reload(agents: AgentsApi) -> None:
    try:
        await agents.reload(skills_volume=False)
        log.info("reloaded", agents=agents.list())
    except ConfigError as error:
        log.error(f"the last good agents go on serving, because:\n{error}")
    except Exception:
        log.exception("the last good agents go on serving")
