"""With `loaded_at`, a run reloads exactly the intervals that have got rows since their load."""

import re

import pytest

from tests.support.ingests import Shop, said
from tests.support.projects import carries

MODELS = {"m.a": carries("raw.feed"), "m.b": carries("m.a")}
WATCH = {"select": "raw.feed", "column": "ts", "loaded_at": "AT", "lag_minutes": 60}


class Late(Shop):
    def __init__(self, airflow, project, clock, skew=0, types="TIMESTAMP", watch=None, **settings):
        """`skew` is how many hours the warehouse's clock is ahead."""
        super().__init__(
            airflow, project, clock, False, sources={**WATCH, **(watch or {})}, **settings
        )
        self.skew = skew
        project.sql(f'ALTER TABLE raw.feed ADD COLUMN "at" {types}')

    def arrive(self, day, at):
        stamp = f"TIMESTAMP '2026-03-{at}' + INTERVAL '{self.skew} hour'"
        self.project.sql(
            f"INSERT INTO raw.feed SELECT ts, 1, {stamp} FROM GENERATE_SERIES(TIMESTAMP "
            f"'2026-03-{day:02}', TIMESTAMP '2026-03-{day:02} 23:00', INTERVAL '1 hour') AS g(ts)"
        )

    def day(self, day):
        self.arrive(day, f"{day + 1:02} 00:05")
        return self.run(day).succeeded()


def reloaded(run):
    return sorted({*re.findall(r"Reloading (.*) of (m\.\w+),", said(run))})


@pytest.mark.parametrize(
    ("engine", "skew", "types"),
    [
        ("duck", 0, "TIMESTAMP"),
        pytest.param("duck", -50, "TEXT", marks=pytest.mark.slow),
        pytest.param("pg", 9, "TIMESTAMPTZ", marks=pytest.mark.slow),
    ],
)
def test_only_the_days_that_got_rows_are_reloaded(engine, skew, types, request, airflow, clock):
    shop = Late(airflow, request.getfixturevalue(engine)(MODELS), clock, skew, types)
    shop.day(1)
    assert [reloaded(shop.day(day)) for day in (2, 3)] == [[], []]

    shop.arrive(1, "04 12:00")
    # This row commits long after its timestamp, which is older than the last search.
    shop.arrive(3, "03 20:00")
    run = shop.day(4)

    days = "2026-03-01 00:00 → 2026-03-02 00:00, 2026-03-03 00:00 → 2026-03-04 00:00"
    assert reloaded(run) == [(days, "m.a"), (days, "m.b")]
    assert ".raw.feed has got late rows." in run.log("m_a")
    assert shop.days("m.b") == {1: 2, 2: 1, 3: 2, 4: 1}
    assert not reloaded(shop.day(5))


@pytest.mark.slow
def test_the_first_search_finds_what_came_since_the_last_load_and_spares_history(
    airflow, duck, clock, mode
):
    shop = Late(
        airflow, duck(MODELS), clock, auto_replan_on_change=False, mark_skipped=True, **mode
    )
    for day in range(1, 6):
        shop.arrive(day, f"{day + 1:02} 00:05")
    shop.after(5)
    shop.project.plan()
    shop.arrive(2, "06 00:11")
    shop.project.sql("INSERT INTO raw.feed VALUES ('2026-03-05 23:00', 0, '2099-01-01')")

    run = airflow.trigger(shop.dag).succeeded()

    assert "2026-03-01 00:00 →" not in said(run)
    assert shop.days("m.b") == {1: 1, 2: 2, 3: 1, 4: 1, 5: 1}
    shop.arrive(1, "06 00:12")
    assert len(reloaded(airflow.trigger(shop.dag).succeeded())) == 2
    assert shop.days("m.b")[1] == 2, "a timestamp in the future hides nothing"


@pytest.mark.slow
def test_the_search_is_bounded_and_reaches_the_readers_in_other_dags(airflow, duck, clock):
    models = {**MODELS, "m.other": carries("raw.feed")}
    shop = Late(airflow, duck(models), clock, watch={"late_days": 2}, select="m.a+")
    other = shop.project.dag(dag_id="other", select="m.other", auto_replan_on_change=False)
    for day in (1, 2, 3):
        shop.day(day)
    shop.run(3, dag=other).succeeded()
    for day in (1, 3):
        shop.arrive(day, "04 12:00")

    shop.day(4)
    shop.run(4, dag=other).succeeded()

    assert shop.days("m.b") == shop.days("m.other") == {1: 1, 2: 1, 3: 2, 4: 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "words"),
    [("att", 'no column "att".*Did you mean'), ("v", "must be a date or a time")],
)
def test_a_wrong_column_is_named(airflow, duck, clock, column, words):
    shop = Late(airflow, duck(MODELS), clock, watch={"loaded_at": column})
    shop.arrive(1, "02 00:05")
    assert re.search(words, shop.run(1).error("raw_feed"))


@pytest.mark.slow
def test_a_late_row_does_not_replace_a_day_that_the_source_has_purged(airflow, duck, clock):
    shop = Late(
        airflow,
        duck({"m.view": carries("raw.feed", kind="kind VIEW"), "m.a": carries("m.view")}),
        clock,
    )
    shop.day(1)
    shop.day(2)
    shop.project.sql("DELETE FROM raw.feed WHERE DAY(ts) = 1")
    shop.project.sql("INSERT INTO raw.feed VALUES ('2026-03-01 05:00', 1, '2026-03-03 12:00')")

    shop.day(3)

    assert (shop.days("m.a"), shop.warned()) == ({1: 1, 2: 1, 3: 1}, [("stale_input", "m.a")])
