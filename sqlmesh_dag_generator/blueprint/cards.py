"""The Markdown cards that Airflow's UI shows for a task and for the DAG."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from sqlmesh_dag_generator.graph.model import Lineage, Model
from sqlmesh_dag_generator.words import counted, listed

_ESCAPES = str.maketrans(
    {"<": "&lt;", ">": "&gt;", "&": "&amp;", "\n": " ", "\r": " "}
    | {mark: "\\" + mark for mark in "\\`*_[]|#!~"}
)
_OPENING = re.compile(r"^(\d*)((?<=\d)[.)](?=\s|$)|(?<!\d)[-+=])")
_MAX_NAMES = 25


@lru_cache(maxsize=8192)
def text(words: str) -> str:
    """Users' words, kept from being read as Markdown or HTML."""
    # Only at the start of a line would these make a list, a rule or a heading.
    return _OPENING.sub(r"\1\\\2", words.strip().translate(_ESCAPES))


def _table(head: str, rows: Iterable[str]) -> str:
    return "\n".join([head, "|---" * (head.count("|") - 1) + "|", *rows])


def _facts(facts: Mapping[str, str | None]) -> str:
    return "\n".join(f"- **{name}:** {text(value)}" for name, value in facts.items() if value)


def model_card(model: Model, lineage: Lineage) -> str:
    def names(keys: Iterable[str]) -> str:
        return listed(sorted(lineage.nodes[key].display_name for key in keys), _MAX_NAMES)

    zone = f" ({model.cron_tz})" if model.cron_tz else ""
    facts = {
        "Table": None if model.kind == "AUDIT" else ".".join(model.parts),
        "Kind": model.kind,
        "Cron": f"{model.cron}{zone}" if model.has_intervals else None,
        "Time column": model.time_column,
        "Owner": model.owner,
        "Grain": ", ".join(model.grains),
        "Tags": ", ".join(model.tags),
        "Audits": ", ".join(model.audits),
        "Reads": names(model.dependencies),
        "Read by": names(lineage.children[model.name]),
        "File": model.path,
    }
    comments = model.column_descriptions
    columns = [
        f"| {text(name)} | {text(kind)} | {text(comments.get(name, ''))} |"
        for name, kind in model.columns.items()
    ]
    parts = [
        f"### {text(model.display_name)}",
        text(model.description or ""),
        _facts(facts),
        _table("| Column | Type | Comment |", columns) if columns else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def dag_card(models: Mapping[str, Model], project: str, gateway: str | None, select: str) -> str:
    cadences = Counter((m.kind, m.cron if m.has_intervals else None) for m in models.values())
    rows = [
        f"| {text(kind)} | {text(cron or '')} | {count} |"
        for (kind, cron), count in sorted(cadences.items(), key=str)
    ]
    facts = {
        "Gateway": gateway,
        "Selection": select,
        "Owners": listed(sorted({model.owner for model in models.values() if model.owner})),
    }
    parts = [
        f"### SQLMesh project {text(project)}",
        f"{counted(len(models), 'model')}, one task each. A green task loaded its model's data, "
        "or says in the last line of its log why there was none to load.",
        _facts(facts),
        _table("| Kind | Cron | Models |", rows),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
