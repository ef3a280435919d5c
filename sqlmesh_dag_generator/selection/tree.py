"""What a selector parses into."""

from __future__ import annotations

import typing
from dataclasses import dataclass


@dataclass(frozen=True)
class Term:
    """One `method:value` with its graph operators. A depth of None has no limit."""

    text: str
    method: str
    value: str
    #: The value was quoted, so `*`, `?` and `[` in it are plain characters.
    literal: bool = False
    parents: int | None = 0
    children: int | None = 0
    childrens_parents: bool = False


@dataclass(frozen=True)
class Union:
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Intersection:
    """With no items, every model."""

    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Difference:
    keep: Expression
    drop: Expression


Expression = typing.Union[Term, Union, Intersection, Difference]
EVERYTHING = Intersection(())
