"""What handlers take from a request beside its body."""

from aiohttp import web

from appkit.core.errors import NotFound
from appkit.core.settings import Settings
from appkit.core.store import ThreadStore
from appkit.runtime.supervisor import Supervisor

SUPERVISOR = web.AppKey("supervisor", Supervisor)
SETTINGS = web.AppKey("settings", Settings)


def supervisor_of(request: web.Request) -> Supervisor:
    return request.app[SUPERVISOR]


def store_of(request: web.Request) -> ThreadStore:
    return supervisor_of(request).services.ledger.store


def path_id(request: web.Request) -> str:
    value = request.match_info["id"]
    if not value.isprintable():  # no store need cope with such an id
        raise NotFound("Not found")
    return value
