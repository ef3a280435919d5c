"""`make ui`: a real Airflow on loopback, with the LocalExecutor and the example's DAGs."""

from __future__ import annotations

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from scripts.showroom import furnish
from scripts.workbench import ROOT, preloading, run, set_up
from sqlmesh_dag_generator import is_airflow_3


def settings(port: int) -> dict[str, str]:
    values = {
        "core__executor": "LocalExecutor",
        "core__parallelism": "2",
        "core__execution_api_server_url": f"http://127.0.0.1:{port}/execution/",
        # No login, since only this machine can reach it.
        "core__simple_auth_manager_all_admins": "true",
        "api__base_url": f"http://127.0.0.1:{port}",
        "api_auth__jwt_secret": secrets.token_hex(32),
        "workers__execution_api_timeout": "60",
        "dag_processor__parsing_processes": "1",
    }
    return {f"AIRFLOW__{key.upper()}": value for key, value in values.items()}


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Services:
    """Airflow's processes by name. Each has a session of its own, and a log in `folder`."""

    def __init__(self, folder: Path, environment: dict[str, str]) -> None:
        self._folder, self._environment = folder, environment
        self.processes: dict[str, subprocess.Popen] = {}

    def start(self, name: str, command: list) -> None:
        with (self._folder / f"{name}.log").open("a") as log:
            options = {"env": self._environment, "stdout": log, "stderr": log, "cwd": self._folder}
            self.processes[name] = subprocess.Popen(command, start_new_session=True, **options)

    def restart(self, name: str) -> None:
        command = self.processes[name].args
        self.stop(name)
        self.start(name, command)

    def stop(self, *names: str) -> None:
        processes = [self.processes.pop(name) for name in names]
        for process in processes:
            process.terminate()
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def all_alive(self) -> bool:
        return all(process.poll() is None for process in self.processes.values())


@contextmanager
def started(
    folder: Path, environment: dict[str, str], port: int, triggerer: bool = False
) -> Iterator[Services]:
    """Airflow's own processes, until the block ends. Airflow 2 needs only the scheduler."""
    commands = [[name, "--skip-serve-logs"] for name in ["scheduler"] + ["triggerer"] * triggerer]
    if is_airflow_3():
        commands += [["api-server", "--host", "127.0.0.1", "--port", str(port)], ["dag-processor"]]
    run(["airflow", "db", "migrate"], environment, folder / "setup.log")
    services = Services(folder, environment)
    try:
        for command in commands:
            services.start(command[0], ["airflow", *command])
        while is_airflow_3() and not listening(port):
            if not services.all_alive():
                sys.exit(f"Airflow did not start. Its logs are in {folder}.")
            time.sleep(0.5)
        yield services
    finally:
        services.stop(*services.processes)


def main() -> None:
    port, folder = int(os.environ.get("PORT", "8080")), ROOT / ".work/ui"
    if not is_airflow_3():
        sys.exit("make ui needs Airflow 3: leave STACK unset.")
    if listening(port):
        sys.exit(f"Port {port} is taken. Choose another: make ui PORT=8081")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    environment = {**set_up(folder), **settings(port)}
    furnish(folder, environment)
    print("Starting Airflow, which takes about half a minute…", flush=True)
    with (
        suppress(KeyboardInterrupt),
        preloading(folder),
        started(folder, environment, port) as services,
    ):
        print(
            f"Open http://127.0.0.1:{port}/dags/on_call/plugin/sqlmesh. Within a minute, that DAG "
            "has a failed model and a late source.\nThe DAG review has a change waiting for your "
            "approval. The other DAGs are healthy: switch any on. "
            "Ctrl-C stops Airflow.",
            flush=True,
        )
        while services.all_alive():
            time.sleep(1)
        sys.exit(f"One of Airflow's processes ended. Their logs are in {folder}.")


if __name__ == "__main__":
    main()
