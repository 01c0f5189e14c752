"""Traces of runs that have no app: in a script, a job or a notebook.

A run inside a span of the caller's becomes part of that trace, so it goes through the caller's
MLflow. Any other is a trace of its own. Those are sent from one thread for the whole process,
because the caller's event loop may end as soon as the run does.
"""

import asyncio
import contextvars
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache, partial
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

from appkit.concurrency.blocking import in_thread
from appkit.core.caller import Caller
from appkit.core.messages import Message
from appkit.core.settings import env
from appkit.core.spans import Span, Tracer
from appkit.logs import log
from appkit.tracing.content import Content, ShownSpan, environment_secrets, shown_spans
from appkit.tracing.recording import RecordedTurn, RecordingTracer
from appkit.tracing.tracer import NEEDS_EXTRA, MlflowTracer, describe
from appkit.tracing.tracking import TrackingServer
from appkit.workspace.client import Workspace

MAX_RUNS_IN_A_SPAN = 1000  # MLflow keeps a trace in memory until it ends

_runs_in: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


@asynccontextmanager
async def traced_run(within: Span | None = None) -> AsyncIterator[Tracer]:
    """Yield the tracer of one run. If a tool started the run, `within` is that tool's span."""
    if within:
        yield _Within(within)
        return
    # A caller that has not imported mlflow cannot be inside a span.
    mlflow: Any = sys.modules.get("mlflow")
    parent = getattr(mlflow, "get_current_active_span", lambda: None)()
    experiment_id = env("MLFLOW_EXPERIMENT_ID")
    deliver: Callable[[RecordedTurn], Any]
    if parent and _has_room(parent):
        collector, deliver = (
            _Collector(lambda turn: parent.trace_id),
            partial(in_thread, _replay, parent),
        )
    elif not experiment_id or not _is_installed():
        yield Tracer()
        return
    elif _is_server(uri := _tracking_uri(mlflow)):
        sender = _sender(uri, experiment_id, os.getpid())
        await sender.started()
        collector, deliver = _Collector(sender.tracer.trace_id), sender.put
    else:  # a folder or a database, which only MLflow itself can write
        collector, deliver = _Collector(lambda turn: None), partial(in_thread, _replay, None)
    try:
        yield collector
    finally:
        for turn in collector.turns:
            await deliver(turn)


class _Within(Tracer):
    def __init__(self, span: Span) -> None:
        self._span = span

    def start(
        self,
        agent: str,
        messages: Sequence[Message],
        caller: Caller,
        thread_id: str,
        source_run: str | None,
    ) -> Span:
        return self._span.child("AGENT", agent, {"messages": messages})


class _Collector(RecordingTracer):
    def __init__(self, trace_id: Callable[[RecordedTurn], str | None]) -> None:
        self.turns: list[RecordedTurn] = []
        self._trace_id = trace_id

    def deliver(self, turn: RecordedTurn) -> str | None:
        self.turns.append(turn)
        return self._trace_id(turn)


def _has_room(parent: Any) -> bool:
    _runs_in[parent] = runs = _runs_in.get(parent, 0) + 1
    if runs == MAX_RUNS_IN_A_SPAN + 1:
        log.warning("later runs are not part of the active MLflow span", after=MAX_RUNS_IN_A_SPAN)
    return runs <= MAX_RUNS_IN_A_SPAN


@cache
def _is_installed() -> bool:
    if not (found := find_spec("mlflow")):
        log.warning(NEEDS_EXTRA)
    return bool(found)


def _tracking_uri(mlflow: Any) -> str:
    if hasattr(mlflow, "get_tracking_uri"):  # whose default is a local database
        return str(mlflow.get_tracking_uri())
    return env("MLFLOW_TRACKING_URI") or "databricks"


def _is_server(uri: str) -> bool:
    return uri.partition("://")[0] in ("databricks", "http", "https")


def _replay(parent: Any, turn: RecordedTurn) -> None:
    """Make the turn's spans again with MLflow's own functions. It blocks."""
    live: dict[ShownSpan | None, Any] = {None: parent}
    try:
        import mlflow
        from mlflow.entities import SpanStatus, SpanStatusCode

        spans = shown_spans(turn, Content([turn.caller.token or "", *environment_secrets()]))
        for span in spans:
            live[span] = mlflow.start_span_no_context(
                span.name,
                span.attributes["mlflow.spanType"],
                live[span.parent],
                attributes=span.attributes,
                start_time_ns=span.started_ns,
            )
        for span in reversed(spans):
            code = SpanStatusCode.ERROR if span.error else SpanStatusCode.OK
            live[span].end(status=SpanStatus(code, span.error), end_time_ns=span.ended_ns)
    except Exception as error:
        log.warning("dropped a trace", problem=describe(error))


class _Sender:
    """An `MlflowTracer` on a thread of its own."""

    def __init__(self, uri: str, experiment_id: str) -> None:
        self.tracer = MlflowTracer(TrackingServer(Workspace(), uri), experiment_id)
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_LateExecutor(self._loop))
        self._keeping: asyncio.Task[None] | None = None
        # In a context of its own, so that it keeps nothing of its first caller's.
        self._exporting = self._loop.create_task(
            self.tracer.export(), context=contextvars.Context()
        )
        threading.Thread(target=self._loop.run_forever, name="appkit-traces", daemon=True).start()

    async def started(self) -> None:
        """Wait until the tracer is ready, so that even the first run gets its trace's id."""
        if self.tracer.is_starting:
            await self._on_thread(self.tracer.wait_for_start())

    async def put(self, turn: RecordedTurn) -> None:
        """Queue a turn, waiting for room, so that a large batch loses no trace and stays small."""
        await self._on_thread(self._put(turn))

    async def _on_thread(self, work: Coroutine[Any, Any, None]) -> None:
        await asyncio.shield(
            asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        )

    async def _put(self, turn: RecordedTurn) -> None:
        await self.tracer.wait_for_room()
        self.tracer.deliver(turn)
        if not self._keeping or self._keeping.done():
            # Python does not exit while this thread lives. `atexit` is too late to start the
            # threads that sending needs, and a child of `multiprocessing` never runs it.
            sent = threading.Event()
            threading.Thread(target=sent.wait, name="appkit-traces-pending", daemon=False).start()
            self._keeping = asyncio.create_task(self._keep_process(sent))

    async def _keep_process(self, sent: threading.Event) -> None:
        try:
            await self.tracer.wait_until_sent()
        finally:
            sent.set()


class _LateExecutor(ThreadPoolExecutor):
    """An executor for DNS look-ups that, unlike a pool, works after the main thread ends."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Future[Any]:
        work = in_thread(partial(function, *args, **options))
        return asyncio.run_coroutine_threadsafe(work, self._loop)


@cache
def _sender(uri: str, experiment_id: str, process: int) -> _Sender:
    """Return the process's sender. A fork gets its own, since threads do not survive one."""
    return _Sender(uri, experiment_id)
