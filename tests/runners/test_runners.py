"""A task does and says the same on a thread, through a subprocess and through a pod."""

import json
import os
import re
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from sqlmesh_dag_generator import (
    SQLMeshDAGGenerator,
    SQLMeshModelOperator,
    build_dag_groups,
    observer_scope,
)
from sqlmesh_dag_generator.airflow_compat import DAG
from sqlmesh_dag_generator.cli import main
from tests.engine.test_concurrency import DEPLOYED, SLOW, locks, sleepers
from tests.support.projects import (
    BY_TIME,
    HOURS,
    ROOT,
    Project,
    carries,
    feed,
    moment,
    reads,
    ticks,
)
from tests.support.servers import PASSWORD, wait_until
from tests.test_examples import guide

POD = pytest.param("pod", marks=[pytest.mark.system, pytest.mark.xdist_group("kubernetes")])
remote = pytest.mark.parametrize("execution", ["subprocess", POD], indirect=True)
every = pytest.mark.parametrize("execution", ["thread", "subprocess", POD], indirect=True)
pod_only = pytest.mark.parametrize("execution", [POD], indirect=True)


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    from tests.support.kube import kubernetes

    with kubernetes(tmp_path_factory.mktemp("kubernetes")) as node:
        yield node


@pytest.fixture
def execution(request, monkeypatch):
    if request.param != "pod":
        yield {"python": sys.executable} if request.param == "subprocess" else {}
        return
    node = request.getfixturevalue("node")
    monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_DEFAULT", node.connection)
    yield {"pod": {"image": "sqlmesh"}}
    wait_until(lambda: not node.pods(), seconds=10)


def generator_of(project, execution, **settings):
    return project.generator(execution=execution, **settings)


def run_model(airflow, project, execution, settings=None, **arguments):
    """One task, for the model m.a and its second day."""
    config = generator_of(project, execution, **(settings or {})).config
    with DAG("one", schedule="@daily", start_date=moment("2026-01-01")) as dag:
        SQLMeshModelOperator(task_id="load", model="m.a", config=config, **arguments)
    return airflow.tick(dag, "2026-03-03")


def python_model(project, body):
    """Its body runs for every day but the first, which is deployed."""
    project.write(
        "models/a.py",
        "import os, re, signal, subprocess, sys\nfrom sqlmesh import model\n\n"
        '@model("m.a", kind="FULL", columns={"n": "INT"})\n'
        "def execute(context, end, **kwargs):\n"
        f"    if end.day > 1:\n        {body}\n"
        "    return context.fetchdf(f'SELECT {end.day} AS n')\n",
    )
    return project.plan(**DEPLOYED)


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.slow
@remote
def test_the_loader_does_all_models_in_one_engine(airflow, pg, execution):
    broken = f"SELECT ts::TIMESTAMP AS ts FROM {HOURS} WHERE 1 / (EXTRACT(DAY FROM ts) - 2) < 9"
    models = {"m.a": ticks(), "m.b": reads("m.a"), "m.bad": (BY_TIME, broken)}
    project = pg(models).plan(**DEPLOYED)
    generator = generator_of(
        project, {**execution, "mode": "together"}, auto_replan_on_change=False
    )

    run = airflow.tick(generator.build_dag(), "2026-03-03")

    assert [project.count(name) for name in models] == [48, 48, 24]
    assert "division by zero" in run.error("bad")
    assert "Loading 1 interval of m.b" in run.log("m_b")
    assert '"m__b__' in run.log("m_b")
    assert '"m__b__' not in run.log("m_a")
    with_pods = {task for task in run.logs if " the pod " in run.log(task)}
    assert with_pods == ({"sqlmesh_start", "sqlmesh_load"} if "pod" in execution else set())


@pytest.mark.slow
@remote
def test_a_run_is_steered_through_the_engine(airflow, pg, execution):
    warns = "audits forall(criteria := (v > 1), blocking := false)"
    project, heard = feed(pg({"m.a": carries("raw.feed", warns)}), "2026-03-03"), []
    dag = generator_of(
        project.plan(**DEPLOYED),
        execution,
        graph_source="deployed",
        sources={"select": "raw.feed", "column": "ts"},
        on_clear="restate",
        on_warning_callback=lambda context: heard.extend(context["sqlmesh_warnings"]),
        recovery_mode="disabled",
        schedule="@daily",
    ).build_dag()

    run = airflow.tick(dag, "2026-03-03").succeeded()
    feed(project, "2026-03-03", version=2)
    run.clear(run.id("m_a")).succeeded()

    assert "has 2026-03-03 00:00:00 as its newest value" in run.log("raw_feed")
    assert [warning["message"] for warning in heard] == ["The audit forall found 24 rows in m.a."]
    assert project.sql("SELECT v, COUNT(*) FROM m.a GROUP BY v ORDER BY v") == [(1, 24), (2, 24)]


@pytest.mark.slow
@remote
def test_logs_events_xcom_assets_lineage_and_errors_are_those_of_the_thread(
    airflow, duck, execution, tmp_path
):
    broken = f"SELECT ts::TIMESTAMP AS ts FROM {HOURS} WHERE ts < '2026-03-02' OR ERROR('planted')"
    models = {"m.a": ticks("audits not_null(columns := ts)"), "m.bad": (BY_TIME, broken)}
    ours = duck(models).plan(**DEPLOYED)
    twin = ours.twin()

    def outcome(project, execution):
        events, lineage = [], []
        observer = {"sinks": {"type": "python", "callable": events.append}}
        dag = generator_of(
            project, execution, auto_replan_on_change=False, emit_datasets=True, observer=observer
        ).build_dag()
        dag.get_task("sqlmesh_wh_m_a").on_success_callback = [
            lambda context: lineage.append(context["task"].get_openlineage_facets_on_complete(None))
        ]
        run = airflow.tick(dag, "2026-03-03")
        logs = {
            task: [re.sub(r"[\d.]+ m?s\b", "…", line) for line in lines if " the pod " not in line]
            for task, lines in run.logs.items()
        }
        timeless = [
            (e["event_type"], sorted(e), {**e["payload"], "duration_ms": 0}) for e in events
        ]
        results = {task: {**(run.xcom(task) or {}), "duration_ms": 0} for task in run.states}
        errors = {task: repr(error) for task, error in run.errors.items()}
        return run.states, logs, timeless, results, run.asset_events(), lineage, errors

    found, expected = outcome(ours, execution), outcome(twin, {})

    assert found == expected
    states, logs, _, results, assets, lineage, errors = found
    assert (states["sqlmesh_wh_m_bad"], list(assets)) == ("failed", ["sqlmesh://models/m.a"])
    assert "planted" in errors["sqlmesh_wh_m_bad"]
    assert "  audit passed: not_null" in logs["sqlmesh_wh_m_a"]
    assert lineage[0].outputs[0].name == "wh.m.a"
    assert results["sqlmesh_wh_m_a"]["status"] == "success"
    assert ours.tables() == twin.tables()


@pytest.mark.slow
@every
def test_the_projects_modules_win_over_those_of_the_dags_folder(
    airflow, duck, execution, tmp_path, monkeypatch
):
    (tmp_path / "dags/utils").mkdir(parents=True)
    for name, text in {"__init__": "", "alerts": "", "money": "RATE = 'of the DAGs'"}.items():
        (tmp_path / f"dags/utils/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "dags")
    theirs = __import__("utils.alerts").alerts, __import__("utils.money").money
    project = duck({"m.a": ("kind FULL", "SELECT @RATE()::INT AS n")})
    project.write("utils/money.py", "RATE = 7")
    macro = "from sqlmesh import macro\nfrom utils.money import RATE\n\n"
    project.write("macros/rate.py", macro + "@macro()\ndef rate(evaluator):\n    return RATE\n")
    try:
        with DAG("deploy", schedule=None, start_date=moment("2026-01-01")) as dag:
            generator_of(project, execution).create_plan_apply_task(dag)

        airflow.trigger(dag).succeeded()

        assert project.sql("FROM m.a") == [(7,)]
        assert (sys.modules["utils.alerts"], sys.modules["utils.money"]) == theirs
    finally:
        for name in ("utils", "utils.alerts", "utils.money"):
            del sys.modules[name]


@pytest.mark.slow
@every
def test_a_timeout_cancels_the_query_and_the_password_shows_nowhere(
    airflow, pg, execution, request, monkeypatch
):
    from sqlmesh_dag_generator.reporting.story import Story

    project = pg({"m.a": SLOW})
    project.sql("CREATE SCHEMA raw; CREATE TABLE raw.pace AS SELECT 0.0::FLOAT AS seconds")
    project.plan(**DEPLOYED).sql("UPDATE raw.pace SET seconds = 600")
    children, shown = [], []

    def time_out_in_mid_query(story):
        if sleepers(project) and not shown:
            shown.extend(file.read_bytes() for file in Path("/proc/self/task").glob("*/children"))
            children.extend(b" ".join(shown).decode().split())
            shown.extend(Path(f"/proc/{pid}/cmdline").read_bytes() for pid in children)
            signal.raise_signal(signal.SIGALRM)

    monkeypatch.setattr(Story, "show_slow_statements", time_out_in_mid_query)
    settings = {"connection": project.connection}

    run = run_model(airflow, project, execution, settings, execution_timeout=timedelta(minutes=5))

    assert run.state == "failed"
    assert "Loading 1 interval of m.a" in run.log("load")
    assert (sleepers(project), project.count("m.a")) == (0, 24)
    wait_until(lambda: locks(project) == 0, seconds=5)
    commands = zip(children, shown[-len(children) :])
    engines = [pid for pid, line in commands if re.search(rb"(__main__\.py|engine)\0", line)]
    assert bool(engines) == bool(execution)
    wait_until(lambda: not any(map(is_alive, engines)), seconds=10)
    if "pod" in execution:
        node = request.getfixturevalue("node")
        shown += [node.specs, [container.log for container in node.containers.values()]]
    assert PASSWORD not in str([shown, run.logs, run.errors])


@pytest.mark.slow
@remote
def test_a_model_that_prints_or_reads_stdin_can_neither_break_nor_forge_a_message(
    airflow, duck, execution
):
    forged = json.dumps(["Failure", {"fault": "RunError", "text": "forged"}])
    noise = (
        f"print('hello'); os.write(1, b'''\\n{forged}\\n\\xff''' + b'x' * 200000); "
        "assert not sys.stdin.read(); subprocess.run('cat; echo child', shell=True)"
    )
    project = python_model(duck({}), noise)

    run = run_model(airflow, project, execution).succeeded()

    assert project.sql("FROM m.a") == [(2,)]
    assert all(words in run.log("load") for words in ("hello", forged, "child"))


@pytest.mark.slow
@every
def test_a_model_that_prints_a_credential_shows_it_nowhere(airflow, pg, execution, request, capfd):
    project = python_model(pg({}), f"print('mine:', {PASSWORD!r}[::1], os.environ['A_SECRET'])")
    settings = {"env_vars": {"A_SECRET": "first line\nsecond line"}}

    run = run_model(airflow, project, execution, settings).succeeded()

    shown = [run.logs, capfd.readouterr()]
    if "pod" in execution:
        shown += [each.log for each in request.getfixturevalue("node").containers.values()]
    assert "mine: *** ***" in str(shown)
    assert PASSWORD not in str(shown)
    assert "second line" not in str(shown)


@pytest.mark.slow
@remote
def test_an_engine_that_is_told_to_stop_says_so(airflow, duck, execution):
    project = python_model(duck({}), "os.kill(os.getpid(), 15); __import__('time').sleep(1)")

    assert "was told to stop (SIGTERM)" in run_model(airflow, project, execution).error("load")


@pytest.mark.slow
@remote
def test_an_engine_that_dies_is_a_red_task_with_its_signal_and_last_output(
    airflow, duck, execution
):
    project = python_model(duck({}), "print('last words'); os.kill(os.getpid(), signal.SIGKILL)")

    error = run_model(airflow, project, execution).error("load")

    assert "was ended by SIGKILL, as happens when memory runs out" in error
    assert error.endswith("Its last output:\nlast words")


TASK = """
import json, sys
from sqlmesh_dag_generator.config import ExecutionConfig
from sqlmesh_dag_generator.protocol import messages, requests
from sqlmesh_dag_generator.runners import base
runner = base.runner_for(ExecutionConfig(**json.loads(sys.argv[2])), owner="one-task")
request = requests.Load(['"wh"."m"."a"'], requests.Window(1772496000000), requests.Policy())
base.ask(runner, messages.Open(messages.Project((sys.argv[1],))), request)
"""


@pytest.mark.slow
@remote
def test_the_engine_dies_with_its_task_even_after_kill_9(
    duck, execution, request, tmp_path, monkeypatch
):
    note = f"open({str(tmp_path / 'pids')!r}, 'w').write(f'{{os.getpid()}} {{child.pid}}')"
    # The second never lets another thread of its interpreter run.
    stuck = "child.wait()" if "pod" in execution else "re.match('(a*)*b', 'a' * 99)"
    project = python_model(duck({}), f"child = subprocess.Popen(['sleep', '30']); {note}; {stuck}")
    command = [sys.executable, "-c", TASK, project.path, json.dumps(execution)]
    task = subprocess.Popen(command, cwd=ROOT)
    engine, child = wait_until(
        lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text().split()
    )

    task.kill()
    task.wait()

    wait_until(lambda: not is_alive(engine), seconds=20)
    if "pod" in execution:
        from sqlmesh_dag_generator.config import ExecutionConfig
        from sqlmesh_dag_generator.protocol import messages, requests
        from sqlmesh_dag_generator.protocol.messages import Project
        from sqlmesh_dag_generator.runners import base

        pods = request.getfixturevalue("node").pods
        wait_until(lambda: pods()[0].status.container_statuses[0].state.terminated)
        # There is no next try, so another task removes the pod.
        monkeypatch.setattr("sqlmesh_dag_generator.runners.pod._LEFT_SECONDS", 0)
        other = base.runner_for(ExecutionConfig(**execution), owner="another-task")
        base.ask(other, messages.Open(Project(("/",))), requests.CheckEngine())
    wait_until(lambda: not is_alive(child), seconds=10)


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    models = {"m.a": ticks(), "m.b": reads("m.a")}
    project = Project(tmp_path_factory.mktemp("runners") / "dwh", models).plan(**DEPLOYED)
    project.generator()._workspace.cache.compile()
    return project


def frozen_run(airflow, project, execution, **settings):
    config = SQLMeshDAGGenerator(
        project.path, execution=execution, graph_cache="frozen", **settings
    ).config
    with DAG("one", schedule=None, start_date=moment("2026-01-01")) as dag:
        SQLMeshModelOperator(task_id="load", model="m.a", config=config)
    return airflow.trigger(dag)


def python_that(code):
    """An interpreter that runs `code`, and then the engine."""
    then = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    return [sys.executable, "-c", f"{code}; {then}"]


@pytest.mark.system
@pytest.mark.parametrize(
    ("python", "message"),
    [
        ("/nowhere/python", "/nowhere/python cannot be started: No such file"),
        ([sys.executable, "-S"], "SQLMesh is not installed for"),
        (["sh", "-c", "echo no network >&2; exit 2"], "status 2, before the engine had started"),
        (["sh", "-c", "echo sqlmesh-dag-generator protocol 99"], "speaks protocol 99"),
        (python_that("import sys; sys.modules['sqlglot'] = None"), "does not import: Module"),
        (
            python_that("import sqlmesh; del sqlmesh.core.context.GenericContext._new_state_sync"),
            "it lacks Context._new_state_sync",
        ),
    ],
    ids=["missing", "no_sqlmesh", "ends", "protocol", "broken", "misfit"],
)
def test_an_interpreter_that_cannot_work_gets_its_own_error_from_a_task_and_from_validate(
    airflow, deployed, caplog, python, message
):
    assert message in frozen_run(airflow, deployed, {"python": python}).error("load")
    caplog.clear()
    generator = SQLMeshDAGGenerator(deployed.path, execution={"python": python})
    assert not generator.validate()
    assert caplog.text.count(message) == 1


@pod_only
@pytest.mark.parametrize(
    ("pod", "message"),
    [
        ({"image": "typo"}, "The image typo cannot be pulled: no such image"),
        ({"image": "bare"}, "No module named 'sqlmesh_dag_generator'"),
        ({"image": "sqlmesh", "namespace": "default"}, 'User "airflow" cannot list resource'),
        ({"image": "sqlmesh", "conn_id": "other"}, "`other` isn't defined"),
    ],
    ids=["pull", "bare", "forbidden", "connection"],
)
def test_a_pod_that_cannot_work_gets_its_own_error(airflow, deployed, execution, pod, message):
    assert message in frozen_run(airflow, deployed, {"pod": pod}).error("load")


@pod_only
def test_an_image_whose_first_pull_fails_is_waited_for(airflow, deployed, execution, tmp_path):
    project = Project.copy_of(deployed.path, tmp_path / "dwh")

    run_model(airflow, project, {"pod": {"image": "slow"}}).succeeded()


@pod_only
def test_a_busy_api_server_and_a_rate_limited_pull_are_waited_for(
    airflow, deployed, execution, tmp_path, monkeypatch
):
    from kubernetes.client import ApiException, CoreV1Api

    def failing(name, statuses, after_it_worked=False):
        real = getattr(CoreV1Api, name)

        def call(*arguments, **keywords):
            # The stand-in node asks with no timeout.
            if statuses and "_request_timeout" in keywords:
                if after_it_worked:
                    real(*arguments, **keywords)
                raise ApiException(statuses.pop())
            return real(*arguments, **keywords)

        monkeypatch.setattr(CoreV1Api, name, call)
        return statuses

    left = [
        failing("create_namespaced_pod", [504], after_it_worked=True),
        failing("read_namespaced_pod", [429, 409]),
        failing("delete_namespaced_pod", [503]),
    ]
    monkeypatch.setattr("sqlmesh_dag_generator.runners.pod._NO_IMAGE", {"ImagePullBackOff": 0})
    project = Project.copy_of(deployed.path, tmp_path / "dwh")

    run_model(airflow, project, {"pod": {"image": "limited"}}).succeeded()

    assert left == [[], [], []]


@pytest.mark.slow
@every
def test_a_token_that_expires_is_renewed_and_a_key_file_reaches_the_engine(
    airflow, pg, postgres, execution, monkeypatch, tmp_path
):
    from sqlmesh_dag_generator.connections.mapping import Translation

    signal, key = tmp_path / "asleep", tmp_path / "client.pem"
    key.write_text("a certificate")
    code = (
        f"open({str(signal)!r}, 'w'); __import__('time').sleep(2); "
        "adapter = context.engine_adapter; adapter.close(); "
        "path = adapter.connection.get_dsn_parameters()['sslcert']; "
        f"print('key:', path == {str(key)!r}, open(path).read())"
    )
    project = python_model(pg({}), code)
    user, tokens = f"robot_{project.connection['database']}", []
    postgres.execute(f"CREATE USER {user} SUPERUSER")

    def fetch(done):
        """The first token expires while the model sleeps."""
        if len(tokens) < 1 + signal.exists():
            tokens.append(f"token-{len(tokens)}-planted")
            postgres.execute(f"ALTER USER {user} PASSWORD '{tokens[-1]}'")
        done["password"] = tokens[-1]

    source = Translation(SimpleNamespace(conn_id="iam"), {})
    source.update(project.connection, user=user)
    source.fetch, source.driver = fetch, {"sslcert": str(key)}
    monkeypatch.setattr("sqlmesh_dag_generator.runners.base.RENEW_SECONDS", 0.3)

    run = run_model(airflow, project, execution, {"connection": lambda: source}).succeeded()

    assert (len(tokens), project.count("m.a")) == (2, 1)
    assert "planted" not in run.log("load")
    if execution:
        assert f"key: {'pod' not in execution} a certificate" in run.log("load")


@pod_only
def test_a_pod_needs_only_a_frozen_graph_here_and_follows_its_template(
    deployed, execution, node, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("sqlmesh_dag_generator.cache.graphs.own_sqlmesh", lambda: None)
    (tmp_path / "dwh").mkdir()
    (tmp_path / "dwh/.sqlmesh-dag-gen").symlink_to(deployed.path / ".sqlmesh-dag-gen")
    container = {"name": "mine", "image": "sqlmesh", "resources": {"limits": {"memory": "2Gi"}}}
    template = {"metadata": {"labels": {"team": 7}}, "spec": {"containers": [container]}}
    (tmp_path / "pod.yaml").write_text(json.dumps(template))
    pod = {"template_file": "pod.yaml", "project_path": str(deployed.path)}
    settings = {"sqlmesh": {"project_path": "dwh"}, "execution": {"pod": pod}}

    def status(**generation):
        (tmp_path / "dag.yaml").write_text(json.dumps({**settings, "generation": generation}))
        return main(["-c", str(tmp_path / "dag.yaml"), "--status"]), capsys.readouterr()

    assert "reading the project starts no pod" in status()[1].err
    code, printed = status(graph_cache="frozen")

    assert (code, "2026-03-02 00:00" in printed.out) == (1, True), printed.err
    assert node.specs[-1].metadata.labels["team"] == "7"
    assert node.specs[-1].spec.containers[0].resources.limits == {"memory": "2Gi"}


def test_what_only_one_interpreter_can_do_works_on_the_thread_and_is_refused_elsewhere(
    airflow, deployed, tmp_path
):
    from sqlmesh.core.config import ModelDefaultsConfig

    project, seen = Project.copy_of(deployed.path, tmp_path / "dwh"), []
    overrides = {"config_overrides": {"model_defaults": ModelDefaultsConfig(owner="me")}}
    with observer_scope(lambda phase, facts, error: seen.append(facts["kind"])):
        run_model(airflow, project, {}, overrides).succeeded()
        watched = frozen_run(airflow, deployed, {"python": "same"})

    assert "model" in seen
    assert "observer_scope cannot watch another process" in watched.error("load")
    with pytest.raises(ValueError, match=r"config_overrides cannot be sent .* \(ModelDefaults"):
        SQLMeshDAGGenerator(project.path, execution={"python": "same"}, **overrides).build_dag()
    changed = {"config_overrides": {"variables": {"rates": {1: (2, 3)}}}}
    with pytest.raises(ValueError, match='The variable "rates" cannot be sent'):
        SQLMeshDAGGenerator(project.path, execution={"python": "same"}, **changed).build_dag()


def test_a_group_has_its_own_execution(airflow, deployed):
    own = {"dag_id": "b", "select": "m.b", "execution": {"python": "/nowhere/python"}}
    generator = deployed.generator(dag_groups=[{"dag_id": "a", "select": "m.a"}, own])

    run = airflow.trigger(build_dag_groups(generator.config, generator)["b"])

    assert "/nowhere/python cannot be started" in run.error("start")


@pytest.mark.parametrize(
    ("older", "execution"),
    [
        ({"operator_type": "Bash"}, {"python": ["same"]}),
        (
            {"operator_type": "kubernetes", "docker_image": "i", "namespace": "n"},
            {"pod": {"image": "i", "namespace": "n"}},
        ),
    ],
)
def test_the_peers_operator_type_becomes_an_execution(older, execution, tmp_path):
    config = SQLMeshDAGGenerator(tmp_path, **older).config
    config.save(tmp_path / "dag.yaml")

    assert config.from_file(tmp_path / "dag.yaml").to_dict(defaults=False)["execution"] == execution


@pytest.mark.slow
def test_the_command_line_goes_through_the_runner_and_imports_no_sqlmesh(deployed, tmp_path):
    settings = {"sqlmesh": {"project_path": str(deployed.path)}, "execution": {"python": "same"}}
    (tmp_path / "dag.yaml").write_text(json.dumps(settings))
    code = "from sqlmesh_dag_generator.cli import main; main(); assert 'sqlmesh' not in sys.modules"
    command = [sys.executable, "-c", f"import sys; {code}", "-c", tmp_path / "dag.yaml", "--status"]

    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ)

    assert (done.returncode, "m.b lacks 2026-03-02 00:00" in done.stdout) == (0, True), done.stderr


@pytest.mark.system
@remote
def test_the_dag_files_for_managed_airflow_and_for_pods_load_the_example(
    airflow, copied, execution
):
    name = "in_pods" if "pod" in execution else "managed"
    here = {
        "/opt/sqlmesh/bin/python": sys.executable,
        "/app/dwh": copied / "bikeshare",
        "dwh:latest": "sqlmesh",
    }
    project, dag = guide(copied, name, here)

    airflow.tick(dag, "2026-01-04").succeeded()

    assert project.count("staging.rides") == 3 * 72
