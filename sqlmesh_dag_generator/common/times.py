"""Spans of time as SQLMesh's state holds them: half-open pairs of epoch milliseconds."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime, timedelta, timezone

Span = tuple[int, int]

DAY = 86_400_000
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


def to_millis(moment: datetime) -> int:
    return int(moment.timestamp()) * 1000 + moment.microsecond // 1000


def to_datetime(millis: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=millis)


def now() -> int:
    return to_millis(datetime.now(timezone.utc))


def merge(spans: Iterable[Span]) -> list[Span]:
    """The same time as sorted spans that neither touch nor overlap."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def runs(intervals: Iterable[Span]) -> list[list[Span]]:
    """Sorted intervals, in lists of those that follow each other without a break."""
    found: list[list[Span]] = []
    for interval in intervals:
        if not found or found[-1][-1][1] != interval[0]:
            found.append([])
        found[-1].append(interval)
    return found


def subtract(spans: Iterable[Span], removed: Iterable[Span]) -> list[Span]:
    own, cuts = merge(spans), merge(cut for cut in removed if cut[0] < cut[1])
    if not cuts:
        return own
    left, at = [], 0
    for start, end in own:
        while at < len(cuts) and cuts[at][0] < end:
            left.append((start, cuts[at][0]))
            start = max(start, cuts[at][1])
            # A cut that reaches past this span may cut the next one too.
            if start > end:
                break
            at += 1
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]


def intersect(spans: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    merged = merge(span for span in spans if span[0] < span[1])
    return subtract(merged, subtract(merged, others))


def hull(spans: Iterable[Span]) -> Span:
    merged = merge(spans)
    return merged[0][0], max(end for _, end in merged)


def overlaps(span: Span, others: Iterable[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


def covered(span: Span, merged: Iterable[Span]) -> bool:
    return any(start <= span[0] and span[1] <= end for start, end in merged)


def iso(millis: int) -> str:
    return to_datetime(millis).isoformat()


def iso_spans(spans: Iterable[Span]) -> list[list[str]]:
    """Merged spans in the form that XCom and JSON output use."""
    return [[iso(start), iso(end)] for start, end in merge(spans)]


def read_spans(pairs: Iterable[Iterable[str]]) -> list[Span]:
    """The inverse of `iso_spans`."""
    return [
        (to_millis(datetime.fromisoformat(start)), to_millis(datetime.fromisoformat(end)))
        for start, end in pairs
    ]


def describe_moment(millis: int) -> str:
    return to_datetime(millis).strftime("%Y-%m-%d %H:%M")


def describe(spans: Iterable[Span], limit: int = 4) -> str:
    """Spans for people, in UTC: `2026-01-01 00:00 → 2026-01-03 00:00`."""
    merged = merge(spans)
    shown = ", ".join(f"{describe_moment(a)} → {describe_moment(b)}" for a, b in merged[:limit])
    return shown if len(merged) <= limit else f"{shown} and {len(merged) - limit} more"
