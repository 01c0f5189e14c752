"""What a tool gives beside text: files, pictures and its own tables."""

import asyncio
import io
import itertools
import json
from base64 import b64encode
from dataclasses import dataclass

import numpy
import pandas
import pyarrow
import pydantic
import pytest
from matplotlib.figure import Figure
from PIL import Image

from appkit import Files, Hooks, Limits, Refused, ToolError, create_agent, mcp_server, tool
from appkit.runtime import delivery
from appkit.runtime.files import RunFiles
from appkit.testing import ScriptedModel, call
from tests.standin.files import Volumes
from tests.standin.mcp import Mcp
from tests.standin.models import CLAUDE, calls, says
from tests.support.spreadsheets import rows
from tests.support.toolcalls import signed_in

TOKEN = "dapi" + "0" * 32
COUNT = 20_000


def png(side=8):
    file, noise = io.BytesIO(), numpy.random.default_rng(0).integers(0, 255, (side, side, 3))
    Image.fromarray(noise.astype("uint8")).save(file, "PNG")
    return file.getvalue()


PNG = png()


@pytest.fixture
def use(serve):
    """Gives the call as the client saw it, with the request that followed it as `heard`."""

    async def run(function, effect=None, files=(), **options):
        model = ScriptedModel(call("f"), "Done.")
        made = tool(function, name="f", effect=effect)
        client = await serve(create_agent(instructions="", model=model, tools=[made]), **options)
        chat = await client.as_user("ada", TOKEN).ask("Go", approve=True, files=files)
        assert chat.status == "completed", chat.error
        chat.tool_calls[0].heard = model.requests[1].messages[-1]
        return chat.tool_calls[0]

    return run


async def test_an_attached_file_is_the_users_and_the_model_hears_its_name(use):
    async def receipt(ctx):
        ctx.attach("receipt.txt", "Paid: 12 €")
        ctx.attach("../raw", bytearray(b"\0\1"), media_type="application/x-raw")
        return "Refunded."

    made = await use(receipt)

    assert [(f.name, f.media_type, await f.read()) for f in made.files] == [
        ("receipt.txt", "text/plain", "Paid: 12 €".encode()),
        ("raw", "application/x-raw", b"\0\1"),
    ]
    assert made.output == "Refunded."
    assert "receipt.txt" in made.heard.content and "Paid" not in made.heard.content


@pytest.mark.parametrize(
    ("name", "data", "saved", "content"),
    [
        ("q1.xlsx", pandas.DataFrame({"a": [1]}), "q1.csv", b"a\r\n1\r\n"),
        ("v1.2", {"columns": ["a"], "data": [[1]]}, "v1.2.csv", b"a\r\n1\r\n"),
        ("none.CSV", {"columns": ["a"], "data": []}, "none.CSV", b"a\r\n"),
        ("none.csv", [], "none.csv", b"\r\n"),
        ("plot.pdf", Image.new("RGB", (1, 1)), "plot.png", b"IEND\xaeB`\x82"),
    ],
)
async def test_a_table_or_a_picture_is_named_for_what_it_became(use, name, data, saved, content):
    [file] = (await use(lambda ctx: ctx.attach(name, data))).files

    assert file.name == saved and (await file.read()).endswith(content)


async def test_a_short_result_inside_a_word_of_a_hooks_text_was_not_kept(use):
    class Block(Hooks):
        async def around_tool(self, ctx, name, args, call):
            await call(args)
            return "Blocked: it looks private."

    made = await use(lambda ctx: ctx.attach("pay.txt", "secret") or "ok", hooks=[Block()])

    assert made.files == [] and delivery.WITHHELD in made.output


async def test_a_tool_reads_the_users_file_and_gives_a_table_back(use):
    def double(ctx):
        [sent] = ctx.files
        ctx.attach("doubled.csv", pandas.read_csv(io.BytesIO(sent.read_sync())) * 2)

    [file] = (await use(double, files=[("in.csv", b"n\n1\n2\n")])).files

    assert await rows(file) == [["n"], ["2"], ["4"]]


async def test_what_cannot_be_a_file_is_named_and_a_failed_call_gives_none(use):
    def wrong(ctx):
        ctx.attach("first.txt", "a")
        ctx.attach("second", 7)

    made = await use(wrong)

    assert made.output.endswith("a matplotlib figure or a table, and not of int.")
    assert made.is_error and not made.files


def plot():
    axes = Figure().add_subplot()
    axes.plot([1, 2])
    return axes


@pytest.mark.parametrize(
    "make",
    [lambda: PNG, lambda: io.BytesIO(PNG), lambda: Image.new("CMYK", (4, 4)), plot],
    ids=["bytes", "buffer", "image", "axes"],
)
async def test_a_picture_becomes_a_file(use, make):
    made = await use(lambda: make())

    [file] = made.files
    assert (made.output, file.name, file.media_type) == ("[The file f.png]", "f.png", "image/png")
    assert Image.open(io.BytesIO(await file.read())).format == "PNG" and not file.ref.for_model


async def test_so_do_other_bytes_and_the_pictures_among_a_few_values(use):
    [raw] = (await use(lambda: b"\0" * 100_000)).files
    made = await use(lambda: {"total": 3, "before": plot().figure, "after": PNG})

    assert (raw.name, raw.size) == ("f.bin", 100_000)
    assert made.output == '{"total":3,"before":"[The file f.png]","after":"[The file f-2.png]"}'
    assert [file.name for file in made.files] == ["f.png", "f-2.png"]


async def test_a_figure_that_cannot_be_drawn_does_not_fail_a_write(use):
    made = await use(lambda: plot().set_title(r"$\nonsense$").figure, effect="write")

    assert made.disposition == "ok" and "could not be drawn (ValueError)" in made.output


async def test_nor_does_a_file_that_cannot_be_stored(use):
    async def pay(ctx):
        ctx.attach("large.bin", b"x" * 200_000)
        ctx.attach("small.txt", "x")
        return {"paid": True}

    made = await use(pay, effect="write", limits=Limits(max_stored_bytes_per_user=100_000))

    told = json.loads(made.output)
    assert (made.disposition, made.is_error, told["paid"]) == ("ok", False, True)
    assert told["note"].startswith("The tool ran, but its file 'large.bin' could not be saved. ")
    assert [file.name for file in made.files] == ["small.txt"]


async def test_nor_does_a_store_that_hangs(use, monkeypatch):
    monkeypatch.setattr(RunFiles, "add", lambda *_: asyncio.Event().wait())

    async def pay(ctx):
        ctx.attach("receipt.txt", "x")
        return "Paid."

    made = await use(pay, effect="write", limits=Limits(tool_call_timeout_ms=200))

    assert (made.output, made.disposition) == (f"Paid.\n\n[{delivery.UNFINISHED}]", "ok")


async def test_a_call_gives_twenty_files_at_most(use):
    made = await use(lambda ctx: [ctx.attach(f"{n}.txt", "x") for n in range(21)] and "Made.")

    assert len(made.files) == 20 and made.output.endswith("first 20 of 21 files were kept.]")


@dataclass
class Order:
    n: int
    text: str


FRAME = pandas.DataFrame({"n": range(COUNT), "text": "=x"})
RECORDS = FRAME.to_dict("records")


@pytest.mark.parametrize(
    ("table", "key"),
    [
        (FRAME, "data"),
        (FRAME.set_index("n").text, "data"),
        (pyarrow.Table.from_pandas(FRAME), "data"),
        (RECORDS, "data"),
        ([Order(**record) for record in RECORDS], "data"),
        ({"top": RECORDS[:1], "orders": FRAME}, "orders"),
        ({"columns": ["n", "text"], "rows": FRAME.values.tolist()}, "rows"),
    ],
    ids=["frame", "series", "arrow", "dicts", "dataclasses", "in a dict", "lists"],
)
async def test_a_long_table_is_cut_by_whole_rows_and_stored_whole(use, table, key):
    made = await use(lambda: table)

    shown, file = json.loads(made.output), made.files[-1]
    count = len(shown[key])
    assert 49_000 < len(made.output) <= 50_000
    assert shown[key][-1] in (RECORDS[count - 1], [count - 1, "=x"])
    assert shown["note"] == f"The result was cut after {count} rows, of {COUNT}."
    assert await rows(file) == [["n", "text"], *([str(n), "'=x"] for n in range(COUNT))]
    assert "first" not in "".join(file.name for file in made.files)


@dataclass
class Report:
    orders: list
    refunds: list


class Modelled(pydantic.BaseModel):
    orders: list[dict]
    refunds: list[dict]


@pytest.mark.parametrize(
    "make",
    [
        lambda a, b: {"orders": a, "refunds": b, "total": 7},
        lambda a, b: {"a": {"b": {"c": {"orders": a}}}, "d": {"refunds": pandas.DataFrame(b)}},
        lambda a, b: {2026: a, 2027: b, "ids": [*range(2 * COUNT)]},
        lambda a, b: (pandas.DataFrame(a), pandas.DataFrame(b), "in euros"),
        Report,
        lambda a, b: Modelled(orders=a, refunds=b),
    ],
    ids=["side by side", "nested", "beside a plain list", "tuple", "dataclass", "pydantic"],
)
async def test_each_long_table_of_a_result_is_cut_by_rows_and_stored_whole(use, make):
    made = await use(lambda: make(RECORDS, RECORDS[:5000]))

    assert json.loads(made.output) and 48_000 < len(made.output) <= 50_000
    assert f"rows, of {COUNT}, in " in made.output and "rows, of 5000, in " in made.output
    stored = [(file.name, len(await rows(file)) - 1) for file in made.files]
    assert stored == [("f.csv", COUNT), ("f-2.csv", 5000)]


async def test_under_a_hook_only_the_tables_that_were_cut_are_named_so(use):
    value = {"orders": RECORDS, "data": RECORDS[:100], "refunds": RECORDS[5000:], "total": 7}

    made = await use(lambda: value, hooks=[hook(str)])

    shown = json.loads(made.output)
    assert (shown["data"], shown["total"]) == (RECORDS[:100], 7)
    assert [file.name for file in made.files] == [
        f"f-first-{len(shown['orders'])}-rows.csv",
        "f-2.csv",
        f"f-3-first-{len(shown['refunds'])}-rows.csv",
    ]


async def test_a_cut_table_is_not_crowded_out_by_twenty_short_ones(use):
    made = await use(lambda: {**dict.fromkeys(range(25), RECORDS[:1]), "all": RECORDS})

    assert len(made.files) == 20 and len(await rows(made.files[-1])) == COUNT + 1


@pytest.mark.parametrize("table", [FRAME[:1], {"columns": ["n", "text"], "data": RECORDS[:1]}])
async def test_a_short_table_deep_in_a_dict_has_a_download(use, table):
    [file] = (await use(lambda: {"result": {"orders": table}})).files

    assert await rows(file) == [["n", "text"], ["0", "'=x"]]


async def test_a_dict_that_contains_itself_is_not_searched_for_tables(use):
    loop = {}
    loop.update(dict.fromkeys(range(50), loop))

    assert "contains itself" in (await use(lambda: loop)).output


@pytest.mark.parametrize("count", [1, COUNT])
@pytest.mark.parametrize("columns", [["b", "a"], [{"name": "b"}, {"name": "a"}]])
async def test_a_csv_has_the_order_of_the_columns(use, columns, count):
    table = {"columns": columns, "data": [{"extra": 0, "a": 1, "b": 2}] * count}

    attached, returned = (await use(lambda ctx: ctx.attach("t", table) or table)).files

    for file in (attached, returned):
        assert (await rows(file))[:2] == [["b", "a", "extra"], ["2", "1", "0"]]


SINGLE = pyarrow.float32()
TENTH = pyarrow.array([0.1, None], SINGLE)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (pyarrow.table({"x": TENTH}), [{"x": 0.1}, {"x": None}]),
        (pyarrow.table({"x": TENTH.dictionary_encode()}), [{"x": 0.1}, {"x": None}]),
        (pandas.DataFrame({"x": [0.1]}, dtype="float32[pyarrow]"), [{"x": 0.1}]),
        (pandas.DataFrame({"x": [0.1]}, dtype="float32").astype("category"), [{"x": 0.1}]),
        (pandas.Series([0.1], ["x"], "float32[pyarrow]"), {"x": 0.1}),
        (pandas.DataFrame({"x": [0.1], "y": 1}, dtype="float32").set_index("x").y, {"0.1": 1.0}),
        (pandas.DataFrame({"x": [0.1]}, dtype="float32").set_index("x"), [{"x": 0.1}]),
        (TENTH, [0.1, None]),
        (pyarrow.table({"x": pyarrow.array([[0.1]], pyarrow.list_(SINGLE, 1))}), [{"x": [0.1]}]),
        (
            pyarrow.table({"x": pyarrow.StructArray.from_arrays([TENTH[:1], [1 / 3]], "ab")}),
            [{"x": {"a": 0.1, "b": 1 / 3}}],
        ),
    ],
)
async def test_a_float32_gains_no_digits(use, value, shown):
    assert json.loads((await use(lambda: value)).output) == shown


async def test_a_generators_rows_are_whole_too_but_it_is_not_read_to_its_end(use):
    async def later():
        for record in RECORDS:
            yield record

    for function in (lambda: ({"n": n, "text": "=x"} for n in itertools.count()), later):
        made = await use(function)

        shown, [file] = json.loads(made.output), made.files
        assert shown["data"] == RECORDS[: (count := len(shown["data"]))] and count > 2000
        assert (file.name, len(await rows(file))) == (f"f-first-{count}-rows.csv", count + 1)


async def test_a_short_frame_is_as_before_with_a_download_and_a_short_list_is_only_data(use):
    frame, listed = await use(lambda: FRAME[:1]), await use(lambda: RECORDS[:1])

    assert frame.output == listed.output == '[{"n":0,"text":"=x"}]' and not listed.files
    assert await rows(frame.files[0]) == [["n", "text"], ["0", "'=x"]]


async def test_a_stored_table_has_each_value_as_the_model_would_and_no_token(use):
    last = {
        "when": pandas.Timestamp(2027, 1, 2),
        "gap": numpy.nan,
        "small": numpy.float32(0.1),
        "nested": {"a": [1]},
        "token": TOKEN,
    }
    made = await use(lambda: [{"long": "x" * 60_000, "after": 2**70}, last])

    [shown], [file] = json.loads(made.output)["data"], made.files
    assert shown["long"].endswith("x…") and shown["after"] == 2**70
    assert await rows(file) == [
        ["long", "after", *last],
        ["x" * 60_000, str(2**70), "", "", "", "", ""],
        ["", "", "2027-01-02 00:00:00", "", "0.1", '{"a":[1]}', "***"],
    ]


async def test_a_table_over_the_limit_gives_its_start_under_a_name_that_says_so(use, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_TABLE_BYTES", 100_000)

    made = await use(lambda: FRAME)

    shown, [file] = json.loads(made.output), made.files
    assert "'f.csv' could not be saved. It is over the limit" in shown["note"]
    assert file.name == f"f-first-{len(shown['data'])}-rows.csv"


def hook(change):
    class Change(Hooks):
        async def around_tool(self, ctx, name, args, call):
            return change(await call(args))

    return Change()


def statement(ctx):
    ctx.attach("4111.txt", "Card 4111")
    return "Card 4111"


async def test_a_hook_that_takes_something_out_withholds_the_files(use):
    made = await use(statement, hooks=[hook(lambda text: text.replace("4111", "[card]"))])

    assert (made.output, made.files) == (f"Card [card]\n\n[{delivery.WITHHELD}]", [])


async def test_so_does_one_that_refuses_but_not_one_that_only_adds(use):
    def refuse(text):
        raise Refused("No.")

    assert not (await use(statement, hooks=[hook(refuse)])).files
    assert (await use(statement, hooks=[hook(lambda text: f"<tool>{text}</tool>")])).files


async def test_a_table_that_a_hook_replaces_has_no_download(use):
    assert not (await use(lambda: FRAME, hooks=[hook(lambda text: "Secret.")])).files


async def test_a_hook_can_attach_a_file_of_its_own_even_for_a_call_that_failed(use):
    class Explain(Hooks):
        async def around_tool(self, ctx, name, args, call):
            try:
                return await call(args)
            except ToolError:
                ctx.attach("help.txt", "Try later.")
                return "Down."

    assert [file.name for file in (await use(lambda: 1 / 0, hooks=[Explain()])).files] == [
        "help.txt"
    ]


class TestImagesForTheModel:
    ROOT = "/Volumes/main/shop/uploads"
    LARGE = png(200)  # more than one part of a text

    @pytest.fixture
    def services(self):
        volumes = Volumes()
        volumes.files[f"{self.ROOT}/shots/a.png"] = self.LARGE
        return [volumes]

    async def ask(self, serve, models, tools, arguments, **options):
        def use_first(body):
            return calls((body["tools"][0]["function"]["name"], arguments))

        models.will(use_first, says("Noise."))
        agent = create_agent(instructions="", model=CLAUDE, tools=tools)
        [made] = (await signed_in(await serve(agent, **options), "ada").ask("Look")).tool_calls
        return made, json.dumps(models.bodies[1]["messages"])

    async def test_from_a_volume(self, workspace, serve, models):
        def tools(plugins):
            return plugins.files.toolkit(only=["read"])

        plugins = [Files(volumes={"v": self.ROOT})]
        made, sent = await self.ask(serve, models, tools, {"path": "shots/a.png"}, plugins=plugins)

        assert made.output == "[The file a.png]" and await made.files[0].read() == self.LARGE
        assert sent.count("data:image/") == 1

    async def test_from_an_mcp_server(self, workspace, serve, models):
        image = {"type": "image", "mimeType": "image/png", "data": b64encode(PNG).decode()}
        content = [{"type": "text", "text": "Here:"}, image, image | {"data": "AAAA"}]
        async with Mcp().offer("shoot", lambda who: {"content": content}).running() as server:
            made, sent = await self.ask(serve, models, [mcp_server("s", server.url)], {})

        assert made.output.splitlines() == [
            "Here:",
            "[The file image.png]",
            "[The tool also returned image content, which cannot be shown.]",
        ]
        assert sent.count("data:image/") == 1 and await made.files[0].read() == PNG
