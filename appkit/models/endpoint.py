"""Where a model is served, and what its refusals mean for the developer."""

import re
from functools import lru_cache
from typing import Protocol

from yarl import URL

from appkit.errors import ModelError, WorkspaceError
from appkit.models.local import LocalServer
from appkit.net.http import Refusal
from appkit.workspace.credentials import Credentials

MODEL_SETTINGS = "`model` in the agent, APPKIT_MODEL or DATABRICKS_SERVING_ENDPOINT_NAME"

Address = tuple[URL, dict[str, str]]  # a URL, and the headers to send there

_with_path = lru_cache(URL.with_path)


class Endpoint(Protocol):
    async def address(self) -> Address: ...

    def advice(self, refusal: Refusal) -> str:
        """The setting to change, if the refusal points to one."""


class DatabricksEndpoint:
    def __init__(self, path: str, credentials: Credentials) -> None:
        self.credentials = credentials
        self._path = path

    async def address(self) -> Address:
        try:
            login = await self.credentials.login()
        except WorkspaceError as error:
            raise ModelError(str(error)) from None
        return _with_path(login.host, self._path), login.headers

    def advice(self, refusal: Refusal) -> str:
        if refusal.status == 404 and not refusal.code:  # Databricks' own errors have one
            return f"Check DATABRICKS_HOST, and the name in {MODEL_SETTINGS}."
        if refusal.status == 404:
            return f"Check the name in {MODEL_SETTINGS}."
        if refusal.status == 401:
            return "Check DATABRICKS_TOKEN, or log in again with `databricks auth login`."
        if refusal.status != 403:
            return ""
        if "gateway" in self._path:
            return f"Grant the app EXECUTE on this model service, or change {MODEL_SETTINGS}."
        if "gateway" in refusal.message.lower():
            return (
                "This workspace enforces Unity Gateway. Name a model service, such as "
                f"system.ai.claude-sonnet-4-6, in {MODEL_SETTINGS}. The app needs EXECUTE on it."
            )
        return f"Grant the app CAN QUERY on this endpoint, or change {MODEL_SETTINGS}."


class UrlEndpoint:
    def __init__(self, base: URL, path: str, api_key: str | None, from_environment: bool) -> None:
        url = (base / path).with_query(base.query)
        self._address = url, {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._base_path, self._path = base.path.rstrip("/"), path
        self._url_setting, self._key_setting = (
            ("OPENAI_BASE_URL", "OPENAI_API_KEY") if from_environment else ("base_url", "api_key")
        )

    async def address(self) -> Address:
        return self._address

    def advice(self, refusal: Refusal) -> str:
        """It never quotes the URL, which may hold a secret."""
        setting = self._url_setting
        if refusal.status in (401, 403):
            return f"Check {self._key_setting}."
        if 300 <= refusal.status < 400:
            return f"Redirects are not followed. Set {setting} to where this one leads."
        if refusal.status not in (404, 405):
            return ""
        if route := re.search(r"/(chat/completions|responses|models)$", self._base_path):
            return f"Remove {route[0]} from the end of {setting}."
        if re.search(r"\bmodel(?![a-z])", f"{refusal.code} {refusal.message}", re.IGNORECASE):
            return f"Check the model's name, and that {setting} names the server that has it."
        fix = "Check its path" if self._base_path else "Most servers need /v1 at its end"
        return f"The server has no /{self._path} under {setting}. {fix}."


class LocalEndpoint:
    def __init__(self, server: LocalServer) -> None:
        self._server = server

    async def address(self) -> Address:
        url, key = await self._server.start()
        # llama.cpp fails the next request on a connection that has streamed.
        headers = {"Authorization": f"Bearer {key}", "Connection": "close"}
        return URL(url) / "chat/completions", headers

    def advice(self, refusal: Refusal) -> str:
        return ""
