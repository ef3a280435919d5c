"""A team that reviews its deploys, on whichever Airflow is installed."""

import json
from contextlib import redirect_stdout
from io import StringIO

from sqlmesh_dag_generator import airflow_compat
from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.cli import main
from tests.support.projects import BY_TIME, IN_WINDOW, moment

ON_REQUEST = {"schedule": None, "start_date": moment("2026-01-01")}


def priced(factor, more=""):
    columns = f"ts::TIMESTAMP AS ts, (v * {factor})::INT AS price{more}"
    return f"{BY_TIME}, grain ts", f"SELECT {columns} FROM raw.feed {IN_WINDOW}"


SHOP = {
    "m.orders": priced(1),
    "m.total": ("kind FULL", "SELECT SUM(price)::INT AS total, COUNT(*)::INT AS n FROM m.orders"),
}


def command(project, *arguments, status=0):
    with redirect_stdout(StringIO()) as output:
        assert main(["-p", str(project.path), *arguments]) == status
    return json.loads(output.getvalue()) if "json" in arguments else output.getvalue()


class Team:
    def __init__(self, airflow, project, **settings):
        self.airflow, self.project, self.conf = airflow, project, {}
        self.settings = {"auto_replan_on_change": False, **settings}

    def dag(self, dag_id, method, **arguments):
        generator = self.project.generator(**self.settings)
        generator.build_dag()
        with DAG(dag_id, **ON_REQUEST) as dag:
            getattr(generator, method)(dag, **arguments)
        return dag

    def preview(self, conf=None, **arguments):
        self.conf = conf or {}
        return self.airflow.trigger(self.dag("review", "create_review_tasks", **arguments), conf)

    def approve(self, run):
        """Returns the run that deploys."""
        if airflow_compat.has_approvals():
            return run.answer("Approve")
        return self.airflow.trigger(run.dag, {**self.conf, "digest": run.xcom("preview")["digest"]})

    def deploy(self, conf=None):
        return self.airflow.trigger(self.dag("deploy", "create_plan_apply_task"), conf)

    def roll_back(self, conf=None):
        return self.airflow.trigger(self.dag("undo", "create_rollback_task"), conf)

    def restate(self, model, start):
        dag = self.dag("restate", "create_restate_task")
        return self.airflow.trigger(dag, {"models": model, "start": start}).succeeded()

    def tick(self, at):
        return self.airflow.tick(self.project.dag(**self.settings), at).succeeded()

    def prices(self):
        return [
            price for (price,) in self.project.sql("SELECT DISTINCT price FROM m.orders ORDER BY 1")
        ]

    def history(self):
        return command(self.project, "--history", "--format", "json")
