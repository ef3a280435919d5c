"""What changes in Airflow between two manifests."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Union

from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.common.ticks import plain_cron
from sqlmesh_dag_generator.graph.model import reach
from sqlmesh_dag_generator.manifest.reading import read_manifest

Manifest = Union[Mapping[str, Any], str, os.PathLike[str]]
Entries = Mapping[str, Mapping[str, Any]]

#: The fields behind each way in which a model that is on both sides can differ.
_FIELDS = {
    "renamed": ("task_id",),
    "rescheduled": ("cron", "cron_tz", "interval_unit"),
    "rewired": ("depends_on", "sources"),
    "moved": ("dag_id",),
    "modified": ("data_hash", "kind", "owner", "tags", "audits", "description", "metadata_hash"),
}
#: `changed` is about the task: its id, DAG, schedule, edges, and what selects it.
_CHANGES_TASK = {"task_id", "dag_id", "kind", "tags", *_FIELDS["rescheduled"], *_FIELDS["rewired"]}

CATEGORIES = ("added", "removed", "changed", *_FIELDS)


@dataclass(frozen=True)
class Change:
    category: str
    name: str
    #: The fields that differ, each with its old and its new value.
    fields: dict[str, tuple[Any, Any]]
    downstream: int


@dataclass(frozen=True)
class Diff:
    changes: list[Change]
    #: Each DAG whose own schedule differs, with the old and the new one.
    schedules: dict[str, tuple[Any, Any]]

    def names(self) -> dict[str, list[str]]:
        found: dict[str, set[str]] = {category: set() for category in CATEGORIES}
        for change in self.changes:
            found[change.category].add(change.name)
            if "name" in change.fields:
                found["removed"].add(change.fields["name"][0])
                found["added"].add(change.name)
            elif change.category in _FIELDS and change.fields.keys() & _CHANGES_TASK:
                found["changed"].add(change.name)
        return {category: sorted(names) for category, names in found.items()}


def compare(old: Manifest, new: Manifest) -> Diff:
    sides = read_manifest(old), read_manifest(new)
    both_know_audits = all("standalone_audits" in side for side in sides)
    before, after = (
        {n: e for n, e in side["models"].items() if both_know_audits or e.get("kind") != "AUDIT"}
        for side in sides
    )
    found: list[tuple[str, str, dict[str, tuple[Any, Any]]]] = []
    renames = _renames(before, after)
    for name in sorted(after):
        if name in renames:
            ids = before[renames[name]].get("task_id"), after[name].get("task_id")
            found.append(("renamed", name, {"name": (renames[name], name), "task_id": ids}))
        elif name not in before:
            found.append(("added", name, {"task_id": (None, after[name].get("task_id"))}))
        else:
            found += [
                (kind, name, f) for kind, f in _differences(before[name], after[name]).items()
            ]
    for name in sorted(before.keys() - after.keys() - {*renames.values()}):
        found.append(("removed", name, {"task_id": (before[name].get("task_id"), None)}))

    readers = {"removed": _readers(before), "other": _readers(after)}
    changes = [
        Change(kind, name, fields, len(reach([name], readers.get(kind, readers["other"]))) - 1)
        for kind, name, fields in found
    ]
    was, now = map(_schedules, sides)
    return Diff(
        changes, {dag: (was[dag], now[dag]) for dag in now if was.get(dag, now[dag]) != now[dag]}
    )


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    found = {
        category: {
            f: (old[f], new[f]) for f in fields if f in old and f in new and old[f] != new[f]
        }
        for category, fields in _FIELDS.items()
    }
    # The metadata hash covers the cron too, and is news only if no plain field tells more.
    if found["rescheduled"] or len(found["modified"]) > 1:
        found["modified"].pop("metadata_hash", None)
    if len({plain_cron(cron or "") for cron in found["rescheduled"].get("cron", ())}) == 1:
        del found["rescheduled"]["cron"]
    return {category: fields for category, fields in found.items() if fields}


def _renames(before: Entries, after: Entries) -> dict[str, str]:
    """New names with their old ones, known by having the same file or the same definition."""
    renames: dict[str, str] = {}
    for field in ("path", "data_hash"):
        gone = _alone_by(field, before, before.keys() - after.keys() - {*renames.values()})
        come = _alone_by(field, after, after.keys() - before.keys() - renames.keys())
        renames.update({come[value]: gone[value] for value in come.keys() & gone.keys()})
    return renames


def _alone_by(field: str, entries: Entries, names: set[str]) -> dict[str, str]:
    holders: dict[str, list[str]] = {}
    for name, entry in entries.items():
        if entry.get(field) and entry.get("kind") != "EXTERNAL":
            holders.setdefault(entry[field], []).append(name)
    return {value: one for value, (one, *more) in holders.items() if not more and one in names}


def _readers(entries: Entries) -> dict[str, list[str]]:
    names = {unquoted(entry.get("fqn") or name): name for name, entry in entries.items()}
    readers: dict[str, list[str]] = {}
    for name, entry in entries.items():
        for parent in entry.get("depends_on", ()):
            readers.setdefault(names.get(parent, parent), []).append(name)
    return readers


def _schedules(manifest: Mapping[str, Any]) -> dict[str, Any]:
    groups = manifest.get("dag_groups")
    dags = groups if groups and isinstance(groups, list) else [manifest]
    return {
        str(dag.get("dag_id")): dag["schedule"]
        for dag in dags
        if isinstance(dag, Mapping) and "schedule" in dag
    }


def diff_manifests(old: Manifest, new: Manifest) -> dict[str, list[str]]:
    """Sorted model names under each category. Each manifest is a dict or a file's path."""
    return compare(old, new).names()
