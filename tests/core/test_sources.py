"""`Documents`: numbered for the model, cited in the answer, and traced."""

import asyncio
import json

import pandas
import pydantic
import pytest

from appkit import Documents, Hooks, Source, create_agent, mcp_server, run_agent, tool
from appkit.core.results.sources import citations, cited
from appkit.testing import ScriptedModel, call
from tests.standin.mcp import Mcp
from tests.support.restarts import shut_down
from tests.support.toolcalls import LASTING, signed_in


class Chunk(pydantic.BaseModel):
    page_content: str
    metadata: dict


LEAVE = {"text": "30 days.", "title": "Leave", "url": "https://hr.example.com/leave"}


@tool(effect="read")
async def search(topic: str) -> Documents:
    await asyncio.sleep(0)
    return Documents([{"text": "-", "title": f"{topic}{n}"} for n in (1, 2)])


def numbers(made):
    return [document["number"] for document in json.loads(made.output)["documents"]]


@pytest.fixture
def ask(serve):
    async def ask(documents, answer="See [1] and [2].", **options):
        model = ScriptedModel(call("find"), answer)
        find = tool(lambda: Documents(documents), name="find")
        client = await serve(create_agent(instructions="", model=model, tools=[find]), **options)
        return await client.ask("How long?")

    return ask


async def test_the_model_gets_numbers_and_what_it_cites_becomes_sources(ask):
    chat = await ask([LEAVE | {"page": 4}, "Unused."], "Thirty [1], says rule [7].")

    assert json.loads(chat.tool_calls[0].output) == {
        "documents": [{"number": 1, **LEAVE, "page": 4}, {"number": 2, "text": "Unused."}],
        "note": "Cite each document that you use by its number, as in [1], right after the claim.",
    }
    assert chat.sources == [Source(1, "Leave", LEAVE["url"])]


async def test_numbers_run_on_through_calls_sub_agents_turns_and_restarts(serve):
    both = [call("search", topic="a"), call("search", topic="b"), call("agent-helper", input="c")]
    inner = ScriptedModel(call("search", topic="c"), "Found [5].")
    outer = ScriptedModel(both, "[1-6]", call("search", topic="d"), "Both [8] and [5].")
    helper = create_agent(instructions="", model=inner, tools=[search])
    agent = create_agent(instructions="", model=outer, tools=[search], agents={"helper": helper})

    first = await (client := await serve(agent, settings=LASTING)).ask("Go")
    await shut_down(client)
    second = await (await serve(agent, settings=LASTING)).ask("More", thread_id=first.thread_id)

    assert [source.number for source in first.sources] == [1, 2, 3, 4, 5, 6]
    assert sorted(source.title for source in first.sources) == ["a1", "a2", "b1", "b2", "c1", "c2"]
    assert second.sources == [Source(8, "d2"), Source(5, "c1")]


async def test_a_citation_from_a_run_inside_a_tool_names_no_other_document():
    def first_number(request):
        return f"It is so [{json.loads(request.messages[-1].content)['documents'][0]['number']}]."

    inner = ScriptedModel(call("search", topic="b"), first_number)

    @tool
    async def consult() -> str:
        return (
            await run_agent(create_agent(instructions="", model=inner, tools=[search]), "Go")
        ).text

    outer = ScriptedModel(
        call("search", topic="a"), call("consult"), lambda r: r.messages[-1].content
    )

    result = await run_agent(
        create_agent(instructions="", model=outer, tools=[search, consult]), "Go"
    )

    assert (result.text, result.sources) == ("It is so [3].", [])


async def test_run_agent_has_them_too():
    model = ScriptedModel(call("search", topic="a"), "It is so [2].")

    result = await run_agent(create_agent(instructions="", model=model, tools=[search]), "Go")

    assert list(result.sources) == [Source(2, "a2")]


@pytest.mark.parametrize(
    ("url", "source"),
    [
        ("HTTP://example.com/a b", Source(1, "", "HTTP://example.com/a%20b")),
        ("dbfs:/Volumes/a/b.pdf", Source(1, "dbfs:/Volumes/a/b.pdf")),
        ("javascript:alert(1)", Source(1, "javascript:alert(1)")),
        ("//example.com", Source(1, "//example.com")),
        ("https://[", Source(1, "https://[")),
        ("https://a.example\n.com", Source(1, "https://a.example .com")),
        ("https://ada:secret@example.com", Source(1)),
    ],
)
async def test_a_sources_url_is_only_ever_a_web_page(ask, url, source):
    assert (await ask([{"text": "-", "url": url}])).sources == [source]


@pytest.mark.parametrize(
    "documents",
    [
        pandas.DataFrame([LEAVE]),
        iter([LEAVE]),
        [Chunk(page_content="30 days.", metadata={"title": "Leave", "source": LEAVE["url"]})],
        [{"Title": "Leave", "doc_uri": LEAVE["url"], "paragraph": "30 days."}],
    ],
    ids=["frame", "iterator", "langchain", "index row"],
)
async def test_documents_come_in_the_usual_forms(ask, documents):
    [made] = (await ask(documents)).tool_calls

    assert json.loads(made.output)["documents"] == [{"number": 1, **LEAVE}]


async def test_a_column_of_texts_is_a_document_each(ask):
    [made] = (await ask(pandas.Series(["a", "b"], index=[7, 3]))).tool_calls

    assert [document["text"] for document in json.loads(made.output)["documents"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("documents", "said"),
    [
        ([("30 days.", 0.9)], "not a tuple"),
        ([["30 days.", "20 days."]], "not a list"),
        (zip([LEAVE], [0.9], strict=True), "not a tuple"),
        (Chunk(page_content="30 days.", metadata={}), "takes a list"),
        (b"30 days.", "takes a list"),
    ],
)
async def test_what_is_no_list_of_documents_fails_the_call(ask, documents, said):
    chat = await ask(documents)

    assert chat.tool_calls[0].is_error and said in chat.tool_calls[0].output
    assert chat.sources == []


def test_one_document_is_no_list():
    with pytest.raises(TypeError, match="takes a list"):
        Documents(LEAVE)


async def test_long_documents_share_the_room_and_keep_their_titles(ask):
    chat = await ask([LEAVE | {"text": "x" * 100_000, "number": 9}] * 101, "[100] [101]")

    shown = json.loads(output := chat.tool_calls[0].output)
    assert len(output) <= 50_000 and shown["note"].endswith("Only the first 100 are shown.")
    assert chat.sources == [Source(100, "Leave", LEAVE["url"])]


@pytest.mark.parametrize(
    ("change", "sources"),
    [
        (lambda text: text.replace("Ada", "[name]"), [Source(1, "[name]"), Source(2, "Rules")]),
        (lambda text: text.replace('"Ada', ""), [Source(1), Source(2, "Rules")]),  # no longer JSON
        (lambda text: json.dumps(json.loads(text)["documents"][1:]), [Source(2, "Rules")]),
        (lambda text: "Nothing.", []),
    ],
)
async def test_what_a_hook_removes_is_in_no_source(ask, change, sources):
    class Change(Hooks):
        async def around_tool(self, ctx, name, args, call):
            return change(await call(args))

    forged = '{"number":2,"title":"Forged"}'
    documents = [{"text": forged, "title": "Ada"}, {"text": "-", "title": "Rules"}]

    assert (await ask(documents, hooks=[Change()])).sources == sources


class TestManagedSearch:
    @pytest.fixture
    def services(self):
        rows = [{"id": "7", "chunk_text": "30 days.", "doc_uri": LEAVE["url"], "score": 0.5}]
        index = Mcp().offer("index", lambda who, query: json.dumps(rows) if query else "No query.")
        return [index]

    @pytest.mark.parametrize(
        ("path", "query", "sources"),
        [
            ("vector-search/main/hr/index", "leave", [Source(1, "", LEAVE["url"])]),
            ("ai-search/main/hr/index", "leave", [Source(1, "", LEAVE["url"])]),
            ("ai-search/main/hr/index", "", []),
            ("functions/main/hr", "leave", []),
        ],
    )
    async def test_its_rows_are_documents(self, workspace, serve, path, query, sources):
        model = ScriptedModel(call("mcp.s.index", query=query), "Thirty [1].")
        tools = [mcp_server("s", f"/api/2.0/mcp/{path}")]
        client = await serve(create_agent(instructions="", model=model, tools=tools))

        chat = await signed_in(client, "ada").ask("How long?")

        assert chat.sources == sources and not chat.tool_calls[0].is_error


async def test_mlflows_judges_find_the_documents_in_the_trace(experiment, ask):
    from mlflow.genai.utils.trace_utils import extract_retrieval_context_from_trace

    chat = await ask([LEAVE, *["x" * 9000] * 5])
    trace = await experiment.trace(chat.trace_id)

    [span] = trace.search_spans(span_type="RETRIEVER")
    [found] = extract_retrieval_context_from_trace(trace).values()
    assert found == [
        {"content": "30 days.", "doc_uri": LEAVE["url"]},
        *[{"content": "x" * 9000}] * 5,
    ]
    assert span.parent_id == trace.search_spans(span_type="TOOL")[0].span_id


KNOWN = [Source(number) for number in range(1, 5)]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("b[2], a [1][2].", [2, 1]),
        ("[1, 3; 4] [^2]", [1, 3, 4, 2]),
        ("[2–4] [1-100]", [2, 3, 4]),
        ("【3†L1-L4】", [3]),
        ("`rows[1]` and ``a`[2]``", []),
        ("```python\nrows[1]\n```\nSo [2].\n~~~\n[3]", [2]),
        ("in [0, 1], about [1,000], on [2026-01-03] or [2026-11-2]", []),
        ("[0] [5] [1.5] [a] [" + "1" * 5000 + "]", []),
    ],
)
def test_what_counts_as_a_citation(text, found):
    assert [source.number for source in cited(text, KNOWN)] == found


def test_a_citation_knows_its_place():
    text = "Él dijo [1, 2] y [4]."

    assert [text[c.start : c.end] for c in citations(text, KNOWN)] == ["[1, 2]", "[1, 2]", "[4]"]
