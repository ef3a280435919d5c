"""Partitions: the events that a model emits, and the time that an event from outside stands for."""

from datetime import datetime, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlmesh_dag_generator import ConfigError
from sqlmesh_dag_generator import airflow_compat as compat
from sqlmesh_dag_generator.airflow.run import assets
from sqlmesh_dag_generator.airflow.run.asset_events import read_intervals, read_partition_key
from sqlmesh_dag_generator.common import times
from tests.support.ingests import Shop
from tests.support.projects import carries
from tests.support.reviews import ON_REQUEST

MODELS = {"m.a": carries("raw.feed"), "m.full": carries("m.a", kind="kind FULL")}
URI = "sqlmesh://models/m.a"


def test_each_loaded_interval_is_an_event_also_after_a_reload(
    airflow, duck, clock, mode, monkeypatch
):
    if not compat.supports_partitions():
        with pytest.raises(ConfigError, match=r"needs Airflow 3\.3"):
            duck(MODELS).dag(emit_partitions=True)
        return
    monkeypatch.setattr(assets, "MOST_PARTITIONS", 2)
    shop = Shop(airflow, duck(MODELS), clock, emit_partitions=True, emit_datasets=True, **mode)

    first = shop.run(3).succeeded()

    assert first.partitions() == {
        URI: [None],
        f"{URI}/partitions": ["2026-03-02T00:00:00", "2026-03-03T00:00:00"],
        "sqlmesh://models/m.full": [None],
    }
    assert "none for 2026-03-01 00:00 → 2026-03-02 00:00" in first.log("m_a")
    assert shop.run(1).succeeded().partitions()[f"{URI}/partitions"] == ["2026-03-01T00:00:00"]


def test_events_name_the_runs_partition(airflow, duck):
    from airflow.utils.session import create_session

    events, key = [], "2026-03-02" if compat.supports_partitions() else None
    observer = {"sinks": {"type": "python", "callable": events.append}}
    with compat.DAG("check", **ON_REQUEST) as dag:
        duck(MODELS).generator(observer=observer).create_lint_task(dag)
    run = airflow.trigger(dag)
    with create_session() as session:
        run._row(session).partition_key = key

    run.clear()

    assert events[0]["external_context"]["integration"]["partition_key"] is None
    assert events[-1]["external_context"]["integration"]["partition_key"] == key


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("2026-03-02T00:00:00", "2026-03-02 00:00 → 2026-03-03 00:00"),
        ("2026-03-02", "2026-03-02 00:00 → 2026-03-03 00:00"),
        ("2026-03-02T05", "2026-03-02 05:00 → 2026-03-02 06:00"),
        ("2026-03-02T00:00:00+02:00", "2026-03-01 22:00 → 2026-03-02 22:00"),
        ("2026-12", "2026-12-01 00:00 → 2027-01-01 00:00"),
        ("europe", None),
        ("20260302", None),
        ("2026-13", None),
    ],
)
def test_a_partition_key_stands_for_the_time_that_it_begins(key, expected):
    window = read_partition_key(key)
    assert (window and times.describe([(window.start, window.end)])) == expected


_MOMENTS = st.datetimes(datetime(1971, 1, 1), datetime(2999, 1, 1), timezones=st.just(timezone.utc))


@given(st.lists(st.sets(_MOMENTS.map(times.to_millis), min_size=2, max_size=2).map(sorted)))
def test_the_intervals_that_we_emit_are_read_back(spans):
    spans = times.merge(map(tuple, spans))
    assert [(w.start, w.end) for w in read_intervals(times.iso_spans(spans))] == spans


@given(st.recursive(st.none() | st.integers() | st.text() | st.dates().map(str), st.lists))
def test_any_other_extra_gives_windows_that_make_sense_or_none(value):
    assert all(window.start < window.end for window in read_intervals(value))
