"""Who a run is for, and how a tool reaches the workspace as them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from databricks.sdk import WorkspaceClient


@dataclass(frozen=True, slots=True)
class Caller:
    user_id: str
    email: str | None = None
    token: str | None = field(default=None, repr=False)
    # Whether, with no token, tools may use the app's own credentials. Never true behind a proxy.
    may_act_as_app: bool = False


class WorkspaceApi(Protocol):
    """The Databricks REST API, as one identity."""

    async def request(self, method: str, path: str, **options: Any) -> Any:
        """The decoded reply. Takes `json` and `params`. A refusal raises `WorkspaceError`."""

    def client(self) -> "WorkspaceClient":
        """A client of `databricks-sdk`. It blocks, so use it in a plain `def` tool."""
