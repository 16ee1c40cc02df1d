"""Servers for the benchmark and the demos: default settings, a free loopback port, and a temporary folder."""

import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from pymongo import MongoClient

TOOLS = Path(os.environ["INLET_TEST_TOOLS"])
NOBODY = 65534

Command = Sequence[str | Path]

processes: set[int] = set()
"""The ids of the servers that run now."""


@dataclass
class Server:
    url: str
    table: str
    client: Command
    connection: Command
    """The arguments that point the server's own programs at it."""

    @property
    def kind(self) -> str:
        return self.url.split(":")[0]

    def execute(self, sql: str) -> str:
        return subprocess.run(self.client, input=sql, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def answers(client: Command) -> Callable[[], bool]:
    return lambda: subprocess.run(client, input=b"SELECT 1;", capture_output=True).returncode == 0


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def serves(port: int, path: str) -> bool:
    try:
        with closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except OSError:
        return False


@contextmanager
def running(prepare: Command, serve: Command, is_up: Callable[[], bool], stop: signal.Signals) -> Iterator[None]:
    """`{}` in an argument stands for the server's folder."""
    # Postgres refuses to run as root.
    user = NOBODY if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="inlet-bench-") as folder:
        os.chown(folder, user or -1, -1)

        def start(command: Command) -> subprocess.Popen[bytes]:
            arguments = [str(argument).replace("{}", folder) for argument in command]
            quiet = subprocess.DEVNULL
            return subprocess.Popen(arguments, cwd=folder, user=user, stdout=quiet, stderr=quiet)

        if start(prepare).wait() != 0:
            raise RuntimeError(f"{prepare[0]} failed")
        with start(serve) as server:
            processes.add(server.pid)
            try:
                while not is_up():
                    if server.poll() is not None:
                        raise RuntimeError(f"{serve[0]} did not start")
                    time.sleep(0.2)
                yield
            finally:
                processes.remove(server.pid)
                server.send_signal(stop)


@contextmanager
def postgres() -> Iterator[Server]:
    programs, port = TOOLS / "postgres/bin", free_port()
    connection = ["--host=127.0.0.1", f"--port={port}", "--username=bench", "--dbname=postgres"]
    client: Command = [programs / "psql", "-XAtq", "--variable=ON_ERROR_STOP=1", *connection]
    prepare: Command = [programs / "initdb", "-D", "{}/data", "-U", "bench", "-A", "trust", "-E", "UTF8", "--locale=C"]
    settings = [f"--port={port}", "--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--wal_level=logical"]
    # Each lake has a slot of its own.
    settings.append("--max_replication_slots=20")
    with running(prepare, [programs / "postgres", "-D", "{}/data", *settings], answers(client), signal.SIGQUIT):
        yield Server(f"postgres://bench@127.0.0.1:{port}/postgres", "public.orders", client, connection)


@contextmanager
def mysql(package: str = "mysql") -> Iterator[Server]:
    programs, port = TOOLS / "mysql/bin", free_port()
    connection = ["--no-defaults", "--host=127.0.0.1", f"--port={port}", "--user=root"]
    client: Command = [programs / "mysql", *connection, "--batch", "--skip-column-names"]
    mysqld: Command = [TOOLS / package / "bin/mysqld", "--no-defaults", "--datadir={}/data"]
    settings = [f"--port={port}", "--bind-address=127.0.0.1", "--socket={}/socket", "--mysqlx=OFF"]
    serve = [*mysqld, *settings, "--secure-file-priv=NULL"]
    with running([*mysqld, "--initialize-insecure"], serve, answers(client), signal.SIGKILL):
        subprocess.run(client, input=b"CREATE DATABASE bench", check=True)
        yield Server(f"mysql://root@127.0.0.1:{port}/bench", "bench.orders", [*client, "bench"], connection)


@contextmanager
def mongodb() -> Iterator[str]:
    port = free_port()
    settings = ["--dbpath={}", "--bind_ip=127.0.0.1", f"--port={port}", "--replSet=rs0", "--nounixsocket"]
    with running(["true"], [TOOLS / "mongodb/bin/mongod", *settings], lambda: listens(port), signal.SIGKILL):
        admin = MongoClient[dict[str, Any]]("127.0.0.1", port, directConnection=True).admin
        admin.command("replSetInitiate", {"_id": "rs0", "members": [{"_id": 0, "host": f"127.0.0.1:{port}"}]})
        while not admin.command("hello")["isWritablePrimary"]:
            time.sleep(0.2)
        yield f"mongodb://127.0.0.1:{port}/bench"


def broker(name: str, *ports: int) -> Command:
    # Passed as text, since the server's user may have no way into the project.
    return ["bash", "-c", (Path(__file__).parents[1] / "tests/servers" / name).read_text(), name, *map(str, ports)]


@contextmanager
def kafka() -> Iterator[str]:
    port = free_port()
    with running(["true"], broker("kafka", port, free_port()), lambda: listens(port), signal.SIGKILL):
        yield f"127.0.0.1:{port}"


@contextmanager
def pulsar() -> Iterator[str]:
    port, http_port, namespace = free_port(), free_port(), "/admin/v2/namespaces/public/default"
    with running(["true"], broker("pulsar", port, http_port), lambda: serves(http_port, namespace), signal.SIGKILL):
        yield f"pulsar://127.0.0.1:{port}"


@contextmanager
def minio() -> Iterator[dict[str, str]]:
    """Gives the environment that reaches its bucket `lake`."""
    port, user, password = free_port(), "inlet", "inlet-demo"
    settings = [f"MINIO_ROOT_USER={user}", f"MINIO_ROOT_PASSWORD={password}", "MINIO_UPDATE=off", "MINIO_BROWSER=off"]
    program: Command = [TOOLS / "minio/bin/minio", "server", "data", f"--address=127.0.0.1:{port}"]
    serve, health = ["env", "HOME={}", *settings, *program], "/minio/health/cluster"
    with running(["mkdir", "-p", "data/lake"], serve, lambda: serves(port, health), signal.SIGKILL):
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": password,
            "AWS_REGION": "us-east-1",
            # No client may look for a cloud instance's credentials. Nothing listens on port 1.
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": "http://127.0.0.1:1",
            "AWS_METADATA_ENDPOINT": "http://127.0.0.1:1",
        }
