"""Finds out whether a client has changed its earlier messages, and applies the changes to a branch.

A stored text has passed the `on_message` hooks, and nothing of its first form is kept. So a text
that differs is screened again, and only then compared. No text of the client's leaves this module
unscreened.
"""

import re
from collections.abc import AsyncIterable, Hashable, Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from appkit.concurrency.pacing import off_loop, off_loop_if_long
from appkit.core import history
from appkit.core.files import File, FileGone
from appkit.core.messages import Message
from appkit.core.recent import RecentPerLoop
from appkit.runtime.admission import Screen, refuse_if_day_is_spent, screen_of
from appkit.runtime.turn import Turn
from appkit.web.bodies import QUICK_BYTES
from appkit.web.context import supervisor_of
from appkit.web.files import attachment
from appkit.web.protocols.client_messages import (
    FILE_GONE,
    FILE_LEFT_OUT,
    ClientFile,
    check_length,
    content_of,
    files_of,
    text_of,
    with_files,
)
from appkit.web.protocols.comparing import Difference, compare, is_part_of
from appkit.web.protocols.large_bodies import Spool
from appkit.web.protocols.placement import Placement, off_loop_if_large

NOT_MATCHED = (
    "Some earlier messages of this request could not be matched to the conversation, "
    "so the model read the stored ones. To change them, send the whole history."
)

_TIME = re.compile(r"\d:\d\d")

# A history comes again with each turn. This spares its hooks and its files from a second check.
_unchanged = RecentPerLoop[bool](max_size=20_000, seconds=3600)


class Edits:
    """What one request has changed. `find` fills it in."""

    def __init__(self, request: web.Request, spool: Spool, turn: Turn) -> None:
        self._request, self._spool, self._turn = request, spool, turn
        self._screens: dict[tuple[str, str], Screen] = {}
        self._texts: Sequence[Difference] = ()
        self._files: Sequence[Difference] = ()

    async def find(self, place: Placement) -> Placement:
        """Return where the request belongs, which is in a branch if it has changed something."""
        if not ((thread := place.thread) and place.known):
            return place
        comparing = compare, place.known, thread, place.end
        # Even a short history may have to be looked for in long answers.
        if sum(len(m.content) for m in thread.messages if m.role == "assistant") > QUICK_BYTES:
            found = await off_loop(*comparing)
        else:
            found = await off_loop_if_large(self._request, [thread], *comparing)
        if found.has_insertions:  # the agent's steps have no sure place between those
            return place._replace(new=[*place.known, *place.new], end=0, known=())
        if found.has_strays:
            self._turn.notices = [*self._turn.notices, NOT_MATCHED]
        self._files = [each for each in found.files if await self._has_other_files(each)]
        for difference in found.texts:
            if await self._has_other_text(difference, thread.id):
                # All are screened anew, since a hook's tokens may hold only within one thread.
                self._texts = found.texts
                break
        return place._replace(must_branch=True) if self._texts or self._files else place

    async def changed(self, thread_id: str) -> Mapping[str, Mapping[str, Any]]:
        """The new fields of each changed message, by its id, for the branch `thread_id`."""
        changes: dict[str, dict[str, Any]] = {}
        for sent, (*steps, last), agent in self._texts:
            check_length(sent)
            self._spool.require_whole("messages", sent.text)
            text = await (await self._screen(agent, thread_id))(sent.text)
            changes |= {step.id: {"content": ""} for step in steps}
            changes[last.id] = {"content": text + FILE_GONE * last.content.endswith(FILE_GONE)}
        if self._files:
            turn, questions = self._turn, [each.sent for each in self._files]
            found = await files_of(self._request, questions, self._spool, are_earlier=True)
            for (sent, [stored], _), files in zip(self._files, found, strict=True):
                text = changes.get(stored.id, {}).get("content", stored.content)
                new = with_files(replace(stored, content=text.removesuffix(FILE_GONE)), sent, files)
                changes[stored.id] = {"content": new.content, "files": new.files}
                turn.files |= {file.id: file for file in files}
                if len(files) < len(sent.files):
                    turn.notices = [*dict.fromkeys([*turn.notices, FILE_LEFT_OUT])]
        return changes

    async def _screen(self, agent_id: str, thread_id: str) -> Screen:
        """The hooks of the agent that first took a message. Another's would undo a redaction."""
        if (agent_id, thread_id) not in self._screens:
            app, turn = supervisor_of(self._request), self._turn
            await refuse_if_day_is_spent(app.services, turn.caller)
            agent = app.registry.agents.get(agent_id) or app.registry.find(turn.agent)
            self._screens[agent_id, thread_id] = screen_of(turn, agent, app.services, thread_id)
        return self._screens[agent_id, thread_id]

    async def _has_other_text(self, difference: Difference, thread_id: str) -> bool:
        sent, stored, agent = difference
        if _unchanged.get(key := _key(stored[-1], sent.text)):
            return False
        check_length(sent)
        screen, is_answer = await self._screen(agent, thread_id), sent.role == "assistant"
        ours = history.answer_text(stored).strip() if is_answer else text_of(stored[0])
        if (once := (await screen(sent.text)).strip()) == sent.text.strip():
            return True
        if once != ours:
            twice = (await screen(sent.text)).strip()
            texts = sent.text, once, twice, ours
            if await off_loop_if_long(sum(map(len, texts)), _is_edit, *texts, is_answer):
                return True
        _unchanged.keep(key, True, 1)
        return False

    async def _has_other_files(self, difference: Difference) -> bool:
        """Clients leave files out of a history to save bytes, so that alone is no change."""
        sent, [stored], _ = difference
        if _unchanged.get(key := _key(stored, tuple(sent.files))):
            return False
        digests: set[bytes] | None = None
        for file in sent.files:
            if file.our_id:
                if await self._is_new(file.our_id, stored):
                    return True
            elif file.is_elsewhere:  # it is never fetched, so only the count tells
                if len(sent.files) > len(stored.files):
                    return True
            else:
                digests = digests or await self._digests(stored)
                if await self._digest_of(file) not in digests:
                    return True
        _unchanged.keep(key, True, 1)
        return False

    async def _is_new(self, file_id: str, stored: Message) -> bool:
        if any(ref.id == file_id for ref in stored.files):
            return False
        return not stored.content.endswith(FILE_GONE) or bool(await self._stored(file_id))

    async def _stored(self, file_id: str) -> File | None:
        try:
            return await attachment(self._request, file_id)
        except FileGone:
            return None

    async def _digests(self, message: Message) -> set[bytes]:
        files = [await self._stored(ref.id) for ref in message.files if ref.size is not None]
        return {await _digest(file.chunks()) for file in files if file}

    async def _digest_of(self, file: ClientFile) -> bytes:
        return await _digest(content_of(file, self._spool)[-1])


def applied(messages: Sequence[Message], changes: Mapping[str, Mapping[str, Any]]) -> list[Message]:
    return [replace(m, **changes[m.id]) if m.id in changes else m for m in messages]


def _key(stored: Message, sent: Hashable) -> Hashable:
    """An id that is made from a client's comes again if its conversation is deleted."""
    return stored.id, stored.created_at, hash(sent)


def _is_edit(sent: str, once: str, twice: str, stored: str, is_answer: bool) -> bool:
    """Judge a text that the hooks have rewritten twice, neither time to its stored form.

    A hook that writes random tokens or the time never gives that form again. Then only the client's
    own words can tell, and only if the hook treats those alike each time.
    """
    if is_answer and is_part_of(once, stored):
        return False
    if once == twice and len(_TIME.findall(once)) <= len(_TIME.findall(sent)):
        return True
    own = {*sent.split()}
    return _outline(once, own) == _outline(twice, own) != _outline(stored, own)


def _outline(text: str, own: set[str]) -> list[str | None]:
    """The client's own words in a text, with one None for each stretch of others."""
    stretches = groupby(text.split(), own.__contains__)
    return [word for is_own, words in stretches for word in (words if is_own else [None])]


async def _digest(chunks: AsyncIterable[bytes]) -> bytes:
    digest = sha256()
    async for chunk in chunks:
        digest.update(chunk)
    return digest.digest()
