"""The ownership rules, from tables. No database and no DAG is involved."""

import pytest

from sqlmesh_dag_generator.airflow.run.ownership import (
    Asker,
    Kind,
    Settings,
    TaskFacts,
    ingests_above,
    may_load,
)

#: Model a reads the source s, b reads a, and u, which has no task, reads s too.
PARENTS = {"s": [], "a": ["s"], "b": ["a"], "u": ["s"], "free": [], "before": [], "o": ["before"]}
USUAL = Settings({"pool": "dwh", "params": {}})
KINDS = {
    **dict.fromkeys(["start", "me"], Kind.HELPER),
    **dict.fromkeys(["s", "o"], Kind.PLACEHOLDER),
    **dict.fromkeys(["a", "b", "free"], Kind.OWNER),
    "sensor": Kind.SENSOR,
}


def tasks_of(wiring, **settings):
    """`wiring` adds edges, such as "ingest>s", to a DAG of the three models and their helpers."""
    edges = [edge.split(">") for edge in f"start>me me>s s>a a>b me>free {wiring}".split()]
    return {
        key: TaskFacts(
            KINDS.get(key, Kind.USER),
            [above for above, below in edges if below == key],
            [key] * (key in PARENTS),
            settings.get(key, USUAL),
        )
        for edge in edges
        for key in edge
    }


def answers(tasks, asker=None, **states):
    """Only the models that are not granted: what each awaits, or why it is refused."""
    found = may_load(
        tasks, PARENTS, asker or Asker("me", USUAL), {k: {v} for k, v in states.items()}
    )
    return {
        name: each.refusal or " ".join(sorted(each.awaited))
        for name, each in found.items()
        if not each.granted and KINDS.get(name) is not Kind.PLACEHOLDER
    }


FAILED = "it comes after ingest, which did not succeed"
UNOWNED = "it reads what comes after a task of yours"


@pytest.mark.parametrize(
    ("wiring", "states", "expected"),
    [
        ("", {}, {}),
        ("ingest>s", {}, {"a": "ingest", "b": "ingest", "u": UNOWNED}),
        ("ingest>s", {"ingest": "running"}, {"a": "ingest", "b": "ingest", "u": UNOWNED}),
        ("ingest>s", {"ingest": "success"}, {}),
        ("ingest>s", {"ingest": "failed"}, {"a": FAILED, "b": FAILED, "u": UNOWNED}),
        ("ingest>s", {"ingest": "skipped"}, {"a": FAILED, "b": FAILED, "u": UNOWNED}),
        ("sensor>s", {}, {"a": "sensor", "b": "sensor", "u": UNOWNED}),
        ("ingest>b", {}, {"b": "ingest"}),
        ("ingest>b other>a", {}, {"a": "other", "b": "ingest other"}),
        ("a>check check>b", {"a": "success"}, {"b": "check"}),
        # Airflow has let these run, whatever became of the ingest.
        ("ingest>start", {"ingest": "failed"}, {}),
        ("ingest>a", {"ingest": "failed", "a": "success"}, {}),
        # A branch has chosen another way.
        (
            "branch>b",
            {"branch": "success", "b": "skipped"},
            {"b": "it comes after b, which did not succeed"},
        ),
        # The node of a parent outside the selection stands for all before that parent.
        ("ingest>o", {}, {"before": UNOWNED}),
        ("sensor>o", {}, {}),
    ],
)
def test_the_users_tasks(wiring, states, expected):
    assert answers(tasks_of(wiring), **states) == expected


@pytest.mark.parametrize(
    ("own", "state", "refusal"),
    [
        (Settings({"pool": "big"}), None, "pool"),
        (Settings({"pool": "big"}), "success", "pool"),
        (Settings({"pool": "dwh", "queue": "gpu"}), None, "queue"),
        (Settings({"pool": "dwh", "executor": "k8s"}), None, "executor"),
        (Settings({"pool": "dwh", "run_as_user": "etl"}), None, "run_as_user"),
        (Settings({"pool": "dwh", "params": {"region": "eu"}}), None, "params"),
        (Settings(USUAL.placement, "all_done"), None, "trigger_rule"),
        (Settings(USUAL.placement, condition="pre_execute"), None, "pre_execute"),
        (Settings(USUAL.placement, condition="depends_on_past"), "success", None),
        (Settings(USUAL.placement, timeout=5), None, None),
    ],
)
def test_the_owners_settings(own, state, refusal):
    expected = {"a": f"it has its own {refusal}"} if refusal else {}
    if refusal and not state:
        expected["b"] = "a"
    assert answers(tasks_of("", a=own), a=state) == expected


def test_a_permission_has_the_owners_timeout_and_the_models_that_come_first():
    tasks = tasks_of("free>b", a=Settings(USUAL.placement, timeout=5))
    found = may_load(tasks, PARENTS, Asker("me", USUAL), {})
    assert (found["a"].timeout, found["b"].timeout, found["b"].after) == (5, None, {"a", "free"})


LATER = "it comes after check, which runs after the loader"


@pytest.mark.parametrize(
    ("asker", "wiring", "states", "expected"),
    [
        (Asker("me"), "", {}, {}),
        (
            Asker(None),
            "ingest>start",
            {},
            {**dict.fromkeys(["a", "b", "free"], "ingest"), "u": UNOWNED},
        ),
        (Asker("me", USUAL, idle=["a"]), "", {}, {"a": "it has its own pool"}),
        (Asker("me", USUAL, idle=["a"]), "", {"a": "skipped"}, {"a": "it has its own pool"}),
        (Asker("me", released=["free"]), "free>b", {}, {"b": "free"}),
        (Asker("me", released=["free"]), "free>b", {"free": "success"}, {}),
        (Asker("me", followers=["check"]), "check>b", {}, {"b": LATER}),
    ],
    ids=["plan", "other_dag", "idle", "skipped", "released", "released_and_done", "follower"],
)
def test_who_asks(asker, wiring, states, expected):
    assert answers(tasks_of(wiring, a=Settings({"pool": "big"})), asker, **states) == expected


def test_only_ingests_below_the_start_give_models_a_time_of_their_own():
    tasks = tasks_of("first>start ingest>s a>check check>b late>b free>ingest")
    found = ingests_above(tasks, "start", {"s", "a"})
    assert (found["free"], found["a"], found["b"]) == ([], ["ingest"], ["ingest", "late"])
