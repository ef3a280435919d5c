"""Notes each file that is opened while a project is read, since any of them may shape a model."""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from sqlmesh.core.context import Context

from sqlmesh_dag_generator.engine.session.project_env import is_library
from sqlmesh_dag_generator.graph.files import file_hash, opened_hash, project_files, sqlmesh_home
from sqlmesh_dag_generator.protocol.messages import Project

#: These describe the machine, and would differ between two that share a cache.
_SYSTEM = (
    *("/proc/", "/sys/", "/dev/fd/", "/dev/std"),
    *("/usr/share/zoneinfo/", "/etc/localtime", "/etc/timezone"),
)


class OpenedFiles:
    def __init__(self, project: Project, notes: int) -> None:
        self._project = project
        # A file, so that the processes that SQLMesh forks can add to it.
        self._notes = notes
        self._ignored = (*_SYSTEM, f"{sqlmesh_home()}/")
        self._counted = {self._name(f) for root in project.paths for f in project_files(root)}
        self._noting = threading.local()

    def note(self, file: Any, flags: int) -> None:
        if isinstance(file, int) or vars(self._noting).get("busy"):
            return
        self._noting.busy = True
        try:
            # An error in this hook must not fail the read.
            with suppress(Exception):
                self._note(os.fsdecode(file), bool(flags & (os.O_WRONLY | os.O_RDWR)))
        finally:
            self._noting.busy = False

    def _note(self, path: str, is_written: bool) -> None:
        if "/__pycache__/" in path:
            path, is_written = importlib.util.source_from_cache(path), False
        if path.startswith(self._ignored) or is_library(path):
            return
        name = self._name(path)
        if name not in self._counted and (Path(path).is_file() or not Path(path).exists()):
            # Now, since the file may have changed again by the end.
            line = json.dumps([name, None if is_written else file_hash(path)])
            os.write(self._notes, f"{line}\n".encode())

    def _name(self, path: str) -> str:
        """From the project's folder, so that it holds in the next checkout too."""
        root = self._project.root
        whole = Path(path).resolve() if ".." in Path(path).parts else Path(path).absolute()
        return os.path.relpath(whole, root if whole.is_relative_to(root) else root.resolve())

    def hashes(self, caches: list[Path]) -> dict[str, str]:
        """By name, without what the key counts anyway and what the project itself writes."""
        notes = os.pread(self._notes, os.fstat(self._notes).st_size, 0)
        seen = [json.loads(line) for line in notes.splitlines()]
        written = {name for name, content in seen if content is None}
        own = tuple(self._name(str(folder)) + os.sep for folder in caches)
        first = dict(reversed(seen))
        return {n: first[n] for n in sorted(first.keys() - written) if not n.startswith(own)}


_watching: list[OpenedFiles] = []


@cache
def _install() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _watching:
            _watching[-1].note(arguments[0], arguments[2])
        elif event == "os.rename" and _watching:
            _watching[-1].note(arguments[1], os.O_WRONLY)
        elif event == "os.remove" and _watching:
            _watching[-1].note(arguments[0], os.O_WRONLY)

    # Python has no way to remove one.
    sys.addaudithook(hook)


@contextmanager
def watching(project: Project) -> Iterator[OpenedFiles]:
    _install()
    with tempfile.TemporaryFile("a+b") as notes:
        _watching.append(OpenedFiles(project, notes.fileno()))
        try:
            yield _watching[-1]
        finally:
            _watching.pop()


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
