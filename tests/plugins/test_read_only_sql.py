import asyncio
import threading
from contextlib import nullcontext

import pytest
import sqlglot
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from appkit.errors import ToolError
from appkit.plugins.sql import MAX_SQL_CHARS, Violation, check_read_only, outline, require_read_only

DIALECTS = ("databricks", "postgres")

READS = [
    "SELECT 1",
    "  select *\r\nfrom t ;; -- done",
    "SELECT 1; /* done */",
    "-- don't delete\nSELECT /* a /* nested; */ DROP TABLE t */ 1",
    "SELECT 'DROP TABLE t; --', 'it''s', '/*', 'año 🎉' AS año",
    "(SELECT 1) UNION ALL (SELECT 2) EXCEPT SELECT 3 ORDER BY 1",
    "VALUES (1, 'a'), (2, 'b')",
    "TABLE t",
    "WITH c AS (TABLE t) SELECT * FROM c",
    "WITH c (n) AS (VALUES (1)) SELECT * FROM c",
    "WITH RECURSIVE c AS (SELECT 1 n UNION ALL SELECT n + 1 FROM c WHERE n < 5) SELECT * FROM c",
    "SELECT a, rank() OVER (PARTITION BY b ORDER BY a DESC) FROM t GROUP BY ROLLUP (a, b)",
    "SELECT replace(b, 'a', 'b'), a::text, 1.5e-3, .5, 1. FROM t WHERE a IN (SELECT a FROM t)",
    "SELECT update, delete, insert, merge, comment, set, copy, lock, share FROM audit",
    "SELECT delete FROM audit",
    "SELECT max(update) AS delete, count(insert) FROM audit WHERE merge = 1 ORDER BY delete",
    "SELECT x.into, x.update, x.lo_revenue, created_at, nextval, reflect FROM audit x",
    "SELECT comment FROM audit WHERE update IS NULL AND delete IN (1, 2) ORDER BY merge DESC",
    "SELECT call.a FROM t call JOIN t other ON call.a = other.a",
    "SELECT a AS insert FROM t",
    "SELECT 1 FROM audit WHERE insert IS NOT NULL",
    "SELECT 1 AS into, 2 AS drop FROM merge update JOIN audit.delete ON update.a = delete.a",
    "SELECT grant, CASE WHEN call THEN create ELSE alter END FROM t ORDER BY execute NULLS LAST",
    "WITH delete (insert) AS (SELECT 1), update AS (TABLE delete) (SELECT * FROM update)",
    "SELECT (WITH merge AS (SELECT 1) SELECT * FROM merge), secret, t.secret FROM t",
    "EXPLAIN SELECT * FROM t",
    "EXPLAIN (SELECT 1) UNION (SELECT 2)",
    "SELECT " + "(" * 500 + "1" + ")" * 500,
]
POSTGRES_READS = [
    "SHOW search_path",
    "SHOW ALL",
    "SELECT r.http, r.http_get, c.dblink_name FROM monitoring.http r JOIN dblink c USING (a)",
    "SELECT r.http, s.nextval FROM logs r, seqs s, unnest(r.tags)",
    "SELECT now()::timestamp WITH TIME ZONE",
    "WITH RECURSIVE c (a, b) AS NOT MATERIALIZED (VALUES (1, 2)) SEARCH DEPTH FIRST BY a, b SET o "
    "CYCLE a, b SET x TO 'y' DEFAULT 'n' USING p, d AS (SELECT 1) TABLE c",
    "EXPLAIN ANALYZE VERBOSE SELECT * FROM t",
    "EXPLAIN (ANALYZE, FORMAT JSON) WITH c AS (SELECT 1) SELECT * FROM c",
    'SELECT a AS "into", a AS "drop; table", a AS "a""b", a AS a$b$ FROM t',
    r"SELECT 'C:\', E'it\'s; fine', U&'\0061', B'01', X'ff' FROM t WHERE b LIKE 'a\_' ESCAPE '\'",
    "SELECT $$; DELETE FROM t$$, $q$ $$ ' $Q$ $q$, '${x}'",
    "SELECT DISTINCT ON (a) a, b FROM t ORDER BY a FETCH FIRST 5 ROWS ONLY",
    "SELECT '{}'::jsonb #>> '{a,b}', '{}'::jsonb ?| ARRAY['a'], (ARRAY[1, 2])[1:2], 5 # 3",
    "SELECT count(*) FILTER (WHERE b ~* 'x'), substring(min(b) FROM 1 FOR 2) FROM t",
    "SELECT * FROM t, LATERAL generate_series(1, a) WITH ORDINALITY g (n, i)",
    "SELECT pg_size_pretty(pg_total_relation_size('t')), current_setting('port')",
    "SELECT stats_reset FROM pg_stat_database",
    "SELECT * FROM t WHERE a = $1 AND b = $2::text",
    "WITH c AS MATERIALIZED (SELECT a FROM t) SELECT * FROM c ORDER BY a USING <",
]
DATABRICKS_READS = [
    "SHOW TABLES IN main.sales LIKE 'a*'",
    "SHOW CREATE TABLE main.sales.orders",
    "SHOW GRANTS `a@example.com` ON TABLE t",
    "SHOW GRANT ON SCHEMA s",
    "DESCRIBE DETAIL main.sales.orders",
    "DESCRIBE HISTORY delta.`/Volumes/a/b/c` LIMIT 5",
    "DESC TABLE EXTENDED t AS JSON",
    "DESCRIBE QUERY SELECT 1",
    "DESCRIBE VOLUME v",
    "DESCRIBE FUNCTION EXTENDED http_request",
    "LIST '/Volumes/a/b/c'",
    "EXPLAIN FORMATTED SELECT 1",
    "FROM t SELECT a",
    "SELECT raw:update, raw:into, raw:ops.delete[0], raw:insert.id FROM t WHERE a LIKE '%${%'",
    "SELECT /*+ RANGE_JOIN(t, -1), SKEW('t', 'a', ('x-1', 'é')) */ * FROM t",
    "WITH c (SELECT 1), IDENTIFIER(:n) AS (FROM t) FROM c SELECT *",
    "WITH RECURSIVE c (n) MAX RECURSION LEVEL 200 AS (SELECT 1) SELECT * FROM c",
    "DESCRIBE QUERY WITH c AS (SELECT 1) SELECT * FROM c",
    "WITH c (SELECT 1) (SELECT * FROM c)",
    "WITH c (SELECT 1) (TABLE c) UNION (TABLE c)",
    "WITH recursive (SELECT 1) TABLE recursive",
    "WITH RECURSIVE as (n) AS (SELECT 1) TABLE as",
    "SELECT (with) FROM VALUES (1, 2) t (with, table) |> DROP table",
    "FROM t |> WHERE a > 1 |> SET a = 2 |> DROP b |> AGGREGATE count(*) AS n GROUP BY a",
    "SELECT * FROM t VERSION AS OF 3",
    "SELECT * FROM t TIMESTAMP AS OF '2024-01-01' JOIN u@v12 USING (a)",
    "SELECT * FROM table_changes('t', 2) WHERE _change_type = 'delete'",
    "SELECT * EXCEPT (b), raw:owner.name::string, raw:['a'], 10L, 1.5BD FROM `my-catalog`.s.2024_t",
    'SELECT `into`, `a``; DROP`, "it\'s; fine" FROM t QUALIFY row_number() OVER (ORDER BY a) = 1',
    r"SELECT 'a\'; DROP TABLE t; --', r'C:\', get_json_object(b, '$.a')",
    "SELECT /*+ BROADCAST(u), SKEW('t', 'a') */* FROM t LEFT ANTI JOIN u USING (a)",
    "SELECT transform(xs, x -> x + 1), e FROM t LATERAL VIEW explode(xs) v AS e",
    "SELECT * FROM t PIVOT (sum(a) FOR share IN ('x', 'y'))",
    "SELECT * FROM IDENTIFIER(:name) TABLESAMPLE (5 PERCENT) WHERE (a = :a)",
    "SELECT ai_query('m', b) FROM read_files('/Volumes/a/b/c', format => 'csv')",
]

WRITES = [
    "INSERT INTO t VALUES (1)",
    "update t set a = 1",
    "DELETE FROM t",
    "MERGE INTO t USING u ON t.a = u.a WHEN MATCHED THEN DELETE",
    "TRUNCATE TABLE t",
    "CREATE TABLE n AS SELECT 1",
    "ALTER TABLE t ADD COLUMN c int",
    "DROP TABLE t",
    "GRANT SELECT ON t TO public",
    "COMMENT ON TABLE t IS 'x'",
    "CALL p()",
    "WITH c AS (SELECT 1) INSERT INTO t SELECT * FROM c",
    "WITH c AS (SELECT 1) UPDATE t SET a = 1",
    "WITH c AS (SELECT 1) DELETE FROM t",
    "WITH c AS (SELECT 1) MERGE INTO t USING c ON true WHEN MATCHED THEN DELETE",
    "WITH d AS (DELETE FROM t RETURNING *) SELECT * FROM d",
    "WITH d AS (UPDATE t SET a = 1 RETURNING a) TABLE d",
    "WITH d AS (INSERT INTO t DEFAULT VALUES) SELECT 1",
    "WITH c (values) AS (SELECT 1), d AS ((DELETE FROM t)) SELECT 1",
    "WITH c AS (WITH d AS (SELECT 1) DELETE FROM t) SELECT 1",
    "WITH recursive AS (DELETE FROM t) SELECT 1",
    "SELECT * INTO n FROM t",
]
REFUSED = [
    *WRITES,
    *["", " ; ", "-- nothing", "(", "EXPLAIN", "SELECT 'a", 'SELECT "a', "SELECT 1 /* /* */"],
    *["BEGIN", "COMMIT", "SET a = 1", "VACUUM t", "ANALYZE t", "CHECKPOINT", "USE s"],
    "SELECT 1; SELECT 2",
    "SHOW ALL; DROP TABLE t",
    "SELECT 1 DROP TABLE t",
    "SELECT 1 --\r; DROP TABLE t",
    "SELECT 1 --\0\n",
    "SELECT 1 /* /* */ ' */; DROP TABLE t; --'",
    "SELECT 1 {# ; DROP TABLE t; #}",
    "SELECT 1. INTO n",
    "SELECT x.as INTO n FROM (SELECT 1 AS as) x",
    "SELECT 1 INTO/**/n",
    "SELECT 1 AS as INTO n",
    "SELECT (1",
    "SELECT 1) DELETE FROM t (",
    "SELECT * FROM t FOR UPDATE",
    "SELECT * FROM (SELECT * FROM t FOR KEY SHARE) x",
    "TABLE t FOR NO KEY UPDATE SKIP LOCKED",
    "WITH d AS (VALUES (1)) UPDATE is SET a = 1",
    "WITH d AS (DROP TABLE t) SELECT 1",
    "WITH d AS (DELETE FROM t) SELECT " + "(" * 500 + "1" + ")" * 500,
]
POSTGRES_REFUSED = [
    "COPY t TO STDOUT",
    "DO $$ BEGIN DELETE FROM t; END $$",
    "LOCK t",
    "EXPLAIN ANALYZE EXECUTE p",
    "EXPLAIN (ANALYZE) CREATE TABLE n AS SELECT 1",
    "WITH d AS (UPDATE ONLY (t) SET a = 1) SELECT 1",
    "WITH RECURSIVE c (n) AS (SELECT 1 UNION SELECT n FROM c) CYCLE n SET x USING y DELETE FROM t",
    r"SELECT 'a\'; DROP TABLE t; --'",
    r"SELECT E'\''; DROP TABLE t; --'",
    "SELECT E'a' -- resumes\n'\\''; DROP TABLE t; --'",
    "SELECT 1 AS a$$; DROP TABLE t; --$$",
    "SELECT 1 AS \u00a0$$; DROP TABLE t; --$$",
    "SELECT $a$ $A$ ' $a$; DROP TABLE t; --'",
    "SELECT $é$'$é$; DROP TABLE t; --'",
    "SELECT 1 +--'\n1; DROP TABLE t; --'",
    "SELECT 1INTO n",
    "SELECT nextval('s')",
    "SELECT pg_catalog.\"set_config\" /**/ ('transaction_read_only', 'off', false)",
    "SELECT U&\"nextva\\006c\"('s')",
    "SELECT ('s'::regclass).nextval",
    "SELECT $1. pg_advisory_lock",
    "SELECT * FROM pg_try_advisory_lock(1)",
    "SELECT pg_terminate_backend(0)",
    "SELECT pid.pg_terminate_backend FROM unnest(ARRAY[0]) pid",
    "SELECT 1 FROM t, LATERAL (SELECT n.setseed FROM t, pg_catalog.abs(0.5) n) x",
    "SELECT setseed(0.5)",
    "SELECT query FROM pg_catalog.pg_stat_activity",
    "SELECT pg_stat_get_backend_activity(1)",
    'TABLE "pg_stat_statements"',
    "SELECT pg_stat_reset()",
    "SELECT lo_create(0)",
    "SELECT dblink_exec('c', 'DROP TABLE t')",
    "SELECT query_to_xml('SELECT pg_advisory_lock(1)', true, true, '')",
    "EXPLAIN ANALYZE SELECT pg_notify('c', 'x')",
]
DATABRICKS_REFUSED = [
    *["OPTIMIZE t", "CACHE TABLE t", "RESTORE t VERSION AS OF 1", "COPY INTO t FROM '/a'"],
    "EXECUTE IMMEDIATE 'DROP TABLE t'",
    "BEGIN DELETE FROM t; END",
    "FROM t INSERT INTO u SELECT a INSERT INTO v SELECT b",
    "FROM select INSERT /*+ h */ OVERWRITE u SELECT a",
    "FROM t \u0131n\u017fert\u00a0OVERWRITE u SELECT a",
    "WITH c AS (SELECT 1) INSERT OVERWRITE DIRECTORY '/a' SELECT * FROM c",
    "DESCRIBE INSERT INTO t VALUES (1)",
    "DESCRIBE QUERY WITH c AS (SELECT 1) DELETE FROM t",
    r"SELECT '\''; DROP TABLE t; --'",
    r"SELECT r'\'; DROP TABLE t; --'",
    r"SELECT `\`; DROP TABLE t; --`",
    "SELECT 1 -- \\\n'\n; DROP TABLE t; --'",
    "SELECT /*+ h('*/') */ 1; DROP TABLE t; --'",
    "SELECT 1 /* /*+ */; DROP TABLE t; -- */",
    "SELECT $$'$$; DROP TABLE t; --'",
    "SELECT '${a'}'; DROP TABLE t; --'",
    "FROM a://b-- INSERT INTO u SELECT 1",
    "SELECT http_request(conn => 'c', method => 'POST', path => '/')",
    "FROM t |> SELECT system.builtin.`HTTP_request`('c', 'POST', '/')",
    "SELECT IDENTIFIER(concat('http_', 'request'))('c', 'POST', '/')",
    "SELECT secret('scope', 'key')",
    "SELECT try_secret('scope', 'key')",
    "SELECT * FROM list_secrets()",
    "FROM as INSERT INTO u SELECT a",
    "WITH c (select) (SELECT 1) DELETE FROM t",
    "WITH recursive (values) (SELECT 1) UPDATE t SET a = 1",
    "EXPLAIN ANALYZE TABLE t COMPUTE STATISTICS",
    # Spark runs each of these, and sqlglot's tokenizer takes the write for a string or a comment.
    "FROM t -- \\\n'\n INSERT INTO u SELECT 1 --'",
    "FROM t /* /*+ */ INSERT INTO u SELECT 1 --*/",
    "WITH c AS (SELECT /*+ h('*/') */ 1) DELETE FROM t --') SELECT 1",
    "SELECT /*+ h(1) -- */ ' \n */ ; DROP TABLE t; --'",
    "SELECT java_method('java.lang.System', 'gc')",
    "SELECT TRANSFORM (a) USING 'cat' AS b FROM t",
]


def cases(shared, databricks, postgres):
    return [
        pytest.param(sql, dialect, id=f"{dialect}-{sql[:70]!r}")
        for dialect, own in zip(DIALECTS, (databricks, postgres), strict=True)
        for sql in shared + own
    ]


@pytest.mark.parametrize(("sql", "dialect"), cases(READS, DATABRICKS_READS, POSTGRES_READS))
async def test_reads_pass(sql, dialect):
    assert await require_read_only(sql, dialect, "ada") is None


@pytest.mark.parametrize(("sql", "dialect"), cases(REFUSED, DATABRICKS_REFUSED, POSTGRES_REFUSED))
async def test_everything_else_is_refused(sql, dialect):
    with pytest.raises(ToolError, match=r"^SQL read-only policy violation: "):
        await require_read_only(sql, dialect, "ada")


@pytest.mark.parametrize(
    ("sql", "advice"),
    [
        ("DROP TABLE t", "starts with 'DROP' is not allowed. Start with SELECT, WITH"),
        ("SELECT 1; SELECT 2", "Send one at a time"),
        ("WITH d AS (DELETE FROM t) SELECT 1", "DELETE can change data"),
        ("SELECT 1 FROM t FOR SHARE", "FOR SHARE locks rows. Remove"),
        ("SELECT setval('s', 1)", r"setval\(\) can act beyond reading"),
        ("SELECT 'oops", "character 8, .'oops., is unclosed"),
    ],
)
async def test_a_refusal_says_what_to_change(sql, advice):
    with pytest.raises(ToolError, match=advice):
        await require_read_only(sql, "postgres", "ada")


async def test_length_is_capped():
    longest = "SELECT 1".ljust(MAX_SQL_CHARS)
    await require_read_only(longest, "postgres", "ada")
    with pytest.raises(ToolError, match="Shorten it to 100,000"):
        await require_read_only(longest + " ", "postgres", "ada")


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "expression",
    [
        "array[" * 250 + ",".join(["1"] * 510) + "]" * 250,
        "(WITH c AS " * 7000 + "(SELECT 1)" + " TABLE c)" * 7000,
        "pg_stat_" + "reset" * 19_000,
        "'" + "${" * 49_000 + "'",
        "1 FROM t" + ", a.b" * 19_000,
    ],
    ids=range(5),
)
def test_input_that_makes_a_parser_backtrack_is_read_in_one_pass(expression, dialect):
    tokens = outline(f"SELECT {expression}", dialect)

    assert check_read_only(tokens, dialect) is None  # or else the test runs out of time


@pytest.mark.parametrize(
    ("ending", "passes"),
    [("t.into", True), ("my_nextval(1)", True), ("1 INTO n", False), ("nextval('s')", False)],
)
def test_the_verdict_is_the_same_wherever_a_piece_ends(ending, passes, monkeypatch):
    for chars in range(1, 25):
        monkeypatch.setattr("appkit.plugins.sql.PIECE_CHARS", chars)
        with nullcontext() if passes else pytest.raises(Violation):
            check_read_only(outline(f"SELECT {ending}", "postgres"), "postgres")


async def test_a_cancelled_check_reads_no_further(monkeypatch):
    loop, read = asyncio.get_running_loop(), []
    begun, ended, cancelled = asyncio.Event(), asyncio.Event(), threading.Event()

    def paused(tokens, dialect):
        read.append(next(tokens))
        loop.call_soon_threadsafe(begun.set)
        cancelled.wait()
        read.extend(tokens)
        loop.call_soon_threadsafe(ended.set)

    monkeypatch.setattr("appkit.plugins.sql.check_read_only", paused)
    check = asyncio.create_task(require_read_only("SELECT 1" + ", 2" * 500, "postgres", "ada"))
    await begun.wait()

    check.cancel()
    await asyncio.wait([check])
    cancelled.set()

    await ended.wait()
    assert read == ["SELECT"]


GAPS = st.sampled_from([" ", "\n", "\t", "\r\n", "/**/", "/* ' /* ; */ */", '-- " ;\n', "--'\r"])


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(
    dialect=st.sampled_from(DIALECTS),
    prefix=st.sampled_from(["", "SELECT ';' ; ", "EXPLAIN ANALYZE ", "EXPLAIN ( ANALYZE ) ", "( "]),
    write=st.sampled_from(WRITES),
    data=st.data(),
)
def test_no_wrapping_spacing_or_case_hides_a_write(dialect, prefix, write, data):
    recase = st.sampled_from([str.upper, str.lower, str.title])
    sql = "".join(data.draw(recase)(word) + data.draw(GAPS) for word in (prefix + write).split())
    with pytest.raises(Violation):
        check_read_only(outline(sql, dialect), dialect)


@seed(1)
@settings(max_examples=300, deadline=None, database=None)
@given(
    dialect=st.sampled_from(DIALECTS),
    parts=st.lists(st.sampled_from([*"'\"`\\;$\n", "--", "/*", "*/", "é", *WRITES])),
)
def test_a_string_ends_where_its_quotes_say(dialect, parts):
    literal = sqlglot.exp.Literal.string("".join(parts)).sql(dialect)
    check_read_only(outline(f"SELECT {literal}", dialect), dialect)
    with pytest.raises(Violation, match="several statements"):
        check_read_only(outline(f"SELECT {literal}; DROP TABLE t; --'", dialect), dialect)
