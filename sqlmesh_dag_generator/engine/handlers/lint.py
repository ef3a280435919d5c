"""Runs the project's linter."""

from __future__ import annotations

import logging

from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import ConfigError, ProjectError
from sqlmesh_dag_generator.protocol.requests import Lint
from sqlmesh_dag_generator.protocol.results import LintResult, Reason, Status
from sqlmesh_dag_generator.words import counted, listed, unquoted

log = logging.getLogger(__name__)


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
