"""What the loader tells each model's task, through the loader's XCom.

Reports go out in bundles, as they come. An index says which bundle has a model's, so that a task
finds its own in two requests, however many there are.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from sqlmesh_dag_generator.airflow.run.xcom import push_packed, stored, stored_by
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.protocol import VERSION

#: With the version, so that a task finds no report that it could not read after an upgrade.
INDEX = f"reports_v{VERSION}"


@dataclass
class Report:
    #: The lines of the model's log, each with its level.
    lines: list[tuple[int, str]] = field(default_factory=list)
    #: The engine's `Outcome`, encoded. Without one, the task loads its model itself.
    outcome: str | None = None
    #: What OpenLineage needs: the `Findings`, and the warehouses.
    lineage: dict[str, Any] | None = None
    #: For callbacks, as `Incidents` has them.
    warnings: list[dict[str, Any]] = field(default_factory=list)
    failure: dict[str, Any] = field(default_factory=dict)
    #: If the task has nothing left to do on a worker: its XComs, and its log's first and last.
    xcoms: dict[str, Any] | None = None
    heading: list[str] = field(default_factory=list)
    summary: str = ""


def _mark(model: str) -> str:
    return f"{zlib.crc32(model.encode()):08x}"


class Outbox:
    def __init__(self, context: Context) -> None:
        self._context = context
        # A loader that was deferred goes on where it was.
        earlier = stored_by(context["ti"].task_id, context, INDEX)
        self._bundles: list[str] = list(earlier.get("bundles", ()))

    def send(self, reports: Mapping[str, Report]) -> None:
        if reports:
            bundle = {model: asdict(report) for model, report in reports.items()}
            push_packed(bundle, self._context, f"{INDEX}_{len(self._bundles)}")
            self._bundles.append(" ".join(map(_mark, reports)))
            push_packed({"bundles": self._bundles}, self._context, INDEX)


class Inbox:
    """`pull` gives the loader's XCom by key."""

    def __init__(self, pull: Callable[[str], Any]) -> None:
        self._pull = pull
        self._index: list[str] = []
        self._bundles: dict[int, Mapping[str, Any]] = {}

    def refresh(self) -> None:
        self._index = stored(self._pull, INDEX).get("bundles", [])

    def may_have(self, model: str) -> bool:
        return bool(self._candidates(model))

    def report_on(self, model: str) -> Report | None:
        for number in self._candidates(model):
            if number not in self._bundles:
                self._bundles[number] = stored(self._pull, f"{INDEX}_{number}")
            if found := self._bundles[number].get(model):
                return Report(**found)
        return None

    def _candidates(self, model: str) -> list[int]:
        mark = _mark(model)
        return [number for number, marks in enumerate(self._index) if mark in marks]
