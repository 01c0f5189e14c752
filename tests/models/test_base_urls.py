"""A wrong base URL is named as the cause, whether it is a model's or this app's own."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from openai import AsyncOpenAI, NotFoundError

from appkit import OpenAIAdapter, RunFailed, create_agent, run_agent
from tests.support.agents import agent


@pytest.fixture
async def origin():
    async def answer(request):
        if request.path.startswith("/moved"):
            raise web.HTTPPermanentRedirect("/v1")
        if request.path == "/v1/chat/completions":
            error = {"message": "It does not exist.", "code": "model_not_found"}
            return web.json_response({"error": error}, status=404)
        return web.Response(status=405 if request.path.startswith("/page") else 404)

    async with RawTestServer(answer) as server:
        yield str(server.make_url("")).rstrip("/")


async def failure_of(model):
    with pytest.raises(RunFailed) as failed:
        await run_agent(create_agent(instructions="", model=model), "Hi")
    return str(failed.value)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("", "The server has no /chat/completions under {}. Most servers need /v1 at its end."),
        ("/s3cret", "The server has no /chat/completions under {}. Check its path."),
        ("/page/", "The server has no /chat/completions under {}. Check its path."),
        ("/v1/chat/completions", "Remove /chat/completions from the end of {}."),
        ("/moved", "Redirects are not followed. Set {} to where this one leads."),
        ("/v1", "Check the model's name, and that {} names the server that has it."),
    ],
)
async def test_the_base_url_of_a_model(origin, monkeypatch, path, advice):
    monkeypatch.setenv("OPENAI_BASE_URL", origin + path)

    by_variable = await failure_of("openai:m")
    by_argument = await failure_of(OpenAIAdapter("m", base_url=origin + path))

    assert by_variable.endswith(advice.format("OPENAI_BASE_URL"))
    assert by_argument.endswith(advice.format("base_url"))
    assert "s3cret" not in by_variable


async def test_a_host_that_is_no_workspace(origin, monkeypatch):
    monkeypatch.setenv("DATABRICKS_HOST", origin)
    monkeypatch.setenv("DATABRICKS_TOKEN", "a-token")

    assert "Check DATABRICKS_HOST" in await failure_of("my-endpoint")


@pytest.mark.parametrize("path", ["/api", "/v1/v1", "/v1/chat/completions"])
async def test_the_base_url_of_this_app(serve, path):
    app = await serve(agent())

    async with AsyncOpenAI(base_url=f"{app.url}{path}", api_key="unused") as client:
        with pytest.raises(NotFoundError, match=r"The base URL is this app.*s origin and /v1"):
            await client.responses.create(model="agent", input="Hi")
