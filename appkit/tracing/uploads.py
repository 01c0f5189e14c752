"""Puts a trace's spans in a file, for the stores that take no OTLP."""

import os
import re

import msgspec
from yarl import URL

from appkit.concurrency.blocking import in_thread
from appkit.tracing.tracking import TrackingError, TrackingServer, request_elsewhere

FILE_NAME = "traces.json"
_PROXIED = re.compile(r"mlflow-artifacts:(?://)?/([^/].*)")  # with no host: the server itself


class _Header(msgspec.Struct):
    name: str
    value: str


class _Credential(msgspec.Struct):
    type: str
    signed_uri: str
    headers: list[_Header] = []


async def to_signed_url(server: TrackingServer, trace_id: str, file: bytes) -> None:
    """Upload for a classic experiment on Databricks, which keeps files in cloud storage."""
    path = f"/api/2.0/mlflow/traces/{trace_id}/credentials-for-data-upload"
    granted = msgspec.convert((await server.request("GET", path))["credential_info"], _Credential)
    headers = {header.name: header.value for header in granted.headers}
    if granted.type.startswith("AZURE"):  # which refuses the headers of its other operations
        headers = {k: v for k, v in headers.items() if k.startswith("x-ms-encryption-")}

    async def send(method: str, query: str, data: bytes) -> None:
        await request_elsewhere(
            "The experiment's storage",
            method,
            URL(granted.signed_uri + query, encoded=True),  # the signature covers each character
            repeatable=True,
            data=data,
            headers=headers,
            skip_auto_headers=["Content-Type"],  # the signature may cover this header
        )

    if granted.type == "AZURE_SAS_URI":
        headers["x-ms-blob-type"] = "BlockBlob"
    if granted.type == "AZURE_ADLS_GEN2_SAS_URI":
        await send("PUT", "&resource=file", b"")
        await send("PATCH", "&action=append&position=0&flush=true", file)
    else:
        await send("PUT", "", file)


async def to_artifact_store(server: TrackingServer, folder: str, file: bytes) -> None:
    """Upload for an open-source server: through its artifact proxy, if it has one."""
    if proxied := _PROXIED.fullmatch(folder):
        try:
            await server.put_artifact(f"{proxied[1]}/{FILE_NAME}", file)
            return
        except TrackingError as error:
            if error.status != 403:  # which a server with --artifacts-presigned-only answers
                raise
    await in_thread(_write_directly, server, folder, file)


def _write_directly(server: TrackingServer, folder: str, file: bytes) -> None:
    """Write to a store that the server leaves to its clients, such as an S3 bucket. It blocks.

    MLflow documents no way to do this. Its public client would make a trace with another id than
    the one that the user has been given.
    """
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    get_artifact_repository(folder, server.uri).upload_trace_data(file.decode())
