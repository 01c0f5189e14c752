"""Encodes a recorded turn for MLflow. All of it blocks, even importing this module.

MLflow's own client is not used: it takes ten times the CPU, it picks the trace's id itself, and it
would take over the process's tracing setup from the user's own code.
"""

import random
from base64 import b64encode
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from appkit.core.messages import Usage, timestamp
from appkit.core.text import to_json
from appkit.tracing.content import Content, ShownSpan, shown_spans, tokens
from appkit.tracing.recording import RecordedTurn
from appkit.tracing.tracking import Destination, catalog_location

PREVIEW_CHARS = 1000
METADATA_CHARS = 250
MAX_REQUEST_BYTES = 4 << 20  # Unity Catalog refuses 10 MiB
MAX_DEPTH = 20  # protobuf refuses 100 levels, and a level of JSON takes three

_random = random.Random()  # our own, out of reach of a tool that calls random.seed


class EncodedTrace:
    def __init__(self, turn: RecordedTurn, destination: Destination, content: Content) -> None:
        self.id = destination.trace_id(turn.digits)
        self._turn, self._destination = turn, destination
        self._spans = shown_spans(turn, content)
        self._ids = {span: _random.randbytes(8) for span in self._spans}
        self._spans[0].attributes |= {"user.id": turn.caller.user_id, "session.id": turn.thread_id}
        for span in self._spans:
            span.attributes["mlflow.traceRequestId"] = self.id
        self.info = self._info()
        # What the destination takes is made now, so that the event loop has only to send it.
        self.otlp = self._otlp() if destination.takes_otlp else []
        self.file = None if destination.takes_otlp else self.as_file()

    def as_file(self) -> bytes:
        """Encode the spans for a store that keeps them in a file."""
        trace_id = b64encode(bytes.fromhex(self._turn.digits)).decode()
        spans: list[dict[str, object]] = [
            {
                "trace_id": trace_id,
                "span_id": self._ids[span],  # bytes become base64
                "parent_span_id": self._ids[span.parent] if span.parent else None,
                "name": span.name,
                "kind": "SPAN_KIND_INTERNAL",
                "start_time_unix_nano": span.started_ns,
                "end_time_unix_nano": span.ended_ns,
                "events": [],
                "status": {
                    "code": "STATUS_CODE_ERROR" if span.error else "STATUS_CODE_OK",
                    "message": span.error,
                },
                "attributes": {key: to_json(value) for key, value in span.attributes.items()},
                "links": [],
            }
            for span in self._spans
        ]
        return to_json({"spans": spans}).encode()

    def info_for_old_server(self) -> tuple[object, object]:
        """Make the bodies of the two requests that start and end a trace before 3.3."""
        root, info = self._spans[0], self.info
        start = {
            "experiment_id": self._destination.experiment_id,
            "timestamp_ms": root.started_ns // 1_000_000,
            "request_metadata": [{"key": k, "value": v} for k, v in info["trace_metadata"].items()],
            "tags": [{"key": key, "value": value} for key, value in info["tags"].items()],
        }
        return start, {"timestamp_ms": root.ended_ns // 1_000_000, "status": info["state"]}

    def _info(self) -> dict[str, Any]:
        """The trace's row in the experiment."""
        turn, root, place = self._turn, self._spans[0], self._destination.table_prefix
        inputs, answer = root.attributes["mlflow.spanInputs"], root.attributes["mlflow.spanOutputs"]
        metadata = {
            "mlflow.trace_schema.version": "4" if place else "3",
            "mlflow.trace.user": turn.caller.user_id,
            "mlflow.trace.session": turn.thread_id,
            "mlflow.trace.tokenUsage": to_json(
                tokens(sum((s.usage for s in self._spans), Usage()))
            ),
            "mlflow.traceInputs": to_json(inputs),
            "mlflow.traceOutputs": to_json(answer),
        }
        if turn.source_run:
            metadata["mlflow.sourceRun"] = turn.source_run
        location = {
            "type": "MLFLOW_EXPERIMENT",
            "mlflow_experiment": {"experiment_id": self._destination.experiment_id},
        }
        if place:
            location = catalog_location(place, spans_table_name=self._destination.spans_table)
        return {
            "trace_id": turn.digits if place else self.id,
            "trace_location": location,
            "request_time": timestamp(root.started_ns // 1_000_000),
            "execution_duration": f"{max(root.ended_ns - root.started_ns, 0) // 10**6 / 1e3:.3f}s",
            "state": "ERROR" if root.error else "OK",
            "request_preview": _preview(inputs),
            "response_preview": answer["content"][:PREVIEW_CHARS],
            "trace_metadata": {key: value[:METADATA_CHARS] for key, value in metadata.items()},
            "tags": {"mlflow.traceName": root.name},
        }

    def _otlp(self) -> list[bytes]:
        """Encode the spans as OTLP requests. Protobuf reads several, joined end to end, as one."""
        requests: list[ExportTraceServiceRequest] = []
        size = MAX_REQUEST_BYTES
        for shown in self._spans:
            if size >= MAX_REQUEST_BYTES:
                requests.append(ExportTraceServiceRequest())
                group, size = requests[-1].resource_spans.add(), 0
                service = group.resource.attributes.add(key="service.name")
                service.value.string_value = "appkit-agents"
                spans = group.scope_spans.add().spans
            self._fill(span := spans.add(), shown)
            size += span.ByteSize()
        return [request.SerializeToString() for request in requests]

    def _fill(self, span: Span, shown: ShownSpan) -> None:
        span.trace_id, span.span_id = bytes.fromhex(self._turn.digits), self._ids[shown]
        if shown.parent:
            span.parent_span_id = self._ids[shown.parent]
        span.name, span.kind = shown.name, Span.SPAN_KIND_INTERNAL
        span.start_time_unix_nano, span.end_time_unix_nano = shown.started_ns, shown.ended_ns
        span.status.code = Status.STATUS_CODE_ERROR if shown.error else Status.STATUS_CODE_OK
        span.status.message = shown.error
        for key, value in shown.attributes.items():
            if not self._destination.on_databricks and _looks_like_json(value):
                value = to_json(value)  # or MLflow's server would parse the text
            _set(span.attributes.add(key=key).value, value, MAX_DEPTH)


def _set(target: AnyValue, value: object, depth: int) -> None:
    if isinstance(value, str):
        target.string_value = value
    elif isinstance(value, dict) and depth:
        target.kvlist_value.SetInParent()
        add = target.kvlist_value.values.add
        for key, item in value.items():
            _set(add(key=key).value, item, depth - 1)
    elif isinstance(value, list) and depth:
        target.array_value.SetInParent()
        for item in value:
            _set(target.array_value.values.add(), item, depth - 1)
    elif isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and value.bit_length() < 64:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif value is not None:
        target.string_value = to_json(value)


def _looks_like_json(value: object) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("{", "[", '"'))


def _preview(inputs: Any) -> str:
    """What the user said last, as MLflow's own client would show it."""
    messages = inputs["messages"] if isinstance(inputs, dict) else ()  # else it is one cut text
    said = next((m["content"] for m in reversed(messages) if m["role"] == "user"), None)
    text = said or to_json(inputs)
    return text if len(text) <= PREVIEW_CHARS else f"{text[: PREVIEW_CHARS - 3]}..."
