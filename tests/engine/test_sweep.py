"""Fails each statement of a load in turn, and compares the retry's table with its source.

Each trial loads one more day. By default, every ninth fault of a few cases is tried. SWEEP=all
tries every fault of every case.
"""

import os
import re
from datetime import timedelta

import pytest

from sqlmesh_dag_generator import errors
from sqlmesh_dag_generator.engine.session import locks
from sqlmesh_dag_generator.protocol.requests import InvalidateRange, Policy, Window
from tests.support.faults import COMMIT, Faults
from tests.support.projects import Project, millis, moment
from tests.support.workers import load, perform

IS_WHOLE = os.environ.get("SWEEP") == "all"
STEP = 1 if IS_WHOLE else 9
FIRST = moment("2025-01-01")
AUDIT = "audits forall(criteria := (v > 0))"
WINDOW = "ts BETWEEN @start_ts AND @end_ts"
ROWS = f"SELECT ts::TIMESTAMP AS ts, v::INT AS v FROM raw.events WHERE {WINDOW}"
BY_TIME = "INCREMENTAL_BY_TIME_RANGE (time_column ts%s)"
ADDS = "WHEN MATCHED THEN UPDATE SET target.v = target.v + source.v"
TWO_FRAMES = """
import pandas as pd
from sqlmesh import model

@model("m.t", kind="INCREMENTAL_UNMANAGED", columns={"ts": "timestamp", "v": "int"},
       audits=[("number_of_rows", {"threshold": 0})])
def execute(context, start, end, **_):
    window = f"ts BETWEEN '{start:%Y-%m-%d}' AND '{end:%Y-%m-%d %H:%M}'"
    rows = context.engine_adapter.fetchall(f"SELECT ts, v FROM raw.events WHERE {window}")
    for part in (rows[:1], rows[1:]):
        yield pd.DataFrame(part, columns=["ts", "v"])
"""


def same(events):
    return events


def latest(events):
    return [(1, events[-1][1])]


def total(events):
    return [(1, sum(v for _, v in events))]


def running(events):
    return [(ts, v + sum(1 for old, _ in events if old.date() < ts.date())) for ts, v in events]


def evenings(events):
    return events[1::2]


#: Each kind, its query, the columns that are compared, and what a rebuild gives.
KINDS = {
    "time_range": (BY_TIME % "", ROWS, "ts, v", same),
    "lookback": (BY_TIME % ", lookback 1, batch_size 1", ROWS, "ts, v", same),
    "self_reference": (
        BY_TIME % ", batch_size 1",
        ROWS.replace("v::INT", "(v + (SELECT COUNT(*) FROM m.t WHERE ts < @start_ts))::INT"),
        "ts, v",
        running,
    ),
    "full": ("FULL", ROWS.replace(WINDOW, "TRUE"), "ts, v", same),
    "partition": ("INCREMENTAL_BY_PARTITION, partitioned_by ts", ROWS, "ts, v", same),
    "append": ("INCREMENTAL_UNMANAGED", ROWS, "ts, v", same),
    "python_append": (None, TWO_FRAMES, "ts, v", same),
    "unique_key": (
        "INCREMENTAL_BY_UNIQUE_KEY (unique_key id)",
        f"SELECT 1::INT AS id, v::INT AS v FROM raw.events WHERE {WINDOW} ORDER BY ts DESC LIMIT 1",
        "id, v",
        latest,
    ),
    "merge_that_adds": (
        f"INCREMENTAL_BY_UNIQUE_KEY (unique_key id, when_matched ({ADDS}))",
        f"SELECT 1::INT AS id, SUM(v)::INT AS v FROM raw.events WHERE {WINDOW}",
        "id, v",
        total,
    ),
    "scd": (
        "SCD_TYPE_2_BY_TIME (unique_key id, updated_at_name ts, batch_size 1)",
        ROWS.replace("SELECT", "SELECT 1::INT AS id,") + " AND EXTRACT(HOUR FROM ts) > 12",
        "ts, v",
        evenings,
    ),
}


class Subject:
    """One model, m.t, and its source, which gets two rows a day."""

    def __init__(self, make, kind, monkeypatch):
        self.kind, self.days, self.faults = kind, 0, Faults(monkeypatch)
        properties, query, self._columns, self._rebuild = KINDS[kind]
        self.project = project = make({})
        config = (project.path / "config.yaml").read_text()
        project.write("config.yaml", config.replace("2026-03-01", f"{FIRST:%Y-%m-%d}"))
        if properties:
            project.model("m.t", f"kind {properties}, {AUDIT}", query)
        else:
            project.write("models/t.py", query)
        project.sql("CREATE SCHEMA raw")
        project.sql("CREATE TABLE raw.events (ts TIMESTAMP, v INT)")
        self.next_day()
        self.next_day()
        project.plan(execution_time=self.end)
        self._engine = project.generator()._workspace.project_for_work()

    def next_day(self, sign=1):
        day, self.days = FIRST + timedelta(days=self.days), self.days + 1
        self.end = FIRST + timedelta(days=self.days)
        values = (f"('{day:%Y-%m-%d} {hour}:00', {sign * 1000 * self.days})" for hour in (6, 18))
        self.project.sql(f"INSERT INTO raw.events VALUES {', '.join(values)}")
        if self.kind == "lookback":
            # A row that comes a day late.
            self.project.sql(
                f"UPDATE raw.events SET v = v + 1 WHERE ts = '{day - timedelta(hours=6):%F %R}'"
            )

    def load(self):
        """Returns the error, if there is one."""
        try:
            perform(self._engine, load(self.project, "m.t", self.end))
        except errors.SQLMeshDagError as error:
            return str(error)
        return None

    def restate(self):
        """Corrects the source's last two days, and marks them as the restate task does."""
        start = self.end - timedelta(days=2)
        self.project.sql(f"UPDATE raw.events SET v = v + 1 WHERE ts >= '{start:%F}'")
        models = load(self.project, "m.t", self.end).models
        window = Window(millis(self.end), millis(start), chosen_at=millis(self.end))
        perform(self._engine, InvalidateRange(models, window, Policy()))

    def rows(self):
        return sorted(self.project.sql(f"SELECT {self._columns} FROM m.t"))

    def assert_as_rebuilt(self, where):
        events = sorted(self.project.sql("SELECT ts, v FROM raw.events"))
        assert self.rows() == sorted(self._rebuild(events)), where

    def trials(self, prepare):
        """Yields each fault, armed. A load with none shows which statements there are."""
        # Twice, since the first load also makes our table.
        for _ in range(2):
            prepare()
            self.faults.arm(None)
            yield "no fault"
        statements = self.sent
        assert sum(bool(re.search("INSERT|MERGE|CREATE", sql)) for sql in statements) >= 2
        planned = [
            (how, at, sql)
            for at, sql in enumerate(statements)
            for how in ("error", "kill", "lost_reply")
            if how != "lost_reply" or not re.match(r"(/\*.*?\*/ )?(SELECT|DESCRIBE|SHOW)", sql)
        ]
        # The warehouse's commit is where a load is the most exposed, so it is always tried.
        last = max(at for at, sql in enumerate(statements) if '"m__t__' in sql.replace("`", '"'))
        exposed = [at for at, sql in enumerate(statements) if at > last and sql == COMMIT][:1]
        chosen = [f for n, f in enumerate(planned) if n % STEP == 0 or f[1] - 1 in exposed]
        for how, at, sql in chosen:
            prepare()
            self.faults.arm(how, at)
            yield f"{how} at statement {at}: {sql[:150]}"
        # The statements are the same each day, but for the last few, which tidy up.
        assert self.faults.fired >= 0.9 * len(chosen)

    def first_try(self):
        error, self.sent = self.load(), self.faults.statements
        self.faults.arm(None)
        return error

    def retry(self, where):
        error = self.load()
        if unknown := re.search(
            r"had (\d+) rows and has \1; the batch has \d+, in (\S+)\.", f"{error}"
        ):
            # The repair that the error names.
            assert self.is_staged, where
            self.project.sql(f"DROP TABLE {unknown[2]}")
            error = self.load()
        assert error is None, where
        self.assert_as_rebuilt(where)


@pytest.fixture
def subject(request, duck, tmp_path, monkeypatch, record_property):
    where, kind = request.param
    get = request.getfixturevalue

    def make(models):
        if where == "mariadb":
            return Project(tmp_path / "dwh", models, get("mariadb").new_database())
        if where == "state_apart":
            return duck(models, gateway={"state_connection": get("postgres").new_database()})
        return (get("pg") if where in ("postgres", "no_locks") else duck)(models)

    if where == "no_transactions":
        get(where)
    if where == "no_locks":
        monkeypatch.setattr(locks, "LOCKING_STORES", {})
        monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)
    made = Subject(make, kind, monkeypatch)
    made.is_staged = where == "no_transactions"
    yield made
    record_property("faults", made.faults.fired)


def cases(where, kinds, always=None, quick=()):
    """`always` are tried without SWEEP=all too, and `quick` in `make test`."""
    return [
        pytest.param(
            (where, kind), id=f"{where}-{kind}", marks=[pytest.mark.slow] * (kind not in quick)
        )
        for kind in (kinds if IS_WHOLE or always is None else always)
    ]


# DuckDB has no MERGE that SQLMesh would use.
ON_DUCKDB = [kind for kind in KINDS if kind != "merge_that_adds"]


@pytest.mark.parametrize(
    "subject",
    [
        *cases("duckdb", ON_DUCKDB, ["append", "lookback"], quick=["append"]),
        *cases("postgres", KINDS, ["merge_that_adds"]),
        *cases("state_apart", ["append"], []),
        *cases("no_locks", ["append"], []),
        *cases("no_transactions", ["time_range", "append", "scd"], ["append", "scd"]),
        *cases("mariadb", ["append"], []),
    ],
    indirect=True,
)
def test_a_batch_is_written_once_or_the_table_is_as_it_was(subject):
    for where in subject.trials(subject.next_day):
        before = subject.rows()
        subject.first_try()
        is_one_transaction = subject.kind != "lookback" and not subject.is_staged
        if is_one_transaction and subject.rows() != before:
            subject.assert_as_rebuilt(where)
        subject.retry(where)


@pytest.mark.parametrize(
    "subject",
    [
        *cases("duckdb", ["time_range", "unique_key"], ["unique_key"]),
        *cases("postgres", ["partition"], []),
    ],
    indirect=True,
)
def test_a_restatement_is_never_forgotten(subject):
    for where in subject.trials(subject.restate):
        subject.first_try()
        subject.retry(where)


@pytest.mark.parametrize(
    "subject",
    [
        *cases("duckdb", ["time_range"], []),
        *cases("postgres", ["append"]),
        *cases("no_transactions", ["append"], []),
    ],
    indirect=True,
)
def test_a_rejected_batch_leaves_nothing_whatever_else_fails(subject):
    for where in subject.trials(lambda: subject.next_day(sign=-1)):
        before = subject.rows()
        assert subject.first_try(), where
        assert subject.rows() == before, where
        subject.project.sql("UPDATE raw.events SET v = ABS(v)")
        subject.retry(where)


@pytest.mark.parametrize(
    "subject",
    [
        *cases("duckdb", [k for k in ON_DUCKDB if k != "python_append"], quick=["full", "scd"]),
        *cases("postgres", [kind for kind in KINDS if kind != "python_append"]),
        *cases("no_transactions", ["append", "scd"]),
        # SQLMesh's own plan cannot build this SCD model there.
        *cases("mariadb", ["time_range", "full", "append"]),
    ],
    indirect=True,
)
def test_a_second_connection_never_sees_rejected_rows(subject):
    seen = []
    subject.next_day(sign=-1)
    subject.project.sql("UPDATE raw.events SET v = v * 10 WHERE v < 0")
    subject.faults.watcher = lambda sql: seen.append(subject.project.count("m.t WHERE v < 0"))

    error = subject.load()

    assert re.search(
        r"audit forall found .* (as it was|not published)\. The table .*rejected", error
    )
    assert subject.project.sql(f"SELECT 1 FROM {error.split()[-5]} WHERE v < 0")
    assert (len(seen) > 10, {*seen}, subject.project.count("m.t WHERE v < 0")) == (True, {0}, 0)
    subject.project.sql("UPDATE raw.events SET v = ABS(v)")
    subject.retry("after the fix")
