"""Loads that are yet to be announced, by an asset event or by starting a DAG.

Whichever task loads a model leaves a row for each of the model's channels. The task that
announces them takes the rows under a receipt. Another task leaves those rows alone, unless it is
told that their receipt is void.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from sqlmesh.core.snapshot import Snapshot

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.times import Span
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.engine.records.claims import expiry
from sqlmesh_dag_generator.engine.session.context import Session
from sqlmesh_dag_generator.protocol.messages import new_id
from sqlmesh_dag_generator.protocol.results import NewData


def load_rows(snapshot: Snapshot, spans: list[Span], channels: Iterable[str]) -> list[Row]:
    payload = {"spans": spans, "receipt": None}
    return [Row(Kind.LOAD, snapshot.name, each, payload, expiry(snapshot)) for each in channels]


def take_loads(
    session: Session, receipts: Mapping[str, Mapping[str, str]], void: Collection[str]
) -> dict[str, NewData]:
    """`receipts` are by model and channel. Loads under a `void` receipt are taken again."""
    if not receipts:
        return {}
    # Otherwise the tasks of two runs could both take the same load.
    with session.locks.hold("the loads to announce", "announce", session.environment):
        return _take(session.records, receipts, void)


def _take(
    records: Records, receipts: Mapping[str, Mapping[str, str]], void: Collection[str]
) -> dict[str, NewData]:
    taken: dict[tuple[str, str], list[Row]] = defaultdict(list)
    others: dict[tuple[str, str], list[Row]] = defaultdict(list)
    rows = [
        row for row in records.read(Kind.LOAD, names=receipts) if row.holder in receipts[row.name]
    ]
    for row in sorted(rows, key=lambda row: row.payload.get("taken_at", 0)):
        receipt = row.payload["receipt"]
        is_mine = receipt in (None, receipts[row.name][row.holder]) or receipt in void
        (taken if is_mine else others)[row.name, row.holder].append(row)

    new_data: dict[str, NewData] = {}
    merged = []
    for (name, channel), own in taken.items():
        spans = times.merge((start, end) for row in own for start, end in row.payload["spans"])
        new_data.setdefault(name, {})[channel] = spans
        payload = {"spans": spans, "receipt": receipts[name][channel], "taken_at": times.now()}
        merged.append(replace(own[0], payload=payload, id=new_id()))
    records.add(merged)
    # The latest other receipt stays, since its task may yet be retried or turn out to have failed.
    done = [row for key, own in others.items() if key in taken for row in own[:-1]]
    records.delete([*done, *(row for own in taken.values() for row in own)])
    return new_data


def open_loads(
    records: Records, channels: Mapping[str, Collection[str]]
) -> tuple[set[str], dict[str, list[str]]]:
    """Returns the models that have loads which no task has taken, and the receipts of the rest."""
    untaken, receipts = set(), dict[str, list[str]]()
    for row in records.read(Kind.LOAD, names=channels) if channels else ():
        if row.holder not in channels[row.name]:
            continue
        if receipt := row.payload["receipt"]:
            receipts.setdefault(receipt, []).append(row.name)
        else:
            untaken.add(row.name)
    return untaken, receipts
