"""Conversations with an app's agents."""

from collections.abc import Callable
from typing import TypedDict, Unpack

from appkit.client.chat import Chat, Payload
from appkit.client.connection import Connection


class ChatOptions(TypedDict, total=False):
    agent: str | None
    thread_id: str | None
    skill: str | None
    mlflow_run_id: str | None


_FIELDS = {
    "agent": "agent",
    "thread_id": "threadId",
    "skill": "skill",
    "mlflow_run_id": "mlflowRunId",
}


class Client(Connection):
    async def chat(self, message: str, **options: Unpack[ChatOptions]) -> Chat:
        """Start a turn."""
        body = {_FIELDS[name]: value for name, value in options.items() if value}
        return Chat(self, await self.open("POST", "chat", json={"message": message, **body}))

    async def ask(
        self,
        message: str,
        *,
        approve: bool | Callable[[Payload], bool] = False,
        **options: Unpack[ChatOptions],
    ) -> Chat:
        """Run a turn to its end. Calls that need approval are denied unless `approve` says so."""
        return await (await self.chat(message, **options)).finish(approve)

    async def thread(self, thread_id: str) -> Payload:
        return dict(await self.request("GET", f"threads/{thread_id}"))

    def as_user(self, user_id: str, token: str | None = None) -> "Client":
        """A client that sends what the Databricks Apps proxy would send for this user."""
        token_header = {"X-Forwarded-Access-Token": token} if token else {}
        return Client(str(self.url), {"X-Forwarded-User": user_id, **token_header})
