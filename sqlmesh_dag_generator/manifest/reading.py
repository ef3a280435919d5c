"""Reads manifests, ours or those of `sqlmesh-dag-generator` 0.13, and compares two."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Union

from sqlmesh_dag_generator.common.formatting import unquoted
from sqlmesh_dag_generator.common.ticks import plain_cron
from sqlmesh_dag_generator.errors import ConfigError
from sqlmesh_dag_generator.graph.model import descendant_counts

VERSION = 1
MAX_BYTES = 256 * 1024 * 1024

_LISTS = ("tags", "audits", "depends_on", "sources", "columns", "missing_columns")
_TEXTS = {"name", "fqn", "task_id", "dag_id", "kind", "cron", "cron_tz", "interval_unit", "owner"}
_TEXTS |= {"path", "project", "description", "dataset_uri", "data_hash", "metadata_hash"}


def read_manifest(source: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Any]:
    """The manifest with lower-case keys, and with standalone audits among its `models`."""
    if isinstance(source, Mapping):
        return _checked(source, "The manifest")
    path = Path(source)
    try:
        # A pipe has no size.
        with path.open("rb") as file:
            size = path.stat().st_size
            text = b"" if size > MAX_BYTES else file.read(MAX_BYTES + 1)
        if max(size, len(text)) > MAX_BYTES:
            raise ConfigError("larger than 256 MiB, the limit for a manifest.")
        content = json.loads(text, object_pairs_hook=_without_duplicates)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not a manifest: it is not JSON ({error}).") from None
    return _checked(content, str(path))


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ConfigError(f'"{key}" is given twice. Write the manifest again with --manifest.')
        found[key] = value
    return found


def _checked(content: Any, where: str) -> dict[str, Any]:
    keys = {str(k).lower(): v for k, v in content.items()} if isinstance(content, Mapping) else {}
    if "manifest_version" not in keys or not isinstance(keys.get("models"), Mapping):
        raise ConfigError(
            f"{where} is not a manifest: it lacks manifest_version or models. "
            "Write one with `sqlmesh-dag-gen --manifest PATH`."
        )
    if keys["manifest_version"] not in (VERSION, str(VERSION)):
        raise ConfigError(
            f"{where} has manifest_version {keys['manifest_version']}, and this release reads "
            f"{VERSION}. Upgrade airflow-provider-sqlmesh."
        )
    audits = keys.get("standalone_audits") or {}
    if not isinstance(audits, Mapping):
        raise ConfigError(f"{where}: standalone_audits should be a mapping by name.")
    entries = {**keys["models"], **audits}
    return {**keys, "models": {n: _entry(e, f"{where}: models.{n}") for n, e in entries.items()}}


def _entry(content: Any, where: str) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise ConfigError(f"{where} should be a mapping of the model's fields.")
    entry = {str(key).lower(): value for key, value in content.items()}
    for key in entry.keys() & _LISTS:
        values = [entry[key]] if isinstance(entry[key], str) else entry[key] or []
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise ConfigError(f"{where}.{key} should be a list of names.")
        entry[key] = sorted(values)
    for key in entry.keys() & _TEXTS:
        if not isinstance(entry[key], (str, type(None))):
            raise ConfigError(f"{where}.{key} should be text.")
        entry[key] = entry[key] or None
    if entry.get("kind"):
        entry["kind"] = _plain_kind(entry["kind"])
    if entry.get("interval_unit"):
        entry["interval_unit"] = entry["interval_unit"].rpartition(".")[2].upper()
    return entry


def _plain_kind(kind: str) -> str:
    """`SCDType2ByTimeKind<...>`, a Python repr, as SCD_TYPE_2_BY_TIME."""
    name, is_repr, _ = kind.partition("Kind<")
    if is_repr:
        name = "_".join(re.findall(r"SCD|[A-Z][a-z]+|\d", name))
    return name.upper()


Manifest = Union[Mapping[str, Any], str, os.PathLike[str]]
Entries = Mapping[str, Mapping[str, Any]]

#: Each change's category, model and fields.
_Found = list[tuple[str, str, dict[str, tuple[Any, Any]]]]

#: The fields behind each way in which a model that is on both sides can differ.
_FIELDS = {
    "renamed": ("task_id",),
    "rescheduled": ("cron", "cron_tz", "interval_unit"),
    "rewired": ("depends_on", "sources"),
    "moved": ("dag_id",),
    "modified": (
        *("data_hash", "columns", "missing_columns", "kind", "owner", "tags", "audits"),
        *("description", "metadata_hash"),
    ),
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
    found: _Found = []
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

    _blame_upstream(found, after)
    were_below, are_below = (descendant_counts(_readers(side)) for side in (before, after))
    changes = [
        Change(kind, name, fields, (were_below if kind == "removed" else are_below).get(name, 0))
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
    if new.get("missing_columns") and "missing_columns" not in old:
        found["modified"]["missing_columns"] = ([], new["missing_columns"])
    # The metadata hash covers the cron too, and is news only if no plain field tells more.
    if found["rescheduled"] or len(found["modified"]) > 1:
        found["modified"].pop("metadata_hash", None)
    if len({plain_cron(cron or "") for cron in found["rescheduled"].get("cron", ())}) == 1:
        del found["rescheduled"]["cron"]
    return {category: fields for category, fields in found.items() if fields}


def _blame_upstream(found: _Found, after: Entries) -> None:
    """A model's metadata hash covers its parents' columns, so those may be all that changed."""
    reshaped = {
        unquoted(after[name].get("fqn") or name): name
        for _, name, fields in found
        if fields.keys() & {"columns", "data_hash"}
    }
    for _, name, fields in found:
        above = after[name].get("depends_on", ()) if [*fields] == ["metadata_hash"] else ()
        if parents := [reshaped[parent] for parent in above if parent in reshaped]:
            fields["upstream"] = (fields.pop("metadata_hash")[0], parents)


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
