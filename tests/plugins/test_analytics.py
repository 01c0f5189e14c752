"""`analytics.query`, from a served agent to the stand-in warehouse."""

import asyncio
import json
import math

import pytest

from appkit import Agents, Analytics, ConfigError, Limits, Server, create_app, run_agent
from appkit.testing import serving
from appkit.workspace import statements
from appkit.workspace.client import Workspace
from tests.standin.sql import WAREHOUSE_ID
from tests.support.toolcalls import agent_with, failure, output, result, signed_in, start

QUERY = "analytics.query"


@pytest.fixture
def services(warehouse):
    return [warehouse]


@pytest.fixture
def analyst(workspace, serve):
    async def analyst(warehouse_id=WAREHOUSE_ID, **options):
        plugins = [Analytics(warehouse_id=warehouse_id)]
        return signed_in(await serve(agent_with("analytics"), plugins=plugins, **options), "alice")

    return analyst


@pytest.fixture
async def alice(analyst):
    return await analyst()


async def test_a_slow_query_is_polled_and_paged_as_the_user(alice, warehouse, workspace):
    warehouse.polls, warehouse.chunk_rows = 2, 2

    table = await result(alice, QUERY, query="SELECT range AS n FROM range(5)")

    assert table == {
        "columns": [{"name": "n", "type": "BIGINT"}],
        "data": [{"n": n} for n in range(5)],
    }
    assert [(method, who) for method, _, who in workspace.requests] == [
        ("POST", "alice"),
        *[("GET", "alice")] * 4,
    ]


@pytest.mark.parametrize(
    ("expression", "cell"),
    [
        ("7", 7),
        ("false", False),
        ("NULL", None),
        ("CAST(0.1 AS DOUBLE)", 0.1),
        ("CAST('NaN' AS DOUBLE)", "nan"),
        ("9007199254740991", 9007199254740991),
        ("9007199254740993", "9007199254740993"),
        ("CAST('12345678901234567890.10' AS DECIMAL(38, 2))", "12345678901234567890.10"),
        ("CAST('0.0000000100' AS DECIMAL(38, 10))", "0.0000000100"),
        ("DATE '2027-01-02'", "2027-01-02"),
        ("array(1, 9007199254740993)", [1, "9007199254740993"]),
        ("named_struct('a', 'b')", {"a": "b"}),
        ("'007'", "007"),
        ("'[draft] plan'", "[draft] plan"),
        ("""'{"a": [1.5, -2, "3.10"]}'""", {"a": [1.5, -2, "3.10"]}),
        *(
            (f"'[1, {number}]'", f"[1, {number}]")
            for number in ("3.10", "1e3", "-0", "NaN", "1e999", 2**53, "0.12345678901234567890123")
        ),
    ],
)
async def test_cells_are_typed_and_lose_no_digit(alice, expression, cell):
    table = await result(alice, QUERY, query=f"SELECT {expression} AS x")

    assert json.dumps(table["data"]) == json.dumps([{"x": cell}])


async def test_columns_of_one_name_are_all_kept(alice):
    table = await result(alice, QUERY, query="SELECT 1 AS id, 2 AS id, 3 AS id_2")

    assert table["data"] == [{"id": 1, "id_3": 2, "id_2": 3}]
    assert [column["name"] for column in table["columns"]] == ["id", "id_3", "id_2"]


async def test_no_rows_still_gives_the_columns(alice):
    table = await result(alice, QUERY, query="SELECT 'a' AS x WHERE false")

    assert table == {"columns": [{"name": "x", "type": "STRING"}], "data": []}


@pytest.mark.parametrize(("rows", "cut"), [(1000, False), (1001, True)])
async def test_the_model_is_told_when_the_row_limit_cut(alice, rows, cut):
    table = await result(alice, QUERY, query=f"SELECT * FROM range({rows})")

    assert len(table["data"]) == 1000
    assert ("cut after 1000 rows" in table.get("note", "")) is cut


async def test_a_result_over_the_inline_limit_is_cut_to_whole_json(alice):
    text = await output(alice, QUERY, query="SELECT repeat('\"', 15000) AS x FROM range(1000)")

    assert len(text) <= 50_000
    assert json.loads(text)["data"] == [{"x": '"' * 15000}]
    assert "cut after 1 rows" in json.loads(text)["note"]


async def test_one_huge_value_is_shortened_and_its_neighbours_stay(alice):
    table = await result(alice, QUERY, query="SELECT 7 AS id, repeat('é', 200000) AS body")

    [row] = table["data"]
    assert row["id"] == 7 and row["body"].endswith("é…") and len(row["body"]) > 20_000
    assert "were cut" in table["note"]


async def test_deeply_nested_json_is_survived(alice):
    table = await result(alice, QUERY, query="SELECT repeat('[', 500) || repeat(']', 500) AS x")

    assert json.dumps(table["data"][0]["x"]).replace('"', "") == "[" * 500 + "]" * 500


async def test_too_many_columns_is_an_error_that_says_so(alice):
    columns = ", ".join(f"1 AS {'c' * 200}{n}" for n in range(300))

    assert "Select fewer" in await failure(alice, QUERY, query=f"SELECT {columns}")


@pytest.mark.parametrize("sql", ["DELETE FROM orders", "SELECT 1; DROP TABLE orders"])
async def test_a_write_never_reaches_the_warehouse(alice, workspace, sql):
    assert (await failure(alice, QUERY, query=sql)).startswith("SQL read-only policy violation")
    assert workspace.requests == []


async def test_a_failed_query_gives_the_engines_words(alice, warehouse):
    warehouse.polls = 1

    text = await failure(alice, QUERY, query="SELECT * FROM ordrs")

    assert text.startswith("The query failed: ") and "ordrs" in text


async def test_a_refusal_names_the_scope(alice, warehouse):
    warehouse.without_scope.add("alice")

    assert "'sql' in its user_api_scopes" in await failure(alice, QUERY, query="SELECT 1")


async def test_an_unknown_warehouse_is_named(analyst):
    assert "gone" in await failure(await analyst("gone"), QUERY, query="SELECT 1")


async def test_cancel_reaches_the_warehouse(alice, warehouse):
    warehouse.polls = math.inf
    chat = await start(alice, QUERY, query="SELECT 1")
    await warehouse.polled.wait()

    await chat.cancel()

    await warehouse.cancelled.wait()
    assert (await chat.finish()).reason == "cancelled"


async def test_cancel_reaches_the_warehouse_when_the_id_comes_after_the_run_has_ended(
    alice, warehouse
):
    warehouse.polls = math.inf
    warehouse.may_answer.clear()
    chat = await start(alice, QUERY, query="SELECT 1")
    await warehouse.submitted.wait()
    await chat.cancel()
    assert (await chat.finish()).reason == "cancelled"

    warehouse.may_answer.set()

    await asyncio.wait_for(warehouse.cancelled.wait(), 30)


async def test_an_app_that_stops_waits_to_send_a_late_cancel(workspace, warehouse, tmp_path):
    warehouse.polls = math.inf
    warehouse.may_answer.clear()

    class Stopping(Analytics):
        async def shutdown(self):
            warehouse.may_answer.set()
            await super().shutdown()
            seen.append(warehouse.cancelled.is_set())

    seen, agents = [], Agents(agents={"agent": agent_with("analytics")})
    app = create_app([Server(), Stopping(warehouse_id=WAREHOUSE_ID), agents], root=tmp_path)
    async with serving(app) as client:
        chat = await start(signed_in(client, "alice"), QUERY, query="SELECT 1")
        await warehouse.submitted.wait()
        await chat.cancel()
        await chat.finish()

    assert seen == [True]


async def test_a_timeout_cancels_the_statement(analyst, warehouse):
    await output(await analyst(), QUERY, query="SELECT 1")  # so that nothing is left to import
    warehouse.polls = math.inf
    alice = await analyst(limits=Limits(tool_call_timeout_ms=1000))

    assert "timed out" in await failure(alice, QUERY, query="SELECT 1")
    await asyncio.wait_for(warehouse.cancelled.wait(), 30)


async def test_no_more_chunks_are_fetched_than_could_be_shown(alice, warehouse, workspace):
    warehouse.chunk_rows = 100
    query = "SELECT repeat('],\"[', 1000) AS text FROM range(500)"

    table = await result(alice, QUERY, query=query)

    assert table["data"] == [{"text": '],"[' * 1000}] * 9
    assert "cut after 9 rows, and there are more" in table["note"]
    assert not [path for _, path, _ in workspace.requests if path.endswith("/chunks/2")]


async def test_with_no_limit_every_chunk_is_read(workspace):
    sql = "SELECT range AS n FROM range(2500) WHERE length(:word) = 4"

    table = await statements.execute(Workspace(), WAREHOUSE_ID, sql, parameters={"word": "it's"})

    assert (table.data, table.truncated) == ([{"n": n} for n in range(2500)], False)


async def test_a_standalone_run_queries_as_the_app(workspace, monkeypatch):
    monkeypatch.setenv("DATABRICKS_WAREHOUSE_ID", WAREHOUSE_ID)

    await run_agent(
        agent_with("analytics"), f'{QUERY} {{"query": "SELECT 1"}}', plugins=[Analytics()]
    )

    assert workspace.requests == [("POST", "/api/2.0/sql/statements", "app")]


async def test_no_warehouse_stops_start_up(serve):
    with pytest.raises(ConfigError, match="Set DATABRICKS_WAREHOUSE_ID"):
        await serve(agent_with("analytics"), plugins=[Analytics()])
