"""`appkit serve`: starts the app, warms up its models, and stops it on a signal."""

import asyncio
import gc
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import click
import structlog

from appkit.app import App, plugin_of
from appkit.cli.common import describe, model_option, no_agents, root_option, run
from appkit.core.messages import Message
from appkit.core.model import ModelRequest, members_of
from appkit.core.settings import Settings
from appkit.core.store import ThreadStore
from appkit.core.tools import Toolset
from appkit.errors import ModelError
from appkit.logs import log
from appkit.models.adapters import LocalAdapter
from appkit.models.transport import HttpAdapter
from appkit.plugins.project import load_app
from appkit.plugins.server import Server
from appkit.registry.prompt import todays_date
from appkit.registry.registry import RegisteredAgent, Registry
from appkit.runtime.replying import ANSWER_BY_CALL
from appkit.runtime.supervisor import DRAIN_SECONDS
from appkit.stores.postgres import PostgresThreadStore
from appkit.stores.sqlite import SqliteThreadStore
from appkit.web.identity import ApiKey

EXIT_SECONDS = 14.5  # Databricks Apps kills the process 15 s after SIGTERM
CACHED_PROMPTS = 4  # as many as llama.cpp keeps
OPEN_FILES = 16_384
REUSED_BYTES = 8 << 20


@click.command()
@root_option
@model_option
@click.option("--host", help="The address to listen on. [default: 127.0.0.1; all in Apps]")
@click.option("--port", type=int, help="[default: DATABRICKS_APP_PORT, or 8000]")
@click.option("--trust-proxy", is_flag=True, help="Take the user from X-Forwarded-User.")
@click.option(
    "--reload/--no-reload", default=None, help="Reload on save. [default: in development]"
)
def serve(root: Path, reload: bool | None, **flags: object) -> None:
    """Serve the project's agents and the chat page."""
    app = load_app(root)
    app.overrides |= {name: value for name, value in flags.items() if value is not None}
    app.overrides["project"] = root.resolve()
    app.overrides["reload"] = not Settings().production if reload is None else reload
    _allow_many_connections()
    _reuse_large_blocks()
    # The loop waits this long for a busy thread after each system call. The default is 5 ms.
    sys.setswitchinterval(0.0002)
    run(_serve(app))


async def _serve(app: App) -> None:
    server = plugin_of(app, Server)
    async with app:
        structlog.configure(cache_logger_on_first_use=True)  # the app has set it up by now
        stopping = _on_signal()
        _announce(app, server)
        warming = asyncio.create_task(_warm_up(app))
        await stopping.wait()
        warming.cancel()
        log.info(f"stopping; live runs have {DRAIN_SECONDS:g} s to finish (Ctrl-C again to leave)")


def _announce(app: App, server: Server) -> None:
    if app.agents_api:
        supervisor = app.agents.supervisor
        gate = supervisor.services.approval.require_for_destructive
        click.echo(describe(supervisor.registry, gate) or no_agents(app.settings.root))
        click.echo(f"Threads are kept in {_place_of(supervisor.ledger.store)}")
    if isinstance(server.identity, ApiKey) and server.identity.made_up:
        click.echo(f"API key (set APPKIT_API_KEY to choose one): {server.identity.key}")
    click.echo(f"Serving on {app.url}")


def _place_of(store: ThreadStore) -> str:
    if isinstance(store, SqliteThreadStore):
        return str(store.path)
    return "PostgreSQL" if isinstance(store, PostgresThreadStore) else "the app's own thread_store"


def _on_signal() -> asyncio.Event:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop(number: int) -> None:
        if not stopping.is_set():
            # A tool that ignores its cancellation must not keep the process alive.
            watchdog = threading.Timer(EXIT_SECONDS, os._exit, [1])
            watchdog.daemon = True
            watchdog.start()
            stopping.set()
        elif number == signal.SIGINT:
            os._exit(130)

    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # Windows, where Ctrl-C cancels the main task
            loop.add_signal_handler(number, stop, number)
    return stopping


def _allow_many_connections() -> None:
    """Each stream takes two sockets, and the usual soft limit is 1,024."""
    with suppress(ImportError, ValueError, OSError):
        import fcntl
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        # Linux stops the loop for 20 ms each time that it doubles its table of a process's open
        # files. One file with a high number makes the table large now, while nobody waits.
        os.close(fcntl.fcntl(2, fcntl.F_DUPFD, min(hard, OPEN_FILES) - 1))


def _reuse_large_blocks() -> None:
    """glibc gives large blocks back at once, and a copy into fresh pages is far slower.

    But once it has freed a block, it keeps those up to that size (see mallopt's M_MMAP_THRESHOLD).
    """
    bytes(REUSED_BYTES)


async def _warm_up(app: App) -> None:
    """Do now what the first question would wait for.

    That is logging in to each model's service, or starting the embedded model and having it read
    its prompts.
    """
    agents = _default_first(app.agents.supervisor.registry) if app.agents_api else []
    adapters = (one for a in agents for m in a.family() for one in members_of(m.adapter))
    over_http = {one for one in adapters if isinstance(one, HttpAdapter)}
    ready = [one for one in over_http if await _starts(one)]
    gc.freeze()  # what is loaded by now stays, so later collections need not walk it

    if local := [a for a in agents if a.adapter in ready and isinstance(a.adapter, LocalAdapter)]:
        for agent in local[:CACHED_PROMPTS]:
            await _read_prompt(agent)
        log.info("the embedded model is ready")


def _default_first(registry: Registry) -> list[RegisteredAgent]:
    return sorted(registry.agents.values(), key=lambda agent: agent.id != registry.default)


async def _starts(adapter: HttpAdapter) -> bool:
    try:
        await adapter.endpoint.address()
    except ModelError as error:
        log.warning(f"model '{adapter.name}' is not ready. {error}")
        return False
    return True


async def _read_prompt(agent: RegisteredAgent) -> None:
    """Send the agent's prompt once, so that llama.cpp has it in its cache.

    A CPU takes seconds to read a prompt. The request begins as those of a run do; if the two ever
    differ, the first run is only slower.
    """
    prompt, tools = agent.prompt_and_tools()
    sections = [prompt]
    if agent.output:
        tools = Toolset([*tools, agent.output])
        sections.append(ANSWER_BY_CALL)
    if agent.tells_date:
        sections.append(todays_date())
    system = "\n\n".join(filter(None, sections))
    with suppress(ModelError):  # the first question meets the same fault, and reports it
        async for _ in agent.adapter.run(ModelRequest(system, [Message("user", "Hi")], tools, 1)):
            pass
