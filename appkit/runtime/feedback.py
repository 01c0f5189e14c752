"""Users' votes on answers. Each is stored at once, and copied to its MLflow trace later."""

import asyncio
import time
from collections import deque
from typing import NamedTuple

from appkit.concurrency.chores import Chore
from appkit.core.messages import Outcome, thread_of
from appkit.core.settings import env
from appkit.logs import log
from appkit.stores.books import Books, Vote
from appkit.tracing.tracking import Assessments, TrackingError, TrackingServer
from appkit.workspace.client import Workspace

NAME = "user_feedback"
MAX_QUEUED = 10_000
PATIENCE_SECONDS = 600  # for MLflow to have the trace, or to be back
RETRY_SECONDS = 1.0


class _Uncopied(NamedTuple):
    user_id: str
    response_id: str
    trace_id: str
    until: float


class Feedback:
    def __init__(self, books: Books) -> None:
        self.copying = Chore(self._copy_all)
        self._books = books
        self._uncopied: deque[_Uncopied] = deque(maxlen=MAX_QUEUED)

    async def give(self, user_id: str, outcome: Outcome, vote: Vote) -> None:
        await self._books.vote(user_id, thread_of(outcome.id), outcome.id, vote)
        if outcome.trace_id and env("MLFLOW_EXPERIMENT_ID"):
            until = time.monotonic() + PATIENCE_SECONDS
            self._uncopied.append(_Uncopied(user_id, outcome.id, outcome.trace_id, until))
            self.copying.within(0)

    async def _copy_all(self) -> float | None:
        """Copy the queued votes in turn. Each is read afresh, so that the latest vote wins."""
        for _ in range(len(self._uncopied)):
            queued = self._uncopied[0]
            try:
                await self._copy(queued)
            except TrackingError as error:
                may_pass = error.status in (0, 404, 429) or error.status >= 500
                if may_pass and time.monotonic() < queued.until:
                    self._uncopied.append(queued)
                else:
                    log.warning(
                        "a vote is not in MLflow", trace=queued.trace_id, status=error.status
                    )
            self._uncopied.popleft()
        return RETRY_SECONDS if self._uncopied else None

    async def _copy(self, queued: _Uncopied) -> None:
        user_id, response_id, trace_id, _ = queued
        votes = await self._books.votes(user_id, thread_of(response_id))
        vote, known = votes.get(response_id, (Vote(None), None))
        assessments = Assessments(TrackingServer(Workspace()), env("DATABRICKS_WAREHOUSE_ID"))
        fields = {"feedback": {"value": vote.value == "up"}, "rationale": vote.comment}
        if vote.value and known:
            await assessments.update(trace_id, known, fields)
        elif vote.value:
            source = {"source_type": "HUMAN", "source_id": user_id}
            new = await assessments.create(
                trace_id, {"assessment_name": NAME, "source": source} | fields
            )
            await asyncio.shield(self._books.copied(user_id, response_id, new))
        elif known:
            await assessments.delete(trace_id, known)
            await self._books.copied(user_id, response_id, None)
