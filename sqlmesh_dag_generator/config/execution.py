"""The `execution` section: where SQLMesh does its work, and on how many models at once."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal, Optional

from pydantic import BeforeValidator, Field, field_validator, model_validator

from sqlmesh_dag_generator.config.section import AnyCase, PathText, Section, as_list

#: As `python`: a subprocess of the interpreter that Airflow runs in.
SAME = "same"


class PodConfig(Section):
    image: Optional[str] = Field(
        None, description="The image, which holds SQLMesh, the slim package and the project."
    )
    project_path: Optional[PathText] = Field(
        None, description="The project's folder in the image, if it is not the same as here."
    )
    namespace: Optional[str] = Field(
        None, description="Unset, it is the template's, the connection's or the worker's own."
    )
    conn_id: str = Field("kubernetes_default", description="Airflow's connection to the cluster.")
    template_file: Optional[PathText] = Field(
        None, description="A pod in YAML, for resources, volumes, a service account and the like."
    )

    @field_validator("project_path")
    @classmethod
    def _is_absolute(cls, path: str) -> str:
        if not path.startswith("/"):
            raise ValueError("should be an absolute path, as the image has it")
        return path

    @model_validator(mode="after")
    def _has_an_image(self) -> PodConfig:
        if not (self.image or self.template_file):
            raise ValueError("needs an image, or a template_file that names one")
        return self


class ExecutionConfig(Section):
    python: Annotated[list[PathText], BeforeValidator(lambda words: as_list(words or []))] = Field(
        [],
        description="The interpreter that has SQLMesh: a path, the words that start one, or "
        "`same` for a subprocess of Airflow's own. Unset, SQLMesh runs inside the task.",
    )
    pod: Optional[PodConfig] = Field(
        None, description="Do the work in a Kubernetes pod. `python` then only reads the project."
    )
    mode: Annotated[Literal["per_model", "together"], AnyCase] = Field(
        "per_model",
        description="`together`: the task `sqlmesh_load` loads the models, and each model's own "
        "task reports.",
    )
    concurrency: Optional[int] = Field(
        None,
        ge=1,
        le=256,
        description="How many models the loader, a run task, recovery or a backfill loads at "
        "once. Unset, it is the connection's `concurrent_tasks`.",
    )
    deferrable: Optional[bool] = Field(
        None,
        description="With `together`, tasks wait and report in the triggerer. Unset, it is "
        "Airflow's `[operators] default_deferrable`.",
    )

    @model_validator(mode="after")
    def _has_something_to_defer(self) -> ExecutionConfig:
        if self.deferrable and self.mode != "together":
            raise ValueError("deferrable needs mode: together, since only then do tasks wait")
        return self

    @property
    def is_remote(self) -> bool:
        return bool(self.python or self.pod)

    @property
    def interpreter(self) -> list[str]:
        """`python`, as it is started from any folder. A bare name is a command on the PATH."""
        if not self.python or "/" not in self.python[0]:
            return self.python
        return [str(Path(self.python[0]).expanduser().absolute()), *self.python[1:]]
