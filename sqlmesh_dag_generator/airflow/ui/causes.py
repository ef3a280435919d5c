"""Why each model of a DAG is behind, from the notes and from the tasks' states."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from sqlmesh_dag_generator.airflow.ui.records import Place, Records, Run
from sqlmesh_dag_generator.airflow.ui.tracking import TrackedModel
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.freshness import Cause, State, trace_to_roots
from sqlmesh_dag_generator.protocol.messages import Attempt, Wait

_FAILED = ("failed", "up_for_retry")
_WAITING = ("up_for_reschedule", "deferred")
#: Those of a task that something above it keeps from starting.
_UNSTARTED = (None, "upstream_failed")


def causes_of(records: Records, models: Collection[TrackedModel], now: int) -> dict[str, Cause]:
    """For the models that are behind, by id."""
    return _Causes(records, models, now).trace()


class _Causes:
    def __init__(self, records: Records, models: Collection[TrackedModel], now: int) -> None:
        behind = [each for each in models if each.gaps]
        #: When each of the others was last seen.
        self._whole_at = {s.fqn: s.seen_at for s in models if s.state and not s.gaps}
        self._records, self._behind, self._now = records, behind, now
        self._dag = records.indexes[0].values if behind else {}
        self._model_tasks = {each.listed["task"] for each in behind}
        self._blockers = {run.id: self._blockers_in(run) for run in records.runs if behind}
        self._own = {each.id: cause for each in behind if (cause := self._own_cause(each))}
        #: The cause that each task has to tell of, by its place.
        self._told = {cause.log: cause for cause in self._own.values()}

    def trace(self) -> dict[str, Cause]:
        own = {
            each.id: self._own.get(each.id) or self._blocked(each) or self._plain(each)
            for each in self._behind
        }
        return trace_to_roots(self._behind, own)

    # What the model's own tries say.

    def _own_cause(self, model: TrackedModel) -> Cause | None:
        attempt, note = model.attempt, model.attempted_in
        # One from before its missing time came due was about other time.
        if attempt and note and model.attempted_at >= (model.overdue_since or 0):
            place = self._log_of(model, attempt, note.place)
            if cause := self._from_attempt(model, attempt, place):
                return cause
        for run, state, ended in self._task_states(model):
            is_tried_since = model.attempted_at > ended > 0
            if state in _FAILED and not (self._is_shared(model) or is_tried_since):
                words = f"task failed at {self._time(ended)}"
                return model.cause(State.FAILED, words, self._place(run, model), False)
        return None

    def _from_attempt(self, model: TrackedModel, attempt: Attempt, place: Place) -> Cause | None:
        why, waits_for, when = attempt.why, attempt.waits_for, self._time(model.attempted_at)
        if audits := attempt.audits:
            words = f"audit{'s' * (len(audits) > 1)} {listed(audits)} failed at {when}"
            return model.cause(State.FAILED, words, place)
        if waits_for == Wait.SIGNAL:
            return model.cause(State.HELD, str(why).removeprefix("its "), place)
        if waits_for == Wait.PARENT:
            if any(
                self._whole_at.get(name, 0) > model.attempted_at for name in model.listed["inputs"]
            ):
                return None
            return model.cause(State.HELD, f"task must wait: {why}", place, False)
        if waits_for:
            text = f"Waits for {'a late source: ' * (waits_for == Wait.SOURCE)}{why}"
            return Cause(State.HELD, text, place, text, True)
        if why is not None:
            cause = model.cause(State.FAILED, f"load failed at {when}", place)
            return replace(cause, text=f"Its load failed at {when}: {why}")
        if attempt.leaves_gap:
            words = "gap is too long or too old for scheduled runs to fill"
            return model.cause(State.LATE, words, place, False)
        return None

    def _log_of(self, model: TrackedModel, attempt: Attempt, place: Place) -> Place:
        """The model's own task tells what the loader did, and of a wait that a reader met too."""
        is_loader = self._dag["commands"].get(place.task) == "load"
        is_told = is_loader or attempt.waits_for in (Wait.SIGNAL, Wait.PARENT)
        own = model.listed["task"] if is_told and place.dag == self._records.dag_id else None
        return replace(place, task=own or place.task)

    # What the tasks' states say.

    def _task_states(self, model: TrackedModel) -> Iterator[tuple[Run, str | None, int]]:
        """Of the model's task, newest first, as far as they can bear on what it lacks."""
        for run in self._records.runs:
            is_its_run = run.selected is None or model.fqn in run.selected
            if not (found := run.tasks.get(model.listed["task"])):
                # Its task has succeeded, so what stopped it in an earlier run is over.
                if run.selected is None:
                    return
                continue
            state, ended = found
            is_own_failure = state in _FAILED and not self._is_shared(model)
            is_recent = run.is_running or ended >= (model.overdue_since or 0)
            if is_recent and (is_its_run or is_own_failure):
                yield run, state, ended

    def _blockers_in(self, run: Run) -> dict[str, str]:
        """For each task that has not started, the task above it that is to blame."""
        commands, blockers = self._dag["commands"], {}

        def order(task: str) -> tuple[bool, bool]:
            return run.tasks[task][0] not in _FAILED, commands.get(task) == "load"

        roots = (task for task, (state, _) in run.tasks.items() if state not in _UNSTARTED)
        for root in sorted(roots, key=order):
            waiting = [] if run.tasks[root][0] in ("skipped", "removed") else [root]
            for task in waiting:
                for below in self._dag["tasks"].get(task, ()):
                    is_unstarted = below in run.tasks and run.tasks[below][0] in _UNSTARTED
                    if is_unstarted and below not in blockers:
                        blockers[below] = root
                        waiting.append(below)
        return blockers

    def _blocked(self, model: TrackedModel) -> Cause | None:
        own = model.listed["task"]
        for run, state, _ in self._task_states(model):
            is_whole_failure = state in _FAILED and self._is_shared(model)
            if not (task := own if is_whole_failure else self._blockers[run.id].get(own)):
                continue
            place = Place(self._records.dag_id, run.id, task)
            # One that loads many models, such as recovery, holds nothing back for their sake.
            is_about_one = self._dag["commands"].get(task) in (None, "sense")
            if is_about_one and (told := self._told.get(place)):
                return told.downstream()
            state, ended = run.tasks[task]
            if state in _FAILED:
                text = f"Waits for the task {task}, which failed at {self._time(ended)}."
                return Cause(State.HELD, text, place, text)
            # The loader, and the models' tasks that report for it, wait as a matter of course.
            is_routine = self._dag["commands"].get(task) == "load" or task in self._model_tasks
            if state in _WAITING and not is_routine:
                text = f"Waits for the task {task}, which is itself waiting."
                return Cause(State.HELD, text, place, text)
        return None

    def _plain(self, model: TrackedModel) -> Cause:
        """Nothing is known to be wrong."""
        for run, state, _ in self._task_states(model):
            if state == "skipped":
                return Cause(State.LATE, "Its task was skipped.", self._place(run, model))
            if run.is_running:
                task = self._blockers[run.id].get(model.listed["task"])
                text = f"Its turn comes after the task {task}." if task else "A run is loading it."
                return Cause(State.LOADING, text, self._place(run, model, task))
        if model.state and model.state.due_again:
            text = "It is pending, after a restatement or a parent's late data."
        else:
            text = f"It came due at {self._time(model.overdue_since or 0)}."
        rest = "The DAG is paused." if self._records.is_paused else "No run has loaded it since."
        if not model.listed["task"]:
            rest = "Its task is in another DAG."
        return Cause(State.LATE, f"{text} {rest}")

    def _is_shared(self, model: TrackedModel) -> bool:
        return self._dag["commands"].get(model.listed["task"]) == "run_all"

    def _place(self, run: Run, model: TrackedModel, task: str | None = None) -> Place:
        return Place(self._records.dag_id, run.id, task or model.listed["task"])

    def _time(self, moment: int) -> str:
        is_today = moment // times.DAY == self._now // times.DAY
        return times.describe_moment(moment)[11 * is_today :]
