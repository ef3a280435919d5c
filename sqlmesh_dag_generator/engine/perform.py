"""The engine's door: opens a session, does what a request asks, and words what goes wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from sqlmesh.core import constants

from sqlmesh_dag_generator.credentials import Secrets
from sqlmesh_dag_generator.engine.failures import explained
from sqlmesh_dag_generator.engine.handlers import (
    backfill,
    check_coverage,
    check_health,
    check_sources,
    clean_up,
    deploy,
    find_gaps,
    finish_run,
    invalidate,
    lint,
    load_models,
    read_deployed_graph,
    read_graph,
    read_status,
    recover,
    reopen_window,
    restate,
    run_all,
    run_audits,
    run_model,
    run_tests,
    start_run,
)
from sqlmesh_dag_generator.engine.observe.console import sql_sent_to
from sqlmesh_dag_generator.engine.observe.recorder import Recorder
from sqlmesh_dag_generator.engine.observe.scope import observed_by
from sqlmesh_dag_generator.engine.opened_files import watching
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.protocol import requests
from sqlmesh_dag_generator.protocol.messages import Open
from sqlmesh_dag_generator.protocol.project import Project
from sqlmesh_dag_generator.protocol.results import R, Result

_HANDLERS: dict[type, Callable[[Session, Any], Any]] = {
    requests.StartRun: start_run.start_run,
    requests.FinishRun: finish_run.finish_run,
    requests.RunModel: run_model.run_model,
    requests.LoadModels: load_models.load_models,
    requests.RunAll: run_all.run_all,
    requests.Recover: recover.recover,
    requests.Backfill: backfill.backfill,
    requests.FindGaps: find_gaps.find_gaps,
    requests.CheckCoverage: check_coverage.check_coverage,
    requests.ReadStatus: read_status.read_status,
    requests.Deploy: deploy.deploy,
    requests.Restate: restate.restate,
    requests.RunTests: run_tests.run_tests,
    requests.Lint: lint.lint,
    requests.RunAudits: run_audits.run_audits,
    requests.CheckHealth: check_health.check_health,
    requests.CleanUp: clean_up.clean_up,
    requests.Invalidate: invalidate.invalidate,
    requests.CheckSources: check_sources.check_sources,
    requests.ReopenWindow: reopen_window.reopen_window,
    requests.ReadDeployedGraph: read_deployed_graph.read_deployed_graph,
}


def perform(project: Project, request: requests.Request[R], recorder: Recorder, stop: Stop) -> R:
    if isinstance(request, requests.CheckEngine):
        return cast(R, Result("The engine works."))
    if isinstance(request, requests.ReadGraph):
        # From before the config is read, since that opens files too.
        with watching(project) as files, opened(project, recorder, stop) as session:
            return cast(R, read_graph.read_graph(session, request, files))
    # A task must not fork: it may be a daemon, and children would inherit its locks.
    constants.MAX_FORK_WORKERS = 1
    with sql_sent_to(recorder), opened(project, recorder, stop, _needs_threads(request)) as session:
        session.require_catalog()
        # Before any snapshot is read, since a custom kind decides how its model is parsed.
        session.context._load_materializations()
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
        secrets.kept_from_prints(),
        Session(project, recorder, stop or Stop(), secrets, many_threads) as session,
    ):
        yield session


def _needs_threads(request: requests.Request[Any]) -> bool:
    if isinstance(request, requests.LoadModels) and request.timeout_seconds:
        # A model that is given up keeps its thread, and so its connection.
        return True
    several = (requests.LoadModels, requests.RunAll, requests.Recover, requests.Backfill)
    return isinstance(request, several) and (request.policy.concurrency or 1) > 1
