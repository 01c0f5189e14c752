"""Keeps a server's secrets out of what it says, which goes on to models, logs and traces."""

import re
from base64 import b64encode
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote

from yarl import URL

from appkit.core.caller import MIN_TOKEN_CHARS
from appkit.core.hosted import McpServer
from appkit.core.text import to_json
from appkit.mcp.managed import kind_at

# A shorter text may well be an ordinary word or number.
MIN_SECRET_CHARS = 8
MIN_CREDENTIAL_CHARS_IN_ERRORS = 4
_NAMES_A_SECRET = re.compile("auth|key|token|secret|pass|cookie|credential|sig|pat$", re.IGNORECASE)


def mask(text: str, server: McpServer) -> str:
    """Mask credentials in a result or a description. Anything else in it may be data."""
    return _without(text, _in_results(server))


def mask_error(text: str, server: McpServer, authorization: str = "") -> str:
    """Mask an error. Errors quote requests, so any long part of the URL or a header goes."""
    return _without(
        _without(text, _spellings([authorization.partition(" ")[2]])), _in_errors(server)
    )


def _without(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


@lru_cache(maxsize=256)
def _in_results(server: McpServer) -> list[str]:
    return _spellings(_credentials(server))


@lru_cache(maxsize=256)
def _in_errors(server: McpServer) -> list[str]:
    url = URL(server.url)
    parts = [url.user or "", *url.query.values(), *url.raw_query_string.split("&")]
    parts += [value for _, value in server.headers]
    if url.absolute:  # a path on the workspace holds names only
        parts += [*url.parts, *url.raw_parts]
    long = [part for part in parts if len(part) >= MIN_SECRET_CHARS]
    return _spellings([*long, *_credentials(server)], MIN_CREDENTIAL_CHARS_IN_ERRORS)


def _credentials(server: McpServer) -> list[str]:
    """A password, and each value that is named like a secret or is as long as a token."""
    url = URL(server.url)
    found = [url.password or ""]
    if url.user or url.password:
        found.append(b64encode(f"{url.user or ''}:{url.password or ''}".encode()).decode())
    for name, value in (*server.headers, *url.query.items()):
        if _NAMES_A_SECRET.search(name) or len(value) >= MIN_TOKEN_CHARS:
            # Also without the scheme, as in `Bearer ...`, and each cookie without its name.
            found += [value, value.rpartition(" ")[2], *re.findall(r"=([^;=][^;]*)", value)]
    if url.absolute and not kind_at(url.path).scope:  # Databricks' paths hold only names and ids
        found += filter(_looks_like_token, {*url.parts, *url.raw_parts})
    return found


def _looks_like_token(part: str) -> bool:
    """Whether a part of a path may be a token. `customer-support`, in small letters, is not."""
    return len(part) >= MIN_TOKEN_CHARS and bool(re.search("[0-9A-Z]", part))


def _spellings(secrets: Iterable[str], shortest: int = MIN_SECRET_CHARS) -> list[str]:
    """Spell each secret plainly, for a URL and for JSON. Longest first: one may hold another."""
    found: set[str] = set()
    for secret in (secret for secret in secrets if len(secret) >= shortest):
        in_json = to_json(secret)[1:-1]
        found |= {secret, quote(secret, safe=""), in_json, in_json.replace("/", r"\/")}
    return sorted(found, key=len, reverse=True)
