"""All sections together, and the ways in and out: keywords, dicts and files."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Union

import yaml
from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from sqlmesh_dag_generator.common.formatting import did_you_mean
from sqlmesh_dag_generator.config import legacy
from sqlmesh_dag_generator.config.airflow import AirflowConfig, DAGGroupConfig, RecoveryConfig
from sqlmesh_dag_generator.config.execution import ExecutionConfig
from sqlmesh_dag_generator.config.generation import GenerationConfig
from sqlmesh_dag_generator.config.observer import ObserverConfig
from sqlmesh_dag_generator.config.section import Section, as_list, is_template
from sqlmesh_dag_generator.config.sqlmesh import SQLMeshConfig
from sqlmesh_dag_generator.config.yaml_file import read_yaml
from sqlmesh_dag_generator.errors import ConfigError

_SECTIONS: dict[str, type[Section]] = {
    "sqlmesh": SQLMeshConfig,
    "airflow": AirflowConfig,
    "generation": GenerationConfig,
}

#: Where each flat keyword lives in the sections.
KEYWORDS: dict[str, tuple[str, ...]] = {
    **{
        key: (name, key)
        for name, section in _SECTIONS.items()
        for key in (*section.model_fields, *legacy.KEYS[name])
    },
    **{f"recovery_{key}": ("airflow", "recovery", key) for key in RecoveryConfig.model_fields},
    **{key: (key,) for key in ("selectors", "dag_groups", "observer", "execution")},
    "schedule": ("airflow", "schedule_interval"),
}


class DAGGeneratorConfig(Section):
    sqlmesh: SQLMeshConfig
    airflow: AirflowConfig = Field(default_factory=AirflowConfig)
    generation: GenerationConfig = Field(default_factory=GenerationConfig)
    selectors: Union[dict[str, Any], list[Any]] = Field(
        {}, description="Named selectors: a mapping by name, or dbt's list form."
    )
    dag_groups: Annotated[list[DAGGroupConfig], BeforeValidator(as_list)] = Field(
        [], description="The DAGs that `build_dag_groups` splits the project into."
    )
    observer: ObserverConfig = Field(default_factory=ObserverConfig)
    execution: ExecutionConfig = Field(default_factory=ExecutionConfig)

    _file: Union[Path, None] = PrivateAttr(None)

    @model_validator(mode="after")
    def _take_older_execution(self) -> DAGGeneratorConfig:
        if older := self.generation.older_execution():
            given = {key: value for key, value in self.execution if key not in ("python", "pod")}
            translated = ExecutionConfig.checked({**given, **older})
            if self.execution.is_remote and self.execution != translated:
                raise ValueError("operator_type and execution are one setting; keep execution")
            self.__dict__["execution"] = translated
        return self

    @model_validator(mode="after")
    def _check_groups(self) -> DAGGeneratorConfig:
        seen = set()
        for group in self.dag_groups:
            if group.dag_id in seen:
                raise ValueError(f'dag_groups: two groups have the dag_id "{group.dag_id}"')
            seen.add(group.dag_id)
            where = f"dag_groups.{group.dag_id}.generation_overrides: "
            own = GenerationConfig.checked(group.generation_overrides, where)
            if own.older_execution():
                raise ValueError(f"{where}in place of operator_type, give the group `execution`")
            if "graph_source" in own.model_fields_set:
                raise ValueError(f"{where}all groups share one graph_source; set it in generation")
        return self

    @model_validator(mode="after")
    def _check_graph_source(self) -> DAGGeneratorConfig:
        if self.generation.follows_state and is_template(self.sqlmesh.environment):
            raise ValueError(
                "with graph_source: deployed, the environment is read before any run could "
                "render it; give its name"
            )
        return self

    @classmethod
    def suggest(cls, key: str) -> str:
        if key in KEYWORDS:
            return f" It belongs under {KEYWORDS[key][0]}."
        return super().suggest(key)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> DAGGeneratorConfig:
        return cls.checked(data)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> DAGGeneratorConfig:
        """Reads a YAML file. Relative paths in it start at the file's folder."""
        file = Path(path)
        data = read_yaml(file)
        if not data:
            raise ConfigError(f"{file}: empty; it needs at least sqlmesh.project_path")
        config = cls.checked(data, f"{file}: ")
        folder = file.absolute().parent
        config.move_paths(lambda given: os.path.normpath(folder / Path(given).expanduser()))
        config._file = file
        return config

    @classmethod
    def from_settings(
        cls, settings: Mapping[str, Any], base: DAGGeneratorConfig | None = None
    ) -> DAGGeneratorConfig:
        """The config that flat keywords describe, laid over `base`."""
        if base and not settings:
            return base
        data = base.to_dict(defaults=False) if base else {}
        for key, value in settings.items():
            if key not in KEYWORDS:
                raise ConfigError(f'Unknown setting "{key}".{did_you_mean(key, KEYWORDS)}')
            *sections, name = KEYWORDS[key]
            place = data
            for section in sections:
                if isinstance(place.get(section), Section):
                    place[section] = _plain(place[section], defaults=False)
                place = place.setdefault(section, {})
            place[name] = value
        if "project_path" not in data.get("sqlmesh", {}):
            raise ConfigError("No project given: pass the project's path, or a config that has it.")
        config = cls.checked(data)
        config._file = base._file if base else None
        return config

    @property
    def file(self) -> Path | None:
        """The YAML file that this config started from."""
        return self._file

    def to_dict(self, defaults: bool = True) -> dict[str, Any]:
        """The settings as `from_dict` takes them; without `defaults`, only what differs."""
        return _plain(self, defaults)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a YAML file that `from_file` reads back with the same meaning."""
        file = Path(path)
        saved = self.from_dict(self.to_dict())
        saved.move_paths(
            lambda given: (
                given if Path(given).is_absolute() else os.path.relpath(given, file.parent)
            )
        )
        try:
            text = yaml.dump(saved.to_dict(), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
        except yaml.representer.RepresenterError:
            raise ConfigError(
                "This config holds a function or an object, which YAML cannot store. "
                "Use connection ids, import paths and cron strings."
            ) from None
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")

    def group(self, dag_id: str) -> DAGGroupConfig:
        groups = {group.dag_id: group for group in self.dag_groups}
        if dag_id not in groups:
            raise ConfigError(f'No DAG group "{dag_id}".{did_you_mean(dag_id, groups)}')
        return groups[dag_id]

    def move_paths(self, move: Callable[[str], str]) -> None:
        """Replaces every path in the settings by what `move` makes of it."""
        groups = (group.execution for group in self.dag_groups if group.execution)
        executions = [self.execution, *groups]
        for execution in executions:
            # A bare name is a command on the PATH.
            if execution.python and "/" in execution.python[0]:
                first = move(execution.python[0])
                execution.python[0] = first if "/" in first else f"./{first}"
        places: list[tuple[Section, str]] = [
            *((each.pod, "template_file") for each in executions if each.pod),
            (self.sqlmesh, "working_directory"),
            (self.sqlmesh, "project_path"),
            (self.sqlmesh, "config_path"),
            (self.generation, "state"),
            (self.generation, "graph_cache_dir"),
            (self.generation, "output_dir"),
            *((sink, "path") for sink in self.observer.sinks),
        ]
        for section, key in places:
            if value := getattr(section, key):
                moved = move(value) if isinstance(value, str) else [move(path) for path in value]
                # Past validation, which would repeat the section's warnings.
                section.__dict__[key] = moved


def _plain(value: Any, defaults: bool) -> Any:
    """Sections as dicts. Unlike pydantic's dump, it leaves connections and timetables alone."""
    if isinstance(value, Section):
        fields = type(value).model_fields
        return {
            key: _plain(item, defaults)
            for key, item in value
            if defaults
            or key not in fields
            or item != fields[key].get_default(call_default_factory=True)
        }
    if type(value) is dict:
        return {key: _plain(item, defaults) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, defaults) for item in value]
    return value


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_multi_representer(dict, lambda dumper, mapping: dumper.represent_dict(mapping))
_Dumper.add_representer(timedelta, lambda dumper, span: dumper.represent_data(span.total_seconds()))
