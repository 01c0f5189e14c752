"""Judges, through autoevals, on the stand-in's models."""

import pytest

from appkit import create_agent
from tests.standin.models import CLAUDE, calls, says, text_of
from tests.standin.workspace import CLIENT_ID, CLIENT_SECRET, refuse, token_of
from tests.support.evals import NASTY, Puppet, eval_file, evals, run_json


def chooses(*choices):
    return calls(*(("select_choice", {"reasons": "Because.", "choice": c}) for c in choices))


@pytest.fixture
async def judged(workspace, serve, tmp_path):
    client = await serve(create_agent(instructions="Obey.", model=Puppet()))

    async def run(body, *flags, model=CLAUDE, env=None):
        evals(tmp_path, judged=eval_file(f"await t.send('nasty')\n{body}"))
        flags = "--url", str(client.url), "--judge-model", model, *flags
        return (await run_json(tmp_path, *flags, env=env))[1]["judged"]

    return run


async def test_each_judge_scores_the_reply_as_it_was_written(judged, models):
    models.will(chooses("A"), chooses("Y"), chooses("so-so"))

    result = await judged(
        "assert is_judge_configured()\n"
        "await t.judge.factuality('A <fact> & {{output}}')\n"
        "await t.judge.closed_qa('Is it kind?')\n"
        "(await t.judge.custom(name='tone', prompt_template='{{input}} got {{output}}',"
        " choice_scores={'good': 1, 'so-so': 0.3})).at_least(0.3)"
    )

    assert result["assertions"] == [
        {"label": label, "severity": "gate", "pass": passed, "score": score, "detail": "Because."}
        for label, passed, score in [
            ("judge.factuality", False, 0.4),
            ("judge.closedQA", True, 1),
            ("judge.tone", True, 0.3),
        ]
    ]
    factuality, closed_qa, custom = (text_of(body["messages"][0]) for body in models.bodies)
    assert "[Expert]: A <fact> & {{output}}\n" in factuality
    assert f"[Submission]: {NASTY}\n" in closed_qa and "[Criterion]: Is it kind?" in closed_qa
    assert custom.startswith(f"nasty got {NASTY}\n")
    assert not {"tool_choice", "temperature", "top_p"} & set().union(*models.bodies)


@pytest.mark.parametrize(
    ("template", "error"),
    [
        ("Is {{ouput}} kind?", "has no 'ouput'"),
        ("Is {{output}} like {{expected}}?", "has no 'expected'"),
        ("Is {output} kind?", "Write {{output}}"),
    ],
)
async def test_a_template_with_a_gap_is_an_error(judged, template, error):
    options = f"name='n', prompt_template='{template}', choice_scores={{'Y': 1}}"

    assert error in (await judged(f"await t.judge.custom({options})"))["error"]


@pytest.mark.parametrize(
    ("template", "expected", "error"),
    [
        ("Is the answer to {{input}} kind?", None, "Write {{output}}"),
        ("Does {{output}} answer {input}?", None, "Write {{input}}"),
        ("Is {{output}} like {expected}?", "Oslo", "Write {{expected}}"),
        ("Is {{output}} right?", "Oslo", "Write {{expected}}"),
        ("Is {{output}} like {{expected}}?", " ", "has no 'expected'"),
        ("Is {{output}} kind{{#expected}} and like {{.}}{{/expected}}?", "", None),
        ("Is {{output}} {{expected}}?", 0, None),
    ],
)
async def test_a_custom_judge_is_shown_its_data(judged, models, template, expected, error):
    models.otherwise = lambda body: chooses("Y")
    options = f"prompt_template={template!r}, expected={expected!r}, choice_scores={{'Y': 1}}"

    result = await judged(f"await t.judge.custom(name='n', {options})")

    assert error in result["error"] if error else result["passed"]


@pytest.mark.parametrize(
    ("body", "error", "attempts"),
    [
        ("try: await t.judge.closed_qa('Kind?')\nexcept Exception: pass", "chose none", 2),
        ("await asyncio.gather(t.judge.closed_qa('Kind?'), return_exceptions=True)", "none", 2),
        ("try: await t.judge.closed_qa('')\nexcept Exception: pass", "nothing to judge", 1),
        (
            "try:\n async with asyncio.timeout(0): await t.judge.closed_qa('Kind?')\n"
            "except TimeoutError: pass",
            "cancelled before",
            2,
        ),
    ],
)
async def test_a_judges_failure_counts_even_if_it_is_caught(judged, models, body, error, attempts):
    models.otherwise = lambda body: chooses("Maybe")

    result = await judged(body, "--retries", "1")

    assert error in result["error"]
    assert result.get("attempts", 1) == attempts


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (lambda: chooses("Maybe"), "The judge chose none of Y, N"),
        (lambda: chooses("Y", "N"), "The judge made several choices: N, Y"),
        (lambda: says("Y"), "The judge chose none of Y, N"),
        (lambda: refuse(429, "LIMIT", "No quota.", {"Retry-After": "0"}), "429: No quota."),
    ],
)
async def test_a_judge_that_fails_is_an_error(judged, models, answer, error):
    models.otherwise = lambda body: answer()

    result = await judged("(await t.judge.closed_qa('Kind?')).soft()")

    assert not result["passed"]
    assert error in result["error"]


@pytest.mark.parametrize(
    ("model", "route"),
    [
        (CLAUDE, f"/serving-endpoints/{CLAUDE}/invocations"),
        ("system.ai.claude-sonnet-4-5", "/ai-gateway/mlflow/v1/chat/completions"),
        ("openai:judge", "/serving-endpoints/chat/completions"),
    ],
)
async def test_where_a_judge_is_asked_and_as_whom(judged, workspace, models, model, route):
    models.will(chooses("Y"))
    env = {
        "OPENAI_BASE_URL": f"{workspace.url}/serving-endpoints",
        "OPENAI_API_KEY": token_of("openai"),
    }

    flags = "--databricks-token", token_of("flag")
    result = await judged("await t.judge.closed_qa('Kind?')", *flags, model=model, env=env)

    who = "openai" if model.startswith("openai:") else "flag"
    assert result["passed"], result
    assert set(workspace.requests) == {("POST", route, who)}


async def test_a_profile_logs_in_with_oauth(judged, workspace, models, tmp_path, monkeypatch):
    (tmp_path / "cfg").write_text(
        f"[ci]\nhost={workspace.url}\nauth_type=oauth-m2m\n"
        f"client_id={CLIENT_ID}\nclient_secret={CLIENT_SECRET}\n"
    )
    monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "cfg"))
    monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "oauth-m2m")
    monkeypatch.delenv("DATABRICKS_TOKEN")
    models.will(chooses("Y"))

    result = await judged("await t.judge.closed_qa('Kind?')", "--profile", "ci")

    assert result["passed"], result
    assert workspace.requests == [("POST", f"/serving-endpoints/{CLAUDE}/invocations", "app")]
