"""The report of a preview, as text or Markdown: for the log, the approval and a pull request."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.formatting import (
    counted,
    listed,
    markdown_text,
    on_one_line,
    table,
)
from sqlmesh_dag_generator.protocol.results import AuditStatus, ModelPreview, PreviewResult, RowDiff

#: MySQL stores 65,535 bytes of an approval's body, and GitHub as many characters of a comment.
MOST_BYTES = 60_000
_MOST_ROWS, _MOST_DIFF_LINES, _MOST_CHARACTERS = 50, 80, 200
_HEAD = ("Model", "Change", "Columns affected", "Rows", "Rows that differ", "Audits")


def as_text(result: PreviewResult) -> str:
    """It leaves nothing out."""
    parts = [f"Preview of the plan {result.digest}", *map(on_one_line, _opening(result))]
    parts += ["\n".join(map(on_one_line, result.statements_diff.splitlines()))]
    if result.models:
        parts.append("\n".join(table(_HEAD, [_row(model) for model in result.models])))
    for model in result.models:
        lines = [*_facts(model), *model.diff.splitlines()]
        parts.append("\n  ".join(map(on_one_line, [f"{model.name} ({model.change})", *lines])))
    return "\n\n".join(filter(None, parts))


def as_markdown(result: PreviewResult) -> str:
    """Of a large plan, it has the models that need a look most, and counts the others."""
    parts = [f"### Preview of the plan {result.digest}", *map(_inert, _opening(result))]
    parts += _fitting(_fenced(result.statements_diff), MOST_BYTES // 3)
    models = sorted(result.models, key=_urgency)
    rows = [_cells(_HEAD), "|---" * len(_HEAD) + "|"]
    rows += _fitting([_cells(_row(model)) for model in models[:_MOST_ROWS]], MOST_BYTES // 2)
    if left_out := len(models) + 2 - len(rows):
        rows.append(_cells([f"and {left_out:,} more", *[""] * (len(_HEAD) - 1)]))
    parts += ["\n".join(rows)] if models else []
    room = MOST_BYTES - 200 - len("\n\n".join(parts).encode())
    sections = _fitting([_section(model) for model in models[:_MOST_ROWS]], room)
    if left_out := len(models) - len(sections):
        sections.append(f"The text report has the details of {counted(left_out, 'more model')}.")
    return "\n\n".join([*parts, *sections]) + "\n"


def _opening(result: PreviewResult) -> list[str]:
    kinds = Counter(model.change for model in result.models)
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items())
    built = f" It is built in the environment {result.environment}." if result.environment else ""
    lines = [f"Models: {counts or 'none'}.{built}"]
    if result.failure:
        lines.append("The change does not build, so it cannot be deployed. The log has the error.")
    if result.why_held:
        lines.append(f"A deploy would be held back now. {result.why_held}")
    return [*lines, *(f"Also: {what}." for what in result.also)]


def _urgency(model: ModelPreview) -> tuple[bool, bool, bool]:
    passes = all(audit.status is AuditStatus.PASSED for audit in model.audits.values())
    return passes, model.change != "removed", not model.is_direct


def _row(model: ModelPreview) -> list[str]:
    columns, rows = model.affected_columns, (model.rows_before, model.rows_after)
    statuses = [audit.status for audit in model.audits.values()]
    return [
        model.name,
        model.change,
        "all" if columns is None else listed(columns, 5) or "none",
        "" if rows == (None, None) else " → ".join("–" if n is None else f"{n:,}" for n in rows),
        _share(model.row_diff) if model.row_diff else "",
        ", ".join(f"{statuses.count(s)} {s.value}" for s in AuditStatus if s in statuses),
    ]


def _share(diff: RowDiff) -> str:
    # With no grain, a row that has changed is both removed and added.
    unpaired = diff.added + diff.removed if diff.grain else max(diff.added, diff.removed)
    differing = diff.changed + unpaired
    if not differing:
        return "0%"
    percent = 100 * differing / (differing + diff.unchanged)
    return "under 0.1%" if percent < 0.1 else f"{percent:.1f}%"


def _facts(model: ModelPreview) -> list[str]:
    def each(columns: dict[str, str]) -> str:
        return listed((f"{name} {kind}" for name, kind in columns.items()), 30)

    audits = (
        f"{name} {audit.status.value}"
        + (f" with {counted(audit.failing_rows, 'row')}" if audit.failing_rows else "")
        for name, audit in model.audits.items()
    )
    facts = {
        "Columns added": each(model.added_columns),
        "Columns removed": each(model.removed_columns),
        "Columns retyped": each({n: " → ".join(k) for n, k in model.retyped_columns.items()}),
        "Columns affected": listed(model.affected_columns or (), 30),
        "Rows compared": _compared(model.row_diff) if model.row_diff else "",
        "Audits": listed(audits, 30),
        "The deploy reuses": times.describe(model.reused),
        "The deploy backfills": times.describe(model.backfill) or "nothing",
    }
    return [*(f"{name}: {value}." for name, value in facts.items() if value), *model.notes]


def _compared(diff: RowDiff) -> str:
    where = times.describe([diff.window]) if diff.window else "the whole table"
    by = f"by {', '.join(diff.grain)}" if diff.grain else "with no grain"
    counts = {"changed": diff.changed} if diff.grain else {}
    counts.update(added=diff.added, removed=diff.removed, unchanged=diff.unchanged)
    return f"{where}, {by}: {', '.join(f'{count:,} {what}' for what, count in counts.items())}"


def _section(model: ModelPreview) -> str:
    parts = [f"#### {_inert(model.name)}", "\n".join(f"- {_inert(f)}" for f in _facts(model))]
    return "\n\n".join([*parts, *_fenced(model.diff)])


def _fenced(diff: str) -> list[str]:
    lines = diff.splitlines()
    shown = [on_one_line(_cut(line)) for line in lines[:_MOST_DIFF_LINES]]
    if left_out := len(lines) - len(shown):
        shown.append(f"and {counted(left_out, 'more line')}")
    fence = "`" * max([2, *map(len, re.findall("`+", diff))]) + "`"
    return ["\n".join([f"{fence}diff", *shown, fence])] if lines else []


def _cut(text: str) -> str:
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"


def _inert(words: str) -> str:
    """On GitHub, `@daily` would notify whoever has that name."""
    return markdown_text(words).replace("@", "@\N{ZERO WIDTH SPACE}")


def _cells(cells: Sequence[str]) -> str:
    return f"| {' | '.join(_inert(_cut(cell)) for cell in cells)} |"


def _fitting(parts: list[str], room: int) -> list[str]:
    """Returns the first parts that fit into so many bytes."""
    sizes = accumulate(len(part.encode()) + 2 for part in parts)
    return [part for part, size in zip(parts, sizes) if size <= room]
