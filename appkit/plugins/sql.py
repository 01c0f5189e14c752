"""The check that a model's SQL only reads, in time that is linear in its length.

The SQL is reduced to an outline of its tokens. The outline must have the structure of a read, and
call no function that is known to do more than read.
"""

import re
import threading
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.shares import UserSemaphores
from appkit.errors import ToolError

Dialect = Literal["databricks", "postgres"]

MAX_SQL_CHARS = 100_000
QUICK_CHARS = 300  # which take half a millisecond at most, and need no thread
TOKENS_BETWEEN_PAUSES = 500  # about half a millisecond
PAUSE_SECONDS = 0.002

MAX_NAME_CHARS = 63  # PostgreSQL reads no more of a name
PIECE_CHARS = 2000
MAX_MATCH_CHARS = 4 * MAX_NAME_CHARS

_threads = UserSemaphores(1)  # more would only take turns, and slow the event loop while they did


class Violation(Exception):
    """The SQL is not provably a read. The message says what to change."""


async def require_read_only(sql: str, dialect: Dialect, user_id: str) -> None:
    """Raise a `ToolError` that says what to change, unless `sql` is one statement that reads."""
    given_up = threading.Event()
    tokens = _giving_way(outline(sql, dialect), given_up)
    try:
        if len(sql) > MAX_SQL_CHARS:
            raise Violation(
                f"the query has {len(sql):,} characters. Shorten it to {MAX_SQL_CHARS:,} or fewer."
            )
        if len(sql) <= QUICK_CHARS:
            return check_read_only(tokens, dialect)
        async with _threads.of(user_id):
            await in_thread(check_read_only, tokens, dialect)
    except Violation as violation:
        raise ToolError(f"SQL read-only policy violation: {violation}") from None
    finally:
        given_up.set()


def _giving_way(tokens: Iterator[str], given_up: threading.Event) -> Iterator[str]:
    """Pause between tokens. A thread that never pauses halves the speed of the event loop."""
    for count, token in enumerate(tokens, 1):
        if count % TOKENS_BETWEEN_PAUSES == 0:
            given_up.wait(PAUSE_SECONDS)
        if given_up.is_set():
            return
        yield token


# The outline, which has comments and quotes exactly where the engine finds them.
#
# An outline is the tokens in upper case, without comments, and with `'1'` for every string. Text
# that an engine's versions read differently is refused. PostgreSQL is taken to run with its
# default, `standard_conforming_strings = on`.


_ESCAPED_STRING = r"'(?:[^'\\]|\\.|'')*+'"
_OPERATOR = r"(?:(?!--|/\*|://)[-+*/<>=~!@\#%^&|?:])+"

# After scan.l, where every character beyond ASCII is a letter. That is written as a negation,
# because a class with the range itself takes milliseconds to compile.
_LETTER = r"(?:[A-Za-z_]|[^\x00-\x7f])"
# A string that resumes on a later line keeps the escapes of its first part.
_LINE_GAP = r"(?:[ \t\f\v]|--[^\n\r]*+)*+[\n\r](?:\s|--[^\n\r]*+)*+"
_POSTGRES_TOKEN = rf"""
    (?P<blank>   \s+ | --[^\n\r]* )
  | (?P<comment> /\* )
  | (?P<string>  [eE]{_ESCAPED_STRING} (?:{_LINE_GAP}{_ESCAPED_STRING})*
               | (?:[bBnNxX]|[uU]&)? '(?:[^']|'')*+'
               | (?P<tag>\$(?:{_LETTER}(?:{_LETTER}|\d)*+)?\$) .*? (?P=tag) )
  | (?P<quoted>  "(?:[^"]|"")*+" )
  | (?P<word>    (?![eE]'|[uU]&") {_LETTER} (?:[\w$]++|{_LETTER})*+ )
  | (?P<number>  (?> \$\d+ | 0[xXoObB][\da-fA-F_]+
                   | (?:\d[\d_]*\.?|\.\d)[\d_]* (?:[eE][-+]?\d+)? ) (?!{_LETTER}|\$) )
  | (?P<symbol>  {_OPERATOR} | [()\[\],;.] )
"""

# After Spark's SqlBaseLexer.g4. A hint holds code, so only a plain one may be skipped, and a
# backslash carries a line comment on to the next line.
_PLAIN_HINT = r"(?: [\w\s(),.=+] | -(?!-) | '[^'\\*]*' | `[^`*]*` )*+"
_DATABRICKS_TOKEN = rf"""
    (?P<blank>   \s+ | --[^\n\r]*+(?<!\\) | /\*\+ {_PLAIN_HINT} \*/ )
  | (?P<comment> /\*(?!\+) )
  | (?P<string>  [rR]'[^']*' | [rR]"[^"]*" | [xX]?{_ESCAPED_STRING} )
  | (?P<quoted>  `(?:[^`]|``)*+` | "(?:[^"\\]|\\.|"")*+" )
  | (?P<number>  (?:[0-9]++\.[0-9]*+|\.[0-9]++) (?!\w) )
  | (?P<word>    (?![rR]['"]) \w+ )
  | (?P<symbol>  {_OPERATOR} | [()\[\]{{}},;.] )
"""

_PLAIN_NAME = re.compile(r"\w+", re.ASCII)
_COMMENT_EDGE = re.compile(r"/\*\+?|\*/")


@cache
def _token_pattern(dialect: Dialect) -> re.Pattern[str]:
    """Compile the pattern when it is first needed, as that takes as long as twenty checks."""
    if dialect == "postgres":
        return re.compile(_POSTGRES_TOKEN, re.VERBOSE | re.DOTALL | re.ASCII)
    return re.compile(_DATABRICKS_TOKEN, re.VERBOSE | re.DOTALL)


def outline(sql: str, dialect: Dialect) -> Iterator[str]:
    _check_raw_text(sql, dialect)
    position, token_at = 0, _token_pattern(dialect).match
    while position < len(sql):
        token = token_at(sql, position)
        if token is None:
            raise _unreadable(sql, position)
        position = token.end()
        match token.lastgroup:
            case "symbol":
                yield token[0]
            case "word":
                yield _plain(token[0])
            case "number":
                yield token[0][:MAX_NAME_CHARS]
            case "string":
                yield "'1'"
            case "quoted":
                yield token[0][0] + _plain(token[0][1:-1]) + token[0][0]
            case "comment":
                position = _comment_end(sql, token.start(), dialect)


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Find a pattern of a few tokens in an outline.

    A search holds the GIL, so each one covers only a piece of the text.
    """
    for start in range(0, len(text), PIECE_CHARS):
        end = start + PIECE_CHARS
        found = pattern.finditer(text, start, end + MAX_MATCH_CHARS)
        yield from (match for match in found if match.start() < end)


def _check_raw_text(sql: str, dialect: Dialect) -> None:
    if "\0" in sql:
        raise Violation("a NUL character is not allowed, even in quotes or comments. Remove it.")
    # Spark replaces ${name} before it reads the text. The name has no blanks.
    if dialect == "databricks" and any("}" in v for v in re.findall(r"\$\{\S*", sql, re.ASCII)):
        raise Violation(
            "the warehouse replaces ${name}, even in quotes. In a string, write '$' || '{name}'."
        )


def _plain(name: str) -> str:
    """Normalise a name. One with unusual characters cannot be a keyword, so it becomes `_`."""
    name = name[:MAX_NAME_CHARS].upper()
    return name if _PLAIN_NAME.fullmatch(name) else "_"


def _comment_end(sql: str, start: int, dialect: Dialect) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(sql, start):
        if edge[0] == "/*+" and dialect == "databricks":  # Unlike a comment, it does not nest.
            raise _unreadable(sql, edge.start())
        depth += -1 if edge[0] == "*/" else 1
        if depth == 0:
            return edge.end()
    raise _unreadable(sql, start)


def _unreadable(sql: str, position: int) -> Violation:
    return Violation(
        f"the text at character {position + 1}, {sql[position : position + 20]!r}, is unclosed or "
        "ambiguous. Close every quote and comment, and use plain quotes, comments and names."
    )


# The structure of a read.
#
# Most verbs that write are also legal names, so a word is judged by where it stands. A statement
# can begin in three places: at the start, as a definition in a WITH list, and after such a list.
# Each of those must begin as a read. Beyond them, only a few clauses and known functions have
# effects.


_QUERY_STARTS = ("SELECT", "WITH", "VALUES", "TABLE")
_READ_STARTS = {
    "postgres": (*_QUERY_STARTS, "SHOW"),
    "databricks": (*_QUERY_STARTS, "FROM", "SHOW", "DESCRIBE", "DESC", "LIST"),
}
# These pass their verdict on to the statement that follows. EXPLAIN ANALYZE even runs it.
_PREFIX = {
    "postgres": re.compile(
        rf"EXPLAIN (\( (?!({'|'.join(_QUERY_STARTS)}) )[^()]*\) )?((ANALY[SZ]E|VERBOSE) )*"
    ),
    "databricks": re.compile(
        r"EXPLAIN ((EXTENDED|CODEGEN|COST|FORMATTED|LOGICAL) )?|DESC(RIBE)? (QUERY )?(?=WITH )"
    ),
}
_WRITING_CLAUSE = re.compile(
    r"\b(INSERT (INTO|OVERWRITE|WITH SCHEMA)|MERGE INTO|(?<! [.:] )INTO"
    r"|(?<!SHOW )(?<! \. )(?<!\|> )(CREATE|ALTER|DROP|TRUNCATE) TABLE)(?!\S)"
)
_ALIAS_INTO = re.compile(r" AS(?<! \. AS)(?<! AS AS) INTO(?= ,| FROM |$)")
_LOCKING_CLAUSE = re.compile(r"\bFOR (NO KEY |KEY )?(UPDATE|SHARE)\b(?! IN )")
# One definition in a WITH list. What a pair of brackets holds is reduced to `(FIRST_WORD`.
_DEFINITION = re.compile(
    r"""(?:RECURSIVE\ )? (?:IDENTIFIER\ )?\S+\ (?:\(\S*\ )?  # the name, and its columns
    (?:MAX\ RECURSION\ LEVEL\ \d+\ )? (?:AS\ )? (?:NOT\ )? (?:MATERIALIZED\ )?
    \((?P<verb>\S*)\ (?!AS\ )
    # Spark needs no AS, so in `c (SELECT 1) (SELECT 2)` only what follows tells columns from query.
    (?! $ | (?:UNION|EXCEPT|MINUS|INTERSECT|ORDER|SORT|CLUSTER|DISTRIBUTE|LIMIT|OFFSET|\|>)\  )
    (?:SEARCH\ \w+\ FIRST\ BY\ \S+\ (?:,\ \S+\ )*+ SET\ \S+\ )?
    (?:CYCLE\ \S+\ (?:,\ \S+\ )*+ SET\ \S+\ (?:(?!USING\ )\S+\ ){0,12}+ USING\ \S+\ )?
    (?P<more>,\ )?""",
    re.VERBOSE,
)


def check_read_only(tokens: Iterable[str], dialect: Dialect) -> None:
    """Raise `Violation` unless the tokens of an outline are one statement that only reads."""
    statement = _only_statement(" ".join(tokens))
    _check_functions(statement, dialect)
    if prefix := _PREFIX[dialect].match(statement):
        statement = statement[prefix.end() :]
    _check_start(statement, dialect)
    _check_clauses(statement)
    _check_with_lists(statement)


def _only_statement(text: str) -> str:
    statement = text.strip("; ")
    if not statement:
        raise Violation("the query is empty. Send one SELECT statement.")
    if ";" in statement:
        raise Violation("the query has several statements. Send one at a time.")
    return statement


def _check_start(statement: str, dialect: Dialect) -> None:
    first = statement.lstrip("( ").partition(" ")[0]
    if first not in _READ_STARTS[dialect]:
        raise Violation(
            f"a statement that starts with {first[:40]!r} is not allowed. Start with "
            f"{', '.join(_READ_STARTS[dialect])}, or EXPLAIN of one of these."
        )


def _check_clauses(statement: str) -> None:
    if clause := next(_matches(_WRITING_CLAUSE, _ALIAS_INTO.sub(" AS _", statement)), None):
        raise Violation(
            f"{clause[0]} can change data. Send a query that only reads; if this is the name of a "
            "column or table, quote it."
        )
    if clause := next(_matches(_LOCKING_CLAUSE, statement), None):
        raise Violation(f"{clause[0]} locks rows. Remove that clause.")


def _check_with_lists(statement: str) -> None:
    """Check what each pair of brackets holds, innermost first, and then the whole."""
    levels: list[list[str]] = [[]]
    for token in statement.split():
        if token == "(":
            levels.append([])
        elif token != ")":
            levels[-1].append(token)
        elif len(levels) == 1:
            raise Violation("a closing bracket has no opening one.")
        else:
            inner = levels.pop()
            _check_with_list(inner)
            levels[-1].append("(" + (inner[0].lstrip("(") if inner else ""))
    if len(levels) > 1:
        raise Violation("a bracket is not closed.")
    _check_with_list(levels[0])


def _check_with_list(tokens: list[str]) -> None:
    if tokens[:1] != ["WITH"] or not any(token.startswith("(") for token in tokens):
        return  # With no brackets, it defines nothing, and is a name.
    text, position = " ".join(tokens[1:]) + " ", 0
    while definition := _DEFINITION.match(text, position):
        _require_query(definition["verb"])
        position = definition.end()
        if not definition["more"]:
            _require_query(text[position:].partition(" ")[0].lstrip("("))
            return
    raise Violation("WITH takes a list of `name AS (query)`, and then a query.")


def _require_query(verb: str) -> None:
    if verb not in (*_QUERY_STARTS, "FROM"):
        raise Violation(
            f"{verb[:40] or 'what follows WITH'} can change data, or is no query. Each part of a "
            f"WITH must start with {', '.join(_QUERY_STARTS)}."
        )


# Functions of the engines and of common extensions that a SELECT must not call.
#
# They change state, reach outside the database, give away secrets or run SQL held in a string. A
# user's own function can do the same unseen: only the engine's permissions and a read-only
# transaction stop that.


_POSTGRES_FUNCTIONS = r"""
    nextval | setval | setseed | set_config | pg_notify | pg_nextoid | pg_(try_)?advisory_\w+
  | pg_(cancel|terminate)_backend | pg_reload_conf | pg_rotate_logfile\w* | pg_promote
  | pg_log_(backend_memory_contexts|standby_snapshot) | pg_switch_wal | pg_wal_replay_\w+
  | pg_(start|stop)_backup | pg_backup_(start|stop) | pg_export_snapshot | pg_create_restore_point
  | pg_(create|copy|drop|sync)_\w*replication_slots? | pg_replication_slot_advance
  | pg_replication_origin_(advance|create|drop|\w+_setup|\w+_reset)
  | pg_logical_(emit_message|slot_get_\w+) | pg_stat_\w*reset\w* | pg_(clear|restore)_\w+_stats
  | pg_import_system_collations | brin_(de)?summarize_\w+ | gin_clean_pending_list
  | lo_(creat|create|export|from_bytea|import|put|truncate|truncate64|unlink) | lowrite
  | pg_file_(rename|sync|unlink|write) | pg_read_(binary_)?file\w* | pg_ls_dir
  | pg_truncate_visibility_map | heap_force_(freeze|kill) | pg_buffercache_evict\w*
  | pg_prewarm | autoprewarm_\w+ | http(_(delete|get|head|patch|post|put))?
  | dblink(_(connect(_u)?|disconnect|exec|open|fetch|close|send_query|get_result|cancel_query))?
  | query_to_xml\w* | ts_stat | ts_rewrite | crosstab\d? | connectby | xpath_table
"""
_DATABRICKS_FUNCTIONS = r"""
    http_request | remote_query | java_method | (try_)?reflect | (try_)?secret | list_secrets
"""

_FUNCTIONS = {"postgres": _POSTGRES_FUNCTIONS, "databricks": _DATABRICKS_FUNCTIONS}
_CALL = r"""\b(?P<name>{names}) [`"]?\ \("""
# PostgreSQL also reads `value.function` as a call. A plain name before the dot is such a value
# only if a function in FROM gave it; otherwise it is a table or a schema.
_DOTTED = r"""(?P<value>(?:[)\]]|\$\d+)\ )? \.\ "?(?P<name>{names})\b"""
_FUNCTION_IN_FROM = re.compile(r"""(\b(FROM|JOIN|LATERAL)|,) (\( )*+([\w"]+ \. ){0,2}[\w"]+ \(""")
# These need an extension or more arguments, or else the read-only transaction stops them.
_LIKELY_COLUMNS = ("HTTP", "DBLINK", "CROSSTAB", "NEXTVAL", "SETVAL")
# All users share one role, to which these show the SQL of all its connections.
_OTHERS_SQL = re.compile(r"\bPG_STAT_(ACTIVITY|GET_(BACKEND_)?ACTIVITY|STATEMENTS|MONITOR)\b")


@cache
def _function_pattern(template: str, dialect: Dialect) -> re.Pattern[str]:
    return re.compile(template.format(names=_FUNCTIONS[dialect]), re.VERBOSE | re.IGNORECASE)


def _check_functions(statement: str, dialect: Dialect) -> None:
    call = next(_matches(_function_pattern(_CALL, dialect), statement), None)
    if dialect == "postgres":
        call = call or _dotted_call(statement)
        if view := next(_matches(_OTHERS_SQL, statement), None):
            raise Violation(f"{view[0].lower()} shows other users' queries. Leave it out.")
    if call:
        raise Violation(
            f"{call['name'].lower()}() can act beyond reading tables. Write the query without it."
        )
    if dialect == "databricks":
        if re.search(r"""\bUSING ['"]""", statement):
            raise Violation("USING 'script' runs a program. Use SQL functions instead.")
        if _calls_a_computed_name(statement.split()):
            raise Violation("IDENTIFIER() hides which function is called. Write its name directly.")


def _dotted_call(statement: str) -> re.Match[str] | None:
    found = [*_matches(_function_pattern(_DOTTED, "postgres"), statement)]
    tables = max(statement.find(" FROM "), 0)
    scans_a_function = found and _FUNCTION_IN_FROM.search(statement, tables)
    for dotted in found:
        if dotted["value"] or (scans_a_function and dotted["name"] not in _LIKELY_COLUMNS):
            return dotted
    return None


def _calls_a_computed_name(tokens: list[str]) -> bool:
    """Find `IDENTIFIER(...)(`, whatever the first brackets hold."""
    openers = []
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if token == "(":
            openers.append(before)
        elif token == ")" and openers and openers.pop() == "IDENTIFIER" and after == "(":
            return True
    return False
