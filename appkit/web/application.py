"""Puts the routes together."""

from collections.abc import Iterable

from aiohttp import web

from appkit.core.settings import Settings
from appkit.runtime.supervisor import Supervisor
from appkit.web import chat, status, threads
from appkit.web.bodies import MAX_BODY_BYTES
from appkit.web.context import SETTINGS, SUPERVISOR
from appkit.web.identity import IDENTITY, Identity
from appkit.web.replies import guard
from appkit.web.responses import routes as responses


def web_application(
    settings: Settings,
    identity: Identity,
    supervisor: Supervisor | None,
    routes: Iterable[web.AbstractRouteDef],
) -> web.Application:
    middlewares = [guard(identity, settings.production)]
    application = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    application[SETTINGS], application[IDENTITY] = settings, identity
    application.router.add_get("/health", status.health)
    if supervisor:
        application[SUPERVISOR] = supervisor
        for module in (chat, responses, threads, status):
            application.add_routes(module.routes)
    application.add_routes(routes)
    return application
