"""Who is calling. Which way of telling applies is decided once, by where the app runs."""

import hmac
import secrets
from ipaddress import ip_address
from typing import Protocol

from aiohttp import web
from yarl import URL

from appkit.concurrency.shares import working_for
from appkit.core.caller import Caller
from appkit.core.settings import Settings
from appkit.errors import ConfigError, Forbidden, Unauthorized
from appkit.web import cors

MAX_USER_CHARS = 512


class Identity(Protocol):
    def screen(self, request: web.Request) -> None:
        """Refuse a request that no route should see."""

    def caller(self, request: web.Request) -> Caller: ...


IDENTITY = web.AppKey("identity", Identity)
CALLER = web.RequestKey("caller", Caller)


def get_caller(request: web.Request) -> Caller:
    """The sender of a request. If it is unknown, the request ends here with 401."""
    if (caller := request.get(CALLER)) is None:
        caller = request[CALLER] = request.config_dict[IDENTITY].caller(request)
        working_for.set(caller.user_id)
    return caller


def caller_if_any(request: web.Request) -> Caller | None:
    try:
        return get_caller(request)
    except Unauthorized:
        return None


def choose_identity(settings: Settings, host: str) -> Identity:
    if settings.app_name or settings.trust_proxy:
        return BehindProxy()
    if not settings.production and is_loopback(host):
        return OnLoopback()
    if settings.production and not settings.api_key:
        raise ConfigError(
            "In production, set APPKIT_API_KEY to the key that callers must send, or pass "
            "--trust-proxy if a proxy of yours sets X-Forwarded-User on every request."
        )
    return ApiKey(settings.api_key)


class BehindProxy:
    def screen(self, request: web.Request) -> None:
        """The proxy has done that."""

    def caller(self, request: web.Request) -> Caller:
        return _forwarded(request, default_user="", may_act_as_app=False)


class OnLoopback:
    def screen(self, request: web.Request) -> None:
        """Any web page can make a browser call this port, by its own name or by a rebound one."""
        origin = None if cors.is_allowed(request) else request.headers.get("Origin")
        if not _names_loopback(f"//{request.host}") or (origin and not _names_loopback(origin)):
            raise Forbidden(
                "In development, Host and Origin must be localhost or 127.0.0.1. "
                "Server(allowed_origins=[...]) lets another origin in."
            )

    def caller(self, request: web.Request) -> Caller:
        return _forwarded(request, default_user="local", may_act_as_app=True)


class ApiKey:
    def __init__(self, key: str | None) -> None:
        self.made_up = key is None
        self.key = key or secrets.token_urlsafe(24)

    def screen(self, request: web.Request) -> None:
        """A browser never sends the key by itself."""

    def caller(self, request: web.Request) -> Caller:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        sent = key.strip().encode(errors="replace")
        if scheme.lower() != "bearer" or not hmac.compare_digest(sent, self.key.encode()):
            raise Unauthorized("Send the app's API key as `Authorization: Bearer <key>`.")
        return Caller("api", may_act_as_app=True)


def _forwarded(request: web.Request, default_user: str, may_act_as_app: bool) -> Caller:
    headers = request.headers
    # Two values mean that a proxy added its own to the client's, and either may be the forged one.
    user, *others = headers.getall("X-Forwarded-User", [""])
    user = user.strip() or default_user
    if not user or others or len(user) > MAX_USER_CHARS or not user.isprintable():
        raise Unauthorized("The request needs one X-Forwarded-User header that names its user.")
    token = headers.get("X-Forwarded-Access-Token", "").strip() or None
    return Caller(user, headers.get("X-Forwarded-Email"), token, may_act_as_app)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(URL(url).host or "")
    except ValueError:
        return False
