"""SQLMesh's cache of models, in a folder that changes with every file that shaped them.

SQLMesh knows an entry by the times of a model's file and of the macros. It would neither see a
change to a file that a macro reads, nor run that macro again for us to learn of the file.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress

from sqlmesh.core.context import Context

from sqlmesh_dag_generator.graph.fingerprint import opened_hash

#: Not at once, since a read that loses its entries under its feet leaves those models out.
_UNUSED_SECONDS = 24 * 3600


class ModelCache:
    def __init__(self, context: Context, root: str) -> None:
        self._context, self._root = context, root
        self._folder = context.cache_dir / "by_opened_files"
        self._list = self._folder.with_suffix(".json")

    def opened_files(self) -> list[str]:
        """Those that any read has opened which filled this cache."""
        with suppress(OSError, ValueError):
            return json.loads(self._list.read_bytes())
        return []

    def remember(self, names: Iterable[str]) -> None:
        draft = self._list.with_suffix(f".{os.getpid()}.tmp")
        draft.write_text(json.dumps(sorted({*self.opened_files(), *names})))
        draft.replace(self._list)

    def read_project(self) -> None:
        current = self._folder / opened_hash(self._root, self.opened_files())[:16]
        current.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):
            os.utime(current)
            for other in self._folder.iterdir():
                if other.stat().st_mtime < current.stat().st_mtime - _UNUSED_SECONDS:
                    shutil.rmtree(other)
        usual, self._context.cache_dir = self._context.cache_dir, current
        try:
            self._context.load()
        finally:
            self._context.cache_dir = usual
