"""The REST API of the MLflow tracking server that MLFLOW_TRACKING_URI names."""

from base64 import b64encode
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from appkit.core.errors import AppKitError, ConfigError, WorkspaceError
from appkit.core.settings import env
from appkit.workspace import http
from appkit.workspace.client import Workspace
from appkit.workspace.credentials import Credentials

TIMEOUT = aiohttp.ClientTimeout(total=30)


class TrackingError(AppKitError):
    """MLflow refused a call. `status` is 0 when no answer came."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Destination(NamedTuple):
    """Where an experiment keeps its traces."""

    experiment_id: str
    table_prefix: str | None = None  # catalog.schema.prefix, if that is in Unity Catalog
    spans_table: str | None = None

    def trace_id(self, digits: str) -> str:
        return f"trace:/{self.table_prefix}/{digits}" if self.table_prefix else f"tr-{digits}"


def split_trace_id(trace_id: str) -> tuple[str | None, str]:
    """The trace's place in Unity Catalog, if it has one, and its id there."""
    place, _, bare = trace_id.removeprefix("trace:/").rpartition("/")
    return place or None, bare


class TrackingServer:
    def __init__(self, workspace: Workspace) -> None:
        """`workspace` serves the URI `databricks`. Its credentials go to no other server."""
        self.uri = env("MLFLOW_TRACKING_URI") or "databricks"
        scheme, _, rest = self.uri.partition("://")
        self._workspace: Workspace | None = None
        if scheme == "databricks":
            self._workspace = Workspace(Credentials(profile=rest)) if rest else workspace
        elif scheme not in ("http", "https") or not rest:
            raise ConfigError(
                "MLFLOW_TRACKING_URI must be databricks, databricks://PROFILE, or the http(s) URL "
                "of a tracking server. `mlflow server` starts one."
            )

    async def destination(self, experiment_id: str) -> Destination:
        if not self._workspace:
            return Destination(experiment_id)
        path, params = "/api/2.0/mlflow/experiments/get", {"experiment_id": experiment_id}
        experiment = (await self.request("GET", path, params=params))["experiment"]
        tags = {tag["key"]: tag.get("value") for tag in experiment.get("tags", ())}
        prefix = tags.get("mlflow.experiment.databricksTraceDestinationPath") or ""
        if prefix.count(".") != 2:
            return Destination(experiment_id)
        table = tags.get("mlflow.experiment.databricksTraceSpanStorageTable")
        return Destination(experiment_id, prefix, table)

    async def run_page(self, experiment_id: str, run_id: str) -> str:
        page = f"experiments/{experiment_id}/evaluation-runs?selectedRunUuid={run_id}"
        if self._workspace:
            return f"{(await self._workspace.login()).host}/ml/{page}"
        return f"{str(self._url).rstrip('/')}/#/{page}"

    async def request(self, method: str, path: str, **options: Any) -> Any:
        """The decoded reply. Takes `json` and `params`."""
        try:
            if self._workspace:
                return await self._workspace.request(method, path, **options)
            url = self._url / path.lstrip("/")
            options |= {"headers": self._login(), "timeout": TIMEOUT}
            async with await http.send(method, url, **options) as response:
                if response.status < 300:
                    return await response.json()
                refusal = await http.Refusal.read(response)
        except WorkspaceError as error:
            raise TrackingError(str(error), error.status) from None
        except (*http.NETWORK_ERRORS, ValueError) as error:
            problem = str(error) or "timed out"
            raise TrackingError(f"Cannot reach MLflow at {self._url}: {problem}") from None
        raise TrackingError(f"MLflow answered {refusal.status}: {refusal.message}", refusal.status)

    @property
    def _url(self) -> URL:
        return URL(self.uri).with_user(None)

    def _login(self) -> dict[str, str]:
        """The same as MLflow's own client would send."""
        url = URL(self.uri)
        user = url.user or env("MLFLOW_TRACKING_USERNAME")
        password = url.password or env("MLFLOW_TRACKING_PASSWORD")
        if user and password:
            return {"Authorization": f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"}
        token = env("MLFLOW_TRACKING_TOKEN")
        return {"Authorization": f"Bearer {token}"} if token else {}
