"""Prints, per model, how far it is loaded and why it is behind."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sqlmesh_dag_generator import times
from sqlmesh_dag_generator.cli.terminal import plain, print_table, remark
from sqlmesh_dag_generator.words import counted, duration

_CELLS = 28
_CELL = times.DAY // 2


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


def print_status(entries: Sequence[Mapping[str, Any]], now: int) -> None:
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
    print_table(["MODEL", "LAST 14 DAYS", "LOADED THROUGH (UTC)", "STATE"], rows)
    behind = [entry for entry in entries if entry["gaps"]]
    if behind:
        print()
    for entry in behind:
        gaps = times.describe(times.read_spans(entry["gaps"]))
        size = counted(entry["missing_intervals"], "interval")
        print(plain(f"{entry['name']} lacks {gaps} ({size}): {entry['why']}."))
    remark("█ loaded  ░ due and missing  · not due")
