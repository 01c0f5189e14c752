"""The route that renders the chat page's markdown."""

import asyncio
import re
import threading
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appkit import create_agent
from appkit.client import ApiError
from appkit.testing import ScriptedModel
from appkit.web import markdown
from appkit.web.markdown import render as rendering

TAGS = """p div span br hr em strong s code pre blockquote ul ol li a table thead tbody tr th td
    h1 h2 h3 h4"""
PIECES = [
    *("<script>", "<img src=x onerror=y>", '"', "'", "&#106;", "[a](", "![a](", ")", "<", ">"),
    *("javascript:x", "JaVa\tscript:x", "data:text/html,x", "http://127.0.0.1:1/", "//x", "/x"),
    *("```", "`", "\n", "\n\n", " ", "|a|b|\n|:-|-:|\n", "- ", "1. ", "> ", "# ", "**", "~~"),
    *("$", "$$", r"$\href{javascript:x}{y}$", r"$\style{color:red}{y}$", r"$\color{white}y$"),
]
WRAPPERS = [("", ""), ("$", "$"), ("$$\n", "\n$$"), ("\\(", "\\)"), ("|a|\n|-|\n|b|", "|")]

blocks_of = rendering.render


@pytest.fixture
async def client(serve):
    agent = create_agent(instructions="Be brief.")
    return await serve(agent, model=ScriptedModel(), settings={"trust_proxy": True})


async def render(client, *texts, user="ada"):
    reply = await client.as_user(user).request("POST", "markdown", json={"texts": texts})
    return reply["rendered"]


def elements(node):
    if not isinstance(node, str):
        yield node
        for child in node[2:]:
            yield from elements(child)


def text_of(node):
    if isinstance(node, str):
        return node
    return "\n" if node[0] == "br" else "".join(map(text_of, node[2:]))


def shown(text):
    return "\n".join(text_of(block.node) for block in blocks_of(text))


def found(text, tag):
    return [e for block in blocks_of(text) for e in elements(block.node) if e[0] == tag]


def texts_of(pieces):
    return st.lists(st.sampled_from(pieces), max_size=12).map("".join)


@given(texts_of(PIECES))
def test_any_text_gives_only_harmless_elements(text):
    for block in blocks_of(text):
        for tag, attributes, *_ in elements(block.node):
            assert tag in TAGS.split() or tag.startswith("m")
            assert not {"style", "id", "src", "mathcolor"} & {*attributes}
            assert not any(name.startswith("on") for name in attributes)
            assert re.match(r"http://|/(?!/)", attributes.get("href", "/"))
            assert tag == "a" or "href" not in attributes


@st.composite
def sums(draw):
    operand = st.sampled_from(["2", "1969.", "x", "3x", "(4-y)", "$5", "10%", "-7", "0.5", "π"])
    operator = st.sampled_from(["*", "**", "+", "-", "/", "=", "<", ">", "^", ">="])
    space = st.sampled_from(["", " "])
    text = draw(operand)
    for _ in range(draw(st.integers(1, 5))):
        gap = draw(space)
        text += draw(st.sampled_from([gap, "\n"])) if gap else ""
        text += draw(operator) + gap + draw(operand)
    opener, closer = draw(st.sampled_from(WRAPPERS))
    return opener + (text.replace("$", "") if "$" in opener else text) + closer


@settings(max_examples=500)
@given(sums())
def test_markup_never_takes_a_digit_or_an_operator_from_a_sum(text):
    def counted(text):
        return Counter(re.findall(r"[-+*/=<>%\d]", text.replace("−", "-")))

    written = text.removeprefix("|a|\n|-|\n")
    assert not counted(written) - counted(shown(text))


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24",
        "a*b + c*d, x**2 + y**2 and (a+b)*(c+d)*e",
        "x²*y²*z², 2*½*¾, côté*côté*é and цена*число*2",
        "count(*) or sum(*), t.*, u.* and src/**/*.py",
        "/* a */ and /* b */",
        "__init__ and snake_case_name",
        "It costs $5, or $10 for two, $5-$10 or $5/$6, in US$ or CA$.",
        "$HOME/$USER",
        "x + 1\n=",
        "> 5 is large\n>= 2 too",
        r"\(unclosed",
        r"Delete C:\temp\*.csv, D:\*.bak, src\app\_old\.env and \\server\share\*",
        r"Match \d+\.\d+ or \w\*\?",
        "report.py and www.example.com",
    ],
)
def test_what_is_not_markup_stays_as_it_was_written(text):
    assert shown(text) == text
    assert not found(text, "math") + found(text, "a")


def test_a_link_with_no_address_is_text():
    text = "[a]() and ![b]()"

    assert (shown(text), found(text, "a")) == ("a and b", [])


def test_a_backslash_that_is_meant_as_an_escape_is_one():
    assert shown(r"2 \* 3, \*a\*, my\_name, C:\\temp\\a") == r"2 * 3, *a*, my_name, C:\temp\a"
    assert shown(r"**C:\temp\** is full") == "C:\\temp\\ is full"


@pytest.mark.parametrize(
    ("text", "tag", "expected"),
    [
        ("**Paris**[1], *it* and (**50%**),", "strong", ["Paris", "50%"]),
        ("这是**重点**内容", "strong", ["重点"]),
        ("$a*b + c*d$ and \\(2 < 3\\), $ x^2 $ or $5$", "math", ["a*b+c*d", "2<3", "x2", "5"]),
        ("So:\n$$\nx\n=\n- 3x\n$$", "math", ["x=−3x"]),
        ("\\[\n+ 1\n\\] but \\[1\\]", "math", ["+1"]),
        (r"$50% + \text{\$3}$", "math", ["50%+$3"]),
        (r"$$\begin{aligned} a &= 1 \\[2pt] b &= 2 \end{aligned}$$", "mtr", ["a=1", "b=2"]),
        (r"$\frac{1}$ $\phantom{2}3$", "code", [r"$\frac{1}$", r"$\phantom{2}3$"]),
        (r"$\def\a{\a\a}\a$", "code", [r"$\def\a{\a\a}\a$"]),
        ("1969.\n\n7) a\n7) b\n\n- 3\n\n* cat", "span", ["1969.", "7)", "7)", "-", "•"]),
        ("|a|b|\n|-|-|\n|1<br>2|x || y|", "td", ["1\n2", "x || y"]),
        ("**http://a.example/x_y_z**, [b](/c).", "a", ["http://a.example/x_y_z", "b"]),
        ("```SQL\nselect 1 -- a\n```", "span", ["select", "1", "-- a"]),
        ("```nothing\nselect 1\n```", "span", []),
    ],
)
def test_markup_is_set(text, tag, expected):
    assert [*map(text_of, found(text, tag))] == expected


async def test_each_text_comes_back_as_blocks_with_their_lines(client):
    rendered = await render(client, "# A\n\n*b*\n\n```\n<d>\n```", "")

    assert rendered == [
        [
            {"line": 0, "node": ["h1", {}, "A"]},
            {"line": 2, "node": ["p", {}, ["em", {}, "b"]]},
            {"line": 4, "node": ["pre", {"title": ""}, "<d>"]},
        ],
        [],
    ]


async def test_it_needs_a_caller_and_states_its_limits(client):
    with pytest.raises(ApiError, match="HTTP 401"):
        await client.request("POST", "markdown", json={"texts": []})
    with pytest.raises(ApiError, match="HTTP 400"):
        await render(client, *"a" * 51)
    with pytest.raises(ApiError, match="HTTP 400"):
        await render(client, "a" * 100_000, "b" * 50_001)


async def test_a_text_that_is_too_costly_or_too_deep_is_declined_alone(client):
    costly = ("|a" * 1000 + "\n" + "|-" * 1000 + "\n" + "a\n" * 60 + "\n") * 10  # 600,000 cells
    deep = "> " * 30 + "lost"

    rendered = await render(client, costly, deep, "*a " * 99 + "b* " * 99, "fine")

    assert rendered == [None, None, None, [{"line": 0, "node": ["p", {}, "fine"]}]]


async def test_many_costly_texts_share_one_limit(client, monkeypatch):
    monkeypatch.setattr(markdown, "MAX_SECONDS", 0.02)
    wide = "|a" * 200 + "\n" + "|-" * 200 + "\n" + "a\n" * 100  # 20,000 cells

    first, *_, last = await render(client, "fine", wide, "fine")

    assert first and last is None


async def test_a_user_has_one_thread_and_holds_up_no_other_user(client, monkeypatch):
    started, release, loop = asyncio.Queue(), threading.Event(), asyncio.get_running_loop()

    def slow_for_ada(text):
        if text == "slow":
            loop.call_soon_threadsafe(started.put_nowait, text)
            release.wait()
        return []

    monkeypatch.setattr(rendering, "render", slow_for_ada)
    adas = asyncio.gather(*(render(client, "slow") for _ in range(3)))
    try:
        await started.get()
        assert await render(client, "quick", user="bo") == [[]]
        assert started.empty()
    finally:
        release.set()
        await adas
