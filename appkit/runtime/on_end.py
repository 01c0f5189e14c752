"""Calls a run's `on_end` hooks at least once, and once if its process lives.

The commit that ends a run also records an errand for them. The run's own stream then calls them,
and the errand is deleted. If the process dies first, another finds the errand and calls them.
"""

from typing import Any

import msgspec

from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.core.caller import Caller
from appkit.core.events import Ended
from appkit.core.hooks import overriding
from appkit.core.messages import Outcome, Record, new_id
from appkit.registry.registry import Registry
from appkit.runtime.hooking import tell_of_ending
from appkit.runtime.jobs import JobContext, run_context
from appkit.runtime.recovery import MAX_QUEUED_MS
from appkit.runtime.turn import Services
from appkit.stores.database import Statement
from appkit.stores.errands import Errand, Errands, Subject
from appkit.stores.lease import Lease

KIND = "on_end"


class _Details(Record, frozen=True):
    """What the hooks are given even if the thread has been deleted. It is never the token."""

    email: str | None
    may_act_as_app: bool
    outcome: Outcome  # with no text of the run's


class _Content(Record, frozen=True):
    inputs: dict[str, Any]
    outcome: Outcome


class Promise:
    """The errand that a run which is about to end leaves for its hooks."""

    def __init__(self, context: JobContext, lease: Lease, errands: Errands) -> None:
        self._subject = Subject(new_id(), KIND, context.caller.user_id, context.thread_id)
        self._opened, self._errands = context.recorder.log.opened, errands
        self._lease, lease.with_ending = lease, self._statement

    @property
    def is_stored(self) -> bool:
        return self._lease.has_ended

    def _statement(self, outcome: Outcome) -> Statement:
        opened = self._opened
        bare = Outcome(outcome.id, outcome.agent, outcome.status, outcome.usage, outcome.reason)
        details = _Details(opened.email, opened.may_act_as_app, bare)
        return self._errands.promising(self._subject, details, _Content(opened.inputs, outcome))

    def settle(self, is_kept: bool) -> None:
        self._errands.settle(self._subject.id, is_kept)


def is_wanted(context: JobContext) -> bool:
    hooks = context.hooks_of("")
    return bool(hooks and overriding(hooks, "on_end"))


async def call(context: JobContext, ending: Ended | None, promise: Promise | None) -> None:
    """Call the hooks of a run that has left this process, if it has ended here."""
    was_called = False
    try:
        # If the promised ending was not stored, whoever does store one calls the hooks.
        if ending and (not promise or promise.is_stored):
            if hooks := context.hooks_of(""):
                ctx = context.for_hooks(ending.outcome.agent)
                seconds = context.services.limits.tool_call_timeout_ms / 1000
                await tell_of_ending(hooks, ctx, ending.outcome, seconds)
            was_called = True
    finally:
        if promise:
            promise.settle(was_called)


async def call_again(services: Services, registry: Registry, errand: Errand) -> bool:
    """Call the hooks that a process left. Like a run, it waits a while for an unknown agent."""
    details = msgspec.json.decode(errand.details, type=_Details)
    run = _Content({}, details.outcome)
    if errand.content:
        if len(errand.content) > LARGE_BYTES:
            await give_way()
        run = msgspec.json.decode(errand.content, type=_Content)
    agent = registry.agents.get(run.outcome.agent)
    if agent is None and errand.age_ms < MAX_QUEUED_MS:
        return False
    hooks = [*services.hooks, *(agent.definition.hooks if agent else ())]
    caller = Caller(errand.user_id, details.email, None, details.may_act_as_app)
    ctx = run_context(services, caller, run.outcome.agent, errand.thread_id, run.inputs)
    await tell_of_ending(hooks, ctx, run.outcome, services.limits.tool_call_timeout_ms / 1000)
    return True
