"""With default settings, every table equals what `sqlmesh plan` and `sqlmesh run` give."""

import runpy
import shutil

from tests.support.projects import EXAMPLES, Project


def test_the_example_dag_file_deploys_and_catches_up_as_sqlmesh_does(airflow, clock, tmp_path):
    ours = Project.copy_of(EXAMPLES / "bikeshare", tmp_path / "bikeshare", "warehouse.duckdb")
    twin = ours.twin()
    shutil.copytree(EXAMPLES / "dags", tmp_path / "dags")

    def parse():
        ours.generator(gateway="prod", graph_cache_max_age_minutes=60)
        return runpy.run_path(str(tmp_path / "dags" / "bikeshare.py"))["dag"]

    clock("2026-01-20 09:05")
    first = airflow.tick(parse(), "2026-01-20 09:00").succeeded()
    twin.plan().run()
    assert first.outcome("plan_apply") == "applied"
    assert len(ours.tables()) == 9
    assert ours.tables() == twin.tables()

    clock("2026-01-23 14:05")
    second = airflow.trigger(parse()).succeeded()
    twin.run()
    assert second.outcome("plan_apply") == "no_changes"
    assert second.xcom("staging_rides")["intervals"] == [
        ["2026-01-20T09:00:00+00:00", "2026-01-23T14:00:00+00:00"]
    ]
    loaded = {task for task in second.executed if "warehouse" in task}
    assert len(loaded) == 8
    assert {second.outcome(task) for task in loaded} == {"success"}
    assert ours.tables() == twin.tables()
    assert ours.recorded() == twin.recorded()
