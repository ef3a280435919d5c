"""One model's story as lines, kept for a log that is written later and by another task."""

from __future__ import annotations

import logging
from collections import deque

from sqlmesh_dag_generator.reporting.story import Story
from sqlmesh_dag_generator.words import counted

MAX_CHARACTERS = 200_000


class Transcript(logging.Handler):
    """Past its limit it keeps the end, where a failure is explained."""

    def __init__(self, subject: str) -> None:
        super().__init__()
        # Known to no other logger, so that its records go nowhere else.
        self.log = logging.Logger(__name__)
        self.log.addHandler(self)
        self.story = Story(subject, self.log)
        self._lines: deque[tuple[int, str]] = deque()
        self._characters = self._lost = 0

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, record.getMessage()[-MAX_CHARACTERS:]))
        self._characters += len(self._lines[-1][1])
        while self._characters > MAX_CHARACTERS:
            self._characters -= len(self._lines.popleft()[1])
            self._lost += 1

    def lines(self) -> list[tuple[int, str]]:
        cut = f"{counted(self._lost, 'earlier line')}: see the loader's log."
        return [(logging.INFO, cut)] * bool(self._lost) + list(self._lines)
