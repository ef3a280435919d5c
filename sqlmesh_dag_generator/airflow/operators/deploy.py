"""The tasks of a deploy: unit tests, lint, plan and apply, and expiring an environment."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import InEnvironment, SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.operators.deploying import DESTRUCTIVE_FORM, DeployingOperator
from sqlmesh_dag_generator.airflow.run.conf import (
    Conf,
    Field,
    is_narrowed,
    require_rendered,
    switch,
)
from sqlmesh_dag_generator.airflow.run.new_input import RunInput
from sqlmesh_dag_generator.airflow.run.pipeline import SQLMeshTask, our_tasks
from sqlmesh_dag_generator.airflow.run.task_graph import TaskGraph
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.config.section import as_list
from sqlmesh_dag_generator.config.sqlmesh import is_prod
from sqlmesh_dag_generator.errors import ConfigError, PermanentError, SQLMeshDagError
from sqlmesh_dag_generator.protocol.requests import (
    ChangeKind,
    Deploy,
    ExpireEnvironment,
    Lint,
    RunTests,
)
from sqlmesh_dag_generator.protocol.results import PlanResult, Reason, Result

DIGEST_FORM = {
    "digest": Field("string", "The digest that a preview gave. Any other plan is then refused.")
}


def digest_in(conf: Conf) -> str | None:
    """A param of the user's that has this name keeps its own meaning."""
    typed = None if conf.is_users("digest") else conf.get("digest", None)
    if typed is not None and not re.fullmatch(r"[0-9a-f]{16}", str(typed).strip().lower()):
        raise ConfigError(
            "digest should be the 16 characters that the preview's log gives, in quotes, not "
            f"{str(typed)[:40]!r}."
        )
    return typed and str(typed).strip().lower()


def _loads_models(task: Any) -> bool:
    return isinstance(task, SQLMeshTask) and task.command in ("run", "run_all")


class SQLMeshPlanOperator(InEnvironment, DeployingOperator):
    """Plans the project, or the changes of a selection, and applies the plan. It never prompts.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param plan_only: Logs the plan, and deploys nothing.
    :param skip_backfill: Deploys nothing if the plan needs a backfill.
    :param select: Deploys only the changes of these models. It is a template field.
    :param environment: A virtual environment to deploy to instead. It is a template field.
    """

    command = "plan"
    template_fields: Sequence[str] = (*InEnvironment.template_fields, "select")
    ui_color = DeployingOperator.ui_color

    def __init__(
        self,
        *,
        plan_only: bool | None = None,
        skip_backfill: bool | None = None,
        select: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.select = select
        self._has_selection = bool(select)
        settings = self.pipeline.config.generation
        self.plan_only = settings.plan_only if plan_only is None else plan_only
        self.skip_backfill = settings.skip_backfill if skip_backfill is None else skip_backfill

    def form(self) -> Mapping[str, Field]:
        in_run = bool(self.pipeline.plan_task)
        rest = " The models still load, as they are deployed." if in_run else ""
        also = "look older than what is deployed, restore what was rolled back, or " * in_run
        return {
            "plan_only": switch(self.plan_only, f"Log the plan, and deploy nothing.{rest}"),
            "skip_backfill": switch(
                self.skip_backfill, f"Deploy nothing if the plan needs a backfill.{rest}"
            ),
            "forward_only": switch(False, "Keep the existing data of changed models."),
            "force_deploy": switch(
                False, f"Deploy the files even if they {also}read upstream data that is not ready."
            ),
            **DESTRUCTIVE_FORM,
            **({} if in_run else DIGEST_FORM),
        }

    def work(self, attempt: TaskAttempt) -> Result:
        conf = Conf(attempt.context)
        if is_narrowed(attempt.context):
            return self._not_in_a_narrowed_run(attempt, conf)
        return self.deploy(attempt, self.request(attempt.context, digest_in(conf)))

    def deploy(self, attempt: TaskAttempt, request: Deploy) -> PlanResult:
        try:
            result = attempt.perform(request)
        except SQLMeshDagError as error:
            if request.in_run:
                self._alert_owners(attempt, str(error))
            raise
        # Where models follow, they may be what ends the hold, and they must not wait for it.
        below = self.get_flat_relatives(upstream=False)
        if result.why_held and not (request.in_run or any(map(_loads_models, below))):
            raise PermanentError(result.summary)
        return self.announced(attempt, result)

    def request(self, context: Context, digest: str | None) -> Deploy:
        conf, settings = Conf(context), self.pipeline.config.generation
        workspace = self.pipeline.workspace
        # One that was read from state says nothing about the files, and may not exist yet.
        graph = None if settings.follows_state else workspace.graph
        # No model's task follows in a dev environment, to load what the plan leaves. And a graph
        # that is read from state does not exist before the first deploy.
        has_tasks = not self.is_dev and workspace.graph_if_read
        tasks = TaskGraph(self, context) if has_tasks else None
        return Deploy(
            plan_only=self._holds_back(conf, "plan_only"),
            skip_backfill=self._holds_back(conf, "skip_backfill"),
            backfill_all=settings.backfill_scope == "all",
            forward_only=conf.flag("forward_only", False),
            allow_destructive=self.may_lose_columns(conf),
            log_details=settings.log_plan_details,
            gated=tasks.gated() if tasks else frozenset(),
            fed=self._fed(context) if tasks else frozenset(),
            origin=self.origin(context, digest),
            digest=digest,
            strict=self.pipeline.policy.strict,
            concurrency=self.pipeline.policy.concurrency,
            owned=tasks.owned() if tasks else frozenset(),
            channels=tasks.channels() if tasks else {},
            in_run=bool(self.pipeline.plan_task),
            force=settings.force_deploy or conf.flag("force_deploy", False),
            definitions=workspace.definitions if graph and self._graph_is_current() else None,
            extras_hash=graph.extras_hash if graph else None,
            opened_files=graph.opened_files if graph else (),
            select=self._selected() if self._has_selection else (),
            only_changed=self.is_dev,
        )

    def _alert_owners(self, attempt: TaskAttempt, message: str) -> None:
        """The broken models' own tasks will run what is deployed, and so will not fail."""
        workspace, incidents = self.pipeline.workspace, attempt.incidents
        paths = re.findall(r"[^\s'\"]+\.(?:sql|py|yaml|csv)\b", message)
        broken = {
            name: model.display_name
            for name, model in workspace.graph.models.items()
            if model.display_name in incidents.failed_models
            or (model.path and any(f"/{path}".endswith(f"/{model.path}") for path in paths))
        }
        if broken and not incidents.failure:
            incidents.failure = {"model": min(broken.values())}
        tasks = (task for dag in workspace.dags.values() for task in our_tasks(dag))
        owners = [task for task in tasks if task.command == "run" and task.model in broken]
        callbacks = (c for task in (self, *owners) for c in as_list(task.on_failure_callback))
        compat.set_failure_callbacks(self, list({id(c): c for c in callbacks if c}.values()))

    def _fed(self, context: Context) -> frozenset[str]:
        tasks = {task.task_id: task for task in our_tasks(self.dag)}
        owners = {name: tasks[key] for name, key in self.pipeline.model_tasks.items()}
        found = RunInput(self, context).of(owners).items()
        return frozenset(
            name for name, new in found if any(c.kind is ChangeKind.INGEST for c in new.changes)
        )

    def _not_in_a_narrowed_run(self, attempt: TaskAttempt, conf: Conf) -> Result:
        self.pipeline.require_matches(attempt.context)
        if asked := [key for key in ("force_deploy", "forward_only") if conf.flag(key, False)]:
            raise ConfigError(
                f"A run with select or exclude does not deploy, so {asked[0]} would do nothing. "
                "Trigger the DAG with one or the other."
            )
        return Result.skipped(
            Reason.NOT_SELECTED, "Nothing was deployed, since this run has select or exclude."
        )

    def _selected(self) -> list[str]:
        require_rendered(self.select)
        return sorted(self.pipeline.workspace.inventory.selector.select(self.select))

    def _holds_back(self, conf: Conf, key: str) -> bool:
        """Unless every plan task has this set, a conf of false is only the form's default."""
        plans = [task for task in self.dag.tasks if isinstance(task, SQLMeshPlanOperator)]
        own = getattr(self, key)
        return conf.flag(key, own) or (own and not all(getattr(plan, key) for plan in plans))

    def _graph_is_current(self) -> bool:
        workspace, config = self.pipeline.workspace, self.pipeline.config
        # The graph was read without a task's variables, and from other files than a pod's.
        if config.airflow.task_env_vars or config.execution.pod or not workspace.cache.can_read:
            return False
        return workspace.cache.is_current(workspace.graph)


class SQLMeshUnitTestOperator(SQLMeshOperator):
    """Runs the project's unit tests, and fails with each failing test's diff.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param match_patterns: Runs only the tests whose names match one of these.
    """

    command = "test"

    def __init__(self, *, match_patterns: str | Sequence[str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.match_patterns = (
            [match_patterns] if isinstance(match_patterns, str) else match_patterns
        )

    def work(self, attempt: TaskAttempt) -> Result:
        return attempt.perform(RunTests(self.match_patterns or []))


class SQLMeshLintOperator(SQLMeshOperator):
    """Runs the project's linter, and fails with each broken rule and its file.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param models: The models to lint, as names or selectors. It is a template field.
    :param raise_on_error: Whether a broken rule fails the task.
    """

    command = "lint"
    template_fields: Sequence[str] = (*SQLMeshOperator.template_fields, "models")

    def __init__(
        self,
        *,
        models: str | Sequence[str] | None = None,
        raise_on_error: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.models = models
        self.raise_on_error = raise_on_error

    def work(self, attempt: TaskAttempt) -> Result:
        names = self.pipeline.workspace.inventory.selector.find(self.models) if self.models else ()
        return attempt.perform(Lint(sorted(names), self.raise_on_error))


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
