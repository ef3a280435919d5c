"""Results of any size in XCom, where MySQL takes 64 KB a value up to Airflow 2.8."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow_compat import Context

_MAX_CHARACTERS = 60_000
#: The start task has this key once a model's task of its run has been cleared and has run again.
CLEARED = "sqlmesh_cleared"


def storable(values: dict[str, Any], context: Context, key: str = "return_value") -> dict[str, Any]:
    """`values` if they fit. Otherwise they are pushed in pages, and their plain ones are left."""
    if len(json.dumps(values)) <= _MAX_CHARACTERS:
        return values
    plain = {name: value for name, value in values.items() if not isinstance(value, (list, dict))}
    return {**plain, **_in_pages(pack(values), context, key)}


def push_packed(values: dict[str, Any], context: Context, key: str) -> None:
    """For what no person reads in XCom. Packed, it may hold any character."""
    packed = pack(values)
    fits = len(packed) <= _MAX_CHARACTERS
    value = {"packed": packed} if fits else _in_pages(packed, context, key)
    context["ti"].xcom_push(key=key, value=value)


def stored_by(
    task_id: str | None, context: Context, key: str = "return_value"
) -> Mapping[str, Any]:
    """What a task of this run made `storable`. Empty if it has not run, or that is gone."""
    pull = context["ti"].xcom_pull
    return stored(lambda key: pull(task_ids=task_id, key=key), key) if task_id else {}


def stored(pull: Callable[[str], Any], key: str) -> Mapping[str, Any]:
    """Empty if the value is gone. For an expired object, a backend returns its path instead."""
    values = pull(key)
    if not isinstance(values, Mapping):
        return {}
    pages = [pull(f"{key}_page_{number}") for number in range(values.get("pages", 0))]
    if not (pages or values.get("packed")):
        return values
    try:
        return unpack(values.get("packed") or "".join(pages))
    except (TypeError, ValueError, zlib.error):
        return {}


def unpack(packed: str) -> dict[str, Any]:
    return json.loads(json_in(packed))


def json_in(packed: str) -> str:
    return zlib.decompress(base64.b64decode(packed)).decode()


def pack(values: dict[str, Any]) -> str:
    return base64.b64encode(zlib.compress(json.dumps(values).encode())).decode()


def _in_pages(packed: str, context: Context, key: str) -> dict[str, int]:
    pages = [packed[at : at + _MAX_CHARACTERS] for at in range(0, len(packed), _MAX_CHARACTERS)]
    for number, page in enumerate(pages):
        context["ti"].xcom_push(key=f"{key}_page_{number}", value=page)
    return {"pages": len(pages)}


def raise_flag(task_id: str, context: Context, key: str) -> None:
    """Sets another task's XCom, which several tasks may try at once."""
    try:
        compat.set_xcom_in(context["ti"].dag_id, context["run_id"], task_id, key, True)
    except Exception:
        if not has_flag(task_id, context, key):
            raise


def has_flag(task_id: str | None, context: Context, key: str) -> bool:
    return bool(task_id and context["ti"].xcom_pull(task_ids=task_id, key=key))
