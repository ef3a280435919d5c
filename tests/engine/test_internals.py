"""What the engine uses of SQLMesh's internals is checked, and fails loudly if it goes away."""

import ast
import re
import subprocess
import sys
from datetime import timedelta

import pytest

from tests.engine.test_concurrency import DEPLOYED, SLOW, sleepers
from tests.support.projects import ROOT, ticks

INTERNALS = sorted((ROOT / "sqlmesh_dag_generator/engine/internals").glob("[a-z]*.py"))


@pytest.mark.parametrize("file", INTERNALS, ids=lambda file: file.stem)
def test_each_private_name_is_declared_for_checking_in_the_file_that_uses_it(file):
    nodes = list(ast.walk(ast.parse(file.read_text())))
    used = {n.attr for n in nodes if isinstance(n, ast.Attribute) and re.match("_[a-z]", n.attr)}
    texts = (n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str))
    # The first is PyMySQL's, the second Python's, and the others are our own.
    assert used - {word for text in texts for word in text.split()} <= {
        "_secure",
        "_getframe",
        "_observed_batches",
        "_state",
    }


def test_a_plan_that_would_not_use_our_scheduler_deploys_nothing(airflow, duck, clock, monkeypatch):
    from sqlmesh.core.config.scheduler import BuiltInSchedulerConfig

    def with_its_own(self, context, real=BuiltInSchedulerConfig.create_plan_evaluator):
        evaluator = real(self, context)
        evaluator.create_scheduler = type(context).create_scheduler.__get__(context)
        return evaluator

    monkeypatch.setattr(BuiltInSchedulerConfig, "create_plan_evaluator", with_its_own)
    clock("2026-03-02 00:10")
    project = duck({"m.a": ticks()})
    run = airflow.tick(project.dag(), "2026-03-02")
    assert "does not load this plan through the scheduler" in run.error("plan_apply")
    assert project.tables() == {}


@pytest.mark.slow
def test_a_timeout_cancels_parallel_batches_without_the_observer(airflow, pg, monkeypatch):
    monkeypatch.setattr("sqlmesh_dag_generator.engine.observe.bridge.active", lambda: None)
    kind = "kind INCREMENTAL_BY_TIME_RANGE (time_column ts, batch_size 1)"
    project = pg({"m.slow": (kind, SLOW[1])})
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.pace AS SELECT 0.0::FLOAT AS seconds")
    project.plan(**DEPLOYED).sql("UPDATE raw.pace SET seconds = 15")
    dag = project.dag(
        auto_replan_on_change=False,
        interval_window="sqlmesh",
        execution={"mode": "together"},
        task_overrides=[{"execution_timeout": timedelta(seconds=2)}],
    )
    run = airflow.tick(dag, "2026-03-05")
    assert "took longer than its execution_timeout" in run.error("slow")
    assert (sleepers(project), project.count("m.slow")) == (0, 24)


def test_the_requirement_and_the_warning_name_the_tested_releases_of_sqlmesh(monkeypatch, caplog):
    from sqlmesh_dag_generator.engine import version_check

    (_, first), (_, last) = version_check.TESTED
    assert f'"sqlmesh>=0.{first},<0.{last + 1}"' in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr("sqlmesh.__version__", f"0.{last + 1}.0.dev1")

    version_check._import_and_check()

    assert f"this release is tested with 0.{first} to 0.{last}" in caplog.text


def test_a_task_refuses_an_airflow_that_lacks_a_private_part(airflow, duck, monkeypatch):
    from sqlmesh_dag_generator.airflow_compat import private

    monkeypatch.setitem(private._NAMES, "airflow", {"renamed": (2, 0)})

    run = airflow.trigger(duck({"m.a": ticks()}).dag())

    assert "it lacks airflow.renamed" in run.error("plan_apply")


DATES = """
import random, sys
if sys.argv[1] == "quickly":
    from sqlmesh_dag_generator.engine.version_check import require_sqlmesh
    require_sqlmesh()
from sqlmesh.utils.date import to_datetime

pick = random.Random(0).randint
texts = ["2026-03-01 06:00 EST", "March 1 2026 6am CET", "2026-03-01T06:00:00+05:30", "0026-03-01"]
for _ in range(60):
    day = f"{pick(1900, 2200)}-{pick(1, 12):02}-{pick(1, 28):02}"
    texts += [day, f"{day} {pick(0, 23):02}:{pick(0, 59):02}", f"{day} 23:59:{pick(0, 59):02}"]
print([to_datetime(text).isoformat() for text in [*texts, "2026-13-01"]])
for base in map(to_datetime, texts[:9]):
    print([str(to_datetime(text, base)) for text in ("in 1 week", "1 week ago", "2 days ago")])
"""


def test_dates_mean_what_they_do_to_sqlmesh_alone():
    ours, native = (
        subprocess.check_output([sys.executable, "-c", DATES, way]) for way in ("quickly", "alone")
    )
    assert ours == native
    assert b"2026-03-01T11:00:00+00:00" in ours
