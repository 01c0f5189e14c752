"""Which credentials an app is sent. None goes to a host that has no claim on it."""

from collections.abc import Mapping

from yarl import URL

from appkit.client.connection import Headers
from appkit.core.errors import ConfigError
from appkit.core.settings import env
from appkit.web.identity import is_loopback
from appkit.workspace.client import Workspace

APPS_DOMAIN = ".databricksapps.com"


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
