"""Admits a turn as a new run, for every route and for `run_agent`.

`admit` decides whether the turn may start, and in what form. `open_log` then claims its thread and
stores its message, which is the run's first commit. Either may refuse the turn by raising.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from msgspec import structs

from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.core import notes
from appkit.core.arguments.parsing import read_arguments
from appkit.core.caller import Caller
from appkit.core.files import MAX_FILES
from appkit.core.hosted import Outage
from appkit.core.messages import (
    Message,
    Outcome,
    Thread,
    ToolCall,
    as_title,
    new_id,
    now,
    response_id,
)
from appkit.core.policy import Limits
from appkit.core.text import to_json, well_formed
from appkit.errors import (
    AppKitError,
    DaySpent,
    Forbidden,
    InvalidField,
    Refused,
    StartedMeanwhile,
    ThreadMoved,
    ThreadNotFound,
    TooLarge,
    Unavailable,
)
from appkit.registry.registry import RegisteredAgent
from appkit.runtime import extras, past
from appkit.runtime.failures import store_call, text_of
from appkit.runtime.hooking import screened
from appkit.runtime.jobs import run_context
from appkit.runtime.log import Log
from appkit.runtime.recorder import result_message
from appkit.runtime.steps import closing_results
from appkit.runtime.turn import Services, Turn
from appkit.runtime.uploads import with_encodings_checked
from appkit.stores.lease import Claim, Lease, LedgerEntry
from appkit.stores.ledger import Ledger

MAX_THREAD_CHARS = 10_000_000
MAX_THREAD_MESSAGES = 10_000
HOOK_CALL_CHARS = 1000  # what a call to the hooks counts as, beside its text

Screen = Callable[[str], Awaitable[str]]


# Whether the turn may start.


class _Admitted(NamedTuple):
    turn: Turn  # after the `on_message` hooks
    opened: notes.Opened
    outages: list[Outage]
    stop: notes.Stopped | None  # if the skill that was chosen cannot be read


async def admit(
    turn: Turn, entry: LedgerEntry, agent: RegisteredAgent, services: Services
) -> _Admitted:
    """Check access, the daily budget and the request, and run `on_message`. Raises to refuse."""
    caller = turn.caller
    principals = await check_access(agent, caller, services) if agent.restrictions else ()
    _refuse_without_required(outages := agent.outages())
    if services.limits.max_daily_tokens_per_user:
        await refuse_if_day_is_spent(services, caller)
    if turn.files:
        _check_files(turn)
    # Under `run_agent` these come from the developer, and need no check.
    if services.people and (turn.inputs or turn.tools or turn.output is not None):
        await extras.check(agent, turn.inputs, turn.output, turn.tools)
    if services.hooks or agent.definition.hooks:
        turn = await _screened(turn, agent, services, turn.thread_id or entry.thread_id)
    if turn.files:
        checked = await with_encodings_checked(caller.user_id, turn.messages, turn.files)
        turn = replace(turn, messages=checked)
    instructions, stop = turn.instructions, None
    if turn.skill:  # read now, while the run has its user's token
        try:
            skill = await agent.catalog.forced_prompt(turn.skill, caller)
            instructions = f"{instructions}\n\n{skill}".strip()
        except AppKitError as error:
            stop = notes.Stopped(error=text_of(error))
    opened = notes.Opened(
        entry.id,
        agent.id,
        caller.email,
        had_token=caller.token is not None,
        may_act_as_app=caller.may_act_as_app and caller.token is None,
        instructions=instructions,
        max_tokens=turn.max_tokens,
        params=turn.params,
        mlflow_run_id=turn.mlflow_run_id,
        principals=principals,
        lacked_tools=bool(outages) and agent.awaits_tools(),
        inputs=turn.inputs,
        output=turn.output,
        tools=tuple(turn.tools),
    )
    return _Admitted(turn, opened, outages, stop)


async def check_access(
    agent: RegisteredAgent, caller: Caller, services: Services
) -> tuple[str, ...]:
    """Raise unless the caller may use the agent.

    Returns the names that mean the caller in the `allow` lists of the agent and its sub-agents.
    """
    if not (people := services.people):
        return ()
    allow, named = agent.definition.allow, {*chain(*agent.restrictions)}
    if allow is not None and not await people.is_among(caller, allow):
        raise Forbidden(f"You may not use the agent '{agent.id}'.")
    with suppress(Forbidden):  # then only the sub-agents that name the caller are open to them
        return tuple(await people.among(caller, named))
    return tuple(people.names(caller) & named)


async def open_to(
    agents: Iterable[RegisteredAgent], caller: Caller | None, services: Services
) -> list[RegisteredAgent]:
    """Return the agents that the caller may see in a listing."""
    listed = [*agents]
    named = {name for agent in listed for name in agent.definition.allow or ()}
    principals: set[str] = set()
    if named and caller and services.people:
        principals = services.people.names(caller)
        with suppress(Forbidden):
            principals = await services.people.among(caller, named)
    return [agent for agent in listed if agent.allows(principals)]


async def refuse_if_day_is_spent(services: Services, caller: Caller) -> None:
    limit, books = services.limits.max_daily_tokens_per_user, services.books
    if limit and books and await store_call(books.spent_today(caller.user_id)) >= limit:
        raise DaySpent(limit)


def past_arguments(text: str) -> dict[str, Any]:
    """Read the arguments of a call in a client's history, which the model only looks back on.

    Any that cannot be read are kept as text. Without them, it would see a call that was never made.
    """
    args, problem = read_arguments(text)
    return {"arguments_as_written": well_formed(text)} if problem else args


def _check_files(turn: Turn) -> None:
    if any(len(message.files) > MAX_FILES for message in turn.messages):
        raise InvalidField("attachments", f"A message can have at most {MAX_FILES} files.")
    for file in turn.files.values():
        if file.size is None:
            problem = f"'{file.name}' is fetched when it is downloaded. Send the download instead."
            raise InvalidField("attachments", problem)


def _refuse_without_required(outages: Iterable[Outage]) -> None:
    for server, required, reason in outages:
        if required:
            raise Unavailable(f"The MCP server '{server}' is required, and {reason}.")


def screen_of(turn: Turn, agent: RegisteredAgent, services: Services, thread_id: str) -> Screen:
    """Make a function that passes a text of the turn's through the `on_message` hooks."""
    hooks = [*services.hooks, *agent.definition.hooks]
    ctx = run_context(services, turn.caller, agent.id, thread_id, turn.inputs)

    unbroken = 0  # the work since the last rest, in characters

    async def screen(text: str) -> str:
        nonlocal unbroken
        if unbroken > LARGE_BYTES:  # a hook may never wait, and a client may send a whole thread
            unbroken = 0
            await give_way()
        unbroken += len(text) + HOOK_CALL_CHARS
        seconds = services.limits.tool_call_timeout_ms / 1000
        return text and await screened(hooks, ctx, text, seconds)

    return screen


async def _screened(turn: Turn, agent: RegisteredAgent, services: Services, thread_id: str) -> Turn:
    """Pass every text of the turn through the `on_message` hooks."""
    screen = screen_of(turn, agent, services, thread_id)

    async def screen_call(call: ToolCall) -> ToolCall:
        text = await screen(given := to_json(call.args))
        return call if text == given else structs.replace(call, args=past_arguments(text))

    async def screen_message(message: Message) -> Message:
        calls = [await screen_call(call) for call in message.tool_calls]
        return structs.replace(message, content=await screen(message.content), tool_calls=(*calls,))

    messages = [await screen_message(message) for message in turn.messages]
    if not any(
        m.role == "tool" or (m.role == "user" and (m.content.strip() or m.files)) for m in messages
    ):
        raise Refused("Nothing is left of the message.")
    return replace(turn, messages=messages, instructions=await screen(turn.instructions))


# Claiming the thread, and storing the message.


async def open_log(
    turn: Turn,
    opened: notes.Opened,
    lease: Lease | None,
    ledger: Ledger | None,
    limits: Limits,
    clear_thread: Callable[[], Awaitable[None]],
) -> Log:
    """Claim the thread, store the turn's files and messages, and return the new run's log."""
    user_id, room = turn.caller.user_id, limits.max_stored_bytes_per_user
    messages = [*turn.earlier, *turn.messages[:-1], structs.replace(turn.messages[-1], note=opened)]
    claim = Claim(turn.key, room if turn.keep else None, messages)
    if not turn.keep:
        earlier = (
            await _messages_of(turn, turn.thread or await _read_thread(turn, ledger))
            if turn.thread_id
            else []
        )
        if lease:
            await lease.claim(claim)
        return Log(opened, [*earlier, *messages])

    assert lease and ledger
    new_files = [file for file in turn.files.values() if not file.is_stored]
    try:
        for file in new_files:  # they go first, because the messages refer to them
            await ledger.files.put(user_id, file.ref, file.chunks(), room)
        if turn.thread_id is None:
            await _create(turn, lease, ledger, claim)
            return Log(opened, messages)
        return Log(opened, await _append(turn, lease, ledger, claim, clear_thread))
    except Exception:
        for file in new_files:
            with suppress(AppKitError):  # a file that is left behind expires
                await ledger.files.discard(user_id, file.id)
        raise


async def _append(
    turn: Turn,
    lease: Lease,
    ledger: Ledger,
    claim: Claim,
    clear_thread: Callable[[], Awaitable[None]],
) -> list[Message]:
    """Add the turn's messages to its thread, and return all of the thread's messages.

    That takes one commit, unless the thread is busy or the store is the user's own.
    """
    if lease.is_built_in:
        thread = turn.thread or await _read_thread(turn, ledger)
        if _is_at_rest(await _messages_of(turn, thread)):
            with suppress(ThreadMoved):
                await lease.claim_and_append(claim, thread)
                return [*thread.messages, *claim.messages]
    # The slow way: queue on the thread, wait for it, and only then append.
    await lease.claim(claim, alone=turn.after is not None)
    await clear_thread()
    thread = await _read_thread(turn, ledger)
    added = [*_closing_messages(thread, lease.entry.agent), *claim.messages]
    earlier = await _messages_of(turn, thread)
    await lease.commit(added, ())
    return [*earlier, *added]


async def _create(turn: Turn, lease: Lease, ledger: Ledger, claim: Claim) -> None:
    messages, entry, is_named = [*claim.messages], lease.entry, turn.new_thread_id is not None
    if turn.earlier:  # a branch starts with a copy of another thread
        await give_way()
    await _check_size(messages)
    first = next((m for m in messages if m.role == "user"), messages[0])
    title = as_title(first.content) or as_title(", ".join(file.name for file in first.files))
    if (
        is_named
        and not lease.is_built_in
        and await ledger.store.get(entry.thread_id, entry.user_id)
    ):
        raise StartedMeanwhile
    try:
        thread = Thread(entry.thread_id, entry.user_id, title, at := now(), at, messages)
        await lease.claim(claim, alone=is_named, new=thread)
    except ThreadMoved:
        raise StartedMeanwhile from None


async def _read_thread(turn: Turn, ledger: Ledger | None) -> Thread:
    assert ledger and turn.thread_id
    if thread := await ledger.store.get(turn.thread_id, turn.caller.user_id):
        return thread
    raise ThreadNotFound(turn.thread_id)


async def _messages_of(turn: Turn, thread: Thread) -> list[Message]:
    """Return the thread's messages, or raise if it has moved on or is full."""
    earlier = thread.messages
    if turn.after and not (earlier[-1].outcome and earlier[-1].outcome.id == turn.after):
        raise ThreadMoved
    await _check_size(earlier)
    return earlier


async def _check_size(messages: Sequence[Message]) -> None:
    too_many = len(messages) > MAX_THREAD_MESSAGES and (
        sum(not message.is_aside for message in messages) > MAX_THREAD_MESSAGES
    )
    if too_many or await past.stored_chars(messages) > MAX_THREAD_CHARS:
        limits = f"{MAX_THREAD_MESSAGES} messages or {MAX_THREAD_CHARS} characters"
        raise TooLarge(f"This thread has reached its limit of {limits}. Start a new one.")


def _is_at_rest(messages: Sequence[Message]) -> bool:
    """Whether the thread's last run has stored its outcome."""
    return not messages or messages[-1].outcome is not None


def _closing_messages(thread: Thread, agent: str) -> list[Message]:
    """Make the tool results and the outcome that the thread's last run never stored, if any."""
    found = None if _is_at_rest(thread.messages) else Log.read_unfinished(thread.messages, agent)
    if found is None or found[0].top.has_answered:
        return []
    log = found[0]
    run = response_id(thread.id, log.opened.stream_id or new_id())
    outcome = Outcome(run, log.opened.agent, "incomplete", log.usage, "interrupted")
    results = [
        result_message(step.call, step.output, step.disposition) for step in closing_results(log)
    ]
    return [*results, Message("assistant", "", outcome=outcome)]
