"""`appkit agent eval` against a running app: assertions, failures, flags and reports."""

import json
from xml.etree import ElementTree

import pytest

from appkit import Finish, Limits, ToolContext, create_agent, tool
from appkit.core.messages import Usage
from appkit.testing import ScriptedModel, call
from tests.support.evals import Puppet, eval_file, evals, run_json, verdicts
from tests.support.processes import cli, spawn
from tests.support.projects import write


@pytest.fixture
def puppet():
    return Puppet()


@pytest.fixture
def agent(puppet):
    @tool(description="The weather.")
    async def weather(place: dict) -> str:
        return "cold"

    @tool(description="Close a ticket.", effect="destructive")
    async def close(ticket: int) -> None:
        puppet.closed.append(ticket)

    return create_agent(instructions="Obey.", model=puppet, tools=[weather, close])


@pytest.fixture
async def url(serve, agent):
    return str((await serve(agent)).url)


async def test_what_each_assertion_passes_and_misses(url, tmp_path):
    evals(
        tmp_path,
        tools=eval_file("""
            await t.send("weather")
            assert (t.reply, t.tool_calls) == ("Done.", ["weather"])
            await t.send("hi")
            assert t.tool_calls == []
            t.called_tool("weather")
            t.not_called_tool("close")
            t.called_tool_with("weather", {"place": {"days": [1, 2]}})
            t.called_tool("close")
            t.not_called_tool("weather")
            t.called_tool_with("weather", {"place": {"days": [1]}})
            t.called_tool_with("weather", {"place": {"days": [True, 2]}})
            t.called_tool_with("weather", {"place": {"country": None}})
        """),
        matchers=eval_file("""
            for matcher in includes("ell"), equals("Hello"), matches("l+o$"), str.istitle:
                t.check("Hello", matcher)
                t.check("bye", matcher)
        """),
        handles=eval_file("""
            t.check(1, equals(2)).soft()
            t.check(1, lambda value: Match(False, 0.3)).at_least(0.3)
            t.check(1, lambda value: Match(True, 0.3)).soft().at_least(0.4)
            t.check(1, equals(1)).soft().gate().at_least(1)
        """),
        threads=eval_file("""
            await t.send("a")
            first = t.session_id
            await t.send("b")
            t.check((t.reply, t.session_id), equals(("a+b", first)))
            t.reset()
            await t.send("c")
            t.check((t.reply, t.session_id == first), equals(("c", False)))
        """),
        endings=eval_file("""
            t.succeeded()
            for message in "fail", "long", "hi":
                await t.send(message)
                t.succeeded()
        """),
    )

    code, results, _ = await run_json(tmp_path, "--url", url)

    assert code == 1
    assert verdicts(results["tools"]) == [True] * 3 + [False] * 5
    assert verdicts(results["matchers"]) == [True, False] * 4
    assert verdicts(results["handles"]) == [False, True, False, True]
    assert [name for name, result in results.items() if result["passed"]] == ["handles", "threads"]
    assert [a.get("detail") for a in results["endings"]["assertions"]] == [
        "no message was sent",
        "the model is down",
        "the answer is incomplete: max_output_tokens",
        None,
    ]


@pytest.mark.parametrize(
    ("approve", "closed"),
    [("", []), ("approve=True", [1, 2]), ("approve=lambda name, args: args['ticket'] == 2", [2])],
)
async def test_gated_calls_are_denied_unless_approved(url, puppet, tmp_path, approve, closed):
    evals(tmp_path, gated=eval_file(f"await t.send('close', {approve}); t.succeeded()"))

    code, _, _ = await run_json(tmp_path, "--url", url)

    assert (code, puppet.closed) == (0, closed)


async def test_an_eval_does_not_wait_for_a_manager_or_for_tomorrow(serve, refunds, tmp_path):
    model = ScriptedModel([call("refund", order=1, euros=500), Finish(usage=Usage(5, 5))])
    agent = create_agent(instructions="", model=model, tools=[refunds.tool()])
    client = await serve(agent, limits=Limits(max_daily_tokens_per_user=10))
    turn = "await t.send('Go', approve=True); t.succeeded()"
    evals(tmp_path, twice=eval_file(f"{turn}; {turn}"))

    _, results, _ = await run_json(tmp_path, "--url", str(client.url))

    first, second = (each["detail"] for each in results["twice"]["assertions"])
    assert ("the approval of group:managers" in first, refunds.paid) == (True, [])
    assert "10 tokens for today" in second


async def test_a_call_counts_only_as_what_became_of_it(url, tmp_path):
    evals(
        tmp_path,
        calls=eval_file("""
            await t.send("garbled")
            await t.send("close", approve=lambda name, args: args["ticket"] == 2)
            t.called_tool_with("close", {"ticket": 1})
            t.called_tool_with("close", {"ticket": 1}, disposition="denied")
            t.called_tool_with("close", {"ticket": 2}, disposition="ok")
            t.called_tool_with("close", {"ticket": 1}, disposition="ok")
            t.called_tool("weather")
            t.called_tool_with("weather", {"city": "Oslo"})
            t.not_called_tool("weather")
            assert t.turns[0].calls[0].is_error
        """),
    )

    _, results, _ = await run_json(tmp_path, "--url", url)

    assert verdicts(results["calls"]) == [True] * 3 + [False] * 4


async def test_no_eval_passes_by_accident(url, tmp_path):
    accidents = {
        "typo": ("await t.send('hi'); t.not_called_tool('clse')", "Did you mean 'close'?"),
        "early": ("t.not_called_tool('close')", "no message was sent"),
        "failed": ("await t.send('fail'); t.not_called_tool('close')", "the model is down"),
        "first": ("await t.send('long'); await t.send('hi'); t.succeeded()", "succeeded(turn 1)"),
        "skipped": ("t.check(1, equals(2)); t.skip('later')", "to equal 2"),
        "nothing": ("for _ in []: await t.send('hi')", "checked nothing"),
        "unreached": ("for _ in []: await t.send('hi'); assert t.reply", "checked nothing"),
        "returns": ("await t.send('hi'); return t.reply == 'bye'", "returned False"),
        "blank": ("t.check('a', includes(''))", "empty text"),
        "any": ("t.check('a', matches(''))", "empty pattern"),
        "approver": ("await t.send('close', approve=asyncio.sleep)", "a plain function"),
        "optimised": ("assert 1 == 2", "AssertionError"),
    }
    evals(tmp_path, **{name: eval_file(body) for name, (body, _) in accidents.items()})
    evals(
        tmp_path,
        twice=eval_file("assert False") + eval_file("assert True"),
        meant=eval_file("await t.send('fail'); t.check(t.turns[0].problem, includes('down'))"),
        soft=eval_file("await t.send('fail'); t.succeeded().soft()"),
    )

    _, results, _ = await run_json(tmp_path, "--url", url, env={"PYTHONOPTIMIZE": "1"})

    assert [name for name, result in results.items() if result["passed"]] == ["meant", "soft"]
    assert "`test` is defined twice" in results["twice"]["error"]
    for name, (_, words) in accidents.items():
        assert words in json.dumps(results[name])


async def outcomes(url, root, failing, passing, *flags):
    """Run each body as an eval. Those in `failing` must fail, and with the words given."""
    bodies = {name: body for name, (body, _) in failing.items()} | passing
    evals(root, **{name: eval_file(body) for name, body in bodies.items()})

    _, results, _ = await run_json(root, "--url", url, *flags, env={"PYTHONWARNINGS": "ignore"})

    assert {name for name, result in results.items() if result["passed"]} == passing.keys()
    for name, (_, words) in failing.items():
        assert words in json.dumps(results[name]), name
    return results


async def test_a_miss_is_false_wherever_it_is_used(url, tmp_path):
    hi = "await t.send('hi'); "
    failing = {
        "asserted": (hi + "assert includes('x')(t.reply)", "AssertionError"),
        "all": ("t.check('a', lambda r: all(includes(w)(r) for w in 'ax'))", '"pass": false'),
        "and": ("t.check('a', lambda r: includes('x')(r) and includes('a')(r))", "include 'x'"),
        "joined": ("t.check('a', includes('x') and includes('a'))", "has checked nothing yet"),
        "unapplied": (hi + "assert equals('x')", "has checked nothing yet"),
        "score": ("t.check('a', lambda r: Match(0.1))", "not the number 0.1"),
        "match": (hi + "return includes('x')(t.reply)", "include 'x'"),
        "numpy": (hi + "import numpy; return numpy.float64(0) > 1", "False"),
        "zero": (hi + "return t.reply.count('x')", "not the number 0"),
        "compared": (hi + "t.reply == 'x'", ":6: this line checks nothing"),
        "pair": (hi + "return t.reply == 'x', 'why'", "A verdict is True or False"),
        "word": (hi + "return 'FAIL'", "A verdict is True or False"),
        "lazy": ("t.check('a', lambda r: Match(w in r for w in 'x'))", "A verdict is True"),
        "method": (hi + "return t.reply.isdigit", "A verdict is True or False"),
    }
    idle = [
        "t.succeeded",
        "not t.reply",
        "t.reply == 'x', 'why'",
        "'x' in t.reply and 'y' in t.reply",
        "includes('x')",
        "includes('x')(t.reply)",
        "all(w in t.reply for w in 'x')",
        "t.reply.startswith('x')",
        "(t.called_tool(name) for name in 'x')",
        "assert (t.reply == 'x', 'why')",
        "assert (w in t.reply for w in 'x')",
        "assert t.succeeded",
        "assert t.reply.isdigit",
    ]
    failing |= {f"idle{n}": (hi + s, ":6: this line checks nothing") for n, s in enumerate(idle)}
    passing = {
        "negated": "t.check('a', lambda r: not includes('x')(r))",
        "searched": "import re; t.check('a', lambda r: Match(re.search('a', r)))",
        "guarded": hi + "t.reply == 'x' and t.skip(); assert t.reply.startswith('h')",
        "soft": "return t.check(1, equals(2)).soft()",
        "true": hi + "return includes('hi')(t.reply)",
    }

    await outcomes(url, tmp_path, failing, passing)


async def test_a_missing_await_fails_its_own_eval(url, tmp_path):
    helper = "async def verify(t): t.check(t.reply, equals('hi'))\nawait t.send('hi')\n"
    failing = {
        "dropped": (helper + "verify(t)", "verify' was never awaited"),
        "kept": (helper + "later = verify(t)", "verify' was never awaited"),
        "returned": (helper + "return verify(t)", "verify' was never awaited"),
        "skipped": (helper + "later = verify(t); t.skip()", "verify' was never awaited"),
        "thread": (helper + "asyncio.to_thread(print)", "'to_thread' was never awaited"),
        "result": (helper + "await asyncio.create_task(asyncio.sleep(0, verify(t)))", "never"),
        "gathered": (helper + "asyncio.gather(verify(t))", "verify' was still running"),
    }
    passing = {
        "awaited": helper + "await asyncio.gather(verify(t), verify(t))",
        "cancelled": helper + "asyncio.create_task(verify(t)).cancel()",
    }

    await outcomes(url, tmp_path, failing, passing)


# Each `await t.send` after the work has started gives it the time to end.
WORK = """
import threading
from concurrent.futures import ThreadPoolExecutor, wait
loop, pool = asyncio.get_running_loop(), ThreadPoolExecutor()
def check(): assert 1 == 2, 'lost'
async def verify(): check()
async def forever(): await asyncio.Event().wait()
async def rest(): await t.send('hi'); await t.send('hi')
"""


async def test_a_failure_in_dropped_work_fails_its_own_eval(url, tmp_path):
    dropped = {
        "task": "asyncio.create_task(verify())",
        "future": "asyncio.ensure_future(verify())",
        "kept": "global kept; kept = asyncio.create_task(verify())",
        "waited": "await asyncio.wait([asyncio.create_task(verify())])",
        "too_late": "task = asyncio.create_task(verify()); await rest(); task.cancel()",
        "nested": "async def outer(): asyncio.create_task(verify())\nawait asyncio.gather(outer())",
        "gather": "asyncio.gather(verify())",
        "gather_kept": "kept = asyncio.gather(verify()); await rest(); t.skip()",
        "shield": "asyncio.shield(verify())",
        "to_thread": "await asyncio.wait([asyncio.create_task(asyncio.to_thread(check))])",
        "executor": "await asyncio.wait([loop.run_in_executor(pool, check)]); pool.shutdown()",
        "submit": "wait([pool.submit(check)])",
        "map": "pool.map(lambda _: check(), [1]); pool.shutdown()",
        "thread": "thread = threading.Thread(target=check); thread.start(); thread.join()",
    }
    caught = "try: {}\nexcept* AssertionError: pass".format
    handled = {
        "awaited": caught("await asyncio.create_task(verify())"),
        "awaited_late": "global a; a = asyncio.create_task(verify()); await rest()\n"
        + caught("await a"),
        "gathered": caught("await asyncio.gather(verify(), verify())"),
        "returned": "assert all(await asyncio.gather(verify(), return_exceptions=True))",
        "asked": "a = asyncio.create_task(verify()); await asyncio.wait([a]); assert a.exception()",
        "group": caught("\n async with asyncio.TaskGroup() as g: g.create_task(verify())"),
        "threaded": caught("await asyncio.to_thread(check)"),
        "result": caught("pool.submit(check).result()"),
        "cancelled": "asyncio.create_task(verify()).cancel()",
        "harmless": "asyncio.create_task(asyncio.sleep(0))",
    }
    failing = {n: (f"{WORK}{body}\nawait rest()", "Error: lost") for n, body in dropped.items()}
    passing = {name: f"{WORK}{body}\nawait rest()" for name, body in handled.items()}

    await outcomes(url, tmp_path, failing, passing)


async def test_work_that_outlives_its_eval_fails_it_unless_cancelled(url, tmp_path):
    held = "import threading\nheld = threading.Event()"
    write(tmp_path, {"server/agents/agent/evals/shared.py": held})
    start = WORK + "from .shared import held\nawait rest()\n"
    running = {
        "task": "asyncio.create_task(forever())",
        "thread": "threading.Thread(target=held.wait).start()",
        "job": "pool.submit(held.wait)",
    }
    failing = {name: (start + body, "was still running") for name, body in running.items()}
    passing = {
        "daemon": start + "threading.Thread(target=held.wait, daemon=True).start()",
        "cancelled": start + "loop.run_in_executor(pool, held.wait).cancel()",
        "children": start
        + "async def both(): await asyncio.gather(forever(), asyncio.to_thread(held.wait))\n"
        + "task = asyncio.create_task(both()); await rest(); task.cancel()",
        "timer": start + "timer = threading.Timer(600, print); timer.start(); timer.cancel()",
        "told": start
        + "stop = threading.Event(); threading.Thread(target=lambda: (stop.wait(), held.wait(0.1)))"
        + ".start(); stop.set()",
        "z_last": start + "held.set()",  # or the command could not exit
    }

    await outcomes(url, tmp_path, failing, passing, "--concurrency", "1")


async def test_a_skip_hides_nothing_that_came_before_it(url, tmp_path):
    failing = {
        "failed": ("await t.send('fail'); t.skip()", "the model is down"),
        "cut": ("await t.send('long'); t.skip()", "incomplete"),
        "unawaited": ("t.send('hi'); t.skip()", "no `await`"),
        "typo": ("await t.send('hi'); t.not_called_tool('clse'); t.skip()", "Did you mean"),
    }
    passing = {
        "fine": "await t.send('hi'); t.skip()",
        "meant": "await t.send('fail')\nif t.turns[-1].problem: t.skip()",
    }

    results = await outcomes(url, tmp_path, failing, passing)

    assert all("skipped" in results[name] for name in passing)


async def test_a_send_that_raised_counts_even_if_it_is_caught(url, tmp_path):
    caught = "await t.send('hi')\ntry: await t.send({})\nexcept Exception: pass\n".format
    failing = {
        "file": (caught("files=['lost.pdf']"), "Cannot read the file"),
        "empty": (caught("''"), "needs some text"),
        "approver": (caught("'close', approve=lambda name, args: 1 / 0"), "division by zero"),
    }
    expect = "t.check(t.turns[-1].problem, includes('{}'))".format
    passing = {
        "refused": "await t.send(files=[('b.png', b'text')]); " + expect("not a PNG"),
        "meant": caught("files=['lost.pdf']") + expect("Cannot read"),
    }

    await outcomes(url, tmp_path, failing, passing)


async def test_an_eval_that_would_never_run_fails_the_command(url, tmp_path):
    source = eval_file("t.check(1, equals(1))")
    strays = "eval/lost.eval.py", "evals/misnamed_eval.py"
    for name in *strays, "evals/shared.py", "evals/.off/old.py":
        write(tmp_path, {f"server/agents/agent/{name}": source})
    evals(tmp_path, good="from .shared import test")

    code, results, _ = await run_json(tmp_path, "--url", url, "--min-pass-rate", "0")

    assert code == 1 and results.pop("good")["passed"]
    assert results.keys() == set(strays)
    assert all("is not run" in result["error"] for result in results.values())


async def test_no_run_passes_by_accident(url, tmp_path):
    evals(
        tmp_path,
        good=eval_file("t.check(1, equals(1))"),
        lost=eval_file("t.check(1, equals(1))", "dataset={'file': 'lost.jsonl'}"),
        skipped=eval_file("t.skip()"),
    )

    code, _, said = await run_json(tmp_path, "--url", url, "--min-pass-rate", "0.5")
    assert code == 1 and "could not be loaded: agent/lost" in said
    code, _, said = await run_json(tmp_path, "--url", url, "skipped")
    assert code == 1 and "Every eval was skipped" in said


async def test_a_task_that_exits_does_not_pass_the_run(url, tmp_path):
    evals(tmp_path, exits=eval_file("async def stop(): exit(0)\nawait asyncio.gather(stop())"))

    code, _, err = await cli("agent", "eval", "--url", url, cwd=tmp_path)

    assert code == 1 and "called exit()" in err


async def test_a_mistake_in_an_eval_fails_it_alone_and_says_where(url, tmp_path):
    write(tmp_path, {"server/agents/agent/evals/helpers.py": "WORD = 'hi'"})
    evals(
        tmp_path,
        syntax="def test(:\n",
        empty="",
        plain="from appkit.evals import *\n@define_eval\ndef test(t): ...",
        tags=eval_file("pass", "tags='smoke'"),
        raises=eval_file("{}['key']"),
        exits=eval_file("raise SystemExit(0)"),
        pytest=eval_file("import pytest; pytest.fail('no')"),
        group=eval_file("async with asyncio.TaskGroup() as g: g.create_task(asyncio.sleep('x'))"),
        cancelled=eval_file("raise asyncio.CancelledError"),
        own_timeout=eval_file("raise TimeoutError('mine')", "timeout_ms=60_000"),
        unawaited=eval_file("await t.send('hi'); t.judge.closed_qa('Polite?')"),
        no_text=eval_file("await t.send('')"),
        no_matcher=eval_file("t.check('a', 'a')"),
        no_judge=eval_file("await t.send('hi'); await t.judge.factuality('hi')"),
        **{"deep/good": "from ..helpers import WORD\n" + eval_file("await t.send(WORD)")},
    )

    code, results, _ = await run_json(tmp_path, "--url", url)

    assert code == 1
    assert results.pop("deep/good")["passed"]
    expected = {
        "syntax": ":1: SyntaxError",
        "empty": ": it must have one `@define_eval`, and has 0",
        "plain": ":2: define_eval goes on an `async def",
        "tags": ":4: define_eval: Expected `array`, got `str` - at `tags`",
        "raises": ":6: KeyError: 'key'",
        "exits": ":6: SystemExit",
        "pytest": ":6: Failed: no",
        "group": ":6: ExceptionGroup",
        "cancelled": ":6: CancelledError",
        "own_timeout": ":6: TimeoutError: mine",
        "unawaited": ": a call of t.send or t.judge has no `await`",
        "no_text": ":6: t.send needs some text",
        "no_matcher": ":6: t.check takes a value and a matcher",
        "no_judge": ":6: t.judge needs a model. Pass --judge-model",
    }
    for name, result in results.items():
        assert not result["passed"]
        assert result["error"].startswith(
            f"server/agents/agent/evals/{name}.eval.py{expected[name]}"
        )
    assert results.keys() == expected.keys()


async def test_only_failed_turns_and_timeouts_are_retried(url, puppet, tmp_path):
    evals(
        tmp_path,
        flaky=eval_file("await t.send('flaky'); t.check(t.reply, equals('Steady.'))"),
        down=eval_file("await t.send('fail'); t.succeeded()"),
        raises=eval_file("await t.send('raises'); 1 / 0"),
        wrong=eval_file("await t.send('wrong'); t.check(t.reply, equals('right'))"),
        asserts=eval_file("await t.send('asserts'); assert t.reply == 'right'"),
        incomplete=eval_file("await t.send('long'); t.succeeded()"),
        both=eval_file("await t.send('both'); t.check(t.reply, equals('right')); 1 / 0"),
    )

    _, results, _ = await run_json(tmp_path, "--url", url, "--retries", "2")

    once = dict.fromkeys(("wrong", "asserts", "long", "both", "raises"), 1)
    assert puppet.heard == {"flaky": 3, "fail": 3, **once}
    assert [name for name, result in results.items() if result["passed"]] == ["flaky"]
    assert [name for name, result in results.items() if result.get("infraFailure")] == ["down"]


async def test_a_miss_is_retried_only_if_a_failed_turn_explains_it(url, tmp_path):
    late = "await t.send('hi'); first = t.reply; await t.send('fail'); "
    wrong = {
        "parse": "await t.send('hi'); int(t.reply)",
        "matcher": "await t.send('hi'); t.check(t.reply, lambda reply: int(reply) == 5)",
        "late": late + "t.check(first.upper(), equals('x'))",
        "late_assert": late + "assert first == 'x'",
        "late_parse": late + "int(first)",
        "late_both": late + "t.check(t.reply, equals('x')); t.check(first, equals('x'))",
        "forbidden": "await t.send('close'); await t.send('fail'); t.not_called_tool('close')",
        "afresh": "await t.send('fail'); t.reset(); await t.send('hi'); assert t.reply == 'x'",
        "follow_up": "await t.send('fail'); await t.send('hi'); assert t.reply == 'x'",
        "read": late + "print(t.reply); t.check(first.upper(), equals('x'))",
        "read_assert": late + "print(t.output); assert first == 'x'",
        "read_parse": late + "print(t.reply); int(first)",
        "empty": late + "t.check(first.partition(':')[2], equals('x'))",
        "uncalled": late + "t.called_tool('weather')",
        "dropped": WORK + "await rest(); asyncio.create_task(verify()); await t.send('fail')",
        "sibling": WORK + "async def slow(): raise TimeoutError\n"
        "await rest(); await asyncio.gather(slow(), verify())",
        "dropped_slow": WORK + "asyncio.gather(verify()); await rest(); raise TimeoutError",
    }
    explained = {
        "check": "await t.send('fail'); t.check(t.reply.upper(), equals('x'))",
        "call": "await t.send('fail'); t.called_tool('close')",
        "parse_failed": "await t.send('fail'); int(t.reply)",
        "output": "await t.send('fail'); assert t.output",
        "second": late + "t.succeeded(); t.check(t.reply, equals('x'))",
        "gathered": WORK + "await t.send('fail'); await asyncio.gather(verify())",
        "recovered": "await t.send('fail'); await t.send('hi'); assert t.reply",
    }
    evals(tmp_path, **{name: eval_file(body) for name, body in (wrong | explained).items()})
    evals(tmp_path, slow=eval_file("await asyncio.Event().wait()", "timeout_ms=1"))

    _, results, said = await run_json(tmp_path, "--url", url, "--retries", "1")

    attempts = {
        name: result["attempts"] for name, result in results.items() if "attempts" in result
    }
    assert attempts == dict.fromkeys([*explained, "slow"], 2)
    assert "agent/slow (2 attempts)" in said


async def test_junit_shows_that_a_pass_took_several_attempts(url, tmp_path):
    evals(tmp_path, flaky=eval_file("await t.send('flaky')"))

    flags = "--retries", "2", "--reporter", "junit"
    code, out, _ = await cli("agent", "eval", "--url", url, *flags, cwd=tmp_path)

    assert (code, ElementTree.fromstring(out).findtext("testcase/system-out")) == (0, "3 attempts")


async def test_a_timeout_cancels_the_run_and_frees_its_slot(serve, agent, puppet, tmp_path):
    client = await serve(agent, limits=Limits(max_concurrent_streams_per_user=1))
    evals(
        tmp_path,
        a=eval_file("await t.send('hang')", "timeout_ms=1"),
        b=eval_file("await t.send('hang')", "timeout_ms=300"),
        c=eval_file("await t.send('hi'); t.succeeded()"),
    )

    _, results, _ = await run_json(tmp_path, "--url", str(client.url), "--concurrency", "1")

    assert results["b"]["error"] == "eval timed out after 300ms"
    assert results["c"]["passed"]
    assert puppet.live == 0


async def test_stopping_the_runner_cancels_its_turns(url, puppet, tmp_path):
    evals(tmp_path, hangs=eval_file("await t.send('hang')"))
    runner = await spawn("agent", "eval", "--url", url, cwd=tmp_path)
    await puppet.hanging.wait()

    runner.terminate()

    await runner.communicate()
    assert (runner.returncode, puppet.live) == (1, 0)


@pytest.mark.parametrize(
    ("root_config", "flags", "timeout"),
    [("", [], 11), ("timeout_ms=12", [], 12), ("timeout_ms=12", ["--timeout", "13"], 13)],
)
async def test_which_timeout_wins(url, tmp_path, root_config, flags, timeout):
    config = "from appkit.evals import *\nconfig = define_eval_config({})".format
    write(tmp_path, {"server/agents/agent/evals/evals.config.py": config("timeout_ms=11")})
    write(tmp_path, {"evals.config.py": config(f"base_url='{url}', {root_config}")})
    forever = "await asyncio.Event().wait()"
    evals(tmp_path, own=eval_file(forever, "timeout_ms=14"), other=eval_file(forever))

    _, results, _ = await run_json(tmp_path, *flags)

    assert results["own"]["error"] == "eval timed out after 14ms"
    assert results["other"]["error"] == f"eval timed out after {timeout}ms"


@pytest.mark.parametrize(("configured", "flags"), [(3, []), (1, ["--concurrency", "3"])])
async def test_as_many_evals_run_at_once_as_asked(url, puppet, tmp_path, configured, flags):
    config = f"from appkit.evals import *\nc = define_eval_config(max_concurrency={configured})"
    write(tmp_path, {"server/agents/agent/evals/evals.config.py": config})
    evals(tmp_path, **dict.fromkeys("abcdef", eval_file("await t.send('together')")))

    code, results, _ = await run_json(tmp_path, "--url", url, *flags)

    assert (code, list(results), puppet.most_live) == (0, list("abcdef"), 3)


async def test_evals_beyond_the_apps_limit_wait_for_a_slot(serve, agent, tmp_path):
    client = await serve(agent, limits=Limits(max_concurrent_streams_per_user=1))
    evals(tmp_path, **dict.fromkeys("abcd", eval_file("await t.send('hi'); t.succeeded()")))

    code, _, err = await run_json(tmp_path, "--url", str(client.url))

    assert code == 0, err


@pytest.fixture
def mixed(tmp_path):
    evals(
        tmp_path,
        good=eval_file("print('noise'); t.check(1, equals(1))", "description='Fine', tags=['x']"),
        skipped=eval_file("t.skip('not today')", "tags=['y']"),
        soft=eval_file("t.check(1, lambda value: Match(False, 0.25, 'meh')).soft()"),
    )
    bad = "await t.send('weather'); t.succeeded(); t.called_tool('close')"
    evals(tmp_path, "other", bad=eval_file(bad, "agent='agent'"))


async def test_the_text_report(url, mixed, tmp_path):
    code, out, _ = await cli("agent", "eval", "--url", url, "--concurrency", "1", cwd=tmp_path)

    assert code == 1
    assert out.splitlines() == [
        f"Evaluating the app at {url}",
        "noise",
        "[1/4] ✓ agent/good — Fine",
        "[2/4] − agent/skipped (skipped: not today)",
        "[3/4] ✓ agent/soft",
        "    ✗ [soft] check (score 0.25) — meh",
        "[4/4] ✗ other/bad",
        "    ✗ [gate] calledTool(close) — the tools called were weather",
        "    sent: weather",
        '    tool: weather {"place":{"city":"Oslo","days":[1,2]}} → cold',
        "    reply: Done.",
        "No MLflow evaluation run: pass --experiment to make one.",
        "FAIL — 2 passed, 1 failed, 1 skipped (4 total)",
    ]


async def test_the_json_report_is_alone_on_stdout(url, mixed, tmp_path):
    _, out, err = await cli("agent", "eval", "--url", url, "--reporter", "json", cwd=tmp_path)

    def gate(label, passed, **more):
        return {"label": label, "severity": "gate", "pass": passed, **more}

    counts = {"total": 4, "passed": 2, "failed": 1, "skipped": 1}
    soft = gate("check", False, severity="soft", score=0.25, detail="meh")
    missed = gate("calledTool(close)", False, detail="the tools called were weather")
    passed = {"passed": True}
    assert json.loads(out) == {
        "summary": {**counts, "allPassed": False, "passRate": 2 / 3},
        "results": [
            {"id": "agent/good", "description": "Fine", "assertions": [gate("check", True)]}
            | passed,
            {"id": "agent/skipped", "assertions": [], "skipped": {"reason": "not today"}} | passed,
            {"id": "agent/soft", "assertions": [soft]} | passed,
            {"id": "other/bad", "assertions": [gate("succeeded", True), missed], "passed": False},
        ],
    }
    assert "noise" in err and "FAIL — 2 passed" in err


async def test_any_reply_stays_text_in_junit_and_on_the_console(url, mixed, tmp_path):
    evals(tmp_path, nasty=eval_file("await t.send('nasty'); raise ValueError(t.reply + '\\ud800')"))

    flags = "--reporter", "junit", "--output", "new/r.xml"
    code, out, err = await cli("agent", "eval", "--url", url, *flags, cwd=tmp_path)

    suite = ElementTree.parse(tmp_path / "new/r.xml").getroot()
    assert (code, out, suite.tag) == (1, "", "testsuite")
    counts = {"tests": "5", "failures": "2", "skipped": "1"}
    assert suite.attrib == {"name": "appkit-agent-evals", **counts}
    good, nasty, skipped, _, bad = suite
    assert (good.attrib, len(good)) == ({"name": "agent/good", "classname": "agent-eval"}, 0)
    assert skipped.find("skipped").attrib == {"message": "not today"}
    assert bad.find("failure").get("message").startswith("calledTool(close) — ")
    shown = r"reply: a\x00b\x1b[2J <b>&amp; ]]> \ufffe [red]x[/red]"
    assert shown in nasty.find("failure").text
    assert shown in err and "\n[1/1]" not in err


@pytest.mark.parametrize(
    ("flags", "code", "last_words"),
    [
        (["agent/"], 0, "PASS — 2 passed, 0 failed, 1 skipped"),
        (["agent/", "--strict"], 1, "FAIL — 1 passed, 1 failed, 1 skipped"),
        (["--tag", "x", "--tag", "y"], 0, "PASS — 1 passed, 0 failed, 1 skipped"),
        (["--min-pass-rate", "0.66"], 0, "PASS — 2 passed, 1 failed"),
        (["--min-pass-rate", "0.67"], 1, "FAIL — 2 passed, 1 failed"),
        (["--min-pass-rate", "nan"], 1, "from 0 to 1"),
        (["--header", "secret"], 1, "write it as 'Name: value'"),
        (["nothing"], 1, "No eval has 'nothing' in its id. Available: agent/good,"),
        (["--tag", "z"], 1, "No eval has the tag z. Available: x, y."),
        (["--tag", "x", "--tag", "z"], 1, "No eval has the tag z. Available: x, y."),
        (["good", "--tag", "x", "--tag", "y"], 0, "PASS — 1 passed, 0 failed, 0 skipped"),
        (["good", "--tag", "y"], 1, "No eval with 'good' in its id has the tag y."),
        (["--root", "server"], 1, "No evals in"),
        (["--reporter", "json", "--output", "x" * 300 + "/r"], 1, "Cannot write the report"),
    ],
)
async def test_the_exit_code(url, mixed, tmp_path, flags, code, last_words):
    found, out, err = await cli("agent", "eval", "--url", url, *flags, cwd=tmp_path)

    assert found == code
    assert last_words in (out + err).splitlines()[-1]


async def test_an_eval_sends_files_and_inputs_and_gets_files_and_typed_output(serve, tmp_path):
    @tool
    async def shout(ctx: ToolContext) -> None:
        ctx.attach(ctx.inputs["name"], (await ctx.files[0].read()).upper())

    model = ScriptedModel(call("shout"), call("final_answer", value=7))
    client = await serve(create_agent(instructions="", model=model, tools=[shout], output=int))
    write(tmp_path, {"server/agents/agent/evals/a.txt": "hello"})
    evals(
        tmp_path,
        good=eval_file("""
            await t.send(files=["a.txt"], inputs={"name": "loud.txt"})
            t.check([(f.name, await f.read()) for f in t.files], equals([("loud.txt", b"HELLO")]))
            t.check(t.output, equals(7))
        """),
        missing=eval_file("await t.send('Hi', files=['b.txt'])"),
        refused=eval_file("await t.send('Hi', files=[('b.png', b'text')])"),
    )

    _, results, _ = await run_json(tmp_path, "--url", str(client.url))

    assert verdicts(results["good"]) == [True, True]
    assert "Cannot read the file" in results["missing"]["error"]
    assert "'b.png' is not a PNG" in results["refused"]["assertions"][0]["detail"]
