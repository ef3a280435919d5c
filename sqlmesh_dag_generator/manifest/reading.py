"""Reads a manifest, ours or one of `sqlmesh-dag-generator` 0.13, into one form."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sqlmesh_dag_generator.errors import ConfigError

VERSION = 1
MAX_BYTES = 256 * 1024 * 1024

_LISTS = ("tags", "audits", "depends_on", "sources")
_TEXTS = {"name", "fqn", "task_id", "dag_id", "kind", "cron", "cron_tz", "interval_unit", "owner"}
_TEXTS |= {"path", "project", "description", "dataset_uri", "data_hash", "metadata_hash"}


def read_manifest(source: Mapping[str, Any] | str | os.PathLike[str]) -> dict[str, Any]:
    """The manifest with lower-case keys, and with standalone audits among its `models`."""
    if isinstance(source, Mapping):
        return _checked(source, "The manifest")
    path = Path(source)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError("larger than 256 MiB, the limit for a manifest.")
        content = json.loads(path.read_bytes(), object_pairs_hook=_without_duplicates)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is no manifest: it is not JSON ({error}).") from None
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
            f"{where} is no manifest: it lacks manifest_version or models. "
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
