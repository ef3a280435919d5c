"""The same graph as a dbt project, for Cosmos."""

from __future__ import annotations

import re
from datetime import timedelta

import yaml

from scripts.bench.lab import DAY, Lab, Synthetic
from tests.support.projects import Project

_KINDS = {
    "INCREMENTAL": "materialized='incremental', unique_key='ds'",
    "FULL": "materialized='table'",
    "VIEW": "materialized='view'",
}


def dbt_twin(lab: Lab, source: Synthetic) -> Project:
    """Built up to the day before `DAY`, which its next run then loads."""
    connection = lab.postgres.new_database("dbt")
    twin = Project(lab.folder / "dbt", connection=connection)
    for name, kind in source.kinds.items():
        text = (source.path / f"models/{name.replace('.', '/')}.sql").read_text()
        query = re.sub(r"l\d\.(model_\d+)", r"{{ ref('\1') }}", text.partition(");\n\n")[2])
        query = re.sub(r"@(start|end)_date", rf"""'{{{{ var("\1", "{DAY}") }}}}'""", query)
        config = _KINDS[kind.partition("_")[0]]
        twin.write(f"models/{name.partition('.')[2]}.sql", f"{{{{ config({config}) }}}}\n{query}")
    output = {**connection, "schema": "dbt", "threads": 4}
    for file, content in {
        "dbt_project.yml": {"name": "bench", "profile": "bench"},
        "profiles.yml": {"bench": {"target": "bench", "outputs": {"bench": output}}},
    }.items():
        twin.write(file, yaml.safe_dump(content))
    history = {"start": f"{DAY - timedelta(days=364)}", "end": f"{DAY - timedelta(days=1)}"}
    lab.time(["dbt", "run", "--vars", yaml.safe_dump(history)], "cosmos", twin.path)
    lab.time(["dbt", "parse"], "cosmos", twin.path)
    twin.sql("ANALYZE")
    return twin
