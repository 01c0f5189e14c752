"""Judging by `autoevals`, which is slow to import. It writes the prompt and reads the choice.

The request itself is ours, so that it goes to the judge model's endpoint and nowhere else.
"""

import asyncio
from itertools import count
from pathlib import Path
from typing import Any

from autoevals import ClosedQA, Factuality, LLMClassifier
from autoevals.oai import LLMClient

from appkit.core.errors import ModelError
from appkit.core.text import from_model_json, to_json
from appkit.evals.judges import Question
from appkit.models.adapters import OpenAIAdapter, adapter_for
from appkit.models.transport import HttpAdapter
from appkit.workspace import http

MAX_TOKENS = 4096  # some endpoints stop at 1,000 by default, in the middle of the reasons
MAX_REPLY_BYTES = 4 << 20


class Scorer:
    def __init__(self, model: str, root: Path) -> None:
        """It reads the prompts from disk, so it blocks."""
        adapter = adapter_for(model, root)
        assert isinstance(adapter, HttpAdapter)
        self._options = {"model": adapter.name.removeprefix("openai:"), "client": _Client(adapter)}
        self._built_in = {
            "factuality": Factuality(**self._options),
            "closedQA": ClosedQA(**self._options),
        }

    async def score(self, question: Question, message: str, reply: str) -> tuple[float, str | None]:
        if question.prompt:
            classifier = LLMClassifier(question.name, *question.prompt, **self._options)
        else:
            classifier = self._built_in[question.name]
        try:
            found = await classifier.eval_async(output=reply, input=message, **question.variables)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            choices = ", ".join(classifier.choice_scores)
            raise ModelError(f"The judge chose none of {choices}: {error!r}") from None
        rationale = found.metadata.get("rationale")
        return float(found.score), str(rationale) if rationale else None


class _Client(LLMClient):  # type: ignore[misc]
    is_async = True
    RateLimitError = ()  # what autoevals would retry, for hours. `complete` has its own limit.

    def __init__(self, adapter: HttpAdapter) -> None:
        self._adapter = adapter

    async def complete(self, **body: Any) -> Any:
        if not isinstance(self._adapter, OpenAIAdapter):
            body["max_tokens"] = MAX_TOKENS
        for attempt in count(1):
            answer = await self._post(body)
            if isinstance(answer, bytes):
                return dict(from_model_json(answer))
            refusal = answer
            if "reasoning_effort" in refusal.message and "reasoning_effort" not in body:
                body["reasoning_effort"] = "none"  # without which newer GPT models take no tools
                continue
            wait = http.backoff(attempt, refusal.retry_after)
            if wait is None or not (refusal.transient or refusal.status == 0):
                break
            await asyncio.sleep(wait)
        what = f"answered {refusal.status}" if refusal.status else "could not be reached"
        raise ModelError(f"The judge model '{self._adapter.name}' {what}: {refusal.message}")

    async def _post(self, body: dict[str, Any]) -> bytes | http.Refusal:
        url, headers = await self._adapter.endpoint.address()
        # From /serving-endpoints/NAME/invocations too, this is the OpenAI-compatible route.
        url = (url.parent.parent / "chat/completions").with_query(url.query)
        headers = {**headers, "Content-Type": "application/json"}
        try:
            async with await http.send("POST", url, data=to_json(body), headers=headers) as reply:
                if reply.status != 200:
                    return await http.Refusal.read(reply)
                return await http.read_up_to(reply, MAX_REPLY_BYTES)
        except http.NETWORK_ERRORS as error:
            return http.Refusal.unanswered(error)
