"""What the engine answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from sqlmesh_dag_generator.times import Span


@dataclass
class Result:
    #: The last line of the task's log: what happened, or why nothing did.
    summary: str
    #: JSON values, which become the task's XCom.
    values: dict[str, Any]


@dataclass
class ModelResult(Result):
    #: What is due and still missing, and for how long the oldest of it has been due.
    missing: list[Span] = field(default_factory=list)
    overdue_seconds: float = 0


@dataclass(frozen=True)
class GapReport:
    model: str
    #: Its `start`, `end` and number of `intervals`, as JSON values.
    gap: dict[str, Any]
    #: What the run does about it. None if it is left alone.
    outlook: str | None
    excess: bool


def skipped(reason: str, summary: str, **more: Any) -> Result:
    return Result(summary, {"status": "skipped", "reason": reason, **more})


def model_skipped(name: str, cron: str | None, reason: str, summary: str) -> ModelResult:
    return ModelResult(
        summary, {"status": "skipped", "reason": reason, "model": name, "cron": cron}
    )
