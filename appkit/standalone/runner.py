"""Prepares an agent once, and then runs it any number of times with no app."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Generic, NotRequired, TypedDict

import msgspec
from msgspec import structs
from typing_extensions import TypeVar

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.resources import Shared
from appkit.core import history
from appkit.core.caller import Caller
from appkit.core.definition import AgentDefinition
from appkit.core.files import MAX_FILES, File, Given, listed, load
from appkit.core.messages import Message, Source, Status, Usage
from appkit.core.notes import Reason
from appkit.core.plugin import phase_of, running
from appkit.core.policy import ApprovalPolicy, Limits, McpPolicy
from appkit.core.settings import Settings
from appkit.core.text import well_formed
from appkit.errors import ConfigError, available
from appkit.mcp.pool import McpPool
from appkit.registry.discovery import FoundAgent, Project
from appkit.registry.folder import family_of, folders_of, root_of
from appkit.registry.loader import Loader, Resolver
from appkit.registry.options import AgentOptions
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.answer import Answer, MadeCall
from appkit.runtime.calls import calling
from appkit.runtime.stream import Owner, Stream
from appkit.runtime.turn import Services, Turn, new_entry
from appkit.runtime.uploads import received
from appkit.runtime.waiting import Slot
from appkit.stores.orders import Order
from appkit.tracing.logs import configure_logs
from appkit.tracing.standalone import traced_run

T = TypeVar("T", default=Any, covariant=True)

MCP_LINGER_SECONDS = 30  # so that a loop of calls connects once

Messages = str | Sequence[Mapping[str, Any] | Message]

# True in a standalone run's tools and hooks.
is_standalone = ContextVar("is_standalone", default=False)


class Question(TypedDict):
    """What one run is asked: the arguments of `run_agent`, or a row of a batch."""

    messages: Messages
    inputs: NotRequired[Mapping[str, Any]]
    files: NotRequired[Sequence[Given]]


class RunnerOptions(TypedDict, total=False):
    plugins: Sequence[Any]
    limits: Limits
    mcp: McpPolicy


@dataclass(frozen=True, slots=True)
class RunResult(Generic[T]):
    text: str
    tool_calls: list[MadeCall]
    usage: Usage
    status: Status
    reason: Reason | None  # why it is "incomplete"
    output: T = None  # type: ignore[assignment]
    error: str | None = None  # why it "failed"
    files: list[File] = field(default_factory=list)  # those that its tools made
    sources: list[Source] = field(default_factory=list)  # those that the answer cites
    model: str | None = None  # the one that answered, of an agent that has several
    trace_id: str | None = None
    notices: list[str] = field(default_factory=list)  # such as that the model could not see a file


class StandaloneRun:
    def __init__(self, agent: RegisteredAgent, turn: Turn, stream: Stream) -> None:
        self.stream = stream
        self._files = turn.files
        (context := copy_context()).run(is_standalone.set, True)
        self._life = asyncio.create_task(stream.begin(turn, agent, ()), context=context)

    async def ended(self) -> None:
        await asyncio.shield(self._life)

    async def stop(self) -> None:
        if not self._life.done():
            self.stream.mailbox.post(Order("cancelled"))
        await self._life

    def result(self) -> RunResult[Any]:
        """Return the result of a run that has ended. If the run was refused, raise the refusal."""
        if self.stream.refusal:
            raise self.stream.refusal
        answer = Answer()
        for event in self.stream.journal.events:
            answer.add(event)
        outcome = answer.outcome
        return RunResult(
            answer.text,
            [*answer.calls.values()],
            outcome.usage,
            outcome.status,
            outcome.reason,
            output=self.stream.value if outcome.status == "completed" else None,
            error=outcome.error,
            files=[self._files[ref.id] for ref in answer.files],
            sources=[*outcome.sources],
            model=outcome.model,
            trace_id=outcome.trace_id,
            notices=[*outcome.notices],
        )


class Runner:
    """Starts runs of one agent.

    They act as the app or, inside a tool, as the user of that tool's run and under its rules.
    """

    def __init__(self, agent: RegisteredAgent, services: Services) -> None:
        self.agent, self.services = agent, services
        self._outer = outer = calling.get()
        self._owner = Owner()
        if outer:
            app, self._owner.bookkeeper, self._owner.log = (
                outer.services,
                outer.bookkeeper,
                outer.log,
            )
            services.approval, services.hooks, services.people = app.approval, app.hooks, app.people

    @asynccontextmanager
    async def start(self, question: Mapping[str, Any]) -> AsyncIterator[StandaloneRun]:
        """Start a run. Leaving the block cancels it, unless it has ended."""
        outer = self._outer
        caller = outer.caller if outer else Caller("local", may_act_as_app=True)
        turn = await _turn_of(question, self.agent.id, caller)
        async with traced_run(outer.span if outer else None) as tracer:
            services, slot = replace(self.services, tracer=tracer), Slot(asyncio.Semaphore())
            stream = Stream(new_entry(turn, False, 1), services, slot, self._owner)
            await slot.take_now()
            run = StandaloneRun(self.agent, turn, stream)
            try:
                yield run
            finally:
                await run.stop()
                if outer and (ending := stream.journal.ending):
                    outer.usage = ending.outcome.usage + (outer.usage or Usage())


@asynccontextmanager
async def prepared(
    definition: AgentDefinition[Any], options: Mapping[str, Any]
) -> AsyncIterator[Runner]:
    if not isinstance(definition, AgentDefinition):
        raise ConfigError("the agent must be the result of create_agent(...) or load_agent(...)")
    for option, kind in (("plugins", Sequence), ("limits", Limits), ("mcp", McpPolicy)):
        if option in options and not isinstance(options[option], kind):
            wanted = "a list" if kind is Sequence else f"{kind.__name__}(...)"
            raise ConfigError(f"{option} must be {wanted}")
    # An agent that was written in its folder has its id, its skills and its project from there.
    folders = folders_of(definition)
    home = folders.get(definition)
    name, settings = (home.name, Settings(root=root_of(home))) if home else ("agent", Settings())
    configure_logs(settings.production)
    plugins = options.get("plugins", ())
    async with AsyncExitStack() as stack:
        for plugin in plugins:
            if phase_of(plugin):
                raise ConfigError(
                    f"The plugin '{plugin.name}' needs an app. Use create_app instead."
                )
            await stack.enter_async_context(_plugins.use(plugin))
        mcp = _mcp_pool(options.get("mcp", McpPolicy()), settings.production)
        loader = Loader(Resolver(AgentOptions(), settings, plugins, mcp))
        project = Project(
            {folder.name: FoundAgent(agent, folder) for agent, folder in folders.items()}
        )
        if wants_skills := any(agent.skills for agent in family_of(definition)):
            await loader.skills.fetch_volume()
        if folders or wants_skills:
            await in_thread(loader.with_skills, project)
        registry = await loader.build(project, {name: definition})
        stack.push_async_callback(registry.close)
        services = Services(
            limits=options.get("limits", Limits()),
            approval=ApprovalPolicy(require_for_destructive=False),
            production=settings.production,
        )
        yield Runner(registry.find(name), services)


# Runs that overlap share a plugin's setup, and the last of them shuts it down.
_plugins: Shared[Any, None] = Shared(lambda plugin: running(plugin, None))


@cache
def _mcp_pool(policy: McpPolicy, production: bool) -> McpPool:
    return McpPool(policy, production, MCP_LINGER_SECONDS)


async def _turn_of(question: Mapping[str, Any], agent: str, caller: Caller) -> Turn:
    if unknown := question.keys() - Question.__annotations__:
        keys = available(Question.__annotations__)
        raise ConfigError(f"a row that is a dict has no key {unknown.pop()!r}. {keys}")
    if not isinstance(inputs := question.get("inputs") or {}, Mapping):
        raise ConfigError(f"inputs must be a dict, not {type(inputs).__name__}")
    files = (
        await _loaded_files(given, caller) if (given := question.get("files")) is not None else {}
    )
    messages = _conversation(question.get("messages", ""), files)
    return Turn(
        agent=agent, caller=caller, messages=messages, keep=False, inputs=dict(inputs), files=files
    )


def _conversation(messages: object, files: Mapping[str, File]) -> list[Message]:
    """Convert the messages, and attach the files to the user's last one."""
    if isinstance(messages, str):  # numpy has a subclass of `str`
        said = [Message("user", well_formed(str(messages)))]
    else:
        said = [structs.replace(m, content=well_formed(m.content)) for m in _converted(messages)]
    own = [index for index, message in enumerate(said) if message.role == "user"]
    if own and files:
        said[own[-1]] = structs.replace(
            said[own[-1]], files=tuple(file.ref for file in files.values())
        )
    elif not any(said[index].content.strip() for index in own):
        raise ConfigError("messages must hold something that the user said")
    return said


def _converted(messages: object) -> Sequence[Message]:
    try:
        return history.spoken(msgspec.convert(messages, list[Message]))
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"messages must be text, or a list of role and content: {error}"
        ) from None


async def _loaded_files(given: Sequence[Given], caller: Caller) -> dict[str, File]:
    if len(listed(given)) > MAX_FILES:
        raise ConfigError(f"files must be a list of at most {MAX_FILES}")
    loaded = [await load(each) for each in given]
    files = [await received(caller.user_id, f.name, await f.read(), f.media_type) for f in loaded]
    return {file.id: file for file in files}
