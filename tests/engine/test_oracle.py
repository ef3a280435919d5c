"""Whatever happens to a random project, its scheduled runs end as `sqlmesh run` leaves it.

Set ORACLE_SEEDS, such as to 0:500, for more seeds than the few that always run.
"""

import os
import random
import re
from datetime import timedelta

import pytest

from tests.support.killing import Killer
from tests.support.oracle import CHECKED, HOURLY, WIDENED, World
from tests.support.projects import moment

SEEDS = range(*map(int, os.environ.get("ORACLE_SEEDS", "0:3").split(":")))
TICKS = 5

pytestmark = pytest.mark.slow


def run_natively(twin, caplog, has_start):
    """Between a weekly model's due days, a sliding start gives SQLMesh a reversed interval."""
    caplog.clear()
    with twin.native(load=False) as context:
        if context.run().is_failure:
            assert not has_start
            assert "can't be greater than end date" in caplog.text


def begin_trouble(world, kind):
    """Returns the model whose rows are to be rejected, if any."""
    rng, now = world.rng, f"TIMESTAMP '{world.now:%Y-%m-%d %H:%M}'"
    checked = [model.name for model in world.models if model.kind in CHECKED]
    if kind == "ingest" and "sources" in world.settings:
        world.ingest_is_late = True
    elif kind == "ingest":
        world.ingest_fails = True
    elif kind == "error":
        world.ours.sql(f"INSERT INTO raw.faults VALUES ('{rng.choice(world.models).name}')")
    elif kind == "signal" and checked:
        world.ours.sql(f"INSERT INTO raw.late VALUES ('{rng.choice(checked)}', {now})")
    elif kind == "audit" and checked:
        victim = rng.choice(checked)
        world.ours.sql(f"INSERT INTO raw.bad VALUES ('{victim}', DATE_TRUNC('hour', {now}))")
        return victim
    return None


def end_trouble(world):
    world.ours.sql("DELETE FROM raw.faults; DELETE FROM raw.late; DELETE FROM raw.bad")
    world.ingest_fails = world.ingest_is_late = False


def play(seed, airflow, duck, clock, caplog, before_run=lambda: None, **settings):
    rng = random.Random(seed)
    # Rows show when they were loaded, unless trouble may last, which shifts that for us only.
    lasting = rng.random() < 0.65
    # A start that slides forgets what such trouble missed, as it does in SQLMesh.
    has_start = lasting or rng.random() < 0.7
    world = World(rng, airflow, duck, clock, has_start, settings)
    ours, twin = world.ours, world.twin
    planned_first = deployed = not has_start or rng.random() < 0.5
    for project in (ours, twin) if deployed else ():
        world.ingest(project)
        # With sliding starts and mixed crons, SQLMesh's first backfill can leave out a table.
        project.plan(skip_backfill=not has_start)
    long_outage = rng.randrange(1, 3) if lasting and rng.random() < 0.2 else None
    runs, trouble_ends, victim = [], 0, None

    for number in range(TICKS):
        last = number == TICKS - 1
        if number >= trouble_ends or number >= TICKS - 2 + (not long_outage):
            end_trouble(world)
            victim = None
            if lasting and number < TICKS - 2 and rng.random() < 0.7:
                trouble_ends = number + rng.randint(1, 3)
                kind = rng.choice(["ingest", "error", "signal", "audit", "audit"])
                kind = "ingest" if "sources" in settings and rng.random() < 0.7 else kind
                victim = begin_trouble(world, kind)
                # An earlier victim cannot mend its rows while this one, above it, is red.
                unmended = {*world.tables_with_bad_rows()} - {victim} if victim else set()
        if has_start and deployed and number < TICKS - 2 and rng.random() < 0.25:
            world.change_files(source_changes=not lasting)
            deployed = False
        if last and long_outage:
            world.backfill_roots()
        world.pass_time(33 * 24 if number == long_outage else rng.choice([1, 1, 5, 9, 24, 50, 100]))
        fate = "none" if lasting else rng.choice(["none", "none", "retry", "clear"])
        for project in () if lasting else (ours, twin):
            project.sql("UPDATE raw.version SET v = v + 1")
        if fate != "none":
            begin_trouble(world, "error")
        world.mend_on_retry = fate == "retry"

        before_run()
        run = airflow.tick(world.dag, world.now)

        failed = [t for t, state in run.states.items() if state in ("failed", "upstream_failed")]
        if run.errors.get("sqlmesh_load") and run.state_of("sqlmesh_load") == "failed":
            assert run.error("sqlmesh_load") == "killed"
            failed.remove("sqlmesh_load")
        assert (run.state == "failed") == bool(failed)
        if victim and (spoilt := {*world.tables_with_bad_rows()} - unmended):
            assert (spoilt, run.state) == ({victim}, "failed"), "rejected rows were let through"
        if not lasting:
            end_trouble(world)
            assert not failed or fate == "clear", str(run.errors)
            run = run.clear(*failed).succeeded() if failed else run
        if last or not (lasting and deployed):
            world.ingest(twin)
            if not deployed and (number or planned_first):
                # A plan that finds prod behind can take a new model past its parents.
                run_natively(twin, caplog, has_start)
            run_natively(twin if deployed else twin.plan(), caplog, has_start)
            deployed = True
        # Clearing an old run rightly loads what SQLMesh never records or comes back to: a partial
        # interval, or an auto-restated one that a sliding start has left behind.
        kinds = {model.kind for model in world.models}
        old_runs_have_work = "partial" in kinds or ("restated" in kinds and not has_start)
        runs = [old for old in runs if old.dag is world.dag]
        if runs and rng.random() < 0.15 and not (old_runs_have_work or number < trouble_ends):
            rng.choice(runs).clear().succeeded()
        runs.append(run)

    run.succeeded()
    assert ours.recorded() == twin.recorded()
    assert ours.tables() == twin.tables()


@pytest.mark.parametrize("seed", SEEDS)
def test_with_default_settings_rows_and_intervals_equal_a_native_twin(
    seed, airflow, duck, clock, caplog
):
    play(seed, airflow, duck, clock, caplog)


@pytest.mark.parametrize("seed", SEEDS)
def test_together_with_a_loader_that_is_killed_at_random_gives_the_same(
    seed, airflow, duck, clock, caplog, monkeypatch, record_property
):
    killer, rng = Killer(monkeypatch), random.Random(f"kills {seed}")

    def choose_a_moment():
        killer.at = rng.randrange(60) if rng.random() < 0.5 else None

    execution = {"mode": "together", "concurrency": rng.choice([1, 3])}
    play(seed, airflow, duck, clock, caplog, choose_a_moment, execution=execution)
    record_property("kills", killer.kills)


@pytest.mark.parametrize(
    "settings",
    [
        {"interval_window": "sqlmesh", "no_auto_upstream": True},
        {"mark_skipped": True, "schedule_interval": "30 */6 * * *"},
        {
            "sources": {
                "select": "raw.ingested",
                "column": "ts",
                "lag_minutes": 60,
                "timeout_minutes": 0,
            }
        },
    ],
    ids=["sqlmesh_window", "skips", "late_source"],
)
@pytest.mark.parametrize("seed", SEEDS[::4])
def test_other_ways_to_run_give_the_same(seed, settings, airflow, duck, clock, caplog):
    play(seed + 10_000, airflow, duck, clock, caplog, **settings)


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_clear_that_restates_ends_as_a_twin_that_restates(
    seed, airflow, duck, clock, caplog, record_property
):
    rng = random.Random(f"clears {seed}")
    execution = {"mode": rng.choice(["per_model", "together"])}
    world = World(rng, airflow, duck, clock, True, {"on_clear": "restate", "execution": execution})
    ours, twin, runs, restated = world.ours, world.twin, [], 0
    for project in (ours, twin):
        world.ingest(project)
        project.plan()

    for number in range(4):
        world.pass_time(rng.choice([1, 24, 24, 100]))
        runs.append(airflow.tick(world.dag, world.now).succeeded())
        world.ingest(twin)
        run_natively(twin, caplog, has_start=True)
        if number in (0, 3):
            continue
        for project in (ours, twin):
            project.sql("UPDATE raw.version SET v = v + 1")
        run, model = rng.choice(runs), rng.choice(world.models)
        task = model.name.replace(".", "_")
        if model.kind not in ("embedded", "partial") and run.clear(run.id(task)).state == "failed":
            assert world.widens(model), run.error(task)
            runs.remove(run)
        elif reloads := re.search(
            r"Reloading (.{16}) → (.{16})(.*)", "\n".join(run.logs.pop(run.id(task), ""))
        ):
            # One that SQLMesh would widen may be downstream, if it does not have that time yet.
            following = [m for m in world.models if m is model or m.name in reloads[3]]
            assert not [m for m in following if m.kind in WIDENED]
            start, end = moment(reloads[1]), moment(reloads[2])
            start -= timedelta(
                hours=2 * (1 if model.cron == HOURLY else 24) * (model.kind == "lookback")
            )
            assert end <= world.now
            twin.plan(restate_models=[model.name], start=start, end=end)
            restated += 1

    assert ours.recorded() == twin.recorded()
    assert ours.tables() == twin.tables()
    record_property("restated", restated)
