"""Hands a try's incidents to the user's callbacks."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.config.section import as_list

log = logging.getLogger(__name__)


def callback_for(task: Any, warning: Mapping[str, Any]) -> Any:
    """That of the model's own task, whichever task came upon it."""
    return task.pipeline.warning_callbacks.get(warning["model"]) or task.on_warning_callback


def call_with_warnings(task: Any, context: Any, warnings: list[dict[str, Any]]) -> None:
    """Each callback once. One that fails changes nothing for the task."""
    calls: dict[int, tuple[Any, list[dict[str, Any]]]] = {}
    for warning in hidden(warnings):
        for callback in filter(None, as_list(callback_for(task, warning))):
            calls.setdefault(id(callback), (callback, []))[1].append(warning)
    for callback, own in calls.values():
        context["sqlmesh_warnings"] = own
        try:
            callback(context)
        except Exception:
            log.exception("on_warning_callback failed.")


def add_fields(error: Exception, model: str | None, failure: Mapping[str, Any]) -> None:
    [facts] = hidden([failure])
    interval = facts.get("interval")
    vars(error).update(
        model=facts.get("model") or model,
        interval=interval and tuple(map(datetime.fromisoformat, interval)),
        statement=facts.get("statement"),
        audit=facts.get("audit"),
    )


def hidden(records: list[Any]) -> list[dict[str, Any]]:
    """Without what Airflow would hide in a log."""
    return [
        {key: compat.redact(v) if key in ("message", "statement") else v for key, v in each.items()}
        for each in records
    ]
