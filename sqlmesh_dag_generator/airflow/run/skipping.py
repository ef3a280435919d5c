"""Skips the user's tasks after a model that lacks time of this run's window.

The model's own task ends in success, so that its children load what they can and its loads are
announced. The user's tasks are treated as their trigger rules would treat a skipped task. Each
task of ours skips only its own children, since a run's state is read from its last tasks.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.pipeline import SQLMeshTask
from sqlmesh_dag_generator.airflow.run.xcom import has_flag, raise_flag
from sqlmesh_dag_generator.airflow_compat import Context
from sqlmesh_dag_generator.common.formatting import listed

log = logging.getLogger(__name__)

#: The XCom key of each task whose model is held, and of the start task if any is.
_HELD = "sqlmesh_held"
#: That of a task which is about to succeed, in a DAG that has no last task of ours.
_PASSED = "sqlmesh_passed"
#: The trigger rules that skip a task if any upstream task is skipped, and if all are.
_IF_ANY = ("all_success", "none_skipped", "all_done_min_one_success")
_IF_ALL = ("one_success", "one_done", "none_failed_min_one_success")


def note_held(task: SQLMeshTask, context: Context) -> None:
    if task.pipeline.start_task and compat.can_push_xcom(context):
        context["ti"].xcom_push(key=_HELD, value=True)
        raise_flag(task.pipeline.start_task, context, _HELD)


def skip_children(task: SQLMeshTask, context: Context, held: Iterable[str] = ()) -> None:
    """`held` names the models that the task has found to be held itself."""
    if not (children := task.users_children()) or compat.is_task_test(context):
        return
    names = [*held] or _held_behind(task, context)
    if shares_children(task):
        # A skip is final at once. With no task after it, the run would be green even if another of
        # its upstream tasks then failed. So the last of those decides.
        context["ti"].xcom_push(key=_PASSED, value=True)
        children = [c for c in children if all(_has_passed(p, context) for p in _peers(c, task))]
        if not names:
            peers = {p.task_id: p for child in children for p in _peers(child, task)}
            names = sorted(key for key, peer in peers.items() if _is_held(peer, context))
            children = [
                c for c in children if c.upstream_task_ids & {*names} and _rule(c) in _IF_ANY
            ]
    if not names:
        return
    if skipped := sorted(each.task_id for each in children if _is_skipped(each, task, context)):
        log.warning(
            "Skipping %s, since %s lacks time of this run. To run a task all the same, give it "
            "the trigger rule none_failed.",
            *(listed(skipped), listed(names, 3)),
        )
        compat.skip_children(context, skipped)


def shares_children(task: SQLMeshTask) -> bool:
    """Whether it may have to skip a task of the user's for another model's sake."""
    if not task.pipeline.start_task or task.pipeline.has_end:
        return False
    return any(_peers(child, task) for child in task.users_children())


def _peers(child: Any, task: SQLMeshTask) -> list[SQLMeshTask]:
    ours = (each for each in child.upstream_list if isinstance(each, SQLMeshTask))
    working = (each for each in ours if each.command in ("run", "audit"))
    return [p for p in working if p.pipeline is task.pipeline and p.task_id != task.task_id]


def _has_passed(task: SQLMeshTask, context: Context) -> bool:
    return has_flag(task.task_id, context, _PASSED)


def _rule(task: Any) -> str:
    return getattr(task.trigger_rule, "value", task.trigger_rule)


def stop_behind_skipped(task: SQLMeshTask, context: Context) -> None:
    """With `mark_skipped`, Airflow runs a model's task after skipped ones, also after these."""
    if not has_flag(task.pipeline.start_task, context, _HELD):
        return
    above = [
        each for each in task.get_flat_relatives(upstream=True) if not isinstance(each, SQLMeshTask)
    ]
    states = compat.task_states(context, [each.task_id for each in above]) if above else {}
    for each in above:
        if "skipped" in states.get(each.task_id, ()) and any(
            _is_held(parent, context) for parent in each.upstream_list
        ):
            raise compat.AirflowSkipException(f"Nothing loaded, since {each.task_id} was skipped.")


def _is_skipped(child: Any, task: SQLMeshTask, context: Context) -> bool:
    others = [each for each in child.upstream_list if each.task_id != task.task_id]
    if not task.ends_run and any(
        isinstance(each, SQLMeshTask) and each.ends_run and each.pipeline is task.pipeline
        for each in others
    ):
        # That one skips it, once it is known that no model has failed.
        return False
    rule = _rule(child)
    if rule not in _IF_ALL or not others:
        return rule in (*_IF_ANY, *_IF_ALL)
    states = compat.task_states(context, [each.task_id for each in others])
    return all(states.get(o.task_id) == {"skipped"} or _is_held(o, context) for o in others)


def _is_held(task: Any, context: Context) -> bool:
    return isinstance(task, SQLMeshTask) and bool(
        has_flag(task.task_id, context, _HELD) or _held_behind(task, context)
    )


def _held_behind(task: SQLMeshTask, context: Context) -> list[str]:
    pipeline, models = task.pipeline, task.stands_for()
    if not (models and has_flag(pipeline.start_task, context, _HELD)):
        return []
    held = (name for name in models if has_flag(pipeline.model_tasks[name], context, _HELD))
    return [pipeline.workspace.name_of(name) for name in held]
