"""Checks that change nothing: health, lint, unit tests and audits."""

from __future__ import annotations

import io
import logging

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import audit_finds, counted, listed, unquoted
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.tables import audit
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError, NotDeployed, PermanentError, ProjectError
from sqlmesh_dag_generator.protocol.messages import WarningKind
from sqlmesh_dag_generator.protocol.requests import CheckHealth, Lint, RunAudits, RunTests
from sqlmesh_dag_generator.protocol.results import (
    AuditResult,
    AuditsResult,
    AuditStatus,
    HealthResult,
    LintResult,
    Reason,
    Status,
    TestsResult,
)

log = logging.getLogger(__name__)


def check_health(session: Session, request: CheckHealth) -> HealthResult:
    _ = session.evaluator
    try:
        deployment = Deployment(session)
    except NotDeployed:
        if request.require_deployed:
            raise
        summary = f"Warehouse and state are reachable. The plan will deploy {session.environment}."
        return HealthResult(summary)
    summary = (
        "Warehouse and state are reachable, state fits this SQLMesh, and "
        f"{session.environment} has {counted(len(deployment), 'model')}."
    )
    return HealthResult(summary, models=len(deployment))


def lint(session: Session, request: Lint) -> LintResult:
    context = session.load()
    if not any(config.linter.enabled for config in context.configs.values()):
        return LintResult.skipped(
            Reason.LINTER_DISABLED, "Nothing was checked: the project's linter is not enabled."
        )
    models = [context.models[name] for name in request.models if name in context.models]
    if request.models and not models:
        raise ConfigError(
            f"Only models can be linted, not {listed(map(unquoted, request.models))}."
        )
    context.lint_models(models or None, raise_on_error=False)
    errors, warnings = session.console.findings, session.console.lint_warnings
    if errors and request.raise_on_error:
        raise ProjectError("The linter found errors:\n" + "\n".join(errors))
    for error in errors:
        log.error("%s", error)
    return LintResult(
        f"Linted: {counted(len(errors), 'error')} and {counted(len(warnings), 'warning')}.",
        Status.WARNED if errors else Status.SUCCESS,
        errors=errors,
        warnings=warnings,
    )


def run_tests(session: Session, request: RunTests) -> TestsResult:
    result = session.load().test(
        match_patterns=list(request.patterns) or None, stream=io.StringIO()
    )
    if not result.wasSuccessful():
        raise ProjectError("\n".join(session.console.findings))
    if not result.testsRun and request.patterns:
        raise ConfigError(
            f"No unit test matches {listed(request.patterns)}. Correct match_patterns."
        )
    if not result.testsRun:
        return TestsResult.skipped(Reason.NO_TESTS, "The project has no unit tests.")
    return TestsResult(f"{counted(result.testsRun, 'unit test')} passed.", tests=result.testsRun)


def run_audits(session: Session, request: RunAudits) -> AuditsResult:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    calendar = Calendar(deployment, request.window)
    audits: dict[str, dict[str, AuditResult]] = {}
    blocking: list[str] = []
    others: list[str] = []
    promoted = deployment.environment.promoted_snapshot_ids if request.only_changed else None
    names = request.models
    if promoted is not None:
        # A model that prod lacks may be unknown to the task, whose graph can be prod's.
        prod = session.state.get_environment("prod")
        in_prod = {entry["name"] for entry in prod.snapshot_dicts()} if prod else set()
        names = sorted(s.name for s in promoted if s.name in names or s.name not in in_prod)
    for snapshot in deployment.read(name for name in names if name in deployment):
        recorded = calendar.recorded(snapshot)
        start = calendar.opening(snapshot) or (
            recorded[0][0] if recorded else calendar.first_moment(snapshot)
        )
        if not snapshot.node.audits_with_args or start >= request.window.end:
            continue
        log.info(
            "Auditing %s: %s.",
            display_name(snapshot),
            times.describe([(start, request.window.end)]),
        )
        for result in audit(session, deployment, snapshot, (start, request.window.end)):
            name, rows = result.audit.name, int(result.count or 0)
            own = audits.setdefault(snapshot.name, {})
            before = own.setdefault(name, AuditResult(AuditStatus.PASSED, 0))
            if rows:
                status = AuditStatus.FAILED if result.blocking else AuditStatus.WARNED
                own[name] = AuditResult(status, before.failing_rows + rows)
                finding = f"{name} on {display_name(snapshot)} ({counted(rows, 'row')})"
                (blocking if result.blocking else others).append(finding)
                if not (result.blocking and request.blocking):
                    text = audit_finds(name, display_name(snapshot), rows)
                    session.warn(WarningKind.AUDIT, snapshot.name, text)
    if blocking and request.blocking:
        raise PermanentError(f"Audits failed: {listed(blocking)}. Fix the data, then restate it.")
    if not audits:
        which = "deployed" if promoted is None else "changed"
        return AuditsResult.skipped(
            Reason.NO_AUDITS, f"Nothing was audited: no {which} model here has an audit."
        )
    found = [*blocking, *others]
    summary = (
        f"Audits that found rows: {listed(found)}."
        if found
        else f"The audits of {counted(len(audits), 'model')} passed."
    )
    return AuditsResult(summary, Status.WARNED if found else Status.SUCCESS, audits=audits)
