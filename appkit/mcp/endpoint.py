"""Where a server is, and whose credentials it is entitled to."""

from typing import NamedTuple

from yarl import URL

from appkit.core.hosted import McpServer
from appkit.errors import WorkspaceError
from appkit.mcp.managed import ServerKind, kind_at
from appkit.mcp.policy import HostPolicy, same_origin, workspace_origin
from appkit.workspace.client import Workspace

APPS_DOMAIN = ".databricksapps.com"


class Endpoint(NamedTuple):
    server: McpServer
    url: URL
    workspace: URL | None = None  # the origin of the workspace that it is on, or is an app of
    kind: ServerKind = ServerKind()

    def __repr__(self) -> str:
        return f"Endpoint({self.server!r})"  # the URL may hold a token

    @property
    def on_databricks(self) -> bool:
        return self.workspace is not None

    @property
    def takes_tokens(self) -> bool:
        """Whether calls carry the user's token, and listings the app's."""
        return self.on_databricks and not _has_own_login(self.server)

    async def headers(self, identity: Workspace | None) -> dict[str, str]:
        own = dict(self.server.headers)
        if not self.takes_tokens:
            return own
        if identity is None:
            raise WorkspaceError("the user's token is no longer at hand")
        login = await identity.login()
        return own | (login.headers if same_origin(login.host, self.workspace) else {})


async def locate(server: McpServer, policy: HostPolicy) -> Endpoint:
    """Find a server and check its URL. Raises `ConfigError` or `WorkspaceError`."""
    url = URL(server.url)
    origin = await workspace_origin() if url.absolute else (await Workspace().login()).host
    url = origin.join(url) if origin and not url.absolute else url
    if not in_apps_domain(url):
        await policy.check_url(url)
    if same_origin(url, origin):
        return Endpoint(server, url, origin, kind_at(url.path))
    try:
        if may_be_app(server) and await is_app_of(Workspace(), url):
            return Endpoint(server, url, origin, ServerKind("apps"))
    except WorkspaceError:
        if in_apps_domain(url) and not _has_own_login(server):  # it would only ask for a login
            raise
    await policy.check_url(url)
    return Endpoint(server, url)


def scope_of(server: McpServer) -> str | None:
    """The user scope that calls to it need, if it is on Databricks."""
    return "apps" if may_be_app(server) else kind_at(URL(server.url).path).scope


def in_apps_domain(url: URL) -> bool:
    return url.scheme == "https" and (url.raw_host or "").endswith(APPS_DOMAIN)


def may_be_app(server: McpServer) -> bool:
    return server.is_app or in_apps_domain(URL(server.url))


async def is_app_of(workspace: Workspace, url: URL) -> bool:
    """Ask the workspace whether a URL is its own app. Anyone can have a host in that domain."""
    token = None
    while True:
        page = await workspace.request("GET", "/api/2.0/apps", params={"page_token": token})
        if any(same_origin(url, URL(app.get("url") or "")) for app in page.get("apps") or ()):
            return True
        if not (token := page.get("next_page_token")):
            return False


def _has_own_login(server: McpServer) -> bool:
    url = URL(server.url)
    return "authorization" in dict(server.headers) or bool(url.user or url.password)
