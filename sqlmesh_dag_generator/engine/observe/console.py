"""SQLMesh's console for a task: it never prompts or draws, and it keeps what explains a failure."""

from __future__ import annotations

import io
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console as RichConsole
from sqlmesh.core.console import NoopConsole, TerminalConsole
from sqlmesh.utils.errors import (
    NodeAuditsErrors,
    format_additive_change_msg,
    format_destructive_change_msg,
)

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, unquoted, without_java_frames
from sqlmesh_dag_generator.engine.internals.context import file_of
from sqlmesh_dag_generator.engine.observe.recorder import Recorder
from sqlmesh_dag_generator.protocol.messages import Printed

log = logging.getLogger(__name__)

_MAX_FAILURES = 3
#: At the level INFO, these log each connection or request.
_TALKATIVE_DRIVERS = ("snowflake.connector", "databricks.sql", "py4j", "trino")


class TaskConsole(NoopConsole):
    def __init__(self, recorder: Recorder, **options: Any) -> None:
        super().__init__(**options)
        self._recorder = recorder
        #: What SQLMesh only prints, before it raises an error that says none of it.
        self.findings: list[str] = []
        self.lint_warnings: list[str] = []

    def start_evaluation_progress(self, batched_intervals: Any, *args: Any, **kwargs: Any) -> None:
        self._recorder.batches_planned(batched_intervals)
        super().start_evaluation_progress(batched_intervals, *args, **kwargs)

    def update_snapshot_evaluation_progress(self, snapshot: Any, *args: Any, **kwargs: Any) -> None:
        rows = getattr(kwargs.get("execution_stats"), "total_rows_processed", None)
        self._recorder.batch_counted(snapshot.name, rows)
        super().update_snapshot_evaluation_progress(snapshot, *args, **kwargs)

    def log_failed_models(self, errors: Any) -> None:
        if errors:
            self.findings.append(explain_failures(errors))
        super().log_failed_models(errors)

    def log_test_results(self, result: Any, target_dialect: str) -> None:
        for test, report in [*result.failures, *result.errors]:
            case = getattr(test, "test_case", test)
            self.findings.append(f"The unit test {case.test_name} ({case.path}) failed:\n{report}")
        super().log_test_results(result, target_dialect)

    def show_linter_violations(self, violations: Any, model: Any, is_error: bool = False) -> None:
        found = [f"{file_of(model)}: {violation}" for violation in violations]
        (self.findings if is_error else self.lint_warnings).extend(found)
        for line in found if not is_error else ():
            log.warning("%s", line)
        super().show_linter_violations(violations, model, is_error)

    def log_destructive_change(
        self, snapshot_name: str, alter_operations: Any, dialect: str, error: bool = True
    ) -> None:
        message = format_destructive_change_msg(snapshot_name, alter_operations, dialect, error)
        self._schema_change(message, error)

    def log_additive_change(
        self, snapshot_name: str, alter_operations: Any, dialect: str, error: bool = True
    ) -> None:
        message = format_additive_change_msg(snapshot_name, alter_operations, dialect, error)
        self._schema_change(message, error)

    def _schema_change(self, message: str, error: bool) -> None:
        if error:
            self.findings.append(message.partition("\n\nTo allow")[0].strip())
        else:
            log.warning("%s", message.strip())

    def log_error(self, message: str) -> None:
        log.error("%s", message.strip())

    def log_warning(self, short_message: str, long_message: str | None = None) -> None:
        # The story tells of an audit that does not block, with its query.
        if "audit error" not in short_message:
            log.warning("%s", (long_message or short_message).strip())


class _Printing(TerminalConsole, NoopConsole):  # type: ignore[misc]
    """Puts SQLMesh's own console below `TaskConsole`, where that hands its calls on."""

    def start_cleanup(self, ignore_ttl: bool) -> bool:
        return True


class _PrintingTaskConsole(TaskConsole, _Printing):  # type: ignore[misc]
    pass


class _Pipe(io.StringIO):
    def __init__(self, take: Callable[[str], None]) -> None:
        super().__init__()
        self._take = take

    def write(self, text: str) -> int:
        self._take(text)
        return len(text)


def console_for(recorder: Recorder, hide_secrets: Callable[[str], str]) -> TaskConsole:
    if not recorder.keeps_output:
        return TaskConsole(recorder)
    pipe = _Pipe(lambda text: recorder.send(Printed(hide_secrets(text))))
    terminal = RichConsole(file=pipe, width=400, force_terminal=False, color_system=None)
    return _PrintingTaskConsole(recorder, console=terminal)


def explain_failures(errors: Sequence[Any]) -> str:
    """Failed batches: each one's model, interval and cause, in the warehouse's own words."""
    lines = []
    for error in sorted(errors, key=lambda error: getattr(error.node, "interval", (0, 0))):
        node, cause = error.node, error.__cause__
        name = unquoted(getattr(node, "snapshot_name", None) or node.name)
        where = f" in {times.describe([node.interval])}" if hasattr(node, "interval") else ""
        if isinstance(cause, NodeAuditsErrors):
            audits = [f"audit {e.audit_name} found {counted(e.count, 'row')}" for e in cause.errors]
            why = f"{', '.join(audits)}. {getattr(cause, 'fate', '')}".strip()
        else:
            why = f"{type(cause).__name__}: {without_java_frames(str(cause)).strip()}"
        lines.append(f"{name} failed{where}: {why}")
    if len(lines) > _MAX_FAILURES:
        lines[_MAX_FAILURES:] = [f"{counted(len(lines) - _MAX_FAILURES, 'more batch')} failed."]
    return "\n".join(lines)


@contextmanager
def sql_sent_to(recorder: Recorder) -> Iterator[None]:
    """Takes over SQLMesh's log of statements, and quiets its lines that the story repeats."""

    def take(record: logging.LogRecord) -> bool:
        if not str(record.msg).startswith("Executing SQL: "):
            return debugging or record.levelno > logging.INFO
        # The warehouse's statements are logged at INFO, and state's at DEBUG.
        if record.levelno == logging.INFO:
            recorder.sql_logged(record.getMessage().removeprefix("Executing SQL: "))
        return record.levelno < logging.INFO

    package, adapter = map(logging.getLogger, ("sqlmesh", "sqlmesh.core.engine_adapter.base"))
    quiet = [package, *map(logging.getLogger, _TALKATIVE_DRIVERS)]
    debugging = package.isEnabledFor(logging.DEBUG)
    levels = {logger: logger.level for logger in (*quiet, adapter)}
    if not debugging:
        for logger in quiet:
            logger.setLevel(logging.WARNING)
        adapter.setLevel(logging.INFO)
    adapter.addFilter(take)
    try:
        yield
    finally:
        adapter.removeFilter(take)
        for logger, level in levels.items():
            logger.setLevel(level)
