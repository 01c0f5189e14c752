"""Hands a sub-agent its task."""

from collections.abc import Sequence

from appkit.core import notes
from appkit.core.hooks import Hooks
from appkit.errors import AppKitError
from appkit.runtime.failures import text_of
from appkit.runtime.hooking import screened
from appkit.runtime.jobs import Context, Job
from appkit.runtime.log import Call
from appkit.runtime.recorder import message_in
from appkit.runtime.steps import NOT_RUN


def delegate(context: Context, call: Call, agent_id: str, task: str) -> None:
    note, task = notes.Delegated(call.id, agent_id), task if task.strip() else "(no input)"
    context.recorder.add(message_in(call.id, "user", task, note=note))


class ScreeningJob(Job):
    """Passes a task through the sub-agent's own `on_message` hooks, then delegates it."""

    def __init__(
        self, context: Context, call: Call, agent_id: str, task: str, hooks: Sequence[Hooks]
    ) -> None:
        super().__init__(context)
        self.conversation_id = call.conversation_id
        self._call, self._agent_id, self._task_text, self._hooks = call, agent_id, task, hooks

    async def perform(self) -> None:
        ctx = self.context.for_hooks(self._agent_id)
        seconds = self.context.services.limits.tool_call_timeout_ms / 1000
        self._task_text = await screened(self._hooks, ctx, self._task_text, seconds)

    def record(self, error: BaseException | None) -> None:
        if error is None:
            delegate(self.context, self._call, self._agent_id, self._task_text)
        elif self.given_up != "handed_over":
            why = text_of(error) if isinstance(error, AppKitError) else NOT_RUN
            self.context.recorder.settle(self._call, why, "not_run")
