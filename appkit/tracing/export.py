"""Sends a recorded turn with MLflow's tracing client. All of it blocks, the import included.

MLflow's `start_span` is not used: it picks the trace's id itself, and it would take over the
process's tracing setup from the user's own code.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mlflow.entities import Span, Trace, TraceData, TraceInfo, TraceLocation, TraceState
from mlflow.exceptions import MlflowException
from mlflow.tracing.client import TracingClient
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import SpanContext, Status, StatusCode

from appkit.core.messages import Usage
from appkit.core.model import ModelRequest
from appkit.core.text import to_json
from appkit.tracing.content import Content, environment_secrets
from appkit.tracing.recording import RecordedSpan, RecordedTurn
from appkit.tracing.tracking import Destination

PREVIEW_CHARS = 1000

_RESOURCE = Resource({"service.name": "appkit-agents"})


class Exporter:
    def __init__(self, uri: str, destination: Destination) -> None:
        self._client = TracingClient(uri)
        self._destination = destination
        self._on_databricks = uri.startswith("databricks")
        self._secrets = environment_secrets()

    def send(self, turn: RecordedTurn) -> None:
        content = Content([turn.caller.token or "", *self._secrets])
        trace = _TraceBuilder(turn, self._destination, content).build()
        client, spans = self._client, trace.data.spans
        if table := self._destination.spans_table:
            client.log_spans(table, spans)
            client.start_trace(trace.info)
            return
        if not self._on_databricks:
            with suppress(NotImplementedError, MlflowException):  # not every store takes spans
                client.log_spans(self._destination.experiment_id, spans)
        stored = client.start_trace(trace.info)
        if stored.tags.get("mlflow.trace.spansLocation") != "TRACKING_STORE":
            client._upload_trace_data(stored, trace.data)


class _TraceBuilder:
    def __init__(self, turn: RecordedTurn, destination: Destination, content: Content) -> None:
        self._turn = turn
        self._destination = destination
        self._content = content
        self._trace_id = destination.trace_id(turn.digits)
        self._ended_ns = turn.ended_ns or turn.started_ns
        self._usage = Usage()

    def build(self) -> Trace:
        turn, spans = self._turn, list(self._spans(self._turn, None))
        metadata = {
            "mlflow.trace_schema.version": "4" if self._destination.table_prefix else "3",
            "mlflow.trace.user": turn.caller.user_id,
            "mlflow.trace.session": turn.thread_id,
            "mlflow.trace.tokenUsage": to_json(_tokens(self._usage)),
            "mlflow.traceInputs": self._content.json(turn.inputs),
            "mlflow.traceOutputs": self._content.json(turn.outputs),
        }
        if turn.source_run:
            metadata["mlflow.sourceRun"] = turn.source_run
        answer: Any = turn.outputs
        info = TraceInfo(
            self._trace_id,
            self._location(),
            request_time=turn.started_ns // 1_000_000,
            execution_duration=(self._ended_ns - turn.started_ns) // 1_000_000,
            state=TraceState.ERROR if turn.error else TraceState.OK,
            response_preview=self._content.text(answer["content"])[:PREVIEW_CHARS],
            trace_metadata=metadata,
            tags={"mlflow.traceName": turn.name},
        )
        return Trace(info, TraceData(spans))

    def _location(self) -> TraceLocation:
        if not self._destination.table_prefix:
            return TraceLocation.from_experiment_id(self._destination.experiment_id)
        location = TraceLocation.from_databricks_uc_table_prefix(
            *self._destination.table_prefix.split(".")
        )
        assert location.uc_table_prefix
        location.uc_table_prefix._otel_spans_table_name = self._destination.spans_table
        return location

    def _spans(self, span: RecordedSpan, parent: SpanContext | None) -> Iterator[Span]:
        context = SpanContext(int(self._turn.digits, 16), int.from_bytes(os.urandom(8)), False)
        # A sub-agent that is abandoned at shutdown can outlive its turn.
        error = span.error if span.ended_ns else "interrupted"
        status = (
            Status(StatusCode.ERROR, self._content.text(error)) if error else Status(StatusCode.OK)
        )
        yield Span(
            ReadableSpan(
                span.name,
                context,
                parent,
                _RESOURCE,
                self._attributes(span),
                status=status,
                start_time=span.started_ns,
                end_time=span.ended_ns or self._ended_ns,
            )
        )
        for child in span.children:
            yield from self._spans(child, context)

    def _attributes(self, span: RecordedSpan) -> dict[str, str]:
        values: dict[str, object] = {
            "mlflow.traceRequestId": self._trace_id,
            "mlflow.spanType": span.kind,
            "mlflow.spanInputs": span.inputs,
            "mlflow.spanOutputs": span.outputs,
        }
        if span is self._turn:
            values |= {"user.id": self._turn.caller.user_id, "session.id": self._turn.thread_id}
        if isinstance(span.inputs, ModelRequest):
            reply = span.outputs if isinstance(span.outputs, dict) else {"content": span.outputs}
            values |= {
                "mlflow.spanOutputs": {"choices": [{"message": {"role": "assistant", **reply}}]},
                "mlflow.message.format": "openai",
                "mlflow.llm.model": span.name,
                "appkit.tools": list(span.inputs.tools.names),
            }
        if span.usage:  # on model calls alone, so that no sum counts a token twice
            self._usage += span.usage
            values["mlflow.chat.tokenUsage"] = _tokens(span.usage)
        return {key: self._content.json(value) for key, value in values.items()}


def _tokens(usage: Usage) -> dict[str, int]:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        **({"cache_read_input_tokens": usage.cached_tokens} if usage.cached_tokens else {}),
    }
