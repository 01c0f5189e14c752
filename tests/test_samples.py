"""The samples that `make serve` offers, with a script in place of the model."""

import shutil

import pytest
from playwright.async_api import expect

from tests.standin.models import calls, says
from tests.support.browser import chromium_page, say
from tests.support.machine import REPOSITORY
from tests.support.processes import cli, server_process

MODEL = "--model", "databricks-claude-sonnet-4-6"


@pytest.fixture
def samples(workspace, tmp_path):
    shutil.copytree(REPOSITORY / "server", tmp_path / "server")
    return tmp_path


async def test_check_lists_them():
    status, report, _ = await cli("check", "--root", REPOSITORY, *MODEL, cwd=".")

    assert status == 0
    assert "assistant (default)" in report and "refund (needs approval)" in report


async def test_the_analyst_gives_a_table_and_a_chart(samples, models):
    models.will(calls(("sales", {"by": "region"})), says("The South."))

    async with server_process(samples, *MODEL) as server:
        chat = await server.client.ask("Show sales by region.", agent="analyst")
        files = {file.name: await file.read() for file in chat.files}

    assert files["sales-by-region.png"].startswith(b"\x89PNG")
    assert files["sales.csv"].decode("utf-8-sig").split() == [
        "region,euros",
        "North,101570",
        "South,143210",
        "West,69650",
    ]


async def test_the_page_shows_both_with_no_card_opened(samples, models):
    models.will(calls(("sales", {"by": "region"})), says("The South."))

    async with server_process(samples, *MODEL) as server, chromium_page() as page:
        await page.goto(server.url)
        await page.get_by_role("button", name="analyst").click()
        await say(page, "Show sales by region.")

        await expect(page.get_by_role("img", name="sales-by-region.png")).to_be_visible()
        await expect(page.get_by_role("row", name="South 143210")).to_be_visible()


async def test_a_refund_waits_for_approval_across_a_crash(samples, models):
    models.will(calls(("refund", {"order": 1042, "euros": 20})), says("Done."))

    async with server_process(samples, *MODEL) as server:
        chat = await server.client.chat("Refund 20 euros on order 1042.", agent="support")
        pending = await chat.until("appkit.approval_pending")
    async with server_process(samples, *MODEL, "--port", str(server.client.url.port)):
        await chat.decide(pending, True)
        await chat.finish()

    assert [call.output for call in chat.tool_calls] == ["Refunded 20.00 euros on order 1042."]
    assert chat.text == "Done."
