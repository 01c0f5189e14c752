"""The plugin that lets agents ask Genie spaces, as the user."""

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from appkit.core.caller import Caller, WorkspaceApi
from appkit.core.files import Recipe
from appkit.core.plugin import Plugin
from appkit.core.results.conversion import Sampled
from appkit.core.results.spreadsheet import Batches
from appkit.core.results.tables import NOTE_CHARS, TablePath
from appkit.core.settings import env
from appkit.core.text import MAX_RESULT_CHARS, fitting, shorten, to_json
from appkit.core.tools import Tool, ToolContext, tool
from appkit.errors import ConfigError, ToolError, WorkspaceError
from appkit.plugins.aliases import AliasedResource, check_aliases, tools_of
from appkit.workspace import exports, statements
from appkit.workspace.client import Workspace
from appkit.workspace.tables import MAX_ROWS, table_result

SPACE_VARIABLE = "DATABRICKS_GENIE_SPACE_ID"
SCOPE = "genie"
ENDED = ("COMPLETED", "QUERY_RESULT_EXPIRED", "FAILED", "CANCELLED")
FIRST_POLL_SECONDS = 1
MAX_TEXT_CHARS = 10_000
MAX_HISTORY_PAGES = 10  # of 100 messages

Json = dict[str, Any]


@dataclass(kw_only=True, eq=False)
class Genie(Plugin):
    """`spaces` maps an alias to a space's id. Without it, the environment's is `default`."""

    spaces: Mapping[str, str] = field(default_factory=dict)

    name = "genie"

    def __post_init__(self) -> None:
        check_aliases("Genie(spaces=...)", self.spaces)

    def get_agent_tools(self) -> list[Tool]:
        spaces = self.spaces or {"default": env(SPACE_VARIABLE) or ""}
        return tools_of(_Space(alias, space) for alias, space in spaces.items() if space)

    async def setup(self, app: Any) -> None:
        if not self.get_agent_tools():
            raise ConfigError(f"Genie() has no space. Set {SPACE_VARIABLE}, or pass spaces.")


class _Space(AliasedResource):
    def __init__(self, alias: str, space_id: str) -> None:
        self.name = alias
        self.about = f"The Genie space is '{alias}'."
        self._path = f"/api/2.0/genie/spaces/{space_id}"

    def get_agent_tools(self) -> list[Tool]:
        return [replace(self.send_message, export=_export), self.get_conversation]

    @tool(name="sendMessage", effect="read", requires_user_context=True)
    async def send_message(self, content: str, ctx: ToolContext, conversationId: str = "") -> Json:
        """Ask Genie a question about the data. It answers with text, its SQL and the rows.

        Args:
            content: The question, in plain language.
            conversationId: That of an earlier answer, to follow up on it.
        """
        start = f"{self._path}/start-conversation"
        target = self._messages(conversationId) if conversationId else start
        sent = await ctx.workspace.request("POST", target, json={"content": content}, scope=SCOPE)
        ids = {"conversationId": sent["conversation_id"], "messageId": sent["message_id"]}
        path = f"{self._messages(sent['conversation_id'])}/{sent['message_id']}"
        message = await _poll(ctx.workspace, path, until=lambda reply: reply.get("status") in ENDED)
        if message["status"] in ("FAILED", "CANCELLED"):
            raise ToolError(f"Genie gave no answer: {_failure(message)} {to_json(ids)}")
        answer = ids | _words(message)
        if not (queries := [a for a in message.get("attachments", ()) if "query" in a]):
            return answer
        room = (MAX_RESULT_CHARS - len(to_json(answer)) - NOTE_CHARS) // len(queries)
        expired = message["status"] == "QUERY_RESULT_EXPIRED"
        first, *others = [await _result(ctx, path, query, expired, room) for query in queries]
        recipes: dict[TablePath, Recipe] = {**first.recipes}
        for position, other in enumerate(others):
            recipes |= {("moreResults", position, *at): how for at, how in other.recipes.items()}
        more = {"moreResults": [*map(dict, others)]} if others else {}
        return Sampled(answer | first | more, recipes)

    @tool(name="getConversation", effect="read", requires_user_context=True, auto_inheritable=True)
    async def get_conversation(self, conversationId: str, ctx: ToolContext) -> Json:
        """Read the questions, answers and SQL of an earlier conversation with Genie."""
        path, messages, token = self._messages(conversationId), [], None
        for _ in range(MAX_HISTORY_PAGES):
            page = await _get(ctx.workspace, path, page_size=100, page_token=token)
            messages += page.get("messages", ())
            if not (token := page.get("next_page_token")):
                break
        messages.sort(key=lambda message: message.get("created_timestamp", 0), reverse=True)
        kept = fitting(map(_summary, messages), MAX_RESULT_CHARS - NOTE_CHARS)
        history: Json = {"conversationId": conversationId, "messages": kept[::-1]}
        if token or len(kept) < len(messages):
            history["note"] = f"The conversation was cut to {len(kept)} of its messages."
        return history

    def _messages(self, conversation: str) -> str:
        if not re.fullmatch(r"[\w-]{1,128}", conversation, re.ASCII):  # it becomes part of a URL
            raise ToolError("conversationId must be one that sendMessage returned.")
        return f"{self._path}/conversations/{conversation}/messages"


async def _export(recipe: Recipe, caller: Caller) -> Batches:
    """Yield all of a result's rows. Genie keeps only the start, so a long one is run again."""
    api, path = Workspace(caller=caller), recipe["attachment"]
    statement = None if recipe["truncated"] else await _kept_result(api, path)
    if not statement or statement.get("manifest", {}).get("truncated"):
        download = await api.request("POST", f"{path}/downloads", scope=SCOPE)
        proof = {"download_id_signature": download["download_id_signature"]}
        statement = await _statement(api, f"{path}/downloads/{download['download_id']}", **proof)
    async with aclosing(exports.batches_of(api, statement)) as batches:
        async for batch in batches:
            yield batch


async def _get(api: WorkspaceApi, path: str, kind: Any = Any, **params: object) -> Any:
    return await api.request("GET", path, kind=kind, params=params, scope=SCOPE)


async def _poll(
    api: WorkspaceApi, path: str, until: Callable[[Json], bool], kind: Any = Any, **params: object
) -> Json:
    waits = statements.pauses(FIRST_POLL_SECONDS)
    while True:
        reply: Json = await _get(api, path, kind, **params)
        if until(reply):
            return reply
        await asyncio.sleep(next(waits))


async def _statement(api: WorkspaceApi, path: str, **params: object) -> Json:
    """The statement behind a result or a download, once it has ended."""

    def has_run(reply: Json) -> bool:
        statement = reply.get("statement_response")
        return not statement or statement["status"]["state"] not in statements.UNFINISHED

    reply = await _poll(api, path, has_run, statements.RawRowsReply, **params)
    if not reply.get("statement_response"):
        raise WorkspaceError("Genie sent no rows.")
    return dict(reply["statement_response"])


async def _kept_result(api: WorkspaceApi, attachment: str) -> Json:
    """Fetch the result that Genie has kept. If that has expired, run its query again."""
    with suppress(WorkspaceError):  # any other cause comes up again below
        statement = await _statement(api, f"{attachment}/query-result")
        statements.check(statement)
        return statement
    await api.request("POST", f"{attachment}/execute-query", scope=SCOPE)
    return await _statement(api, f"{attachment}/query-result")


async def _result(
    ctx: ToolContext, message: str, attachment: Json, expired: bool, room: int
) -> Sampled:
    """Fetch a query's rows. If that fails, a note says so, and the rest of the answer stands."""
    path = f"{message}/attachments/{attachment['attachment_id']}"
    query = attachment["query"]
    about = {k: shorten(query[k], room // 8) for k in ("description", "query") if query.get(k)}
    truncated = bool(query.get("query_result_metadata", {}).get("is_truncated"))
    recipe = {"attachment": path, "truncated": truncated}
    try:
        if expired:
            await ctx.workspace.request("POST", f"{path}/execute-query", scope=SCOPE)
        statement = await _statement(ctx.workspace, f"{path}/query-result")
        table = await statements.result_of(ctx.workspace, statement, MAX_ROWS)
        table.truncated = table.truncated or truncated
        sample = await table_result(table, recipe, room - len(to_json(about)))
        return Sampled(about | sample, sample.recipes)
    except ToolError as error:
        return Sampled(about | {"note": f"The rows could not be read. {error}"}, {})


def _words(message: Json) -> Json:
    texts, suggested = [], []
    for attachment in message.get("attachments", ()):
        texts.append(attachment.get("text", {}).get("content"))
        suggested += attachment.get("suggested_questions", {}).get("questions", ())
    words = {"text": "\n\n".join(filter(None, texts)), "suggestedQuestions": suggested}
    return {name: shorten(value, MAX_TEXT_CHARS) for name, value in words.items() if value}


def _summary(message: Json) -> Json:
    queries = [a["query"].get("query") for a in message.get("attachments", ()) if "query" in a]
    summary = {
        "messageId": message.get("message_id"),
        "status": message.get("status"),
        "question": message.get("content"),
        "text": _words(message).get("text"),
        "queries": queries,
        "error": message.get("error") and _failure(message),
    }
    return {name: shorten(value, MAX_TEXT_CHARS) for name, value in summary.items() if value}


def _failure(message: Json) -> str:
    error = message.get("error", {})
    return f"{error.get('error') or 'it stopped'} ({error.get('type') or message['status']})."
