"""The adapters that users name, and what a model string means."""

import re
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from yarl import URL

from appkit.core.errors import ConfigError
from appkit.core.model import Adapter
from appkit.core.settings import env
from appkit.models.chat.request import ChatDialect
from appkit.models.endpoint import DatabricksEndpoint, LocalEndpoint, UrlEndpoint
from appkit.models.local import LocalServer
from appkit.models.transport import HttpAdapter
from appkit.workspace.credentials import Credentials

if TYPE_CHECKING:
    from databricks.sdk import WorkspaceClient


class DatabricksAdapter(HttpAdapter):
    """A serving endpoint or, for a name of three parts, a model service of the AI Gateway."""

    def __init__(self, model: str, *, workspace_client: "WorkspaceClient | None" = None) -> None:
        if not re.fullmatch(r"\w[\w.-]*", model):
            raise ConfigError(
                f"'{model}' is not a model. Name a serving endpoint, a model service such as "
                "system.ai.claude-sonnet-4-5, openai:NAME, local or local:FILE.gguf."
            )
        credentials = Credentials(workspace_client.config) if workspace_client else None
        path, fields = f"/serving-endpoints/{model}/invocations", {}
        if model.count(".") >= 2:
            path, fields = "/ai-gateway/mlflow/v1/chat/completions", {"model": model}
        quirks = ["no_stream_options"]  # Databricks reports usage unasked, and refuses the field
        if re.search("gpt-oss|llama|gemma|qwen", model):
            quirks.append("one_call_a_message")
        super().__init__(
            model,
            DatabricksEndpoint(path, credentials or Credentials.default()),
            ChatDialect(model, fields=fields, quirks=quirks),
        )


class OpenAIAdapter(HttpAdapter):
    """Any server that speaks OpenAI's protocol."""

    def __init__(
        self, model: str, *, base_url: str | None = None, api_key: str | None = None
    ) -> None:
        if base_url is None:  # the environment's key is for the environment's server alone
            base_url, api_key = env("OPENAI_BASE_URL"), api_key or env("OPENAI_API_KEY")
            if not (base_url or api_key):
                raise ConfigError(f"openai:{model} needs OPENAI_API_KEY or OPENAI_BASE_URL.")
        base = URL(base_url or "https://api.openai.com/v1")
        if base.scheme not in ("http", "https"):
            raise ConfigError("OPENAI_BASE_URL must start with http:// or https://.")
        url = (base / "chat/completions").with_query(base.query)
        dialect = ChatDialect(model, fields={"model": model})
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
