"""A config's project, graph and selection, each read once and only if needed."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any

from sqlmesh_dag_generator.blueprint.ids import TaskIds
from sqlmesh_dag_generator.blueprint.inventory import Inventory
from sqlmesh_dag_generator.cache.graphs import DeployedGraphCache, GraphCache
from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.config import DAGGeneratorConfig
from sqlmesh_dag_generator.config.section import is_template
from sqlmesh_dag_generator.connections.mapping import Resolved
from sqlmesh_dag_generator.connections.resolvers import for_work, look_up, needs_airflow
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.graph.files import absolute, warn_of_other_gateway
from sqlmesh_dag_generator.graph.model import Model, ModelGraph
from sqlmesh_dag_generator.protocol.messages import Connection, Project
from sqlmesh_dag_generator.protocol.requests import Definitions

log = logging.getLogger(__name__)


def project_of(
    config: DAGGeneratorConfig,
    connection: Resolved | None = None,
    state_connection: Resolved | None = None,
) -> Project:
    def plain(found: Resolved | None) -> Connection | None:
        return Connection(dict(found), found.name, found.driver, found.expires) if found else None

    settings = config.sqlmesh
    return Project(
        paths=tuple(absolute(path) for path in settings.paths),
        gateway=settings.gateway,
        environment=settings.environment or "prod",
        config_path=settings.config_path and absolute(settings.config_path),
        working_directory=settings.working_directory and absolute(settings.working_directory),
        config_overrides=settings.config_overrides,
        env_vars=config.airflow.env_vars,
        connection=plain(connection),
        state_connection=plain(state_connection),
    )


def _has_task(graph: ModelGraph, task_id: str) -> bool:
    return TaskIds(graph.lineage).may_have(task_id)


_STRICT = ContextVar("strict", default=False)


@contextmanager
def strict_parsing() -> Iterator[None]:
    """For a test of DAG files. A project that is broken fails their import, whatever is cached."""
    token = _STRICT.set(True)
    try:
        yield
    finally:
        _STRICT.reset(token)


def is_parsing_strictly() -> bool:
    return _STRICT.get()


class Workspace:
    """`exact` waits for the files as they are, where a parse would make do with an older graph."""

    def __init__(
        self, config: DAGGeneratorConfig, exact: bool = False, may_ask_airflow: bool = True
    ) -> None:
        self.config = config
        self._exact = exact or is_parsing_strictly()
        # A graph from state needs the real connections.
        self._may_ask_airflow = may_ask_airflow or config.generation.follows_state
        #: The DAGs that were given tasks of its models, by id.
        self.dags: dict[str, Any] = {}
        #: The ids of the DAGs that were given its `restate` and its `backfill` task.
        self.forms: dict[str, str] = {}

    def __deepcopy__(self, memo: Any) -> Workspace:
        # Airflow copies DAGs, and a thousand tasks share this.
        return self

    @cached_property
    def cache(self) -> GraphCache:
        project = project_of(self.config, self._reading_connection())
        if self.config.generation.follows_state:
            return DeployedGraphCache(project, self.config, self._connected, _has_task)
        return GraphCache(project, self.config.generation, self.config.execution)

    @cached_property
    def graph(self) -> ModelGraph:
        graph = self.cache.current() if self._exact else self.cache.for_parse()
        warn_of_other_gateway(project_of(self.config), graph.gateway)
        return graph

    @property
    def graph_if_read(self) -> ModelGraph | None:
        return vars(self).get("graph")

    def name_of(self, name: str) -> str:
        """A quoted name as people write it. This alone never reads the graph."""
        model = self.graph_if_read and self.graph_if_read.lineage.nodes.get(name)
        return model.display_name if model else unquoted(name)

    @cached_property
    def inventory(self) -> Inventory:
        return Inventory(self.graph.lineage, self.config)

    @cached_property
    def models(self) -> dict[str, Model]:
        """The selection, parents first."""
        return self.inventory.selection(self.config.generation)

    @property
    def definitions(self) -> Definitions:
        return {name: (m.data_hash, m.metadata_hash) for name, m in self.graph.models.items()}

    def project_for_work(
        self, environment: str | None = None, variables: Mapping[str, str] | None = None
    ) -> Project:
        """With the connections that tasks use. Airflow wants this called on the main thread.

        A task gives its `environment` and `variables`, which Airflow has rendered for it.
        """
        settings = self.config
        if environment is None and is_template(settings.sqlmesh.environment):
            raise ConfigError(
                "environment is an Airflow template, which only a task can render. Give the "
                "environment's name here, as with --environment."
            )
        if variables is None and settings.airflow.task_env_vars:
            log.warning("task_env_vars are not set here, since only a task can render them.")
        project = self._connected()
        return replace(
            project,
            environment=environment or project.environment,
            env_vars={**project.env_vars, **(variables or {})},
            # Names were taken from the graph only if it has been read.
            catalog=self.graph_if_read.catalog if self.graph_if_read else None,
        )

    def _connected(self) -> Project:
        connections = (c and for_work(c) for c in (self._connection, self._state_connection))
        return project_of(self.config, *connections)

    @cached_property
    def _connection(self) -> Resolved | None:
        return self._resolve(self.config.sqlmesh.connection_config, "connection")

    @cached_property
    def _state_connection(self) -> Resolved | None:
        return self._resolve(self.config.sqlmesh.state_connection_config, "state connection")

    def _reading_connection(self) -> Resolved | None:
        settings = self.config.sqlmesh
        if settings.parse_connection is None and settings.resolve_connections == "task":
            return None
        stand_in = settings.parse_connection
        if not self._may_ask_airflow and needs_airflow(
            stand_in or settings.connection_config, settings.credential_resolver
        ):
            log.warning(
                "The command line does not look up Airflow's connections to read a project, so it "
                "uses the project's own. If that has another database, so have the task ids: set "
                "parse_connection to a dict."
            )
            return None
        if isinstance(stand_in, dict):
            return Resolved(stand_in)
        found = self._resolve(stand_in, "parse_connection") if stand_in else self._connection
        # Only the settings, since it travels to another process.
        return found and Resolved(found, found.name)

    def _resolve(self, source: Any, what: str) -> Resolved | None:
        if source is None:
            return None
        settings = look_up(source, self.config.sqlmesh.credential_resolver)
        if "type" not in settings:
            raise ConfigError(f'The {what} has no type. Add one, such as "type": "postgres".')
        return settings
