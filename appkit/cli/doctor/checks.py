"""What a check is, and how any outcome of it becomes one line that is safe to share."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from msgspec import Struct

from appkit.core.text import printable
from appkit.errors import AppKitError
from appkit.tracing.content import Content, environment_secrets

Status = Literal["ok", "warning", "failed", "skipped"]

MAX_DETAIL_CHARS = 1000


class Finding(Struct, frozen=True):
    check: str
    subject: str
    status: Status
    detail: str
    fix: str


class Verdict(NamedTuple):
    status: Status
    detail: str
    fix: str = ""


class Check(NamedTuple):
    name: str
    subject: str
    probe: Callable[[], Awaitable[Verdict]]
    fix: str  # for when `probe` raises, or runs out of time
    needs_login: bool = False

    async def run(self, seconds: float) -> Finding:
        try:
            async with asyncio.timeout(seconds) as deadline:
                status, detail, fix = await self.probe()
        except Exception as error:
            status, detail, fix = "failed", _describe(error), self.fix
            if deadline.expired():
                detail, fix = f"no answer in {seconds:g} s", f"{fix} Or raise --timeout."
        return Finding(self.name, _shareable(self.subject), status, *map(_shareable, (detail, fix)))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, AppKitError) else f"{type(error).__name__}: {error}"


def _shareable(text: str) -> str:
    """Put text on one line, without secrets or a terminal's control characters."""
    line = printable(" ".join(Content(environment_secrets()).text(text).split()))
    return line if len(line) <= MAX_DETAIL_CHARS else f"{line[:MAX_DETAIL_CHARS]}…"
