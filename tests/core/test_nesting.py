"""A document that is nested too deep gets a refusal that says so, wherever it comes in."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from appkit import ConfigError, Documents, ToolContext, WorkspaceError, load_agent, run_agent, tool
from appkit.client import ApiError, Client
from appkit.core.results.sources import MAX_DOCUMENTS, documents_in
from appkit.evals.datasets import Dataset, read_dataset
from appkit.testing import call
from appkit.tracing.tracking import TrackingError, TrackingServer
from appkit.workspace.client import Workspace
from appkit.workspace.statements import RawRowsReply
from tests.support.agents import agent
from tests.support.projects import write

TOO_DEEP = "nested too deep"


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def brackets(depth):
    return "[" * depth + "]" * depth


def aliases(depth, times):
    lines = (f"- &a{n + 1} [{', '.join([f'*a{n}'] * times)}]" for n in range(depth))
    return "\n".join(["output:\n enum:\n - &a0 []", *(f" {line}" for line in lines)])


@pytest.mark.parametrize(
    "header",
    [
        "output:\n  enum:\n    " + "- " * 100 + "a",
        "output:\n  enum:\n    " + "- " * 3000 + "a",
        "output: &itself\n  type: array\n  items: *itself",
        aliases(100, times=1),
    ],
    ids=["deep", "deeper than the parser goes", "a loop", "aliases"],
)
def test_frontmatter(tmp_path, header):
    write(tmp_path, {"a/agent.md": f"---\n{header}\n---\nHelp."})

    with pytest.raises(ConfigError, match=r"agent\.md:1: the frontmatter is nested over 64 deep"):
        load_agent(tmp_path / "a")


@pytest.mark.parametrize(
    ("header", "problem"),
    [
        (aliases(10, times=9), "aliases expand to over 1000000 characters"),
        (f"model: 0x{'f' * 5000}", "4300 digits"),
        (f"? 0x{'f' * 5000}\n: a", "4300 digits"),
        ('maxTokens: "\\ud800"', "maxTokens: Expected `int`"),
    ],
    ids=["aliases", "a long number", "as a key", "half a character"],
)
def test_frontmatter_that_could_not_be_written_out_again(tmp_path, header, problem):
    write(tmp_path, {"a/agent.md": f"---\n{header}\n---\nHelp."})

    with pytest.raises(ConfigError, match=rf"agent\.md:2: .*{problem}"):
        load_agent(tmp_path / "a")


@pytest.mark.parametrize("path", ["api/agents/chat", "v1/chat/completions", "v1/responses", "mcp"])
async def test_a_request_body(serve, http, path):
    client = await serve(agent())

    reply = await http.post(
        f"{client.url}/{path}",
        data=f'{{"a": {brackets(500_000)}}}',  # Python 3.14 can skip over 100,000 levels
        headers={"Content-Type": "application/json"},
    )

    assert reply.status == 400 and TOO_DEEP in await reply.text()


@pytest.mark.parametrize("depth", [600, 100_000])
def test_a_document_that_a_hook_has_changed_keeps_its_number(depth):
    assert documents_in(f'{{"number": 1, "text": {brackets(depth)}}}', [1]) == [{"number": 1}]


def test_broken_documents_inside_each_other_are_not_all_read():
    text = "".join(f'{{"number": {number}, "a": ' for number in range(5000))

    assert len(documents_in(text, range(5000))) == MAX_DOCUMENTS + 1


@pytest.mark.parametrize("depth", [400, 100_000])
async def test_a_row_of_a_dataset(tmp_path, depth):
    write(tmp_path, {"rows.jsonl": f'{{"inputs": {{}}}}\n{{"inputs": {{"a": {brackets(depth)}}}}}'})

    with pytest.raises(ConfigError, match=rf"rows\.jsonl:2: it is {TOO_DEEP}"):
        await read_dataset(Dataset(file="rows.jsonl"), tmp_path)


async def test_what_a_tool_gives():
    @tool
    def search():
        return Documents([{"text": "a", "more": nested(3000)}])

    @tool
    def table(ctx: ToolContext):
        ctx.attach("rows.csv", [{"cell": nested(3000)}])

    result = await run_agent(agent([call(search), call(table)], "OK", tools=[search, table]), "Go")

    assert [(made.is_error, TOO_DEEP in made.output) for made in result.tool_calls] == [
        (False, True),
        (True, True),
    ]


async def test_the_reply_of_another_service(monkeypatch):
    async def reply(request):
        if request.path.startswith("/.well-known"):
            return web.Response(status=404)
        return web.json_response(text=f'{{"manifest": {brackets(100_000)}}}')

    async with RawTestServer(reply) as server:
        url = str(server.make_url(""))
        monkeypatch.setenv("DATABRICKS_HOST", url)
        monkeypatch.setenv("DATABRICKS_TOKEN", "a-token")
        errors = await asyncio.gather(
            Workspace().request("GET", "/api/2.0/apps"),
            Workspace().request("GET", "/api/2.0/apps", kind=RawRowsReply),
            TrackingServer(Workspace(), url).request("GET", "/api/2.0/mlflow/runs"),
            Client(url).request("GET", "info"),
            return_exceptions=True,
        )

    assert [*map(type, errors)] == [WorkspaceError, WorkspaceError, TrackingError, ApiError]
    assert all(TOO_DEEP in str(error) for error in errors)


@pytest.mark.parametrize(
    "text", ["> " * 900 + "a", "- " * 900 + "a", "*a " * 900 + "b" + "*" * 900]
)
async def test_markdown_is_left_for_the_page_to_show_as_it_is(serve, text):
    client = await serve(agent())

    reply = await client.request("POST", "markdown", json={"texts": [text]})

    assert reply == {"rendered": [None]}
