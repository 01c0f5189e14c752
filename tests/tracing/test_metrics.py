"""GET /metrics"""

import asyncio

from prometheus_client.parser import text_string_to_metric_families

from appkit import ApprovalPolicy, create_agent, tool
from appkit.core.messages import Usage
from appkit.core.model import Finish
from appkit.errors import ModelError
from appkit.testing import ScriptedModel, call


@tool(effect="write")
async def save() -> str:
    """Saves."""
    return "saved"


def agent(*replies):
    return create_agent(instructions=".", model=ScriptedModel(*replies), tools=[save])


async def scrape(http, client):
    """Each value by its name and its labels' values, in the order of the labels' names."""
    response = await http.get(client.url / "metrics")
    assert response.content_type == "text/plain"
    return {
        (
            sample.name.removeprefix("appkit_"),
            *(v for _, v in sorted(sample.labels.items())),
        ): sample.value
        for family in text_string_to_metric_families(await response.text())
        for sample in family.samples
    }


async def test_it_counts_endings_tokens_tool_calls_and_approvals(serve, http):
    answer = ["Do", "ne.", Finish(usage=Usage(7, 2))]
    client = await serve(
        agent([call("save"), call("missing")], answer, call("save"), ModelError("Down."))
    )
    await client.ask("Save", approve=True)
    await client.ask("Save again")

    values = await scrape(http, client)

    assert {
        key: value for key, value in values.items() if key[0].endswith(("_total", "_count"))
    } == {
        ("runs_total", "agent", "", "completed"): 1,
        ("runs_total", "agent", "", "failed"): 1,
        ("tokens_total", "agent", "input"): 7,
        ("tokens_total", "agent", "output"): 2,
        ("tool_calls_total", "agent", "ok"): 1,
        ("tool_calls_total", "agent", "denied"): 1,
        ("tool_calls_total", "agent", "error"): 1,
        ("approvals_total", "approve"): 1,
        ("approvals_total", "deny"): 1,
        ("time_to_first_token_seconds_count",): 1,
    }


async def test_a_call_whose_approval_expired_is_not_counted_as_ok(serve, http):
    client = await serve(agent(call("save"), "Late."), approval=ApprovalPolicy(timeout_ms=1000))
    async for _ in await client.chat("Save"):
        pass

    values = await scrape(http, client)

    assert [key[2] for key in values if key[0] == "tool_calls_total"] == ["expired"]


async def test_a_run_is_live_until_it_is_cancelled(serve, http):
    client = await serve(agent(["So far", asyncio.Event()]))
    chat = await client.chat("Go")
    await chat.until("response.output_text.delta")
    during = await scrape(http, client)

    await chat.cancel()
    await chat.finish()

    after = await scrape(http, client)
    assert (during["live_runs",], after["live_runs",]) == (1, 0)
    assert during["time_to_first_token_seconds_count",] == 1
    assert after["runs_total", "agent", "cancelled", "incomplete"] == 1


async def test_a_caller_cannot_add_a_series_by_naming_an_unknown_agent(serve, http):
    client = await serve(agent())
    before = await scrape(http, client)

    refused = await http.post(client.url / "chat", json={"message": "Hi", "agent": "nobody"})

    assert refused.status >= 400
    assert await scrape(http, client) == before


async def test_it_needs_the_same_login_as_other_routes(serve, http):
    client = await serve(agent(), settings={"production": True, "api_key": "the-key"})

    without = await http.get(client.url / "metrics")
    with_key = await http.get(client.url / "metrics", headers={"Authorization": "Bearer the-key"})

    assert (without.status, with_key.status) == (401, 200)
