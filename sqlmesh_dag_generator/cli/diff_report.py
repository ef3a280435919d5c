"""Prints a manifest diff as a reviewer wants it, in a terminal or a pull request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sqlmesh_dag_generator.blueprint import cards
from sqlmesh_dag_generator.cli.terminal import print_json
from sqlmesh_dag_generator.common.formatting import counted, on_one_line
from sqlmesh_dag_generator.manifest.comparing import Change, Diff

_TITLES = {
    "removed": "Removed",
    "renamed": "Renamed: Airflow's history of these tasks is lost",
    "moved": "Moved to another DAG",
    "added": "Added",
    "rescheduled": "Rescheduled",
    "rewired": "Rewired",
    "modified": "Modified",
}
#: A comment on a pull request may have 65,536 characters.
_MAX_MARKDOWN_ROWS = 40


def print_diff(diff: Diff, form: str | None) -> None:
    if form == "json":
        print_json(diff.names())
        return
    markdown = form == "markdown"
    text: Callable[[str], str] = cards.text if markdown else on_one_line
    sections = []
    for dag_id, (old, new) in diff.schedules.items():
        sections.append(text(f"The schedule of {dag_id} changes: {old} → {new}"))
    for category, title in _TITLES.items():
        changes = [change for change in diff.changes if change.category == category]
        if changes:
            rows = [(text(c.name), text(_what(c)), c.downstream) for c in changes]
            sections.append((_markdown if markdown else _text)(f"{title} ({len(changes)})", rows))
    heading = ["### What changes in Airflow"] if markdown else []
    print("\n\n".join([*heading, *(sections or ["Nothing changes in Airflow."])]))


def _text(title: str, rows: list[tuple[str, str, int]]) -> str:
    width = max(len(name) for name, _, _ in rows)
    lines = [
        f"  {name:{width}}  {what}" + (f" ({counted(below, 'model')} downstream)" if below else "")
        for name, what, below in rows
    ]
    return "\n".join([title, *lines])


def _markdown(title: str, rows: list[tuple[str, str, int]]) -> str:
    lines = [f"| {name} | {what} | {below} |" for name, what, below in rows[:_MAX_MARKDOWN_ROWS]]
    if len(rows) > len(lines):
        lines.append(f"| and {len(rows) - len(lines):,} more | | |")
    table = "\n".join(
        [f"**{title}**\n", "| Model | Change | Models downstream |", "|---|---|--:|", *lines]
    )
    # `@daily` would notify whoever has that name.
    return table.replace("@", "@<!-- -->")


def _what(change: Change) -> str:
    if change.category in ("added", "removed"):
        return f"task {''.join(filter(None, change.fields['task_id']))}"
    return "; ".join(_field(field, old, new) for field, (old, new) in change.fields.items())


def _field(field: str, old: Any, new: Any) -> str:
    if field == "name":
        return f"was {old}"
    if field in ("data_hash", "metadata_hash", "description"):
        return {"data_hash": "its SQL or definition", "metadata_hash": "its metadata"}.get(
            field, "its description"
        )
    label = {"depends_on": "reads", "task_id": "task", "dag_id": "DAG"}.get(field, field)
    if isinstance(old, list):
        steps = [*(f"+{v}" for v in new if v not in old), *(f"−{v}" for v in old if v not in new)]
        return f"{label} {', '.join(steps)}"
    return f"{label} {old or 'none'} → {new or 'none'}"
