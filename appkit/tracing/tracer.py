"""The app's tracer. No chat waits for MLflow: finished turns queue up, or else are dropped."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from importlib.util import find_spec

import structlog

from appkit.core.caller import Caller
from appkit.core.errors import ConfigError
from appkit.core.messages import Message
from appkit.core.settings import env
from appkit.core.spans import Span, Tracer
from appkit.core.threads import in_thread
from appkit.tracing.content import Content, environment_secrets
from appkit.tracing.recording import RecordedTurn
from appkit.tracing.tracking import Destination, TrackingServer
from appkit.workspace.client import Workspace

log = structlog.get_logger()

MAX_QUEUED_TURNS = 1000
SENDERS = 4
FLUSH_SECONDS = 1
RECONNECT_SECONDS = 30
SECONDS_BETWEEN_WARNINGS = 60

Send = Callable[[RecordedTurn], None]


@asynccontextmanager
async def open_tracer() -> AsyncIterator[Tracer]:
    experiment_id = env("MLFLOW_EXPERIMENT_ID")
    if not experiment_id:
        yield Tracer()
        return
    if not await in_thread(find_spec, "mlflow"):
        raise ConfigError(
            'MLFLOW_EXPERIMENT_ID is set, and tracing needs an extra: pip install ".[mlflow]" in '
            "a clone."
        )
    tracer = MlflowTracer(TrackingServer(Workspace()), experiment_id)
    exporting = asyncio.create_task(tracer.export())
    try:
        yield tracer
    finally:
        try:
            await tracer.flush()
        finally:
            exporting.cancel()


class MlflowTracer(Tracer):
    def __init__(self, server: TrackingServer, experiment_id: str) -> None:
        self._server = server
        self._experiment_id = experiment_id
        self._destination: Destination | None = None
        self._queue: asyncio.Queue[RecordedTurn] = asyncio.Queue(MAX_QUEUED_TURNS)
        self._dropped = 0
        self._warned_at = -math.inf

    def start(
        self,
        agent: str,
        messages: Sequence[Message],
        caller: Caller,
        thread_id: str,
        source_run: str | None,
    ) -> Span:
        return RecordedTurn(
            "AGENT",
            agent,
            {"messages": messages},
            caller=caller,
            thread_id=thread_id,
            source_run=source_run,
            deliver=self._enqueue,
        )

    async def export(self) -> None:
        send = await self._connect()
        await asyncio.gather(*(self._keep_sending(send) for _ in range(SENDERS)))

    async def flush(self) -> None:
        try:
            await asyncio.wait_for(self._queue.join(), FLUSH_SECONDS)
        except TimeoutError:
            log.warning("stopping before MLflow has every trace", queued=self._queue.qsize())

    def _enqueue(self, turn: RecordedTurn) -> str | None:
        if self._queue.full():
            self._drop("the tracking server is not keeping up")
            return None
        self._queue.put_nowait(turn)
        # The id's form depends on the experiment, which Databricks may not have described yet.
        return self._destination.trace_id(turn.digits) if self._destination else None

    async def _connect(self) -> Send:
        while True:
            try:
                self._destination = await self._server.destination(self._experiment_id)
                send = await in_thread(_load_exporter, self._server.uri, self._destination)
            except Exception as error:
                problem = _describe(error)
                log.warning("cannot trace yet", experiment=self._experiment_id, problem=problem)
                await asyncio.sleep(RECONNECT_SECONDS)
            else:
                log.info("tracing to MLflow", experiment=self._experiment_id)
                return send

    async def _keep_sending(self, send: Send) -> None:
        while True:
            turn = await self._queue.get()
            try:
                await in_thread(send, turn)
            except Exception as error:
                self._drop(_describe(error))
            self._queue.task_done()

    def _drop(self, problem: str) -> None:
        self._dropped += 1
        if time.monotonic() - self._warned_at >= SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("dropped a trace", problem=problem, dropped_so_far=self._dropped)


def _load_exporter(uri: str, destination: Destination) -> Send:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from appkit.tracing.export import Exporter

    return Exporter(uri, destination).send


def _describe(error: Exception) -> str:
    """The start of the error alone, because the Databricks SDK appends the request to some."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {Content(environment_secrets()).text(first_line)[:300]}"
