"""How long a commit in Postgres takes to show in `inlet sql`, under 10,000 changes a second."""

import bisect
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import servers
from measure import MOST_MEBIBYTES, answer, check, following, measure, meets, reading
from orders import CHANGES_PER_TRANSACTION, fill, sums
from servers import Server
from trials import LEAST_MEBIBYTES

TRANSACTIONS_PER_SECOND = 100
SECONDS = 60
PATIENCE_SECONDS = 60
MOST_SECONDS = 2
PAUSE_BETWEEN_LOOKS = 0.05
# Its mark is the last change of a transaction, and holds the time just before the commit.
TRANSACTION = """BEGIN;
UPDATE orders SET price = price + 1 WHERE id = ANY (ARRAY(
  SELECT 1 + ({nth}::bigint * {updates} + k) * 104729 % {rows} FROM generate_series(1, {updates}) k));
INSERT INTO marks VALUES ({nth}, extract(epoch FROM clock_timestamp()));
COMMIT;
"""


def write(server: Server, rows: int, count: int) -> None:
    start = time.monotonic()
    with subprocess.Popen(server.client, stdin=subprocess.PIPE, text=True) as client:
        for nth in range(1, count + 1):
            time.sleep(max(0, start + nth / TRANSACTIONS_PER_SECOND - time.monotonic()))
            sql = TRANSACTION.format(nth=nth, updates=CHANGES_PER_TRANSACTION - 1, rows=rows)
            print(sql, file=client.stdin, flush=True)


def watch(inlet: str, lake: str, count: int) -> list[tuple[int, float]]:
    """The newest mark in each answer, and when that answer came."""
    looks = [(0, time.time())]
    while looks[-1][0] < count:
        if time.time() > looks[0][1] + SECONDS + PATIENCE_SECONDS:
            raise RuntimeError("the last change has not arrived")
        time.sleep(PAUSE_BETWEEN_LOOKS)
        looks.append((int(answer(inlet, lake, "SELECT coalesce(max(nth), 0) FROM public.marks")[0]), time.time()))
    return looks


def follow(inlet: str, server: Server, rows: int, budget: int) -> bool:
    count = TRANSACTIONS_PER_SECOND * SECONDS
    server.execute("TRUNCATE marks")
    with tempfile.TemporaryDirectory(prefix="inlet-bench-") as lake, ThreadPoolExecutor() as threads:
        sync = [inlet, "sync", server.url, lake, "--checkpoint-interval=1s", f"--memory={budget}MiB"]
        measure([*sync, "--once"])
        with following(sync) as pipeline:
            writing = threads.submit(write, server, rows, count)
            looks = watch(inlet, lake, count)
            writing.result()
            peak = reading(pipeline.pid, "status", "VmHWM") / 1024
        check(inlet, lake, *sums(server))
    commits = [float(line) for line in server.execute("SELECT at FROM marks ORDER BY nth").splitlines()]
    delays = [looks[bisect.bisect_left(looks, (nth, 0))][1] - at for nth, at in enumerate(commits, 1)]
    rate, slow = (
        (count - 1) * CHANGES_PER_TRANSACTION / (commits[-1] - commits[0]),
        statistics.quantiles(delays, n=100)[-1],
    )
    print(
        f"freshness at {rate:,.0f} changes a second, in {budget} MiB: median {statistics.median(delays):.2f} s,"
        f" 99th percentile {slow:.2f} s, peak {peak:.0f} MiB",
        flush=True,
    )
    return meets(
        {
            "the server's rate": rate > 0.99 * TRANSACTIONS_PER_SECOND * CHANGES_PER_TRANSACTION,
            f"a 99th percentile under {MOST_SECONDS} s": slow < MOST_SECONDS,
            f"a peak within {budget} MiB": peak <= budget,
        }
    )


def run(inlet: str, rows: int, _changes: int) -> bool:
    with servers.postgres() as server:
        fill(server, rows)
        server.execute("CREATE TABLE marks (nth INT PRIMARY KEY, at DOUBLE PRECISION)")
        met = [follow(inlet, server, rows, budget) for budget in (MOST_MEBIBYTES, LEAST_MEBIBYTES)]
    return all(met)
