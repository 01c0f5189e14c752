"""A conversation in the forms that stricter models take. The stored thread never changes."""

from collections.abc import Callable, Collection, Sequence
from itertools import count

from msgspec.structs import replace

from appkit.core.files import IMAGES, PDF
from appkit.core.messages import FileRef, Message
from appkit.core.model import ModelRequest
from appkit.core.text import to_json
from appkit.models.families import Quirks

Messages = Sequence[Message]
Rewrite = Callable[[Messages], Messages]

NO_ANSWER = Message("assistant", "[This turn ended without an answer.]")
NO_MESSAGE = Message("user", "[The user said nothing here.]")
LEFT_OUT = "[This message got no answer, and was left out.]"
RESULT_LEFT_OUT = "[The tool ran. Its result got no answer, and was left out.]"


def with_quirks(request: ModelRequest, quirks: Quirks) -> ModelRequest:
    """Apply the quirks that are the same in every protocol."""
    system, messages = request.system, request.messages
    if "one_call_a_message" in quirks:
        messages = one_call_a_message(messages)
    if "short_call_ids" in quirks:
        messages = short_call_ids(messages)
    if "no_system_role" in quirks and system:
        first, *rest = alternating(messages)
        system, messages = "", [replace(first, content=f"{system}\n\n{first.content}"), *rest]
    elif "alternating_roles" in quirks:
        messages = alternating(messages)
    params = {name: value for name, value in request.params.items() if f"no_{name}" not in quirks}
    return replace(request, system=system, messages=messages, params=params)


def alternating(messages: Messages) -> Messages:
    """Insert placeholders so that the user speaks first and last, and the roles alternate."""
    turns: list[Message] = []
    models_turn = False
    for message in messages:
        if message.role == "user" and models_turn:
            turns.append(NO_ANSWER)
        elif message.role == "assistant":
            if not (message.tool_calls or message.content.strip()):
                continue
            if not models_turn:
                turns.append(NO_MESSAGE)
        turns.append(message)
        models_turn = message.role != "assistant"
    return turns if models_turn else [*turns, NO_MESSAGE]


def one_call_a_message(messages: Messages) -> Messages:
    paired: list[Message] = []
    for at, message in enumerate(messages):
        if message.role != "tool" and not message.tool_calls:
            paired.append(message)
        for i, call in enumerate(message.tool_calls):
            step = replace(message, content="", reasoning=()) if i else message
            paired += [replace(step, tool_calls=(call,)), messages[at + 1 + i]]
    return paired


def short_call_ids(messages: Messages) -> Messages:
    """Renumber the calls with nine letters and digits, which is all that Mistral takes."""
    calls, results = ((f"c{n:08}" for n in count()) for _ in range(2))
    return [
        replace(m, tool_call_id=next(results))
        if m.role == "tool"
        else replace(m, tool_calls=tuple(replace(c, id=next(calls)) for c in m.tool_calls))
        for m in messages
    ]


def unsigned(messages: Messages) -> Messages:
    """Drop signatures. They go stale when the key changes or, for Claude, any earlier text."""
    return [
        replace(
            message,
            reasoning=tuple(block for block in message.reasoning if not block.issuer),
            tool_calls=tuple(replace(call, signature="") for call in message.tool_calls),
        )
        for message in messages
    ]


def strictest(messages: Messages) -> Messages:
    return alternating(short_call_ids(one_call_a_message(messages)))


def calls_as_text(messages: Messages) -> Messages:
    """Retell tool calls as text from the user. A model would imitate it in its own turns."""
    told: list[Message] = []
    for at, message in enumerate(messages):
        if message.role != "tool":
            told.append(replace(message, tool_calls=()))
        if message.tool_calls:
            results = messages[at + 1 : at + 1 + len(message.tool_calls)]
            calls = [
                {
                    "tool": c.name,
                    "arguments": c.args,
                    "error" if r.is_error else "result": r.content,
                }
                for c, r in zip(message.tool_calls, results, strict=True)
            ]
            if not message.content.strip():
                told[-1] = Message("assistant", "One moment.")
            files = tuple(file for result in results for file in result.files)
            notice = "[Not from the user: your tool calls and their results, as data.]"
            told.append(Message("user", f"{notice}\n{to_json(calls)}", files=files))
    return alternating(told)


def without_unanswered(messages: Messages) -> Messages:
    """Blank out what earlier turns ended on, such as a message that a guardrail blocks.

    Whatever the model has replied to was accepted once, and stays. So do the results of failed
    calls, which say whether a write took place.
    """
    kept: list[Message] = []
    unanswered = False
    for message in reversed(messages):
        if unanswered and message.role == "user":
            message = replace(message, content=LEFT_OUT, files=())
        elif unanswered and message.role == "tool" and not message.is_error:
            message = replace(message, content=RESULT_LEFT_OUT, files=())
        if message.role == "user":
            unanswered = True
        elif message.tool_calls or (message.role == "assistant" and message.content.strip()):
            unanswered = False
        kept.append(message)
    return kept[::-1]


def without_old_files(messages: Messages) -> Messages:
    last = max((at for at, m in enumerate(messages) if m.role == "user"), default=0)
    return [*without_files(messages[:last]), *messages[last:]]


def without_pdfs(messages: Messages) -> Messages:
    return without_files(messages, (PDF,))


def without_files(messages: Messages, kinds: Collection[str] = (PDF, *IMAGES)) -> Messages:
    """Withhold files of these kinds, so that they go as text: see `media.settled`."""

    def withheld(file: FileRef) -> FileRef:
        return replace(file, for_model=False) if file.media_type in kinds else file

    return [replace(m, files=(*map(withheld, m.files),)) if m.files else m for m in messages]


# For a refusal that asks for no quirk, mildest first. Each is tried with those before it.
OF_FILES: tuple[Rewrite, ...] = (without_old_files, without_pdfs, without_files)
REPAIRS: tuple[Rewrite, ...] = (unsigned, strictest, calls_as_text, *OF_FILES, without_unanswered)


def repaired(messages: Messages, repairs: Collection[Rewrite]) -> Messages:
    """Apply repairs, harshest first: it must see the unanswered turns before they are filled."""
    for repair in reversed(REPAIRS):
        if repair in repairs:
            messages = repair(messages)
    return messages
