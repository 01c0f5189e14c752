"""Chooses the app's tracer."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from appkit.core.spans import Tracer


@asynccontextmanager
async def open_tracer() -> AsyncIterator[Tracer]:
    yield Tracer()
