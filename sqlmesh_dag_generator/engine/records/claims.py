"""Which DAG owns each model, so that the tasks of other DAGs wait for it and do not load it."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace

from sqlmesh.core.snapshot import Snapshot
from sqlmesh.utils.date import to_timestamp

from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
from sqlmesh_dag_generator.engine.records import Kind, Records, Row
from sqlmesh_dag_generator.protocol.messages import new_id
from sqlmesh_dag_generator.protocol.requests import Claim, Claims

#: A claim ends when its DAG has not run for this long, and for this many periods.
_LIFETIME, _PERIODS = 31 * times.DAY, 6
#: In place of a channel, for a load of a model that no DAG has claimed yet.
ANY_CHANNEL = "*"


def expiry(snapshot: Snapshot | None, tick: int = 0) -> int:
    """When a row about this model expires. In whole days, so that it is renewed once a day."""
    moment = tomorrow = (times.now() // times.DAY + 1) * times.DAY
    for _ in range(_PERIODS if snapshot and snapshot.node.cron else 0):
        assert snapshot
        moment = to_timestamp(snapshot.node.cron_next(times.to_datetime(moment)))
    return max(moment, tomorrow + _LIFETIME, tomorrow + _PERIODS * tick)


def record_claims(records: Records, dag_id: str, claims: Claims, deployment: Deployment) -> None:
    """Adds the new rows before it deletes the old ones, so that no model is unowned in between."""
    task, by_cron, wanted = {"task": claims.task_id}, {}, []
    deployed = {s.name: s for s in deployment.read(n for n in claims.models if n in deployment)}
    for name, claim in claims.models.items():
        snapshot = deployed.get(name)
        cron = snapshot and (snapshot.node.cron, snapshot.node.cron_tz)
        if cron not in by_cron:
            by_cron[cron] = expiry(snapshot, claims.tick)
        wanted.append(Row(Kind.CLAIM, name, dag_id, {**task, **vars(claim)}, by_cron[cron]))
    longest = max([expiry(None, claims.tick), *by_cron.values()])
    wanted += [
        Row(Kind.GATE, name, dag_id, {**task, "readers": readers}, longest)
        for name, readers in claims.gated.items()
    ]

    def content(row: Row) -> str:
        return json.dumps([row.kind, row.name, row.payload, row.expires], sort_keys=True)

    new, ended = {content(row): row for row in wanted}, []
    others = claims.claiming_tasks - {claims.task_id}
    for row in records.read(Kind.CLAIM, Kind.GATE, holder=dag_id):
        if row.payload["task"] in others:
            continue
        if new.pop(content(row), None) is None:
            ended.append(row)
    unaddressed = records.read(Kind.LOAD, names=claims.models, holder=ANY_CHANNEL) if new else []
    addressed = (
        replace(row, holder=channel, id=new_id())
        for row in unaddressed
        for channel in claims.models[row.name].channels
    )
    records.add([*new.values(), *addressed])
    records.delete([*ended, *unaddressed])


def gated_elsewhere(records: Records, dag_id: str, with_claims: bool) -> set[str]:
    """What other DAGs have behind their users' tasks and, if asked, all else that they own."""
    kinds = [Kind.GATE, Kind.CLAIM] if with_claims else [Kind.GATE]
    return {row.name for row in records.read(*kinds) if row.holder != dag_id}


class ClaimReader:
    """The claims on models, each read once."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._claims: dict[str, list[tuple[str, Claim]]] = {}

    def read(self, names: Iterable[str]) -> None:
        found: dict[str, list[tuple[str, Claim]]] = {n: [] for n in names if n not in self._claims}
        for row in self._records.read(Kind.CLAIM, names=found) if found else ():
            values = {key: value for key, value in row.payload.items() if key != "task"}
            found[row.name].append((row.holder, Claim(**values)))
        self._claims.update(found)

    def of(self, name: str) -> list[tuple[str, Claim]]:
        """Returns each claim on the model, with the id of its DAG."""
        self.read([name])
        return self._claims[name]

    def keeps(self, name: str) -> bool:
        """Whether each of the model's tasks has `on_clear: keep`."""
        return bool(self.of(name)) and all(claim.keeps for _, claim in self.of(name))

    def gates(self, names: Iterable[str]) -> list[tuple[str, list[str]]]:
        """Returns each DAG that has one of these behind a user's task, with its readers there."""
        return [
            (r.holder, r.payload["readers"]) for r in self._records.read(Kind.GATE, names={*names})
        ]

    def channels(self, name: str, known: Mapping[str, Iterable[str]]) -> set[str]:
        """Where the model's loads are announced. `known` is what the asking DAG's file shows."""
        claimed = (channel for _, claim in self.of(name) for channel in claim.channels)
        return {*known.get(name, ()), *claimed}
