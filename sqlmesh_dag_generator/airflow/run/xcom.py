"""Results of any size in XCom, where MySQL takes 64 KB a value up to Airflow 2.8."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Mapping
from typing import Any

_MAX_CHARACTERS = 60_000


def storable(values: dict[str, Any], context: Any, key: str = "return_value") -> dict[str, Any]:
    """`values` if they fit. Otherwise they are pushed in pages, and their plain ones are left."""
    text = json.dumps(values)
    if len(text) <= _MAX_CHARACTERS:
        return values
    packed = base64.b64encode(zlib.compress(text.encode())).decode()
    pages = [packed[at : at + _MAX_CHARACTERS] for at in range(0, len(packed), _MAX_CHARACTERS)]
    for number, page in enumerate(pages):
        context["ti"].xcom_push(key=f"{key}_page_{number}", value=page)
    plain = {name: value for name, value in values.items() if not isinstance(value, (list, dict))}
    return {**plain, "pages": len(pages)}


def stored_by(task_id: str | None, context: Any, key: str = "return_value") -> Mapping[str, Any]:
    """What a task of this run made `storable`. Empty if it has not run."""
    pull = context["ti"].xcom_pull
    values = (task_id and pull(task_ids=task_id, key=key)) or {}
    if "pages" not in values:
        return values
    pages = (pull(task_ids=task_id, key=f"{key}_page_{n}") for n in range(values["pages"]))
    return json.loads(zlib.decompress(base64.b64decode("".join(pages))))
