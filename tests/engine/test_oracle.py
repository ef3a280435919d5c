"""Whatever happens to a random project, its tables end as a rebuild from the sources gives them.

Set ORACLE_SEEDS, such as to 0:500, for more seeds than the few that always run.
"""

import os
import random
from collections import Counter
from datetime import timedelta

import pytest

from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.protocol.requests import Deploy, Load
from tests.support.faults import Faults
from tests.support.oracle import IN_ORDER, SEE_THROUGH, START, World, literal
from tests.support.projects import moment

SEEDS = range(*map(int, os.environ.get("ORACLE_SEEDS", "0:2").split(":")))
#: Each cron has a tick between the first deploy and the first of these.
FIRST_ROUND, LAST_ROUND = moment("2026-04-05 00:00"), moment("2026-04-12 00:00")


class Play:
    def __init__(self, world, faults):
        self.world, self.faults, self.rng = world, faults, world.rng
        self.runs, self.seen, faults.around_child = [], Counter(), world.closed
        self.input_runs = []

    def begin_trouble(self, kind):
        world, since = self.world, literal(self.world.now - timedelta(hours=12))
        tables = [m for m in world.models if m.kind not in SEE_THROUGH]
        victim = self.rng.choice(tables).name
        if kind == "ingest":
            world.ingest_is_late = "sources" in world.settings
            world.ingest_fails = not world.ingest_is_late
        elif kind == "error":
            world.project.sql(f"INSERT INTO raw.faults VALUES ('{victim}')")
        else:
            table = {"signal": "raw.late", "audit": "raw.bad"}[kind]
            world.project.sql(f"INSERT INTO {table} VALUES ('{victim}', {since})")

    def end_trouble(self):
        self.world.project.sql("DELETE FROM raw.faults; DELETE FROM raw.late; DELETE FROM raw.bad")
        self.world.ingest_fails = self.world.ingest_is_late = False

    def arm(self, how):
        """The fault comes within the statements of a batch or two."""
        if not self.faults.is_armed:
            first = 'INSERT INTO "wh"."raw"'
            self.faults.arm(
                how, self.rng.randrange(24), first, lambda r: isinstance(r, (Load, Deploy))
            )
            self.seen[f"armed {how}"] += 1

    def round(self, dags):
        """Each DAG's latest tick. One that has waited for another DAG then looks again."""
        return self.settle([run for run in map(self.world.tick, dags) if run])

    def settle(self, runs):
        world = self.world
        if waiting := [run for run in runs if run.state == "running"]:
            world.clock(world.now + timedelta(minutes=10))
            self.seen["waits"] += len([run.finish() for run in waiting])
        for run in runs:
            self.check(run)
        self.runs += runs
        return runs

    def check(self, run):
        failed = {t for t, state in run.states.items() if state in ("failed", "upstream_failed")}
        if run.state != "running":
            assert (run.state == "failed") == bool(failed - {"sqlmesh_load"})
        text = "\n".join([*map(str, run.errors.values()), *map("\n".join, run.logs.values())])
        for name, words in {"error": ": planted", "audit": "audit forall found"}.items():
            self.seen[name] += words in text
        for name, rows in self.world.tables().items():
            assert all(row[-1] > 0 for row in rows), f"{name} has rejected rows"
            assert len({row[-2] for row in rows}) == len(rows), f"{name} has rows twice"

    def bring_input(self):
        """Rows come for time that may have been loaded, in a way that tasks can learn of."""
        world, rng = self.world, self.rng
        failed = [run for run in self.runs if run.states.get(world.ingest_id) == "failed"]
        if failed:
            self.seen["reruns"] += 1
            self.input_runs = self.settle([world.rerun(rng.choice(failed))])
        elif world.ingests == "late":
            self.seen["late rows"] += 1
            when = START + timedelta(hours=rng.randrange(8 * 24))
            # Some commit hours after their timestamp.
            arrived = literal(world.now - timedelta(hours=rng.choice([0, 20])))
            for name in (model.name for model in world.models if model.ingested):
                row = f"'{name}', {literal(when)}, 5, {arrived}"
                world.project.sql(f"INSERT INTO raw.ingested VALUES ({row})")
        else:
            self._run_an_old_tick(rng.choice([dag for dag in world.dags if world.fed[dag.dag_id]]))

    def _run_an_old_tick(self, dag):
        """One that was missed, or a backfill over a source that has been corrected."""
        world, run_type = self.world, self.rng.choice(["scheduled", "backfill"])
        tick = world.last_tick(dag.timetable, world.now - timedelta(hours=self.rng.randrange(120)))
        if run_type == "backfill":
            window = f"ts >= {literal(world.tick_before(dag, tick))} AND ts < {literal(tick)}"
            fed = f"model IN {world.fed[dag.dag_id]}"
            world.project.sql(f"UPDATE raw.ingested SET v = 17 WHERE {window} AND {fed}")
        self.seen[f"old {run_type}"] += 1
        self.input_runs = self.settle([world.run(dag, tick, run_type)])

    def fix_what_was_warned_of(self):
        """Does as each `stale_input` warning says."""
        world = self.world
        below = [m for m in world.models if world.stale & {a.name for a in (m, *m.ancestors())}]
        if frozen := [model for model in below if model.is_frozen]:
            for model in frozen:
                model.is_frozen = False
                world.project.model(model.name, *model.definition())
            world.parse()
            with DAG("deploy", schedule=None, start_date=START) as dag:
                world.generator.create_plan_apply_task(dag)
            world.airflow.trigger(dag).succeeded()
        if world.stale:
            assert all(m.kind in IN_ORDER for m in world.models if m.name in world.stale)
            self.seen["stale_input"] += 1
            conf = {"models": sorted(world.stale), "start": "2026-02-01"}
            world.airflow.trigger(self._restate_dag(), conf).succeeded()

    def _restate_dag(self):
        with DAG("restate", schedule=None, start_date=START) as dag:
            self.world.generator.create_restate_task(dag)
        return dag

    def restate(self):
        """It may fail, or be refused. The scheduled runs must then put all right."""
        world, dag = self.world, self._restate_dag()
        start = START + timedelta(days=self.rng.randrange(6))
        name = self.rng.choice([m.name for m in world.models if m.name in self._selected()])
        conf = {"models": [name], "start": f"{start:%F}", "end": f"{start + timedelta(1):%F}"}
        run = world.airflow.trigger(dag, conf)
        self.seen[f"restate {run.state}"] += 1
        self.check(run)

    def _selected(self):
        return {model.display_name for model in self.world.generator.models.values()}


def play(seed, airflow, duck, clock, monkeypatch, **settings):
    rng = random.Random(seed)
    world = World(rng, airflow, duck, clock, settings)
    game = Play(world, Faults(monkeypatch))
    # SQLMesh's own plan would load such a model ahead of its parent, for good.
    if rng.random() < 0.5 and not any(m.must_wait(world.now) for m in world.models):
        if world.ingests == "all" or rng.random() < 0.5:
            world.ingest(world.project)
        world.project.plan()
    else:
        game.round(world.dags)

    # An outage, after which one model fails and one process is killed.
    game.begin_trouble(rng.choice(["error", "audit", "audit", "signal", "ingest", "ingest"]))
    game.arm("kill")
    world.pass_time((FIRST_ROUND - world.now).total_seconds() / 3600 + rng.choice([0, 7, 33]))
    order = rng.sample(world.dags, len(world.dags))
    # A DAG owns its models from its first run. Before that, no other can know of an ingest that
    # copies more than its run's window.
    has_run = any(run.dag is world.dags[0] for run in game.runs)
    game.round(order if has_run or world.ingests != "all" else world.dags)

    if rng.random() < 0.6:
        game.end_trouble()
    game.arm(rng.choice(["kill", "error", "lost_reply"]))
    event = rng.choice(["tick", "deploy", "restate", "clear"])
    if event == "restate":
        game.restate()
    elif event == "clear":
        game.check(world.clear(rng.choice(game.runs)))
    else:
        if event == "deploy":
            world.add_model()
        world.pass_time(rng.choice([1, 9, 24, 50]))
        game.round(rng.sample(world.dags, len(world.dags)))

    if world.ingests not in (None, "all"):
        world.ingest_fails = False
        game.bring_input()
    game.end_trouble()
    # A person reruns a run that was to bring new input, and has failed.
    game.settle([world.clear(run) for run in game.input_runs if run.state != "success"])
    world.pass_time((LAST_ROUND - world.now).total_seconds() / 3600)
    for dag in world.dags:
        # A monthly DAG has no tick left, so a person clears its last run.
        own = [run for run in game.runs if run.dag.dag_id == dag.dag_id]
        [run] = game.round([dag]) or [own[-1].clear() if own else airflow.trigger(dag)]
        run.succeeded()
    game.fix_what_was_warned_of()

    assert world.differences() == {}, world.describe()
    assert game.faults.fired, "no fault came"
    leftovers = "information_schema.tables WHERE REGEXP_MATCHES(table_name, '^(rejected|__temp)')"
    # In its state's schema, SQLMesh itself leaves a temporary table if it is killed.
    assert (
        world.project.sql(f"SELECT table_name FROM {leftovers} AND table_schema <> 'sqlmesh'") == []
    )
    return {
        **game.seen,
        "faults": game.faults.fired,
        "kills": game.faults.kills,
        "dags": len(world.dags),
        "coarser parents": sum(model.is_ahead_of_a_parent() for model in world.models),
    }


@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 0)) for seed in SEEDS]
)
def test_with_default_settings_the_tables_equal_a_rebuild(
    seed, airflow, duck, clock, monkeypatch, record_property
):
    mode = {"execution": {"mode": "together"}} if seed % 2 else {}
    seen = play(seed, airflow, duck, clock, monkeypatch, **mode)
    assert seen["kills"]
    record_property("seen", seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"interval_window": "sqlmesh", "no_auto_upstream": True},
        {"mark_skipped": True, "schedule_interval": "0 */6 * * *"},
        {"execution": {"mode": "together", "concurrency": 3}, "skip_unchanged": True},
        {
            "sources": {
                "select": "raw.ingested",
                "column": "ts",
                "lag_minutes": 60,
                "timeout_minutes": 0,
            }
        },
    ],
    ids=["sqlmesh_window", "skips", "threads", "late_source"],
)
@pytest.mark.parametrize("seed", SEEDS[::50])
def test_other_ways_to_run_give_the_same(seed, settings, airflow, duck, clock, monkeypatch):
    play(seed + 10_000, airflow, duck, clock, monkeypatch, **settings)
