"""The errors that users meet. Each message names the cause and, where there is one, the fix."""

from __future__ import annotations

from datetime import datetime

from sqlmesh_dag_generator.common.formatting import shortened


class SQLMeshDagError(Exception):
    """Any error whose message is meant for the user, with no traceback needed."""

    #: A message may quote the user's input or the warehouse's words, which have no bound.
    most_characters = 20_000

    def __str__(self) -> str:
        return shortened(super().__str__(), self.most_characters)


class PermanentError(SQLMeshDagError):
    """An error that a retry cannot fix, so Airflow does not retry the task."""


class ConfigError(PermanentError, ValueError):
    """Wrong settings, arguments or run conf."""

    most_characters = 2500


class SelectionError(ConfigError):
    """A selector that does not parse, or a selection that matches no model."""


class ProjectError(PermanentError):
    """The SQLMesh project does not load, does not pass its checks, or is not deployed."""


class ProjectConfigError(ProjectError, ConfigError):
    """The settings name a project, a gateway or a connection that cannot be used."""


class RunError(SQLMeshDagError):
    """Work in the warehouse failed. It may succeed on another try."""

    # For failure callbacks. A task fills in those that it knows.
    model: str | None = None
    interval: tuple[datetime, datetime] | None = None
    statement: str | None = None
    audit: str | None = None


class NotDeployed(ProjectError):
    """No plan has made the environment."""


class Stopped(RunError):
    """The work was stopped from outside, such as by a timeout. No model has failed."""

    def __init__(self, why: str = "The task was stopped before its work was done.") -> None:
        super().__init__(why)
