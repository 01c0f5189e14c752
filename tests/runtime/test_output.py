"""An agent with `output` answers with a valid value, or fails and says why."""

import asyncio
import json
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Literal, TypedDict

import cloudpickle
import jsonschema_rs
import msgspec
import pydantic
import pytest

from appkit import (
    ConfigError,
    ContextTooLong,
    Finish,
    Hooks,
    Refused,
    RequestedCall,
    RunFailed,
    create_agent,
    run_agent,
    tool,
)
from appkit.client import ApiError
from appkit.core.events import Text
from appkit.core.output import output_of
from appkit.testing import ScriptedModel, call
from tests.standin import responses as items
from tests.standin.models import calls
from tests.support.chats import kinds, outputs
from tests.support.families import FAMILIES, stock
from tests.support.projects import write
from tests.support.protocols import AgUi, AiSdk
from tests.support.restarts import shut_down


class Line(pydantic.BaseModel):
    item: str
    euros: Decimal = pydantic.Field(gt=0)


class Invoice(pydantic.BaseModel):
    """A supplier's invoice."""

    due: date
    lines: list[Line]


class Point(msgspec.Struct):
    x: int


class Tree(msgspec.Struct):
    below: "list[Tree]" = []


@dataclass
class Tag:
    name: str


class Count(TypedDict):
    n: int


POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
NAILS = '{"due": "2027-02-01", "lines": [{"item": "nails", "euros": 12345678901234567890.01}]}'


@pytest.fixture
def services(responses):
    return [responses]


def typed(output, *script, **options):
    model = ScriptedModel(*script)
    return create_agent(instructions="Hi.", model=model, output=output, **options)


def answer(arguments):
    return RequestedCall("final_answer", arguments)


@pytest.mark.parametrize(
    ("output", "arguments", "value"),
    [
        (Point, '{"x": "3"}', Point(3)),
        (Tree, '{"below": [{}]}', Tree([Tree()])),
        (Tag, '{"name": "é"}', Tag("é")),
        (Count, '{"n": 0}', {"n": 0}),
        (list[Point], '{"value": [{"x": 1}]}', [Point(1)]),
        (list[Line], '{"value": []}', []),
        (Literal["spam", "ham"], '{"value": "Spam"}', "spam"),
        (bool, '{"value": false}', False),
        (Point | None, '{"value": null}', None),
        (dict[str, int], '{"value": {"a": 1}}', {"a": 1}),
        (POINT, '{"x": 1}', {"x": 1}),
        ({"type": "array", "items": {"$ref": "#/$defs/P"}, "$defs": {"P": POINT}},
         '{"value": [{"x": "1"}]}', [{"x": 1}]),
        (Invoice, NAILS,
         Invoice(due="2027-02-01", lines=[Line(item="nails", euros="12345678901234567890.01")])),
    ],
)  # fmt: skip
async def test_a_right_answer_takes_one_call_and_has_the_users_type(output, arguments, value):
    agent = typed(output, ["Here it is.", answer(arguments)])

    result = await run_agent(agent, "Go")

    assert (result.output, type(result.output), result.tool_calls) == (value, type(value), [])
    assert (result.status, len(agent.model.requests)) == ("completed", 1)
    json.loads(result.text)


@pytest.mark.parametrize(
    ("output", "reply", "text"),
    [
        (Point, '```json\n{"x": 1}\n```', '{"x":1}'),
        (list[int], "[1, 2]", "[1,2]"),
        (Literal["spam", "ham"], "Spam\n", '"spam"'),
        (list[int], '{"value": [1, 2]}', "[1,2]"),
    ],
)
async def test_a_reply_that_is_valid_json_counts(output, reply, text):
    assert (await run_agent(typed(output, reply), "Go")).text == text


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (answer('{"x": "many"}'), "x: Expected `int`, got `str`"),
        (answer('{"x": '), "it is not JSON"),
        (answer('{"point": {"x": 1}}'), "point: there is no such field. Available: x"),
        ([answer('{"x": 1}'), answer('{"x": 2}')], "final_answer was called more than once"),
        ("It is three.", "it is not JSON"),
        ("", "it is not JSON"),
        ("[]", "Expected `object`, got `array`"),
    ],
)
async def test_an_invalid_answer_goes_back_twice_at_most(serve, wrong, reason):
    agent = typed(Point, wrong, wrong, answer('{"x": 3}'), wrong, wrong, wrong)
    client = await serve(agent)

    mended = await client.ask("Go")
    failed = await client.ask("Again", thread_id=mended.thread_id)

    assert (mended.text, mended.tool_calls) == ('{"x":3}', [])
    assert reason in agent.model.requests[1].messages[-1].content
    assert [m.content for m in agent.model.requests[3].messages] == ["Go", '{"x":3}', "Again"]
    assert failed.error.startswith("The model gave no valid answer in 3 tries. What was wrong: ")
    assert reason in failed.error and (failed.text, failed.status) == ("", "failed")
    assert "appkit.output" not in kinds(failed)
    agent.model.assert_done()


async def test_giving_up_in_prose_does_not_hide_the_bad_field(serve):
    client = await serve(typed(Point, answer('{"x": "left"}'), "I cannot.", "I cannot."))

    failed = await client.ask("Go")

    bad_field, prose = failed.error.split(" Then: ")
    assert "x: Expected `int`" in bad_field and "not JSON" in prose


async def test_chat_shows_only_the_answer_and_stores_it_on_the_outcome(serve):
    early = ["Let me look.", call("stock", item="nails"), answer('{"x": 0}')]
    client = await serve(typed(Point, early, answer('{"x": 7}'), tools=[stock]))

    chat = await client.ask("Go")

    assert (chat.text, outputs(chat)) == ('{"x":7}', ["7 nails"])
    told = {event["type"]: event for event in chat.events}
    assert told["appkit.thinking"]["content"] == "Let me look."
    assert told["appkit.output"]["output"] == {"x": 7}
    last = (await client.request("GET", f"threads/{chat.thread_id}"))["messages"][-1]
    assert (last["content"], last["outcome"]["output"]) == ('{"x":7}', {"x": 7})


@pytest.mark.parametrize("is_typed", [True, False])
async def test_a_typed_answer_of_null_is_told_from_the_word(serve, http, is_typed):
    output, reply = (Point | None, answer('{"value": null}')) if is_typed else (None, "null")
    client = await serve(typed(output, reply, reply, reply))

    chat = await client.ask("Go")
    ag_ui, ai_sdk = [(await kind(http, client.url).ask("Go")).events for kind in (AgUi, AiSdk)]

    told = [event["output"] for event in chat.events if event["type"] == "appkit.output"]
    told += [event["value"]["output"] for event in ag_ui if event.get("name") == "appkit.output"]
    told += [value for name, value in ai_sdk[-1]["messageMetadata"].items() if name == "output"]
    assert told == [None] * 3 * is_typed
    outcome = (await client.thread(chat.thread_id))["messages"][-1]["outcome"]
    assert outcome.get("outputIsNull", False) is is_typed


async def test_an_answer_that_was_cut_off_is_no_answer():
    with pytest.raises(RunFailed, match="before it had an answer") as failure:
        await run_agent(typed(list[int], ["[1, 2]", Finish("length")]), "Go")

    result = failure.value.result
    assert (result.output, result.text, result.reason) == (None, "", "max_output_tokens")


async def test_a_sub_agent_reports_its_typed_answer_or_its_failure():
    child = typed(Point, "Hm", answer('{"x": 1}'), "No", "No", "No")
    asking = call("agent-child", input="Go")
    model = ScriptedModel(asking, asking, "Done.")

    result = await run_agent(
        create_agent(instructions="", model=model, agents={"child": child}), "Go"
    )

    good, bad = (made.output for made in result.tool_calls)
    assert good == '{"x":1}' and bad.startswith("Sub-agent 'child' failed: The model gave no valid")
    assert (result.text, result.output) == ("Done.", None)


async def test_the_tries_are_counted_across_a_restart(serve, tmp_path):
    stored = {"database_url": f"sqlite:///{tmp_path}/threads.db"}
    asked = asyncio.Event()
    stalls = lambda request: asked.set() or asyncio.Event()  # noqa: E731
    agent = typed(Point, "One", "Two", stalls, "Three")
    first = await serve(agent, settings=stored)
    chat = await first.chat("Go")
    await asked.wait()

    await serve(agent, settings={**stored, "port": await shut_down(first)})

    assert (await chat.finish()).status == "failed"
    assert [m.content for m in agent.model.requests[-1].messages][1::2] == ["One", "Two"]


@pytest.mark.parametrize("name", FAMILIES)
async def test_every_family_answers_after_a_tool_and_a_wrong_try(play, serve, logs, name):
    model = play(name)
    agent = create_agent(instructions="Hi.", model=model.agent.model, tools=[stock], output=Invoice)
    client = await serve(agent)

    def gives(arguments):
        if "gpt-6" in name:
            return items.answers(
                items.reasoning("E"), items.function_call("final_answer", arguments)
            )
        return lambda body: [*model._thought(body), *calls(("final_answer", arguments))]

    right = {"due": "2027-02-01", "lines": []}
    model.service.will(model.calls("nails"), gives({"due": "soon"}), gives(right), gives(right))
    first = await client.ask("Go")
    second = await client.ask("Again", thread_id=first.thread_id)

    assert [json.loads(chat.text) for chat in (first, second)] == [right, right]
    assert not [entry for entry in logs if "repairs" in entry]


async def test_frontmatter_takes_a_json_schema(serve, tmp_path):
    header = "---\noutput:\n  type: object\n  properties:\n    x: {type: integer}\n---\nHi."
    write(tmp_path, {"server/agents/a/agent.md": header})
    client = await serve(model=ScriptedModel('{"x": "a"}', '{"x": 2}'))

    assert (await client.ask("Go")).text == '{"x":2}'


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"output": asyncio.Lock}, "output: .*Lock is not a struct"),
        ({"output": "Invoice"}, "output: must be a type or a JSON schema"),
        ({"output": Point(1)}, "output: must be a type or a JSON schema"),
        ({"output": {"type": "thing"}}, "output: not a JSON schema"),
        ({"output": {"name": "string"}}, "output: not a JSON schema"),
        ({"output": {"name": str}}, "output: not a JSON schema"),
        ({"output": Point, "tools": {"final_answer": tool(lambda: 1)}}, "a tool named"),
    ],
)
async def test_an_output_that_cannot_be_asked_for_stops_start_up(options, fault):
    with pytest.raises(ConfigError, match=fault):
        await run_agent(create_agent(instructions="", model=ScriptedModel(), **options), "Go")


async def test_the_log_does_not_quote_a_wrong_answer(serve, logs):
    client = await serve(typed(Literal["a"], *['"4111 1111"'] * 3))

    assert "4111 1111" in (await client.ask("Go")).error and "4111 1111" not in str(logs)


async def test_run_agent_raises_when_no_answer_is_valid():
    with pytest.raises(RunFailed, match="no valid answer in 3 tries"):
        await run_agent(typed(Point, "a", "b", "c"), "Go")


@dataclass
class Loose:
    vendor: str | None = None


class Order(TypedDict):
    invoice: Invoice


@pytest.mark.parametrize(
    ("output", "wrong"),
    [
        (Loose, '{"value": {"vendor": "Acme"}}'),
        (Loose, '{"error": "I cannot read this"}'),
        (list[Loose], '[{"Vendor": "Acme"}]'),
        ({"type": "string", "format": "date"}, '"next Tuesday"'),
    ],
)
async def test_an_answer_of_another_shape_does_not_pass_as_an_empty_one(output, wrong):
    with pytest.raises(RunFailed, match=r"no such field|is not a \"date\""):
        await run_agent(typed(output, wrong, wrong, wrong), "Go")


@pytest.mark.parametrize(
    ("output", "value"),
    [
        (Order, {"invoice": {"due": "2027-02-01", "lines": [{"item": "a", "euros": "1"}]}}),
        (list[Tree], [{"below": [{}]}]),
        ({"type": "array", "items": {"$ref": "#"}}, [[[]]]),
    ],
)
def test_the_schemas_references_resolve(output, value):
    made = output_of(output)

    assert jsonschema_rs.is_valid(made.schema, value)
    assert jsonschema_rs.is_valid(
        made.arguments.schema, value if output is Order else {"value": value}
    )


async def test_a_retry_never_goes_without_the_question():
    def narrow(request):
        is_long = sum(len(message.content) for message in request.messages) > 1000
        return ContextTooLong("Too long.") if is_long else answer('{"x": 0}')

    with pytest.raises(RunFailed, match="Too long"):
        await run_agent(typed(Point, "Hm", narrow, narrow), "x" * 990)


async def test_a_hook_that_checks_the_text_checks_the_answer():
    class NoSevens(Hooks):
        async def around_model(self, ctx, request, call):
            async for event in call(request):
                if isinstance(event, Text) and "7" in event.text:
                    raise Refused("No.")
                yield event

    with pytest.raises(RunFailed, match="content_filter"):
        await run_agent(typed(Point, answer('{"x": 7}'), hooks=[NoSevens()]), "Go")


async def test_the_users_validators_run_once_and_their_type_can_still_be_pickled():
    made = []

    @dataclass
    class Counted:
        x: int

        def __post_init__(self):
            made.append(self.x)

    result = await run_agent(typed(Counted, '{"x": 1}'), "Go")

    assert made == [1] and cloudpickle.loads(cloudpickle.dumps(result.output)).x == 1


@pytest.mark.parametrize("field", ["tools", "text"])
async def test_a_schema_that_references_blow_up_is_refused(serve, field):
    fields = {f"f{n}": {"$ref": "#/$defs/big"} for n in range(1000)}
    schema = {"type": "object", "properties": fields, "$defs": {"big": {"enum": [*range(10_000)]}}}
    brought = {
        "tools": [{"type": "function", "name": "f", "parameters": schema}],
        "text": {"format": {"type": "json_schema", "name": "f", "schema": schema}},
    }
    client = await serve(create_agent(instructions="", model=ScriptedModel()))

    with pytest.raises(ApiError, match=r"HTTP 400.*over 500,000 characters"):
        await client.request("POST", "responses", json={"input": "Go", field: brought[field]})


async def test_a_requests_pattern_that_would_take_megabytes_is_refused(serve):
    schema = {"type": "string", "pattern": r"^(\p{L}-?){1,200}$"}
    text = {"format": {"type": "json_schema", "name": "f", "schema": schema}}
    client = await serve(create_agent(instructions="", model=ScriptedModel()))

    with pytest.raises(ApiError, match=r"HTTP 400.*repeats too much"):
        await client.request("POST", "responses", json={"input": "Go", "text": text})


def test_an_answers_shape_is_worked_out_once(monkeypatch):
    output = output_of(list[int])
    output.read("[1]")
    monkeypatch.delattr("appkit.core.output.Shape.of")

    assert output.read('["2"]') == ("[2]", [2])
