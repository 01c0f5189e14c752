"""The app's tracer. No chat waits for MLflow: finished turns queue up, or else are dropped."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec

from appkit.concurrency.blocking import in_thread
from appkit.core.settings import env
from appkit.core.spans import Tracer
from appkit.errors import ConfigError
from appkit.logs import log
from appkit.tracing.content import Content, environment_secrets
from appkit.tracing.recording import RecordedTurn, RecordingTracer
from appkit.tracing.tracking import Destination, TrackingServer
from appkit.workspace.client import Workspace

MAX_QUEUED_TURNS = 1000
GATHER_SECONDS = 0.25  # for more turns to share a request
MIN_FLUSH_SECONDS = 1
FIRST_RECONNECT_SECONDS, LONGEST_RECONNECT_SECONDS = 1, 30
STALLED_SECONDS = 30  # for one batch
SECONDS_BETWEEN_WARNINGS = 60
NEEDS_EXTRA = (
    'MLFLOW_EXPERIMENT_ID is set, and tracing needs an extra: pip install ".[mlflow]" in a clone.'
)

Send = Callable[[deque[RecordedTurn]], Awaitable[list[Exception]]]


@asynccontextmanager
async def open_tracer() -> AsyncIterator[Tracer]:
    experiment_id = env("MLFLOW_EXPERIMENT_ID")
    if not experiment_id:
        yield Tracer()
        return
    if not await in_thread(find_spec, "mlflow"):
        raise ConfigError(NEEDS_EXTRA)
    tracer = MlflowTracer(TrackingServer(Workspace()), experiment_id)
    exporting = asyncio.create_task(tracer.export())
    try:
        yield tracer
    finally:
        try:
            await tracer.flush()
        finally:
            exporting.cancel()


class MlflowTracer(RecordingTracer):
    def __init__(self, server: TrackingServer, experiment_id: str) -> None:
        self._server = server
        self._experiment_id = experiment_id
        self._destination: Destination | None = None
        self._queue: deque[RecordedTurn] = deque()
        self._has_work = asyncio.Event()  # set until the last batch is through
        self._changed = asyncio.Event()
        self._is_down = False
        self._deadline = 0.0
        self._unsent = 0  # in the queue, or taken from it and not yet stored or dropped
        self._dropped = 0
        self._warned_at = -math.inf

    def trace_id(self, turn: RecordedTurn) -> str | None:
        # The id's form depends on the experiment, which Databricks may not have described yet.
        return self._destination.trace_id(turn.digits) if self._destination else None

    def deliver(self, turn: RecordedTurn) -> str | None:
        if len(self._queue) >= MAX_QUEUED_TURNS:
            self._drop("the tracking server is not keeping up")
            return None
        self._queue.append(turn)
        self._unsent += 1
        self._has_work.set()
        return self.trace_id(turn)

    def finish_within(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    async def export(self) -> None:
        send = await self._connect()
        while True:
            await self._has_work.wait()
            await asyncio.sleep(GATHER_SECONDS)
            while self._queue:
                for error in await send(self._queue):
                    self._unsent -= 1
                    self._drop(describe(error))
                self._report(is_down=False)
            self._has_work.clear()

    @property
    def is_starting(self) -> bool:
        return not (self._destination or self._is_down)

    async def wait_for_start(self) -> None:
        await self._while(lambda: self.is_starting)

    async def wait_for_room(self) -> None:
        await self._while(lambda: len(self._queue) >= MAX_QUEUED_TURNS)

    async def wait_until_sent(self) -> None:
        await self._while(self._has_work.is_set)

    async def flush(self) -> None:
        """Wait for what is queued, for as long as the app has left."""
        with suppress(TimeoutError):
            seconds = max(self._deadline - time.monotonic(), MIN_FLUSH_SECONDS)
            await asyncio.wait_for(self.wait_until_sent(), seconds)
        if self._unsent:
            log.warning("stopping before MLflow has every trace", unsent=self._unsent)

    async def _while(self, condition: Callable[[], bool]) -> None:
        """Wait while `condition` holds, unless the server is known to be down."""
        while condition() and not self._is_down:
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), STALLED_SECONDS)
            except TimeoutError:
                self._on_outage(TimeoutError(f"no answer in {STALLED_SECONDS} s"))

    async def _connect(self) -> Send:
        wait = FIRST_RECONNECT_SECONDS
        while True:
            try:
                self._destination = await self._server.destination(self._experiment_id)
                send = await in_thread(self._load_exporter, self._destination)
                if not self._destination.on_databricks:
                    # Nothing has been asked of this server yet. Its traces' ids are known without
                    # that, so a run that waits for them can start now.
                    self._changed.set()
                    await self._server.experiment(self._experiment_id)
            except Exception as error:
                problem = describe(error)
                log.warning("cannot trace yet", experiment=self._experiment_id, problem=problem)
                self._report(is_down=True)
                await asyncio.sleep(wait)
                wait = min(2 * wait, LONGEST_RECONNECT_SECONDS)
            else:
                log.info("tracing to MLflow", experiment=self._experiment_id)
                self._report(is_down=False)
                return send

    def _load_exporter(self, destination: Destination) -> Send:
        from appkit.tracing.export import Exporter

        return Exporter(self._server, destination, self._on_sent, self._on_outage).send

    def _on_sent(self) -> None:
        self._unsent -= 1

    def _on_outage(self, error: Exception) -> None:
        if not self._is_down:
            log.warning("MLflow is down, and traces wait", problem=describe(error))
        self._report(is_down=True)

    def _report(self, is_down: bool) -> None:
        self._is_down = is_down
        self._changed.set()

    def _drop(self, problem: str) -> None:
        self._dropped += 1
        if time.monotonic() - self._warned_at >= SECONDS_BETWEEN_WARNINGS:
            self._warned_at = time.monotonic()
            log.warning("dropped a trace", problem=problem, dropped_so_far=self._dropped)


def describe(error: Exception) -> str:
    """Give only an error's first line, because the Databricks SDK appends the request to some."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {Content(environment_secrets()).text(first_line)[:300]}"
