"""A random project on which things happen, and what a rebuild from its sources gives."""

from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import duckdb
import pendulum

from sqlmesh_dag_generator.airflow_compat import (
    DAG,
    PythonOperator,
    cadence,
    is_airflow_3,
    make_dataset,
)
from sqlmesh_dag_generator.common.ticks import Ticks
from tests.support.projects import HOURS, IN_WINDOW, moment

START = moment("2026-03-28")
HOURLY, DAILY, MORNING, WEEKLY, TWICE = "@hourly", "@daily", "30 6 * * *", "@weekly", "0 9 * * 1,4"
#: Each cron, and the others that are due no later.
CRONS = {
    HOURLY: [],
    DAILY: [HOURLY],
    MORNING: [HOURLY, DAILY],
    WEEKLY: [HOURLY, DAILY],
    TWICE: [HOURLY, DAILY, MORNING],
    "@monthly": [HOURLY, DAILY],
}
#: A FULL model reads only this far, or its rows would show at what time it happened to be built.
DUE_THROUGH = {
    HOURLY: "%s",
    DAILY: "(%s)::DATE",
    MORNING: "(%s - INTERVAL 390 MINUTE)::DATE",
    WEEKLY: "DATE_TRUNC('week', (%s + INTERVAL 1 DAY)::DATE) - INTERVAL 1 DAY",
    "@monthly": "DATE_TRUNC('month', (%s)::DATE)",
}
BY_TIME = "INCREMENTAL_BY_TIME_RANGE (time_column ts%s)"
KINDS = {
    "time": BY_TIME % "",
    "lookback": BY_TIME % ", lookback 2",
    "batched": BY_TIME % ", lookback 1, batch_size 60",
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
#: These are loaded one day at a time.
DAY_BY_DAY = ("self", "scd")
SEE_THROUGH = ("view", "embedded")
WHOLE = ("full", *SEE_THROUGH)
#: These have no row for each hour, or not only whole intervals, so no model reads them.
LEAVES = ("partial", "self", "key", "scd")
#: SQLMesh restates all their history.
WIDENED = ("key", "partition", "self")
#: These cannot load a part of their time again.
IN_ORDER = (*WIDENED, "append", "scd")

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
CREATE TABLE raw.bad (model TEXT, since TIMESTAMP);
CREATE TABLE raw.late (model TEXT, since TIMESTAMP);
CREATE TABLE raw.ingested (model TEXT, ts TIMESTAMP, v INT, arrived TIMESTAMP);
"""
INGEST = """
INSERT INTO raw.ingested
SELECT '{name}', ts, 1, {now} FROM RANGE({start}, {end}, INTERVAL 1 HOUR) AS r(ts)
WHERE ts >= TIMESTAMP '2026-03-28'
AND ts NOT IN (SELECT ts FROM raw.ingested WHERE model = '{name}')
"""
#: How the source is filled: not at all, with all that it lacks, with the run's own window, with
#: that by a DAG whose events start the models, and with that and rows that come late.
INGESTS = [None, "all", "window", "window", "asset", "asset", "late", "late"]
LATE_ROWS = {
    "select": "raw.ingested",
    "column": "ts",
    "loaded_at": "arrived",
    "timeout_minutes": 0,
    "on_timeout": "warn",
}


def literal(when):
    return f"TIMESTAMP '{when:%Y-%m-%d %H:%M:%S}'"


def due_through(cron, now):
    """The end of the last whole interval that the cron has made due. It does not ask SQLMesh."""
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0)
    if cron in (HOURLY, "@monthly"):
        return midnight.replace(hour=now.hour) if cron == HOURLY else midnight.replace(day=1)
    delay = timedelta(hours={MORNING: 6.5, TWICE: 9}.get(cron, 0))
    weekdays = {WEEKLY: [6], TWICE: [0, 3]}.get(cron, range(7))
    days = (midnight - timedelta(days=back) for back in range(8))
    return next(day for day in days if day.weekday() in weekdays and day + delay <= now)


class Model:
    def __init__(self, rng, earlier, with_ingest, any_parent):
        """Without `any_parent`, each is due no later than its child, as native SQLMesh needs."""
        self.name = f"m.m{len(earlier)}"
        self.kind = rng.choice([*KINDS, "time", "time", "full", "append"])
        crons = [*CRONS, HOURLY, HOURLY, HOURLY, DAILY, DAILY]
        self.cron = rng.choice([c for c in crons if c != HOURLY or self.kind not in DAY_BY_DAY])
        self.cron = HOURLY if self.kind == "partial" else self.cron
        self.start = moment("2026-02-01") if self.cron == "@monthly" else START
        fit = [model for model in earlier if self._can_read(model, any_parent)]
        self.parents = rng.sample(fit, min(len(fit), rng.randint(1, 2)))
        if self.kind in (*WHOLE, "rolling") and not self.parents:
            self.kind = "time"
        if self.kind == "full" and self.cron not in DUE_THROUGH:
            self.kind = "view"
        self.ingested = with_ingest and not self.parents and (not earlier or rng.random() < 0.7)
        self.is_frozen = self.kind in ("append", "scd")

    def _can_read(self, parent, any_parent):
        if parent.kind in LEAVES:
            return False
        if not any_parent:
            return self._is_no_earlier_than(parent)
        # A FULL model is a snapshot of its own time, for which no reader waits.
        full = [model for model in (parent, *parent.ancestors()) if model.kind == "full"]
        if self.kind in IN_ORDER:
            full += [above for model in full for above in model.ancestors()]
        return all(map(self._is_no_earlier_than, full))

    def _is_no_earlier_than(self, other):
        return other.cron in (self.cron, *CRONS[self.cron])

    def ancestors(self):
        return [above for parent in self.parents for above in (parent, *parent.ancestors())]

    def is_ahead_of_a_parent(self):
        tables = (parent for parent in self.parents if parent.kind not in SEE_THROUGH)
        return self.kind not in SEE_THROUGH and not all(map(self._is_no_earlier_than, tables))

    def query(self):
        name, kind = self.name, self.kind
        source = " UNION ALL ".join(f"SELECT ts, v FROM {parent.name}" for parent in self.parents)
        if self.ingested:
            own = f"raw.ingested WHERE model = '{name}'"
            source = f"SELECT ts, v * (SELECT v FROM raw.version) AS v FROM {own}"
        source = source or f"SELECT ts, (SELECT v FROM raw.version) AS v FROM {HOURS}"
        value = "SUM(v)"
        if kind == "rolling":
            before = "p.ts BETWEEN s.ts - INTERVAL 30 HOUR AND s.ts"
            value += f" + (SELECT COUNT(*) FROM {self.parents[0].name} AS p WHERE {before})"
        if kind not in SEE_THROUGH:
            bad = f"b.model = '{name}' AND b.since <= s.ts"
            value += f" - 1000000 * (SELECT COUNT(*) FROM raw.bad AS b WHERE {bad})"
        window = "" if kind in WHOLE else IN_WINDOW
        if kind == "full":
            window = f"WHERE ts < {DUE_THROUGH[self.cron] % '@execution_ts::TIMESTAMP'}"
        query = (
            f"SELECT s.ts::TIMESTAMP AS ts, ({value})::INT AS v FROM ({source}) AS s {window} "
            "GROUP BY s.ts"
        )
        if kind in ("key", "scd"):
            return (
                "SELECT HOUR(ts)::INT AS hour, MAX(ts)::TIMESTAMP AS ts, ARG_MAX(v, "
                f"ts)::INT AS v FROM ({query}) AS q GROUP BY 1"
            )
        if kind == "self":
            return (
                f"SELECT ts::TIMESTAMP AS ts, (v + (SELECT COUNT(*) FROM {name} WHERE ts < "
                f"@start_ts))::INT AS v FROM ({query}) AS q"
            )
        return query

    def definition(self):
        kind = KINDS[self.kind]
        if self.kind in ("append", "scd") and not self.is_frozen:
            kind = f"{kind[:-1]}, " if self.kind == "scd" else f"{kind} ("
            kind += "disable_restatement false)"
        properties = f"kind {kind}, cron '{self.cron}', start '{self.start:%Y-%m-%d}'"
        if self.kind not in SEE_THROUGH:
            properties += ", audits forall(criteria := (v > 0)), signals (landed())"
        before = "" if self.kind == "embedded" else f"{FAULT % self.name};\n"
        return properties, before + self.query()

    def has_through(self, now):
        """A model that cannot reload stops where its parents' rows are final."""
        return self._final_through(now) if self.kind in IN_ORDER else due_through(self.cron, now)

    def must_wait(self, now):
        return self.has_through(now) < due_through(self.cron, now)

    def _final_through(self, now):
        if self.kind == "full":
            return now
        own = now if self.kind in SEE_THROUGH else due_through(self.cron, now)
        final = min([own, *(parent._final_through(now) for parent in self.parents)])
        return final.replace(day=1, hour=0) if self.cron == "@monthly" and own != now else final


class World:
    def __init__(self, rng, airflow, duck, clock, settings, any_parent=True):
        self.rng, self.airflow, self.clock, self.settings = rng, airflow, clock, settings
        # Native SQLMesh needs all the rows to be there, and `sources` waits for them.
        is_plain = not any_parent or "sources" in settings
        self.ingests = rng.choice(INGESTS[:2] if is_plain else INGESTS)
        self._any_parent, self._with_ingest = any_parent, bool(self.ingests)
        #: The models that were said to keep rows which may be out of date.
        self.stale = set()
        self.models = []
        for _ in range(4):
            self.models.append(Model(rng, self.models, self._with_ingest, any_parent))
        models = {model.name: model.definition() for model in self.models}
        # Inferring reads every installed package's metadata, in each plan.
        self.project = duck(models, infer_python_dependencies=False)
        self.project.write("signals/__init__.py", SIGNAL)
        self.project.sql(RAW)
        self._open()
        self.now = moment("2026-03-30 12:00")
        clock(self.now + timedelta(minutes=1))
        self.ingest_fails = self.ingest_is_late = False
        self.ingest_id = rng.choice(["slow_ingest", "slow_ingest", "ingest"])
        #: How many of the models the first of two DAGs has. None for a single DAG.
        self._cut = rng.choice([None, 1, 2, 3]) if any_parent else None
        self._last_ticks, self.fed, self.producers = {}, {}, {}
        self.parse()

    def _open(self):
        """While it is open, no task pays for opening and checkpointing the database."""
        self._database = duckdb.connect(str(self.project.path / "wh.duckdb"))
        self._database.execute("SET threads = 1")

    @contextmanager
    def closed(self):
        self._database.close()
        yield
        self._open()

    def parse(self):
        """Each DAG has a generator of its own, as it would in a file of its own."""
        parts = {"core": self.models[: self._cut], "marts": self.models[self._cut :]}
        if not all(any(m.kind not in SEE_THROUGH for m in part) for part in parts.values()):
            self._cut = None
        if not self._cut:
            parts = {"core": self.models}
        self.dags = [self._dag(dag_id, models) for dag_id, models in parts.items()]

    def _dag(self, dag_id, models):
        fed, settings = [model.name for model in models if model.ingested], {**self.settings}
        if not fed:
            settings.pop("sources", None)
        elif self.ingests == "late":
            settings["sources"] = LATE_ROWS
        if self._cut:
            settings["select"] = [model.name for model in models]
        self.generator = generator = self.project.generator(
            dag_id=dag_id,
            default_args={"retries": 1, "retry_delay": 0},
            on_warning_callback=self._hear,
            **settings,
        )
        dag = home = generator.build_dag()
        self.fed[dag_id], outlets = fed, []
        if fed and self.ingests == "asset":
            name = f"{dag_id}_{self.project.path.parent.name}"
            home = self.producers[dag_id] = DAG(name, schedule=dag.timetable, start_date=START)
            outlets = [make_dataset(f"s3://raw/{name}")]
        if fed:
            work = partial(self._ingest, dag)
            ingest = PythonOperator(
                task_id=self.ingest_id, python_callable=work, outlets=outlets, dag=home
            )
            ingest >> generator.select_tasks("source:raw.ingested") * (home is dag)
        return dag

    def _hear(self, context):
        self.stale |= {
            w["model"] for w in context["sqlmesh_warnings"] if w["kind"] == "stale_input"
        }

    def _ingest(self, own_dag, dag_run):
        if self.ingest_fails:
            raise RuntimeError("planted: the ingest failed")
        if self.ingests == "all" and not self.ingest_is_late:
            self.ingest(self.project)
        elif self.ingests != "all" and "manual" not in dag_run.run_id:
            end = dag_run.data_interval_end
            self._copy(self.project, self.fed[own_dag.dag_id], self.tick_before(own_dag, end), end)

    def ingest(self, project):
        self._copy(project, [m.name for m in self.models if m.ingested], START, self.now)

    def _copy(self, project, names, start, end):
        start = (start + timedelta(minutes=59)).replace(minute=0)
        times = {"now": literal(self.now), "start": literal(start), "end": literal(end)}
        for name in names:
            project.sql(INGEST.format(name=name, **times))

    def tick_before(self, dag, tick):
        return self.last_tick(dag.timetable, tick - timedelta(seconds=1))

    def pass_time(self, hours):
        self.now += timedelta(hours=hours)
        self.clock(self.now + timedelta(minutes=1))

    def last_tick(self, timetable, by=None):
        if not is_airflow_3():
            return timetable.infer_manual_data_interval(
                run_after=pendulum.instance(by or self.now)
            ).end
        # There, a cron string infers the moment itself.
        return pendulum.instance(Ticks(tuple(cadence(timetable))).latest(by or self.now))

    def tick(self, dag):
        """Runs the DAG's latest tick, unless it has been run."""
        tick = self.last_tick(dag.timetable)
        if tick <= self._last_ticks.get(dag.dag_id, START):
            return None
        self._last_ticks[dag.dag_id] = tick
        return self.run(dag, tick)

    def run(self, dag, tick, run_type="scheduled"):
        if not (producer := self.producers.get(dag.dag_id)):
            return self.airflow.tick(dag, tick, run_type)
        ingest = self.airflow.tick(producer, tick, run_type)
        return self.airflow.on_events(dag, ingest) if ingest.state == "success" else ingest

    def rerun(self, run):
        """Clears a failed ingest, with all downstream of it."""
        ingest = run.dag.get_task(self.ingest_id)
        return self.clear(run, ingest.task_id, *ingest.get_flat_relative_ids())

    def clear(self, run, *task_ids):
        """Returns the run or, for an ingest DAG's, the one that its event starts."""
        has_event = run.clear(*task_ids).state == "success"
        dags = (d for d in self.dags if has_event and run.dag.dag_id.startswith(f"{d.dag_id}_"))
        return next((self.airflow.on_events(dag, run) for dag in dags), run)

    def add_model(self):
        self.models.append(Model(self.rng, self.models, self._with_ingest, self._any_parent))
        self.project.model(self.models[-1].name, *self.models[-1].definition())
        self.parse()

    def widens(self, model):
        """Whether SQLMesh, restating this model, would reload more of one than was asked for."""
        if model.kind in ("append", "scd"):
            return False
        children = [other for other in self.models if model in other.parents]
        return model.kind in WIDENED or any(map(self.widens, children))

    def tables(self):
        """An SCD table's own columns depend on when its rows were loaded, and are left out."""
        scd = {model.name for model in self.models if model.kind == "scd"}
        found = self.project.tables()
        return {n: sorted(r[:3] if n in scd else r for r in rows) for n, rows in found.items()}

    def differences(self):
        """For each table, the first and last of the rows that it lacks, and of those too many."""
        ours, rebuilt = self.tables(), self.rebuild()
        assert ours.keys() == rebuilt.keys()
        return {
            name: [
                [str(row) for row in (extra[:1] + extra[-1:])]
                for a, b in ((rebuilt[name], rows), (rows, rebuilt[name]))
                for extra in [sorted({*a} - {*b})]
            ]
            for name, rows in ours.items()
            if rows != rebuilt[name]
        }

    def describe(self):
        parts = (f"{m.name} {m.kind} '{m.cron}' {[p.name for p in m.parents]}" for m in self.models)
        return f"{'; '.join(parts)}; the first DAG has {self._cut or 'all'}; ingest: {self.ingests}"

    def rebuild(self):
        """Runs each model's query over all its time, in a plain DuckDB with only the sources."""
        with duckdb.connect(config={"threads": 1}) as database:
            database.execute(f"{RAW} CREATE SCHEMA m")
            rows = self._database.execute("FROM raw.ingested").df()
            database.register("copied", rows).execute("INSERT INTO raw.ingested FROM copied")
            for model in self.models:
                self._rebuild(database, model)
            return {
                model.name: sorted(database.execute(f"SELECT * FROM {model.name}").fetchall())
                for model in self.models
                if model.kind != "embedded"
            }

    def _rebuild(self, database, model):
        start, through = model.start, model.has_through(self.now)
        step = timedelta(days=1) if model.kind in DAY_BY_DAY else through - start
        if model.cron == "@monthly" and model.kind in DAY_BY_DAY:
            step = None
        columns = "hour INT, " * (model.kind in ("key", "scd"))
        database.execute(f"CREATE TABLE {model.name} ({columns} ts TIMESTAMP, v INT)")
        while start < through or model.kind in WHOLE:
            end = start + step if step else (start + timedelta(days=32)).replace(day=1)
            query = model.query().replace("@execution_ts", literal(self.now))
            query = query.replace("@start_ts", literal(start))
            query = query.replace("@end_ts", literal(end - timedelta(seconds=1)))
            database.execute(f"INSERT INTO {model.name} {query}")
            if model.kind in WHOLE:
                return
            start = end
