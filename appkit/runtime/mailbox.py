"""A stream's mailbox. It carries decisions, stops, and pokes that say "look again" to the loop."""

import asyncio

from appkit.core.messages import now_ms
from appkit.errors import Unavailable
from appkit.runtime.recorder import Recorder
from appkit.stores.orders import Order

SIZE = 64

Reply = asyncio.Future[Recorder | None]  # the recorder that noted the order, or None if too late
Mail = tuple[Order, Reply] | None  # None says only that something has changed


class Mailbox(asyncio.Queue[Mail]):
    def __init__(self) -> None:
        super().__init__(SIZE)
        self._stop: Reply | None = None

    def poke(self) -> None:
        """Wake the stream, so that it works out its next step again."""
        if self.empty():
            self.put_nowait(None)

    def post(self, order: Order) -> Reply:
        """Queue an order. A run stops only once, so all stops share the reply to the first."""
        is_stop = order.approval_id is None
        if is_stop and self._stop:
            return self._stop
        if self.full():
            raise Unavailable("The run has too many decisions to see to.")
        self.put_nowait((order, reply := Reply()))
        if is_stop:
            self._stop = reply
        return reply

    async def next(self, until: int | None) -> Mail:
        """Wait for mail, or until a time."""
        loop = asyncio.get_running_loop()
        alarm = until and loop.call_later((until - now_ms() + 1) / 1000, self.poke)
        mail = await self.get()
        if alarm:
            alarm.cancel()
        return mail
