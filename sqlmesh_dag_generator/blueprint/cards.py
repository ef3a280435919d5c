"""The Markdown cards that Airflow's UI shows for a task and for the DAG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache

from sqlmesh_dag_generator.common.formatting import counted, listed
from sqlmesh_dag_generator.common.formatting import markdown_text as text
from sqlmesh_dag_generator.graph.model import Lineage, Model

_MAX_NAMES = 25
DAG_HEADING = "### SQLMesh project"

#: The purpose of each helper task, by its command.
_PURPOSES = {
    "approve": "Waits for a person to approve the preview. Only that plan can then be deployed.",
    "audit": "Runs audits on data that is already loaded. It changes nothing.",
    "backfill": "Loads what is missing in a window that you choose. Data that is loaded already "
    "stays as it is. Trigger the DAG to give the models and the window.",
    "end": "Ends the run, and carries a model's failure into the run's state. It takes no worker.",
    "finish": "Runs the project's `after_all` and sends SQLMesh's notifications, also after a "
    "model has failed.",
    "guard": "Names the time that models lack from before this run, and says for each such gap "
    "whether this run fills it, or how you can. It changes nothing.",
    "health_check": "Checks that the warehouse and SQLMesh's state answer. It changes nothing.",
    "invalidate": "Lets a virtual environment expire, so that the next janitor removes it. It "
    "refuses prod.",
    "janitor": "Removes expired environments, and tables that no environment uses. After a DAG's "
    "models, it does so once a day.",
    "lint": "Runs the project's linter, and names each broken rule with its file.",
    "load": "Loads the models that are due, several at a time. Each model's own task then reports "
    "how that went, or loads the model itself if this task did not.",
    "loaded": "Lets the models' tasks start once the loader has ended, however it ended. It takes "
    "no worker.",
    "plan": "Deploys the project's files if they differ from what is deployed, as `sqlmesh plan` "
    "would. The models' tasks run only what is deployed.",
    "preview": "Builds the changed models in an environment of their own, and reports what a "
    "deploy would do to the data. It does not change prod.",
    "recover": "Loads the time that earlier runs missed, unless a gap is longer than the recovery "
    "bound. A model that fails here is left to its own task.",
    "recovered": "Takes no worker: in the mode `together`, the loader fills the gaps that earlier "
    "runs left.",
    "restate": "Loads a window again. **It replaces the data** of the models that you name, and "
    "of all models downstream. Trigger the DAG to give the models and the window.",
    "rollback": "Restores the models as they were before the last deploy, and says what cannot "
    "come back. The models' own tasks then load the time since.",
    "run_all": "Loads all that is due of its models, as `sqlmesh run` would. It is red if any of "
    "them failed.",
    "start": "Finds out which models are due, and runs the project's `before_all`. The task of a "
    "model that is not due then ends without opening SQLMesh.",
    "status": "Logs how far each model is loaded, and why it is behind. It changes nothing.",
    "test": "Runs the project's unit tests, and shows the difference for each that fails.",
    "trigger": "Starts another DAG if this run has loaded new data.",
}


def _table(head: str, rows: Iterable[str]) -> str:
    return "\n".join([head, "|---" * (head.count("|") - 1) + "|", *rows])


@lru_cache(maxsize=8192)
def _column(name: str, kind: str, comment: str) -> str:
    return f"| {text(name)} | {text(kind)} | {text(comment)} |"


def _facts(facts: Mapping[str, str | None]) -> str:
    return "\n".join([f"- **{name}:** {text(value)}" for name, value in facts.items() if value])


def short_kind(kind: str) -> str:
    """Short enough for a node of the graph."""
    return kind.removeprefix("INCREMENTAL_").replace("SCD_TYPE_2", "SCD2")


def helper_card(command: str) -> str:
    return f"{_PURPOSES[command]}\n"


RUNS_NOTHING = "This task runs nothing and takes no worker. It shows the lineage."
WAITS_FOR_SOURCE = "This task loads nothing. It waits until the source is fresh enough."
WAITS_FOR_MODEL = "This task loads nothing. It waits until another DAG has loaded the model."


def model_card(
    model: Model, lineage: Lineage, loaded_in: str | None = None, purpose: str = ""
) -> str:
    """`loaded_in` says where, if not in this DAG. `purpose` is for a task that does not load it."""

    def names(keys: Iterable[str]) -> str:
        return listed(sorted(lineage.nodes[key].display_name for key in keys), _MAX_NAMES)

    zone = f" ({model.cron_tz})" if model.cron_tz else ""
    facts = {
        "Table": None if model.kind in ("AUDIT", "EMBEDDED") else ".".join(model.parts),
        "Kind": model.kind,
        "Loaded in": loaded_in,
        "Cron": f"{model.cron}{zone}" if model.has_intervals else None,
        "Time column": model.time_column,
        "Owner": model.owner,
        "Grain": ", ".join(model.grains),
        "Tags": ", ".join(model.tags),
        "Reads": names(model.dependencies),
        "Read by": names(lineage.children[model.name]),
        "File": model.path,
    }
    audits = [f"- {text(audit)}" for audit in model.audit_uses]
    comments = model.column_descriptions
    columns = [_column(name, kind, comments.get(name, "")) for name, kind in model.columns.items()]
    parts = [
        f"### {text(model.display_name)}",
        purpose,
        text(model.description or ""),
        _facts(facts),
        "\n".join(["**Audits**\n", *audits]) if audits else "",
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
        f"{DAG_HEADING} {text(project)}",
        f"{counted(len(models), 'model')}, one task each. A green task loaded its model's data, "
        "or says in the last line of its log why there was none to load.",
        _facts(facts),
        _table("| Kind | Cron | Models |", rows),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"
