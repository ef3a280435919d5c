"""The tasks that can work in an environment of their own, such as a pull request's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from sqlmesh_dag_generator.airflow.operators.base import SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.config.section import is_template
from sqlmesh_dag_generator.config.sqlmesh import is_prod
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.protocol.requests import ExpireEnvironment
from sqlmesh_dag_generator.protocol.results import Result


class InEnvironment(SQLMeshOperator):
    """Takes `environment`, which replaces the generator's."""

    template_fields: Sequence[str] = (*SQLMeshOperator.template_fields, "environment")

    def __init__(self, **kwargs: Any) -> None:
        # Not in the signature, where Airflow would fill it from default_args meant for others.
        environment = kwargs.pop("environment", None)
        super().__init__(**kwargs)
        if environment is not None and not (isinstance(environment, str) and environment.strip()):
            raise ConfigError(f"{self.task_id}: environment should be an environment's name.")
        self.environment = self._written_environment = environment

    @property
    def is_dev(self) -> bool:
        """Whether it was given a virtual environment."""
        return not is_prod(self._written_environment or "")

    def _environment(self) -> str:
        written = self._written_environment
        if not written:
            return super()._environment()
        name = str(self.environment).strip()
        if is_template(written) and (is_prod(name) or name == "None"):
            raise ConfigError(
                f'Nothing was done: environment is "{written}", which renders as '
                f"{'prod' if name.lower() == 'prod' else 'nothing'} in this run. A template may "
                "name a virtual environment only; check the run's conf."
            )
        return name


class SQLMeshInvalidateOperator(InEnvironment):
    """Expires a virtual environment, which the next janitor then removes.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param environment: The environment to expire, which is never prod. It is a template field.
    """

    command = "invalidate"

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._refuse_prod(self.environment or self.sqlmesh_environment)

    def work(self, attempt: TaskAttempt) -> Result:
        self._refuse_prod(self._environment())
        return attempt.perform(ExpireEnvironment())

    def _refuse_prod(self, name: str) -> None:
        if is_prod(name):
            raise ConfigError(
                f"{self.task_id} never expires prod. Give it the environment to expire, such as "
                'environment="pr_{{ params.pr }}".'
            )
