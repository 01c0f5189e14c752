"""Users' votes on answers. Each is stored with an errand to copy it to its MLflow trace."""

import msgspec

from appkit.core.messages import Outcome, Record, thread_of
from appkit.core.settings import env
from appkit.logs import log
from appkit.stores.books import Books, Vote
from appkit.stores.errands import Errand, Errands, Subject
from appkit.tracing.tracking import Assessments, TrackingError, TrackingServer
from appkit.workspace.client import Workspace

NAME = "user_feedback"
KIND = "vote"


class _Details(Record, frozen=True):
    response_id: str
    trace_id: str


class Feedback:
    def __init__(self, books: Books, errands: Errands) -> None:
        self._books, self._errands = books, errands
        errands.performers[KIND] = self._try_to_copy

    async def give(self, user_id: str, outcome: Outcome, vote: Vote) -> None:
        thread_id, copying = thread_of(outcome.id), []
        if outcome.trace_id and env("MLFLOW_EXPERIMENT_ID"):
            subject = Subject(f"{outcome.trace_id} {user_id}", KIND, user_id, thread_id)
            copying.append(self._errands.asking(subject, _Details(outcome.id, outcome.trace_id)))
        await self._books.vote(user_id, thread_id, outcome.id, vote, *copying)
        if copying:
            self._errands.look_within(0)

    async def _try_to_copy(self, errand: Errand) -> bool:
        if not env("MLFLOW_EXPERIMENT_ID"):  # this process does not know where the trace is
            return False
        details = msgspec.json.decode(errand.details, type=_Details)
        try:
            await self._copy(errand, details)
        except TrackingError as error:
            if not (error.is_outage or error.status == 404):  # the trace may be on its way
                log.warning(
                    "a vote is not in MLflow yet", trace=details.trace_id, status=error.status
                )
            return False
        return True

    async def _copy(self, errand: Errand, details: _Details) -> None:
        """Make MLflow agree with the vote as it now stands, whatever an earlier try has done."""
        user_id, response_id, trace_id = errand.user_id, details.response_id, details.trace_id
        votes = await self._books.votes(user_id, errand.thread_id)
        if response_id not in votes:  # its thread has been deleted
            return
        vote, known = votes[response_id]
        assessments = Assessments(TrackingServer(Workspace()), env("DATABRICKS_WAREHOUSE_ID"))
        # A try that was cut short may have made a copy that we never heard of.
        copy = known or await assessments.find(trace_id, NAME, user_id)
        fields = {"feedback": {"value": vote.value == "up"}, "rationale": vote.comment}
        try:
            if vote.value and copy:
                await assessments.update(trace_id, copy, fields)
            elif vote.value:
                source = {"source_type": "HUMAN", "source_id": user_id}
                new = {"assessment_name": NAME, "source": source} | fields
                copy = await assessments.create(trace_id, new)
            elif copy:
                await assessments.delete(trace_id, copy)
                copy = None
        except TrackingError as error:
            if known and error.status == 404:  # that copy is gone, so the next try starts afresh
                await self._books.copied(user_id, response_id, None)
            raise
        if copy != known:
            await self._books.copied(user_id, response_id, copy)
