"""The waits of the mode `together`: a model's task for its report, and the loader for tasks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from airflow.triggers.base import BaseTrigger, TriggerEvent

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run.reports import Inbox, Report
from sqlmesh_dag_generator.airflow.run.xcom import CLEARED

#: A loader that gets no slot for so long may be waiting for the very tasks that wait for it.
PATIENCE_SECONDS = 300
_AT_WORK = frozenset({"running", "deferred", "up_for_reschedule"})
#: A second try of the loader loads nothing.
_OVER = compat.ENDED | {"up_for_retry", "restarting"}
#: Airflow 3 fails a task that is queued again before the worker that deferred it has reported back,
#: which that worker does at its next heartbeat.
RESUME_SECONDS = 10
#: Airflow records all the ends of one second in one go, and serves no other trigger meanwhile.
_BETWEEN_ENDS_SECONDS = 0.01
_LINGER_SECONDS = 3


async def _until_resumable(began: float) -> None:
    if compat.is_airflow_3():
        await asyncio.sleep(began + RESUME_SECONDS - time.monotonic())


def _pause(since: float) -> float:
    """Short at first, and longer as a wait goes on."""
    return min(max((time.monotonic() - since) / 20, 0.5), 5)


class _Loader:
    """All of a run's triggers in one triggerer share its requests, which Airflow serves in turn."""

    def __init__(self, dag_id: str, run_id: str, task_id: str, start: str) -> None:
        self._ask_if_cleared = partial(compat.xcom_in, dag_id, run_id, start, CLEARED)
        self._is_cleared = False
        self._ask_state = partial(compat.states_in, dag_id, run_id, [task_id])
        self._task_id = task_id
        self._inbox = Inbox(partial(compat.xcom_in, dag_id, run_id, task_id))
        self._set_xcom = partial(compat.set_xcom_in, dag_id, run_id)
        self._asking, self._storing = asyncio.Lock(), asyncio.Lock()
        self._asked_at = self._last_end = float("-inf")
        self._states: set[str | None] = set()

    async def report_on(self, model: str) -> Report | None:
        """None once it is clear that none will come."""
        began = seen_at_work = time.monotonic()
        while True:
            async with self._asking:
                is_stale = time.monotonic() - self._asked_at >= _pause(began)
                if is_stale:
                    await compat.off_the_loop(self._ask)
                if self._is_cleared:
                    return None
                if self._inbox.may_have(model) and (
                    report := await compat.off_the_loop(self._inbox.report_on, model)
                ):
                    return report
            if self._states & _AT_WORK:
                seen_at_work = time.monotonic()
            is_over = self._asked_at >= began and not self._states - _OVER
            if is_over or time.monotonic() - seen_at_work > PATIENCE_SECONDS:
                return None
            await asyncio.sleep(0.25)

    async def store(self, task_id: str, xcoms: Mapping[str, Any]) -> None:
        """One task at a time, so that other DAGs' requests and events do not queue behind ours."""
        async with self._storing:
            for key, value in xcoms.items():
                await compat.off_the_loop(self._set_xcom, task_id, key, value)
            await asyncio.sleep(_BETWEEN_ENDS_SECONDS)
        self._last_end = time.monotonic()
        if self not in _lingering:
            _lingering[self] = asyncio.create_task(self._linger())

    async def _linger(self) -> None:
        """Airflow looks for new triggers after each request, and otherwise once a second.

        So asking on for a while starts the children of the tasks that have ended a second sooner.
        """
        try:
            while time.monotonic() - self._last_end < _LINGER_SECONDS:
                await asyncio.sleep(0.2)
                await compat.off_the_loop(self._ask_state)
        finally:
            del _lingering[self]

    def _ask(self) -> None:
        # The state first, so that a loader that has ended has no report on its way.
        self._states = self._ask_state().get(self._task_id, set())
        self._inbox.refresh()
        self._is_cleared = bool(self._ask_if_cleared())
        self._asked_at = time.monotonic()


_loaders: WeakValueDictionary[tuple[str, ...], _Loader] = WeakValueDictionary()
_lingering: dict[_Loader, asyncio.Task[None]] = {}


class ReportTrigger(BaseTrigger):
    """Ends a plain success by itself, and sends any other task on to a worker.

    `run` is the DAG's id and the run's. A task that began in the triggerer could not give it.
    """

    def __init__(
        self, loader: str, start: str, model: str, run: Sequence[str] | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._loader, self._model, self._run, self._start = loader, model, run, start

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {
            "loader": self._loader,
            "model": self._model,
            "run": self._run,
            "start": self._start,
        }
        return f"{__name__}.ReportTrigger", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        instance: Any = self.task_instance
        began = time.monotonic()
        key = (*(self._run or (instance.dag_id, instance.run_id)), self._loader, self._start)
        loader = _loaders.setdefault(key, _Loader(*key))
        # A task that began in the triggerer comes here on every try.
        is_first_try = self._run or instance.try_number <= 1
        report = await loader.report_on(self._model) if is_first_try else None
        if not report or report.xcoms is None or not compat.triggers_can_end_tasks():
            if self._run:
                await _until_resumable(began)
            yield TriggerEvent("on to a worker")
            return
        for line in report.heading:
            self.log.info("%s", line)
        for level, line in report.lines:
            self.log.log(level, "%s", line)
        if report.summary:
            self.log.info("%s", report.summary)
        await loader.store(instance.task_id, report.xcoms)
        yield compat.TaskSuccessEvent()


class TaskEndTrigger(BaseTrigger):
    """Fires when any of these tasks has ended."""

    def __init__(self, task_ids: Sequence[str], run: Sequence[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._task_ids, self._run = task_ids, run

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.TaskEndTrigger", {"task_ids": self._task_ids, "run": self._run}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        began = time.monotonic()
        while not await compat.off_the_loop(self._has_any_ended):
            await asyncio.sleep(_pause(began))
        await _until_resumable(began)
        yield TriggerEvent("a task has ended")

    def _has_any_ended(self) -> bool:
        dag_id, run_id = self._run
        for at in range(0, len(self._task_ids), compat.FEW_TASKS):
            some = self._task_ids[at : at + compat.FEW_TASKS]
            states = compat.states_in(dag_id, run_id, some)
            if any(not states.get(task_id, set()) - compat.ENDED for task_id in some):
                return True
        return False
