"""The tasks that load several models as one run: the run task, backfill and restate."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.operators.base import InEnvironment, SQLMeshOperator, TaskAttempt
from sqlmesh_dag_generator.airflow.operators.maintenance import OnRequest
from sqlmesh_dag_generator.airflow.operators.model import (
    OTHER_DAG_MINUTES,
    gave_up_on_dags,
    warn_if_held,
)
from sqlmesh_dag_generator.airflow.run.assets import announce, receipts
from sqlmesh_dag_generator.airflow.run.conf import RUN_FORM, Conf, Field, require_rendered
from sqlmesh_dag_generator.airflow.run.new_input import RunInput
from sqlmesh_dag_generator.airflow.run.pipeline import first_try, has_waited, reschedule
from sqlmesh_dag_generator.airflow.run.skipping import skip_children
from sqlmesh_dag_generator.airflow.run.task_graph import TaskGraph
from sqlmesh_dag_generator.airflow.sensors.source import look_at
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, listed, unquoted
from sqlmesh_dag_generator.config.section import as_list, is_template
from sqlmesh_dag_generator.errors import ConfigError, PermanentError, RunError, SelectionError
from sqlmesh_dag_generator.graph.files import digest
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.protocol.requests import InvalidateRange, Load, Policy, Window
from sqlmesh_dag_generator.protocol.results import LoadResult, Outcome, Reason, Result
from sqlmesh_dag_generator.reporting.results import log_problems

log = logging.getLogger(__name__)


class LoadingOperator(SQLMeshOperator):
    """Announces what it loads, in place of the models' own tasks."""

    def load(self, attempt: TaskAttempt, request: Load) -> tuple[LoadResult, list[Outcome]]:
        own = {
            name: self.announcements[name] for name in self.announcements.keys() & request.models
        }
        taken = receipts(own, attempt.context, self.task_id, first_try(attempt.context) > 1)
        return attempt.load(replace(request, is_whole_run=True, receipts=taken))

    def announced(self, result: LoadResult, context: Context) -> Result:
        announce(self, context, self.announcements, result.new_data)
        return result

    def policy_for(self, models: Sequence[str], graph: TaskGraph) -> Policy:
        """This task loads these models because it was told to, whoever owns them."""
        policy = graph.policy(models)
        return replace(
            policy, scheduled=frozenset(models), off_limits=policy.off_limits - {*models}
        )


class SQLMeshRunOperator(InEnvironment, LoadingOperator):
    """Loads what is due of a selection, as `sqlmesh run` would, and fails if any model does.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`.

    :param select: The models to load, as selectors. The default is all. It is a template field.
    :param exclude: The models to leave out. It is a template field.
    :param environment: A virtual environment to load instead. It is a template field.
    """

    command = "run_all"
    template_fields: Sequence[str] = (*InEnvironment.template_fields, "select", "exclude")
    ui_color = "#dcedc8"

    def __init__(
        self,
        *,
        select: str | Sequence[str] | None = None,
        exclude: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.select = select
        self.exclude = exclude
        self._has_selection = bool(select)
        # A selection that can differ in each run makes its DAG the owner of nothing.
        self._is_fixed = not any(
            is_template(str(each)) for each in as_list(select) + as_list(exclude)
        )
        self._waits = False
        self.on_clear = self.pipeline.config.generation.on_clear
        self.skip_unchanged = self.pipeline.config.generation.skip_unchanged
        compat.allow_rescheduling(self)
        if self.pipeline.config.generation.wait_minutes is not None:
            log.warning(
                "wait_minutes does nothing for %s while a signal holds a model back. To wait for "
                "that, use create_tasks_in_dag with the mode together.",
                self.task_id,
            )

    @property
    def makes_claims(self) -> bool:
        return True

    def own_models(self) -> list[str]:
        return self._models() if self._is_fixed and not self.is_dev else []

    def form(self) -> Mapping[str, Field]:
        return RUN_FORM

    def execute(self, context: Context) -> Any:
        self._waits = False
        returned = super().execute(context)
        return reschedule(context) if self._waits else returned

    def work(self, attempt: TaskAttempt) -> Result:
        pipeline, context, own = self.pipeline, attempt.context, self._models()
        pipeline.require_matches(context)
        if not (models := list(filter(pipeline.narrowing(context).keeps, own))):
            nothing = LoadResult.skipped(Reason.NOT_SELECTED, "This run leaves its models out.")
            return self.announced(nothing, context)
        look = look_at(attempt, pipeline.sources, models)
        if look.waits:
            self._waits = True
            return Result(look.summary)
        held = reach(look.failed, pipeline.workspace.inventory.lineage.children)
        models = [name for name in models if name not in held]

        graph, minutes = TaskGraph(self, context), pipeline.config.generation.wait_minutes
        minutes = OTHER_DAG_MINUTES if minutes is None else minutes
        policy, is_retry = (
            self.policy_for(models, graph),
            context["ti"].try_number > first_try(context),
        )
        run_input = RunInput(self, context)
        owners = dict.fromkeys(models, self)
        start = pipeline.start_request(models, policy, run_input.of(owners), context)
        arrived = run_input.arrived(owners)
        claims = graph.claims(dict.fromkeys(self.own_models(), self))
        attempt.notes.gated = claims.gated
        request = Load(
            models,
            start.window,
            policy,
            start=replace(start, all_models=own, is_retry=is_retry, arrived=arrived),
            new_input=start.new_input,
            ingest_tick=run_input.ingest_tick,
            clocks=dict.fromkeys(models, ()),
            waits_for_other_dags=not has_waited(context, minutes),
            claims=claims,
        )
        # A task that is about to fail must leave the loads to its next try to announce.
        result, outcomes = (
            attempt.load(replace(request, is_whole_run=True))
            if look.failed
            else self.load(attempt, request)
        )
        if result.awaited_dags:
            self._waits = True
            return result
        result = self._checked(result, outcomes, minutes)
        if look.failed:
            raise PermanentError("\n".join([*look.failed.values(), result.summary]))
        results = [each.result for each in outcomes if each.result]
        for each in results:
            warn_if_held(attempt, each)
        name_of = pipeline.workspace.name_of
        skip_children(self, context, [name_of(r.model) for r in results if r.lacks_window])
        return self.announced(result, context)

    def _checked(self, result: LoadResult, outcomes: list[Outcome], minutes: float) -> LoadResult:
        name_of = self.pipeline.workspace.name_of
        results = [each.result for each in outcomes if each.result]
        log_problems((each for each in outcomes if each.result), name_of)
        problems = []
        for failed in (each for each in outcomes if each.failure):
            problems.append(str(failed.failure and failed.failure.text))
            if left := [
                unquoted(each.model) for each in outcomes if each.stopped_by == failed.model
            ]:
                problems.append(f"Not tried because of that: {listed(left)}.")
        late = [
            gave_up_on_dags(name_of(each.model), minutes, each.awaited_dags, each.why_held)
            for each in results
            if each.must_wait(is_patient=False)
        ]
        if problems or late:
            error = RunError if problems else PermanentError
            raise error("\n".join([*problems, *late, result.summary]))

        summary, held = result.summary, {r.model: r.held_by for r in results if r.held_by}
        if held:
            summary += f" These must wait, as the lines above say: {listed(map(unquoted, held))}."
        if result.models or result.reason:
            return replace(result, summary=summary)
        reason = next(iter(held.values()), Reason.UP_TO_DATE)
        return LoadResult.skipped(reason, summary, new_data=result.new_data)

    def _models(self) -> list[str]:
        workspace = self.pipeline.workspace
        if self._has_selection:
            require_rendered(self.select)
        selector, among = workspace.inventory.selector, workspace.models
        chosen = selector.select(self.select or "*", self.exclude or None, among=among)
        if not chosen:
            # Raises with a suggestion, if a name is misspelt.
            selector.select(self.select or "*", self.exclude or None)
            raise SelectionError(
                f"{self.task_id} has no model to load: select and exclude leave none of the "
                "generator's selection."
            )
        return [name for name, model in among.items() if name in chosen and model.has_intervals]


class SQLMeshBackfillOperator(OnRequest, LoadingOperator):
    """Loads what is missing in a window. What is loaded already stays as it is.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`. A run's conf
    overrides these, which are template fields:

    :param models: The models to backfill, as names or selectors. The default is all.
    :param start: The first day or time to load. The default is all history.
    :param end: The last day to load, included, or the time before which to stop.
    """

    command = "backfill"

    def work(self, attempt: TaskAttempt) -> Result:
        conf, graph = Conf(attempt.context), TaskGraph(self, attempt.context)
        models, window = self.chosen_models(conf), self.chosen_window(conf)
        # A person is waiting for this task, so it does not wait for other DAGs.
        policy = replace(self.policy_for(models, graph), placement=digest(graph.settings.placement))
        request = Load(models, window, policy, stops_downstream=False)
        if not (conf.names("models", self.models) or conf.get("end", self.end)):
            log.info(
                "With neither models nor end, a model behind an ingest gets only its older gaps."
            )
            request = replace(request, capped=graph.gated())
        result, outcomes = self.load(attempt, request)
        problems = list(dict.fromkeys(each.failure.text for each in outcomes if each.failure))
        held = [each.result for each in outcomes if each.result and each.result.held_by]
        problems += [f"{self.pipeline.workspace.name_of(r.model)}: {r.why_held}" for r in held]
        if not problems and result.models:
            summary = f"Backfilled {counted(len(result.models), 'model')}."
            return self.announced(replace(result, summary=summary), attempt.context)
        if not problems:
            summary = (
                "Nothing loaded: these models already have every whole interval of that window. To "
                "load it again, restate it: create_restate_task, or `sqlmesh plan --restate-model`."
            )
            nothing = LoadResult.skipped(Reason.UP_TO_DATE, summary, new_data=result.new_data)
            return self.announced(nothing, attempt.context)
        if any(each.held_by is Reason.WAITING_ON_UPSTREAM for each in held):
            problems.append("To load a parent that is left to its own task, name it in models too.")
        raise RunError("The backfill is not complete.\n" + "\n".join(problems))


class SQLMeshRestateOperator(OnRequest, LoadingOperator):
    """Loads a window again, for the given models and all that lie downstream, and none upstream.

    It also takes `project_path` and the other arguments of `SQLMeshOperator`. A run's conf
    overrides these, which are template fields:

    :param models: The models to restate, as names or selectors. It is required.
    :param start: The first day or time to load again. It is required.
    :param end: The last day to load again, included, or the time before which to stop.
    """

    command = "restate"
    needs = ("models", "start")
    caution = " Their data in the window is replaced, and so is that of all models downstream."
    ui_color = "#ffe0b2"

    def work(self, attempt: TaskAttempt) -> Result:
        conf, workspace = Conf(attempt.context), self.pipeline.workspace
        window, typed = self.chosen_window(conf), conf.names("models", self.models)
        if not window.start or not typed:
            raise ConfigError(
                "Restating replaces data, so it needs both models and a start. Trigger the DAG "
                'with a conf such as {"models": ["dwh.orders"], "start": "2026-01-31"}.'
            )
        models, find = self.chosen_models(conf), workspace.inventory.selector.find
        # `dwh.orders+` names dwh.orders, where `tag:daily` names no model in particular.
        bare = (re.sub(r"^(@|\d*\+)|\+\d*$", "", name) for name in typed)
        named = frozenset(name for found in map(find, bare) if len(found) == 1 for name in found)
        stale = attempt.perform(InvalidateRange(models, window, self.pipeline.policy, named))
        log.info("%s", stale.summary)

        graph, now = TaskGraph(self, attempt.context), times.now()
        policy = self.policy_for([n for n in stale.to_load if n in workspace.graph.models], graph)
        request = Load(
            list(stale.to_load), Window(now, chosen_at=now), policy, exactly=stale.to_load
        )
        result, outcomes = self.load(attempt, request)
        problems = [each.failure.text for each in outcomes if each.failure] + [
            f"{workspace.name_of(r.model)}: {r.why_held}"
            for r in (each.result for each in outcomes)
            if r and r.held_by and times.subtract(stale.marked.get(r.model, ()), r.intervals or ())
        ]
        if problems:
            raise RunError(
                "The restatement is not complete. What it has not loaded stays pending, and the "
                "next run of those models loads it.\n" + "\n".join(problems)
            )
        loaded = sorted(map(unquoted, result.models or ()))
        summary = f"Restated {counted(len(loaded), 'model')}: {listed(loaded)}."
        return self.announced(replace(result, summary=summary), attempt.context)

    def find(self, names: list[str]) -> set[str]:
        """SQLMesh does not know an undeclared source, so the models that read it stand for it."""
        lineage, found = self.pipeline.workspace.inventory.lineage, super().find(names)
        return found.union(*(lineage.children[name] for name in found - lineage.declared.keys()))
