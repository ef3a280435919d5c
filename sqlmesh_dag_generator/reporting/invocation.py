"""One try of one task: its own events and the engine's, and the views that get them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from sqlmesh_dag_generator.config import ObserverConfig
from sqlmesh_dag_generator.protocol.messages import (
    Connected,
    EngineEvent,
    Message,
    Open,
    Printed,
    Project,
    ending,
    new_id,
    resource_id,
)
from sqlmesh_dag_generator.reporting.events import (
    Event,
    Stream,
    View,
    bounded_context,
    close_sinks,
    log_as_json,
    open_sink,
)
from sqlmesh_dag_generator.reporting.records import kind_of
from sqlmesh_dag_generator.reporting.story import Story
from sqlmesh_dag_generator.reporting.text_records import Output, diagnostics


class Invocation:
    def __init__(self, stream: Stream, output: Output | None) -> None:
        self._stream, self._output = stream, output
        #: As `Connected` has them, once the engine has connected.
        self.warehouses: dict[str, dict[str, Any]] = {}
        self._concluded: set[str] = set()

    def opening(self, project: Project, aliases: Mapping[str, str]) -> Open:
        return Open(project, self._stream.invocation_id, dict(aliases), bool(self._output))

    def take(self, message: Message) -> None:
        """What the engine reports while it works."""
        if isinstance(message, EngineEvent):
            kind, _, outcome = message.event_type.rpartition("_")
            if kind == "resource_attempt" and outcome != "started":
                self._concluded.add(message.scopes["resource_id"])
            self._stream.publish(
                message.event_type, message.scopes, message.payload, sql=message.sql
            )
        elif isinstance(message, Connected):
            self.warehouses = message.warehouses
        elif isinstance(message, Printed) and self._output:
            self._output(message.stream, message.text)

    @contextmanager
    def running(self, command: str, heading: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
        """Yields a dict; what the task puts in it reaches the views with the terminal event."""
        payload, began = {"command": command}, time.perf_counter()
        self._stream.publish("invocation_started", {}, payload, heading=heading)
        closing: dict[str, Any] = {}
        try:
            yield closing
        except BaseException as error:
            closing["error"] = error
            raise
        finally:
            outcome, more = ending(began, closing.get("error"))
            self._stream.publish(f"invocation_{outcome}", {}, {**payload, **more}, **closing)

    def conclude(
        self, name: str, kind: str, reason: str | None = None, error: BaseException | None = None
    ) -> None:
        """Gives a task's own model a terminal event, if its batches have not already."""
        if resource_id(name) in self._concluded:
            return
        self._concluded.add(resource_id(name))
        scopes = {"resource_id": resource_id(name), "resource_attempt_id": new_id()}
        if reason:
            payload = {"kind": kind, "reason": reason, "duration_ms": 0}
            self._stream.publish("resource_attempt_skipped", scopes, payload)
        else:
            self._stream.publish("resource_attempt_started", scopes, {"kind": kind})
            outcome, more = ending(time.perf_counter(), error)
            self._stream.publish(f"resource_attempt_{outcome}", scopes, {"kind": kind, **more})

    def concluded_elsewhere(self, name: str) -> None:
        self._concluded.add(resource_id(name))

    def retry_scheduled(self, try_number: int, delay_seconds: float) -> None:
        payload = {"try_number": try_number, "delay_ms": round(delay_seconds * 1000)}
        self._stream.publish("retry_scheduled", {}, payload)


@contextmanager
def watch(
    settings: ObserverConfig,
    integration: Mapping[str, Any],
    story: Story,
    more_views: Sequence[View],
    redact: Callable[[str], str],
) -> Iterator[Invocation]:
    """Sets up the views that the `observer` settings ask for. `redact` masks secrets in text."""
    sinks = [open_sink(sink) for sink in settings.sinks]
    usual = ["events", *["console"] * settings.command_output]
    views = [_taking(own.records or usual, sink) for own, sink in zip(settings.sinks, sinks)]
    views += [_taking(["events"], view) for view in more_views]
    if settings.log in ("json", "both"):
        views.append(_taking(usual, log_as_json))
    if settings.log in ("text", "both"):
        views.append(_taking(["events"], story))
    stream = Stream(views, bounded_context(integration, settings.external_context))
    wanted = {kind for sink in settings.sinks for kind in sink.records}
    output = Output(stream, redact) if settings.command_output or "output" in wanted else None
    try:
        with diagnostics(stream, redact) if "diagnostics" in wanted else nullcontext():
            yield Invocation(stream, output)
    finally:
        if output:
            output.close()
        close_sinks(sinks)


def _taking(kinds: Collection[str], view: View) -> View:
    """`kinds` are those of the setting `records`, or `console` for that one stream of output."""

    def take(event: Event, detail: Mapping[str, Any]) -> None:
        if kind_of(event["event_type"]) in kinds or event["payload"].get("stream") in kinds:
            view(event, detail)

    return take
