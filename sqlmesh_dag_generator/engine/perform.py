"""Answers one request: opens a session, calls its handler, and sends the result or the failure."""

from __future__ import annotations

import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any, cast

from sqlmesh.core import constants

from sqlmesh_dag_generator.common.masking import Secrets
from sqlmesh_dag_generator.engine.failures import explained, failure_of
from sqlmesh_dag_generator.engine.handlers import (
    checks,
    deploy,
    details,
    graph,
    late_rows,
    lifecycle,
    load,
    maintenance,
    preview,
    rollback,
)
from sqlmesh_dag_generator.engine.internals.context import load_materializations
from sqlmesh_dag_generator.engine.observe.console import sql_sent_to
from sqlmesh_dag_generator.engine.observe.recorder import Recorder
from sqlmesh_dag_generator.engine.observe.scope import observed_by
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.session.opened_files import watching
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.protocol import GRACE_SECONDS, requests
from sqlmesh_dag_generator.protocol.messages import Failure, Fault, Message, Open, Project, Send
from sqlmesh_dag_generator.protocol.requests import Request
from sqlmesh_dag_generator.protocol.results import R, Result

_HANDLERS: dict[type, Callable[[Session, Any], Any]] = {
    requests.StartRun: lifecycle.start_run,
    requests.FinishRun: lifecycle.finish_run,
    requests.Load: load.load,
    requests.TakeLoads: load.take,
    requests.FindGaps: lifecycle.find_gaps,
    requests.CheckCoverage: checks.check_coverage,
    requests.ReadStatus: checks.read_status,
    requests.Deploy: deploy.deploy,
    requests.Preview: preview.preview,
    requests.RollBack: rollback.roll_back,
    requests.ReadHistory: deploy.read_history,
    requests.ReadDetails: details.read_details,
    requests.InvalidateRange: maintenance.invalidate_range,
    requests.RunTests: checks.run_tests,
    requests.Lint: checks.lint,
    requests.RunAudits: checks.run_audits,
    requests.CheckHealth: checks.check_health,
    requests.CleanUp: maintenance.clean_up,
    requests.ExpireEnvironment: maintenance.expire_environment,
    requests.CheckSources: checks.check_sources,
    requests.FindLateRows: late_rows.find_late_rows,
    requests.ReadDeployedGraph: graph.read_deployed_graph,
}


def perform(project: Project, request: requests.Request[R], recorder: Recorder, stop: Stop) -> R:
    if isinstance(request, requests.CheckEngine):
        return cast(R, Result("The engine works."))
    if isinstance(request, requests.ReadGraph):
        # From before the config is read, since that opens files too.
        with watching(project) as files, opened(project, recorder, stop) as session:
            return cast(R, graph.read_graph(session, request, files))
    # A task must not fork: it may be a daemon, and children would inherit its locks.
    constants.MAX_FORK_WORKERS = 1
    with sql_sent_to(recorder), opened(project, recorder, stop, _needs_threads(request)) as session:
        session.require_catalog()
        # Before any snapshot is read, since a custom kind decides how its model is parsed.
        load_materializations(session.context)
        with observed_by(recorder, session.users_console):
            return _HANDLERS[type(request)](session, request)


@contextmanager
def opened(
    project: Project,
    recorder: Recorder | None = None,
    stop: Stop | None = None,
    many_threads: bool = False,
) -> Iterator[Session]:
    """A session, from which no error and no log record carries a credential."""
    secrets, recorder = Secrets(), recorder or Recorder(Open(project))
    with (
        explained(secrets),
        secrets.kept_from_logs(),
        recorder.taking_prints() as take,
        secrets.kept_from_prints(take),
        Session(project, recorder, stop or Stop(), secrets, many_threads) as session,
    ):
        yield session


def _needs_threads(request: requests.Request[Any]) -> bool:
    if not isinstance(request, requests.Load):
        return False
    # A model that is given up keeps its thread, and so its connection.
    is_parallel = (request.policy.concurrency or 1) > 1 or bool(request.policy.timeouts)
    return len(request.models) > 1 and is_parallel


def serve(opening: Open, request: Request[Any], send: Send, stop: Stop) -> None:
    """Works on a thread that can be given up, since no signal reaches one inside a query."""
    end: Future[Message] = Future()

    def work() -> None:
        try:
            end.set_result(perform(opening.project, request, Recorder(opening, send), stop))
        except BaseException as error:
            end.set_result(
                Failure(Fault.STOPPED, stop.why)
                if stop.requested
                else failure_of(error, opening.project, request)
            )

    threading.Thread(
        target=contextvars.copy_context().run, args=[work], name="sqlmesh", daemon=True
    ).start()
    while not (end.done() or stop.requested):
        wait([end], timeout=0.1)
    deadline = time.monotonic() + GRACE_SECONDS
    # Again and again, for a query that was on its way when the last cancel arrived.
    while not end.done() and time.monotonic() < deadline:
        stop.cancel_queries()
        wait([end], timeout=0.2)
    send(end.result() if end.done() else Failure(Fault.STOPPED, stop.give_up()))
