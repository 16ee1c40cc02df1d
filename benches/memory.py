"""Memory on Postgres: at ten times the rows, with 1,000 tables, and at rest."""

import tempfile
import time
from pathlib import Path

import servers
from measure import MOST_MEBIBYTES, check, cpu_seconds, following, meets, reading
from orders import fill, in_each, run_changes, split, sums
from trials import LEAST_MEBIBYTES, Target, trials

BUDGETS = (MOST_MEBIBYTES, LEAST_MEBIBYTES)
TABLES = 1000
MOST_IDLE_MEBIBYTES, MOST_IDLE_SHARE = 40, 0.01
IDLE_SECONDS = 30
IDLE_ROWS = 100_000


def tenfold(inlet: str, rows: int, changes: int) -> bool:
    rows, changes = 10 * rows, 10 * changes
    with servers.postgres() as server, trials(inlet, server.url, BUDGETS) as lakes:
        fill(server, rows)
        copied = lakes.sync("tenfold copy", rows, sums(server), None, Target())
        run_changes(server, rows, changes)
        return lakes.sync("tenfold catch-up", changes, sums(server), None, Target()) and copied


def many_tables(inlet: str, rows: int, _changes: int) -> bool:
    with servers.postgres() as server, trials(inlet, server.url, BUDGETS) as lakes:
        whole = split(server, rows, TABLES)
        copied = lakes.sync(f"{TABLES:,} tables, copy", rows, sums(server, whole), None, Target())
        server.execute(in_each(TABLES, "UPDATE {table} SET price = price + 1 WHERE id % 2 = 0;"))
        return lakes.sync(f"{TABLES:,} tables, catch-up", rows // 2, sums(server, whole), None, Target()) and copied


def idle(inlet: str, _rows: int, _changes: int) -> bool:
    with servers.postgres() as server, tempfile.TemporaryDirectory(prefix="inlet-bench-") as lake:
        fill(server, IDLE_ROWS)
        with following([inlet, "sync", server.url, lake]) as pipeline:
            time.sleep(IDLE_SECONDS)
            before = cpu_seconds(Path(f"/proc/{pipeline.pid}"))
            time.sleep(IDLE_SECONDS)
            share = (cpu_seconds(Path(f"/proc/{pipeline.pid}")) - before) / IDLE_SECONDS
            resident, own = (reading(pipeline.pid, "status", name) / 1024 for name in ("VmRSS", "RssAnon"))
        check(inlet, lake, *sums(server))
    print(
        f"idle after a copy: {resident:.0f} MiB, {own:.0f} of them not the program's; {share:.2%} of a core", flush=True
    )
    return meets(
        {
            f"under {MOST_IDLE_MEBIBYTES} MiB": resident < MOST_IDLE_MEBIBYTES,
            f"under {MOST_IDLE_SHARE:.0%} of a core": share < MOST_IDLE_SHARE,
        }
    )
