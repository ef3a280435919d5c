"""`make cluster-test`: after each fault, the rows are a native twin's, and no task has lied."""

import time

import pytest

from tests.support.cluster import running
from tests.support.projects import BY_TIME, reads
from tests.support.servers import PASSWORD, wait_until

pytestmark = pytest.mark.cluster


EXECUTIONS = {"per_model": {}, "together": {"mode": "together", "deferrable": True}}


@pytest.fixture(scope="module", params=EXECUTIONS)
def cluster(request, tmp_path_factory):
    with running(tmp_path_factory.mktemp("cluster") / "work", EXECUTIONS[request.param]) as cluster:
        yield cluster


def watch(cluster, runs, until):
    """Waits, and meanwhile counts a model's rows the moment that its task is seen green."""
    seen = set()

    def look():
        done = until()
        for run in runs:
            for name, (state, _) in cluster.tasks(run).items():
                if state == "success" and name.startswith("m.") and (run, name) not in seen:
                    seen.add((run, name))
                    assert cluster.source.count(name) >= int(run), f"{name} is green too early"
        return done

    wait_until(look, 420, 0.3)
    return seen


def reach_the_gate(cluster):
    run = cluster.trigger_next_day()
    watch(cluster, [run], cluster.waiting_at_gate)
    return run


def assert_ends_as_the_twin(cluster, *runs):
    seen = watch(cluster, runs, lambda: all(map(cluster.state, runs)))
    assert {cluster.state(run) for run in runs} == {"success"}
    assert len(seen) == 50 * len(runs)
    ours, twins = cluster.source.tables(), cluster.twin.tables()
    assert ours.keys() == twins.keys()
    assert {n: (len(ours[n]), len(twins[n])) for n in ours if ours[n] != twins[n]} == {}
    assert cluster.source.count("m.l1_0") == int(runs[-1])


def test_a_worker_is_killed_in_mid_model(cluster):
    with cluster.gate_closed():
        run = reach_the_gate(cluster)
        cluster.services.restart(cluster.kill_the_worker_at_the_gate())

    assert_ends_as_the_twin(cluster, run)
    # Together, it was the loader that died, and that costs no model a try.
    assert cluster.tasks(run)["m.l1_0"] == ("success", 1 if cluster.is_together else 2)


def test_the_process_that_loads_is_killed(cluster):
    with cluster.gate_closed():
        run = reach_the_gate(cluster)
        cluster.kill_the_process_at_the_gate()

    assert_ends_as_the_twin(cluster, run)
    assert cluster.tasks(run)["m.l1_0"] == ("success", 1 if cluster.is_together else 2)
    assert not cluster.is_together or cluster.tasks(run)["sqlmesh_load"] == ("failed", 1)


def test_the_scheduler_is_restarted_and_a_triggerer_killed(cluster):
    with cluster.gate_closed():
        run = reach_the_gate(cluster)
        cluster.services.restart("scheduler")
        if cluster.is_together:
            watch(cluster, [run], lambda: cluster.tasks(run)["m.l1_0"][0] == "deferred")
            cluster.kill("triggerer")

    assert_ends_as_the_twin(cluster, run)
    assert not cluster.is_together or "took this model up" in cluster.log(run, "m.l1_0")


def test_the_warehouse_is_down_for_30_seconds(cluster):
    with cluster.gate_closed():
        run = reach_the_gate(cluster)
        cluster.warehouse.stop()
        time.sleep(30)
        assert cluster.tasks(run)["m.l1_0"][0] != "success"
        cluster.warehouse.start()

    assert_ends_as_the_twin(cluster, run)
    assert cluster.tasks(run)["m.l1_0"][1] > 1


def test_a_breaking_change_is_deployed_during_a_run(cluster):
    properties, query = reads("m.l1_4", kind=BY_TIME)
    with cluster.gate_closed():
        run = reach_the_gate(cluster)
        for project in (cluster.source, cluster.twin):
            project.model("m.l2_4", properties, query.replace("AS ts", "AS ts, 2 AS version"))
        cluster.push()
        cluster.command("airflow", "dags", "trigger", "deploy", "-r", "change")
        plan_is_at_work = "sqlmesh__m' AND table_name LIKE 'm__l2_4__%' AND column_name = 'version"
        columns = f"information_schema.columns WHERE table_schema = '{plan_is_at_work}'"
        watch(cluster, [run], lambda: cluster.source.count(columns))
    cluster.twin.plan()
    watch(cluster, [run], lambda: cluster.state("change") and cluster.state(run))

    assert cluster.results("change")["sqlmesh_plan_apply"]["status"] == "applied"
    assert_ends_as_the_twin(cluster, run)
    assert cluster.source.sql("SELECT DISTINCT version FROM m.l2_4") == [(2,)]


def test_two_runs_overlap(cluster):
    with cluster.gate_closed():
        first, second = reach_the_gate(cluster), cluster.trigger_next_day()
        waiter = "sqlmesh_load" if cluster.is_together else "m.l1_0"
        watch(cluster, [first, second], lambda: "Waiting for m.l1_0" in cluster.log(second, waiter))

    assert_ends_as_the_twin(cluster, first, second)


def test_a_broken_model_file_is_pushed(cluster):
    cluster.source.write("models/m.l3_3.sql", "MODEL (name m.l3_3); SELECT (")
    cluster.push(compiled=False)
    cluster.command("airflow", "dags", "trigger", "deploy", "-r", "broken")

    assert_ends_as_the_twin(cluster, cluster.trigger_next_day())
    assert wait_until(lambda: cluster.state("broken")) == "failed"
    [log] = cluster.folder.glob("airflow/logs/dag_id=deploy/run_id=broken/*/*.log")
    assert "m.l3_3.sql" in log.read_text()
    logs = cluster.folder.glob("airflow/logs/dag_id=*/**/*.log")
    assert not [log for log in logs if PASSWORD in log.read_text()]
