"""Mistakes in a definition that would otherwise pass in silence."""

from functools import wraps

import pytest

from appkit import (
    Agents,
    Approval,
    ConfigError,
    Hooks,
    OpenAIAdapter,
    Server,
    create_agent,
    load_agent,
    run_agent,
    tool,
)
from appkit.testing import ScriptedModel, call
from tests.support.projects import write


async def screen(self, ctx, text):
    return text.upper()


async def asks_without_yielding(self, ctx, request, call):
    return call(request)


async def has_no_ctx(self, text):
    return text


@pytest.mark.parametrize(
    ("name", "method", "said"),
    [
        ("on_mesage", screen, "Mine.on_mesage is no hook, so it would never run"),
        ("onMessage", screen, "Mine.onMessage is no hook"),
        ("arround_tool", screen, "Mine.arround_tool is no hook"),
        ("before_tool", screen, "Available: around_model, around_tool, on_end, on_message."),
        ("on_end", lambda self, ctx, outcome: None, "`async def on_end(self, ctx, outcome)`"),
        ("on_message", has_no_ctx, "`async def on_message(self, ctx, text)`"),
        ("around_model", asks_without_yielding, "and must use `yield`"),
    ],
)
@pytest.mark.parametrize(
    "owner", [Agents, lambda hooks: create_agent(instructions="", hooks=hooks)]
)
def test_a_hook_that_could_not_run_is_refused(owner, name, method, said):
    with pytest.raises(ConfigError) as refused:
        owner(hooks=[type("Mine", (Hooks,), {name: method})()])

    assert said in str(refused.value)


async def test_hooks_may_have_helpers_and_decorators():
    class Mine(Hooks):
        on_call = ("ann",)
        on_message = wraps(screen)(lambda *args: screen(*args))

        def message(self): ...

        def _on_match(self): ...

    model = ScriptedModel("OK")
    await run_agent(create_agent(instructions="", model=model, hooks=[Mine()]), "hi")

    assert model.requests[0].messages[0].content == "HI"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("groups:finance", "Write a group as group:NAME"),
        ("Group : finance", "Write a group as group:NAME"),
        ("user:ann", "a user with no prefix"),
        ("*", "no wildcards"),
        ("*@example.com", "no wildcards"),
        ("@example.com", "no wildcards"),
        ("ann@example.com; bob@example.com", "an item of its own"),
        ("ann@example.com bob@example.com", "an item of its own"),
        pytest.param("a@b.c" * 50_000 + " group:hr", "an item of its own", id="long"),
        ("group:hr, group:finance", "an item of its own"),
        ("“group:finance”", "Remove the quotation marks"),
        (4711, "in quotes"),
    ],
)
def test_a_name_that_could_match_nobody_is_refused(name, advice):
    with pytest.raises(ConfigError, match=advice):
        Approval(by=[name])


def test_names_that_only_look_odd_are_taken():
    names = "group:sales, emea", "group:all @ hq", "o'neil@example.com", "auth0|7", "urn:user:7"

    assert Approval(by=names).by == names


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("---\nephemral: true\n---\nHi", "agent.md:2: unknown key 'ephemral'. Did you mean"),
        ("---\ngenerationParams:\n  top_p: 1\n  allow: [ann]\n---\nHi", "at the start of the line"),
        ("---\nallow: [4711]\n---\nHi", "agent.md:2: allow: 4711 is no user id"),
        ("allow: [ann]\n---\nHi", "'allow' and the other settings would be read as instructions"),
        ("—\nmaxSteps: 3\nallow: [ann]\n—\nHi", "'allow' and the other settings"),
        ("# Payroll\n\n---\nephemeral: true\n---\nHi", "'ephemeral' and the other settings"),
    ],
)
def test_a_guard_in_markdown_is_never_ignored(tmp_path, text, said):
    write(tmp_path, {"payroll/agent.md": text})

    with pytest.raises(ConfigError, match=said):
        load_agent(tmp_path / "payroll")


@tool(effect="destructive")
def drop(table: str):
    raise AssertionError("It ran.")


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        (lambda: create_agent(instructions="", tools=drop), r"write tools=\[drop\]"),
        (lambda: create_agent(instructions="", model=OpenAIAdapter), "not its class"),
        (lambda: Approval(when=lambda order, euros: euros > 100), "gets as one dict"),
        (lambda: Server(allowed_origins=["*"]), "not an origin"),
    ],
)
def test_an_option_of_the_wrong_form_is_refused_where_it_is_written(mistake, said):
    with pytest.raises(ConfigError, match=said):
        mistake()


@pytest.mark.parametrize("held", [lambda it: it, lambda it: {"total": it}, lambda it: [[it]]])
async def test_a_result_that_was_not_awaited_is_an_error_and_no_data(held):
    async def fetch_total():
        return 5

    @tool
    async def total():
        return held(fetch_total())

    model = ScriptedModel(call("total"), "Sorry.")
    result = await run_agent(create_agent(instructions="", model=model, tools=[total]), "Total?")

    assert result.tool_calls[0].is_error
    assert "fetch_total() that has no `await`" in result.tool_calls[0].output
