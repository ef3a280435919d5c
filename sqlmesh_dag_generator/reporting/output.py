"""SQLMesh's console text as records beside the events, for those who ask for it."""

from __future__ import annotations

from sqlmesh_dag_generator.reporting.events import Stream
from sqlmesh_dag_generator.words import without_ansi

MAX_RECORD_BYTES = 64 * 1024
MAX_TOTAL_BYTES = 4 * 1024 * 1024


class CommandOutput:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._room = MAX_TOTAL_BYTES
        self._lost = 0

    def __call__(self, text: str) -> None:
        rest = without_ansi(text).encode(errors="replace")
        while rest.strip():
            # Cut between characters, not inside one.
            piece = rest[: min(MAX_RECORD_BYTES, self._room)].decode(errors="ignore")
            if not piece:
                self._lost += len(rest)
                return
            size = len(piece.encode())
            rest, self._room = rest[size:], self._room - size
            self._stream.publish("command_output", {}, {"text": piece})

    def close(self) -> None:
        if self._lost:
            self._stream.publish("command_output_lost", {}, {"bytes": self._lost})
