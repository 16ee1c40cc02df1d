"""A consumer group of 1, 3 and 12 members on MinIO, which follows a steady stream of updates into an Iceberg view."""

import subprocess
import time
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import servers
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from distant_store import DELAY_SECONDS, Proxy
from measure import check, cpu_seconds, following, measure

MEMBERS = (1, 3, 12)
PARTITIONS = 12
KEYS = 100_000
MESSAGES_PER_SECOND = 5_000
INTERVAL_SECONDS = 10
SECONDS = 60
FLAGS = [
    "--primary-key=id",
    "--views=iceberg",
    "--set=merge-engine=aggregation",
    "--set=fields.n.aggregate-function=sum",
    f"--set=bucket={PARTITIONS}",
    f"--checkpoint-interval={INTERVAL_SECONDS}s",
]


def total(ports: list[int], name: str) -> float:
    """The sum of a metric over the members."""
    lines: list[str] = []
    for port in ports:
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics")
            lines += connection.getresponse().read().decode().splitlines()
    values = [float(line.split()[-1]) for line in lines if line.startswith(f"inlet_{name}{{")]
    if len(values) != len(ports):
        raise RuntimeError(f"a member has no metric {name}")
    return sum(values)


class Stream:
    def __init__(self, address: str, topic: str) -> None:
        admin = AdminClient({"bootstrap.servers": address, "log_level": 0})
        admin.create_topics([NewTopic(topic, PARTITIONS)])[topic].result()
        self.producer = Producer({"bootstrap.servers": address, "linger.ms": 20, "log_level": 0})
        self.topic, self.sent = topic, 0

    def send_for(self, seconds: int) -> None:
        start = time.monotonic()
        for second in range(1, seconds + 1):
            for nth in range(self.sent, self.sent + MESSAGES_PER_SECOND):
                key = nth * 7919 % KEYS
                self.producer.produce(self.topic, f'{{"id":{key},"n":1}}', partition=key % PARTITIONS)
            self.producer.flush()
            self.sent += MESSAGES_PER_SECOND
            time.sleep(max(0, start + second - time.monotonic()))


def follow(inlet: str, address: str, store: dict[str, str], members: int, delay_seconds: float) -> None:
    topic = f"group_{members}_{delay_seconds * 1000:.0f}"
    stream, lake = Stream(address, topic), f"s3://lake/{topic}"
    proxy = Proxy(urlsplit(store["AWS_ENDPOINT_URL"]).port or 0, delay_seconds)
    sync = [inlet, "sync", f"kafka://{address}/{topic}", lake, f"--group={topic}", *FLAGS]
    once = ["env", *(f"{name}={value}" for name, value in store.items()), *sync, "--once"]
    stream.send_for(1)
    measure(once)
    with ExitStack() as running:
        ports: list[int] = []
        processes: list[subprocess.Popen[bytes]] = []
        for _ in range(members):
            ports.append(servers.free_port())
            command = [*sync, f"--listen={ports[-1]}"]
            processes.append(running.enter_context(following(command, store | {"AWS_ENDPOINT_URL": proxy.url})))
            while not servers.listens(ports[-1]) and processes[-1].poll() is None:
                time.sleep(0.1)

        def counters() -> list[float]:
            cpu = sum(cpu_seconds(Path(f"/proc/{process.pid}")) for process in processes)
            metrics = [total(ports, name) for name in ("group_coordination_seconds_total", "checkpoints_total")]
            return [time.monotonic(), cpu, proxy.requests.total(), *metrics]

        # The rebalances end meanwhile.
        stream.send_for(3 * INTERVAL_SECONDS)
        before = counters()
        stream.send_for(SECONDS)
        seconds, cpu, requests, coordination, checkpoints = (b - a for a, b in zip(before, counters(), strict=True))
    measure(once)
    check(inlet, lake, f"SELECT sum(n) FROM default.{topic}", [str(stream.sent)], store)
    print(
        f"a group of {members}, with {delay_seconds * 1000:.0f} ms added to each request: coordination takes"
        f" {coordination / (members * seconds):.1%} of a member's time; a checkpoint every"
        f" {members * seconds / checkpoints:.1f} s each; together {cpu / seconds:.2f} cores and"
        f" {requests / seconds:.0f} requests a second",
        flush=True,
    )


def run(inlet: str, _rows: int, _changes: int) -> bool:
    """There is no target, but the table's sum must be right."""
    with servers.kafka() as address, servers.minio() as store:
        for delay_seconds in (0, DELAY_SECONDS):
            for members in MEMBERS:
                follow(inlet, address, store, members, delay_seconds)
    return True
