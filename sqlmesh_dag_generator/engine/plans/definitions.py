"""Diffs of definitions. SQLMesh's own show a seed's rows and the values of variables."""

from __future__ import annotations

import difflib
from typing import Any

from sqlmesh.core.context_diff import ContextDiff
from sqlmesh.core.dialect import PythonCode, format_model_expressions
from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common.formatting import listed


def text_diff(old: Snapshot | None, new: Snapshot) -> str:
    lines = _diff(_definition(old.node) if old else "", _definition(new.node))
    if old:
        before, after = _values(old), _values(new)
        if other := sorted(n for n in {*before, *after} if before.get(n) != after.get(n)):
            lines.append(f"Not shown, and changed: {listed(other)}.")
    return "\n".join(lines)


def statements_diff(diff: ContextDiff) -> str:
    def text(statements: list[Any]) -> str:
        stages = ("before_all", "after_all")
        lines = [f"{s}: {sql}" for each in statements for s in stages for sql in getattr(each, s)]
        return "\n".join([*lines, *(code for each in statements for code in _code(each))])

    before, after = diff.previous_environment_statements, diff.environment_statements
    return "\n".join(_diff(text(before), text(after)))


def _diff(before: str, after: str) -> list[str]:
    return [*difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm="", n=2)][2:]


def _definition(node: Any) -> str:
    own = [e for e in node.render_definition(include_python=False) if not isinstance(e, PythonCode)]
    audits = sorted(getattr(node, "audit_definitions", {}).items())
    return "\n".join(
        [
            format_model_expressions(own, node.dialect),
            *(f"AUDIT {n}:\n{a.query.sql(a.dialect, pretty=True)}" for n, a in audits),
            *_code(node),
        ]
    )


def _code(owner: Any) -> list[str]:
    """The source of its macros and functions."""
    python = [code.payload for _, code in sorted(owner.python_env.items()) if not code.is_value]
    jinja = owner.jinja_macros
    packages = (
        [jinja.root_macros, *(own for _, own in sorted(jinja.packages.items()))] if jinja else []
    )
    return [*python, *(macro.definition for own in packages for _, macro in sorted(own.items()))]


def _values(snapshot: Snapshot) -> dict[str, Any]:
    node: Any = snapshot.node
    found: dict[str, Any] = {"its Jinja variables": node.jinja_macros.global_objs}
    for name, code in sorted(node.python_env.items()):
        if code.is_value:
            key = "its variables" if name.startswith("__sqlmesh__") else name
            found.setdefault(key, []).append(code.payload)
    if snapshot.is_seed:
        found["the rows of its file"] = node.column_hashes
    return found
