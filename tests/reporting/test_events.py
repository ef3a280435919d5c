"""Lifecycle events and their views, from real tasks."""

import hashlib
import json
import logging
import re
import sys
from types import SimpleNamespace

import jsonschema
import pytest

from sqlmesh_dag_generator import airflow_compat, read_events
from sqlmesh_dag_generator.cli import main
from tests.support.projects import BY_TIME, FIXTURES, HOURS, ROOT, events_in, reads, ticks
from tests.support.servers import PASSWORD

SCHEMA = jsonschema.Draft202012Validator(json.loads((ROOT / "docs/events.schema.json").read_text()))
BATCHED = "kind INCREMENTAL_BY_TIME_RANGE (time_column ts, batch_size 1)"
STREAMS = ("console", "stdout", "stderr")
DEPLOYED = {"execution_time": "2026-03-02 00:10"}
QUICK = {"auto_replan_on_change": False, "interval_window": "sqlmesh"}


@pytest.fixture
def sink(tmp_path):
    return {"type": "jsonl", "path": tmp_path / "events.jsonl"}


def recorded(sink, task):
    events = events_in(sink["path"])
    for event in events:
        SCHEMA.validate(event)
    return [e for e in events if e["external_context"]["integration"]["task_id"].endswith(task)]


def outline(events):
    return [
        e["event_type"]
        for e in events
        if not e["event_type"].startswith(("statement", "operation"))
    ]


def test_each_outcome_gives_its_events(airflow, duck, sink):
    late = "ts >= '2026-03-02'"
    project = duck(
        {
            "m.good": ticks("audits not_null(columns := ts)"),
            "m.broken": (
                BY_TIME,
                f"{ticks()[1]} WHERE CASE WHEN {late} THEN ERROR('no') ELSE TRUE END",
            ),
            "m.audited": ticks(f"audits forall(criteria := (NOT {late}))"),
            "m.idle": ticks("cron '@monthly', start '2026-02-01'"),
        }
    ).plan(**DEPLOYED)
    retried = [{"select": "broken", "retries": 1, "retry_delay_minutes": 0}]
    observer = {"sinks": [sink], "external_context": {"team": "data"}}

    airflow.tick(project.dag(observer=observer, task_overrides=retried, **QUICK), "2026-03-03")

    def expected(end, *audit):
        scopes = ["invocation", "run", "resource_attempt", "microbatch"]
        return [*(f"{s}_started" for s in scopes), *audit, *(f"{s}_{end}" for s in scopes[::-1])]

    assert outline(recorded(sink, "good")) == expected("completed", "audit_completed")
    assert outline(recorded(sink, "audited")) == expected("failed", "audit_completed")
    assert outline(recorded(sink, "broken")) == [
        *expected("failed"),
        "retry_scheduled",
        *expected("failed"),
    ]
    assert outline(recorded(sink, "idle")) == [
        "invocation_started",
        "resource_attempt_skipped",
        "invocation_completed",
    ]
    [audit] = [
        e["payload"] for e in recorded(sink, "audited") if e["event_type"] == "audit_completed"
    ]
    assert audit == {
        "name": "forall",
        "status": "failed",
        "failing_rows": 24,
        "blocking": True,
        "batch_index": 0,
    }
    assert len({e["invocation_id"] for e in recorded(sink, "broken")}) == 2
    assert recorded(sink, "idle")[0]["external_context"]["team"] == "data"


def test_a_plan_tells_its_stages_tables_views_and_models(airflow, duck, sink, clock):
    clock("2026-03-03 00:10")
    dag = duck({"m.a": ticks(kind=BATCHED), "m.b": reads("m.a")}).dag(observer={"sinks": [sink]})

    run = airflow.trigger(dag).succeeded()

    done = [e for e in recorded(sink, "plan_apply") if e["event_type"].endswith("_completed")]
    actions = {
        (e["payload"]["action"], e.get("resource_id")) for e in done if "action" in e["payload"]
    }
    assert {("BackfillStage", None), ("create", "model:m.a"), ("promote", "model:m.b")} <= actions
    assert [e["resource_id"] for e in done if e["event_type"].startswith("resource")] == [
        "model:m.a",
        "model:m.b",
    ]
    for line in (
        "  added     wh.m.a",
        "Stage: backfill",
        "::group::m.a · batch 2/2",
        "promoted wh.m.b",
    ):
        assert line in run.log("plan_apply")


def test_concurrent_batches_keep_their_statements_and_the_log_reads_as_a_story(airflow, pg, sink):
    query = f"SELECT ts::TIMESTAMP AS ts FROM {HOURS}, PG_SLEEP(0.3) AS nap, raw.feed"
    project = pg(
        {
            "m.a": (f"{BATCHED}, owner me, audits not_null(columns := ts)", query),
            "m.b": reads("m.a"),
        }
    )
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.feed AS SELECT 1 AS n")
    project.plan(**DEPLOYED)

    run = airflow.tick(
        project.dag(observer={"sinks": [sink], "log": "both"}, **QUICK), "2026-03-06"
    ).succeeded()

    events = recorded(sink, "m_a")
    assert [e["invocation_sequence"] for e in events] == list(range(1, len(events) + 1))
    batches = [e["event_type"] for e in events if e["event_type"].startswith("microbatch")]
    assert batches[:4] == ["microbatch_started"] * 4
    lines = [line for line in run.logs[run.id("m_a")] if not line.startswith("sqlmesh_event ")]
    inserts = [sql for line in lines for sql in line.split(";\n") if sql.startswith("INSERT")]
    assert len(inserts) == 4
    for sql in inserts:
        # The log has it in lines.
        digest = hashlib.sha256(re.sub(r"\n *", " ", sql).encode()).hexdigest()
        owners = {
            (e["resource_id"], e["payload"]["batch_index"])
            for e in events
            if e["payload"].get("sql_digest") == digest
        }
        assert owners == {("model:m.a", int(re.search(r"2026-03-0(\d)", sql)[1]) - 2)}

    catalog = project.connection["database"]
    assert lines[:3] == [
        "m.a · INCREMENTAL_BY_TIME_RANGE · @daily · me",
        f"  reads    {catalog}.raw.feed (source)",
        "  read by  m.b",
    ]
    assert (
        sum(bool(re.match(r"::group::batch \d/4 · .* · 24 rows · ", line)) for line in lines) == 4
    )
    assert lines.count("  audit passed: not_null") == 4
    assert lines[-1].startswith("Loaded m.a: 2026-03-02 00:00 → 2026-03-06 00:00, 96 rows, in ")
    assert not re.search("\x1b|Executing SQL|Evaluating snapshot", run.log("m_a"))
    assert run.xcom("m_a")["rows"] == 96
    logged = [
        json.loads(line[14:])
        for line in run.logs[run.id("m_a")]
        if line.startswith("sqlmesh_event ")
    ]
    assert logged == events


def test_no_event_has_sql_or_an_errors_words_and_no_log_has_the_password(airflow, pg, sink, caplog):
    query = (
        "SELECT ts::TIMESTAMP AS ts, (CASE WHEN ts < '2026-03-02' THEN '1' ELSE "
        f"'planted-literal {PASSWORD}' || ts END)::INT AS n FROM {HOURS}"
    )
    project = pg({"m.a": (BY_TIME, query)}).plan(**DEPLOYED)
    dag = project.dag(observer={"sinks": [sink]}, **QUICK)
    caplog.clear()
    caplog.set_level(logging.DEBUG, "sqlmesh")

    run = airflow.tick(dag, "2026-03-03")

    assert 'invalid input syntax for type integer: "planted-literal ***' in run.error("m_a")
    assert "Executing SQL" in run.log("m_a")
    assert not re.search("planted|invalid input|SELECT", sink["path"].read_text())
    assert PASSWORD not in caplog.text + str(run.logs) + str(run.errors)


def raising_sink(event):
    raise SystemExit("no")


def hanging_sink(event):
    import threading

    threading.Event().wait(30)


def test_broken_sinks_and_an_oversized_context_change_nothing_and_the_log_says_what_was_lost(
    airflow, duck, sink
):
    project = duck({"m.a": ticks()}).plan(**DEPLOYED)
    broken = [
        {"type": "python", "callable": f"{__name__}.{name}_sink"}
        for name in ("raising", "hanging", "absent")
    ]
    observer = {
        "sinks": [*broken, {"type": "jsonl", "path": "/dev/full"}, sink],
        "external_context": {"big": "x" * 10_000, "small": 1},
    }
    generator = project.generator(observer=observer)
    with airflow_compat.DAG(
        "by_hand", schedule="@daily", start_date=generator.build_dag().start_date
    ) as dag:
        from sqlmesh_dag_generator import SQLMeshModelOperator

        SQLMeshModelOperator(task_id="load_a", config=generator.config, model="a")

    run = airflow.tick(dag, "2026-03-03").succeeded()

    events = recorded(sink, "load_a")
    assert project.count("m.a") == 48
    assert events[-1]["event_type"] == "invocation_completed"
    assert set(events[0]["external_context"]) == {"integration", "small"}
    assert 'Events lack the external_context key "big"' in run.log("load_a")
    assert (
        run.log("load_a").count(
            f"{len(events)} accepted, 0 delivered, {len(events)} failed, 0 dropped"
        )
        == 3
    )
    assert f"0 failed, {len(events)} dropped. It was too slow" in run.log("load_a")


def test_command_output_is_recorded_on_request_without_ansi_codes(airflow, duck, sink):
    project = duck({"m.a": ticks()}).plan(**DEPLOYED)
    observer = {"sinks": [sink], "command_output": True, "log": "off"}

    run = airflow.tick(project.dag(observer=observer, **QUICK), "2026-03-03").succeeded()

    text = "".join(
        e["payload"]["text"] for e in recorded(sink, "m_a") if e["event_type"] == "command_output"
    )
    assert "Model batches executed" in text
    assert "\x1b" not in text
    assert "batch 1/1" not in run.log("m_a")


PRINTS = """import sys
import pandas as pd
from sqlmesh import model

@model("m.a", kind="FULL", columns={"v": "INT"})
def execute(context, **_):
    print("to stdout: masked-by-airflow")
    print("to stderr", file=sys.stderr)
    return pd.DataFrame({"v": [1]})
"""


@pytest.mark.parametrize("python", [None, pytest.param(sys.executable, marks=pytest.mark.slow)])
def test_each_sink_gets_the_records_that_it_chooses_as_typed_ones(airflow, duck, python):
    from sqlmesh_dag_generator import CommandOutput, Diagnostic, LifecycleEvent

    project = duck({})
    project.write("models/a.py", PRINTS)
    got = {kind: [] for kind in ("", "events", "diagnostics", "Output")}
    sinks = [{"type": "python", "callable": got[k].append, "records": k or []} for k in got]
    settings = {"observer": {"sinks": sinks}, "execution": {"python": python}, **QUICK}
    dag = project.plan(**DEPLOYED).dag(**settings)
    dag.get_task("sqlmesh_wh_m_a").on_execute_callback = [
        lambda _: airflow_compat.mask_secret("masked-by-airflow")
    ]

    airflow.tick(dag, "2026-03-03").succeeded()

    assert [{*map(type, own)} for own in got.values()] == [
        *({LifecycleEvent}, {LifecycleEvent}, {Diagnostic}, {CommandOutput})
    ]
    for record in (record for own in got.values() for record in own):
        SCHEMA.validate(record)
    assert got[""] == got["events"]
    [done] = (e for e in got[""] if e.event_type == "resource_attempt_completed")
    assert (done.model, done.duration_ms > 0, done.occurred_at.year > 2025) == ("m.a", True, True)
    [loading] = (each for each in got["diagnostics"] if each.message.startswith("Loading 1 "))
    assert (loading.level, loading.invocation_id) == ("info", done.invocation_id)
    assert loading.logger.startswith("sqlmesh_dag_generator.engine.")
    assert loading.invocation_sequence < done.invocation_sequence
    text = {s: "".join(r.text for r in got["Output"] if r.stream == s) for s in STREAMS}
    assert "Model batches executed" in text["console"]
    assert "to stdout: ***\n" in text["stdout"]
    assert "to stderr\n" in text["stderr"]


def test_a_run_reports_external_models_that_sqlmesh_does_not_read(airflow, duck):
    project = duck({"m.a": ticks()}).plan(**DEPLOYED)
    project.write("models/external_models.yaml", "[]")

    run = airflow.tick(project.dag(**QUICK), "2026-03-03").succeeded()

    assert "SQLMesh does not read models/external_models.yaml" in run.log("start")


def test_metrics_reach_airflows_stats(airflow, pg, monkeypatch):
    sent = {}

    def note(name, value=1):
        sent[name] = value

    stats = airflow_compat.Stats
    methods = dict.fromkeys(["incr", "gauge", "timing"], note)
    assert all(callable(getattr(stats, method)) for method in methods)
    monkeypatch.setitem(vars(airflow_compat), "Stats", SimpleNamespace(**methods))
    project = pg({"m.a": ticks("audits forall(criteria := (FALSE), blocking := false)")}).plan(
        **DEPLOYED
    )

    airflow.tick(project.dag(**QUICK), "2026-03-03").succeeded()

    ours = {
        name.removeprefix("sqlmesh.m_a."): value
        for name, value in sent.items()
        if "sqlmesh.m_a" in name
    }
    assert ours.pop("duration").total_seconds() > 0
    assert ours == {"rows": 24, "audit_failures": 1, "overdue_seconds": 0}


def test_reads_every_stored_format_once_each_and_survives_a_torn_line(tmp_path, capsys):
    stored = FIXTURES / "events_2.jsonl"
    lines = stored.read_text().splitlines()
    airflow_2, airflow_3, torn = (tmp_path / name for name in ("2.log", "3.log", "torn.jsonl"))
    airflow_2.write_text(
        "".join(
            f"[2026-03-03] {{events.py:1}} INFO - sqlmesh_event {line}\r\n" for line in lines[::-1]
        )
    )
    airflow_3.write_text(
        "".join(json.dumps({"event": f"sqlmesh_event {line}"}) + "\n" for line in lines)
    )
    later = {
        **json.loads(lines[0]),
        "event_id": "f" * 32,
        "schema_version": 3,
        "payload": 7,
        "invocation_sequence": 999,
    }
    torn.write_text(
        "\ufeff" + "\n".join([lines[0][:50] + lines[1], json.dumps(later), lines[2][:90]])
    )

    expected = [json.loads(line) for line in lines]
    assert read_events(stored) == read_events(airflow_2) == read_events(airflow_3) == expected
    assert read_events(torn, airflow_2, stored) == [*expected, later]
    assert [e["event_type"] for e in read_events(FIXTURES / "events_1.jsonl")] == [
        "invocation_started",
        "statement_started",
        "invocation_failed",
    ]

    assert main(["--events", str(stored), str(torn), str(FIXTURES / "events_1.jsonl")]) == 0
    shown = capsys.readouterr().out
    assert re.search(r"batch 1 2026-\S+ 00:00 → .* completed", shown)
    assert re.search(r"statement \w+ +unknown", shown)
    assert "Not shown: 1 event" in shown
    assert "SLOWEST" in shown
