"""What is kept of a long thread's past never differs from reading the whole thread again."""

import random

import pytest
from msgspec.structs import replace

from appkit.core import history
from appkit.core.messages import Message, ToolCall, aside_id, without_asides
from appkit.core.notes import Summarised
from appkit.runtime import past, window


def some_message(dice, thread):
    calls = [call for message in thread for call in message.tool_calls]
    # Few ids, so that some repeat, and some results come turns after their call.
    call = ToolCall(f"call_{dice.randrange(8)}", "look", {"n": len(thread)})
    answered = dice.choice(calls[-dice.choice([1, 1, 1, 9]) :] or [call]).id
    output = dice.choice(["Found.", "x" * 5000, history.OUTCOME_UNKNOWN])
    return dice.choice(
        [
            Message("user", "Go on."),
            Message("assistant", "Done."),
            Message("assistant", "", tool_calls=(call,)),
            Message("tool", output, tool_call_id=answered),
            Message("tool", "Below.", aside_id(), tool_call_id="inner", parent_call_id=answered),
            Message("system", "", aside_id(), note=Summarised(f"To {len(thread)}.", "", "", "m")),
            Message("system", "Be brief."),
            *thread[-3:][:1],  # as a store of the user's may repeat one
        ]
    )


def told(messages):
    """A result that is made up for a call that has none has a new id each time."""
    return [(m.role, m.content, m.tool_calls, m.tool_call_id) for m in messages]


@pytest.mark.parametrize("seed", range(20))
async def test_a_thread_that_grows_or_is_rewritten_gives_the_same_past(seed):
    dice, thread = random.Random(seed), [Message("user", "Hello.")]
    for _ in range(100):
        for _ in range(dice.randrange(1, 4)):
            thread.append(some_message(dice, thread))
        if dice.random() < 0.05:
            del thread[dice.randrange(1, len(thread))]

        found = past.past_of([*thread])

        afresh = past.NO_PAST.plus(thread)
        assert replace(found, for_model=[]) == replace(afresh, for_model=[])
        assert told(found.for_model) == told(history.for_model(without_asides(thread)))
        assert found.size == window.size(found.for_model)
        # Each piece counts the brackets of its own lists.
        assert await past.stored_chars([*thread]) == pytest.approx(
            history.stored_chars(thread), abs=400
        )
