"""Chooses a runner, asks the engine through it, and waits where a timeout or a kill can reach."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator import errors
from sqlmesh_dag_generator.config.execution import ExecutionConfig
from sqlmesh_dag_generator.protocol import GRACE_SECONDS
from sqlmesh_dag_generator.protocol.messages import Failure, Logged, Message, Open, Project, Send
from sqlmesh_dag_generator.protocol.requests import CheckEngine, Request
from sqlmesh_dag_generator.protocol.results import ModelResult, Outcome, R, Result

log = logging.getLogger(__name__)


#: The shortest-lived token, Snowflake's, lasts ten minutes. So one renewal may fail.
RENEW_SECONDS = 240
_LOGGERS = ("", "sqlmesh", "sqlmesh_dag_generator")


class Runner(ABC):
    """Serves one request. It knows how messages travel, and not what they mean."""

    @abstractmethod
    def start(
        self, opening: Open, request: Request[Any], receive: Send, stopping: threading.Event
    ) -> None:
        """From then on it calls `receive`, on other threads, up to a result or a `Failure`."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def renew(self, project: Project) -> None:
        """Gives the engine the credentials of `project`, in place of those that will expire."""

    def close(self) -> None:  # noqa: B027 - a thread leaves nothing behind
        """Leaves no process and no pod, however far `start` came."""


def ask(
    runner: Runner,
    opening: Open,
    request: Request[R],
    report: Send = lambda message: None,
    stopping: threading.Event | None = None,
    meanwhile: Callable[[], None] = lambda: None,
    renewed: Callable[[], Project] | None = None,
) -> R:
    """`renewed` fetches the project's credentials again. It is called on this thread."""
    end: Future[Any] = Future()
    stopping = stopping or threading.Event()

    def receive(message: Message) -> None:
        if isinstance(message, (Result, Failure)):
            with suppress(InvalidStateError):
                end.set_result(message)
        elif isinstance(message, Logged):
            logging.getLogger(message.logger).log(message.level, "%s", message.text)
        elif not end.done():
            report(message)

    renew_at = time.monotonic() + RENEW_SECONDS if opening.project.expires else math.inf
    levels = {name: logging.getLogger(name).getEffectiveLevel() for name in _LOGGERS}
    with closing(runner):
        runner.start(replace(opening, log_levels=levels), request, receive, stopping)
        try:
            while not wait([end], timeout=0.25).done and not stopping.is_set():
                meanwhile()
                if renewed and time.monotonic() > renew_at:
                    renew_at = time.monotonic() + RENEW_SECONDS
                    renew(runner.renew, renewed)
        finally:
            if not end.done():
                log.warning("Stopping, and asking the warehouse to cancel what is running.")
                runner.cancel()
                wait([end], timeout=GRACE_SECONDS + 0.5)
        answer = end.result() if end.done() else None
    if isinstance(answer, Failure):
        raise error_of(answer)
    if answer is None:
        raise errors.Stopped
    return answer


def renew(take: Callable[[Project], None], renewed: Callable[[], Project]) -> None:
    try:
        take(renewed())
    except errors.SQLMeshDagError as error:
        log.warning("%s The work goes on with the earlier credentials.", error)


def result_of(outcome: Outcome) -> ModelResult:
    if outcome.failure:
        raise error_of(outcome.failure)
    assert outcome.result
    return outcome.result


def error_of(failure: Failure) -> errors.SQLMeshDagError:
    return getattr(errors, failure.fault.value)(failure.text)


def runner_for(settings: ExecutionConfig, owner: str | None = None) -> Runner:
    """`owner` stands for the task, so that a later try finds a pod that an earlier one left."""
    if settings.pod:
        from sqlmesh_dag_generator.runners.pod import PodRunner

        return PodRunner(settings.pod, owner or os.urandom(16).hex())
    return local_runner(settings.interpreter)


def local_runner(python: list[str], quotes_project: bool = True) -> Runner:
    if python:
        from sqlmesh_dag_generator.runners.remote import SubprocessRunner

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
