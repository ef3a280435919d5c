"""The work that a run saves with `skip_unchanged`, and what filling many gaps costs."""

from __future__ import annotations

import json
from datetime import timedelta

from scripts.bench.lab import DAY, END, Lab, Synthetic
from scripts.bench.report import Table
from scripts.bench.runs import NATIVE, TOGETHER
from scripts.bench.scheduler import run
from tests.support.projects import millis


def unchanged(lab: Lab) -> Table:
    """Ten sources, each with a chain of FULL models."""
    depth = 2 if lab.quick else 10
    table = Table("wall", f"{10 * depth} FULL models over ten sources")
    project = Synthetic(lab.folder / "chains", 0, lab.postgres.new_database("chains"))
    project.sql("CREATE SCHEMA raw")
    for source in range(10):
        parent = f"raw.s{source}"
        project.sql(f"CREATE TABLE {parent} AS SELECT 1 AS n, NOW() AS loaded_at")
        for name in (f"c{source}.m{step}" for step in range(depth)):
            project.model(name, "kind FULL, cron '@daily'", f"SELECT n::INT AS n FROM {parent}")
            parent = name
    lab.deploy(project)
    lab.warm(project)
    sources = {"select": "source:raw.*", "loaded_at": "loaded_at"}
    cut = millis(f"{DAY}")
    for _ in range(2):
        project.sql(f"DELETE FROM sqlmesh._intervals WHERE start_ts >= {cut}")
        project.sql(f"UPDATE sqlmesh._intervals SET end_ts = LEAST(end_ts, {cut})")
        project.sql("UPDATE raw.s3 SET n = n + 1, loaded_at = NOW()")
        run(lab, "ours", project, skip_unchanged=True, sources=sources, execution=TOGETHER)

    found = lab.metadata.sql("SELECT value::TEXT FROM xcom WHERE key = 'return_value'")
    results = [result for (text,) in found if "model" in (result := json.loads(text) or {})]
    rebuilt = {result["model"] for result in results if result["status"] == "success"}
    assert rebuilt == {project.fqn(f"c3.m{step}") for step in range(depth)}, rebuilt
    assert project.sql(f"SELECT n FROM c3.m{depth - 1}") == [(3,)]
    table.figure("models rebuilt after one source has changed", len(rebuilt))
    return table


def gaps(lab: Lab) -> Table:
    count = 3 if lab.quick else 25
    table = Table("cpu", f"{count} gaps in a model with nine downstream", memory=False)
    project = Synthetic(lab.folder / "gaps", 10, lab.postgres.new_database("gaps"))
    lab.deploy(project)
    lab.warm(project)
    [name, *_] = project.kinds
    days = [DAY - timedelta(days=2 * back) for back in range(count)]
    ways = {
        NATIVE: lambda: lab.time(["sqlmesh", "run", "--end", f"{END} 00:00"], cwd=project.path),
        "the model's task": lambda: lab.probe(
            "ours", lab.dag_file("ours", project), f"sqlmesh_gaps_{name.replace('.', '_')}"
        ),
    }
    for _ in range(1 if lab.quick else 3):
        for label, fill in ways.items():
            lab.forget_runs()
            project.forget_days(name, days)
            table.add(label, fill())
            assert project.count(name) == 365
    table.ratio("the model's task", NATIVE, at_most=1.5)
    return table
