"""An eval's turns with the app. However a turn ends, its run is not left going."""

import asyncio
import os
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from appkit.client import ApiError, Chat, Client
from appkit.core.files import File, Given, load
from appkit.evals.results import EvalCall, EvalTurn

CANCEL_SECONDS = 10
BUSY_WAIT_SECONDS = 0.2
LONGEST_BUSY_SECONDS = 60  # a longer wait is for a day's budget, not for a free slot

Approve = bool | Callable[[str, dict[str, Any]], bool]


@dataclass
class EvalConversation:
    client: Client
    agent: str
    mlflow_run_id: str | None
    turn_seconds: float | None
    folder: Path  # the eval's, from which the paths of its files start
    thread_id: str | None = None
    last: Chat | None = None
    turns: list[EvalTurn] = field(default_factory=list)
    trace_ids: list[str] = field(default_factory=list)
    _opening: asyncio.Task[Chat] | None = None

    async def send(
        self,
        message: str,
        approve: Approve,
        files: Sequence[Given],
        inputs: Mapping[str, Any] | None,
    ) -> None:
        located = (self.folder / f if isinstance(f, str | os.PathLike) else f for f in files)
        problem: str | None = "the turn was cut short"
        spoilt = False
        self._opening = None
        try:
            loaded = [await load(file) for file in located]
            async with asyncio.timeout(self.turn_seconds):
                chat = await self._start(message, loaded, inputs)
                problem = await _follow(chat, approve)
            spoilt = chat.status == "failed" or chat.reason == "interrupted"
        except ApiError as error:
            problem = str(error)
            spoilt = not 400 <= error.status < 500
        except TimeoutError:
            problem = f"the turn took over {self.turn_seconds} s. To allow more, set a timeout."
            spoilt = True
        except Exception as error:  # the turn keeps it, in case the eval catches it
            problem = str(error) or repr(error)
            raise
        finally:
            self._record(message, await self._settle(), problem, spoilt)

    def reset(self) -> None:
        self.thread_id = None

    @property
    def infra_failure(self) -> bool:
        """Whether a turn failed in a way that another attempt may not."""
        return any(turn.spoilt for turn in self.turns)

    async def tool_names(self) -> list[str]:
        """List the tools that the agent, or any of its sub-agents, can call."""
        try:
            found = await self.client.request("GET", "tools", params={"agent": self.agent})
        except ApiError as error:
            raise ApiError(f"The app did not list the agent's tools. {error}") from None
        return list(found["tools"])

    async def _start(
        self, message: str, files: Sequence[File], inputs: Mapping[str, Any] | None
    ) -> Chat:
        """Start a turn, and retry while more evals are running than the app allows one user."""
        uploads = [await self.client.upload(file) for file in files]
        while True:
            self._opening = asyncio.create_task(
                self.client.chat(
                    message,
                    files=uploads,
                    inputs=inputs,
                    agent=self.agent,
                    thread_id=self.thread_id,
                    mlflow_run_id=self.mlflow_run_id,
                )
            )
            try:  # shielded, because only the reply tells which run there is to cancel
                return await asyncio.shield(self._opening)
            except ApiError as error:
                if error.status != 429 or error.retry_after > LONGEST_BUSY_SECONDS:
                    raise
            await asyncio.sleep(BUSY_WAIT_SECONDS * random.uniform(0.5, 1.5))

    async def _settle(self) -> Chat | None:
        """Cancel the run if it is unfinished: it would outlive its connection, and hold a slot."""
        if self._opening is None:  # a file could not be read or uploaded
            return None
        chat = None
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(CANCEL_SECONDS):
                chat = await self._opening
                if not chat.status:
                    await chat.cancel()
                    await chat.finish()
        if chat and not chat.status:
            chat.disconnect()
        return chat

    def _record(self, message: str, chat: Chat | None, problem: str | None, spoilt: bool) -> None:
        self.last = chat
        if chat is None:
            self.turns.append(EvalTurn(message, "", [], problem, spoilt))
            return
        calls = [
            EvalCall(c.name, c.args, c.output, c.is_error, c.disposition) for c in chat.tool_calls
        ]
        reply = (chat.messages or [""])[-1]
        self.turns.append(EvalTurn(message, reply, calls, problem, spoilt))
        self.thread_id = chat.thread_id or self.thread_id
        self.trace_ids += [chat.trace_id] if chat.trace_id else []


async def _follow(chat: Chat, approve: Approve) -> str | None:
    """Read a turn to its end. Returns why it is not a success, or None."""
    async for event in chat:
        if event.get("type") == "appkit.approval_pending":
            name, args = event["tool_name"], event["args"]
            if others := " or ".join(event.get("by") or ()):
                return f"{name} needs the approval of {others}, which an eval cannot give"
            await chat.decide(event, approve(name, args) if callable(approve) else approve)
    if chat.status == "incomplete":
        return f"the answer is incomplete: {chat.reason}"
    return chat.error or (None if chat.status == "completed" else "the run failed")
