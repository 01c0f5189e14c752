"""What is made of a dead run's journal, at moments that a kill is hard to aim at."""

from appkit.core.events import Ended, Origin, Text, ToolCalled, ToolReturned
from appkit.core.history import OUTCOME_UNKNOWN, result_of
from appkit.core.messages import Message, Outcome, ToolCall
from appkit.stores.postgres.remains import closing_events, closing_messages

OUTCOME = Outcome("resp_1", "agent", "incomplete", reason="interrupted")
FIRST, SECOND = ToolCall("1", "look", {}), ToolCall("2", "look", {})
ASKED = [Message("user", "Before"), Message("assistant", "Old"), Message("user", "Now")]


def added(thread, events):
    messages = closing_messages(thread, [*events, *closing_events(events, OUTCOME)], OUTCOME)
    assert [message.outcome for message in messages] == [None] * (len(messages) - 1) + [OUTCOME]
    return [(m.content, m.tool_call_id or m.tool_calls) for m in messages]


def test_only_the_text_of_the_unstored_step_is_added():
    stored = [Message("assistant", "Looking", tool_calls=(FIRST,)), result_of(FIRST, "Seen", False)]
    events = [Text("Looking"), ToolCalled(FIRST), ToolReturned("1", "Seen"), Text("It is")]

    assert added([*ASKED, *stored], events) == [("It is", ())]


def test_of_calls_side_by_side_one_that_finished_keeps_its_result():
    events = [Text("Looking"), ToolCalled(FIRST), ToolCalled(SECOND), ToolReturned("2", "Seen")]

    assert added(ASKED, events) == [
        ("Looking", (FIRST, SECOND)),
        (OUTCOME_UNKNOWN, "1"),
        ("Seen", "2"),
        ("", ()),
    ]


def test_a_sub_agents_calls_end_first_and_stay_out_of_the_thread():
    child = Origin("child", FIRST.id)
    events = [ToolCalled(FIRST), Text("Mine", child), ToolCalled(SECOND, child)]

    assert closing_events(events, OUTCOME) == [
        ToolReturned("2", OUTCOME_UNKNOWN, True, child),
        ToolReturned("1", OUTCOME_UNKNOWN, True),
        Ended(OUTCOME),
    ]
    assert added(ASKED, events) == [("", (FIRST,)), (OUTCOME_UNKNOWN, "1"), ("", ())]


def test_a_run_that_shared_no_events_still_answers_its_stored_calls():
    thread = [*ASKED, Message("assistant", "Writing", tool_calls=(FIRST,))]

    assert added(thread, []) == [(OUTCOME_UNKNOWN, "1"), ("", ())]
