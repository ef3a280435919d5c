"""Waiting without a worker: the task ends, and Airflow runs the same try again later."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone
from typing import Any, NoReturn

from sqlmesh_dag_generator import airflow_compat as compat

#: Airflow fails a task that is due again before its last worker has reported back, which can take
#: 25 seconds.
_SHORTEST_PAUSE, _LONGEST_PAUSE = timedelta(seconds=30), timedelta(minutes=1)


def has_waited(context: Any, minutes: float) -> bool:
    now = datetime.now(timezone.utc)
    return now - (compat.first_look(context) or now) >= timedelta(minutes=minutes)


def look_again_later(context: Any) -> NoReturn:
    """The task must have been given to `allow_rescheduling`. It loses its XCom."""
    now = datetime.now(timezone.utc)
    pause = (now - (context["dag_run"].start_date or now)) / 10
    raise compat.AirflowRescheduleException(now + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))
