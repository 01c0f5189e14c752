"""What a run does next, as a pure function of its log. Starting, waking and recovering all ask it.

Invariants:
- Every call gets exactly one result, which says what became of it.
- A call that may write starts only after `Began` is stored, and a call that has `Began` never
  starts again.
- A gated call starts only once it is approved, and while no other tool of the run is at work.
- An agent that is stopped starts nothing, and nor does any agent below it.
"""

from collections.abc import Collection

from msgspec import Struct

from appkit.core import history, notes
from appkit.core.messages import Disposition, timestamp
from appkit.core.policy import ApprovalPolicy, Limits
from appkit.core.text import to_json
from appkit.core.tools import Tool, Toolset
from appkit.errors import BudgetExhausted, available
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.log import Call, Conversation, Log

SIGN_IN_MS = 24 * 3600 * 1000
MAX_REJECTIONS = 2

NOT_RUN = "The tool was not run, because the run ended first."
CANCELLED = "The tool was cancelled before it finished."
NO_TOKEN = "The tool was not run, because it acts as the user, who did not come back within a day."
CHANGED = "The tool was not run, because {} since the call was shown for approval."
DENIED = "Tool execution denied by user approval gate (tool: {})."
NOBODY_TO_ASK = "Nobody can approve it here. A sub-agent can ask for approval; run_agent cannot."
RUN_SPENT = "The run has used its budget of {:,} tokens (max_run_tokens)."
NO_VALID_ANSWER = f"The model gave no valid answer in {MAX_REJECTIONS + 1} tries."
TIMED_OUT = "The tool timed out after {} ms (tool_call_timeout_ms)."

_REFUSALS: dict[notes.Decision, Disposition] = {
    "deny": "denied",
    "expired": "expired",
    "cancelled": "cancelled",
}


class CallModel(Struct):
    """Ask an agent's model for its next reply."""

    conversation: Conversation
    agent: RegisteredAgent


class RunCalls(Struct):
    """Start these side by side. A call to a sub-agent starts its conversation."""

    agent: RegisteredAgent
    calls: list[tuple[Call, Tool]]


class Ask(Struct):
    """Ask a person to approve a call."""

    call: Call
    tool: Tool


class Settle(Struct):
    """Give a call its result."""

    call: Call
    output: str
    disposition: Disposition


class Write(Struct):
    """Add a note to the log."""

    note: notes.Note


class Wait(Struct):
    """Wait for a job or for a person, at most until the earliest deadline."""

    until: int | None
    sign_in: bool = False


class Defer(Struct):
    """Put the run back in the queue, because this process cannot go on with it now."""


class End(Struct):
    """End the run: its agent has answered, is stopped, or waits for tools that the client runs."""


Step = CallModel | RunCalls | Ask | Settle | Write | Wait | Defer | End


class Terms(Struct, frozen=True):
    """The rules that a run is under."""

    limits: Limits
    approval: ApprovalPolicy
    user_id: str
    principals: Collection[str] | None  # the user's, unless the caller is the app's own code
    times_sub_agents: bool = True


class Moment(Struct, frozen=True):
    """All that the next step depends on and that the log does not hold."""

    now: int
    running: Collection[str] = ()  # the ids of the calls and conversations that have a job
    token_lost: bool = False
    awake_since: int = 0


def next_step(log: Log, agent: RegisteredAgent | None, terms: Terms, moment: Moment) -> Step:
    """Decide what the run does next. `agent` is None if this process does not have it."""
    if log.outcome:
        return End()
    walk = _Walk(log, terms, moment)
    return walk.conversation(log.top, agent, False) or Wait(walk.until, walk.sign_in)


def may_write(step: Step) -> bool:
    """Whether the step starts a tool that may write."""
    calls = step.calls if isinstance(step, RunCalls) else ()
    return any(tool.effect != "read" and not tool.delegates for _, tool in calls)


class _Walk:
    """Searches a run's conversations, depth first, for the first thing to do.

    A method returns None if its part of the run must wait. The earliest deadline is left in
    `until`.
    """

    def __init__(self, log: Log, terms: Terms, moment: Moment) -> None:
        self.until: int | None = None
        self.sign_in = False
        self._log, self._terms, self._moment = log, terms, moment

    def conversation(
        self, conversation: Conversation, agent: RegisteredAgent | None, stopped: bool
    ) -> Step | None:
        stopped = stopped or conversation.stopped is not None
        if conversation.id in self._moment.running:
            return None
        if conversation.open:
            return self._closing(conversation) if stopped else self._calls(conversation, agent)
        if stopped or conversation.has_answered:
            return End()
        if conversation.consulting:
            return Write(notes.Stopped("interrupted", call_id=conversation.id))
        if len(conversation.rejections) > MAX_REJECTIONS:
            problems = dict.fromkeys(rejection.problem for rejection in conversation.rejections)
            error = f"{NO_VALID_ANSWER} What was wrong: {' Then: '.join(problems)}"
            return Write(notes.Stopped(None, error, conversation.id, NO_VALID_ANSWER))
        if agent is None:
            return Defer()
        if len(conversation.replies) >= agent.definition.max_steps:
            return Write(notes.Stopped("max_steps", call_id=conversation.id))
        if (budget := self._terms.limits.max_run_tokens) and self._log.usage.total_tokens >= budget:
            return Write(notes.Stopped(error=RUN_SPENT.format(budget)))
        return CallModel(conversation, agent)

    def _calls(self, conversation: Conversation, agent: RegisteredAgent | None) -> Step | None:
        """Find the step for a conversation's open calls.

        Neighbouring calls run together, but one that may need approval waits for those before it.
        """
        if agent is None:
            undecided = [call for call in self._log.below(conversation) if call.undecided]
            return next(
                filter(None, map(self._decision, undecided)), None if undecided else Defer()
            )
        tools, limit = self._tools(conversation, agent), self._terms.limits.max_tool_calls
        found = [(call, tools.get(call.record.name)) for call in conversation.open.values()]
        if not (ours := [(call, tool) for call, tool in found if not (tool and tool.is_callers)]):
            return End()
        ready = []
        for position, (call, tool) in enumerate(ours):
            gated = bool(call.asked or (tool and tool.gated))
            if position and (gated or call.number > limit):
                break
            if call.number > limit:
                return Write(notes.Stopped(error=str(BudgetExhausted(limit))))
            step = self._call(call, tool, agent)
            if isinstance(step, Tool):
                ready.append((call, step))
            elif step is not None:
                return step
            if gated:
                break
        return RunCalls(agent, ready) if ready else None

    def _call(self, call: Call, tool: Tool | None, agent: RegisteredAgent) -> Step | Tool | None:
        """Return the tool if the call can start, or else the step that must come first."""
        if child := self._log.conversations.get(call.id):
            return self._sub_agent(call, child, agent.children.get((tool and tool.sub_agent) or ""))
        if call.id in self._moment.running:
            return None
        if call.undecided:
            return self._decision(call)
        if (known := _settle_unstartable(call)) is not None:
            return known
        if call.asked and (not tool or call.asked.digest != call.record.digest):
            change = "its arguments have changed" if tool else "the agent has lost it"
            return Settle(call, CHANGED.format(change), "not_run")
        if tool is None:
            names = available(
                self._tools(self._log.conversations[call.conversation_id], agent).names
            )
            return Settle(call, f"Unknown tool: {call.record.name}. {names}", "error")
        if call.asked and _has_other_deciders(tool, call.asked):
            return Settle(call, CHANGED.format("others have come to decide on it"), "not_run")
        is_unasked = not (call.asked or call.waived)
        if is_unasked and tool.needs_approval(self._terms.approval.require_for_destructive):
            return Ask(call, tool)
        if tool.needs_token and self._moment.token_lost:
            return self._token(call)
        return self._too_deep(call) or tool if tool.delegates else self._when_free(tool)

    def _tools(self, conversation: Conversation, agent: RegisteredAgent) -> Toolset:
        own = agent.prompt_and_tools(self._terms.user_id, self._terms.principals)[1]
        return conversation.tools(own, agent.output)

    def _decision(self, call: Call) -> Step | None:
        """Expire an approval whose deadline has passed."""
        assert call.asked
        if self._is_past(call.asked.expires_at):
            return Write(notes.Answered(call.id, "expired", timestamp(call.asked.expires_at)))
        return None

    def _token(self, call: Call) -> Step | None:
        """Pause a call until its user comes back with a token, and give up after a day."""
        if call.paused is None:
            return Write(notes.Paused(call.id, self._moment.now + SIGN_IN_MS))
        if self._is_past(call.paused.expires_at):
            return Settle(call, NO_TOKEN, "not_run")
        self.sign_in = True
        return None

    def _when_free(self, tool: Tool) -> Tool | None:
        """Return the tool, unless it or a call that is running must run alone."""
        ids = (i for i in self._moment.running if i not in self._log.conversations)
        at_work = (self._log.calls[call_id].began for call_id in ids)
        busy = any(tool.gated or (began and began.alone) for began in at_work)
        return None if busy else tool

    def _too_deep(self, call: Call) -> Settle | None:
        limit = self._terms.limits.max_sub_agent_depth
        if len(self._log.conversations[call.conversation_id].lineage) <= limit:
            return None
        advice = (
            "Raise Agents(limits=Limits(max_sub_agent_depth=...)) or break the delegation cycle."
        )
        return Settle(call, f"Sub-agent depth exceeded (limit {limit}). {advice}", "error")

    def _sub_agent(
        self, call: Call, child: Conversation, agent: RegisteredAgent | None
    ) -> Step | None:
        if not child.stopped and not child.has_answered:
            if agent is None:
                return Write(notes.Stopped(error="the app no longer has it.", call_id=child.id))
            if self._terms.times_sub_agents and self._has_timed_out(child):
                late = TIMED_OUT.format(self._terms.limits.tool_call_timeout_ms)
                return Write(notes.Stopped(error=late, call_id=child.id))
        step = self.conversation(child, agent, False)
        return self._report(call, child) if isinstance(step, End) else step

    def _has_timed_out(self, child: Conversation) -> bool:
        """Check a sub-agent's time limit, which restarts after each wait and each recovery."""
        if any(not c.result and (c.undecided or c.paused) for c in self._log.below(child)):
            return False
        since = max(child.timed_from, self._moment.awake_since)
        return self._is_past(since + self._terms.limits.tool_call_timeout_ms)

    def _closing(self, conversation: Conversation) -> Step | None:
        """Settle the open calls of a stopped agent, each once its job has ended."""
        for call in conversation.open.values():
            if child := self._log.conversations.get(call.id):
                step = self.conversation(child, None, True)
                if step is not None:
                    return self._report(call, child, True) if isinstance(step, End) else step
            elif call.undecided:
                return Write(notes.Answered(call.id, "cancelled", timestamp(self._moment.now)))
            elif call.id not in self._moment.running:
                limit = self._terms.limits.max_tool_calls
                why = str(BudgetExhausted(limit)) if call.number > limit else NOT_RUN
                return _settle_unstartable(call) or Settle(call, why, "not_run")
        return None

    def _report(self, call: Call, child: Conversation, cancelled: bool = False) -> Settle:
        """Make the result of a call to a sub-agent."""
        assert child.origin
        who, text = f"Sub-agent '{child.origin.agent}'", history.answer_text(child.replies)
        if child.stopped and child.stopped.error:
            text = f"{who} failed: {child.stopped.error}"
        elif child.stopped:
            text = f"{who} stopped short ({child.stopped.reason}). It had said: {text}"
        elif cancelled:
            text = CANCELLED
        else:
            return Settle(call, text, "ok")
        writes = [
            f"{c.record.name}({to_json(c.args)[:500]}) -> {c.result.content[:500]}"
            for c in self._log.below(child)
            if c.began and c.result
        ]
        if writes:  # or else the model would do them again
            text += f"\nBefore that, the sub-agent ran: {'; '.join(writes)}"
        return Settle(call, text, "error" if child.stopped else "cancelled")

    def _is_past(self, deadline: int) -> bool:
        """Whether the deadline has passed. If it has not, the run will wake for it."""
        if deadline <= self._moment.now:
            return True
        self.until = min(deadline, self.until or deadline)
        return False


def _has_other_deciders(tool: Tool, asked: notes.Asked) -> bool:
    """Whether the request went to anyone whom the tool's rule no longer names."""
    by = tool.approval and tool.approval.by
    return bool(by and not (asked.by and {*asked.by} <= {*by}))


def _settle_unstartable(call: Call) -> Settle | None:
    """Settle a call that has no job and must never start: it began before, or was not approved."""
    if call.began:
        return Settle(call, history.OUTCOME_UNKNOWN, "unknown")
    if call.answered and call.answered.decision != "approve":
        reason = f" Reason: {call.answered.reason}" if call.answered.reason else ""
        denial = DENIED.format(call.record.name) + reason
        return Settle(call, denial, _REFUSALS[call.answered.decision])
    return None


def closing_results(log: Log) -> list[Settle]:
    """Make a result for each open call of a run that nobody will take up again."""
    calls = (call for call in reversed(log.calls.values()) if not call.result)
    unknown = {c.id for c in log.calls.values() if any(b.began for b in _below(log, c))}
    return [
        Settle(call, history.OUTCOME_UNKNOWN, "unknown")
        if call.id in unknown
        else _settle_unstartable(call) or Settle(call, NOT_RUN, "not_run")
        for call in calls
    ]


def _below(log: Log, call: Call) -> list[Call]:
    return log.below(child) if (child := log.conversations.get(call.id)) else []
