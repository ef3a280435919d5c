"""Evaluates selector trees on a project's lineage."""

from __future__ import annotations

import fnmatch
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any

from sqlmesh_dag_generator.common.formatting import did_you_mean, shortened, unquoted
from sqlmesh_dag_generator.errors import SelectionError
from sqlmesh_dag_generator.graph.model import Lineage, Model, reach
from sqlmesh_dag_generator.selection.methods import METHOD_NAMES, METHODS
from sqlmesh_dag_generator.selection.parse import (
    MAX_DEPTH,
    Difference,
    Expression,
    Term,
    Union,
    parse,
    read_named,
)

log = logging.getLogger(__name__)

#: Finding a name's nearest takes a look at every other, so only the first few get one.
_MAX_HINTS = 10


class Selector:
    """Answers selections about one project. `state` holds the entries of an earlier manifest."""

    def __init__(
        self,
        lineage: Lineage,
        named: Mapping[str, Any] | list[Any] | None = None,
        state: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self._lineage = lineage
        self._named = read_named(named)
        self._state = state
        #: The terms that have matched nothing, each warned of once.
        self.complaints: dict[str, None] = {}
        self._hints: dict[Term, str] = {}
        self._indexes: dict[str, dict[str, set[str]]] = {}
        self._resolved: dict[str, tuple[set[str], list[Term]]] = {}

    def select(
        self,
        select: str | Iterable[str] | None = None,
        exclude: str | Iterable[str] | None = None,
        narrow: Iterable[str] = (),
        among: Iterable[str] | None = None,
    ) -> set[str]:
        """The quoted names of the project's models that are selected; an error if none is.

        With `among`, those of the given names that are selected, which may be none.
        """
        unmatched: list[Term] = []
        found = self._evaluate(parse(select) if select else self._named.default, unmatched)
        for selector in narrow:
            found = found & self._evaluate(parse(selector), unmatched)
        kept = found - self._evaluate(parse(exclude), []) if exclude else found
        chosen = kept.intersection(self._lineage.declared if among is None else among)

        complaints = [self._no_match(term) for term in dict.fromkeys(unmatched)]
        if not chosen and among is None:
            raise SelectionError(" ".join(complaints[:3]) or _why_empty(select, found, kept))
        for complaint in complaints:
            if complaint not in self.complaints:
                self.complaints[complaint] = None
                log.warning("%s", complaint)
        return chosen

    def find(self, names: str | Iterable[str]) -> set[str]:
        """Models by any spelling or selector, where one that matches nothing is an error."""
        found, complaints = self.search(names)
        if complaints:
            raise SelectionError(next(iter(complaints.values())))
        return found

    def search(self, names: str | Iterable[str]) -> tuple[set[str], dict[str, str]]:
        """Returns the matches, and an error message for each term that matches nothing."""
        found: set[str] = set()
        unmatched: list[Term] = []
        for name in [names] if isinstance(names, str) else names:
            # A whole name needs no quotes, whatever characters it has.
            if name in self._lineage.nodes:
                found.add(name)
            elif exact := self._index("name").get(unquoted(name).lower()):
                found |= exact
            else:
                found |= self._evaluate(parse(name), unmatched)
        return found, {term.text: self._no_match(term) for term in unmatched}

    def one(self, name: str) -> Model:
        found = sorted(self.find(name))
        if len(found) != 1:
            raise SelectionError(
                f'"{name}" should name one model, but it matches {len(found)}. '
                "Write it with its schema, such as dwh.orders."
            )
        return self._lineage.nodes[found[0]]

    def check_named(self) -> None:
        """Raises if any named selector is wrong, whether or not something uses it."""
        for name in self._named.trees:
            self._evaluate(Term(f"selector:{name}", "selector", name), [])

    def _evaluate(
        self, tree: Expression, unmatched: list[Term], within: tuple[str, ...] = (), depth: int = 0
    ) -> set[str]:
        """`within` names the selectors being resolved, and `unmatched` collects empty terms."""
        if depth > 4 * MAX_DEPTH:
            raise SelectionError(f"selector:{within[0]} is nested too deeply; flatten it.")
        if isinstance(tree, Term):
            if tree.method == "selector":
                matched = self._named_selector(tree, unmatched, within, depth)
            elif not (matched := self._match(tree)):
                unmatched.append(tree)
            return self._widen(matched, tree)
        if isinstance(tree, Difference):
            keep = self._evaluate(tree.keep, unmatched, within, depth + 1)
            return keep - self._evaluate(tree.drop, [], within, depth + 1)
        sets = [self._evaluate(item, unmatched, within, depth + 1) for item in tree.items]
        if isinstance(tree, Union):
            return set().union(*sets)
        return set.intersection(*sets) if sets else set(self._lineage.nodes)

    def _widen(self, matched: set[str], term: Term) -> set[str]:
        if term.childrens_parents:
            return reach(reach(matched, self._lineage.children), self._lineage.parents)
        found = matched
        if term.parents != 0:
            found = found | reach(matched, self._lineage.parents, term.parents)
        if term.children != 0:
            found = found | reach(matched, self._lineage.children, term.children)
        return found

    def _named_selector(
        self, term: Term, unmatched: list[Term], within: tuple[str, ...], depth: int
    ) -> set[str]:
        name, trees = term.value.lower(), self._named.trees
        if name not in trees:
            hint = did_you_mean(name, trees, "selector:") or " Define it under selectors."
            raise SelectionError(f'"{term.text}" names no selector.{hint}')
        if name in within:
            cycle = " → ".join((*within[within.index(name) :], name))
            raise SelectionError(f"Selectors refer to each other in a cycle: {cycle}.")
        if name not in self._resolved:
            empty: list[Term] = []
            found = self._evaluate(trees[name], empty, (*within, name), depth + 1)
            self._resolved[name] = found, list(dict.fromkeys(empty))
        unmatched += self._resolved[name][1]
        return self._resolved[name][0]

    def _match(self, term: Term) -> set[str]:
        if term.method == "state":
            return self._changed(term)
        if term.method == "regex":
            return self._by_regex(term)
        if term.method not in METHODS:
            hint = did_you_mean(term.method, METHOD_NAMES) or f" Use {', '.join(METHOD_NAMES)}."
            raise SelectionError(f'"{term.text}" has an unknown method, {term.method}.{hint}')
        method, index = METHODS[term.method], self._index(term.method)
        value = method.tidy(term.value).lower()
        if term.literal or value in index or not re.search(r"[*?[]", value):
            if method.choices and value.upper() not in method.choices:
                hint = did_you_mean(value, method.choices, f"{term.method}:")
                raise SelectionError(
                    f'"{term.text}" is not a known {term.method}.'
                    + (hint or f" Use {', '.join(method.choices)}.")
                )
            return index.get(value, set())
        words = fnmatch.filter(index, value)
        if method.dotted and "." not in value:
            words = [word for word in words if "." not in word]
        return set().union(*(index[word] for word in words))

    def _index(self, method: str) -> dict[str, set[str]]:
        """Models by each word, in lower case, that the method finds them by."""
        if method not in self._indexes:
            index = self._indexes[method] = {}
            for name, model in self._lineage.nodes.items():
                for word in filter(None, METHODS[method].words(model)):
                    index.setdefault(word.lower(), set()).add(name)
        return self._indexes[method]

    def _by_regex(self, term: Term) -> set[str]:
        try:
            pattern = re.compile(term.value, re.IGNORECASE)
        except (re.error, OverflowError, RecursionError) as error:
            raise SelectionError(f'"{term.text}" is not a regular expression: {error}.') from None
        nodes = self._lineage.nodes.values()
        return {m.name for m in nodes if pattern.match(m.name) or pattern.match(m.display_name)}

    def _changed(self, term: Term) -> set[str]:
        wanted = term.value.lower()
        if wanted not in ("new", "modified"):
            raise SelectionError(f'"{term.text}" is not a state. Use state:new or state:modified.')
        if self._state is None:
            raise SelectionError(
                f'"{term.text}" needs a manifest to compare with. Pass --state MANIFEST.'
            )
        changed = set()
        for name, model in self._lineage.declared.items():
            before = self._state.get(model.display_name)
            if before is None:
                changed.add(name)
            elif wanted == "modified":
                if "data_hash" not in before:
                    raise SelectionError(
                        f'"{term.text}" needs definition hashes, which that manifest lacks. '
                        "Write it again with this version's --manifest."
                    )
                hashes = before["data_hash"], before.get("metadata_hash")
                if hashes != (model.data_hash, model.metadata_hash):
                    changed.add(name)
        return changed

    def _no_match(self, term: Term) -> str:
        if term.method == "path" and not self._index("path"):
            return f'"{term.text}" matches no model: a graph from state knows no paths. Use tags.'
        has_words = term.method in METHODS and not METHODS[term.method].choices
        if has_words and term not in self._hints and len(self._hints) < _MAX_HINTS:
            prefix = f"{term.method}:" if f"{term.method}:" in term.text.lower() else ""
            others = () if prefix else ("tag", "owner")
            self._hints[term] = next(
                (
                    f" Did you mean {method}:{term.value}?"
                    for method in others
                    if term.value.lower() in self._index(method)
                ),
                did_you_mean(term.value, self._index(term.method), prefix),
            )
        return f'"{shortened(term.text, 300)}" matches no model.{self._hints.get(term, "")}'


def _why_empty(select: Any, found: set[str], kept: set[str]) -> str:
    if found and not kept:
        return "The selection is empty: exclude removes every selected model."
    if kept:
        return "The selection holds only undeclared sources. Add + to select what reads them."
    written = select if isinstance(select, str) else " ".join(select or ["*"])
    return f'The selection "{written}" is empty: no model meets all its conditions.'


def select_models(
    models: Mapping[str, Model],
    select: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    named_selectors: Mapping[str, Any] | list[Any] | None = None,
) -> set[str]:
    """The keys of `models` that a selection matches."""
    return Selector(Lineage(models), named_selectors).select(select, exclude)


def explain_selection(
    models: Mapping[str, Model],
    select: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    named_selectors: Mapping[str, Any] | list[Any] | None = None,
) -> list[str]:
    """What a selection matches, as sorted names without quotes."""
    return sorted(map(unquoted, select_models(models, select, exclude, named_selectors)))
