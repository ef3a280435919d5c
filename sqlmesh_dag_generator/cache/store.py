"""The cache's files: where they are, and how they are read and replaced."""

from __future__ import annotations

import json
import os
import re
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlmesh_dag_generator.graph.files import absolute, digest, private_folder, writable
from sqlmesh_dag_generator.graph.model import ModelGraph
from sqlmesh_dag_generator.protocol.messages import Project

if TYPE_CHECKING:
    from filelock import BaseFileLock

FORMAT = 1


def shared_folder(project: Project, chosen: str | None) -> Path:
    return Path(absolute(chosen)) if chosen else project.root / ".sqlmesh-dag-gen"


@dataclass(frozen=True)
class Failure:
    """Why the project with this key did not load."""

    key: str
    at: float
    message: str
    wrong_settings: bool


@dataclass(frozen=True)
class GraphStore:
    """The files of one project, under one choice of settings, in one folder."""

    folder: Path
    settings: str
    target: str

    @classmethod
    def at(cls, folder: Path, project: Project, follows_state: bool = False) -> GraphStore:
        # A folder outside the project may serve several projects. Their paths stay out of
        # the name, so that a compiled graph is found after the project was copied.
        owner = "" if folder.is_relative_to(project.root) else project.root.name
        config_file = project.config_path and Path(project.config_path).name
        gateway = (project.gateway or "").lower()
        settings = [owner, len(project.paths), gateway, config_file, project.config_overrides]
        settings += [project.environment] * follows_state
        return cls(folder, digest([*settings, project.env_vars])[:12], digest(project.target)[:8])

    def private(self, project: Project) -> GraphStore:
        """The same, in a folder of this machine."""
        return replace(self, folder=private_folder(project.paths))

    def lasting(self, project: Project) -> GraphStore:
        """A private one that the next checkout finds too."""
        # git-sync and Airflow's bundles have the commit in a checkout's real path.
        paths = [re.sub("[0-9a-f]{40}", "", path) for path in project.paths]
        return replace(self, folder=private_folder(paths))

    @property
    def is_writable(self) -> bool:
        lock = self.latest.with_suffix(".lock")
        return writable(self.folder) and (not lock.exists() or os.access(lock, os.W_OK))

    def keep_copy_of(self, source: Path) -> None:
        if self.latest.exists() and self.latest.stat().st_mtime_ns == source.stat().st_mtime_ns:
            return
        self.folder.mkdir(exist_ok=True)
        Path(shutil.copy2(source, self._draft(self.latest))).replace(self.latest)

    @staticmethod
    def _draft(path: Path) -> Path:
        return path.with_suffix(f".{os.getpid()}.tmp")

    @property
    def latest(self) -> Path:
        return self.folder / f"graph-{self.settings}-{self.target}.json"

    @property
    def compiled(self) -> Path:
        return self.folder / f"compiled-{self.settings}.json"

    @property
    def failure(self) -> Path:
        return self.latest.with_suffix(".error")

    @property
    def last_refresh(self) -> Path:
        """An empty file with the time at which a parse last began one."""
        return self.latest.with_suffix(".refresh")

    def is_locked(self) -> bool:
        try:
            with self.lock().acquire(timeout=0):
                return False
        except TimeoutError:
            return True

    def lock(self) -> BaseFileLock:
        # Here, since a warm parse takes no lock.
        from filelock import FileLock

        if not self.folder.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / ".gitignore").write_text("*\n")
        return FileLock(self.latest.with_suffix(".lock"))

    def write(self, path: Path, content: dict[str, Any]) -> None:
        draft = self._draft(path)
        draft.write_text(json.dumps({"format": FORMAT, **content}, separators=(",", ":")))
        draft.replace(path)

    def write_failure(self, key: str, message: str, wrong_settings: bool) -> None:
        failure = Failure(key, time.time(), message, wrong_settings)
        self.write(self.failure, {"failure": vars(failure)})


def read_graph(path: Path) -> ModelGraph | None:
    return _read(path, "graph", ModelGraph.from_json)


def read_failure(path: Path) -> Failure | None:
    return _read(path, "failure", lambda values: Failure(**values))


def _read(path: Path, part: str, build: Any) -> Any:
    """A file that is missing, damaged or of another format counts as not there."""
    try:
        content = json.loads(path.read_bytes())
        return build(content[part]) if content["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
