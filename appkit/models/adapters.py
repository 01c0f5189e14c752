"""The adapters that users name, and what a model string means."""

import re
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from yarl import URL

from appkit.core.model import Adapter
from appkit.core.settings import env
from appkit.errors import ConfigError, available
from appkit.models.chat.request import ChatDialect
from appkit.models.endpoint import DatabricksEndpoint, LocalEndpoint, UrlEndpoint
from appkit.models.families import quirks_of
from appkit.models.local import LocalServer
from appkit.models.negotiation import Route
from appkit.models.responses.hosted import AgentDialect, HostedToolsAdapter
from appkit.models.responses.request import ResponsesDialect
from appkit.models.transport import TIMEOUT_MS, HttpAdapter
from appkit.workspace.credentials import Credentials

if TYPE_CHECKING:
    from databricks.sdk import WorkspaceClient


WireProtocol = Literal["chat", "responses"]

GATEWAY_RESPONSES = "/ai-gateway/mlflow/v1/responses"


class DatabricksAdapter(HttpAdapter):
    """A serving endpoint or, for a name of three parts, a model service of the AI Gateway."""

    def __init__(
        self,
        model: str,
        *,
        workspace_client: "WorkspaceClient | None" = None,
        protocol: WireProtocol | None = None,
        timeout_ms: int = TIMEOUT_MS,
    ) -> None:
        """Without `protocol`, the model's name and its refusals decide the protocol."""
        _check_name(model)
        at = partial(DatabricksEndpoint, credentials=_credentials(workspace_client))
        if model.count(".") >= 2:
            chat, responses = at("/ai-gateway/mlflow/v1/chat/completions"), at(GATEWAY_RESPONSES)
            fields = {"model": model}
        else:
            chat = at(f"/serving-endpoints/{model}/invocations")
            responses, fields = at("/serving-endpoints/responses"), {}
        routes = [
            Route(chat, ChatDialect(model, fields=fields)),
            Route(responses, ResponsesDialect(model), "responses"),
            Route(chat, AgentDialect(model), "agent"),
        ]
        quirks = quirks_of("databricks", model)
        super().__init__(model, _allowed(routes, protocol), quirks, timeout_ms)

    @staticmethod
    def from_supervisor_api(
        model: str,
        *,
        workspace_client: "WorkspaceClient | None" = None,
        timeout_ms: int = 300_000,
    ) -> HostedToolsAdapter:
        """A model whose service runs `supervisor_tools`. Databricks retired it on 2026-09-30."""
        _check_name(model)
        endpoint = DatabricksEndpoint(GATEWAY_RESPONSES, _credentials(workspace_client))
        return HostedToolsAdapter(model, endpoint, timeout_ms)


def _check_name(model: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", model):
        raise ConfigError(
            f"'{model}' is not a model. Name a serving endpoint, a model service such as "
            "system.ai.claude-sonnet-4-6, openai:NAME, local or local:FILE.gguf."
        )


def _credentials(client: "WorkspaceClient | None") -> Credentials:
    return Credentials(client.config) if client else Credentials.default()


def _allowed(routes: list[Route], protocol: WireProtocol | None) -> list[Route]:
    if protocol is None:
        return routes
    if protocol not in get_args(WireProtocol):
        raise ConfigError(f"no protocol {protocol!r}. {available(get_args(WireProtocol))}")
    chat, *responses = routes  # an agent speaks the Responses protocol too
    return [chat] if protocol == "chat" else responses


class OpenAIAdapter(HttpAdapter):
    """Any server that speaks OpenAI's protocol."""

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        protocol: WireProtocol | None = None,
        timeout_ms: int = TIMEOUT_MS,
    ) -> None:
        if from_environment := base_url is None:  # its key is for its own server alone
            base_url, api_key = env("OPENAI_BASE_URL"), api_key or env("OPENAI_API_KEY")
            if not (base_url or api_key):
                raise ConfigError(f"openai:{model} needs OPENAI_API_KEY or OPENAI_BASE_URL.")
        base = URL(base_url or "https://api.openai.com/v1")
        if base.scheme not in ("http", "https"):
            setting = "OPENAI_BASE_URL" if from_environment else "base_url"
            raise ConfigError(f"{setting} must start with http:// or https://.")
        chat, responses = (
            UrlEndpoint(base, path, api_key, from_environment)
            for path in ("chat/completions", "responses")
        )
        routes = [
            Route(chat, ChatDialect(model, fields={"model": model})),
            Route(responses, ResponsesDialect(model), "responses"),
        ]
        quirks = quirks_of("openai", model)
        super().__init__(f"openai:{model}", _allowed(routes, protocol), quirks, timeout_ms)


class LocalAdapter(HttpAdapter):
    """The embedded model, or a GGUF file of the user's, in a child process."""

    def __init__(self, path: Path | None) -> None:
        name = f"local:{path.name}" if path else "local"
        # A model this small calls tools reliably only at temperature 0.
        dialect = ChatDialect(name, fields={} if path else {"temperature": 0})
        route = Route(LocalEndpoint(LocalServer(path)), dialect)
        super().__init__(name, [route], quirks_of("openai", name))


_local = cache(LocalAdapter)  # one child process for each file


def adapter_for(model: str, root: Path) -> Adapter:
    """Return the adapter for a model string. It is shared, so each quirk is learnt once."""
    return _adapter(
        model, root, Credentials.default(), env("OPENAI_BASE_URL"), env("OPENAI_API_KEY")
    )


@lru_cache(maxsize=256)
def _adapter(model: str, root: Path, *environment: object) -> Adapter:
    scheme, _, name = model.strip().partition(":")
    if ", " in model and scheme != "local":
        raise ConfigError(f"'{model}' is not one model's name. For fallbacks, write a list: [a, b]")
    if scheme == "openai" and name:
        return OpenAIAdapter(name.strip())
    if scheme == "local":
        path = root / Path(name.strip()).expanduser() if name else None
        if path and not path.is_file():
            raise ConfigError(f"the model file {path} does not exist")
        return _local(path)
    return DatabricksAdapter(model.strip())
