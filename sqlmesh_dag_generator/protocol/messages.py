"""The messages around a request and its result."""

from collections.abc import Callable
from dataclasses import field
from enum import Enum
from typing import Any, Optional

from sqlmesh_dag_generator.protocol.project import Project
from sqlmesh_dag_generator.protocol.record import record


@record
class Message:
    pass


Send = Callable[[Message], None]


# To the engine.


@record
class Open(Message):
    """Which project the request is about, and what to report of the work."""

    project: Project
    invocation_id: str = ""
    #: For models that share their written name: what to call each, by quoted name.
    aliases: dict[str, str] = field(default_factory=dict)
    keeps_output: bool = False
    #: By logger, for an engine that has a logging of its own.
    log_levels: dict[str, int] = field(default_factory=dict)


@record
class Cancel(Message):
    pass


# From the engine.


@record
class Happened(Message):
    """A lifecycle event, still without its envelope."""

    event_type: str
    scopes: dict[str, str]
    payload: dict[str, Any]
    #: For the task's log. It never becomes part of an event.
    sql: Optional[str] = None
    #: Among several models that are loaded at once: the one for whose sake it happened.
    model: Optional[str] = None


@record
class Noted(Message):
    """A log record again, for the log of the model for whose sake it was written."""

    model: str
    level: int
    text: str


@record
class Logged(Message):
    logger: str
    level: int
    text: str


class Concern(str, Enum):
    """What a warning is about."""

    AUDIT = "audit"
    GAP = "gap"
    DRIFT = "drift"
    STALE_SOURCE = "stale_source"
    PLAN_HELD = "plan_held"


@record
class Warned(Message):
    """For `on_warning_callback`. The log has it already."""

    kind: Concern
    model: Optional[str]
    text: str


@record
class Sighting:
    """What state holds of a model, and all that is needed to tell later what it then lacks."""

    cron: str
    zone: str
    unit: str
    first: int
    #: Where a model with an `end` stops.
    last: Optional[int]
    recorded: list[tuple[int, int]]
    #: Some of its time was loaded, and has been made due again.
    due_again: bool


class Wait(str, Enum):
    """What a model waits for."""

    SIGNAL = "signal"
    PARENT = "parent"
    SOURCE = "source"
    OTHER_DAG = "other_dag"


@record
class Attempt:
    """How a try to load a model ended. With no field set, there was nothing to load."""

    #: Both are None if nothing was loaded.
    rows: Optional[int] = None
    duration_ms: Optional[int] = None
    failed: list[tuple[int, int]] = field(default_factory=list)
    audits: list[str] = field(default_factory=list)
    waits_for: Optional[Wait] = None
    #: The error, or the wait, in words.
    why: Optional[str] = None
    leaves_gap: bool = False


@record
class Looking(Message):
    """Where the `Seen` messages of this request come from."""

    #: A hash of the state store's address, and of the environment.
    project: str
    environment: str


@record
class Seen(Message):
    """For the status page. All is by the model's quoted name."""

    states: dict[str, Sighting] = field(default_factory=dict)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    #: If these are all the models of the task's DAG: what each reads. Some may not be deployed.
    inputs: Optional[dict[str, list[str]]] = None


@record
class Printed(Message):
    """SQLMesh's console text, if `Open` asked for it."""

    text: str


@record
class Connected(Message):
    #: Each gateway's warehouse type and address, the chosen one first.
    warehouses: dict[str, dict[str, Any]]


class Fault(str, Enum):
    """Each value names the error that the task raises."""

    CONFIG = "ConfigError"
    NOT_DEPLOYED = "NotDeployed"
    PERMANENT = "PermanentError"
    PROJECT = "ProjectError"
    PROJECT_CONFIG = "ProjectConfigError"
    RUN = "RunError"
    STOPPED = "Stopped"


@record
class Failure(Message):
    fault: Fault
    text: str
