"""Reads a YAML file strictly: no duplicate key, no surprising number, no runaway size."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from sqlmesh_dag_generator.errors import ConfigError

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_CHARACTERS = 4 * MAX_BYTES
_MAX_DIGITS = 100


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise _at(key.start_mark, f'"{key.value}" is given twice; keep one')
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _number_as_written(loader: _Loader, node: yaml.ScalarNode) -> Any:
    """YAML 1.1 reads 010 as 8, 1.10 as 1.1 and 6:30 as 390. Such a value stays text."""
    if len(node.value) > _MAX_DIGITS:
        return node.value
    number = yaml.SafeLoader.yaml_constructors[node.tag](loader, node)
    return number if str(number) == node.value else node.value


def _date(loader: _Loader, node: yaml.ScalarNode) -> Any:
    try:
        return loader.construct_yaml_timestamp(node)
    except ValueError:
        raise _at(node.start_mark, f"{node.value} is not a date") from None


_Loader.add_constructor("tag:yaml.org,2002:int", _number_as_written)
_Loader.add_constructor("tag:yaml.org,2002:float", _number_as_written)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _date)


def _at(mark: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


@dataclass
class _Size:
    values: int = 1
    characters: int = 0
    depth: int = 0

    def add(self, inner: _Size) -> None:
        self.values += inner.values
        self.characters += inner.characters
        self.depth = max(self.depth, inner.depth)


def _check_limits(content: bytes) -> None:
    """Measures the document as it will be with its aliases expanded, without building it."""
    anchored: dict[str | None, _Size] = {}
    # The document, and then each collection that has begun and not ended.
    opened: list[tuple[str | None, _Size]] = [(None, _Size())]
    for event in yaml.parse(content, Loader=_Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, _Size()))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, size = opened.pop()
            anchored[anchor] = replace(size, depth=size.depth + 1)
            opened[-1][1].add(anchored[anchor])
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = _Size(characters=len(event.value))
            opened[-1][1].add(anchored[event.anchor])
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise _at(event.start_mark, f"*{event.anchor} contains itself")
            opened[-1][1].add(anchored.get(event.anchor, _Size()))
        size = opened[-1][1]
        if len(opened) - 1 + size.depth > MAX_DEPTH:
            raise _at(event.start_mark, f"nested more than {MAX_DEPTH} levels deep")
        if size.values > MAX_VALUES:
            raise _at(event.start_mark, f"more than {MAX_VALUES:,} values, with aliases expanded")
        if size.characters > MAX_CHARACTERS:
            raise _at(event.start_mark, "more than 4 MiB of text, with aliases expanded")


def read_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"{path}: larger than 1 MiB, the limit for a config file")
        _check_limits(content)
        return yaml.load(content, Loader=_Loader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a password.
        mark = error.problem_mark or error.context_mark
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise ConfigError(f"{path}, line {mark.line + 1 if mark else 1}: {problem}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
