"""What a statement does to an open transaction, whether SQLMesh, a macro or a model sends it."""

from __future__ import annotations

import re
from enum import Enum
from typing import Any

from sqlglot import TokenType, exp
from sqlglot.dialects import Dialect


class Effect(Enum):
    NONE = "none"
    CHANGES_ROWS = "changes rows"
    #: BEGIN or COMMIT, which users send to get what the batch's own transaction gives them.
    CONTROL = "control"
    #: It cannot run in a transaction and changes no row, so it can wait for the commit.
    MAINTENANCE = "maintenance"
    #: The engine commits what came before it.
    COMMITS = "commits"
    #: It cannot be rolled back, or it rolls back.
    ESCAPES = "escapes"


_INDEX = r"CREATE (UNIQUE )?INDEX"
_EVERYWHERE = {
    Effect.CONTROL: r"(BEGIN|START|COMMIT|END)( (TRANSACTION|TRAN|WORK))?$",
    Effect.ESCAPES: r"(ROLLBACK|ABORT)( (TRANSACTION|TRAN|WORK))?$",
}
_POSTGRES = {Effect.MAINTENANCE: rf"VACUUM|({_INDEX}|DROP INDEX|REINDEX \w+) CONCURRENTLY"}
_COMMITS_AT_DDL = {
    Effect.MAINTENANCE: rf"GRANT|REVOKE|COMMENT|ANALYZE|OPTIMIZE|{_INDEX}",
    Effect.COMMITS: r"CREATE|DROP|ALTER|RENAME|LOCK|CALL|EXECUTE",
}
#: By the adapter's dialect. The first pattern that matches the statement's first words counts.
_PATTERNS: dict[str, dict[Effect, str]] = {
    "postgres": _POSTGRES,
    "redshift": _POSTGRES,
    "duckdb": {Effect.MAINTENANCE: rf"VACUUM|ANALYZE|(FORCE )?CHECKPOINT|{_INDEX}"},
    "mysql": {
        Effect.NONE: r"(CREATE|DROP) TEMPORARY",
        **_COMMITS_AT_DDL,
        Effect.ESCAPES: rf"TRUNCATE|{_EVERYWHERE[Effect.ESCAPES]}",
    },
    "snowflake": {Effect.NONE: r"ALTER SESSION", **_COMMITS_AT_DDL},
}
_DML = r"INSERT|UPDATE|DELETE|MERGE|TRUNCATE|REPLACE|COPY"
_COMMENTS = re.compile(r"\s*(/\*.*?\*/\s*|--[^\n]*\n\s*)*", re.S)


def effect_of(statement: Any, dialect: str) -> Effect:
    # These are nearly all, and may be long.
    if isinstance(statement, exp.Query):
        return Effect.NONE
    if isinstance(statement, (exp.Insert, exp.Update, exp.Delete, exp.Merge)):
        return Effect.CHANGES_ROWS
    words = " ".join(_COMMENTS.sub("", text_of(statement, dialect), 1)[:100].upper().split())
    patterns = {**_EVERYWHERE, **_PATTERNS.get(dialect, {}), Effect.CHANGES_ROWS: _DML}
    found = (effect for effect, start in patterns.items() if re.match(rf"({start})\b", words))
    return next(found, Effect.NONE)


def text_of(statement: Any, dialect: str) -> str:
    return statement if isinstance(statement, str) else statement.sql(dialect, comments=False)


def one_by_one(statement: Any, dialect: str) -> list[Any]:
    """A model's own code may send several statements as one text."""
    # Elsewhere, drivers take one at a time, and a block has semicolons and an END of its own.
    is_text = isinstance(statement, str) and dialect in ("postgres", "redshift", "duckdb")
    if not (is_text and re.search(r"(^|;)\s*(BEGIN|START|COMMIT|END)\b", statement, re.I)):
        return [statement]
    tokens = Dialect.get_or_raise(dialect).tokenize(statement)
    ends = [token.end for token in tokens if token.token_type is TokenType.SEMICOLON]
    parts = [statement[a + 1 : b].strip() for a, b in zip([-1, *ends], [*ends, len(statement)])]
    parts = [part for part in parts if part]
    has_control = any(effect_of(part, dialect) is Effect.CONTROL for part in parts)
    return parts if has_control else [statement]
