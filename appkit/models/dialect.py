"""What a wire protocol must supply, and how every protocol encodes tools and messages.

`decoding.py` has what the protocols share in reading a reply.
"""

import hashlib
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

import msgspec

from appkit.concurrency.pacing import off_loop
from appkit.core.messages import Message
from appkit.core.model import ModelRequest
from appkit.core.recent import Recent
from appkit.core.text import to_json, well_formed
from appkit.core.tools import Toolset
from appkit.models.decoding import ReplyAssembler
from appkit.models.families import Quirks
from appkit.models.schema import narrowed, simplify

EMPTY_RESULT = "(no output)"
EMPTY_MESSAGE = "(no input)"
MAX_NAME_CHARS = 64
QUICK_SCHEMA_CHARS = 10_000  # of all an agent's tools, which take about 3 ms to simplify
MIN_CACHED_MESSAGES = 20  # fewer are encoded in about the time that it takes to look them up
MAX_CACHED_BYTES = 16 << 20
CACHE_SECONDS = 900

_ACCEPTED = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")

Json = dict[str, Any]
Encode = Callable[[Sequence[Message]], Iterable[Any]]


class Dialect(Protocol):
    runs_tools: bool  # the service runs tools, so a call that may have started is not repeated

    def encode(self, request: ModelRequest, quirks: Quirks) -> bytes: ...

    def reply(self, request: ModelRequest, quirks: Quirks) -> ReplyAssembler: ...


# Messages.


class _Prefix(NamedTuple):
    form: object
    messages: list[Message]
    items: bytes  # their JSON, with commas between


_prefixes = Recent[_Prefix](MAX_CACHED_BYTES, CACHE_SECONDS)
_prefixes_lock = threading.Lock()  # a long thread's request is encoded off the event loop


def encoded_messages(request: ModelRequest, form: object, encode: Encode) -> list[Any]:
    """Encode a request's messages as items of a JSON list.

    Every request repeats its thread's earlier turns, so their JSON is cached.
    `form` must hold everything else that `encode` depends on, since it is part of the cache's key.
    """
    if len(request.messages) < MIN_CACHED_MESSAGES or request.files:
        return [*encode(request.messages)]
    messages = [*request.messages]
    end = next((at for at in reversed(range(len(messages))) if messages[at].role == "user"), 0)
    with _prefixes_lock:
        known = _prefixes.get(messages[0].id)
    if not (known and known.form == form and known.messages == messages[: len(known.messages)]):
        known = _Prefix(form, [], b"")
    if len(known.messages) < end:
        more = msgspec.json.encode([*encode(messages[len(known.messages) : end])])[1:-1]
        known = _Prefix(form, messages[:end], b",".join(filter(None, (known.items, more))))
        with _prefixes_lock:
            _prefixes.keep(messages[0].id, known, 2 * len(known.items))  # the messages count too
    earlier = [msgspec.Raw(known.items)] if known.items else []
    return [*earlier, *encode(messages[len(known.messages) :])]


def user_content(message: Message) -> str:
    return message.content if message.content.strip() else EMPTY_MESSAGE


def result_content(message: Message) -> str:
    if message.is_error:
        return to_json({"error": message.content})
    return message.content if message.content.strip() else EMPTY_RESULT


# Tools.


class Functions(NamedTuple):
    """Tools as a model is shown them."""

    names: "WireNames"
    specs: list[Json]


_functions: WeakKeyDictionary[Toolset, dict[bool, Functions]] = WeakKeyDictionary()
_prepared = WeakSet[Toolset]()


async def prepare_functions(tools: Toolset) -> None:
    """Encode long schemas off the event loop, so that `functions_of` finds them ready."""
    if tools in _prepared:
        return
    if len(to_json([tool.arguments.schema for tool in tools])) > QUICK_SCHEMA_CHARS:
        for quirks in Quirks(), Quirks({"narrow_schemas"}):
            await off_loop(functions_of, tools, quirks)
    _prepared.add(tools)


def functions_of(tools: Toolset, quirks: Quirks) -> Functions:
    forms = _functions.get(tools) or _functions.setdefault(tools, {})
    narrow = "narrow_schemas" in quirks
    if narrow not in forms:
        names, specs = WireNames(tools.names), []
        for tool in tools:
            schema = simplify(tool.arguments.schema)
            spec = {
                "name": names.wire(tool.name),
                "description": well_formed(tool.description or tool.name),
                "parameters": msgspec.Raw(to_json(narrowed(schema) if narrow else schema)),
            }
            specs.append(spec)
        forms[narrow] = Functions(names, specs)
    return forms[narrow]


class WireNames:
    """Tool names as providers accept them: letters, digits, `_` and `-`, at most 64.

    The mapping is one-to-one, and depends only on the names, not on their order.
    """

    def __init__(self, names: Iterable[str]) -> None:
        wanted = {name: _readable(name) for name in names}
        uses = Counter(wanted.values())
        self._wire = {
            name: wire if wire == name or uses[wire] == 1 else _hashed(name)
            for name, wire in wanted.items()
        }
        self._ours = {wire: name for name, wire in self._wire.items()}

    def wire(self, name: str) -> str:
        """Return a tool's name for the provider, even if it is only in the history."""
        return self._wire.get(name) or _readable(name)

    def ours(self, wire: str) -> str:
        return self._ours.get(wire, wire)


def _readable(name: str) -> str:
    wire = name.replace(".", "__")
    return wire if _ACCEPTED.fullmatch(wire) else _hashed(name)


def _hashed(name: str) -> str:
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
    stem = re.sub(r"[^A-Za-z0-9_-]", "_", name.replace(".", "__"))[-(MAX_NAME_CHARS - 10) :]
    return f"{stem if stem[:1].isalpha() else '_' + stem}_{digest}"
