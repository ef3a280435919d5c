"""The requests that check something and change nothing: tests, lint, audits and health."""

from __future__ import annotations

import io
import logging
from typing import Any

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.engine.deployment import Deployment, NotDeployed, display_name
from sqlmesh_dag_generator.engine.intervals import Calendar
from sqlmesh_dag_generator.engine.requests import CheckHealth, Lint, RunAudits, RunTests
from sqlmesh_dag_generator.engine.results import Result, skipped
from sqlmesh_dag_generator.engine.session import Session
from sqlmesh_dag_generator.engine.tables import audit
from sqlmesh_dag_generator.errors import ConfigError, PermanentError, ProjectError
from sqlmesh_dag_generator.words import counted, listed, unquoted

log = logging.getLogger(__name__)


def run_tests(session: Session, request: RunTests) -> Result:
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
        return skipped("no_tests", "The project has no unit tests.")
    return Result(
        f"{counted(result.testsRun, 'unit test')} passed.",
        {"status": "success", "tests": result.testsRun},
    )


def lint(session: Session, request: Lint) -> Result:
    context = session.load()
    if not any(config.linter.enabled for config in context.configs.values()):
        return skipped(
            "linter_disabled", "Nothing was checked: the project's linter is not enabled."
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
    return Result(
        f"Linted: {counted(len(errors), 'error')} and {counted(len(warnings), 'warning')}.",
        {"status": "warned" if errors else "success", "errors": errors, "warnings": warnings},
    )


def run_audits(session: Session, request: RunAudits) -> Result:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    calendar = Calendar(deployment, request.window)
    audits: dict[str, dict[str, Any]] = {}
    blocking: list[str] = []
    others: list[str] = []
    for snapshot in deployment.read(name for name in request.models if name in deployment):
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
            entry = audits.setdefault(snapshot.name, {}).setdefault(
                name, {"status": "passed", "failing_rows": 0}
            )
            if rows:
                entry.update(
                    status="failed" if result.blocking else "warned",
                    failing_rows=entry["failing_rows"] + rows,
                )
                finding = f"{name} on {display_name(snapshot)} ({counted(rows, 'row')})"
                (blocking if result.blocking else others).append(finding)
    if blocking and request.blocking:
        raise PermanentError(f"Audits failed: {listed(blocking)}. Mend the data, then restate it.")
    if not audits:
        return skipped("no_audits", "Nothing was audited: no deployed model here has an audit.")
    found = [*blocking, *others]
    summary = (
        f"Audits that found rows: {listed(found)}."
        if found
        else f"The audits of {counted(len(audits), 'model')} passed."
    )
    return Result(summary, {"status": "warned" if found else "success", "audits": audits})


def check_health(session: Session, request: CheckHealth) -> Result:
    _ = session.evaluator
    try:
        deployment = Deployment(session)
    except NotDeployed:
        if request.require_deployed:
            raise
        summary = f"Warehouse and state are reachable. The plan will deploy {session.environment}."
        return Result(summary, {"status": "success", "models": 0})
    summary = (
        "Warehouse and state are reachable, state fits this SQLMesh, and "
        f"{session.environment} has {counted(len(deployment), 'model')}."
    )
    return Result(summary, {"status": "success", "models": len(deployment)})
