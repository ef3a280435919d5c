"""Which runner the `execution` settings ask for. Each is imported only if it is used."""

from __future__ import annotations

import os

from sqlmesh_dag_generator.config.execution import ExecutionConfig
from sqlmesh_dag_generator.protocol.messages import Open, Project
from sqlmesh_dag_generator.protocol.requests import CheckEngine
from sqlmesh_dag_generator.runners.base import Runner, ask


def runner_for(settings: ExecutionConfig, owner: str | None = None) -> Runner:
    """`owner` stands for the task, so that a later try finds a pod that an earlier one left."""
    if settings.pod:
        from sqlmesh_dag_generator.runners.pod import PodRunner

        return PodRunner(settings.pod, owner or os.urandom(16).hex())
    return local_runner(settings.interpreter)


def local_runner(python: list[str], quotes_project: bool = True) -> Runner:
    if python:
        from sqlmesh_dag_generator.runners.process import SubprocessRunner

        return SubprocessRunner(python, quotes_project)
    from sqlmesh_dag_generator.runners.thread import ThreadRunner

    return ThreadRunner()


def require_sendable(settings: ExecutionConfig, project: Project) -> None:
    if settings.is_remote:
        from sqlmesh_dag_generator.runners.remote import require_plain

        require_plain(project)


def check_runner(settings: ExecutionConfig, project: Project) -> None:
    """Raises what a task would, as far as that can be known without starting a pod."""
    require_sendable(settings, project)
    if settings.pod:
        from sqlmesh_dag_generator.runners import pod, pod_spec

        pod_spec.pod_spec(settings.pod, {})
        pod.kubernetes_hook()
    if settings.python:
        ask(local_runner(settings.interpreter), Open(project), CheckEngine())
