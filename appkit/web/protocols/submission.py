"""A request of any protocol once it is decoded, and how it starts a run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from aiohttp import web
from msgspec import Struct, structs

from appkit.concurrency.pacing import off_loop_if_many
from appkit.core import history
from appkit.core.messages import Message, Thread, new_id
from appkit.core.notes import CallerTool
from appkit.errors import InvalidField, RequestError, StartedMeanwhile, ThreadMoved
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.runs import RunReader, Runs
from appkit.runtime.turn import Turn
from appkit.stores.branches import next_branch
from appkit.stores.lease import Key, LedgerEntry
from appkit.web.bodies import MAX_MESSAGE_CHARS, in_thread_if_large
from appkit.web.context import idempotency_key, require_access, runs_of, supervisor_of
from appkit.web.identity import get_caller
from appkit.web.protocols import ids, placement
from appkit.web.protocols.client_messages import (
    FILE_LEFT_OUT,
    ClientMessage,
    files_of,
    messages_of,
    with_files,
)
from appkit.web.protocols.edits import Edits, applied
from appkit.web.protocols.large_bodies import Spool
from appkit.web.protocols.past_runs import unseen_writes
from appkit.web.protocols.placement import Placement

MAX_INSTRUCTION_CHARS = 4 * MAX_MESSAGE_CHARS  # of all that a request has


@dataclass(kw_only=True, slots=True)
class Submission:
    """The fields without a comment are those of `Turn`."""

    messages: Sequence[ClientMessage]  # the client's history, and then what is new
    agent: str | None  # None for the thread's last, or the default
    conversation: str | None = None  # an id that the client chose
    previous: str | None = None  # the id of the response that it follows
    store: bool = True  # false if the client wants no thread
    background: bool = False  # the client comes back for the answer, so it must be stored
    attended: bool = False
    instructions: str = ""
    max_tokens: int | None = None
    params: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    output: dict[str, Any] | None = None
    tools: Sequence[CallerTool] = ()
    mlflow_run_id: str | None = None

    def system_as_instructions(self) -> Self:
        """Move system messages to the instructions.

        Some clients send them with each request, and in a thread they would pile up.
        """
        system = [message.text for message in self.messages if message.role == "system"]
        self.instructions = "\n\n".join(filter(None, [*system, self.instructions]))
        self.messages = [message for message in self.messages if message.role != "system"]
        return self


class Submitted(Struct):
    """A request's run. Leaving its `with` block cancels it, unless its client can come back."""

    run: RunReader
    entry: LedgerEntry
    is_stored: bool
    _can_come_back: bool
    _runs: Runs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._can_come_back:
            self._runs.abandon(self.run.id)


async def submit(
    request: web.Request, body: Struct, spool: Spool, submission: Submission
) -> Submitted:
    """Start a run, or join the one that has the same Idempotency-Key.

    The key is looked up before the request is placed, because its first run has changed the thread.
    """
    runs, key = runs_of(request), None
    if "Idempotency-Key" in request.headers:
        key = await in_thread_if_large(request, idempotency_key, request, body)
    start = partial(_start, request, spool, submission, key)
    run, entry = await runs.once(get_caller(request), key, start)
    agent = runs.supervisor.registry.agents.get(entry.agent)
    is_stored = submission.store and not (agent and agent.definition.ephemeral)
    return Submitted(run, entry, is_stored, submission.attended or key is not None, runs)


async def _start(
    request: web.Request, spool: Spool, submission: Submission, key: Key | None
) -> tuple[RunReader, LedgerEntry]:
    runs, user_id = runs_of(request), get_caller(request).user_id
    sent = await off_loop_if_many(submission.messages, _not_empty, submission.messages)
    prefix = None
    if submission.previous:
        place = await placement.after_response(request, submission.previous, sent)
    elif submission.conversation:
        prefix = ids.conversation_prefix(user_id, submission.conversation)
        place = await placement.in_conversation(request, prefix, sent)
    else:
        place = await placement.after_calls(request, sent)
    turn = await _turn(request, submission, place, key)
    edits, agents = Edits(request, spool, turn), runs.supervisor.registry.agents
    place = await edits.find(place)
    if place.other or (place.thread and not place.is_at_end):
        moving = placement.after_unseen_writes, place, agents, prefix is not None
        place = await placement.off_loop_if_large(request, place.threads, *moving)
    await _add_messages(request, spool, turn, place)

    if prefix and turn.attended and not turn.keep:  # it has no thread whose run it would interrupt
        await _interrupt_response(runs, placement.last_response(sent), user_id)
    if place.is_at_end:
        with suppress(ThreadMoved):
            interrupts = prefix is not None
            going_on = await off_loop_if_many(place.new, _going_on, turn, place, interrupts)
            return await runs.start_new(going_on)
    return await _start_thread(request, turn, place, edits, interrupts=prefix is not None)


async def _start_thread(
    request: web.Request, turn: Turn, place: Placement, edits: Edits, interrupts: bool
) -> tuple[RunReader, LedgerEntry]:
    """Start the turn in a new thread, which is a branch if the request is placed in one.

    `interrupts` is whether the request is in a conversation, whose other runs it ends.
    """
    runs, user_id, left = runs_of(request), turn.caller.user_id, place.threads
    prefix = place.prefix if turn.keep else None
    if prefix:
        newest = await runs.newest_branch(prefix, user_id) if left else None
        turn.new_thread_id = next_branch(prefix, newest)
    changes = await edits.changed(turn.new_thread_id or new_id())
    if interrupts and prefix and turn.new_thread_id:
        left = await _at_rest(runs, prefix, left, user_id) if left else left
        turn.messages = await off_loop_if_many(
            place.new, _with_clients_ids, turn.messages, place, turn.new_thread_id
        )

    def copied() -> list[Message]:
        unseen = unseen_writes(left, place.earlier, runs.supervisor.registry.agents)
        return history.for_branch(applied([*place.earlier, *unseen], changes))

    if left:
        turn.earlier = await placement.off_loop_if_large(request, left, copied)
    while True:
        try:
            return await runs.start_new(turn)
        except StartedMeanwhile:  # several requests may follow one response at once
            if interrupts or not prefix:
                raise
            turn.new_thread_id = next_branch(prefix, turn.new_thread_id)


async def _turn(
    request: web.Request, submission: Submission, place: Placement, key: Key | None
) -> Turn:
    """Make a turn that has no messages yet, or refuse the request."""
    earlier, registry = place.earlier, supervisor_of(request).registry
    agent = registry.find(submission.agent) if submission.agent else registry.of_thread(earlier)
    principals = await require_access(request, agent)
    if not submission.attended:
        _refuse_gated(request, agent, principals)
    elif agent.definition.ephemeral and submission.background:
        raise InvalidField("background", f"the agent '{agent.id}' is ephemeral, and stores nothing")
    if len(submission.instructions) > MAX_INSTRUCTION_CHARS:
        problem = f"the instructions exceed the {MAX_INSTRUCTION_CHARS}-character limit"
        raise InvalidField("messages", problem)
    if not any(message.role in ("user", "tool") for message in place.new):
        raise InvalidField("messages", "the request must hold a message of the user's")
    return Turn(
        agent=agent.id,
        caller=get_caller(request),
        key=key,
        messages=(),
        keep=submission.store and not agent.definition.ephemeral,
        attended=submission.attended,
        instructions=submission.instructions,
        max_tokens=submission.max_tokens,
        params=submission.params,
        mlflow_run_id=submission.mlflow_run_id,
        inputs=submission.inputs,
        output=submission.output,
        tools=submission.tools,
    )


async def _add_messages(request: web.Request, spool: Spool, turn: Turn, place: Placement) -> None:
    turn.messages = await in_thread_if_large(request, messages_of, place.new, place.earlier)
    if spool.is_used:  # a tool's result may lack its middle, since it is cut short in any case
        texts = [(m.text, m.calls) for m in place.new if m.role != "tool"]
        spool.require_whole("messages", texts, turn.instructions)
        spool.require_whole("inputs", turn.inputs)
        spool.require_whole("tools", turn.tools)
        spool.require_whole("output", turn.output)
    if any(message.files for message in place.new):
        found = await files_of(request, place.new, spool)
        turn.files = {file.id: file for files in found for file in files}
        turn.messages = [*map(with_files, turn.messages, place.new, found)]
        if sum(map(len, found)) < sum(len(message.files) for message in place.new):
            turn.notices = [*turn.notices, FILE_LEFT_OUT]


def _not_empty(sent: Sequence[ClientMessage]) -> list[ClientMessage]:
    return [message for message in sent if not message.is_empty]


def _going_on(turn: Turn, place: Placement, interrupts: bool) -> Turn:
    """Put the turn at the end of its thread.

    In a conversation it interrupts a run that is at work there, as in chat. Otherwise, starting it
    raises `ThreadMoved` if another turn came first, and it becomes a branch.
    """
    thread = place.thread
    assert thread
    last = None if interrupts else thread.messages[-1].outcome
    messages, after = _with_clients_ids(turn.messages, place, thread.id), last.id if last else None
    return replace(turn, messages=messages, thread_id=thread.id, thread=thread, after=after)


async def _at_rest(runs: Runs, prefix: str, threads: list[Thread], user_id: str) -> list[Thread]:
    """End a conversation's runs, or a write that the user took back could still run.

    Returns its threads as they are afterwards, since a write may have begun meanwhile.
    """
    active = await runs.active(user_id)
    await runs.interrupt([entry for thread, entry in active.items() if thread.startswith(prefix)])
    busy = {thread.id for thread in threads if not thread.messages[-1].outcome} | {*active}
    return [await runs.thread(t.id, user_id) or t if t.id in busy else t for t in threads]


async def _interrupt_response(runs: Runs, response_id: str | None, user_id: str) -> None:
    if response_id and (entry := await runs.going(response_id, user_id)):
        await runs.interrupt([entry])


def _with_clients_ids(
    messages: Sequence[Message], place: Placement, thread_id: str
) -> list[Message]:
    """Derive each user message's id from the client's, so that we know it if it comes again."""
    taken, result = {message.id for message in place.earlier}, [*messages]
    for position, sent in enumerate(place.new):
        if sent.role == "user" and sent.id:
            if (ours := ids.message_id(thread_id, sent.id)) not in taken:
                result[position] = structs.replace(result[position], id=ours)
            taken.add(ours)
    return result


def _refuse_gated(request: web.Request, agent: RegisteredAgent, principals: Sequence[str]) -> None:
    gate_is_on = supervisor_of(request).services.approval.require_for_destructive
    gated = [
        tool.name if member is agent else f"{tool.name} of sub-agent {member.id}"
        for member in agent.family(principals)
        for tool in member.tools
        if tool.needs_approval(gate_is_on)
    ]
    if gated:
        raise RequestError(
            f"Agent '{agent.id}' exposes {len(gated)} approval-gated tool(s) ({', '.join(gated)}), "
            "and nobody can be asked during this request. Use POST /responses with "
            '"background": true, or POST /chat: both wait for the approval.'
        )
