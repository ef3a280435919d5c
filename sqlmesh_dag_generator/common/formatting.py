"""Phrases that messages and logs share."""

from __future__ import annotations

import difflib
import re
import signal
from collections.abc import Iterable, Sequence
from datetime import datetime
from functools import lru_cache

from sqlmesh_dag_generator.common import times

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_JAVA_FRAMES = re.compile(r"\n\t(?:at \S+\(.*\)|\.\.\. \d+ more)(?=\n|$)")
_ANSI = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|.?)")
_ESCAPES = str.maketrans(
    {"<": "&lt;", ">": "&gt;", "&": "&amp;", "\n": " ", "\r": " "}
    | {mark: "\\" + mark for mark in "\\`*_[]|#!~"}
)
_OPENING = re.compile(r"^(\d*)((?<=\d)[.)](?=\s|$)|(?<!\d)[-+=])")


def did_you_mean(typed: str, known: Iterable[str], prefix: str = "", cutoff: float = 0.6) -> str:
    """A sentence, with a leading space, that offers the nearest known word. Empty if none is."""
    spellings = {word.lower(): word for word in known}
    nearest = difflib.get_close_matches(typed[:500].lower(), spellings, n=1, cutoff=cutoff)
    return f" Did you mean {prefix}{spellings[nearest[0]]}?" if nearest else ""


def shortened(text: str, limit: int) -> str:
    """Keeps both ends. No word is cut, since a part of a secret would not be masked."""
    if len(text) <= limit:
        return text
    head, tail = text[: limit * 3 // 4], text[-limit // 6 :]
    head, tail = head[: head.rfind(" ") + 1], tail.partition(" ")[2]
    return f"{head}[{len(text) - len(head) - len(tail):,} characters left out] {tail}"


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{number:,} {noun}{'' if number == 1 else plural}"


def so_many(some: int, total: int, noun: str) -> str:
    """The subject and verb of "2 of 5 models are due"."""
    if not some:
        return f"no {noun} is"
    return f"{some:,} of {counted(total, noun)} {'is' if some == 1 else 'are'}"


def listed(names: Iterable[str], limit: int = 8) -> str:
    """The first few names, so that a message about a thousand models stays readable."""
    everything = list(names)
    shown = ", ".join(everything[:limit])
    return shown if len(everything) <= limit else f"{shown} and {len(everything) - limit:,} more"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    if seconds < 2 * 86400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 86400:.1f} days"


def unquoted(name: str) -> str:
    """`"db"."dwh"."orders"` as people write it."""
    return name.replace('"', "").replace("`", "")


def without_ansi(text: str) -> str:
    """SQLGlot underlines part of a parse error, and SQLMesh colours its console."""
    return _ANSI.sub("", text)


def without_java_frames(text: str) -> str:
    """Spark's errors have hundreds of such lines around their causes."""
    return _JAVA_FRAMES.sub("", text)


def how_it_ended(status: int) -> str:
    # A shell, uv and a container report a signal as 128 and its number.
    number = -status if status < 0 else status - 128
    if number not in {*signal.Signals}:
        return f"ended with status {status}"
    hint = ", as happens when memory runs out" if number == signal.SIGKILL else ""
    return f"was ended by {signal.Signals(number).name}{hint}"


def other_dags(dag_ids: Sequence[str]) -> str:
    return f"the DAG{'s' * (len(dag_ids) > 1)} {listed(dag_ids)}"


def over_time(model: str, seconds: float) -> str:
    return f"{model} was stopped: it took longer than its execution_timeout of {duration(seconds)}."


def lacks(model: str, start: datetime, end: datetime, intervals: int) -> str:
    span = times.describe([(times.to_millis(start), times.to_millis(end))])
    return f"{model} lacks {span} ({counted(intervals, 'interval')})"


def gap_left_alone(model: str, start: datetime, end: datetime, intervals: int) -> str:
    return f"{lacks(model, start, end, intervals)}. It is left alone."


def audit_finds(audit: str, model: str, rows: int) -> str:
    return f"The audit {audit} found {counted(rows, 'row')} in {model}."


def on_one_line(text: str) -> str:
    """Replaces control characters, which could move the cursor or break a line."""
    return _CONTROL.sub(" ", text)


@lru_cache(maxsize=8192)
def markdown_text(words: str) -> str:
    """Users' words, kept from being read as Markdown or HTML."""
    escaped = words.strip().translate(_ESCAPES)
    # Only at the start of a line would these make a list, a rule or a heading.
    return _OPENING.sub(lambda found: f"{found[1]}\\{found[2]}", escaped)


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """By hand, because rich takes a second to lay out a thousand rows."""
    cells = [[on_one_line(cell) for cell in row] for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def nothing_done(model: str, is_audited: bool, why: str) -> str:
    """`is_audited` is for what has no rows of its own: a source or a standalone audit."""
    return f"Nothing {'audited for' if is_audited else 'loaded into'} {model}: {why}."
