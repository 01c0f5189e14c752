"""The connection to one server, kept up through its restarts and outages while agents use it.

Invariants:
- The app's session lists the tools. It carries calls only if the server issues no sessions;
  otherwise each user's calls go on one that is theirs alone.
- A lost session is replaced for new calls, and closes when the calls that are on it have ended.
- A call is sent again, once, only if it certainly has not run or its tool only reads.
"""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.resources import Full, Shared
from appkit.core.history import OUTCOME_UNKNOWN
from appkit.core.hosted import McpServer, Offer, Outage
from appkit.core.results.conversion import Result
from appkit.core.tools import Effect, ToolContext
from appkit.errors import ToolError
from appkit.logs import log
from appkit.mcp.endpoint import Endpoint, locate
from appkit.mcp.failure import ANSWER_SECONDS, Failure, OutcomeUnknown, as_failure
from appkit.mcp.policy import HostPolicy
from appkit.mcp.session import Listing, Session, in_background, same_offer
from appkit.mcp.tools import SessionCall, ToolMaker
from appkit.net import http
from appkit.workspace.client import Workspace

FIRST_LISTING_SECONDS = 8
SETTLE_SECONDS = 5  # how long a call's result waits for the tools that it has changed
RELIST_SECONDS = 300  # for servers that do not announce changes
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.5, 60
# Runs are refused while a required server is down, so both its loss and its return must show soon.
REQUIRED_RELIST_SECONDS, REQUIRED_RETRY_SECONDS = 30, 5
MAX_USER_SESSIONS = 200
USER_SESSION_IDLE_SECONDS = 3600

_NOTHING = Offer()


class McpConnection:
    def __init__(self, server: McpServer, policy: HostPolicy) -> None:
        self.outage: Outage | None = None
        self.trouble: str | None = None
        self.server = server
        self._policy = policy
        self._workspace = Workspace()
        self._endpoint: Endpoint | None = None
        self._issues_sessions = False
        self._listing = Listing()
        self._tools = ToolMaker(self._send)
        self._app = Shared[None, Session](lambda _: self._open_for_app())
        self._users = Shared[str, Session](
            self._open_for_user, USER_SESSION_IDLE_SECONDS, MAX_USER_SESSIONS
        )

    @property
    def has_listed(self) -> bool:
        return self._listing.offer is not None

    def offer(self, user_id: str | None = None) -> Offer:
        own = self._users.peek(user_id) if user_id else None
        return (own.listing.offer if own else None) or self._listing.offer or _NOTHING

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with in_background(self._keep_listed()), aclosing(self._users):
            if not await self._listing.settled(FIRST_LISTING_SECONDS):
                late = f"it has not listed its tools in {FIRST_LISTING_SECONDS} s"
                self._report(late, late)
            yield

    async def _keep_listed(self) -> None:
        """Keep the app's session open and its tools up to date. An outage keeps the last list."""
        required = self.server.required
        wait = FIRST_RETRY_SECONDS
        while True:
            try:
                with as_failure():  # whatever goes wrong, this task must live on
                    async with self._app.use(None) as session:
                        try:
                            while True:
                                self._listing.update(await self._list(session))
                                self._report_recovery()
                                wait = 0  # a session that has only expired is no outage
                                await self._listing.until_stale(
                                    REQUIRED_RELIST_SECONDS if required else RELIST_SECONDS
                                )
                        finally:
                            self._app.retire(None, session)
            except Failure as failure:
                if wait:
                    self._report(failure.summary, self._explain(failure, Workspace()))
                    await self._listing.until_stale(wait * random.uniform(1, 1.2))
                longest = REQUIRED_RETRY_SECONDS if required else LONGEST_RETRY_SECONDS
                wait = min(2 * wait or FIRST_RETRY_SECONDS, longest)

    async def _keep_listed_for(self, session: Session) -> None:
        """List a user's own tools, but only once a call has changed them in that session."""
        listing = session.listing
        while True:
            await listing.until_stale(RELIST_SECONDS if listing.offer else None)
            try:
                offer = await self._list(session)
            except Failure:  # the app's session reports an outage
                continue
            if same_offer(self._listing.offer, offer):
                listing.offer = None
            else:
                listing.update(offer)

    async def _list(self, session: Session) -> Offer:
        with as_failure():
            return await in_thread(self._tools.offer, session, await session.list_tools())

    @asynccontextmanager
    async def _open_for_app(self) -> AsyncIterator[Session]:
        with as_failure():
            async with asyncio.timeout(ANSWER_SECONDS):
                self._endpoint = await locate(self.server, self._policy)
        async with Session(self._endpoint, self._listing).open(self._policy) as session:
            self._issues_sessions = session.has_id
            yield session

    def _open_for_user(self, _: str, user: Workspace) -> AbstractAsyncContextManager[Session]:
        assert self._endpoint
        session = Session(self._endpoint, Listing(), user)

        @asynccontextmanager
        async def opened() -> AsyncIterator[Session]:  # its own frame, without the user's token
            async with session.open(self._policy), in_background(self._keep_listed_for(session)):
                yield session

        return opened()

    async def _send(self, request: SessionCall, effect: Effect | None, ctx: ToolContext) -> Result:
        user = self._workspace.acting_as(ctx.caller)
        if self._endpoint and self._endpoint.takes_tokens:
            await user.login()  # which refuses, behind a proxy, a user who has no token
        try:
            return await self._attempt(request, ctx.user_id, user)
        except Failure as failure:
            refusal = failure.refusal
            may_pass = failure.lost or refusal.transient
            wait = http.backoff(1, refusal.retry_after)
            if wait is None or not may_pass or not (failure.harmless or effect == "read"):
                raise self._tool_error(failure, effect, user) from None
        await asyncio.sleep(wait)
        try:
            return await self._attempt(request, ctx.user_id, user)
        except Failure as failure:
            raise self._tool_error(failure, effect, user) from None

    async def _attempt(self, request: SessionCall, user_id: str, user: Workspace) -> Result:
        async with AsyncExitStack() as stack:
            session = None
            try:
                session = await self._session(user_id, user, stack)
                made = await request(session, user)
            except Failure as failure:
                failure.harmless |= session is None
                if session and failure.lost and failure.refusal.status == 404:
                    self._users.retire(user_id, session)
                if (failure.lost or failure.refusal.status >= 500) and not self.outage:
                    self._listing.invalidate()  # to find out whether the server has gone
                raise
            if self.outage:  # it seems to be back
                self._listing.invalidate()
            await session.listing.settled(SETTLE_SECONDS)
            return made

    async def _session(self, user_id: str, user: Workspace, stack: AsyncExitStack) -> Session:
        if not self._issues_sessions:
            try:
                shared = await stack.enter_async_context(self._app.use(None))
            except Failure as failure:  # explained here: the app's login failed, not the user's
                why = http.Refusal(0, self._explain(failure, Workspace()))
                raise Failure(why, lost=True) from None
            if not shared.has_id:
                return shared
        try:
            own = await stack.enter_async_context(self._users.use(user_id, user))
        except Full:
            busy = f"it is busy with {MAX_USER_SESSIONS} other users. Try again soon."
            raise Failure(http.Refusal(0, busy)) from None
        stack.enter_context(own.acting_as(user))
        return own

    def _tool_error(self, failure: Failure, effect: Effect | None, user: Workspace) -> ToolError:
        text = f"MCP server '{self.server.name}' failed: {self._explain(failure, user)}"
        if failure.harmless or effect == "read":
            return ToolError(text)
        return OutcomeUnknown(f"{text}\n{OUTCOME_UNKNOWN}")

    def _explain(self, failure: Failure, identity: Workspace) -> str:
        return failure.explain(self.server, self._endpoint, identity)

    def _report(self, reason: str, trouble: str) -> None:
        name = self.server.name
        if trouble != self.trouble:
            log.warning(
                "an MCP server is unavailable, and will be tried again", server=name, why=trouble
            )
        self.outage, self.trouble = Outage(name, self.server.required, reason), trouble

    def _report_recovery(self) -> None:
        if self.outage:
            log.info("an MCP server is available", server=self.server.name)
        self.outage = self.trouble = None
