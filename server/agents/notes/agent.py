"""An agent whose tool changes something, so that each call waits for the user's approval."""

from collections import defaultdict

from appkit import ToolContext, create_agent, tool

notes: defaultdict[str, list[str]] = defaultdict(list)  # a real tool would use a database


@tool(effect="write")
async def save_note(text: str, ctx: ToolContext) -> str:
    """Save a note for the user.

    Args:
        text: The text of the note.
    """
    notes[ctx.user_id].append(text)
    return f"Saved as note {len(notes[ctx.user_id])}, until the server restarts."


agent = create_agent(
    instructions="You are a helpful assistant. Use save_note when the user asks to save a note.",
    tools=[save_note],
    base_system_prompt=False,
)
