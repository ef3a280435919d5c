"""Runs the project's unit tests."""

from __future__ import annotations

import io

from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError, ProjectError
from sqlmesh_dag_generator.protocol.requests import RunTests
from sqlmesh_dag_generator.protocol.results import Reason, TestsResult
from sqlmesh_dag_generator.words import counted, listed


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
