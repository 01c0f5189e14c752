"""Genie's conversation API. It plays scripted answers, and runs their SQL on a `Warehouse`."""

import asyncio
import uuid
from collections import deque
from dataclasses import dataclass

from aiohttp import web

from tests.standin.workspace import WHO, refuse

SPACE_ID = "01f0a1b2c3d4e5f6a7b8c9d0e1f2a3b4"


@dataclass
class Answer:
    text: str | None = None
    queries: tuple[str, ...] = ()
    suggested: tuple[str, ...] = ()
    status: str = "COMPLETED"
    error: dict | None = None
    polls: float = 0  # that find it still at work


class GenieSpace:
    def __init__(self, warehouse):
        self.warehouse = warehouse
        self.script = deque()
        self.page_size = 100
        self.without_scope = set()  # users
        self.polled = asyncio.Event()
        self._conversations = {}  # by owner and id: the messages, by id
        self._answers = {}  # by message id
        self._results = {}  # by attachment id

    def will(self, *answers):
        self.script.extend(answers)

    def routes(self):
        space = f"/api/2.0/genie/spaces/{SPACE_ID}"
        messages = space + "/conversations/{conversation}/messages"
        attachment = messages + "/{message}/attachments/{attachment}"
        return [
            web.post(space + "/start-conversation", self.start),
            web.post(messages, self.follow_up),
            web.get(messages, self.history),
            web.get(messages + "/{message}", self.poll),
            web.get(attachment + "/query-result", self.result),
            web.post(attachment + "/execute-query", self.rerun),
        ]

    async def start(self, request):
        if request[WHO] in self.without_scope:
            return refuse(403, "PERMISSION_DENIED", "Invalid scope")
        conversation = uuid.uuid4().hex
        messages = self._conversations[request[WHO], conversation] = {}
        message = await self._ask(request, conversation, messages)
        ids = {"conversation_id": conversation, "message_id": message["message_id"]}
        return web.json_response({**ids, "message": message})

    async def follow_up(self, request):
        conversation = request.match_info["conversation"]
        return web.json_response(await self._ask(request, conversation, self._messages(request)))

    async def poll(self, request):
        message = self._messages(request)[request.match_info["message"]]
        answer = self._answers[message["message_id"]]
        answer.polls -= 1
        self.polled.set()
        if answer.polls >= 0:
            message["status"] = "ASKING_AI"
        elif "attachments" not in message:
            message |= {"status": answer.status, "attachments": self._attach(request, answer)}
            message |= {"error": answer.error} if answer.error else {}
        return web.json_response(message)

    async def history(self, request):
        newest_first = [*self._messages(request).values()][::-1]
        start = int(request.query.get("page_token", 0))
        end = start + min(int(request.query.get("page_size", 20)), self.page_size)
        more = {"next_page_token": str(end)} if end < len(newest_first) else {}
        return web.json_response({"messages": newest_first[start:end], **more})

    async def result(self, request):
        if self._messages(request)[request.match_info["message"]]["status"] != "COMPLETED":
            return refuse(400, "BAD_REQUEST", "The query result has expired.")
        statement = self._results[request.match_info["attachment"]]
        return web.json_response({"statement_response": statement.outcome})

    async def rerun(self, request):
        self._messages(request)[request.match_info["message"]]["status"] = "COMPLETED"
        return web.json_response({"statement_response": {"status": {"state": "PENDING"}}})

    def _messages(self, request):
        try:
            return self._conversations[request[WHO], request.match_info["conversation"]]
        except KeyError:
            raise web.HTTPNotFound(text="The conversation does not exist.") from None

    async def _ask(self, request, conversation, messages):
        body = await request.json()
        if body.keys() != {"content"} or not body["content"]:
            raise web.HTTPBadRequest(text="Field 'content' is required, and no other is known.")
        id = uuid.uuid4().hex
        self._answers[id] = self.script.popleft()
        messages[id] = {
            **{"id": id, "message_id": id, "conversation_id": conversation, "space_id": SPACE_ID},
            **{"status": "SUBMITTED", "created_timestamp": len(self._answers), **body},
        }
        return messages[id]

    def _attach(self, request, answer):
        attachments = []
        for sql in answer.queries:
            id = uuid.uuid4().hex
            self._results[id] = self.warehouse.run(request[WHO], {"statement": sql})
            query = {"query": sql, "description": "What you asked for."}
            attachments.append({"attachment_id": id, "query": query})
        if answer.text:
            attachments.append({"text": {"content": answer.text}})
        if answer.suggested:
            attachments.append({"suggested_questions": {"questions": answer.suggested}})
        return attachments
