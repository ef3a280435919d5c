"""The cache of a graph that comes from SQLMesh's state, which no file shows the changes of."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace

from sqlmesh_dag_generator import airflow_compat
from sqlmesh_dag_generator.cache.graphs import GraphCache
from sqlmesh_dag_generator.cache.rebuild import Rebuild
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.errors import ProjectConfigError, SQLMeshDagError
from sqlmesh_dag_generator.graph.files import config_hash
from sqlmesh_dag_generator.graph.model import ModelGraph
from sqlmesh_dag_generator.protocol.messages import Project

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
            # Who wants no earlier failure wants no earlier graph: a plan may just have ended.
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

    def _will_do(self, old: ModelGraph) -> bool:
        """A worker with its own cache may get the task of a model that it has yet to see."""
        task_id = airflow_compat.task_being_parsed()
        return not task_id or self._has_task(old, task_id)
