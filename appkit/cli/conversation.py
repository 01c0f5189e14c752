"""The turns of `appkit chat`: what the user types, attaches, approves, cancels and saves."""

import asyncio
import shlex
import signal
import sys
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from decimal import Decimal
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from prompt_toolkit import PromptSession
from prompt_toolkit.input.typeahead import clear_typeahead
from prompt_toolkit.output import create_output

from appkit.cli.display import Display
from appkit.client import ApiError, Chat, Client, Payload
from appkit.concurrency.blocking import in_thread
from appkit.core.files import MAX_FILES, File, file_name
from appkit.core.messages import FileRef
from appkit.core.text import to_json
from appkit.errors import AppKitError, ConfigError

INBOX, ATTACH, SAVE, HELP, EXIT = "/approvals", "/attach", "/save", "/help", "/exit"
SKILLS_SECONDS = 3
COMMANDS = f"""\
{ATTACH} PATH    Sends a file with your next message
{SAVE} [FOLDER]  Saves the files that the agent last gave
{INBOX}      Goes through the requests that you may decide
/NAME           Forces the skill of that name, for the message that follows it
{EXIT}           Leaves, as Ctrl-D does"""


class Interrupted(Exception):
    """Ctrl-C. A KeyboardInterrupt would stop the event loop."""


class Keyboard:
    def __init__(self) -> None:
        output = create_output(always_prefer_tty=True)
        self._messages = PromptSession[str](output=output, interrupt_exception=Interrupted)
        self._answers = PromptSession[str](output=output, interrupt_exception=Interrupted)

    async def message(self) -> str:
        return await self._messages.prompt_async([("bold ansigreen", "> ")], handle_sigint=False)

    async def answer(self, question: str, default: str = "") -> str | None:
        """Ask a question and return what is typed, or None after Ctrl-D."""
        self._forget_earlier_keys()
        try:
            typed = await self._answers.prompt_async(question, default=default, handle_sigint=False)
        except EOFError:
            return None
        return typed.strip()

    def _forget_earlier_keys(self) -> None:
        """Discard what was typed before the question, so that it cannot answer it."""
        keys = self._answers.input
        clear_typeahead(keys)
        with keys.raw_mode():
            while keys.read_keys():
                pass


class TerminalChat:
    def __init__(self, client: Client, agent: str, save_to: Path | None) -> None:
        self._client = client
        self._agent = agent
        self._thread_id: str | None = None
        self._attached: list[FileRef] = []  # for the next message
        self._given: list[File] = []  # the files of the last answer that had any
        self._save_to = save_to
        self._display = Display()
        self._keyboard = Keyboard() if sys.stdin.isatty() else None

    async def run(self) -> bool:
        """Chat until the input ends.

        Returns False if a piped message did not get a whole answer.
        """
        if self._keyboard:
            await self._read_keyboard(self._keyboard)
            return True
        while line := await in_thread(sys.stdin.readline):
            command = line.strip().partition(" ")[0]
            if command in (ATTACH, SAVE, HELP, EXIT):
                self._display.note(f"{command} is a command only at a terminal, so it is sent.")
            if command and not await self._turn(line.strip()):
                return False
        return True

    async def attach(self, paths: Sequence[Path]) -> None:
        if len(self._attached) + len(paths) > MAX_FILES:
            raise ConfigError(f"A message can have at most {MAX_FILES} files.")
        for path in paths:
            self._attached.append(file := await self._client.upload(path))
            self._display.note(f"{file.name} goes with your next message.")

    async def _read_keyboard(self, keyboard: Keyboard) -> None:
        self._display.note(
            f"Chatting with {self._agent}. Ctrl-C cancels an answer; Ctrl-D leaves; "
            f"{HELP} lists commands."
        )
        while True:
            self._display.note("")
            try:
                message = await keyboard.message()
            except Interrupted:
                self._display.note("Ctrl-D leaves.")
            except EOFError:
                return
            else:
                # Only here: piped text may be anyone's, and must not name files of this machine.
                command, _, rest = message.strip().partition(" ")
                if command in (ATTACH, SAVE):
                    with suppress(Interrupted):
                        await _interruptible(self._file_command(command, rest.strip()))
                elif command in (HELP, EXIT) and not await self._is_skill(command[1:]):
                    if command == EXIT:
                        return
                    self._display.note(COMMANDS)
                elif command or self._attached:
                    await self._turn(message)

    async def _is_skill(self, name: str) -> bool:
        with suppress(ApiError, TimeoutError):  # an app that is down must not keep the user here
            async with asyncio.timeout(SKILLS_SECONDS):
                config = await self._client.request("GET", "config")
            skills = config["plugins"]["agents"]["skills"].get(self._agent, ())
            return any(skill["name"] == name for skill in skills)
        return False

    async def _file_command(self, command: str, rest: str) -> bool:
        """Carry out /attach or /save. On failure, tell the user and return False."""
        try:
            if command == SAVE and self._given:
                for file in self._given:
                    self._display.note(f"Saved {await _save(file, Path(rest))}")
            elif command == SAVE:
                self._display.note("The agent has given no files.")
            elif rest:
                await self.attach(await in_thread(_typed_paths, rest))
            else:
                self._display.note(f"Write {ATTACH} and the path of a file.")
        except AppKitError as error:
            self._display.note(str(error), "red")
            return False
        return True

    async def _turn(self, message: str) -> bool:
        if message.strip() == INBOX:
            return await self._show_inbox()
        self._display.wait()
        # A task of its own, so that an early Ctrl-C still learns which run to cancel.
        starting = asyncio.create_task(
            self._client.chat(
                message, agent=self._agent, thread_id=self._thread_id, files=self._attached
            )
        )
        try:
            try:
                return await _interruptible(self._follow(starting))
            except Interrupted:
                await _interruptible(self._follow(starting, cancel=True))
        except Interrupted:
            starting.cancel()
            self._display.note("Stopped waiting. The app may still be answering.", "yellow")
        except ApiError as error:
            self._display.note(str(error), "red")
            if error.status == 404:  # an upload has expired, and would spoil each later message
                self._attached = []
        finally:
            self._display.settle()
        return False

    async def _follow(self, starting: asyncio.Task[Chat], cancel: bool = False) -> bool:
        chat = await asyncio.shield(starting)
        self._attached = []
        try:
            if cancel:
                await chat.cancel()
            async for event in chat:
                self._display.show(event)
                if event.get("type") == "appkit.approval_pending" and not (
                    cancel or event.get("by")
                ):
                    await self._decide(event)
        finally:
            self._thread_id = chat.thread_id or self._thread_id
        self._display.ending(chat)
        self._given = chat.files or self._given
        if chat.files and self._save_to and not cancel:
            return await self._file_command(SAVE, str(self._save_to)) and chat.status == "completed"
        if chat.files:
            how = f"{SAVE} [FOLDER]" if self._keyboard else "--save-to FOLDER"
            self._display.note(f"Files: {', '.join(f.name for f in chat.files)}. {how} saves them.")
        return chat.status == "completed"

    async def _decide(self, pending: Payload, may_skip: bool = False) -> None:
        """Ask about an approval.

        Only a bare yes or an edit approves, since words after a yes may be a condition. Words after
        a no are the reason. Anything else is asked again.
        """
        if not self._keyboard:
            self._display.note("Piped input cannot approve a call.", "yellow")
            await self._client.decide(pending, False)
            return
        choices = ("y/n" if may_skip else "y/N") + ("/e to edit" if pending.get("editable") else "")
        while True:
            answer = await self._keyboard.answer(f"Approve? [{choices}] ") or ""
            if may_skip and not answer:
                return
            word, _, reason = answer.partition(" ")
            edits = answer.lower() in ("e", "edit") and bool(pending.get("editable"))
            approve, args = edits or answer.lower() in ("y", "yes"), None
            if answer and not approve and word.lower().rstrip(",:.") not in ("n", "no"):
                self._display.note("Type y alone to approve, or n and perhaps a reason.", "yellow")
                continue
            try:
                if edits:
                    typed = await self._keyboard.answer("Arguments: ", to_json(pending["args"]))
                    args = _exactly(typed or "")
                if not await self._client.decide(
                    pending, approve, args=args, reason=reason or None
                ):
                    self._display.note("It has been settled already.", "yellow")
                return
            except (ValueError, ApiError) as error:
                if isinstance(error, ApiError) and error.status != 400:
                    raise
                self._display.note(str(error), "red")

    async def _show_inbox(self) -> bool:
        try:
            return await self._inbox()
        except (Interrupted, ApiError) as error:
            self._display.note(str(error), "red")
            return False

    async def _inbox(self) -> bool:
        waiting = await self._client.approvals()
        self._display.note(f"{len(waiting)} request(s) for your approval. Enter skips one.")
        for pending in waiting:
            self._display.note(
                f"\nFrom {pending['requested_by_email'] or pending['requested_by']}:"
            )
            self._display.approval(pending | {"by": None})
            if self._keyboard:
                await self._decide(pending, may_skip=True)
        return True


def _exactly(text: str) -> Payload:
    """Parse edited arguments. A number that a float would round is kept as a string."""

    def number(digits: str) -> float | str:
        return float(digits) if Decimal(digits) == Decimal(repr(float(digits))) else digits

    return msgspec.json.Decoder(Payload, float_hook=number).decode(text)


async def _interruptible(work: Coroutine[Any, Any, bool]) -> bool:
    """Run `work`. Ctrl-C cancels it and raises `Interrupted`."""
    loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
    before = signal.signal(signal.SIGINT, lambda *_: loop.call_soon_threadsafe(task.cancel))
    try:
        await asyncio.wait([task])
    finally:
        signal.signal(signal.SIGINT, before)
    if task.cancelled():
        raise Interrupted
    return task.result()


def _typed_paths(text: str) -> list[Path]:
    """Read one bare path, or several that a terminal quoted when dragged in. It blocks."""
    if (whole := Path(text)).expanduser().exists():
        return [whole]
    try:
        return [*map(Path, shlex.split(text))]
    except ValueError:
        return [whole]


async def _save(file: File, folder: Path) -> Path:
    """Download a file into a folder, and never overwrite one that is there."""
    try:
        path, out = await in_thread(_create, folder, file.name)
        try:
            async for chunk in file.chunks():
                await in_thread(out.write, chunk)
            await in_thread(out.flush)
        except BaseException:  # half a file could be mistaken for the whole
            await in_thread(path.unlink)
            raise
        finally:
            await in_thread(out.close)
    except OSError as error:
        raise ConfigError(f"Cannot save '{file.name}' in {folder}: {error.strerror}.") from None
    return path


def _create(folder: Path, given: str) -> tuple[Path, BinaryIO]:
    """Open a new file. The name may come from a model, so it is never hidden, as `.env` is."""
    (folder := folder.expanduser()).mkdir(parents=True, exist_ok=True)
    name = Path(file_name(given).replace(":", "_").lstrip(". "))
    for number in count(1):
        path = folder / (name if number == 1 else f"{name.stem} ({number}){name.suffix}")
        try:
            return path, path.open("xb")
        except FileExistsError:
            continue
    raise AssertionError
