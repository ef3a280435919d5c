"""The envelope of a lifecycle event, and the one stream that every view reads."""

from __future__ import annotations

import itertools
import json
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from sqlmesh_dag_generator.protocol.messages import new_id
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
                    # Watching never changes the work.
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
