"""Keys of `sqlmesh-dag-generator` 0.13, translated into today's."""

from __future__ import annotations

import json
import logging
from typing import Any

from pydantic import TypeAdapter

log = logging.getLogger(__name__)

#: Accepted at the value that changed nothing; otherwise refused, with what to use instead.
_RETIRED: dict[str, tuple[Any, str]] = {
    "mode": ("dynamic", "for a graph that is fixed at build time, use graph_cache: frozen"),
    "skip_audits": (False, "SQLMesh always runs audits; give an audit `blocking false` instead"),
}

_IGNORED = {
    "include_tests": "plans always run the unit tests",
    "default_catalog": "the catalog comes from the connection",
}

#: Each older filter: the list that it joins, and the selector method that it means.
_FILTERS = {
    "include_models": ("narrow", "name"),
    "include_tags": ("narrow", "tag"),
    "model_pattern": ("narrow", "regex"),
    "exclude_models": ("exclude", "name"),
    "exclude_tags": ("exclude", "tag"),
}

_OPERATOR = ("operator_type", "docker_image", "namespace")

KEYS = {
    "sqlmesh": ["default_catalog"],
    "airflow": ["schedule"],
    "generation": [*_RETIRED, *_FILTERS, *_OPERATOR, "include_tests", "parallel_tasks"],
}


def translate(section: str, values: dict[str, Any]) -> dict[str, Any]:
    """Rewrites `values`, the keys of the named section class, in place, and returns them."""
    if section == "SQLMeshConfig":
        _ignore(values, "default_catalog")
    elif section == "AirflowConfig":
        _rename_schedule(values)
    elif section == "GenerationConfig":
        _ignore(values, "include_tests")
        _refuse_retired(values)
        _filters_to_selectors(values)
        if not _flag(values, "parallel_tasks", default=True):
            values["max_parallel_tasks"] = 1
    return values


def take_execution(values: dict[str, Any]) -> dict[str, Any]:
    """Takes `operator_type` and its keys out of `generation`, as an `execution` section."""
    kind, image, namespace = (values.pop(key, None) for key in _OPERATOR)
    kind = str(kind or "python").lower()
    if kind == "kubernetes":
        if not image:
            raise ValueError("operator_type: kubernetes needs docker_image")
        return {"pod": {"image": image, "namespace": namespace or "default"}}
    if kind not in ("python", "bash"):
        raise ValueError("operator_type should be python, bash or kubernetes")
    if image or str(namespace or "default").lower() != "default":
        raise ValueError("docker_image and namespace need operator_type: kubernetes")
    return {"python": "same"} if kind == "bash" else {}


def _flag(values: dict[str, Any], key: str, default: bool) -> bool:
    value = values.pop(key, None)
    try:
        return default if value is None else TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError(f"{key} should be true or false") from None


def _ignore(values: dict[str, Any], key: str) -> None:
    if values.pop(key, None):
        log.warning("The setting %s is ignored: %s. Remove it.", key, _IGNORED[key])


def _rename_schedule(values: dict[str, Any]) -> None:
    schedule = values.pop("schedule", None)
    if schedule is None:
        return
    if values.get("schedule_interval") not in (None, schedule):
        raise ValueError("schedule and schedule_interval are one setting; keep one")
    values["schedule_interval"] = schedule


def _refuse_retired(values: dict[str, Any]) -> None:
    for key, (harmless, instead) in _RETIRED.items():
        value = values.pop(key, None)
        if value is not None and str(value).lower() != str(harmless).lower():
            raise ValueError(f"{key}: {value} is not supported; {instead}")


def _filters_to_selectors(values: dict[str, Any]) -> None:
    for key, (target, method) in _FILTERS.items():
        given = values.pop(key, None)
        if not given:
            continue
        if isinstance(given, dict):
            raise ValueError(f"{key} should be a name or a list of names")
        names = given if isinstance(given, (list, tuple)) else [given]
        selector = " ".join(f"{method}:{json.dumps(str(n), ensure_ascii=False)}" for n in names)
        before = values.get(target) or []
        values[target] = [*([before] if isinstance(before, str) else before), selector]
