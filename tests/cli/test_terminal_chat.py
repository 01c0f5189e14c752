"""`appkit chat`, on a real pseudo-terminal and through pipes."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

import pytest

from appkit import ApprovalPolicy, ToolContext, create_agent, events, tool
from appkit.core.model import Finish
from appkit.errors import ModelError
from appkit.testing import ScriptedModel, call, serving
from tests.standin.models import CLAUDE, says
from tests.standin.workspace import token_of
from tests.support.processes import cli, spawn
from tests.support.projects import write
from tests.support.restarts import shut_down

pty = pytest.importorskip("pty")

CTRL_C, CTRL_D = "\x03", "\x04"
PROMPT, PROMPT_ENDED = "\x1b[?2004h", "\x1b[?2004l"  # bracketed paste goes on and off
HOSTILE = "[bold]x[/bold] :smile: \x1b]0;title\x07\x1b[2J\x9b2J\rover\u202e"
SPELLED = r"[bold]x[/bold] :smile: \x1b]0;title\x07\x1b[2J\x9b2J"
# Makes the terminal the process's own, so that Ctrl-C sends it SIGINT.
LAUNCH = "import os, runpy; os.login_tty(0); runpy.run_module('appkit', run_name='__main__')"


class Terminal:
    def __init__(self, fd):
        self.fd = fd
        self.shown = b""
        self.leave = CTRL_D
        self._seen = 0
        self._grew = asyncio.Event()

    def read(self):
        self.shown += os.read(self.fd, 65536)
        self._grew.set()

    def type(self, keys):
        os.write(self.fd, keys.encode())

    async def shows(self, *texts):
        """Waits for each of `texts` in turn, after whatever was last waited for."""
        for text in texts:
            while (at := self.shown.find(text.encode(), self._seen)) < 0:
                self._grew.clear()
                try:
                    await asyncio.wait_for(self._grew.wait(), 30)
                except TimeoutError:
                    pytest.fail(f"no {text!r} in {self.shown[self._seen :]!r}")
            self._seen = at + len(text.encode())

    async def say(self, message):
        await self.shows(PROMPT)
        self.type(f"{message}\r")
        await self.shows(PROMPT_ENDED)


@asynccontextmanager
async def terminal(*args):
    ours, theirs = pty.openpty()
    env = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        LAUNCH,
        "chat",
        *args,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
        env=env,
    )
    screen, loop = Terminal(ours), asyncio.get_running_loop()
    loop.add_reader(ours, screen.read)
    try:
        yield screen
        await screen.shows(PROMPT)
        screen.type(screen.leave)
        assert await process.wait() == 0
    finally:
        loop.remove_reader(ours)
        if process.returncode is None:
            process.kill()
        await process.wait()
        os.close(ours)
        os.close(theirs)


async def piped(text, *args, cwd):
    process = await spawn("chat", *args, cwd=cwd, stdin=asyncio.subprocess.PIPE)
    out, err = await process.communicate(text.encode())
    return process.returncode, out.decode(), err.decode()


@pytest.fixture
def saved():
    return []


@pytest.fixture
def app(serve, saved):
    """Serves an agent with these replies; gives the flag that names it."""

    @tool(effect="write")
    async def save(text: str) -> str:
        """Saves."""
        saved.append(text)
        return "saved"

    @tool
    async def echo(text: str) -> str:
        """Repeats."""
        return text

    async def start(*replies, agents=None, **options):
        model = ScriptedModel(*replies)
        agent = create_agent(
            instructions=".", model=model, tools=[save, echo], agents=agents or {}, default=True
        )
        return f"--url={(await serve({'main': agent, **(agents or {})}, **options)).url}"

    return start


async def test_text_streams_between_tool_calls_and_sub_agents(app):
    go_on = asyncio.Event()
    scout = create_agent(instructions=".", model=ScriptedModel(call("nope"), "All clear"))
    url = await app(
        ["Looking", go_on, call("echo", text="ping")],
        call("agent-scout", input="Look"),
        "Done.",
        agents={"scout": scout},
    )
    async with terminal(url) as screen:
        await screen.say("Hi")
        await screen.shows("Looking")
        go_on.set()
        await screen.shows('→ echo {"text":"ping"}', "← echo: ping", "→ agent-scout")
        await screen.shows("[scout] ✗ nope: Unknown tool", "[scout] All clear", "Done.")


async def test_a_call_runs_only_on_a_yes_to_its_whole_arguments(app, saved):
    long = "word " * 400 + "end\u200b"
    url = await app(call("save", text="first"), call("save", text=long), "Done.")
    async with terminal(url) as screen:
        await screen.say("Save")
        await screen.shows("save needs your approval", '"text": "first"', "[y/N]")
        screen.type("\r")
        await screen.shows("Denied.", "word " * 400 + r"end\u200b", "[y/N]")
        screen.type("y\r")
        await screen.shows("Approved.", "Done.")

    assert saved == [long]


async def test_an_unclear_answer_is_asked_again(app, saved):
    url = await app(
        call("save", text="x"), call("save", text="y"), lambda r: r.messages[-1].content
    )
    async with terminal(url) as screen:
        await screen.say("Save")
        for unclear in ("yes please", "ok go ahead", "y but not today", "e", "nope"):
            await screen.shows("[y/N]")
            screen.type(f"{unclear}\r")
            await screen.shows("Type y alone")
        assert saved == []
        await screen.shows("[y/N]")
        screen.type("Yes\r")
        await screen.shows("Approved.", "[y/N]")
        screen.type("No, not twice\r")
        await screen.shows("Denied.", "Reason: not twice")

    assert saved == ["x"]


async def test_help_and_exit_are_commands_and_reach_no_model(app):
    async with terminal(await app(lambda r: f"First came {r.messages[0].content}")) as screen:
        await screen.say("/help")
        await screen.shows("/attach", "/save", "/approvals", "/exit")
        await screen.say("/tmp is full")
        await screen.shows("First came /tmp is full")
        screen.leave = "/exit\r"


async def test_a_skill_called_help_can_still_be_forced(serve, tmp_path):
    skill = "---\nname: help\ndescription: Helps.\n---\nBe kind."
    write(
        tmp_path, {"server/agents/a/agent.md": "Hi.", "server/agents/a/skills/help/SKILL.md": skill}
    )
    async with (
        serving(tmp_path, model=ScriptedModel(lambda r: r.messages[-1].content)) as client,
        terminal(f"--url={client.url}") as screen,
    ):
        await screen.say("/help")
        await screen.shows("Use the help skill.")


async def test_a_manager_answers_the_inbox_with_an_edit_or_a_reason(company, refunds):
    ann = await company(*[call("refund", order=7, euros=500), "Told."] * 2)
    at = f"--url={ann.url}"
    async with (
        terminal(at, "--header=X-Forwarded-User: ann") as requester,
        terminal(at, "--header=X-Forwarded-User: mia") as manager,
    ):

        async def request():
            await requester.say("Refund it")
            await requester.shows("group:managers")
            await manager.say("/approvals")
            await manager.shows("From ann", '"euros": 500', "[y/n/e to edit]")

        await request()
        for last_argument in ('"lots"', "250"):
            manager.type("e\r")
            await manager.shows("Arguments:")
            manager.type("\b" * 4 + last_argument + "}\r")
            if last_argument != "250":
                await manager.shows("Invalid arguments", "[y/n/e to edit]")
        await requester.shows("Told.")
        await request()
        manager.type("n not twice\r")
        await requester.shows("Told.")

    assert refunds.paid == [(7, 250)]
    assert ann.model.requests[-1].messages[-1].content.endswith("Reason: not twice")


async def test_a_yes_that_was_typed_before_the_question_does_not_count(app, saved):
    go_on = asyncio.Event()
    async with terminal(await app(["Wait", go_on, call("save", text="x")], "Done.")) as screen:
        await screen.shows(PROMPT)
        screen.type("Save\ry\r")
        await screen.shows("Wait")
        screen.type("yes\r")
        await screen.shows("yes")
        go_on.set()
        await screen.shows("[y/N]")
        screen.type("n\r")
        await screen.shows("Denied.", "Done.")

    assert saved == []


async def test_a_late_yes_is_reported_as_too_late(app, saved):
    expired = asyncio.Event()
    replies = call("save", text="x"), lambda request: expired.set() or "Not saved."
    async with terminal(await app(*replies, approval=ApprovalPolicy(timeout_ms=1000))) as screen:
        await screen.say("Save")
        await screen.shows("[y/N]")
        await expired.wait()
        screen.type("y\r")
        await screen.shows("the time to approve it ran out", "Not saved.")

    assert saved == []


async def test_ctrl_c_cancels_the_answer_and_the_chat_goes_on(app, saved):
    def recall(request):
        return f"You began with {request.messages[0].content}"

    url = await app(["So far", asyncio.Event()], call("save", text="x"), recall)
    async with terminal(url) as screen:
        await screen.say("One")
        await screen.shows("So far")
        screen.type(CTRL_C)
        await screen.shows("Cancelled.")
        await screen.say("Two")
        await screen.shows("[y/N]")
        screen.type(CTRL_C)
        await screen.shows("Cancelled.", PROMPT)
        screen.type(CTRL_C)
        await screen.shows("Ctrl-D leaves.")
        await screen.say("Three")
        await screen.shows("You began with One")

    assert saved == []


async def test_an_answer_that_does_not_complete_says_why(app):
    async with terminal(await app(["Half", Finish("length")], ModelError("Down."))) as screen:
        await screen.say("One")
        await screen.shows("Half", "max_tokens")
        await screen.say("Two")
        await screen.shows("Failed: Down.")


async def test_control_characters_and_markup_stay_text(app):
    replies = [HOSTILE, call("echo", text=HOSTILE), call(HOSTILE), call("save", text=HOSTILE)]
    async with terminal(await app(replies, ModelError(HOSTILE))) as screen:
        await screen.say("Hi")
        await screen.shows(SPELLED + r"\rover\u202e", f"← echo: {SPELLED}", "[y/N]")
        screen.type("\r")
        await screen.shows(f"Failed: {SPELLED}")

    raw = ("\x1b]0", "\x07", "\x1b[2J", "\x9b", "\rover", "\u202e")
    assert not [part for part in raw if part in screen.shown.decode()]


async def test_piped_lines_are_turns_and_only_answers_reach_stdout(app, saved, tmp_path):
    url = await app(call("save", text="x"), "Not saved.", lambda r: f"{len(r.messages)} messages")

    code, out, err = await piped("Save\n\nCount", url, cwd=tmp_path)

    assert (code, out, saved) == (0, "Not saved.\n5 messages\n", [])
    assert "Piped input cannot approve a call." in err and "\x1b" not in err


async def test_a_pipe_gets_no_text_that_was_taken_back(serve, tmp_path):
    spoke = asyncio.Event()

    class Stalls:
        async def run(self, request):
            yield events.Text("It is fi")
            spoke.set()
            await asyncio.Event().wait()

    settings = {"database_url": f"sqlite:///{tmp_path}/threads.db"}
    first = await serve(create_agent(instructions=".", model=Stalls()), settings=settings)
    chatting = asyncio.create_task(piped("Hi", f"--url={first.url}", cwd=tmp_path))
    await spoke.wait()
    agent = create_agent(instructions=".", model=ScriptedModel("It is four."))
    await serve(agent, settings=settings | {"port": await shut_down(first)})

    code, out, err = await chatting

    assert (code, out) == (0, "It is four.\n")
    assert "was cut off" in err and "restarted" not in err


async def test_piped_input_stops_with_1_at_an_answer_that_fails(app, tmp_path):
    url = await app(ModelError("Down."), "Never asked for.")

    assert await piped("One\nTwo\n", url, cwd=tmp_path) == (1, "", "Failed: Down.\n")


async def test_a_header_logs_in_to_the_app(app, tmp_path):
    url = await app("Hello.", settings={"production": True, "api_key": "the-key"})

    code, _, err = await piped("Hi", url, cwd=tmp_path)
    with_key = await piped("Hi", url, "--header", "Authorization: Bearer the-key", cwd=tmp_path)

    assert code == 1 and "HTTP 401" in err
    assert with_key == (0, "Hello.\n", "")


async def test_an_unknown_agent_is_refused_before_the_first_message(app, tmp_path):
    code, _, err = await cli("chat", "mian", await app(), cwd=tmp_path)

    assert (code, err) == (1, "There is no agent 'mian'. Did you mean 'main'?\n")


async def test_with_no_url_it_runs_the_project_quietly_on_its_own_threads(
    workspace, models, serve, tmp_path
):
    write(tmp_path, {"server/agents/helper/agent.md": "Be brief."})
    models.will(says("Hello."))

    assert await piped("Good day\n", "--model", CLAUDE, cwd=tmp_path) == (0, "Hello.\n", "")

    database = {"database_url": f"sqlite:///{tmp_path}/.appkit/threads.db", "model": CLAUDE}
    threads = await (await serve(settings=database)).request("GET", "threads")
    assert [thread["title"] for thread in threads["threads"]] == ["Good day"]


async def test_a_profile_chooses_the_workspace(workspace, models, tmp_path, monkeypatch):
    profile = f"[team]\nhost = {workspace.url}\ntoken = {token_of('ada')}\nauth_type = pat\n"
    write(tmp_path, {"server/agents/helper/agent.md": "Be brief.", "profiles": profile})
    monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "profiles"))
    monkeypatch.delenv("DATABRICKS_TOKEN")
    models.will(says("Hello."))

    _, out, _ = await piped("Hi", "--model", CLAUDE, "--profile", "team", cwd=tmp_path)

    assert (out, [who for *_, who in workspace.requests]) == ("Hello.\n", ["ada"])


@pytest.fixture
async def shouter(serve):
    """An app whose agent gives back each file in capitals, under a name that a model chose."""

    @tool
    async def shout(ctx: ToolContext) -> None:
        for file in ctx.files:
            ctx.attach("../.env", (await file.read()).upper())

    model = ScriptedModel(call("shout"), "Done.")
    return f"--url={(await serve(create_agent(instructions='.', model=model, tools=[shout]))).url}"


async def test_files_are_attached_and_saved_by_command(shouter, tmp_path):
    write(tmp_path, {"my notes.txt": "one", "b.txt": "two"})
    async with terminal(shouter) as screen:
        await screen.say("/attach nowhere.txt")
        await screen.shows("Cannot read the file nowhere.txt")
        await screen.say(r"/attach my\ notes.txt 'b.txt'")
        await screen.shows("b.txt goes with your next message.")
        await screen.say("")
        await screen.shows("Done.", "/save [FOLDER] saves them.")
        await screen.say("/save out")
        await screen.shows("Saved out/env (2)")

    assert {p.name: p.read_text() for p in tmp_path.glob("out/*")} == {
        "env": "ONE",
        "env (2)": "TWO",
    }


async def test_piped_text_names_no_files_but_flags_do(shouter, tmp_path):
    write(tmp_path, {"a.txt": "one", "secret.txt": "two"})

    flags = shouter, "--attach=a.txt", "--save-to=out"
    code, out, err = await piped("/attach secret.txt\n", *flags, cwd=tmp_path)

    assert (code, out) == (0, "Done.\n")
    assert "/attach is a command only at a terminal" in err
    assert [path.read_text() for path in tmp_path.glob("out/*")] == ["ONE"]
