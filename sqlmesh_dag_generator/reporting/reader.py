"""Reads recorded events back from JSONL files and task logs, and pairs starts with their ends."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.reporting.events import MARKER, SCHEMA_VERSION, Event
from sqlmesh_dag_generator.reporting.records import kind_of

log = logging.getLogger(__name__)


_START = '{"event_id"'


def read_events(*paths: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Each event once, invocation by invocation, in the order of publication.

    Events of unknown types and later schema versions are returned as they are.
    """
    events: dict[str, dict[str, Any]] = {}
    for path in map(Path, paths):
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as lines:
                for event in _events_in(lines, path):
                    events.setdefault(event["event_id"], event)
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}") from None

    invocations: dict[str, list[dict[str, Any]]] = {}
    for event in sorted(events.values(), key=lambda event: str(event.get("occurred_at"))):
        invocations.setdefault(str(event.get("invocation_id")), []).append(event)
    for own in invocations.values():
        # Schema 1 has no sequence, and stays in order of time.
        if all(isinstance(event.get("invocation_sequence"), int) for event in own):
            own.sort(key=lambda event: event["invocation_sequence"])
    return [event for own in invocations.values() for event in own]


def _events_in(lines: Iterable[str], path: Path) -> Iterable[dict[str, Any]]:
    for number, line in enumerate(lines, start=1):
        if "event_id" not in line:
            continue
        value = _json(line)
        # Airflow 3 writes each log record as JSON, with the message under "event".
        if isinstance(value, dict) and isinstance(value.get("event"), str):
            line, value = value["event"], None
        if value is None and MARKER + "{" in line:
            value = _json(line.partition(MARKER)[2])
        elif value is None and line.startswith("{"):
            # A full disk leaves a torn line, and the next whole event then follows it.
            value = _json(line[line.rfind(_START) :])
        elif value is None:
            continue
        if isinstance(value, dict) and all(
            isinstance(value.get(key), str) for key in ("event_id", "event_type")
        ):
            yield value
        else:
            log.warning("%s, line %d: a torn or damaged event is left out.", path, number)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


#: Each kind of step, and the field that tells two of them apart.
_IDENTITY = {
    "invocation": "invocation_id",
    "run": "run_id",
    "resource_attempt": "resource_attempt_id",
    "microbatch": "operation_id",
    "operation": "operation_id",
    "statement": "statement_id",
}


@dataclass
class Step:
    kind: str
    label: str
    model: str | None
    at: str
    depth: int
    outcome: str = "unknown"
    duration_ms: float | None = None
    note: str = ""


@dataclass
class Invocation:
    invocation_id: str
    title: str
    steps: list[Step] = field(default_factory=list)
    #: Events of types or versions that this release does not know.
    opaque: int = 0

    @property
    def outcome(self) -> str:
        return next((step.outcome for step in self.steps if step.kind == "invocation"), "unknown")


def timelines(events: Iterable[Event]) -> list[Invocation]:
    invocations: dict[str, Invocation] = {}
    steps: dict[tuple[str, ...], Step] = {}
    for event in events:
        key = str(event.get("invocation_id"))
        invocation = invocations.get(key) or invocations.setdefault(
            key, Invocation(key, _title(event))
        )
        kind, _, outcome = event["event_type"].rpartition("_")
        payload = _mapping(event.get("payload"))
        readable = event.get("schema_version") in range(1, SCHEMA_VERSION + 1)
        if readable and event["event_type"] in ("audit_completed", "retry_scheduled"):
            step = _step(kind, event, payload)
            step.outcome = str(payload.get("status", outcome))
            invocation.steps.append(step)
        elif (
            readable
            and kind in _IDENTITY
            and outcome in ("started", "completed", "failed", "skipped")
        ):
            identity = (key, kind, str(event.get(_IDENTITY[kind])))
            if identity not in steps:
                steps[identity] = _step(kind, event, payload)
                invocation.steps.append(steps[identity])
            if outcome != "started":
                _end(steps[identity], outcome, payload)
        elif kind_of(event["event_type"]) == "events":
            invocation.opaque += 1
    return list(invocations.values())


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _title(event: Event) -> str:
    task = _mapping(_mapping(event.get("external_context")).get("integration"))
    if "task_id" not in task:
        return f"invocation {event.get('invocation_id')}"
    names = " · ".join(str(task.get(key)) for key in ("dag_id", "task_id", "run_id"))
    return f"{names} · try {task.get('try_number')}"


def _step(kind: str, event: Event, payload: Mapping[str, Any]) -> Step:
    model = str(event.get("resource_id") or "").partition(":")[2] or None
    index, interval = payload.get("batch_index"), payload.get("interval")
    label = {
        "invocation": f"task {payload.get('command', '')}",
        "run": f"run in {payload.get('environment', '?')}",
        "resource_attempt": f"model {model}",
        "microbatch": f"batch {index + 1 if isinstance(index, int) else '?'}",
        "operation": f"{payload.get('action', 'operation')} {payload.get('target', '')}",
        "statement": f"statement {str(payload.get('sql_digest', ''))[:12]}",
        "audit": f"audit {payload.get('name', '')}",
        "retry": f"retry as try {payload.get('try_number', '?')}",
    }[kind].strip()
    if isinstance(interval, list):
        label += " " + " → ".join(str(moment)[:16].replace("T", " ") for moment in interval)
    scopes = ("run_id", "resource_attempt_id", "operation_id", "statement_id")
    depth = sum(bool(event.get(scope)) for scope in scopes)
    depth += kind in ("audit", "operation", "statement") and index is not None
    return Step(kind, label, model, str(event.get("occurred_at")), depth)


def _end(step: Step, outcome: str, payload: Mapping[str, Any]) -> None:
    step.outcome = outcome
    if isinstance(payload.get("duration_ms"), (int, float)):
        step.duration_ms = payload["duration_ms"]
    rows = f"{payload['rows']} rows" if "rows" in payload else ""
    step.note = str(payload.get("error_type") or payload.get("reason") or rows)
