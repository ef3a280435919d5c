"""Why each model is behind, traced to the root."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from sqlmesh_dag_generator.airflow.ui.records import Place, Records, Run
from sqlmesh_dag_generator.airflow.ui.standing import Standing
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import listed
from sqlmesh_dag_generator.protocol.messages import Wait

_FAILED = ("failed", "up_for_retry")
_WAITING = ("up_for_reschedule", "deferred")
#: Those of a task that something above it keeps from starting.
_UNSTARTED = (None, "upstream_failed")


class State(str, Enum):
    """Worst first."""

    FAILED = "failed"
    HELD = "held"
    LATE = "late"
    NOT_DEPLOYED = "not deployed"
    LOADING = "loading"
    CURRENT = "current"


@dataclass(frozen=True)
class Cause:
    state: State
    text: str
    log: Place | None = None
    #: What is said of the models that wait for this one. Without it, they have causes of their own.
    passed_on: str | None = None
    #: A parent's cause may well be the real one.
    is_certain: bool = False


def causes_of(records: Records, standings: Collection[Standing], now: int) -> dict[str, Cause]:
    """For the models that are behind, by id."""
    return _Tracer(records, standings, now).trace()


class _Tracer:
    def __init__(self, records: Records, standings: Collection[Standing], now: int) -> None:
        behind = [each for each in standings if each.gaps]
        #: When each of the others was last seen.
        self._whole_at = {s.fqn: s.state["at"] for s in standings if s.state and not s.gaps}
        self._records, self._behind, self._now = records, behind, now
        self._dag = records.indexes[0].values if behind else {}
        self._model_tasks = {each.model["task"] for each in behind}
        self._blockers = {run.id: self._blockers_in(run) for run in records.runs if behind}
        self._own = {each.id: cause for each in behind if (cause := self._own_cause(each))}
        #: The cause that each task has to tell of, by its place.
        self._told = {cause.log: cause for cause in self._own.values()}

    def trace(self) -> dict[str, Cause]:
        found = {
            each.id: self._own.get(each.id) or self._blocked(each) or self._plain(each)
            for each in self._behind
        }
        readers, settled = self._readers(), set[str]()
        roots = [each for each in self._behind if found[each.id].passed_on]
        roots.sort(key=lambda each: (not found[each.id].is_certain, _rank(found[each.id])))
        for root in roots:
            waiting = [] if root.id in settled else [root]
            for parent in waiting:
                for reader in readers[parent.id]:
                    is_open = reader.id not in settled and not found[reader.id].is_certain
                    if is_open and reader is not root and times.intersect(reader.gaps, parent.gaps):
                        settled.add(reader.id)
                        found[reader.id] = _held_by(found[root.id])
                        waiting.append(reader)
        return found

    def _readers(self) -> dict[str, list[Standing]]:
        """A parent is of the same project, or else of another one in the DAG."""
        by_name, readers = defaultdict(list), defaultdict(list)
        for standing in self._behind:
            by_name[standing.fqn].append(standing)
        for reader in self._behind:
            for name in reader.model["inputs"]:
                same = [each for each in by_name[name] if each.index is reader.index]
                is_own = name in reader.index.values["models"]
                for parent in same if is_own else by_name[name]:
                    readers[parent.id].append(reader)
        return readers

    # What the model's own tries say.

    def _own_cause(self, standing: Standing) -> Cause | None:
        attempt, note = standing.attempt, standing.attempted_in
        # One from before its missing time came due was about other time.
        if attempt and note and attempt["at"] >= (standing.overdue_since or 0):
            place = self._log_of(standing, attempt, note.place)
            if cause := self._from_attempt(standing, attempt, place):
                return cause
        for run, state, ended in self._task_states(standing):
            if state in _FAILED and not self._is_shared(standing):
                words = f"task failed at {self._time(ended)}"
                return _its(State.FAILED, standing, words, self._place(run, standing), False)
        return None

    def _from_attempt(
        self, standing: Standing, attempt: dict[str, Any], place: Place
    ) -> Cause | None:
        why, waits_for, when = attempt["why"], attempt["waits_for"], self._time(attempt["at"])
        if audits := attempt["audits"]:
            words = f"audit{'s' * (len(audits) > 1)} {listed(audits)} failed at {when}"
            return _its(State.FAILED, standing, words, place)
        if waits_for == Wait.SIGNAL:
            return _its(State.HELD, standing, why.removeprefix("its "), place)
        if waits_for == Wait.PARENT:
            if any(
                self._whole_at.get(name, 0) > attempt["at"] for name in standing.model["inputs"]
            ):
                return None
            return _its(State.HELD, standing, f"task must wait: {why}", place, False)
        if waits_for:
            text = f"Waits for {'a late source: ' * (waits_for == Wait.SOURCE)}{why}"
            return Cause(State.HELD, text, place, text, True)
        if why is not None:
            cause = _its(State.FAILED, standing, f"load failed at {when}", place)
            return replace(cause, text=f"Its load failed at {when}: {why}")
        if attempt["leaves_gap"]:
            words = "gap is too long or too old for scheduled runs to fill"
            return _its(State.LATE, standing, words, place, False)
        return None

    def _log_of(self, standing: Standing, attempt: dict[str, Any], place: Place) -> Place:
        """The model's own task tells what the loader did, and of a wait that a reader met too."""
        is_loader = self._dag["commands"].get(place.task) == "load"
        is_told = is_loader or attempt["waits_for"] in (Wait.SIGNAL, Wait.PARENT)
        own = standing.model["task"] if is_told and place.dag == self._records.dag_id else None
        return replace(place, task=own or place.task)

    # What the tasks' states say.

    def _task_states(self, standing: Standing) -> Iterator[tuple[Run, str | None, int]]:
        """Of the model's task, newest first, as far as they can bear on what it lacks."""
        for run in self._records.runs:
            if found := run.tasks.get(standing.model["task"]):
                state, ended = found
                if run.is_running or ended >= (standing.overdue_since or 0):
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

    def _blocked(self, standing: Standing) -> Cause | None:
        own = standing.model["task"]
        for run, state, _ in self._task_states(standing):
            is_whole_failure = state in _FAILED and self._is_shared(standing)
            if not (task := own if is_whole_failure else self._blockers[run.id].get(own)):
                continue
            place = Place(self._records.dag_id, run.id, task)
            # One that loads many models, such as recovery, holds nothing back for their sake.
            is_about_one = self._dag["commands"].get(task) in (None, "sense")
            if is_about_one and (told := self._told.get(place)):
                return _held_by(told)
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

    def _plain(self, standing: Standing) -> Cause:
        """Nothing is known to be wrong."""
        for run, state, _ in self._task_states(standing):
            if state == "skipped":
                return Cause(State.LATE, "Its task was skipped.", self._place(run, standing))
            if run.is_running:
                task = self._blockers[run.id].get(standing.model["task"])
                text = f"Its turn comes after the task {task}." if task else "A run is loading it."
                return Cause(State.LOADING, text, self._place(run, standing, task))
        if standing.state and standing.state["due_again"]:
            text = "It is due again, after a restatement or a parent's late data."
        else:
            text = f"It came due at {self._time(standing.overdue_since or 0)}."
        rest = "The DAG is paused." if self._records.is_paused else "No run has loaded it since."
        if not standing.model["task"]:
            rest = "Its task is in another DAG."
        return Cause(State.LATE, f"{text} {rest}")

    def _is_shared(self, standing: Standing) -> bool:
        return self._dag["commands"].get(standing.model["task"]) == "run_all"

    def _place(self, run: Run, standing: Standing, task: str | None = None) -> Place:
        return Place(self._records.dag_id, run.id, task or standing.model["task"])

    def _time(self, moment: int) -> str:
        is_today = moment // times.DAY == self._now // times.DAY
        return times.describe_moment(moment)[11 * is_today :]


def _its(state: State, standing: Standing, words: str, log: Place, certain: bool = True) -> Cause:
    words = words.rstrip(".")
    passed_on = f"Waits for {standing.model['name']}, whose {words}."
    return Cause(state, f"Its {words}.", log, passed_on, certain)


def _held_by(cause: Cause) -> Cause:
    return Cause(State.HELD, cause.passed_on or cause.text, cause.log, cause.passed_on)


def _rank(cause: Cause) -> int:
    return list(State).index(cause.state)
