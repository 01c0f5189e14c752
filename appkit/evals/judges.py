"""`t.judge`: a model scores the last reply."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from appkit.concurrency.blocking import in_thread
from appkit.core.settings import env
from appkit.errors import ConfigError
from appkit.evals.assertions import AssertionHandle

if TYPE_CHECKING:
    from appkit.evals.scorer import Scorer


def is_judge_configured() -> bool:
    """Whether the run has a judge model, from `--judge-model` or APPKIT_JUDGE_MODEL."""
    return env("APPKIT_JUDGE_MODEL") is not None


class JudgeQuestion(NamedTuple):
    name: str
    variables: Mapping[str, object]  # for the prompt, beside `input` and `output`
    prompt: tuple[str, Mapping[str, float]] | None = None  # a custom one, and its choices' scores


class Judge:
    """Each score is from 0 to 1, and passes from 0.5 unless `.at_least` says otherwise."""

    def __init__(self, ask: Callable[[JudgeQuestion], Awaitable[AssertionHandle]]) -> None:
        self._ask = ask

    def factuality(self, expected: str) -> Awaitable[AssertionHandle]:
        """How well the reply's facts agree with this reference answer."""
        return self._ask(JudgeQuestion("factuality", {"expected": _text("factuality", expected)}))

    def closed_qa(self, criteria: str) -> Awaitable[AssertionHandle]:
        """Whether the reply meets the criteria."""
        return self._ask(JudgeQuestion("closedQA", {"criteria": _text("closed_qa", criteria)}))

    def custom(
        self,
        *,
        name: str,
        prompt_template: str,
        choice_scores: Mapping[str, float],
        expected: object = None,
    ) -> Awaitable[AssertionHandle]:
        """The template is Mustache, with `{{input}}`, `{{output}}` and `{{expected}}`."""
        if not choice_scores or not all(
            isinstance(choice, str) and 0 <= score <= 1 for choice, score in choice_scores.items()
        ):
            raise ConfigError("choice_scores must map each choice, as text, to a score of 0 to 1.")
        return self._ask(
            JudgeQuestion(name, {"expected": expected}, (prompt_template, choice_scores))
        )


class JudgeModel:
    """Shared by a run's evals. It imports nothing and calls no one until the first question."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._scorer: Scorer | None = None
        self._loading = asyncio.Lock()

    async def score(
        self, question: JudgeQuestion, message: str, reply: str
    ) -> tuple[float, str | None]:
        """Ask the judge, and return its score and its rationale."""
        async with self._loading:
            self._scorer = self._scorer or await in_thread(self._load)
        variables = {"input": message, "output": reply, **question.variables}
        return await self._scorer.score(question.name, question.prompt, variables)

    def _load(self) -> "Scorer":
        if not (model := env("APPKIT_JUDGE_MODEL")):
            raise ConfigError(
                "t.judge needs a model. Pass --judge-model or set APPKIT_JUDGE_MODEL, or guard "
                "the call with is_judge_configured()."
            )
        try:
            from appkit.evals.scorer import Scorer
        except ModuleNotFoundError:
            raise ConfigError('Judges need an extra: pip install ".[judges]" in a clone.') from None
        return Scorer(model, self._root)


def _text(judge: str, value: object) -> object:
    # A missing expectation, which the model would judge anyway. Pandas makes NaN of one.
    if value is None or str(value).strip() in ("", "[]", "{}", "nan"):
        raise ConfigError(f"t.judge.{judge} was given nothing to judge the reply by.")
    return value
