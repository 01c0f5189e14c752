"""What a script or a test is told of its mistakes, and of files that the model could not read."""

from pathlib import Path

import pytest

from appkit import (
    ConfigError,
    Hooks,
    Memory,
    Refused,
    RunFailed,
    create_agent,
    run_agent,
    run_batch,
    tool,
)
from appkit.testing import ScriptedModel, call, serving
from tests.support.chats import PENDING

FROM_EXCEL = "cities.csv", "city\r\nZürich\r\n".encode("windows-1252")


def agent(*replies, **options):
    return create_agent(instructions="", model=ScriptedModel(*replies), **options)


@tool(effect="destructive")
def drop() -> str:
    return "Dropped."


async def test_a_script_hears_of_a_file_that_the_model_could_not_read(logs):
    alone = await run_agent(agent("OK"), "Read it.", files=[FROM_EXCEL])
    rows = await run_batch(agent("OK", "OK"), ["Hi", {"messages": "Hi", "files": [FROM_EXCEL]}])

    [notice] = alone.notices
    assert "'cities.csv' is not saved as UTF-8" in notice
    assert [row.notices for row in rows] == [[], [notice]]
    warnings = [entry["event"] for entry in logs if entry["log_level"] == "warning"]
    assert warnings == [notice, "1 of 2 rows have `notices`. Read those."]


@pytest.mark.parametrize("answer", ["deny", "no", {"table": "scratch"}])
async def test_only_a_yes_approves(answer):
    async with serving(agent(call(drop), "Left.", tools=[drop])) as client:
        chat = await client.chat("Drop it.")
        pending = await chat.until(PENDING)

        with pytest.raises(ConfigError, match="approve must be True or False"):
            await chat.decide(pending, answer)
        assert await chat.decide(pending, False)


@pytest.mark.parametrize(("answer", "disposition"), [(False, "denied"), (True, "ok")])
async def test_an_async_function_may_decide(answer, disposition):
    async def ask_someone(pending):
        return answer

    async with serving(agent(call(drop), "OK", tools=[drop])) as client:
        chat = await client.ask("Drop it.", approve=ask_someone)

    assert chat.tool_calls[0].disposition == disposition


async def forgets_to_return(self, ctx, name, args, call):
    await call(args)


async def forgets_to_await(self, ctx, name, args, call):
    return call(args)


async def forgets_to_raise(self, ctx, name, args, call):
    return Refused()


@pytest.mark.parametrize(
    ("around_tool", "disposition", "said"),
    [
        (forgets_to_return, "ok", "withheld. A hook failed: around_tool must return a result"),
        (forgets_to_await, "not_run", "as `await call(args)` is."),
        (forgets_to_raise, "not_run", "This was refused."),
    ],
)
async def test_a_slip_in_a_hook_does_not_pass_for_a_result(around_tool, disposition, said):
    hooks = [type("Mine", (Hooks,), {"around_tool": around_tool})()]

    [made] = (await run_agent(agent(call(drop), "OK", tools=[drop], hooks=hooks), "Go")).tool_calls

    assert (made.is_error, made.disposition) == (True, disposition) and said in made.output


async def test_a_model_under_a_misspelt_id_is_named():
    async with serving(agent(), model={"agnet": ScriptedModel("Hi")}) as client:
        chat = await client.ask("Hi")

    assert chat.error == "The script has no reply for 'agent'. Available: agnet."


async def serve(what, **options):
    async with serving(what, **options):
        pass


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda: run_agent(agent(), "Hi", limits={"max_run_tokens": 9}), "must be Limits"),
        (lambda: run_agent(agent(), "Hi", plugins=Memory()), "plugins must be a list"),
        (lambda: run_batch(agent(), Path("rows.csv")), "takes its rows"),
        (lambda: run_agent(agent({"total": 1}), "Hi"), "For typed output, write call"),
        (lambda: serve(agent(), model="openai:gpt-5"), "model must be an adapter"),
        (lambda: serve("no-such-project"), "There is no folder .*no-such-project"),
    ],
)
async def test_a_wrong_option_is_named(mistake, said):
    with pytest.raises((ConfigError, RunFailed), match=said):
        await mistake()
