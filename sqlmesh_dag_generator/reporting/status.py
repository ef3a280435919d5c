"""How far each model is loaded and why it is behind, for `--status` and the status task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import counted, duration, on_one_line, table
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.protocol.results import StatusResult
from sqlmesh_dag_generator.reporting.results import plain

LEGEND = "█ loaded  ░ due and missing  · not due"
UNFINISHED = "A plan is being applied to this environment, or has died half way."
_CELLS = 28
_CELL = times.DAY // 2


def entries_of(models: Mapping[str, Model], found: StatusResult) -> list[dict[str, Any]]:
    return [
        {"name": model.display_name, "fqn": name, **plain(found.models[name])}
        for name, model in models.items()
    ]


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
