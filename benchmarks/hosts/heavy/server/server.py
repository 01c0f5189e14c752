"""An app whose tools a user can make costly, for `benchmarks.heavy`."""

import os
import threading
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Any

import pydantic
from msgspec import Meta

from appkit import (
    Agents,
    Analytics,
    Approval,
    ApprovalPolicy,
    Charts,
    Documents,
    Genie,
    Hooks,
    Lakebase,
    Limits,
    McpPolicy,
    RunContext,
    Server,
    ToolContext,
    create_agent,
    create_app,
    mcp_server,
    tool,
)
from benchmarks.model import INSTRUCTIONS


class Row(pydantic.BaseModel):
    id: int
    name: str


class Report(pydantic.BaseModel):
    rows: list[Row]


@dataclass
class Line:
    code: Annotated[str, Meta(pattern="^[A-Z][0-9]+$")]
    at: datetime
    count: int = 1


@tool(approval=Approval(when=lambda args: len(args["lines"]) > 1, by=["boss"], editable=True))
async def book(lines: list[Line]) -> int:
    return sum(line.count for line in lines)


@tool(approval=Approval(by=["boss"]))
async def post(text: str) -> int:
    return len(text)


@tool
async def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"Sunny in {city}"


@tool
async def count(text: str) -> int:
    return len(text)


@tool
def endless(chars: int) -> Iterator[str]:
    while True:
        yield "x" * chars


@tool
async def endless_async(chars: int) -> AsyncIterator[str]:
    while True:
        yield "x" * chars


@tool
async def report(rows: int) -> Report:
    return Report.model_construct(rows=[Row(id=1, name="Ada")] * rows)


@tool
async def frame(columns: int) -> object:
    return pandas.DataFrame(numpy.zeros((10, columns)))


@tool(effect="read")
async def search(documents: int) -> Documents:
    return Documents({"title": f"Page {n}", "text": "word " * 200} for n in range(documents))


@tool(effect="read")
def search_in_thread(documents: int) -> Documents:
    return Documents({"title": f"Page {n}", "text": "word " * 200} for n in range(documents))


@tool(effect="read")
async def total(lines: list[Line]) -> int:
    return sum(line.count for line in lines)


@tool(effect="read")
def chart(points: int, ctx: ToolContext) -> str:
    rows = [{"x": n, "y": n % 7} for n in range(points)]
    ctx.attach("chart.png", Charts().png(rows, "line", x="x", y="y"))
    return "drawn"


class Redaction(Hooks):
    async def on_message(self, ctx: RunContext, text: str) -> str:
        return text.replace("secret", "***")


@tool
def stuck() -> None:
    threading.Event().wait()


@tool(effect="write")
def pay() -> str:
    return "paid"


tools = [
    get_weather,
    count,
    endless,
    endless_async,
    report,
    frame,
    search,
    search_in_thread,
    total,
    chart,
    stuck,
]
if url := os.environ.get("MCP_URL"):
    tools.append(mcp_server("crm", url, effect="read"))
if os.environ.get("WITH_APPROVALS"):  # a request that cannot wait for one is then refused
    tools += book, post
if os.environ.get("WITH_PANDAS"):
    import numpy
    import pandas
extras: list[Any] = []  # plugins
if os.environ.get("WITH_WORKSPACE"):
    extras += Analytics(warehouse_id="main"), Genie(spaces={"sales": "sales"})
if os.environ.get("WITH_TRACING"):
    os.environ["MLFLOW_TRACKING_URI"] = f"{os.environ['DATABRICKS_HOST']}/mlflow"
    os.environ["MLFLOW_EXPERIMENT_ID"] = "1"
tools += [each for plugin in extras for each in plugin.toolkit().values()]

exposure = {"i_understand_runs_as_service_principal": True}
agent = partial(
    create_agent,
    instructions=INSTRUCTIONS,
    tools=lambda plugins: [*tools, pay, *plugins.lakebase.toolkit().values()],
)
helpers = {"helper": agent(model="databricks-scripted")} if os.environ.get("WITH_SUB_AGENT") else {}
agents = Agents(
    agents={
        "main": agent(model="databricks-scripted", agents=helpers),
        "other": agent(model="openai:scripted"),
    },
    default_agent="main",
    admins=["boss"],
    hooks=[Redaction()] if os.environ.get("WITH_HOOKS") else [],
    mcp=McpPolicy(allow_localhost=True),
    approval=ApprovalPolicy(require_for_destructive=False),
    limits=Limits(tool_call_timeout_ms=int(os.environ.get("TOOL_TIMEOUT_MS", 300_000))),
)
app = create_app([Server(), Lakebase(expose_as_agent_tool=exposure), *extras, agents])
