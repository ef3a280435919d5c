"""The interval policy, from tables. No database is involved, and a time is a number of days."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sqlmesh_dag_generator.common.times import DAY, overlaps
from sqlmesh_dag_generator.engine.intervals import policy
from sqlmesh_dag_generator.engine.intervals.policy import GapAction, Order, Upstream
from sqlmesh_dag_generator.protocol.requests import Bound


def days(text):
    """ "13" is the first day and the third."""
    return [(int(day), int(day) + 1) for day in text]


@pytest.mark.parametrize(
    ("length", "period", "bound", "expected"),
    [
        (31, 1, Bound(), True),
        (32, 1, Bound(), False),
        (42, 7, Bound(), True),
        (43, 7, Bound(), False),
        (40, 1, Bound(tick=40 * DAY), True),
        (6, 1, Bound(6), True),
        (7, 1, Bound(6), False),
        (7, 7, Bound(6), True),
        (14, 7, Bound(6), False),
        (400, 1, None, True),
    ],
)
def test_the_recovery_bound(length, period, bound, expected):
    def fits_periods(periods):
        return length <= periods * period

    assert policy.is_within_bound((0, length * DAY), length, bound, fits_periods) is expected


@pytest.mark.parametrize(
    ("bound", "left_by_deploy", "within_bound", "was_tried", "expected"),
    [
        (None, True, True, None, GapAction.LEAVE),
        (Bound(), True, False, None, GapAction.CATCH_UP),
        (Bound(recovers=False), True, True, None, GapAction.CATCH_UP),
        (Bound(), False, True, None, GapAction.RECOVER),
        (Bound(), False, False, True, GapAction.RETRY),
        (Bound(), False, False, False, GapAction.LEAVE),
        (Bound(recovers=False), False, True, True, GapAction.RETRY),
        (Bound(recovers=False), False, True, False, GapAction.LEAVE),
    ],
)
def test_what_becomes_of_a_gap(bound, left_by_deploy, within_bound, was_tried, expected):
    """Where `was_tried` is None, the warehouse must not be asked."""
    ask = None if was_tried is None else lambda: was_tried
    assert policy.gap_action(bound, left_by_deploy, within_bound, ask) is expected


@pytest.mark.parametrize(
    ("missing", "recorded", "left", "needed", "lookback", "expected"),
    [
        ("1235", "4", "", "", 0, "1235"),
        ("1235", "4", "123", "", 0, "5"),
        ("1235", "4", "123", "2", 0, "25"),
        ("12567", "1367", "2", "", 0, "5"),
        # A gap that is left brings no lookback, and one that is filled does.
        ("1245", "134", "2", "", 1, "45"),
        ("1245", "134", "2", "2", 1, "1245"),
    ],
)
def test_which_missing_intervals_are_wanted(missing, recorded, left, needed, lookback, expected):
    given = (days(each) for each in (missing, recorded, left, needed))
    assert policy.without_left_gaps(*given, lambda start: start - lookback) == days(expected)


@pytest.mark.parametrize(
    ("order", "parent", "must_reach", "ready", "held", "can_wait"),
    [
        (Order.INDEPENDENT, {}, "", "123", "", False),
        (Order.INDEPENDENT, {"lacking": "2"}, "", "13", "2", True),
        (Order.INDEPENDENT, {"lacking": "7"}, "", "123", "", False),
        (Order.INDEPENDENT, {"lacking": "2", "abandoned": "2"}, "", "13", "2", False),
        (Order.INDEPENDENT, {"rejected": "7"}, "", "", "123", True),
        (Order.SEQUENTIAL, {"lacking": "2"}, "", "1", "23", True),
        (Order.SEQUENTIAL, {"lacking": "2", "abandoned": "2"}, "", "1", "23", True),
        (Order.REBUILT, {"lacking": "2"}, "", "1", "23", True),
        (Order.REBUILT, {"lacking": "2", "abandoned": "2"}, "", "13", "2", False),
        # A table that is rebuilt never goes back in time.
        (Order.REBUILT, {}, "8", "1238", "", False),
        (Order.REBUILT, {"stale": "8"}, "8", "", "123", True),
        # Nor does one that is loaded again from its start.
        (Order.SEQUENTIAL, {}, "3", "123", "", False),
        (Order.SEQUENTIAL, {"lacking": "3"}, "3", "", "123", True),
        # A query may look back at time that its parent is about to load again.
        (Order.INDEPENDENT, {"stale": "2"}, "", "1", "23", True),
        (Order.INDEPENDENT, {"stale": "4"}, "", "123", "", False),
        (Order.INDEPENDENT, {"stale": "0", "abandoned": "0"}, "", "123", "", False),
    ],
)
def test_what_a_parent_holds_back(order, parent, must_reach, ready, held, can_wait):
    upstream = Upstream("p", **{key: days(value) for key, value in parent.items()})
    split = policy.split_by_upstream(days("123"), [upstream], order, *days(must_reach))
    assert (split.ready, split.held, split.can_wait) == (days(ready), days(held), can_wait)


some_days = st.sets(st.sampled_from("123456789")).map(lambda found: days(sorted(found)))


@given(some_days, st.lists(some_days, max_size=3), st.sampled_from(Order))
def test_no_interval_is_lost_and_none_is_ready_that_a_parent_lacks(wanted, parents, order):
    upstreams = [Upstream(str(number), lacking) for number, lacking in enumerate(parents)]
    split = policy.split_by_upstream(wanted, upstreams, order)

    assert sorted(split.ready + split.held) == wanted
    assert not any(overlaps(day, lacking) for day in split.ready for lacking in parents)
    assert order is Order.INDEPENDENT or split.ready + split.held == wanted
