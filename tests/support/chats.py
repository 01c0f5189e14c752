"""Reads chats and threads in forms that a test can compare whole."""

import json

from appkit.client import Chat

DELTA = "response.output_text.delta"
PENDING = "appkit.approval_pending"


def kinds(chat):
    return [event["type"] for event in chat.events]


def outputs(chat):
    return [call.output for call in chat.tool_calls]


def items(chat, kind):
    """The finished items of one type, such as `function_call`."""
    done = (event["item"] for event in chat.events if event["type"] == "response.output_item.done")
    return [item for item in done if item["type"] == kind]


def transcript(chat):
    """All that a reader saw, a line for each thing said, called, returned, asked and decided."""
    story, saying = [], None
    for event in chat.events:
        item = event.get("item", {})
        speaker = item.get("agent") or event.get("agent")
        prefix = f"[{speaker}] " if speaker else ""
        if event["type"] in (DELTA, "appkit.subagent.delta"):
            message = event.get("item_id") or event["parent_call_id"]
            if message != saying:
                story.append(f"{prefix}says ")
            story[-1] += event["delta"]
            saying = message
        elif line := _line(event):
            story.append(prefix + line)
            saying = None
    return story


def _line(event):
    match event:
        case {"type": "response.output_item.done", "item": {"name": name, "arguments": arguments}}:
            listed = ", ".join(f"{key}={value!r}" for key, value in json.loads(arguments).items())
            return f"calls {name}({listed})"
        case {"type": "response.output_item.done", "item": {"output": output, "is_error": failed}}:
            return f"gets {'error: ' if failed else ''}{output}"
        case {"type": "appkit.approval_pending", "tool_name": name}:
            return f"asks for {name}"
        case {"type": "appkit.approval_resolved", "decision": decision}:
            return f"decision: {decision}"
        case {"type": "response.completed"}:
            return "completed"
        case {"type": "response.incomplete", "response": response}:
            return f"incomplete: {response['incomplete_details']['reason']}"
        case {"type": "error", "error": error}:
            return f"failed: {error}"


async def resumed(client, stream_id, after=-1):
    return Chat(client, await client.open("GET", f"streams/{stream_id}", params={"after": after}))


async def threads(client):
    return (await client.request("GET", "threads"))["threads"]


async def lines(client, thread_id):
    """A thread's messages, each with the ending that it carries."""

    def line(message):
        outcome = message.get("outcome")
        ending = f" ({outcome.get('reason', outcome['status'])})" if outcome else ""
        return f"{message['role']}: {message['content']}{ending}"

    return [line(message) for message in (await client.thread(thread_id))["messages"]]
