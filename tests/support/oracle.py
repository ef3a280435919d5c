"""A random project on which things happen, and a twin of it that only SQLMesh drives."""

from datetime import timedelta

import duckdb
import pendulum

from sqlmesh_dag_generator.airflow_compat import DAG, PythonOperator
from tests.support.projects import HOURS, IN_WINDOW, moment

HOURLY, DAILY, MORNING = "@hourly", "@daily", "30 6 * * *"
#: Each cron, and the others that its parents may have: those that are due no later. SQLMesh
#: itself loses rows otherwise, and which ones then depends on when it happened to run.
CRONS = {
    HOURLY: [],
    DAILY: [HOURLY],
    MORNING: [HOURLY, DAILY],
    "@weekly": [HOURLY, DAILY],
    "0 9 * * 1,4": [HOURLY, DAILY, MORNING],
    "@monthly": [HOURLY, DAILY],
}
#: A FULL model reads only this far, or its rows would show at what time it happened to be built.
DUE_THROUGH = {
    HOURLY: "%s",
    DAILY: "(%s)::DATE",
    MORNING: "(%s - INTERVAL 390 MINUTE)::DATE",
    "@weekly": "DATE_TRUNC('week', (%s + INTERVAL 1 DAY)::DATE) - INTERVAL 1 DAY",
    "@monthly": "DATE_TRUNC('month', (%s)::DATE)",
}
BY_TIME = "INCREMENTAL_BY_TIME_RANGE (time_column ts%s)"
KINDS = {
    "time": BY_TIME % "",
    "lookback": BY_TIME % ", lookback 2",
    "batched": BY_TIME % ", batch_size 40",
    "restated": BY_TIME % ", auto_restatement_cron '0 3 * * *', auto_restatement_intervals 3",
    "partial": BY_TIME % "" + ", allow_partials true, interval_unit 'day'",
    "rolling": BY_TIME % "",
    "self": BY_TIME % ", batch_size 1",
    "key": "INCREMENTAL_BY_UNIQUE_KEY (unique_key hour)",
    "partition": "INCREMENTAL_BY_PARTITION, partitioned_by ts",
    "append": "INCREMENTAL_UNMANAGED",
    "scd": "SCD_TYPE_2_BY_TIME (unique_key hour, updated_at_name ts, batch_size 1)",
    "full": "FULL",
    "view": "VIEW",
    "embedded": "EMBEDDED",
}
DAILY_AT_LEAST = ("self", "scd")
WHOLE = ("full", "view", "embedded")
#: These have no row for each hour, or not only whole intervals, so no model reads them.
LEAVES = ("partial", "self", "key", "scd")
#: SQLMesh restates all their history.
WIDENED = ("key", "partition", "self")
#: These can be loaded twice, so they get an audit and a signal.
CHECKED = ("time", "lookback", "batched", "rolling")

FAULT = "INSERT INTO raw.version SELECT ERROR('planted') FROM raw.faults WHERE model = '%s'"
SIGNAL = """
from sqlmesh import signal

@signal()
def landed(batch, context, snapshot):
    late = f"SELECT MIN(since) FROM raw.late WHERE model = '{snapshot.node.name}'"
    (since,) = context.engine_adapter.fetchone(late)
    return [i for i in batch if not since or i[1].replace(tzinfo=None) <= since]
"""
RAW = """
CREATE SCHEMA raw;
CREATE TABLE raw.version AS SELECT 1 AS v;
CREATE TABLE raw.faults (model TEXT);
CREATE TABLE raw.bad (model TEXT, ts TIMESTAMP);
CREATE TABLE raw.late (model TEXT, since TIMESTAMP);
CREATE TABLE raw.ingested (ts TIMESTAMP);
"""
INGEST = """
INSERT INTO raw.ingested
SELECT ts FROM RANGE(TIMESTAMP '2026-03-28', TIMESTAMP '%s', INTERVAL 1 HOUR) AS r(ts)
WHERE ts NOT IN (SELECT ts FROM raw.ingested)
"""


class Model:
    def __init__(self, rng, earlier, with_ingest):
        self.name = f"m.m{len(earlier)}"
        self.kind = rng.choice([*KINDS, "time", "time", "full"])
        crons = [*CRONS, HOURLY, HOURLY, DAILY]
        self.cron = rng.choice([c for c in crons if c != HOURLY or self.kind not in DAILY_AT_LEAST])
        self.cron = HOURLY if self.kind == "partial" else self.cron
        # SQLMesh's plan makes no table for a model of which nothing is due yet, and then fails.
        self.start = ", start '2026-02-28'" if self.cron == "@monthly" else ""
        fit = [
            model
            for model in earlier
            if model.kind not in LEAVES and model.cron in (self.cron, *CRONS[self.cron])
        ]
        self.parents = rng.sample(fit, min(len(fit), rng.randint(1, 2)))
        if self.kind in (*WHOLE, "rolling") and not self.parents:
            self.kind = "time"
        if self.kind == "full" and self.cron not in DUE_THROUGH:
            self.kind = "view"
        self.ingested = with_ingest and not self.parents and rng.random() < 0.7
        self.reloads = self.kind in ("lookback", "restated") or any(p.reloads for p in self.parents)
        self.read = "v"

    def can_be_hourly(self):
        own = self.cron != HOURLY and self.kind not in DAILY_AT_LEAST
        return own and all(parent.cron == HOURLY for parent in self.parents)

    def definition(self):
        name, kind = self.name, self.kind
        source = " UNION ALL ".join(f"SELECT ts, {self.read} FROM {p.name}" for p in self.parents)
        hours = "raw.ingested" if self.ingested else HOURS
        source = source or f"SELECT ts, (SELECT v FROM raw.version) AS v FROM {hours}"
        value, more = "SUM(v)", ""
        if kind == "rolling":
            before = "p.ts BETWEEN s.ts - INTERVAL 30 HOUR AND s.ts"
            value += f" + (SELECT COUNT(*) FROM {self.parents[0].name} AS p WHERE {before})"
        if kind in CHECKED:
            bad = f"(SELECT COUNT(*) FROM raw.bad AS b WHERE b.model = '{name}' AND b.ts = s.ts)"
            value += f" - 1000000 * {bad}"
            more = ", audits forall(criteria := (v > 0)), signals (landed())"
        window = "" if kind in WHOLE else IN_WINDOW
        if kind == "full":
            window = f"WHERE ts < {DUE_THROUGH[self.cron] % '@execution_ts::TIMESTAMP'}"
        query = (
            f"SELECT s.ts::TIMESTAMP AS ts, ({value})::INT AS v FROM ({source}) AS s {window} "
            "GROUP BY s.ts"
        )
        if kind in ("key", "scd"):
            query = (
                "SELECT HOUR(ts)::INT AS hour, MAX(ts)::TIMESTAMP AS ts, ARG_MAX(v, "
                f"ts)::INT AS v FROM ({query}) AS q GROUP BY 1"
            )
        elif kind == "self":
            query = (
                f"SELECT ts::TIMESTAMP AS ts, (v + (SELECT COUNT(*) FROM {name} WHERE ts < "
                f"@start_ts))::INT AS v FROM ({query}) AS q"
            )
        if kind != "embedded":
            query = f"{FAULT % name};\n{query}"
        return f"kind {KINDS[kind]}, cron '{self.cron}'{more}{self.start}", query


class World:
    """The twin gets the same files and the same source, and none of the trouble."""

    def __init__(self, rng, airflow, duck, clock, has_start, settings):
        self.rng, self.airflow, self.clock, self.settings = rng, airflow, clock, settings
        self.with_ingest = has_start and rng.random() < 0.6
        self.models = []
        for _ in range(4):
            self.models.append(Model(rng, self.models, self.with_ingest))
        defaults = {"dialect": "duckdb", **({"start": "2026-03-28"} if has_start else {})}
        models = {model.name: model.definition() for model in self.models}
        # Inferring reads every installed package's metadata, in each plan.
        self.ours = duck(models, model_defaults=defaults, infer_python_dependencies=False)
        self.ours.write("signals/__init__.py", SIGNAL)
        self.ours.sql(RAW)
        self.now = moment("2026-03-30 12:00")
        clock(self.now + timedelta(minutes=1))
        self.twin = self.ours.twin()
        # While these are open, no task pays for opening and checkpointing its database.
        self._open = [duckdb.connect(str(p.path / "wh.duckdb")) for p in (self.ours, self.twin)]
        for connection in self._open:
            connection.execute("SET threads = 1")
        self.ingest_fails = self.ingest_is_late = self.mend_on_retry = False
        self.ingest_id = rng.choice(["slow_ingest", "slow_ingest", "ingest"])
        self.parse()

    def parse(self):
        has_ingest, settings = any(model.ingested for model in self.models), {**self.settings}
        if not has_ingest:
            settings.pop("sources", None)
        self.generator = self.ours.generator(
            default_args={"retries": 1, "retry_delay": 0}, **settings
        )
        self.dag = self.generator.build_dag()
        if has_ingest:
            ingest = PythonOperator(
                task_id=self.ingest_id, python_callable=self._ingest, dag=self.dag
            )
            ingest >> self.generator.select_tasks("source:raw.ingested")
        for task in self.dag.tasks:
            task.on_retry_callback = [
                lambda _: self.mend_on_retry and self.ours.sql("DELETE FROM raw.faults")
            ]

    def _ingest(self):
        if self.ingest_fails:
            raise RuntimeError("the ingest failed")
        if not self.ingest_is_late:
            self.ingest(self.ours)

    def ingest(self, project):
        project.sql(INGEST % f"{self.now:%Y-%m-%d %H:%M}")

    def pass_time(self, hours):
        """On to a tick of the DAG: the last within that time, or else the next."""
        timetable = self.airflow.register(self.dag).timetable
        moment = self.now
        while True:
            moment += timedelta(hours=hours)
            tick = timetable.infer_manual_data_interval(run_after=pendulum.instance(moment)).end
            if tick > self.now:
                self.now = tick
                return self.clock(tick + timedelta(minutes=1))

    def change_files(self, source_changes):
        """Adds a model, or gives one a finer cron."""
        coarse = [model for model in self.models if model.can_be_hourly()]
        if source_changes:
            # Its table is built anew. As below, a slower reader would see that in only one of us.
            slower = [p for m in self.models for p in m.parents if p.cron != m.cron]
            coarse = [model for model in coarse if model not in slower]
        if coarse and self.rng.random() < 0.5:
            model = self.rng.choice(coarse)
            model.cron = HOURLY
        else:
            model = Model(self.rng, self.models, self.with_ingest)
            self.models.append(model)
            # We plan and then run, and the twin the other way round. Only one of the two would
            # see the source's version from before a parent loaded its rows again.
            if source_changes and any(parent.reloads for parent in model.parents):
                model.read = "SIGN(v) AS v"
        for project in (self.ours, self.twin):
            project.model(model.name, *model.definition())
        self.parse()

    def backfill_roots(self):
        """What the guard asks for, but only for the models at the top."""
        with DAG("backfill", schedule=None, start_date=moment("2026-01-01")) as dag:
            roots = [model.name for model in self.models if not model.parents]
            self.generator.create_manual_backfill_task(dag, default_models=roots)
        self.airflow.trigger(dag).succeeded()

    def widens(self, model):
        """Whether SQLMesh, restating this model, would reload more of one than was asked for."""
        if model.kind in ("append", "scd"):
            return False
        children = [other for other in self.models if model in other.parents]
        return model.kind in WIDENED or any(map(self.widens, children))

    def tables_with_bad_rows(self):
        tables = [m.name for m in self.models if m.kind not in ("view", "embedded")]
        found = self.ours.tables()
        return [
            name
            for name in tables
            if any(isinstance(v, int) and v < 0 for row in found.get(name, ()) for v in row)
        ]
