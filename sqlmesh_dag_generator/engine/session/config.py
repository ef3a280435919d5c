"""Reads a project's SQLMesh config, and lays the DAG's settings over it."""

from __future__ import annotations

from pathlib import Path

from dotenv import load_dotenv
from pydantic import ValidationError
from ruamel.yaml.error import MarkedYAMLError
from sqlmesh.core.config import Config
from sqlmesh.core.config.connection import ConnectionConfig, parse_connection_config
from sqlmesh.core.config.loader import load_config_from_paths, load_configs
from sqlmesh.utils.errors import ConfigError

from sqlmesh_dag_generator.common.formatting import did_you_mean
from sqlmesh_dag_generator.engine.internals.connections import pass_to_driver
from sqlmesh_dag_generator.errors import ProjectConfigError, ProjectError
from sqlmesh_dag_generator.protocol.messages import Connection, Project


def read_configs(project: Project) -> dict[Path, Config]:
    try:
        if project.config_path:
            load_dotenv(project.root / ".env", override=True)
            file = [Path(project.config_path)]
            configs = {
                Path(p): load_config_from_paths(Config, project_paths=file) for p in project.paths
            }
        else:
            configs = load_configs(None, Config, list(project.paths))
    except MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a password.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ProjectError(
            f"The SQLMesh config of {project.root} is not valid YAML at line {line}."
        ) from None
    return {path: _adjusted(config, project) for path, config in configs.items()}


def _adjusted(config: Config, project: Project) -> Config:
    if overrides := dict(project.config_overrides):
        if "variables" in overrides:
            overrides["variables"] = {**config.variables, **overrides["variables"]}
        try:
            config = config.update_with(overrides)
        except ValidationError as error:
            raise ProjectConfigError(f"config_overrides: {_without_values(error)}") from None

    if project.gateway and project.gateway.lower() not in config.gateways:
        known = [name for name in config.gateways if name]
        raise ProjectConfigError(
            f'The project has no gateway "{project.gateway}".'
            f"{did_you_mean(project.gateway, known)} "
            + (
                f"Its gateways: {', '.join(known)}."
                if known
                else "It names none; leave gateway unset."
            )
        )
    gateway = config.get_gateway(project.gateway)
    if project.connection:
        gateway.connection = _connection(project.connection, "warehouse")
    if project.state_connection:
        gateway.state_connection = _connection(project.state_connection, "state")
    return config


def _connection(values: Connection, purpose: str) -> ConnectionConfig:
    try:
        config = parse_connection_config(dict(values.settings))
    except (ValidationError, ConfigError) as error:
        name = f' "{values.name}"' if values.name else ""
        why = _without_values(error) if isinstance(error, ValidationError) else str(error)
        raise ProjectConfigError(
            f"The {purpose} connection{name} does not fit SQLMesh's {values.settings.get('type')} "
            f"settings: {why.rstrip('.')}. Correct it where it is defined."
        ) from None
    if values.driver:
        pass_to_driver(config, values.driver)
    return config


def _without_values(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
