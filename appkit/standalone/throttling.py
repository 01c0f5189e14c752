"""Keeps a batch's model calls within what the model's service will take.

As in TCP, a 429 halves the number of calls that may be under way, and answers raise it again. Only
the call that was refused is repeated, never its row, so no tool runs twice.
"""

import asyncio
import math
import random
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from itertools import count
from typing import Any

from appkit.core.events import Retrying, Text
from appkit.core.model import Adapter, ModelEvent, ModelRequest, ServiceError, events_of, model_name
from appkit.errors import ModelError
from appkit.logs import log
from appkit.registry.registry import RegisteredAgent

TOO_MANY = 429
FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS = 0.25, 60.0
PATIENCE_SECONDS = 600.0  # after this long with no answer at all, a quota has run out


def throttle(agents: Iterable[RegisteredAgent], concurrency: int) -> None:
    """Wrap each agent's adapter in `Throttled`. Agents that share a model share the wrapper."""
    throttled: dict[int, Throttled] = {}
    for agent in agents:
        agent.adapter = throttled.setdefault(
            id(agent.adapter), Throttled(agent.adapter, concurrency)
        )


class Throttled:
    def __init__(self, adapter: Adapter, most: int) -> None:
        self.name = model_name(adapter)
        self._adapter, self._most = adapter, most
        self._limit = math.inf  # until the first 429, since one row's sub-agents may call at once
        self._under_way = 0
        self._usual_seconds = 0.0  # of a call
        self._queue, self._one_ended = asyncio.Lock(), asyncio.Event()
        self._cut_at = self._paused_until = -math.inf
        self._refused_since = math.inf  # the first 429 after the latest answer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._adapter, name)

    async def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        for attempt in count(1):
            began, spoke = await self._enter(), False
            try:
                async with aclosing(events_of(self._adapter, request)) as events:
                    async for event in events:
                        if isinstance(event, Retrying) and event.status == TOO_MANY and not spoke:
                            retry_after, code = event.wait_ms / 1000, event.code
                            break
                        spoke = spoke or isinstance(event, Text)
                        yield event
                    else:
                        self._speed_up(time.monotonic() - began)
                        return
                self._slow_down(began, retry_after, code)
            except ServiceError as error:
                if error.status != TOO_MANY or spoke:
                    raise
                self._slow_down(began, retry_after := error.retry_after or 0, error.code)
            finally:
                self._under_way -= 1
                self._one_ended.set()
            own = min(FIRST_WAIT_SECONDS * 2 ** min(attempt - 1, 20), LONGEST_WAIT_SECONDS)
            await asyncio.sleep(max(retry_after, own * random.uniform(0.5, 1)))

    def _speed_up(self, seconds: float) -> None:
        self._refused_since = math.inf
        self._limit += 1 / self._limit
        self._usual_seconds += (seconds - self._usual_seconds) / 8

    def _slow_down(self, began: float, seconds: float, code: str) -> None:
        now, why = time.monotonic(), f" ({code})" if code else ""
        self._refused_since = min(self._refused_since, now)
        if now + seconds - self._refused_since > PATIENCE_SECONDS:
            self._limit = math.inf  # so that the other rows learn it quickly
            raise ModelError(
                f"Model '{self.name}' answered 429{why}, and its rate limit does not pass "
                f"within {PATIENCE_SECONDS:.0f} s. Its quota may be used up."
            )
        if self._cut_at == -math.inf:
            log.warning(f"the batch has met a rate limit{why}, and slows down", model=self.name)
        self._paused_until = max(self._paused_until, now + seconds)
        if began > self._cut_at:  # calls that began before the last cut must not cut again
            self._limit, self._cut_at = max(min(self._limit, self._most) / 2, 1), now

    async def _enter(self) -> float:
        """Wait until a call may start, first come first served. Returns the start time."""
        async with self._queue:
            while True:
                if (pause := self._paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                elif self._under_way + 1 > self._limit:
                    self._one_ended.clear()
                    await self._one_ended.wait()
                else:
                    break
            self._under_way, now = self._under_way + 1, time.monotonic()
            # Calls are spread out, since a burst can meet a limit that their average is well under.
            self._paused_until = now + self._usual_seconds / self._limit
            return now
