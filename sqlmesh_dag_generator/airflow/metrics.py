"""Each model's duration, rows, audit failures and lateness, through Airflow's own metrics."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.reporting.events import Event

log = logging.getLogger(__name__)


def _name(model: str, measure: str) -> str:
    # Plain StatsD has no tags, so the model is part of the name.
    return f"sqlmesh.{re.sub(r'[^A-Za-z0-9_]', '_', model)[:150]}.{measure}"


def report_metrics(event: Event, detail: Mapping[str, Any]) -> None:
    kind, payload = event["event_type"], event["payload"]
    if kind not in ("resource_attempt_completed", "resource_attempt_failed", "audit_completed"):
        return
    model = event.get("resource_id", "").partition(":")[2]
    if kind == "audit_completed":
        if model and payload["status"] != "passed":
            compat.Stats.incr(_name(model, "audit_failures"))
        return
    compat.Stats.timing(_name(model, "duration"), timedelta(milliseconds=payload["duration_ms"]))
    if "rows" in payload:
        compat.Stats.incr(_name(model, "rows"), payload["rows"])


def report_lateness(model: str, seconds: float) -> None:
    try:
        compat.Stats.gauge(_name(model, "overdue_seconds"), round(seconds))
    except Exception:
        log.warning("The lateness of %s did not reach Airflow's metrics.", model, exc_info=True)
