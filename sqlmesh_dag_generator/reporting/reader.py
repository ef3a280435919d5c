"""Reads recorded events back, from JSONL files and from Airflow 2 and 3 task logs."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.reporting.events import MARKER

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
