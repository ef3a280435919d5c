"""What a Python sink gets. Each record is the dict of its JSON line, with typed attributes."""

from __future__ import annotations

from datetime import datetime
from typing import Any

DIAGNOSTIC, OUTPUT = "diagnostic", "command_output"


class Record(dict[str, Any]):
    """What all records have. Tell them apart with `isinstance`."""

    @property
    def event_type(self) -> str:
        return self["event_type"]

    @property
    def occurred_at(self) -> datetime:
        return datetime.fromisoformat(self["occurred_at"].replace("Z", "+00:00"))

    @property
    def invocation_id(self) -> str:
        return self["invocation_id"]

    @property
    def invocation_sequence(self) -> int:
        return self["invocation_sequence"]

    @property
    def external_context(self) -> dict[str, Any]:
        return self["external_context"]

    @property
    def payload(self) -> dict[str, Any]:
        return self["payload"]


class LifecycleEvent(Record):
    """A step of the work has started or ended."""

    @property
    def model(self) -> str | None:
        return self.get("resource_id", "").partition(":")[2] or None

    @property
    def duration_ms(self) -> float | None:
        return self.payload.get("duration_ms")


class Diagnostic(Record):
    """A log record of this package."""

    @property
    def level(self) -> str:
        return self.payload["level"]

    @property
    def logger(self) -> str:
        return self.payload["logger"]

    @property
    def message(self) -> str:
        return self.payload["message"]


class CommandOutput(Record):
    """Text that SQLMesh or the project has printed, or a count of what was lost."""

    @property
    def stream(self) -> str:
        return self.payload["stream"]

    @property
    def text(self) -> str:
        return self.payload.get("text", "")

    @property
    def lost_bytes(self) -> int:
        return self.payload.get("bytes", 0)


def typed(values: dict[str, Any]) -> Record:
    kinds = {"events": LifecycleEvent, "diagnostics": Diagnostic, "output": CommandOutput}
    return kinds[kind_of(values["event_type"])](values)


def kind_of(event_type: str) -> str:
    """As the setting `records` names it."""
    if event_type.startswith(OUTPUT):
        return "output"
    return "diagnostics" if event_type == DIAGNOSTIC else "events"
