"""Who a caller is, as far as rules about people go: their names and their groups."""

import inspect
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress

from appkit.core.caller import Caller
from appkit.core.principals import GROUP
from appkit.errors import Forbidden, WorkspaceError
from appkit.logs import log
from appkit.workspace.client import Workspace

KEEP_SECONDS = 300
MAX_KEPT = 10_000
MAX_PAGES = 20  # of a user's groups

Groups = Callable[[Caller], Awaitable[Iterable[str]] | Iterable[str]]


class People:
    def __init__(self, groups: Groups | None, trusts_email: bool) -> None:
        """`trusts_email` says that no client can choose its own `X-Forwarded-Email`."""
        self._groups, self._trusts_email = groups, trusts_email
        self._kept: OrderedDict[tuple[str, bool], tuple[float, set[str]]] = OrderedDict()

    def names(self, caller: Caller) -> set[str]:
        """Return the caller's names that need no look-up. A name never counts as a group."""
        given = caller.user_id, caller.email if self._trusts_email else None
        return _people(given)

    async def among(self, caller: Caller, wanted: Collection[str]) -> set[str]:
        """Return the names in `wanted` that mean the caller.

        Raises `Forbidden` if it cannot tell.
        """
        found = self.names(caller)
        wants_groups = any(name.startswith(GROUP) for name in wanted)
        if wants_groups:
            found |= await self.look_up(caller)
        looked_in_workspace = wants_groups and not self._groups
        wants_address = any("@" in name for name in {*wanted} - found)
        if wants_address and not (looked_in_workspace or self._trusts_email):
            with suppress(Forbidden):  # the workspace may vouch for an address
                found |= await self.look_up(caller, in_workspace=True)
        return found.intersection(wanted)

    async def is_among(self, caller: Caller, wanted: Collection[str]) -> bool:
        return not self.names(caller).isdisjoint(wanted) or bool(await self.among(caller, wanted))

    async def look_up(self, caller: Caller, in_workspace: bool = False) -> set[str]:
        """The caller's groups and, from the workspace, their addresses too."""
        own = None if in_workspace else self._groups
        until, found = self._kept.get(key := (caller.user_id, own is None), (0, set()))
        if time.monotonic() >= until:
            found = await (_from_function(own, caller) if own else _from_workspace(caller))
            self._kept.pop(key, None)
            self._kept[key] = time.monotonic() + KEEP_SECONDS, found
            if len(self._kept) > MAX_KEPT:
                self._kept.popitem(last=False)
        return found


async def _from_function(groups: Groups, caller: Caller) -> set[str]:
    try:
        names = await given if inspect.isawaitable(given := groups(caller)) else given
        if isinstance(names, str):
            raise TypeError("Agents(groups=...) must give a list of names, not one string")
        return _groups(names)
    except Exception as error:
        log.error("Agents(groups=...) raised", error=caller.without_token(repr(error)))
        raise _unreadable("the app's own look-up failed.") from None


async def _from_workspace(caller: Caller) -> set[str]:
    if not caller.token:  # the app's own groups are not the caller's
        raise _unreadable("the request has no token of yours. Turn on user authorization.")
    workspace = Workspace().acting_as(caller)
    try:
        me = await workspace.request("GET", "/api/2.0/preview/scim/v2/Me")
    except WorkspaceError as error:
        raise _unreadable(str(error)) from None
    found = _people([me.get("userName"), *(e.get("value") for e in me.get("emails") or ())])
    found |= _groups(group.get("display") for group in me.get("groups") or ())
    token = None
    with suppress(WorkspaceError):  # not every workspace lists the groups that groups are in
        for _ in range(MAX_PAGES):
            path = "/api/2.0/identity/me/transitive-parent-groups"
            page = await workspace.request("GET", path, params={"page_token": token})
            found |= _groups(g.get("name") for g in page.get("transitive_parent_groups") or ())
            if not (token := page.get("next_page_token")):
                break
    return found


def _people(names: Iterable[str | None]) -> set[str]:
    return {n for name in names if name and not (n := name.casefold()).startswith(GROUP)}


def _groups(names: Iterable[str | None]) -> set[str]:
    return {GROUP + name.strip().casefold() for name in names if name}


def _unreadable(why: str) -> Forbidden:
    return Forbidden(f"This needs your groups, and they cannot be read: {why}")
