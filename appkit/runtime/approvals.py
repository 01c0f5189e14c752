"""The approval gate of one run. Each approval is settled exactly once."""

import asyncio
import time
from collections.abc import Callable

from appkit.core.events import ApprovalPending, ApprovalResolved, Decision, Event
from appkit.core.messages import ToolCall, new_id
from appkit.core.tools import Tool


class Approvals:
    def __init__(self, emit: Callable[[Event], None], timeout_ms: int) -> None:
        self._emit = emit
        self._timeout_ms = timeout_ms
        self._pending: dict[str, asyncio.Future[Decision]] = {}

    async def ask(self, call: ToolCall, tool: Tool) -> bool:
        loop = asyncio.get_running_loop()
        approval_id = new_id()
        decision: asyncio.Future[Decision] = loop.create_future()
        self._pending[approval_id] = decision
        timer = loop.call_later(self._timeout_ms / 1000, self.settle, approval_id, "expired")
        expires_at = round(time.time() * 1000) + self._timeout_ms
        self._emit(ApprovalPending(approval_id, call, tool.annotations, expires_at))
        try:
            return await asyncio.shield(decision) == "approve"
        finally:
            timer.cancel()
            self.settle(approval_id, "cancelled")

    def settle(self, approval_id: str, decision: Decision) -> bool:
        if pending := self._pending.pop(approval_id, None):
            self._emit(ApprovalResolved(approval_id, decision))
            pending.set_result(decision)
        return pending is not None
