"""Where each version of Airflow keeps the names that this package uses."""

from __future__ import annotations

import importlib
import re
import sys
from functools import cache
from importlib import metadata
from typing import Any

_STANDARD = "airflow.providers.standard"
#: Each name's homes, newest first, with the version that each begins in.
HOMES: dict[str, list[tuple[tuple[int, int], str]]] = {
    "AirflowFailException": [((3, 2), "airflow.sdk.exceptions"), ((2, 0), "airflow.exceptions")],
    "AirflowNotFoundException": [
        ((3, 2), "airflow.sdk.exceptions"),
        ((2, 0), "airflow.exceptions"),
    ],
    "AirflowRescheduleException": [
        ((3, 2), "airflow.sdk.exceptions"),
        ((2, 0), "airflow.exceptions"),
    ],
    "AirflowSkipException": [((3, 2), "airflow.sdk.exceptions"), ((2, 0), "airflow.exceptions")],
    "DagRunAlreadyExists": [((2, 0), "airflow.exceptions")],
    "AssetOrTimeSchedule": [
        ((3, 2), "airflow.sdk"),
        ((3, 0), "airflow.timetables.assets"),
        ((2, 9), "airflow.timetables.datasets:DatasetOrTimeSchedule"),
    ],
    "BaseHook": [((3, 1), "airflow.sdk"), ((2, 0), "airflow.hooks.base")],
    "BaseOperator": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.models.baseoperator")],
    "BaseSensorOperator": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.sensors.base")],
    "BashOperator": [((3, 0), f"{_STANDARD}.operators.bash"), ((2, 0), "airflow.operators.bash")],
    "Context": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.utils.context")],
    "DAG": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.models.dag")],
    "Dataset": [((3, 0), "airflow.sdk:Asset"), ((2, 4), "airflow.datasets")],
    "EmptyOperator": [
        ((3, 0), f"{_STANDARD}.operators.empty"),
        ((2, 0), "airflow.operators.empty"),
    ],
    "ExternalTaskSensor": [
        ((3, 0), f"{_STANDARD}.sensors.external_task"),
        ((2, 0), "airflow.sensors.external_task"),
    ],
    "KubernetesHook": [((2, 0), "airflow.providers.cncf.kubernetes.hooks.kubernetes")],
    "Param": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.models.param")],
    "PythonOperator": [
        ((3, 0), f"{_STANDARD}.operators.python"),
        ((2, 0), "airflow.operators.python"),
    ],
    "StartTriggerArgs": [((2, 10), "airflow.triggers.base")],
    "TaskSuccessEvent": [((2, 10), "airflow.triggers.base")],
    "Stats": [((3, 2), "airflow.sdk.observability.stats"), ((2, 0), "airflow.stats")],
    "TaskGroup": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.utils.task_group")],
    "TriggerDagRunOperator": [
        ((3, 0), f"{_STANDARD}.operators.trigger_dagrun"),
        ((2, 0), "airflow.operators.trigger_dagrun"),
    ],
    "Variable": [((3, 0), "airflow.sdk"), ((2, 0), "airflow.models.variable")],
    "get_listener_manager": [
        ((3, 2), "airflow.sdk.listener"),
        ((2, 3), "airflow.listeners.listener"),
    ],
    "get_parsing_context": [((3, 0), "airflow.sdk"), ((2, 4), "airflow.utils.dag_parsing_context")],
    "mask_secret": [
        ((3, 1), "airflow.sdk.log"),
        ((3, 0), "airflow.sdk.execution_time.secrets_masker"),
        ((2, 0), "airflow.utils.log.secrets_masker"),
    ],
    "redact": [
        ((3, 1), "airflow.sdk._shared.secrets_masker"),
        ((3, 0), "airflow.sdk.execution_time.secrets_masker"),
        ((2, 0), "airflow.utils.log.secrets_masker"),
    ],
    "_TaskGroupContext": [
        ((3, 0), "airflow.sdk.definitions._internal.contextmanager:TaskGroupContext"),
        ((2, 0), "airflow.utils.task_group:TaskGroupContext"),
    ],
}


@cache
def version() -> tuple[int, ...]:
    """Does not import Airflow. Reading its metadata would take a parse several milliseconds."""
    text = getattr(sys.modules.get("airflow"), "__version__", None)
    return tuple(map(int, re.findall(r"\d+", text or metadata.version("apache-airflow"))[:2]))


@cache
def find(name: str) -> Any:
    home = next(home for since, home in HOMES[name] if version() >= since)
    module, _, renamed = home.partition(":")
    return getattr(importlib.import_module(module), renamed or name)


def is_airflow_3() -> bool:
    return version() >= (3, 0)
