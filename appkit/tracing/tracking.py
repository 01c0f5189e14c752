"""The REST API of the MLflow tracking server that MLFLOW_TRACKING_URI names."""

import asyncio
import ssl
from base64 import b64encode
from collections.abc import Mapping
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from appkit.concurrency.blocking import in_thread
from appkit.core.messages import now
from appkit.core.settings import env
from appkit.core.text import from_json, to_json
from appkit.errors import AppKitError, ConfigError, WorkspaceError
from appkit.net import http
from appkit.workspace.client import MAX_REPLY_BYTES, Workspace
from appkit.workspace.credentials import Credentials

TIMEOUT = aiohttp.ClientTimeout(total=30)

Json = dict[str, Any]


class TrackingError(AppKitError):
    """MLflow refused a call. `status` is 0 when no answer came."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_outage(self) -> bool:
        """Whether the server is at fault, so that any other call would fail too."""
        return self.status in (0, 429, 502, 503, 504)


class Destination(NamedTuple):
    """Where an experiment keeps its traces."""

    experiment_id: str
    on_databricks: bool = False
    table_prefix: str | None = None  # catalog.schema.prefix, if that is in Unity Catalog
    spans_table: str | None = None

    @property
    def takes_otlp(self) -> bool:
        """Whether to try OTLP. Only a classic experiment on Databricks is known not to take it."""
        return bool(self.spans_table) or not self.on_databricks

    def trace_id(self, digits: str) -> str:
        return f"trace:/{self.table_prefix}/{digits}" if self.table_prefix else f"tr-{digits}"


def split_trace_id(trace_id: str) -> tuple[str | None, str]:
    """The trace's place in Unity Catalog, if it has one, and its id there."""
    place, _, bare = trace_id.removeprefix("trace:/").rpartition("/")
    return place or None, bare


def catalog_location(place: str, **more: str | None) -> dict[str, Any]:
    names = dict(
        zip(("catalog_name", "schema_name", "table_prefix"), place.split("."), strict=False)
    )
    kind = "uc_table_prefix" if "table_prefix" in names else "uc_schema"
    return {"type": kind.upper(), kind: names | more}


class TrackingServer:
    def __init__(self, workspace: Workspace, uri: str | None = None) -> None:
        """`workspace` serves the URI `databricks`. Its credentials go to no other server."""
        self.uri = uri or env("MLFLOW_TRACKING_URI") or "databricks"
        scheme, _, rest = self.uri.partition("://")
        self._workspace: Workspace | None = None
        self._tls: ssl.SSLContext | bool | None = None
        if scheme == "databricks":
            self._workspace = Workspace(Credentials(profile=rest)) if rest else workspace
        elif scheme not in ("http", "https") or not rest:
            raise ConfigError(
                "MLFLOW_TRACKING_URI must be databricks, databricks://PROFILE, or the http(s) URL "
                "of a tracking server. `mlflow server` starts one."
            )

    async def experiment(self, experiment_id: str) -> Json:
        """Read an experiment. Raises `TrackingError` if it cannot take traces."""
        path, params = "/api/2.0/mlflow/experiments/get", {"experiment_id": experiment_id}
        reply = await self.request("GET", path, params=params, repeatable=True)
        found: Json = reply["experiment"]
        if found.get("lifecycle_stage") == "deleted":
            raise TrackingError(f"Experiment {experiment_id} is deleted.", 404)
        return found

    async def destination(self, experiment_id: str) -> Destination:
        if not self._workspace:
            return Destination(experiment_id)
        experiment = await self.experiment(experiment_id)
        tags = {tag["key"]: tag.get("value") for tag in experiment.get("tags", ())}
        prefix = tags.get("mlflow.experiment.databricksTraceDestinationPath") or ""
        if prefix.count(".") != 2:
            return Destination(experiment_id, True)
        table = tags.get("mlflow.experiment.databricksTraceSpanStorageTable")
        return Destination(experiment_id, True, prefix, table or f"{prefix}_otel_spans")

    async def run_page(self, experiment_id: str, run_id: str) -> str:
        page = f"experiments/{experiment_id}/evaluation-runs?selectedRunUuid={run_id}"
        if self._workspace:
            return f"{(await self._workspace.login()).host}/ml/{page}"
        return f"{str(self._url).rstrip('/')}/#/{page}"

    async def request(self, method: str, path: str, **options: Any) -> Any:
        """The decoded reply. Takes `json`, `params` and `repeatable`."""
        try:
            return from_json(await self._send(method, path, {}, **options) or b"{}")
        except ValueError as error:
            raise TrackingError(f"MLflow's reply was unreadable ({error}).") from None

    async def post_protobuf(self, path: str, data: bytes, headers: Mapping[str, str]) -> None:
        headers = {"Content-Type": "application/x-protobuf", **headers}
        await self._send("POST", path, headers, data=data, repeatable=True)

    async def put_artifact(self, path: str, data: bytes) -> None:
        """Upload through the server's artifact proxy. `path` is from the root of its store."""
        route = f"/api/2.0/mlflow-artifacts/artifacts/{path.lstrip('/')}"
        headers = {"Content-Type": "application/json"}
        await self._send("PUT", route, headers, data=data, repeatable=True)

    async def _send(
        self, method: str, path: str, headers: Mapping[str, str], **options: Any
    ) -> bytes:
        if "json" in options:
            options["data"] = to_json(options.pop("json")).encode()
            headers = {"Content-Type": "application/json"}
        if not self._workspace:
            if self._tls is None:
                self._tls = await in_thread(_tls) if self._url.scheme == "https" else True
            url, headers = self._url / path.lstrip("/"), {**self._headers, **headers}
            return await request_elsewhere(
                "MLflow", method, url, headers=headers, ssl=self._tls, **options
            )
        try:
            async with await self._workspace.open(
                method, path, headers=headers, **options
            ) as reply:
                return await http.read_up_to(reply, MAX_REPLY_BYTES)
        except WorkspaceError as error:
            raise TrackingError(str(error), error.status) from None
        except http.NETWORK_ERRORS as error:
            problem = http.Refusal.unanswered(error).message
            raise TrackingError(f"Cannot reach MLflow: {problem}") from None

    @cached_property
    def _url(self) -> URL:
        return URL(self.uri).with_user(None)

    @cached_property
    def _headers(self) -> dict[str, str]:
        """The headers that MLflow's own client would send."""
        url, headers = URL(self.uri), {}
        user = url.user or env("MLFLOW_TRACKING_USERNAME")
        password = url.password or env("MLFLOW_TRACKING_PASSWORD")
        if user and password:
            headers["Authorization"] = f"Basic {b64encode(f'{user}:{password}'.encode()).decode()}"
        elif token := env("MLFLOW_TRACKING_TOKEN"):
            headers["Authorization"] = f"Bearer {token}"
        if workspace := env("MLFLOW_WORKSPACE"):
            headers["X-MLFLOW-WORKSPACE"] = workspace
        return headers


async def request_elsewhere(
    who: str, method: str, url: URL, repeatable: bool = False, **options: Any
) -> bytes:
    """The body of a successful reply from a server that is not the workspace."""
    for attempt in count(1):
        try:
            async with await http.send(method, url, timeout=TIMEOUT, **options) as response:
                if response.status < 300:
                    return await http.read_up_to(response, MAX_REPLY_BYTES)
                refusal = await http.Refusal.read(response)
        except (*http.NETWORK_ERRORS, ValueError) as error:
            refusal = http.Refusal.unanswered(error)
        again = repeatable and (refusal.transient or not refusal.status)
        if not again or (wait := http.backoff(attempt, refusal.retry_after)) is None:
            break
        await asyncio.sleep(wait)
    if refusal.status:
        raise TrackingError(f"{who} answered {refusal.status}: {refusal.message}", refusal.status)
    raise TrackingError(f"{who} at {url.origin()} cannot be reached: {refusal.message}")


def _tls() -> ssl.SSLContext:
    """Set up TLS as MLflow's own client would. It blocks."""
    try:
        authority = env("MLFLOW_TRACKING_SERVER_CERT_PATH") or env("REQUESTS_CA_BUNDLE")
        context = ssl.create_default_context(cafile=authority)
        if own := env("MLFLOW_TRACKING_CLIENT_CERT_PATH"):
            context.load_cert_chain(own)
    except OSError as error:
        raise TrackingError(f"A certificate file for MLflow cannot be read: {error}") from None
    if (env("MLFLOW_TRACKING_INSECURE_TLS") or "").lower() in ("true", "1"):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Assessments:
    """Feedback on a trace, in a classic experiment or in one that Unity Catalog keeps."""

    def __init__(self, server: TrackingServer, warehouse_id: str | None) -> None:
        self._server = server
        self._warehouse_id = env("MLFLOW_TRACING_SQL_WAREHOUSE_ID") or warehouse_id

    async def create(self, trace_id: str, assessment: Json) -> str | None:
        """Add an assessment to a trace, and return its id."""
        times = {"create_time": now(), "last_update_time": now()}
        reply = await self._request("POST", trace_id, "", assessment | times)
        created: str | None = reply.get("assessment", reply).get("assessment_id")
        return created

    async def find(self, trace_id: str, name: str, source_id: str) -> str | None:
        """The id of the assessment that a source has given a trace under a name, if it has."""
        place, bare = split_trace_id(trace_id)
        path = f"/api/4.0/mlflow/traces/{place}/{bare}/info"
        params = {"sql_warehouse_id": self._warehouse_id} if place and self._warehouse_id else {}
        reply = await self._server.request(
            "GET", path if place else f"/api/3.0/mlflow/traces/{bare}", params=params
        )
        for each in reply.get("trace", {}).get("trace_info", {}).get("assessments", ()):
            source = each.get("source", {}).get("source_id")
            if (each.get("assessment_name"), source) == (name, source_id):
                return str(each["assessment_id"])
        return None

    async def update(self, trace_id: str, assessment_id: str, fields: Json) -> None:
        changed = {"assessment_id": assessment_id, **fields}
        await self._request("PATCH", trace_id, f"/{assessment_id}", changed, ",".join(fields))

    async def delete(self, trace_id: str, assessment_id: str) -> None:
        await self._request("DELETE", trace_id, f"/{assessment_id}", {})

    async def _request(
        self, method: str, trace_id: str, which: str, fields: Json, mask: str | None = None
    ) -> Any:
        place, bare = split_trace_id(trace_id)
        body = {"trace_id": bare, **fields}
        if place:
            body["trace_location"] = catalog_location(place)
            path = f"/api/4.0/mlflow/traces/{place}/{bare}/assessments{which}"
            params = {"sql_warehouse_id": self._warehouse_id, "update_mask": mask}
        else:
            body = {"assessment": body} | ({"update_mask": mask} if mask else {})
            path, params = f"/api/3.0/mlflow/traces/{bare}/assessments{which}", {}
        given = {name: value for name, value in params.items() if value}
        return await self._server.request(method, path, json=body if fields else {}, params=given)
