"""Decides whether SQL only reads. Synchronous, and free of I/O.

A read is one statement that starts as a read and has no clause or known function that writes.
Most verbs that write are also legal names, so sqlglot's tree tells which is meant. sqlglot cannot
parse all that the engines can, so without a tree a statement passes only if no such verb is in
doubt.
"""

import logging
import re
from contextvars import ContextVar

import sqlglot
from sqlglot import exp

from appkit.plugins.sql.functions import check_functions
from appkit.plugins.sql.lexer import Dialect, Violation, outline

# sqlglot backtracks, and takes exponential time on some short inputs unless it is stopped.
MAX_PARSED_NODES = 20_000

_QUERY_STARTS = ("SELECT", "WITH", "VALUES", "TABLE")
_READ_STARTS = {
    "postgres": (*_QUERY_STARTS, "SHOW"),
    "databricks": (*_QUERY_STARTS, "FROM", "SHOW", "DESCRIBE", "DESC", "LIST"),
}
_EXPLAIN = re.compile(
    rf"EXPLAIN (\( (?!({'|'.join(_QUERY_STARTS)}) )[^()]*\) )?"
    r"((ANALY[SZ]E|VERBOSE|EXTENDED|CODEGEN|COST|FORMATTED|LOGICAL) )*"
)
_WRITING_CLAUSE = re.compile(r"\b(INSERT (INTO|OVERWRITE|WITH)|MERGE INTO|(?<! \. )INTO)(?!\S)")
_LOCKING_CLAUSE = re.compile(r"\bFOR (NO KEY |KEY )?(UPDATE|SHARE)\b(?! IN )")
_SHOW_VERB = re.compile(r"^SHOW (CREATE|GRANT)\b")
_VERBS = {"INSERT", "UPDATE", "DELETE", "MERGE", "TRUNCATE", "CALL", "EXECUTE"}
_VERBS |= {"CREATE", "ALTER", "DROP", "GRANT", "REVOKE"}
# A word next to one of these does not begin a statement, so it is a name.
_BEFORE_A_NAME = {",", ".", "=", "|>", "SELECT", "DISTINCT", "AS", "WHERE", "AND", "OR"}
_AFTER_A_NAME = {",", ".", ")", "=", "<>", "!=", "<", ">", "<=", ">=", "::", ""}
_READ_TREES = (exp.Query, exp.Values)
_WRITING_NODES = (
    exp.DML,
    exp.DDL,
    exp.Drop,
    exp.Alter,
    exp.TruncateTable,
    exp.Grant,
    exp.Revoke,
    exp.Into,
    exp.Lock,
    exp.Command,
)

# sqlglot's warnings quote the SQL. Drop those that we cause, and leave other callers' alone.
_parsing = ContextVar("parsing", default=False)
logging.getLogger("sqlglot").addFilter(lambda _: not _parsing.get())


def check_read_only(sql: str, dialect: Dialect) -> None:
    """Raise `Violation` unless `sql` is one statement that only reads."""
    statement = _only_statement(outline(sql, dialect))
    check_functions(statement, dialect)
    if explain := _EXPLAIN.match(statement):  # EXPLAIN ANALYZE runs what follows.
        statement = statement[explain.end() :]
    _check_start(statement, dialect)
    _check_clauses(statement)
    _check_verbs(_hide_evident_names(statement), dialect)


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
    if clause := _WRITING_CLAUSE.search(statement):
        raise _may_write(clause[0])
    if clause := _LOCKING_CLAUSE.search(statement):
        raise Violation(f"{clause[0]} locks rows. Remove that clause.")


def _hide_evident_names(statement: str) -> str:
    tokens = ["", *statement.split(), ""]
    return " ".join(
        "_" if word in _VERBS and (before in _BEFORE_A_NAME or after in _AFTER_A_NAME) else word
        for before, word, after in zip(tokens, tokens[1:], tokens[2:], strict=False)
    )


def _check_verbs(statement: str, dialect: Dialect) -> None:
    statement = _SHOW_VERB.sub("SHOW", statement)
    if " DELETE FROM " in statement:  # sqlglot can take this for a name and a FROM-first query.
        raise _may_write("DELETE")
    verb = next((word for word in statement.split() if word in _VERBS), None)
    tree = _parse(statement, dialect)
    if tree and (node := tree.find(*_WRITING_NODES)):
        raise _may_write(verb or node.key.upper())
    if verb and not isinstance(tree, _READ_TREES):
        raise _may_write(verb)


def _parse(statement: str, dialect: Dialect) -> exp.Expr | None:
    if statement.startswith(("SHOW", "DESC", "LIST")):
        return None
    parsing = _parsing.set(True)
    try:
        return sqlglot.parse_one(statement, dialect=dialect, max_nodes=MAX_PARSED_NODES)
    except Exception:  # Besides its own errors, odd input gives RecursionError, TypeError and more.
        return None
    finally:
        _parsing.reset(parsing)


def _may_write(words: str) -> Violation:
    return Violation(
        f"{words} can change data. Send a query that only reads; if this is the name of a column "
        "or table, quote it."
    )
