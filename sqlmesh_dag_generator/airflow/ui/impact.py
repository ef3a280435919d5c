"""Which models, and how much of their time, a restatement or a fill will touch.

It repeats the engine's choice without SQLMesh, and a test holds the two together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

from sqlmesh_dag_generator.airflow.ui.actions import RESTATE, Actions, Target
from sqlmesh_dag_generator.airflow.ui.tracking import TrackedModel
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.freshness import (
    Freshness,
    count_intervals,
    whole_intervals,
    whole_periods,
)
from sqlmesh_dag_generator.graph.model import SEE_THROUGH, inverted, reach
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
        models = self._in_order(reach([name], inverted(self._parents)))
        if target.command == RESTATE:
            return self._restated(models, window)
        is_backfill = target.command == "backfill"
        return self._filled(models, window if is_backfill else (0, self._now), is_backfill)

    def _in_order(self, names: set[str]) -> list[str]:
        order = TopologicalSorter({name: self._parents[name] for name in sorted(names)})
        return [name for name in order.static_order() if name in names]

    def _restated(self, models: list[str], window: Span) -> list[dict[str, Any]]:
        changed, entries = dict[str, Span](), []
        for name in models:
            model, state = self._details[name], self._state(name)
            above = [changed[parent] for parent in self._parents[name] if parent in changed]
            if name != models[0] and not above:
                continue
            if state.why_not_restated:
                entries.append(self._entry(name, [], f"Left as it is: {state.why_not_restated}"))
                continue
            reached = self._built_on(name, times.hull([window, *above]), is_top=not above)
            start, end = window[0], self._now if model["depends_on_past"] else window[1]
            if is_whole := model["restates_all_history"] and bool(state.recorded):
                start = state.recorded[0][0]
            span = whole_intervals(state, times.hull([(start, end), reached]))
            changed[name] = span if model["is_incremental"] else reached
            if loaded := times.intersect([span], [(0, end) for _, end in state.recorded[-1:]]):
                how = f"{'All its history' if is_whole else 'It'} is loaded again."
                entries.append(self._entry(name, loaded, how, is_named=not above))
        return entries

    def _built_on(self, name: str, span: Span, is_top: bool) -> Span:
        model, state = self._details[name], self._state(name)
        if model["reads_earlier_time"]:
            span = span[0], max(span[1], self._now)
        else:
            for _ in range(0 if is_top else model["lookback"]):
                span = (
                    span[0],
                    whole_intervals(state, (0, whole_intervals(state, span)[1] + 1000))[1],
                )
        return whole_periods(state, span) if model["sums_periods"] else span

    def _filled(self, models: list[str], window: Span, is_backfill: bool) -> list[dict[str, Any]]:
        if not (filled := self._lacking(models[0], window)):
            return []
        recorded = self._state(models[0]).recorded
        is_hole = bool(recorded) and filled[0][0] < recorded[-1][1]
        again = {
            name: times.intersect(
                [whole_intervals(state, (filled[0][0], self._now))], state.recorded
            )
            for name in models[1:] * is_hole
            for state in [self._state(name)]
        }
        # A backfill would rebuild a model behind an ingest from whatever its source now holds.
        named = {
            name
            for name in self._tracked.keys() & models
            if not (is_backfill and self._actions.is_gated(name))
            and (again.get(name) or self._lacking(name, window))
        }
        lacking, entries = self._needed(named, window), []
        for name in self._in_order({*lacking, *models}):
            spans = times.merge(
                [*lacking.get(name, self._lacking(name, window)), *again.get(name, ())]
            )
            if spans:
                how = self._how_filled(name, name in named, name in models, bool(again.get(name)))
                entries.append(self._entry(name, spans, how, is_named=name in named))
        return entries

    def _how_filled(self, name: str, is_named: bool, is_below: bool, is_again: bool) -> str:
        if not is_named:
            return (
                "It follows in its next run."
                if is_below
                else "It lacks this time, and comes first."
            )
        if not self._details[name]["follows_input"] and (is_again or self._state(name).due_again):
            return "It loads what it can again. It may have to keep its rows, and then warns."
        return "It is loaded again, now or in its next run." if is_again else "Its gap is filled."

    def _needed(self, named: set[str], window: Span) -> dict[str, list[Span]]:
        """Returns the gaps that these models fill, and those of their ancestors that they need."""
        needs: dict[str, list[Span]] = defaultdict(list)
        found = {}
        for name in reversed(self._in_order(reach(named, self._parents))):
            gaps = self._lacking(name, (0, self._now))
            own = [*times.intersect(gaps, needs[name])]
            own += self._lacking(name, window) if name in named else []
            if own and self._details[name]["depends_on_past"]:
                # It loads in order.
                own = times.intersect(gaps, [(0, max(end for _, end in own))])
            if own:
                found[name] = times.merge(own)
            is_table = self._details[name]["kind"] not in SEE_THROUGH
            for parent in self._parents[name]:
                needs[parent] += own if is_table else [*own, *needs[name]]
        return found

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
