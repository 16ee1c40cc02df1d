"""Postgres and MySQL: the copy of the orders, and the catch-up on their changes."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import servers
from measure import Peer, check, compare
from orders import CHANGES_PER_TRANSACTION, CHECKSUM
from servers import TOOLS, Server

LEAST_ROWS_PER_CPU_SECOND = 250_000
WORKLOADS = Path(__file__).parent / "workloads"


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


def run(source: str, inlet: str, rows: int, changes: int) -> bool:
    start, copy_peer, log_peer = SOURCES[source]
    transactions = changes // CHANGES_PER_TRANSACTION
    with start() as server, tempfile.TemporaryDirectory(prefix="inlet-bench-") as lake:

        def sync(work: str, count: int, peer: Peer) -> bool:
            met = compare(
                f"{source} {work}", count, peer, [inlet, "sync", server.url, lake, "--once"], LEAST_ROWS_PER_CPU_SECOND
            )
            query = CHECKSUM.format(table=server.table, id="id", price="price")
            check(inlet, lake, query, re.split(r"[|\t]", server.execute(query)))
            return met

        server.execute((WORKLOADS / f"{source}.sql").read_text() + f"CALL fill({rows});")
        server.execute("VACUUM ANALYZE orders" if source == "postgres" else "ANALYZE TABLE orders")
        copied = sync("copy", rows, copy_peer(server))
        peer = log_peer(server, lambda: server.execute(f"CALL churn({rows}, {transactions});"))
        return sync("catch-up", transactions * CHANGES_PER_TRANSACTION, peer) and copied
