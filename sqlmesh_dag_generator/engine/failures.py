"""Turns the exception that ended a request into an error message, with the fix if one is known."""

from __future__ import annotations

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlmesh.utils import errors as native

from sqlmesh_dag_generator.common.formatting import without_ansi, without_java_frames
from sqlmesh_dag_generator.common.masking import Secrets
from sqlmesh_dag_generator.errors import ProjectError, RunError, SQLMeshDagError
from sqlmesh_dag_generator.protocol.messages import Failure, Fault, Project
from sqlmesh_dag_generator.protocol.requests import ReadGraph, Request

log = logging.getLogger(__name__)

_FAULTS = {fault.value: fault for fault in Fault}


@contextmanager
def explained(secrets: Secrets) -> Iterator[None]:
    """Makes SQLMesh's errors ours, and takes the credentials out of all."""
    try:
        yield
    except SystemExit as error:
        error.code = secrets.hide(error.code) if isinstance(error.code, str) else error.code
        raise
    except SQLMeshDagError as error:
        error.args = (secrets.hide(without_ansi(str(error))),)
        raise error.with_traceback(None) from None
    except native.SQLMeshError as error:
        message = secrets.hide(without_ansi(str(error)).strip())
        permanent = isinstance(error, native.ConfigError) or "cycle in the DAG" in message
        raise (ProjectError if permanent else RunError)(message) from None
    except Exception:
        report = traceback.format_exc()
        if secrets.hide(report) == report:
            raise
        raise RunError(secrets.hide(report)) from None


def failure_of(error: BaseException, project: Project, request: Request[Any]) -> Failure:
    secrets = Secrets()
    secrets.add(project.credentials)
    if isinstance(error, SystemExit):
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        said = "" if error.code is None else repr(error.code)
        text = (
            f"{frame.f_code.co_filename} calls sys.exit({said}) in line {line}. Give it what it "
            "checks for; variables go into env_vars."
        )
        return Failure(Fault.PROJECT, secrets.hide(text))
    if _is_airflows(error, is_reading=isinstance(request, ReadGraph)):
        text = (
            "The project's code uses Airflow, such as with Variable.get. On Airflow 3, or from "
            "another interpreter, it cannot reach Airflow. Have it read os.environ with a default, "
            "and set the variable in task_env_vars as {{ var.value.<name> }}. It failed with: "
            + str(error).strip().partition("\n")[0]
        )
        return Failure(Fault.PROJECT, secrets.hide(text))
    if isinstance(error, SQLMeshDagError):
        known = (_FAULTS[cls.__name__] for cls in type(error).__mro__ if cls.__name__ in _FAULTS)
        return Failure(next(known, Fault.RUN), str(error))
    log.error("SQLMesh raised an error that has no explanation of its own.", exc_info=error)
    return Failure(Fault.RUN, without_java_frames(f"{type(error).__name__}: {error}"))


def _is_airflows(error: BaseException, is_reading: bool) -> bool:
    """In a task's own interpreter a model may well use Airflow, and fail for other reasons."""
    for cause in _causes(error):
        frames = traceback.walk_tb(cause.__traceback__) if is_reading else ()
        modules = [frame.f_globals.get("__name__") for frame, _ in frames]
        modules.append(cause.name if isinstance(cause, ModuleNotFoundError) else None)
        if any(
            name == "airflow" or (is_reading and f"{name}"[:8] == "airflow.") for name in modules
        ):
            return True
    return False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__context__
