from datetime import timedelta
from types import SimpleNamespace

import pendulum
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlmesh_dag_generator.blueprint.schedule import complaint, covers, recommended
from sqlmesh_dag_generator.common import times
from sqlmesh_dag_generator.common.ticks import Ticks
from sqlmesh_dag_generator.project.workspace import project_of
from sqlmesh_dag_generator.protocol.requests import Window
from tests.support.graphs import model
from tests.support.projects import moment, ticks

HOURLY, DAILY = model("h", cron="0 * * * *", unit="hour"), model("d")
LOS_ANGELES, KOLKATA = (
    model(zone[-4:], cron_tz=zone) for zone in ("America/Los_Angeles", "Asia/Kolkata")
)


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ([DAILY], "@daily"),
        ([DAILY, HOURLY, LOS_ANGELES], "@hourly"),
        ([model("f", cron="*/5 * * * *", unit="five_minute"), HOURLY, KOLKATA], "*/5 * * * *"),
        ([model("o", cron="30 6 * * *")], "30 6 * * *"),
        ([model("w", cron="@weekly")], "@weekly"),
        ([model("w", cron="@weekly"), model("m", cron="@monthly", unit="month")], "@daily"),
        ([DAILY, model("s", kind="SEED", cron="@hourly", unit="hour")], "@daily"),
        ([HOURLY, model("o", cron="30 6 * * *")], "0 * * * * | 30 6 * * *"),
        ([DAILY, KOLKATA], "0 0 * * * (Asia/Kolkata) | 0 0 * * *"),
    ],
)
def test_recommends(models, expected):
    assert str(recommended(models)) == expected


CRONS = st.tuples(
    st.builds(
        "{} {} {} * {}".format,
        st.sampled_from(["0", "30", "*/15", "0,30"]),
        st.sampled_from(["*", "0", "6", "*/6"]),
        st.sampled_from(["*", "*", "1"]),
        st.sampled_from(["*", "*", "1-5"]),
    ),
    st.sampled_from(["UTC", "UTC", "Asia/Kolkata", "America/Los_Angeles", "Asia/Kathmandu"]),
)


@given(st.lists(CRONS, min_size=1, max_size=3), st.integers(0, 365))
def test_the_recommended_schedule_fires_whenever_any_model_comes_due(crons, day):
    schedule = recommended(
        model(f"m{n}", cron=c, cron_tz=zone, unit="quarter_hour")
        for n, (c, zone) in enumerate(crons)
    )
    fires = schedule if isinstance(schedule, Ticks) else Ticks(((schedule, "UTC"),))
    for cron in crons:
        due = moment("2026-01-01") + timedelta(days=day)
        for _ in range(6):
            due = Ticks((cron,)).after(due)
            assert fires.latest(due) == due


def test_warns_of_a_schedule_that_makes_models_late():
    assert "more often: m.h." in complaint(("@daily", "UTC"), [HOURLY, DAILY])
    assert "more often: m.h." in complaint(timedelta(hours=2), [HOURLY, DAILY])
    assert "in Europe/Berlin time" in complaint(("@daily", "Europe/Berlin"), [DAILY])
    assert complaint(("0 3 * * *", "UTC"), [DAILY]) is None
    assert covers(("0 * * * *", "Europe/Berlin"), ("0 0 * * *", "UTC"))


SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 9)).map(lambda p: (p[0], sum(p))))


@given(SPANS, SPANS)
def test_span_arithmetic_agrees_with_sets(spans, others):
    def points(found):
        return {point for start, end in found for point in range(start, end)}

    assert points(times.merge(spans)) == points(spans)
    assert points(times.subtract(spans, others)) == points(spans) - points(others)
    assert times.read_spans(times.iso_spans(spans)) == times.merge(spans)
    for span in spans:
        assert times.overlaps(span, others) == bool(points([span]) & points(others))
        assert times.covered(span, times.merge(others)) == (points([span]) <= points(others))


YEAR = {
    "m.offset": ("30 6 * * *", "UTC"),
    "m.weekly": ("@weekly", "UTC"),
    "m.monthly": ("@monthly", "UTC"),
    "m.kolkata": ("@daily", "Asia/Kolkata"),
    "m.los_angeles": ("@daily", "America/Los_Angeles"),
    "m.skipped_hour": ("30 2 * * *", "America/Los_Angeles"),
    "m.doubled_hour": ("30 1 * * *", "America/Los_Angeles"),
}


def wall_clock_ticks(cron, zone):
    """The cron's moments in 2026, worked out from the calendar and not from a cron library."""
    minute, hour = (0, 0) if cron[0] == "@" else map(int, cron.split()[:2])
    for offset in range(368):
        day = pendulum.date(2026, 1, 1).add(days=offset)
        if {"@weekly": day.isoweekday() == 7, "@monthly": day.day == 1}.get(cron, True):
            yield pendulum.datetime(day.year, day.month, day.day, hour, minute, tz=zone).timestamp()


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["recommended", "0 */12 * * *"])
def test_over_a_year_each_model_is_loaded_on_the_first_tick_after_it_is_due(schedule, duck, clock):
    """The real timetable and the engine's own decisions, with the SQL left out to be quick."""
    from airflow.timetables.base import TimeRestriction
    from airflow.timetables.interval import CronDataIntervalTimetable

    from sqlmesh_dag_generator.engine.intervals.deployment import Deployment
    from sqlmesh_dag_generator.engine.intervals.planner import LoadPlanner
    from sqlmesh_dag_generator.engine.perform import opened

    begin = pendulum.datetime(2026, 1, 1, 23)
    clock(begin)
    models = {
        name: ticks(f"cron '{c}', cron_tz '{z}', start '2025-11-01'")
        for name, (c, z) in YEAR.items()
    }
    generator = duck(models).plan().generator()
    timetable = generator.get_recommended_schedule()
    if schedule != "recommended":
        timetable = CronDataIntervalTimetable(schedule, pendulum.tz.UTC)
    with opened(project_of(generator.config)) as session:
        deployment = Deployment(session)
        snapshots = list(deployment.values())

    loaded, all_ticks = {name: [] for name in YEAR}, []
    run = SimpleNamespace(data_interval=timetable.infer_manual_data_interval(run_after=begin))
    while run := timetable.next_dagrun_info(
        last_automated_data_interval=run.data_interval,
        restriction=TimeRestriction(None, pendulum.datetime(2027, 1, 1), catchup=True),
    ):
        start, end = map(times.to_millis, run.data_interval)
        all_ticks.append(end / 1000)
        planner = LoadPlanner(session, deployment, Window(end, start))
        for snapshot in snapshots:
            if wanted := planner.wanted(snapshot):
                loaded[snapshot.node.name].append(end / 1000)
                snapshot.intervals = times.merge([*snapshot.intervals, *wanted])

    for name, cron in YEAR.items():
        dues = [due for due in wall_clock_ticks(*cron) if begin.timestamp() < due <= all_ticks[-1]]
        expected = [next(tick for tick in all_ticks if tick >= due) for due in dues]
        assert len(loaded[name]) == len(expected), name
        # A time that the clocks skip or repeat has two readings, an hour apart at most.
        off = [abs(at - due) for at, tick, due in zip(loaded[name], expected, dues) if at != tick]
        assert len(off) <= name.endswith("_hour"), name
        assert all(seconds <= 3600 for seconds in off)
    assert all(len(snapshot.intervals) == 1 for snapshot in snapshots)
