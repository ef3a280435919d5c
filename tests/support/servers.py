"""Database servers on loopback, which the tests start and stop."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from scripts.local_airflow import listening


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(pause)
    return result


def program(name, package):
    folders = [os.environ["PATH"], "/usr/sbin"]
    folders[:0] = map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))
    found = shutil.which(name, path=os.pathsep.join(folders))
    if not found:
        pytest.skip(f"needs {name}: `apt-get install {package}`, or `brew install {package}`")
    return found


class Server:
    def __init__(self, settings, connect, command, stop_signal):
        self.settings = settings
        self._connect = connect
        self._command = command
        self._stop_signal = stop_signal
        self._names = itertools.count()

    def start(self):
        self._process = _start(self._command)
        wait_until(self._answers)

    def stop(self):
        self._process.send_signal(self._stop_signal)
        self._process.wait(60)

    def _answers(self):
        assert self._process.poll() is None, f"{self._command[0]} did not start"
        try:
            return self.execute("SELECT 1") or True
        except Exception:
            return False

    def execute(self, sql):
        with closing(self._connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(sql)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, name=None):
        name = name or f"db{next(self._names)}"
        self.execute(f"CREATE DATABASE {name}")
        return {**self.settings, "database": name}


def _start(command):
    # Neither server runs as root.
    user = "nobody" if os.geteuid() == 0 else None
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen([str(part) for part in command], user=user, cwd="/", **quiet)


@contextmanager
def _folder():
    with tempfile.TemporaryDirectory(prefix="sqlmesh-db-") as folder:
        if os.geteuid() == 0:
            shutil.chown(folder, "nobody")
        yield Path(folder)


def _server_files(certificates, folder):
    """Copies that the server's own user may read, and nobody else."""
    names = {"ca": "ours.crt", "cert": "server.crt", "key": "server.key"}
    for name in names.values():
        shutil.copy(certificates / name, folder)
        os.chown(folder / name, folder.stat().st_uid, -1)
    return {key: folder / name for key, name in names.items()}


@contextmanager
def _running(server):
    server.start()
    try:
        yield server
    finally:
        server.stop()


PASSWORD = "hunter2-planted"

#: Put before a command. Root writes to read-only files, unless it gives that right up.
HUMBLE = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


def url_of(settings, driver=""):
    return f"postgresql{driver}" + "://{user}:{password}@{host}:{port}/{database}".format(
        **settings
    )


@contextmanager
def postgres(certificates=None):
    """With `certificates` it takes only TLS, and the user `robot` logs in by certificate."""
    import psycopg2

    initdb = program("initdb", "postgresql")
    port = free_port()
    login = {"host": "127.0.0.1", "port": port, "user": "loader", "password": PASSWORD}

    def connect():
        connection = psycopg2.connect(dbname="postgres", **login)
        connection.autocommit = True
        return connection

    with _folder() as folder:
        data, secret = folder / "data", folder / "password"
        secret.write_text(PASSWORD)
        options = ["-U", "loader", "-A", "password", "--pwfile", secret, "-E", "UTF8", "--no-sync"]
        assert _start([initdb, "-D", data, "--no-locale", *options]).wait() == 0
        command = [Path(initdb).with_name("postgres"), "-D", data, "-h", "127.0.0.1", "-p", port]
        command += ["-k", folder, "-F", "-c", "max_connections=300", "-c", "timezone=UTC"]
        if certificates:
            files = _server_files(certificates, folder)
            command += ["-c", "ssl=on", *(f"--ssl_{k}_file={path}" for k, path in files.items())]
            rules = "hostssl all robot all cert\nhostssl all all all password\n"
            (data / "pg_hba.conf").write_text(rules)
        server = Server({"type": "postgres", **login}, connect, command, signal.SIGINT)
        with _running(server):
            yield server


@contextmanager
def redis():
    port = free_port()
    command = [program("redis-server", "redis"), "--bind", "127.0.0.1", "--port", port]
    process = _start([*command, "--save", ""])
    try:
        wait_until(lambda: listening(port))
        yield f"redis://127.0.0.1:{port}/0"
    finally:
        process.kill()
        process.wait()


@contextmanager
def mariadb(certificates=None):
    import pymysql

    install = program("mariadb-install-db", "mariadb-server")
    port = free_port()
    login = {"host": "127.0.0.1", "port": port, "user": "root", "password": ""}
    with _folder() as folder:
        common = ["--no-defaults", f"--datadir={folder / 'data'}"]
        assert _start([install, *common, "--auth-root-authentication-method=normal"]).wait() == 0
        command = [program("mariadbd", "mariadb-server"), *common, "--bind-address=127.0.0.1"]
        command += [
            f"--port={port}",
            f"--socket={folder / 'socket'}",
            f"--pid-file={folder / 'pid'}",
        ]
        if certificates:
            command += [
                f"--ssl-{k}={path}" for k, path in _server_files(certificates, folder).items()
            ]
        settings = {"type": "mysql", **login}
        server = Server(settings, lambda: pymysql.connect(**login), command, signal.SIGTERM)
        with _running(server):
            yield server
