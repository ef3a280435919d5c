"""With no faults, a random project ends as a twin that only SQLMesh drives, intervals and all."""

import random
import re
from datetime import timedelta

import pytest

from tests.engine.test_oracle import SEEDS
from tests.support.oracle import HOURLY, WIDENED, World
from tests.support.projects import moment

pytestmark = pytest.mark.slow


def twins(rng, airflow, duck, clock, **settings):
    execution = {"mode": rng.choice(["per_model", "together"])}
    world = World(rng, airflow, duck, clock, {"execution": execution, **settings}, any_parent=False)
    world.ingest(world.project)
    with world.closed():
        twin = world.project.twin()
    world.project.plan()
    return world, twin.plan()


def run_both(world, twin, hours):
    """Goes on to the DAG's next tick after that time."""
    world.pass_time(hours)
    timetable = world.airflow.register(world.dags[0]).timetable
    while world.last_tick(timetable) < world.now:
        world.pass_time(0.5)
    run = world.tick(world.dags[0]).succeeded()
    world.ingest(twin)
    twin.run()
    return run


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_scheduled_runs_end_as_sqlmesh_run(seed, airflow, duck, clock):
    rng = random.Random(f"twin {seed}")
    world, twin = twins(rng, airflow, duck, clock)

    for _ in range(3):
        # So that the rows show in which run they were loaded.
        for project in (world.project, twin):
            project.sql("UPDATE raw.version SET v = v + 1")
        run_both(world, twin, rng.choice([1, 5, 24, 100]))

    assert world.project.recorded() == twin.recorded()
    assert world.project.tables() == twin.tables()


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_a_clear_that_restates_ends_as_a_twin_that_restates(seed, airflow, duck, clock):
    rng = random.Random(f"clears {seed}")
    (world, twin), runs = twins(rng, airflow, duck, clock, on_clear="restate"), []

    for number in range(4):
        runs.append(run_both(world, twin, rng.choice([1, 24, 24, 100])))
        if number in (0, 3):
            continue
        for project in (world.project, twin):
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
            lookback = {"lookback": 2, "batched": 1}.get(model.kind, 0)
            start -= timedelta(hours=lookback * (1 if model.cron == HOURLY else 24))
            assert end <= world.now
            twin.plan(restate_models=[model.name], start=start, end=end)

    assert world.project.recorded() == twin.recorded()
    assert world.project.tables() == twin.tables()
