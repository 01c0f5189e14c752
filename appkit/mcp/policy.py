"""Where an MCP server may be: rules on its URL, and on each address that its host resolves to."""

from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL

from appkit.core.policy import McpPolicy
from appkit.core.settings import env
from appkit.errors import ConfigError, WorkspaceError
from appkit.workspace.credentials import Credentials

LOCALHOST = ("localhost", "127.0.0.1", "::1")
_NAT64 = ip_network("64:ff9b::/96")
# Cloud metadata services that are not link-local: AWS's, Google's, Azure's and Alibaba's.
_METADATA = ("fd00:ec2::254", "fd20:ce::254", "168.63.129.16", "100.100.100.200")


class HostPolicy:
    """Checks URLs and addresses. A refusal names at most the host, as the rest may be secret."""

    def __init__(self, policy: McpPolicy, production: bool) -> None:
        self._trusted = set(map(_host_name, policy.trusted_hosts))
        self._networks = list(map(ip_network, policy.allow_networks))
        wanted = policy.allow_localhost
        self._allows_localhost = not production if wanted is None else wanted

    async def check_url(self, url: URL) -> None:
        """Check all that can be decided without DNS."""
        host = url.raw_host
        if url.scheme not in ("http", "https") or not host:
            raise ConfigError(
                "its URL must start with https://, or be a path on the workspace such as "
                "/api/2.0/mcp/sql"
            )
        if host in LOCALHOST and self._allows_localhost:
            return
        if url.scheme == "http":
            raise ConfigError(
                f"plain http to '{host}' is refused. Use https. Only localhost may use http, "
                "with McpPolicy(allow_localhost=True), the default in development."
            )
        if host not in self._trusted:
            workspace = await workspace_origin()
            if not (workspace and workspace.raw_host == host):
                raise ConfigError(
                    f"'{host}' is neither the workspace, one of its apps nor a trusted host. "
                    f'To trust it, set McpPolicy(trusted_hosts=["{host}"]).'
                )
        if (
            ":" in host or host.replace(".", "").isdigit()
        ):  # an IP address, which skips the resolver
            self.check_address(host, host)

    def check_address(self, host: str, resolved: str, may_be_private: bool = False) -> None:
        """Check a resolved address. The workspace and its apps may be private (PrivateLink)."""
        try:
            address = _unwrapped(ip_address(resolved))
        except ValueError:
            raise ConfigError(f"'{resolved}' is not an IP address in its standard form") from None
        found = f"'{host}' is at {address}"
        if host in LOCALHOST and self._allows_localhost:
            if not address.is_loopback:
                raise ConfigError(f"{found}, which is not this machine")
        elif _is_never_a_server(address):
            raise ConfigError(f"{found}: a link-local, multicast or metadata address, or none")
        elif not (may_be_private or _is_public(address) or self._allows(address)):
            raise ConfigError(
                f"{found}, which is not a public address. If that is meant, name its range in "
                "McpPolicy(allow_networks=[...])."
            )

    def _allows(self, address: IPv4Address | IPv6Address) -> bool:
        return any(address in network for network in self._networks)


async def workspace_origin() -> URL | None:
    """Find the workspace, if there is one. DATABRICKS_HOST goes first: it needs no login."""
    with suppress(ValueError, WorkspaceError):
        if host := env("DATABRICKS_HOST"):
            return URL(host if "://" in host else f"https://{host}").origin()
        return (await Credentials.default().login()).host
    return None


def same_origin(url: URL, other: URL | None) -> bool:
    return other is not None and all(
        getattr(url, part) == getattr(other, part) for part in ("scheme", "raw_host", "port")
    )


def _host_name(entry: str) -> str:
    with suppress(ValueError):
        if "*" not in entry and (host := URL.build(host=entry.strip()).raw_host):
            return host
    raise ConfigError(
        "McpPolicy.trusted_hosts takes exact host names, such as mcp.example.com, with no scheme, "
        "port, path or wildcard."
    )


def _unwrapped(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 one leads to, if it does."""
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def _is_never_a_server(address: IPv4Address | IPv6Address) -> bool:
    special = address.is_link_local or address.is_multicast or address.is_unspecified
    return special or str(address) in _METADATA


def _is_public(address: IPv4Address | IPv6Address) -> bool:
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    return address.is_global and not (address.is_reserved or site_local)
