"""The adapters that users name, and what a model string means."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from yarl import URL

from appkit.core.definition import Positive, check_type
from appkit.core.errors import ConfigError, available
from appkit.core.model import Adapter
from appkit.core.settings import env
from appkit.models.chat.request import ChatDialect
from appkit.models.dialect import Dialect
from appkit.models.endpoint import DatabricksEndpoint, LocalEndpoint, UrlEndpoint
from appkit.models.local import LocalServer
from appkit.models.responses.request import ResponsesDialect
from appkit.models.responses.supervisor import SupervisorAdapter
from appkit.models.transport import HttpAdapter
from appkit.workspace.credentials import Credentials

if TYPE_CHECKING:
    from databricks.sdk import WorkspaceClient


WireProtocol = Literal["chat", "responses"]

GATEWAY_RESPONSES = "/ai-gateway/mlflow/v1/responses"
# These have no chat completions, or none with function tools.
_NEEDS_RESPONSES = re.compile(r"gpt-5([.-]4|.*-(codex|pro))\b", re.IGNORECASE)


class DatabricksAdapter(HttpAdapter):
    """A serving endpoint or, for a name of three parts, a model service of the AI Gateway."""

    def __init__(
        self,
        model: str,
        *,
        workspace_client: "WorkspaceClient | None" = None,
        protocol: WireProtocol | None = None,
    ) -> None:
        """The model's name decides the protocol, unless `protocol` does."""
        _check_name(model)
        on_gateway = model.count(".") >= 2
        dialect: Dialect
        if _speaks_responses(model, protocol):
            path = GATEWAY_RESPONSES if on_gateway else "/serving-endpoints/responses"
            # Databricks refuses `store`, and takes `strict` for GPT alone.
            quirks = ["no_store"] if "gpt-5" in model else ["no_store", "no_strict"]
            dialect = ResponsesDialect(model)
        else:
            path, fields = f"/serving-endpoints/{model}/invocations", {}
            if on_gateway:
                path, fields = "/ai-gateway/mlflow/v1/chat/completions", {"model": model}
            quirks = ["no_stream_options"]  # Databricks reports usage unasked, and refuses it
            if re.search("gpt-oss|llama|gemma|qwen", model):
                quirks.append("one_call_a_message")
            dialect = ChatDialect(model, fields=fields)
        super().__init__(model, _endpoint(path, workspace_client), dialect, quirks)

    @staticmethod
    def from_supervisor_api(
        model: str,
        *,
        workspace_client: "WorkspaceClient | None" = None,
        timeout_ms: int = 300_000,
    ) -> SupervisorAdapter:
        """A model whose service runs `supervisor_tools`. Databricks retired it on 2026-09-30."""
        _check_name(model)
        check_type("timeout_ms", timeout_ms, Positive)
        return SupervisorAdapter(model, _endpoint(GATEWAY_RESPONSES, workspace_client), timeout_ms)


def _check_name(model: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", model):
        raise ConfigError(
            f"'{model}' is not a model. Name a serving endpoint, a model service such as "
            "system.ai.claude-sonnet-4-5, openai:NAME, local or local:FILE.gguf."
        )


def _endpoint(path: str, client: "WorkspaceClient | None") -> DatabricksEndpoint:
    return DatabricksEndpoint(path, Credentials(client.config) if client else Credentials.default())


def _speaks_responses(model: str, protocol: WireProtocol | None) -> bool:
    if protocol is None:
        return bool(_NEEDS_RESPONSES.search(model))
    if protocol not in get_args(WireProtocol):
        raise ConfigError(f"no protocol {protocol!r}. {available(get_args(WireProtocol))}")
    return protocol == "responses"


class OpenAIAdapter(HttpAdapter):
    """Any server that speaks OpenAI's protocol."""

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        protocol: WireProtocol | None = None,
    ) -> None:
        if base_url is None:  # the environment's key is for the environment's server alone
            base_url, api_key = env("OPENAI_BASE_URL"), api_key or env("OPENAI_API_KEY")
            if not (base_url or api_key):
                raise ConfigError(f"openai:{model} needs OPENAI_API_KEY or OPENAI_BASE_URL.")
        base = URL(base_url or "https://api.openai.com/v1")
        if base.scheme not in ("http", "https"):
            raise ConfigError("OPENAI_BASE_URL must start with http:// or https://.")
        dialect: Dialect
        if _speaks_responses(model, protocol):
            path, dialect = "responses", ResponsesDialect(model)
        else:
            path, dialect = "chat/completions", ChatDialect(model, fields={"model": model})
        url = (base / path).with_query(base.query)
        super().__init__(f"openai:{model}", UrlEndpoint(url, api_key), dialect)


class LocalAdapter(HttpAdapter):
    """The embedded model, or a GGUF file of the user's, in a child process."""

    def __init__(self, path: Path | None) -> None:
        name = f"local:{path.name}" if path else "local"
        # A model this small calls tools reliably only at temperature 0.
        dialect = ChatDialect(name, fields={} if path else {"temperature": 0})
        super().__init__(name, LocalEndpoint(LocalServer(path)), dialect)


_local = cache(LocalAdapter)  # one child process for each file


def adapter_for(model: str, root: Path) -> Adapter:
    """Adapters are shared, so that what one has learnt about its model is learnt once."""
    return _adapter(
        model, root, Credentials.default(), env("OPENAI_BASE_URL"), env("OPENAI_API_KEY")
    )


@lru_cache(maxsize=256)
def _adapter(model: str, root: Path, *environment: object) -> Adapter:
    scheme, _, name = model.strip().partition(":")
    if scheme == "openai" and name:
        return OpenAIAdapter(name.strip())
    if scheme == "local":
        path = root / Path(name.strip()).expanduser() if name else None
        if path and not path.is_file():
            raise ConfigError(f"the model file {path} does not exist")
        return _local(path)
    return DatabricksAdapter(model.strip())
