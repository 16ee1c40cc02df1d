"""Times `inlet sql` for one row by its primary key, from the start of the process to its end."""

import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

ROWS_PER_SOURCE_ROW = 5
LOOKUPS = 200
MOST_MILLISECONDS = 50
# A lookup that read whole files would read at least a file of each run.
LARGEST_SHARE_READ = 0.01
# Keys in a scattered order, so that every run covers all of them.
LINES = """BEGIN { srand(1); for (n = 0; n < count; n++) {
    id = (n * 7919) % rows
    printf "{\\"id\\":%d,\\"version\\":%d,\\"customer\\":%d,\\"amount\\":%.2f,\\"note\\":\\"note %d %d\\"}\\n",
        id, version, rand() * 1e6, rand() * 1e3, rand() * 1e9, id } }"""


def load(inlet: str, lake: str, rows: int, count: int, version: int) -> None:
    variables = [f"-v{name}={value}" for name, value in {"rows": rows, "count": count, "version": version}.items()]
    with subprocess.Popen(["awk", *variables, LINES], stdout=subprocess.PIPE) as lines:
        sync = [inlet, "sync", "-", lake, "--primary-key=id", "--set=bucket=2"]
        subprocess.run(sync, stdin=lines.stdout, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)


def bytes_read() -> int:
    """By this process and the children that it has waited for."""
    return int(Path("/proc/self/io").read_text().split()[1])


def ask(inlet: str, lake: str, query: str) -> tuple[str, float, int]:
    """The last line of the answer, the milliseconds, and the bytes read."""
    before, start = bytes_read(), time.monotonic()
    answer = subprocess.check_output([inlet, "sql", lake, query, "--format=csv"], text=True).splitlines()[-1]
    return answer, (time.monotonic() - start) * 1000, bytes_read() - before


def run(inlet: str, source_rows: int, changes: int) -> bool:
    rows = source_rows * ROWS_PER_SOURCE_ROW
    with tempfile.TemporaryDirectory() as lake:
        load(inlet, lake, rows, rows, version=1)
        load(inlet, lake, rows, changes, version=2)
        table = '"default".stdin'
        files, size = ask(inlet, lake, f"SELECT count(*), sum(file_size_in_bytes) FROM {table}$files")[0].split(",")
        count, scan, _ = ask(inlet, lake, f"SELECT count(note) FROM {table}")
        times, reads = [], []
        for nth in random.Random(1).sample(range(rows), LOOKUPS):
            key = nth * 7919 % rows
            answer, milliseconds, read = ask(inlet, lake, f"SELECT * FROM {table} WHERE id = {key}")
            if count != str(rows) or not answer.startswith(f"{key},{2 if nth < changes else 1},"):
                raise RuntimeError(f"the table has {count} rows, and the key {key} has {answer}")
            times.append(milliseconds)
            reads.append(read)
    median, slow = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    print(
        f"lookup by key in {rows:,} rows ({files} files, {int(size) >> 20} MiB): median {median:.0f} ms,"
        f" 95th percentile {slow:.0f} ms, at most {max(reads) >> 10:,} KiB read; a full scan takes {scan:,.0f} ms",
        flush=True,
    )
    return slow < MOST_MILLISECONDS and max(reads) < int(size) * LARGEST_SHARE_READ
