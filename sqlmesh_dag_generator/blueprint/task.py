"""One task of a blueprint."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from sqlmesh_dag_generator.graph.model import Model

#: Runs after a skipped parent, but not when the whole pipeline was branched away.
AFTER_SKIPS = "none_failed_min_one_success"


class Role(Enum):
    HEALTH_CHECK = auto()
    PLAN_APPLY = auto()
    START = auto()
    GUARD = auto()
    RECOVERY = auto()
    LOAD = auto()
    #: Follows the loader however that ends, so that its failure does not spread.
    LOADED = auto()
    #: A source, a parent outside the selection, or a model with nothing to run.
    PLACEHOLDER = auto()
    #: A source that is waited for.
    SOURCE = auto()
    SENSOR = auto()
    MODEL = auto()
    AUDIT = auto()
    TRIGGER = auto()
    FINISH = auto()
    JANITOR = auto()


@dataclass
class Task:
    #: Its key in what `create_tasks_in_dag` returns: a quoted model name, or else the task id.
    key: str
    task_id: str
    role: Role
    label: str | None = None
    model: Model | None = None
    #: The keys of the tasks that it waits for.
    upstream: list[str] = field(default_factory=list)
    #: Operator arguments that the settings ask for.
    arguments: dict[str, Any] = field(default_factory=dict)
