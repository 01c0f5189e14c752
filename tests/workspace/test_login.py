"""Logging in without `databricks-sdk`, compared with the SDK itself."""

import asyncio
import os
import sys
import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from databricks.sdk.config import Config

from appkit import WorkspaceError
from appkit.workspace.credentials import LEFT_TO_THE_SDK, Credentials, DirectLogin
from tests.standin.workspace import APP_TOKEN, CLIENT_ID, CLIENT_SECRET

METADATA, TOKEN_PATH = "/.well-known/databricks-config", "/oidc/v1/token"
TOKEN = {"TOKEN": APP_TOKEN}
PRINCIPAL = {"CLIENT_ID": CLIENT_ID, "CLIENT_SECRET": CLIENT_SECRET}


def variables(given):
    return {f"DATABRICKS_{name}": value for name, value in given.items()}


def answering(status, body=None, **options):
    async def answer(request):
        return web.json_response(body or {}, status=status, **options)

    return answer


@pytest.fixture
def environment(workspace, monkeypatch):
    def use(auth_type, **given):
        monkeypatch.delenv("DATABRICKS_TOKEN")
        for name, value in variables({"AUTH_TYPE": auth_type, **given}).items():
            monkeypatch.setenv(name, value)

    return use


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, time=lambda: clock.now, monotonic=time.monotonic)
    monkeypatch.setattr("appkit.workspace.credentials.time", clock)
    return clock


async def assert_same_as_the_sdk(workspace):
    ours = await DirectLogin.of(os.environ).renewed()
    our_requests, workspace.logins = workspace.logins, []
    theirs = await asyncio.to_thread(Credentials().login_blocking)

    assert (ours, our_requests) == (theirs, workspace.logins)
    return ours


@pytest.mark.parametrize(
    ("auth_type", "given"),
    [
        ("pat", TOKEN),
        ("pat", TOKEN | PRINCIPAL),
        ("pat", TOKEN | {"WORKSPACE_ID": "77"}),
        ("oauth-m2m", PRINCIPAL),
        ("oauth-m2m", PRINCIPAL | {"TOKEN": "unused", "WORKSPACE_ID": "77"}),
    ],
)
@pytest.mark.parametrize("metadata", [{"workspace_id": "1"}, {"workspace_id": 5}, {}])
async def test_it_logs_in_as_the_sdk_does(workspace, environment, auth_type, given, metadata):
    environment(auth_type, HOST=f"{workspace.url}/", **given)
    workspace.metadata = metadata

    ours = await assert_same_as_the_sdk(workspace)

    assert ours.headers["Authorization"] == f"Bearer {APP_TOKEN}"


@pytest.mark.parametrize(("given", "served"), [({}, "oidc"), ({"ACCOUNT_ID": "oidc"}, "other")])
async def test_the_account_goes_into_the_oidc_endpoint(workspace, environment, given, served):
    environment("oauth-m2m", **PRINCIPAL, **given)
    workspace.metadata = {"oidc_endpoint": workspace.url + "/{account_id}/", "account_id": served}

    await assert_same_as_the_sdk(workspace)


async def test_a_token_needs_no_metadata(workspace):
    workspace.instead[METADATA] = answering(404)

    await assert_same_as_the_sdk(workspace)


@pytest.mark.parametrize(("given", "requests"), [(TOKEN, 1), (PRINCIPAL, 3)])
async def test_with_no_auth_type_the_variables_choose(workspace, given, requests):
    ours = await DirectLogin.of(variables({"HOST": workspace.url, **given})).renewed()

    assert (ours.headers["Authorization"], len(workspace.logins)) == ("Bearer app-token", requests)


@pytest.mark.parametrize(
    ("host", "origin"),
    [
        ("localhost", "https://localhost"),
        ("localhost:443/", "https://localhost"),
        ("https://localhost:8443", "https://localhost:8443"),
        ("http://localhost:443", "http://localhost:443"),
    ],
)
def test_a_host_is_https_unless_it_says_otherwise(host, origin):
    assert DirectLogin.of(variables({"HOST": host, **TOKEN})).host == origin


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"CLIENT_ID": CLIENT_ID},
        TOKEN | PRINCIPAL,
        TOKEN | {"CLIENT_ID": CLIENT_ID},
        TOKEN | {"AUTH_TYPE": "databricks-cli"},
        TOKEN | {"AUTH_TYPE": "oauth-m2m"},
        PRINCIPAL | {"AUTH_TYPE": "pat"},
        TOKEN | {"CONFIG_PROFILE": "work"},
        TOKEN | {"HOST": ""},
        TOKEN | {"HOST": "https://localhost/?o=12"},
    ],
)
def test_anything_else_is_left_to_the_sdk(given):
    assert DirectLogin.of(variables({"HOST": "localhost", **given})) is None


def test_each_variable_of_the_sdk_has_been_considered():
    read = "HOST TOKEN CLIENT_ID CLIENT_SECRET AUTH_TYPE WORKSPACE_ID ACCOUNT_ID"
    no_bearing = (
        "CLOUD TOKEN_AUDIENCE CONFIG_FILE CLI_PATH CLUSTER_ID WAREHOUSE_ID SERVERLESS_COMPUTE_ID "
        "DEBUG_TRUNCATE_BYTES DEBUG_HEADERS RATE_LIMIT DISABLE_EXPERIMENTAL_FILES_API_CLIENT "
        "DISABLE_OAUTH_REFRESH_TOKEN"
    )
    known = {f"DATABRICKS_{name}" for name in f"{read} {no_bearing}".split()}
    theirs = {name for field in Config.attributes() for name in (field.env, *field.env_aliases)}

    assert theirs - known - {None, "ARM_ENVIRONMENT"} == set(LEFT_TO_THE_SDK)


async def test_callers_share_one_login_and_one_may_leave(workspace, environment):
    environment("oauth-m2m", **PRINCIPAL)
    credentials = Credentials()
    first, *others = (asyncio.create_task(credentials.login()) for _ in range(5))
    await asyncio.sleep(0)

    first.cancel()

    assert {str(done.host) for done in await asyncio.gather(*others)} == {workspace.url}
    assert len(workspace.logins) == 3


async def test_an_old_token_serves_while_it_is_renewed(workspace, environment, clock, logs):
    environment("oauth-m2m", **PRINCIPAL)
    direct = DirectLogin.of(os.environ)
    first = await direct.renewed()

    async def after(seconds):
        """The login at that time, and how many requests it led to."""
        clock.now += seconds
        workspace.logins.clear()
        before = asyncio.all_tasks()
        current = direct.current()
        await asyncio.gather(*asyncio.all_tasks() - before)
        return current, len(workspace.logins)

    assert await after(2399) == (first, 0)
    workspace.instead[TOKEN_PATH] = answering(503)
    assert await after(1) == (first, 1)
    assert [entry["error"] for entry in logs] == ["status 503"]
    assert await after(59) == (first, 0)
    newer = {"access_token": "newer", "token_type": "Bearer", "expires_in": "3600"}
    workspace.instead[TOKEN_PATH] = answering(200, newer)
    assert await after(1) == (first, 1)
    assert direct.current().headers["Authorization"] == "Bearer newer"
    assert await after(3560) == (None, 0)


async def test_an_expired_token_is_replaced_before_use(workspace, environment, clock):
    environment("oauth-m2m", **PRINCIPAL)
    credentials = Credentials()
    await credentials.login()
    newer = {"access_token": "newer", "token_type": "Bearer", "expires_in": 3600}
    workspace.instead[TOKEN_PATH] = answering(200, newer)

    clock.now += 3600

    assert (await credentials.login()).headers["Authorization"] == "Bearer newer"
    assert len(workspace.logins) == 4


async def test_the_sdk_takes_over_after_a_surprise(workspace):
    workspace.instead[METADATA] = answering(302, headers={"Location": TOKEN_PATH})
    workspace.instead[TOKEN_PATH] = answering(200, {"workspace_id": "9"})

    assert (await Credentials().login()).headers["X-Databricks-Workspace-Id"] == "9"


async def test_the_sdk_explains_a_workspace_without_oidc(workspace, environment):
    environment("oauth-m2m", **PRINCIPAL)
    workspace.instead[METADATA] = answering(404)

    with pytest.raises(WorkspaceError, match="No working Databricks credentials"):
        await Credentials().login()


async def test_a_service_principal_does_not_load_the_sdk(workspace, environment):
    environment("oauth-m2m", **PRINCIPAL)
    program = (
        "import asyncio, sys; from appkit.workspace.client import Workspace\n"
        "me = asyncio.run(Workspace().request('GET', '/api/2.0/preview/scim/v2/Me'))\n"
        "print(me['userName'], 'databricks.sdk' in sys.modules)"
    )
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, stdout=asyncio.subprocess.PIPE
    )

    assert (await child.communicate())[0].split() == [b"app", b"False"]
