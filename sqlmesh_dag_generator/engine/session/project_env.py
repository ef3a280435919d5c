"""Gives a project what it has in a terminal: its config, folder, variables and modules."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

from dotenv import load_dotenv
from pydantic import ValidationError
from ruamel.yaml.error import MarkedYAMLError
from sqlmesh.core.config import Config
from sqlmesh.core.config.connection import ConnectionConfig, parse_connection_config
from sqlmesh.core.config.loader import load_config_from_paths, load_configs
from sqlmesh.utils.errors import ConfigError

from sqlmesh_dag_generator.common.formatting import did_you_mean
from sqlmesh_dag_generator.common.masking import Secrets
from sqlmesh_dag_generator.engine.internals.connections import connect_on_first_use, pass_to_driver
from sqlmesh_dag_generator.engine.session.drivers import driver_options
from sqlmesh_dag_generator.errors import ProjectConfigError, ProjectError
from sqlmesh_dag_generator.protocol.messages import Connection, Project


def read_configs(project: Project, secrets: Secrets) -> dict[Path, Config]:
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
    return {path: _adjusted(config, project, secrets) for path, config in configs.items()}


def _adjusted(config: Config, project: Project, secrets: Secrets) -> Config:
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
        gateway.connection = _connection(project.connection, "warehouse", secrets)
    if project.state_connection:
        gateway.state_connection = _connection(project.state_connection, "state", secrets)
    for connection in (
        config.default_connection,
        *(g.connection for g in config.gateways.values()),
    ):
        if connection:
            connect_on_first_use(connection)
    return config


def _connection(values: Connection, purpose: str, secrets: Secrets) -> ConnectionConfig:
    try:
        config = parse_connection_config(dict(values.settings))
    except (ValidationError, ConfigError) as error:
        name = f' "{values.name}"' if values.name else ""
        why = _without_values(error) if isinstance(error, ValidationError) else str(error)
        raise ProjectConfigError(
            f"The {purpose} connection{name} does not fit SQLMesh's {values.settings.get('type')} "
            f"settings: {why.rstrip('.')}. Correct it where it is defined."
        ) from None

    def latest() -> Connection:
        secrets.add([values.settings, values.driver])
        return values

    def for_new_connection() -> tuple[ConnectionConfig, dict[str, Any]]:
        current = parse_connection_config(dict(values.settings))
        return current, driver_options(current, latest)

    if values.driver or values.expires:
        pass_to_driver(config, for_new_connection)
    return config


def _without_values(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())


@contextmanager
def inside(project: Project) -> Iterator[None]:
    """Projects lean on the working directory, and their .env sets variables."""
    folder, variables = Path.cwd(), dict(os.environ)
    os.chdir(project.working_directory or project.root)
    os.environ.update(project.env_vars)
    try:
        with _own_modules_first(project.paths):
            yield
    finally:
        os.chdir(folder)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update(variables)


class _ProjectFirst:
    """Finds these modules in the project, and what the project lacks of a package in its rival."""

    def __init__(self, roots: Sequence[str], rivals: dict[str, list[str]]) -> None:
        self._roots, self._rivals = roots, rivals

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._rivals:
            return None
        # Of several projects, SQLMesh has the one that it is reading on the path.
        roots = sorted(self._roots, key=lambda root: (*sys.path, root).index(root))
        spec = PathFinder.find_spec(name, roots)
        if spec and spec.submodule_search_locations is not None:
            own = [f"{root}/{name}" for root in roots]
            spec.submodule_search_locations = [*own, *self._rivals[name]]
        return spec


@contextmanager
def _own_modules_first(roots: Sequence[str]) -> Iterator[None]:
    """The DAGs folder, or another project, may have a `utils` too, and have imported it."""
    rivals = {name: places for name in _names_in(roots) if (places := _elsewhere(name, roots))}

    def take_out() -> dict[str, Any]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in rivals]
        return {name: sys.modules.pop(name) for name in names}

    finder, theirs = _ProjectFirst(roots, rivals), take_out()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        take_out()
        sys.modules.update(theirs)


def _names_in(roots: Sequence[str]) -> set[str]:
    entries = (entry for root in roots for entry in Path(root).iterdir())
    return {e.stem for e in entries if e.stem.isidentifier() and (e.suffix == ".py" or e.is_dir())}


def _elsewhere(name: str, roots: Sequence[str]) -> list[str]:
    """Where a module of this name would come from instead. Libraries are left as they are."""
    spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
    if not spec or not (spec.has_location or spec.submodule_search_locations):
        return []
    places = [*(spec.submodule_search_locations or [str(spec.origin)])]
    own = {Path(root).resolve() for root in roots}
    others = [place for place in places if Path(place).parent.resolve() not in own]
    if not others or any(map(is_library, others)):
        return []
    has_code = any((r / f"{name}.py").exists() or any((r / name).rglob("*.py")) for r in own)
    return others if has_code else []


_HOMES = tuple(
    os.path.realpath(folder) + os.sep
    for folder in (sysconfig.get_path("stdlib"), Path(__file__).parent.parent)
)


def is_library(path: str) -> bool:
    real = os.path.realpath(path) + os.sep
    zipped = f"/python{sysconfig.get_config_var('py_version_nodot')}.zip/"
    installed = ("/site-packages/", "/dist-packages/", ".egg-info/", ".dist-info/", zipped)
    return real.startswith(_HOMES) or any(part in real for part in installed)
