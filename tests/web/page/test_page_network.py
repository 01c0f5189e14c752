"""The chat page on a bad network, through a restart, and beside another tab."""

import asyncio

import pytest
from playwright.async_api import expect
from yarl import URL

from appkit import Finish, create_agent
from appkit.core.events import Retrying, Text
from appkit.testing import ScriptedModel
from tests.support import browser
from tests.support.browser import Piped, Relay, button, come_back, message_box, say, thread_links
from tests.support.processes import server_process
from tests.support.projects import write

pytestmark = pytest.mark.page
page = browser.page

CHAT = "POST /api/agents/chat"
DIES_WHILE_PAYING = """
    import asyncio, sys
    from appkit import Agents, Server, create_agent, create_app, tool
    from appkit.testing import ScriptedModel, call

    @tool
    async def pay() -> str:
        print("paying", file=sys.stderr, flush=True)
        await asyncio.Event().wait()

    def reply(request):
        return call("pay") if len(request.messages) == 1 else asyncio.Event()

    agent = create_agent(instructions="", tools=[pay], model=ScriptedModel(reply))
    app = create_app([Server(), Agents(agents={"payer": agent})])
"""


async def titles(client):
    return [thread["title"] for thread in (await client.request("GET", "threads"))["threads"]]


async def test_a_message_arrives_once_whatever_happens_to_its_request(page, serve):
    model = ScriptedModel("One.", "Two.", "Three.")
    client = await serve(create_agent(instructions=""), model=model)
    said = page.locator(".question, app-markdown")
    async with Relay(client.url.port) as relay:
        await page.goto(relay.url)

        slow = relay.hold(CHAT)
        await say(page, "Left behind")
        await button(page, "New chat").click()
        await expect(thread_links(page)).to_have_text("Left behindSending")
        await expect(said).to_have_count(0)
        slow.set()
        await expect(thread_links(page)).to_have_text("Left behind")

        relay.lose_reply(CHAT)
        await say(page, "Unanswered")
        await expect(page.get_by_text("Still trying to send")).to_be_visible()
        relay.mend()
        await expect(said).to_have_text(["Unanswered", "Two."])

        relay.lose_reply(CHAT)
        await say(page, "Reloaded")
        await expect(page.get_by_text("Still trying to send")).to_be_visible()
        address = page.url
        await page.goto("about:blank")
        relay.mend()
        await page.goto(address)

        await expect(said).to_have_text(["Unanswered", "Two.", "Reloaded", "Three."])
        await expect(page.get_by_role("alert")).to_have_count(0)
    assert await titles(client) == ["Unanswered", "Left behind"]
    assert len(model.requests) == 3


async def test_after_long_silence_it_claims_neither_that_a_message_went_nor_that_it_did_not(
    page, serve
):
    client = await serve(create_agent(instructions=""), model=ScriptedModel("Once.", "Asked."))
    async with Relay(client.url.port) as relay:
        await page.clock.install()
        await page.goto(relay.url)
        relay.lose_reply(CHAT)
        await say(page, "Pay")
        await expect(page.get_by_text("Still trying to send")).to_be_visible()

        await page.clock.fast_forward(60_000)

        await expect(page.locator(".unsent")).to_contain_text("may or may not have arrived")
        relay.mend()
        await come_back(page)
        await expect(page.locator(".question, app-markdown")).to_have_text(["Pay", "Once."])
        await expect(page.get_by_role("alert")).to_have_count(0)
        await expect(thread_links(page)).to_have_text(["Pay"])

        await page.route("**/api/agents/chat", lambda route: route.abort())
        await say(page, "Never left")
        await expect(page.get_by_text("Still trying to send")).to_be_visible()
        await page.clock.fast_forward(60_000)
        await expect(page.locator(".unsent")).to_contain_text("may or may not have arrived")
        await page.unroute_all()
        async with page.expect_response("**/api/agents/sent") as asked:
            await come_back(page)
        assert await (await asked.value).json() == {"arrived": False}
        await button(page, "Send again").click()
        await expect(page.locator("app-markdown")).to_have_text(["Once.", "Asked."])
    assert await titles(client) == ["Pay"]


async def test_the_next_user_neither_sees_nor_sends_what_the_last_one_left(page, serve):
    model = ScriptedModel()
    client = await serve(create_agent(instructions=""), model=model)
    await page.goto(str(client.url))
    refuse = {"status": 429, "json": {"error": "Not now."}}
    await page.route("**/api/agents/chat", lambda route: route.fulfill(**refuse))
    await say(page, "My secret")
    await expect(page.get_by_role("alert")).to_contain_text("Not sent.")
    await page.unroute_all()
    # A 204 leaves the old page in place, as a slow network does for a while.
    await page.route(lambda url: URL(url).path == "/", lambda route: route.fulfill(status=204))
    await page.set_extra_http_headers({"X-Forwarded-User": "bo"})

    await button(page, "Send again").click()

    await expect(page.locator("main[aria-busy=true]")).to_be_attached()
    await expect(page.get_by_text("My secret")).to_have_count(0)
    assert not model.requests


async def test_a_cut_connection_resumes_and_so_does_a_run_after_a_restart(page, serve, tmp_path):
    model, agent = Piped(), create_agent(instructions="")
    settings = {"database_url": f"sqlite:///{tmp_path}/threads.db"}
    client = await serve(agent, model=model, settings=settings)
    answer = page.locator("app-markdown")
    async with Relay(client.url.port) as relay:
        await page.goto(relay.url)
        await say(page, "Count")
        model.give(Retrying(1, 2000))
        await expect(page.get_by_text("Retry 1 in 2 s")).to_be_visible()
        model.give(Text("one "))
        await expect(answer).to_have_text("one")

        relay.cut()
        await expect(page.get_by_text("Connection lost. Reconnecting")).to_be_visible()
        model.give(Text("two"))
        relay.mend()
        await expect(answer).to_contain_text("two")

        relay.cut()
        await client.app.agents.supervisor.drain(0)
        afresh = ScriptedModel("*un* deux")
        relay.port = (await serve(agent, model=afresh, settings=settings)).url.port
        rendering = relay.hold("POST /api/agents/markdown")
        relay.mend()

        await expect(answer.get_by_text("*un* deux")).to_be_visible()
        rendering.set()
        for _ in ("live", "stored"):
            await expect(answer).to_have_text("un deux")
            await expect(page.locator(".notice")).to_contain_text(["This answer was cut off"])
            await expect(button(page, "Stop")).to_be_hidden()
            await page.reload()


async def test_a_killed_server_s_write_is_unknown_and_its_run_is_recovered(page, tmp_path):
    write(tmp_path, {"server/server.py": DIES_WHILE_PAYING})
    async with server_process(tmp_path) as first, Relay(URL(first.url).port) as relay:
        await page.goto(relay.url)
        await say(page, "Pay")
        await first.logged("paying")
        await first.kill()
        await expect(page.locator(".turn .state")).to_have_text("No result yet")

        async with server_process(tmp_path) as second:
            relay.port = URL(second.url).port

            await expect(page.locator(".turn .state")).to_have_text("Outcome unknown")
            notices = ["This answer was cut off", "may or may not have taken effect"]
            await expect(page.locator(".turn .notice")).to_contain_text(notices)
            await expect(thread_links(page)).to_have_text("PayRecovered")


async def test_what_failed_to_load_can_be_tried_again_and_a_proxy_s_login_is_named(page, serve):
    client = await serve(create_agent(instructions=""), model=ScriptedModel("Hello."))
    thread_id = (await client.ask("Hi")).thread_id
    refuse = {"status": 429, "json": {"error": "Not now."}}
    await page.route("**/api/agents/threads**", lambda route: route.fulfill(**refuse))
    await page.route("**/api/agents/threads/*", lambda route: route.fulfill(**refuse))
    await page.goto(f"{client.url}/#{thread_id}")
    alerts = page.get_by_role("alert")
    await expect(alerts).to_contain_text(["list is not up to date", "could not be opened. Not now"])

    await page.unroute_all()
    for left in (1, 0):
        await button(page, "Try again").first.click()
        await expect(alerts).to_have_count(left)
    await expect(page.locator("app-markdown")).to_have_text("Hello.")

    login = {"content_type": "text/html", "body": "<h1>Log in</h1>"}
    await page.route("**/api/agents/**", lambda route: route.fulfill(**login))
    await say(page, "Still there?")
    await expect(alerts).to_contain_text(["Not sent. Your session has expired.", "has expired"])
    await page.unroute_all()
    await button(page, "Sign in").click()
    await expect(page.locator(".unsent .question")).to_have_text("Still there?")


async def test_a_tab_follows_what_happens_elsewhere_and_cuts_nothing_off(page, serve):
    poet = Piped()
    agents = {"clerk": create_agent(instructions="", default=True)}
    agents["poet"] = create_agent(instructions="")
    client = await serve(agents, model={"clerk": ScriptedModel("Filed."), "poet": poet})
    await page.goto(str(client.url))
    await say(page, "File it")
    await expect(page.locator("footer")).to_be_visible()
    thread_id = page.url.partition("#")[2]
    other = await browser.another_tab(page)

    await other.get_by_label("Agent", exact=True).select_option("poet")
    await say(other, "Rhyme")
    poet.give(Text("Roses"))

    await expect(page.locator("app-markdown")).to_have_text(["Filed.", "Roses"])
    await expect(page.get_by_label("Agent", exact=True)).to_have_value("poet")
    poet.give(Finish())
    await button(other, "Rename thread").click()
    await other.keyboard.type("Poems\n")
    await expect(page.get_by_role("heading", level=1)).to_have_text("Poems")
    await other.close()

    async with Relay(client.url.port) as relay:
        await page.goto(f"{relay.url}/#{thread_id}")
        await expect(page.locator("footer")).to_have_count(2)
        await message_box(page).fill("Unaware")
        news = relay.hold("GET /api/agents/threads/")
        on_a_phone = await client.chat("More", thread_id=thread_id)
        await on_a_phone.until("appkit.metadata")
        await message_box(page).press("Enter")
        news.set()
        await expect(page.get_by_role("alert")).to_contain_text("would stop an answer")
        poet.give(Finish())
        assert (await asyncio.wait_for(on_a_phone.finish(), 20)).status == "completed"

        await client.request("DELETE", f"threads/{thread_id}")
        await come_back(page)
        await expect(page.locator(".question")).to_have_text(["Unaware"])
        await expect(page.get_by_text("That thread has been deleted")).to_be_visible()
