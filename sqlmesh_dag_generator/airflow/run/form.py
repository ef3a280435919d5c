"""The fields that tasks add to their DAG's trigger form.

No field is required by its schema, and each takes text, since Airflow refuses any conf that does
not fit: one from a script, or one that relies on a task's defaults.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat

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


def add_form(dag: Any, fields: Mapping[str, Field]) -> None:
    """Airflow's trigger form shows only the DAG's params, not a task's."""
    for key, field in fields.items():
        if key not in dag.params:
            dag.params[key] = _param(key, field)
        elif is_ours(dag, key):
            _share(dag.params.get_param(key), key, field)


def is_ours(dag: Any, key: str) -> bool:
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
    if field.help not in param.description:
        param.description += f" {field.help}"
    param.schema.update(_title(key, field))


def _title(key: str, field: Field) -> dict[str, str]:
    return {"title": f"{key} (required)"} if field.required else {}
