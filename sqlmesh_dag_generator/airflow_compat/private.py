"""The parts of Airflow that this package uses and that are no public interface.

A task checks them before any work. Some are only read if present, so a renamed one would otherwise
change what tasks do without an error.
"""

from __future__ import annotations

import pkgutil
from typing import Any

from sqlmesh_dag_generator.airflow_compat.names import is_airflow_3, version
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.version import __version__

_SDK = "airflow.sdk.execution_time"
#: For Airflow 3, by module, each name with the version that it begins in.
_NAMES: dict[str, dict[str, tuple[int, int]]] = {
    f"{_SDK}.task_runner": {
        "RuntimeTaskInstance.get_dr_count": (3, 0),
        "RuntimeTaskInstance.get_task_states": (3, 0),
        "RuntimeTaskInstance.get_first_reschedule_date": (3, 0),
    },
    f"{_SDK}.comms": {
        "SkipDownstreamTasks": (3, 0),
        "CreateHITLDetailPayload": (3, 1),
        "GetDagRun": (3, 2),
        "GetPreviousDagRun": (3, 2),
    },
    f"{_SDK}.context": {"InletEventsAccessors": (3, 0)},
    f"{_SDK}.xcom": {"XCom.get_one": (3, 0), "XCom.set": (3, 0)},
    "airflow.sdk.bases.xcom": {"BaseXCom.set": (3, 0), "BaseXCom.get_one": (3, 0)},
    "airflow.sdk": {"BaseSensorOperator._is_sensor": (3, 0)},
}


def require_private_parts(task: Any, instance: Any) -> None:
    lacking = [
        f"{module}.{name}"
        for module, names in _NAMES.items()
        for name, since in names.items()
        if version() >= since and not _exists(f"{module}:{name}")
    ]
    hooks = ("_pre_execute_hook", "_post_execute_hook")
    lacking += [f"BaseOperator.{name}" for name in hooks if not hasattr(task, name)]
    if is_airflow_3() and "bundle_instance" not in type(instance).model_fields:
        lacking.append("RuntimeTaskInstance.bundle_instance")
    if lacking:
        raise ConfigError(
            f"Airflow {'.'.join(map(str, version()))} does not fit airflow-provider-sqlmesh "
            f"{__version__}: it lacks {', '.join(lacking)}. Upgrade this package, or install an "
            "Airflow version that its manual lists."
        )


def _exists(path: str) -> bool:
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    return True
