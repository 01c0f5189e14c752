"""Tells a model that cannot be used at all from one that refuses some rows.

A status cannot tell them apart: services answer 400 to a wrong key, and 403 to a rude row. So when
the first calls all fail, the model is asked something that holds nothing of any row.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from msgspec.structs import replace

from appkit.core.messages import Message
from appkit.core.model import Adapter, Finish, ModelEvent, ModelRequest, events_of
from appkit.errors import ModelError

FAILURES_BEFORE_CHECK = 3
CHECK = "Reply with OK."


class FirstCalls:
    """An adapter that notes how another one's calls go, until it first answers."""

    def __init__(self, adapter: Adapter) -> None:
        self.has_answered = False
        self._adapter = adapter
        self._failed: list[ModelRequest] = []
        self._is_checked = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        is_settled = self.has_answered or self._is_checked
        return events_of(self._adapter, request) if is_settled else self._watched(request)

    async def _watched(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        try:
            async with aclosing(events_of(self._adapter, request)) as events:
                async for event in events:
                    self.has_answered |= isinstance(event, Finish)
                    yield event
        except ModelError:
            self._failed.append(request)
            raise

    async def fault(self) -> ModelError | None:
        """Check the model once, if its first calls have all failed. Returns how that failed."""
        if self.has_answered or self._is_checked or len(self._failed) < FAILURES_BEFORE_CHECK:
            return None
        self._is_checked = True
        # The tools and the parameters stay, since the model may be refusing those.
        request = replace(
            self._failed[0], system=CHECK, messages=[Message("user", CHECK)], files={}
        )
        with suppress(Exception):  # an adapter that crashes on this says nothing of its model
            try:
                async with aclosing(events_of(self._adapter, request)) as events:
                    async for _ in events:
                        pass
            except ModelError as error:
                return error
        return None
