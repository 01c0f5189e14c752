"""Sends finished turns to MLflow, many at a time.

A trace is a row of information and its spans. Rows go one by one, since MLflow takes them no other
way. Spans go in batches of OTLP, or in a file for each trace where the store takes no OTLP.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from appkit.concurrency.blocking import in_thread
from appkit.tracing import uploads
from appkit.tracing.content import Content, environment_secrets
from appkit.tracing.encoding import MAX_REQUEST_BYTES, EncodedTrace
from appkit.tracing.recording import RecordedTurn
from appkit.tracing.tracking import Destination, TrackingError, TrackingServer

MAX_BATCH_TURNS = 100
SENDERS = 8
PATIENCE_SECONDS = 300  # for one batch, with a server that is down
RETRY_SECONDS = 5


class Exporter:
    def __init__(
        self,
        server: TrackingServer,
        destination: Destination,
        on_sent: Callable[[], None],
        on_outage: Callable[[Exception], None],
    ) -> None:
        self._server, self._destination = server, destination
        self._on_sent, self._on_outage = on_sent, on_outage
        self._secrets = environment_secrets()
        self._give_up_at = 0.0

    async def send(self, queue: deque[RecordedTurn]) -> list[Exception]:
        """Send one batch from the front of `queue`.

        Returns an error for each trace that is lost.
        """
        self._give_up_at = time.monotonic() + PATIENCE_SECONDS
        traces, errors = await in_thread(self._encode, queue)
        lost = await self._send_spans(traces)
        pending = (trace for trace in traces if trace not in lost)

        async def finish() -> None:
            for trace in pending:
                try:
                    await self._finish(trace)
                except Exception as error:
                    errors.append(error)
                else:
                    self._on_sent()

        await asyncio.gather(*(finish() for _ in traces[:SENDERS]))
        return [*errors, *lost.values()]

    def _encode(self, queue: deque[RecordedTurn]) -> tuple[list[EncodedTrace], list[Exception]]:
        traces: list[EncodedTrace] = []
        errors, size = [], 0
        while queue and len(traces) < MAX_BATCH_TURNS and size < MAX_REQUEST_BYTES:
            turn = queue.popleft()
            content = Content([turn.caller.token or "", *self._secrets])
            try:
                traces.append(trace := EncodedTrace(turn, self._destination, content))
                size += len(trace.file or b"") + sum(map(len, trace.otlp))
            except Exception as error:
                errors.append(error)
        return traces, errors

    async def _send_spans(self, traces: list[EncodedTrace]) -> dict[EncodedTrace, Exception]:
        """Send the spans of several traces. Returns the traces that are lost, and why."""
        try:
            await self._post(traces)
        except TrackingError as error:
            # One bad trace fails the whole batch.
            if error.status in (400, 413, 422) and len(traces) > 1:
                return await self._send_spans(traces[::2]) | await self._send_spans(traces[1::2])
            if self._destination.on_databricks or error.is_outage:  # otherwise, try sending files
                return dict.fromkeys(traces, error)
        return {}

    async def _post(self, traces: list[EncodedTrace]) -> None:
        path, headers = "/v1/traces", {"x-mlflow-experiment-id": self._destination.experiment_id}
        if table := self._destination.spans_table:
            path, headers = "/api/2.0/otel/v1/traces", {"X-Databricks-UC-Table-Name": table}
        bodies: list[bytearray] = []
        for request in (request for trace in traces for request in trace.otlp):
            if not bodies or len(bodies[-1]) + len(request) > MAX_REQUEST_BYTES:
                bodies.append(bytearray())
            bodies[-1] += request
        for body in bodies:
            await self._with_retries(
                partial(self._server.post_protobuf, path, bytes(body), headers)
            )

    async def _finish(self, trace: EncodedTrace) -> None:
        server = self._server
        if place := self._destination.table_prefix:
            path = f"/api/4.0/mlflow/traces/{place}/{trace.info['trace_id']}/info"
            await self._request("POST", path, trace.info)
            return
        tags = await self._add_row(trace)
        if trace.file:
            await self._with_retries(partial(uploads.to_signed_url, server, trace.id, trace.file))
        elif tags.get("mlflow.trace.spansLocation") != "TRACKING_STORE":
            folder = tags["mlflow.artifactLocation"]
            file = await in_thread(trace.as_file)
            await self._with_retries(partial(uploads.to_artifact_store, server, folder, file))

    async def _add_row(self, trace: EncodedTrace) -> dict[str, str]:
        """Add a trace's row, and return its tags, which say where its spans belong."""
        try:
            body = {"trace": {"trace_info": trace.info}}
            reply = await self._request("POST", "/api/3.0/mlflow/traces", body)
            return dict(reply["trace"]["trace_info"].get("tags", {}))
        except TrackingError as error:
            if error.status != 404 or self._destination.on_databricks:
                raise
        # Before 3.3, MLflow's server takes a row in two steps, and picks its id.
        start, end = trace.info_for_old_server()
        row = (await self._request("POST", "/api/2.0/mlflow/traces", start))["trace_info"]
        await self._request("PATCH", f"/api/2.0/mlflow/traces/{row['request_id']}", end)
        return {tag["key"]: tag["value"] for tag in row["tags"]}

    async def _request(self, method: str, path: str, body: object) -> Any:
        request = partial(self._server.request, method, path, json=body, repeatable=True)
        return await self._with_retries(request)

    async def _with_retries(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """Retry a call through an outage, such as a restart of the server."""
        while True:
            try:
                return await call()
            except TrackingError as error:
                if not error.is_outage or time.monotonic() > self._give_up_at:
                    raise
                self._on_outage(error)
            await asyncio.sleep(RETRY_SECONDS)
