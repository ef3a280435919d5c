"""Breaks SQLMesh's one-line SQL into lines for a log. Only spaces between tokens change."""

from __future__ import annotations

import re

WIDTH = 100
#: From any of these on, dialects disagree about where quoted text ends.
_AMBIGUOUS = re.compile(r"\\|\$\w*\$|'''|\"\"\"|--|//|#|\n")
_PIECE = re.compile(
    r"""(?P<quoted>'[^']*(?:'|\Z)|"[^"]*(?:"|\Z)|`[^`]*(?:`|\Z)|\[[^]]*(?:]|\Z)|/\*.*?(?:\*/|\Z))
    |(?P<bracket>[()])
    |(?<!DELETE)(?<!DISTINCT)[ ](?P<clause>
        SELECT|FROM|WHERE|GROUP[ ]BY|HAVING|QUALIFY|ORDER[ ]BY|LIMIT|UNION|EXCEPT|INTERSECT
        |WHEN[ ](?:NOT[ ])?MATCHED|(?:(?:LEFT|RIGHT|FULL|INNER|CROSS)[ ](?:OUTER[ ])?)?JOIN
    )(?=[ ])
    |(?P<pause>(?<=,)[ ]|[ ](?=(?:AND|OR|WHEN|ON)[ ]))""",
    re.VERBOSE,
)


def in_lines(sql: str) -> str:
    if len(sql) <= WIDTH:
        return sql
    ambiguous = _AMBIGUOUS.search(sql)
    end = ambiguous.start() if ambiguous else len(sql)
    lines, start, indent = [], 0, ""
    # For each open bracket, whether it holds a query, as against a function's arguments.
    brackets = [True]
    for piece in _PIECE.finditer(sql, 0, end):
        if piece["bracket"] == "(":
            brackets.append(sql.startswith(("SELECT ", "WITH "), piece.end()))
        elif piece["bracket"]:
            del brackets[max(len(brackets) - 1, 1) :]
        elif not piece["quoted"]:
            opens_clause = bool(piece["clause"] and brackets[-1])
            if opens_clause or len(indent) + piece.start() - start > 0.7 * WIDTH:
                lines.append(indent + sql[start : piece.start()])
                start = piece.start() + 1
                indent = "  " * min(sum(brackets) - opens_clause, 10)
    return "\n".join([*lines, indent + sql[start:]])
