"""Reaches a running app. No credential goes to a host that has no claim on it."""

import asyncio
from collections.abc import Mapping

from yarl import URL

from appkit.client.client import Client
from appkit.client.connection import ApiError, Headers
from appkit.core.errors import ConfigError
from appkit.core.settings import env
from appkit.web.identity import is_loopback
from appkit.workspace.client import Workspace

APPS_DOMAIN = ".databricksapps.com"
PROBE_SECONDS = 30


async def reach(url: URL, headers: Mapping[str, str]) -> Client:
    """A client that the app has answered."""
    client = Client(str(url), await headers_for(url, headers))
    await _probe(client)
    return client


async def headers_for(url: URL, given: Mapping[str, str]) -> Headers:
    """The user's own headers, and an Authorization if they have none and the app is entitled."""
    host = url.host or ""
    if any(name.lower() == "authorization" for name in given):
        return given
    if is_loopback(host) and (key := env("APPKIT_API_KEY")):
        return {**given, "Authorization": f"Bearer {key}"}
    if url.scheme != "https" or not host.endswith(APPS_DOMAIN):
        return given
    workspace = Workspace()
    if not await _is_app_of(workspace, url):
        raise ConfigError(
            f"{url.origin()} is not an app of the workspace {(await workspace.login()).host}, so "
            "it is not sent that workspace's credentials. Pass the --profile of its own."
        )

    async def with_fresh_token() -> Mapping[str, str]:
        return {**given, "Authorization": (await workspace.login()).headers["Authorization"]}

    return with_fresh_token


async def _probe(client: Client) -> None:
    """An app that is down or refuses us is one message, before any turn is tried."""
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            await client.request("GET", "threads", params={"limit": 1, "view": "summary"})
    except TimeoutError:
        raise ConfigError(f"{client.url} did not answer in {PROBE_SECONDS} s.") from None
    except ApiError as error:
        if not error.status:
            raise ConfigError(f"{error}\nStart the app, or check --url.") from None
        advice = "Check that --url names an appkit app."
        if error.status in (302, 401, 403):
            advice = "Pass its credentials with --header 'Authorization: Bearer ...'."
            if (client.url.host or "").endswith(APPS_DOMAIN):
                advice = "Databricks Apps needs CAN USE and OAuth, not a personal access token."
        raise ConfigError(f"{client.url} answered {str(error)[:200]}\n{advice}") from None


async def _is_app_of(workspace: Workspace, url: URL) -> bool:
    """Anyone can have a host in the Apps domain, so the workspace is asked which are its own."""
    params: dict[str, str] = {}
    while True:
        page = await workspace.request("GET", "/api/2.0/apps", params=params)
        listed = (URL(app.get("url") or "") for app in page.get("apps") or ())
        if any((app.host, app.port) == (url.host, url.port) for app in listed):
            return True
        if not page.get("next_page_token"):
            return False
        params = {"page_token": page["next_page_token"]}
