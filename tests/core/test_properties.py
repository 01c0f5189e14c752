"""Seeded properties of the parsers."""

import json
from itertools import pairwise
from pathlib import PurePath

from hypothesis import given
from hypothesis import strategies as st

from appkit import Message
from appkit.core.messages import ToolCall
from appkit.core.tools import Toolset
from appkit.errors import DefinitionError
from appkit.models.chat.reply import ChatReply
from appkit.models.dialect import WireNames
from appkit.net.sse import SseParser
from appkit.registry import frontmatter
from appkit.runtime import window
from tests.standin.models import check_name, delta, fragment

lines = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=12)
SOURCE = PurePath("agent.md")


def split(data, whole):
    cuts = data.draw(st.lists(st.integers(0, len(whole))))
    return [whole[a:b] for a, b in pairwise([0, *sorted(cuts), len(whole)])]


@given(
    st.lists(st.tuples(st.sampled_from(["", "ping"]), st.lists(lines, min_size=1, max_size=3))),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", ": comment\n", "\n", "id: 1\n"]),
    st.data(),
)
def test_any_split_of_the_bytes_gives_the_same_events(events, newline, noise, data):
    text = "".join(
        noise + f"event: {name}\n" * bool(name) + "".join(f"data: {x}\n" for x in parts) + "\n"
        for name, parts in events
    )
    parser = SseParser()

    read = [
        e for chunk in split(data, text.replace("\n", newline).encode()) for e in parser.feed(chunk)
    ]

    assert read == [(name.encode(), "\n".join(parts).encode()) for name, parts in events]
    assert parser.close() == []


@given(st.text(), st.lists(st.dictionaries(lines, lines, min_size=1), max_size=4), st.data())
def test_any_fragments_assemble_to_the_same_reply(text, wanted, data):
    units = text.encode("utf-16-le")  # servers written in JavaScript cut between these
    pieces = split(data, [units[i : i + 2] for i in range(0, len(units), 2)])
    chunks = [delta(content=b"".join(p).decode("utf-16-le", "surrogatepass")) for p in pieces]
    index = data.draw(st.sampled_from([lambda i: i, lambda i: i + 1, lambda i: 0, lambda i: None]))
    same_id = data.draw(st.booleans())
    for i, arguments in enumerate(wanted):
        chunks.append(fragment(index(i), "", "f", "id" if same_id else f"id{i}"))
        chunks += [fragment(index(i), part) for part in split(data, json.dumps(arguments))]
    frames = [(b"", json.dumps(chunk).encode()) for chunk in (*chunks, delta("stop"))]
    reply = ChatReply("m", WireNames([]))

    said = [event.text for batch in split(data, frames) for event in reply.feed(batch)]

    assert "".join(said) == text
    assert [json.loads(call.arguments) for call in reply.finish().calls] == wanted


@given(
    st.dictionaries(
        st.from_regex(r"k[a-z]{1,5}", fullmatch=True), st.text("a:#-{ é") | st.integers()
    ),
    st.text("ab \n-:#é"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\ufeff", "\n\n"]),
)
def test_frontmatter_and_body_come_back_unchanged(fields, body, newline, start):
    header = "".join(f"{key}: {json.dumps(value)}\n" for key, value in fields.items())

    saved = f"{start}---\n{header}---\n{body}".replace("\n", newline).encode()
    document = frontmatter.parse(saved, SOURCE)

    assert (document.fields, document.body) == (fields, body.strip())


@given(st.lists(st.sampled_from([*"-:[]{}&*!|>'\"#? \n\ta1", "---", "<<", "2027-13-45", "!!int "])))
def test_any_header_is_read_or_named_as_a_fault(parts):
    text = f"---\n{''.join(parts)}\n---\n"
    try:
        assert isinstance(frontmatter.parse(text.encode(), SOURCE).fields, dict)
    except DefinitionError as error:
        assert 1 <= error.faults[0].line <= text.count("\n")


@given(st.sets(st.text("a._é9 ", max_size=5) | st.text(min_size=60, max_size=70)))
def test_wire_names_are_accepted_and_reversible(names):
    mapping = WireNames(names)

    for name in names:
        check_name(mapping.wire(name))
        assert mapping.ours(mapping.wire(name)) == name


@given(
    st.lists(st.lists(st.lists(st.integers(0, 900), max_size=3)), min_size=1), st.integers(0, 5000)
)
def test_trimming_keeps_calls_with_results_and_the_last_question(turns, budget):
    messages = []
    for number, steps in enumerate(turns):
        messages.append(Message("user", f"question {number}"))
        for sizes in steps:
            made = tuple(ToolCall(f"{len(messages)}.{i}", "f", {}) for i in range(len(sizes)))
            messages.append(Message("assistant", "", tool_calls=made))
            messages += [
                Message("tool", "x" * n, tool_call_id=c.id)
                for c, n in zip(made, sizes, strict=True)
            ]

    kept = window.fit(messages, budget, Toolset())

    assert kept[0].role == "user"
    assert [c.id for m in kept for c in m.tool_calls] == [
        m.tool_call_id for m in kept if m.role == "tool"
    ]
    assert any(m.content.endswith(f"question {len(turns) - 1}") for m in kept)
