"""Turns measurements into the tables and the chart of docs/benchmarks.md."""

from __future__ import annotations

import re
from collections import defaultdict
from math import inf
from pathlib import Path
from statistics import median

from scripts.bench.lab import Cost

_HEADS = {"cpu": "CPU s", "wall": "Wall s", "megabytes": "Peak MB"}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


class Table:
    """`measure` is the field of a `Cost` that ratios compare."""

    def __init__(self, measure: str, title: str, memory: bool = True) -> None:
        self.measure, self.title, self._memory = measure, title, memory
        self._costs: dict[str, list[Cost]] = defaultdict(list)
        self._figures: list[str] = []
        #: For the terminal only. Aims are of no use to a reader of the manual.
        self.missed: list[str] = []

    def add(self, row: str, cost: Cost) -> None:
        self._costs[row].append(cost if self._memory else Cost(cost.cpu, cost.wall))

    def median(self, row: str) -> float:
        return median(getattr(cost, self.measure) for cost in self._costs[row])

    def ratio(self, above: str, below: str, **aim: float) -> None:
        self.figure(f"{above} ÷ {below}", self.median(above) / self.median(below), **aim)

    def ratio_by_turn(self, above: str, below: str, **aim: float) -> None:
        """The median of each turn's own ratio, which the machine's drift moves least."""
        turns = zip(self._costs[above], self._costs[below])
        ratios = (getattr(a, self.measure) / getattr(b, self.measure) for a, b in turns)
        self.figure(f"{above} ÷ {below}", median(ratios), **aim)

    def figure(self, name: str, value: float, **aim: float) -> None:
        self._figures.append(f"| {name} | **{_number(value)}** |")
        self._judge(name, value, **aim)

    def aim(self, row: str, at_most: float) -> None:
        self._judge(row, self.median(row), at_most=at_most)

    def _judge(self, name: str, value: float, at_least: float = 0, at_most: float = inf) -> None:
        if not at_least <= value <= at_most:
            self.missed.append(f"Outside its aim of {at_least} to {at_most}: {name}")

    def __str__(self) -> str:
        if not self._costs:
            return "\n".join([f"| {self.title} | |", "|---|--:|", *self._figures])
        [first, *_] = next(iter(self._costs.values()))
        fields = [field for field in _HEADS if getattr(first, field)]
        lines = [f"| {self.title} | Runs | {' | '.join(map(_HEADS.get, fields))} |"]
        lines.append("|---" + "|--:" * (len(fields) + 1) + "|")
        for row, costs in self._costs.items():
            cells = []
            for field in fields:
                values = [getattr(cost, field) for cost in costs]
                spread = f" ({_number(min(values))}–{_number(max(values))})"
                cells.append(
                    _number(median(values)) * any(values)
                    + spread * (field == self.measure and len(values) > 1)
                )
            lines.append(f"| {row} | {len(costs)} | {' | '.join(cells)} |")
        if self._figures:
            lines += ["", "| Result | |", "|---|--:|"]
        return "\n".join([*lines, *self._figures])


def put(page: Path, name: str, table: Table) -> None:
    marks = f"<!-- bench {name} -->\n", "<!-- end -->"
    pattern = re.compile(f"{marks[0]}.*?{marks[1]}", re.S)
    page.write_text(pattern.sub(lambda _: f"{marks[0]}{table}\n{marks[1]}", page.read_text()))


#: The chart's panels: a title, the table in the page, and its rows.
_PANELS = [
    ("A parse of 1,000 models, CPU s", "parse", ["peer", "ours", "floor"]),
    ("One model's task among 1,000, CPU s", "task", ["peer, 1,000", "ours, 1,000"]),
    (
        "A run of 100 models, wall s",
        "hundred",
        ["default settings |", "Cosmos", "tasks", "together: the run", "`sqlmesh run`"],
    ),
]


def chart(page: Path) -> str:
    """An SVG of the page's own figures, so that the two cannot disagree."""
    shapes, y = [], 4
    for title, name, starts in _PANELS:
        lines = page.read_text().partition(f"<!-- bench {name} -->")[2].splitlines()
        rows = [next(r for r in lines if r.startswith(f"| {s}")).split(" | ") for s in starts]
        bars = {re.sub(r"^\| |`|, [\d,]+ models", "", row[0]): row[2].split()[0] for row in rows}
        longest = max(float(value.replace(",", "")) for value in bars.values())
        y += 26
        shapes.append(f'<text x="16" y="{y}" font-weight="bold">{title}</text>')
        for label, value in bars.items():
            y += 22
            width = max(2, round(420 * float(value.replace(",", "")) / longest))
            colour = "#1565c0" if label.startswith(("ours", "default", "together")) else "#b0bec5"
            shapes += [
                f'<text x="170" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="180" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{186 + width}" y="{y}">{value}</text>',
            ]
        y += 8
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{y + 10}" '
        'font-family="sans-serif" font-size="13">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )
