"""Evals that run once for each row of a file or a table."""

import json

import pandas
import pytest

from appkit import create_agent
from tests.standin.sql import WAREHOUSE_ID
from tests.support.evals import Puppet, eval_file, evals, run_json, verdicts
from tests.support.projects import write

REPLAY = """
    for turn in user_turns(t.input):
        await t.send(turn)
    t.check(t.reply, equals((t.expected or {"reply": ""})["reply"]))
"""


def inputs(*said):
    messages = [{"role": "user", "content": content} for content in said]
    return {"messages": [{"role": "assistant", "content": "Ignored."}, *messages]}


def line(reply, *said):
    row = {"inputs": inputs(*said), "expectations": {"reply": reply}, "weight": float("nan")}
    return json.dumps(row, ensure_ascii=False)


@pytest.fixture
def services(warehouse):
    return [warehouse]


@pytest.fixture
async def url(serve):
    return str((await serve(create_agent(instructions="Obey.", model=Puppet()))).url)


def datasets(root, **files):
    for name, content in files.items():
        write(root, {f"server/agents/agent/evals/{name}.jsonl": content})
        evals(root, **{name: eval_file(REPLAY, f"dataset={{'file': '{name}.jsonl'}}")})


async def test_each_row_of_a_file_has_its_own_thread_and_result(url, tmp_path):
    parts = [{"type": "text", "text": "é\u2028"}]
    rows = [line("a+b", "a", "b"), "", line("é\u2028", parts), line("right", "wrong")]
    datasets(tmp_path, rows="\r\n".join(rows).encode("utf-8-sig"))
    evals(tmp_path, first=eval_file(REPLAY, "dataset={'file': 'rows.jsonl', 'limit': 1}"))

    _, results, _ = await run_json(tmp_path, "--url", url)

    assert {name: result["passed"] for name, result in results.items()} == {
        "first": True,
        "rows [row 1/3]": True,
        "rows [row 2/3]": True,
        "rows [row 3/3]": False,
    }


async def test_a_dataset_is_read_as_people_save_it(url, tmp_path):
    rows = [json.loads(line(word, word)) for word in ("é;", 'a,"b"\nc')]
    frame = pandas.DataFrame(rows)
    as_text = frame.map(json.dumps)
    flat = pandas.json_normalize(rows, max_level=1)
    files = {
        "array.json": json.dumps(rows, indent=2),
        "spark.jsonl": as_text.to_json(orient="records", lines=True),
        "roles.jsonl": "\n".join(map(json.dumps, rows)).replace('"user"', '" User "'),
        "json.csv": as_text.to_csv(index=False),
        "repr.csv": frame.to_csv(),
        "flat.tsv": flat.to_csv(sep="\t", index=False),
        "excel.csv": "Cases;;\r\n" + as_text.rename(columns=str.title).to_csv(sep=";") + ";;\r\n",
    }
    for name, text in files.items():
        write(tmp_path / "server/agents/agent/evals", {name: text.encode("utf-8-sig")})
        evals(tmp_path, **{name.split(".")[0]: eval_file(REPLAY, f"dataset={{'file': '{name}'}}")})

    _, results, _ = await run_json(tmp_path, "--url", url)

    assert [verdicts(result) for result in results.values()] == [[True]] * 2 * len(files)


async def test_a_dataset_that_cannot_be_read_fails_its_eval_and_says_why(url, tmp_path):
    good = line("a", "a") + "\n\n"
    datasets(
        tmp_path,
        cut=good + '{"inputs": {',
        bare=good + '{"messages": []}',
        misspelt=good + '{"inputs": {}, "expected": {}}',
        listed=good + '{"inputs": {}, "expectations": []}',
        latin=(good + line("é", "é")).encode("latin-1"),
        empty="",
        silent=line(""),
        typo=line("b", "a", "b").replace("user", "usr", 1),
        image=line("", [{"type": "image_url", "image_url": {}}]),
    )
    tables = {"plain.csv": "question,answer\nHi,Ho", "ragged.csv": "inputs.q\nHi\nHi, you"}
    write(tmp_path / "server/agents/agent/evals", tables)
    evals(
        tmp_path,
        plain=eval_file(REPLAY, "dataset={'file': 'plain.csv'}"),
        ragged=eval_file(REPLAY, "dataset={'file': 'ragged.csv'}"),
        missing=eval_file(REPLAY, "dataset={'file': 'missing.jsonl'}"),
        no_warehouse=eval_file(REPLAY, "dataset={'table': 'a.b.c'}"),
        not_a_table=eval_file(REPLAY, "dataset={'table': 'a.b.c; DROP TABLE a.b.c'}"),
    )

    code, results, _ = await run_json(tmp_path, "--url", url)

    assert code == 1
    for name, error in {
        "cut": "cut.jsonl:3: ",
        "bare": 'bare.jsonl:3: there is no "inputs" object',
        "misspelt": 'misspelt.jsonl:3: "expected" is not read',
        "listed": 'listed.jsonl:3: "expectations" is not an object',
        "latin": "latin.jsonl:3: this is not UTF-8",
        "empty": "empty.jsonl has no rows",
        "silent": "The row has no user turn",
        "typo": "has the role 'usr'",
        "image": "content that is not text",
        "plain": "plain.csv: no column is named inputs",
        "ragged": "ragged.csv:3: it has more cells than the header",
        "missing": "missing.jsonl: No such file",
        "no_warehouse": "needs --warehouse-id",
        "not_a_table": "Write catalog.schema.table",
    }.items():
        assert error in results[name]["error"]


async def test_no_column_of_expectations_is_lost(url, tmp_path):
    columns = {
        "typo": "expectation.b",
        "input": "input.b",
        "whole": "expectations",
        "case": "Expectations.b",
        "other": "outputs.b",
    }
    for name, column in columns.items():
        text = f"inputs.q,expectations.a,{column}\nhi,1,{{}}"
        write(tmp_path, {f"server/agents/agent/evals/{name}.csv": text})
        body = "t.check(list(t.expected), equals(['a', 'b'])).soft()"
        evals(tmp_path, **{name: eval_file(body, f"dataset={{'file': '{name}.csv'}}")})

    _, results, _ = await run_json(tmp_path, "--url", url)

    assert "typo.csv:1: the column expectation.b is not read" in results["typo"]["error"]
    assert "Name it inputs.b" in results["input"]["error"]
    assert "both whole and in parts" in results["whole"]["error"]
    assert (verdicts(results["case"]), verdicts(results["other"])) == ([True], [False])


async def test_a_table_is_read_to_its_last_chunk(url, workspace, warehouse, tmp_path):
    warehouse.chunk_rows = 2
    warehouse.db.execute("ATTACH ':memory:' AS prod; CREATE SCHEMA prod.qa")
    warehouse.db.execute("CREATE TABLE prod.qa.cases (inputs TEXT, expectations TEXT)")
    rows = [(json.dumps(inputs(word)), json.dumps({"reply": word})) for word in "abcd"]
    warehouse.db.executemany("INSERT INTO prod.qa.cases VALUES (?, ?)", [*rows, ("[]", None)])
    evals(
        tmp_path,
        all=eval_file(REPLAY, "dataset={'table': 'prod.qa.cases'}"),
        some=eval_file(REPLAY, "dataset={'table': 'prod.qa.cases', 'limit': 3}"),
        gone=eval_file(REPLAY, "dataset={'table': 'prod.qa.gone'}"),
    )

    _, results, _ = await run_json(tmp_path, "--url", url, "--warehouse-id", WAREHOUSE_ID)

    assert 'prod.qa.cases:5: there is no "inputs" object' in results["all"]["error"]
    assert "The query failed" in results.pop("gone")["error"]
    assert [name for name, result in results.items() if result["passed"]] == [
        f"some [row {i}/3]" for i in range(1, 4)
    ]
