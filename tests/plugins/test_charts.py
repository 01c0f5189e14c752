"""`charts.draw`, on the results of earlier calls."""

import asyncio
import io
import re
import subprocess
import sys
from datetime import date
from decimal import Decimal

import pandas
import pytest
from matplotlib.font_manager import fontManager
from PIL import Image

from appkit import Charts, ConfigError, Hooks, ToolError, create_agent, run_agent, tool
from appkit.core.results import conversion
from appkit.plugins import charts
from appkit.plugins.charts import drawing
from appkit.testing import ScriptedModel, call
from tests.standin.models import CLAUDE, calls, says
from tests.support.restarts import shut_down
from tests.support.toolcalls import LASTING

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as matplotlib's are

SALES = [
    {"month": "2026-02", "region": "north", "euros": "1204.50", "units": 3},
    {"month": "2026-01", "region": "north", "euros": "900.00", "units": None},
    {"month": "2026-01", "region": "south", "euros": "-20.00", "units": 5},
]
BY_REGION = {"x": "month", "y": ["euros"], "by": "region"}


def draws(**arguments):
    """A reply that names the last result whose id the model was shown."""

    def reply(request):
        shown = re.findall(r"\br[0-9a-f]{8}\b", " ".join(m.content for m in request.messages))
        return call("charts.draw", **{"result": shown[-1], "kind": "bar", **arguments})

    return reply


def agent_of(model, rows=None, **options):
    own = {} if rows is None else {"rows": tool(lambda: rows)}
    return create_agent(
        instructions="", model=model, tools=lambda p: own | p.charts.toolkit(), **options
    )


@pytest.fixture
def figures(monkeypatch):
    """Those that became pictures."""
    drawn = []
    monkeypatch.setattr(drawing, "png_of", lambda f: drawn.append(f) or conversion.png_of(f))
    return drawn


@pytest.fixture
def chart(serve):
    async def chart(rows, hooks=(), fonts=(), **arguments):
        model = ScriptedModel(call("rows"), draws(**arguments), "There.")
        client = await serve(agent_of(model, rows), plugins=[Charts(fonts=fonts)], hooks=hooks)
        return (await client.ask("Chart it")).tool_calls[-1]

    return chart


def words(figure):
    return [text.get_text() for text in figure.findobj(drawing.Text) if text.get_visible()]


def heights(figure):
    return [bar.get_height() for bar in figure.axes[0].patches]


@pytest.mark.parametrize("kind", ["bar", "line", "area", "scatter", "histogram"])
async def test_each_kind_is_a_picture_for_the_user(chart, figures, kind):
    columns = {"x": "euros", "by": "region"} if kind == "histogram" else BY_REGION

    made = await chart(SALES, kind=kind, title="Sales / 2026", **columns)

    [file] = made.files
    assert made.output == f"The user now sees a {kind} chart. Do not link to it."
    assert (file.name, file.ref.for_model) == ("sales-2026.png", False)
    assert Image.open(io.BytesIO(await file.read())).size == (1440, 800)
    assert {"Sales / 2026", "north", "south"} <= {*words(figures[0])}


async def test_the_numbers_are_the_results_own_in_the_order_of_time(chart, figures):
    await chart(SALES, stacked=True, **BY_REGION)

    assert heights(figures[0]) == [900, 1204.5, -20, 0]
    assert [bar.get_y() for bar in figures[0].axes[0].patches] == [0, 0, 0, 0]
    assert [label.get_text() for label in figures[0].axes[0].get_xticklabels()] == [
        "Jan 2026",
        "Feb 2026",
    ]


@pytest.mark.parametrize(
    ("rows", "x", "y"),
    [
        (pandas.DataFrame({"k": ["a", "b"], "v": [1, 2]}), "k", "v"),
        (pandas.Series({"a": 1, "b": 2}), "key", "value"),
        ({"k": ["a", "b"], "v": [1, 2]}, "k", "v"),
        ({"columns": ["k", "v"], "data": [["a", 1], ["b", 2]]}, "k", "v"),
        (
            {"data": SALES, "moreResults": [{"columns": [], "data": [{"k": n} for n in (1, 2)]}]},
            "k",
            "k",
        ),
    ],
    ids=["frame", "series", "columns", "lists", "genie"],
)
async def test_rows_are_found_in_the_usual_shapes(chart, figures, rows, x, y):
    await chart(rows, x=x, y=[y])

    assert heights(figures[0]) == [1, 2]


async def test_a_chart_of_a_cut_result_says_so_to_the_model_and_in_the_picture(chart, figures):
    rows = [{"n": n or None, "square": n * n} for n in range(20_000)]

    made = await chart(rows, kind="line", x="n", y=["square"])

    count = len(figures[0].axes[0].lines[0].get_xdata()) + 1
    notes = (
        f"Only the first {count:,} rows of a longer result are shown.",
        "Rows with no n are left out: 1.",
    )
    assert made.output.endswith(" ".join(notes)) and "\n".join(notes) in words(figures[0])


@pytest.mark.parametrize(
    ("times", "names", "is_in_utc"),
    [
        (["2026-01-01T00:00+01:00", "2026-04-01T00:00+02:00"], ["Jan 2026", "Apr 2026"], False),
        (["2026-01-01T09:00+09:00"], ["Jan 1 2026 09:00"], False),
        (
            ["2026-10-25T02:00+02:00", "2026-10-25T02:00+01:00"],
            ["Oct 25 2026 00:00", "Oct 25 2026 01:00"],
            True,
        ),
    ],
)
async def test_times_are_as_written_unless_it_says_utc(chart, figures, times, names, is_in_utc):
    await chart([{"at": time, "v": 1} for time in times], x="at", y=["v"])

    assert [label.get_text() for label in figures[0].axes[0].get_xticklabels()] == names
    assert ("Times are in UTC." in words(figures[0])) == is_in_utc


async def test_months_that_are_written_as_numbers_are_a_month_apart(chart, figures):
    await chart([{"m": m, "v": 1} for m in (202511, 202512, 202601)], kind="line", x="m", y=["v"])

    first, second, third = figures[0].axes[0].lines[0].get_xdata()
    assert (second - first, third - second) == (30, 31)


async def test_each_bar_shows_however_close_two_of_them_are(chart):
    times = [f"2026-{month:02}-03T10:00" for month in range(1, 13)] + ["2026-12-03T10:01"]

    made = await chart([{"at": time, "v": 1} for time in times], x="at", y=["v"])

    picture = Image.open(io.BytesIO(await made.files[0].read())).convert("RGB")
    row = [picture.getpixel((x, 400)) for x in range(picture.width)]
    blue = "".join("|" if blue - red > 60 else " " for red, _, blue in row)
    assert len(blue.split()) == 12


async def test_an_area_that_changes_its_sign_covers_no_other(chart, figures):
    rows = [{"n": 1, "a": 3, "b": 5}, {"n": 2, "a": 3, "b": -4}]

    await chart(rows, kind="area", x="n", y=["a", "b"])

    areas = [area.get_paths()[0] for area in figures[0].axes[0].collections]
    assert [sum(area.contains_point((1.6, y)) for area in areas) for y in (-1, 1, 4)] == [1, 1, 1]


@pytest.mark.parametrize("kind", ["bar", "area", "scatter"])
async def test_a_null_that_could_pass_for_zero_is_told_of(chart, figures, kind):
    made = await chart(SALES, kind=kind, x="month", y=["units"], by="region")

    note = "Values that are null are not drawn: 1."
    assert note in made.output and note in words(figures[0])


async def test_a_histogram_counts_each_row(chart, figures):
    await chart([{"v": -1e99}, {"v": 1e-320}], kind="histogram", x="v")

    assert sum(heights(figures[0])) == 2


async def test_text_from_data_is_never_markup(chart, figures):
    names = [r"$\nonsense$", "_hidden", "a\0b\n" + "c" * 5000]
    rows = [{"k": name, "v": 1, "by": name} for name in names]

    made = await chart(rows, x="k", y=["v"], by="by", title="$5 to $^", y_label="$_$")

    legend = [text.get_text() for text in figures[0].axes[0].get_legend().get_texts()]
    assert made.files and legend[:2] == names[:2] and legend[2].startswith("a b cc")


async def test_other_fonts_fill_gaps_and_a_character_that_none_has_is_told_of(
    chart, figures, monkeypatch
):
    covered = await chart([{"k": "Москва ⏢", "v": 1}], x="k", y=["v"], title="⏢")
    monkeypatch.setattr(fontManager, "ttflist", [f for f in fontManager.ttflist if "Vu" in f.name])
    lacking = await chart([{"k": "東京", "v": 1}], x="k", y=["v"])

    assert covered.files and charts.NO_FONT not in covered.output and "⏢" in words(figures[0])
    assert lacking.output.endswith(charts.NO_FONT) and "□□" in words(figures[1])


@pytest.mark.parametrize(
    ("rows", "arguments", "problem"),
    [
        (SALES, {"x": "month", "y": ["euros"]}, "Several rows have the same 'month'. Aggregate"),
        (SALES, {"x": "month", "y": ["euro"]}, "no column 'euro'. Available: euros, month,"),
        (SALES, {**BY_REGION, "y": ["region"]}, "'region' must hold numbers, and has \"north\"."),
        (SALES, {**BY_REGION, "y": ["euros", "units"]}, "With `by`, y must be one column."),
        (SALES, {"x": "month"}, "Any other chart needs y as well."),
        (SALES, {**BY_REGION, "result": "call_1"}, r"newest first: r\w{8} \(month, region, "),
        ([{"k": "a", "v": None}], {"x": "k", "y": ["v"]}, "every value is null"),
        ([{"k": "a", "v": 1e200}], {"x": "k", "y": ["v"]}, "must hold numbers"),
        ([{"k": f"k{n}", "v": n} for n in range(61)], {"x": "k", "y": ["v"]}, "over 60 values"),
        ([{"v": n} for n in range(1501)], {"x": "v", "y": ["v"]}, "over 1500 bars"),
        ([{"v": n} for n in range(13)], {"x": "v", "y": ["v"], "by": "v"}, "12 series apart"),
    ],
)
async def test_what_would_mislead_is_refused_with_the_way_out(chart, rows, arguments, problem):
    made = await chart(rows, **arguments)

    assert made.is_error and re.search(problem, made.output) and not made.files


async def test_what_a_hook_removed_is_not_drawn(chart, figures):
    class Redact(Hooks):
        async def around_tool(self, ctx, name, args, call):
            return (await call(args)).replace("north", "[hidden]")

    made = await chart(SALES, hooks=[Redact()], **BY_REGION)

    assert made.files and "[hidden]" in words(figures[0]) and "north" not in words(figures[0])


async def test_a_sub_agents_result_can_be_drawn_in_a_later_turn_after_a_restart(serve, figures):
    rows = tool(lambda: SALES, name="rows")
    helper = create_agent(instructions="", model=ScriptedModel(call("rows"), "Up."), tools=[rows])
    model = ScriptedModel(call("agent-helper", input="Sales?"), "Up.", draws(**BY_REGION), "There.")
    agent = agent_of(model, agents={"helper": helper})

    first = await (client := await serve(agent, plugins=[Charts()], settings=LASTING)).ask("Sales?")
    await shut_down(client)
    await (await serve(agent, plugins=[Charts()], settings=LASTING)).ask(
        "Chart it", thread_id=first.thread_id
    )

    assert heights(figures[0]) == [900, 1204.5, -20, 0]


async def test_a_calls_own_id_serves_too_with_no_app():
    def by_id(request):
        result = request.messages[-1].tool_call_id
        return call("charts.draw", result=result, kind="line", **BY_REGION)

    model = ScriptedModel(call("rows"), by_id, "There.")

    [file] = (await run_agent(agent_of(model, SALES), "Go", plugins=[Charts()])).files

    assert file.read_sync().startswith(b"\x89PNG")


async def test_ids_are_only_for_the_model_and_only_where_charts_are(workspace, serve, models):
    plain = create_agent(instructions="", model=CLAUDE, tools={"rows": tool(lambda: SALES)})
    client = await serve({"a": agent_of(CLAUDE, SALES), "b": plain}, plugins=[Charts()])
    models.will(*[calls(("rows", {})), says("Done.")] * 2)

    outputs = [(await client.ask("Go", agent=agent)).tool_calls[0].output for agent in "ab"]

    labelled, bare = (body["messages"][-1]["content"] for body in models.bodies[1::2])
    assert re.fullmatch(r"\[Result id: r\w{8}\]\n(.*)", labelled)[1] == bare
    assert outputs == [bare, bare]


async def test_charts_drawn_side_by_side_are_the_same(serve):
    def thrice(request):
        return [draws(**BY_REGION)(request)] * 3

    model = ScriptedModel(*[call("rows"), thrice, "There."])
    chat = await (await serve(agent_of(model, SALES), plugins=[Charts()])).ask("Go")

    assert len(chat.files) == 3 and len({await file.read() for file in chat.files}) == 1


async def test_a_missing_extra_or_font_stops_start_up(serve, monkeypatch):
    with pytest.raises(ConfigError, match=r"there is no file .*absent\.ttf"):
        await serve(plugins=[Charts(fonts="absent.ttf")])
    monkeypatch.setattr(charts, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"\[charts\]"):
        await serve(plugins=[Charts()])


def test_matplotlib_is_loaded_only_to_draw():
    code = "import sys, appkit; appkit.Charts().toolkit(); sys.exit('matplotlib' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("form", [list, pandas.DataFrame])
async def test_your_own_tool_draws_the_chart_that_the_model_would(chart, form):
    rows = [
        {"day": date(2026, 1, 1), "euros": Decimal("900.50")},
        {"day": date(2026, 2, 1), "euros": None},
        {"day": date(2026, 3, 1), "euros": Decimal("-20")},
    ]
    asked = {"kind": "bar", "x": "day", "y": "euros", "title": "Takings"}

    [file] = (await chart(rows, **asked)).files

    assert await asyncio.to_thread(Charts().png, form(rows), **asked) == await file.read()


@pytest.mark.parametrize(
    ("table", "kind", "error", "words"),
    [
        (SALES, "bar", ToolError, "Several rows have the same 'month'"),
        ([], "bar", ToolError, "the table has no rows"),
        ([{"month": "May"}], "bar", ToolError, "no column 'euros'"),
        (SALES, "pie", ConfigError, "kind.*pie"),
        ("sales.csv", "bar", TypeError, "records or a data frame, and not str"),
    ],
)
def test_your_own_tool_is_told_what_cannot_be_drawn(table, kind, error, words):
    with pytest.raises(error, match=words):
        Charts().png(table, kind, "month", "euros")
