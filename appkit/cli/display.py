"""Shows a turn's events in a terminal. Text from a model or a tool is only ever text here."""

import json
import sys
import time
from typing import Any

from rich.console import Console
from rich.status import Status

from appkit.client import Chat, Payload
from appkit.core.text import printable, spelled

ERROR_LINES = 5

_DECISIONS = {
    "approve": "Approved.",
    "deny": "Denied.",
    "expired": "Denied: the time to approve it ran out.",
    "cancelled": "Not run.",
}
_REASONS = {
    "cancelled": "Cancelled.",
    "interrupted": "Interrupted: a newer message took over the thread, or the run was lost.",
    "max_output_tokens": "Cut off: the answer reached the agent's max_tokens.",
    "max_steps": "Cut off: the agent used all of its max_steps.",
    "content_filter": "Cut off by a content filter: the model's, or one of the app's hooks.",
}


class Display:
    """Answers go to standard output and all else to standard error, so that a pipe gets answers."""

    def __init__(self) -> None:
        self._answers = Console(highlight=False)
        # Text may be taken back until its turn ends, and a pipe's reader would never know.
        self._streams = sys.stdout.isatty()
        self._notes = Console(highlight=False, stderr=True)
        self._spinner = Status("", console=self._notes)
        self._open_line: Console | None = None
        self._speaker: object = None
        self._calls: dict[str, str] = {}  # names, by call id

    def note(self, text: str, style: str = "dim") -> None:
        self.settle()
        self._notes.out(printable(text), style=style)

    def wait(self) -> None:
        self.settle()
        if self._notes.is_interactive:
            self._spinner.start()

    def settle(self) -> None:
        """Leave the cursor at the start of a clean line."""
        self._spinner.stop()
        if self._open_line:
            self._open_line.out()
        self._open_line = self._speaker = None

    def show(self, event: Payload) -> None:
        match event.get("type"):
            case "response.output_text.delta" if self._streams:
                self._stream(self._answers, event["item_id"], "", event["delta"])
            case "appkit.subagent.delta":
                lead = f"  [{event['agent']}] "
                text = event["delta"].replace("\n", "\n    ")
                self._stream(self._notes, event["parent_call_id"], lead, text, "dim")
            case "response.output_item.done" if "call_id" in event["item"]:
                self._tool_item(event["item"])
                self.wait()
            case "appkit.approval_pending":
                self.approval(event)
            case "appkit.approval_resolved":
                self.note(_DECISIONS.get(event["decision"], "Settled."), "yellow")
                self.wait()
            case "appkit.resumed" if event["discarded_item_ids"]:
                self.note("The run was cut off. It drops its unfinished text, and answers anew.")
                self.wait()
            case "appkit.trimmed" if event.get("summarised") and not event.get("agent"):
                self.note("The thread is long, so the model sees a summary of its start.")
                self.wait()
            case "appkit.trimmed" if not event.get("agent"):
                self.note("The thread is too long for the model, which sees only part of it.")
                self.wait()
            case "appkit.tools_unavailable":
                self.note(f"The tools of {event['server']} are unavailable: {event['reason']}.")
                self.wait()
            case "appkit.notice":
                self.note(event["text"], "yellow")
                self.wait()
            case "appkit.fallback":
                self.note(f"{event['down']} is down, so {event['model']} answers.")
                self.wait()
            case "appkit.sources":
                for source in event["sources"]:
                    where = " ".join(f"{source.get('title', '')} {source.get('url', '')}".split())
                    self.note(f"[{source['number']}] {where}")
            case "appkit.waiting":
                self.note("The next tool acts as you, and waits for a request with your token.")
                self.wait()
            case "appkit.retrying":
                self.note(f"The model did not answer. Retrying in {event['wait_ms'] / 1000:.1f} s.")
                self.wait()

    def ending(self, chat: Chat) -> None:
        if not self._streams:
            for message in chat.messages:
                self._stream(self._answers, "answer", "", message)
                self.settle()
        if chat.status == "failed":
            self.note(f"Failed: {chat.error}", "red")
        elif chat.status == "incomplete":
            self.note(_REASONS.get(chat.reason or "", f"Cut off: {chat.reason}"), "yellow")

    def _stream(self, to: Console, speaker: str, lead: str, text: str, style: str = "") -> None:
        if speaker != self._speaker:
            self.settle()
            self._speaker, text = speaker, lead + text
        to.out(printable(text), end="", style=style)
        self._open_line = None if text.endswith("\n") else to

    def _tool_item(self, item: Payload) -> None:
        lead = f"  [{item['agent']}] " if item.get("agent") else ""
        if item["type"] == "function_call":
            self._calls[item["call_id"]] = item["name"]
            self._preview(lead, f"→ {item['name']} {item['arguments']}", "cyan")
        else:
            mark, style = ("✗", "red") if item.get("is_error") else ("←", "dim")
            name = self._calls.pop(item["call_id"], "")
            self._preview(lead, f"{mark} {name}: {item['output']}", style)

    def _preview(self, lead: str, text: str, style: str) -> None:
        """Show one line of the text, or a few lines of an error."""
        line = printable(lead + " ".join(text.split()))
        room = self._notes.width * (ERROR_LINES if style == "red" else 1) - 1
        self.note(line if len(line) <= room else f"{line[:room]}…", style)

    def approval(self, event: Payload) -> None:
        seconds = max(0, round(event["expires_at"] / 1000 - time.time()))
        whose = (
            f"the approval of {' or '.join(event['by'])}" if event.get("by") else "your approval"
        )
        within = f"{seconds} s" if seconds < 7200 else f"{seconds // 3600} hours"
        self.note(f"{event['tool_name']} needs {whose} within {within}:", "bold yellow")
        self.note(_in_full(event["args"]), "yellow")


def _in_full(arguments: dict[str, Any]) -> str:
    """Show every character that the user is asked to approve, even the invisible ones."""
    text = json.dumps(arguments, indent=2, ensure_ascii=False)
    return "".join(c if c.isprintable() or c == "\n" else spelled(c) for c in text)
