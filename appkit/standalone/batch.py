"""Runs one agent on many rows, a few at a time, and gives the results in the rows' order.

The caller's thread reads the rows, since a cursor may belong to it, and draws the progress bar.
The event loop runs them. Each of `Batch`'s counts is written by only one of the two.
"""

import asyncio
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import AsyncExitStack, aclosing, closing, contextmanager, suppress
from itertools import islice
from numbers import Real
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, TypeVar, Unpack

from msgspec import Meta

from appkit.concurrency.shares import MAX_THREADS_PER_USER, Workers
from appkit.core.definition import AgentDefinition, check_type
from appkit.core.messages import Usage
from appkit.errors import AppKitError, ConfigError, ModelError
from appkit.logs import log
from appkit.runtime.failures import report, text_of
from appkit.standalone.first_calls import FirstCalls
from appkit.standalone.run import run_blocking
from appkit.standalone.runner import Messages, Question, RunnerOptions, RunResult, prepared
from appkit.standalone.throttling import throttle

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")
Rows = Iterable[Messages | Question]

CONCURRENCY, MAX_CONCURRENCY = 16, 5000
MAX_UNDELIVERED = 10_000  # results that wait for an earlier, slower row
MAX_COUNTED_ERRORS, MAX_QUOTED_CHARS = 1000, 500  # for the closing warning


class BatchOptions(RunnerOptions, total=False):
    progress: bool  # by default, on a terminal and in a notebook


async def run_batch(
    agent: AgentDefinition[T],
    inputs: Rows,
    concurrency: int = CONCURRENCY,
    **options: Unpack[BatchOptions],
) -> list[RunResult[T | None]]:
    """`run_agent` on each row. One that fails has the status "failed", and the others go on.

    It raises `ModelError` if the model answers nothing at all. An exception that ends the batch,
    such as that one or that of Ctrl-C, has the `results` so far.
    """
    batch = Batch(agent, inputs, concurrency, options)
    with batch.collecting() as results:
        async with aclosing(_stream(batch)) as stream:
            async for result in stream:
                results.append(result)
    return results


def run_batch_sync(
    agent: AgentDefinition[T],
    inputs: Rows,
    concurrency: int = CONCURRENCY,
    **options: Unpack[BatchOptions],
) -> list[RunResult[T | None]]:
    """`run_batch` for code that cannot await. It also works where a loop is already running."""
    batch = Batch(agent, inputs, concurrency, options)
    with batch.collecting() as results, closing(_stream_sync(batch)) as stream:
        results.extend(stream)
    return results


def stream_batch(
    agent: AgentDefinition[T],
    inputs: Rows,
    concurrency: int = CONCURRENCY,
    **options: Unpack[BatchOptions],
) -> AsyncGenerator[RunResult[T | None], None]:
    """`run_batch`, result by result. It keeps none, and closing it cancels the rest."""
    return _stream(Batch(agent, inputs, concurrency, options))


def stream_batch_sync(
    agent: AgentDefinition[T],
    inputs: Rows,
    concurrency: int = CONCURRENCY,
    **options: Unpack[BatchOptions],
) -> Generator[RunResult[T | None], None, None]:
    """`stream_batch` for code that cannot await."""
    return _stream_sync(Batch(agent, inputs, concurrency, options))


async def _stream(batch: "Batch") -> AsyncGenerator[RunResult[Any], None]:
    try:
        await batch.open()
        for rows in batch.rounds():
            await batch.advance(rows)
            for result in batch.ready():
                yield result
    finally:
        await batch.close()


def _stream_sync(batch: "Batch") -> Generator[RunResult[Any], None, None]:
    try:
        run_blocking(batch.open())
        for rows in batch.rounds():
            run_blocking(batch.advance(rows))
            yield from batch.ready()
    finally:
        if not sys.is_finalizing():  # by then the loop has cancelled the rows, and is closed
            run_blocking(batch.close())


class Batch:
    def __init__(
        self, agent: AgentDefinition[Any], rows: Rows, concurrency: int, options: BatchOptions
    ) -> None:
        if unknown := options.keys() - BatchOptions.__optional_keys__:
            raise TypeError(f"run_batch() got an unexpected keyword argument '{unknown.pop()}'")
        check_type("concurrency", concurrency, Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)])
        # These can be iterated too, but would give their letters, keys or column names.
        if isinstance(rows, str | bytes | PurePath | Mapping) or hasattr(type(rows), "columns"):
            raise ConfigError(
                f"A batch takes its rows, such as a list or one column, not a {type(rows).__name__}"
            )
        self._agent, self._concurrency, self._options = agent, concurrency, options
        self._total = len(rows) if isinstance(rows, Sized) else None
        self._source = iter(rows)
        self._tasks: dict[int, asyncio.Task[RunResult[Any]]] = {}  # by row, until it is given
        self._taken = self._ended = self._given = self._failed = self._noticed = 0
        self._errors: Counter[str] = Counter()
        self._places, self._one_ended = asyncio.Semaphore(concurrency), asyncio.Event()
        self._resources = AsyncExitStack()

    # For the caller's thread.

    def rounds(self) -> Iterator[list[Any]]:
        """Yield the next rows that there is room for, until every result has been handed out."""
        broke: Exception | None = None
        with _progress_bar(self._total, self._options.get("progress")) as bar:
            while True:
                rows: list[Any] = []
                ahead = 2 * self._concurrency - (self._taken - self._ended)
                try:
                    rows.extend(
                        islice(self._source, min(ahead, MAX_UNDELIVERED - len(self._tasks)))
                    )
                except Exception as error:  # the rows that came before it still count
                    broke, self._source = error, iter(())
                if not (rows or self._tasks):
                    break
                yield rows
                if bar is not None:
                    bar.set_postfix_str(f"{self._failed} failed", refresh=False)
                    bar.update(self._ended - bar.n)
        if self._failed:
            [(commonest, times)] = self._errors.most_common(1)
            failed = f"{self._failed:,} of {self._taken:,} rows failed"
            log.warning(f"{failed}, {times:,} of them with: {commonest}")
        if self._noticed:
            log.warning(f"{self._noticed:,} of {self._taken:,} rows have `notices`. Read those.")
        if broke:
            raise broke

    def ready(self) -> Iterator[RunResult[Any]]:
        while (task := self._tasks.get(self._given)) and task.done():
            yield task.result()
            del self._tasks[self._given]
            self._given += 1

    @contextmanager
    def collecting(self) -> Iterator[list[RunResult[Any]]]:
        results: list[RunResult[Any]] = []
        try:
            yield results
        except BaseException as error:
            for row in range(len(results), self._taken):
                has_result = (task := self._tasks[row]).done() and not task.cancelled()
                results.append(task.result() if has_result else _cancelled())
            vars(error)["results"] = results
            if results:
                error.add_note(f"This exception has the first {len(results):,} rows' `results`.")
            raise

    # For the event loop.

    async def open(self) -> None:
        runner = await self._resources.enter_async_context(prepared(self._agent, self._options))
        runner.services.workers = Workers(max(self._concurrency, MAX_THREADS_PER_USER))
        runner.services.times_sub_agents = False
        throttle(runner.agent.family(), self._concurrency)
        runner.agent.adapter = self._model = FirstCalls(runner.agent.adapter)
        self._runner = runner

    async def advance(self, rows: list[Any]) -> None:
        """Start these rows, and wait until any row has ended since the last time."""
        for row in rows:
            self._tasks[self._taken] = asyncio.create_task(self._counted(row))
            self._taken += 1
        await self._one_ended.wait()
        self._one_ended.clear()
        if fault := await self._model.fault():
            await asyncio.wait(self._tasks.values())  # a slow row may yet be answered
            if not self._model.has_answered:
                raise ModelError(f"The batch stopped, since its model answers nothing. {fault}")

    async def close(self) -> None:
        """Cancel the unfinished rows, and wait for them so that their results are complete."""
        async with self._resources:
            if unfinished := [task for task in self._tasks.values() if task.cancel()]:
                await asyncio.wait(unfinished)

    async def _counted(self, row: object) -> RunResult[Any]:
        result, summary = await self._run(row)
        self._ended += 1
        if result.status == "failed":
            self._failed += 1
            error = (summary or result.error or "")[:MAX_QUOTED_CHARS]
            if error in self._errors or len(self._errors) < MAX_COUNTED_ERRORS:
                self._errors[error] += 1
        self._noticed += bool(result.notices)
        self._one_ended.set()
        return result

    async def _run(self, row: object) -> tuple[RunResult[Any], str | None]:
        """Return a row's result and, if its error may quote the row, a summary that does not."""
        question, run = row if isinstance(row, Mapping) else {"messages": row}, None
        if _is_empty(question):
            return _failed("The row is empty."), None
        try:
            with suppress(asyncio.CancelledError):  # by `close`, which wants the result
                async with self._places, self._runner.start(question) as run:
                    await run.ended()
            # A run has no ending if its loop is closing, as when a script exits in mid-batch.
            if not (run and (run.stream.journal.ending or run.stream.refusal)):
                return _cancelled(), None
            return run.result(), run.stream.error_summary
        except AppKitError as error:
            return _failed(text_of(error)), None
        except Exception as error:
            return _failed(report(error, "a row crashed", self._runner.services.production)), None


def _is_empty(question: Mapping[str, Any]) -> bool:
    """Whether its text is blank, or is one of the ways in which a table marks a missing cell."""
    if "messages" not in question:
        return False
    if isinstance(cell := question["messages"], str):
        return not cell.strip() and question.get("files") is None
    is_nan = isinstance(cell, Real) and cell != cell
    return cell is None or is_nan or type(cell).__name__ in ("NAType", "NaTType")  # of pandas


def _failed(error: str) -> RunResult[None]:
    return RunResult("", [], Usage(), "failed", None, error=error)


def _cancelled() -> RunResult[None]:
    return RunResult("", [], Usage(), "incomplete", "cancelled")


@contextmanager
def _progress_bar(total: int | None, wanted: bool | None) -> Iterator["tqdm[Any] | None"]:
    is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    if not (is_watched if wanted is None else wanted):
        yield None
        return
    from tqdm import tqdm

    with tqdm(total=total, unit=" rows", smoothing=0.05) as bar:
        yield bar
