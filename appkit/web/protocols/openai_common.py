"""What OpenAI's two APIs share. What we cannot honour is refused by name; the rest is ignored."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct, field

from appkit.core.messages import FileRef, Outcome
from appkit.core.notes import CallerTool
from appkit.core.results.sources import Citation
from appkit.errors import AppKitError, InvalidField, NotFound, Unavailable, available
from appkit.runtime.answer import Answer, MadeCall, tool_problems
from appkit.runtime.runs import RunReader
from appkit.web.bodies import Id, MlflowRunId
from appkit.web.context import agents_of, supervisor_of
from appkit.web.files import described
from appkit.web.identity import get_caller
from appkit.web.protocols.client_messages import ClientMessage
from appkit.web.protocols.submission import Submission
from appkit.web.replies import is_ai_sdk
from appkit.web.sse import CUT_OFF, Payload

TokenLimit = Annotated[int, Meta(ge=1, le=10_000_000)]


class Function(Struct):
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(Function):
    type: str = "function"
    function: Function | None = None  # chat completions nest it


class Format(Struct):
    type: str = "text"
    schema: dict[str, Any] | None = None
    json_schema: "Format | None" = None  # chat completions nest it


class _Context(Struct):
    conversation_id: Id | int | None = None


class OpenAiBody(Struct, kw_only=True):
    model: str | None = None
    stream: bool | None = None
    store: bool | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    mlflow_run_id: MlflowRunId = field(default="", name="mlflowRunId")
    # Databricks' clients send these two. Others use `context` for text of their own.
    custom_inputs: dict[str, Any] | None = None
    context: _Context | str | list[Any] | None = None

    @property
    def params(self) -> dict[str, Any]:
        return without_none(temperature=self.temperature, top_p=self.top_p)

    def submission_of(self, sent: Sequence[ClientMessage], agent: str | None) -> Submission:
        inputs = self.custom_inputs or {}
        named = self.context.conversation_id if isinstance(self.context, _Context) else None
        conversation = named or inputs.get("session_id")
        return Submission(
            messages=sent,
            agent=agent,
            conversation=str(conversation) if isinstance(conversation, str | int) else None,
            store=self.store is not False,
            params=self.params,
            inputs=inputs,
            tools=self._callers_tools(),
            mlflow_run_id=self.mlflow_run_id or None,
        )

    def _callers_tools(self) -> list[CallerTool]:
        tools = self.tools or []
        other = next((tool.type for tool in tools if tool.type != "function"), None)
        refuse_unsupported(
            tools=other and f"a tool of yours must be a function, and one is '{other}'",
            tool_choice=self.tool_choice not in (None, "auto", "none")
            and "the model is never forced to call a tool. For typed output, send a JSON schema",
            parallel_tool_calls=bool(tools)
            and self.parallel_tool_calls is False
            and "the model may always make several calls at once",
        )
        functions = [] if self.tool_choice == "none" else [t.function or t for t in tools]
        return [CallerTool(f.name, f.description or "", f.parameters or {}) for f in functions]


def without_none(**fields: object) -> Payload:
    return {name: value for name, value in fields.items() if value is not None}


def refuse_unsupported(**reasons: object) -> None:
    """Each keyword is a field. Its value says why it is refused, or is false if it is not used."""
    for name, reason in reasons.items():
        if reason:
            raise InvalidField(name, f"{name} is not supported: {reason}")


def schema_of(wanted: Format | None) -> dict[str, Any] | None:
    if wanted is None or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.type != "json_schema" or (schema := (wanted.json_schema or wanted).schema) is None:
        raise InvalidField("output", "a format is text, json_object, or json_schema with a schema")
    return schema


async def named_agent(request: web.Request, model: str | None) -> str | None:
    """Find the agent that `model` names, or None for the default one.

    Databricks' clients send `apps/NAME`, which names the app itself.
    """
    agents = supervisor_of(request).registry.agents
    if model in agents:
        return model
    if model and len(agents) > 1 and not model.startswith("apps/"):
        choices = available(await agents_of(request, get_caller(request)))
        raise NotFound(f"The model '{model}' is no agent of this app. {choices}")
    return None


async def read_to_end(request: web.Request, run: RunReader, answer: Answer) -> None:
    """Read the run to its end, for a reply that is not streamed."""
    while batch := await run.read():
        for event in batch:
            answer.add(event)
    if not hasattr(answer, "outcome"):
        raise Unavailable(CUT_OFF)
    if error := answer.outcome.error:
        # The AI SDK repeats a request after any 5xx, which would run the tools again.
        raise web.HTTPFailedDependency(text=error) if is_ai_sdk(request) else AppKitError(error)


def failure_code(request: web.Request) -> str:
    """The error's code in a failed run's stream. The AI SDK takes a number as an HTTP status."""
    return "424" if is_ai_sdk(request) else "server_error"


def our_fields(request: web.Request, outcome: Outcome, files: Sequence[FileRef]) -> Payload:
    """Our own fields of a reply, each only where it applies."""
    fields = {
        "answered_by": outcome.model,
        "sources": outcome.sources,
        "notices": outcome.notices,
        "trimmed": outcome.trimmed,
        "files": described(request, files),
        "mlflow_trace_id": outcome.trace_id,
    }
    return {name: value for name, value in fields.items() if value}


def tool_errors(outcome: Outcome, calls: Iterable[MadeCall]) -> Payload:
    problems = tool_problems(outcome, calls)
    return {"tool_errors": problems} if problems else {}


def url_citation(citation: Citation) -> Payload:
    source, start, end = citation
    return {"url": source.url, "title": source.title, "start_index": start, "end_index": end}
