"""Records an eval run in MLflow: the run, its traces, their feedback and the totals."""

import asyncio
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

from appkit.core.messages import now, now_ms
from appkit.core.text import well_formed
from appkit.errors import AppKitError
from appkit.evals.results import EvalResult, Summary
from appkit.tracing.tracking import Assessments, TrackingError, TrackingServer, split_trace_id
from appkit.workspace.client import Workspace

RUNS = "/api/2.0/mlflow/runs"
PARALLEL_TRACES = 8
LINKS_PER_CALL = 100
MAX_RATIONALE_CHARS = 10_000
TRACE_WAIT_SECONDS = 30.0  # the app exports its traces in the background

_CODE = {"source_type": "CODE", "source_id": "appkit-eval"}
_JUDGE = {"source_type": "LLM_JUDGE", "source_id": "appkit-judge"}

Json = dict[str, Any]


async def start_report(
    experiment_id: str, workspace: Workspace, warehouse_id: str | None
) -> "MlflowReport":
    server = TrackingServer(workspace)
    run = {
        "experiment_id": experiment_id,
        "run_name": f"appkit-eval {now()}",
        "start_time": now_ms(),
        "tags": [{"key": "mlflow.runType", "value": "genai_evaluate"}],
    }
    try:
        run_id = (await server.request("POST", f"{RUNS}/create", json=run))["run"]["info"]["run_id"]
    except TrackingError as error:
        raise AppKitError(
            f"Cannot start a run in MLflow experiment '{experiment_id}'. Check --experiment "
            f"(MLFLOW_EXPERIMENT_ID) and MLFLOW_TRACKING_URI. {error}"
        ) from None
    page = await server.run_page(experiment_id, run_id)
    return MlflowReport(server, run_id, page, warehouse_id)


class MlflowReport:
    def __init__(
        self, server: TrackingServer, run_id: str, page: str, warehouse_id: str | None
    ) -> None:
        self.run_id = run_id
        self._server = server
        self._page = page
        self._warehouse_id = warehouse_id
        self._written = 0
        self._problems: dict[str, TrackingError] = {}

    async def finish(self, results: Sequence[EvalResult]) -> list[str]:
        """Write everything that MLflow will take, and end the run. Gives lines for the user."""
        scored = [result for result in results if result.skipped is None]
        feedback = {r.trace_id: list(_assessments(r, self.run_id)) for r in scored if r.trace_id}
        slots, deadline = asyncio.Semaphore(PARALLEL_TRACES), time.monotonic() + TRACE_WAIT_SECONDS

        async def assess(trace_id: str) -> None:
            async with slots:
                for assessment in feedback[trace_id]:
                    with self._trying("write some feedback"):
                        await self._write(trace_id, assessment, deadline)

        await asyncio.gather(*map(assess, feedback))
        with self._trying("link the traces"):  # after the feedback, which has waited for them
            await self._link([*feedback, *(i for result in results for i in result.trace_ids)])
        with self._trying("log the metrics"):
            await self._update_run("log-batch", metrics=_metrics(Summary.of(results)))
        with self._trying("end the run"):
            await self._update_run("update", status="FINISHED", end_time=now_ms())

        wanted = sum(map(len, feedback.values()))
        lines = [f"MLflow: wrote {self._written} of {wanted} assessments. {self._page}"]
        if untraced := sum(not result.trace_id for result in scored):
            lines.append(
                f"MLflow: {untraced} of {len(scored)} evals had no trace, and so no feedback. "
                "The app makes traces only if MLFLOW_EXPERIMENT_ID is set for it."
            )
        return lines + [f"MLflow: could not {what}. {why}" for what, why in self._problems.items()]

    @contextmanager
    def _trying(self, what: str) -> Iterator[None]:
        try:
            yield
        except TrackingError as error:
            self._problems.setdefault(what, error)

    async def _write(self, trace_id: str, assessment: Json, deadline: float) -> None:
        for attempt in count(1):
            try:
                await Assessments(self._server, self._warehouse_id).create(trace_id, assessment)
                break
            except TrackingError as error:
                if error.status != 404 or time.monotonic() >= deadline:
                    raise
            await asyncio.sleep(min(attempt / 10, 1))
        self._written += 1

    async def _link(self, trace_ids: list[str]) -> None:
        by_place = defaultdict(list)
        for place, bare in map(split_trace_id, dict.fromkeys(trace_ids)):
            by_place[place].append(bare)
        for place, ids in by_place.items():
            path, body = "/api/2.0/mlflow/traces/link-to-run", {"run_id": self.run_id}
            if place:
                path = f"/api/4.0/mlflow/traces/{place}/link-to-run/batchCreate"
                body["location_id"] = place
            for start in range(0, len(ids), LINKS_PER_CALL):
                batch = ids[start : start + LINKS_PER_CALL]
                await self._server.request("POST", path, json={**body, "trace_ids": batch})

    async def _update_run(self, route: str, **fields: object) -> None:
        body = {"run_id": self.run_id, **fields}
        await self._server.request("POST", f"{RUNS}/{route}", json=body)


def _assessments(result: EvalResult, run_id: str) -> Iterator[Json]:
    """Yield one assessment for the eval as a whole, and one for each of its assertions."""
    seen: Counter[str] = Counter()

    def assessment(label: str, source: Json, value: float, why: str | None, **more: str) -> Json:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", label)
        seen[name] += 1
        return {
            "assessment_name": name if seen[name] == 1 else f"{name}_{seen[name]}",
            "source": source,
            "feedback": {"value": value},
            "rationale": why and well_formed(why[:MAX_RATIONALE_CHARS]),
            "metadata": {"eval_id": result.id, "mlflow.assessment.sourceRunId": run_id, **more},
        }

    verdict = "all gates passed" if result.passed else "one or more gates failed"
    yield assessment(
        "appkit_eval", _CODE, result.passed, "eval errored" if result.error else verdict
    )
    for check in result.assertions:
        value = check.passed if check.score is None else check.score
        source = _JUDGE if check.is_judge else _CODE
        yield assessment(check.label, source, value, check.detail, severity=check.severity)


def _metrics(summary: Summary) -> list[Json]:
    values = {
        "total": summary.total,
        "scored": summary.passed + summary.failed,
        "passed": summary.passed,
        "pass_rate": summary.pass_rate,
    }
    return [
        {"key": f"eval/{name}", "value": value, "timestamp": now_ms(), "step": 0}
        for name, value in values.items()
    ]
