"""Ids that lead back to a thread, so that a client's history says where it belongs.

None of them grants anything, because a thread is only ever read as its owner.

A conversation starts with one thread, and gains a branch with each edit or regeneration. Their ids
share a prefix, which is a hash of the user and the conversation's id, and end in a running number.
"""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from hashlib import sha256
from uuid import UUID

from appkit.core.messages import ToolCall, thread_of
from appkit.stores.branches import NUMBER_DIGITS

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_OF_RESPONSE = re.compile(rf"(?:resp|msg)_({_UUID}_[0-9a-f]{{12}})(?:_|\Z)")
_HANDED_BACK = re.compile(r"call_([\w-]{22})[0-9a-f]{12}", re.ASCII)


def conversation_prefix(user_id: str, conversation: str) -> str:
    """What the ids of a conversation's threads start with. Each user has their own."""
    return _hashed(user_id, conversation)[:-NUMBER_DIGITS]


def branch_prefix(origin: str) -> str:
    """What the ids of the branches from a response or a thread start with.

    A thread that is a branch itself passes its own prefix on.
    """
    is_branch = origin[13:16] == "-8c" and not origin.startswith("resp_")
    return (origin if is_branch else _hashed("", origin))[:-NUMBER_DIGITS]


def message_id(thread_id: str, clients_id: str) -> str:
    return _hashed(thread_id, clients_id)


def response_in(item_id: str) -> str | None:
    """The response that gave a client this id for a message."""
    return f"resp_{found[1]}" if (found := _OF_RESPONSE.match(item_id)) else None


def handed_back_id(response_id: str, call: ToolCall) -> str:
    """Make the id of a call that is handed to one of OpenAI's clients.

    It includes the thread's id, because they send back no other. It has 39 characters, within the
    40 that OpenAI takes if the history is sent there later.
    """
    thread = urlsafe_b64encode(UUID(thread_of(response_id)).bytes).decode()
    return f"call_{thread[:22]}{call.id[-12:]}"


def thread_in(call_id: str) -> str | None:
    """The thread whose id `handed_back_id` put into a call's."""
    found = _HANDED_BACK.fullmatch(call_id)
    return str(UUID(bytes=urlsafe_b64decode(f"{found[1]}=="))) if found else None


def _hashed(scope: str, name: str) -> str:
    """Hash a name to a UUID of version 8, for applications. An `aside_id` never has the `8c`."""
    h = sha256(f"{scope}\n{name}".encode()).hexdigest()
    return f"{h[:8]}-{h[8:12]}-8c{h[12:14]}-a{h[14:17]}-{h[17:29]}"
