"""The route that renders the chat page's markdown."""

import asyncio
import threading
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appkit import create_agent
from appkit.client import ApiError
from appkit.testing import ScriptedModel
from appkit.web import markdown

TAGS = "p br hr em strong s code pre blockquote ul ol li a table thead tbody tr th td h1 h2 h3 h4"
PIECES = [
    *("<script>", "<img src=x onerror=y>", '"', "'", "&#106;", "[a](", "![a](", ")", "<", ">"),
    *("javascript:x", "JaVa\tscript:x", "data:text/html,x", "http://127.0.0.1:1/", "//x", "/x"),
    *("```", "`", "\n", "\n\n", " ", "|a|b|\n|:-|-:|\n", "- ", "1. ", "> ", "# ", "**", "~~"),
]


@pytest.fixture
async def client(serve):
    agent = create_agent(instructions="Be brief.")
    return await serve(agent, model=ScriptedModel(), settings={"trust_proxy": True})


async def render(client, *texts, user="ada"):
    reply = await client.as_user(user).request("POST", "markdown", json={"texts": texts})
    return reply["rendered"]


class Inspector(HTMLParser):
    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        assert tag in TAGS.split()
        assert set(attributes) <= {"class", "start", "href", "target", "rel"}
        assert attributes.get("href", "http://").startswith("http://")


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_text_gives_only_harmless_html(text):
    for block in markdown._render(text):
        Inspector().feed(block.html)


async def test_each_text_comes_back_as_blocks_with_their_lines(client):
    rendered = await render(client, "# A\n\n- b\n- *c*\n\n```py\n<d>\n```", "")

    assert rendered == [
        [
            {"line": 0, "html": "<h1>A</h1>\n"},
            {"line": 2, "html": "<ul>\n<li>b</li>\n<li><em>c</em></li>\n</ul>\n"},
            {"line": 5, "html": '<pre><code class="language-py">&lt;d&gt;\n</code></pre>\n'},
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

    rendered = await render(client, costly, deep, "fine")

    assert rendered == [None, None, [{"line": 0, "html": "<p>fine</p>\n"}]]


async def test_a_user_has_one_thread_and_holds_up_no_other_user(client, monkeypatch):
    started, release, loop = asyncio.Queue(), threading.Event(), asyncio.get_running_loop()

    def slow_for_ada(text):
        if text == "slow":
            loop.call_soon_threadsafe(started.put_nowait, text)
            release.wait()
        return []

    monkeypatch.setattr(markdown, "_render", slow_for_ada)
    adas = asyncio.gather(*(render(client, "slow") for _ in range(3)))
    try:
        await started.get()
        assert await render(client, "quick", user="bo") == [[]]
        assert started.empty()
    finally:
        release.set()
        await adas
