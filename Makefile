# Needs only Python and make. STACK chooses the versions: a file in constraints/.
STACK ?= newest
PYTHON ?= python3
EXTRAS ?= $(EXTRAS_$(STACK))dev
EXTRAS_newest := bundles,warehouses,
LEFT_OUT ?= slow or system or cluster or warehouse
VENV ?= .venv-$(STACK)
BIN := $(VENV)/bin
READY := $(VENV)/.ready
UV := .venv-uv/bin/uv
DIST := dist

export SQLMESH__DISABLE_ANONYMIZED_ANALYTICS := true
# uv compiles nothing, and without bytecode every import is several times slower.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo ui test test-quick test-system matrix matrix-newest matrix-older \
	cluster-test warehouse-test canary lint format reference bench dist clean

demo: $(READY)  ## Run the example through Airflow, and print what each model did
	@$(BIN)/python -m scripts.demo

ui: $(READY)  ## Start Airflow on loopback with the example's DAGs
	@$(BIN)/python -m scripts.local_airflow

test: $(READY)  ## The test suite; TESTS narrows it
	$(BIN)/pytest -n 2 -m "not ($(LEFT_OUT))" $(TESTS)

test-quick: $(READY)  ## The parts that need no server, for the edit loop
	$(BIN)/pytest -m "not slow" $(addprefix tests/,blueprint cli protocol config/test_config.py config/test_keys.py \
		connections/test_extras.py reporting/test_sinks.py selection/test_selection.py)

test-system: $(READY)  ## The slow tests, and those that start a scheduler or Kubernetes, install or download
	$(BIN)/pytest -n 2 --dist loadgroup -m "slow or system" $(TESTS)

# uv finds each Python, or downloads it. PYENV_VERSION lets it see pyenv's.
PYTHON_3_11 ?= 3.11
NEWEST := PYENV_VERSION=3.14 $(MAKE) PYTHON=3.14 VENV=.venv-3.14
AIRFLOW_2 := PYENV_VERSION=3.11 $(MAKE) PYTHON=$(PYTHON_3_11) STACK=airflow2
FACING := $(addprefix tests/airflow/,test_dags.py test_partitions.py \
		test_skipping.py::test_an_export_is_skipped_as_its_trigger_rule_says \
		test_review.py::test_an_approved_change_is_deployed_from_its_preview_and_is_announced_once \
		test_rollback.py::test_it_restores_once_and_the_dag_catches_up_and_holds_the_bad_version \
		test_waiting.py::test_a_source_that_stays_stale_is_red_and_no_day_is_lost \
		test_together.py::test_a_failed_models_retry_and_then_its_descendants_do_their_own_work)
ON_FLOOR := $(addprefix tests/engine/test_,twin.py failures.py observation.py \
		clearing.py::test_a_retry_never_reloads \
		new_input.py::test_each_event_of_an_ingest_that_is_behind_brings_its_day) \
	tests/airflow/test_status.py \
	tests/airflow/test_together.py::test_the_loader_waits_for_an_ingest_and_loads_nothing_behind_a_failed_one \
	tests/test_examples.py::test_every_example_dag_imports_through_dagbag_and_runs
CRASHES := $(foreach case,duckdb-append postgres-merge_that_adds no_transactions-append, \
		'tests/engine/test_sweep.py::test_a_batch_is_written_once_or_the_table_is_as_it_was[$(case)]') \
	'tests/engine/test_oracle.py::test_with_default_settings_the_tables_equal_a_rebuild[0]'
# A test with a scheduler waits for a third of its time, so a third process has work to do.
matrix:  ## All tests but the cluster's, and on older versions what faces Airflow and SQLMesh
	$(NEWEST) lint test
	$(AIRFLOW_2) .venv-airflow2/.ready
	$(MAKE) --jobs 2 --output-sync matrix-newest matrix-older

# dbt does not run on Python 3.14. The engine's slow tests meet the same SQLMesh on 3.11.
matrix-newest:
	$(NEWEST) test-system TESTS="--ignore=tests/selection/test_dbt.py --ignore=tests/engine"

matrix-older:
	$(AIRFLOW_2) test-system TESTS="-n 0 tests/engine"
	$(AIRFLOW_2) test-system TESTS=tests/selection/test_dbt.py
	$(AIRFLOW_2) LEFT_OUT=system test TESTS="$(FACING)"
	PYENV_VERSION=3.9 $(MAKE) PYTHON=3.9 STACK=floor LEFT_OUT=system test \
		TESTS="$(FACING) $(ON_FLOOR) $(CRASHES)"

cluster-test:  ## Faults in a Celery cluster, in both modes; it needs Postgres and Redis installed
	$(MAKE) VENV=.venv-cluster EXTRAS=dev,cluster .venv-cluster/.ready
	.venv-cluster/bin/pytest -v -m cluster $(TESTS)

warehouse-test: .venv-fakesnow/.ready  ## The contract suite on Spark and on the Snowflake emulator
	$(MAKE) VENV=.venv-spark EXTRAS=dev,spark .venv-spark/.ready
	$(UV) pip install --quiet --python .venv-spark "snowflake-connector-python[pandas]<5"
	.venv-spark/bin/pytest -v -m warehouse tests/warehouses $(TESTS)

# The overrides also lift our own upper bound.
canary: | $(UV)  ## The tests on the newest releases and pre-releases; TESTS narrows them
	$(UV) venv --quiet --clear --python $(PYTHON) .venv-canary
	$(UV) pip install --quiet --python .venv-canary --prerelease allow \
		--overrides constraints/canary.txt -e ".[bundles,warehouses,dev]"
	$(UV) pip list --quiet --python .venv-canary | grep -E '^(apache-airflow|sqlmesh) '
	.venv-canary/bin/pytest -n 2 --dist loadgroup -m "not ($(LEFT_OUT))" $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

reference: $(READY)  ## Rewrite the configuration reference and its JSON Schema
	$(BIN)/python -m scripts.reference

# Some are on Airflow 2, since the peer loads nothing on Airflow 3.
bench: .venv-peer/.ready .venv-cosmos/.ready  ## The figures in docs/benchmarks.md; BENCH="--quick parse" chooses
	$(MAKE) STACK=airflow2 .venv-airflow2/.ready
	$(MAKE) STACK=newest .venv-newest/.ready
	.venv-newest/bin/python -m scripts.bench $(BENCH)

# The slim package has no sdist, since its source lies outside its folder.
dist: | $(UV)  ## Build both distributions into dist/
	rm -rf $(DIST)
	$(UV) build --quiet --no-create-gitignore --out-dir $(DIST) .
	$(UV) build --quiet --no-create-gitignore --out-dir $(DIST) --wheel packaging/slim

clean:
	rm -rf .venv-* .work $(DIST)

$(UV):
	env -u PYENV_VERSION python3 -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv

.venv-peer/.ready: constraints/airflow2.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-peer
	$(UV) pip install --quiet --python .venv-peer --compile-bytecode -c constraints/airflow2.txt \
		"sqlmesh-dag-generator==0.13.*" apache-airflow psycopg2-binary
	touch $@

# The emulator works with version 4 of Snowflake's connector, and not with 5.
.venv-fakesnow/.ready: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-fakesnow
	$(UV) pip install --quiet --python .venv-fakesnow "fakesnow[server]" "snowflake-connector-python<5"
	touch $@

.venv-cosmos/.ready: constraints/newest.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv-cosmos
	$(UV) pip install --quiet --python .venv-cosmos --compile-bytecode -c constraints/newest.txt \
		astronomer-cosmos "dbt-core==1.10.*" dbt-postgres apache-airflow asyncpg
	touch $@

$(READY): pyproject.toml constraints/$(STACK).txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(VENV)
	$(UV) pip install --quiet --python $(VENV) --only-binary google-re2 \
		-c constraints/$(STACK).txt -e ".[$(EXTRAS)]"
	touch $@
