"""The app's own Databricks credentials.

Importing `databricks-sdk` takes over a second and tens of megabytes. So `DirectLogin` does the two
logins that environment variables alone describe: a token, and a service principal. Every other
setting, and every failure, is left to the SDK. That blocks, so it runs in a thread, once for all
callers, and its header is kept.
"""

import asyncio
import contextvars
import math
import os
import re
import threading
import time
from collections.abc import Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import aiohttp
import msgspec
from yarl import URL

from appkit.concurrency.blocking import in_thread
from appkit.core.text import from_json
from appkit.errors import ConfigError, WorkspaceError
from appkit.logs import log
from appkit.net import http

if TYPE_CHECKING:
    from databricks.sdk.config import Config

T = TypeVar("T")

# With any of these, the SDK may read a file, log in another way or refuse the mixture.
LEFT_TO_THE_SDK = (
    *("DATABRICKS_CONFIG_PROFILE", "DATABRICKS_DISCOVERY_URL", "DATABRICKS_GROUP_ID"),
    *("DATABRICKS_USERNAME", "DATABRICKS_PASSWORD", "DATABRICKS_METADATA_SERVICE_URL"),
    *("DATABRICKS_OIDC_TOKEN_ENV", "DATABRICKS_OIDC_TOKEN_FILE", "DATABRICKS_OIDC_TOKEN_FILEPATH"),
    *("DATABRICKS_GOOGLE_SERVICE_ACCOUNT", "GOOGLE_CREDENTIALS", "DATABRICKS_AZURE_RESOURCE_ID"),
    *("ARM_USE_MSI", "ARM_CLIENT_ID", "ARM_CLIENT_SECRET", "ARM_TENANT_ID"),
    "DATABRICKS_DISABLE_ASYNC_TOKEN_REFRESH",
)
# The SDK's own times for a token.
RENEW_SECONDS = 1200  # before it expires, but not in the first half of its life
RETRY_SECONDS = 60  # after a renewal has failed
MARGIN_SECONDS = 40  # before it expires, it is no longer used

MAX_LOGIN_REPLY_BYTES = 1 << 20
_TIMEOUT = aiohttp.ClientTimeout(total=10)
_HOST = re.compile(r"(https?://)?([\w.-]+(?::\d+)?)/?", re.ASCII)

# The SDK renews a token at least 40 s before it expires, so one that is this old is still good.
KEEP_SECONDS = 30
KEEP_FAILURE_SECONDS = 2


class Login(NamedTuple):
    host: URL
    headers: dict[str, str]

    def __repr__(self) -> str:
        return f"Login({self.host})"

    @classmethod
    def at(cls, host: str, headers: Mapping[str, str], workspace_id: object) -> Self:
        routing = {"X-Databricks-Workspace-Id": str(workspace_id)} if workspace_id else {}
        return cls(URL(host).origin(), {**headers, **routing})


class _Metadata(msgspec.Struct):
    oidc_endpoint: str | None = None
    account_id: str | None = None
    workspace_id: str | int | None = None


class _Discovery(msgspec.Struct):
    token_endpoint: str


class _Token(msgspec.Struct):
    access_token: str
    token_type: str
    expires_in: float


class DirectLogin:
    """A login without the SDK, which sends what the SDK would send.

    Each event loop has at most one renewal under way.
    """

    def __init__(self, host: str, variables: Mapping[str, str], token: str | None) -> None:
        """With no `token`, it logs in as the service principal in `variables`."""
        self.host = host
        self._variables = variables
        self._token = token
        self._workspace_id: object = None
        self._token_url: URL | None = None
        self._login: Login | None = None
        # By the wall clock, which also counts the time that a laptop sleeps.
        self._renew_at = self._good_until = 0.0
        self._renewals: dict[asyncio.AbstractEventLoop, asyncio.Task[None]] = {}

    @classmethod
    def of(cls, environment: Mapping[str, str]) -> Self | None:
        """Make a login from the environment, or return None if that needs the SDK."""
        given = {name: value for name, value in environment.items() if value}
        host = _HOST.fullmatch(given.get("DATABRICKS_HOST", ""))
        if not host or not given.keys().isdisjoint(LEFT_TO_THE_SDK):
            return None
        origin = f"{host[1] or 'https://'}{host[2]}"
        if origin.startswith("https:"):
            origin = origin.removesuffix(":443")
        token, chosen = given.get("DATABRICKS_TOKEN"), given.get("DATABRICKS_AUTH_TYPE")
        principal = [name in given for name in ("DATABRICKS_CLIENT_ID", "DATABRICKS_CLIENT_SECRET")]
        if token and (chosen == "pat" or not (chosen or any(principal))):
            return cls(origin, given, token)
        if all(principal) and (chosen == "oauth-m2m" or not (chosen or token)):
            return cls(origin, given, None)
        return None

    def current(self) -> Login | None:
        """The login, if it is still good. An old one is renewed in the background."""
        now = time.time()
        if now >= self._good_until:
            return None
        if now >= self._renew_at:
            self._renewal()
        return self._login

    async def renewed(self) -> Login | None:
        """Wait for a new login. Returns None if the workspace did not give one."""
        await asyncio.shield(self._renewal())  # others may be waiting for it too
        return self.current()

    def _renewal(self) -> asyncio.Task[None]:
        loop = asyncio.get_running_loop()
        if loop not in self._renewals:
            # It serves all users, so it must not keep the context variables of one.
            self._renewals[loop] = loop.create_task(self._renew(), context=contextvars.Context())
            self._renewals[loop].add_done_callback(lambda _: self._renewals.pop(loop))
        return self._renewals[loop]

    async def _renew(self) -> None:
        try:
            if self._login is None:
                await self._discover()
            token = _Token(self._token, "Bearer", math.inf) if self._token else await self._mint()
        except (*http.NETWORK_ERRORS, ValueError) as error:
            self._renew_at = time.time() + RETRY_SECONDS
            if self._login:
                log.warning("the app's token could not be renewed", error=_in_brief(error))
            return
        headers = {"Authorization": f"{token.token_type} {token.access_token}"}
        self._login = Login.at(self.host, headers, self._workspace_id)
        now, life = time.time(), token.expires_in
        self._renew_at = now + max(life / 2, life - RENEW_SECONDS)
        self._good_until = now + life - MARGIN_SECONDS

    async def _discover(self) -> None:
        given, host = self._variables, URL(self.host)
        try:
            found = await _fetch(_Metadata, "GET", host / ".well-known/databricks-config")
        except aiohttp.ClientResponseError as error:
            if error.status != 404:
                raise
            found = _Metadata()
        self._workspace_id = given.get("DATABRICKS_WORKSPACE_ID") or found.workspace_id
        if not self._token:
            account = given.get("DATABRICKS_ACCOUNT_ID") or found.account_id or ""
            root = URL((found.oidc_endpoint or "").replace("{account_id}", account).rstrip("/"))
            where = root / ".well-known/oauth-authorization-server"
            self._token_url = URL((await _fetch(_Discovery, "GET", where)).token_endpoint)

    async def _mint(self) -> _Token:
        assert self._token_url is not None
        client, secret = (self._variables[f"DATABRICKS_CLIENT_{n}"] for n in ("ID", "SECRET"))
        headers = {"Authorization": aiohttp.encode_basic_auth(client, secret, "latin-1")}
        form = {"grant_type": "client_credentials", "scope": "all-apis"}
        return await _fetch(_Token, "POST", self._token_url, data=form, headers=headers)


async def _fetch(shape: type[T], method: str, url: URL, **options: Any) -> T:
    async with await http.send(method, url, timeout=_TIMEOUT, **options) as response:
        body = await http.read_up_to(response, MAX_LOGIN_REPLY_BYTES)
    if response.status != 200:
        raise aiohttp.ClientResponseError(response.request_info, (), status=response.status)
    return msgspec.convert(from_json(body), shape, strict=False)


def _in_brief(error: Exception) -> str:
    """Describe an error without its text, which could hold a secret."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"status {error.status}"
    return type(error).__name__


class Credentials:
    def __init__(self, config: "Config | None" = None, **options: Any) -> None:
        """From a `Config` of the SDK, or from options for one, such as `profile`."""
        self._config = config
        self._is_given = bool(config or options)
        self._options = options
        self._direct = None if self._is_given else DirectLogin.of(os.environ)
        self._lock = threading.Lock()
        self._last: Login | str = ""  # or why the last attempt failed
        self._good_until = 0.0

    @staticmethod
    def default() -> "Credentials":
        """Return the environment's credentials, which all callers share."""
        return _shared(frozenset(v for v in os.environ.items() if v[0].startswith("DATABRICKS_")))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle no secret. Another process uses the credentials of its own environment."""
        if self._is_given:
            raise ConfigError("A workspace_client's credentials cannot be pickled. Leave it out.")
        return Credentials.default, ()

    async def login(self) -> Login:
        if direct := self._direct:
            if login := direct.current() or await direct.renewed():
                return login
            self._direct = None  # the SDK tries harder, and can say what is wrong
        if time.monotonic() < self._good_until:
            return self._result()
        return await in_thread(self.login_blocking)

    def login_blocking(self) -> Login:
        with self._lock:
            if time.monotonic() >= self._good_until:
                self._renew()
            return self._result()

    @property
    def config(self) -> "Config":
        self.login_blocking()
        assert self._config
        return self._config

    def _result(self) -> Login:
        if isinstance(self._last, str):
            raise WorkspaceError(self._last)
        return self._last

    def _renew(self) -> None:
        try:
            if self._config is None:
                from databricks.sdk.config import Config  # which takes over a second

                self._config = Config(retry_timeout_seconds=5, **self._options)
            headers = self._config.authenticate()
            self._last = Login.at(self._config.host, headers, self._config.workspace_id)
            keep = KEEP_SECONDS
        except Exception as error:  # each of the SDK's providers raises its own kind
            keep = KEEP_FAILURE_SECONDS
            self._last = (
                "No working Databricks credentials. Set DATABRICKS_HOST and DATABRICKS_TOKEN, or "
                "run `databricks auth login` and set DATABRICKS_CONFIG_PROFILE. "
                f"The SDK says: {str(error).partition('. Config:')[0]}"
            )
        self._good_until = time.monotonic() + keep


@lru_cache(maxsize=4)
def _shared(environment: frozenset[tuple[str, str]]) -> Credentials:
    return Credentials()
