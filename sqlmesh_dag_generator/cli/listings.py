"""Prints models, DAG groups, the validation report and recorded events."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from sqlmesh_dag_generator.blueprint.groups import Split
from sqlmesh_dag_generator.cli.terminal import print_json, print_table, remark
from sqlmesh_dag_generator.common.formatting import counted, duration, listed, on_one_line, unquoted
from sqlmesh_dag_generator.project.validation import Report
from sqlmesh_dag_generator.reporting.reader import Invocation, Step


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
