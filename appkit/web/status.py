"""Routes that describe the app: its health, its agents and its metrics."""

import asyncio
import os
from collections.abc import Collection
from contextlib import suppress
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any

from aiohttp import web

from appkit.concurrency.blocking import in_thread
from appkit.core.caller import Caller
from appkit.core.definition import AgentDefinition
from appkit.errors import AppKitError, Forbidden, Unavailable
from appkit.registry.freshness import is_stale
from appkit.runtime.failures import store_call
from appkit.tracing.metrics import CONTENT_TYPE
from appkit.web.context import RUNS, SETTINGS, agents_of, require_access, supervisor_of
from appkit.web.identity import caller_if_any, get_caller
from appkit.web.replies import json_reply

routes = web.RouteTableDef()

READY_SECONDS = 3
_ENDPOINTS = {
    "chat": "/api/agents/chat",
    "cancel": "/api/agents/cancel",
    "approve": "/api/agents/approve",
    "threads": "/api/agents/threads",
    "thread": "/api/agents/threads/:threadId",
    "deleteThread": "/api/agents/threads/:threadId",
    "info": "/api/agents/info",
}


async def health(request: web.Request) -> web.Response:
    return json_reply({"status": "ok"})


@routes.get("/ready")
async def ready(request: web.Request) -> web.Response:
    supervisor = supervisor_of(request)
    supervisor.refuse_if_draining()
    for agent in supervisor.registry.agents.values():
        if any(outage.required for outage in agent.outages()):
            raise Unavailable("An MCP server that is required is unavailable.")
    try:
        await asyncio.wait_for(store_call(supervisor.ledger.check()), READY_SECONDS)
    except (AppKitError, TimeoutError):
        raise Unavailable("The thread store does not answer, or takes no writes.") from None
    return json_reply({"status": "ready"})


@routes.get("/api/agents/info")
async def info(request: web.Request) -> web.Response:
    return json_reply(_listing(request, await agents_of(request, caller_if_any(request))))


@routes.get("/api/agents/config")
async def config(request: web.Request) -> web.Response:
    return json_reply(await client_config(request, get_caller(request)))


@routes.get("/api/agents/tools")
async def tools(request: web.Request) -> web.Response:
    """The names of the tools that an agent and its sub-agents can call."""
    agent = supervisor_of(request).registry.find(request.query.get("agent"))
    principals = await require_access(request, agent)
    toolsets = (member.prompt_and_tools(None, principals)[1] for member in agent.family(principals))
    return json_reply({"tools": sorted({name for tools in toolsets for name in tools.names})})


@routes.get("/api/agents/project")
async def project(request: web.Request) -> web.Response:
    """Say which project this app serves, so that evals test no other, and no older state of it."""
    settings = request.app[SETTINGS]
    if not settings.project or settings.app_name:
        raise web.HTTPNotFound
    stale = await in_thread(is_stale, settings.root, supervisor_of(request).registry.stamps)
    return json_reply({"folder": mark_of(settings.project), "stale": stale})


def mark_of(folder: Path) -> str:
    """Name a resolved folder by a hash, since the app's users need not learn the path."""
    return sha256(os.fsencode(folder)).hexdigest()


@routes.get("/metrics")
@routes.get("/api/agents/metrics")
async def metrics(request: web.Request) -> web.Response:
    await in_thread(import_module, "prometheus_client")
    caller, supervisor, hidden = get_caller(request), supervisor_of(request), set[str]()
    if not await _is_admin(request, caller):
        hidden = {*supervisor.registry.agents} - {*await agents_of(request, caller)}
    body = supervisor.metrics.render(hidden)
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})


PUBLIC = ready, info


async def client_config(request: web.Request, caller: Caller | None) -> dict[str, Any]:
    """What AppKit's clients expect in `window.__appkit__`."""
    config = {"appName": request.app[SETTINGS].app_name or "", "queries": {}}
    if RUNS not in request.app:
        return {**config, "endpoints": {}, "plugins": {}}
    agents = await agents_of(request, caller)
    skills = {
        name: [{"name": n, "description": s.description} for n, s in visible.items()]
        for name, agent in agents.items()
        if caller and (visible := await agent.catalog.visible_to(caller))
    }
    plugin = {**_listing(request, agents), "skills": skills}
    if caller:
        plugin["details"] = {name: _details(agent.definition) for name, agent in agents.items()}
        user = {"id": caller.user_id, "email": caller.email}
        plugin["user"] = {**user, "admin": await _is_admin(request, caller)}
        plugin["memories"] = _has_memories(request)
    return {**config, "endpoints": {"agents": _ENDPOINTS}, "plugins": {"agents": plugin}}


def _details(agent: AgentDefinition) -> dict[str, Any]:
    return {"description": agent.description, "ephemeral": agent.ephemeral}


async def _is_admin(request: web.Request, caller: Caller) -> bool:
    services = supervisor_of(request).services
    if services.people and services.admins:
        with suppress(Forbidden):  # their groups cannot be read
            return await services.people.is_among(caller, services.admins)
    return False


def _listing(request: web.Request, agents: Collection[str]) -> dict[str, Any]:
    default = supervisor_of(request).registry.default
    first = default if default in agents else next(iter(agents), None)
    return {"agents": list(agents), "defaultAgent": first}


def _has_memories(request: web.Request) -> bool:
    """Whether any agent has the tools of `Memory`, the only tools with a briefing."""
    agents = supervisor_of(request).registry.agents.values()
    return any(t.briefing for agent in agents for a in agent.family() for t in a.own_tools)
