"""Input that is too large, or a machine that is short of something, gets a clear message."""

import json
import os
import resource
import subprocess
import sys

import pytest

from sqlmesh_dag_generator import ConfigError, DAGGeneratorConfig, SelectionError, select_models
from sqlmesh_dag_generator.graph.model import Model
from sqlmesh_dag_generator.manifest import reading
from tests.support.projects import BY_TIME, ticks

CONTEXT = "observer:\n  external_context:\n"
NESTED = "".join(f"    k{n}: &k{n} {'[' * 40}*k{n - 1}{']' * 40}\n" for n in range(1, 40))


def command(*arguments, **options):
    program = [sys.executable, "-m", "sqlmesh_dag_generator.cli", *map(str, arguments)]
    return subprocess.run(program, capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{CONTEXT}    a: &a {'x' * 100_000}\n    b: [{'*a, ' * 300}]", "4 MiB of text"),
        (f"{CONTEXT}    k0: &k0 x\n{NESTED}", "more than 64 levels deep"),
        (f"generation:\n  pool_slots: {'9' * 5000}", "pool_slots"),
        (
            f"generation:\n  {'x' * 900}: {{{'y' * 900}: 1}}\n  on_clear: {'z' * 900_000}",
            "unknown key",
        ),
    ],
    ids=["repeated", "nested", "number", "long"],
)
def test_a_config_past_a_limit_is_refused_briefly(tmp_path, text, words):
    (tmp_path / "dag.yaml").write_text(text)
    with pytest.raises(ConfigError, match=words) as error:
        DAGGeneratorConfig.from_file(tmp_path / "dag.yaml")
    assert len(str(error.value)) < 3000


def test_a_manifest_with_no_end_is_read_only_up_to_the_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    os.mkfifo(pipe := tmp_path / "manifest.json")
    with subprocess.Popen(["sh", "-c", 'yes | head -c 9999999 > "$0"', pipe]) as writer:
        with pytest.raises(ConfigError, match="the limit for a manifest"):
            reading.read_manifest(pipe)
        assert writer.wait() != 0


@pytest.mark.parametrize("form", ["%s", "tag:%s", "%s:x", "regex:(%s", "selector:%s", "kind:%s"])
def test_a_huge_selector_is_not_echoed_whole(form):
    models = {'"m"."a"': Model('"m"."a"', "m.a", "FULL")}
    with pytest.raises(SelectionError) as error:
        select_models(models, form % ("x" * 150_000))
    assert len(str(error.value)) < 500


@pytest.mark.slow
def test_a_huge_error_of_the_warehouse_is_not_echoed_whole(airflow, duck, clock):
    fails = "CASE WHEN ts < '2026-03-02' THEN TRUE ELSE ERROR(REPEAT('a b ', 100000) || 'end') END"
    clock("2026-03-02 00:10")
    project = duck({"m.a": (BY_TIME, f"{ticks()[1]} WHERE {fails}")}).plan()
    clock("2026-03-03 00:10")

    run = airflow.tick(project.dag(auto_replan_on_change=False), "2026-03-03")

    assert run.error("m_a").startswith("wh.m.a failed in 2026-03-02")
    assert run.error("m_a").endswith("a b end")
    assert len(run.log("m_a")) < 30_000


@pytest.mark.slow
def test_a_diff_is_printed_in_an_ascii_locale(duck, tmp_path):
    project = duck({"m.a": ticks("owner 'Zoë'")})
    project.generator()
    old = {"manifest_version": 1, "models": {"m.a": {"owner": "Ann", "cron": "@hourly"}}}
    (tmp_path / "old.json").write_text(json.dumps(old))
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}

    done = command("-p", project.path, "--diff", tmp_path / "old.json", env=ascii_only)

    assert (done.stderr, "Zoë" in done.stdout) == ("", True)


@pytest.mark.slow
def test_a_disk_that_takes_no_more_is_not_blamed_on_the_project(duck):
    project = duck({"m.a": ticks()})

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))

    done = command("-p", project.path, "--list-models", preexec_fn=limit_files)

    assert f"cannot be written to {project.path}/.sqlmesh-dag-gen: File too large" in done.stderr
    assert not list(project.path.glob(".sqlmesh-dag-gen/*.tmp"))
