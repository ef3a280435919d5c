"""The messages around a request and its result."""

import os
import time
from collections.abc import Callable
from dataclasses import FrozenInstanceError, dataclass, field, fields
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Optional


def _set_once(self: Any, name: str, value: Any) -> None:
    if name in vars(self):
        raise FrozenInstanceError(f"cannot assign to field {name!r}")
    vars(self)[name] = value


def _shown(self: Any) -> str:
    values = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
    return f"{type(self).__name__}({', '.join(values)})"


_SHARED = {
    "__setattr__": _set_once,
    "__repr__": _shown,
    "__eq__": lambda self, other: type(self) is type(other) and vars(self) == vars(other),
    "__hash__": lambda self: hash(frozenset(vars(self).items())),
}


def _record(cls: type) -> type:
    """Makes a frozen dataclass quickly. `dataclass(frozen=True)` would compile six methods."""
    # Without one, `dataclass` would work out the signature to make one.
    cls.__doc__ = cls.__doc__ or cls.__name__
    made: type = dataclass(eq=False, repr=False)(cls)
    for name, method in _SHARED.items():
        setattr(made, name, method)
    return made


if TYPE_CHECKING:
    from dataclasses import dataclass as record
else:
    record = _record


@record
class Connection:
    #: As SQLMesh's config has them.
    settings: dict[str, Any] = field(repr=False)
    #: Its id in Airflow, for errors.
    name: Optional[str] = None
    #: Keywords for the driver's `connect`, for which SQLMesh has no field.
    driver: dict[str, Any] = field(default_factory=dict, repr=False)
    #: Its credentials were fetched for this task, and are renewed while it works.
    expires: bool = False
    #: For a pod: the files that the settings name, in base64 by their paths.
    files: dict[str, str] = field(default_factory=dict, repr=False)


@record
class Project:
    paths: tuple[str, ...]
    gateway: Optional[str] = None
    environment: str = "prod"
    config_path: Optional[str] = None
    working_directory: Optional[str] = None
    config_overrides: dict[str, Any] = field(default_factory=dict, repr=False)
    env_vars: dict[str, str] = field(default_factory=dict, repr=False)
    connection: Optional[Connection] = None
    state_connection: Optional[Connection] = None
    #: The catalog that the DAG's task ids were made for, if the work must be in that one.
    catalog: Optional[str] = None

    @property
    def root(self) -> Path:
        return Path(self.paths[0])

    @property
    def connections(self) -> list[Connection]:
        return [each for each in (self.connection, self.state_connection) if each]

    @property
    def expires(self) -> bool:
        return any(each.expires for each in self.connections)

    def take_credentials(self, renewed: "Project") -> None:
        """In place, since the connections that are open read them from here."""
        for own, new in zip(self.connections, renewed.connections):
            own.settings.update(new.settings)
            own.driver.update(new.driver)

    @property
    def credentials(self) -> list[Any]:
        """All settings that may hold a secret."""
        given = ([c.settings, c.driver, {"secret": [*c.files.values()]}] for c in self.connections)
        return [self.env_vars, self.config_overrides, *given]

    @property
    def target(self) -> Optional[tuple[str, Optional[str]]]:
        """The injected connection's type and catalog: all of it that shapes the graph."""
        if not self.connection:
            return None
        settings = self.connection.settings
        engine = settings.get("type", "")
        keys = ("catalog", "catalog_name", "project", "database", "db")
        catalog = next((settings[key] for key in keys if settings.get(key)), None)
        if engine == "duckdb":
            first = next(iter(settings.get("catalogs") or ["memory"]))
            catalog = Path(catalog).stem.strip(":") if catalog else first
        return engine, catalog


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
class Renewal(Message):
    """The project again, with new credentials."""

    project: Project


@record
class Cancel(Message):
    pass


# From the engine.


@record
class EngineEvent(Message):
    """A lifecycle event, still without its envelope."""

    event_type: str
    scopes: dict[str, str]
    payload: dict[str, Any]
    #: For the task's log. It never becomes part of an event.
    sql: Optional[str] = None
    #: Among several models that are loaded at once: the one for whose sake it happened.
    model: Optional[str] = None


@record
class ModelLog(Message):
    """A log record again, for the log of the model for whose sake it was written."""

    model: str
    level: int
    text: str


@record
class Logged(Message):
    logger: str
    level: int
    text: str


class WarningKind(str, Enum):
    """What a warning is about."""

    AUDIT = "audit"
    GAP = "gap"
    DRIFT = "drift"
    STALE_SOURCE = "stale_source"
    PLAN_HELD = "plan_held"
    HELD = "held"
    EMPTY = "empty"
    STALE_INPUT = "stale_input"


@record
class Warned(Message):
    """For `on_warning_callback`. The log has it already."""

    kind: WarningKind
    model: Optional[str]
    text: str
    #: Among several models that are loaded at once: the one for whose sake it was found.
    found_for: Optional[str] = None


@record
class RowsKept(Message):
    """A table holds the rows that a blocking audit has rejected."""

    model: str
    query: str


@record
class ModelState:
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
    why_not_restated: Optional[str] = None


@record
class Timing:
    """How long a model's latest batch took, and the median of earlier ones of the same size."""

    latest_ms: int
    usual_ms: Optional[int]


class Wait(str, Enum):
    """What a model waits for."""

    SIGNAL = "signal"
    PARENT = "parent"
    SOURCE = "source"
    OTHER_DAG = "other_dag"


#: The cause of an attempt by which the pages know a restatement.
RESTATED = "It was restated."


@record
class Attempt:
    """How a try to load a model ended. With no field set, there was nothing to load."""

    #: Both are None if nothing was loaded.
    rows: Optional[int] = None
    duration_ms: Optional[int] = None
    bytes: Optional[int] = None
    loaded: list[tuple[int, int]] = field(default_factory=list)
    failed: list[tuple[int, int]] = field(default_factory=list)
    #: Why it ran, as a sentence.
    cause: Optional[str] = None
    #: The failing rows of each audit that ran, and the audits that rejected a batch.
    failing_rows: dict[str, int] = field(default_factory=dict)
    audits: list[str] = field(default_factory=list)
    #: The table that holds the rejected rows.
    rejected_table: Optional[str] = None
    waits_for: Optional[Wait] = None
    #: The error, or the wait, in words.
    why: Optional[str] = None
    leaves_gap: bool = False
    #: That rows are out of date or missing, although state has their time.
    warning: Optional[str] = None


@record
class StateSource(Message):
    """Where the `StateUpdate` messages of this request come from."""

    #: A hash of the state store's address, and of the environment.
    project: str
    environment: str


@record
class StateUpdate(Message):
    """For the status page. All is by the model's quoted name."""

    states: dict[str, ModelState] = field(default_factory=dict)
    attempts: dict[str, Attempt] = field(default_factory=dict)
    #: If these are all the models of the task's DAG: what each reads. Some may not be deployed.
    inputs: Optional[dict[str, list[str]]] = None
    timings: dict[str, Timing] = field(default_factory=dict)
    #: The last plan of the environment, if the pages are to show what that has deployed.
    plan_id: Optional[str] = None


@record
class Printed(Message):
    """SQLMesh's console text, or what the project has printed, if `Open` asked for it."""

    text: str
    #: `console`, `stdout` or `stderr`.
    stream: str = "console"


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


def new_id() -> str:
    return os.urandom(16).hex()


def resource_id(display_name: str) -> str:
    return f"model:{display_name}"


def ending(began: float, error: Optional[BaseException]) -> tuple[str, dict[str, Any]]:
    """The last word of the event's type, and what its payload adds."""
    took = {"duration_ms": round((time.perf_counter() - began) * 1000, 3)}
    return (
        ("failed", {**took, "error_type": type(error).__name__}) if error else ("completed", took)
    )
