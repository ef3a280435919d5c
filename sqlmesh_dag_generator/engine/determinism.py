"""Whether a model gives the same rows whenever the tables that it reads are the same."""

from __future__ import annotations

import re
from typing import Any

from sqlglot import exp

#: A macro that gives the time, or that makes code which cannot be read here.
_TIMED_MACRO = re.compile(r"@\{?((start|end|execution|latest)_|runtime_stage|(eval|sql)\()", re.I)
#: By SQLGlot's name for a node. A function that it does not know may read anything.
_VOLATILE = re.compile(
    "anonymous|combined|current|local|utc|sys|rand|uniform|normal$|zipf|uuid|generateuuid|seq[0-9]"
    "|nextvalue|tablesample|read|session|parameter|placeholder|version|historicaldata|ai[a-z]|ml"
    "|generate(text|embedding|table|bool|int|double)|predict|vectorsearch|userdefined|staged|macro"
)
#: The only functions that take no argument, and whose value the rows alone decide.
_OF_THE_ROWS = {"count", "rownumber", "rank", "denserank", "percentrank", "cumedist", "pi", "array"}
#: As a string, or as what looks like a column.
_CLOCK_WORDS = re.compile(r"(?i)\b(now|today|tomorrow|yesterday|sysdate|systimestamp)\b")


def why_volatile(model: Any) -> str | None:
    """Returns words that follow the model's name. On any doubt, it is taken to be volatile."""
    if not model.is_sql:
        return "is a Python model"
    if not isinstance(model.query, exp.Query) or any(
        not each.is_value for each in model.python_env.values()
    ):
        return "uses Jinja or Python code"
    if model.pre_statements or model.post_statements:
        return "has statements beside its query"
    # A blueprint's variable may stand for a macro.
    values = (each.payload for each in model.python_env.values())
    if macro := _TIMED_MACRO.search(" ".join([model.query.sql(model.dialect), *values])):
        return f"uses the macro {macro[0].rstrip('(')}…"
    if model.depends_on_self or not (query := model.render_query()):
        return "reads itself"
    for node in query.walk():
        if _is_volatile(node):
            return f"has {node.sql(model.dialect)[:60]}, which may differ from run to run"
    return None


def _is_volatile(node: Any) -> bool:
    if isinstance(node, exp.Table):
        # A function here may read a file. DuckDB also takes a file's name for a table's.
        is_series = isinstance(node.this, exp.GenerateSeries)
        return not (is_series or (isinstance(node.this, exp.Identifier) and "." not in node.name))
    if isinstance(node, exp.Literal):
        return node.is_string and bool(_CLOCK_WORDS.search(node.name))
    if isinstance(node, exp.Column):
        name = node.name.lower()
        return not node.table and bool(_CLOCK_WORDS.fullmatch(name) or name.startswith("current_"))
    if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Func):
        return True
    is_bare = isinstance(node, exp.Func) and not any(node.iter_expressions())
    return bool(_VOLATILE.match(node.key)) or (is_bare and node.key not in _OF_THE_ROWS)
