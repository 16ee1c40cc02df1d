"""`inlet verify` on MySQL: beside the first copy, many times under writes, and after one change behind the log."""

import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import servers
from measure import MOST_MEBIBYTES, following, measure, median, print_line
from orders import fill
from servers import Server

PASSES = 50
UPDATES_PER_SECOND = 500


@contextmanager
def writing(server: Server, rows: int) -> Iterator[None]:
    """Scattered updates in the upper half of the ids, and a row that comes and goes, ten times a second."""
    stop = threading.Event()

    def write() -> None:
        each, done = UPDATES_PER_SECOND // 10, 0
        with subprocess.Popen(server.client, stdin=subprocess.PIPE, text=True) as client:
            assert client.stdin
            while not stop.wait(0.1):
                ids = ",".join(str(rows // 2 + (done + nth) * 104729 % (rows // 2)) for nth in range(each))
                done += each
                client.stdin.write(
                    f"UPDATE orders SET price = price + 1 WHERE id IN ({ids});"
                    f" CALL add_orders({rows + done}, {rows + done});"
                    f" DELETE FROM orders WHERE id = {rows + done - each};\n"
                )
                client.stdin.flush()

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def expect(command: list[str], code: int, *parts: str) -> None:
    outcome = subprocess.run(command, capture_output=True, text=True, check=False)
    print(outcome.stdout, end="", flush=True)
    if outcome.returncode != code or not all(part in outcome.stdout for part in parts):
        raise RuntimeError(f"verify ended with {outcome.returncode}: {outcome.stderr}")


def run(inlet: str, rows: int, _changes: int) -> bool:
    with servers.mysql() as server, tempfile.TemporaryDirectory(prefix="inlet-bench-") as lake:
        fill(server, rows)
        sync, verify = ([inlet, command, server.url, lake] for command in ("sync", "verify"))
        copy = measure([*sync, "--once"])
        quiet = measure(verify)
        print_line("verify, at rest", rows, quiet, "first copy", copy)
        with following(sync), writing(server, rows):
            busy = median([measure(verify) for _ in range(PASSES)])
            print_line(f"verify, median of {PASSES} busy", rows, busy, "first copy", copy)
            server.execute(f"SET sql_log_bin = 0; UPDATE orders SET quantity = -1 WHERE id = {rows // 3}")
            expect(verify, 1, "differs in 1 row\n", f"id={rows // 3}: differs in quantity\n")
            expect([*verify, "--repair"], 0, "repaired 1 row\n", "equal")
        return quiet.seconds <= copy.seconds and busy.peak_mebibytes < MOST_MEBIBYTES
