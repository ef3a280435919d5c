"""The task log for people: what ran, how it went and, on failure, exactly why."""

from __future__ import annotations

import logging
import re
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, duration, on_one_line, unquoted
from sqlmesh_dag_generator.errors import SQLMeshDagError
from sqlmesh_dag_generator.reporting.events import Event
from sqlmesh_dag_generator.reporting.sql_lines import in_lines

log = logging.getLogger(__name__)


#: A step's line comes when it ends. A statement that takes longer than this is shown sooner.
_PATIENCE_SECONDS = 15
_MAX_STATEMENTS = 50

_VERBS = {
    "create": "created",
    "schema_migration": "migrated",
    "promote": "promoted",
    "demote": "removed",
}


@dataclass
class _Notes:
    """What happens inside a step, kept until its line is written."""

    sql: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_STATEMENTS))
    audits: list[Mapping[str, Any]] = field(default_factory=list)


class Story:
    """A view. `subject` is the task's own model, whose name the lines need not repeat."""

    def __init__(self, subject: str | None = None, to: logging.Logger = log) -> None:
        self._log = to
        self._subject = subject
        self._notes: dict[Any, _Notes] = {}
        self._running: dict[str, tuple[float, str, str]] = {}
        self._sql: dict[str, str] = {}
        #: The first thing that failed: what it was, and its SQL.
        self._evidence: tuple[str, str] | None = None
        self._has_explained_failure = False

    def __call__(self, event: Event, detail: Mapping[str, Any]) -> None:
        kind, _, outcome = event["event_type"].rpartition("_")
        if kind == "invocation":
            self._invocation(outcome, detail)
        elif kind == "statement":
            self._statement(outcome, event, detail)
        elif kind == "audit":
            self._audit(event, detail)
        elif kind == "microbatch" or (
            kind == "operation" and "batch_index" not in event["payload"]
        ):
            if outcome == "started":
                self._step_started(event)
            else:
                self._step_ended(event, failed=outcome == "failed")
        elif kind == "retry":
            self._log.info(
                "Airflow tries again in %s.", duration(event["payload"]["delay_ms"] / 1000)
            )

    def show_slow_statements(self) -> None:
        """Called now and then while the work goes on."""
        for key, (began, where, sql) in list(self._running.items()):
            if time.monotonic() - began > _PATIENCE_SECONDS:
                self._running.pop(key, None)
                self._group(f"{where}still running after {_PATIENCE_SECONDS} s", [sql])

    def show_evidence(self) -> None:
        if self._evidence:
            self._log.error("%s:\n%s", *self._evidence)

    def fold_traceback(self) -> None:
        """Airflow logs one next, and its UI opens at the end. The cause is to be seen there."""
        if self._has_explained_failure:
            self._log.info("::group::Airflow's traceback")

    def _invocation(self, outcome: str, detail: Mapping[str, Any]) -> None:
        if outcome == "started":
            for line in detail.get("heading", ()):
                self._log.info("%s", line)
        elif outcome == "completed":
            self._log.info("%s", detail["summary"])
        else:
            self.show_evidence()
            error = detail["error"]
            self._log.error("%s", str(error) or f"Stopped by {type(error).__name__}.")
            self._has_explained_failure = isinstance(error, SQLMeshDagError)

    def _statement(self, outcome: str, event: Event, detail: Mapping[str, Any]) -> None:
        key = event["statement_id"]
        if outcome == "started":
            sql = self._sql[key] = _unmarked(in_lines(detail["sql"]))
            index = event["payload"].get("batch_index")
            where = self._about(event) + ("" if index is None else f"batch {index + 1} ")
            self._running[key] = time.monotonic(), where, sql
            return
        self._running.pop(key, None)
        sql = self._sql.pop(key)
        is_lookup = sql.startswith("SELECT") and event["payload"]["duration_ms"] < 1000
        verb = sql.split(None, 1)[0]
        if query_id := event["payload"].get("query_id"):
            sql = f"-- query id: {_unmarked(on_one_line(query_id))}\n{sql}"
        if notes := self._notes.get(step_key(event)):
            notes.sql.append(sql)
        elif not is_lookup:
            # A quick SELECT between steps is SQLMesh looking a table up, and no step itself.
            self._group(f"ran {verb} · {_took(event)}", [sql])
        if outcome == "failed":
            self._keep_evidence(event, "The statement that failed", sql)

    def _audit(self, event: Event, detail: Mapping[str, Any]) -> None:
        audit = {**event["payload"], "sql": in_lines(detail["sql"] or "")}
        if audit["status"] == "failed":
            self._keep_evidence(event, f"The query of the audit {audit['name']}", audit["sql"])
        if notes := self._notes.get(step_key(event)):
            notes.audits.append(audit)
        else:
            self._show_audits([audit])

    def _keep_evidence(self, event: Event, what: str, sql: str) -> None:
        self._evidence = self._evidence or (self._about(event) + what, _unmarked(sql))

    def _step_started(self, event: Event) -> None:
        self._notes[step_key(event)] = _Notes()
        if event["payload"].get("kind") == "stage":
            words = re.findall("[A-Z][a-z]*", event["payload"]["action"].removesuffix("Stage"))
            self._log.info("Stage: %s", " ".join(words).lower())

    def _step_ended(self, event: Event, failed: bool) -> None:
        payload, notes = event["payload"], self._notes.pop(step_key(event))
        if "interval" in payload:
            parts = [
                f"{self._about(event)}batch {payload['batch_index'] + 1}/{payload['batch_count']}",
                times.describe(times.read_spans([payload["interval"]])),
                counted(payload["rows"], "row") if "rows" in payload else "",
            ]
        elif payload["kind"] == "stage":
            if not notes.sql:
                return
            parts = [counted(len(notes.sql), "statement")]
        else:
            verb = _VERBS.get(payload["action"], payload["action"])
            parts = [f"{verb} {unquoted(payload.get('target', ''))}"]
        self._group(" · ".join(filter(None, [*parts, _took(event), "FAILED" * failed])), notes.sql)
        self._show_audits(notes.audits)

    def _about(self, event: Event) -> str:
        name = event.get("resource_id", "").partition(":")[2]
        return f"{name} · " if name and name != self._subject else ""

    def _group(self, title: str, statements: Iterable[str]) -> None:
        """One line in Airflow's UI, which opens to show the SQL."""
        sql = ";\n".join(statements)
        if not sql:
            self._log.info("%s", title)
            return
        self._log.info("::group::%s", title)
        self._log.info("%s", sql)
        self._log.info("::endgroup::")

    def _show_audits(self, audits: list[Mapping[str, Any]]) -> None:
        if passed := [audit["name"] for audit in audits if audit["status"] == "passed"]:
            self._log.info(
                "  %s passed: %s", "audit" if len(passed) == 1 else "audits", ", ".join(passed)
            )
        for audit in audits:
            rows = counted(audit.get("failing_rows", 0), "row")
            if audit["status"] == "warned":
                self._log.warning("  audit %s found %s; it does not block", audit["name"], rows)
                self._group("  the query that finds them", [_unmarked(audit["sql"])])
            elif audit["status"] == "failed":
                self._log.error("  audit %s failed on %s", audit["name"], rows)
            elif audit["status"] == "errored":
                self._log.error("  audit %s could not run", audit["name"])


def step_key(event: Event) -> Any:
    """Names the step that has a line for this event: its batch, or else its operation."""
    index = event["payload"].get("batch_index")
    return event.get("operation_id") if index is None else (event["resource_attempt_id"], index)


def _took(event: Event) -> str:
    return duration(event["payload"]["duration_ms"] / 1000)


def _unmarked(sql: str) -> str:
    # A marker inside the text would open or close a group.
    return sql.replace("::group::", ":: group ::").replace("::endgroup::", ":: endgroup ::")


MAX_CHARACTERS = 200_000


class Transcript(logging.Handler):
    """Past its limit it keeps the end, where a failure is explained."""

    def __init__(self, subject: str) -> None:
        super().__init__()
        # Known to no other logger, so that its records go nowhere else.
        self.log = logging.Logger(__name__)
        self.log.addHandler(self)
        self.story = Story(subject, self.log)
        self._lines: deque[tuple[int, str]] = deque()
        self._characters = self._lost = 0

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, record.getMessage()[-MAX_CHARACTERS:]))
        self._characters += len(self._lines[-1][1])
        while self._characters > MAX_CHARACTERS:
            self._characters -= len(self._lines.popleft()[1])
            self._lost += 1

    def lines(self) -> list[tuple[int, str]]:
        cut = f"{counted(self._lost, 'earlier line')}: see the loader's log."
        return [(logging.INFO, cut)] * bool(self._lost) + list(self._lines)
