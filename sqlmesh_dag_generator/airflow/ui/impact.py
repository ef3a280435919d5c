"""Which models, and how much of their time, a restatement or a fill will touch.

It repeats the engine's choice without SQLMesh, and a test holds the two together.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

from sqlmesh_dag_generator.airflow.ui.actions import RESTATE, Actions, Target
from sqlmesh_dag_generator.airflow.ui.tracking import TrackedModel
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.freshness import Freshness, count_intervals, whole_intervals
from sqlmesh_dag_generator.graph.model import inverted, reach
from sqlmesh_dag_generator.protocol.messages import ModelState


class Impact:
    """`details` has all deployed models, and `tracked` those of the DAG, by quoted name."""

    def __init__(
        self,
        details: Mapping[str, Any],
        tracked: Mapping[str, TrackedModel],
        actions: Actions,
        now: int,
    ) -> None:
        self._details, self._tracked, self._now = details, tracked, now
        self._actions = actions
        self._parents = {
            name: [parent for parent in model["parents"] if parent in details]
            for name, model in details.items()
        }

    def of(self, target: Target, name: str, window: Span) -> list[dict[str, Any]]:
        """Returns an entry for each model that is touched or left out, upstream first."""
        below = reach([name], inverted(self._parents))
        order = TopologicalSorter({each: self._parents[each] for each in sorted(below)})
        models = [each for each in order.static_order() if each in below]
        if target.command == RESTATE:
            return self._restated(models, window)
        is_backfill = target.command == "backfill"
        return self._filled(models, window if is_backfill else (0, self._now), is_backfill)

    def _restated(self, models: list[str], window: Span) -> list[dict[str, Any]]:
        spans, entries = dict[str, Span](), []
        for name in models:
            model, state = self._details[name], self._state(name)
            parents = [parent for parent in self._parents[name] if parent in spans]
            if name != models[0] and not parents:
                continue
            if state.why_not_restated:
                entries.append(self._entry(name, [], f"Left as it is: {state.why_not_restated}"))
                continue
            start, end = window[0], self._now if model["depends_on_past"] else window[1]
            if model["restates_all_history"] and state.recorded:
                start = state.recorded[0][0]
            wider = [
                (start, end),
                *(spans[p] for p in parents if self._details[p]["is_incremental"]),
            ]
            hull = min(start for start, _ in wider), max(end for _, end in wider)
            spans[name] = whole_intervals(state, hull)
            had = [(0, state.recorded[-1][1])] if state.recorded else []
            if loaded := times.intersect([spans[name]], had):
                is_wider = loaded[0][0] < whole_intervals(state, window)[0]
                how = "All its history is loaded again." * (is_wider and model["depends_on_past"])
                how = how or "It is loaded again."
                entries.append(self._entry(name, loaded, how, is_named=name == models[0]))
        return entries

    def _filled(self, models: list[str], window: Span, is_backfill: bool) -> list[dict[str, Any]]:
        if not (filled := self._lacking(models[0], window)):
            return []
        recorded = self._state(models[0]).recorded
        is_hole = bool(recorded) and filled[0][0] < recorded[-1][1]
        entries = [
            self._entry(name, lacking, "It lacks this time too, and must come first.")
            for name in sorted(reach(models[:1], self._parents) - {models[0]})
            if (lacking := times.intersect(self._lacking(name, window), filled))
        ]
        entries.append(self._entry(models[0], filled, "Its gap is filled.", is_named=True))
        for name in models[1:]:
            state, lacking, again = self._state(name), self._lacking(name, window), []
            if is_hole and self._details[name]["follows_input"]:
                onward = whole_intervals(state, (filled[0][0], self._now))
                again = times.intersect([onward], state.recorded)
            tracked, spans = self._tracked.get(name), times.merge([*lacking, *again])
            if not spans:
                continue
            if not tracked or (is_backfill and self._actions.awaits_ingest(tracked, window)):
                entries.append(self._entry(name, spans, "It follows in the next run of its DAG."))
            else:
                how = (
                    "It is loaded again, now or in its next run." if again else "Its gap is filled."
                )
                entries.append(self._entry(name, spans, how, is_named=True))
        return entries

    def _lacking(self, name: str, window: Span) -> list[Span]:
        """Only whole intervals within the window are filled."""
        if not (model := self._tracked.get(name)) or not model.state:
            return []
        start = whole_intervals(model.state, (window[0], window[0]))[1]
        end = whole_intervals(model.state, (window[1], window[1]))[0]
        return times.intersect(model.gaps, [(start, end)] if start < end else [])

    def _state(self, name: str) -> ModelState:
        if (model := self._tracked.get(name)) and model.state:
            return model.state
        # Another DAG loads it, and is taken to be current.
        state = ModelState(**self._details[name]["state"])
        due = Freshness(name, name, replace(state, recorded=[])).measure(self._now).gaps
        return replace(state, recorded=due)

    def _entry(
        self, name: str, spans: list[Span], how: str, is_named: bool = False
    ) -> dict[str, Any]:
        """The run's conf has the models that are named."""
        model = self._details[name]
        is_whole = bool(spans) and model["is_rebuilt_whole"]
        return {
            "fqn": name,
            "name": model["name"],
            "is_named": is_named,
            "spans": spans,
            "intervals": 1 if is_whole else count_intervals(self._state(name), spans),
            "is_whole": is_whole,
            "how": how,
        }
