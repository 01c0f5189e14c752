"""Judging by `autoevals`, which is slow to import. It writes the prompt and reads the choice.

The model is called as an agent's is. So it is sent no sampling parameters and is not forced to call
the tool, both of which the newest models refuse.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autoevals import ClosedQA, Factuality, LLMClassifier
from autoevals.oai import LLMClient
from chevron.tokenizer import tokenize  # type: ignore[import-untyped]

from appkit.core.messages import Message
from appkit.core.model import Adapter, Finish, ModelRequest
from appkit.core.tools import Toolset, tool
from appkit.errors import ConfigError, ModelError, available
from appkit.evals.datasets import is_blank
from appkit.models.adapters import adapter_for

MAX_TOKENS = 4096

Prompt = tuple[str, Mapping[str, float]]  # a template, and the score of each choice


class Scorer:
    def __init__(self, model: str, root: Path) -> None:
        """This blocks, because autoevals reads its prompts from disk."""
        self._options = {"model": model, "client": _Client(adapter_for(model, root))}
        self._built_in = {
            "factuality": Factuality(**self._options),
            "closedQA": ClosedQA(**self._options),
        }

    async def score(
        self, name: str, prompt: Prompt | None, variables: Mapping[str, object]
    ) -> tuple[float, str | None]:
        if prompt:
            _check_template(prompt[0], variables)
        judge = LLMClassifier(name, *prompt, **self._options) if prompt else self._built_in[name]
        try:
            found = await judge.eval_async(**variables)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            choices = ", ".join(judge.choice_scores)
            raise ModelError(f"The judge chose none of {choices}: {error!r}") from None
        rationale = found.metadata.get("rationale")
        return float(found.score), str(rationale) if rationale else None


def _check_template(template: str, variables: Mapping[str, object]) -> None:
    """Refuse a template that leaves out any of the data. The model would judge without it."""
    given = [name for name, value in variables.items() if name != "expected" or not is_blank(value)]
    depth, used, needed = 0, set(), set()
    for kind, text in tokenize(template):
        name = text.partition(".")[0]
        if kind in ("variable", "no escape", "section"):
            used.add(name)
        if kind in ("variable", "no escape") and not depth:  # a section brings names of its own
            needed.add(name)
        depth += (kind in ("section", "inverted section")) - (kind == "end")
    if unknown := needed.difference(given):  # Mustache would leave it blank
        raise ConfigError(f"The judge's template has no '{unknown.pop()}'. {available(given)}")
    for name in given:
        if name not in used and (name != "input" or "{input}" in template):
            raise ConfigError(
                f"The judge would not see the {name}. Write {{{{{name}}}}} in its template."
            )


class _Client(LLMClient):  # type: ignore[misc]
    is_async = True
    RateLimitError = ()  # what autoevals would retry, for hours. The adapter has its own limit.

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    async def complete(self, messages: list[Any], tools: list[Any], **ignored: Any) -> Any:
        """Takes and gives the shapes of chat completions."""
        wanted = tools[0]["function"]
        choose = tool(
            lambda **choice: None,
            name=wanted["name"],
            description=wanted["description"],
            schema=wanted["parameters"],
        )
        prompt = [Message("user", message["content"]) for message in messages]
        request = ModelRequest("", prompt, Toolset([choose]), MAX_TOKENS)
        [finish] = [e async for e in self._adapter.run(request) if isinstance(e, Finish)]
        choices = {str(json.loads(call.arguments)["choice"]) for call in finish.calls}
        if len(choices) > 1:  # autoevals would take the first
            raise ModelError(f"The judge made several choices: {', '.join(sorted(choices))}.")
        calls = [{"function": {"name": c.name, "arguments": c.arguments}} for c in finish.calls]
        return {"choices": [{"message": {"tool_calls": calls}}]}
