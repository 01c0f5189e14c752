"""What is remembered of a user, for them to see and delete."""

from aiohttp import web

from appkit.errors import NotFound
from appkit.runtime.failures import store_call
from appkit.stores.memories import Memories
from appkit.web.context import path_id, supervisor_of
from appkit.web.identity import get_caller
from appkit.web.replies import json_reply

routes = web.RouteTableDef()


@routes.get("/api/agents/memories")
async def list_memories(request: web.Request) -> web.Response:
    return json_reply({"memories": await store_call(_memories_of(request).all())})


@routes.delete("/api/agents/memories/{id}")
async def delete_memory(request: web.Request) -> web.Response:
    if not await store_call(_memories_of(request).delete(path_id(request))):
        raise NotFound("Memory not found")
    return json_reply({"deleted": True})


def _memories_of(request: web.Request) -> Memories:
    return Memories(supervisor_of(request).ledger.database, get_caller(request).user_id)
