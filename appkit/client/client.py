"""Conversations with an app's agents."""

from collections.abc import Callable

from appkit.client.chat import Chat, Payload
from appkit.client.connection import Connection


class Client(Connection):
    async def chat(
        self,
        message: str,
        *,
        agent: str | None = None,
        thread_id: str | None = None,
        skill: str | None = None,
        mlflow_run_id: str | None = None,
    ) -> Chat:
        """Start a turn."""
        fields = {
            "agent": agent,
            "threadId": thread_id,
            "skill": skill,
            "mlflowRunId": mlflow_run_id,
        }
        body = {"message": message} | {name: value for name, value in fields.items() if value}
        return Chat(self, await self.open("POST", "chat", json=body))

    async def ask(
        self,
        message: str,
        *,
        approve: bool | Callable[[Payload], bool] = False,
        **options: str | None,
    ) -> Chat:
        """Run a `chat` to its end. Calls that need approval are denied unless `approve` says so."""
        return await (await self.chat(message, **options)).finish(approve)

    async def thread(self, thread_id: str) -> Payload:
        return dict(await self.request("GET", f"threads/{thread_id}"))

    def as_user(self, user_id: str, token: str | None = None) -> "Client":
        """A client that sends what the Databricks Apps proxy would send for this user."""
        token_header = {"X-Forwarded-Access-Token": token} if token else {}
        return Client(str(self.url), {"X-Forwarded-User": user_id, **token_header})
