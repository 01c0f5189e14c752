"""Reaches a running app. No credential goes to a host that has no claim on it."""

import asyncio
from collections.abc import Mapping

from yarl import URL

from appkit.client import ApiError, Client, Headers
from appkit.core.settings import env
from appkit.errors import ConfigError
from appkit.mcp.endpoint import in_apps_domain, is_app_of
from appkit.web.identity import is_loopback
from appkit.workspace.client import Workspace

PROBE_SECONDS = 30


async def reach(url: URL, headers: Mapping[str, str]) -> Client:
    """Return a client, once the app has answered it."""
    client = Client(str(url), await headers_for(url, headers))
    await _probe(client)
    return client


async def headers_for(url: URL, given: Mapping[str, str]) -> Headers:
    """Add an Authorization to the user's headers, if they lack one and the app may have it."""
    host = url.host or ""
    if any(name.lower() == "authorization" for name in given):
        return given
    if is_loopback(host) and (key := env("APPKIT_API_KEY")):
        return {**given, "Authorization": f"Bearer {key}"}
    if not in_apps_domain(url):
        return given
    workspace = Workspace()
    if not await is_app_of(workspace, url):
        raise ConfigError(
            f"{url.origin()} is not an app of the workspace {(await workspace.login()).host}, so "
            "it is not sent that workspace's credentials. Pass the --profile of its own."
        )

    async def with_fresh_token() -> Mapping[str, str]:
        return {**given, "Authorization": (await workspace.login()).headers["Authorization"]}

    return with_fresh_token


async def _probe(client: Client) -> None:
    """Try one request, so that an app that is down or refuses us fails once, before any turn."""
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
            if in_apps_domain(client.url):
                advice = "Databricks Apps needs CAN USE and OAuth, not a personal access token."
        raise ConfigError(f"{client.url} answered {str(error)[:200]}\n{advice}") from None
