"""What callbacks get as fields: a try's warnings, and the facts of its first failure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from sqlmesh_dag_generator.common.formatting import audit_finds
from sqlmesh_dag_generator.protocol.messages import Message, RowsKept, Warned, WarningKind
from sqlmesh_dag_generator.reporting.events import Event
from sqlmesh_dag_generator.reporting.story import step_key


class Incidents:
    """A view. All that it keeps is JSON. `name_of` gives a quoted name as people write it."""

    def __init__(self, name_of: Callable[[str], str]) -> None:
        self._name_of = name_of
        #: The model, interval, statement and audit, as far as they are known.
        self.failure: dict[str, Any] = {}
        #: All models that have failed.
        self.failed_models: set[str] = set()
        self._warnings: list[dict[str, Any]] = []
        self._failing_rows: Counter[tuple[str, str]] = Counter()
        self._sql: dict[str, str] = {}
        self._kept: dict[str, str] = {}
        #: By step. SQLMesh gets over some statements that fail, so each waits for its step's end.
        self._suspects: dict[Any, dict[str, Any]] = {}

    @property
    def warnings(self) -> list[dict[str, Any]]:
        audits = [
            _warning(WarningKind.AUDIT, model, audit_finds(audit, model, rows))
            for (model, audit), rows in self._failing_rows.items()
        ]
        return [*self._warnings, *audits]

    def take(self, message: Message) -> None:
        if isinstance(message, Warned):
            model = message.model and self._name_of(message.model)
            self._warnings.append(_warning(message.kind, model, message.text))
        elif isinstance(message, RowsKept):
            self._kept[self._name_of(message.model)] = message.query
            self._point_to_kept_rows()

    def _point_to_kept_rows(self) -> None:
        """The audit's own query finds nothing once the batch has been rolled back."""
        if self.failure.get("audit") and (query := self._kept.get(self.failure["model"])):
            self.failure["statement"] = query

    def take_over(self, warnings: list[dict[str, Any]], failure: Mapping[str, Any]) -> None:
        """What another task saw on this one's behalf."""
        self._warnings += warnings
        self.failure = self.failure or dict(failure)

    def __call__(self, event: Event, detail: Mapping[str, Any]) -> None:
        kind, payload = event["event_type"], event["payload"]
        if kind == "statement_started":
            self._sql[event["statement_id"]] = detail["sql"]
        elif kind == "statement_completed":
            del self._sql[event["statement_id"]]
        elif kind == "statement_failed":
            self._suspects[step_key(event)] = {"statement": self._sql.pop(event["statement_id"])}
        elif kind == "audit_completed":
            self._audit(event, detail["sql"])
        elif kind == "microbatch_failed" or (
            kind == "operation_failed" and "batch_index" not in payload
        ):
            self._fail(event)

    def _audit(self, event: Event, query: str | None) -> None:
        audit, model = event["payload"], _model_of(event)
        # The audit task reports the audits that run outside a batch.
        is_loading = "batch_index" in audit
        if audit["status"] == "warned" and model and is_loading:
            self._failing_rows[model, audit["name"]] += audit["failing_rows"]
        elif audit["status"] in ("failed", "errored"):
            suspect = self._suspects.setdefault(step_key(event), {})
            if "audit" not in suspect:
                suspect.update(audit=audit["name"], statement=query or suspect.get("statement"))
            if not is_loading:
                self._fail(event)

    def _fail(self, event: Event) -> None:
        facts = {"model": _model_of(event), "interval": event["payload"].get("interval")}
        self.failed_models.update(filter(None, [facts["model"]]))
        self.failure = self.failure or {**facts, **self._suspects.get(step_key(event), {})}
        self._point_to_kept_rows()


def _model_of(event: Event) -> str | None:
    return event.get("resource_id", "").partition(":")[2] or None


def _warning(kind: WarningKind, model: str | None, message: str) -> dict[str, Any]:
    return {"kind": kind.value, "model": model, "message": message}
