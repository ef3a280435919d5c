"""A run's conf: the trigger form, reading what was typed into it, and narrowing the run."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter, ValidationError

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow_compat import DAG, Context
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.errors import ConfigError, SelectionError
from sqlmesh_dag_generator.project.workspace import Workspace
from sqlmesh_dag_generator.selection import Selector

_OURS = {"$comment": "sqlmesh"}


@dataclass(frozen=True)
class Field:
    #: As JSON has it: array, boolean or string.
    kind: str
    help: str
    default: Any = None
    #: The task fails without it, which the label says.
    required: bool = False


def switch(default: bool, help: str) -> Field:
    return Field("boolean", help, default)


def add_form(dag: DAG, fields: Mapping[str, Field]) -> None:
    """Airflow's trigger form shows only the DAG's params, not a task's."""
    for key, field in fields.items():
        if key not in dag.params:
            dag.params[key] = _param(key, field)
        elif is_ours(dag, key):
            _share(dag.params.get_param(key), key, field)


def is_ours(dag: DAG, key: str) -> bool:
    return key in dag.params and _OURS.items() <= dag.params.get_param(key).schema.items()


def _param(key: str, field: Field) -> Any:
    schema: dict[str, Any] = {**_OURS, **_title(key, field)}
    # A list of types would make a text area of a switch.
    if not (field.kind == "boolean" and compat.infers_a_fields_type()):
        schema["type"] = list(dict.fromkeys([field.kind, "null", "string"]))
    return compat.Param(field.default, description=field.help, schema=schema)


def _share(param: Any, key: str, field: Field) -> None:
    """Two tasks read this field, and what the form sends must leave each as it was made."""
    if field.default is False:
        param.value = False
    param.schema.update(_title(key, field))
    sentences = [*dict.fromkeys(re.split(r"(?<=\.) ", f"{param.description} {field.help}"))]
    if "title" in param.schema:
        sentences = [each for each in sentences if not each.startswith("Empty means")]
    param.description = " ".join(sentences)


def _title(key: str, field: Field) -> dict[str, str]:
    return {"title": f"{key} (required)"} if field.required else {}


_DAYS_AGO = {"today": 0, "yesterday": 1}


def require_rendered(select: Any) -> None:
    """For a task that was given a selection, since an empty one would mean all models."""
    if not "".join(select or ()).strip():
        raise SelectionError(
            "select renders as nothing in this run. To mean all models, have it render as *."
        )


class Conf:
    def __init__(self, context: Context) -> None:
        self._values = context["dag_run"].conf or {}
        self._params, self._dag = context["params"], context["dag"]

    def is_in_form(self, key: str) -> bool:
        """Whether the DAG has our field of this name."""
        return is_ours(self._dag, key)

    def is_users(self, key: str) -> bool:
        """Whether the DAG has a param of this name that is not ours."""
        return key in self._dag.params and not self.is_in_form(key)

    def get(self, key: str, default: Any) -> Any:
        """From the run's conf, else the task's own default, else the DAG's params."""
        # Only the user's. A field of our form has the default of whichever task came first.
        param = None if self.is_in_form(key) else self._params.get(key)
        for value in (self._values.get(key), default or None, param):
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
            f'{key} is "{text}", which is not a date. Write it as 2026-01-31 or 2026-01-31T06:00.'
        ) from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
    if moment > now:
        raise ConfigError(f"{key} is {text}, which is in the future. Give a time that has passed.")
    return max(times.to_millis(moment), 1), len(text) == len("2026-01-31")


if TYPE_CHECKING:
    from sqlmesh_dag_generator.airflow.run.pipeline import Pipeline

_HOW = "Names or selectors, one per line. A run that has any does not deploy."
NARROWING_FORM = {
    "select": Field("array", f"Load only these models. {_HOW}"),
    "exclude": Field("array", f"Leave these models out. {_HOW}"),
}
RUN_FORM = {
    **NARROWING_FORM,
    "reload": switch(
        False, "Load the latest period of this run's models again, and of those downstream."
    ),
}


@dataclass(frozen=True)
class Narrowing:
    #: None for all.
    selected: Collection[str] | None = None
    excluded: Collection[str] = ()

    def keeps(self, name: str) -> bool:
        return (self.selected is None or name in self.selected) and name not in self.excluded


def asks_for_reload(context: Context) -> bool:
    conf = Conf(context)
    return conf.is_in_form("reload") and conf.flag("reload", False)


def is_narrowed(context: Context) -> bool:
    return any(_asked(context))


def narrowing_of(workspace: Workspace, context: Context) -> Narrowing:
    select, exclude = _asked(context)
    if not (select or exclude):
        return Narrowing()
    search = workspace.inventory.selector.search
    return Narrowing(search(select)[0] if select else None, search(exclude)[0])


def require_matches(pipelines: list[Pipeline], context: Context) -> None:
    """Among several projects in one DAG, a selector need only match in one."""
    select, exclude = _asked(context)
    if not (select or exclude):
        return
    selectors: list[Selector] = [each.workspace.inventory.selector for each in pipelines]
    complaints = [selector.search([*select, *exclude])[1] for selector in selectors]
    for term in complaints[0]:
        if all(term in others for others in complaints):
            # The one with a suggestion, if any has one.
            raise SelectionError(max((others[term] for others in complaints), key=len))
    for pipeline in pipelines:
        narrowing = narrowing_of(pipeline.workspace, context)
        if any(map(narrowing.keeps, pipeline.model_tasks or pipeline.workspace.models)):
            return
    raise SelectionError(
        "This run's select and exclude leave no model that this DAG loads. Trigger it with others; "
        "to select the readers of a source, put + after it."
    )


def _asked(context: Context) -> tuple[list[str], list[str]]:
    """A param of the user's that has one of these names keeps its own meaning."""
    conf = Conf(context)
    select, exclude = (
        conf.names(key, None) if conf.is_in_form(key) else [] for key in NARROWING_FORM
    )
    return select, exclude
