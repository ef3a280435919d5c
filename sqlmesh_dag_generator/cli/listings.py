"""Prints models, DAG groups and the doctor's report."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sqlmesh_dag_generator.blueprint.groups import Split
from sqlmesh_dag_generator.cli.terminal import print_json, print_table, remark
from sqlmesh_dag_generator.doctor import Report
from sqlmesh_dag_generator.words import counted, listed, on_one_line, unquoted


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
        shared = {unquoted(name): ids for name, ids in split.claims.items() if len(ids) > 1}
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
