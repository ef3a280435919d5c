import logging
from datetime import datetime, timezone

import pytest

from sqlmesh_dag_generator import ConfigError, DAGGeneratorConfig, SQLMeshDAGGenerator
from tests.support.graphs import blueprint, graph, model, tables
from tests.support.projects import FIXTURES

CLEAN = """\
sqlmesh:
  project_path: dwh
airflow:
  dag_id: '2026.10'
  start_date: '2026-01-31'
  tags: [one]
  recovery: {mode: warn}
generation:
  select: ['tag:a+']
  graph_cache: 'off'
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        file = tmp_path / "dag.yaml"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return DAGGeneratorConfig.from_file(file)

    return read


def test_keywords_a_dict_and_a_file_give_the_same_config(read, tmp_path):
    from_file = read(CLEAN)
    from_keywords = SQLMeshDAGGenerator(
        tmp_path / "dwh", "2026.10", start_date=datetime(2026, 1, 31), tags="one", select="tag:a+",
        recovery_mode="warn", graph_cache="off", output_dir=tmp_path / "dags",
    ).config  # fmt: skip

    assert from_file.airflow.start_date == datetime(2026, 1, 31, tzinfo=timezone.utc)
    assert from_keywords.to_dict() == from_file.to_dict()
    assert DAGGeneratorConfig.from_dict(from_file.to_dict()).to_dict() == from_file.to_dict()


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("'", "").replace("[one]", "one").replace("[tag:a+]", "tag:a+"),
        CLEAN.replace("airflow", "Airflow").replace("mode: warn", "MODE: Warn"),
        CLEAN + "  exclude:\n  model_checks:\nselectors:\ndag_groups:\nobserver:\n",
    ],
    ids=["BOM and CRLF", "UTF-16", "unquoted", "other case", "empty sections"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, saved):
    assert read(saved).to_dict() == read(CLEAN).to_dict()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "  selct: x", 'generation: unknown key "selct". Did you mean select?'),
        (CLEAN + "dag_id: x", "It belongs under airflow."),
        (CLEAN + "  select: x", 'line 11: "select" is given twice'),
        (CLEAN + "  Select: x", '"select" is given twice'),
        (CLEAN + "  pool_slots: many", "generation.pool_slots: should be a valid integer"),
        (CLEAN + "  on_drift: warm", "Did you mean warn?"),
        (CLEAN + "  operator_type: kubernetes", "needs docker_image"),
        (CLEAN + "  skip_audits: true", "blocking false"),
        (CLEAN + "  pool: 'hunter2", "line 11: while scanning a quoted scalar"),
        (CLEAN + "observer: [1]", "observer: should be a mapping"),
        (CLEAN + "observer: {sinks: {type: jsonl}}", "observer.sinks[0]: a jsonl sink takes path"),
        (CLEAN + "dag_groups: [{dag_id: a}, {dag_id: a}]", 'two groups have the dag_id "a"'),
        (CLEAN.replace("start_date: '2026-01-31'", "catchup: true"), "catchup needs a start_date"),
        (CLEAN.replace("tags: [one]", "schedule: hourly"), "Invalid cron expression"),
        (CLEAN.replace("'2026-01-31'", "2026-02-31"), "line 5: 2026-02-31 is not a date"),
        ("# nothing\n", "empty"),
        ("- a list", "should be a mapping"),
        (b"a: \xe9\xe9", "not UTF-8"),
        ("#" * 2**20 + "\n", "larger than 1 MiB"),
        ("a: " + "[" * 100_000, "nested more than 64"),
        (BOMB, "more than 100,000 values"),
        ("a: &a [*a]", "contains itself"),
    ],
    ids=lambda value: repr(value[-18:]),
)
def test_bad_input_gets_one_line_that_names_the_place(read, content, message):
    with pytest.raises(ConfigError) as raised:
        read(content)
    said = str(raised.value)
    assert message in said
    assert "dag.yaml" in said
    assert "\n" not in said
    assert "hunter2" not in said


def test_an_unknown_keyword_names_the_nearest():
    with pytest.raises(ConfigError, match="Did you mean recovery_mode"):
        SQLMeshDAGGenerator(".", recovery_mod="warn")


def test_a_setting_that_is_assigned_is_checked_too():
    config = SQLMeshDAGGenerator(".").config
    config.generation.select = "tag:a"
    assert config.generation.select == ["tag:a"]
    with pytest.raises(ValueError, match="on_drift"):
        config.generation.on_drift = "explode"


def test_a_saved_config_means_the_same_from_its_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = [{"select": "a", "executor_config": {"k": 1}}]
    config = SQLMeshDAGGenerator(
        "dwh", sla=60, replan_timeout_hours=None, task_overrides=overrides
    ).config

    config.save("conf/dag.yaml")
    read = DAGGeneratorConfig.from_file("conf/dag.yaml")

    assert read.sqlmesh.project_path == str(tmp_path / "dwh")
    assert read.airflow == config.airflow
    assert read.generation.replan_timeout_hours is None
    assert read.generation.task_overrides == config.generation.task_overrides


@pytest.mark.parametrize("name", ["config_0.13.yaml", "config_1.0.yaml"])
def test_a_config_that_an_earlier_release_saved_loads_without_a_word(name, caplog):
    with caplog.at_level(logging.WARNING):
        config = DAGGeneratorConfig.from_file(FIXTURES / name)
    assert (config.sqlmesh.gateway, config.generation.select) == ("prod", ["*"])
    assert not caplog.messages


@pytest.mark.parametrize(
    ("older", "expected"),
    [
        ({"include_models": ['"db"."m"."a"', "m.b"]}, {"a", "b"}),
        ({"include_tags": ["x y"], "select": "b+"}, {"c"}),
        ({"include_tags": "x y", "include_models": ["a", "b"]}, {"a"}),
        ({"model_pattern": r'.*\."[ab]"', "exclude_models": "a"}, {"b"}),
        ({"exclude_tags": ["x y"]}, {"b"}),
    ],
)
def test_older_filters_narrow_the_selection(older, expected):
    models = graph(model("a", tags=["x y"]), model("b", "a"), model("c", "b", tags=["x y"]))
    assert tables(blueprint(models, **older).models) == expected


def test_older_switches(caplog):
    config = SQLMeshDAGGenerator(
        ".", parallel_tasks=False, include_tests=True, default_catalog="x"
    ).config
    assert config.generation.max_parallel_tasks == 1
    assert [message.split()[2] for message in caplog.messages] == [
        "default_catalog",
        "include_tests",
    ]
