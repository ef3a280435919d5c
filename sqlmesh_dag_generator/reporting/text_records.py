"""The records that hold text, which may be sensitive: command output and diagnostics."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlmesh_dag_generator.common.formatting import without_ansi
from sqlmesh_dag_generator.reporting import events, story
from sqlmesh_dag_generator.reporting.events import Stream
from sqlmesh_dag_generator.reporting.records import DIAGNOSTIC, OUTPUT

MAX_RECORD_BYTES = 64 * 1024
#: For each stream of output.
MAX_TOTAL_BYTES = 4 * 1024 * 1024


class Output:
    def __init__(self, stream: Stream, redact: Callable[[str], str]) -> None:
        self._stream, self._redact = stream, redact
        self._sent: Counter[str] = Counter()
        self._lost: Counter[str] = Counter()

    def __call__(self, name: str, text: str) -> None:
        rest = self._redact(without_ansi(text)).encode(errors="replace")
        while rest.strip():
            room = min(MAX_RECORD_BYTES, MAX_TOTAL_BYTES - self._sent[name])
            # Cut between characters, not inside one.
            if not (piece := rest[:room].decode(errors="ignore")):
                self._lost[name] += len(rest)
                return
            size = len(piece.encode())
            rest = rest[size:]
            self._sent[name] += size
            self._stream.publish(OUTPUT, {}, {"stream": name, "text": piece})

    def close(self) -> None:
        for name, size in self._lost.items():
            self._stream.publish(f"{OUTPUT}_lost", {}, {"stream": name, "bytes": size})


class _Publishing(logging.Handler):
    def __init__(self, stream: Stream, redact: Callable[[str], str]) -> None:
        super().__init__()
        self._stream, self._redact = stream, redact

    # Past the handler's lock, since a view may log while it holds the stream's.
    def handle(self, record: logging.LogRecord) -> bool:
        is_view = record.name in (events.log.name, story.log.name)
        # Those lines only repeat the events.
        if is_view and record.levelno < logging.WARNING:
            return False
        try:
            message = self._redact(self.format(record))[:MAX_RECORD_BYTES]
            payload = {"level": record.levelname.lower(), "logger": record.name, "message": message}
            self._stream.publish(DIAGNOSTIC, {}, payload)
        except Exception:
            self.handleError(record)
        return True


@contextmanager
def diagnostics(stream: Stream, redact: Callable[[str], str]) -> Iterator[None]:
    """Publishes this package's log records, also those of an engine in another process."""
    logger, handler = logging.getLogger("sqlmesh_dag_generator"), _Publishing(stream, redact)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
