"""`allow`, with groups from the stand-in workspace."""

import re

import pytest
from aiohttp import web

from appkit.client import ApiError, Client
from appkit.errors import ConfigError
from appkit.testing import ScriptedModel, call
from tests.standin.workspace import WHO, refuse, token_of
from tests.support.agents import agent
from tests.support.chats import outputs
from tests.support.company import asking
from tests.support.projects import write
from tests.support.toolcalls import signed_in

ME = "/api/2.0/preview/scim/v2/Me"


class Directory:
    down = False

    def routes(self):
        parents = "/api/2.0/identity/me/transitive-parent-groups"
        return [web.get(ME, self.me), web.get(parents, self.parents)]

    async def me(self, request):
        if self.down:
            return refuse(403, "PERMISSION_DENIED", "The token lacks iam.current-user:read.")
        groups = [{"display": "Finance"}] if request[WHO] in ("fay", "app") else []
        return web.json_response({"userName": f"{request[WHO]}@example.com", "groups": groups})

    async def parents(self, request):
        if request[WHO] != "pat":
            return web.json_response({})
        if "page_token" not in request.query:
            return web.json_response({"next_page_token": "2"})
        return web.json_response({"transitive_parent_groups": [{"name": "finance"}]})


@pytest.fixture
def services():
    return [Directory()]


@pytest.fixture
async def client(serve, workspace):
    books = agent(*["Profit is up."] * 5, allow=["group:finance", "Cy@Example.com"])
    front = agent(agents={"books": books})
    client = await serve({"front": front, "books": books}, default_agent="front")
    client.front, client.books = front.model, books.model
    return client


@pytest.mark.parametrize("user", ["fay", "pat", "cy"])
async def test_a_group_an_inherited_one_or_an_address_opens_it(client, workspace, user):
    for _ in range(2):
        assert (await signed_in(client, user).ask("Go", agent="books")).text == "Profit is up."

    assert [who for _, path, who in workspace.requests if path == ME] == [user]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/agents/chat", {"message": "Go", "agent": "books"}),
        ("/chat", {"message": "Go", "agent": "books"}),
        ("/responses", {"input": "Go", "model": "books"}),
        ("/responses", {"input": "Go", "model": "books", "stream": True}),
        ("/invocations", {"input": "Go", "model": "books", "store": False}),
    ],
)
async def test_no_route_and_no_header_lets_others_in(client, http, path, body):
    headers = {"X-Forwarded-User": "bob", "X-Forwarded-Access-Token": token_of("bob")}
    headers |= {"X-Forwarded-Groups": "finance", "X-Forwarded-Email": "cy@example.com"}

    reply = await http.post(client.url.with_path(path), json=body, headers=headers)

    assert (reply.status, client.books.requests) == (403, [])
    assert "You may not use the agent 'books'" in await reply.text()


async def test_a_user_cannot_be_a_group_by_name(client):
    with pytest.raises(ApiError, match="HTTP 403"):
        await client.as_user("group:finance", token_of("bob")).ask("Go", agent="books")


async def test_on_databricks_apps_the_proxy_vouches_for_the_address(serve, workspace):
    books = agent("Yes.", allow=["cy@example.com"])
    client = await serve(books, settings={"app_name": "shop"})
    cy = Client(str(client.url), {"X-Forwarded-User": "42", "X-Forwarded-Email": "CY@example.com"})

    assert ((await cy.ask("Go")).text, workspace.requests) == ("Yes.", [])


async def test_listings_leave_it_out(client):
    for user, expected in [("bob", ["front"]), ("fay", ["books", "front"])]:
        listed = await signed_in(client, user).request("GET", "config")
        assert ("books" in str(listed)) is ("books" in expected)
        assert "front" in str(listed)
    assert "books" not in str(await client.request("GET", "info"))
    with pytest.raises(ApiError, match="HTTP 403"):
        await signed_in(client, "bob").request("GET", "tools", params={"agent": "books"})


async def test_nobody_reaches_it_through_an_open_agent(client):
    client.front.replies.extend([call("agent-books", input="Profit?"), "Ok"] * 2)

    refused = await signed_in(client, "bob").ask("Go")
    assert client.books.requests == []
    assert [tool.name for tool in client.front.requests[0].tools] == []
    assert refused.tool_calls[0].is_error

    assert outputs(await signed_in(client, "fay").ask("Go")) == ["Profit is up."]


async def test_if_groups_cannot_be_read_the_answer_is_no_and_says_why(client, services):
    services[0].down = True
    with pytest.raises(ApiError, match=r"HTTP 403: .*groups.*iam.current-user:read"):
        await signed_in(client, "fay").ask("Go", agent="books")
    with pytest.raises(ApiError, match=r"HTTP 403: .*no token of yours"):
        await client.as_user("fay").ask("Go", agent="books")  # the app's own groups do not count

    services[0].down = False
    assert (await signed_in(client, "fay").ask("Go", agent="books")).status == "completed"


async def test_an_open_agent_asks_the_workspace_nothing(serve, workspace):
    client = await serve({"open": agent("Hi"), "books": agent(allow=["group:finance"])})

    await signed_in(client, "bob").ask("Go", agent="open")

    assert workspace.requests == []


@pytest.mark.parametrize("groups", [lambda caller: 1 / 0, lambda caller: "finance"])
async def test_a_look_up_of_your_own_that_fails_refuses(serve, groups):
    client = await serve(agent(allow=["group:finance", "group:f"]), groups=groups)

    with pytest.raises(ApiError, match=r"HTTP 403: .*the app's own look-up failed"):
        await client.ask("Go")


async def test_a_waiting_run_ends_if_its_user_has_lost_the_agent(company, refunds):
    old = await company(call("refund", order=1, euros=500), agent={"allow": ["ann"]})
    chat = await asking(old)
    ann = await company(agent={"allow": ["bob"]}, after=old)

    await ann.as_user("mia").decide(chat.pending, True)

    assert ((await chat.finish()).error, refunds.paid) == (
        "The agent 'agent' no longer allows you.",
        [],
    )


@pytest.mark.parametrize(
    "line",
    ["allow: [ann, 'group:hr']", "allow:\n  - Ann\n  - group:hr", "allow: group:Team Bob, ann"],
)
async def test_frontmatter_has_it_too(serve, tmp_path, line):
    write(tmp_path, {"server/agents/hr/agent.md": f"---\n{line}\n---\nHelp.\n"})
    client = await serve(model=ScriptedModel("Hi"), groups=lambda caller: [])

    assert (await client.as_user("ann").ask("Go")).text == "Hi"
    with pytest.raises(ApiError, match="HTTP 403"):
        await client.as_user("bob").ask("Go")


@pytest.mark.parametrize(
    "line", ["allow:", "allow: [{group: hr}]", "alow: [ann]", "Allowed: [ann]"]
)
async def test_an_unclear_allow_does_not_leave_the_agent_open(serve, tmp_path, line):
    write(tmp_path, {"server/agents/hr/agent.md": f"---\n{line}\n---\nHelp.\n"})

    with pytest.raises(ConfigError, match="allow"):
        await serve(model=ScriptedModel())


@pytest.mark.parametrize(
    ("user", "counted"),
    [("ann", {"hr": "1.0", "": "1.0"}), ("bob", {"": "2.0"}), ("root", {"hr": "1.0", "it": "1.0"})],
)
async def test_metrics_name_only_the_agents_that_the_reader_may_use(serve, http, user, counted):
    agents = {"hr": agent("Hi", allow=["ann"]), "it": agent("Hi", allow=["cy"])}
    client = await serve(agents, admins=["root"])
    await client.as_user("ann").ask("Hi", agent="hr")
    await client.as_user("cy").ask("Hi", agent="it")

    reply = await http.get(f"{client.app.url}/metrics", headers={"X-Forwarded-User": user})

    text = await reply.text()
    assert dict(re.findall(r'appkit_runs_total\{agent="(\w*)".*\} (.*)', text)) == counted
    assert {*re.findall(r'agent="(\w*)"', text)} == {*counted}
