"""A project whose source is filled by an ingest that copies only its own run's day."""

from datetime import timedelta

from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow_compat import DAG, PythonOperator
from tests.support.projects import moment

FEED = "CREATE SCHEMA raw; CREATE TABLE raw.feed (ts TIMESTAMP, v INT)"
KEYED = "kind INCREMENTAL_BY_UNIQUE_KEY (unique_key ts)"
APPEND = "kind INCREMENTAL_UNMANAGED"


class Shop:
    """Days are those of March 2026. The run for a day comes at the midnight after it."""

    def __init__(self, airflow, project, clock, ingest=True, **settings):
        self.airflow, self.project, self.clock = airflow, project, clock
        self.failing, self.version, self.warnings, self._now = set(), 1, [], 0
        project.sql(FEED)
        settings.setdefault("schedule", "@daily")
        self.generator = project.generator(
            on_warning_callback=lambda c: self.warnings.extend(c["sqlmesh_warnings"]),
            default_args={"retries": 0, **settings.pop("default_args", {})},
            **settings,
        )
        self.dag = self.generator.build_dag()
        if ingest:
            self.ingest = PythonOperator(
                task_id="slow_ingest", python_callable=self._ingest, dag=self.dag
            )
            self.ingest >> self.generator.select_tasks("source:raw.feed")

    def producer(self, dag_id, uri, extra=None):
        """The ingest as a DAG of its own. `extra` makes its event's extra from the day."""
        asset = compat.make_dataset(uri)

        def ingest(**context):
            day = self._ingest(**context)
            if extra:
                compat.describe_event(context, asset, extra(day))

        with DAG(dag_id, schedule="@daily", start_date=moment("2026-01-01")) as dag:
            PythonOperator(task_id="ingest", python_callable=ingest, outlets=[asset])
        return dag

    def _ingest(self, **context):
        run = context["dag_run"]
        day = ((run.data_interval_end or run.run_after) - timedelta(days=1)).day
        if day in self.failing:
            raise RuntimeError("planted: the ingest failed")
        self.copy(day)
        return day

    def copy(self, *days):
        for day in days:
            self.project.sql(
                f"DELETE FROM raw.feed WHERE EXTRACT(DAY FROM ts) = {day}; INSERT INTO raw.feed "
                f"SELECT ts, {self.version} FROM GENERATE_SERIES(TIMESTAMP '2026-03-{day:02}', "
                f"TIMESTAMP '2026-03-{day:02} 23:00', INTERVAL '1 hour') AS g(ts)"
            )

    def after(self, day):
        if day > self._now:
            self._now = day
            self.clock(f"2026-03-{day + 1:02} 00:10")

    def run(self, day, run_type="scheduled", dag=None):
        self.after(day)
        return self.airflow.tick(dag or self.dag, f"2026-03-{day + 1:02}", run_type)

    def rerun(self, run):
        """Clears the ingest and all downstream of it, as the UI does by default."""
        self.failing.clear()
        return run.clear(self.ingest.task_id, *self.ingest.get_flat_relative_ids())

    def days(self, table):
        """The sum of `v` for each day, in whole days' worth of rows."""
        rows = f"SELECT EXTRACT(DAY FROM ts)::INT, SUM(v) / 24.0 FROM {table} GROUP BY 1"
        return dict(self.project.sql(rows))

    def warned(self):
        """Returns the kinds and models of the warnings since it was last asked."""
        found, self.warnings[:] = sorted((w["kind"], w["model"]) for w in self.warnings), []
        return found


def said(run):
    return "\n".join(line for lines in run.logs.values() for line in lines)
