"""Prints models, DAG groups, validation reports, events and diffs, for a person or a pipe."""

from __future__ import annotations

import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from sqlmesh_dag_generator.blueprint.groups import Split
from sqlmesh_dag_generator.common.formatting import (
    counted,
    duration,
    listed,
    markdown_text,
    on_one_line,
    table,
    unquoted,
)
from sqlmesh_dag_generator.manifest.reading import Change, Diff
from sqlmesh_dag_generator.project.validation import Report
from sqlmesh_dag_generator.protocol.results import HistoryEntry, PreviewResult
from sqlmesh_dag_generator.reporting import preview
from sqlmesh_dag_generator.reporting.reader import Invocation, Step
from sqlmesh_dag_generator.reporting.results import plain


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, sort_keys=True, ensure_ascii=False))


def print_table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print_headed(table(head, rows))


def print_headed(lines: list[str]) -> None:
    if sys.stdout.isatty() and "NO_COLOR" not in os.environ:
        lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
    print("\n".join(lines))


def remark(text: str) -> None:
    print(text, file=sys.stderr)


@contextmanager
def spinner(text: str) -> Iterator[None]:
    """Shown on a terminal only, and only if the wait is long enough to notice."""
    done = threading.Event()

    def spin() -> None:
        if sys.stderr.isatty() and not done.wait(0.3):
            from rich.console import Console

            with Console(stderr=True).status(text):
                done.wait()

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def print_models(entries: Sequence[Mapping[str, Any]], form: str | None) -> None:
    if form == "json":
        print_json(entries)
    elif form == "mermaid":
        print(_mermaid(entries))
    else:
        rows = [
            [
                *(
                    entry["name"],
                    entry["kind"],
                    f"{entry['cron']} {entry['cron_tz'] or ''}".strip(),
                ),
                *(entry["owner"] or "", ", ".join(entry["tags"]), entry["task_id"]),
            ]
            for entry in entries
        ]
        print_table(["MODEL", "KIND", "CRON", "OWNER", "TAGS", "TASK ID"], rows)
        remark(f"{counted(len(entries), 'model')}, parents first.")


def _mermaid(entries: Sequence[Mapping[str, Any]]) -> str:
    def label(name: str) -> str:
        return '"' + re.sub(r"[^\w .-]", lambda mark: f"#{ord(mark[0])};", name) + '"'

    names = {unquoted(entry["fqn"]): entry["name"] for entry in entries}
    sources = {source: source for entry in entries for source in entry["sources"]}
    nodes = {name: f"n{number}" for number, name in enumerate({**names, **sources})}
    lines = [f"  {nodes[fqn]}[{label(name)}]" for fqn, name in names.items()]
    lines += [f"  {nodes[source]}[({label(source)})]" for source in sources]
    lines += [
        f"  {nodes[parent]} --> {nodes[unquoted(entry['fqn'])]}"
        for entry in entries
        for parent in (*entry["depends_on"], *entry["sources"])
    ]
    return "\n".join(["flowchart LR", *lines])


def print_groups(split: Split, form: str | None) -> None:
    unclaimed = [model.display_name for model in split.unclaimed]
    if form == "json":
        shared = {unquoted(name): ids for name, ids in split.selected_by.items() if len(ids) > 1}
        print_json(
            {
                "groups": [p.describe() for p in split.plans],
                "ungrouped": unclaimed,
                "shared": shared,
            }
        )
        return
    for plan in split.plans:
        schedule = "on new data upstream" if plan.starts_on_assets else plan.describe()["schedule"]
        if ticks := split.later_ticks(plan):
            schedule += f" and at {ticks}"
        leads = ", deploys and cleans up" if split.neighbours(plan).leads else ""
        print(
            f"{plan.group.dag_id}: {counted(len(plan.models), 'model')}, "
            f"{schedule or 'no schedule'}{leads}"
        )
        for name, owner in plan.external_upstreams.items():
            print(
                on_one_line(
                    f"  reads {unquoted(name)} from {owner} ({plan.group.wait_for_upstream})"
                )
            )
        for model in plan.models.values():
            print(on_one_line(f"  - {model.display_name}"))
    for overlap in split.overlaps():
        print(on_one_line(overlap))
    if unclaimed:
        print(on_one_line(f"In no group: {listed(unclaimed, 50)}."))


def print_report(report: Report, form: str | None) -> None:
    if form == "json":
        problems = [{"problem": problem, "fix": fix or None} for problem, fix in report.problems]
        print_json({"problems": problems, "notes": report.notes})
        return
    for problem, fix in report.problems:
        print(f"problem: {problem}" + (f"\n    fix: {fix}" if fix else ""))
    for note in report.notes:
        print(f"   note: {note}")
    print(f"{counted(len(report.problems), 'problem')}." if report.problems else "No problems.")


def print_preview(result: PreviewResult, form: str | None) -> None:
    if form == "json":
        keys = ("digest", "environment", "why_held", "also", "statements_diff")
        facts = {key: getattr(result, key) for key in keys}
        print_json({**facts, "builds": not result.failure, "models": plain(result.models)})
    elif not result.digest:
        print(result.summary)
    else:
        print((preview.as_markdown if form == "markdown" else preview.as_text)(result).rstrip())


def print_history(entries: list[HistoryEntry], form: str | None) -> None:
    if form == "json":
        print_json(plain(entries))
        return
    rows = [
        [
            f"{entry.at:%Y-%m-%d %H:%M}",
            entry.action,
            (entry.commit or "")[:12],
            entry.triggered_by or "",
            entry.approved_by or "",
            listed(f"{name} ({how})" for name, how in entry.models.items()),
        ]
        for entry in entries
    ]
    print_table(["AT (UTC)", "ACTION", "COMMIT", "TRIGGERED BY", "APPROVED BY", "MODELS"], rows)


_SLOWEST = 5


def _took(step: Step) -> str:
    return "" if step.duration_ms is None else duration(step.duration_ms / 1000)


def print_timelines(invocations: Sequence[Invocation], form: str | None, statements: bool) -> None:
    """Statements that completed are many and dull, and are shown only with `statements`."""
    if form == "json":
        print_json(
            [{**asdict(invocation), "outcome": invocation.outcome} for invocation in invocations]
        )
        return
    for invocation in invocations:
        print(on_one_line(f"{invocation.title}: {invocation.outcome}"))
        rows = [
            [
                step.at[11:23],
                "  " * step.depth + step.label,
                _took(step),
                f"{step.outcome} {step.note}",
            ]
            for step in invocation.steps
            if statements or step.kind != "statement" or step.outcome != "completed"
        ]
        print_table(["AT (UTC)", "STEP", "TOOK", "OUTCOME"], rows)
        if invocation.opaque:
            print(f"Not shown: {counted(invocation.opaque, 'event')} of unknown type or version.")
        print()
    timed = [
        step
        for invocation in invocations
        for step in invocation.steps
        if step.duration_ms is not None and step.kind in ("microbatch", "operation", "statement")
    ]
    if slowest := sorted(timed, key=lambda step: -(step.duration_ms or 0))[:_SLOWEST]:
        print_table(
            ["SLOWEST", "MODEL", "STEP"], [[_took(s), s.model or "", s.label] for s in slowest]
        )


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
    text: Callable[[str], str] = markdown_text if markdown else on_one_line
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
    if field == "upstream":
        return f"the columns that it gets from {listed(new)}, or its metadata"
    if field == "missing_columns":
        return f"BROKEN, it reads what does not exist: {listed(new)}" if new else "no longer broken"
    if field in ("data_hash", "metadata_hash", "description"):
        return {"data_hash": "its SQL or definition", "metadata_hash": "its metadata"}.get(
            field, "its description"
        )
    label = {"depends_on": "reads", "task_id": "task", "dag_id": "DAG"}.get(field, field)
    if isinstance(old, list):
        steps = [*(f"+{v}" for v in new if v not in old), *(f"−{v}" for v in old if v not in new)]
        return f"{label} {', '.join(steps)}"
    return f"{label} {old or 'none'} → {new or 'none'}"
