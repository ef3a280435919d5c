"""The cache's files, and the detached process that rebuilds a graph into them."""

from __future__ import annotations

import errno
import gc
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sqlmesh_dag_generator.errors import (
    ConfigError,
    ProjectConfigError,
    ProjectError,
    SQLMeshDagError,
)
from sqlmesh_dag_generator.graph.files import (
    absolute,
    digest,
    opened_hash,
    private_folder,
    writable,
)
from sqlmesh_dag_generator.graph.model import ModelGraph
from sqlmesh_dag_generator.protocol.messages import Open, Project
from sqlmesh_dag_generator.protocol.requests import ReadDeployedGraph, ReadGraph, Request
from sqlmesh_dag_generator.protocol.results import GraphResult

if TYPE_CHECKING:
    from filelock import BaseFileLock

FORMAT = 1
#: The process has no other way to say that it cannot write. It ends with this status, plus
#: the error's place in the list.
UNWRITTEN, WRITE_ERRORS = 80, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)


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
        try:
            draft.write_text(json.dumps({"format": FORMAT, **content}, separators=(",", ":")))
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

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


@dataclass(frozen=True)
class Rebuild:
    """The process's job, unless a graph of these files, read after `since`, is there."""

    project: Project
    python: list[str]
    store: GraphStore
    key: str
    since: float
    failed_since: float
    #: For a graph from state: gives the project with the connections that reach it.
    connected: Callable[[], Project] | None = None
    #: What to add to the error if state cannot be read.
    advice: str = ""

    def matches(self, graph: ModelGraph) -> bool:
        """Whether the graph is of the files as they are, however old it is."""
        root = str(self.project.root)
        return graph.key == self.key and graph.opened_hash == opened_hash(root, graph.opened_files)

    def outcome(self) -> ModelGraph | None:
        """The graph if the job is done, None if it is not. Raises if it failed."""
        graph = read_graph(self.store.latest)
        if graph and graph.loaded_at >= self.since and self.matches(graph):
            return graph
        self.raise_if_failed()
        return None

    def raise_if_failed(self) -> None:
        failure = read_failure(self.store.failure)
        if failure and failure.key == self.key and failure.at >= self.failed_since:
            raise (ProjectConfigError if failure.wrong_settings else ProjectError)(failure.message)

    def spawn(self) -> subprocess.Popen[bytes]:
        from sqlmesh_dag_generator.runners.remote import same_environment

        # Only this process can ask Airflow for a connection.
        job = replace(self, connected=self.connected and partial(copy, self.connected()))
        child = subprocess.Popen(
            [sys.executable, "-c", f"import {__name__} as store; store.main()"],
            stdin=subprocess.PIPE,
            # A project's config.py may print anything, credentials included.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=same_environment(),
            start_new_session=True,
        )
        assert child.stdin
        with child.stdin as pipe:
            # To a copy of this interpreter, where `config_overrides` may hold any object.
            pipe.write(pickle.dumps(job))
        return child

    def run(self) -> None:
        from sqlmesh_dag_generator.runners.base import ask, local_runner

        with self.store.lock():
            try:
                if self.outcome():
                    return
            except ProjectError:
                return
            try:
                runner = local_runner(self.python, quotes_project=False)
                project = self.connected() if self.connected else self.project
                result = ask(runner, Open(project), self._request())
            except SQLMeshDagError as error:
                cause, root = str(error), self.project.root
                if self.connected:
                    cause = f"The deployed models of {root} cannot be read. {cause}{self.advice}"
                elif str(root) not in cause:
                    cause = f"The SQLMesh project at {root} cannot be read. {cause}"
                self.store.write_failure(self.key, cause, isinstance(error, ConfigError))
            else:
                self.store.write(self.store.latest, {"graph": result.graph})
                self.store.failure.unlink(missing_ok=True)

    def _request(self) -> Request[GraphResult]:
        if not self.connected:
            return ReadGraph(self.key)
        known = read_graph(self.store.latest)
        return ReadDeployedGraph(
            self.key, known.to_json() if known and self.matches(known) else None
        )


def main() -> None:
    # Nearly all that reading makes stays in use, so collecting often only slows it.
    gc.set_threshold(100_000)
    try:
        pickle.load(sys.stdin.buffer).run()
    except OSError as error:
        sys.exit(UNWRITTEN + WRITE_ERRORS.index(error.errno) if error.errno in WRITE_ERRORS else 1)
