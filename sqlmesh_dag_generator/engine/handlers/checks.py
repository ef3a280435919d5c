"""The requests that change nothing: health, lint, tests, audits, the sensors' and the status."""

from __future__ import annotations

import io
import logging
from datetime import date
from typing import Any

from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers
from sqlmesh.core.snapshot import Snapshot
from sqlmesh.utils.date import is_date, to_timestamp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import audit_finds, counted, duration, listed, unquoted
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.intervals.calendar import Calendar, model_state, send_all_states
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment, display_name
from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner, audit
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.errors import (
    ConfigError,
    NotDeployed,
    PermanentError,
    ProjectError,
    RunError,
)
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.messages import WarningKind
from sqlmesh_dag_generator.protocol.requests import (
    CheckCoverage,
    CheckHealth,
    CheckSources,
    Lint,
    ReadStatus,
    RunAudits,
    RunTests,
    Source,
)
from sqlmesh_dag_generator.protocol.results import (
    AuditResult,
    AuditsResult,
    AuditStatus,
    CoverageResult,
    HealthResult,
    LintResult,
    Reason,
    SourcesResult,
    Status,
    StatusResult,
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


def check_coverage(session: Session, request: CheckCoverage) -> CoverageResult:
    [name] = request.models
    deployment = Deployment(session)
    if name not in deployment or not deployment.environment.finalized_ts:
        return CoverageResult(f"{unquoted(name)} is not deployed yet.")
    planner = LoadPlanner(session, deployment, request.window, request.policy.strict)
    [parent] = deployment.read([name])
    lacking = []
    for reader in deployment.read(reader for reader in request.readers if reader in deployment):
        wanted = planner.urgent(reader, planner.wanted(reader))
        # No run of the parent's DAG will fill these, and the reader goes on without them.
        left = times.subtract(planner.abandoned(parent), planner.needs(reader, wanted))
        spans = times.subtract(planner.lacks(parent), [*left, *planner.not_yet_loadable(parent)])
        lacking += [span for span in spans if times.overlaps(span, wanted)]
    if not request.readers:
        lacking = sorted({*planner.calendar.gaps(parent)} & {*planner.wanted(parent)})
    if lacking:
        time = times.describe((start, min(end, request.window.end)) for start, end in lacking)
        return CoverageResult(f"{display_name(parent)} lacks {time}.")
    return CoverageResult(f"{display_name(parent)} has what this run needs.", covered=True)


def check_sources(session: Session, request: CheckSources) -> SourcesResult:
    deployment = Deployment.settled(session, request.policy.plan_wait_seconds)
    planner = LoadPlanner(session, deployment, request.window, request.policy.strict)

    def ahead(reader: Snapshot) -> list[Span]:
        again = (
            [Calendar(deployment, request.reloaded).came_due(reader)] if request.reloaded else []
        )
        return [*planner.wanted(reader), *times.intersect(again, reader.intervals)]

    lines, stale = [], {}
    for source in request.sources:
        name = unquoted(source.name)
        readers = deployment.read(reader for reader in source.readers if reader in deployment)
        ends = {
            reader: max(end for _, end in spans) for reader in readers if (spans := ahead(reader))
        }
        if not ends:
            lines.append(f"No model that reads {name} has anything to load.")
            continue
        reader = max(ends, key=ends.__getitem__)
        declared = deployment.entries.get(source.name, {}).get("model_gateway")
        newest = _newest(session, source, declared or reader.model_gateway)
        seen = "has no rows" if newest is None else f"has {newest} as its newest value"
        lag = f", with a lag of {duration(source.lag / 1000)} allowed" if source.lag else ""
        lines.append(
            f"{name} {seen}, and {display_name(reader)} is about to load up to "
            f"{times.describe_moment(ends[reader])} UTC{lag}."
        )
        if newest is None or _reach(newest, name) + source.lag < ends[reader]:
            stale[source.name] = lines[-1]
    return SourcesResult(" ".join(lines), stale=stale)


def _newest(session: Session, source: Source, gateway: str | None) -> Any:
    adapter = session.evaluator.get_adapter(gateway)
    query: Any = source.sql
    if source.column:
        # An ingest may make its table only when it first runs.
        if not adapter.table_exists(source.name):
            return None
        name = exp.parse_identifier(source.column, adapter.dialect)
        column = exp.column(normalize_identifiers(name, dialect=adapter.dialect))
        query = exp.select(exp.Max(this=column)).from_(exp.to_table(source.name))
    try:
        # On ClickHouse, `fetchone` raises an error if there is no row.
        row = next(iter(adapter.fetchall(query, quote_identifiers=True)), None)
    except Exception as error:
        session.stop.raise_if_requested()
        raise RunError(
            f"Cannot tell the newest value of {unquoted(source.name)}: {str(error).strip()}\n"
            f"Check its {'column' if source.column else 'sql'} under sources."
        ) from None
    return row[0] if row else None


def _reach(value: Any, name: str) -> int:
    """The moment up to which a source with this newest value has data."""
    try:
        moment = to_timestamp(value if isinstance(value, date) else str(value))
    except ValueError:
        raise ConfigError(
            f"The newest value of {name} is {value!r:.80}, which is not a date or a time. Under "
            "sources, name another column, or give sql that converts it."
        ) from None
    return moment + times.DAY * is_date(value)


def read_status(session: Session, request: ReadStatus) -> StatusResult:
    deployment = Deployment(session)
    deployed = [name for name in request.models if name in deployment]
    snapshots = deployment.read(sorted(reach(deployed, deployment.all_parents)))
    send_all_states(session, deployment, request.models)
    calendar = Calendar(deployment, request.window)
    drift = {name: deployment.drift(name, request.definitions) for name in request.models}
    return StatusResult(
        f"The status of {counted(len(request.models), 'model')}.",
        finalized=bool(deployment.environment.finalized_ts),
        states={each.name: model_state(calendar, each) for each in snapshots},
        names={each.name: display_name(each) for each in snapshots},
        inputs={each.name: deployment.inputs(each.name) for each in snapshots},
        signals={s.name: [name for name, _ in s.model.signals] for s in snapshots if s.is_model},
        drift={name: how for name, how in drift.items() if how},
    )
