"""The observer contract, line by line, on real SQLMesh."""

import contextvars
import logging
import subprocess
import sys
import threading

import pytest
from sqlmesh.core.console import NoopConsole, get_console, set_console

from sqlmesh_dag_generator import observer_scope
from tests.support.projects import reads, ticks
from tests.support.workers import load, perform

BATCHED = "kind INCREMENTAL_BY_TIME_RANGE (time_column ts, batch_size 1)"
MODELS = {"m.a": ticks("audits not_null(columns := ts)", BATCHED), "m.b": reads("m.a")}


class Calls(list):
    """An observer that keeps each call's phase, facts object, facts, error and thread."""

    def __call__(self, phase, facts, error):
        self.append((phase, facts, dict(facts), error, threading.get_ident()))

    def finished(self, kind):
        return [copy for phase, _, copy, _, _ in self if phase == "finish" and copy["kind"] == kind]


@pytest.fixture
def project(duck):
    return duck(MODELS).plan(execution_time="2026-03-02 00:10")


@pytest.fixture
def parallel(pg):
    return pg(MODELS).plan(execution_time="2026-03-02 00:10")


@pytest.fixture
def console():
    class Console(NoopConsole):
        asked = 0
        observer = None

        def get_execution_observer(self):
            self.asked += 1
            if isinstance(self.observer, Exception):
                raise self.observer
            return self.observer

    before = get_console()
    set_console(Console())
    yield get_console()
    set_console(before)


def test_every_kind_and_action_comes_with_its_facts(duck):
    project, calls = duck({**MODELS, "m.gone": ticks()}), Calls()
    when = {"execution_time": "2026-03-03 00:10"}
    with observer_scope(calls):
        project.plan(**when)
        project.model("m.b", *reads("m.a", "audits not_null(columns := ts)"))
        (project.path / "models/m.gone.sql").unlink()
        project.plan(**when)
        project.model(
            "m.a", MODELS["m.a"][0], MODELS["m.a"][1].replace(" FROM", ", 1::INT AS n FROM")
        )
        project.plan(forward_only=True, **when)

    seen = {(f["kind"], f["action"]): set(f) - {"kind", "action"} for _, _, f, _, _ in calls}
    batch = {"snapshot", "interval", "batch_index", "execution_time", "audit_only"}
    assert {key: facts for key, facts in seen.items() if key[0] != "stage"} == {
        ("model", "evaluate"): batch,
        ("model", "audit_only"): batch,
        ("physical", "create"): {"snapshot", "target"},
        ("physical", "materialize"): {"snapshot", "target", "creating"},
        ("physical", "schema_migration"): {"snapshot", "target", "existed"},
        ("virtual", "promote"): {"snapshot", "target", "source_table"},
        ("virtual", "demote"): {"snapshot", "target"},
        ("audit", "audit"): {"audit_name", "audit_result"},
        ("query", "execute"): {"engine"},
    }
    assert seen["stage", "BackfillStage"] == {"native_plan_id"}
    assert [f["batch_index"] for f in calls.finished("model") if f["audit_only"]] == [0]


def test_1_finish_follows_start_on_the_same_thread_with_the_works_own_error(parallel):
    [(table,)] = parallel.sql("SELECT tablename FROM pg_tables WHERE tablename LIKE 'm__a__%'")
    parallel.sql(f"ALTER TABLE sqlmesh__m.{table} ADD CHECK (ts < '2026-03-02')")
    calls = Calls()
    with observer_scope(calls), pytest.raises(AssertionError):
        parallel.run(end="2026-03-03")

    opened = {}
    for phase, facts, _, error, thread in calls:
        if phase == "start":
            assert error is None
            opened[id(facts)] = thread
        else:
            assert opened.pop(id(facts)) == thread
    assert not opened
    failed = [(f["kind"], error) for _, _, f, error, _ in calls if error and f["kind"] != "query"]
    errors = [error for _, _, f, error, _ in calls if error and f["kind"] == "query"]
    assert {kind for kind, _ in failed} == {"model", "physical"}
    assert all(any(error is own for own in errors) for _, error in failed)


def test_2_one_read_only_mapping_for_each_operation_whose_facts_may_grow(project):
    calls = Calls()
    with observer_scope(calls):
        project.run(end="2026-03-03")

    assert len({id(facts) for _, facts, *_ in calls}) == len(calls) / 2
    start, finish = [call for call in calls if call[2]["kind"] == "audit"][:2]
    assert start[1] is finish[1]
    assert ("audit_result" in start[2], finish[2]["audit_result"].count) == (False, 0)
    with pytest.raises(TypeError):
        start[1]["kind"] = "other"


def test_3_an_observers_exception_changes_nothing(project):
    with observer_scope(lambda *_: 1 / 0):
        project.run(end="2026-03-03")
    assert project.count("m.b") == 72


def test_3_a_base_exception_from_start_stops_the_work_and_reaches_the_caller(parallel):
    calls = Calls()

    def interrupting(phase, facts, error):
        calls(phase, facts, error)
        if phase == "start" and facts["kind"] == "model" and facts["batch_index"] == 1:
            raise KeyboardInterrupt

    with observer_scope(interrupting), pytest.raises(KeyboardInterrupt):
        parallel.run(end="2026-03-05")

    started = [f for phase, _, f, _, _ in calls if phase == "start" and f["kind"] == "model"]
    assert len(calls.finished("model")) == len(started) - 1
    assert parallel.count("m.a WHERE ts::DATE = '2026-03-03'") == 0
    assert parallel.count("m.b") == 24


def test_4_work_nests_and_a_callbacks_own_work_is_not_observed(project):
    from sqlmesh.core.config import DuckDBConnectionConfig

    stack, nestings, adapter = [], set(), DuckDBConnectionConfig().create_engine_adapter()

    def observer(phase, facts, error):
        adapter.execute("SELECT 1")
        stack.append(facts["kind"]) if phase == "start" else stack.pop()
        nestings.add(tuple(stack))

    with observer_scope(observer):
        project.run(end="2026-03-02")

    assert {("model", "physical", "query"), ("model", "audit", "query")} <= nestings
    assert all(nesting.count("query") <= 1 for nesting in nestings)


def test_5_scopes_nest_and_none_turns_observation_off(project, console):
    outer, inner, console.observer = Calls(), Calls(), Calls()
    with observer_scope(outer):
        with observer_scope(inner):
            project.run(end="2026-03-02")
        with observer_scope(None):
            project.run(end="2026-03-03")
        assert (len(outer), len(inner.finished("model"))) == (0, 2)
        project.run(end="2026-03-04")
    assert (len(outer.finished("model")), console.asked) == (2, 0)


def test_5_the_console_is_asked_once_per_plan_or_run_and_may_raise(duck, console):
    console.observer = Calls()
    project = duck(MODELS).plan(execution_time="2026-03-02 00:10")
    project.run(end="2026-03-02")
    assert (console.asked, len(console.observer.finished("model"))) == (2, 4)

    console.observer = RuntimeError()
    project.run(end="2026-03-03")
    assert (console.asked, project.count("m.b")) == (3, 72)


def test_5_a_users_observer_keeps_its_callbacks_inside_a_task(project, console, caplog):
    target = project.generator()._workspace.project_for_work()
    scoped, console.observer = Calls(), Calls()

    perform(target, load(project, "m.a", "2026-03-03"))
    with observer_scope(scoped):
        perform(target, load(project, "m.a", "2026-03-05"))
    with observer_scope(lambda *_: 1 / 0):
        perform(target, load(project, "m.a", "2026-03-06"))

    assert (len(console.observer.finished("model")), len(scoped.finished("model"))) == (1, 2)
    assert project.count("m.a") == 5 * 24
    assert sum("An observer raised ZeroDivisionError" in line for line in caplog.messages) == 1


@pytest.mark.parametrize("workers", ["project", "parallel"])
def test_6_each_worker_task_has_its_own_copy_of_the_callers_context(workers, request):
    variable, seen = contextvars.ContextVar("variable"), []

    def observer(phase, facts, error):
        if phase == "start" and facts["kind"] in ("model", "query"):
            seen.append((facts["kind"], variable.get("unset")))
            if facts["kind"] == "model":
                variable.set("a worker's")

    variable.set("the caller's")
    with observer_scope(observer):
        request.getfixturevalue(workers).run(end="2026-03-05")

    assert {value for kind, value in seen if kind == "model"} == {"the caller's"}
    assert {value for _, value in seen} == {"the caller's", "a worker's"}
    assert variable.get() == "the caller's"


def test_6_with_no_observer_contexts_are_not_copied():
    from sqlmesh.core.snapshot import evaluator

    variable = contextvars.ContextVar("variable")
    evaluator.concurrent_apply_to_values(["set in place"], variable.set, 1)
    assert variable.get() == "set in place"


def test_7_a_query_starts_before_its_sql_is_logged_and_ends_before_the_commit(parallel, caplog):
    caplog.set_level(logging.DEBUG, "sqlmesh.core.engine_adapter.base")
    seen = []

    def observer(phase, facts, error):
        logged = sum("INSERT INTO t" in message for message in caplog.messages)
        seen.append((phase, logged, parallel.count("t")))

    parallel.sql("CREATE TABLE t (n INT)")
    with parallel.native(load=False) as context, observer_scope(observer):
        context.engine_adapter.execute(["INSERT INTO t VALUES (1)", "INSERT INTO t VALUES (2)"])

    assert seen == [("start", 0, 0), ("finish", 1, 0), ("start", 1, 0), ("finish", 2, 0)]
    assert parallel.count("t") == 2


STAND_IN = """
import contextlib, importlib.machinery, sys, types
import sqlmesh.core.scheduler as scheduler
native = sys.modules[name] = types.ModuleType(name := "sqlmesh.core.execution_observation")
native.__spec__ = importlib.machinery.ModuleSpec(name, None)
scopes, evaluate = [], scheduler.Scheduler.evaluate
native.observer_scope = lambda observer: scopes.append(observer) or contextlib.nullcontext()
from sqlmesh_dag_generator import observer_scope
with observer_scope(print):
    assert scopes == [print] and scheduler.Scheduler.evaluate is evaluate
"""


def test_sqlmeshs_own_module_is_used_where_it_exists_and_nothing_is_wrapped():
    """No release has the module, so one with its documented name and function stands in."""
    done = subprocess.run([sys.executable, "-c", STAND_IN], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


LACKING = """
import sys
from sqlmesh.core.scheduler import Scheduler
evaluate = Scheduler.evaluate
Scheduler.evaluate = lambda *args, **kwargs: evaluate(*args, **kwargs)
from tests.support.workers import perform
from sqlmesh_dag_generator.protocol import requests as r
from sqlmesh_dag_generator.protocol.messages import Project
for end in 1772496000000, 1772582400000:
    request = r.Load(['"wh"."m"."a"'], r.Window(end), r.Policy())
    print(perform(Project((sys.argv[1],)), request)["status"])
"""


def test_a_method_that_the_bridge_cannot_find_gives_one_warning_and_the_true_outcome(project):
    done = subprocess.run(
        [sys.executable, "-c", LACKING, project.path], capture_output=True, text=True
    )
    assert done.stdout.split() == ["success", "success"]
    assert done.stderr.count("lacks Scheduler.evaluate") == 1
    assert project.count("m.a") == 72
