"""The form for a connection of the type SQLMesh, filled in a real browser."""

import pytest

from sqlmesh_dag_generator import airflow_compat
from tests.airflow.ui.test_review_in_browser import Admin, ending, shop
from tests.support.browser import visitor
from tests.support.servers import wait_until

pytestmark = [
    pytest.mark.system,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not airflow_compat.has_plugin_tabs(), reason="needs Airflow 3.1"),
]

DAG_FILE = """# An Airflow DAG file.
from airflow import DAG

from sqlmesh_dag_generator import SQLMeshDAGGenerator

with DAG("by_form", schedule=None) as dag:
    SQLMeshDAGGenerator(%r, connection="typed").create_plan_apply_task(dag)
"""


def test_a_connection_that_is_saved_as_the_form_shows_works(browser, cluster, postgres):
    project = shop(cluster.folder / "by_form", postgres)
    real = project.connection
    project.write("config.yaml", "model_defaults: {dialect: postgres}")
    with visitor(browser, cluster, "admin") as context:
        admin = Admin(context, cluster)
        page = admin.page
        page.goto(f"{cluster.url}/connections")
        page.get_by_role("button", name="Add Connection").click()
        form = page.get_by_role("dialog")
        form.locator("[name=connection_id]").fill("typed")
        form.get_by_role("combobox").fill("SQLMesh")
        page.get_by_role("option", name="SQLMesh").click()
        fields = {"host": "host", "port": "port", "login": "user", "schema": "database"}
        for field, key in {**fields, "password": "password"}.items():
            form.locator(f"[name={field}]").fill(str(real[key]))
        form.get_by_role("button", name="Extra Fields", exact=True).click()
        form.get_by_text("Warehouse type").wait_for()
        form.locator("[name=element_type]").fill("Postgres")
        form.get_by_role("button", name="Save").click()
        wait_until(lambda: cluster.sql("SELECT 1 FROM connection WHERE conn_id = 'typed'"))
        (cluster.folder / "dags/by_form.py").write_text(DAG_FILE % str(project.path))
        cluster.unpause("by_form")

        assert (ending(cluster, admin.trigger("by_form")), project.prices()) == ("success", 1)
