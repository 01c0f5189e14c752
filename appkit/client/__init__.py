"""Our one client for an app's HTTP API. The terminal chat, evals and tests all use it."""

from collections.abc import Mapping, Sequence
from functools import partial
from io import BytesIO
from typing import Any

import aiohttp
import msgspec

from appkit.client.chat import Approve, Chat, Payload, ToolUse, decide
from appkit.client.connection import ApiError, Connection
from appkit.core.files import Given, listed, load
from appkit.core.messages import FileRef, new_id

__all__ = ["ApiError", "Chat", "Client", "ToolUse"]


class Client(Connection):
    async def chat(
        self,
        message: str = "",
        *,
        files: Sequence[Given | FileRef] = (),
        inputs: Mapping[str, Any] | None = None,
        agent: str | None = None,
        thread_id: str | None = None,
        skill: str | None = None,
        mlflow_run_id: str | None = None,
        idempotency_key: str | None = None,
    ) -> Chat:
        """Start a turn. A second call with the same `idempotency_key` joins it.

        For that, its `files` must be the same results of `upload`.
        """
        sent = [f if isinstance(f, FileRef) else await self.upload(f) for f in listed(files)]
        fields: Payload = {
            "attachments": [file.id for file in sent],
            "inputs": inputs and {**inputs},
            "agent": agent,
            "threadId": thread_id,
            "skill": skill,
            "mlflowRunId": mlflow_run_id,
        }
        body = {"message": message} | {name: value for name, value in fields.items() if value}
        key = {"Idempotency-Key": idempotency_key or new_id()}
        send = partial(self.open, "POST", "chat", json=body, headers=key)
        return Chat(self, await send(), send)

    async def ask(
        self,
        message: str = "",
        *,
        approve: Approve = False,
        **options: Any,
    ) -> Chat:
        """Run a `chat` to its end. Calls that need approval are denied unless `approve` says so."""
        return await (await self.chat(message, **options)).finish(approve)

    async def upload(self, file: Given) -> FileRef:
        """Send a path, or a name and its bytes, for a message to attach."""
        file, form = await load(file), aiohttp.FormData(quote_fields=False)
        content = BytesIO(await file.read())
        form.add_field("file", content, filename=file.name, content_type=file.media_type)
        return msgspec.convert(await self.request("POST", "files", data=form), FileRef)

    async def approvals(self) -> list[Payload]:
        """The open requests that this user may decide, the oldest first."""
        found: list[Payload] = []
        cursor = ""
        while cursor is not None:
            page = await self.request("GET", "approvals", params={"cursor": cursor})
            found, cursor = found + page["approvals"], page["nextCursor"]
        return found

    decide = decide

    async def thread(self, thread_id: str) -> Payload:
        return dict(await self.request("GET", f"threads/{thread_id}"))

    def as_user(self, user_id: str, token: str | None = None) -> "Client":
        """A client that sends what the Databricks Apps proxy would send for this user."""
        token_header = {"X-Forwarded-Access-Token": token} if token else {}
        return Client(str(self.url), {"X-Forwarded-User": user_id, **token_header})
