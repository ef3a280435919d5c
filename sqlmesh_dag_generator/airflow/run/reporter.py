"""Makes a report for each model's task of what the engine sends to the loader."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import TaskAttempt, callback_for, hidden
from sqlmesh_dag_generator.airflow.run.pipeline import EarlierLoads
from sqlmesh_dag_generator.airflow.run.reports import Outbox, Report
from sqlmesh_dag_generator.airflow.telemetry import Findings, report_lateness
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.protocol import wire
from sqlmesh_dag_generator.protocol.messages import (
    EngineEvent,
    Message,
    ModelLog,
    RowsKept,
    Warned,
    resource_id,
)
from sqlmesh_dag_generator.protocol.results import ModelResult, Outcome
from sqlmesh_dag_generator.reporting.incidents import Incidents
from sqlmesh_dag_generator.reporting.story import Transcript
from sqlmesh_dag_generator.runners.base import error_of

if TYPE_CHECKING:
    from sqlmesh_dag_generator.airflow.operators.together import SQLMeshReportingModelOperator

log = logging.getLogger(__name__)

#: Between two bundles, each of which is two writes to Airflow's database.
_PAUSE_SECONDS = 1


class Reporter:
    """`take` is for any thread. The rest is for the task's own, which alone may use XCom."""

    def __init__(
        self,
        owners: Mapping[str, SQLMeshReportingModelOperator],
        attempt: TaskAttempt,
        may_end_in_trigger: bool,
        reported: dict[str, bool],
        counts: Counter[str],
    ) -> None:
        """It adds to `reported` whether each model's task will succeed, and to `counts`."""
        self._owners, self._reported, self._counts = owners, reported, counts
        self._pipeline = pipeline = attempt.task.pipeline
        self._invocation = attempt.invocation
        self.earlier = EarlierLoads(pipeline, attempt.context)
        self._notes = attempt.notes
        self._nodes = pipeline.workspace.inventory.lineage.nodes
        self._tells_story = pipeline.config.observer.log in ("text", "both")
        # Listeners, OpenLineage among them, hear only of tasks that end on a worker.
        self._may_be_plain = may_end_in_trigger and not compat.get_listener_manager().has_listeners
        self._outbox = Outbox(attempt.context)
        self._lock = threading.RLock()
        self._watching: dict[str, tuple[Transcript, Findings, Incidents]] = {}
        self._ended: list[Outcome] = []
        self._reports: dict[str, Report] = {}
        self._sent_at = 0.0

    def take(self, message: Message) -> None:
        with self._lock:
            if isinstance(message, Outcome):
                self._ended.append(message)
            elif isinstance(message, ModelLog):
                self._views(message.model)[0].log.log(message.level, "%s", message.text)
            elif isinstance(message, Warned) and message.found_for:
                self._views(message.found_for)[2].take(message)
            elif isinstance(message, RowsKept):
                self._views(message.model)[2].take(message)
            elif isinstance(message, EngineEvent) and message.model:
                self._show(message.model, message)

    def leave(self, name: str, why: str) -> None:
        line = f"{self._pipeline.load_task} left this model to this task: {why}."
        self._reports[name], self._reported[name] = Report([(logging.INFO, line)]), False
        self._counts["left"] += 1

    def send_now_and_then(self) -> None:
        if time.monotonic() - self._sent_at >= _PAUSE_SECONDS:
            self.send()

    def send(self) -> None:
        with self._lock:
            ended, self._ended = self._ended, []
        for outcome in ended:
            if outcome.result or outcome.failure:
                self._reports[outcome.model] = self._report(outcome)
            else:
                self.leave(outcome.model, "a model before it had failed, or must wait")
        if self._reports:
            # First, so that the status page never lacks what a green task has loaded.
            self._notes.send()
            self._outbox.send(self._reports)
            self._reports, self._sent_at = {}, time.monotonic()

    def _views(self, name: str) -> tuple[Transcript, Findings, Incidents]:
        if name not in self._watching:
            subject = self._nodes[name].display_name
            incidents = Incidents(self._pipeline.workspace.name_of)
            self._watching[name] = Transcript(subject), Findings(resource_id(subject)), incidents
            self._watching[name][0].log.info(
                "%s took this model up at %s UTC.",
                self._pipeline.load_task,
                f"{times.to_datetime(times.now()):%H:%M:%S}",
            )
        return self._watching[name]

    def _show(self, name: str, message: EngineEvent) -> None:
        transcript, findings, incidents = self._views(name)
        event = {"event_type": message.event_type, **message.scopes, "payload": message.payload}
        try:
            findings(event, {})
            incidents(event, {"sql": message.sql})
            if self._tells_story:
                transcript.story(event, {"sql": message.sql})
        except Exception:
            log.warning("The log of %s lost %s.", name, message.event_type, exc_info=True)

    def _report(self, outcome: Outcome) -> Report:
        name, model = outcome.model, self._nodes[outcome.model]
        task = self._owners[name]
        with self._lock:
            transcript, findings, incidents = self._watching.pop(name, (None, None, None))
        report = Report()
        if incidents:
            report.failure, *report.warnings = hidden([incidents.failure, *incidents.warnings])
        if outcome.failure:
            log.error("%s", outcome.failure.text)
            self._invocation.conclude(
                model.display_name, model.kind, error=error_of(outcome.failure)
            )
            self._counts["failed"] += 1
            if transcript:
                transcript.story.show_evidence()
        if outcome.result:
            result = task.completed(outcome.result, self.earlier.at_start)
            outcome = replace(outcome, result=result)
            self._add_result(report, task, result)
        self._reported[name] = bool(outcome.result and task.ends_well(outcome.result))
        # What Airflow would hide in a log must not stand in its database either.
        if outcome.failure:
            failure = replace(outcome.failure, text=compat.redact(outcome.failure.text))
            outcome = replace(outcome, failure=failure)
        report.outcome = wire.encode(outcome).decode()
        lines = transcript.lines() if transcript else []
        report.lines = [(level, compat.redact(text)) for level, text in lines]
        if outcome.result and report.xcoms is not None:
            report.lines += [(logging.INFO, line) for line in self.earlier.lines(outcome.result)]
        if findings and findings.worked and report.xcoms is None:
            warehouses = self._invocation.warehouses
            report.lineage = {"findings": asdict(findings), "warehouses": warehouses}
        return report

    def _add_result(
        self, report: Report, task: SQLMeshReportingModelOperator, result: ModelResult
    ) -> None:
        model = self._nodes[task.model]
        self._invocation.conclude(
            model.display_name, model.kind, result.reason and result.reason.value
        )
        report_lateness(model.display_name, result.overdue_seconds)
        self._counts["idle" if result.reason else "loaded"] += 1
        if result.intervals or result.missing:
            log.info("%s", result.summary)
        if self._may_be_plain and not any(callback_for(task, each) for each in report.warnings):
            report.xcoms = task.xcoms_if_plain(result)
        if report.xcoms is not None and self._tells_story:
            report.heading, report.summary = list(task.heading()[1]), result.summary
