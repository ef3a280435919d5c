"""The `sqlmesh` section: which project, and how to reach its warehouse and state."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Optional, Union

from pydantic import AfterValidator, Field, WithJsonSchema, field_validator

from sqlmesh_dag_generator.config.section import AnyCase, PathText, Section, is_template

log = logging.getLogger(__name__)


def is_prod(environment: str) -> bool:
    return environment.strip().lower() in ("", "prod")


def _connection(source: Any) -> Any:
    known = isinstance(source, (str, Mapping)) or callable(source) or hasattr(source, "conn_type")
    if not known:
        raise ValueError(
            "should be an Airflow connection id or object, a dict, or a function that returns one"
        )
    return source


Connection = Annotated[
    Any, AfterValidator(_connection), WithJsonSchema({"type": ["string", "object"]})
]


class SQLMeshConfig(Section):
    project_path: Union[PathText, list[PathText]] = Field(
        description="The SQLMesh or dbt project's folder; a list for SQLMesh's multi-repo mode."
    )
    gateway: Optional[str] = Field(None, description="The gateway; the project's default if unset.")
    environment: str = Field(
        "",
        description="The SQLMesh environment; `prod` if empty. It may be an Airflow template.",
    )
    config_path: Optional[PathText] = Field(
        None, description="A SQLMesh config file (YAML or Python) to use in place of the project's."
    )
    working_directory: Optional[PathText] = Field(
        None, description="Where the project is read and run from; its own folder if unset."
    )
    config_overrides: dict[str, Any] = Field(
        {}, description="SQLMesh settings laid over the project's config.", repr=False
    )
    connection_config: Optional[Connection] = Field(
        None, description="Replaces the gateway's warehouse connection.", repr=False
    )
    state_connection_config: Optional[Connection] = Field(
        None, description="Replaces the gateway's state connection.", repr=False
    )
    resolve_connections: Annotated[Literal["parse", "task"], AnyCase] = Field(
        "parse", description="`task`: never look a connection up while the DAG file is parsed."
    )
    parse_connection: Optional[Connection] = Field(
        None,
        description="Stands in for the warehouse connection while the project is only read.",
        repr=False,
    )
    credential_resolver: Optional[str] = Field(
        None, description="The name of the resolver that reads the connections."
    )

    @field_validator("project_path", mode="before")
    @classmethod
    def _some_path(cls, paths: Any) -> Any:
        if not paths or isinstance(paths, (bool, Mapping)):
            raise ValueError("should be the project's folder, or a list of folders")
        return paths

    @field_validator("environment")
    @classmethod
    def _warn_outside_prod(cls, environment: str) -> str:
        if not is_prod(environment) and not is_template(environment):
            log.warning(
                'environment is "%s", a virtual environment that shares tables with prod. '
                "To keep dev apart from prod, leave it empty and choose a gateway.",
                environment,
            )
        return environment

    @property
    def paths(self) -> list[str]:
        return [self.project_path] if isinstance(self.project_path, str) else self.project_path
