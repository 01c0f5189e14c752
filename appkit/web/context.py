"""What handlers take from a request beside its body: the app's parts, ids, keys and paging."""

import base64
from collections.abc import Mapping, Sequence
from hashlib import sha256

import msgspec
from aiohttp import web

from appkit.core.caller import Caller
from appkit.core.settings import Settings
from appkit.core.store import Position, ThreadStore
from appkit.errors import InvalidField, NotFound
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.admission import check_access, open_to
from appkit.runtime.runs import Runs
from appkit.runtime.supervisor import Supervisor
from appkit.stores.lease import Key
from appkit.web.bodies import Id
from appkit.web.identity import get_caller

RUNS = web.AppKey("runs", Runs)
SETTINGS = web.AppKey("settings", Settings)

MAX_KEY_CHARS = 255
DEFAULT_PAGE = 100
MAX_PAGE = 1000


def runs_of(request: web.Request) -> Runs:
    return request.app[RUNS]


def supervisor_of(request: web.Request) -> Supervisor:
    return request.app[RUNS].supervisor


def store_of(request: web.Request) -> ThreadStore:
    return supervisor_of(request).ledger.store


async def require_access(request: web.Request, agent: RegisteredAgent) -> Sequence[str]:
    """The run checks this too. Checking early keeps other refusals from describing the agent."""
    services = supervisor_of(request).services
    return await check_access(agent, get_caller(request), services) if agent.restrictions else ()


async def agents_of(request: web.Request, caller: Caller | None) -> dict[str, RegisteredAgent]:
    """The agents that this caller may use, by id."""
    supervisor = supervisor_of(request)
    listed = await open_to(supervisor.registry.agents.values(), caller, supervisor.services)
    return {agent.id: agent for agent in listed}


def idempotency_key(request: web.Request, body: msgspec.Struct) -> Key | None:
    if (key := request.headers.get("Idempotency-Key")) is None:
        return None
    if not 0 < len(key) <= MAX_KEY_CHARS or not key.isprintable():
        problem = f"Idempotency-Key must be 1 to {MAX_KEY_CHARS} printable characters"
        raise InvalidField("Idempotency-Key", problem)
    # The body's type stands for the route: each has its own fields, whichever path it is asked by.
    agent = request.query.get("agent", "").encode(errors="replace")
    # With the key in it, the request's hash is of no use for guessing a short message.
    asked = sha256(key.encode())
    asked.update(msgspec.json.encode(body, order="sorted"))
    asked.update(agent)
    return Key(sha256(key.encode()).hexdigest(), asked.hexdigest())


def path_id(request: web.Request) -> str:
    value = request.match_info["id"]
    if not value.isprintable():  # no store need cope with such an id
        raise NotFound("Not found")
    return value


def page_of(query: Mapping[str, str], most: int = MAX_PAGE) -> tuple[int, Position | None]:
    """Read the `limit` and `cursor` of a listing."""
    limit = number_in(query, "limit", DEFAULT_PAGE, most)
    if not query.get("cursor"):
        return limit, None
    try:
        return limit, msgspec.json.decode(
            base64.urlsafe_b64decode(query["cursor"]), type=tuple[Id, Id]
        )
    except ValueError:
        raise InvalidField("cursor", "cursor must be the nextCursor of an earlier page") from None


def cursor_to(position: Position) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(position)).decode()


def number_in(query: Mapping[str, str], name: str, default: int, most: int) -> int:
    text = query.get(name, str(default))
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= most):
        raise InvalidField(name, f"{name} must be from 1 to {most}")
    return int(text)
