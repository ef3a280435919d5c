"""Warehouses on loopback beside the database servers. Each yields SQLMesh's settings for it."""

import os
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest

from scripts.local_airflow import listening
from tests.support.projects import ROOT
from tests.support.servers import free_port, wait_until

#: For Snowflake's driver. SQLMesh has no field for it.
EMULATOR = {"protocol": "http"}


def adapter_for(settings):
    from sqlmesh.core.config.connection import parse_connection_config

    from sqlmesh_dag_generator.engine.internals.connections import pass_to_driver

    config = parse_connection_config(dict(settings))
    if settings["type"] == "snowflake":
        plain = parse_connection_config(dict(settings))
        pass_to_driver(config, lambda: (plain, EMULATOR))
    return config.create_engine_adapter()


@contextmanager
def _process(command, folder, port):
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen([*map(str, command)], cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(lambda: listening(port) or process.poll() is not None, 240)
        assert process.poll() is None, (folder / "server.log").read_text()[-3000:]
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def clickhouse(folder):
    pytest.importorskip("clickhouse_connect", reason="needs the extra `warehouses`")
    port, server = free_port(), Path(__file__).with_name("clickhouse_http.py")
    with _process([sys.executable, server, folder / "data", port], folder, port):
        login = {"host": "127.0.0.1", "port": port, "username": "default"}
        yield {"type": "clickhouse", **login, "use_compression": False}


def _properties(file, values):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{key}={value}\n" for key, value in values.items()))
    return file


@contextmanager
def trino(folder):
    """With the Iceberg connector on local files, which needs no other service."""
    pytest.importorskip("trino", reason="needs the extra `warehouses`")
    if not (launcher := shutil.which("trino-server")):
        pytest.skip("needs trino-server, which conda-forge has")
    prefix, port = Path(launcher).parent.parent, free_port()
    home, java = prefix / "opt/trino-server", prefix / "bin/java"
    (folder / "plugin").mkdir()
    (folder / "plugin/iceberg").symlink_to(home / "plugin/iceberg")
    server = {
        "node.environment": "test",
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
        "http-server.http.port": port,
        "discovery.uri": f"http://127.0.0.1:{port}",
        "query.max-history": 5000,
    }
    catalog = {
        "connector.name": "iceberg",
        "iceberg.catalog.type": "TESTING_FILE_METASTORE",
        "hive.metastore.catalog.dir": f"file://{folder}/data",
    }
    _properties(folder / "etc/catalog/wh.properties", catalog)
    config = _properties(folder / "etc/config.properties", server)
    options = ["-Xmx2G", "-XX:TieredStopAtLevel=1", "-Djdk.attach.allowAttachSelf=true"]
    command = [java if java.exists() else "java", *options, f"-Dconfig={config}"]
    settings = {"type": "trino", "host": "127.0.0.1", "port": port, "http_scheme": "http"}
    settings.update(user="loader", catalog="wh")

    def answers():
        with suppress(Exception), closing(adapter_for(settings)) as adapter:
            return adapter.fetchall("SELECT COUNT(*) FROM wh.information_schema.schemata")

    with _process([*command, "-cp", f"{home}/lib/*", "io.trino.server.TrinoServer"], folder, port):
        wait_until(answers, 240, 1)
        yield settings


@contextmanager
def spark(folder):
    """In this process. Its metastore admits one process at a time."""
    pytest.importorskip("pyspark", reason="needs the extra `spark`")
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    config = {
        "spark.master": "local[2]",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.sources.default": "parquet",
        "spark.sql.warehouse.dir": str(folder / "data"),
        "spark.driver.extraJavaOptions": f"-Dderby.system.home={folder} -XX:TieredStopAtLevel=1",
    }
    yield {"type": "spark", "catalog": "spark_catalog", "config": config}


@contextmanager
def snowflake(folder):
    """The emulator fakesnow. It shows what is sent to Snowflake, and not what Snowflake does."""
    if not (server := ROOT / ".venv-fakesnow/bin/fakesnow").exists():
        pytest.skip("needs the emulator, which `make warehouse-test` installs")
    # Otherwise the connector asks the clouds' metadata services where it runs.
    os.environ["SNOWFLAKE_DISABLE_PLATFORM_DETECTION"] = "true"
    port = free_port()
    with _process([server, "--server", "--host", "127.0.0.1", "--port", port], folder, port):
        login = {"account": "a", "user": "u", "password": "p", "host": "127.0.0.1", "port": port}
        yield {"type": "snowflake", **login, "database": "wh"}
