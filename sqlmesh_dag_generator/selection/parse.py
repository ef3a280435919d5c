"""Parses selector text, and named selectors in our form or dbt's, into trees."""

from __future__ import annotations

import graphlib
import re
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sqlmesh_dag_generator.common.formatting import did_you_mean
from sqlmesh_dag_generator.config.section import as_list, lower_keys
from sqlmesh_dag_generator.errors import ConfigError, SelectionError
from sqlmesh_dag_generator.selection.methods import METHOD_NAMES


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


MAX_DEPTH = 50

_SET_KEYS = ("union", "intersection", "exclude")
_OPERATOR_KEYS = ("parents", "children", "parents_depth", "children_depth", "childrens_parents")
_ENTRY_KEYS = ("name", "definition", "description", "default")


@dataclass(frozen=True)
class NamedSelectors:
    trees: dict[str, Expression]
    #: dbt's `default: true`: what an empty `select` means.
    default: Expression = EVERYTHING


def read_named(selectors: Mapping[str, Any] | list[Any] | None) -> NamedSelectors:
    if isinstance(selectors, list):
        entries = [_entry(entry) for entry in selectors]
    else:
        entries = [{"name": name, "definition": d} for name, d in (selectors or {}).items()]
    trees: dict[str, Expression] = {}
    defaults = []
    for entry in entries:
        name = str(entry["name"]).lower()
        try:
            if name in trees:
                raise SelectionError("it is defined twice; keep one.")
            trees[name] = _tree(entry["definition"], depth=1)
            if _flag(entry, "default"):
                defaults.append(trees[name])
        except ConfigError as error:
            raise SelectionError(f"selectors.{name}: {error}") from None
    _refuse_long_chains(trees)
    if len(defaults) > 1:
        raise SelectionError("selectors: more than one has default: true; keep one.")
    return NamedSelectors(trees, *defaults)


def _refuse_long_chains(trees: Mapping[str, Expression]) -> None:
    """Each selector that another refers to is a level too. Evaluating names a cycle."""
    refers_to = {name: _references(tree) & trees.keys() for name, tree in trees.items()}
    depths: dict[str, int] = {}
    with suppress(graphlib.CycleError):
        for name in graphlib.TopologicalSorter(refers_to).static_order():
            depths[name] = 1 + max((depths[other] for other in refers_to[name]), default=0)
            if depths[name] > MAX_DEPTH:
                raise SelectionError(
                    f"selectors.{name}: nested more than {MAX_DEPTH} levels deep, through the "
                    "selectors that it refers to. Flatten it."
                )


def _references(tree: Expression) -> set[str]:
    if isinstance(tree, Term):
        return {tree.value.lower()} if tree.method == "selector" else set()
    parts = (tree.keep, tree.drop) if isinstance(tree, Difference) else tree.items
    return set().union(*map(_references, parts))


def _entry(entry: Any) -> dict[str, Any]:
    keys = lower_keys(entry) if isinstance(entry, Mapping) else {}
    _only(keys, _ENTRY_KEYS, "selectors: ")
    if "name" not in keys or "definition" not in keys:
        raise SelectionError("selectors: each entry of the list needs a name and a definition.")
    return keys


def _only(keys: Mapping[str, Any], known: tuple[str, ...], where: str = "") -> None:
    for key in keys:
        if key not in known:
            raise SelectionError(f'{where}unknown key "{key}".{did_you_mean(key, known)}')


def _tree(definition: Any, depth: int) -> Expression:
    if depth > MAX_DEPTH:
        raise SelectionError(f"nested more than {MAX_DEPTH} levels deep.")
    if isinstance(definition, str):
        return parse(definition)
    if isinstance(definition, (list, tuple)) and definition:
        return _combine(Union, definition, depth)
    if not isinstance(definition, Mapping) or not definition:
        raise SelectionError(f"expected a selector, a list or a mapping, not {definition!r}.")

    keys = {key: value for key, value in lower_keys(definition).items() if value not in (None, [])}
    _only(keys, (*_SET_KEYS, *_OPERATOR_KEYS, "method", "value", *METHOD_NAMES))
    parts = [
        _combine(operation, as_list(keys[key]), depth)
        for key, operation in (("union", Union), ("intersection", Intersection))
        if key in keys
    ]
    if term_keys := {key: value for key, value in keys.items() if key not in _SET_KEYS}:
        parts.append(_term(term_keys))
    if not keys:
        raise SelectionError("it selects nothing, because all its keys are empty.")
    tree = Intersection(tuple(parts))
    return Difference(tree, _tree(keys["exclude"], depth + 1)) if "exclude" in keys else tree


def _combine(operation: Any, items: Any, depth: int) -> Expression:
    """As in dbt, an item that is only an `exclude` is taken from the result of the others."""
    keep, drop = [], []
    for item in items:
        tree = _tree(item, depth + 1)
        if isinstance(tree, Difference) and tree.keep == EVERYTHING:
            drop.append(tree.drop)
        else:
            keep.append(tree)
    combined: Expression = operation(tuple(keep)) if keep else EVERYTHING
    return Difference(combined, Union(tuple(drop))) if drop else combined


def _term(keys: dict[str, Any]) -> Term:
    naming = {key: value for key, value in keys.items() if key not in _OPERATOR_KEYS}
    if naming.keys() == {"method", "value"}:
        method, value = naming["method"], naming["value"]
    elif len(naming) == 1 and not naming.keys() & {"method", "value"}:
        [(method, value)] = naming.items()
    else:
        raise SelectionError("a mapping names one method and its value, such as {tag: finance}.")
    if isinstance(value, (list, Mapping)):
        raise SelectionError(f"the value of {method} is one word; use a union for several.")
    method = str(method).lower()
    term = Term(f"{method}:{value}", method, str(value), literal=method == "cron")
    return replace(
        term,
        parents=_named_depth(keys, "parents"),
        children=_named_depth(keys, "children"),
        childrens_parents=_flag(keys, "childrens_parents"),
    )


def _flag(keys: Mapping[str, Any], key: str) -> bool:
    word = str(keys.get(key, False)).lower()
    if word not in ("true", "false"):
        raise SelectionError(f"{key} should be true or false.")
    return word == "true"


def _named_depth(keys: Mapping[str, Any], direction: str) -> int | None:
    depth = keys.get(f"{direction}_depth")
    if depth is None:
        return None if _flag(keys, direction) else 0
    if not _flag(keys, direction) or not str(depth).isdecimal():
        raise SelectionError(f"{direction}_depth is a whole number, and needs {direction}: true.")
    return int(depth)
