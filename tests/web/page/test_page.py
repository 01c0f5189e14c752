"""The chat page in Chromium: what it shows, and what it leaves alone."""

import asyncio
import base64
import io
import re
from dataclasses import dataclass

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from PIL import Image
from playwright.async_api import expect

from appkit import (
    Documents,
    Finish,
    Memory,
    MemoryThreadStore,
    Message,
    ModelError,
    Server,
    Thread,
    ToolContext,
    ToolError,
    Usage,
    create_agent,
    create_app,
    tool,
)
from appkit.core.events import Text, Thinking
from appkit.core.history import OUTCOME_UNKNOWN
from appkit.core.messages import Outcome, ToolCall, now
from appkit.testing import ScriptedModel, call, serving
from tests.support import browser
from tests.support.browser import Piped, button, come_back, message_box, press, say, thread_links
from tests.support.projects import write

page = browser.page

BIG = 9007199254740993  # which JavaScript would round
DENIAL = "Tool execution denied by user approval gate"


def png():
    Image.new("RGB", (40, 30), "teal").save(data := io.BytesIO(), "png")
    return data.getvalue()


@tool(effect="read")
async def query(sql: str) -> dict:
    """Run SQL."""
    if "nothing" in sql:
        raise ToolError("No such table.")
    rows = [{"city": "<b>Oslo</b>", "2024": BIG}, {"city": None, "2024": 2}]
    return {"columns": ["city", "2024"], "data": rows}


@tool(effect="read")
async def look_up(ctx: ToolContext) -> Documents:
    """Search the handbook."""
    ctx.attach("chart.png", png())
    ctx.attach("notes.txt", "Noted")
    return Documents([{"text": "Yes.", "title": "Handbook", "url": "http://127.0.0.1:1/book"}])


async def downloaded(page, control):
    async with page.expect_download() as download:
        await control.click()
    return (await (await download.value).path()).read_bytes().decode()


async def test_an_answer_shows_its_steps_tables_files_and_sources(page, serve):
    table = "|Name|Sum|\n|-|-:|\n|=evil()|$1,200|\n|a<br>b|-5|\n|c|30|"
    model = ScriptedModel(
        [Thinking("Hm."), call("query", sql="SELECT 1"), call("query", sql="SELECT nothing")],
        call("agent-helper", input="Check it"),
        call("look_up"),
        "It is *right*.",
        [f"2*3*4 is $a*b$ [1]\n\n1969. Moon\n\n{table}", Finish(usage=Usage(1200, 34))],
    )
    helper = create_agent(instructions="", tools=[look_up])
    agent = create_agent(instructions="", tools=[query], agents={"helper": helper})
    await page.goto(str((await serve(agent, model=model)).url))
    await say(page, "Which city?")
    await expect(page.locator("footer")).to_have_text("agent · 1,200 tokens in, 34 out")

    await page.reload()

    await expect(page).to_have_title("Which city? · Agents")
    await expect(page.locator(".turn .state")).to_have_text(["2 rows", "Failed", "Done"])
    await expect(page.locator("app-markdown p")).to_have_text("2*3*4 is a*b [1]")
    await expect(page.locator("math mo")).to_have_text("*")
    mark = page.get_by_text("1969.", exact=True)
    assert (await mark.bounding_box())["x"] >= (await page.locator(".answer").bounding_box())["x"]
    for link in (page.locator(".citation a"), page.get_by_role("link", name="Handbook")):
        await expect(link).to_have_attribute("href", "http://127.0.0.1:1/book")
    await expect(page.get_by_alt_text("chart.png")).to_have_js_property("naturalWidth", 40)
    assert await downloaded(page, page.get_by_role("button", name="notes.txt")) == "Noted"

    await button(page, "Sum").click()
    await expect(page.locator("td:last-child")).to_have_text(["-5", "30", "$1,200"])
    csv = '\ufeffName,Sum\r\n"a\nb",-5\r\nc,30\r\n\'=evil(),"$1,200"\r\n'
    assert await downloaded(page, button(page, "CSV")) == csv

    for summary in ("Reasoning", "2 rows", "Failed", "Check it"):
        await page.get_by_text(summary, exact=True).click()
    cards = page.locator(".answer > app-fold")
    await expect(cards.nth(0)).to_contain_text("Hm.")
    await expect(cards.nth(1).locator("td")).to_have_text(["<b>Oslo</b>", str(BIG), "null", "2"])
    assert str(BIG) in await downloaded(page, button(page, "CSV of all rows"))
    await expect(cards.nth(2)).to_contain_text("No such table.")
    await expect(cards.nth(3).locator(".steps .name, em")).to_have_text(["look_up", "right"])

    await button(page, "Bad answer").click()
    await page.get_by_label("Comment").fill("Too short")
    await button(page, "Send comment").click()
    await expect(page.get_by_text("Your comment: Too short")).to_be_visible()
    await page.reload()
    await expect(button(page, "Bad answer")).to_have_attribute("aria-pressed", "true")


@pytest.mark.page
async def test_a_long_table_is_a_table_in_its_own_order_and_all_of_it_can_be_saved(page, serve):
    @tool(effect="read")
    async def orders() -> list:
        return [{"name": f"order {n} " + "x" * 80, "2024": n} for n in range(900)]

    model = ScriptedModel(call("orders"), "There.")
    client = await serve(create_agent(instructions="", tools=[orders]), model=model)
    await page.goto(str(client.url))
    await say(page, "List them")

    await page.get_by_text(re.compile(r"^\d+ rows shown$")).click()

    await expect(page.locator("th")).to_have_text(["name", "2024"])
    await expect(page.locator("tbody tr")).to_have_count(100)
    await button(page, "Show all").click()
    await expect(page.locator("tbody tr").nth(300)).to_contain_text("order 300")
    whole = await downloaded(page, page.get_by_role("button", name=".csv"))
    assert len(whole.splitlines()) == 901


async def test_every_way_of_stopping_short_says_what_is_known(page, serve, tmp_path):
    never = asyncio.Event()

    @tool(effect="read")
    async def slow() -> str:
        await never.wait()

    @tool
    async def quote() -> str:
        return f"{DENIAL} is what it would say."

    skill = "---\nname: ode\ndescription: A poem\n---\nRhyme."
    write(tmp_path, {"server/agents/skills/ode/SKILL.md": skill})
    model = ScriptedModel(
        ["Stopped", call("quote"), call("slow")],
        ["Overtaken", never],
        ["Broken", ModelError("The endpoint is down.")],
        "",
    )
    agent = create_agent(instructions="", tools=[slow, quote], skills=["ode"])
    client = await serve(agent, model=model, thread_store=(store := MemoryThreadStore()))
    await page.goto(str(client.url))
    states = page.locator(".turn .state")

    await message_box(page).fill("/sonnet One")
    await expect(page.locator(".hint")).to_contain_text("no skill /sonnet")
    await button(page, "Send").dblclick(delay=150)
    await expect(states).to_have_text(["Done", "In progress"])
    await expect(thread_links(page)).to_contain_text("Running")
    await press(page, "Stop")
    await expect(states).to_have_text(["Done", "Cancelled"])
    await say(page, "Two")
    await expect(page.locator("app-markdown").last).to_have_text("Overtaken")
    await say(page, "/ode Three")
    await expect(page.locator(".failure")).to_contain_text("The endpoint is down.")
    await button(page, "Try again").click()

    notices = ["You stopped", "interrupted", "The endpoint is down.", "without an answer"]
    await expect(page.locator(".turn .notice")).to_contain_text(notices)
    await expect(page.locator(".failure")).to_have_count(0)
    await expect(page.locator(".question .skill")).to_have_text(["/ode", "/ode"])
    assert "Rhyme." in model.requests[-1].system

    unknown = {"tool_call_id": "a", "is_error": True, "disposition": "unknown"}
    crashed = [
        Message("user", "Pay"),
        Message("assistant", "", tool_calls=(ToolCall("a", "pay", {}), ToolCall("b", "pay", {}))),
        Message("tool", OUTCOME_UNKNOWN, **unknown),
    ]
    await store.create(Thread("crashed", "local", "Pay", now(), now(), crashed))
    await page.goto(f"{client.url}/#crashed")
    await expect(states).to_have_text(["Outcome unknown"] * 2)
    await expect(page.locator(".turn .notice")).to_contain_text(["may or may not", "No end"])
    await expect(button(page, "Try again")).to_be_visible()


async def test_text_stays_text_and_nothing_is_fetched_from_elsewhere(page, serve):
    fetched = []

    async def elsewhere(request):
        fetched.append(request.path)
        return web.Response()

    async with RawTestServer(elsewhere) as other:
        image = str(other.make_url("/image.png"))
        html = "<img src=x onerror=document.title=1><script>document.title=1</script>"
        answer = f"{html} ![chart]({image}) [run](javascript:alert(1))"
        model = ScriptedModel(call(html, **{html: html}), answer, "> " * 30 + html)
        await page.goto(str((await serve(create_agent(instructions=""), model=model)).url))

        await say(page, html)
        await page.get_by_text("Failed").click()
        await expect(page.locator("app-markdown")).to_contain_text(html)
        await say(page, "Again")

        await expect(page.locator("app-markdown .plain:visible")).to_have_text("> " * 30 + html)
        await expect(page.locator("main a")).to_have_text(["chart"])
        await expect(page.locator(":is(main, .threads) :is(img, script)")).to_have_count(0)
        # The policy would hold even if the page's own code did not.
        load = "src => new Promise(onerror => Object.assign(new Image(), {onerror, src}))"
        async with page.expect_console_message(lambda entry: "Policy" in entry.text):
            await page.evaluate(load, image)
        assert "img-src" in page.faults.pop()
    assert fetched == []


async def test_a_growing_answer_leaves_alone_what_has_not_changed(page, serve):
    model, sent = Piped(), []
    client = await serve(create_agent(instructions=""), model=model)
    page.on("request", lambda r: r.url.endswith("markdown") and sent.append(len(r.post_data)))
    await page.goto(str(client.url))
    await say(page, "Write")
    answer, scroller = page.locator("app-markdown"), page.locator(".scroller")

    async def add(piece):
        async with page.expect_response("**/markdown"):
            model.give(Text(piece))

    await add("".join(f"Paragraph {n} 😀\r\n\r\n" for n in range(200)))
    for piece in ["1. a\n\n2", ". b\n\n|c|d", "|\n|-|", "-|\n|e|f|\n\n$$\n- x", "\n$$\n\n`", "``"]:
        await add(piece)
    assert max(sent[1:]) < 100
    await add(f"\n{'wide ' * 50}")
    await expect(answer.locator("pre")).to_contain_text("wide")
    await expect(answer.locator("pre")).to_be_in_viewport()
    await answer.locator("pre").evaluate(
        """pre => {
            pre.scrollLeft = 90;
            getSelection().setBaseAndExtent(pre.firstChild, 0, pre.firstChild, 4);
        }"""
    )
    await scroller.evaluate("e => e.scrollBy(0, -5)")
    top = await scroller.evaluate(
        "e => new Promise(r => requestAnimationFrame(() => r(e.scrollTop)))"
    )

    await add("\nmore\nlines\n```\nEnd")
    model.give(Finish())

    await expect(answer.locator("div > p").last).to_have_text("End")
    assert await answer.locator("pre").evaluate("e => e.scrollLeft") == 90
    assert await page.evaluate("String(getSelection())") == "wide"
    assert await scroller.evaluate("e => e.scrollTop") == top
    await button(page, "Go to the latest message").click()
    await expect(page.locator("footer")).to_be_in_viewport()
    streamed = await answer.inner_html()
    await page.reload()
    await expect(answer.locator("div > p").last).to_have_text("End")
    assert await answer.inner_html() == streamed


@pytest.mark.page
async def test_threads_are_listed_searched_renamed_and_deleted_and_keep_their_drafts(page, serve):
    store = MemoryThreadStore()

    async def create(number, turns=1):
        messages = []
        for i in range(turns):
            ended = Outcome(f"resp_{i}", "agent", "completed")
            messages += Message("user", f"Q{i}"), Message("assistant", f"**A{i}**", outcome=ended)
        at = f"2020-01-01T00:00:00.{number:03}Z"
        await store.create(Thread(f"t{number}", "local", f"Thread {number}", at, at, messages))

    for number in range(55):
        await create(number, turns=1 if number else 250)
    client = await serve(create_agent(instructions=""), model=ScriptedModel(), thread_store=store)
    await page.goto(f"{client.url}/#gone")
    await expect(page.get_by_role("alert")).to_contain_text("has been deleted")
    links = thread_links(page)

    await page.goto(f"{client.url}/#t0")
    await expect(page.locator("app-markdown strong")).to_have_count(250)
    await expect(page.get_by_text("A249")).to_be_in_viewport()
    await message_box(page).fill("A draft")
    await button(page, "Rename thread").click()
    await page.keyboard.type("Très long\n")
    await expect(page.get_by_role("heading", level=1)).to_have_text("Très long")
    await links.get_by_text("Thread 54").click()
    await expect(message_box(page)).to_have_value("")

    for number in range(55, 130):
        await create(number)
    await come_back(page)
    await expect(links.get_by_text("Thread 129")).to_be_visible()
    await button(page, "Show more").click()
    await expect(links).to_have_text([f"Thread {n}" for n in range(129, 29, -1)])

    await page.reload()
    await page.get_by_label("Search threads").fill("LONG tres")
    await expect(links).to_have_text(["Très long"])
    await links.click()
    await expect(message_box(page)).to_have_value("A draft")
    await button(page, "Delete thread").click()
    await button(page, "Delete").click()
    await expect(page.get_by_text("No title matches.")).to_be_visible()
    await expect(page.get_by_role("heading", name="What can I help with?")).to_be_visible()
    assert await store.get("t0", "local") is None


async def test_files_are_attached_by_button_paste_and_drop_under_an_api_key(page, serve):
    model = ScriptedModel(ModelError("Down."), "Seen.")
    settings = {"production": True, "api_key": "right"}
    client = await serve(create_agent(instructions=""), model=model, settings=settings)
    transfer = """([type, name, data]) => {
        const carrier = new DataTransfer();
        carrier.items.add(new File([Uint8Array.fromBase64(data)], name));
        const options = {bubbles: true, cancelable: true};
        document.getElementById("message").dispatchEvent(type === "paste"
            ? new ClipboardEvent(type, {...options, clipboardData: carrier})
            : new DragEvent(type, {...options, dataTransfer: carrier}));
    }"""
    async with browser.Relay(client.url.port) as relay:
        await page.goto(relay.url)
        await page.get_by_label("API key", exact=True).press_sequentially("wrong\n")
        await expect(page.get_by_text("That key was not accepted.")).to_be_visible()
        await page.keyboard.press("Escape")
        await page.keyboard.type("right\n")
        await expect(message_box(page)).to_be_focused()

        uploads = relay.hold("POST /api/agents/files")
        async with page.expect_file_chooser() as chooser:
            await button(page, "Attach files").click()
        await (await chooser.value).set_files({"name": "a.csv", "mimeType": "", "buffer": b"x,y"})
        await page.evaluate(transfer, ["paste", "b.png", base64.b64encode(png()).decode()])
        await page.evaluate(transfer, ["drop", "c.pdf", "bm8="])
        await expect(page.get_by_role("progressbar")).to_have_count(3)
        await expect(button(page, "Send")).to_be_disabled()
        uploads.set()
        await expect(page.get_by_role("alert")).to_contain_text("not a PDF")
        await button(page, "Remove c.pdf").click()
        await press(page, "Send")
        await button(page, "Try again").click()

        await expect(page.locator("app-markdown")).to_have_text("Seen.")
        assert [file.name for file in model.requests[1].messages[-1].files][-1] == "b.png"
        await expect(page.get_by_alt_text("b.png").last).to_have_js_property("naturalWidth", 40)
        assert await downloaded(page, page.get_by_role("button", name="a.csv").last) == "x,y"


async def test_agents_are_described_and_an_ephemeral_one_is_no_conversation(page, serve):
    @dataclass
    class Invoice:
        vendor: str
        cents: int

    clerk = create_agent(instructions="", description="Files things", default=True)
    client = await serve(
        {"clerk": clerk},
        model={"reader": ScriptedModel(call("final_answer", vendor="Acme", cents=BIG))},
    )
    await page.goto(str(client.url))
    await expect(page.get_by_text("Files things")).to_be_visible()

    reader = create_agent(instructions="", description="Reads", ephemeral=True, output=Invoice)
    await client.app.agents.register("reader", reader)
    await come_back(page)
    await button(page, "reader Reads").click()
    await say(page, "An invoice")

    await expect(page.locator(".typed :is(dt, dd)")).to_have_text(
        ["vendor", "Acme", "cents", str(BIG)]
    )
    await expect(page.locator("app-markdown")).to_have_count(0)
    await expect(page.locator(".turn")).to_contain_text("Not saved.")
    await expect(page.locator(".hint")).to_contain_text("each message stands alone")
    await expect(thread_links(page)).to_have_count(0)


@pytest.mark.page
async def test_memories_and_usage_are_the_user_s_own_and_the_audit_is_for_admins(page, serve):
    spent = ["Noted.", Finish(usage=Usage(1500, 20))]
    model = ScriptedModel(call("memory.remember", text="Likes tea"), spent, spent)
    agent = create_agent(instructions="", tools=lambda plugins: plugins.memory.toolkit())
    client = await serve(agent, model=model, plugins=[Memory()], admins=["root"])
    await (await client.chat("Remember")).finish(approve=True)
    await client.as_user("root").ask("Hello")
    await page.goto(f"{client.url}/#/memories")

    await button(page, "Forget: Likes tea").click()
    await button(page, "Forget").click()
    await expect(page.get_by_text("remember nothing")).to_be_visible()
    assert await client.request("GET", "memories") == {"memories": []}
    await page.get_by_role("link", name="Usage").click()
    await expect(page.locator(".totals dd")).to_have_text(["1", "1,500", "20"])
    await expect(page.get_by_role("link", name="Audit")).to_have_count(0)
    await button(page, "New chat").click()
    await message_box(page).fill("A private draft")

    await page.set_extra_http_headers({"X-Forwarded-User": "root"})
    await come_back(page)

    await expect(thread_links(page)).to_have_text(["Hello"])
    await expect(message_box(page)).to_have_value("")
    await page.get_by_role("link", name="Usage").click()
    await expect(page.locator(".totals dd")).to_have_text(["2", "3,000", "40"])
    await expect(page.locator(".bars div").last).to_have_attribute(
        "title", re.compile("3,040 tokens")
    )
    await page.get_by_role("link", name="Audit").click()
    await expect(page.locator("main .state")).to_have_text(["Done", "Approved"])
    await page.get_by_text("Approved").click()
    await expect(page.locator(".fields").first).to_contain_text("decidedBylocal")
    await expect(page.locator("main")).not_to_contain_text("Likes tea")


@pytest.mark.page
async def test_the_audit_loads_large_entries_a_few_at_a_time_and_shows_them_whole(page, serve):
    @tool(effect="write")
    async def publish(text: str) -> str:
        return "Published."

    calls = [call("publish", text=f"{'word ' * 380_000}end {n}") for n in range(3)]
    agent = create_agent(instructions="", model=ScriptedModel(*calls, "Done."), tools=[publish])
    client = await serve(agent, admins=["local"])
    await client.ask("Go", approve=True)
    await page.goto(f"{client.url}/#/audit")

    for shown in 2, 4:
        await expect(page.locator("main .state")).to_have_count(shown)
        await button(page, "Show more").click()
    await expect(page.locator("main .state")).to_have_count(6)
    await page.locator("main .state").first.click()

    assert await page.locator(".fields dd").first.text_content() == f"{'word ' * 380_000}end 2"


async def test_without_agents_it_says_so_and_an_own_client_finds_its_config(page, tmp_path):
    async with serving(create_app([Server()], root=tmp_path)) as client:
        await page.goto(str(client.url))
        await expect(page.get_by_role("alert")).to_contain_text("Add Agents()")

    script = "<script>document.title = Object.keys(window.__appkit__)</script>"
    write(tmp_path, {"client/dist/index.html": f"<!doctype html>{script}"})
    async with serving(create_app([Server()], root=tmp_path)) as client:
        await page.goto(f"{client.url}/some/route")
        await expect(page).to_have_title("appName,queries,endpoints,plugins")
