"""Gets a project's graph without importing SQLMesh: from the cache, or from a subprocess."""

from __future__ import annotations

import logging
import math
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from sqlmesh_dag_generator import airflow_compat
from sqlmesh_dag_generator.cache.store import (
    UNWRITTEN,
    WRITE_ERRORS,
    GraphStore,
    Rebuild,
    read_graph,
    shared_folder,
)
from sqlmesh_dag_generator.common.formatting import how_it_ended
from sqlmesh_dag_generator.config import DAGGeneratorConfig, ExecutionConfig, GenerationConfig
from sqlmesh_dag_generator.config.execution import SAME
from sqlmesh_dag_generator.errors import ProjectConfigError, ProjectError, SQLMeshDagError
from sqlmesh_dag_generator.graph.files import (
    config_hash,
    content_hash,
    digest,
    file_hash,
    require_files,
    sqlmesh_home,
    writable,
)
from sqlmesh_dag_generator.graph.model import ModelGraph
from sqlmesh_dag_generator.protocol.messages import Project
from sqlmesh_dag_generator.version import __version__

log = logging.getLogger(__name__)


#: How long a failed read is cached. Every task of a run parses the DAG file.
_FAILURE_SECONDS = 60
#: A read is repeated if the files have changed under it.
_MAX_READS = 3


class GraphCache:
    def __init__(
        self, project: Project, settings: GenerationConfig, execution: ExecutionConfig
    ) -> None:
        self._project = project
        self._settings = settings
        self._execution = execution
        folder = shared_folder(project, settings.graph_cache_dir)
        self._shared = GraphStore.at(folder, project, settings.follows_state)

    def for_parse(self) -> ModelGraph:
        """Returns a graph before Airflow's parse times out, if need be the last good one."""
        if self._settings.graph_cache == "frozen":
            return self.frozen()
        if self._settings.graph_cache == "off":
            return self.current()
        try:
            return self._in_time(self._job(failed_since=time.time() - _FAILURE_SECONDS))
        except (ProjectError, OSError) as error:
            kept = [self._shared.latest, self._shared.compiled]
            with suppress(OSError, ProjectError):
                kept.append(self._shared.lasting(self._project).latest)
            usable = [graph for graph in map(read_graph, kept) if graph and self._fits(graph)]
            if not usable:
                raise
            log.error(
                "STALE DAG: the tasks shown are those of the last version of %s that loaded. %s",
                self._project.root,
                error,
            )
            return max(usable, key=lambda graph: graph.loaded_at)

    def _in_time(self, job: Rebuild) -> ModelGraph:
        found = self._matching(job)
        file, graph = found or (job.store.latest, _rebuild(job, _seconds_to_spare()))
        # The next checkout starts with no graph, and may have a broken model.
        with suppress(OSError, ProjectError):
            self._shared.lasting(self._project).keep_copy_of(file)
        if graph.loaded_at < job.since:
            job.raise_if_failed()
            if not self._is_usable(graph):
                return _rebuild(job, _seconds_to_spare())
            _refresh(job, graph)
        return graph

    def _is_usable(self, old: ModelGraph) -> bool:
        """Whether this parse can use an old graph while it is refreshed in the background."""
        return True

    def current(self) -> ModelGraph:
        """The graph of the files as they are, however long that takes."""
        if self._settings.graph_cache == "frozen" and not self.can_read:
            return self.frozen()
        job = self._job(failed_since=time.time())
        if self._settings.graph_cache != "off":
            found = self._matching(job)
            return found[1] if found and found[1].loaded_at >= job.since else _rebuild(job)
        with tempfile.TemporaryDirectory() as folder:
            return _rebuild(replace(job, store=replace(job.store, folder=Path(folder))))

    def compile(self) -> tuple[ModelGraph, Path]:
        """Reads the project afresh, and writes the graph that `frozen` reads."""
        if not writable(self._shared.folder):
            raise ProjectError(
                f"Cannot write to {self._shared.folder}. Compile before the project is made "
                "read-only, or set graph_cache_dir."
            )
        started = time.time()
        graph = _rebuild(replace(self._job(failed_since=started), since=started))
        self._shared.write(self._shared.compiled, {"graph": graph.to_json()})
        return graph, self._shared.compiled

    @property
    def can_read(self) -> bool:
        """False if only the pod has SQLMesh. Reading a project never starts one."""
        return not self._execution.pod or bool(self._execution.python or own_sqlmesh())

    def is_current(self, graph: ModelGraph) -> bool:
        """A parse may have made do with an old graph, and a frozen one may be of any age."""
        job = self._job(failed_since=0)
        young = self._settings.graph_cache == "frozen" or graph.loaded_at >= job.since
        return young and job.matches(graph)

    def key(self) -> str:
        require_files(self._project)
        variables, python = self._settings.graph_cache_env, self._execution.python
        return project_key(self._project, self._content(), variables, python)

    def _content(self) -> str:
        return content_hash(self._project.paths, str(self._shared.folder))

    def _job(self, failed_since: float) -> Rebuild:
        if not self.can_read:
            raise ProjectConfigError(
                "Only the pod has SQLMesh, and reading the project starts no pod. Run "
                "`sqlmesh-dag-gen --compile` where SQLMesh is, and set graph_cache: frozen; or "
                "set execution.python to an interpreter here that has it."
            )
        key = self.key()
        store = self._shared if self._shared.is_writable else self._shared.private(self._project)
        since = time.time() - 60 * self._settings.graph_cache_max_age_minutes
        return Rebuild(self._project, self._execution.interpreter, store, key, since, failed_since)

    def _matching(self, job: Rebuild) -> tuple[Path, ModelGraph] | None:
        """A graph of the files as they are: the first that is young enough, or else the newest."""
        old = []
        for file in dict.fromkeys([job.store.latest, self._shared.latest, self._shared.compiled]):
            if (graph := read_graph(file)) and job.matches(graph):
                if graph.loaded_at >= job.since:
                    return file, graph
                old.append((file, graph))
        return max(old, key=lambda found: found[1].loaded_at, default=None)

    def frozen(self) -> ModelGraph:
        graph = read_graph(self._shared.compiled)
        if not graph:
            raise ProjectError(
                f"graph_cache is frozen, but {self._shared.folder} holds no readable graph for "
                "these settings. Run `sqlmesh-dag-gen --compile` with the same project, gateway "
                "and config, and ship that folder with the project."
            )
        if not self._fits(graph):
            raise ProjectError(
                f'The graph was compiled for the catalog "{graph.catalog}", which is not the '
                "connection's, so its task ids would be wrong. Set parse_connection to a "
                "connection with the right catalog, and run `sqlmesh-dag-gen --compile` again."
            )
        return graph

    def _fits(self, graph: ModelGraph) -> bool:
        catalog = self._project.target and self._project.target[1]
        return not catalog or not graph.catalog or catalog.lower() == graph.catalog.lower()


def _seconds_to_spare() -> float:
    """Airflow times a DAG file's import with an alarm. Leave it a good part of what remains."""
    remaining, _ = signal.getitimer(signal.ITIMER_REAL)
    return remaining * 0.6 if remaining else math.inf


def _refresh(job: Rebuild, graph: ModelGraph) -> None:
    mark, now = job.store.last_refresh, time.time()
    began = mark.stat().st_mtime if mark.exists() else 0
    is_pending = began > graph.loaded_at
    if (is_pending and began > job.failed_since) or job.store.is_locked():
        return
    if is_pending:
        log.warning(
            "The last refresh of the graph of %s did not finish, so it is begun again. "
            "`sqlmesh-dag-gen --validate-only` shows why.",
            job.project.root,
        )
    # Anew, since it may be another user's.
    mark.unlink(missing_ok=True)
    mark.touch()
    os.utime(mark, (now, now))
    job.spawn()


def _rebuild(job: Rebuild, patience: float = math.inf) -> ModelGraph:
    deadline = time.monotonic() + patience
    child, reads = None, 0
    job.raise_if_failed()
    while time.monotonic() < deadline:
        # The lock is left alone while our subprocess lives, since that is waiting for it.
        if (child is None or child.poll() is not None) and not job.store.is_locked():
            if graph := job.outcome():
                return graph
            if child and 0 <= child.returncode - UNWRITTEN < len(WRITE_ERRORS):
                why = os.strerror(WRITE_ERRORS[child.returncode - UNWRITTEN])
                raise ProjectError(
                    f"The project's graph cannot be written to {job.store.folder}: {why}. Make "
                    "room on that disk, or set graph_cache_dir to a folder on another."
                )
            if child and (child.returncode or reads == _MAX_READS):
                how = how_it_ended(child.returncode)
                raise ProjectError(
                    f"The process that reads {job.project.root} {how}, and left no graph of the "
                    "files as they are. `sqlmesh info` in that folder shows whether the project "
                    "can be read."
                )
            child, reads = job.spawn(), reads + 1
        time.sleep(0.02)
    raise ProjectError(
        f"The SQLMesh project at {job.project.root} is still loading in the background, and a "
        "later parse will have it. If every parse starts with an empty disk (a pod per task), "
        "use graph_cache: frozen with `sqlmesh-dag-gen --compile`, or a shared graph_cache_dir."
    )


def project_key(
    project: Project, content: str, named_variables: Iterable[str], python: list[str]
) -> str:
    """The same wherever the project is copied to. `content` is the hash of its files."""
    home = sqlmesh_home()
    outside = (project.config_path, home / "config.yaml", home / "config.yml")
    environment = {**os.environ, **project.env_vars}
    names = {*named_variables, *project.env_vars}
    names.update(name for name in environment if name.upper().startswith("SQLMESH"))
    return digest(
        [
            content,
            [file and file_hash(str(file)) for file in outside],
            {name: environment.get(name) for name in names},
            project.gateway,
            project.config_overrides,
            project.target,
            project.working_directory and os.path.relpath(project.working_directory, project.root),
            # Another interpreter could only be asked by starting it.
            own_sqlmesh() if python in ([], [SAME]) else python,
            __version__,
        ]
    )


def own_sqlmesh() -> str | None:
    """The version that Airflow's interpreter has, if any."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version("sqlmesh")
    return None


#: By default Airflow parses a file every 30 seconds, so every second parse has state asked.
_MAX_AGE_SECONDS = 45
_OWN_CONFIG = (
    "\nWith resolve_connections: task and graph_source: deployed, the project's own config must "
    "reach state. Make it do so, use resolve_connections: parse, or ship what --compile reads "
    "with graph_cache: frozen."
)


class DeployedGraphCache(GraphCache):
    """`connected` gives the project with the tasks' connections. `has_task` looks for a task id."""

    def __init__(
        self,
        project: Project,
        config: DAGGeneratorConfig,
        connected: Callable[[], Project],
        has_task: Callable[[ModelGraph, str], bool],
    ) -> None:
        super().__init__(project, config.generation, config.execution)
        self._connected, self._has_task = connected, has_task
        self._may_look_up = config.sqlmesh.resolve_connections == "parse"

    def _content(self) -> str:
        return config_hash(self._project.paths)

    def _job(self, failed_since: float) -> Rebuild:
        job = super()._job(failed_since)
        return replace(
            job,
            # A forced refresh also ignores the cached graph, since a plan may just have ended.
            since=max(job.since, failed_since, time.time() - _MAX_AGE_SECONDS),
            connected=self._reaching_state,
            advice="" if self._may_look_up else _OWN_CONFIG,
        )

    def _reaching_state(self) -> Project:
        if not self._may_look_up:
            return replace(self._project, connection=None)
        try:
            return self._connected()
        except SQLMeshDagError as error:
            # As an error of reading, so that the last good graph stays.
            raise ProjectConfigError(str(error)) from None

    def _is_usable(self, old: ModelGraph) -> bool:
        """A worker with its own cache may get the task of a model that it has yet to see."""
        task_id = airflow_compat.task_being_parsed()
        return not task_id or self._has_task(old, task_id)
