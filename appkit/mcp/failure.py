"""What went wrong with a server, in words that are safe for a log and useful to a model."""

from collections.abc import Iterator
from contextlib import contextmanager

from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from appkit.core.hosted import McpServer
from appkit.errors import ConfigError, ToolError, WorkspaceError
from appkit.mcp.endpoint import Endpoint, may_be_app
from appkit.mcp.masking import mask_error
from appkit.mcp.transport import REFUSED, NotSent
from appkit.net.http import MAX_ERROR_CHARS, Refusal
from appkit.workspace.client import Workspace

ANSWER_SECONDS = 30  # for the handshake, and for a whole listing
APP_LOGIN = (
    "it asked for a login ({}). A Databricks app needs OAuth, not a personal access token, and "
    "CAN USE for both this app and the user. This app needs 'apps' in its user_api_scopes."
)


class OutcomeUnknown(ToolError):
    """The call failed in a way that leaves open whether it took effect."""

    in_doubt = True


class Failure(Exception):
    def __init__(self, refusal: Refusal, *, lost: bool = False, harmless: bool = False) -> None:
        self.refusal = refusal  # its status is 0 if no answer came, and 200 for an MCP error
        self.lost = lost  # the connection is lost or, with status 404, the session
        self.harmless = harmless  # the tool has certainly not run

    @property
    def summary(self) -> str:
        """Describe the failure without any address, or anything that the server said."""
        status = self.refusal.status
        if status >= 300:
            return f"it answered {status}"
        return "it answered with an error" if status else "it cannot be reached"

    def explain(self, server: McpServer, endpoint: Endpoint | None, identity: Workspace) -> str:
        """Describe the failure in full. `identity` is whose credentials were sent, if any were."""
        status, text = self.refusal.status, self.refusal.message
        if may_be_app(server) and status in (302, 401):
            text = APP_LOGIN.format(status)
        elif endpoint and endpoint.takes_tokens and status in (401, 403):
            text = identity.explain(self.refusal, endpoint.kind.scope)
        elif status >= 300:
            text = f"it answered {status}: {text}"
        return mask_error(text, server)[: 2 * MAX_ERROR_CHARS]


@contextmanager
def as_failure() -> Iterator[None]:
    """Turn any error in the block, the `mcp` package's included, into a `Failure`."""
    try:
        yield
    except Exception as error:
        raise failure_of(error) from None


def failure_of(error: BaseException) -> Failure:
    match error:
        case BaseExceptionGroup():
            return failure_of(error.exceptions[0])
        case Failure():
            return error
        case ConfigError() | WorkspaceError():
            return Failure(Refusal(0, str(error)))
        case SessionNotFoundError():
            return Failure(Refusal(404, "it does not know this session"), lost=True, harmless=True)
        case ConnectionClosedError(__cause__=NotSent() as cause):
            return Failure(Refusal(0, str(cause)), lost=True, harmless=True)
        case ConnectionClosedError():
            return Failure(Refusal(0, "the connection broke"), lost=True)
        case MCPError(data=[int(status), str(code), float() | int() | None as wait]) if (
            error.code == REFUSED
        ):
            return Failure(Refusal(status, error.message, code, wait), harmless=status < 500)
        case MCPError():
            rejected = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
            return Failure(Refusal(200, error.message), harmless=rejected)
        case TimeoutError():
            return Failure(Refusal(0, f"no answer came in {ANSWER_SECONDS} s"), lost=True)
    return Failure(Refusal(200, f"its reply cannot be used ({type(error).__name__})"))
