"""Reads what a person typed into a run's conf, and describes the form for typing it."""

from __future__ import annotations

import re
from datetime import date, datetime, timedelta, timezone
from typing import Any

from pydantic import TypeAdapter, ValidationError

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.errors import ConfigError, SelectionError

_DAYS_AGO = {"today": 0, "yesterday": 1}

#: Each key's JSON type and help text. Text is allowed for all, since conf is often typed.
_FIELDS = {
    "select": ("array", "Load only these models: names or selectors, one per line. No deploy."),
    "exclude": ("array", "Leave these models out: names or selectors, one per line. No deploy."),
    "models": ("array", "Model names or selectors, one per line. Empty for the task's default."),
    "start": ("string", "Such as 2026-01-31 or 2026-01-31T06:00, in UTC unless it says otherwise."),
    "end": ("string", "A date counts whole, a time is not included. Empty for up to now."),
    "environment": ("string", "Clean up only this environment. Empty for all that have expired."),
    "plan_only": ("boolean", "Show the plan, and apply nothing."),
    "skip_backfill": ("boolean", "Apply nothing if the plan needs a backfill."),
    "forward_only": ("boolean", "Keep the existing data of changed models."),
    "force_deploy": ("boolean", "Deploy the files even if they look older than what is deployed."),
    "allow_destructive_models": ("array", "Models that may lose columns, one per line."),
}


def add_form(dag: Any, defaults: dict[str, Any]) -> None:
    """Airflow's trigger form shows only the DAG's params, not a task's."""
    for key, default in defaults.items():
        if key not in dag.params:
            kind, description = _FIELDS[key]
            types = list(dict.fromkeys([kind, "null", "string"]))
            dag.params[key] = compat.Param(default, type=types, description=description)
        elif default is False and _is_ours(dag, key):
            # Two tasks share this field, and what the form sends must leave each as it was made.
            dag.params[key] = False


def _is_ours(dag: Any, key: str) -> bool:
    return key in dag.params and dag.params.get_param(key).description == _FIELDS[key][1]


def require_rendered(select: Any) -> None:
    """For a task that was given a selection, since an empty one would mean all models."""
    if not "".join(select or ()).strip():
        raise SelectionError(
            "select renders as nothing in this run. To mean all models, have it render as *."
        )


class Conf:
    def __init__(self, context: Any) -> None:
        self._values = context["dag_run"].conf or {}
        # Only the user's. A field of our form has the default of whichever task came first.
        params, dag = context["params"], context["dag"]
        self._params = {key: params.get(key) for key in _FIELDS if not _is_ours(dag, key)}

    def is_in_form(self, key: str) -> bool:
        """Whether the DAG has our field of this name."""
        return key not in self._params

    def get(self, key: str, default: Any) -> Any:
        """From the run's conf, else the task's own default, else the DAG's params."""
        for value in (self._values.get(key), default or None, self._params.get(key)):
            if value not in (None, "", [], [""]):
                return value
        return default

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        try:
            return TypeAdapter(bool).validate_python(value)
        except ValidationError:
            raise ConfigError(f"{key} should be true or false, not {value!r}.") from None

    def names(self, key: str, default: Any) -> list[str]:
        value = self.get(key, default) or []
        names = value.splitlines() if isinstance(value, str) else value
        if not isinstance(names, (list, tuple, set)) or not all(isinstance(n, str) for n in names):
            raise ConfigError(f"{key} should be a list of model names or selectors, not {value!r}.")
        return [name.strip() for name in names if name.strip()]

    def window(self, default_start: Any, default_end: Any) -> tuple[int | None, int | None]:
        """Start and end. As in SQLMesh, an end that is only a date includes that day."""
        start, _ = _moment("start", self.get("start", default_start))
        end, is_date = _moment("end", self.get("end", default_end))
        until = min(end + times.DAY, times.now()) if end and is_date else end
        if start and end and until and start >= until:
            raise ConfigError(
                f"The window is reversed or empty: start is {times.describe_moment(start)} and end "
                f"is {times.describe_moment(end)}. Give a start that is before the end."
            )
        return start, until


def _moment(key: str, written: Any) -> tuple[int | None, bool]:
    if not written:
        return None, False
    text = written.isoformat() if isinstance(written, date) else str(written).strip()
    now = datetime.now(timezone.utc)
    if ago := re.fullmatch(r"(\d{1,4}) (day|week)s? ago|today|yesterday", text.lower()):
        days = int(ago[1]) * (7 if ago[2] == "week" else 1) if ago[1] else _DAYS_AGO[ago[0]]
        text = (now - timedelta(days=days)).date().isoformat()
    try:
        # Without this, pydantic would read 20260131 as seconds since 1970.
        moment = TypeAdapter(datetime).validate_python(text if re.match(r"\d{4}-", text) else None)
    except ValidationError:
        raise ConfigError(
            f'{key} is "{text}", which is no date. Write it as 2026-01-31 or 2026-01-31T06:00.'
        ) from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
    if moment > now:
        raise ConfigError(f"{key} is {text}, which is in the future. Give a time that has passed.")
    return max(times.to_millis(moment), 1), len(text) == len("2026-01-31")
