"""What AG-UI and the AI SDK share: a run shown as steps, in a stream that ends at each approval.

The run waits meanwhile. The client's next request brings the decision. To answer it, the encoder
reads the run's events again from the start, and sends only those after that approval.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Literal, NamedTuple

from aiohttp import web
from msgspec import Struct

from appkit.core import events
from appkit.core.events import ApprovalPending, ApprovalResolved, Event
from appkit.core.messages import Outcome, ToolCall
from appkit.errors import NotFound
from appkit.runtime.runs import RunReader
from appkit.stores.orders import Order
from appkit.web.chat_wire import approval_fields
from appkit.web.context import runs_of, supervisor_of
from appkit.web.identity import get_caller
from appkit.web.protocols import ids
from appkit.web.protocols.client_messages import ClientMessage
from appkit.web.protocols.placement import last_response
from appkit.web.sse import Payload

PartKind = Literal["text", "reasoning"]
Payloads = Iterable[object]


class Camel(Struct, rename="camel"):
    """Both protocols write their fields in camel case."""


class ApprovalReply(NamedTuple):
    """A client's answer to a request for approval."""

    approval_id: str
    approved: bool
    reason: str | None = None
    args: str | None = None  # as JSON


class Progress(NamedTuple):
    """How far a client has come in a run."""

    replies: Sequence[ApprovalReply] = ()  # those that its request brings
    asked: str | None = None  # the last approval that it has seen
    settled: frozenset[str] = frozenset()  # approvals that are decided, so the stream goes on
    before: Sequence[Event] = ()  # of earlier runs, to show first as part of the same answer


async def from_start(run: RunReader, before: Sequence[Event] = ()) -> Progress:
    """The progress of a client that has seen nothing of the run, which may be under way."""
    return Progress(settled=_settled_in([*before, *await run.so_far()]), before=before)


async def active_run(request: web.Request, conversation: str) -> RunReader | None:
    runs, caller = runs_of(request), get_caller(request)
    prefix = ids.conversation_prefix(caller.user_id, conversation)
    active = (await runs.active(caller.user_id)).values()
    newest = max((e.id for e in active if e.thread_id.startswith(prefix)), default=None)
    return await runs.find(newest, caller) if newest else None


async def decide(
    request: web.Request,
    conversation: str,
    sent: Sequence[ClientMessage],
    replies: Sequence[ApprovalReply],
) -> tuple[RunReader, Progress]:
    """Pass a client's decisions to its run, and return where its stream goes on.

    A decision that comes too late, or twice, changes nothing. The stream shows what happened.
    """
    runs, caller, response_id = runs_of(request), get_caller(request), last_response(sent)
    finding = runs.recall(response_id, caller) if response_id else active_run(request, conversation)
    past = await run.so_far() if (run := await finding) else []
    asked = [event.approval_id for event in past if isinstance(event, ApprovalPending)]
    answered = {reply.approval_id for reply in replies}
    if not run or not answered <= {*asked}:
        raise NotFound("No such approval was asked for in this conversation's latest run.")
    settled = _settled_in(past)
    for reply in {r.approval_id: r for r in replies if r.approval_id not in settled}.values():
        action: Literal["approve", "deny"] = "approve" if reply.approved else "deny"
        order = Order(action, reply.approval_id, caller.user_id, reply.reason, reply.args)
        await runs.decide(run.id, caller, order)
    return run, Progress(replies, max(answered, key=asked.index), settled | answered)


def _settled_in(past: Sequence[Event]) -> frozenset[str]:
    return frozenset(event.approval_id for event in past if isinstance(event, ApprovalResolved))


class UiEncoder(ABC):
    """Decides what to show and when. Subclasses say how, in the abstract methods.

    A call is shown at once only if it is sure to run on the server:
    - A client runs a call to its own tool as soon as it sees it, so such calls wait for the ending.
    - A client answers an approval only if the step has no other open call. So a gated call is shown
      when it is asked about, in a step of its own.

    Of a sub-agent's work, only its gated calls, its writes in doubt and its files are shown.
    """

    def __init__(self, request: web.Request, progress: Progress) -> None:
        self.is_over = False
        self._request, self._progress = request, progress
        self._is_muted = progress.asked is not None  # while it passes what the client has seen
        self._open: tuple[PartKind, str] | None = (
            None  # the part that is being streamed, and its id
        )
        self._id_prefix, self._id_count = "", 0
        self._unshown: dict[str, ToolCall] = {}
        self._shown: set[str] = set()
        self._told: set[tuple[object, ...]] = set()
        self._needs_step = True
        self._has_unstored_text = False  # a recovery would discard such text

    def payloads(self, event: Event) -> Payloads:
        part = None if self._is_muted else self._open
        if type(event) is events.Text and part and part[0] == "text" and not event.origin:
            return (self.delta("text", part[1], event.text),)  # a short cut for nearly all events
        if isinstance(event, events.Started):
            self._started, self._id_prefix = event, event.response_id
            before = chain.from_iterable(map(self._encode, self._progress.before))
            return chain(self.opening(event), before)
        if not self._is_muted:
            return self._encode(event)
        for _ in self._encode(event):
            pass
        if isinstance(event, ApprovalPending) and event.approval_id == self._progress.asked:
            self._is_muted = False
        self.is_over = False  # an earlier approval pauses nothing
        return ()

    def _encode(self, event: Event) -> Iterator[object]:
        match event:
            case events.Text(text, None) | events.Thinking(text, None):
                kind: PartKind = "text" if isinstance(event, events.Text) else "reasoning"
                if not self._open or self._open[0] != kind:
                    yield from self._begin(kind)
                assert self._open
                yield self.delta(kind, self._open[1], text)
            case events.ToolCalled(call, origin):
                self._unshown[call.id] = call
                if not origin:
                    self._has_unstored_text = False
                    yield from self._close()
                    yield from self._step()
                    yield from self._show(call) if self._is_sure_to_run(call) else ()
            case events.ToolReturned(call_id, origin=origin, files=files):
                if call_id in self._unshown and (not origin or event.disposition == "unknown"):
                    yield from self._show(self._unshown[call_id])
                if call_id in self._shown:
                    yield from self.result(event)
                    self._needs_step = True
                yield from self.files(event) if files else ()
            case ApprovalPending():
                yield from self._ask(event)
            case ApprovalResolved():
                yield from self.resolved(event)
            case events.Resumed() if self._has_unstored_text:
                yield from self._close()
                yield from self.take_back()
                self._has_unstored_text = False
            case events.Notice(text):
                yield from self._tell("notice", text=text)
            case events.ToolsUnavailable(server, reason):
                yield from self._tell("tools_unavailable", server=server, reason=reason)
            case events.Trimmed(origin=None):
                yield from self._tell("trimmed", summarised=event.summarised)
            case events.Ended(outcome):
                yield from self._close()
                if outcome.trimmed:  # events that are made again from the thread lack it
                    yield from self._tell("trimmed", summarised=outcome.trimmed == "summarised")
                for call in outcome.handed_back:
                    yield from self.call(call, is_callers=True)
                self.is_over = True
                yield from self.ending(outcome)

    def _tell(self, name: str, **value: object) -> Iterator[object]:
        """Say a thing once, though each model call of the run may report it."""
        if (remark := (name, *value.values())) not in self._told:
            self._told.add(remark)
            yield self.custom(name, value)

    def _ask(self, event: ApprovalPending) -> Iterator[object]:
        yield from self._close()
        # Ids start afresh here. Events that are made again from the thread have fewer parts, so a
        # count from the run's start would give out ids that the client has already.
        self._id_prefix = f"{self._started.response_id}_{event.approval_id[-12:]}"
        self._id_count = 0
        if event.call.id in self._unshown:
            yield from self.step(self._next_id())
            yield from self._show(event.call)
        if event.by:  # the stream stays open while someone else decides
            yield self.custom("approval_pending", approval_fields(event, self._started.stream_id))
        else:
            self.is_over = event.approval_id not in self._progress.settled
            yield from self.approval(event, pauses=self.is_over)

    def _begin(self, kind: PartKind) -> Iterator[object]:
        yield from self._close()
        yield from self._step()
        self._open, self._has_unstored_text = (kind, self._next_id()), True
        yield from self.begin(*self._open)

    def _close(self) -> Payloads:
        was_open, self._open = self._open, None
        return self.end(*was_open) if was_open else ()

    def _step(self) -> Payloads:
        is_needed, self._needs_step = self._needs_step, False
        return self.step(self._next_id()) if is_needed else ()

    def _show(self, call: ToolCall) -> Payloads:
        self._shown.add(self._unshown.pop(call.id).id)
        return self.call(call, is_callers=False)

    def _is_sure_to_run(self, call: ToolCall) -> bool:
        supervisor = supervisor_of(self._request)
        agent = supervisor.registry.agents.get(self._started.agent)
        tool = agent.tools.get(call.name) if agent else None
        gate_is_on = supervisor.services.approval.require_for_destructive
        return tool is not None and not tool.needs_approval(gate_is_on)

    def _next_id(self) -> str:
        self._id_count += 1
        return f"{self._id_prefix}_{self._id_count}"

    def _about_run(self) -> Payload:
        started = self._started
        about = {"responseId": started.response_id, "streamId": started.stream_id}
        thread = {"threadId": started.thread_id} if started.thread_id else {}
        return {**about, **thread, "agent": started.agent}

    @abstractmethod
    def opening(self, event: events.Started) -> Payloads: ...

    @abstractmethod
    def step(self, step_id: str) -> Payloads: ...

    @abstractmethod
    def begin(self, kind: PartKind, part_id: str) -> Payloads: ...

    @abstractmethod
    def delta(self, kind: PartKind, part_id: str, text: str) -> Payload: ...

    @abstractmethod
    def end(self, kind: PartKind, part_id: str) -> Payloads: ...

    @abstractmethod
    def take_back(self) -> Payloads:
        """The run was cut and has been taken up again, so this step's text does not count."""

    @abstractmethod
    def call(self, call: ToolCall, is_callers: bool) -> Payloads: ...

    @abstractmethod
    def result(self, event: events.ToolReturned) -> Payloads: ...

    @abstractmethod
    def files(self, event: events.ToolReturned) -> Payloads: ...

    @abstractmethod
    def approval(self, event: ApprovalPending, pauses: bool) -> Payloads: ...

    @abstractmethod
    def resolved(self, event: ApprovalResolved) -> Payloads: ...

    @abstractmethod
    def custom(self, name: str, value: object) -> Payload: ...

    @abstractmethod
    def ending(self, outcome: Outcome) -> Payloads: ...
