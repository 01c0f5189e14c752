"""From what a model writes to what an approver sees and a tool gets."""

import enum
import gc
import json
import pickle
import weakref
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

import msgspec
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from appkit import Approval, ConfigError, RequestedCall, create_agent, mcp_server, run_agent, tool
from appkit.core.arguments.json_schema import matcher
from appkit.core.arguments.parsing import InvalidArguments, from_schema, read_arguments
from appkit.core.arguments.shape import Shape
from appkit.core.output import output_of
from appkit.core.text import to_json
from appkit.testing import ScriptedModel, call
from tests.standin.mcp import Mcp

BACKTRACKS = r"^([A-Za-z0-9]+\s?)*$"
COMPANY = "International Business Machines Corporation SA."
MONEY = "1234567890123456.78"


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclass
class Line:
    price: Decimal
    count: int = 1


class Invoice(pydantic.BaseModel):
    total: Decimal
    due: date | None = None


class Batch(TypedDict):
    invoices: list[Invoice]


class ById(msgspec.Struct, tag="id"):
    key: int


class ByName(msgspec.Struct, tag="name"):
    key: Annotated[str, msgspec.Meta(pattern=BACKTRACKS)]


def taking(hint, validator="msgspec"):
    """A tool of one parameter, `x`."""

    def plain(x: hint): ...

    def with_pydantic(x: hint, other: Invoice | None = None): ...

    if validator == "schema":
        return tool(lambda x: x, schema=tool(plain).arguments.schema)
    return tool(plain if validator == "msgspec" else with_pydantic)


def with_schema(field, **more):
    return tool(lambda x: x, schema={"type": "object", "properties": {"x": field}, **more})


def received(function, written):
    """The recorded value of `x`, after a trip through a store, and what the function gets."""
    args, problem = read_arguments(f'{{"x": {written}}}', Shape.of(function.arguments.schema))
    if problem:
        raise InvalidArguments(problem)
    stored = msgspec.json.decode(msgspec.json.encode(args))
    assert repr(stored) == repr(args)
    assert read_arguments(to_json(stored), Shape.of(function.arguments.schema)) == (args, None)
    return stored["x"], function.arguments.parse(to_json(stored))["x"]


each_validator = pytest.mark.parametrize("validator", ["msgspec", "pydantic", "schema"])


@each_validator
@pytest.mark.parametrize(
    ("hint", "written", "recorded"),
    [
        (int, '"5"', 5),
        (int, '" -03 "', -3),
        (int, "5.0", 5),
        (int, '"1e3"', 1000),
        (int, "12345678901234567891.0", 12345678901234567891),
        (int, f'"{2**200}"', 2**200),
        (float, '"2.5"', 2.5),
        (float, "6.02e23", 6.02e23),
        (float, "3.14159265358979323846", 3.141592653589793),
        (bool, '"true"', True),
        (bool, '"False"', False),
        (str, "1.10", "1.10"),
        (str, '"5"', "5"),
        (str, '"two\nlines"', "two\nlines"),
        (str | None, '"null"', "null"),
        (int | None, '"null"', None),
        (int | str, '"5"', "5"),
        (int | Literal["all"], '"5"', 5),
        (Speed, '"Fast"', "fast"),
        (Literal[1, 2], '"2"', 2),
        (list[int], '"[1, \\"2\\"]"', [1, 2]),
        (list[int], '"7"', [7]),
        (list[str], '"ann@example.com"', ["ann@example.com"]),
        (list[str], "\"['it\\\\'s', 'a \\\"b\\\"', 'None']\"", ["it's", 'a "b"', "None"]),
        (list[bool | None], "[True, None,]", [True, None]),
        (tuple[int, str], '["1", 2]', [1, "2"]),
        (dict[str, int], '"{\\"a\\": \\"1\\"}"', {"a": 1}),
        (list[Line], '{"price": 2.50, "count": null}', [{"price": "2.50"}]),
        (ById | ByName, '{"type": "id", "key": "7"}', {"type": "id", "key": 7}),
        (ById | ByName, '{"type": "name", "key": 7}', {"type": "name", "key": "7"}),
        (Any, f'["5", 0.1, {2**70}, null]', ["5", 0.1, 2**70, None]),
    ],
)
def test_the_one_reading_is_taken(validator, hint, written, recorded):
    assert repr(received(taking(hint, validator), written)[0]) == repr(recorded)


@each_validator
@pytest.mark.parametrize(
    ("hint", "written"),
    [
        (int, '"5 or 6"'),
        (int, '"1,000"'),
        (int, '""'),
        (int, "5.5"),
        (int, "5.00000000000000000001"),
        (int, "true"),
        (int, "null"),
        (int, "1e999999999"),
        (int, "1" * 5000),
        (float, MONEY),
        (float, "9007199254740993"),
        (float, "1e400"),
        (float, "1e-400"),
        (float, '"NaN"'),
        (Any, MONEY),
        (bool, "1"),
        (bool, '"yes"'),
        (str, "true"),
        (str, '"\\ud800"'),
        (Literal["mb", "MB"], '"Mb"'),
        (list[str], '"a, b"'),
        (list[str], '"[\\"a\\", \\"b"'),
        (list[list[int]], "[1, 2]"),
        (dict[str, int], '{"a": null}'),
    ],
    ids=lambda value: str(value)[:30],
)
def test_nothing_is_guessed_or_rounded_away(validator, hint, written):
    with pytest.raises(InvalidArguments):
        received(taking(hint, validator), written)


@pytest.mark.parametrize(
    ("text", "args"),
    [
        *((nothing, {}) for nothing in ("", " ", "null", '""', "[]")),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ('```json\n{"a": 1}\n```', {"a": 1}),
        ("{'a': 'True, ]',}", {"a": "True, ]"}),
        ('{"a": 1, "a": 1}', {"a": 1}),
    ],
)
def test_an_object_is_found_in_its_wrapping(text, args):
    assert read_arguments(text, None) == (args, None)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('{"a": 1, "a": 2}', "'a' has two different values"),
        ('{"a": 1}{"a": 2}', "Extra data"),
        ("[1]", "one JSON object"),
        ('{"a": NaN}', "JSON has no NaN"),
        ('{"a":' + "[" * 200 + "]" * 200 + "}", "nested more than 64 deep"),
        ('{"a":' + "[" * 100_000, "nested too deep"),
        ('{"a":[' + "1," * 1_000_000 + "1]}", "more than 25000 values"),
        ('{"a":"' + '\\"' * 500_000, "Unterminated string"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_no_object_is_refused_with_its_cause(text, problem):
    args, found = read_arguments(text, None)

    assert args == {} and problem in found and len(found) < 400


@pytest.mark.parametrize(
    "hint", [Decimal, Decimal | None, Annotated[Decimal, pydantic.Field(gt=0)]]
)
@pytest.mark.parametrize("digits", [MONEY, "1.10", "5.0", "1E+400", str(10**30 + 1)])
def test_a_decimal_keeps_every_digit(hint, digits):
    recorded, got = received(taking(hint), digits)

    assert str(recorded) == str(got) == digits and isinstance(got, Decimal)


def test_a_decimal_keeps_every_digit_in_any_record():
    invoice, exact = f'{{"total": {MONEY}, "due": "2027-01-02"}}', Decimal(MONEY)
    expected = Invoice(total=exact, due=date(2027, 1, 2))
    whole = tool(lambda invoice: invoice, schema=Invoice).arguments

    assert received(taking(Invoice), invoice)[1] == expected
    assert received(taking(Batch), f'{{"invoices": [{invoice}]}}')[1] == {"invoices": [expected]}
    assert received(taking(list[Line]), f'[{{"price": {MONEY}}}]')[1] == [Line(exact)]
    assert whole.parse(to_json(read_arguments(invoice, Shape.of(whole.schema))[0])) == {
        "invoice": expected
    }


class Measured(pydantic.BaseModel):
    price: float


@pytest.mark.parametrize("record", [Line, Measured])
@pytest.mark.parametrize("word", ["NaN", "-Infinity", " inf ", "sNaN12", "N_aN"])
async def test_a_number_must_be_finite_in_an_answer_and_in_arguments(record, word):
    @tool
    def buy(line: record) -> None: ...

    model = ScriptedModel(
        call("buy", line={"price": word}),
        call("final_answer", price=word),
        call("final_answer", price=2),
    )

    result = await run_agent(
        create_agent(instructions="", model=model, tools=[buy], output=record), "Go"
    )

    assert result.output.price == 2
    for request in model.requests[1:]:
        assert "is not a finite number" in request.messages[-1].content


@pytest.mark.parametrize("hint", [str, float | str, Any, float | Literal["NaN"]])
def test_nan_is_still_a_word_where_text_will_do(hint):
    assert received(taking(hint, "pydantic"), '"NaN"')[1] == "NaN"


@pytest.mark.parametrize("kind", ["function", "pydantic", "mcp"])
async def test_an_approver_sees_what_will_run(serve, kind):
    def pay(euros: Decimal, account: int, urgent: bool, times: int = 1):
        return f"{euros} {account!r} {urgent!r} {times!r}"

    def pay_with_pydantic(
        euros: Annotated[Decimal, pydantic.Field(gt=0)], account: int, urgent: bool, times: int = 1
    ):
        return pay(euros, account, urgent, times)

    function = tool(pay_with_pydantic if kind == "pydantic" else pay, name="pay", effect="write")
    remote = Mcp().offer("pay", lambda who, **a: pay(**a), None, function.arguments.schema)
    written = f'{{"euros": {MONEY}, "account": "{2**64 + 1}", "urgent": "true", "times": null}}'
    async with remote.running():
        name, offered = (
            ("mcp.s.pay", mcp_server("s", remote.url)) if kind == "mcp" else ("pay", function)
        )
        model = ScriptedModel(RequestedCall(name, written), "Done.")
        client = await serve(create_agent(instructions="", model=model, tools=[offered]))

        chat = await client.ask("Go", approve=True)

    [asked] = [event for event in chat.events if event["type"] == "appkit.approval_pending"]
    assert asked["args"] == {"euros": MONEY, "account": 2**64 + 1, "urgent": True, "times": 1}
    assert chat.tool_calls[0].output == f"{MONEY} {2**64 + 1} True 1"


@pytest.mark.parametrize(
    ("function", "written"),
    [
        (with_schema({"type": "string", "pattern": BACKTRACKS}), f'"{COMPANY}"'),
        (with_schema({"pattern": r"^(?!x)(\w+\s?)*(?!y)$"}), f'"{COMPANY}"'),
        (with_schema({"pattern": r"(?=.*z)a"}), f'"{"a" * 1_000_000}"'),
        (taking(Annotated[str, msgspec.Meta(pattern=BACKTRACKS)] | None), f'"{COMPANY}"'),
        (taking(Annotated[str, pydantic.Field(pattern=BACKTRACKS)]), f'"{COMPANY}"'),
        (taking(dict[Annotated[str, msgspec.Meta(pattern=BACKTRACKS)], int]), f'{{"{COMPANY}":1}}'),
        (taking(list[ById | ByName], "pydantic"), f'[{{"type": "name", "key": "{COMPANY}"}}]'),
    ],
    ids=lambda value: "",
)
def test_a_pattern_that_backtracks_ends(function, written):
    with pytest.raises(InvalidArguments, match=r"^x.*match"):
        received(function, written)


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\w+$", "Müller", "a b"),
        (r"^\w{1,255}\Z", "Müller", ""),
        (r"^\p{Lu}", "É", "é"),
        (r"^[^[]+$", "a", "["),
        (r"^(?!\.)(?!.*\.\.)[\w.]+@\w+$", "a.b@c", "a..b@c"),
    ],
)
def test_the_patterns_of_python_and_of_javascript_are_checked(pattern, good, bad):
    function = with_schema({"pattern": pattern})

    assert received(function, json.dumps(good)) == (good, good)
    with pytest.raises(InvalidArguments, match="x: Expected `str` matching"):
        received(function, json.dumps(bad))


def test_a_compiled_pattern_is_shared_and_goes_with_its_last_schema():
    schemas = [from_schema({"pattern": "^only here$"}) for _ in range(2)]
    compiled = weakref.ref(matcher("^only here$"))
    assert compiled()

    schemas.clear()
    gc.collect()

    assert not compiled()


@pytest.mark.parametrize(
    "schema",
    [
        {"pattern": r"^(\p{L}-?){1,200}$"},
        {"pattern": r"(?=a)(\p{L}-?){1,200}"},
        {"patternProperties": {r"^(\p{L}-?){1,200}$": {"type": "string"}}},
    ],
)
def test_an_untrusted_pattern_cannot_take_megabytes(schema):
    output_of({"type": "object", **schema})

    with pytest.raises(ConfigError, match="not a JSON schema"):
        output_of({"type": "object", **schema}, trusted=False)


def test_an_untrusted_pattern_that_is_too_large_for_every_letter_is_read_as_in_javascript():
    output = output_of({"type": "string", "pattern": r"^\w{1,500}!$"}, trusted=False)

    assert output.read('"Miller!"')[1] == "Miller!"
    with pytest.raises(InvalidArguments):
        output.read('"Müller!"')


def test_a_pickled_schema_still_checks_formats():
    parse = pickle.loads(pickle.dumps(from_schema({"format": "date"}, formats=True).parse))

    with pytest.raises(InvalidArguments, match="date"):
        parse('"soon"')


@pytest.mark.parametrize(
    "items",
    [
        [{"id": n, "tags": []} for n in range(8000)],
        [10**30 + n * (2**61 - 1) for n in range(20_000)],  # one hash in Python
        [1, True, "1", [1], {"a": 1}],
    ],
    ids=["objects", "integers", "lookalikes"],
)
def test_unique_items_of_a_long_list(items):
    function = with_schema({"uniqueItems": True})

    assert received(function, json.dumps(items))[1] == items
    with pytest.raises(InvalidArguments, match="x: Expected items that all differ"):
        received(function, json.dumps([*items, items[-1]]))


@pytest.mark.parametrize("union", ["anyOf", "oneOf"])
def test_a_union_that_multiplies_ends(union):
    node = {"$ref": "#/$defs/a%20b"}
    members = [{"type": "object", "properties": {"of": node, "op": {"const": op}}} for op in "abc"]
    recursive = with_schema(node, **{"$defs": {"a b": {union: members}}})
    chain = {str(n): {union: [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)}
    doubling = with_schema({"$ref": "#/$defs/0"}, **{"$defs": chain | {"40": {"type": "null"}}})

    for function in (recursive, doubling):
        with pytest.raises(InvalidArguments, match=r"(?s)^x: .* must fit one of .*, and fits 0$"):
            received(function, '{"op": "c", "of": ' * 40 + "1" + "}" * 40)


decimals = st.decimals(allow_nan=False, allow_infinity=False)
floats = st.floats(allow_nan=False, allow_infinity=False)
integers = st.integers() | st.integers(-(10**60), 10**60)
json_values = st.recursive(
    st.none() | st.booleans() | integers | floats | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)
TYPED = [
    (int, integers),
    (float, floats),
    (Decimal, decimals),
    (bool, st.booleans()),
    (str, st.text()),
    (date, st.dates()),
    (list[int | None], st.lists(integers | st.none())),
    (dict[str, Decimal], st.dictionaries(st.text(), decimals)),
    (list[Line], st.lists(st.builds(Line, decimals, integers))),
    (Any, json_values),
]
as_a_model_writes = msgspec.json.Encoder(decimal_format="number").encode


@pytest.mark.parametrize("validator", ["msgspec", "pydantic"])
@pytest.mark.parametrize(("hint", "values"), TYPED, ids=[str(hint) for hint, _ in TYPED])
def test_any_value_arrives_whole(validator, hint, values):
    function = taking(hint, validator)

    @given(values, st.booleans())
    def round_trip(value, quoted):
        written = as_a_model_writes(value).decode()
        if quoted and hint not in (str, date, Any):
            written = json.dumps(written)

        got = received(function, written)[1]

        assert got == value
        assert hint is not Decimal or got.as_tuple() == value.as_tuple()

    round_trip()


@given(st.dictionaries(st.text(), json_values), st.data())
def test_arguments_that_were_cut_off_are_never_completed(args, data):
    whole = data.draw(st.sampled_from([json.dumps, repr]))(args)

    assert read_arguments(whole[: data.draw(st.integers(1, len(whole) - 1))], None)[1]


KEYWORDS = [
    "type",
    "enum",
    "const",
    "properties",
    "required",
    "items",
    "prefixItems",
    "anyOf",
    "allOf",
    "$ref",
    "$defs",
    "a",
]
WORDS = [*KEYWORDS, "#", "#/$defs/a", "array", "object", "integer", "string", "null", "1", "[1]"]
anything = st.recursive(
    st.sampled_from([*WORDS, None, True, False, 1, 1.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
)


@given(anything, anything)
def test_no_schema_makes_reading_fail(field, value):
    args, problem = read_arguments(json.dumps({"a": value}), Shape.of({"properties": {"a": field}}))

    assert problem or msgspec.json.decode(msgspec.json.encode(args)) == args


DAYS_END = "2026-01-01T23:59:59.9999999+05:30"
LAST_MOMENT = datetime.fromisoformat("2026-01-01T23:59:59.999999+05:30")


class Period(NamedTuple):
    label: str
    end: datetime


class Due(msgspec.Struct, tag=True, rename="camel"):
    at_most: datetime


class Quoted(msgspec.Struct, tag=True, rename="camel"):
    at_most: str


@pytest.mark.parametrize(
    ("hint", "written", "wanted"),
    [
        (datetime | None, DAYS_END, LAST_MOMENT),
        (datetime, "9999-12-31T23:59:59.9999999", datetime.max),
        (time, "23:59:59.999999999", time.max),
        (timedelta, "PT23H59M59.9999999S", timedelta(days=1, microseconds=-1)),
        (dict[datetime, set[datetime]], {DAYS_END: [DAYS_END]}, {LAST_MOMENT: {LAST_MOMENT}}),
        (tuple[str, datetime], [DAYS_END] * 2, (DAYS_END, LAST_MOMENT)),
        (Period, [DAYS_END] * 2, Period(DAYS_END, LAST_MOMENT)),
        (
            list[Due | Quoted],
            [{"type": tag, "atMost": DAYS_END} for tag in ("Due", "Quoted")],
            [Due(LAST_MOMENT), Quoted(DAYS_END)],
        ),
    ],
)
async def test_a_time_is_never_rounded_up_in_arguments_or_in_an_answer(hint, written, wanted):
    got = []

    @tool
    def book(x: hint) -> None:
        got.append(x)

    model = ScriptedModel(call("book", x=written), json.dumps(written))

    result = await run_agent(
        create_agent(instructions="", model=model, tools=[book], output=hint), "Go"
    )

    assert got == [wanted] == [result.output]


async def test_nor_is_one_that_an_approver_has_written(serve):
    @tool(effect="write", approval=Approval(editable=True))
    def book(end: datetime) -> str:
        return end.isoformat()

    model = ScriptedModel(call("book", end="2026-01-01T12:00:00Z"), "Done.")
    client = await serve(create_agent(instructions="", model=model, tools=[book]))
    chat = await client.chat("Go")
    asked = await chat.until("appkit.approval_pending")
    ids = {"streamId": asked["stream_id"], "approvalId": asked["approval_id"]}

    edited = {"decision": "approve", "args": {"end": DAYS_END}}
    await client.request("POST", "approve", json=ids | edited)

    await chat.finish()
    assert chat.tool_calls[0].output.endswith(LAST_MOMENT.isoformat())
