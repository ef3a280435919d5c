import copy
import inspect
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from sqlmesh_dag_generator import (
    ConfigError,
    SQLMeshDAGGenerator,
    build_manifest,
    diff_manifests,
    write_manifest,
)
from sqlmesh_dag_generator.cli import main
from tests.support.projects import BY_TIME, EXAMPLES, FIXTURES, Project, reads, ticks


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    project = Project.copy_of(EXAMPLES / "bikeshare", tmp_path_factory.mktemp("cli") / "bikeshare")
    project.generator()
    return project


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit_:
            status = exit_.code
        run.out, run.err = capsys.readouterr()
        return status

    return run


def test_lists_a_selection_for_people_scripts_and_diagrams(cli, example):
    selection = ["-p", example.path, "-s", "tag:finance", "--exclude", "*forecast", "-l"]

    assert cli(*selection) == 0
    assert [line.split()[0] for line in cli.out.splitlines()] == [
        "MODEL",
        "core.priced_rides",
        "marts.daily_revenue",
    ]
    assert "\x1b" not in cli.out + cli.err
    cli(*selection, "--format", "json")
    assert json.loads(cli.out)[1]["task_id"] == "sqlmesh_warehouse_marts_daily_revenue"
    cli(*selection, "--format", "mermaid")
    assert 'n0["core.priced_rides"]' in cli.out
    assert "n0 --> n1" in cli.out


def test_listing_and_diffing_import_neither_airflow_nor_sqlmesh(example):
    code = (
        "import sys; from sqlmesh_dag_generator.cli import main; "
        "assert main([*sys.argv[1:3], '-l']) == main(sys.argv[1:]) == 0; "
        "assert not {'airflow', 'sqlmesh'} & sys.modules.keys()"
    )
    arguments = ["-p", example.path, "--diff", FIXTURES / "manifest_1.0.json"]
    assert (
        subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True).returncode
        == 0
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-s", "tag:finanse", "-l"], "Did you mean tag:finance?"),
        (["-l", "--compile"], "not allowed with"),
        (["-l", "--format", "markdown"], "one of text, json, mermaid"),
        (["-l", "--fail-on", "removed"], "goes with --diff"),
        (
            ["--diff", FIXTURES / "manifest_1.0.json", "--fail-on", "remvoed"],
            "Did you mean removed?",
        ),
        (["--diff", FIXTURES / "config_1.0.yaml"], "config_1.0.yaml is not a manifest"),
        (["--diff", "nowhere.json"], "nowhere.json: No such file"),
        (["--events", FIXTURES / "config_1.0.yaml"], "No events in"),
        (["--list-groups"], "has no dag_groups"),
        (["--operator-type", "kubernetes"], "needs docker_image"),
    ],
)
def test_wrong_usage_is_one_line_and_status_2(cli, example, arguments, message):
    assert cli("-p", example.path, *arguments) == 2
    assert message in cli.err
    assert (cli.out, cli.err.count("\n")) == ("", 1)


@pytest.mark.parametrize("name", ["manifest_0.13.json", "manifest_1.0.json"])
def test_a_manifest_of_an_earlier_release_diffs_as_unchanged(example, name):
    stored, ours = json.loads((FIXTURES / name).read_text()), build_manifest(example.generator())
    changes = diff_manifests(FIXTURES / name, ours)

    # SQLMesh's own hashes, which are behind "modified", differ between its versions.
    assert not any(names for kind, names in changes.items() if kind != "modified" or "0.13" in name)
    assert {n: m["task_id"] for n, m in stored["models"].items()} == {
        n: m["task_id"] for n, m in ours["models"].items()
    }


def test_the_diff_tells_a_reviewer_what_changes_in_airflow(cli, duck, tmp_path):
    project = duck(
        {
            "m.root": ticks(),
            "m.mid": reads("m.root"),
            "m.leaf": reads("m.mid"),
            "m.old": ticks("tags x"),
            "m.gone": ("", "SELECT 1 AS n"),
        }
    )
    old = write_manifest(project.generator(), tmp_path / "old.json")
    project.model("m.root", BY_TIME, ticks()[1] + " WHERE TRUE")
    project.model("m.mid", *reads("m.root", "owner 'a|b', cron '@hourly'"))
    project.model("m.leaf", *reads("m.root"))
    project.model("m.new", "", "SELECT 2 AS n")
    (project.path / "models/m.gone.sql").unlink()
    project.write(
        "models/m.old.sql",
        (project.path / "models/m.old.sql").read_text().replace("m.old", "m.young"),
    )
    project.generator()
    diff = ["-p", project.path, "--diff", old]

    assert cli(*diff, "--format", "json") == 0
    assert json.loads(cli.out) == {
        "added": ["m.new", "m.young"],
        "removed": ["m.gone", "m.old"],
        "changed": ["m.leaf", "m.mid"],
        "renamed": ["m.young"],
        "rescheduled": ["m.mid"],
        "rewired": ["m.leaf"],
        "moved": [],
        "modified": ["m.leaf", "m.mid", "m.root"],
    }
    assert cli(*diff, "--fail-on", "moved") == 0
    assert "m.root  its SQL or definition (2 models downstream)" in cli.out
    assert "m.young  was m.old; task sqlmesh_wh_m_old → sqlmesh_wh_m_young" in cli.out
    assert "The schedule of sqlmesh_dag changes: @daily → @hourly" in cli.out
    assert cli(*diff, "--format", "markdown", "--fail-on", "moved,renamed") == 1
    assert "| m.mid | its SQL or definition; owner none → a\\|b | 0 |" in cli.out
    assert cli("-p", project.path, "--state", old, "-s", "state:modified,+leaf", "-l") == 0
    assert [line.split()[0] for line in cli.out.splitlines()[1:]] == ["m.root", "m.leaf"]


def test_a_model_that_changes_its_dag_is_moved(example):
    def manifest(first):
        groups = [
            {"dag_id": "one", "select": first},
            {"dag_id": "two", "wait_for_upstream": "none"},
        ]
        return build_manifest(example.generator(dag_groups=groups))

    assert diff_manifests(manifest("rides"), manifest("rides members"))["moved"] == ["core.members"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m.update(manifest_version=2), "Upgrade"),
        (lambda m: m.update(models=[]), "is not a manifest"),
        (
            lambda m: m["models"]["staging.rides"].update(depends_on=[1]),
            "models.staging.rides.depends_on",
        ),
    ],
)
def test_refuses_a_damaged_manifest(damage, message):
    good = json.loads((FIXTURES / "manifest_1.0.json").read_text())
    bad = copy.deepcopy(good)
    damage(bad)
    with pytest.raises(ConfigError, match=message):
        diff_manifests(good, bad)


def test_refuses_a_manifest_past_the_limit_unread(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(256 * 2**20 + 1)
    with pytest.raises(ConfigError, match="larger than 256 MiB"):
        diff_manifests(FIXTURES / "manifest_1.0.json", tmp_path / "huge.json")


def test_the_doctor_reports_every_problem_at_once(cli, duck, example):
    merge = (
        "kind INCREMENTAL_BY_UNIQUE_KEY (unique_key ts, "
        "when_matched (WHEN MATCHED THEN UPDATE SET target.ts = source.ts))"
    )
    project = duck(
        {
            "m.daily": ticks(),
            "m.hourly": reads(
                "m.daily", "cron '@hourly', start '2026-01-01', tags ('trigger_conf:x')"
            ),
            "m.merged": ticks("start '2026-01-01'", merge),
        },
        connection={"type": "duckdb"},
        model_defaults={"dialect": "duckdb"},
    )
    project.write("models/external_models.yaml", "[]")
    for name in ("a_b.c", "a.b_c"):
        project.model(name, "", "SELECT 1 AS n")

    assert not project.generator().validate()
    assert cli("-p", project.path, "--validate-only", "-s", "*", "tag:typo") == 1
    for finding in (
        "does not read models/external_models.yaml",
        "in-memory DuckDB",
        "m.merged has when_matched",
        "trigger_conf:<key>=<value>",
        '"tag:typo" matches no model',
        "a_b_c is wanted twice",
    ):
        assert finding in cli.out
    assert cli.out.endswith("6 problems.\n")
    assert cli("-p", example.path, "--validate-only") == 0


def test_the_doctor_finds_a_state_store_without_locks(duck, caplog):
    login = {
        "type": "postgres",
        "host": "127.0.0.1",
        "port": 1,
        "user": "u",
        "password": "",
        "database": "d",
    }
    project = duck({"m.a": ticks()}, connection=login)
    assert project.generator().validate()
    caplog.set_level("INFO", "sqlmesh_dag_generator")
    assert project.generator(state_connection={"type": "mssql"}).validate()
    assert "State is in mssql, which has no locks, so tasks lock through a table" in caplog.text


def test_airflow_discovers_the_generated_file_and_it_reads_the_config(
    cli, example, tmp_path, monkeypatch
):
    from airflow.configuration import conf
    from airflow.utils.file import might_contain_dag

    monkeypatch.chdir(tmp_path)
    Path("dag.yaml").write_text(
        f"sqlmesh: {{project_path: {example.path}}}\nairflow: {{dag_id: a.b, tags: x}}"
    )
    assert cli("-c", "dag.yaml", "-s", "tag:finance") == 0
    file = Path(cli.out.strip())
    Path("dag.yaml").write_text(Path("dag.yaml").read_text().replace("tags: x", "tags: edited"))
    monkeypatch.chdir("/")

    dag = runpy.run_path(str(file))["dag"]

    assert file == tmp_path / "dags/a_b.py"
    assert len(file.read_text().splitlines()) <= 12
    needs_conf = "conf" in inspect.signature(might_contain_dag).parameters
    assert might_contain_dag(str(file), True, **({"conf": conf} if needs_conf else {}))
    assert (dag.dag_id, list(dag.tags)) == ("a.b", ["edited"])
    assert "source__warehouse_staging_rides" in dag.task_dict


def test_quotes_braces_and_newlines_stay_text_in_the_generated_file(example, tmp_path):
    nasty = '"""\'{x} {{ y }}\n\\ \nraise SystemExit #'
    text = example.generator(dag_id=nasty, description=nasty, output_dir=tmp_path).generate_dag()
    [file] = tmp_path.iterdir()
    assert file.read_text() == text

    names = {}
    with pytest.raises(ConfigError, match="is not a valid DAG id"):
        exec(text, names)
    assert (
        names["generator"].config.airflow.dag_id,
        names["generator"].config.airflow.description,
    ) == (nasty, nasty)
    exec(example.generator(description=nasty, dry_run=True).generate_dynamic_dag(), names)
    assert names["dag"].description == nasty


def test_the_generated_file_takes_no_password_and_replaces_no_file_of_the_users(example, tmp_path):
    state = {"type": "postgres", "password": "hunter2"}
    with pytest.raises(ConfigError, match="holds a credential"):
        SQLMeshDAGGenerator(example.path, state_connection=state, dry_run=True).generate_dag()
    (tmp_path / "sqlmesh_dag.py").write_text("mine")
    with pytest.raises(ConfigError, match="was not generated"):
        example.generator(output_dir=tmp_path).generate_dag()
    assert (tmp_path / "sqlmesh_dag.py").read_text() == "mine"


def test_lists_groups(cli, example, tmp_path):
    config = tmp_path / "groups.yaml"
    config.write_text(
        (EXAMPLES / "dags/groups.yaml").read_text().replace("../bikeshare", str(example.path))
    )
    assert cli("-c", config, "--list-groups") == 0
    assert "bikeshare_finance: 3 models, on new data upstream" in cli.out
    assert "reads warehouse.staging.rides from bikeshare_operations (sensor)" in cli.out


def test_status_says_why_a_table_is_stale_and_writes_nothing(cli, duck, clock):
    clock("2026-03-03 00:10")
    project = duck(
        {
            "m.a": ticks(),
            "m.b": reads("m.a"),
            "m.monthly": ticks("cron '@monthly', start '2026-02-01'"),
        }
    )
    project.generator()
    assert cli("-p", project.path, "--status") == 1
    assert "never deployed" in cli.err
    assert not (project.path / "wh.duckdb").exists()
    project.plan().model("m.new", *ticks())
    clock("2026-03-05 06:00")
    project.generator(graph_cache_max_age_minutes=1)
    before = (project.path / "wh.duckdb").read_bytes()

    assert cli("-p", project.path, "--status") == 1
    assert "████░░░░·  2026-03-03 00:00      30.0 h behind" in cli.out
    assert (
        "m.b lacks 2026-03-03 00:00 → 2026-03-05 00:00 (2 intervals): it waits for m.a" in cli.out
    )
    assert cli("-p", project.path, "--status", "-s", "monthly", "--format", "json") == 0
    assert json.loads(cli.out)[0]["loaded_through"] == "2026-03-01T00:00:00+00:00"
    assert (project.path / "wh.duckdb").read_bytes() == before
