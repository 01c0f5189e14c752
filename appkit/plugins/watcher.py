"""Hot reload: saving a file under the agents' folders loads them again."""

import asyncio
import importlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from appkit.concurrency.blocking import in_thread
from appkit.errors import ConfigError
from appkit.logs import log
from appkit.registry.discovery import AGENTS, OLD_AGENTS
from appkit.runtime.api import AgentsApi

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
        # A tool that writes its data beside its agent must not reload that agent.
        return Path(name).suffix in (".md", ".py", "") and not_noise(change, name)

    async def watch() -> None:
        if parents:
            options = {"watch_filter": matters, "debounce": 300, "stop_event": stop}
            async for changes in watchfiles.awatch(*parents, **options):
                await _take_in(agents, {Path(name).relative_to(root) for _, name in changes})

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        stop.set()
        await watcher


async def _take_in(agents: AgentsApi, changed: set[Path]) -> None:
    others = {path for path in changed if not any(map(path.is_relative_to, FOLDERS))}
    for module in sorted(path for path in others if path.suffix == ".py"):
        log.warning(f"{module} has changed. Restart the server to use it.")
    if changed == others:
        return
    try:
        await agents.reload(skills_volume=False)
        log.info("reloaded", agents=agents.list())
    except ConfigError as error:
        log.error(f"the last good agents go on serving, because:\n{error}")
    except Exception as error:
        log.error("the last good agents go on serving", exc_info=error)
