"""The one async client for the workspace's REST API: identity, retries and errors."""

import asyncio
from collections.abc import Mapping
from itertools import count
from typing import TYPE_CHECKING, Any

import aiohttp

from appkit.concurrency.children import in_child
from appkit.concurrency.pacing import HUGE_BYTES, apart
from appkit.core.caller import Caller
from appkit.core.text import from_json
from appkit.errors import WorkspaceError
from appkit.net import http
from appkit.workspace.credentials import Credentials, Login

if TYPE_CHECKING:
    from databricks.sdk import WorkspaceClient

MAX_REPLY_BYTES = 32 << 20
IN_DOUBT = " (It may have taken effect all the same. Check before you repeat it.)"


class Workspace:
    def __init__(self, credentials: Credentials | None = None, caller: Caller | None = None):
        """Acts as `caller`, or else as the app."""
        self._credentials = credentials or Credentials.default()
        self.caller = caller

    def acting_as(self, caller: Caller) -> "Workspace":
        return Workspace(self._credentials, caller)

    async def login(self) -> Login:
        """The workspace's origin, and the headers that prove this identity to it."""
        token = self._user_token()
        app = await self._credentials.login()
        if not token:
            return app
        routing = {k: v for k, v in app.headers.items() if k == "X-Databricks-Workspace-Id"}
        return Login(app.host, {**routing, "Authorization": f"Bearer {token}"})

    def client(self) -> "WorkspaceClient":
        from databricks.sdk import WorkspaceClient

        token, config = self._user_token(), self._credentials.config
        if token:
            return WorkspaceClient(host=config.host, token=token, auth_type="pat")
        return WorkspaceClient(config=config)

    async def request(self, method: str, path: str, *, kind: Any = Any, **options: Any) -> Any:
        """The JSON reply, decoded as `kind`. Takes the options of `open`."""
        try:
            async with await self.open(method, path, **options) as response:
                body = await http.read_up_to(response, MAX_REPLY_BYTES + 1)
            if len(body) > MAX_REPLY_BYTES:
                raise WorkspaceError(f"Databricks' reply is over {MAX_REPLY_BYTES >> 20} MiB.")
            if len(body) > HUGE_BYTES:
                return await in_child(from_json, body, kind)
            async with apart(len(body)):
                return from_json(body or b"{}", kind)
        except (*http.NETWORK_ERRORS, ValueError, ChildProcessError) as error:
            raise WorkspaceError(f"Databricks' reply was unreadable ({error}).") from error

    async def open(
        self,
        method: str,
        path: str,
        *,
        json: Any = None,
        data: bytes | None = None,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        scope: str | None = None,
        repeatable: bool = False,
    ) -> aiohttp.ClientResponse:
        """A successful response with its body unread, to be used in `async with`.

        `path` is not yet percent-encoded. `scope` is the user scope that a 403 should name. A
        call that may have arrived is sent again only if it is a GET, a HEAD or `repeatable`.
        """
        if not path.startswith("/") or ".." in path.split("/"):
            raise WorkspaceError(f"'{path}' is not an API path such as /api/2.0/..., with no '..'.")
        method = method.upper()
        repeatable = repeatable or method in ("GET", "HEAD")
        options = {"json": json, "data": data, "middlewares": () if repeatable else (_send_once,)}
        for attempt in count(1):
            login = await self.login()
            url = login.host.with_path(path).with_query(_query(params or {}))
            sent = {**login.headers, **(headers or {})}
            try:
                response = await http.send(method, url, headers=sent, **options)
                if response.status < 300:
                    return response
                refusal = await http.Refusal.read(response)
                again = refusal.status == 429 or (repeatable and refusal.transient)
            except http.NETWORK_ERRORS as error:
                refusal = http.Refusal.unanswered(error)
                again = repeatable or isinstance(error, aiohttp.ClientConnectorError)
            wait = http.backoff(attempt, refusal.retry_after) if again else None
            if wait is None:
                break
            await asyncio.sleep(wait)
        doubt = IN_DOUBT if not again and (refusal.transient or not refusal.status) else ""
        text = self.explain(refusal, scope) + doubt
        raise WorkspaceError(text, refusal.status, refusal.code, in_doubt=bool(doubt))

    def _user_token(self) -> str | None:
        if self.caller is None:
            return None
        if not self.caller.token and not self.caller.may_act_as_app:
            raise WorkspaceError(
                "Missing user token in request headers. Turn on user authorization for the app "
                "(user_api_scopes), so that it receives X-Forwarded-Access-Token."
            )
        return self.caller.token

    def explain(self, refusal: http.Refusal, scope: str | None) -> str:
        if not refusal.status:
            return f"Could not reach Databricks: {refusal.message}"
        text = f"Databricks answered {refusal.status} {refusal.code}".strip()
        text += f": {refusal.message}"
        as_user = bool(self.caller and self.caller.token)
        if refusal.status == 401 and as_user:
            return f"{text} (The user's token may have expired. A new message brings a new one.)"
        if refusal.status == 403 and as_user:
            scoped = f", and the app needs '{scope}' in its user_api_scopes" if scope else ""
            return f"{text} (The user needs permission on this resource{scoped}.)"
        if refusal.status == 403:
            return f"{text} (The app's own identity needs permission on this resource.)"
        return text


async def _send_once(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Stop aiohttp from repeating a PUT or a DELETE, which it does after these errors."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise aiohttp.ClientConnectionError(str(error)) from error


def _query(params: Mapping[str, Any]) -> dict[str, Any]:
    """Format parameters as the API reads them: booleans in lower case, and None left out."""
    given = {name: value for name, value in params.items() if value is not None}
    return {name: str(v).lower() if isinstance(v, bool) else v for name, v in given.items()}
