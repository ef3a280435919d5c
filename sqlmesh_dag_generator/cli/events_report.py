"""Prints recorded events as a timeline per invocation, and the slowest steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from sqlmesh_dag_generator.cli.terminal import print_json, print_table
from sqlmesh_dag_generator.reporting.timeline import Invocation, Step
from sqlmesh_dag_generator.words import counted, duration, on_one_line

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
