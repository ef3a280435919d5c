"""Results as JSON values, for XCom and the command line, and their problems as log lines."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from datetime import datetime
from enum import Enum
from typing import Any

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.protocol.results import PRIVATE, Outcome, PlanResult, Result

log = logging.getLogger(__name__)


def values_of(result: Result) -> dict[str, Any]:
    """What a task returns. A field that is None does not apply, and is left out."""
    values = {key: value for key, value in plain(result).items() if value is not None}
    changes = result.changes if isinstance(result, PlanResult) else None
    return {**values, **(plain(changes) or {})}


def log_problems(outcomes: Iterable[Outcome], name_of: Callable[[str], str]) -> None:
    for outcome in outcomes:
        if outcome.failure:
            log.error("%s", outcome.failure.text)
        elif outcome.result and outcome.result.why_held:
            log.warning("%s must wait: %s.", name_of(outcome.model), outcome.result.why_held)


def plain(value: Any) -> Any:
    if is_dataclass(value):
        shown = (field.name for field in fields(value) if field.metadata != PRIVATE)
        return {name: plain(getattr(value, name)) for name in shown}
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        is_spans = value and isinstance(value[0], tuple)
        return times.iso_spans(value) if is_spans else [plain(inner) for inner in value]
    if isinstance(value, tuple):
        return [times.iso(each) if isinstance(each, int) else each for each in value]
    if isinstance(value, datetime):
        return value.isoformat()
    return value.value if isinstance(value, Enum) else value
