"""Encodes a Responses request.

Each request carries the whole conversation, and its items carry no ids: Databricks gives out ids
that are longer than it takes back.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from appkit.core.messages import Message, Reasoning
from appkit.core.model import ModelRequest
from appkit.core.text import to_json
from appkit.core.tools import Toolset
from appkit.models.chat import request as chat
from appkit.models.names import WireNames
from appkit.models.responses.reply import ResponsesReply, issuer
from appkit.models.schema import simplify
from appkit.workspace.http import Refusal

Json = dict[str, Any]

MAX_ID_CHARS = 64
MIN_OUTPUT_TOKENS = 16  # OpenAI refuses a smaller limit

# What a model may want done differently, and the words of the 400 by which it says so.
QUIRKS = {
    "no_store": r"""["'`]store["'`]|\bstore(:| is not)""",
    "no_strict": r"""["'`.]strict\b""",
    "no_include": r"""["'`]include["'`]|\binclude:|encrypted content is not supported""",
    "no_old_reasoning": r"encrypted.content.*(verified|decrypted)",  # as after a change of key
    "no_streaming": chat.QUIRKS["no_streaming"],
}


class ResponsesDialect:
    def __init__(self, model: str, *, quirks: Sequence[str] = ()) -> None:
        self._model = model
        self._quirks = set(quirks)
        self._tools: WeakKeyDictionary[Toolset, tuple[WireNames, list[Json]]] = WeakKeyDictionary()

    def reply(self, request: ModelRequest) -> ResponsesReply:
        return ResponsesReply(self._model, self._functions(request.tools)[0])

    def adapt(self, refusal: Refusal) -> None:
        self._quirks.update(q for q in QUIRKS if re.search(QUIRKS[q], refusal.message, re.I))

    def encode(self, request: ModelRequest) -> bytes:
        names, functions = self._functions(request.tools)
        body = {
            "model": self._model,
            "input": list(self._items(request.messages, names)),
            "max_output_tokens": max(request.max_tokens, MIN_OUTPUT_TOKENS),
            **request.params,
        }
        if effort := body.pop("reasoning_effort", None):
            body["reasoning"] = {"effort": effort}
        if request.system:
            body["instructions"] = request.system
        if functions:  # in strict mode, the default here, a model must fill every optional argument
            lenient = {} if "no_strict" in self._quirks else {"strict": False}
            body["tools"] = [function | lenient for function in functions]
        if "no_store" not in self._quirks:
            body["store"] = False
        if "no_include" not in self._quirks:
            body["include"] = ["reasoning.encrypted_content"]
        if "no_streaming" not in self._quirks:
            body["stream"] = True
        return msgspec.json.encode(body)

    def _functions(self, tools: Toolset) -> tuple[WireNames, list[Json]]:
        if tools not in self._tools:
            names = WireNames(tools.names)
            functions = [
                {
                    "type": "function",
                    "name": names.wire(tool.name),
                    "description": tool.description or tool.name,
                    "parameters": msgspec.Raw(to_json(simplify(tool.arguments.schema))),
                }
                for tool in tools
            ]
            self._tools[tools] = names, functions
        return self._tools[tools]

    def _items(self, messages: Sequence[Message], names: WireNames) -> Iterator[Json]:
        reasoning_from = 0
        if "no_old_reasoning" in self._quirks:
            reasoning_from = max(i for i, m in enumerate(messages) if m.role == "user")
        for i, message in enumerate(messages):
            if message.role == "user":
                yield {"role": "user", "content": message.content}
            elif message.role == "tool":
                output, call_id = chat.result_content(message), _short(message.tool_call_id or "")
                yield {"type": "function_call_output", "call_id": call_id, "output": output}
            elif step := list(_step(message, names)):  # reasoning that led to nothing is refused
                if i >= reasoning_from:
                    ours = issuer(self._model)
                    yield from (_reasoning(r) for r in message.reasoning if r.issuer == ours)
                yield from step


def _step(message: Message, names: WireNames) -> Iterator[Json]:
    if message.content.strip():
        yield {"role": "assistant", "content": message.content}
    for call in message.tool_calls:
        yield {
            "type": "function_call",
            "call_id": _short(call.id),
            "name": names.wire(call.name),
            "arguments": to_json(call.args),
        }


def _reasoning(block: Reasoning) -> Json:
    summary = [{"type": "summary_text", "text": block.text}] if block.text else []
    return {"type": "reasoning", "summary": summary, "encrypted_content": block.encrypted}


def _short(call_id: str) -> str:
    """Our own ids fit. Those in a history that a client brings may not."""
    return call_id if len(call_id) <= MAX_ID_CHARS else hashlib.sha256(call_id.encode()).hexdigest()
