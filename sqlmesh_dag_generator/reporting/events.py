"""The envelope of a lifecycle event, the one stream of them, and the sinks that get it."""

from __future__ import annotations

import itertools
import json
import logging
import os
import pkgutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.config.observer import SinkConfig
from sqlmesh_dag_generator.protocol.messages import new_id
from sqlmesh_dag_generator.reporting.records import DIAGNOSTIC, OUTPUT, typed
from sqlmesh_dag_generator.version import __version__

log = logging.getLogger(__name__)


Event = Mapping[str, Any]
#: A view also gets detail that events must never hold: SQL text and exceptions.
View = Callable[[Event, Mapping[str, Any]], None]

SCHEMA_VERSION = 2
#: What comes before an event in a task log.
MARKER = "sqlmesh_event "
MAX_CONTEXT_BYTES = 8 * 1024
MAX_CONTEXT_DEPTH = 8


def to_line(event: Event) -> str:
    return json.dumps(event, separators=(",", ":"))


class Stream:
    """The events of one invocation. Views get them one at a time, in order."""

    def __init__(self, views: Sequence[View], external_context: Mapping[str, Any]) -> None:
        self._views = views
        self._broken: set[int] = set()
        self._lock = threading.RLock()
        self._sequence = itertools.count(1)
        self.invocation_id = new_id()
        self._constant = {
            "schema_version": SCHEMA_VERSION,
            "producer": "sqlmesh-dag-generator",
            "producer_version": __version__,
            "invocation_id": self.invocation_id,
            "external_context": external_context,
        }

    def publish(
        self, event_type: str, scopes: Mapping[str, str], payload: Mapping[str, Any], **detail: Any
    ) -> None:
        with self._lock:
            moment = datetime.now(timezone.utc).isoformat(timespec="microseconds")
            event = {
                "event_id": new_id(),
                "event_type": event_type,
                "occurred_at": moment.replace("+00:00", "Z"),
                "invocation_sequence": next(self._sequence),
                **self._constant,
                **scopes,
                "payload": payload,
            }
            for position, view in enumerate(self._views):
                try:
                    view(event, detail)
                except Exception:
                    # A broken view must not fail the task.
                    if position not in self._broken:
                        self._broken.add(position)
                        log.warning("A view of the events lost %s.", event_type, exc_info=True)


def log_as_json(event: Event, detail: Mapping[str, Any]) -> None:
    log.info("%s%s", MARKER, to_line(event))


def bounded_context(integration: Mapping[str, Any], users: Mapping[str, Any]) -> dict[str, Any]:
    """`external_context`, without those of the user's keys that would pass its limits."""
    context = {"integration": dict(integration)}
    room = MAX_CONTEXT_BYTES
    for key, value in users.items():
        size = len(to_line({key: value}))
        if key in context or size > room or _depth(value) > MAX_CONTEXT_DEPTH:
            log.warning(
                'Events lack the external_context key "%.80s". The keys may take %d bytes in all '
                'and nest %d deep, and "integration" is taken.',
                key,
                MAX_CONTEXT_BYTES,
                MAX_CONTEXT_DEPTH,
            )
            continue
        context[key] = value
        room -= size
    return context


def _depth(value: Any) -> int:
    inner = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    )
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)


QUEUE_SIZE = 1024
DRAIN_SECONDS = 2.0


def _worth(event_type: str) -> int:
    """A full queue gives up the least worth first."""
    if event_type in (OUTPUT, DIAGNOSTIC):
        return 0
    return 1 if event_type.endswith("_started") else 3 if event_type.endswith("_failed") else 2


class Sink:
    """A view. Once it is closed, accepted = delivered + failed + dropped."""

    def __init__(self, name: str, deliver: Callable[[str], None]) -> None:
        self.name = name
        self.accepted = self.delivered = self.failed = self.dropped = 0
        self._deliver = deliver
        self._first_error = ""
        self._queues: list[deque[tuple[int, str]]] = [deque() for _ in range(4)]
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._work, name=f"sqlmesh-sink-{name}", daemon=True).start()

    def __call__(self, event: Event, detail: Mapping[str, Any]) -> None:
        worth = _worth(event["event_type"])
        with self._changed:
            if self._closed:
                return
            self.accepted += 1
            if sum(map(len, self._queues)) >= QUEUE_SIZE:
                self.dropped += 1
                lesser = next((queue for queue in self._queues[:worth] if queue), None)
                if lesser is None:
                    return
                lesser.popleft()
            self._queues[worth].append((self.accepted, to_line(event)))
            self._changed.notify_all()

    def close(self, deadline: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending, max(0, deadline - time.monotonic()))
            self.dropped += self._pending
            self._closed = True
            self._changed.notify_all()
        if self.failed or self.dropped:
            log.warning(
                "The sink %s lost events: %d accepted, %d delivered, %d failed, %d dropped.%s",
                *(self.name, self.accepted, self.delivered, self.failed, self.dropped),
                self._first_error or " It was too slow.",
            )

    @property
    def _pending(self) -> int:
        return self.accepted - self.delivered - self.failed - self.dropped

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or any(self._queues))
                if self._closed:
                    return
                _, line = min(filter(None, self._queues), key=lambda queue: queue[0][0]).popleft()
            error = None
            try:
                self._deliver(line)
            except BaseException as raised:
                error = raised
            with self._changed:
                if self._closed:
                    return
                if error is None:
                    self.delivered += 1
                else:
                    self.failed += 1
                    self._first_error = self._first_error or f" The first failure: {error!r}"
                self._changed.notify_all()


def _append_to(path: Path) -> Callable[[str], None]:
    def append(line: str) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        data = line.encode() + b"\n"
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        try:
            # One write to a file opened for appending is never mixed with another process's.
            if os.write(descriptor, data) < len(data):
                raise OSError("the disk took only part of a line")
        finally:
            os.close(descriptor)

    return append


def open_sink(settings: SinkConfig) -> Sink:
    if settings.path:
        return Sink(settings.path, _append_to(Path(settings.path).expanduser().absolute()))
    if callable(function := settings.callable):
        name = getattr(function, "__name__", "python")
        return Sink(name, lambda line: function(typed(json.loads(line))))
    name = str(function)
    # Imported on the sink's thread, where a slow or broken import harms nothing.
    return Sink(name, lambda line: pkgutil.resolve_name(name)(typed(json.loads(line))))


def close_sinks(sinks: Iterable[Sink]) -> None:
    deadline = time.monotonic() + DRAIN_SECONDS
    for sink in sinks:
        sink.close(deadline)
