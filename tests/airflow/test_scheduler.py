"""A real scheduler as `make ui` starts it, with preloading, on the real clock."""

import json
import os
import subprocess
from datetime import datetime, timedelta, timezone

import pytest
import sqlalchemy

from scripts import local_airflow, workbench
from sqlmesh_dag_generator import is_airflow_3, read_events
from tests.support.projects import BY_TIME, IN_WINDOW, Project, ticks
from tests.support.servers import PASSWORD, free_port, url_of, wait_until
from tests.support.sushi import sushi, without_clock_values

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("scheduler")]

EARLIER = datetime.now(timezone.utc) - timedelta(days=2)
START = f"start '{EARLIER - timedelta(days=2):%Y-%m-%d}'"
MODES = ("dataset", "sensor", "none")
QUARTERS = (
    "GENERATE_SERIES(@start_ts::TIMESTAMP, @end_ts::TIMESTAMP, INTERVAL '15 minutes') AS g(ts)"
)
GROUPED = {
    "finance.sales": (
        f"{BY_TIME}, cron '*/15 * * * *', {START}",
        f"SELECT ts::TIMESTAMP AS ts FROM {QUARTERS}",
    ),
    "marketing.daily": (
        f"{BY_TIME}, {START}",
        f"SELECT ts::TIMESTAMP AS ts FROM finance.sales {IN_WINDOW}",
    ),
}
DAG_FILE = """# An Airflow DAG file.
from sqlmesh_dag_generator import SQLMeshDAGGenerator, build_dag_groups
generator = SQLMeshDAGGenerator(%r, interval_window="sqlmesh", auto_replan_on_change=False, **%r)
if generator.config.dag_groups:
    globals().update(build_dag_groups(generator.config))
else:
    dag = generator.build_dag()
"""
DEFAULT_DAG_FILE = """# An Airflow DAG file.
from sqlmesh_dag_generator import SQLMeshDAGGenerator
dag = SQLMeshDAGGenerator(%r, dag_id="sushi").build_dag()
"""


class Cluster:
    def __init__(self, folder, postgres, on_postgres=False):
        self.folder, self.port, self.projects = folder, free_port(), {}
        self.environment = {**workbench.set_up(folder), **local_airflow.settings(self.port)}
        transport = {"type": "file", "log_file_path": str(folder / "lineage.jsonl"), "append": True}
        self.environment["AIRFLOW__OPENLINEAGE__TRANSPORT"] = json.dumps(transport)
        url = f"sqlite:///{folder}/airflow/airflow.db"
        # Airflow 2 has no LocalExecutor on SQLite.
        if on_postgres or not is_airflow_3():
            url = url_of(postgres.new_database(), "+psycopg2")
            self.environment["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = url
        self._database = sqlalchemy.create_engine(url)
        self._postgres = postgres
        for file in (folder / "dags").glob("*.py"):
            file.unlink()

    def add(self, name, models, **settings):
        project = self.projects[name] = Project(
            self.folder / name, models, self._postgres.new_database()
        )
        project.plan(execution_time=EARLIER)
        (self.folder / f"dags/{name}.py").write_text(DAG_FILE % (str(project.path), settings))

    def add_sushi(self, examples):
        project = self.projects["sushi"] = sushi(examples, self.folder)
        paths = [self.folder, examples / "custom_materializations"]
        self.environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        (self.folder / "dags/sushi.py").write_text(DEFAULT_DAG_FILE % str(project.path))

    def sql(self, query):
        with self._database.begin() as connection:
            result = connection.execute(sqlalchemy.text(query))
            return result.fetchall() if result.returns_rows else None

    def unpause(self, dag_id):
        wait_until(
            lambda: self.sql(f"SELECT 1 FROM serialized_dag WHERE dag_id = '{dag_id}'"), 240, 1
        )
        self.sql(f"UPDATE dag SET is_paused = FALSE WHERE dag_id = '{dag_id}'")

    def runs(self, dag_id):
        return [
            state
            for (state,) in self.sql(
                f"SELECT state FROM dag_run WHERE dag_id = '{dag_id}' ORDER BY id"
            )
        ]

    def first_run(self, dag_id):
        wait_until(lambda: self.runs(dag_id)[:1] in (["success"], ["failed"]), 400, 1)
        return self.runs(dag_id)[0]

    def states(self, dag_id):
        first = f"SELECT run_id FROM dag_run WHERE dag_id = '{dag_id}' ORDER BY id LIMIT 1"
        return dict(
            self.sql(
                f"SELECT task_id, state FROM task_instance WHERE dag_id = '{dag_id}' AND run_id "
                f"= ({first})"
            )
        )

    def airflow(self, *arguments):
        done = subprocess.run(
            ["airflow", *arguments], env=self.environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
        return done.stdout


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, postgres, sqlmesh_examples):
    cluster = Cluster(tmp_path_factory.mktemp("scheduler") / "work", postgres)
    offset = (
        f"{BY_TIME}, cron '30 6 * * *', cron_tz 'Asia/Kolkata', {START}, "
        "audits not_null(columns := ts)"
    )
    models = {
        "m.hourly": ticks(f"cron '@hourly', {START}"),
        "m.idle": ticks("cron '@yearly', start '2020-01-01', end '2020-12-31'"),
        '"m"."заказы"': (
            offset.replace("30 6", "10 6"),
            f"SELECT ts::TIMESTAMP AS ts FROM m.hourly {IN_WINDOW}",
        ),
    }
    cluster.add("mixed", models, dag_id="mixed", mark_skipped=True, observer={"log": "both"})
    for mode in MODES:
        groups = [
            {"dag_id": f"finance_{mode}", "select": "finance.*"},
            {
                "dag_id": f"marketing_{mode}",
                "select": "marketing.*",
                "wait_for_upstream": mode,
                "sensor_poke_interval_seconds": 10,
            },
        ]
        cluster.add(f"by_{mode}", GROUPED, dag_groups=groups)
    cluster.add_sushi(sqlmesh_examples)
    with (
        workbench.preloading(cluster.folder),
        local_airflow.started(cluster.folder, cluster.environment, cluster.port),
    ):
        yield cluster


def sqlmesh(cluster, project, *arguments):
    command = ["sqlmesh", *map(str, arguments)]
    subprocess.run(command, cwd=project.path, env=cluster.environment, check=True)


def test_sushi_with_default_settings_equals_a_native_twin(cluster):
    ours = cluster.projects["sushi"]
    deploy = ["plan", "--auto-apply", "--no-prompts", "--skip-tests", "--execution-time"]
    sqlmesh(cluster, ours, *deploy, f"{EARLIER:%Y-%m-%d %H:%M}")
    twin = ours.twin()

    cluster.unpause("sushi")
    assert cluster.first_run("sushi") == "success"
    cluster.sql("UPDATE dag SET is_paused = TRUE WHERE dag_id = 'sushi'")
    wait_until(lambda: {*cluster.runs("sushi")} <= {"success", "queued"}, 400, 1)
    ends = "SELECT MAX(data_interval_end) FROM dag_run WHERE dag_id = 'sushi' AND state = 'success'"
    sqlmesh(cluster, twin, "run", "--end", str(cluster.sql(ends)[0][0])[:19])

    assert "airflow-provider-sqlmesh" in cluster.airflow("providers", "list", "-o", "plain")
    assert len(ours.tables()) >= 15
    assert without_clock_values(ours) == without_clock_values(twin)


def test_our_timetable_ticks_and_events_reach_the_task_log_and_openlineage(cluster):
    cluster.unpause("mixed")
    database = cluster.projects["mixed"].connection

    assert cluster.first_run("mixed") == "success"
    assert cluster.states("mixed")[f"sqlmesh_{database['database']}_m_idle"] == "skipped"
    assert cluster.sql("SELECT 1 FROM xcom WHERE task_id LIKE '%заказы'")
    logs = list(cluster.folder.glob("airflow/logs/dag_id=mixed/*/*/*.log"))
    loaded = {
        e["resource_id"]
        for e in read_events(*logs)
        if e["event_type"] == "resource_attempt_completed"
    }
    assert loaded == {"model:m.hourly", "model:m.заказы"}
    assert not [log for log in logs if PASSWORD in log.read_text()]

    def reported():
        events = map(json.loads, (cluster.folder / "lineage.jsonl").read_text().splitlines())
        return [
            e
            for e in events
            if e["eventType"] == "COMPLETE" and e["job"]["name"].endswith("заказы")
        ]

    event = wait_until(reported)[0]
    [read, audited], [written] = event["inputs"], event["outputs"]
    assert read["namespace"] == written["namespace"] == f"postgres://127.0.0.1:{database['port']}"
    assert (read["name"], written["name"]) == tuple(
        f"{database['database']}.m.{t}" for t in ("hourly", "заказы")
    )
    assert written["facets"]["schema"]["fields"][0]["name"] == "ts"
    [source] = written["facets"]["columnLineage"]["fields"]["ts"]["inputFields"]
    assert (source["name"], source["field"]) == (read["name"], "ts")
    assert audited["name"] == written["name"]
    assert audited["inputFacets"]["dataQualityAssertions"]["assertions"][0]["success"] is True
    assert written["outputFacets"]["outputStatistics"]["rowCount"] >= 24


@pytest.mark.parametrize("mode", MODES)
def test_a_daily_group_gets_all_rows_of_a_fifteen_minute_group(cluster, mode):
    project, finance, marketing = (
        cluster.projects[f"by_{mode}"],
        f"finance_{mode}",
        f"marketing_{mode}",
    )
    cluster.unpause(marketing)
    if mode == "sensor":
        wait_until(
            lambda: cluster.states(marketing).get("wait_for__finance_sales") == "up_for_reschedule",
            200,
            1,
        )
    if mode != "none":
        assert project.count("marketing.daily") == 2 * 96
    cluster.unpause(finance)

    assert cluster.first_run(finance) == cluster.first_run(marketing) == "success"
    [(rows, distinct)] = project.sql("SELECT COUNT(*), COUNT(DISTINCT ts) FROM marketing.daily")
    assert rows == distinct >= 4 * 96
    assert rows % 96 == 0
    if mode == "dataset":
        # A run as of yesterday is idle, whatever the time is now.
        option = "--logical-date" if is_airflow_3() else "--exec-date"
        cluster.airflow(
            "dags", "trigger", finance, "-r", "idle", option, f"{EARLIER:%Y-%m-%dT%H:%M:01}"
        )
        wait_until(
            lambda: cluster.sql(
                "SELECT 1 FROM dag_run WHERE run_id = 'idle' AND state = 'success'"
            ),
            200,
            1,
        )
        events = "asset_event" if is_airflow_3() else "dataset_event"
        sources = [run for (run,) in cluster.sql(f"SELECT source_run_id FROM {events}")]
        assert sources
        assert "idle" not in sources
    for dag_id in (finance, marketing):
        cluster.sql(f"UPDATE dag SET is_paused = TRUE WHERE dag_id = '{dag_id}'")
