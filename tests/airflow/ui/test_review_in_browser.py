"""Deploys under a real scheduler: a review in a real browser, and runs from a real git bundle."""

import json
import shutil
import subprocess

import pytest

from sqlmesh_dag_generator import airflow_compat
from tests.airflow.ui.conftest import START
from tests.support.browser import visitor
from tests.support.projects import Project, git
from tests.support.servers import wait_until

pytestmark = [
    pytest.mark.system,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not airflow_compat.has_approvals(), reason="needs Airflow 3.1"),
]

REVIEW = """# An Airflow DAG file.
from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

generator = SQLMeshDAGGenerator(%r, auto_replan_on_change=False)
with DAG("review", schedule=None, max_active_runs=3) as review:
    generator.create_review_tasks(review, approvers=["admin"])
with DAG("undo", schedule=None) as undo:
    generator.create_rollback_task(undo)
"""
IN_BUNDLE = """# An Airflow DAG file.
from pathlib import Path

from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

generator = SQLMeshDAGGenerator(Path(__file__).parent / "dwh", recovery={"mode": "disabled"})
with DAG("bundled", schedule=None) as dag:
    generator.create_tasks_in_dag(dag)
"""


def shop(path, postgres):
    defaults = {"dialect": "postgres", "start": START}
    project = Project(path, {}, postgres.new_database(), model_defaults=defaults)
    project.price = lambda factor: project.model(
        "m.orders",
        "kind FULL, grain id, description '<img src=x onerror=alert(1)> {{ 1 / 0 }} ```'",
        f"SELECT id::INT AS id, ({factor})::INT AS price FROM GENERATE_SERIES(1, 10) AS g(id)",
    )
    project.prices = lambda: project.sql("SELECT DISTINCT price FROM m.orders")[0][0]
    project.price(1)
    return project


class Admin:
    def __init__(self, context, cluster):
        self.page, self._cluster = context.new_page(), cluster
        self.page.on("dialog", lambda dialog: pytest.fail(dialog.message))

    def trigger(self, dag_id):
        """With the button. Returns the new run's id."""
        runs = f"SELECT run_id FROM dag_run WHERE dag_id = '{dag_id}' ORDER BY id"
        before = len(self._cluster.sql(runs))
        self.page.goto(f"{self._cluster.url}/dags/{dag_id}")
        self.page.get_by_test_id("trigger-dag-button").first.click()
        self.page.get_by_role("dialog").get_by_role("button", name="Trigger", exact=True).click()
        return wait_until(lambda: self._cluster.sql(runs)[before:])[0][0]

    def open_approval(self, run_id):
        def waits():
            return states(self._cluster, run_id).get("sqlmesh_approve") == "awaiting_input"

        wait_until(waits, 200, 1)
        task = f"{self._cluster.url}/dags/review/runs/{run_id}/tasks/sqlmesh_approve"
        self.page.goto(f"{task}/required_actions")
        self.page.get_by_text("Deploy the plan").first.wait_for()

    def answer(self, option):
        with self.page.expect_response(lambda r: r.request.method == "PATCH") as answer:
            self.page.get_by_role("button", name=option, exact=True).click()
        return answer.value.status


def states(cluster, run_id):
    return dict(cluster.sql(f"SELECT task_id, state FROM task_instance WHERE run_id = '{run_id}'"))


def ending(cluster, run_id):
    ended = (
        f"SELECT state FROM dag_run WHERE run_id = '{run_id}' AND state IN ('success', 'failed')"
    )
    return wait_until(lambda: cluster.sql(ended), 300, 1)[0][0]


def history(cluster, project):
    command = ["sqlmesh-dag-gen", "-p", project.path, "--history", "--format", "json"]
    return json.loads(subprocess.check_output(command, env=cluster.environment))


def test_a_change_is_rejected_changed_approved_and_rolled_back(browser, cluster, postgres):
    project = shop(cluster.folder / "shop", postgres).plan()
    project.price(2)
    project.generator()
    (cluster.folder / "dags/review.py").write_text(REVIEW % str(project.path))
    cluster.unpause("review"), cluster.unpause("undo")

    with visitor(browser, cluster, "admin") as one, visitor(browser, cluster, "intern") as other:
        admin, intern = Admin(one, cluster), Admin(other, cluster)
        rejected, changed, approved = (admin.trigger("review") for _ in range(3))

        intern.open_approval(rejected)
        assert intern.answer("Approve") == 403
        admin.open_approval(rejected)
        row = admin.page.get_by_role("row").filter(has_text="m.orders")
        assert row.get_by_role("cell").all_inner_texts()[1:5] == [
            *("breaking", "price", "10 → 10", "100.0%")
        ]
        assert admin.answer("Reject") == 200
        assert (ending(cluster, rejected), project.prices()) == ("success", 1)
        assert states(cluster, rejected)["sqlmesh_deploy"] == "skipped"

        admin.open_approval(approved), admin.open_approval(changed)
        project.price(100)
        assert admin.answer("Approve") == 200
        assert (ending(cluster, changed), project.prices()) == ("failed", 1)

        project.price(2)
        admin.open_approval(approved)
        assert admin.answer("Approve") == 200
        assert (ending(cluster, approved), project.prices()) == ("success", 2)

        assert (ending(cluster, admin.trigger("undo")), project.prices()) == ("success", 1)

    found = [(e["action"], e["triggered_by"], e["approved_by"]) for e in history(cluster, project)]
    assert found == [("rollback", "admin", None), ("deploy", "admin", "admin")]


def test_clearing_an_old_run_of_a_git_bundle_does_not_take_prod_back(browser, cluster, postgres):
    repository, commits, runs = cluster.repository, [], []
    project = shop(repository / "dwh", postgres)
    (repository / "bundled.py").write_text(IN_BUNDLE)
    with visitor(browser, cluster, "admin") as context:
        admin = Admin(context, cluster)
        for factor in (1, 2):
            project.price(factor)
            git(repository, "add", "."), git(repository, "commit", "-m", "Change the price")
            commits.append(git(repository, "rev-parse", "HEAD").strip())
            parsed = (
                f"SELECT 1 FROM dag WHERE dag_id = 'bundled' AND bundle_version = '{commits[-1]}'"
            )
            wait_until(lambda: cluster.sql(parsed), 200, 1)  # noqa: B023
            cluster.unpause("bundled")
            runs.append(admin.trigger("bundled"))
            assert (ending(cluster, runs[-1]), project.prices()) == ("success", factor)

        # A fresh worker has no checkout of the old commit.
        shutil.rmtree(cluster.folder / "bundles/git/versions")
        cleared = context.request.post(
            f"{cluster.url}/api/v2/dags/bundled/clearTaskInstances",
            data={
                "dag_run_id": runs[0],
                "task_ids": ["sqlmesh_plan_apply"],
                **dict.fromkeys(["dry_run", "only_failed", "run_on_latest_version"], False),
            },
        )
        assert cleared.ok, cleared.text()

    assert (ending(cluster, runs[0]), project.prices()) == ("success", 2)
    [log] = cluster.folder.glob("airflow/logs/dag_id=bundled/*/*plan_apply/attempt=2.log")
    assert f"This run has the bundle's version {commits[0]}" in log.read_text()
    assert [entry["commit"] for entry in history(cluster, project)] == commits[::-1]
