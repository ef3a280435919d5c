"""A SQLMesh context for one task, opened in the project's folder."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from sqlmesh.core import constants
from sqlmesh.core.config.connection import ConnectionConfig
from sqlmesh.core.console import get_console, set_console
from sqlmesh.core.context import Context
from sqlmesh.core.snapshot import SnapshotEvaluator
from sqlmesh.utils import CorrelationId, JobType
from sqlmesh.utils.errors import SQLMeshError

from sqlmesh_dag_generator.common.gc_tuning import gc_paused
from sqlmesh_dag_generator.common.masking import Secrets
from sqlmesh_dag_generator.engine.internals.connections import (
    close_duckdb_adapters,
    connect_by_thread,
    ping_before_use,
)
from sqlmesh_dag_generator.engine.internals.context import WholeNameSelector, open_state
from sqlmesh_dag_generator.engine.observe.console import TaskConsole, console_for
from sqlmesh_dag_generator.engine.observe.recorder import Recorder
from sqlmesh_dag_generator.engine.observe.scope import observer_scope
from sqlmesh_dag_generator.engine.records import Records
from sqlmesh_dag_generator.engine.session.locks import Locks, duckdb_files
from sqlmesh_dag_generator.engine.session.opened_files import ModelCache
from sqlmesh_dag_generator.engine.session.project_env import inside, read_configs
from sqlmesh_dag_generator.engine.session.stop import Stop
from sqlmesh_dag_generator.errors import ProjectError, RunError
from sqlmesh_dag_generator.graph.files import (
    LOCKING_STORES,
    digest,
    private_folder,
    require_files,
    warn_of_other_gateway,
    writable,
)
from sqlmesh_dag_generator.protocol.messages import (
    Connected,
    Project,
    StateSource,
    Warned,
    WarningKind,
)

#: The servers' messages for errors that no retry can fix. Any other may be an outage.
_REFUSED = re.compile(
    "password authentication failed|no password supplied|access denied for user"
    "|login failed for user|incorrect username or password|unknown database"
    '|(database|role) "[^"]*" does not exist',
    re.I,
)
_ONE_AT_A_TIME = (
    "DuckDB lets one program open the file at a time. Close the other program or, if it is a task "
    "of yours, put that task before the first SQLMesh task of the DAG."
)
_ADDRESS = (
    *("host", "port", "account", "server_hostname", "instance_connection_string"),
    *("cluster_identifier", "region", "region_name", "database"),
)


class Session:
    """The project's files are loaded only on `load`. Deployed models run without them."""

    context: Context
    console: TaskConsole
    locks: Locks
    #: How many batches may run at once, as the connection has it.
    concurrent_tasks: int

    def __init__(
        self,
        project: Project,
        recorder: Recorder,
        stop: Stop,
        secrets: Secrets,
        many_threads: bool = False,
    ) -> None:
        """`many_threads` gives each thread its own connection, whatever the config says."""
        self._many_threads = many_threads
        self.project = project
        self.recorder = recorder
        self.stop = stop
        self.secrets = secrets
        self._exit = ExitStack()

    def __enter__(self) -> Session:
        require_files(self.project)
        with gc_paused(), ExitStack() as stack:
            stack.enter_context(inside(self.project))
            stack.callback(set_console, get_console())
            self.secrets.add(self.project.credentials)
            configs = read_configs(self.project, self.secrets)
            for path, config in configs.items():
                self.secrets.add([gateway.dict() for gateway in config.gateways.values()])
                self.secrets.add(config.default_connection and config.default_connection.dict())
                if not writable(path / (config.cache_dir or constants.CACHE)):
                    config.cache_dir = str(private_folder(self.project.paths) / "sqlmesh")

            first = next(iter(configs.values()))
            self.concurrent_tasks = first.get_connection(self.project.gateway).concurrent_tasks
            if self._many_threads or self.concurrent_tasks > 1:
                connect_by_thread(configs.values())

            #: The console that the project's config, or the process, had set.
            self.users_console = get_console()
            self.console = self.new_console()
            set_console(self.console)
            self.context = Context(
                config=configs, gateway=self.project.gateway, load=False, selector=WholeNameSelector
            )
            warn_of_other_gateway(self.project, self.context.selected_gateway)
            namespace = self.context.config.get_state_schema(self.project.gateway) or ""
            self.locks = Locks(self.state_connection, namespace, self.stop)
            stack.callback(self.locks.close)
            stack.callback(self._close_connections)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exit.close()

    def new_console(self) -> TaskConsole:
        return console_for(self.recorder, self.secrets.hide)

    def warn(self, kind: WarningKind, model: str | None, text: str) -> None:
        self.recorder.send(Warned(kind, model, self.secrets.hide(text)))

    @property
    def environment(self) -> str:
        return re.sub(r"\W", "_", self.project.environment).lower()

    @property
    def state_connection(self) -> ConnectionConfig:
        config, gateway = self.context.config, self.project.gateway
        return config.get_state_connection(gateway) or self.context.connection_config

    @property
    def is_state_in_memory(self) -> bool:
        return self.state_connection.type_ == "duckdb" and not duckdb_files(self.state_connection)

    def lock_duckdb_files(self, gateways: Iterable[str | None] = ()) -> None:
        """Locks the DuckDB files of the connections in use, before anything opens them."""
        others = [
            self.context.config.get_connection(name) for name in sorted(filter(None, gateways))
        ]
        self.locks.lock_files([self.context.connection_config, self.state_connection, *others])

    @cached_property
    def state(self) -> Any:
        """The state store, or None if no plan has set it up. Reading this creates nothing."""
        store, files = self.state_connection, duckdb_files(self.state_connection)
        schema = self.context.config.get_state_schema(self.project.gateway)
        address = [
            _address(store),
            getattr(store, "project", None),
            sorted(map(str, files)),
            schema,
        ]
        self.recorder.send(StateSource(digest([address, self.environment])[:16], self.environment))
        if not all(path.exists() for path in files):
            return None
        self.lock_duckdb_files()
        state = open_state(self.context)
        self._exit.callback(state.close)
        self._reach(state.engine_adapter, self.state_connection, "state store")
        # While a long query runs this connection is idle, and the server may end it.
        if store.type_ in LOCKING_STORES:
            ping_before_use(state.engine_adapter)
        with suppress(SQLMeshError):
            state.get_versions()
            return state
        # On most engines, SQLMesh takes a lost connection for a table that does not exist.
        has_table = state.engine_adapter.get_data_object(state.version_state.versions_table)
        if not (has_table and state.get_versions(validate=False).schema_version):
            return None
        try:
            state.get_versions()
        except SQLMeshError as error:
            raise ProjectError(
                f"The state store does not fit the installed SQLMesh. {error} Every machine that "
                "uses this state needs the same version; `sqlmesh migrate` upgrades the state."
            ) from None
        return state

    @cached_property
    def records(self) -> Records:
        """Our table in the state store, which must have been set up."""
        return Records(self.state.engine_adapter, self.state.schema, self.environment)

    @cached_property
    def table_records(self) -> Records:
        """Its rows about the models' tables, which all environments share."""
        return Records(self.state.engine_adapter, self.state.schema, "")

    @cached_property
    def evaluator(self) -> SnapshotEvaluator:
        """What runs SQL in the warehouse, once that is known to be the right one and reachable."""
        self.lock_duckdb_files()
        connection = self.context.connection_config
        self._reach(self.context.engine_adapter, connection, "warehouse")
        warehouses = {}
        for gateway, adapter in self.context.engine_adapters.items():
            own = self.gateways[gateway]
            self.stop.guard(adapter, own.create_engine_adapter, before_commit=self.locks.confirm)
            warehouses[gateway] = {"type": own.type_, **_address(own)}
        self.recorder.send(Connected(warehouses))
        # As `sqlmesh run` marks its queries, so that the warehouse's history leads to this task.
        run = CorrelationId(JobType.RUN, self.recorder.invocation_id)
        return self.context.snapshot_evaluator.set_correlation_id(run)

    @cached_property
    def gateways(self) -> dict[str, ConnectionConfig]:
        """Each gateway's warehouse connection."""
        found = {self.context.selected_gateway: self.context.connection_config}
        for config in self.context.configs.values():
            for name in config.gateways.keys() - found.keys():
                found[name] = config.get_connection(name)
        return found

    def require_catalog(self) -> None:
        built_for, found = self.project.catalog, self.context.default_catalog
        if built_for and built_for.lower() != (found or "").lower():
            raise ProjectError(
                f'The DAG was built for the catalog "{built_for}", and the connection leads to '
                f'"{found}", so its tasks name the wrong tables. Give parse_connection (or the '
                "project's own connection) the same database as the connection that tasks use."
            )

    @property
    def model_cache(self) -> ModelCache:
        return ModelCache(self.context, self.project.paths[0])

    def load(self) -> Context:
        """Loads the files, for work that needs them. It connects as a plan would."""
        self.lock_duckdb_files()
        # Either raises an error that is clearer than SQLMesh's would be.
        _ = self.state, self.evaluator
        self.model_cache.read_project()
        self.lock_duckdb_files(
            model.gateway for model in self.context.models.values() if not model.kind.is_external
        )
        return self.context

    def _reach(self, adapter: Any, connection: ConnectionConfig, what: str) -> None:
        try:
            if adapter.dialect == "trino":
                # Its history shows a query whose result is not read as one that failed.
                with observer_scope(None):
                    adapter.fetchall("SELECT 1")
            else:
                adapter.ping()
        except Exception as error:
            where = ":".join(str(part) for part in _address(connection).values())
            is_warehouse = connection is self.context.connection_config
            given = self.project.connection if is_warehouse else self.project.state_connection
            if given and given.name:
                where += f', the connection "{given.name}"'
            problem = (
                f"Cannot connect to the {what} ({connection.type_} {where}): {str(error).strip()}"
            )
            if _REFUSED.search(str(error)):
                raise ProjectError(f"{problem}\nCorrect the connection's settings.") from None
            fix = "Check that it is up, and that workers can reach it."
            if "Could not set lock on file" in str(error):
                fix = _ONE_AT_A_TIME
            raise RunError(f"{problem}\n{fix}") from None

    def _close_connections(self) -> None:
        self.context.close()
        close_duckdb_adapters()
        for adapter in vars(self.context).get("engine_adapters", {}).values():
            adapter.close()


def _address(connection: ConnectionConfig) -> dict[str, Any]:
    return {key: value for key in _ADDRESS if (value := getattr(connection, key, None))}
