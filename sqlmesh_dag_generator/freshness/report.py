"""How far each model is loaded and why it is behind, as `--status` and the status task give it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, duration, on_one_line, table
from sqlmesh_dag_generator.freshness import Cause, Freshness, trace_to_roots
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.protocol.results import StatusResult

LEGEND = "█ loaded  ░ due and missing  · not due"
UNFINISHED = "A plan is being applied to this environment, or has died half way."
_CELLS = 28
_CELL = times.DAY // 2


def entries_of(models: Mapping[str, Model], found: StatusResult, now: int) -> list[dict[str, Any]]:
    known = {
        name: Freshness(name, found.names[name], state, found.inputs[name]).measure(now)
        for name, state in found.states.items()
    }
    late = [each for each in known.values() if each.gaps]
    own = {each.id: each.likely_cause(found.signals.get(each.id, ())) for each in late}
    causes = trace_to_roots(late, own)
    return [
        {
            "name": model.display_name,
            "fqn": name,
            "drift": found.drift.get(name),
            **_entry(known.get(name) or Freshness(name, name, None), causes.get(name)),
        }
        for name, model in models.items()
    ]


def behind(entries: Sequence[Mapping[str, Any]]) -> list[str]:
    return [entry["name"] for entry in entries if entry["status"] != "up_to_date"]


def _entry(model: Freshness, cause: Cause | None) -> dict[str, Any]:
    state, recorded = model.state, model.state.recorded if model.state else []
    first, _, rest = cause.text.rstrip(".").partition(" ") if cause else ("", "", "")
    why = f"{'its' if first == 'Its' else 'it waits'} {rest}" if cause else None
    return {
        "status": "not_deployed" if not state else "behind" if model.gaps else "up_to_date",
        "start": state and times.iso(min([state.first, *(start for start, _ in recorded[:1])])),
        "loaded_through": times.iso(recorded[-1][1]) if recorded else None,
        "gaps": times.iso_spans(model.gaps),
        "missing_intervals": model.missing_intervals,
        "overdue_since": model.overdue_since and times.iso(model.overdue_since),
        "why": why if state else "apply a plan to deploy it",
    }


def _millis(moment: str) -> int:
    return times.read_spans([(moment, moment)])[0][0]


def _bar(entry: Mapping[str, Any], now: int) -> str:
    """The last two weeks, half a day to a cell."""
    gaps = times.read_spans(entry["gaps"])
    loaded = (
        [(_millis(entry["start"]), _millis(entry["loaded_through"]))]
        if entry["loaded_through"]
        else []
    )
    last = (now // _CELL + 1) * _CELL
    cells = [(start, start + _CELL) for start in range(last - _CELLS * _CELL, last, _CELL)]
    return "".join(
        "░" if times.overlaps(c, gaps) else "█" if times.overlaps(c, loaded) else "·" for c in cells
    )


def _state(entry: Mapping[str, Any], now: int) -> str:
    words = entry["status"].replace("_", " ")
    if entry["overdue_since"]:
        words = f"{duration((now - _millis(entry['overdue_since'])) / 1000)} behind"
    return words + ("; changed in the files" if entry["drift"] == "changed" else "")


def lines_of(entries: Sequence[Mapping[str, Any]], now: int) -> list[str]:
    rows = [
        [
            entry["name"],
            _bar(entry, now),
            times.describe_moment(_millis(entry["loaded_through"]))
            if entry["loaded_through"]
            else "never",
            _state(entry, now),
        ]
        for entry in entries
    ]
    lines = table(["MODEL", "LAST 14 DAYS", "LOADED THROUGH (UTC)", "STATE"], rows)
    reasons = [_reason(entry) for entry in entries if entry["gaps"]]
    return [*lines, "", *reasons] if reasons else lines


def _reason(entry: Mapping[str, Any]) -> str:
    gaps = times.describe(times.read_spans(entry["gaps"]))
    size = counted(entry["missing_intervals"], "interval")
    return on_one_line(f"{entry['name']} lacks {gaps} ({size}): {entry['why']}.")
