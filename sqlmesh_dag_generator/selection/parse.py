"""What a selector parses into."""

from __future__ import annotations

import re
import typing
from collections.abc import Iterable
from dataclasses import dataclass

from sqlmesh_dag_generator.errors import SelectionError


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


MAX_LENGTH = 200_000

_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_WORD = re.compile(rf"""(?:{_QUOTED}|[^\s"'])+|["']""", re.DOTALL)
_PIECE = re.compile(rf"""((?:{_QUOTED}|[^,"'])*)(,?)""", re.DOTALL)
_TERM = re.compile(
    rf"""
    (?P<at>@)?
    (?:(?P<up>[0-9]{{0,6}})\+)?
    (?:(?P<method>[\w.]+):)?
    (?P<value>(?:{_QUOTED}|[^+"'])*)
    (?:\+(?P<down>[0-9]{{0,6}}))?
    """,
    re.VERBOSE | re.DOTALL,
)


def parse(selectors: str | Iterable[str]) -> Union:
    """The union of one or several selector strings."""
    texts = [selectors] if isinstance(selectors, str) else selectors
    return Union(tuple(word for text in texts for word in _words(text)))


def _words(text: str) -> list[Expression]:
    if len(text) > MAX_LENGTH:
        raise SelectionError(
            f"A selector is longer than {MAX_LENGTH:,} characters. Use a tag, a path or a list."
        )
    words = _WORD.findall(text)
    if not words:
        raise SelectionError("A selector is empty. Remove it, or name some models.")
    if '"' in words or "'" in words:
        raise SelectionError(f"{_shown(text)} has a quote that is never closed.")
    return [_intersection(word) for word in words]


def _intersection(word: str) -> Expression:
    pieces = []
    for piece, comma in _PIECE.findall(word):
        if not piece:
            raise SelectionError(
                f"{_shown(word)} has a comma with nothing on one side. A comma means "
                '"and", and takes no space; a space means "or".'
            )
        pieces.append(parse_term(piece))
        if not comma:
            break
    return pieces[0] if len(pieces) == 1 else Intersection(tuple(pieces))


def parse_term(text: str) -> Term:
    match = _TERM.fullmatch(text)
    if not match:
        raise SelectionError(
            f"{_shown(text)} has a misplaced +. It goes first (+x, 2+x) or last (x+, x+2); "
            "put a name that holds one in quotes."
        )
    at, up, method, written, down = match.group("at", "up", "method", "value", "down")
    if at and (up is not None or down is not None):
        raise SelectionError(f"{_shown(text)} has both @ and +. @x includes x+, so drop the +.")
    value, quotes = re.subn(_QUOTED, _unquote, written, flags=re.DOTALL)
    if not value:
        raise SelectionError(f"{_shown(text)} has no value. Write it like tag:finance or +orders.")
    return Term(
        text=text,
        method=(method or default_method(value)).lower(),
        value=value,
        literal=bool(quotes),
        parents=_depth(up),
        children=_depth(down),
        childrens_parents=bool(at),
    )


def default_method(value: str) -> str:
    if "/" in value:
        return "path"
    return "file" if value.lower().endswith((".sql", ".py")) else "name"


def _unquote(match: re.Match[str]) -> str:
    quoted = match.group()
    return quoted[1:-1] if quoted[0] == "'" else re.sub(r'\\(["\\])', r"\1", quoted[1:-1])


def _depth(digits: str | None) -> int | None:
    return 0 if digits is None else int(digits) if digits else None


def _shown(text: str) -> str:
    line = " ".join(text.split())
    return f"`{line if len(line) <= 80 else line[:77] + '...'}`"
