"""One whole run of `appkit agent eval`: find the evals, reach the app, run them and report.

Each eval is one case, or one case for each row of its dataset.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from appkit.client import ApiError, Client
from appkit.concurrency.blocking import in_thread
from appkit.core.settings import env
from appkit.errors import AppKitError, ConfigError, ModelError
from appkit.evals.awaits import Awaits, noticing_work
from appkit.evals.context import AssertionHandle, EvalContext, JudgeModel, Skipped
from appkit.evals.conversation import EvalConversation
from appkit.evals.datasets import Row, read_dataset
from appkit.evals.definition import Eval
from appkit.evals.discovery import EvalFile, find_evals, load_config
from appkit.evals.matchers import Match
from appkit.evals.mlflow_report import start_report
from appkit.evals.reports import Console
from appkit.evals.results import Assertion, EvalResult, Skip
from appkit.evals.target import connect
from appkit.net import http
from appkit.registry.importer import fault_of
from appkit.workspace.client import Workspace

CONCURRENCY = 4
TURN_SECONDS = 120  # where no timeout is set, so that a stuck app cannot hang the run
MISHAPS = ApiError, ModelError, TimeoutError  # the app or the judge failed, or was too slow


@dataclass(kw_only=True)
class Options:
    root: Path
    filter: str
    tags: Sequence[str]
    url: str | None
    headers: Mapping[str, str]
    concurrency: int | None
    timeout_ms: int | None
    retries: int
    strict: bool


async def evaluate(options: Options, console: Console) -> list[EvalResult]:
    root = options.root
    config = await in_thread(load_config, root, root)
    files = await in_thread(find_evals, root, options.filter, options.tags)
    async with connect(root, options.url, config, options.headers, console.say) as client:
        cases = [case for file in files for case in await _cases_of(file)]
        report = None
        if experiment := env("MLFLOW_EXPERIMENT_ID"):
            report = await start_report(experiment, Workspace(), env("DATABRICKS_WAREHOUSE_ID"))
        console.say(f"Evaluating the app at {client.url}")
        with console.progress(len(cases)) as show, noticing_work():
            results = await EvalRunner(
                root=root,
                client=client,
                judge=JudgeModel(root),
                concurrency=options.concurrency or config.max_concurrency,
                timeout_ms=options.timeout_ms or config.timeout_ms,
                retries=options.retries,
                strict=options.strict,
                mlflow_run_id=report.run_id if report else None,
                on_result=show,
            ).run(cases)
        # While an app that was started here still runs, because it may have traces left to send.
        skipped = ["No MLflow evaluation run: pass --experiment to make one."]
        for line in await report.finish(results) if report else skipped:
            console.say(line, "dim")
    return results


@dataclass
class Case:
    id: str
    file: EvalFile
    definition: Eval
    row: Row


@dataclass
class Error:
    text: str
    is_mishap: bool  # it is no fault of the eval or of an answer, so another attempt may do better


async def _cases_of(file: EvalFile) -> list[Case | EvalResult]:
    """Make an eval's cases, or one failed result if it or its rows cannot be loaded."""
    definition = file.definition
    if not isinstance(definition, Eval):
        return [_unloaded(file, None, definition)]
    rows = [Row({}, None)]
    try:
        if definition.dataset:
            rows = await read_dataset(definition.dataset, file.path.parent)
    except AppKitError as error:
        return [_unloaded(file, definition.description, error)]
    return [
        Case(
            f"{file.id} [row {i}/{len(rows)}]" if len(rows) > 1 else file.id, file, definition, row
        )
        for i, row in enumerate(rows, 1)
    ]


def _unloaded(file: EvalFile, about: str | None, error: AppKitError) -> EvalResult:
    return EvalResult(
        id=file.id, description=about, assertions=[], passed=False, error=str(error), unloaded=True
    )


@dataclass(kw_only=True)
class EvalRunner:
    root: Path
    client: Client
    judge: JudgeModel
    concurrency: int | None
    timeout_ms: int | None
    retries: int
    strict: bool
    mlflow_run_id: str | None
    on_result: Callable[[EvalResult], None]

    async def run(self, cases: Sequence[Case | EvalResult]) -> list[EvalResult]:
        """Run the cases side by side, and return their results in the order of `cases`."""
        results: dict[int, EvalResult] = {}
        waiting = enumerate(cases)

        async def work() -> None:
            for index, case in waiting:
                results[index] = await self._settle(case) if isinstance(case, Case) else case
                self.on_result(results[index])

        limits = [case.file.config.max_concurrency for case in cases if isinstance(case, Case)]
        concurrency = self.concurrency or min(filter(None, limits), default=CONCURRENCY)
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(concurrency, len(cases))):
                workers.create_task(work())
        return [results[index] for index in range(len(cases))]

    async def _settle(self, case: Case) -> EvalResult:
        """Run a case, and retry it if the app or the judge failed. A wrong answer is final."""
        result, retry = await self._attempt(case)
        for attempt in range(1, self.retries + 1):
            if not retry:
                break
            await asyncio.sleep(http.backoff(min(attempt, http.MAX_ATTEMPTS - 1)) or 0)
            result, retry = await self._attempt(case)
            result.attempts = attempt + 1
        return result

    def _missed(self, assertions: list[Assertion]) -> bool:
        return any(not a.passed and (self.strict or a.severity == "gate") for a in assertions)

    async def _attempt(self, case: Case) -> tuple[EvalResult, bool]:
        """Run a case once. Returns the result, and whether another attempt might do better."""
        definition = case.definition
        timeout_ms = definition.timeout_ms or self.timeout_ms or case.file.config.timeout_ms
        conversation = EvalConversation(
            self.client,
            definition.agent or case.file.agent,
            self.mlflow_run_id,
            turn_seconds=None if timeout_ms else TURN_SECONDS,
            folder=case.file.path.parent,
        )
        awaits = Awaits(self.root / "server")
        t = EvalContext(conversation, self.judge, deepcopy(case.row), awaits)
        try:
            # In a task of its own, as a failed TaskGroup can leave its task marked as cancelled.
            ending = await asyncio.create_task(self._play(case, t, timeout_ms))
        finally:  # however the eval ended, or a retry could hide these
            for lost in awaits.close():
                t.record_miss("unawaited", str(fault_of(lost, self.root, case.file.path)))
        if (worker := asyncio.current_task()) and worker.cancelling():  # the run is being stopped
            raise asyncio.CancelledError
        error = ending.text if isinstance(ending, Error) else None
        passed = not (error or self._missed(t.assertions))  # a skip does not undo a miss
        result = EvalResult(
            id=case.id,
            description=definition.description,
            assertions=t.assertions,
            passed=passed,
            skipped=ending if passed and isinstance(ending, Skip) else None,
            error=error,
            infra_failure=conversation.infra_failure,
            trace_id=conversation.trace_ids[-1] if conversation.trace_ids else None,
            trace_ids=conversation.trace_ids,
            turns=[] if passed else conversation.turns,
        )
        mishap = ending.is_mishap if isinstance(ending, Error) else conversation.infra_failure
        # `gather` raises only its first exception, so a mishap may hide a failed check.
        may_hide_miss = not all(issubclass(kind, MISHAPS) for kind in awaits.raised)
        is_wrong = self._missed(t.unexcused) or (may_hide_miss and not t.has_only_failed_turns())
        return result, not passed and mishap and not is_wrong

    async def _play(
        self, case: Case, t: EvalContext, timeout_ms: int | None
    ) -> Skip | Error | None:
        """Run the eval's function. Returns its skip or its error, if it has either."""
        deadline = asyncio.timeout(timeout_ms / 1000 if timeout_ms else None)
        skip = None
        try:
            async with deadline:
                skip = await _call(case.definition, t)
            await t.conclude()
            if not (skip or t.turns or t.assertions):
                raise ConfigError("the eval sent no message and checked nothing with `t`.")
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # such as that of `exit()` or `pytest.fail()`
            fault = str(fault_of(error, self.root, case.file.path))
            if isinstance(error, AssertionError):  # a finding, like any other missed gate
                t.record_miss("assert", fault)
            elif not deadline.expired():
                return Error(fault, isinstance(error, MISHAPS) or t.has_only_failed_turns())
        return Error(f"eval timed out after {timeout_ms}ms", True) if deadline.expired() else skip


async def _call(definition: Eval, t: EvalContext) -> Skip | None:
    """Call an eval. What it returns is a verdict, except for an assertion, which is on record."""
    try:
        returned = await definition.test(t)
    except Skipped as skipped:
        return Skip(str(skipped) or None)
    if not (returned is None or isinstance(returned, AssertionHandle) or Match(returned)):
        raise AssertionError(f"the eval returned {returned!r}")
    return None
