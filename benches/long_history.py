"""Times `inlet sql` on a table with 100,000 snapshots, from the start of the process to its end."""

import json
import os
import statistics
import tempfile
from datetime import datetime, timezone
from pathlib import Path

from measure import measure, meets

SNAPSHOTS = 100_000
ROWS = 1000
LAST_SMALL = 31_415
FIRST_SECOND = 1_767_225_600
QUERIES = 21
MOST_MILLISECONDS = 50


def lengthen(folder: Path) -> None:
    """Repeats the first of ten real snapshots, and then the last, a second apart."""
    small, large = (json.loads((folder / f"snapshot-{id}").read_text()) for id in (1, 10))
    for id in range(1, SNAPSHOTS + 1):
        repeated = (small if id <= LAST_SMALL else large) | {"id": id, "timeMillis": (FIRST_SECOND + id) * 1000}
        (folder / f"snapshot-{id}").write_text(json.dumps(repeated))
    (folder / "LATEST").write_text(str(SNAPSHOTS))
    # Or the kernel would write them back beside the queries.
    os.sync()


def at(snapshot: int) -> list[str]:
    return [f"--at={datetime.fromtimestamp(FIRST_SECOND + snapshot, timezone.utc):%Y-%m-%d %H:%M:%S}"]


def run(inlet: str, _rows: int, _changes: int) -> bool:
    with tempfile.TemporaryDirectory(prefix="inlet-bench-") as lake:
        measure([inlet, "bench", "write", lake, str(ROWS), "bucket=-1", "write-only=true"])
        lengthen(Path(lake, "bench.db/orders/snapshot"))

        def milliseconds(flags: list[str], rows: int) -> float:
            command = [inlet, "sql", lake, "SELECT count(id) FROM bench.orders", "--format=csv", *flags]
            runs = [measure(command, keeps_output=True) for _ in range(QUERIES)]
            if any(run.output.split()[-1] != str(rows) for run in runs):
                raise RuntimeError(f"with {flags} the table does not have {rows} rows")
            return statistics.median(run.seconds for run in runs) * 1000

        latest = milliseconds([], ROWS)
        by_time = max(milliseconds(at(LAST_SMALL), ROWS // 10), milliseconds(at(LAST_SMALL + 1), ROWS))
    print(f"a query with {SNAPSHOTS:,} snapshots: {latest:.0f} ms for the latest, {by_time:.0f} ms by time", flush=True)
    return meets({f"under {MOST_MILLISECONDS} ms": max(latest, by_time) < MOST_MILLISECONDS})
