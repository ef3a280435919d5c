"""Delivers events to files and functions, on threads of their own, without ever holding up work."""

from __future__ import annotations

import json
import logging
import os
import pkgutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.config.observer import SinkConfig
from sqlmesh_dag_generator.reporting.events import Event, to_line

log = logging.getLogger(__name__)

QUEUE_SIZE = 1024
DRAIN_SECONDS = 2.0


def _worth(event_type: str) -> int:
    """A full queue gives up the least worth first."""
    if event_type == "command_output":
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
        return Sink(getattr(function, "__name__", "python"), lambda s: function(json.loads(s)))
    name = str(function)
    # Imported on the sink's thread, where a slow or broken import harms nothing.
    return Sink(name, lambda line: pkgutil.resolve_name(name)(json.loads(line)))


def close_sinks(sinks: Iterable[Sink]) -> None:
    deadline = time.monotonic() + DRAIN_SECONDS
    for sink in sinks:
        sink.close(deadline)
