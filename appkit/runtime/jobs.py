"""A model call or a tool call that is under way."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from appkit.core.caller import Caller
from appkit.core.events import Notice
from appkit.core.files import File
from appkit.core.hooks import Hooks, overriding
from appkit.core.tools import RunContext, Screen
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.files import RunFiles
from appkit.runtime.hooking import screened
from appkit.runtime.recorder import Recorder
from appkit.runtime.turn import Services

CLEANUP_SECONDS = 1  # for a job that is given up to tell its own service

GiveUpReason = Literal["stopped", "timed_out", "handed_over"]


@dataclass(slots=True)
class JobContext:
    """What a run's jobs share at every depth, so that no sub-agent escapes its user or its log."""

    services: Services
    recorder: Recorder
    caller: Caller
    thread_id: str
    files: RunFiles
    agent: RegisteredAgent | None = None  # the run's own, if this process has it
    notices: list[Notice] = field(default_factory=list)  # already sent, so that none repeats
    briefings: dict[RegisteredAgent, list[str]] = field(default_factory=dict)
    screened_texts: dict[str, str] = field(default_factory=dict)  # of files, so each passes once
    may_summarise: bool = True  # false once a summary has failed

    @classmethod
    def of(
        cls,
        services: Services,
        recorder: Recorder,
        caller: Caller,
        thread_id: str,
        own: dict[str, File],
    ) -> Self:
        """`own` are the files of a run that stores nothing."""
        room = services.limits.max_stored_bytes_per_user
        files = RunFiles(services.files, caller.user_id, recorder.keeps, room, own)
        return cls(services, recorder, caller, thread_id, files)

    @property
    def principals(self) -> Sequence[str] | None:
        return self.recorder.log.opened.principals if self.services.people else None

    def agents_of(self, conversation_id: str) -> list[RegisteredAgent]:
        """List the agents from the run's own down to a conversation's, or none if one is gone."""
        log, agents = self.recorder.log, [self.agent] if self.agent else []
        for call_id in log.conversations[conversation_id].lineage[1:]:
            key = log.calls[call_id].record.name.removeprefix("agent-")
            agents = [*agents, child] if agents and (child := agents[-1].children.get(key)) else []
        return agents

    def hooks_of(self, conversation_id: str) -> Sequence[Hooks]:
        """List a conversation's hooks, outermost first: the app's, then each agent's."""
        if not (self.agent and self.agent.has_hooks):
            return self.services.hooks
        own = (
            hooks for agent in self.agents_of(conversation_id) for hooks in agent.definition.hooks
        )
        return [*self.services.hooks, *own]

    @property
    def file_screen(self) -> Screen | None:
        hooks = self.hooks_of("")
        return self._screened if hooks and overriding(hooks, "on_message") else None

    async def _screened(self, text: str) -> str:
        if text not in self.screened_texts:
            ctx = self.for_hooks(self.recorder.log.opened.agent)
            seconds = self.services.limits.tool_call_timeout_ms / 1000
            self.screened_texts[text] = await screened(self.hooks_of(""), ctx, text, seconds)
        return self.screened_texts[text]

    def for_hooks(self, agent_id: str) -> RunContext:
        inputs = self.recorder.log.opened.inputs
        return run_context(self.services, self.caller, agent_id, self.thread_id, inputs)


def run_context(
    services: Services, caller: Caller, agent_id: str, thread_id: str, inputs: Mapping[str, Any]
) -> RunContext:
    workspace = services.workspace.acting_as(caller)
    return RunContext(caller, agent_id, thread_id, workspace, inputs=inputs)


class Job:
    """A task that does `perform` and then `record`.

    `record` is called exactly once, even if `perform` never starts or ignores its cancellation.
    """

    conversation_id: str
    outlasts_stop = False  # if true, a run that is stopped waits for this job to end

    def __init__(self, context: JobContext) -> None:
        self.context = context
        self.given_up: GiveUpReason | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def perform(self) -> None:
        raise NotImplementedError

    def record(self, error: BaseException | None) -> None:
        """Put the job's result into the log. `error` is what `perform` raised."""
        raise NotImplementedError

    def start(self, on_end: Callable[[], None]) -> None:
        self._on_end: Callable[[], None] | None = on_end
        self._task = asyncio.create_task(self.perform())
        self._task.add_done_callback(self._end)

    def give_up(self, why: GiveUpReason) -> None:
        if self._on_end and not self.given_up:
            self.given_up = why
            self._task.cancel()
            self._after(CLEANUP_SECONDS, self._end, self._task)

    def limit(self, seconds: float) -> None:
        self._after(seconds, self.give_up, "timed_out")

    def _after(self, seconds: float, action: Callable[..., None], argument: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, action, argument)

    def _end(self, task: asyncio.Task[None]) -> None:
        finished = task.done() and not task.cancelled()
        error = task.exception() if finished else asyncio.CancelledError()
        on_end, self._on_end = self._on_end, None
        if self._timer:
            self._timer.cancel()
        if on_end:
            try:
                self.record(error)
            finally:
                on_end()
