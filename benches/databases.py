"""Postgres and MySQL: the copy of the orders, and the catch-up on their changes, beside the servers' own clients."""

from collections.abc import Callable
from dataclasses import replace

import servers
from measure import Peer
from orders import fill, run_changes, sums
from servers import TOOLS, Server
from trials import Target, trials

COPY = Target(times_the_floor=2.2, times_the_peer=1.2, times_the_peer_at_the_source=1.2)
CATCH_UP = Target(times_the_floor=3.5, times_the_peer=1, times_the_peer_at_the_source=1.2)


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


SOURCES = {
    "postgres": (servers.postgres, postgres_copy, postgres_log, CATCH_UP),
    "mysql": (lambda: servers.mysql(), mysql_copy, mysql_log, replace(CATCH_UP, times_the_peer=2)),
}


def run(source: str, inlet: str, rows: int, changes: int) -> bool:
    start, copy_peer, log_peer, catch_up = SOURCES[source]
    with start() as server, trials(inlet, server.url) as lakes:
        fill(server, rows)
        copied = lakes.sync(f"{source} copy", rows, sums(server), copy_peer(server), COPY)
        peer = log_peer(server, lambda: run_changes(server, rows, changes))
        caught_up = lakes.sync(f"{source} catch-up", changes, sums(server), peer, catch_up)
    return copied and caught_up
