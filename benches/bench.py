"""Times inlet's copy and catch-up beside the server's own client, which downloads the same data and discards it."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import servers
from servers import TOOLS, Command, Server

WORKLOADS = Path(__file__).parent / "workloads"
CHANGES_PER_TRANSACTION = 100
LEAST_ROWS_PER_CPU_SECOND = 250_000
MOST_MEBIBYTES = 512
CHECKSUM = "SELECT count(*), sum(id), sum(price), sum(length(status) * quantity), count(note), min(token) FROM {}"
HEADER = ("work", "rows", "seconds", "rows/s", "CPU-s", "rows/CPU-s", "peak MiB", "own client", "seconds", "ratio")
LINE = "{:<18} {:>10} {:>8} {:>10} {:>6} {:>11} {:>9}  {:<15} {:>7} {:>6}"


@dataclass
class Usage:
    seconds: float
    cpu_seconds: float
    peak_mebibytes: float


@dataclass
class Peer:
    name: str
    command: Command


def measure(command: Command) -> Usage:
    start = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, "INLET_LOG": "warn"})
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(f"{command[0]} failed")
    return Usage(time.monotonic() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def postgres_copy(server: Server) -> Peer:
    return Peer("binary COPY", [*server.client, "--command=COPY orders TO STDOUT (FORMAT binary)"])


def postgres_log(server: Server, churn: Callable[[], object]) -> Peer:
    server.execute(
        "CREATE PUBLICATION peer FOR TABLE orders; SELECT pg_create_logical_replication_slot('peer', 'pgoutput');"
    )
    churn()
    end = server.execute("SELECT pg_current_wal_lsn()")
    options = ["--slot=peer", "--start", f"--endpos={end}", "--file=-", "-oproto_version=1", "-opublication_names=peer"]
    return Peer("pg_recvlogical", [TOOLS / "postgres/bin/pg_recvlogical", *server.connection, *options])


def mysql_copy(server: Server) -> Peer:
    return Peer("mysql --quick", [*server.client, "--quick", "--execute=SELECT * FROM orders"])


def mysql_log(server: Server, churn: Callable[[], object]) -> Peer:
    first = server.execute("FLUSH BINARY LOGS; SHOW BINARY LOG STATUS").split()[0]
    churn()
    options = ["--read-from-remote-server", "--to-last-log", first]
    return Peer("mysqlbinlog -R", [TOOLS / "mysql/bin/mysqlbinlog", *server.connection, *options])


SOURCES = {"postgres": (servers.postgres, postgres_copy, postgres_log), "mysql": (servers.mysql, mysql_copy, mysql_log)}


def compare(work: str, rows: int, peer: Peer, server: Server, inlet: str, lake: str) -> bool:
    """Prints one line, and returns whether it meets the targets. A lake that differs from the source is an error."""
    theirs = measure(peer.command)
    ours = measure([inlet, "sync", server.url, lake, "--once"])
    query = CHECKSUM.format(server.table)
    found = subprocess.check_output([inlet, "sql", lake, query, "--format=csv"], text=True).splitlines()[1]
    if found.split(",") != re.split(r"[|\t]", server.execute(query)):
        raise RuntimeError(f"after the {work}, the lake differs from the source")
    per_cpu_second = rows / ours.cpu_seconds
    rates = f"{ours.seconds:.1f}", f"{rows / ours.seconds:,.0f}", f"{ours.cpu_seconds:.1f}", f"{per_cpu_second:,.0f}"
    against = peer.name, f"{theirs.seconds:.1f}", f"{ours.seconds / theirs.seconds:.2f}"
    print(LINE.format(work, f"{rows:,}", *rates, f"{ours.peak_mebibytes:.0f}", *against), flush=True)
    return per_cpu_second >= LEAST_ROWS_PER_CPU_SECOND and ours.peak_mebibytes < MOST_MEBIBYTES


def run(source: str, inlet: str, rows: int, changes: int) -> bool:
    start, copy_peer, log_peer = SOURCES[source]
    transactions = changes // CHANGES_PER_TRANSACTION
    with start() as server, tempfile.TemporaryDirectory(prefix="inlet-bench-") as lake:
        server.execute((WORKLOADS / f"{source}.sql").read_text() + f"CALL fill({rows});")
        server.execute("VACUUM ANALYZE orders" if source == "postgres" else "ANALYZE TABLE orders")
        copied = compare(f"{source} copy", rows, copy_peer(server), server, inlet, lake)
        peer = log_peer(server, lambda: server.execute(f"CALL churn({rows}, {transactions});"))
        return (
            compare(f"{source} catch-up", transactions * CHANGES_PER_TRANSACTION, peer, server, inlet, lake) and copied
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inlet", required=True, help="the binary to measure")
    parser.add_argument("--source", choices=SOURCES, help="only this server")
    parser.add_argument("--rows", type=int, default=4_000_000)
    parser.add_argument("--changes", type=int, default=2_000_000)
    arguments = parser.parse_args()
    print(LINE.format(*HEADER), flush=True)
    sources = [arguments.source] if arguments.source else list(SOURCES)
    met = [run(source, arguments.inlet, arguments.rows, arguments.changes) for source in sources]
    verdict = "met" if all(met) else "MISSED"
    print(f"{LEAST_ROWS_PER_CPU_SECOND:,} rows per CPU-second, under {MOST_MEBIBYTES} MiB: {verdict}")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
